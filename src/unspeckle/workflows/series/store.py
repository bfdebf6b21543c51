"""The results of a series: a Zarr store during the run, and the requested format at its end."""

import json
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

import numpy as np
import xarray
import zarr
from zarr.codecs import BloscCodec

from unspeckle.core.arrays import FloatArray, Shape
from unspeckle.core.optics import PixelSize
from unspeckle.io.labelled import read_array_metadata
from unspeckle.io.output import ARRAY_LIST_ATTRIBUTE, check_output
from unspeckle.io.results import save_result
from unspeckle.io.stack import Metadata
from unspeckle.io.variables import build_coordinates, select_variable
from unspeckle.io.writing import EXACT_FORMATS, write_array
from unspeckle.workflows.series.runs import Run

SERIES_FORMATS = (".zarr", ".nc", ".h5", *EXACT_FORMATS)
_MAX_STORED_REASON_COUNT = 1000


def create_arrays(
    store: Path, attributes: Mapping[str, Mapping[str, str]], shape: Shape, chunk_length: int
) -> None:
    """Create each float32 array that `store` does not have yet. Unwritten chunks read as NaN.

    Args:
        store: The directory of a Zarr group.
        attributes: The attributes of each array, by its name.
        shape: [states, rows, columns].
        chunk_length: The states in one chunk.
    """
    group = zarr.open_group(store, mode="a")
    for name in attributes:
        if name not in group:
            group.create_array(
                name,
                shape=shape,
                chunks=(chunk_length, *shape[1:]),
                dtype=np.float32,
                fill_value=np.nan,
                compressors=BloscCodec(cname="lz4", clevel=1, shuffle="shuffle"),
                dimension_names=("time", "y", "x"),
                attributes={**attributes[name]},
            )


def write_states(store: Path, name: str, start: int, values: FloatArray) -> None:
    """Write `values`, of shape [states, rows, columns], to the array `name` at index `start`."""
    zarr.open_array(store / name, mode="r+")[start : start + len(values)] = values


def read_states(store: Path, name: str, start: int, stop: int) -> FloatArray:
    """Read the states from `start` up to `stop` of the array `name`."""
    return np.asarray(zarr.open_array(store / name, mode="r")[start:stop])


def compute_state_times(
    metadata: Metadata, state_count: int, frames_per_state: int = 1, frame_rate: float | None = None
) -> FloatArray | None:
    """Return the time of each state's first frame in seconds, or None if it is unknown.

    Args:
        metadata: What the input states.
        state_count: The number of states.
        frames_per_state: The number of consecutive frames in each.
        frame_rate: States per second, which overrides `metadata`.
    """
    if frame_rate:
        return np.arange(state_count) / frame_rate
    if metadata.time is not None:
        return metadata.time[::frames_per_state]
    if metadata.frame_rate:
        return np.arange(state_count) * frames_per_state / metadata.frame_rate
    return None


def build_description(
    shape: Shape,
    missing: Mapping[int, str],
    time: FloatArray | None,
    pixel_size: PixelSize | None,
    attributes: Mapping[str, object],
) -> xarray.Dataset:
    """Build the coordinates, the attributes and the variable `missing` of a series.

    Args:
        shape: [states, rows, columns].
        missing: The reason for each state that has no result, by index.
        time: In seconds, of shape [states], if known.
        pixel_size: The height and width of a pixel in metres, if known.
        attributes: The provenance of the result.
    """
    indices = np.arange(shape[0])
    is_missing = np.isin(indices, list(missing))
    reasons = dict(islice(sorted(missing.items()), _MAX_STORED_REASON_COUNT))
    return xarray.Dataset(
        {"missing": ("time", is_missing, {"long_name": "whether the frame has no result"})},
        {
            "time": ("time", indices, {"units": "frame"})
            if time is None
            else ("time", time, {"units": "s"}),
            **build_coordinates(shape[1:], pixel_size),
        },
        {**attributes, "missing_frames": json.dumps(reasons)},
    )


def get_input_attributes(metadata: Metadata, period: float | None) -> dict[str, object]:
    """Return the attributes that record how the input was read."""
    attributes = {
        "period": period,
        "channel": metadata.channel,
        "lossy_compression": metadata.lossy_compression,
    }
    return {name: value for name, value in attributes.items() if value}


def publish_results(
    run: Run, description: xarray.Dataset, output: Path, inputs: Iterable[Path | None]
) -> None:
    """Complete the results of `run` with `description`, and only then create `output`.

    Args:
        run: The run whose stages have all completed.
        description: From `build_description`.
        output: A path with one of `SERIES_FORMATS`.
        inputs: The files that the run read, which are never replaced.
    """
    store = run.results_directory
    names = {*zarr.open_group(store, mode="r").array_keys(), *map(str, description.variables)}
    description = description.assign_attrs({ARRAY_LIST_ATTRIBUTE: " ".join(sorted(names))})
    description.to_zarr(store, mode="a", consolidated=False)
    overwrite = run.options.overwrite
    check_output(output, overwrite=overwrite, inputs=inputs)  # it may have appeared meanwhile
    if output.suffix.lower() == ".zarr":
        if output.exists():
            output.rename(run.directory / "replaced")
        store.rename(output)
        return
    result = xarray.open_zarr(store, consolidated=False)
    if output.suffix.lower() in EXACT_FORMATS:
        values = result[select_variable(result)]
        write_array(output, values.data, overwrite=overwrite, metadata=read_array_metadata(values))
    else:
        save_result(output, result, overwrite=overwrite)
