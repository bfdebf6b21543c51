"""From the changes of a series to its total phase: whole cycles, and the sum over time.

Each chunk first computes what it adds to the running sum. A parallel prefix sum then gives the sum
before each chunk, from which the chunk computes its states. No task needs more than one chunk.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray, IntArray
from unspeckle.core.exceptions import AmbiguousInputError
from unspeckle.core.phase import wrap_phase
from unspeckle.measurement.increments import IncrementSum
from unspeckle.measurement.stationary import (
    align_regions,
    align_to_reference,
    find_stationary_pixels,
    keep_largest_region,
)
from unspeckle.workflows.chain import UnwrappedPhase
from unspeckle.workflows.series.changes import Change, ChangeStore
from unspeckle.workflows.series.runs import TaskRecord, open_work_file

_MAX_SAMPLE_PIXEL_COUNT = 2**25  # in the steps from which the stationary pixels are found
_SAMPLE_STEP_COUNT_RANGE = (4, 32)
_MIN_VALID_FRACTION = 0.25  # of the steps; a pixel that is valid less often is not recovered
# Of the steps on which an interpolation is tested, relative to the interpolated one.
_TEMPLATE_OFFSETS = (1, -1, 2, -2, 4, -4, 8, -8, 16, -16)


@dataclass(frozen=True)
class Steps:
    """The changes from one state to the next, of one direction.

    Attributes:
        store: The changes.
        state_count: The number of states.
        is_summed: Whether the changes are increments; otherwise they are totals.
        zero_index: The state whose change is zero by definition, if states are compared.
    """

    store: ChangeStore
    state_count: int
    is_summed: bool
    zero_index: int | None

    def load_step(self, index: int) -> FloatArray | None:
        """Return the unwrapped step that leads to the state `index`, if it was measured."""
        change = None if index == self.zero_index else self.store.load_change(index)
        if change is None or self.is_summed:
            return change.phase.values if change else None
        for _, previous in self.store.iterate_changes(range(index - 1, -1, -1)):
            return change.phase.values - previous.phase.values
        return None

    def measure_activities(self, states: range) -> TaskRecord:
        """Record how much each step of `states` moves; -1 for a step that was not measured."""
        activities = []
        for step in map(self.load_step, states):
            values = np.empty(0) if step is None else step[::2, ::2][np.isfinite(step[::2, ::2])]
            activities.append(float(np.mean(abs(wrap_phase(values)))) if values.size else -1.0)
        return TaskRecord(activities=activities)

    def load_sample(self, activities: Sequence[float], pixel_count: int) -> FloatArray:
        """Return the most active steps and as many random others, as [steps, rows, columns]."""
        count = int(np.clip(_MAX_SAMPLE_PIXEL_COUNT // pixel_count, *_SAMPLE_STEP_COUNT_RANGE))
        order = np.argsort(activities, kind="stable")[::-1]
        order = order[np.take(activities, order) >= 0]
        others = np.random.default_rng(0).permutation(order[count // 2 :])[: count // 2]
        return np.array([self.load_step(int(index)) for index in (*order[: count // 2], *others)])


@dataclass(frozen=True)
class Tracker:
    """Resolves the whole cycles of one direction, and sums its increments.

    Attributes:
        steps: The changes.
        directory: Where the partial sums are stored.
        anchor: The reference or the stationary pixels. If there are none, the offset of each state
            is arbitrary, and only its largest region is kept.
        is_reference: Whether `anchor` is a reference, to which each state is levelled afterwards.
        is_recoverable: True at the pixels that are interpolated in a step where they are invalid.
        initial_phase: For totals, the phase of the stationary pixels in the first state.
        max_gap: The most states between two measured ones, for the stationary pixels' drift.
        is_relative: Whether the offset of the states is unknown.
    """

    steps: Steps
    directory: Path
    anchor: BoolArray
    is_reference: bool
    is_recoverable: BoolArray
    initial_phase: FloatArray | float = 0.0
    max_gap: float = math.inf
    is_relative: bool = False

    @property
    def is_stationary(self) -> bool:
        """Whether `anchor` is pixels that were found to be stationary."""
        return not self.is_reference and bool(self.anchor.any())

    def sum_chunk(self, chunk_index: int, states: range) -> TaskRecord:
        """Store what `states` add to the running sum."""
        record = TaskRecord()
        total = IncrementSum.from_phase()
        for _, _, increment in self._iterate_increments(states, record):
            total += increment
        self._save_sum(f"chunk-{chunk_index}", total)
        return record

    def sum_group(self, group_index: int, chunk_indices: range) -> None:
        """Store the sum before each chunk within its group, and the sum of the group."""
        self._save_sum(f"group-{group_index}", self._scan("chunk", chunk_indices))

    def sum_groups(self, group_count: int) -> None:
        """Store the sum before each group."""
        self._scan("group", range(group_count))

    def iterate_totals(
        self, chunk_index: int, group_index: int, states: range
    ) -> Iterator[tuple[int, UnwrappedPhase]]:
        """Yield the index and the total phase of each of `states` that has one."""
        total = self._load_sum(f"before-group-{group_index}")
        total += self._load_sum(f"before-chunk-{chunk_index}")
        for index, phase, increment in self._iterate_increments(states, TaskRecord()):
            total += increment
            values = phase.values
            if self.steps.is_summed:
                if index != self.steps.zero_index:
                    phase = total.compute_phase()
                    values = np.where(np.isnan(values), np.nan, phase.values)
            elif self.is_stationary:
                values = align_regions(values, self.anchor, self.initial_phase + total.phase)
            elif not self.is_reference:
                values = keep_largest_region(values)
            sigma = np.where(np.isnan(values), np.nan, phase.sigma)
            yield index, replace(phase, values=values, sigma=sigma)

    def _iterate_increments(
        self, states: range, record: TaskRecord
    ) -> Iterator[tuple[int, UnwrappedPhase, IncrementSum]]:
        """Yield each measured state's index, its own phase, and what it adds to the running sum."""

        @lru_cache(maxsize=2 * len(_TEMPLATE_OFFSETS))
        def load_aligned_step(index: int) -> FloatArray | None:
            step = self.steps.load_step(index) if 0 <= index < self.steps.state_count else None
            return None if step is None else self._align_step(step)

        previous: tuple[int, Change] | None = None
        for index, change in self.steps.store.iterate_changes(states):
            if self.is_stationary:
                if not self._has_anchor(change):
                    record.missing[index] = "none of the stationary pixels is valid"
                    if self.steps.is_summed:
                        record.lost_steps.append(index)
                    continue
                previous = previous or self._find_previous_state(index)
                if previous and index - previous[0] > self.max_gap:
                    record.missing[index] = "the object drifts too far within the gap before it"
                    record.lost_steps.append(index)
            if not self.steps.is_summed:
                yield index, change.phase, self._compute_drift(change, previous)
            elif index == self.steps.zero_index:
                yield index, change.phase, IncrementSum.from_phase()
            else:
                step = self._align_step(change.phase.values)

                def iterate_other_steps(index: int = index) -> Iterator[FloatArray]:
                    others = (load_aligned_step(index + offset) for offset in _TEMPLATE_OFFSETS)
                    return (other for other in others if other is not None)

                increment = IncrementSum.from_increment(
                    change.phase, step, change.residual, self._labels, iterate_other_steps
                )
                yield index, replace(change.phase, values=step), increment
            previous = index, change

    @cached_property
    def _labels(self) -> IntArray:
        return np.asarray(ndimage.label(self.is_recoverable)[0])

    def _has_anchor(self, change: Change) -> bool:
        return bool(np.isfinite(change.phase.values[self.anchor]).any())

    def _find_previous_state(self, index: int) -> tuple[int, Change] | None:
        earlier = self.steps.store.iterate_changes(range(index - 1, -1, -1))
        return next((item for item in earlier if self._has_anchor(item[1])), None)

    def _align_step(self, step: FloatArray) -> FloatArray:
        if self.is_stationary:
            return align_regions(step, self.anchor, 0.0)
        return align_to_reference(step, self.anchor)

    def _compute_drift(self, change: Change, previous: tuple[int, Change] | None) -> IncrementSum:
        """Unwrap the stationary pixels of totals in time. An invalid one follows the others."""
        if not self.is_stationary or previous is None:
            return IncrementSum.from_phase()
        drift = wrap_phase(change.phase.values[self.anchor] - previous[1].phase.values[self.anchor])
        known = drift[np.isfinite(drift)]
        return IncrementSum.from_phase(np.nan_to_num(drift, nan=known.mean() if known.size else 0))

    def _scan(self, level: str, indices: range) -> IncrementSum:
        total = IncrementSum.from_phase()
        for index in indices:
            self._save_sum(f"before-{level}-{index}", total)
            total += self._load_sum(f"{level}-{index}")
        return total

    def _save_sum(self, name: str, total: IncrementSum) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        with open_work_file(self.directory / f"{name}.npz") as file:
            np.savez(file, *(getattr(total, field.name) for field in fields(total)))

    def _load_sum(self, name: str) -> IncrementSum:
        with np.load(self.directory / f"{name}.npz") as arrays:
            return IncrementSum(*arrays.values())


