"""Step errors and gain changes in smooth frames with too few fringes for a ripple to average out.

Two conditions hold at the right steps and gains. The residual is zero, which is exact but leaves
some combinations of them undetermined, and all of them in three frames. The visibility B / A is
constant or slowly varying, which is only typical, and is used only if it can be met. The posterior
of the parameters is narrow if they explain the frames, and as wide as the prior if not.
"""

from typing import NamedTuple

import numpy as np

from unspeckle.acquisition.frames import Frames
from unspeckle.acquisition.step_estimation import StepCalibration, build_design_matrix
from unspeckle.core.arrays import FloatArray

_CELLS_PER_SIDE = 12
_MAX_CELL_SIZE = 6  # pixels
_MIN_CELL_COUNT = 20
_MIN_MODULATION = 0.3  # of the RMS; noise biases the amplitude of a darker pixel
_MIN_ERROR = 3e-4  # of a cell, relative to the modulation; about radians
_MIN_POWER_RATIO = 3.0  # of a significant misfit, to the noise
_MAX_UNEXPLAINED_FRACTION = 0.03  # of the power of a misfit that the parameters explain
_INDEPENDENT_CELL_COUNT = 2  # of a misfit that remains, which is smooth
_MAX_PRIOR = 0.3  # radians of a step
_MAX_HIDDEN_ERROR = 0.08  # radians; the standard deviation of a step that the frames cannot test
_GAIN_PRIOR_RATIO = 0.5  # of the prior of a log gain to that of a step
_PRIOR_RATIO = 1.5  # to the RMS of the corrections that the frames determine
_INITIAL_PRIOR_RATIO = 4.0  # to the RMS residual
_ITERATION_COUNT = 8
_DIFFERENCE_STEP = 1e-4


class _Cells(NamedTuple):
    """The cells of a grid that are lit and not clipped.

    Attributes:
        values: Intensities, [frames, cells, pixels].
        terms: The terms of the visibility at each cell, [cells, terms]; the first is constant.
    """

    values: FloatArray
    terms: FloatArray


class _Misfit(NamedTuple):
    """The means over each cell of what must be zero, and their variance from noise alone."""

    values: FloatArray
    noise_power: float

    @property
    def excess_power(self) -> float:
        return max(float(np.mean(self.values**2)) - self.noise_power, 0)

    @property
    def is_significant(self) -> bool:
        return self.excess_power > _MIN_POWER_RATIO * self.noise_power


def calibrate_by_visibility(frames: Frames, start: StepCalibration) -> StepCalibration:
    """Correct `start` as far as the frames allow, and describe the uncertainty that remains.

    Args:
        frames: Smooth intensities, [frames, rows, columns].
        start: The nominal parameters, or an earlier estimate.

    Returns:
        `start` if the frames do not contradict it. Otherwise a calibration with `alternatives`.
    """
    cells = _sample_cells(frames)
    if len(cells.terms) < _MIN_CELL_COUNT:
        return start
    uniform_cells = cells._replace(terms=cells.terms[:, :1])
    residual, visibility = _compute_misfits(uniform_cells, start)
    if not (residual.is_significant or visibility.is_significant):
        return start
    fitted = _explain_visibility(uniform_cells, start)
    if fitted and _covers_cycle(cells, fitted):
        return fitted
    if residual.is_significant:
        return _fit_calibration(cells, start, use_visibility=False)
    if not fitted and _compute_misfits(cells, start)[1].is_significant:
        fitted = _explain_visibility(cells, start)
    # Here a visibility that follows the phase fits equally well, so the fit is only an alternative.
    alternatives: tuple[StepCalibration, ...] = (fitted,) if fitted else ()
    if len(frames) == 3:  # without a residual, any part of the misfit may be due to errors
        prior = min(_INITIAL_PRIOR_RATIO * visibility.excess_power**0.5, _MAX_HIDDEN_ERROR)
        deviations = prior * np.diag(np.repeat([1, _GAIN_PRIOR_RATIO], 2))
        alternatives += tuple(map(start.apply_corrections, deviations))
    return start._replace(alternatives=alternatives)


def _explain_visibility(cells: _Cells, start: StepCalibration) -> StepCalibration | None:
    """Return the calibration at which the visibility follows `cells.terms`, if there is one."""
    fitted = _fit_calibration(cells, start, use_visibility=True)
    misfit, remainder = (_compute_misfits(cells, x)[1] for x in (start, fitted))
    limit = _MAX_UNEXPLAINED_FRACTION * misfit.excess_power + remainder.noise_power
    return fitted if remainder.excess_power <= limit else None


