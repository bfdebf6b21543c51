"""The residual, input minus de-noised phase, and the test that it holds nothing but noise."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.phase import wrap_phase
from unspeckle.denoising.pyramid import (
    BLOCK_SIZE,
    WINDOW_WIDTHS,
    build_pyramid,
    compute_local_maximum,
    compute_local_mean,
    repeat_blocks,
    sample_blocks,
    smooth_blocks,
    sum_blocks,
    upsample,
)

STRIP_PIXEL_COUNT = 2**17  # the temporary arrays of a strip stay in the CPU cache
LEVEL_COUNT = 3  # the tested levels of the pyramid
NOISE_LEVEL_OFFSET = 3  # the noise is averaged over a window this many levels above the tested one
SIGNIFICANCE = 5.0  # standard errors, for a decision on an area
DETECTION_THRESHOLD = 5.5  # standard errors
SUSPICION_THRESHOLD = 4.0  # standard errors; noise reaches it a few times in a megapixel
EXTENT_THRESHOLD = 3.5  # standard errors; the outline of a detection
SIGMA_TOLERANCE = 2.2  # a local mean of the residual within this many sigma is consistent with it
GAUSSIAN_RMS_RATIO = math.sqrt(math.pi / 2)  # the RMS of a normal variable over its mean modulus
# Speckle phase noise with an RMS under MAX_GAUSSIAN_RMS has a tail ratio above MAX_TAIL_RATIO.
MAX_GAUSSIAN_RMS = 0.4  # radians
MAX_TAIL_RATIO = 1.15
RESTORATION_WIDTH_RATIO = 0.4  # the restoring filter's width, relative to the detecting window's


@dataclass(frozen=True)
class Residual:
    """The residual of one tile, summed over blocks.

    Attributes:
        phase: The input in wrapped radians, with shape [rows, columns].
        clean: The network's output in radians, with the same shape.
        has_data: True at the pixels with data, with the same shape.
        count: The number of pixels with data in each block.
        sine_sum: The sum of the residual's sine in each block.
        sigma: The network's uncertainty at the centre of each block, in radians.
    """

    phase: FloatArray
    clean: FloatArray
    has_data: BoolArray
    count: FloatArray
    sine_sum: FloatArray
    sigma: FloatArray

    @cached_property
    def values(self) -> FloatArray:
        """The residual at each pixel in wrapped radians, and 0 where there is no data."""
        return wrap_phase(self.phase - self.clean) * self.has_data

    @cached_property
    def cosine_sum(self) -> FloatArray:
        """The sum of the residual's cosine in each block."""
        return _sum_function(np.cos, self.phase, self.clean, self.has_data)

    def sum_weighted_sine(self, weight: FloatArray) -> FloatArray:
        """Return `sine_sum` with a `weight` for each pixel, which is 0 where there is no data."""
        if np.array_equal(weight[::BLOCK_SIZE], self.has_data[::BLOCK_SIZE]):
            return self.sine_sum
        return _sum_function(np.sin, self.phase, self.clean, weight)

    @cached_property
    def counts(self) -> list[FloatArray]:
        """The windowed pixel count at each level of the pyramid; never exactly 0."""
        return [count + 1e-6 for count in build_pyramid(self.count, len(WINDOW_WIDTHS))]

    @cached_property
    def mean_sines(self) -> list[FloatArray]:
        """The local mean of the residual's sine at each tested level."""
        return list(
            map(np.divide, build_pyramid(self.sine_sum, LEVEL_COUNT), self.counts, strict=False)
        )

    @cached_property
    def standard_errors(self) -> list[FloatArray]:
        """The standard errors of `mean_sines`."""
        return list(
            map(estimate_standard_error, self.mean_sines, self.counts, self.counts, strict=False)
        )

    @cached_property
    def mean_sigmas(self) -> list[FloatArray]:
        """The local mean of `sigma` at each tested level."""
        totals = build_pyramid(self.sigma * self.count, LEVEL_COUNT)
        return list(map(np.divide, totals, self.counts, strict=False))


def compute_residual(
    phase: FloatArray, has_data: BoolArray, clean: FloatArray, sigma: FloatArray
) -> Residual:
    """Sum the residual of a network's outputs `clean` and `sigma` over blocks; see `Residual`."""
    if has_data.all():
        count = np.outer(*(sum_blocks(np.ones((length, 1), np.float32)) for length in phase.shape))
    else:
        count = sum_blocks(has_data)
    sine_sum = _sum_function(np.sin, phase, clean, has_data)
    return Residual(phase, clean, has_data, count, sine_sum, sample_blocks(sigma))


