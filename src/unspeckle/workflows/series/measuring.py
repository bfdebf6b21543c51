"""Measuring a series against time."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray
from numpy.typing import ArrayLike

from unspeckle.core.arrays import BoolArray, FloatArray, Shape
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.io.labelled import find_frame_rate
from unspeckle.io.output import check_output
from unspeckle.io.results import load_result
from unspeckle.io.writing import check_format
from unspeckle.measurement.motion import VELOCITY_FILTER_RADIUS, compute_velocity
from unspeckle.workflows import chain
from unspeckle.workflows.quantities import list_relative_variables
from unspeckle.workflows.series import store
from unspeckle.workflows.series.changes import (
    MAX_BRIDGED_STATE_COUNT,
    ChangeStore,
    ChangeTask,
    is_summed,
)
from unspeckle.workflows.series.identity import compute_digest, load_absolute_settings
from unspeckle.workflows.series.runs import (
    READ_STAGE,
    ProgressCallback,
    Run,
    RunOptions,
    Scheduler,
    TaskRecord,
    UnresumableRunError,
    collect_missing,
    guard_files,
    open_run,
)
from unspeckle.workflows.series.sources import SeriesSource, get_chunk_length, split_into_chunks
from unspeckle.workflows.series.states import SeriesPlan, plan_series
from unspeckle.workflows.series.tracking import Steps, Tracker, build_tracker
from unspeckle.workflows.settings import Settings

# The stages that depend on `reference` work in this subdirectory of the run.
_TRACKING_DIRECTORY = "tracking"
_logger = logging.getLogger(__name__)


def measure_series(
    source: SeriesSource,
    output: str | os.PathLike[str],
    *,
    setup: Settings | str | os.PathLike[str] | None = None,
    mask: ArrayLike | Path | None = None,
    period: float | None = None,
    variable: str | None = None,
    channel: str | None = None,
    scheduler: Scheduler = None,
    overwrite: bool = False,
    report: ProgressCallback | None = None,
    **settings: Any,
) -> xarray.Dataset:
    """Measure the motion through a series of any length. A run that was stopped resumes.

    Args:
        source: Holograms, phase-stepped frames or phase maps: a stack, a directory, a pattern or a
            list of files; or an array of shape [frames, rows, columns], which may be lazy or
            labelled.
        output: A .zarr store. It appears once it is complete.
        setup: As for `measure`.
        mask: As for `measure`.
        period: As for `denoise_series`.
        variable: As for `read_frames`.
        channel: As for `read_frames`.
        scheduler: As for `denoise_series`.
        overwrite: As for `denoise_series`.
        report: As for `denoise_series`.
        **settings: As for `measure`.

    Returns:
        The store, opened lazily. Its variable `missing` marks the states that have no result.

    Raises:
        AmbiguousInputError: If no `reference` is given and the stationary pixels cannot be told. A
            second call with a `reference` continues from the de-noised states.
    """
    output = Path(output)
    check_format(output, (".zarr",))
    user_settings = load_absolute_settings(setup, settings)
    chain.check_settings(user_settings)
    plan = plan_series(
        source, user_settings, mask=mask, period=period, variable=variable, channel=channel
    )
    with closing(plan.frames):
        task_files = [user_settings.model, user_settings.aberration_mask]
        user_files = [Path(x) for x in (setup, mask) if isinstance(x, str | os.PathLike)]
        inputs = [*plan.frames.paths, *task_files, *user_files]
        check_output(output, overwrite=overwrite, inputs=inputs)
        reference = plan.build_reference_area()
        identity = compute_digest(
            plan.frames.digest,
            plan.frames.converter,
            variable,
            chain.build_provenance(plan.settings.model_copy(update={"reference": None})),
            plan.attributes,
            plan.mask,
        )
        options = RunOptions(scheduler, overwrite, report)
        with open_run(output, identity, options, plan.frames.matches_records) as run:
            run.invalidate_stages(_TRACKING_DIRECTORY, compute_digest(reference, plan.time))
            with guard_files(*task_files):
                description = _execute_stages(run, plan, reference)
            attributes = chain.build_provenance(user_settings) | plan.attributes
            store.publish_results(run, description.assign_attrs(attributes), output, inputs)
    return load_result(output)


def _execute_stages(run: Run, plan: SeriesPlan, reference: BoolArray | None) -> xarray.Dataset:
    """Write the maps of every state, and return their `store.build_description`."""
    chunk_length = get_chunk_length(plan.shape)
    chunks = split_into_chunks(plan.state_count, chunk_length)
    stores = tuple(
        ChangeStore(run.directory / f"changes-{direction}", chunk_length)
        for direction in range(len(plan.readers))
    )
    records = _compute_changes(run, plan, chunks, stores)
    trackers = [
        _build_tracker(run, plan, direction, change_store, chunks, reference)
        for direction, change_store in enumerate(stores)
    ]
    groups = split_into_chunks(len(chunks), math.isqrt(len(chunks)))
    for direction, tracker in enumerate(trackers):
        records += _sum_increments(run, direction, tracker, chunks, groups)
    lost_index = min((x for record in records for x in record.lost_steps), default=plan.state_count)

    names = chain.list_result_variables(plan.settings)
    frame_rate = _get_velocity_frame_rate(plan) if "displacement" in names else None
    variables = {
        name: chain.build_variable_attributes(name, plan.settings)
        for name in [*names, *(["velocity"] if frame_rate else [])]
    }
    is_relative = any(x.is_relative or not x.anchor.any() for x in trackers)
    is_relative |= plan.settings.remove_tilt or bool(plan.settings.aberration)
    relative_names = list_relative_variables(plan.settings) if is_relative else []
    for name in set(relative_names) & set(variables):
        variables[name]["long_name"] = f"relative {variables[name]['long_name']}"
    shape = (plan.state_count, *plan.shape)
    store.create_arrays(run.results_directory, variables, shape, chunk_length)
    write_chunk = _ResultTask(
        trackers, plan.settings, plan.pixel_size, plan.shape, names, run.results_directory
    )
    records += run.execute_stage(
        f"{_TRACKING_DIRECTORY}/writing",
        write_chunk,
        len(chunks),
        lambda index: (index, index // len(groups[0]), chunks[index], lost_index),
    )
    unreached = range(lost_index + 1, plan.state_count)
    missing = dict.fromkeys(unreached, f"the sum over time is lost at state {lost_index}")
    missing |= collect_missing(reversed(records))
    _check_has_results(plan, missing)
    if frame_rate:
        task = partial(_write_velocity, run.results_directory, frame_rate)
        run.execute_stage(
            f"{_TRACKING_DIRECTORY}/velocity", task, len(chunks), lambda index: (chunks[index],)
        )

    description = store.build_description(shape, missing, plan.time, plan.pixel_size, {})
    if relative_names:
        description.attrs["offset"] = "relative: the stationary pixels are unknown"
    if any(tracker.is_stationary for tracker in trackers):
        stationary = np.any([tracker.anchor for tracker in trackers], axis=0)
        long_name = "whether the pixel was taken as stationary, to count whole cycles"
        description["stationary"] = (("y", "x"), stationary, {"long_name": long_name})
    return description


def _compute_changes(
    run: Run, plan: SeriesPlan, chunks: Sequence[range], stores: tuple[ChangeStore, ...]
) -> list[TaskRecord]:
    frames_per_state = plan.readers[0].frames_per_state
    overlap = MAX_BRIDGED_STATE_COUNT + 1 if plan.mode == "consecutive" else 0

    def get_arguments(index: int) -> tuple[object, ...]:
        first_state = max(chunks[index].start - overlap, 0)
        frames = plan.frames.select(
            first_state * frames_per_state,
            chunks[index].stop * frames_per_state,
            lazily=bool(run.options.scheduler),
        )
        return chunks[index], first_state, frames

    task = ChangeTask(tuple(plan.readers), stores, plan.settings)
    records = run.execute_stage(READ_STAGE, task, len(chunks), get_arguments)
    plan.frames.check_unchanged(records)
    _check_has_results(plan, collect_missing(records))
    return records


def _check_has_results(plan: SeriesPlan, missing: Mapping[int, str]) -> None:
    # The first of compared states is zero by definition.
    if len(missing) >= plan.state_count - plan.readers[0].is_compared:
        raise UnresumableRunError(f"no state gave a result: {missing[min(missing)]}")


def _build_tracker(
    run: Run,
    plan: SeriesPlan,
    direction: int,
    change_store: ChangeStore,
    chunks: Sequence[range],
    reference: BoolArray | None,
) -> Tracker:
    reader = plan.readers[direction]
    zero_index = reader.first_index if reader.is_compared else None
    steps = Steps(change_store, plan.state_count, is_summed(plan.mode), zero_index)
    sample: FloatArray = np.empty(0, np.float32)
    if reference is None or steps.is_summed:
        records = run.execute_stage(
            f"{direction}/ranking steps",
            steps.measure_activities,
            len(chunks),
            lambda index: (chunks[index],),
        )
        activities = [activity for record in records for activity in record.activities]
        sample = steps.load_sample(activities, math.prod(plan.shape))
    settings = plan.settings
    is_levelled = bool(settings.remove_tilt or settings.aberration or settings.still_edge)
    directory = run.directory / _TRACKING_DIRECTORY / str(direction) / "sums"
    return build_tracker(steps, sample, directory, reference, is_levelled=is_levelled)


def _sum_increments(
    run: Run, direction: int, tracker: Tracker, chunks: Sequence[range], groups: Sequence[range]
) -> list[TaskRecord]:
    """A two-level prefix sum, whose serial part grows as the square root of the chunk count."""
    prefix = f"{_TRACKING_DIRECTORY}/{direction}"
    records = run.execute_stage(
        f"{prefix}/counting fringes", tracker.sum_chunk, len(chunks), lambda i: (i, chunks[i])
    )
    run.execute_stage(
        f"{prefix}/summing chunks", tracker.sum_group, len(groups), lambda i: (i, groups[i])
    )
    run.execute_stage(f"{prefix}/summing groups", tracker.sum_groups, 1, lambda _: (len(groups),))
    return records


def _get_velocity_frame_rate(plan: SeriesPlan) -> float | None:
    if plan.time is None:
        return None
    frame_rate = find_frame_rate(plan.time)
    if frame_rate is None:
        _logger.warning("the states are not evenly spaced in time, so the result has no velocity")
    return frame_rate


@dataclass(frozen=True)
class _ResultTask:
    """Converts the total phase of one chunk to the variables `names`, and writes them."""

    trackers: Sequence[Tracker]
    settings: Settings
    pixel_size: PixelSize | None
    shape: Shape
    names: Sequence[str]
    results_directory: Path

    def __call__(
        self, chunk_index: int, group_index: int, states: range, lost_index: int
    ) -> TaskRecord:
        record = TaskRecord()
        reached = range(states.start, min(states.stop, lost_index))
        totals = [dict(x.iterate_totals(chunk_index, group_index, reached)) for x in self.trackers]
        blocks = np.full((len(self.names), len(states), *self.shape), np.nan, np.float32)
        for index in reached:
            if not all(index in direction for direction in totals):
                continue
            phases = [direction.pop(index) for direction in totals]
            try:
                if any(np.isnan(phase.values).all() for phase in phases):
                    raise InputError("no pixel has a known number of whole cycles")
                maps = chain.compute_result_maps(phases, self.settings, self.pixel_size)
            except InputError as error:
                record.missing[index] = str(error)
                continue
            for name, block in zip(self.names, blocks, strict=True):
                block[index - states.start] = maps[name]
        for name, block in zip(self.names, blocks, strict=True):
            store.write_states(self.results_directory, name, states.start, block)
        return record


def _write_velocity(results_directory: Path, frame_rate: float, states: range) -> None:
    start = max(states.start - VELOCITY_FILTER_RADIUS, 0)
    stop = states.stop + VELOCITY_FILTER_RADIUS
    displacement = store.read_states(results_directory, "displacement", start, stop)
    frames = range(states.start - start, states.stop - start)
    velocity = compute_velocity(displacement, frame_rate, frames)
    store.write_states(results_directory, "velocity", states.start, velocity)
