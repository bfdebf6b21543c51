"""The spectrum, the deflection shape at one frequency, and the modes of a measured series."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.units import parse_frequency
from unspeckle.io.labelled import find_frame_rate
from unspeckle.io.variables import select_variable
from unspeckle.measurement import modal

_MIN_STATE_COUNT = 16
_MAX_SAMPLE_COUNT = 2**23  # in the histories of the points that identify the poles
_POINT_COUNT_RANGE = (8, 400)
_STATES_PER_BLOCK = 32  # read at a time from a series that has no chunks
_SAME_SHAPE = 0.9  # modal assurance criterion above which two poles may belong to one mode
_SATELLITE_RATIO = 0.2  # of a mode's amplitude; a weaker pole of its shape is its nonlinearity
_MAX_POWER_RATIO = 3  # of the modes' summed power to that of the motion
_MIN_DECAY = 0.05  # of the amplitude over the record; a mode that decays less is steady


@dataclass(frozen=True)
class _Analysis:
    """The poles of a series.

    Attributes:
        motion: The analysed states, of shape [states, rows, columns]; it may be lazy.
        is_present: False for each of those states that is missing.
        frame_rate: In Hz.
        start_time: The time in seconds to which amplitudes refer: the first analysed state, or the
            state before it if that is the last one at rest.
        record: The histories of a sample of the pixels.
        fit: The poles of `record`.
    """

    motion: xarray.DataArray
    is_present: BoolArray
    frame_rate: float
    start_time: float
    record: modal.Record
    fit: modal.ModalFit


def vibration(series: xarray.Dataset, frequency: float | str | None = None) -> xarray.Dataset:
    """Compute the spectrum of a series, and its deflection shape at one frequency.

    The motion at that frequency is `amplitude · exp(-decay_rate · (time - start_time)) ·
    cos(2π · frequency · time + phase)`. The other modes are fitted too, so they do not leak in.

    Args:
        series: A result of `measure_series` that has a frame rate, or a stretch of one such as
            `series.isel(time=slice(100, 600))`. It is read one chunk at a time.
        frequency: In Hz, or text such as "17.5 kHz". By default, that of the strongest mode of the
            velocity.

    Returns:
        `spectrum` along `frequency`, the RMS amplitude over the object. The maps `amplitude`,
        `amplitude_sigma`, `phase` in radians and, for a displacement, `velocity_amplitude`. The
        attributes `frequency` (Hz), `damping_ratio`, `decay_rate` (1/s) and `start_time` (s).
    """
    analysis = _analyse_series(series)
    poles, pole_sigma, index = _select_vibration_pole(analysis, frequency)
    pole = poles[index]
    shapes, sigmas = _fit_shapes(analysis, poles, [index], [pole_sigma])
    amplitude = abs(shapes[0])
    unit = analysis.motion.attrs["units"]
    maps = {
        "amplitude": (amplitude, unit),
        "amplitude_sigma": (sigmas[0], unit),
        "phase": (np.angle(shapes[0]), "rad"),
    }
    if unit == "m":
        maps["velocity_amplitude"] = (amplitude * float(abs(pole) * analysis.frame_rate), "m/s")
    frequencies, spectrum = _compute_spectrum(analysis, is_decaying=bool(pole.real < 0))
    attributes = {
        "frequency": float(pole.imag * analysis.frame_rate / (2 * math.pi)),
        "damping_ratio": float(abs(pole.real / pole)),
        "decay_rate": float(abs(pole.real) * analysis.frame_rate),
        "start_time": analysis.start_time,
    }
    if frequency is not None:
        attributes["frequency"] = parse_frequency(frequency)  # without the rounding of the pole
    return xarray.Dataset(
        {name: (("y", "x"), values, {"units": units}) for name, (values, units) in maps.items()}
        | {"spectrum": ("frequency", spectrum, {"units": unit})},
        {"frequency": ("frequency", frequencies, {"units": "Hz"}), "y": series.y, "x": series.x},
        series.attrs | attributes,
    )


def find_modes(series: xarray.Dataset) -> xarray.Dataset:
    """Identify the modes of a free decay, such as an impact, or of steady tones.

    With ω = 2π · frequency, each mode adds `Re(shape · exp(iω · √(1 - damping_ratio²) · time)) ·
    exp(-damping_ratio · ω · (time - start_time))` to the motion.

    Args:
        series: As for `vibration`.

    Returns:
        Along `mode`, in ascending order of frequency: the undamped natural `frequency` in Hz and
        the `damping_ratio`, each with a `_sigma`; the complex maps `shape`, in the unit of the
        series; and their `amplitude`, `amplitude_sigma` and `phase`. The attribute `start_time`.

    Raises:
        InputError: If no mode stands out of the noise, or the motion is not a sum of modes.
    """
    analysis = _analyse_series(series)
    indices = _list_modes(analysis)
    if not indices:
        raise InputError("no mode stands out of the noise of the series")
    if not _is_modal(analysis, indices):
        raise InputError(
            "the motion is not a free decay or a sum of steady tones, as under random or repeated "
            f"excitation, or has more than {modal.MAX_POLE_COUNT} modes; select the decay after "
            "one impact with --start and --stop, or series.isel(time=slice(start, stop))"
        )
    fit = analysis.fit
    poles = fit.poles[indices]
    real_variance, imaginary_variance = np.diag(fit.covariance).reshape(2, -1)[:, indices]
    shapes, sigmas = _fit_shapes(analysis, fit.poles, indices, np.sqrt(real_variance).tolist())
    hertz_per_radian = analysis.frame_rate / (2 * math.pi)
    unit = analysis.motion.attrs["units"]
    variables = {
        "frequency": (abs(poles) * hertz_per_radian, "Hz"),
        "frequency_sigma": (np.sqrt(imaginary_variance) * hertz_per_radian, "Hz"),
        "damping_ratio": (-poles.real / abs(poles), "1"),
        "damping_ratio_sigma": (np.sqrt(real_variance) / abs(poles), "1"),
        "shape": (shapes, unit),
        "amplitude": (abs(shapes), unit),
        "amplitude_sigma": (sigmas, unit),
        "phase": (np.angle(shapes), "rad"),
    }
    return xarray.Dataset(
        {
            name: (("mode", "y", "x")[: values.ndim], values, {"units": units})
            for name, (values, units) in variables.items()
        },
        {"mode": np.arange(1, len(poles) + 1), "y": series.y, "x": series.x},
        series.attrs | {"start_time": analysis.start_time},
    )


def _analyse_series(series: xarray.Dataset) -> _Analysis:
    if "time" not in series.dims or series.time.attrs.get("units") != "s":
        raise InputError("a vibration analysis needs a series that was measured with a frame_rate")
    present = np.flatnonzero(~series.missing.to_numpy())
    if len(present) < _MIN_STATE_COUNT:
        raise InputError(
            f"a vibration analysis needs {_MIN_STATE_COUNT} states or more, got {len(present)}"
        )
    series = series.isel(time=slice(present[0], present[-1] + 1))
    frame_rate = find_frame_rate(series.time.to_numpy())
    if frame_rate is None:
        raise InputError("a vibration analysis needs states at equal intervals of time")
    motion = series[select_variable(series)]
    is_present = ~series.missing.to_numpy()
    histories = _sample_histories(motion, is_present)
    onset = modal.find_onset(histories, is_present)
    start_time = float(series.time[0])
    start = 0
    if onset is not None and is_present[onset + 1 :].sum() >= _MIN_STATE_COUNT:
        start_time = float(series.time[onset])
        start = onset + 1 + int(is_present[onset + 1 :].argmax())
    record = modal.Record(histories[start:], is_present[start:])
    fit = modal.identify_poles(record)
    return _Analysis(motion[start:], is_present[start:], frame_rate, start_time, record, fit)


def _iterate_blocks(motion: xarray.DataArray) -> Iterator[tuple[slice, FloatArray]]:
    lengths = motion.chunks[0] if motion.chunks else [_STATES_PER_BLOCK] * len(motion)
    start = 0
    for length in lengths:
        if start < len(motion):
            yield slice(start, start + length), motion[start : start + length].to_numpy()
        start += length


def _sample_histories(motion: xarray.DataArray, is_present: BoolArray) -> FloatArray:
    """Return [states, points] at pixels that are spread over the object and always valid."""
    present = np.flatnonzero(is_present)
    probes = motion[present[[0, len(present) // 2, -1]]].to_numpy()
    rows, columns = np.nonzero(np.isfinite(probes).all(0))
    point_count = int(np.clip(_MAX_SAMPLE_COUNT // len(motion), *_POINT_COUNT_RANGE))
    selection = np.random.default_rng(0).permutation(len(rows))[:point_count]
    histories = np.concatenate(
        [block[:, rows[selection], columns[selection]] for _, block in _iterate_blocks(motion)]
    )
    histories = histories[:, np.isfinite(histories[present]).all(0)]
    if not histories.size:
        raise InputError("no pixel is valid throughout the series; select a shorter stretch of it")
    return histories.astype(float)


def _list_modes(analysis: _Analysis) -> list[int]:
    """Return the indices of the poles that are modes, in ascending order of frequency."""
    fit = analysis.fit
    amplitudes = modal.compute_rms_amplitudes(fit, analysis.record.sample_count)
    is_weaker = amplitudes[:, None] < _SATELLITE_RATIO * amplitudes
    is_oscillating = modal.is_mode(fit.poles, analysis.record.sample_count)
    is_satellite = np.any(_find_related_poles(analysis) & is_weaker & is_oscillating, axis=1)
    indices = np.flatnonzero(is_oscillating & ~is_satellite)
    return [int(index) for index in sorted(indices, key=lambda index: abs(fit.poles[index]))]


def _find_related_poles(analysis: _Analysis) -> BoolArray:
    """Return for each pair of poles whether they have one shape and nearly one frequency."""
    poles = analysis.fit.poles
    bandwidth = np.maximum(0.1 * poles.imag, 6 * math.pi / analysis.record.sample_count)
    is_close = abs(poles.imag[:, None] - poles.imag) < bandwidth
    return np.asarray(is_close & (modal.compute_modal_assurance(analysis.fit.shapes) > _SAME_SHAPE))


def _is_modal(analysis: _Analysis, indices: list[int]) -> bool:
    """Return False for the fit of a varying excitation: clusters of poles, or poles that cancel."""
    related_counts = _find_related_poles(analysis)[np.ix_(indices, indices)].sum(1)
    amplitudes = modal.compute_rms_amplitudes(analysis.fit, analysis.record.sample_count)[indices]
    power = 2 * np.mean(np.var(analysis.record.histories[analysis.is_present], axis=0))
    is_cancelling = np.sum(amplitudes**2) > _MAX_POWER_RATIO * power
    return analysis.fit.is_complete and bool(np.all(related_counts < 3) and not is_cancelling)


def _select_vibration_pole(
    analysis: _Analysis, frequency: float | str | None
) -> tuple[ComplexArray, float, int]:
    """Return the poles to fit, the sigma of the reported pole's real part, and its index."""
    fit = analysis.fit
    sample_count = analysis.record.sample_count
    bin_width = 2 * math.pi / sample_count
    modes = _list_modes(analysis)
    amplitudes = modal.compute_rms_amplitudes(fit, sample_count)
    if frequency is None:
        if not modes:
            raise InputError("no frequency stands out of the spectrum; give the frequency")
        index = max(modes, key=lambda index: amplitudes[index] * abs(fit.poles[index]))
        angle = float(fit.poles[index].imag)
    else:
        hertz = parse_frequency(frequency)
        angle = 2 * math.pi * hertz / analysis.frame_rate
        if not bin_width <= angle <= math.pi - bin_width / 2:
            raise InputError(
                f"this series resolves frequencies from {analysis.frame_rate / sample_count:.4g} Hz"
                f" to under half its frame rate, {analysis.frame_rate / 2:.6g} Hz; got {hertz:g} Hz"
            )
        distances = abs(fit.poles.imag - angle) / np.maximum(bin_width / 2, -fit.poles.real)
        index = int(distances.argmin()) if np.any(distances <= 1) else len(fit.poles)
    if not _is_modal(analysis, modes):
        return np.array([1j * angle]), 0.0, 0
    if index == len(fit.poles):
        return np.append(fit.poles, 1j * angle), 0.0, index
    decay = -float(fit.poles[index].real)
    decay_sigma = math.sqrt(fit.covariance[index, index])
    if decay < max(3 * decay_sigma, _MIN_DECAY / sample_count):
        decay = decay_sigma = 0.0
    poles = fit.poles.copy()
    poles[index] = complex(-decay, angle)
    return poles, decay_sigma, index


