"""Adapts an image de-noiser to wrapped phase, by filtering the phase's sine and cosine."""

import math
from collections.abc import Callable

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import FloatArray
from unspeckle.core.phase import to_phasor
from unspeckle.denoising.tiling import Filter
from unspeckle.denoising.wft import apply_windowed_fourier_filter

# Maps an image in [-1, 1], and the RMS of its noise at each pixel, to the de-noised image.
type ImageFilter = Callable[[FloatArray, FloatArray], FloatArray]

_MIN_IMAGE_SIDE = 32
# The windowed Fourier filter that smooths the phase before it is extrapolated into gaps.
_EXTRAPOLATION_HOP = 8
_EXTRAPOLATION_HOP_COUNT = 5
# The noise estimator's square and its averaging window, in pixels.
_NOISE_LAG = 4
_NOISE_WINDOW = 49
_MIN_NOISE_LEVEL = 0.002


def build_phase_filter(
    image_filter: ImageFilter, *, halo: int, stride: int, tile_size: int, iteration_count: int = 1
) -> Filter:
    """Build a phase filter that applies `image_filter` to the sine and the cosine.

    Args:
        image_filter: The image de-noiser. It is never given invalid pixels.
        halo: The radius of its receptive field, in pixels.
        stride: The shift, in pixels, to which it is equivariant.
        tile_size: The longest side of an image that it is given, in pixels.
        iteration_count: The number of passes. The phase is recombined after each.
    """

    def denoise_tile(phase: FloatArray, weight: FloatArray) -> FloatArray:
        row_count, column_count = phase.shape
        padding = [(0, max(_MIN_IMAGE_SIDE - length, 0)) for length in phase.shape]
        phase = np.pad(phase, padding)
        valid = np.pad(np.sign(weight), padding)
        noise_level = estimate_noise_level(phase, valid)
        if not valid.all():
            phase = np.where(valid, phase, _extrapolate_phase(phase, valid))
        for _ in range(iteration_count):
            sine = image_filter(np.sin(phase), noise_level)
            cosine = image_filter(np.cos(phase), noise_level)
            phase = np.arctan2(sine, cosine)
        return phase[:row_count, :column_count]

    total_halo = halo * iteration_count + _EXTRAPOLATION_HOP * _EXTRAPOLATION_HOP_COUNT
    return Filter(denoise_tile, total_halo, math.lcm(stride, _EXTRAPOLATION_HOP), tile_size)


def _extrapolate_phase(phase: FloatArray, valid: FloatArray) -> FloatArray:
    """Extend the tangent plane of the nearest valid pixel. A constant fill would bias fringes."""
    smoothed = apply_windowed_fourier_filter(
        phase,
        valid,
        window=_EXTRAPOLATION_HOP,
        threshold=2,
        hop=_EXTRAPOLATION_HOP,
        hop_count=_EXTRAPOLATION_HOP_COUNT,
    )
    nearest = ndimage.distance_transform_edt(
        valid == 0, return_distances=False, return_indices=True
    )
    nearest_index = tuple(nearest)
    field = to_phasor(smoothed) * valid
    extrapolated: FloatArray = smoothed[nearest_index]
    for axis, offset in enumerate(np.indices(phase.shape, np.int32) - nearest):
        increments = np.roll(field, -1, axis) * field.conj()
        increments.swapaxes(0, axis)[-1] = 0
        gradient = np.angle(ndimage.uniform_filter(increments, 11) + 1e-5)
        extrapolated += offset * gradient[nearest_index]
    return extrapolated


def estimate_noise_level(phase: FloatArray, valid: FloatArray) -> FloatArray:
    """Estimate the local RMS noise of the sine and cosine, for grains up to about 7 pixels.

    In the product of the phasors at the corners of a small square, straight fringes cancel and
    four independent noise terms ε remain. Its mean is E[cos ε]⁴, and the squared RMS is
    1 - E[cos ε].

    Args:
        phase: [row, column], wrapped radians.
        valid: [row, column], 1 for data and 0 for no data.

    Returns:
        [row, column], in units of the sine.
    """
    field = to_phasor(phase) * valid
    x_products = field[:, _NOISE_LAG:] * field[:, :-_NOISE_LAG].conj()
    corner_products = x_products[_NOISE_LAG:] * x_products[:-_NOISE_LAG].conj()
    corner_products = np.pad(corner_products, _NOISE_LAG // 2)
    mean_product, valid_fraction = (
        abs(ndimage.uniform_filter(values, _NOISE_WINDOW, mode="constant"))
        for values in (corner_products, abs(corner_products))
    )
    mean_cosine = np.minimum((mean_product + 1e-6) / (valid_fraction + 1e-6), 1) ** 0.25
    noise_level: FloatArray = np.maximum(np.sqrt(1 - mean_cosine), _MIN_NOISE_LEVEL)
    return noise_level


def compute_median_noise_level(noise_level: FloatArray) -> float:
    """Reduce a `noise_level` map to one value. Areas without data read as noise-free: skip them."""
    noisy_values = noise_level[noise_level > 10 * _MIN_NOISE_LEVEL]
    return float(np.median(noisy_values if noisy_values.size else noise_level))
