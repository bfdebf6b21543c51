"""Describing what a file holds, and how it would be read."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unspeckle.acquisition.sideband import find_sideband
from unspeckle.core.arrays import Shape
from unspeckle.core.exceptions import InputError, InputTypeError
from unspeckle.io.formats import open_stack
from unspeckle.io.frames import FrameSource, fill_invalid_pixels, list_frame_files
from unspeckle.io.reading import open_maps
from unspeckle.io.roi import is_roi
from unspeckle.io.stack import Metadata


@dataclass(frozen=True)
class FileContent:
    """The frames of one file, judged by the first of them.

    Attributes:
        metadata: What the file states.
        frame_count: The number of frames.
        shape: The rows and columns of a frame.
        dtype: The type of the stored values.
        value_range: Their minimum and maximum, as magnitudes if complex. None without data.
        no_data_fraction: The fraction of pixels that have no data.
        period: The values in one fringe, if the frame is phase in another unit than radians.
        phase_error: Why the frame is refused as phase. None if it is accepted.
        sideband: For a frame that is not phase, the centre of its sideband if it has one, in
            cycles per pixel as (y, x).
    """

    metadata: Metadata
    frame_count: int
    shape: Shape
    dtype: np.dtype[np.generic]
    value_range: tuple[float, float] | None
    no_data_fraction: float
    period: float | None
    phase_error: str | None
    sideband: tuple[float, float] | None


@dataclass(frozen=True)
class SourceDescription:
    """The `paths` of a source, and the `content` of the first, which is None for an ImageJ ROI."""

    paths: list[Path]
    content: FileContent | None


def describe_source(
    source: FrameSource,
    *,
    variable: str | None = None,
    period: float | None = None,
    channel: str | None = None,
) -> SourceDescription:
    """Describe a file, a directory or a pattern.

    The arguments are those of `read_frames` and `read_phase`.
    """
    paths = list_frame_files(source)
    if is_roi(paths[0]):
        return SourceDescription(paths, None)
    return SourceDescription(paths, _describe_file(paths[0], variable, period, channel))


def _describe_file(
    path: Path, variable: str | None, period: float | None, channel: str | None
) -> FileContent:
    # The role "phase" selects the array, and the role "frames" then admits colour.
    with open_stack(path, variable) as stack:
        variable = stack.metadata.variable
    with open_stack(path, variable, "frames", channel) as stack:
        frame = stack.read_frame(0)
    values = fill_invalid_pixels(frame)
    finite = values[np.isfinite(values)]
    if np.iscomplexobj(finite):
        finite = abs(finite)
    phase_error = None
    sideband = None
    try:
        with open_maps(path, period=period, variable=variable) as maps:
            period = maps.read_map(0).period
    except InputError as error:
        period = None
        phase_error = str(error)
        with suppress(InputError, InputTypeError):
            sideband = find_sideband(values).centre
    return FileContent(
        metadata=frame.metadata,
        frame_count=stack.frame_count,
        shape=stack.shape,
        dtype=frame.values.dtype,
        value_range=(float(finite.min()), float(finite.max())) if finite.size else None,
        no_data_fraction=1 - finite.size / values.size,
        period=period,
        phase_error=phase_error,
        sideband=sideband,
    )
