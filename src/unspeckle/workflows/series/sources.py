"""The frames of a series, in files or in an array, of which each task reads its own range."""

import math
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import BoolArray, NumericArray, Shape
from unspeckle.core.dimensions import order_dimensions
from unspeckle.core.exceptions import InputError, InputTypeError, UnspeckleError
from unspeckle.core.phase import find_valid_pixels
from unspeckle.io.formats import open_stack
from unspeckle.io.frames import (
    FrameSource,
    fill_invalid_pixels,
    get_frame_format,
    list_sequence_files,
)
from unspeckle.io.images import CHANNELS
from unspeckle.io.labelled import read_array_metadata
from unspeckle.io.reading import PhaseScale, apply_phase_scale, find_phase_scale, resolve_mask
from unspeckle.io.stack import MAX_FRAME_COUNT, Frame, Metadata, ReadRequest, Role, Stack
from unspeckle.workflows.series.identity import compute_digest, compute_file_digest
from unspeckle.workflows.series.runs import TaskRecord, UnresumableRunError

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

type SeriesSource = FrameSource | ArrayLike
type FrameBlock = FileFrames | NumericArray

_MAX_CHUNK_PIXEL_COUNT = 2**22
_MAX_CHUNK_LENGTH = 32
_MAX_SLAB_BYTES = 2**28  # of a lazy array, computed at a time
_SAMPLE_FRAME_COUNT = 6
_RECHECKED_CHUNK_COUNT = 8  # of an array, which are read again at the end of a run


class _StackReader:
    """One file of many frames. It stays open, since indexing a long TIFF takes seconds."""

    def __init__(self, request: ReadRequest, digest: str) -> None:
        self.request = request
        self._digest = digest
        self._lock = threading.Lock()
        self._stack: Stack | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _get_worker_stack_reader, (self.request, self._digest)

    def read_frame(self, index: int) -> Frame:
        with self._lock:
            return self.open().read_frame(index)

    def open(self) -> Stack:
        if self._stack is None:
            self._stack = _open_request(self.request)
            self._finalizer = weakref.finalize(self, self._stack.close)
        return self._stack

    def close(self) -> None:
        if self._stack is not None:
            self._stack = None
            self._finalizer()


@lru_cache(maxsize=1)
def _get_worker_stack_reader(request: ReadRequest, digest: str) -> _StackReader:
    return _StackReader(request, digest)


def _open_request(request: ReadRequest) -> Stack:
    return open_stack(request.path, request.variable, request.role, request.channel)


class FileFrames:
    """A picklable range of the frames of one stack, or of a list of files with one frame each."""

    def __init__(self, source: _StackReader | Sequence[ReadRequest], indices: range) -> None:
        self._source = source
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, start: int, stop: int) -> FileFrames:
        """Return the frames from `start` up to `stop`."""
        source = self._source
        return FileFrames(
            source if isinstance(source, _StackReader) else source[start:stop],
            self.indices[start:stop],
        )

    def get_name(self, index: int) -> str:
        """Return the name of the frame at `index`, for an error message."""
        if isinstance(self._source, _StackReader):
            return f"frame {self.indices[index]} of {self._source.request.path}"
        return str(self._source[index].path)

    def read_frame(self, index: int) -> Frame:
        """Decode the frame at `index`, or raise an `UnspeckleError` that names it."""
        if isinstance(self._source, _StackReader):
            return self._source.read_frame(self.indices[index])
        with _open_request(self._source[index]) as stack:
            if stack.frame_count > 1:
                raise InputError(
                    f"{self.get_name(index)} holds {stack.frame_count} frames; a series is one "
                    "stack, or files of one frame each"
                )
            return stack.read_frame(0)


@dataclass(frozen=True)
class FrameConverter:
    """How the stored frames of one series become arrays.

    Attributes:
        frame_format: The shape and type that every frame in a file must have.
        scale: The conversion to radians, or None to keep the values as recorded.
        array_metadata: The unit of an array's frames. A frame of a file has its own metadata.
    """

    frame_format: str = ""
    scale: PhaseScale | None = None
    array_metadata: Metadata = field(default_factory=Metadata)

    def read_values(self, frames: FrameBlock, index: int) -> NumericArray:
        """Return the frame at `index` of `frames`, of shape [rows, columns]; NaN is no data."""
        name = frames.get_name(index) if isinstance(frames, FileFrames) else "the frame"
        frame = _read_frame(frames, index, self.array_metadata)
        if self.frame_format and get_frame_format(frame) != self.frame_format:
            raise InputError(
                f"{name} is {get_frame_format(frame)}, but the others are {self.frame_format}"
            )
        if self.scale is None:
            return fill_invalid_pixels(frame)
        return apply_phase_scale(frame, self.scale, name)