def _fit_shapes(
    analysis: _Analysis, poles: ComplexArray, indices: list[int], pole_sigmas: list[float]
) -> tuple[ComplexArray, FloatArray]:
    """Fit all `poles` at each pixel, in one pass over the series.

    Returns:
        The shapes of the poles `indices` at `start_time`, of shape [modes, rows, columns], and the
        standard uncertainty of their amplitudes.
    """
    record = analysis.record
    weights, variances = record.build_estimator(poles)
    basis_steps = np.diff(record.build_basis(poles)[analysis.is_present], axis=0)
    # The residual's increments measure the noise, and their power follows from these sums.
    coefficients = np.zeros((len(weights), math.prod(analysis.motion.shape[1:])))
    products = np.zeros_like(coefficients)
    step_power = np.zeros(coefficients.shape[1])
    previous = np.empty((0, coefficients.shape[1]))
    step_count = 0
    for states, block in _iterate_blocks(analysis.motion):
        is_present = analysis.is_present[states]
        values = block[is_present].reshape(-1, coefficients.shape[1]).astype(float)
        coefficients += weights[:, states][:, is_present] @ values
        values = np.concatenate([previous, values])
        steps = np.diff(values, axis=0)
        products += basis_steps[step_count : step_count + len(steps)].T @ steps
        step_power += np.einsum("tp,tp->p", steps, steps)
        step_count += len(steps)
        previous = values[-1:]
    step_power += np.sum(coefficients * (basis_steps.T @ basis_steps @ coefficients), 0)
    step_power -= 2 * np.sum(coefficients * products, 0)
    noise_variance = np.maximum(step_power, 0) / (step_count - len(weights))

    first_time = float(analysis.motion.time[0])
    shapes = []
    sigmas = []
    for index, pole_sigma in zip(indices, pole_sigmas, strict=True):
        parts = [index, len(poles) + index]
        shape = coefficients[parts[0]] + 1j * coefficients[parts[1]]
        # An error of the decay rate acts over the time to the centroid of the mode's energy.
        energy = np.exp(2 * poles[index].real * record.indices)
        relative_sigma = pole_sigma * np.average(record.indices, weights=energy)
        variance = variances[parts].mean() * noise_variance + (relative_sigma * abs(shape)) ** 2
        rate = poles[index] * analysis.frame_rate
        factor = np.exp(rate.real * analysis.start_time - rate * first_time)
        shapes.append(shape * factor)
        sigmas.append(np.sqrt(variance) * abs(factor))
    map_shape = (len(indices), *analysis.motion.shape[1:])
    return (
        np.array(shapes, np.complex64).reshape(map_shape),
        np.array(sigmas, np.float32).reshape(map_shape),
    )


def _compute_spectrum(analysis: _Analysis, *, is_decaying: bool) -> tuple[FloatArray, FloatArray]:
    """Return the frequencies in Hz, and the RMS amplitude over the points at each."""
    record = analysis.record
    count = record.sample_count
    # A whole Hann window would suppress the start of a decay, which holds most of its energy.
    window = np.hanning(2 * count + 1)[count:-1] if is_decaying else np.hanning(count + 2)[1:-1]
    window = window * analysis.is_present
    drift = np.vander(np.linspace(-1, 1, count), 2)
    trend = np.linalg.lstsq(drift[analysis.is_present], record.histories[analysis.is_present])[0]
    spectra = np.fft.rfft((record.histories - drift @ trend) * window[:, None], axis=0)
    spectrum = 2 / window.sum() * np.sqrt(np.mean(abs(spectra) ** 2, 1))
    return np.fft.rfftfreq(count, 1 / analysis.frame_rate), spectrum
