"""The units that files and labelled arrays state for values, pixel sizes and timestamps."""

import re

from unspeckle.core.exceptions import AmbiguousInputError, InputError
from unspeckle.core.optics import PixelSize, validate_pixel_size
from unspeckle.core.phase import TWO_PI
from unspeckle.core.units import Dimension, parse_quantity

PHYSICAL_QUANTITIES = "displacement|slope|strain|velocity|curvature"
# The size in SI units of the spellings that need no parser, or that only files use.
_KNOWN_UNITS: dict[Dimension, dict[str, float]] = {
    "length": {"m": 1, "cm": 1e-2, "micron": 1e-6, "microns": 1e-6, "pm": 1e-12, "mil": 25.4e-6},
    "time": {"s": 1, "sec": 1, "msec": 1e-3, "usec": 1e-6, "µsec": 1e-6}
    | dict.fromkeys(("h", "hr", "hour", "hours"), 3600)
    | dict.fromkeys(("d", "day", "days"), 86400),
    "angle": {"rad": 1}
    | dict.fromkeys(("cycle", "cycles", "turn", "turns", "fringe", "fringes"), TWO_PI)
    | dict.fromkeys(("wave", "waves", "λ"), TWO_PI),
}
_UNCALIBRATED_UNITS = ("", "1", "pixel", "frame")
_STRAIN_UNITS = re.compile(r".*strain|.?ε|ppm")
_REMEDY = "give the phase map, or the values in one fringe with --period (period=)"


def get_unit_factor(units: str | None, dimension: Dimension) -> float | None:
    """Return the size of `units` in the SI unit of `dimension`: "length", "time" or "angle".

    Returns:
        None if `units` is missing, unknown or of another dimension.
    """
    units = (units or "").strip()
    if factor := _KNOWN_UNITS[dimension].get(units.lower()):
        return factor
    if units in _UNCALIBRATED_UNITS or not (units.isalpha() or units == "°"):
        return None
    try:
        quantity = parse_quantity(f"1 {units}", dimension)
    except InputError:
        return None
    return quantity if isinstance(quantity, float) else None


def get_unit_period(units: str | None, name: str) -> float | None:
    """Return the values in one fringe for phase in `units`: 2π for "rad", or 360 for "deg".

    Args:
        units: The unit that a file or a labelled array states.
        name: The file or argument, for the error message.

    Returns:
        None if `units` is missing or states no scale, like "counts".

    Raises:
        InputError: If `units` is that of a displacement, a velocity, a slope or a curvature.
    """
    if radians := get_unit_factor(units, "angle"):
        if radians <= 1e-3:
            raise AmbiguousInputError(
                f"{name} is in {units}, which can be a slope or a phase; {_REMEDY}"
            )
        return TWO_PI if radians == 1 else round(TWO_PI / radians, 9)
    # The factors of m/m, or of its CF spelling "m m-1".
    factors = re.findall(r"[^\W\d]+", units or "")
    has_length = any(get_unit_factor(factor, "length") for factor in factors)
    is_compound = "/" in (units or "") or "-1" in (units or "")
    if (has_length and (is_compound or len(factors) == 1)) or _STRAIN_UNITS.fullmatch(
        (units or "").lower()
    ):
        raise InputError(f"{name} is in {units}, so it is not phase; {_REMEDY}")
    return None


def check_variable_is_phase(variable: str | None, name: str) -> None:
    """Raise if the array named `variable`, of the file `name`, is named as a physical quantity."""
    basename = (variable or "").rsplit("/")[-1].lower()
    if "phase" not in basename and (match := re.search(PHYSICAL_QUANTITIES, basename)):
        raise AmbiguousInputError(
            f"the array {variable!r} of {name} is named as {match[0]}, not phase; {_REMEDY}"
        )


def convert_pixel_size(height: float, width: float, units: str | None) -> PixelSize | None:
    """Return a pixel's `height` and `width`, given in `units`, in metres.

    Returns:
        None if `units` is not a length, or the size is not one that a pixel can have.
    """
    factor = get_unit_factor(units, "length")
    if factor is None:
        return None
    try:
        return validate_pixel_size((height * factor, width * factor))
    except InputError:
        return None
