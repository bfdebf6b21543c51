"""Files to radians. Grey levels are converted here and nowhere else."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, Shape
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import TWO_PI, find_valid_pixels, wrap_phase
from unspeckle.core.stated_units import check_variable_is_phase, get_unit_period
from unspeckle.io.formats import open_stack, read_single_frame
from unspeckle.io.period import find_period, is_grey_levels
from unspeckle.io.roi import is_roi, read_roi_mask
from unspeckle.io.stack import Frame, Metadata, Role, Stack

_BLOCK_PIXEL_COUNT = 2**16  # converted at a time, which bounds the temporary arrays
_SAMPLE_FRAME_COUNT = 6
_MAX_GREY_FRACTION = 0.15  # of the pixels of a mask


class PhaseScale(NamedTuple):
    """How the stored values of a whole input map to radians.

    Attributes:
        period: The values in one fringe. None for radians or a complex field.
        origin: The phase of the value zero, in radians.
        encoding: The `describe_encoding` of the frames to which the scale applies, if it is known.
    """

    period: float | None
    origin: float = 0.0
    encoding: str | None = None


@dataclass(frozen=True)
class Reading:
    """A phase map from a file.

    Attributes:
        data: Wrapped radians or a complex field, of shape [rows, columns]. NaN is no data.
        period: The file's values in one fringe. None for radians or a complex field.
        metadata: What the file states.
    """

    data: FloatArray | ComplexArray
    period: float | None
    metadata: Metadata


def read_phase(
    path: str | os.PathLike[str],
    *,
    period: float | None = None,
    mask: ArrayLike | None = None,
    variable: str | None = None,
) -> FloatArray:
    """Read a wrapped phase map from an image, an array file or a table of text.

    Floats are radians, unless the file states another unit. Integers are grey levels: black is -π,
    and the levels in one fringe are estimated from the 2π jumps.

    Args:
        path: The file. Its format is detected from its content.
        period: The file's values in one fringe, such as 256 or 4096. Default: estimated.
        mask: True where the data is valid, of shape [rows, columns]. The other pixels have no
            effect on the estimate of the period.
        variable: The array to read from a file that holds several. FILE:VARIABLE is equivalent.

    Returns:
        Float32 radians in [-π, π], of shape [rows, columns]. NaN where the file has no data or
        `mask` is False.

    Raises:
        InputError: If the file is in colour, has lossy compression, holds another quantity or does
            not look like wrapped phase.
    """
    data = read_map(Path(path), period=period, mask=mask, variable=variable).data
    return np.asarray(np.angle(data) if np.iscomplexobj(data) else data, np.float32)


def read_map(
    path: Path,
    *,
    period: float | None = None,
    mask: ArrayLike | Path | None = None,
    variable: str | None = None,
    role: Role = "phase",
) -> Reading:
    """Read one map with its period and metadata. A complex field keeps its amplitude.

    The arguments are those of `read_phase` and `open_stack`; `mask` may also be a mask file.
    """
    frame = read_single_frame(path, variable, role)
    return convert_to_phase(frame, str(path), period, resolve_mask(mask, frame.values.shape))


class MapReader:
    """The phase maps of an open stack, all on one scale. `open_maps` creates it.

    Attributes:
        frame_count: The number of maps.
        metadata: What the file states.
    """

    def __init__(
        self, stack: Stack, name: str, period: float | None, mask: ArrayLike | None
    ) -> None:
        self.frame_count = stack.frame_count
        self.metadata = stack.metadata
        self._stack = stack
        self._name = name
        self._period = period
        self._mask = mask
        self._scale: PhaseScale | None = None

    def read_map(self, index: int) -> Reading:
        """Read the map at `index`, counted from 0."""
        frame = self._stack.read_frame(index)
        if self._scale is None:
            sample = [frame, *self._read_sample_frames(index)]
            self._scale = find_phase_scale(sample, self._name, period=self._period, mask=self._mask)
        name = self._name if self.frame_count == 1 else f"frame {index} of {self._name}"
        data = apply_phase_scale(frame, self._scale, name, self._mask)
        return Reading(data, self._scale.period, frame.metadata)

    def _read_sample_frames(self, excluded_index: int) -> Iterator[Frame]:
        indices = np.linspace(0, self.frame_count - 1, _SAMPLE_FRAME_COUNT).astype(int).tolist()
        for index in sorted(set(indices) - {excluded_index}):
            with suppress(InputError):  # it is reported when that frame is requested
                yield self._stack.read_frame(index)


@contextmanager
def open_maps(
    path: Path,
    *,
    period: float | None = None,
    mask: ArrayLike | Path | None = None,
    variable: str | None = None,
    role: Role = "phase",
) -> Iterator[MapReader]:
    """Open a file of one or more phase maps. The arguments are those of `read_map`."""
    with open_stack(path, variable, role) as stack:
        yield MapReader(stack, str(path), period, resolve_mask(mask, stack.shape))


def convert_to_phase(
    frame: Frame, name: str, period: float | None, mask: ArrayLike | None
) -> Reading:
    """Convert a `frame` that is a whole input. The arguments are those of `find_phase_scale`."""
    scale = find_phase_scale([frame], name, period=period, mask=mask)
    return Reading(apply_phase_scale(frame, scale, name, mask), scale.period, frame.metadata)


def find_phase_scale(
    frames: Sequence[Frame],
    name: str,
    *,
    period: float | None = None,
    mask: ArrayLike | None = None,
) -> PhaseScale:
    """Decide the period and the zero once for a whole input.

    Args:
        frames: A sample of the input's frames, all of one shape.
        name: The input, for error messages.
        period: The values in one fringe. Default: as the file states, or else estimated.
        mask: True where the data is valid, of shape [rows, columns].

    Raises:
        InputError: If the frames are not wrapped phase, or their scale cannot be determined.
    """
    if period is not None and not 0 < period < math.inf:
        raise InputError(f"period must be a positive number, got {period}")
    encoding = describe_encoding(frames[0])
    for frame in frames:
        _check_can_hold_phase(frame, name, encoding)
    metadata = frames[0].metadata
    if frames[0].values.dtype.kind == "c":
        if period is not None:
            raise InputError(f"{name} holds a complex field, which has no period; omit period")
        return PhaseScale(None, encoding=encoding)
    if period is None:
        unit_period = get_unit_period(metadata.units, name)
        check_variable_is_phase(metadata.variable, name)
        # Integers are too coarse for radians: that label describes what the levels encode.
        is_encoded = unit_period == TWO_PI and frames[0].values.dtype.kind != "f"
        if unit_period and not is_encoded:
            return PhaseScale(None if unit_period == TWO_PI else unit_period, encoding=encoding)
    sample = frames[0] if len(frames) == 1 else _join_frames(frames, name, mask)
    values = sample.values
    valid = _find_valid_pixels(sample, name, mask if len(frames) == 1 else None)
    period = period or metadata.period or find_period(values, valid, name)
    # Zero is black in unsigned grey levels. In all other data it is zero phase.
    is_signed = values.dtype.kind != "u" and np.any(values < 0, where=valid)
    if values.dtype.kind == "i" and period > 1.5 * np.iinfo(values.dtype).max:
        is_signed = np.True_  # the type's non-negative values cannot fill this period
    origin = -math.pi if is_grey_levels(values, valid) and not is_signed else 0.0
    return PhaseScale(None if period == TWO_PI and not origin else period, origin, encoding)


def apply_phase_scale(
    frame: Frame, scale: PhaseScale, name: str, mask: ArrayLike | None = None
) -> FloatArray | ComplexArray:
    """Convert one frame of an input.

    Args:
        frame: The stored values.
        scale: The result of `find_phase_scale` for the input.
        name: The frame, for error messages.
        mask: True where the data is valid, of shape [rows, columns].

    Returns:
        Float32 radians in [-π, π] or a complex field, of shape [rows, columns]. NaN is no data.
    """
    _check_can_hold_phase(frame, name, scale.encoding)
    values = frame.values
    valid = _find_valid_pixels(frame, name, mask)
    if values.dtype.kind == "c":
        return np.where(valid, values, np.nan)
    radians_per_value = TWO_PI / (scale.period or TWO_PI)
    radians = np.empty(values.shape, np.float32)
    block_row_count = math.ceil(_BLOCK_PIXEL_COUNT / values.shape[1])
    for start in range(0, len(values), block_row_count):
        rows = slice(start, start + block_row_count)
        block = np.where(valid[rows], values[rows].astype(np.float64), np.nan)
        block = block * radians_per_value + scale.origin
        # π in float32 exceeds π, but is not wrapped to the opposite sign.
        radians[rows] = np.where(abs(block) <= np.float32(math.pi), block, wrap_phase(block))
    return radians


def describe_encoding(frame: Frame) -> str:
    """Describe the dtype and the stated scale of `frame`. Only equal encodings share a scale."""
    dtype = frame.values.dtype
    encoding = {"f": "floats", "c": "complex numbers"}.get(dtype.kind, str(dtype))
    try:
        period = get_unit_period(frame.metadata.units, "the frame") or frame.metadata.period
    except InputError:
        return f"{encoding} in {frame.metadata.units}"
    return f"{encoding} with period {period:g}" if period and period != TWO_PI else encoding


def _check_can_hold_phase(frame: Frame, name: str, encoding: str | None) -> None:
    if frame.values.dtype.kind == "b":
        raise InputError(f"{name} has only black and white, like a mask; give the phase map")
    if frame.metadata.channel:
        raise InputError(f"{name} is in colour, like a false-colour plot; export grey levels")
    if codec := frame.metadata.lossy_compression:
        raise InputError(
            f"{name} has lossy compression ({codec}), which corrupts the 2π jumps of a phase map; "
            "export it as PNG or TIFF"
        )
    if encoding not in (None, describe_encoding(frame)):
        raise InputError(
            f"{name}: the maps are stored as {encoding} and as {describe_encoding(frame)}; "
            "save them all in the same way"
        )


def _find_valid_pixels(frame: Frame, name: str, mask: ArrayLike | None) -> BoolArray:
    values = frame.values if frame.valid is None else np.ma.masked_array(frame.values, ~frame.valid)
    return find_valid_pixels(values, mask, name)


def _join_frames(frames: Sequence[Frame], name: str, mask: ArrayLike | None) -> Frame:
    """Concatenate `frames` along the rows, separated by invalid rows that prevent false jumps."""
    value_blocks = []
    valid_blocks = []
    for frame in frames:
        if frame.values.shape != frames[0].values.shape:
            raise InputError(
                f"the maps of {name} have the shapes {frames[0].values.shape} and "
                f"{frame.values.shape}; they must be equal"
            )
        valid = find_valid_pixels(np.ones(frame.values.shape, bool), mask, name)
        if frame.valid is not None:
            valid &= frame.valid
        value_blocks += [frame.values, frame.values[:1]]
        valid_blocks += [valid, np.zeros_like(valid[:1])]
    return Frame(np.vstack(value_blocks), np.vstack(valid_blocks))


def read_mask(path: str | os.PathLike[str], *, shape: Shape | None = None) -> BoolArray:
    """Read a mask from an image, an array file or an ImageJ ROI.

    Args:
        path: The file. Grey pixels of a soft edge are rounded to black or white, and transparent
            pixels count as black.
        shape: The rows and columns of the map. Only an ImageJ .roi or RoiSet.zip requires it.

    Returns:
        True where the file is white or non-zero, or inside an ROI, of shape [rows, columns].
    """
    path = Path(path)
    if is_roi(path):
        if shape is None:
            raise InputError(f"{path} is an ImageJ ROI, which has no size; give the map's shape")
        return read_roi_mask(path, shape)
    frame = read_single_frame(path, role="mask")
    levels = np.where(_find_valid_pixels(frame, f"the mask {path}", None), np.abs(frame.values), 0)
    white = float(levels.max())
    if np.mean((levels > white / 4) & (levels < white * 3 / 4)) > _MAX_GREY_FRACTION:
        raise InputError(f"the mask {path} is largely grey; make valid pixels white, others black")
    return levels > white / 2


def resolve_mask(mask: ArrayLike | Path | None, shape: Shape) -> ArrayLike | None:
    """Read `mask` for a map of `shape` if it is a path, and otherwise return it unchanged."""
    return read_mask(mask, shape=shape) if isinstance(mask, Path) else mask
