"""The states of a series: what its frames are, and how each state becomes a phase change."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, NumericArray, Shape
from unspeckle.core.exceptions import InputError, UnspeckleError
from unspeckle.core.jumps import check_radians
from unspeckle.core.optics import PixelSize
from unspeckle.core.stated_units import get_unit_period
from unspeckle.io.reading import read_mask
from unspeckle.io.stack import Metadata
from unspeckle.unwrapping.levelling import build_reference_mask
from unspeckle.workflows import chain
from unspeckle.workflows.acquisition import Acquisition, Change, State
from unspeckle.workflows.input_kind import InputDecision, classify_input
from unspeckle.workflows.recordings import apply_metadata
from unspeckle.workflows.series.sources import (
    FrameBlock,
    FrameConverter,
    FrameSeries,
    SeriesSource,
    load_mask,
)
from unspeckle.workflows.series.store import compute_state_times, get_input_attributes
from unspeckle.workflows.settings import Settings, load_settings

type SeriesMode = Literal["consecutive", "first", "totals", "increments"]

_CARRE_FRAME_COUNT = 4
_RADIANS_REMEDY = "convert it to radians, or give the values in one fringe as period"
_STEPPED_REMEDY = "For phase-stepped frames, set frames_per_state (--frames-per-state)"


@dataclass(frozen=True)
class StateReader:
    """Computes the fields of one direction of a set-up. It is picklable.

    Attributes:
        acquisition: Converts a recording to a field.
        converter: Reads a frame.
        frames_per_state: The frames of a state, of all directions.
        frame_offsets: The positions of this direction's frames within a state.
        mode: How states are compared.
        mask: True where the data is valid, on the field's grid.
        first_index: The index of the earliest readable state.
        first_state: That state.
    """

    acquisition: Acquisition[Settings]
    converter: FrameConverter
    frames_per_state: int
    frame_offsets: range
    mode: SeriesMode
    mask: BoolArray | None
    first_index: int
    first_state: State

    @property
    def is_compared(self) -> bool:
        """Whether a change is that between two states; otherwise each state is a change."""
        return self.mode in ("consecutive", "first")

    def read_state(self, frames: FrameBlock, index: int) -> State:
        """Return the state at `index` of `frames`, or raise an `UnspeckleError`."""
        start = index * self.frames_per_state
        recording = _stack_frames(
            [self.converter.read_values(frames, start + x) for x in self.frame_offsets]
        )
        if self.acquisition.kind != "phase" and _is_blank(recording):
            raise InputError("the frame is blank")
        return self.acquisition.compute_state(recording)

    def compute_change(self, base: State, state: State) -> Change:
        """Return the change from `base` to `state`, or `state` itself if it is a change."""
        states = [base, state] if self.is_compared else [state]
        return self.acquisition.compute_change(states, self.mask)


@dataclass(frozen=True)
class SeriesPlan:
    """Every decision on a series, made once before any state is processed.

    Attributes:
        frames: The input.
        readers: One for each direction of the set-up.
        settings: The caller's settings, completed by the kind of input and the file's pixel size.
        time: The time of each state in seconds, if known.
        attributes: The decisions, for the result's attributes.
    """

    frames: FrameSeries
    readers: Sequence[StateReader]
    settings: Settings
    time: FloatArray | None
    attributes: dict[str, object]

    @property
    def state_count(self) -> int:
        return self.frames.frame_count // self.readers[0].frames_per_state

    @property
    def mode(self) -> SeriesMode:
        return self.readers[0].mode

    @property
    def mask(self) -> BoolArray | None:
        return self.readers[0].mask

    @property
    def shape(self) -> Shape:
        """The rows and columns of a field."""
        return self.readers[0].first_state.field.shape

    @property
    def pixel_size(self) -> PixelSize | None:
        """The height and width of a field's pixel in metres, if known."""
        return self.readers[0].acquisition.pixel_size

    def build_reference_area(self) -> BoolArray | None:
        """Return the area at which the chain levels each state to zero, if there is one."""
        if (reference := self.settings.reference) is not None:
            reader = self.readers[0]
            has_data = reader.compute_change(reader.first_state, reader.first_state).field != 0
            build_reference_mask(reference, has_data)  # fails before any long computation
            return build_reference_mask(reference, np.ones(self.shape, bool))
        if self.settings.aberration_mask:
            return read_mask(self.settings.aberration_mask, shape=self.shape)
        return None

    def iterate_fields(
        self, direction: int = 0
    ) -> Iterator[tuple[int, ComplexArray | UnspeckleError]]:
        """Yield each state's index and its raw total change, or the error that prevents it.

        Recordings of states are compared with the first, which is itself omitted.
        """
        reader = self.readers[direction]
        total: ComplexArray | UnspeckleError | None = None
        for index in range(reader.first_index + 1 if reader.is_compared else 0, self.state_count):
            start = index * reader.frames_per_state
            field: ComplexArray | UnspeckleError
            try:
                frames = self.frames.select(start, start + reader.frames_per_state)
                field = reader.compute_change(
                    reader.first_state, reader.read_state(frames, 0)
                ).field
            except UnspeckleError as error:
                field = error
            if self.mode == "increments":
                if isinstance(total, UnspeckleError):
                    field = InputError("an earlier increment cannot be read")
                elif total is not None and not isinstance(field, UnspeckleError):
                    field = field * np.sign(total)
                total = field
            yield index, field
        self.frames.close()


