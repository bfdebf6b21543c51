"""The steps that all array formats share: variable selection, axes, CF decoding and caching."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import Shape
from unspeckle.core.dimensions import find_map_axes
from unspeckle.core.exceptions import AmbiguousInputError, InputError
from unspeckle.io.labelled import Coordinate, build_metadata
from unspeckle.io.stack import Decoder, Frame, Pixels, ReadRequest, check_fits_in_memory

NUMERIC_KINDS = "biufc"
MAX_CACHE_BYTES = 2**28  # for the decoded chunks of one open stack
_MAX_CHANNEL_COUNT = 4  # an axis up to this length is not taken for rows or columns
_FILL_KEYS = ("_FillValue", "missing_value")
_PACKING_KEYS = ("scale_factor", "add_offset", "_Unsigned")

type Index = tuple[int | slice, ...]


class VariableSummary(NamedTuple):
    """What is known of an array before it is read.

    Attributes:
        shape: Its shape.
        is_boolean: Whether it holds booleans, as a mask does.
        is_in_collection: Whether it comes from a MATLAB cell array or struct array.
    """

    shape: Shape
    is_boolean: bool
    is_in_collection: bool = False


@dataclass(frozen=True)
class StoredArray:
    """An n-dimensional array in a file.

    Attributes:
        shape: Its shape.
        read: Returns the stored values at an index that has one entry for each axis.
        name: Its name, in a file that can hold several.
        attributes: Its attributes, of which those of the CF conventions are used.
        dimensions: The name of each axis, or empty if the file has none.
        read_coordinate: Returns the coordinate of a dimension, or None if it has none.
        chunks: The shape of the blocks that are decoded as a whole, if there are any.
        frames_last: Whether an unlabelled stack is [rows, columns, frames], as in MATLAB.
    """

    shape: Shape
    read: Callable[[Index], Pixels]
    name: str | None = None
    attributes: Mapping[str, object] = field(default_factory=dict)
    dimensions: Sequence[str] = ()
    read_coordinate: Callable[[str], Coordinate | None] = lambda _: None
    chunks: Shape | None = None
    frames_last: bool = False


def choose_variable(variables: Mapping[str, VariableSummary], request: ReadRequest) -> str:
    """Return the name among the numeric `variables` that `request` selects or implies."""
    listing = ", ".join(f"{name} {x.shape}" for name, x in variables.items()) or "none"
    if request.variable is not None:
        if request.variable.lstrip("/") not in variables:
            raise InputError(f"there is no array {request.variable!r}; the arrays are {listing}")
        return request.variable.lstrip("/")
    maps = [
        name
        for name, summary in variables.items()
        if sum(length > _MAX_CHANNEL_COUNT for length in summary.shape) >= 2
    ] or [name for name, summary in variables.items() if len(summary.shape) >= 2]
    if not maps:
        raise InputError(f"there is no 2-D array of numbers; the arrays are {listing}")
    masks = [name for name in maps if variables[name].is_boolean or "mask" in name.lower()]
    suitable = masks if request.role == "mask" else [name for name in maps if name not in masks]
    basenames = {name: name.rsplit("/")[-1].lower() for name in maps}
    for candidates in (
        maps,
        [name for name in maps if basenames[name] == request.role],
        [name for name in maps if basenames[name] == request.role.removeprefix("raw_")],
        suitable,
        [name for name in suitable or maps if not variables[name].is_in_collection],
    ):
        if len(candidates) == 1:
            return candidates[0]
    raise AmbiguousInputError(
        f"there are several arrays: {listing}; choose one with --variable (variable=), "
        f"or as {request.path.name}:{maps[0]}"
    )


def build_array_decoder(array: StoredArray, close: Callable[[], object] = lambda: None) -> Decoder:
    """Present `array` as frames of [rows, columns]. `close` releases its file."""
    frame_axis, row_axis, column_axis = _find_axes(array)
    axes = [axis for axis in (frame_axis, row_axis, column_axis) if axis is not None]
    frame_count = 1 if frame_axis is None else array.shape[frame_axis]
    shape = (array.shape[row_axis], array.shape[column_axis])

    def read_region(frames: slice, rows: slice = slice(None)) -> Pixels:
        """Read part of the stack as [frames, rows, columns]."""
        slices = {frame_axis: frames, row_axis: rows, column_axis: slice(None)}
        values = np.asarray(array.read(tuple(slices.get(x, 0) for x in range(len(array.shape)))))
        values = values.transpose([sorted(axes).index(axis) for axis in axes])
        return values[np.newaxis] if frame_axis is None else values

    if array.chunks and frame_axis is not None and array.chunks[frame_axis] > 1:
        slab_shape = (min(array.chunks[frame_axis], frame_count), *shape)
        read_values = _cache_slabs(read_region, frame_count, slab_shape, array.chunks[row_axis])
    else:

        def read_values(index: int) -> Pixels:
            return np.asarray(read_region(slice(index, index + 1))[0])

    def decode_frame(index: int) -> Frame:
        values = read_values(index)
        copy = np.array(values, values.dtype.newbyteorder("="), order="C")
        return decode_cf(copy, array.attributes)

    dimensions = [array.dimensions[axis] for axis in axes] if array.dimensions else []
    units = get_units(array.attributes)
    metadata = build_metadata(array.name, units, dimensions, array.read_coordinate)
    return Decoder(frame_count, shape, decode_frame, metadata, close)


def decode_cf(values: Pixels, attributes: Mapping[str, object]) -> Frame:
    """Apply the fill values and the packing that the CF `attributes` of `values` state.

    Integers that are not packed keep their dtype, which shows the range of their grey levels.
    """
    fill_values = [
        fill
        for key in _FILL_KEYS
        for fill in np.ravel(np.asarray(attributes.get(key, ()))).tolist()
        if isinstance(fill, int | float) and not math.isnan(fill)
    ]
    valid = None
    if fill_values:
        # A float32 array holds its fill value rounded to that precision.
        with np.errstate(over="ignore"):
            fills = np.array(fill_values, values.dtype if values.dtype.kind == "f" else None)
        valid = ~np.isin(values, fills)
    packing = {
        key: convert_to_text(value) if key == "_Unsigned" else np.ravel(np.asarray(value))[0]
        for key, value in attributes.items()
        if key in _PACKING_KEYS
    }
    if packing:
        import xarray

        packed = xarray.Dataset({"packed": ("index", values.ravel(), packing)})
        values = xarray.decode_cf(packed)["packed"].to_numpy().reshape(values.shape)
    return Frame(values, valid)


def build_coordinate(values: Pixels, attributes: Mapping[str, object]) -> Coordinate:
    """Decode a coordinate from its stored `values`, of shape [length], and its `attributes`."""
    return Coordinate(decode_cf(values, attributes).values, get_units(attributes))


def get_units(attributes: Mapping[str, object]) -> str | None:
    """Return the unit that `attributes` state, under any of the customary keys."""
    keys = (key for key in attributes if key.lower() in ("units", "unit"))
    return next((convert_to_text(attributes[key]) for key in keys), None)


def convert_to_text(attribute: object) -> str:
    """Return a text `attribute`, which files store as str, bytes or an array of one of those."""
    items = np.ravel(np.asarray(attribute)).tolist()
    item = items[0] if items else ""
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def _find_axes(array: StoredArray) -> tuple[int | None, int, int]:
    """Return the frame, row and column axes. All other axes have length 1."""
    shape = array.shape
    long_axes = [axis for axis, length in enumerate(shape) if length != 1]
    if len(shape) < 2 or len(long_axes) > 3:
        raise InputError(f"the shape {shape} is neither one 2-D map nor a stack of them")
    if map_axes := find_map_axes(array.dimensions):
        frame_axes = [axis for axis in long_axes if axis not in map_axes]
        if len(frame_axes) <= 1:
            return next(iter(frame_axes), None), *map_axes
    if len(long_axes) == 2:
        return None, long_axes[0], long_axes[1]
    if len(long_axes) < 2:
        return (None, 0, 1) if array.frames_last else (None, len(shape) - 2, len(shape) - 1)
    frame_axis = long_axes.pop(-1 if array.frames_last else 0)
    row_axis, column_axis = long_axes
    if shape[column_axis] <= _MAX_CHANNEL_COUNT < shape[frame_axis]:
        raise InputError(
            f"the shape {shape} is that of a colour image; a stack is [frames, rows, columns]"
        )
    return frame_axis, row_axis, column_axis


def _cache_slabs(
    read_region: Callable[[slice, slice], Pixels],
    frame_count: int,
    slab_shape: Shape,
    chunk_row_count: int,
) -> Callable[[int], Pixels]:
    """Return a reader of single frames that decodes each chunk once, not once for each frame.

    A slab is the frames that share their chunks. One that exceeds the memory budget is decoded
    into a temporary file, a row of chunks at a time.
    """
    slab_length, row_count, column_count = slab_shape
    slab_bytes = 4 * math.prod(slab_shape)

    # Two slabs at least, because concurrent workers straddle the boundary between them.
    @lru_cache(maxsize=max(MAX_CACHE_BYTES // max(slab_bytes, 1), 2))
    def read_slab(slab_index: int) -> Pixels:
        start = slab_index * slab_length
        frames = slice(start, min(start + slab_length, frame_count))
        if 2 * slab_bytes <= MAX_CACHE_BYTES:
            return read_region(frames, slice(None))
        check_fits_in_memory((slab_length, min(chunk_row_count, row_count), column_count))
        first_band = read_region(frames, slice(chunk_row_count))
        with tempfile.TemporaryFile() as file:
            shape = (len(first_band), row_count, column_count)
            slab = np.memmap(file, first_band.dtype, "w+", shape=shape)
        slab[:, :chunk_row_count] = first_band
        for row in range(chunk_row_count, row_count, chunk_row_count):
            rows = slice(row, row + chunk_row_count)
            slab[:, rows] = read_region(frames, rows)
        return slab

    return lambda index: read_slab(index // slab_length)[index % slab_length]
