"""Maps and stacks to files. The extension selects the format."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.exceptions import InputError, InputTypeError
from unspeckle.core.optics import validate_pixel_size
from unspeckle.core.phase import find_valid_pixels, get_value_range, spans_one_cycle
from unspeckle.io.output import write_atomically
from unspeckle.io.registry import ArrayStream, get_array_writers, list_output_suffixes
from unspeckle.io.stack import Metadata, Pixels

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

EXACT_FORMATS = list_output_suffixes("exact")
GREY_FORMATS = list_output_suffixes("grey")


def write_phase(
    path: str | os.PathLike[str],
    phase: ArrayLike,
    *,
    pixel_size: ArrayLike | None = None,
    overwrite: bool = False,
) -> None:
    """Save a phase map. An interrupted write leaves no partial file.

    Args:
        path: The file. .tif, .tiff and .npy hold float32 radians, wrapped or not, with NaN for no
            data. .png holds wrapped phase in 16 bits, with no data transparent. .bmp holds it in 8
            bits, and cannot mark missing data. Black is -π in both.
        phase: Radians as floats, of shape [rows, columns].
        pixel_size: In metres, as one number or as (height, width). Only TIFF stores it.
        overwrite: Whether to replace an existing file.
    """
    path = Path(path)
    check_format(path, EXACT_FORMATS + GREY_FORMATS)
    valid = find_valid_pixels(phase, None, "phase")
    values = np.ma.getdata(phase)
    if values.dtype.kind != "f":
        raise InputTypeError(f"phase must be radians as floats, got {values.dtype}")
    radians = np.asarray(values if valid.all() else np.where(valid, values, np.nan), np.float32)
    suffix = path.suffix.lower()
    if suffix in GREY_FORMATS and not spans_one_cycle(*get_value_range(radians, valid)):
        raise InputError(f"{suffix} holds only wrapped phase; save unwrapped phase as .tif or .npy")
    metadata = Metadata(pixel_size=None if pixel_size is None else validate_pixel_size(pixel_size))
    write_array(path, radians, overwrite=overwrite, metadata=metadata)


def write_array(
    path: Path, values: Pixels | DaskArray, *, overwrite: bool, metadata: Metadata | None = None
) -> None:
    """Save a map or a stack. An interrupted write leaves no partial file.

    Args:
        path: The file. A stack requires one of `EXACT_FORMATS`.
        values: Of shape [rows, columns] or [frames, rows, columns]. A Dask array is computed one
            chunk of frames at a time.
        overwrite: Whether to replace an existing file.
        metadata: The units, pixel size and frame rate, for a format that can store them.
    """
    writers = get_array_writers()
    check_format(path, tuple(writers) if values.ndim == 2 else EXACT_FORMATS)
    shape = tuple(int(length) for length in values.shape)
    stream = ArrayStream(_iterate_frames(values), shape, values.dtype, metadata or Metadata())
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        writers[path.suffix.lower()].write(temporary_path, stream)


def check_format(path: Path, allowed: tuple[str, ...]) -> None:
    """Raise `InputError` unless the extension of the output `path` is among `allowed`."""
    if path.suffix.lower() not in allowed:
        raise InputError(f"cannot save this result as {path}; end the name in {', '.join(allowed)}")


def _iterate_frames(values: Pixels | DaskArray) -> Iterator[Pixels]:
    if values.ndim == 2:
        yield np.asarray(values)
    elif isinstance(values, np.ndarray):
        yield from values
    else:
        for chunk_index in range(values.numblocks[0]):
            yield from np.asarray(values.blocks[chunk_index])