def _sum_function(
    function: np.ufunc, phase: FloatArray, clean: FloatArray, weight: FloatArray | BoolArray
) -> FloatArray:
    """Sum `weight` times `function` of the residual over each block."""
    strips = []
    strip_height = BLOCK_SIZE * (STRIP_PIXEL_COUNT // (BLOCK_SIZE * phase.shape[1]) + 1)
    for top in range(0, len(phase), strip_height):
        strip = slice(top, top + strip_height)
        values = phase[strip] - clean[strip]
        function(values, out=values)
        if weight.dtype != bool or not weight[strip].all():
            values *= weight[strip]
        strips.append(sum_blocks(values))
    return np.concatenate(strips)


def estimate_standard_error(mean: FloatArray, count: FloatArray, weight: FloatArray) -> FloatArray:
    """Estimate the noise of local means from their own scatter, which holds for any grain size.

    Args:
        mean: Local means of a zero-mean variable, on one level of the pyramid.
        count: The number of pixels in each mean.
        weight: The weight of each mean in the estimate; 0 excludes it.
    """
    root = np.sqrt(count + 1e-3)
    scatter = compute_local_mean(abs(mean) * root, weight, NOISE_LEVEL_OFFSET)
    return GAUSSIAN_RMS_RATIO * scatter / root


def correct_lost_structure(
    residual: Residual, sigma: FloatArray, valid: BoolArray
) -> tuple[FloatArray, FloatArray]:
    """Account for significant structure that the network removed with the noise.

    Under Gaussian noise the structure can only be signal, so it is restored. Under speckle it may
    also be a glint or a dark speckle, so the phase is kept and its uncertainty is raised.

    Args:
        residual: The residual of the network's output.
        sigma: The network's uncertainty in radians, with shape [rows, columns].
        valid: True where its output is a measurement, with the same shape.

    Returns:
        The corrected phase and uncertainty; the network's own arrays if the test passes.
    """
    clean = residual.clean
    if not valid.all():
        is_valid_block = sum_blocks(valid) == residual.count
        count = residual.count * is_valid_block
        residual = replace(residual, count=count, sine_sum=residual.sine_sum * is_valid_block)
    supports = [_detect_structure(residual, level) for level in range(LEVEL_COUNT)]
    if not any(support.any() for support in supports):
        return clean, sigma

    block_shape = residual.count.shape
    is_background = residual.count > 0
    lost_amplitude = np.zeros(block_shape, np.float32)
    for level, (mean, support) in enumerate(zip(residual.mean_sines, supports, strict=True)):
        is_background &= ~repeat_blocks(support, block_shape, 2**level)
        amplitude = compute_local_maximum(abs(mean), 1) * support
        lost_amplitude = np.maximum(lost_amplitude, upsample(amplitude, 2**level, block_shape))
    is_gaussian = _find_gaussian_noise(residual, is_background)
    sigma = np.maximum(sigma, upsample(lost_amplitude * ~is_gaussian, BLOCK_SIZE, sigma.shape))
    correction = np.zeros_like(clean)
    for level in reversed(range(LEVEL_COUNT)):
        support = repeat_blocks(supports[level], block_shape, 2**level) & is_gaussian
        if support.any():
            smoothed, noise = _smooth_residual(residual, valid, is_background, level)
            blend = np.minimum(2 * smooth_blocks(support.astype(np.float32)), 1)
            correction += upsample(blend, BLOCK_SIZE, clean.shape) * (smoothed - correction)
            sigma = np.maximum(sigma, upsample(blend * noise, BLOCK_SIZE, clean.shape))
    return clean + correction, sigma


def account_for_faint_structure(residual: Residual, sigma: FloatArray) -> FloatArray:
    """Return `sigma`, raised where structure is probable but too faint to be restored.

    This is for maps of low noise, whose sigma is far below the smallest feature that is detected.

    Args:
        residual: The residual of the network's output.
        sigma: The result of `correct_lost_structure`, in radians with shape [rows, columns].
    """
    support = _detect_structure(residual, 0, SUSPICION_THRESHOLD)
    support &= ~_detect_structure(residual, 0)
    if not support.any():
        return sigma
    amplitude = compute_local_maximum(abs(residual.mean_sines[0]), 1) * support
    return np.maximum(sigma, upsample(amplitude, BLOCK_SIZE, sigma.shape))


def _detect_structure(
    residual: Residual, level: int, threshold: float = DETECTION_THRESHOLD
) -> BoolArray:
    """Return the support of the local means that neither the noise nor sigma explains."""
    mean = residual.mean_sines[level]
    count = residual.counts[level]
    noise = residual.standard_errors[level]
    support = np.zeros(mean.shape, bool)
    if (abs(mean) < threshold * noise).all():
        return support
    tolerance = residual.mean_sigmas[level] * (SIGMA_TOLERANCE / DETECTION_THRESHOLD) + 1e-4
    # Structure inflates the estimate of the noise, so that is repeated without the outliers.
    for _ in range(3):
        score = abs(mean) / np.sqrt(noise * noise + tolerance * tolerance)
        if score.max() < threshold:
            break
        from scipy import ndimage  # slow to import, and most maps pass the test

        is_outlier = score > EXTENT_THRESHOLD
        detected = ndimage.binary_propagation(score > threshold, mask=is_outlier)
        support = compute_local_maximum(detected, 1)
        is_background = ~compute_local_maximum(is_outlier, 1)
        noise = estimate_standard_error(mean, count, count * is_background)
    return support


def _find_gaussian_noise(residual: Residual, is_background: BoolArray) -> BoolArray:
    """Return the blocks around which the residual in `is_background` is small and light-tailed."""
    modulus = abs(residual.values)
    weight = residual.count * is_background
    first_moment, second_moment = (
        compute_local_mean(sum_blocks(values) / (residual.count + 1e-6), weight, 4)
        for values in (modulus, modulus * modulus)
    )
    limit = np.minimum(MAX_TAIL_RATIO * GAUSSIAN_RMS_RATIO * first_moment, MAX_GAUSSIAN_RMS)
    return np.asarray(np.sqrt(second_moment) < limit)


def _smooth_residual(
    residual: Residual, valid: BoolArray, is_background: BoolArray, level: int
) -> tuple[FloatArray, FloatArray]:
    """Return the residual smoothed for `level`, and its RMS in `is_background` at each block."""
    from scipy import ndimage

    width = RESTORATION_WIDTH_RATIO * WINDOW_WIDTHS[level]
    total, count = (
        ndimage.gaussian_filter(values, width, truncate=3)
        for values in (residual.values * valid, valid.astype(np.float32))
    )
    smoothed = total / (count + 1e-6)
    weight = residual.count * is_background
    return smoothed, np.sqrt(compute_local_mean(sample_blocks(smoothed) ** 2, weight, 4))
