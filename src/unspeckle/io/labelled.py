"""The metadata in the coordinates of xarray objects and of the files that store them."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.core.dimensions import order_dimensions
from unspeckle.core.stated_units import convert_pixel_size, get_unit_factor
from unspeckle.io.stack import Metadata, Pixels

if TYPE_CHECKING:
    from xarray import DataArray

_SPACING_TOLERANCE = 0.02  # the largest deviation from an even grid, in steps


class Coordinate(NamedTuple):
    """The `values` along one dimension, of shape [length], and their `units`."""

    values: Pixels
    units: str | None


def read_array_metadata(array: DataArray) -> Metadata:
    """Return the units, pixel size and times that the labels of a 2-D or 3-D `array` state."""

    def read_coordinate(name: Hashable) -> Coordinate | None:
        if name not in array.coords:
            return None
        return Coordinate(array[name].to_numpy(), array[name].attrs.get("units"))

    variable = None if array.name is None else str(array.name)
    dimensions = order_dimensions(array).dims
    return build_metadata(variable, array.attrs.get("units"), dimensions, read_coordinate)


def build_metadata[Name](
    variable: str | None,
    units: str | None,
    dimensions: Sequence[Name],
    read_coordinate: Callable[[Name], Coordinate | None],
) -> Metadata:
    """Derive the metadata of a labelled array.

    Args:
        variable: The name of the array.
        units: The unit of its values.
        dimensions: Its dimension names, ordered as ([frames,] rows, columns). May be empty.
        read_coordinate: Returns the coordinate of a dimension, or None if it has none.
    """
    coordinates = [read_coordinate(name) for name in dimensions]
    height, width = map(_find_pixel_spacing, [None, None, *coordinates][-2:])
    time = _convert_to_seconds(coordinates[0]) if len(coordinates) == 3 else None
    return Metadata(
        variable=variable,
        units=units,
        pixel_size=convert_pixel_size(height, width, "m") if height and width else None,
        frame_rate=None if time is None else find_frame_rate(time),
        time=time,
    )


def find_frame_rate(time: FloatArray) -> float | None:
    """Return the rate in Hz of `time`, in seconds of shape [frames], if it increases evenly."""
    interval = find_spacing(time)
    return float(f"{1 / interval:.12g}") if interval and interval > 0 else None


def find_spacing(values: Pixels) -> float | None:
    """Return the signed step of `values`, of shape [length], or None if it is not constant."""
    if len(values) < 2:
        return None
    grid, step = np.linspace(float(values[0]), float(values[-1]), len(values), retstep=True)
    is_even = np.max(abs(values - grid)) < _SPACING_TOLERANCE * abs(step)
    return float(step) if is_even else None


def _find_pixel_spacing(coordinate: Coordinate | None) -> float | None:
    if coordinate is None or coordinate.values.dtype.kind not in "iuf":
        return None
    step = find_spacing(coordinate.values)
    factor = get_unit_factor(coordinate.units, "length")
    return float(f"{abs(step) * factor:.12g}") if step and factor else None


def _convert_to_seconds(coordinate: Coordinate | None) -> FloatArray | None:
    """Durations keep their origin, such as a trigger. Dates count from the first frame."""
    if coordinate is None:
        return None
    values = coordinate.values
    if values.dtype.kind in "mM":
        durations = values - values[0] if values.dtype.kind == "M" else values
        return np.asarray(durations / np.timedelta64(1, "s"), np.float64)
    units, since, _ = (coordinate.units or "").partition(" since ")
    factor = get_unit_factor(units, "time")
    if factor is None or values.dtype.kind not in "iuf":
        return None
    return np.asarray(values - values[0] if since else values, np.float64) * factor
