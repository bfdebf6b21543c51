"""The spatial correlation of phase errors, which decides the uncertainty of a derived quantity.

An unbiased de-noiser passes the input's noise at low spatial frequencies and stops it at high ones.
The error is therefore modelled as noise of density N through an ideal low-pass filter. Its variance
sigma² fixes the filter's bandwidth, so errors are correlated over an area of N / sigma² pixels. The
square root of that area is the correlation length. N is measured in the de-noiser's residual.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, special

from unspeckle.core.arrays import BoolArray, FloatArray, NumericArray
from unspeckle.core.phase import compute_angle
from unspeckle.unwrapping.levelling import Trend

if TYPE_CHECKING:
    from scipy import sparse

MIN_CORRELATION_LENGTH = 5.0  # pixels
# The fraction of the error's variance that varies from pixel to pixel, which no levelling cancels.
UNCORRELATED_FRACTION = 0.05
_NODES_PER_CORRELATION_LENGTH = 5
_SMOOTH_AREA_FRACTION = 0.15  # of the map, over which the error of a calibration is correlated
_CURVATURE_LAG = 3  # pixels
_ANISOTROPY_WINDOW = 21  # pixels
_MAX_ANISOTROPY = 3.0
_TILE_SIZE = 32  # pixels
_MAX_TILE_COUNT = 32
_BAND_EDGES = (0.02, 0.07, 0.12, 0.18, 0.26)  # cycles per pixel
_OUTLIER_DAMPING = 0.6  # of the robust score for phase noise with the heavy tails of speckle


@dataclass(frozen=True)
class Quantity:
    """A map with its standard uncertainty, both of shape [rows, columns] and in one SI unit."""

    values: FloatArray
    sigma: FloatArray


@dataclass(frozen=True)
class UnwrappedPhase:
    """An unwrapped phase change before levelling, with the description of its errors.

    For a sum of independent changes, add `values`, `sigma` squared and `noise_density`.

    Attributes:
        values: Radians of shape [rows, columns]; NaN is no data.
        sigma: The standard uncertainty of `values` in radians, of the same shape.
        noise_density: The power spectral density of the input's phase noise at low spatial
            frequency, in rad² pixel².
    """

    values: FloatArray
    sigma: FloatArray
    noise_density: float

    @cached_property
    def correlation_length(self) -> float:
        """The typical distance over which the errors are correlated, in pixels."""
        if not self._median_sigma:
            return MIN_CORRELATION_LENGTH
        length = math.sqrt(self.noise_density) / self._median_sigma
        return max(min(length, 2 * max(self.sigma.shape)), MIN_CORRELATION_LENGTH)

    @property
    def integrated_sigma(self) -> FloatArray:
        """The sigma that, with `correlation_length`, gives the variance of a sum along a line.

        Far above its median, sigma is that of a small feature, where the de-noiser's bandwidth is
        wider and the errors are correlated over a proportionally shorter distance.
        """
        limit: FloatArray = np.sqrt(2 * self._median_sigma * self.sigma)
        return np.minimum(self.sigma, limit)

    def add_smooth_error(self, variance: FloatArray) -> UnwrappedPhase:
        """Add an error that is correlated over much of the map, so that averaging keeps it.

        Args:
            variance: In rad², of a shape that broadcasts with `values`.
        """
        is_valid = np.isfinite(self.values)
        added = np.where(is_valid, variance, np.float32(np.nan))
        area = _SMOOTH_AREA_FRACTION * np.count_nonzero(is_valid)
        density = self.noise_density + float(area * np.nanmedian(added))
        return UnwrappedPhase(self.values, np.sqrt(np.nan_to_num(self.sigma) ** 2 + added), density)

    @cached_property
    def _median_sigma(self) -> float:
        is_positive = self.sigma > 0
        sigma = self.sigma.ravel() if is_positive.all() else self.sigma[is_positive]
        return float(np.median(sigma[:: sigma.size // 4096 | 1])) if sigma.size else 0.0


@dataclass(frozen=True)
class LevelledPhase:
    """A phase change after levelling, from which the variance of a linear function follows.

    Attributes:
        values: Radians of shape [rows, columns]; NaN is no data.
        source: The phase before levelling.
        trend: The fit that was subtracted from `source`, if any.
        has_reference: Whether the zero of `values` is that of a stationary area.
        is_unreferenced: True in each region whose offset from the reference is unknown, if any.
    """

    values: FloatArray
    source: UnwrappedPhase
    trend: Trend | None = None
    has_reference: bool = False
    is_unreferenced: BoolArray | None = None

    @cached_property
    def variance(self) -> FloatArray:
        """The variance of `values` within each region, in rad²."""
        return self.add_trend_variance(np.square(self.source.sigma), np.asarray)

    def add_trend_variance(
        self,
        variance: FloatArray,
        operator: Callable[[FloatArray], FloatArray],
        *,
        is_offset_invariant: bool = False,
    ) -> FloatArray:
        """Return the variance of `operator(values)`.

        Args:
            variance: The variance of `operator(source.values)`.
            operator: A linear function of a map of shape [rows, columns].
            is_offset_invariant: Whether `operator` maps a constant to zero, which saves work.
        """
        if self.trend is None:
            return variance
        total = variance.copy()
        for index in range(int(is_offset_invariant), len(self.trend.basis)):
            total += operator(self.trend.basis[index]) * operator(self._trend_covariances[index])
        return np.maximum(total, UNCORRELATED_FRACTION * variance, out=total)

    @cached_property
    def _trend_covariances(self) -> FloatArray:
        """For each coefficient of the trend, its covariance with trend - 2 * error at each pixel.

        For a linear A, var A(error - trend) = var A(error) + Σ A(term) A(this map of the term).
        """
        assert self.trend is not None
        sigma = np.fmax(self.source.sigma, 0)
        length = self.source.correlation_length
        node_spacing = max(length / _NODES_PER_CORRELATION_LENGTH, 2)
        rows, columns = (
            _build_interpolation(count, math.ceil(count / node_spacing) + 1)
            for count in sigma.shape
        )
        loads = np.empty((len(self.trend.basis), rows.shape[1], columns.shape[1]))
        support = self.trend.support
        support_sigma = sigma[support]
        weighted_sigma = np.zeros_like(sigma)
        for load, weights in zip(loads, self.trend.weights, strict=True):
            weighted_sigma[support] = weights * support_sigma
            load[:] = (columns.T @ (rows.T @ weighted_sigma).T).T
        spacing = np.subtract(sigma.shape, 1) / np.subtract(loads.shape[1:], 1)
        responses = convolve_with_correlation(loads, spacing / length)
        covariance = np.tensordot(loads, responses, ((1, 2), (1, 2)))
        result = np.empty(self.trend.basis.shape, np.float32)
        for plane, response, factors in zip(result, responses, covariance.tolist(), strict=True):
            cross_covariance = rows @ (columns @ (-2 * response.T).astype(np.float32)).T
            np.multiply(sigma, cross_covariance, out=plane)
            plane += factors[0]
            for factor, term in zip(factors[1:], self.trend.basis[1:], strict=True):
                plane += factor * term
        return result


def combine_phases(phases: Sequence[LevelledPhase], factors: FloatArray) -> Quantity:
    """Return a weighted sum of phases with independent errors.

    Args:
        phases: Maps of one shape.
        factors: For each phase, one number or a map.

    Returns:
        The sum. Its sigma is infinite in a region whose offset from the reference is unknown.
    """
    values = np.multiply(factors[0], phases[0].values, dtype=np.float32)
    variance = np.multiply(np.square(factors[0]), phases[0].variance, dtype=np.float32)
    for phase, factor in zip(phases[1:], factors[1:], strict=True):
        values += factor * phase.values
        variance += np.square(factor) * phase.variance
    for phase in phases:
        if phase.is_unreferenced is not None:
            variance[phase.is_unreferenced & np.isfinite(values)] = np.inf
    return Quantity(values, np.sqrt(variance, out=variance))


def compute_correlation(distance: FloatArray | float) -> FloatArray:
    """Return the correlation of two errors that are `distance` correlation lengths apart."""
    argument = np.maximum(2 * math.sqrt(math.pi) * np.abs(distance), 1e-6)
    return np.asarray(2 * special.j1(argument) / argument)


def convolve_with_correlation(maps: FloatArray, spacing: FloatArray) -> FloatArray:
    """Multiply maps by the errors' correlation matrix.

    Args:
        maps: Of shape [..., rows, columns].
        spacing: The distance between rows and that between columns, in correlation lengths.
    """
    # Only the box that holds the non-zero values needs room to wrap around.
    is_used = np.any(maps, tuple(range(maps.ndim - 2)))
    if not is_used.any():
        return np.zeros_like(maps)
    (box,) = ndimage.find_objects(is_used.view(np.uint8))
    offsets = [
        abs(np.arange(1 - x.stop, n - x.start)) for x, n in zip(box, is_used.shape, strict=True)
    ]
    y, x = (
        np.arange(n, dtype=np.float32) * np.float32(step)
        for n, step in zip(is_used.shape, spacing, strict=True)
    )
    kernel = compute_correlation(np.sqrt(y[:, None] ** 2 + x**2)).astype(maps.dtype)
    shape = [fft.next_fast_len(len(x), real=True) for x in offsets]
    transfer = fft.rfft2(kernel[offsets[0]][:, offsets[1]], shape)
    result = fft.irfft2(fft.rfft2(maps[..., *box], shape) * transfer, shape)
    window = (slice(x.stop - x.start - 1, len(y)) for x, y in zip(box, offsets, strict=True))
    return np.asarray(result[..., *window])


def compute_gradient_variances(phase: UnwrappedPhase, smoothing: float) -> FloatArray:
    """Return the variances of the derivatives along x and y, in (rad / pixel)².

    Args:
        phase: The phase that is differentiated.
        smoothing: The standard deviation of the Gaussian that smooths the derivative, in pixels.

    Returns:
        An array of shape [2, rows, columns].
    """
    variance = np.square(phase.sigma)
    density = np.maximum(phase.noise_density + 1e-30, MIN_CORRELATION_LENGTH**2 * variance)
    # The integral of (2π fx)² times the Gaussian's squared transfer, up to the local bandwidth.
    band_area = (1 - UNCORRELATED_FRACTION) * variance / density
    passed_fraction = special.gammainc(2, 4 * math.pi * smoothing**2 * band_area)
    total = density * passed_fraction + UNCORRELATED_FRACTION * variance
    anisotropy = _estimate_anisotropy(phase.values)
    return np.asarray(
        np.stack([total * anisotropy, total / anisotropy]) / (8 * math.pi * smoothing**4)
    )


def _estimate_anisotropy(phase: FloatArray) -> FloatArray:
    """The de-noiser's local bandwidth along x over that along y.

    It is wider along the axis on which the phase is more curved. The exponent balances the bias
    from the curvature against the noise, for a pass band of fixed area.
    """
    kernel = np.zeros(2 * _CURVATURE_LAG + 1)
    kernel[::_CURVATURE_LAG] = (1, -2, 1)
    energies = []
    for axis in (1, 0):
        curvature = ndimage.correlate1d(phase, kernel, axis, mode="constant", cval=np.nan)
        energy = ndimage.uniform_filter(np.square(np.nan_to_num(curvature)), _ANISOTROPY_WINDOW)
        energies.append(np.maximum(energy, 1e-12))
    return np.asarray(
        np.clip((energies[0] / energies[1]) ** 0.25, 1 / _MAX_ANISOTROPY, _MAX_ANISOTROPY)
    )


def estimate_noise_density(field: NumericArray, phase: FloatArray) -> float:
    """Estimate the low-frequency power spectral density of phase noise, in rad² pixel².

    The de-noiser absorbs the noise of the lowest frequencies, and speckle has none at the highest,
    so the density is that of the residual's strongest frequency band.

    Args:
        field: The measured complex field or wrapped radians, of shape [rows, columns].
        phase: Its de-noised phase in radians, NaN where it is not valid.
    """
    height, width = (min(_TILE_SIZE, length) for length in phase.shape)
    centres = np.argwhere(np.isfinite(phase[height // 2 :: height, width // 2 :: width]))
    if not len(centres):
        return 0.0
    tile_indices = np.unique(np.linspace(0, len(centres) - 1, _MAX_TILE_COUNT).astype(int))
    last_corner = np.subtract(phase.shape, (height, width))
    corners = np.minimum(centres[tile_indices] * (height, width), last_corner)
    samples, phases = (sliding_window_view(x, (height, width))[*corners.T] for x in (field, phase))
    valid = np.isfinite(phases) & np.isfinite(samples)
    samples = np.where(valid, samples, 0)
    angles = compute_angle(samples) if np.iscomplexobj(samples) else samples
    residual = (angles - np.where(valid, phases, 0)).astype(np.float32)
    cosine = np.cos(residual)
    sine = np.sin(residual)
    damping = 1 - _OUTLIER_DAMPING * cosine
    # Each estimator is a pair (score, its derivative); the de-noiser does as well as the best.
    estimators = [(sine / damping, (cosine - _OUTLIER_DAMPING) / damping**2)]
    if np.iscomplexobj(samples):
        amplitude = abs(samples) / max(abs(samples).max(), 1e-300)
        estimators.append((amplitude * sine, amplitude * cosine))
    return min(_measure_score_density(*estimator, valid) for estimator in estimators)


def _measure_score_density(score: FloatArray, derivative: FloatArray, valid: BoolArray) -> float:
    """The peak band density of the phase noise that an M-estimator with this `score` sees."""
    pixel_counts = np.maximum(valid.sum((1, 2), keepdims=True), 1)
    gains = (derivative * valid).sum((1, 2), keepdims=True) / pixel_counts
    min_gain = max(0.2 * float(gains.mean()), 1e-12)
    noise = score * valid / np.maximum(gains, min_gain).astype(np.float32)
    periodogram = np.square(abs(fft.rfft2(noise))).sum(0) / pixel_counts.sum()
    frequency = np.hypot(fft.fftfreq(noise.shape[1])[:, None], fft.rfftfreq(noise.shape[2]))
    bands = ((frequency > low) & (frequency <= high) for low, high in pairwise(_BAND_EDGES))
    return max((float(periodogram[band].mean()) for band in bands if band.any()), default=0.0)


@lru_cache(maxsize=32)
def _build_interpolation(pixel_count: int, node_count: int) -> sparse.csr_array:
    """The matrix [pixels, nodes] of linear interpolation from a grid that resolves the errors."""
    from scipy import sparse  # slow to import

    positions = np.linspace(0, node_count - 1, pixel_count)
    lower = np.minimum(positions.astype(int), node_count - 2)
    fractions = (positions - lower).astype(np.float32)
    pixels = np.arange(pixel_count)
    entries = (np.r_[1 - fractions, fractions], (np.r_[pixels, pixels], np.r_[lower, lower + 1]))
    return sparse.csr_array(entries, (pixel_count, node_count))
