"""Optimised Bayesian non-local means, OBNLM (Coupé et al. 2009)."""

from itertools import product

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.core.validation import STRENGTHS, check_number
from unspeckle.denoising.images import ImageFilter, build_phase_filter, compute_median_noise_level
from unspeckle.denoising.tiling import Filter

_CELL_SIZE = 3  # a block is 3 x 3 cells, and blocks are one cell apart
_SEARCH_RADIUS = 10
# The Pearson distance divides by the intensity, so a sine of -1 must map to a positive one.
_INTENSITY_OFFSET = 1.5


def build_filter(*, strength: float = 4) -> Filter:
    """Build the phase filter. `strength` is a factor on the estimated noise level."""
    halo = _SEARCH_RADIUS + 3 * _CELL_SIZE
    image_filter = build_image_filter(strength)
    return build_phase_filter(image_filter, halo=halo, stride=_CELL_SIZE, tile_size=640)


def build_image_filter(strength: float) -> ImageFilter:
    """Build the filter for one sine or cosine image. `strength` is as in `build_filter`."""
    check_number("strength", strength, *STRENGTHS)

    def denoise_image(image: FloatArray, noise_level: FloatArray) -> FloatArray:
        smoothing = strength * compute_median_noise_level(noise_level)
        return _average_similar_blocks(image + _INTENSITY_OFFSET, smoothing) - _INTENSITY_OFFSET

    return denoise_image


def _average_similar_blocks(image: FloatArray, smoothing: float) -> FloatArray:
    """Replace each block by a weighted mean of similar blocks, and average where blocks overlap."""
    margin = _SEARCH_RADIUS + 2 * _CELL_SIZE
    padding = [(margin, margin + -length % _CELL_SIZE) for length in image.shape]
    padded = np.pad(image, padding, "reflect")
    row_count, column_count = (length - 2 * _SEARCH_RADIUS for length in padded.shape)
    windows = [
        np.s_[top : top + row_count, left : left + column_count]
        for top, left in product(range(2 * _SEARCH_RADIUS + 1), repeat=2)
    ]
    centre_index = len(windows) // 2
    unshifted = padded[windows[centre_index]]
    reciprocal = 1 / padded
    distances = np.stack(
        [
            _sum_neighbourhoods(_sum_cells((unshifted - padded[window]) ** 2 * reciprocal[window]))
            for window in windows
        ]
    )
    # A block's distance from itself has no noise term, so it gets the weight of its best match.
    distances[centre_index] = np.inf
    distances[centre_index] = distances.min(0)
    weights = np.exp((distances[centre_index] - distances) / (3 * _CELL_SIZE * smoothing) ** 2)
    weights /= 9 * weights.sum(0)
    interior = np.s_[2 * _CELL_SIZE : -2 * _CELL_SIZE, 2 * _CELL_SIZE : -2 * _CELL_SIZE]
    total = np.zeros_like(unshifted[interior])
    for window, weight in zip(windows, weights, strict=True):
        pixel_weight = _sum_neighbourhoods(weight).repeat(_CELL_SIZE, 1).repeat(_CELL_SIZE, 0)
        total += padded[window][interior] * pixel_weight
    return total[: image.shape[0], : image.shape[1]]


def _sum_cells(values: FloatArray) -> FloatArray:
    """Sum each non-overlapping 3 x 3 cell."""
    values = values[::3] + values[1::3] + values[2::3]
    return values[:, ::3] + values[:, 1::3] + values[:, 2::3]


def _sum_neighbourhoods(values: FloatArray) -> FloatArray:
    """Sum each 3 x 3 neighbourhood that lies wholly inside the array."""
    values = values[:-2] + values[1:-1] + values[2:]
    return values[:, :-2] + values[:, 1:-1] + values[:, 2:]
