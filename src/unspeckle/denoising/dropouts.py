"""Finding the small patches without signal that a network bridges, such as holes.

The bridge would suit a stain, but a hole has no phase, and the data cannot tell which it is.
"""

import numpy as np

from unspeckle.core.arrays import BoolArray
from unspeckle.denoising.evidence import NOISE_FRACTION
from unspeckle.denoising.pyramid import (
    compute_local_mean,
    dilate_by_disc,
    repeat_blocks,
    smooth_blocks,
    sum_blocks,
    sum_over_areas,
)
from unspeckle.denoising.residual import Residual

MIN_DROPOUT_SCORE = 6.0  # standard errors; dark speckles in a weak area reach 5
OUTLINE_FRACTION = 0.75  # of the nearby agreement
MIN_DROPOUT_BLOCK_COUNT = 8  # a smaller patch is a glint
MAX_DROPOUT_BLOCK_COUNT = 64  # in a larger area, `find_signal` can test for a faint signal


def exclude_dropouts(residual: Residual, valid: BoolArray) -> BoolArray:
    """Return `valid`, less the patches in which the input does not agree with the result.

    Args:
        residual: The residual of the network's output for one tile.
        valid: True where that output passes the other tests, with shape [rows, columns].
    """
    is_valid = True if valid.all() else sum_blocks(valid) == residual.count
    cosine_sum = residual.cosine_sum * is_valid
    count = residual.count * is_valid
    expected = compute_local_mean(cosine_sum / (count + 1e-6), count, 3)
    agreement = (smooth_blocks(cosine_sum) + 1e-3) / (smooth_blocks(count) + 1e-3)
    is_weak = (agreement < expected / 2) & (count > 0)
    # The sine has a variance of 1/2 in pure noise, and about (1 - expected²) / 2 in the object.
    noise = residual.standard_errors[0] / np.sqrt(np.maximum(1 - expected**2, 1e-3))
    is_significant = expected - agreement > MIN_DROPOUT_SCORE * noise
    is_significant &= is_weak & (agreement < NOISE_FRACTION * expected)
    if not is_significant.any():
        return valid
    observed, predicted, significant_count, block_count = sum_over_areas(
        is_weak, cosine_sum, expected * count, is_significant, is_weak
    )
    is_dropout = (observed < NOISE_FRACTION * predicted) & (significant_count > 0)
    is_dropout &= block_count >= MIN_DROPOUT_BLOCK_COUNT
    # A resampled map has weak stripes along its 2π jumps, where the bridge is right.
    is_reduced = agreement < OUTLINE_FRACTION * expected
    is_dropout &= sum_over_areas(is_reduced, is_reduced)[0] <= MAX_DROPOUT_BLOCK_COUNT
    return valid & ~repeat_blocks(dilate_by_disc(is_dropout, 1), valid.shape)
