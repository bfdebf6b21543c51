"""Locating the outline of the object, beside the areas that hold no signal.

Noise beside the object can agree with extrapolated fringes by chance, and no local mean tells such
a patch from the object. The outline therefore maximises the enclosed evidence less a cost for its
length: the Chan-Vese segmentation, in its convex form.
"""

from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.denoising.pyramid import BLOCK_SIZE, build_pyramid, compute_local_maximum, upsample
from unspeckle.denoising.residual import Residual, estimate_standard_error

SEARCH_RADIUS = 8  # blocks from an area without signal
# These three are factors on the relative noise: the standard error of the agreement over its value.
CHANCE_FACTOR = 0.5
LENGTH_COST = 5  # blocks
EDGE_UNCERTAINTY = 33  # pixels
MIN_EDGE_UNCERTAINTY = 3  # pixels; the outline rounds off the object's corners
MAX_RELATIVE_NOISE = 0.3  # a higher cost of length would erase narrow, faint objects
ITERATION_COUNT = 40
STEP_SIZE = 0.35  # the primal-dual iteration converges below 1 / sqrt(8)


class Outline(NamedTuple):
    """The extent of the object in one tile.

    Attributes:
        is_outside: True at the blocks with data outside the object.
        uncertainty: The distance in pixels by which the object may extend into them.
    """

    is_outside: BoolArray
    uncertainty: int


def locate_outline(
    residual: Residual, is_invalid: BoolArray, is_signal: BoolArray, max_sigma: float
) -> Outline:
    """Extend the areas without signal up to the object's edge.

    Args:
        residual: The residual of the tile.
        is_invalid: The blocks that are known to hold no signal.
        is_signal: Other blocks, which are known to hold one.
        max_sigma: The network's sigma in radians at which its agreement is no evidence.
    """
    from scipy import ndimage

    has_data = residual.count > 0
    # The larger its sigma, the more of the network's agreement is a fit to the noise.
    cosine_sum = residual.cosine_sum * np.maximum(1 - (residual.sigma / max_sigma) ** 2, 0)
    expected = compute_local_maximum(build_pyramid(cosine_sum, 3)[2] / residual.counts[2], 2)
    expected = upsample(np.maximum(expected, 0.01), 4, has_data.shape)
    # The residual scatters most outside the object, and that sets what chance can imitate.
    count = residual.counts[0]
    noise = estimate_standard_error(residual.mean_sines[0], count, count * is_invalid)
    noise = np.maximum(noise, residual.standard_errors[0])
    relative_noise = np.minimum(noise / expected, MAX_RELATIVE_NOISE) * has_data
    # The edge lies midway between the object's agreement and that of a fit to pure noise.
    threshold = (1 + CHANCE_FACTOR * relative_noise) / 2
    evidence = (cosine_sum / expected - threshold * residual.count) / BLOCK_SIZE**2

    is_inside = (is_signal | ~compute_local_maximum(is_invalid, SEARCH_RADIUS)) & ~is_invalid
    is_object = _segment_blocks(evidence, LENGTH_COST * relative_noise, is_inside, is_invalid)
    is_outside = ndimage.binary_propagation(is_invalid, mask=has_data & ~is_object)
    is_edge = compute_local_maximum(is_outside, 1) & has_data & ~is_outside
    uncertainty = EDGE_UNCERTAINTY * np.median(relative_noise[is_edge]) if is_edge.any() else 0
    return Outline(is_outside, max(round(uncertainty), MIN_EDGE_UNCERTAINTY))


def interpolate_outline(residual: Residual, is_outside: BoolArray, margin: FloatArray) -> BoolArray:
    """Return the pixels of the object.

    Args:
        residual: The residual of the tile.
        is_outside: True at the blocks outside the object.
        margin: Each block's agreement less half the object's. It locates the edge within a block,
            wherever its sign matches `is_outside`.
    """
    magnitude = np.where(is_outside == (margin < 0), np.maximum(abs(margin), 0.01), 0.05)
    level = np.where(is_outside, -magnitude, magnitude) * (residual.count > 0)
    return upsample(level.astype(np.float32), BLOCK_SIZE, residual.phase.shape) > 0


def _segment_blocks(
    evidence: FloatArray, length_cost: FloatArray, is_inside: BoolArray, is_outside: BoolArray
) -> BoolArray:
    """Return the blocks of the object. All maps have one value for each block.

    Args:
        evidence: The gain for including a block; about 0.5 in the object and -0.5 outside.
        length_cost: The cost of one block's length of outline; 0 where there is no data.
        is_inside: The blocks that must be included.
        is_outside: The blocks that must be excluded.
    """
    lower = is_inside.astype(np.float32)
    upper = (~is_outside).astype(np.float32)
    limit = length_cost + 1e-6
    membership = upper
    extrapolated = upper
    flux_y, flux_x = np.zeros((2, *evidence.shape), np.float32)
    for _ in range(ITERATION_COUNT):
        flux_y[:-1] += STEP_SIZE * np.diff(extrapolated, axis=0)
        flux_x[:, :-1] += STEP_SIZE * np.diff(extrapolated, axis=1)
        scale = limit / np.maximum(np.sqrt(flux_y * flux_y + flux_x * flux_x), limit)
        flux_y *= scale
        flux_x *= scale
        force = evidence + flux_y + flux_x
        force[1:] -= flux_y[:-1]
        force[:, 1:] -= flux_x[:, :-1]
        updated = np.minimum(np.maximum(membership + STEP_SIZE * force, lower), upper)
        extrapolated = 2 * updated - membership
        membership = updated
    return membership > 0.5
