"""De-noising each map of a series."""

import json
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from unspeckle import __version__
from unspeckle.core.arrays import BoolArray
from unspeckle.core.exceptions import UnspeckleError
from unspeckle.core.phase import validate_phase
from unspeckle.denoising.methods import build_filter
from unspeckle.denoising.tiling import run_tiled_batch
from unspeckle.io.output import check_output
from unspeckle.io.variables import FORMAT_VERSION, get_variable_attributes
from unspeckle.io.writing import check_format
from unspeckle.models.runtime import get_model_hash
from unspeckle.workflows.series import store
from unspeckle.workflows.series.identity import compute_digest
from unspeckle.workflows.series.runs import (
    READ_STAGE,
    ProgressCallback,
    RunOptions,
    Scheduler,
    TaskRecord,
    UnresumableRunError,
    collect_missing,
    guard_files,
    open_run,
)
from unspeckle.workflows.series.sources import (
    FrameBlock,
    FrameConverter,
    FrameSeries,
    SeriesSource,
    compute_checksum,
    get_chunk_length,
    load_mask,
    split_into_chunks,
)


def denoise_series(
    source: SeriesSource,
    output: str | os.PathLike[str],
    *,
    mask: ArrayLike | Path | None = None,
    period: float | None = None,
    variable: str | None = None,
    method: str = "default",
    scheduler: Scheduler = None,
    overwrite: bool = False,
    report: ProgressCallback | None = None,
    **options: Any,
) -> dict[int, str]:
    """De-noise a series of any length into one output. A run that was stopped resumes.

    Args:
        source: Phase maps: a stack, a directory, a pattern or a list of files; or wrapped radians
            of shape [frames, rows, columns], which may be a lazy or labelled array.
        output: A .zarr store, or a .nc, .h5, .tif or .npy file. It appears once it is complete.
        mask: True where the data is valid, of shape [rows, columns], or the `Path` of a mask file.
        period: As for `read_phase`. One period applies to all frames.
        variable: As for `read_phase`.
        method: As for `denoise`.
        scheduler: The address of a Dask scheduler, or a client. By default, local threads.
        overwrite: Replace the output, or an unfinished run with other inputs or settings.
        report: Called with a stage's name, its completed tasks and its total number of tasks.
        **options: As for `denoise`.

    Returns:
        The reason for each frame that has no result, by index. Those frames are NaN.
    """
    output = Path(output)
    check_format(output, store.SERIES_FORMATS)
    model = Path(options["model"]).absolute() if options.get("model") else None
    if model:
        options["model"] = model
    build_filter(method, **options)
    mask_file = mask if isinstance(mask, Path) else None
    with closing(FrameSeries(source, variable=variable, exclude=mask_file)) as series:
        inputs = [*series.paths, mask_file, model]
        check_output(output, overwrite=overwrite, inputs=inputs)
        valid = load_mask(mask, series.shape)
        series.convert_to_phase(period, valid)
        period = series.converter.scale.period if series.converter.scale else None
        attributes = {
            "unspeckle_format": FORMAT_VERSION,
            "unspeckle_version": __version__,
            "settings": json.dumps({"method": method, "period": period, **options}, default=str),
            "model_sha256": get_model_hash(method, model),
        } | store.get_input_attributes(series.metadata, period)
        identity = compute_digest(series.digest, series.converter, variable, attributes, valid)
        shape = (series.frame_count, *series.shape)
        chunk_length = get_chunk_length(series.shape)
        chunks = split_into_chunks(series.frame_count, chunk_length)
        run_options = RunOptions(scheduler, overwrite, report)
        with open_run(output, identity, run_options, series.matches_records) as run:
            variables = {"phase": get_variable_attributes("phase")}
            store.create_arrays(run.results_directory, variables, shape, chunk_length)
            task = _DenoisingTask(series.converter, valid, method, options, run.results_directory)

            def get_arguments(index: int) -> tuple[int, FrameBlock]:
                chunk = chunks[index]
                return chunk.start, series.select(chunk.start, chunk.stop, lazily=bool(scheduler))

            with guard_files(model):
                records = run.execute_stage(READ_STAGE, task, len(chunks), get_arguments)
            series.check_unchanged(records)
            missing = collect_missing(records)
            if len(missing) == series.frame_count:
                raise UnresumableRunError(f"no frame gave a result: {missing[0]}")
            time = store.compute_state_times(series.metadata, series.frame_count)
            description = store.build_description(
                shape, missing, time, series.metadata.pixel_size, attributes
            )
            store.publish_results(run, description, output, inputs)
    return missing


@dataclass(frozen=True)
class _DenoisingTask:
    """De-noises the frames of one chunk into the array `phase` of `results_directory`."""

    converter: FrameConverter
    mask: BoolArray | None
    method: str
    options: Mapping[str, object]
    results_directory: Path

    def __call__(self, start: int, frames: FrameBlock) -> TaskRecord:
        record = TaskRecord(
            frame_range=(start, start + len(frames)), checksum=compute_checksum(frames)
        )
        maps = {}
        for index in range(len(frames)):
            try:
                maps[index] = validate_phase(self.converter.read_values(frames, index), self.mask)
            except UnspeckleError as error:
                record.missing[start + index] = str(error)
        if maps:
            results = run_tiled_batch(build_filter(self.method, **self.options), [*maps.values()])
            block = np.full((len(frames), *results[0].shape), np.nan, np.float32)
            for index, result in zip(maps, results, strict=True):
                block[index] = result
            store.write_states(self.results_directory, "phase", start, block)
        return record
