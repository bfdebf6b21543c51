"""Sums of measured increments: their uncertainty, and the interpolation of invalid pixels."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from itertools import islice

import numpy as np
from scipy import linalg, ndimage, special
from scipy.spatial.distance import cdist

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, IntArray
from unspeckle.core.blocks import compute_block_means
from unspeckle.core.phase import compute_angle, to_phasor
from unspeckle.measurement.uncertainty import UnwrappedPhase

_CELL_SIZE = 2  # pixels on a side of a cell of the residual
_RESIDUAL_SMOOTHING = (2.0, 0.8)  # the sigmas of a coarse and a fine Gaussian, in cells
_POWER_WINDOW = 15  # cells on a side, over which the residual's power is averaged
_MIN_BIAS_POWER_RATIO = 5.25  # to the power of the noise; a detection at 2.5 sigma
_MIN_POWER = 1e-20  # rad²
_CLUSTER_SIZE = 8  # pixels; holes this close share one interpolation
_MIN_RING_WIDTH = 8  # pixels round a hole, from which it is interpolated
_SUPPORT_COUNT_RANGE = (48, 160)
_MAX_INTERPOLATION_SIGMA = math.pi  # radians; a pixel that is less certain stays NaN
_MAX_UNANCHORED_PIXEL_COUNT = 64
_TEMPLATE_COUNT = 4
_MIN_EXPLAINED_FRACTION = 0.8  # of a step's variance round a hole, by a template that predicts it
_MIN_SIGMA = 1e-3  # radians; regularises the interpolation of a map without noise
_TARGET_BATCH_SIZE = 2**14


@dataclass(frozen=True)
class IncrementSum:
    """The additive description of some increments. Each field may also be a scalar zero.

    Attributes:
        phase: Their sum in radians, of shape [rows, columns].
        variance: The sum of their variances, in rad².
        interpolation_sigma: The sum of the errors of interpolation, which repeat, in radians.
        residual: The sum of their `compute_residual`.
        residual_power: The sum of its squares.
        noise_density: The sum of their noise densities, as a 0-D array.
    """

    phase: FloatArray
    variance: FloatArray
    interpolation_sigma: FloatArray
    residual: FloatArray
    residual_power: FloatArray
    noise_density: FloatArray

    @classmethod
    def from_phase(cls, phase: FloatArray | float = 0.0) -> IncrementSum:
        """Return a sum of `phase` that has no error."""
        zero = np.zeros((), np.float32)
        return cls(np.asarray(phase, np.float32), zero, zero, zero, zero, zero)

    @classmethod
    def from_increment(
        cls,
        phase: UnwrappedPhase,
        step: FloatArray,
        residual: FloatArray,
        object_labels: IntArray,
        iterate_other_steps: Callable[[], Iterable[FloatArray]] = tuple,
    ) -> IncrementSum:
        """Return the sum of one increment, with its invalid pixels interpolated.

        Args:
            phase: The increment as it was measured.
            step: Its values with their whole cycles, NaN where those are unknown.
            residual: Its `compute_residual`.
            object_labels: As for `interpolate_holes`.
            iterate_other_steps: As for `interpolate_holes`.
        """
        interpolation_sigma: FloatArray = np.zeros((), np.float32)
        if np.any(object_labels[np.isnan(step)]):
            is_unanchored = np.isnan(step) & np.isfinite(phase.values)
            step, interpolation_sigma = interpolate_holes(
                step, phase.sigma, object_labels, is_unanchored, iterate_other_steps
            )
        variance = np.square(np.fmax(phase.sigma, 0))
        noise_density = np.array(phase.noise_density)
        return cls(step, variance, interpolation_sigma, residual, residual**2, noise_density)

    def __add__(self, other: IncrementSum) -> IncrementSum:
        return IncrementSum(*(getattr(self, x.name) + getattr(other, x.name) for x in fields(self)))

    def compute_phase(self) -> UnwrappedPhase:
        """Return the sum with its uncertainty, which is NaN where no increment has any noise.

        Under a steady load the de-noiser's bias repeats, and so does the noise of stable speckle.
        The residuals repeat with them, so `variance` is inflated by the ratio of the power of their
        sum to the sum of their powers: 1 for independent errors, and the count for equal ones.
        """
        summed_power = np.square(self.residual)
        local_summed_power, local_separate_power = (
            ndimage.uniform_filter(power, _POWER_WINDOW, axes=(-2, -1))
            for power in (summed_power, self.residual_power)
        )
        inflation = local_summed_power[0] / np.maximum(local_separate_power[0], _MIN_POWER)
        # A feature too faint for any one increment is removed from each, and adds up at one point.
        cross_power = summed_power[1] - self.residual_power[1]
        noise_power = np.maximum(local_summed_power[1], local_separate_power[1])
        bias_power = cross_power * (cross_power > _MIN_BIAS_POWER_RATIO * noise_power)
        variance = np.maximum(
            self.variance * self._upsample(np.maximum(inflation, 1)), self._upsample(bias_power)
        )
        has_noise = self.variance > 0
        sigma = np.where(has_noise, np.sqrt(variance + np.square(self.interpolation_sigma)), np.nan)
        mean_inflation = variance.sum() / self.variance.sum() if has_noise.any() else 1
        return UnwrappedPhase(self.phase, sigma, float(self.noise_density * mean_inflation))

    def _upsample(self, cells: FloatArray) -> FloatArray:
        row_count, column_count = self.phase.shape
        return cells.repeat(_CELL_SIZE, 0).repeat(_CELL_SIZE, 1)[:row_count, :column_count]


def compute_residual(field: ComplexArray, phase: FloatArray) -> FloatArray:
    """Return the phase that de-noising left in `field`, on a grid of cells.

    Args:
        field: The measured complex field, of shape [rows, columns].
        phase: Its de-noised phase in radians, NaN where it is not valid.

    Returns:
        Radians of shape [2, cell rows, cell columns]: at a coarse and at a fine scale.
    """
    residual = to_phasor(-phase)
    residual = np.multiply(residual, field, out=residual if field.dtype == residual.dtype else None)
    if not (is_finite := np.isfinite(residual)).all():
        residual[~is_finite] = 0
    residual = compute_block_means(residual, (_CELL_SIZE, _CELL_SIZE))
    smoothed = [
        ndimage.gaussian_filter(residual, sigma, mode="constant", truncate=2.5)
        for sigma in _RESIDUAL_SMOOTHING
    ]
    return np.asarray(np.where(residual != 0, compute_angle(np.stack(smoothed)), 0), np.float32)


def interpolate_holes(
    step: FloatArray,
    sigma: FloatArray,
    object_labels: IntArray,
    is_unanchored: BoolArray,
    iterate_other_steps: Callable[[], Iterable[FloatArray]],
) -> tuple[FloatArray, FloatArray]:
    """Interpolate the invalid pixels of one increment from the valid ones round them.

    Args:
        step: The increment in radians, of shape [rows, columns]; NaN is no data.
        sigma: Its standard uncertainty.
        object_labels: The connected regions of the pixels to recover, from 1; 0 elsewhere.
        is_unanchored: True where `step` is NaN only because its cycle count is unknown. A larger
            area of such pixels may lie beyond a crack, and its hole is not filled.
        iterate_other_steps: Yields other increments, the nearest in time first. The same
            interpolation is tested on them, which reveals a feature that a hole hides. One that
            is proportional to `step` round the hole also supplies that feature.

    Returns:
        The filled increment, and the standard uncertainty that the interpolation adds.
    """
    filled = step.copy()
    added_sigma = np.zeros_like(step)
    hole_labels = ndimage.label(np.isnan(step) & (object_labels > 0))[0]
    unanchored_counts = np.bincount(hole_labels[is_unanchored], minlength=hole_labels.max() + 1)
    is_fillable = unanchored_counts < _MAX_UNANCHORED_PIXEL_COUNT
    is_fillable[0] = False
    is_hole = is_fillable[hole_labels]
    clusters = ndimage.label(ndimage.maximum_filter(is_hole, _CLUSTER_SIZE))[0]
    for cluster, box in enumerate(ndimage.find_objects(clusters), 1):
        pixel_count = np.count_nonzero(is_hole[box] & (clusters[box] == cluster))
        ring_width = max(round(math.sqrt(pixel_count) / 2), _MIN_RING_WIDTH)
        window = tuple(slice(max(x.start - ring_width, 0), x.stop + ring_width) for x in box)
        in_cluster = is_hole[window] & (clusters[window] == cluster)
        for label in np.unique(object_labels[window][in_cluster]):
            in_object = object_labels[window] == label
            is_target = in_cluster & in_object
            others = (other[window] for other in iterate_other_steps())
            values, spread = _interpolate_cluster(
                np.where(in_object, step[window], np.nan),
                sigma[window],
                is_target,
                ring_width,
                others,
            )
            is_certain = spread <= _MAX_INTERPOLATION_SIGMA
            filled[window][is_target] = np.where(is_certain, values, np.nan)
            added_sigma[window][is_target] = np.where(is_certain, spread, 0)
    return filled, added_sigma


def _interpolate_cluster(
    step: FloatArray,
    sigma: FloatArray,
    is_target: BoolArray,
    ring_width: int,
    other_steps: Iterable[FloatArray],
) -> tuple[FloatArray, FloatArray]:
    """Return the values at `is_target` and their sigma. All maps are one window of the image."""
    distance = ndimage.distance_transform_edt(~is_target)
    is_support = np.isfinite(step) & (distance <= ring_width)
    target_count = np.count_nonzero(is_target)
    templates = list(
        islice(
            (
                other
                for other in other_steps
                if np.isfinite(other[is_target]).mean() >= 0.5
                and np.isfinite(other[is_support]).sum() >= 0.9 * is_support.sum()
            ),
            _TEMPLATE_COUNT,
        )
    )
    for template in templates:
        is_support &= np.isfinite(template)
    support_count = int(np.clip(4 * math.sqrt(target_count), *_SUPPORT_COUNT_RANGE))
    # A weighted sample without replacement, which is densest at the rim of the hole.
    priority = np.random.default_rng(0).exponential(size=is_support.sum()) * distance[is_support]
    support = np.argwhere(is_support)[np.argsort(priority)[:support_count]]
    if (
        len(support) < _SUPPORT_COUNT_RANGE[0] // 2
        or np.linalg.matrix_rank(support - support[0]) < 2
    ):
        return np.full(target_count, np.nan), np.full(target_count, np.inf)
    samples = np.column_stack([values[*support.T] for values in (step, *templates)]).astype(float)
    hidden = np.reshape([template[is_target] for template in templates], (-1, target_count)).T
    noise_variance = np.fmax(sigma[*support.T], _MIN_SIGMA).astype(float) ** 2
    noise_floor = np.median(noise_variance)
    spreads = np.sqrt(np.var(samples, axis=0) + noise_floor)
    factors, unexplained_fraction = _fit_template(support, samples, np.isfinite(hidden).all(0))
    samples[:, 0] -= samples[:, 1:] @ factors
    noise_gain = 1 + np.sum(factors**2)
    predictions, variance = _krige(
        support / ring_width,
        samples,
        noise_gain * noise_variance,
        np.argwhere(is_target) / ring_width,
    )
    # This step may be larger than the others, as at a zero crossing of a vibration.
    errors = (predictions[:, 1:] - hidden) * np.maximum(spreads[0] / spreads[1:], 1)
    error_power = np.nansum(errors**2, 1) / np.maximum(np.isfinite(errors).sum(1), 1)
    variance = np.maximum(variance + noise_gain * noise_floor, unexplained_fraction * error_power)
    return predictions[:, 0] + np.nan_to_num(hidden) @ factors, np.sqrt(variance)


def _fit_template(
    support: IntArray, samples: FloatArray, is_usable: BoolArray
) -> tuple[FloatArray, float]:
    """Regress the first column of `samples` on the best usable other column, besides a plane.

    Returns:
        The factor of each other column, of which at most one is not zero, and the fraction of the
        variance that remains.
    """
    plane = np.column_stack([np.ones(len(support)), support])
    curved = samples - plane @ np.linalg.lstsq(plane, samples)[0]
    powers = np.sum(curved**2, 0) + _MIN_POWER
    products = curved[:, 0] @ curved[:, 1:]
    explained_fractions = is_usable * products**2 / (powers[0] * powers[1:])
    factors = np.zeros(len(products))
    if not np.any(explained_fractions >= _MIN_EXPLAINED_FRACTION):
        return factors, 1.0
    best = explained_fractions.argmax()
    factors[best] = products[best] / powers[1 + best]
    return factors, float(1 - explained_fractions[best])


def _krige(
    support: FloatArray, samples: FloatArray, noise_variance: FloatArray, targets: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Thin-plate kriging, with the roughness of maximum likelihood for the first column.

    Args:
        support: The positions of the samples, of shape [samples, 2].
        samples: Of shape [samples, maps].
        noise_variance: Of the first map, of shape [samples].
        targets: The positions to predict, of shape [targets, 2].

    Returns:
        The predictions, of shape [targets, maps], and the variance of the first map's.
    """

    def build_kernel(points: FloatArray) -> FloatArray:
        squared_distance = cdist(points, support, "sqeuclidean")
        return np.asarray(special.xlogy(squared_distance, squared_distance))

    def build_plane(points: FloatArray) -> FloatArray:
        return np.column_stack([np.ones(len(points)), points])

    kernel = build_kernel(support)
    plane = build_plane(support)
    contrasts = linalg.null_space(plane.T)
    eigenvalues, eigenvectors = linalg.eigh(
        contrasts.T @ kernel @ contrasts, contrasts.T * noise_variance @ contrasts
    )
    powers = (samples[:, 0] @ contrasts @ eigenvectors) ** 2
    trial_roughnesses = np.geomspace(0.1, 1e9, 60) / eigenvalues.max()
    variances = 1 + np.outer(trial_roughnesses, np.maximum(eigenvalues, 0))
    roughness = trial_roughnesses[np.sum(np.log(variances) + powers / variances, 1).argmin()]
    system = np.block(
        [[kernel + np.diag(noise_variance / roughness), plane], [plane.T, np.zeros((3, 3))]]
    )
    factorisation = linalg.lu_factor(system)
    predictions = []
    target_variances = []
    for batch in np.array_split(targets, math.ceil(len(targets) / _TARGET_BATCH_SIZE)):
        right_side = np.column_stack([build_kernel(batch), build_plane(batch)]).T
        weights = linalg.lu_solve(factorisation, right_side)
        predictions.append(weights[:-3].T @ samples)
        target_variances.append(-roughness * np.sum(weights * right_side, 0))
    return np.concatenate(predictions), np.maximum(np.concatenate(target_variances), 0)
