"""Detection and correction of step errors and of gain changes between phase-stepped frames.

The model is frame[k] = gain[k] · (A + B cos(phase + step[k])). With the right steps and gains, the
residual is uncorrelated with the signal, and A and B have no ripple that follows the phase. Each of
these conditions is a regression coefficient that must be zero. Its standard error comes from the
scatter between blocks of the image, so illumination that happens to follow the fringes in one block
is no evidence. The parameters are fitted only if the coefficients differ from zero significantly.
Frames with too few fringes for that go on to `calibrate_by_visibility`.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from unspeckle.acquisition.frames import Frames, has_speckled_mean
from unspeckle.acquisition.step_estimation import (
    StepCalibration,
    build_design_matrix,
    estimate_steps,
    sample_modulation,
)
from unspeckle.acquisition.visibility import calibrate_by_visibility
from unspeckle.core.arrays import FloatArray, IntArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import wrap_phase

_MIN_SIDE = 24  # pixels
_MAX_FITTED_FRAME_COUNT = 24  # in more frames, the errors of single ones average out
_BLOCKS_PER_SIDE = 6
_TRIPLETS_PER_BLOCK = 80
_MIN_STANDARD_ERROR = 5e-4  # of a coefficient, which is about the phase error in radians
_MIN_CHI_SQUARED = 50
_STEP_PRIOR = 0.5  # radians
_GAIN_PRIOR = 0.2
# Larger corrections of the increment between two frames leave the sign of the phase in doubt.
_MAX_INCREMENT_ERROR = 1.5  # radians
_MAX_RESIDUAL_FRACTION = 0.15  # of the modulated power
_MIN_GROSS_FRACTION = 0.015


class _Regression(NamedTuple):
    coefficients: FloatArray
    standard_errors: FloatArray
    residual_fraction: float  # of the modulated power
    recoverable_fraction: float  # the part of that which other steps could explain
    covers_cycle: bool  # whether every phase occurs
    has_many_fringes: bool  # whether the phase varies faster than any illumination
    ripple_power: float  # of the second differences of A and B

    @property
    def chi_squared(self) -> float:
        return float(np.sum((self.coefficients / self.standard_errors) ** 2))


def calibrate_steps(frames: Frames, steps: FloatArray) -> StepCalibration:
    """Test `steps` and equal gains against the frames, and fit them if they are rejected.

    Args:
        frames: Intensities, [frames, rows, columns].
        steps: The nominal steps in radians, [frames]. The first is kept: it defines zero phase.

    Returns:
        The fitted parameters; or the nominal ones, if they fit or cannot be improved.

    Raises:
        InputError: If the frames are out of order, or no steps explain them.
    """
    calibration = StepCalibration(steps, np.ones(len(steps)))
    if min(frames.shape[1:]) < _MIN_SIDE:
        return calibration
    sample = _TripletSample(frames, averaged=False)
    regression = sample.regress(calibration)
    is_fittable = len(frames) <= _MAX_FITTED_FRAME_COUNT
    if not _is_rejected(regression) and regression.residual_fraction < _MAX_RESIDUAL_FRACTION:
        if regression.has_many_fringes or not is_fittable:
            return calibration
        return calibrate_by_visibility(frames, calibration)
    # Where the phase is smooth, averaging keeps the model and removes speckle and noise from it.
    averaged_sample = _TripletSample(frames, averaged=True)
    is_smooth = averaged_sample.modulated_power > 0.12 * sample.modulated_power
    if is_smooth:
        sample = averaged_sample
        regression = sample.regress(calibration)
    if _is_rejected(regression):
        calibration = _fit_calibration(frames, sample, calibration, regression)
        regression = sample.regress(calibration)
    is_unexplained = is_smooth and regression.residual_fraction > _MAX_RESIDUAL_FRACTION
    if is_unexplained and not has_speckled_mean(frames):
        raise InputError(
            f"the {len(steps)} frames do not follow A + B cos(phase + step) at steps of "
            f"{format_degrees(calibration.steps)}: {regression.residual_fraction:.0%} of their "
            "variation is unexplained. Give the true steps; for a series of phase maps or "
            "holograms use measure_series, or an output ending in .zarr"
        )
    if not is_smooth:  # in speckle an error is noise, which the de-noiser measures
        calibration = calibration._replace(alternatives=())
    elif is_fittable and not has_speckled_mean(frames):
        calibration = calibrate_by_visibility(frames, calibration)
    if abs(wrap_phase(np.diff(calibration.steps - steps))).max() > _MAX_INCREMENT_ERROR:
        raise InputError(
            f"the {len(steps)} frames are not equal steps, or the steps that were given: they lie "
            f"at about {format_degrees(calibration.steps)}; check their order, or give the steps"
        )
    return calibration


def format_degrees(steps: FloatArray) -> str:
    """Format `steps`, in radians, as text such as "0, 90, 180 degrees"."""
    return f"{', '.join(str(round(angle)) for angle in np.degrees(steps))} degrees"


def _is_rejected(regression: _Regression) -> bool:
    threshold = _MIN_CHI_SQUARED + 2 * len(regression.coefficients)
    # Very wrong steps flatten the field, which inflates the standard errors.
    is_gross = regression.recoverable_fraction > _MIN_GROSS_FRACTION
    return is_gross or (regression.covers_cycle and regression.chi_squared > threshold)


def _fit_calibration(
    frames: Frames, sample: _TripletSample, nominal: StepCalibration, regression: _Regression
) -> StepCalibration:
    """Return the best fit, or `nominal` if no fit removes most of the misfit of `regression`."""

    def compute_misfit(calibration: StepCalibration) -> float:
        coefficients = sample.regress(calibration).coefficients
        return float(np.sum((coefficients / regression.standard_errors) ** 2))

    starts = [nominal]
    if (estimated := estimate_steps(sample_modulation(frames))) is not None:
        direction = np.sign(np.sin(np.diff(nominal.steps)).sum()) or 1
        starts.append(nominal._replace(steps=nominal.steps[0] + direction * estimated))
    best = min(starts, key=compute_misfit)
    if len(frames) <= _MAX_FITTED_FRAME_COUNT:
        # A ripple inflates the standard errors, so the second pass uses the corrected ones.
        for _ in range(2):
            best = _minimise_coefficients(sample, best)
    fitted = sample.regress(best)
    removes_misfit = compute_misfit(best) < 0.2 * regression.chi_squared
    # With few fringes, illumination can imitate part of a ripple, but only an error explains all.
    removes_ripple = fitted.ripple_power < 0.2 * regression.ripple_power
    is_gross = regression.recoverable_fraction > _MIN_GROSS_FRACTION
    is_accepted = (removes_misfit and (regression.has_many_fringes or removes_ripple)) or (
        is_gross and fitted.recoverable_fraction < 0.1 * regression.recoverable_fraction
    )
    return best if is_accepted and fitted.covers_cycle else nominal


def _minimise_coefficients(sample: _TripletSample, start: StepCalibration) -> StepCalibration:
    from scipy import optimize

    standard_errors = sample.regress(start).standard_errors
    priors = np.repeat([_STEP_PRIOR, _GAIN_PRIOR], len(start.steps) - 1)

    def compute_residuals(corrections: FloatArray) -> FloatArray:
        coefficients = sample.regress(start.apply_corrections(priors * corrections)).coefficients
        return np.append(coefficients / standard_errors, corrections)

    zeros = np.zeros_like(priors)
    solution = optimize.least_squares(compute_residuals, zeros, ftol=1e-3, max_nfev=12)
    covariance = np.outer(priors, priors) * np.linalg.inv(solution.jac.T @ solution.jac)
    return start.apply_posterior(priors * solution.x, covariance)


class _TripletSample:
    """The intensities of triplets of collinear, equally spaced pixels, grouped by image block.

    The second difference across a triplet cancels smooth illumination, but not a ripple.
    """

    def __init__(self, frames: Frames, *, averaged: bool) -> None:
        _, row_count, column_count = frames.shape
        indices = _draw_triplets(row_count, column_count)
        pixels = frames.reshape(len(frames), -1)
        offsets = (-4, -2, 0, 2, 4) if averaged else (0,)
        values = np.zeros((len(frames), *indices.shape))
        with np.errstate(invalid="ignore"):
            for row_offset in offsets:
                for column_offset in offsets:
                    values += pixels.take(indices + (row_offset * column_count + column_offset), 1)
        has_data = np.isfinite(values).all(0)
        # The axes are [frames, 3, blocks, triplets].
        self._values = np.where(has_data, values / len(offsets) ** 2, 0)
        self._is_linear = has_data & (self._values < self._values.max()).all(0)
        self.modulated_power = float(self._values.var(0).mean())

    def regress(self, calibration: StepCalibration) -> _Regression:
        """Compute the coefficients that are zero if `calibration` is right."""
        design = build_design_matrix(calibration.steps)
        values = self._values / calibration.gains[:, None, None, None]
        terms = np.tensordot(np.linalg.pinv(design), values, 1)
        amplitude = np.sqrt(terms[1] ** 2 + terms[2] ** 2)
        scale = _compute_rms(amplitude)
        amplitude /= scale
        cosine, sine = terms[1:] / (scale * amplitude + 1e-100)
        weight = amplitude**2 / (amplitude**2 + 0.1)  # excludes unlit pixels

        harmonics = np.stack([cosine, sine, cosine**2 - sine**2, 2 * cosine * sine])
        regressors = _compute_second_difference(harmonics)
        triplet_weight = weight.prod(0)
        weighted = triplet_weight * regressors
        normalisers = (weighted * regressors).sum(-1)
        # The root limits the influence of bright pixels; twice it has unit slope at amplitude 1.
        amplitude_ripple = _compute_second_difference(2 * np.sqrt(amplitude))
        mean_ripple = _compute_second_difference(terms[0] / scale)
        products = [(weighted * amplitude_ripple).sum(-1), (weighted[:2] * mean_ripple).sum(-1)]
        denominators = [normalisers, normalisers[:2]]

        residuals = (values - np.tensordot(design, terms, 1)) * (self._is_linear / scale)
        if len(design) > 3:
            signals = np.stack([term / _compute_rms(term) for term in terms])
            sums = (residuals.transpose(1, 2, 0, 3) @ signals.transpose(1, 2, 3, 0)).sum(0)
            sums = sums.transpose(1, 2, 0)  # [frames, signals, blocks]
            products.append(sums.reshape(-1, sums.shape[-1]))
            denominators.append(np.tile((signals**2).sum((1, 3)), (len(design), 1)))
        block_products = np.concatenate(products)
        block_denominators = np.concatenate(denominators)
        totals = block_denominators.sum(1) + 1e-12
        coefficients = block_products.sum(1) / totals
        deviations = block_products - coefficients[:, None] * block_denominators
        standard_errors = np.hypot(np.linalg.norm(deviations, axis=1) / totals, _MIN_STANDARD_ERROR)
        # The residuals of the frames are linearly dependent: they have frames - 3 dimensions.
        standard_errors[6:] *= np.sqrt(len(design) / max(len(design) - 3, 1))

        octants = 4 * (sine < 0) + 2 * (cosine < 0) + (harmonics[2] < 0)
        octant_weights = np.bincount(octants.ravel(), weight.ravel() ** 2, 8)
        modulation = values - values.mean(0)
        modulated_power = np.mean(modulation**2 * self._is_linear) / scale**2
        return _Regression(
            coefficients,
            standard_errors,
            residual_fraction=float(np.mean(residuals**2) / (modulated_power + 1e-12)),
            recoverable_fraction=_compute_recoverable_fraction(modulation, design),
            has_many_fringes=bool(normalisers[:2].sum() > 1.5 * triplet_weight.sum()),
            ripple_power=float(np.mean(triplet_weight * (amplitude_ripple**2 + mean_ripple**2))),
            covers_cycle=bool(octant_weights.min() > 0.01 * octant_weights.sum()),
        )


def _compute_recoverable_fraction(modulation: FloatArray, design: FloatArray) -> float:
    """Return the fraction of the power in the principal plane that `design` misses."""
    modulation = modulation.reshape(len(modulation), -1)
    scatter = modulation @ modulation.T
    plane_power = np.linalg.eigvalsh(scatter)[-2:].sum() + 1e-300
    return float(1 - np.trace(design @ np.linalg.pinv(design) @ scatter) / plane_power)


@lru_cache(maxsize=4)
def _draw_triplets(row_count: int, column_count: int) -> IntArray:
    """Return flat pixel indices, [3, blocks, triplets], at least 4 pixels from a border."""
    rng = np.random.default_rng(0)
    shape = (2, _BLOCKS_PER_SIDE**2, _TRIPLETS_PER_BLOCK)
    extent = np.array([row_count - 8, column_count - 8])[:, None, None]
    max_offset = extent // 10 + 1
    offsets = rng.integers(-max_offset, max_offset + 1, shape)
    blocks = np.indices((_BLOCKS_PER_SIDE, _BLOCKS_PER_SIDE)).reshape(2, -1, 1)
    fractions = (blocks + rng.random(shape)) / _BLOCKS_PER_SIDE
    centres = 4 + abs(offsets) + (fractions * (extent - 2 * abs(offsets))).astype(int)
    rows, columns = np.stack([centres - offsets, centres, centres + offsets], 1)
    return np.asarray(rows * column_count + columns)


def _compute_second_difference(values: FloatArray) -> FloatArray:
    """Reduce [..., 3, blocks, triplets] to [..., blocks, triplets]."""
    return values[..., 0, :, :] - 2 * values[..., 1, :, :] + values[..., 2, :, :]


def _compute_rms(values: FloatArray) -> float:
    return float(np.sqrt(np.mean(values**2))) or 1.0
