"""The running total of one direction of a stream, and the renewal of its reference state."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, NumericArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import TWO_PI
from unspeckle.measurement.increments import IncrementSum, compute_residual
from unspeckle.measurement.stationary import align_to_reference
from unspeckle.workflows import chain
from unspeckle.workflows.acquisition import State
from unspeckle.workflows.series.states import StateReader
from unspeckle.workflows.settings import Settings

# Of the coherence to its best value against the current reference state; below it, that is renewed.
_MIN_COHERENCE_RATIO = 0.8
_SAMPLE = np.s_[::4, ::4]  # the pixels that enter a mean over the map


@dataclass(frozen=True, eq=False)
class _IndexedState:
    index: int
    state: State


@dataclass
class _Comparison:
    """The change from the state `base` to the state `current`."""

    base: _IndexedState
    current: _IndexedState
    field: ComplexArray
    phase: chain.UnwrappedPhase
    coherence: float  # the mean over the map, with zero at the invalid pixels
    residual: FloatArray | None = None

    def get_residual(self) -> FloatArray:
        """Return `compute_residual`, which only a sum needs, and compute it on first use."""
        if self.residual is None:
            self.residual = compute_residual(self.field, self.phase.values)
        return self.residual


class Observation(NamedTuple):
    """A state or the error of reading it, and its comparison with the predicted reference state."""

    current: _IndexedState | InputError
    comparison: _Comparison | None = None


class RunningTotal:
    """The reference state of one direction, and the sum of the changes up to it.

    The tasks of `create_task` may overlap, so each predicts its reference state. `add_observation`
    repeats a comparison whose prediction was wrong, so no result depends on timing.

    Args:
        reader: Computes the fields of this direction.
        settings: The measurement's settings.
        reference: True in the stationary area, [rows, columns], if there is one.
        first_index: The index in the stream of the first state of `reader`.

    Attributes:
        is_adaptive: Whether the reference state is renewed as the speckle decorrelates.
    """

    def __init__(
        self, reader: StateReader, settings: Settings, reference: BoolArray | None, first_index: int
    ) -> None:
        self.is_adaptive = reader.is_compared and settings.series is None
        self._is_always_renewed = settings.series in ("consecutive", "increments")
        self._reader = reader
        self._settings = settings
        shape = reader.first_state.field.shape
        self._reference = np.zeros(shape, bool) if reference is None else reference
        self._last_read = self._last_added = _IndexedState(first_index, reader.first_state)
        self._was_reset = False
        self._clear_total()

    def _clear_total(self) -> None:
        self._zero = self._base = self._last_added
        self._sum: IncrementSum | None = None
        self._raw_product: ComplexArray = np.ones((), np.complex64)
        self._object_labels = np.zeros(self._reference.shape, np.int32)
        self._latest: _Comparison | None = None
        self._best_coherence = 0.0
        self._previous_sample: FloatArray | float = 0.0

    @property
    def base_index(self) -> int:
        """The index of the reference state."""
        return self._base.index

    @property
    def zero_index(self) -> int:
        """The index of the state at which the total is zero; -1 if that precedes the stream."""
        return self._zero.index if self._reader.is_compared or self._was_reset else -1

    def create_task(self, index: int, frames: NumericArray) -> Callable[[], Observation]:
        """Read the state `index` from its `frames`, and return the work that any thread may do."""
        try:
            current = _IndexedState(index, self._reader.read_state(frames, 0))
        except InputError as error:
            return partial(Observation, error)
        base = self._last_read if self._is_always_renewed else self._base
        self._last_read = current
        is_summed = self._is_always_renewed or self._sum is not None
        return partial(_observe_state, self._reader, self._settings, base, current, is_summed)

    def add_observation(self, observation: Observation) -> chain.UnwrappedPhase:
        """Return the total phase of the next state, or raise `InputError` if it has none."""
        current, comparison = observation
        if isinstance(current, InputError):
            raise current
        self._last_added = current
        if self._latest and self._is_always_renewed:
            self._renew_base(self._latest)
        if comparison is None or (self._reader.is_compared and comparison.base is not self._base):
            comparison = _compare_states(self._reader, self._settings, self._base, current)
        is_decorrelated = comparison.coherence < _MIN_COHERENCE_RATIO * self._best_coherence
        if self.is_adaptive and self._latest and is_decorrelated:
            self._renew_base(self._latest)
            comparison = _compare_states(self._reader, self._settings, self._base, current)
        if np.isnan(comparison.phase.values).all():
            raise InputError(f"the state has no fringes against state {self.base_index}")
        self._latest = comparison
        self._best_coherence = max(self._best_coherence, comparison.coherence)
        if self._reader.mode == "increments":
            self._raw_product = comparison.field * np.sign(self._raw_product)
        phase = comparison.phase
        if self._sum is None:
            if not self._object_labels.any():
                self._object_labels = ndimage.label(np.isfinite(phase.values))[0]
        else:
            phase = (self._sum + self._build_increment(comparison, fill=False)).compute_phase()
            phase = replace(phase, sigma=np.where(np.isnan(phase.values), np.nan, phase.sigma))
        return phase if self._reference.any() else self._keep_offset(phase)

    def reset_total(self) -> None:
        """Make the last readable state the zero and the reference state, even without fringes."""
        if self._reader.mode == "totals":
            self._reader = replace(self._reader, mode="first")
        self._was_reset = True
        self._clear_total()

    def bind_raw_field(self) -> Callable[[], ComplexArray]:
        """Return a function that computes the raw change from the zero to the last state.

        It ignores the renewals: their sum is de-noised and interpolated, which can hide a defect.
        """
        if self._reader.mode == "increments":
            return self._raw_product.copy
        compute = partial(self._reader.compute_change, self._zero.state, self._last_added.state)
        return lambda: compute().field

    def _build_increment(self, comparison: _Comparison, *, fill: bool) -> IncrementSum:
        step = align_to_reference(comparison.phase.values, self._reference)
        labels = self._object_labels if fill else np.zeros_like(self._object_labels)
        return IncrementSum.from_increment(
            comparison.phase, step, comparison.get_residual(), labels
        )

    def _renew_base(self, comparison: _Comparison) -> None:
        increment = self._build_increment(comparison, fill=True)
        self._sum = increment if self._sum is None else self._sum + increment
        self._base = comparison.current
        self._latest = None
        self._best_coherence = 0.0

    def _keep_offset(self, phase: chain.UnwrappedPhase) -> chain.UnwrappedPhase:
        """Choose the arbitrary whole cycles so that the map does not jump between states."""
        differences = self._previous_sample - phase.values[_SAMPLE]
        differences = differences[np.isfinite(differences)]
        if differences.size and (cycle_count := round(float(differences.mean()) / TWO_PI)):
            phase = replace(phase, values=phase.values + TWO_PI * cycle_count)
        self._previous_sample = phase.values[_SAMPLE].copy()
        return phase


def _observe_state(
    reader: StateReader,
    settings: Settings,
    base: _IndexedState,
    current: _IndexedState,
    is_summed: bool,
) -> Observation:
    try:
        comparison = _compare_states(reader, settings, base, current)
    except InputError:  # it may be due to a wrong prediction of `base`
        return Observation(current)
    if is_summed:
        comparison.get_residual()
    return Observation(current, comparison)


def _compare_states(
    reader: StateReader, settings: Settings, base: _IndexedState, current: _IndexedState
) -> _Comparison:
    field, _, step_variance = reader.compute_change(base.state, current.state)
    estimate, phase = chain.process_field(field, reader.mask, settings, step_variance)
    coherence = np.mean(np.where(estimate.valid[_SAMPLE], estimate.coherence[_SAMPLE], 0))
    return _Comparison(base, current, field, phase, float(coherence))
