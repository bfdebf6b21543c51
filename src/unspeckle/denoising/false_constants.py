"""Finding pure noise that imitates a constant phase, so that it agrees with a de-noiser's output.

Each test screens a sparse sample first, because most maps have no such area.
"""

import math

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.phase import PhaseMap
from unspeckle.denoising.fill import estimate_quantisation_step
from unspeckle.denoising.pyramid import (
    BLOCK_SIZE,
    WINDOW_WIDTHS,
    build_pyramid,
    compute_local_maximum,
    repeat_blocks,
    sample_blocks,
    smooth_blocks,
    sum_blocks,
    sum_over_areas,
)
from unspeckle.denoising.residual import SIGNIFICANCE, Residual

CENTRED_COSINE = 0.93  # of a phase that stays at the centre of its range, 0 or π
MAX_RESAMPLED_AGREEMENT = 0.75  # above it too few values are expected at the range's ends to count
CUT_DISTANCE = 0.3  # radians from the ends of the wrapped range
MAX_CUT_RATIO = 0.75  # of the values there, to those of a wrapped normal distribution
MIN_UNMODULATED_FRACTION = 0.1  # noise in 64 grey levels repeats a value in 2% of its pixels
MAX_UNMODULATED_AGREEMENT = 0.25  # of the pixels that do not repeat the value
MIN_MODE_COUNT = 6  # of the samples, one in every 2 x 2 blocks


def find_resampled_noise(residual: Residual, agreement: FloatArray) -> BoolArray:
    """Return the blocks of pure noise that was resampled as grey levels.

    Interpolation moves wrapped values toward the centre of their range, which imitates a constant
    phase there. But it leaves fewer values near the ends of the range than a wrapped normal
    distribution of equal agreement, whose tails are lighter than those of any speckle.

    Args:
        residual: The residual of the tile.
        agreement: The local mean of its cosine, on level 2 of the pyramid.
    """
    block_shape = residual.count.shape
    result = np.zeros(block_shape, bool)
    is_noisy = agreement < MAX_RESAMPLED_AGREEMENT
    if not is_noisy.any():
        return result
    cosine = np.cos(sample_blocks(residual.clean))
    mean_cosine = build_pyramid(cosine * residual.count, 3)[2] / residual.counts[2]
    for sign in (1, -1):
        is_suspect = (sign * mean_cosine > CENTRED_COSINE) & is_noisy
        if not compute_local_maximum(~is_suspect, 1).all():
            from scipy import ndimage

            area = ndimage.binary_dilation(
                repeat_blocks(is_suspect, block_shape, 4), iterations=8, mask=sign * cosine > 0.8
            )
            result |= _lacks_extreme_values(residual, area, sign)
    return result


def _lacks_extreme_values(residual: Residual, area: BoolArray, sign: int) -> BoolArray:
    """Test each connected part of `area`, whose phase has a cosine of this `sign`."""
    # The outermost levels are skipped: clipping puts the overshoot of a spline there.
    step = estimate_quantisation_step(PhaseMap(residual.phase, residual.has_data))
    near = max(1.25 * step, 1e-3)
    far = near + (step * math.ceil(CUT_DISTANCE / step) if step else CUT_DISTANCE)
    distance = np.pi - abs(residual.phase) if sign > 0 else abs(residual.phase)
    agreement = build_pyramid(residual.cosine_sum, 3)[2] / residual.counts[2]
    probability = _compute_cut_probability(agreement, far) - _compute_cut_probability(
        agreement, near
    )
    expected_count = repeat_blocks(probability, area.shape, 4) * residual.count
    # The pixels of one grain are not independent, though the values near the cut lie on
    # lines, so that only its width counts. The sine of white noise has a variance of 1/2.
    grain_area = np.maximum(8 * np.pi * (WINDOW_WIDTHS[0] * residual.standard_errors[0]) ** 2, 1)
    observed, expected, variance = sum_over_areas(
        area,
        sum_blocks((distance > near) & (distance < far) & residual.has_data),
        expected_count,
        expected_count * np.sqrt(grain_area),
    )
    return observed < np.minimum(
        MAX_CUT_RATIO * expected, expected - SIGNIFICANCE * np.sqrt(variance)
    )


def _compute_cut_probability(agreement: FloatArray, distance: float) -> FloatArray:
    """Return P(|x| > π - `distance`) for a wrapped normal x whose mean cosine is `agreement`."""
    order = np.arange(1, 12)
    moments = np.clip(agreement, 0, 0.8)[..., None] ** order**2
    series = moments @ ((-1.0) ** order * np.sin(order * distance) / order)
    return np.asarray(np.maximum(distance + 2 * series, 0) / np.pi)


def find_unmodulated_noise(residual: Residual) -> BoolArray:
    """Return the blocks whose agreement comes only from pixels that repeat one value exactly.

    Where the frames of an unlit area do not differ, the arctangent gives one fixed phase. Amid
    noise those pixels imitate a constant phase, but the others do not cluster around it.
    """
    window = np.s_[:: 2 * BLOCK_SIZE, :: 2 * BLOCK_SIZE]
    sample = np.where(residual.has_data[window], residual.phase[window], np.nan)
    ordered = np.sort(sample, None)
    is_repeated = ordered[MIN_MODE_COUNT - 1 :] == ordered[: 1 - MIN_MODE_COUNT]
    if not is_repeated.any():
        return np.zeros(residual.count.shape, bool)
    values, counts = np.unique_counts(ordered[MIN_MODE_COUNT - 1 :][is_repeated])
    mode = values[counts.argmax()]
    if smooth_blocks(sum_blocks(sample == mode)).max() < 16 * MIN_UNMODULATED_FRACTION / 2:
        return np.zeros(residual.count.shape, bool)
    mode_count = sum_blocks((residual.phase == mode) & residual.has_data)
    other_cosine = residual.cosine_sum - mode_count * np.cos(mode - sample_blocks(residual.clean))
    fraction, other_agreement = (
        build_pyramid(total, 1)[0] / residual.counts[0] for total in (mode_count, other_cosine)
    )
    is_frequent = fraction > MIN_UNMODULATED_FRACTION
    if not is_frequent.any():
        return is_frequent
    # The decision is for whole areas, as one window holds too few of the other pixels.
    total, other_count = sum_over_areas(is_frequent, other_agreement, 1 - fraction)
    return is_frequent & (total < MAX_UNMODULATED_AGREEMENT * other_count) & (other_count > 1)
