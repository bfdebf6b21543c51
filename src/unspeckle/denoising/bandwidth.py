"""Checking the level of sigma against the noise that the de-noiser let through.

Noise that passes into the result is missing from the residual, whose spectrum therefore has a notch
at low frequencies. The power that would fill the notch is a lower bound of the result's variance.
It is measured without trained weights and over the whole tile, whereas a network predicts sigma
from the surroundings of a pixel, and cannot see that a distant feature widened its pass band.
"""

from functools import lru_cache

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray, IntArray, Shape
from unspeckle.denoising.pyramid import BLOCK_SIZE, compute_local_mean, sum_blocks, sum_rectangles
from unspeckle.denoising.residual import Residual

MIN_BLOCK_COUNT = 1000
MIN_GAIN = 0.1  # the mean cosine, below which the residual says little about the phase
NOTCH_EXTENT = 2.0  # the frequencies in the notch, over those of an ideal filter with this sigma
PLATEAU_EXTENT = 1.5  # the frequencies from which the noise is measured, over those in the notch
MIN_PLATEAU_COUNT = 600
PRIOR_DEVIATION = 0.7  # of the ratio of a tile's true variance to the predicted one


def account_for_passed_noise(
    residual: Residual, weight: FloatArray, sigma: FloatArray, valid: BoolArray
) -> FloatArray:
    """Return `sigma`, raised if the de-noiser passed more noise than it accounts for.

    Args:
        residual: The residual of the network's output on one tile.
        weight: The weight of each pixel, as the network got it, with shape [rows, columns].
        sigma: The uncertainty in radians, with the same shape.
        valid: True where the output is a measurement, with the same shape.
    """
    count = (
        residual.count if valid.all() else residual.count * (sum_blocks(valid) == residual.count)
    )
    block_count = float(count.sum()) / BLOCK_SIZE**2
    if block_count < MIN_BLOCK_COUNT:
        return sigma
    noise = _compute_block_noise(residual, weight, count)
    local_sigma = np.maximum(compute_local_mean(residual.sigma, count, 1), 1e-6)
    ratio = _estimate_variance_ratio(noise / local_sigma, block_count)
    if ratio <= 1:
        return sigma
    # Passed noise is spread evenly, so it adds little where sigma is large already.
    added_variance = (ratio - 1) / np.mean(local_sigma[count > 0] ** -2)
    return np.sqrt(np.square(sigma) + np.float32(added_variance))


def _compute_block_noise(residual: Residual, weight: FloatArray, count: FloatArray) -> FloatArray:
    """Return each block's weighted residual in radians of phase; 0 where `count` is."""
    window = np.s_[::BLOCK_SIZE]
    cosine = np.cos(residual.phase[window] - residual.clean[window]) * weight[window]
    row_count = sum_rectangles(residual.has_data[window], 1, BLOCK_SIZE)
    mean_cosine = sum_rectangles(cosine, 1, BLOCK_SIZE) / (row_count + 1e-6)
    gain = np.maximum(compute_local_mean(mean_cosine, row_count * (count > 0), 3), MIN_GAIN)
    return residual.sum_weighted_sine(weight) * (count > 0) / (BLOCK_SIZE**2 * gain)


def _estimate_variance_ratio(noise: FloatArray, block_count: float) -> float:
    """Return the posterior mean of the notch's power, for `noise` in units of sigma."""
    from scipy import fft

    power = np.square(fft.dctn(noise, norm="ortho")).ravel() / block_count
    totals = np.cumsum(power[_sort_frequencies(noise.shape)], dtype=float)
    plateau = totals[-1] / len(totals)
    for _ in range(3):
        notch_count = int(np.clip(NOTCH_EXTENT / (plateau + 1e-30), 1, len(totals) / 3))
        plateau_count = max(int(PLATEAU_EXTENT * notch_count), MIN_PLATEAU_COUNT)
        notch_power = totals[notch_count - 1]
        plateau = (totals[notch_count + plateau_count - 1] - notch_power) / plateau_count
    ratio = plateau * notch_count - notch_power
    variance = 2 * plateau**2 * notch_count * (1 - 1 / NOTCH_EXTENT + notch_count / plateau_count)
    posterior = 1 + (ratio - 1) * PRIOR_DEVIATION**2 / (PRIOR_DEVIATION**2 + variance)
    return float(posterior)


@lru_cache(maxsize=8)
def _sort_frequencies(shape: Shape) -> IntArray:
    """Return the flat indices of a cosine transform of `shape`, from the lowest frequency."""
    y, x = (np.arange(length, dtype=np.float32) / length for length in shape)
    return np.argsort(y[:, None] ** 2 + x**2, None)
