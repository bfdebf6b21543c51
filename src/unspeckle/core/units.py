"""Convert text with a unit, such as "532 nm" or "0, 90, 180 deg", to SI numbers.

Pint is slow to import, so it is loaded only for a unit that is not in `COMMON_FACTORS`.
"""

import math
import re
from functools import cache
from typing import TYPE_CHECKING, Literal, cast

from unspeckle.core.exceptions import InputError

if TYPE_CHECKING:
    from pint import UnitRegistry

type Dimension = Literal["length", "area", "angle", "frequency", "time", "number"]

# The SI unit of each dimension, and the units that an error message suggests.
_UNITS: dict[Dimension, tuple[str, str]] = {
    "length": ("metre", "m, cm, mm, um, nm, in"),
    "area": ("metre ** 2", "m2, cm2, mm2, in2"),
    "angle": ("radian", "rad, mrad, deg"),
    "frequency": ("hertz", "Hz, fps, kHz, MHz"),
    "time": ("second", "s, ms, us, min"),
    "number": ("dimensionless", "none"),
}
COMMON_FACTORS: dict[Dimension, dict[str, float]] = {
    "length": {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "nm": 1e-9},
    "angle": {"rad": 1.0, "deg": math.pi / 180},
    "frequency": {"Hz": 1.0, "fps": 1.0, "kHz": 1e3},
    "time": {"s": 1.0, "ms": 1e-3},
}
# Pint's default registry takes 0.3 s to load, and reads "fps" as feet per second and "mhz" as
# millihertz. The prefix mega is omitted so that "Mm" falls back to "mm".
_DEFINITIONS = f"""
nano- = 1e-9 = n-
micro- = 1e-6 = u- = µ- = μ-
milli- = 1e-3 = m-
centi- = 1e-2 = c-
kilo- = 1e3 = k-
metre = [length] = m = meter
inch = 0.0254 * metre = in = inches
radian = [angle] = rad
degree = {math.pi / 180!r} * radian = deg
second = [time] = s
minute = 60 * second = min
hertz = 1 / second = Hz = hz = fps
megahertz = 1e6 * hertz = MHz = mhz
"""
# A unit applies to every number before it, which Pint's own expression syntax cannot state.
_QUANTITY_PATTERN = re.compile(
    r"(?P<numbers>[-+\d.][-+\d.,\se]*?)\s*(?:(?P<unit>[^\W\d²]+|°)(?P<square>\^?2|²)?)?"
)


def parse_quantity(value: object, dimension: Dimension) -> object:
    """Convert the quantities in `value` to SI numbers.

    Args:
        value: A number; text with one or more numbers and an optional unit; or a nested sequence
            of those. Semicolons nest the numbers of text, as in "3, 0; 0, 3 mm". Text that does not
            start with a number, such as "auto", is returned as it is.
        dimension: The physical dimension that the unit must have.

    Returns:
        `value` with a float for text of one number, and a list for text of several or a sequence.

    >>> parse_quantity("3, 4 mm", "length")
    [0.003, 0.004]
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [parse_quantity(item, dimension) for item in value]
    if isinstance(value, bool):
        raise InputError(f"expected a number, got {value}")
    if isinstance(value, str) and ";" in value:
        return [parse_quantity(group, dimension) for group in _split_groups(value)]
    if not isinstance(value, str) or not (match := _QUANTITY_PATTERN.fullmatch(value.strip())):
        return value
    factor = 1.0
    if match["unit"]:
        if re.fullmatch(r"[-+]?\d+,\d+", match["numbers"]):
            raise InputError(
                f"{value!r} is ambiguous; write a decimal point, or a space after the comma "
                "between two numbers"
            )
        common_factor = (
            None if match["square"] else COMMON_FACTORS.get(dimension, {}).get(match["unit"])
        )
        factor = common_factor or _get_si_factor(
            match["unit"], 2 if match["square"] else 1, dimension
        )
    try:
        numbers = [float(text) * factor for text in re.split(r"\s*,\s*|\s+", match["numbers"])]
    except ValueError:
        raise InputError(f"expected numbers and an optional unit, got {value!r}") from None
    return numbers if len(numbers) > 1 else numbers[0]


def parse_positive_quantity(value: float | str, dimension: Dimension, name: str) -> float:
    """Convert one positive quantity to its SI unit.

    Args:
        value: A number in the SI unit, or text such as "17.5 kHz".
        dimension: The physical dimension that the unit must have.
        name: The parameter's name, for the error message.
    """
    number = parse_quantity(value, dimension)
    if not (isinstance(number, int | float) and 0 < number < math.inf):
        raise InputError(
            f"{name} must be one positive {dimension} in {_UNITS[dimension][1]}, got {value!r}"
        )
    return float(number)


def parse_frequency(value: float | str) -> float:
    """Convert `value`, a positive number of Hz or text such as "17.5 kHz", to Hz."""
    return parse_positive_quantity(value, "frequency", "frequency")


def parse_length(value: object, name: str) -> float | list[float]:
    """Convert one length or several to metres.

    Args:
        value: Numbers in metres, or text such as "3 mm" or "3, 4 mm".
        name: The parameter's name, for the error message.
    """
    lengths = parse_quantity(value, "length")
    if isinstance(lengths, str):
        raise InputError(f"{name} must be a length such as 3mm, got {value!r}")
    return cast(float | list[float], lengths)


def _split_groups(text: str) -> list[str]:
    """Split at semicolons, and give the last group's unit to each group that has none."""
    groups = [group.strip() for group in text.split(";")]
    last_match = _QUANTITY_PATTERN.fullmatch(groups[-1])
    unit = groups[-1][last_match.end("numbers") :] if last_match else ""
    return [group + unit if group[-1:] in "0123456789." else group for group in groups]


@cache
def _get_si_factor(unit: str, exponent: int, dimension: Dimension) -> float:
    from pint import PintError

    registry = _build_registry()
    si_unit, suggested_units = _UNITS[dimension]
    for spelling in (unit, unit.casefold()):
        try:
            parsed_unit = registry.Unit(spelling.replace("°", "degree")) ** exponent
            return float(registry.Quantity(1.0, parsed_unit).m_as(si_unit))
        except PintError, ValueError:
            continue
    raise InputError(f"the unit must be one of {suggested_units}, got {unit!r}")


@cache
def _build_registry() -> UnitRegistry[float]:
    from pint import UnitRegistry

    registry: UnitRegistry[float] = UnitRegistry(None)
    registry.load_definitions(_DEFINITIONS.splitlines())
    return registry