def _read_frame(frames: FrameBlock, index: int, array_metadata: Metadata) -> Frame:
    if isinstance(frames, FileFrames):
        return frames.read_frame(index)
    values = frames[index]
    valid = ~np.ma.getmask(values) if np.ma.is_masked(values) else None
    return Frame(np.ma.getdata(values), valid, array_metadata)


class FrameSeries:
    """The input of a series.

    Attributes:
        frame_count: The number of frames, gaps included.
        shape: The rows and columns of a frame.
        paths: The absolute paths of the files; empty for an array.
        digest: Changes with the files. An array is verified chunk by chunk instead.
        metadata: What the files or the array's labels state.
        sample_frames: A few readable frames, spread over the series.
        converter: Reads a frame of the result of `select`.
    """

    def __init__(
        self,
        source: SeriesSource,
        *,
        variable: str | None = None,
        role: Role = "phase",
        channel: str | None = None,
        exclude: Path | None = None,
    ) -> None:
        """Parse the headers and read the sample frames.

        Args:
            source: Files as for `read_frames`, or an array of shape [frames, rows, columns].
            variable: As for `open_stack`.
            role: As for `open_stack`.
            channel: As for `open_stack`.
            exclude: A mask file that may lie among the frames.
        """
        self.paths: list[Path] = []
        self.metadata = Metadata()
        self.converter = FrameConverter()
        self._reader: _StackReader | None = None
        self._slab_start = 0
        self._slab: NumericArray = np.empty(0)
        self._frames: FrameBlock | DaskArray
        if hasattr(source, "ndim"):
            if variable or channel:
                raise InputError("variable and channel apply to files, not to an array")
            self._open_array(cast(NumericArray, source))
        elif isinstance(source, str | os.PathLike | list | tuple):
            paths = list_sequence_files(cast(FrameSource, source), exclude)
            # A cluster's workers have another working directory.
            self._open_files([ReadRequest(x.absolute(), variable, role, channel) for x in paths])
        else:
            raise InputTypeError(f"source must be files or an array, got {type(source).__name__}")
        self.shape: Shape = self.sample_frames[0].values.shape

    @property
    def frame_count(self) -> int:
        return len(self._frames)

    def close(self) -> None:
        """Release the open file, if there is one. A later read opens it again."""
        if self._reader:
            self._reader.close()

    def convert_to_phase(self, period: float | None, mask: BoolArray | None) -> None:
        """Make `converter` return radians, with one period and one zero for all frames.

        Args:
            period: The values in one fringe. By default it is estimated for files, and an array
                is radians unless it states another unit.
            mask: True where the data is valid. The other pixels do not affect the estimate.
        """
        if self.paths or period is not None or self.metadata.units:
            name = str(self.paths[0]) if self.paths else "the array"
            scale = find_phase_scale(self.sample_frames, name, period=period, mask=mask)
            if self.paths or scale.period:
                self.converter = replace(self.converter, scale=scale)

    def select(self, start: int, stop: int, *, lazily: bool = False) -> FrameBlock:
        """Return the frames from `start` up to `stop`, for `converter`.

        Args:
            start: The index of the first frame.
            stop: The index after the last frame.
            lazily: Leave a Dask array uncomputed. Dask computes it if it is a task's argument.
        """
        frames = self._frames
        if isinstance(frames, FileFrames):
            return frames.select(start, stop)
        if lazily or isinstance(frames, np.ndarray):
            return cast(NumericArray, frames[start:stop])
        return self._compute_frames(frames, start, min(stop, len(frames)))

    def read_values(self, index: int) -> NumericArray:
        """Return the frame at `index`, as `converter` reads it."""
        block = self.select(index, index + 1, lazily=True)
        return self.converter.read_values(_compute_block(block), 0)

    def matches_records(self, records: Iterable[TaskRecord]) -> bool:
        """Return whether an array still has the content that the tasks of `records` read."""
        return all(
            compute_checksum(self.select(*record.frame_range)) == record.checksum
            for record in sorted(records, key=lambda record: record.frame_range)
        )

    def check_unchanged(self, records: Sequence[TaskRecord]) -> None:
        """Raise `UnresumableRunError` if the input has changed since `records` were made."""
        self._slab = np.empty(0)
        stride = math.ceil(len(records) / _RECHECKED_CHUNK_COUNT)
        is_changed = self.paths and compute_file_digest(*self.paths) != self.digest
        if is_changed or not self.matches_records(records[::stride]):
            raise UnresumableRunError(
                "the input changed during the run, so no output was written; repeat the command "
                "once the input is complete"
            )

    def _open_array(self, array: NumericArray) -> None:
        import dask.array
        import xarray

        if array.ndim != 3:
            raise InputError(f"a series has shape [frames, rows, columns], got {array.shape}")
        source: object = array
        if isinstance(source, xarray.DataArray):
            self.metadata = read_array_metadata(source)
            self.converter = FrameConverter(array_metadata=replace(self.metadata, time=None))
            labelled = order_dimensions(source)
            if labelled.chunks is None and "source" in labelled.encoding:  # it is still in its file
                labelled = labelled.chunk({labelled.dims[0]: "auto"})
            source = labelled.data
        if not isinstance(source, np.ndarray | dask.array.Array):  # such as Zarr or h5py
            source = dask.array.from_array(source, chunks=("auto", -1, -1), name=False)
        values = self._frames = cast("NumericArray | DaskArray", source)
        self.digest = compute_digest(values.shape, values.dtype)
        _check_frame_count(self.frame_count)
        sample = _compute_block(values[_spread_indices(self.frame_count)])
        self.sample_frames = [
            _read_frame(sample, index, self.metadata) for index in range(len(sample))
        ]

    def _open_files(self, requests: list[ReadRequest]) -> None:
        self.paths = [request.path for request in requests]
        self.digest = compute_file_digest(*self.paths)
        if len(requests) == 1:
            self._reader = _StackReader(requests[0], self.digest)
            frames = FileFrames(self._reader, range(self._reader.open().frame_count))
            candidates: Sequence[int] = frames.indices
        else:
            frames = FileFrames(requests, range(len(requests)))
            candidates = [i for i, path in enumerate(self.paths) if path.exists()] or frames.indices
        _check_frame_count(len(frames))
        indices = [candidates[position] for position in _spread_indices(len(candidates))]
        sample = []
        for index in indices:
            with suppress(UnspeckleError):
                sample.append(frames.read_frame(index))
        sample = sample or [frames.read_frame(indices[0])]  # which raises the cause
        formats = [get_frame_format(frame) for frame in sample]
        self.converter = FrameConverter(max(formats, key=formats.count))
        self.sample_frames = [
            frame for frame in sample if get_frame_format(frame) == self.converter.frame_format
        ]
        self.metadata = self.sample_frames[0].metadata
        if len(requests) > 1:
            self.metadata = replace(self.metadata, time=None)
        if self.metadata.channel in CHANNELS:  # one channel for every file and every worker
            requests = [replace(request, channel=self.metadata.channel) for request in requests]
            if self._reader:
                self._reader.request = requests[0]
        self._frames = FileFrames(self._reader or requests, frames.indices)

    def _compute_frames(self, array: DaskArray, start: int, stop: int) -> NumericArray:
        """Compute up to the end of a chunk of `array`, so that no chunk is computed repeatedly."""
        slab_stop = self._slab_start + len(self._slab)
        if not self._slab_start <= start < stop <= slab_stop:
            boundaries = np.cumsum(array.chunks[0])
            max_length = _MAX_SLAB_BYTES * len(array) // array.nbytes
            new_stop = max(min(boundaries[boundaries >= stop][0], start + max_length), stop)
            if self._slab_start <= start < slab_stop:
                parts = [
                    self._slab[start - self._slab_start :],
                    array[slab_stop:new_stop].compute(),
                ]
                is_masked = any(map(np.ma.isMaskedArray, parts))
                self._slab = np.ma.concatenate(parts) if is_masked else np.concatenate(parts)
            else:
                self._slab = array[start:new_stop].compute()
            self._slab_start = start
        return self._slab[start - self._slab_start : stop - self._slab_start]