def plan_series(
    source: SeriesSource,
    settings: Settings,
    *,
    mask: ArrayLike | Path | None = None,
    period: float | None = None,
    variable: str | None = None,
    channel: str | None = None,
) -> SeriesPlan:
    """Decide the kind of input, its period and its mode, from a sample of the states.

    Args:
        source: As for `measure_series`.
        settings: The measurement's settings.
        mask: True where the data is valid, on the field's grid, or the `Path` of a mask file.
        period: The values in one fringe, which also declares the input to be phase maps.
        variable: As for `read_frames`.
        channel: As for `read_frames`.
    """
    if settings.input == "time-average" or settings.second_wavelength:
        raise InputError("time-average input and second_wavelength take two states; use measure")
    mask_file = mask if isinstance(mask, Path) else None
    frames = FrameSeries(
        source, variable=variable, role="frames", channel=channel, exclude=mask_file
    )
    frames_per_state = get_frames_per_state(settings)
    if frames.frame_count % frames_per_state or frames.frame_count < 2 * frames_per_state:
        raise InputError(
            f"a series needs two or more states of {frames_per_state} frames, "
            f"got {frames.frame_count} frames"
        )
    length = frames_per_state // settings.direction_count
    offsets = [range(start, start + length) for start in range(0, frames_per_state, length)]
    states = range(frames.frame_count // frames_per_state)

    def iterate_recordings(
        indices: Iterable[int], direction: int = 0
    ) -> Iterator[tuple[int, NumericArray]]:
        for index in indices:
            start = index * frames_per_state
            try:
                recording = _stack_frames(
                    [frames.read_values(start + x) for x in offsets[direction]]
                )
            except UnspeckleError:
                continue
            # A constant map is valid phase, but a constant camera frame is blank.
            is_phase = settings.input == "phase" and not np.isnan(recording).all()
            if is_phase or not _is_blank(recording):
                yield index, recording

    # A loading series starts with no fringes, so the evidence comes from all along it.
    sample = dict(islice(iterate_recordings(states), 2))
    for indices in (states[len(states) // 2 :], states[::-1]):
        sample |= islice(iterate_recordings(indices), 1)
    recordings_sample = [sample[index] for index in sorted(sample)]
    decision = _classify_series(recordings_sample, settings, period, frames.metadata)
    is_inferred = settings.input is None
    settings = load_settings(settings, input=decision.kind)
    settings = apply_metadata(settings, [frames.metadata])
    if decision.kind == "phase":
        # With a distance, the mask is on the grid of the propagated field.
        valid = None if settings.distance else load_mask(mask, frames.shape)
        frames.convert_to_phase(period, valid)
        if frames.converter.scale is None:
            _check_is_radians(recordings_sample, valid, is_inferred=is_inferred)

    readers: list[StateReader] = []
    for direction, frame_offsets in enumerate(offsets):
        recordings = dict(islice(iterate_recordings(states, direction), 2))
        if len(recordings) < 2:
            raise InputError("fewer than two states of the series can be read")
        acquisition = Acquisition(list(recordings.values()), settings)
        first, second = map(acquisition.compute_state, recordings.values())
        valid = load_mask(mask, first.field.shape)
        mode = readers[0].mode if readers else _select_mode(acquisition, second, valid, settings)
        readers.append(
            StateReader(
                acquisition,
                frames.converter,
                frames_per_state,
                frame_offsets,
                mode,
                valid,
                min(recordings),
                first,
            )
        )
    scale = frames.converter.scale
    attributes = {
        **readers[0].acquisition.attributes,
        **get_input_attributes(frames.metadata, scale.period if scale else None),
        "input_evidence": decision.evidence,
        "series": readers[0].mode,
    }
    time = compute_state_times(frames.metadata, len(states), frames_per_state, settings.frame_rate)
    return SeriesPlan(frames, readers, settings, time, attributes)


def get_frames_per_state(settings: Settings) -> int:
    """Return the number of frames in one state, of all directions together."""
    step_count = len(settings.steps) if isinstance(settings.steps, tuple) else 1
    if settings.steps == "carre":
        step_count = _CARRE_FRAME_COUNT
    direction_count = settings.direction_count
    count = settings.frames_per_state or step_count * direction_count
    is_stepped = settings.is_set("steps") or settings.input in ("frames", "fringes")
    if is_stepped and count == direction_count:
        raise InputError("a series of phase-stepped frames needs frames_per_state")
    if count % direction_count:
        raise InputError(
            f"frames_per_state must be a multiple of the {direction_count} directions, got {count}"
        )
    return count


def _classify_series(
    recordings: Sequence[NumericArray], settings: Settings, period: float | None, metadata: Metadata
) -> InputDecision:
    if period is not None:
        if settings.input not in (None, "phase"):
            raise InputError(f"the input is {settings.input}, to which period does not apply")
        return InputDecision("phase", "period is set")
    if not settings.input and (metadata.period or get_unit_period(metadata.units, "the series")):
        return InputDecision("phase", "the input states its period or unit")
    if not recordings:
        return InputDecision(settings.input or "phase", "constant maps")
    if settings.series in ("totals", "increments"):  # each state is a change by itself
        recordings = recordings[-1:]
    try:
        return classify_input(recordings, settings, is_series=True)
    except InputError as error:
        if recordings[0].ndim > 2:
            raise
        raise type(error)(f"{error}. {_STEPPED_REMEDY}") from error


def _check_is_radians(
    recordings: Sequence[NumericArray], mask: BoolArray | None, *, is_inferred: bool
) -> None:
    for values in recordings:
        if values.dtype.kind in "iu":
            message = f"the series is {values.dtype} grey levels of phase; {_RADIANS_REMEDY}"
            raise InputError(f"{message}. {_STEPPED_REMEDY}" if is_inferred else message)
        valid = np.isfinite(values) if mask is None else np.isfinite(values) & mask
        if values.dtype.kind == "f" and valid.any():
            check_radians(values, valid, "the series", _RADIANS_REMEDY, is_inferred)


def _select_mode(
    acquisition: Acquisition[Settings], state: State, mask: BoolArray | None, settings: Settings
) -> SeriesMode:
    if settings.series:
        return settings.series
    # The phase of a single state's speckle is noise, so a map with fringes is already a change.
    is_map = acquisition.kind in ("phase", "fringes")
    if is_map and chain.estimate_phase(state.field, mask, settings).valid.any():
        return "totals"
    return "consecutive"


def _stack_frames(frames: Sequence[NumericArray]) -> NumericArray:
    return np.stack(frames) if len(frames) > 1 else frames[0]


def _is_blank(recording: NumericArray) -> bool:
    return bool(recording.min() == recording.max() or np.isnan(recording).all())
