"""Measuring camera frames as they arrive."""

import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import batched, islice
from itertools import chain as concatenate
from pathlib import Path
from typing import Any

import numpy as np
import xarray
from numpy.typing import ArrayLike

from unspeckle.core.arrays import ComplexArray, FloatArray, NumericArray
from unspeckle.core.exceptions import InputError
from unspeckle.io.variables import RELATIVE_PREFIX, build_coordinates
from unspeckle.workflows import chain
from unspeckle.workflows.quantities import list_relative_variables
from unspeckle.workflows.series.pipeline import Pipeline
from unspeckle.workflows.series.states import SeriesPlan, get_frames_per_state, plan_series
from unspeckle.workflows.series.totals import Observation, RunningTotal
from unspeckle.workflows.settings import Settings, load_settings

type _IndexedFrames = tuple[int, NumericArray]  # the frames of one state, with its index
type _IndexedObservations = tuple[int, list[Observation]]  # one for each direction


@dataclass(frozen=True)
class StreamState:
    """One state of a stream, with what a display and an inspection need besides its result.

    Attributes:
        result: As `process_stream` yields it.
        plan: The decisions on the stream.
        unwrapped: The total in radians, [rows, columns] or [directions, rows, columns]; None if
            the state has no result.
        raw_field_functions: For each direction, computes the raw change since the zero state.
    """

    result: xarray.Dataset
    plan: SeriesPlan
    unwrapped: FloatArray | None = None
    raw_field_functions: Sequence[Callable[[], ComplexArray]] = ()

    def compute_raw_fields(self) -> list[chain.MeasuredField]:
        """Return the raw change since the zero state, for each direction."""
        if reason := self.result.attrs.get("missing_reason"):
            raise InputError(f"state {self.result.state_index} has no result: {reason}")
        plan = self.plan
        return [
            chain.MeasuredField(compute_field(), plan.mask, plan.pixel_size, plan.attributes)
            for compute_field in self.raw_field_functions
        ]


def process_stream(
    frames: Iterable[ArrayLike],
    *,
    setup: Settings | str | os.PathLike[str] | None = None,
    mask: ArrayLike | Path | None = None,
    period: float | None = None,
    live: bool = False,
    read_ahead: bool = True,
    new_reference: threading.Event | None = None,
    **settings: Any,
) -> Generator[xarray.Dataset]:
    """Measure each state of an endless sequence of frames, in constant memory.

    States are compared with a reference state, which is renewed as the speckle decorrelates, and
    the changes are summed. `series="first"` never renews it, and `series="consecutive"` always.

    Args:
        frames: Holograms, phase-stepped frames or phase maps, each of shape [rows, columns]. Each
            is copied, so a camera may reuse its buffer.
        setup: As for `measure`.
        mask: As for `measure`.
        period: The values in one fringe, for phase maps that are not radians.
        live: Read `frames` continuously, and skip to the newest state when the caller is behind.
        read_ahead: Read up to three states ahead in a thread, so that two are processed at once.
            Pass False if the caller changes the load between results, or if `frames` must be read
            in the caller's thread.
        new_reference: Set it, from any thread, to make the state of the latest result the zero of
            the following ones. The stream clears it.
        **settings: As for `measure_series`.

    Yields:
        For each state, the total change since the state `zero_index`, in the variables of
        `measure_series`. The other attributes are `state_index`, `reference_index`,
        `skipped_count` so far and, for a state that has no result and is NaN, `missing_reason`. A
        first state that is the reference yields nothing; if it is a change itself, `zero_index` is
        -1. Without a `reference` the offset is unknown, as for `measure`.
    """
    states = iterate_stream_states(
        frames,
        load_settings(setup, **settings),
        mask=mask,
        period=period,
        live=live,
        read_ahead=read_ahead,
        new_reference=new_reference,
    )
    with closing(states):
        for state in states:
            yield state.result


def iterate_stream_states(
    frames: Iterable[ArrayLike],
    settings: Settings,
    *,
    mask: ArrayLike | Path | None = None,
    period: float | None = None,
    live: bool = False,
    read_ahead: bool = True,
    new_reference: threading.Event | None = None,
) -> Generator[StreamState]:
    """Yield each result of `process_stream`, which documents the arguments, as a `StreamState`."""
    chain.check_settings(settings)
    if live and settings.series == "increments":
        raise InputError("live=True skips states, but a sum of increments needs every one")
    if live and not read_ahead:
        raise InputError("live=True reads frames in a thread, which read_ahead=False forbids")
    groups = _group_frames(frames, get_frames_per_state(settings))
    # A camera may start before its laser. A constant map of phase, however, is valid.
    may_skip = period is None and settings.input != "phase" and settings.series != "increments"
    first_groups = list(islice((x for x in groups if not (may_skip and _is_blank_image(x[1]))), 2))
    if len(first_groups) < 2:
        raise InputError(
            f"a stream needs two or more states that are not blank, got {len(first_groups)}"
        )
    with ExitStack() as stack:
        # Reading starts before the plan is made, so that a camera's buffers do not overflow.
        pipeline = stack.enter_context(Pipeline(groups, is_live=live)) if read_ahead else None
        sample = np.concatenate([block for _, block in first_groups])
        plan = plan_series(sample, settings, mask=mask, period=period)
        stream = _Stream(plan, settings, first_groups[0][0])
        first_groups = first_groups[plan.readers[0].is_compared :]
        if pipeline:
            observations = pipeline.run_tasks(stream.create_task, first_groups)
        else:
            observations = (stream.create_task(x)() for x in concatenate(first_groups, groups))
        for index, directions in observations:
            if new_reference and new_reference.is_set():
                new_reference.clear()
                stream.reset_totals()
            yield stream.add_observations(index, directions)


