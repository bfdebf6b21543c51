"""Where a reconstructed field holds light from the object.

Elsewhere it holds the sensor's noise and the diffraction of the lit areas. Both can be coherent
between two states, so that the phase alone cannot tell them from a stationary object.
"""

import math

import numpy as np
from scipy import fft, ndimage

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray
from unspeckle.core.blocks import compute_block_means, interpolate_block_values

# Lengths are in grains: the resolution cells of the field.
_PSF_CORE_RADIUS = 2.5
_LOCAL_SIGMA = 1.3
_BROAD_SIGMA = 4.0
_MIN_DARK_WIDTH = 9
# The power over the background that is significant in a window of each of the two sigmas.
_LOCAL_RATIO = 2.5
_BROAD_RATIO = 1.4
_MAX_GAP_CONTRAST = 0.15


def find_lit_pixels(
    field: ComplexArray,
    grain_size: tuple[float, float],
    noise_power: FloatArray | float,
    stray_fraction: float = 0.0,
) -> BoolArray:
    """Find the pixels whose power exceeds what noise and diffraction explain.

    The test is local, so a bright patch does not affect the rest of the object.

    Args:
        field: Complex, [rows, columns].
        grain_size: The resolution along y and x, in pixels.
        noise_power: The part of |field|² that is noise; a number, or a map of any resolution.
        stray_fraction: The power of stray light, as a fraction of the object's median power.

    Returns:
        True where there is signal, [rows, columns].
    """
    cell_size = tuple(max(round(1.5 * size), 2) for size in grain_size)
    grain = np.divide(grain_size, cell_size)  # in cells
    power = compute_block_means(field.real**2 + field.imag**2, cell_size)
    if min(power.shape) < _MIN_DARK_WIDTH or not power.any():
        return np.ones(field.shape, bool)
    if np.ndim(noise_power):
        noise_map = np.asarray(noise_power)
        block_shape = np.divide(power.shape, noise_map.shape).tolist()
        noise_power = interpolate_block_values(noise_map, block_shape, power.shape)
    local_power = ndimage.gaussian_filter(power, np.maximum(_LOCAL_SIGMA * grain, 0.8))
    # The factor covers the speckle of the diffracted light and the shape of the aperture.
    background = noise_power + 2 * _predict_diffraction(power, grain) + 1e-9 * power.max()
    is_lit = local_power > _LOCAL_RATIO * background
    object_power = np.median(local_power[is_lit]) if is_lit.any() else np.inf
    if stray_fraction and is_lit.any():
        background += stray_fraction * object_power
    ratio = np.minimum(local_power / background, 2 * _LOCAL_RATIO)
    broad_ratio = ndimage.gaussian_filter(np.minimum(ratio, _LOCAL_RATIO), _BROAD_SIGMA * grain)
    score = np.maximum(ratio / _LOCAL_RATIO, broad_ratio / _BROAD_RATIO)
    # Next to a bright patch, power like that of the rest of the object needs no safety factor.
    score = np.maximum(score, np.minimum(ratio / 0.7, local_power / (0.5 * object_power)))

    # A narrow band of low score is kept if it only borders a brighter area, but not if it is a gap.
    window = tuple(max(round(_MIN_DARK_WIDTH * size), 3) | 1 for size in grain)
    is_gap = local_power < _MAX_GAP_CONTRAST * ndimage.grey_closing(local_power, window)
    score = np.where(is_gap, np.minimum(score, ratio), ndimage.grey_closing(score, window))
    if score.min() > 1:
        return np.ones(field.shape, bool)
    score[_find_chance_regions(score > 1, ratio, local_power, math.prod(window))] = 0
    return interpolate_block_values(score, cell_size, field.shape) > 1


def _find_chance_regions(
    is_lit: BoolArray, ratio: FloatArray, power: FloatArray, min_area: int
) -> BoolArray:
    """Find the regions of `is_lit` that are small or dim, and barely above their background."""
    if not is_lit.any():
        return is_lit
    labels = ndimage.label(is_lit)[0]
    area, ratio_sum, power_sum = (
        np.bincount(labels.ravel(), values.ravel()) for values in (is_lit, ratio, power)
    )
    is_weak = ratio_sum < _LOCAL_RATIO * area
    is_dim = power_sum < 0.25 * np.median(power[is_lit]) * area
    is_chance = (is_weak & (is_dim | (area < min_area))) | (area < min_area / 4)
    return np.asarray(is_chance[labels] & is_lit)


def _predict_diffraction(power: FloatArray, grain: FloatArray) -> FloatArray:
    """Convolve `power` with the tail of the point-spread function of a hard aperture."""
    y, x = (
        abs(fft.fftfreq(count, 1 / count)).astype(np.float32) / np.float32(size)
        for count, size in zip(power.shape, grain, strict=True)
    )
    radius = np.hypot(y[:, None], x)
    circular = 1 / (np.pi**3 * np.maximum(radius, 1) ** 3)
    y_tail, x_tail = (1 / (1 + 2 * np.pi**2 * offset**2) for offset in (y, x))
    kernel = np.maximum(circular, np.outer(y_tail, x_tail)) * (radius > _PSF_CORE_RADIUS)
    spectrum = fft.rfft2(power) * fft.rfft2(kernel / np.float32(grain.prod()))
    return np.asarray(np.maximum(fft.irfft2(spectrum, power.shape), 0))
