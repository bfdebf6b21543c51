"""The validation of numeric options and of the device."""

from numbers import Integral, Real

from unspeckle.core.exceptions import InputError

STRENGTHS = (0.05, 50)  # the range of a factor on the estimated noise level


def check_number(name: str, value: float, low: float, high: float, *, whole: bool = False) -> None:
    """Raise unless an option is a number within a closed range.

    Args:
        name: The option's name, for the error message.
        value: Its value.
        low: The smallest valid value.
        high: The largest valid value.
        whole: Whether it must be an integer.
    """
    if not (isinstance(value, Integral if whole else Real) and low <= value <= high):
        kind = "a whole number" if whole else "a number"
        raise InputError(f"{name} must be {kind} from {low} to {high}, got {value!r}")


def check_device_name(device: str) -> None:
    """Raise unless `device` is "cpu" or "cuda"."""
    if device not in ("cpu", "cuda"):
        raise InputError(f"device must be cpu or cuda, got {device!r}")
