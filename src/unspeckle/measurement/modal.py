"""Modal identification: damped sinusoids whose poles are common to all points of an object.

sdypy-EMA's LSCF estimator proposes poles. They are added one at a time, all are refined together by
generalised least squares, and the search ends at the first pole that noise could explain.

Time is in samples here. A pole λ stands for the motion Re(shape · exp(λ · sample_index)).
"""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import optimize, stats

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, IntArray

MAX_POLE_COUNT = 20
MIN_CYCLE_COUNT = 1.5  # in the record; a slower pole models drift
_MAX_DAMPING_RATIO = 0.5
_FALSE_ALARM_PROBABILITY = 1e-4
# De-noising distorts a mode slightly, which shows as harmonics under this fraction of its RMS.
_DISTORTION = 0.01
_ROUNDING = 1e-10  # of the record's power; above the error of float32 input
_LSCF_ORDER = 8
_MAX_LSCF_CHANNEL_COUNT = 4
_MAX_GROWTH = 3.0  # bound on the logarithm of a pole's amplitude ratio over the record
# Trial values of the white fraction of the variance of the noise's increments.
_WHITE_FRACTIONS = 1 - np.r_[0, np.geomspace(1e-4, 1, 17)]


@dataclass(frozen=True)
class ModalFit:
    """The poles of a record.

    Attributes:
        poles: Of shape [poles], in radians per sample. Some may model drift; see `is_mode`.
        covariance: Of the poles' real parts followed by their imaginary parts.
        shapes: The complex amplitudes at the first sample, of shape [poles, points].
        is_complete: False if the residual still has significant poles at `MAX_POLE_COUNT`.
    """

    poles: ComplexArray
    covariance: FloatArray
    shapes: ComplexArray
    is_complete: bool


class Record:
    """The histories of some points, and the model of their noise.

    The noise is white in a series of totals, and has a random walk too in a sum of increments.
    """

    def __init__(self, histories: FloatArray, is_present: BoolArray) -> None:
        """Store a record.

        Args:
            histories: Of shape [samples, points], evenly sampled.
            is_present: Of shape [samples]; False for a missing sample, but not at either end.
        """
        self.histories = np.where(is_present[:, None], histories, 0)
        self.sample_count = len(histories)
        self.indices = np.arange(self.sample_count)
        self._present = np.flatnonzero(is_present)
        self._missing = np.flatnonzero(~is_present)
        self._following = np.searchsorted(self._present, self._missing)
        # The power response of a first difference, without the constant bin.
        self._difference_gain = 4 * np.sin(np.pi * np.fft.rfftfreq(self.sample_count)[1:]) ** 2
        self._white_fraction = 1.0

    def build_basis(self, poles: ComplexArray) -> FloatArray:
        """Return [samples, terms]: the shapes' real parts, their imaginary parts, and the drift."""
        motion = np.exp(np.outer(self.indices, poles))
        return np.column_stack([motion.real, -motion.imag, np.linspace(-1, 1, self.sample_count)])

    def whiten(self, values: FloatArray) -> FloatArray:
        """Map `values` of shape [samples, columns] to Fourier coefficients with equal noise."""
        spectrum = self.transform(values) / np.sqrt(self._get_noise_spectrum())[:, None]
        return np.concatenate([spectrum.real, spectrum.imag])

    def compute_power(self, values: FloatArray) -> float:
        """Return the sum of the squares of `whiten(values)`."""
        return float(np.sum(self.whiten(values) ** 2))

    def transform(self, values: FloatArray) -> ComplexArray:
        """Return the spectrum of `values` without its constant bin, with gaps interpolated."""
        if self._missing.size:
            before, after, weight = self._get_interpolation()
            values = values.copy()
            values[self._missing] = (1 - weight) * values[before] + weight * values[after]
        return np.fft.rfft(values, axis=0, norm="ortho")[1:]

    def compute_residual(self, poles: ComplexArray) -> FloatArray:
        """Return what `poles` leave of the histories, of shape [samples, points]."""
        basis = self.build_basis(poles)
        coefficients = np.linalg.pinv(self.whiten(basis)) @ self.whiten(self.histories)
        return np.asarray(self.histories - basis @ coefficients)

    def fit_noise_model(self, residual: FloatArray) -> None:
        """Choose the mixture of white noise and random walk by Whittle's likelihood."""
        power = np.mean(abs(self.transform(residual)) ** 2, 1) + np.finfo(float).tiny
        spectra = [self._get_noise_spectrum(fraction) for fraction in _WHITE_FRACTIONS]
        costs = [np.log(np.mean(power / x)) + np.mean(np.log(x)) for x in spectra]
        self._white_fraction = float(_WHITE_FRACTIONS[np.argmin(costs)])

    def build_estimator(self, poles: ComplexArray) -> tuple[FloatArray, FloatArray]:
        """Return the linear estimator of the coefficients of `build_basis` at any point.

        Returns:
            Its weights, of shape [terms, samples], which are zero at missing samples. And each
            coefficient's variance, for noise whose increments have unit variance.
        """
        inverse = np.linalg.pinv(self.whiten(self.build_basis(poles)))
        real, imaginary = np.split(inverse, 2, axis=1)
        spectrum = (real + 1j * imaginary) / np.sqrt(self._get_noise_spectrum())
        # The adjoint of `whiten`.
        padded = np.pad(spectrum, ((0, 0), (1, 0)))
        weights = np.fft.ifft(padded, self.sample_count, norm="ortho").real
        if self._missing.size:
            before, after, weight = self._get_interpolation()
            np.add.at(weights.T, before, (1 - weight) * weights.T[self._missing])
            np.add.at(weights.T, after, weight * weights.T[self._missing])
            weights[:, self._missing] = 0
        return weights, np.sum(inverse**2, 1) / 2

    def _get_noise_spectrum(self, white_fraction: float | None = None) -> FloatArray:
        fraction = self._white_fraction if white_fraction is None else white_fraction
        return np.asarray(fraction / 2 + (1 - fraction) / self._difference_gain)

    def _get_interpolation(self) -> tuple[IntArray, IntArray, FloatArray]:
        before = self._present[self._following - 1]
        after = self._present[self._following]
        return before, after, ((self._missing - before) / (after - before))[:, None]


