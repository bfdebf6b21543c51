"""An open file of frames with its metadata, whatever its format."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from numpy.typing import NDArray

from unspeckle.core.arrays import BoolArray, FloatArray, Shape
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.core.phase import check_size
from unspeckle.io.images import (
    CHANNELS,
    TRANSPOSING_ORIENTATIONS,
    apply_orientation,
    find_lit_channel,
    is_grey,
)

MAX_FRAME_COUNT = 20_000_000
MAX_VALUES_IN_MEMORY = 2**30

type Role = Literal["phase", "raw_phase", "frames", "mask"]
type Pixels = NDArray[Any]  # any numeric dtype, as the file stores it


@dataclass(frozen=True)
class Metadata:
    """What a file states about its data. A field is None where the file states nothing.

    Attributes:
        format: The name of the file format.
        variable: The name of the array, in a file that can hold several.
        units: The unit of the values, as the file spells it.
        period: The values in one fringe.
        pixel_size: The height and width of a pixel, in metres.
        frame_rate: Frames per second, if the frames are evenly spaced in time.
        time: The time of each frame in seconds, of shape [frames], if the file has timestamps.
        lossy_compression: The name of the codec, if it does not preserve the values.
        channel: The colour channel that was read, or "mosaic" for raw Bayer data.
    """

    format: str | None = None
    variable: str | None = None
    units: str | None = None
    period: float | None = None
    pixel_size: PixelSize | None = None
    frame_rate: float | None = None
    time: FloatArray | None = field(default=None, repr=False, compare=False)
    lossy_compression: str | None = None
    channel: str | None = None


class Frame(NamedTuple):
    """One decoded frame.

    Attributes:
        values: The stored values, of shape [rows, columns].
        valid: False where a pixel is transparent or a fill value. None if the file marks neither.
        metadata: The metadata of the file.
    """

    values: Pixels
    valid: BoolArray | None = None
    metadata: Metadata = Metadata()


@dataclass(frozen=True)
class ReadRequest:
    """The arguments of a reader.

    Attributes:
        path: The file, or the directory of a Zarr store.
        variable: The array that the user selected, in a file that holds several.
        role: What the data is for. It selects the default variable, and only "frames" may be in
            colour.
        channel: The colour channel that the user selected.
    """

    path: Path
    variable: str | None = None
    role: Role = "phase"
    channel: str | None = None


@dataclass(frozen=True)
class Decoder:
    """What a reader returns after it has parsed the header.

    Attributes:
        frame_count: The number of frames.
        shape: The rows and columns of a frame as stored.
        decode_frame: Returns the frame at an index. Its values may be [rows, columns, 3] for RGB.
        metadata: What the header states.
        close: Releases the file.
        orientation: The Exif orientation, from 1 (as stored) to 8.
    """

    frame_count: int
    shape: Shape
    decode_frame: Callable[[int], Frame]
    metadata: Metadata = field(default_factory=Metadata)
    close: Callable[[], object] = lambda: None
    orientation: int = 1

    def __post_init__(self) -> None:
        check_size(self.shape, "a frame")
        if not 0 < self.frame_count <= MAX_FRAME_COUNT:
            raise InputError(
                f"the frame count is {self.frame_count:,}; the limit is 1 to {MAX_FRAME_COUNT:,}"
            )


class Stack:
    """An open file whose frames are decoded on demand. It is a context manager, not thread-safe.

    Attributes:
        frame_count: The number of frames.
        shape: The rows and columns of a frame.
        metadata: What the file states. Its `channel` is known once a frame has been read.
    """

    def __init__(self, request: ReadRequest, format_name: str, decoder: Decoder) -> None:
        self._request = request
        self._decoder = decoder
        self.frame_count = decoder.frame_count
        self.shape = decoder.shape
        self.metadata = replace(decoder.metadata, format=decoder.metadata.format or format_name)
        if decoder.orientation in TRANSPOSING_ORIENTATIONS:
            self.shape = self.shape[::-1]
            if pixel_size := self.metadata.pixel_size:
                self.metadata = replace(self.metadata, pixel_size=pixel_size[::-1])

    def read_frame(self, index: int) -> Frame:
        """Decode the frame at `index`, counted from 0, as one channel in display orientation."""
        if not 0 <= index < self.frame_count:
            raise IndexError(f"index must be from 0 to {self.frame_count - 1}, got {index}")
        prefix = f"frame {index} of " if self.frame_count > 1 else ""
        with translate_decoding_errors(f"{prefix}{self._request.path}", str(self.metadata.format)):
            values, valid, _ = self._decoder.decode_frame(index)
            values = self._select_channel(values, valid)
        orientation = self._decoder.orientation
        if valid is not None:
            valid = apply_orientation(valid, orientation)
        return Frame(apply_orientation(values, orientation), valid, self.metadata)

    def close(self) -> None:
        """Release the file."""
        self._decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _select_channel(self, values: Pixels, valid: BoolArray | None) -> Pixels:
        channel = self._request.channel
        if values.ndim == 2:
            if channel is not None:
                raise InputError(f"the frames have one channel; omit channel={channel!r}")
            return values
        if is_grey(values, valid):
            return values[..., 0]
        if self._request.role != "frames":
            raise InputError("the image is in colour, like a false-colour plot; export grey levels")
        if self.metadata.channel is None:
            self.metadata = replace(self.metadata, channel=channel or find_lit_channel(values))
        return values[..., CHANNELS.index(str(self.metadata.channel))]


@contextmanager
def translate_decoding_errors(name: str, format_name: str) -> Iterator[None]:
    """Report a reader's failure as an `InputError` that starts with `name`, the file or frame.

    Decoding libraries raise arbitrary exception types on a corrupt file, so all are translated.
    """
    try:
        yield
    except MemoryError:
        raise
    except InputError as error:
        raise type(error)(f"{name}: {error}") from error
    except Exception as error:
        raise InputError(f"{name} cannot be read as {format_name}: {error}") from error


def check_fits_in_memory(shape: Shape) -> None:
    """Raise `InputError` if an array of `shape` is too large to load at once."""
    if math.prod(shape) > MAX_VALUES_IN_MEMORY:
        raise InputError(
            f"the shape {shape} is past the limit of {MAX_VALUES_IN_MEMORY:,} values in memory; "
            "a longer series streams from TIFF, .npy, HDF5 or Zarr"
        )