def _sample_cells(frames: Frames) -> _Cells:
    size = min(_MAX_CELL_SIZE, min(frames.shape[1:]) // _CELLS_PER_SIDE)
    rows, columns = (
        np.linspace(0, length - size, _CELLS_PER_SIDE).astype(int)[:, None] + np.arange(size)
        for length in frames.shape[1:]
    )
    cells = frames[:, rows[:, None, :, None], columns[:, None]].astype(float)
    cells = cells.reshape(len(frames), _CELLS_PER_SIDE**2, -1)
    is_usable = np.isfinite(cells).all((0, 2))
    cells[:, ~is_usable] = 0
    power = cells.var(0).mean(1)
    is_usable &= power > _MIN_MODULATION**2 * power.mean()
    is_usable &= ((cells > cells.min()) & (cells < cells.max())).all((0, 2))
    y, x = np.indices((_CELLS_PER_SIDE, _CELLS_PER_SIDE)).reshape(2, -1) / _CELLS_PER_SIDE
    terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], 1)
    return _Cells(cells[:, is_usable], terms[is_usable])


def _demodulate_cells(cells: _Cells, calibration: StepCalibration) -> FloatArray:
    """Return A, B cos(phase) and B sin(phase), of shape [3, cells, pixels]."""
    weights = np.linalg.pinv(build_design_matrix(calibration.steps)) / calibration.gains
    return np.tensordot(weights, cells.values, 1)


def _compute_misfits(cells: _Cells, calibration: StepCalibration) -> tuple[_Misfit, _Misfit]:
    """Return the residual and the deviation of the visibility, relative to the modulation."""
    terms = _demodulate_cells(cells, calibration)
    mean = terms[0]
    amplitude = np.sqrt(terms[1] ** 2 + terms[2] ** 2)
    model = np.tensordot(build_design_matrix(calibration.steps), terms, 1)
    residual = cells.values / calibration.gains[:, None, None] - model
    design = cells.terms * mean.mean(1, keepdims=True)
    visibility = cells.terms @ np.linalg.lstsq(design, amplitude.mean(1))[0]
    deviation = amplitude - visibility[:, None] * mean
    scale = np.sqrt(2 * cells.values.var(0).mean())

    def summarise(values: FloatArray) -> _Misfit:
        noise_power = values.var(-1, ddof=1).mean() / values.shape[-1] / scale**2
        return _Misfit(values.mean(-1).ravel() / scale, float(noise_power) + _MIN_ERROR**2)

    return summarise(residual), summarise(deviation)


def _fit_calibration(
    cells: _Cells, start: StepCalibration, *, use_visibility: bool
) -> StepCalibration:
    """Fit by Gauss-Newton iteration, in which the weights and the prior's width follow the fit."""
    scales = np.repeat([1, _GAIN_PRIOR_RATIO], len(start.steps) - 1)

    def compute_misfits(corrections: FloatArray) -> tuple[_Misfit, ...]:
        misfits = _compute_misfits(cells, start.apply_corrections(scales * corrections))
        return misfits if use_visibility else misfits[:1]

    identity = np.eye(len(scales))
    corrections = np.zeros(len(identity))
    prior = _MAX_PRIOR
    if not use_visibility:  # a wide prior would let the fit follow noise in the weak directions
        prior = min(
            _INITIAL_PRIOR_RATIO * compute_misfits(corrections)[0].excess_power ** 0.5, prior
        )
    for iteration in range(_ITERATION_COUNT):
        misfits = compute_misfits(corrections)
        correlated_count = len(cells.terms) / _INDEPENDENT_CELL_COUNT
        errors = np.concatenate(
            [
                np.full(len(x.values), np.sqrt(x.noise_power + correlated_count * x.excess_power))
                for x in misfits
            ]
        )
        values = np.concatenate([x.values for x in misfits])
        shifted_values = [
            np.concatenate([x.values for x in compute_misfits(y)])
            for y in corrections + _DIFFERENCE_STEP * identity
        ]
        jacobian = (shifted_values - values) / (_DIFFERENCE_STEP * errors)
        information = jacobian @ jacobian.T
        covariance = np.linalg.inv(information + identity / prior**2)
        corrections -= covariance @ (jacobian @ (values / errors) + corrections / prior**2)
        if iteration >= _ITERATION_COUNT // 2:
            determined_count = max(float(np.trace(covariance @ information)), 1)
            rms = float(np.linalg.norm(corrections)) / determined_count**0.5
            prior = min(max(_PRIOR_RATIO * rms, _MIN_ERROR), _MAX_PRIOR)
    return start.apply_posterior(scales * corrections, np.outer(scales, scales) * covariance)


def _covers_cycle(cells: _Cells, calibration: StepCalibration) -> bool:
    _, real, imaginary = _demodulate_cells(cells, calibration)
    counts = np.histogram(np.arctan2(imaginary, real), 12, (-np.pi, np.pi))[0]
    return bool(counts.min() > 0.005 * counts.sum())
