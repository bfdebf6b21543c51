"""Measures of a de-noised map's quality.

A map is [row, column] radians, wrapped or not, or a complex field. Only pixels that are valid in
both maps and True in `mask` are scored. A difference of whole cycles is no error.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import (
    TWO_PI,
    find_residues,
    find_valid_pixels,
    validate_phase,
    wrap_phase,
)


class _PhasePair(NamedTuple):
    """Two maps as float64 radians, with 0 outside `valid`."""

    estimate: FloatArray
    truth: FloatArray
    valid: BoolArray


def phase_error(estimate: ArrayLike, truth: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Compute the RMS of the wrapped difference, in radians. A constant bias counts as error.

    Args:
        estimate: [row, column], radians or a complex field.
        truth: The noise-free map, of the same shape and unit.
        mask: [row, column], True for the pixels to score.

    >>> round(phase_error([[3.1, 0.0]], [[-3.1, float("nan")]]), 3)
    0.083
    """
    return float(np.sqrt(np.mean(_compute_wrapped_errors(estimate, truth, mask) ** 2)))


def peak_to_valley(
    estimate: ArrayLike, truth: ArrayLike, *, mask: ArrayLike | None = None
) -> float:
    """Compute the largest wrapped difference minus the smallest, in radians.

    Args:
        estimate: [row, column], radians or a complex field.
        truth: The noise-free map, of the same shape and unit.
        mask: [row, column], True for the pixels to score.
    """
    return float(np.ptp(_compute_wrapped_errors(estimate, truth, mask)))


def rmse(estimate: ArrayLike, truth: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Compute the phase error in cycles: that of an image in which one fringe spans 0 to 1.

    Args:
        estimate: [row, column], radians or a complex field.
        truth: The noise-free map, of the same shape and unit.
        mask: [row, column], True for the pixels to score.
    """
    return phase_error(estimate, truth, mask=mask) / TWO_PI


def psnr(estimate: ArrayLike, truth: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Compute the ratio of one cycle to the phase error, in dB. It is infinite for equal maps.

    Args:
        estimate: [row, column], radians or a complex field.
        truth: The noise-free map, of the same shape and unit.
        mask: [row, column], True for the pixels to score.
    """
    return _compute_decibels(1, rmse(estimate, truth, mask=mask) ** 2)


def cosine_snr(estimate: ArrayLike, truth: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Compute the power of the true cosine over that of the cosine's error, in dB.

    Args:
        estimate: [row, column], radians or a complex field.
        truth: The noise-free map, of the same shape and unit.
        mask: [row, column], True for the pixels to score.
    """
    pair = _validate_pair(estimate, truth, mask)
    true_cosine = np.cos(pair.truth[pair.valid])
    cosine_error = np.cos(pair.estimate[pair.valid]) - true_cosine
    return _compute_decibels(float(np.sum(true_cosine**2)), float(np.sum(cosine_error**2)))


def ssim(estimate: ArrayLike, truth: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Compute the structural similarity (Wang et al. 2004), averaged over the sine and cosine.

    Args:
        estimate: [row, column], radians or a complex field.
        truth: The noise-free map, of the same shape and unit.
        mask: [row, column], True for the pixels to score.
    """
    from scipy import ndimage

    average_locally = partial(ndimage.gaussian_filter, sigma=1.5, mode="constant", truncate=3.5)
    pair = _validate_pair(estimate, truth, mask)
    return _compute_similarity(pair, average_locally, 0.01**2, 0.03**2)


def q_index(estimate: ArrayLike, truth: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Compute Wang and Bovik's quality index, in [-1, 1], averaged over the sine and cosine.

    Args:
        estimate: [row, column], radians or a complex field.
        truth: The noise-free map, of the same shape and unit.
        mask: [row, column], True for the pixels to score.
    """
    from scipy import ndimage

    average_locally = partial(ndimage.uniform_filter, size=8, mode="constant")
    # The published index has no constants. These only make it 1 where both maps are constant.
    return _compute_similarity(_validate_pair(estimate, truth, mask), average_locally, 1e-10, 1e-10)


def method_error(
    denoiser: Callable[[FloatArray], ArrayLike], truth: ArrayLike, *, mask: ArrayLike | None = None
) -> float:
    """Compute the phase error that a de-noiser adds to a noise-free map, in radians.

    Args:
        denoiser: Maps wrapped float32 radians, with NaN for no data, to radians.
        truth: The noise-free map: [row, column], radians or a complex field.
        mask: [row, column], True where `truth` is valid.
    """
    pair = _validate_pair(truth, truth, mask)
    wrapped = np.where(pair.valid, wrap_phase(pair.truth), np.nan).astype(np.float32)
    return phase_error(denoiser(wrapped), truth)


def residue_count(phase: ArrayLike, *, mask: ArrayLike | None = None) -> int:
    """Count the phase singularities of a map. Each one makes unwrapping depend on the path.

    Args:
        phase: [row, column], wrapped radians or a complex field.
        mask: [row, column], True where `phase` is valid.
    """
    phase_map = validate_phase(phase, mask)
    return int(find_residues(np.where(phase_map.valid, phase_map.to_radians(), np.nan)).sum())


def _validate_pair(estimate: ArrayLike, truth: ArrayLike, mask: ArrayLike | None) -> _PhasePair:
    if np.shape(estimate) != np.shape(truth):
        raise InputError(
            "estimate and truth must have the same shape, "
            f"got {np.shape(estimate)} and {np.shape(truth)}"
        )
    valid = find_valid_pixels(truth, find_valid_pixels(estimate, mask, "estimate"), "truth")

    def convert_to_radians(phase: ArrayLike) -> FloatArray:
        values = np.where(valid, np.ma.getdata(phase), 0)
        return (np.angle(values) if np.iscomplexobj(values) else values).astype(float)

    return _PhasePair(convert_to_radians(estimate), convert_to_radians(truth), valid)


def _compute_wrapped_errors(
    estimate: ArrayLike, truth: ArrayLike, mask: ArrayLike | None
) -> FloatArray:
    pair = _validate_pair(estimate, truth, mask)
    return wrap_phase((pair.estimate - pair.truth)[pair.valid])


def _compute_decibels(signal_power: float, noise_power: float) -> float:
    return 10 * math.log10(signal_power / noise_power) if noise_power else math.inf


def _compute_similarity(
    pair: _PhasePair,
    average_locally: Callable[[FloatArray], FloatArray],
    luminance_constant: float,
    contrast_constant: float,
) -> float:
    """Evaluate the SSIM formula, with each window's moments taken over its valid pixels."""
    valid = pair.valid
    valid_fraction = average_locally(valid.astype(float))[valid]
    total = 0.0
    for component in (np.sin, np.cos):
        x, y = ((1 + component(phase)) / 2 * valid for phase in (pair.estimate, pair.truth))
        mean_x, mean_y, mean_squares, mean_product = (
            average_locally(moment)[valid] / valid_fraction
            for moment in (x, y, x * x + y * y, x * y)
        )
        squared_means = mean_x**2 + mean_y**2
        covariance = mean_product - mean_x * mean_y
        variance_sum = mean_squares - squared_means
        luminance = (2 * mean_x * mean_y + luminance_constant) / (
            squared_means + luminance_constant
        )
        contrast = (2 * covariance + contrast_constant) / (variance_sum + contrast_constant)
        total += float(np.mean(luminance * contrast))
    return total / 2