def build_tracker(
    steps: Steps,
    sample: FloatArray,
    directory: Path,
    reference: BoolArray | None,
    *,
    is_levelled: bool,
) -> Tracker:
    """Decide which pixels fix the whole cycles of `steps`.

    Args:
        steps: The changes of one direction.
        sample: The result of `Steps.load_sample`.
        directory: Where to store the partial sums.
        reference: True at the pixels of the user's reference, if there is one.
        is_levelled: Whether the settings remove the offset of each state, so that a series
            without stationary pixels can still be measured.

    Raises:
        AmbiguousInputError: If the series needs a reference.
    """
    _, first = next(steps.store.iterate_changes(range(steps.state_count)))
    first_phase = first.phase.values
    sample = sample.reshape(-1, *first_phase.shape)
    is_recoverable = np.isfinite(sample).sum(0) >= max(_MIN_VALID_FRACTION * len(sample), 1)
    if reference is not None:
        return Tracker(steps, directory, reference, True, is_recoverable)
    try:
        anchor = find_stationary_pixels(sample) if len(sample) else np.isfinite(first_phase)
    except AmbiguousInputError:
        if not is_levelled:
            raise
        return Tracker(steps, directory, np.zeros_like(is_recoverable), False, is_recoverable)
    drifts = np.angle(np.nansum(np.exp(1j * sample[:, anchor]), 1))
    drift = float(np.linalg.norm(drifts)) / math.sqrt(max(len(drifts), 1))
    max_gap = max(math.pi / 2 / drift, 1) if drift else math.inf
    tracker = Tracker(steps, directory, anchor, False, is_recoverable, max_gap=max_gap)
    if steps.is_summed:
        return tracker
    aligned = align_regions(first_phase, anchor, 0.0)
    is_relative = False
    if np.any(abs(aligned[anchor]) > math.pi):
        # The load was applied before the first map, and the pixels that rest now moved then.
        try:
            aligned = align_regions(first_phase, find_stationary_pixels(first_phase[None]), 0.0)
        except AmbiguousInputError:
            is_relative = True
    initial_phase = np.nan_to_num(aligned[anchor])
    return replace(tracker, initial_phase=initial_phase, is_relative=is_relative)
