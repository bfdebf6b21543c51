"""Files of frames as a lazy array."""

import dask.array
import numpy as np
import xarray
from numpy.typing import DTypeLike

from unspeckle.core.arrays import NumericArray
from unspeckle.core.exceptions import InputError
from unspeckle.io.frames import FrameSource
from unspeckle.io.stack import Role
from unspeckle.io.variables import build_coordinates
from unspeckle.workflows.series.identity import compute_digest
from unspeckle.workflows.series.sources import (
    FrameBlock,
    FrameConverter,
    FrameSeries,
    get_chunk_length,
    split_into_chunks,
)
from unspeckle.workflows.series.store import compute_state_times


def open_series(
    source: FrameSource,
    *,
    phase: bool = True,
    period: float | None = None,
    variable: str | None = None,
    channel: str | None = None,
) -> xarray.DataArray:
    """Open a stack, a directory or a pattern as a lazy array.

    Args:
        source: As for `read_frames`.
        phase: Convert to wrapped radians, as `read_phase` does. False keeps the recorded values.
        period: As for `read_phase`. One period applies to all frames.
        variable: As for `read_phase`.
        channel: As for `read_frames`.

    Returns:
        An array on the dimensions time, y and x. It has coordinates in seconds and metres where
        the files state them.
    """
    if period is not None and not phase:
        raise InputError("period applies only with phase=True")
    role: Role = "phase" if phase else "frames"
    series = FrameSeries(source, variable=variable, role=role, channel=channel)
    if phase:
        series.convert_to_phase(period, None)
    series.close()
    sample = series.sample_frames[0]
    dtype = sample.values.dtype
    if dtype.kind != "c" and phase:
        dtype = np.dtype(np.float32)
    elif sample.valid is not None:
        dtype = np.promote_types(dtype, np.float32)
    name = f"read-{compute_digest(series.digest, series.converter, series.metadata)}"
    chunks = split_into_chunks(series.frame_count, get_chunk_length(series.shape))
    graph = {
        (name, index, 0, 0): (_read_block, series.converter, series.select(x.start, x.stop), dtype)
        for index, x in enumerate(chunks)
    }
    chunk_sizes = (tuple(map(len, chunks)), *((length,) for length in series.shape))
    coordinates = {}
    if (time := compute_state_times(series.metadata, series.frame_count)) is not None:
        coordinates["time"] = ("time", time, {"units": "s"})
    if series.metadata.pixel_size:
        coordinates |= build_coordinates(series.shape, series.metadata.pixel_size)
    frames = dask.array.Array(graph, name, chunk_sizes, dtype)
    return xarray.DataArray(frames, coordinates, ("time", "y", "x"))


def _read_block(converter: FrameConverter, frames: FrameBlock, dtype: DTypeLike) -> NumericArray:
    return np.array([converter.read_values(frames, index) for index in range(len(frames))], dtype)
