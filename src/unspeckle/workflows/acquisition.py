"""The first step of the chain: recordings of any kind to the complex field of a phase change."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.acquisition.demodulation import demodulate_hologram
from unspeckle.acquisition.focus import is_speckle_field
from unspeckle.acquisition.frames import Frames, find_saturated_pixels, validate_frames
from unspeckle.acquisition.holograms import Reconstruction
from unspeckle.acquisition.sideband import Sideband, find_sideband, wrap_frequency
from unspeckle.acquisition.states import (
    compute_single_frame_change,
    convert_to_field,
    fill_isolated_pixels,
    has_bessel_fringes,
)
from unspeckle.acquisition.step_estimation import StepCalibration
from unspeckle.acquisition.stepping import (
    Steps,
    compute_mean_intensity,
    demodulate_frames,
    find_steps,
    validate_steps,
)
from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, NumericArray
from unspeckle.core.exceptions import AmbiguousInputError, InputError
from unspeckle.core.jumps import RADIANS_REMEDY, check_radians
from unspeckle.core.optics import PixelSize, validate_pixel_size
from unspeckle.core.phase import TWO_PI, find_valid_pixels
from unspeckle.workflows.acquisition_settings import AcquisitionSettings
from unspeckle.workflows.input_kind import InputKind, classify_input

_APPLICABLE_KINDS = {
    "steps": ("frames", "fringes"),
    "sideband": ("holograms",),
    "sideband_radius": ("holograms",),
    "distance": ("holograms", "frames", "phase"),
}


class State(NamedTuple):
    """One state of the object.

    Attributes:
        field: Complex, [rows, columns]; 0 is no data.
        saturated: True at the sensor's saturated pixels, or None for a phase map or field.
        mean_intensity: The mean of the recorded frames, or 1 for a phase map or field.
        step_error: The largest correction of a nominal step, in radians.
        gain_error: The largest relative correction of a frame's gain.
        step_variance: What uncertain steps and gains add to the variance of the phase, in rad²:
            a map, one number or None.
    """

    field: ComplexArray
    saturated: BoolArray | None = None
    mean_intensity: float = 1.0
    step_error: float = 0.0
    gain_error: float = 0.0
    step_variance: FloatArray | None = None


class Change(NamedTuple):
    """The phase change between two states.

    Attributes:
        field: Complex, [rows, columns]; 0 is no data.
        attributes: The fractions of unusable pixels and the corrections, for the result.
        step_variance: The sum of the states' `step_variance`, or None.
    """

    field: ComplexArray
    attributes: dict[str, float]
    step_variance: FloatArray | None


class Acquisition[SettingsType: AcquisitionSettings]:
    """What is decided once for a whole measurement: its kind, steps, sideband and focus.

    Args:
        recordings: One or two states. Each is frames as [frames, rows, columns]; or a hologram, a
            complex field or wrapped radians as [rows, columns].
        settings: The measurement's settings.

    Attributes:
        kind: The kind of input.
        recording_kind: The same; or for time-average input, the kind of each recording.
        is_stepped: Whether the recordings are phase-stepped.
        reconstruction: The reconstruction of holograms or the propagation of fields, or None.
        pixel_size: The height and width of a pixel of the fields in metres, if known.
        attributes: What was decided, for the result.
    """

    def __init__(self, recordings: Sequence[ArrayLike], settings: SettingsType) -> None:
        settings.check_has_pixel_size()
        self.settings = settings
        decision = classify_input(recordings, settings)
        self.kind: InputKind = decision.kind
        self.recording_kind: InputKind = decision.kind
        if self.kind == "time-average":
            unspecified = settings.model_copy(update={"input": None})
            self.recording_kind = classify_input(recordings, unspecified).kind
        self.is_stepped = self.recording_kind in ("frames", "fringes")
        self.attributes: dict[str, object] = {"input": self.kind}
        self.attributes["input_evidence"] = decision.evidence
        self.pixel_size: PixelSize | None = None
        if settings.pixel_size is not None:
            self.pixel_size = validate_pixel_size(settings.pixel_size)
        self.reconstruction: Reconstruction | None = None
        self._steps: Steps = settings.steps
        self._first_calibration: StepCalibration | None = None
        arrays = self._validate_recordings(recordings)
        if self.is_stepped and not isinstance(settings.steps, str):
            calibration = find_steps(arrays[0], settings.steps)
            self.attributes["steps"] = calibration.steps.tolist()
            # One calibration for all states, so that its error cancels between them. An uncertain
            # one is repeated for each state, which gives the variance of that state's phase.
            if not calibration.alternatives:
                self._steps = calibration.steps
            if np.array_equal(calibration.steps, validate_steps(settings.steps, len(arrays[0]))):
                self._first_calibration = calibration
        if self.recording_kind == "phase" and not np.iscomplexobj(arrays[0]):
            self.attributes["period"] = TWO_PI
        if self.recording_kind == "holograms":
            # At a second wavelength the sideband moves.
            holograms = np.concatenate(arrays[: 1 if self._is_paired else 2])
            self._plan_reconstruction(holograms, None if self._is_paired else decision.sideband)
        elif settings.distance is not None:
            self._plan_reconstruction(self._compute_sensor_state(recordings[0]).field[None])

    def compute_state(self, recording: ArrayLike) -> State:
        """Compute the field of one `recording`, in the form of those that were planned for."""
        return self._compute_state(recording, self.reconstruction)

    def check_phase_maps(self, recordings: Sequence[ArrayLike], mask: BoolArray | None) -> None:
        """Raise `InputError` if real phase maps are evidently not wrapped radians.

        Args:
            recordings: The recordings. Other kinds than real phase maps are not examined.
            mask: True where the data is valid, [rows, columns].
        """
        for recording in recordings if self.recording_kind == "phase" else ():
            if (values := np.ma.getdata(recording)).dtype.kind == "f":
                valid = find_valid_pixels(recording, mask, "phase")
                check_radians(values, valid, "phase", RADIANS_REMEDY, not self.settings.input)

    def compute_states(
        self, recordings: Sequence[ArrayLike], *, is_planned: bool = False
    ) -> list[State]:
        """Compute the field of each of one or two `recordings`.

        Unlike `compute_state`, this covers the techniques whose second state differs from the
        first: a single loaded frame, a second wavelength, and a time average. `is_planned` states
        that they are the recordings of the constructor, whose steps were tested there.
        """
        if self._is_single_frame(recordings):
            return self._compute_single_frame_states(*recordings)
        if is_planned and self.reconstruction is None:
            states = [self._compute_sensor_state(recordings[0], self._first_calibration)]
        else:
            states = [self.compute_state(recordings[0])]
        for recording in recordings[1:]:
            reconstruction = self.reconstruction
            if reconstruction and self.settings.second_wavelength:
                reconstruction = self._plan_second_wavelength(reconstruction, recordings)
            # The dark fringes of a time average are signal.
            keep_dark = self.kind == "time-average"
            states.append(self._compute_state(recording, reconstruction, keep_dark=keep_dark))
        return states

    def compute_change(self, states: Sequence[State], mask: BoolArray | None = None) -> Change:
        """Compute the change from the first state to the second, or that which one state holds.

        Args:
            states: One or two.
            mask: True where the data is valid, [rows, columns]. Only there is it examined.
        """
        if len(states) == 2:
            field = np.conjugate(states[0].field, dtype=np.result_type(*(x.field for x in states)))
            field *= states[1].field
            self._check_is_static(states, mask)
        else:
            field = -states[0].field if self.kind == "fringes" else states[0].field.copy()
        attributes = {}
        if saturated_maps := [state.saturated for state in states if state.saturated is not None]:
            saturated = saturated_maps[0] | saturated_maps[-1]
            attributes["saturated_share"] = int(np.count_nonzero(saturated)) / saturated.size
        if self.is_stepped:
            attributes["step_correction"] = max(state.step_error for state in states)
            attributes["gain_correction"] = max(state.gain_error for state in states)
        if self.is_stepped and not self.reconstruction:
            # Clipping distorts the phase, but such a pixel is still more reliable than a dark one.
            field.flat[np.flatnonzero(saturated)] *= 0.5
            unmodulated = field == 0
            attributes["unmodulated_share"] = int(np.count_nonzero(unmodulated)) / field.size
            fill_isolated_pixels(field, unmodulated)
        elif self.reconstruction and not field.any():
            raise InputError("no light from the object stands out of the noise in both states")
        variances = [state.step_variance for state in states if state.step_variance is not None]
        step_variance = np.sum(variances, 0) if variances else None
        return Change(field.conj() if self.settings.flip_sign else field, attributes, step_variance)

    @property
    def _is_paired(self) -> bool:
        """Whether the second state is recorded differently from the first."""
        return self.kind == "time-average" or self.settings.second_wavelength is not None

    def _is_single_frame(self, recordings: Sequence[ArrayLike]) -> bool:
        if self.kind != "frames" or len(recordings) != 2:
            return False
        return np.shape(recordings[1])[:-2] in ((), (1,))

    def _validate_recordings(self, recordings: Sequence[ArrayLike]) -> list[NumericArray]:
        kind = self.recording_kind
        for name, kinds in _APPLICABLE_KINDS.items():
            if self.settings.is_set(name) and kind not in kinds:
                raise InputError(f"the input is {kind}, to which {name} does not apply")
        if self._is_paired and len(recordings) != 2:
            name = "second_wavelength" if self.settings.second_wavelength else "time-average input"
            raise InputError(f"{name} needs two states, got {len(recordings)}")
        arrays: list[NumericArray] = [
            np.asarray(recording) if kind == "phase" else validate_frames(recording, kind)
            for recording in recordings
        ]
        is_single_frame = self._is_single_frame(recordings)
        if len({array.shape[is_single_frame:] for array in arrays}) > 1:
            shapes = " and ".join(str(array.shape) for array in arrays)
            raise InputError(f"the states must have one shape, got {shapes}")
        if kind == "holograms" and len(arrays[0]) > 1:
            raise InputError(f"each state is one hologram, got {len(arrays[0])}")
        needs_amplitude = self.settings.distance is not None or self.kind == "time-average"
        if needs_amplitude and is_single_frame:
            raise InputError("a distance needs phase-stepped frames of both states, got one frame")
        if needs_amplitude and kind == "phase" and not all(map(np.iscomplexobj, arrays)):
            name = "time-average input" if self.kind == "time-average" else "distance"
            raise InputError(
                f"the input is phase without amplitude, to which {name} does not apply"
            )
        return arrays

    def _plan_reconstruction(
        self, holograms: NumericArray, detected: Sideband | None = None
    ) -> None:
        self.reconstruction = plan_reconstruction(holograms, self.settings, detected)
        self.pixel_size = self.reconstruction.pixel_size
        self.attributes |= self.reconstruction.build_attributes()

    def _plan_second_wavelength(
        self, first: Reconstruction, holograms: Sequence[ArrayLike]
    ) -> Reconstruction:
        assert self.settings.wavelength and self.settings.second_wavelength
        ratio = self.settings.second_wavelength / self.settings.wavelength
        if first.sideband is None:
            return first.change_wavelength(ratio, None)
        # The carrier of a reference of fixed direction is inversely proportional to the wavelength.
        y, x = np.divide(first.sideband.centre, ratio).tolist()
        sideband = Sideband((y, x), *first.sideband.scale_radius(1 / ratio)[1:])
        if not self.settings.is_set("sideband"):
            hologram = validate_frames(holograms[1], "holograms")[0]
            sideband = _confirm_sideband(hologram, sideband)
        return first.change_wavelength(ratio, sideband)

    def _compute_sensor_state(
        self, recording: ArrayLike, known: StepCalibration | None = None
    ) -> State:
        """Compute the state of stepped frames, a field or a phase map, before any propagation."""
        if not self.is_stepped:
            return State(convert_to_field(recording))
        frames = validate_frames(recording, self.recording_kind)
        field, calibration, variance = demodulate_frames(frames, self._steps, known)
        nominal_steps = calibration.steps
        if not isinstance(self._steps, str):
            nominal_steps = validate_steps(self._steps, len(frames))
        return State(
            field,
            find_saturated_pixels(frames),
            _compute_sample_mean(frames),
            step_error=float(abs(calibration.steps - nominal_steps).max()),
            gain_error=float(abs(calibration.gains - 1).max()),
            step_variance=variance,
        )

    def _compute_state(
        self,
        recording: ArrayLike,
        reconstruction: Reconstruction | None,
        *,
        keep_dark: bool = False,
    ) -> State:
        if reconstruction is None:
            return self._compute_sensor_state(recording)
        if self.recording_kind == "holograms":
            frames = validate_frames(recording, "holograms")
            field = reconstruction(frames[0])
            state = State(field, find_saturated_pixels(frames), _compute_sample_mean(frames))
        else:
            state = self._compute_sensor_state(recording)
            field = reconstruction(state.field)
            if state.step_variance is not None:  # propagation spreads it over the object
                state = state._replace(step_variance=np.asarray(state.step_variance.mean()))
        if not keep_dark:
            field *= reconstruction.find_signal_pixels(field)
        return state._replace(field=field)

    def _compute_single_frame_states(self, stepped: ArrayLike, loaded: ArrayLike) -> list[State]:
        """Return both states with their phase relative to that of the first."""
        frames = validate_frames(stepped, "frames")
        frame = validate_frames(loaded, "frames")
        field, calibration, variance = demodulate_frames(frames, self._steps)
        mean = compute_mean_intensity(frames, calibration)
        gain = np.float32(np.nanmean(frame, dtype=float) / np.nanmean(mean, dtype=float))
        reference = field * np.complex64(np.exp(1j * calibration.steps[0]))
        change = compute_single_frame_change(reference, frame[0] / gain - mean)
        return [
            State(np.ones_like(change), find_saturated_pixels(frames), step_variance=variance),
            State(change, find_saturated_pixels(frame)),
        ]

    def _check_is_static(self, states: Sequence[State], mask: BoolArray | None) -> None:
        first, second = states
        gain = compute_exposure_ratio(first, second)
        if self.kind != "time-average" and has_bessel_fringes(
            first.field, second.field, gain, mask
        ):
            raise AmbiguousInputError(
                "the second state loses its modulation in bands while its phase changes by 0 or π "
                "only, as in a time average of a vibration, which is no static displacement. Set "
                "input (--input) to time-average; or, if the bands are shadows, mask them"
            )


def compute_exposure_ratio(first: State, second: State) -> float:
    """Return the change of exposure or laser power, which scales modulation and mean alike."""
    is_intensity = min(first.mean_intensity, second.mean_intensity) > 0
    return second.mean_intensity / first.mean_intensity if is_intensity else 1.0


def plan_reconstruction(
    holograms: NumericArray, settings: AcquisitionSettings, detected: Sideband | None = None
) -> Reconstruction:
    """Build the reconstruction that `settings` describe.

    Args:
        holograms: One or two holograms or complex fields, [states, rows, columns].
        settings: The measurement's settings.
        detected: The result of `find_sideband` for `holograms`, if it is known.
    """
    settings.check_has_pixel_size()
    reconstruction = Reconstruction(
        holograms,
        sideband=settings.sideband,
        radius=settings.sideband_radius,
        distance=settings.distance,
        reference_distance=settings.reference_distance,
        wavelength=settings.wavelength,
        pixel_size=settings.pixel_size,
        propagation=settings.propagation,
        shape=settings.padding,
        detected_sideband=detected,
    )
    reconstruction.measure_noise(holograms)
    return reconstruction


def _confirm_sideband(hologram: Frames, predicted: Sideband) -> Sideband:
    """Check that `hologram` has the `predicted` sideband; refine it from a smooth object's peak."""
    detected = find_sideband(hologram)
    detected = min(
        detected, detected.twin(), key=lambda x: float(predicted.compute_distance(*x[0]))
    )
    if predicted.compute_distance(*detected.centre) > 0.5:
        raise InputError(
            f"the sideband at second_wavelength is at {np.round(detected.centre, 3)}, but a "
            f"reference wave of the same direction puts it at {np.round(predicted.centre, 3)}; "
            "reconstruct each hologram, and measure the two fields"
        )
    if is_speckle_field(demodulate_hologram(hologram, detected), detected.radius):
        return predicted
    y, x = wrap_frequency(detected.centre).tolist()
    return predicted._replace(centre=(y, x))


def _compute_sample_mean(frames: Frames) -> float:
    sample = frames[:, ::3, ::3]
    if frames.dtype.kind != "f":
        return float(sample.mean())
    is_finite = np.isfinite(sample)
    return float(np.mean(sample, where=is_finite, dtype=float)) if is_finite.any() else 1.0
