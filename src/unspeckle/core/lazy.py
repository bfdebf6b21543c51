"""Apply a function of 2-D maps over the last two axes of an xarray or Dask array.

xarray and Dask are imported on first use, so importing this module costs nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import FloatArray, NumericArray
from unspeckle.core.dimensions import find_map_axes
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import TWO_PI
from unspeckle.core.stated_units import get_unit_period

if TYPE_CHECKING:
    from xarray import DataArray

type BatchFunction = Callable[[list[NumericArray]], Sequence[FloatArray]]


def is_labelled_or_lazy(values: object) -> bool:
    """Return whether `values` is an xarray or Dask array, without importing either library."""
    return hasattr(values, "__dask_graph__")


def apply_to_maps(function: Callable[[NumericArray], FloatArray], maps: ArrayLike) -> FloatArray:
    """Call `function` on each 2-D map of an xarray or Dask array.

    Args:
        function: Takes one map of shape [rows, columns], and returns radians of that shape.
        maps: An xarray or Dask array of shape [..., rows, columns]. The dimension names of an
            xarray array may give another order, and its attribute `units` another angular unit.

    Returns:
        Float32 radians in the container type of `maps`; a lazy array stays lazy. An all-NaN map
        of a stack is a missing frame: it stays NaN, and `function` does not receive it.
    """
    return apply_to_batches(lambda batch: [function(values) for values in batch], maps)


def apply_to_batches(function: BatchFunction, maps: ArrayLike) -> FloatArray:
    """Call `function` once for each chunk of an xarray or Dask array.

    Args:
        function: Takes the list of a chunk's maps, and returns one map of radians for each.
        maps: As for `apply_to_maps`.

    Returns:
        As for `apply_to_maps`.
    """
    import dask.array
    import xarray

    if np.ndim(maps) < 2:
        raise InputError(f"phase must have shape [..., rows, columns], got {np.shape(maps)}")
    if isinstance(maps, xarray.DataArray):
        return cast(FloatArray, _apply_to_labelled(function, maps))
    values = maps
    if isinstance(values, dask.array.Array):
        if values.numblocks[-2:] != (1, 1):
            values = values.rechunk((*["auto"] * (values.ndim - 2), -1, -1))
        template = np.empty((0,) * values.ndim, np.float32)
        result = values.map_blocks(partial(_apply_to_block, function), meta=template)
    else:
        result = _apply_to_block(function, np.asarray(values))
    return cast(FloatArray, result)  # both containers implement NumPy's array protocol


def _apply_to_labelled(function: BatchFunction, maps: DataArray) -> DataArray:
    import xarray

    # The two axes of a map keep their order, which is also that of a mask.
    map_axes = sorted(find_map_axes(maps.dims) or ())
    ordered = maps.transpose(..., *(maps.dims[axis] for axis in map_axes))
    values = ordered.data
    if values.dtype.kind != "c":
        period = get_unit_period(maps.attrs.get("units"), "phase")
        if period and period != TWO_PI:
            values = values * (TWO_PI / period)
    radians = apply_to_batches(function, values)
    result = xarray.DataArray(radians, ordered.coords, ordered.dims, maps.name, {"units": "rad"})
    return result.transpose(*maps.dims)


def _apply_to_block(function: BatchFunction, block: NumericArray) -> FloatArray:
    indices = [
        index
        for index in np.ndindex(block.shape[:-2])
        if block.ndim == 2 or not np.isnan(block[index]).all()
    ]
    result = np.full(block.shape, np.nan, np.float32)
    for index, values in zip(indices, function([block[x] for x in indices]), strict=True):
        result[index] = values
    return result
