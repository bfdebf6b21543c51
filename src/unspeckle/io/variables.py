"""The variables and coordinates of a result."""

from typing import TYPE_CHECKING

import numpy as np

from unspeckle.core.arrays import FloatArray, Shape
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize

if TYPE_CHECKING:
    from xarray import Dataset

FORMAT_VERSION = 1
SIGMA_SUFFIX = "_sigma"  # of the variable that holds a quantity's standard uncertainty
RELATIVE_PREFIX = "relative "  # of the description of a variable whose offset is unknown
# name: (unit, description)
VARIABLES = {
    "raw_phase": ("rad", "phase change as measured, wrapped"),
    "amplitude": ("1", "product of the two states' amplitudes"),
    "phase": ("rad", "phase change, de-noised and wrapped"),
    "sigma": ("rad", "standard uncertainty of the phase"),
    "coherence": ("1", "coherence between the two states"),
    "valid": ("1", "whether the phase is measured"),
    "unwrapped": ("rad", "phase change, unwrapped"),
    "region": ("1", "connected region; regions may differ by whole cycles"),
    "slope": ("m/m", "out-of-plane slope along the shear"),
    "displacement": ("m", "out-of-plane displacement, towards the camera"),
    "slope_x": ("m/m", "out-of-plane slope along x"),
    "slope_y": ("m/m", "out-of-plane slope along y"),
    "curvature_xx": ("1/m", "second derivative of the out-of-plane displacement along x"),
    "curvature_yy": ("1/m", "second derivative of the out-of-plane displacement along y"),
    "curvature_xy": ("1/m", "twist: the mixed second derivative of the displacement"),
    "displacement_x": ("m", "in-plane displacement along x"),
    "displacement_y": ("m", "in-plane displacement along y"),
    "displacement_z": ("m", "out-of-plane displacement, towards the camera"),
    "strain": ("m/m", "normal strain along the displacement"),
    "strain_xx": ("m/m", "normal strain along x"),
    "strain_yy": ("m/m", "normal strain along y"),
    "strain_xy": ("m/m", "tensor shear strain, which is half the engineering shear strain"),
    "principal_strain_max": ("m/m", "larger principal strain"),
    "principal_strain_min": ("m/m", "smaller principal strain"),
    "principal_angle": ("rad", "direction of the larger principal strain, from x towards y"),
    "velocity": ("m/s", "out-of-plane velocity, towards the camera"),
    "optical_path": ("m", "change of the optical path length"),
    "height": ("m", "height of the surface, towards the camera"),
    "vibration_amplitude": ("m", "peak amplitude of the out-of-plane vibration"),
    "modulation_ratio": ("1", "modulation of the vibrating state over that of the still state"),
}
# The first of these in a result is the one that is exported, plotted and summarised by default.
_MAIN_VARIABLES = (
    "displacement",
    "displacement_z",
    "slope",
    "slope_x",
    "optical_path",
    "height",
    "vibration_amplitude",
    "unwrapped",
    "amplitude",
    "phase",
)
# These are plotted and summarised beside the main variable.
_SECONDARY_VARIABLES = (
    "displacement_x",
    "displacement_y",
    "slope_y",
    "strain",
    "strain_xx",
    "strain_yy",
    "strain_xy",
    "curvature_xx",
    "curvature_yy",
    "curvature_xy",
)
_DISPLAY_UNITS = {"m": (1e9, "nm"), "m/m": (1e6, "µm/m"), "m/s": (1e3, "mm/s")}


def get_variable_attributes(name: str) -> dict[str, str]:
    """Return the CF attributes `units` and `long_name` of a variable.

    Args:
        name: A key of `VARIABLES`, or such a key with `SIGMA_SUFFIX`.
    """
    quantity = name.removesuffix(SIGMA_SUFFIX)
    unit, description = VARIABLES[quantity]
    if quantity != name:
        description = f"standard uncertainty of {quantity}"
    return {"units": unit, "long_name": description}


def get_display_unit(unit: str) -> tuple[float, str]:
    """Return the scale factor and the unit with which to display values of the SI `unit`."""
    return _DISPLAY_UNITS.get(unit, (1, unit))


def build_coordinates(
    shape: Shape, pixel_size: PixelSize | None
) -> dict[str, tuple[str, FloatArray, dict[str, str]]]:
    """Return the xarray coordinates `y` and `x` of a map.

    Args:
        shape: The map's rows and columns.
        pixel_size: A pixel's height and width in metres, or None for coordinates in pixels.
    """
    return {
        axis: (axis, np.arange(count) * spacing, {"units": "m" if pixel_size else "pixel"})
        for axis, count, spacing in zip("yx", shape, pixel_size or (1, 1), strict=True)
    }


def select_variable(result: Dataset, name: str | None = None) -> str:
    """Return `name` if `result` has that variable, or for None the name of its main variable."""
    for candidate in (name,) if name else _MAIN_VARIABLES:
        if candidate in result.data_vars:
            return candidate
    raise InputError(f"the result has no {name}; it has {', '.join(map(str, result.data_vars))}")


def list_primary_variables(result: Dataset) -> list[str]:
    """Return the names of the quantities that a summary of `result` shows, the main one first."""
    return [select_variable(result), *(name for name in _SECONDARY_VARIABLES if name in result)]


def select_sigma_variable(result: Dataset, name: str) -> str | None:
    """Return the variable of `result` that holds the uncertainty of the variable `name`, if any."""
    if name + SIGMA_SUFFIX in result:
        return name + SIGMA_SUFFIX
    return "sigma" if name in ("phase", "unwrapped") and "sigma" in result else None


def get_display_name(result: Dataset, name: str) -> str:
    """Return `name`, preceded by "relative" if that variable of `result` has an unknown offset."""
    is_relative = result[name].attrs.get("long_name", "").startswith(RELATIVE_PREFIX)
    return RELATIVE_PREFIX + name if is_relative else name
