"""Identifying the rows and columns of a labelled array by its dimension names."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xarray import DataArray

_ROW_NAMES = {"y", "row", "rows", "height", "ny", "line", "lat", "latitude"}
_COLUMN_NAMES = {"x", "col", "cols", "column", "columns", "width", "nx", "lon", "longitude"}
_FRAME_NAMES = {"time", "t", "frame", "frames", "step", "steps", "state", "states"}


def find_map_axes(dimensions: Sequence[Hashable]) -> tuple[int, int] | None:
    """Return the row and column axes that the names in `dimensions` identify, if they do."""
    names = [str(name).lower() for name in dimensions]
    rows = [axis for axis, name in enumerate(names) if name in _ROW_NAMES]
    columns = [axis for axis, name in enumerate(names) if name in _COLUMN_NAMES]
    if len(rows) == len(columns) == 1:
        return rows[0], columns[0]
    others = [axis for axis, name in enumerate(names) if name not in _FRAME_NAMES]
    return (others[0], others[1]) if len(others) == 2 < len(names) else None


def order_dimensions(array: DataArray) -> DataArray:
    """Transpose `array` so that rows and columns come last. Unknown names keep their order."""
    axes = find_map_axes(array.dims)
    return array if axes is None else array.transpose(..., *(array.dims[axis] for axis in axes))
