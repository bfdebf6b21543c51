"""The first stage of measuring a series: each state's phase change, through the chain."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unspeckle.core.arrays import FloatArray, Shape
from unspeckle.core.exceptions import InputError, UnspeckleError
from unspeckle.measurement.increments import compute_residual
from unspeckle.workflows import chain
from unspeckle.workflows.acquisition import State
from unspeckle.workflows.series.runs import TaskRecord, open_work_file
from unspeckle.workflows.series.sources import FrameBlock, compute_checksum
from unspeckle.workflows.series.states import SeriesMode, StateReader
from unspeckle.workflows.settings import Settings

MAX_BRIDGED_STATE_COUNT = 8  # consecutive unreadable states


def is_summed(mode: SeriesMode) -> bool:
    """Return whether the changes of `mode` are increments; otherwise they are totals."""
    return mode in ("consecutive", "increments")


@dataclass(frozen=True)
class Change:
    """The phase change of one state, and its `compute_residual` if it is an increment."""

    phase: chain.UnwrappedPhase
    residual: FloatArray


@dataclass(frozen=True)
class ChangeStore:
    """The changes of one direction, as one .npy file of records for each chunk.

    Attributes:
        directory: The directory of the files.
        chunk_length: The states in one chunk.
    """

    directory: Path
    chunk_length: int

    def save_chunk(self, start: int, changes: list[Change | None]) -> None:
        """Store the `changes` from the state `start` on. None is a state without a result."""
        template = next(filter(None, changes), None)
        shape: Shape = template.phase.values.shape if template else ()
        dtype = [
            ("is_present", np.int64),
            ("noise_density", float),
            ("values", np.float32, shape),
            ("sigma", np.float32, shape),
            ("residual", np.float32, template.residual.shape if template else ()),
        ]
        records = np.zeros(len(changes), dtype)
        for index, change in enumerate(changes):
            if change:
                phase = change.phase
                records[index] = (
                    1,
                    phase.noise_density,
                    phase.values,
                    phase.sigma,
                    change.residual,
                )
        self.directory.mkdir(exist_ok=True)
        with open_work_file(self.directory / f"{start // self.chunk_length}.npy") as file:
            np.save(file, records)

    def load_change(self, index: int) -> Change | None:
        """Return the change of the state `index`, or None if it has no result."""
        chunk_index, position = divmod(index, self.chunk_length)
        record = np.load(self.directory / f"{chunk_index}.npy", mmap_mode="r")[position]
        if not record["is_present"]:
            return None
        values, sigma, residual = (np.array(record[x]) for x in ("values", "sigma", "residual"))
        return Change(chain.UnwrappedPhase(values, sigma, float(record["noise_density"])), residual)

    def iterate_changes(self, indices: range) -> Iterator[tuple[int, Change]]:
        """Yield the index and the change of each state in `indices` that has a result."""
        for index in indices:
            if change := self.load_change(index):
                yield index, change


@dataclass(frozen=True)
class ChangeTask:
    """Computes and stores the changes of one chunk.

    Attributes:
        readers: One for each direction.
        stores: One for each direction.
        settings: The measurement's settings.
    """

    readers: tuple[StateReader, ...]
    stores: tuple[ChangeStore, ...]
    settings: Settings

    def __call__(self, states: range, first_state: int, frames: FrameBlock) -> TaskRecord:
        """Process `states`. `frames` start at `first_state`, which may precede them."""
        first_frame = first_state * self.readers[0].frames_per_state
        record = TaskRecord(
            frame_range=(first_frame, first_frame + len(frames)), checksum=compute_checksum(frames)
        )
        for reader, store in zip(self.readers, self.stores, strict=True):
            base: State | None = reader.first_state
            if reader.mode == "consecutive" and states.start > reader.first_index:
                base = _read_last_state(reader, frames, states.start - first_state)
            changes: list[Change | None] = []
            for index in states:
                state = None
                try:
                    state = reader.read_state(frames, index - first_state)
                    changes.append(self._compute_change(reader, index, base, state))
                except UnspeckleError as error:
                    changes.append(None)
                    record.missing[index] = str(error)
                    # An unreadable state is bridged by comparing its neighbours.
                    if reader.mode == "increments" or (reader.mode == "consecutive" and state):
                        record.lost_steps.append(index)
                if reader.mode == "consecutive" and state:
                    base = state
            store.save_chunk(states.start, changes)
        return record

    def _compute_change(
        self, reader: StateReader, index: int, base: State | None, state: State
    ) -> Change:
        if base is None:
            raise InputError(
                f"more than {MAX_BRIDGED_STATE_COUNT} states before this one cannot be read"
            )
        field, _, step_variance = reader.compute_change(base, state)
        if reader.is_compared and index == reader.first_index:
            has_data = field != 0 if reader.mask is None else (field != 0) & reader.mask
            zero = np.where(has_data, np.float32(0), np.float32(np.nan))
            phase = chain.UnwrappedPhase(zero, zero, 0.0)
            field = np.zeros_like(field)
        else:
            phase_estimate, phase = chain.process_field(
                field, reader.mask, self.settings, step_variance
            )
            chain.check_has_fringes(phase_estimate)
        if is_summed(reader.mode):
            return Change(phase, compute_residual(field, phase.values))
        return Change(phase, np.zeros((), np.float32))


def _read_last_state(reader: StateReader, frames: FrameBlock, state_count: int) -> State | None:
    for index in reversed(range(state_count)):
        with suppress(UnspeckleError):
            return reader.read_state(frames, index)
    return None