def find_onset(histories: FloatArray, is_present: BoolArray) -> int | None:
    """Return the last sample at rest before a sudden start of the motion, or None if there is none.

    Args:
        histories: Of shape [samples, points].
        is_present: Of shape [samples]; False for a missing sample.
    """
    energy = np.sum(np.diff(histories[is_present], axis=0) ** 2, 1)
    energy -= energy.min()  # the noise
    index = int(np.argmax(energy > 0.1 * energy.max()))
    # A sinusoid that starts at a turning point has 2.5% of the peak energy as this median.
    if index == 0 or np.median(energy[:index]) > 0.015 * energy.max():
        return None
    return int(np.flatnonzero(is_present)[index])


def identify_poles(record: Record) -> ModalFit:
    """Find the number of poles in `record`, and their values. Its noise model is updated."""
    poles = np.empty(0, complex)
    covariance: FloatArray = np.empty((0, 0))
    max_pole_count = min(MAX_POLE_COUNT, record.sample_count // 6)
    while len(poles) <= max_pole_count:
        residual = record.compute_residual(poles)
        if record.compute_power(residual) <= _ROUNDING * record.compute_power(record.histories):
            break
        trial_poles = _refine_poles(record, np.append(poles, _propose_pole(record, residual)))[0]
        record.fit_noise_model(record.compute_residual(trial_poles))
        if not _is_significant(record, poles, trial_poles):
            record.fit_noise_model(residual)
            break
        poles, covariance = _refine_poles(record, trial_poles)
    coefficients = record.build_estimator(poles)[0] @ record.histories
    shapes = coefficients[: len(poles)] + 1j * coefficients[len(poles) : -1]
    return ModalFit(poles, covariance, shapes, is_complete=len(poles) <= max_pole_count)


def is_mode(poles: ComplexArray, sample_count: int) -> BoolArray:
    """Return which of `poles` oscillate within a record of `sample_count` samples."""
    has_cycles = poles.imag * sample_count >= 2 * math.pi * MIN_CYCLE_COUNT
    return np.asarray(has_cycles & (-poles.real <= _MAX_DAMPING_RATIO * abs(poles)))


def compute_rms_amplitudes(fit: ModalFit, sample_count: int) -> FloatArray:
    """Return each pole's amplitude, as the RMS over the points and `sample_count` samples."""
    envelope = np.mean(np.exp(2 * np.outer(np.arange(sample_count), fit.poles.real)), 0)
    return np.asarray(np.sqrt(envelope * np.mean(abs(fit.shapes) ** 2, 1)))


def compute_modal_assurance(shapes: ComplexArray) -> FloatArray:
    """Return the modal assurance criterion of each pair of `shapes`, given as [modes, points]."""
    unit_shapes = shapes / np.linalg.norm(shapes, axis=1, keepdims=True)
    return np.asarray(abs(unit_shapes @ unit_shapes.conj().T) ** 2)


def _find_principal_directions(values: FloatArray, count: int) -> FloatArray:
    return np.asarray(np.linalg.eigh(values.T @ values)[1][:, : -count - 1 : -1])


def _propose_pole(record: Record, residual: FloatArray) -> complex:
    """Return the pole that explains most of `residual`."""
    from sdypy.EMA import Model

    channels = residual @ _find_principal_directions(
        record.whiten(residual), _MAX_LSCF_CHANNEL_COUNT
    )
    whitened = record.whiten(channels)
    # LSCF fails on an undamped sinusoid at the centre of a bin, where the spectral peak is exact.
    power = np.sum(np.reshape(whitened**2, (2, -1, channels.shape[1])), (0, 2))
    bin_width = 2 * math.pi / record.sample_count
    candidates = [1j * bin_width * (power.argmax() + 1)]
    spectrum = np.pad(record.transform(channels), ((1, 1), (0, 0))).T  # Model drops the last bin
    frequencies = np.arange(spectrum.shape[1]) / record.sample_count
    model = Model(
        spectrum / abs(spectrum).max(),
        frequencies,
        dt=0.5 / frequencies[-2],
        freq_lower=float(frequencies[1]),
        freq_upper=float(frequencies[-1]),
        pol_order_high=min(_LSCF_ORDER, record.sample_count // 8),
        frf_form="receptance",
    )
    with suppress(np.linalg.LinAlgError):  # noise-free data is singular above its own order
        model.get_poles("lscf", show_progress=False)
    for pole in np.concatenate([[], *model.all_poles]):
        if np.isfinite(pole) and 0 < pole.imag < math.pi:
            candidates.append(complex(-abs(pole.real), pole.imag))

    def compute_cost(pole: complex) -> float:
        return float(np.sum(_project_out(record, np.array([pole]), whitened) ** 2))

    return min(candidates, key=compute_cost)


def _project_out(record: Record, poles: ComplexArray, whitened: FloatArray) -> FloatArray:
    basis = np.linalg.qr(record.whiten(record.build_basis(poles)))[0]
    return np.asarray(whitened - basis @ (basis.T @ whitened))


def _refine_poles(record: Record, poles: ComplexArray) -> tuple[ComplexArray, FloatArray]:
    """Minimise the whitened residual by variable projection. Return the poles and covariance."""
    count = len(poles)
    whitened = record.whiten(record.histories)
    whitened = whitened @ _find_principal_directions(whitened, 2 * count + 2)
    whitened /= np.linalg.norm(whitened)

    def to_poles(parameters: FloatArray) -> ComplexArray:
        return np.asarray(parameters[:count] + 1j * parameters[count:]) / record.sample_count

    def compute_residual(parameters: FloatArray) -> FloatArray:
        return _project_out(record, to_poles(parameters), whitened).ravel()

    def compute_jacobian(parameters: FloatArray) -> FloatArray:
        """Kaufman's approximation, which holds the shapes constant."""
        basis = record.build_basis(to_poles(parameters))
        whitened_basis = record.whiten(basis)
        inverse = np.linalg.pinv(whitened_basis)
        derivative = record.whiten(basis * (record.indices / record.sample_count)[:, None])
        derivative -= whitened_basis @ (inverse @ derivative)
        cosine, sine = np.split(derivative[:, None, :-1], 2, axis=2)
        real, imaginary = np.split((inverse @ whitened)[:-1].T, 2, axis=1)
        by_part = [cosine * real + sine * imaginary, sine * real - cosine * imaginary]
        return -np.concatenate(by_part, axis=2).reshape(-1, 2 * count)

    lower = np.repeat([-math.pi * record.sample_count, 0.1], count)
    upper = np.repeat([_MAX_GROWTH, math.pi * record.sample_count - 0.1], count)
    start = np.clip(np.r_[poles.real, poles.imag] * record.sample_count, lower, upper)
    solution = optimize.least_squares(
        compute_residual, start, compute_jacobian, (lower, upper), ftol=1e-6, gtol=None, max_nfev=50
    )
    # The sandwich covariance, since the noise of different points is correlated.
    residual = solution.fun.reshape(whitened.shape)
    noise_covariance = residual.T @ residual / max(len(residual) - 4 * count - 1, 1)
    jacobian = solution.jac.reshape(*whitened.shape, -1)
    score_covariance = np.tensordot(jacobian, noise_covariance @ jacobian, ((0, 1), (0, 1)))
    inverse_hessian = np.linalg.pinv(solution.jac.T @ solution.jac)
    covariance = inverse_hessian @ score_covariance @ inverse_hessian / record.sample_count**2
    return to_poles(solution.x), covariance


def _is_significant(record: Record, poles: ComplexArray, trial_poles: ComplexArray) -> bool:
    """Return whether `trial_poles`, one more than `poles`, fit better by more than chance."""
    whitened = record.whiten(record.compute_residual(trial_poles))
    remaining = float(np.sum(whitened**2))
    reduction = record.compute_power(record.compute_residual(poles)) - remaining
    if reduction < min(_DISTORTION**2 * record.compute_power(record.histories), remaining):
        return False
    # An F test with Satterthwaite's effective number of independent points.
    sample_freedom = len(whitened) - 2 * len(trial_poles) - 1
    point_freedom = remaining**2 / np.sum((whitened.T @ whitened) ** 2)
    threshold = stats.f.isf(
        _FALSE_ALARM_PROBABILITY / record.sample_count,
        2 * point_freedom,
        sample_freedom * point_freedom,
    )
    # The noise model is only approximate, so require twice the expected reduction at least.
    return bool(reduction / 2 > max(threshold, 2) * remaining / sample_freedom)