def compute_checksum(frames: FrameBlock) -> str:
    """Return the digest of an array's `frames`. Files are identified by their metadata instead."""
    return "" if isinstance(frames, FileFrames) else compute_digest(frames)


def get_chunk_length(shape: Shape) -> int:
    """Return the number of maps of `shape` that one task processes."""
    return max(min(_MAX_CHUNK_PIXEL_COUNT // math.prod(shape), _MAX_CHUNK_LENGTH), 1)


def split_into_chunks(count: int, chunk_length: int) -> list[range]:
    """Return the indices in each chunk of a series of `count` maps."""
    return [range(count)[start : start + chunk_length] for start in range(0, count, chunk_length)]


def load_mask(mask: ArrayLike | Path | None, shape: Shape) -> BoolArray | None:
    """Read and validate `mask`, an array or a file, for maps of `shape`."""
    if mask is None:
        return None
    return find_valid_pixels(np.ones(shape, bool), resolve_mask(mask, shape), "a map")


def _compute_block(block: FrameBlock | DaskArray) -> FrameBlock:
    return block if isinstance(block, FileFrames | np.ndarray) else block.compute()


def _spread_indices(count: int) -> list[int]:
    return sorted({int(index) for index in np.linspace(0, count - 1, _SAMPLE_FRAME_COUNT)})


def _check_frame_count(count: int) -> None:
    if not 0 < count <= MAX_FRAME_COUNT:
        raise InputError(f"a series has 1 to {MAX_FRAME_COUNT:,} frames, got {count:,}")