class _Stream:
    """The running totals of all directions, and the result that they give for each state."""

    def __init__(self, plan: SeriesPlan, user_settings: Settings, first_index: int) -> None:
        reference = plan.build_reference_area()
        self._next_index = int(plan.readers[0].is_compared)
        self._plan = plan
        self._totals = [
            RunningTotal(reader, plan.settings, reference, first_index) for reader in plan.readers
        ]
        self._skipped_count = 0
        attributes = chain.build_provenance(user_settings) | plan.attributes
        attributes["series"] = user_settings.series or (
            "renewed" if self._totals[0].is_adaptive else "totals"
        )
        self._empty_result = _build_empty_result(plan, attributes)

    def create_task(self, group: _IndexedFrames) -> Callable[[], _IndexedObservations]:
        index, frames = group
        tasks = [total.create_task(index, frames) for total in self._totals]
        return lambda: (index, [task() for task in tasks])

    def reset_totals(self) -> None:
        for total in self._totals:
            total.reset_total()

    def add_observations(self, index: int, observations: Sequence[Observation]) -> StreamState:
        plan = self._plan
        self._skipped_count += index - self._next_index
        self._next_index = index + 1
        try:
            maps = chain.compute_result_maps(
                self._add_directions(observations), plan.settings, plan.pixel_size
            )
        except InputError as error:
            if plan.mode == "increments":
                raise InputError(f"the sum over time is lost at state {index}: {error}") from error
            state = StreamState(self._empty_result.copy(deep=True), plan)
            state.result.attrs["missing_reason"] = str(error)
        else:
            result = self._empty_result.copy(data={x: maps[str(x)] for x in self._empty_result})
            raw_field_functions = [total.bind_raw_field() for total in self._totals]
            state = StreamState(result, plan, maps["unwrapped"], raw_field_functions)
        state.result.attrs.update(
            state_index=index,
            skipped_count=self._skipped_count,
            reference_index=self._totals[0].base_index,
            zero_index=self._totals[0].zero_index,
        )
        return state

    def _add_directions(self, observations: Sequence[Observation]) -> list[chain.UnwrappedPhase]:
        """Every direction gets its observation, so that a reset finds them all at one state."""
        phases = []
        errors = []
        for observation in observations:
            if isinstance(observation.current, InputError):
                raise observation.current
        for total, observation in zip(self._totals, observations, strict=True):
            try:
                phases.append(total.add_observation(observation))
            except InputError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return phases


def _is_blank_image(frames: NumericArray) -> bool:
    return frames.dtype.kind in "iu" and bool(frames.min() == frames.max())


def _group_frames(frames: Iterable[ArrayLike], frames_per_state: int) -> Generator[_IndexedFrames]:
    shape = None
    copies = (np.array(frame, subok=True) for frame in frames)
    for index, group in enumerate(batched(copies, frames_per_state, strict=False)):
        shape = shape or group[0].shape
        if len(shape) != 2 or any(frame.shape != shape for frame in group):
            shapes = ", ".join(map(str, {shape, *(frame.shape for frame in group)}))
            raise InputError(f"frames must have one shape [rows, columns], got {shapes}")
        if len(group) < frames_per_state:
            raise InputError(
                f"the stream ended after {len(group)} of the {frames_per_state} frames of a state"
            )
        yield index, np.ma.stack(group) if any(map(np.ma.is_masked, group)) else np.stack(group)


def _build_empty_result(plan: SeriesPlan, attributes: dict[str, object]) -> xarray.Dataset:
    """Return a result whose variables are NaN. Copying one is faster than building another."""
    relative_names = list_relative_variables(plan.settings)
    variables = {}
    for name in chain.list_result_variables(plan.settings):
        variable_attributes = chain.build_variable_attributes(name, plan.settings)
        if name in relative_names:
            variable_attributes["long_name"] = RELATIVE_PREFIX + variable_attributes["long_name"]
            attributes["offset"] = "relative: without a reference, the offset is unknown"
        values = np.full(plan.shape, math.nan, np.float32)
        variables[name] = (("y", "x"), values, variable_attributes)
    return xarray.Dataset(variables, build_coordinates(plan.shape, plan.pixel_size), attributes)
