"""Finding the boundaries across which the cycle count is unknown: through-cracks and hole rims.

A step in phase looks the same as that step plus any number of cycles. A crack with a tip is
harmless, because a continuous path leads around it. A step that separates two areas is not.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.denoising.pyramid import (
    BLOCK_SIZE,
    compute_local_maximum,
    dilate_by_disc,
    repeat_blocks,
    sum_blocks,
    sum_over_areas,
)
from unspeckle.unwrapping.discontinuities import (
    LAG,
    LOBE_DISTANCE,
    find_discontinuities,
    find_lost_bands,
)

# A step is invisible where it is close to a whole cycle. These half-widths of gaps are closed.
GAP_RADII = (2, 4, 7)  # blocks
SMALL_GAP_RADII = (0, 1)  # these leave a core in a small hole, whose rim must be abrupt
MIN_CORE_BLOCK_COUNT = 4
MIN_RIDGE_CORE_BLOCK_COUNT = 16  # the ridges of scattered glints can enclose a smaller one
MIN_BARRIER_FRACTION = 0.7  # of a border's length; with less, the rest determines the cycle count
MIN_ABRUPT_COUNT = 3  # blocks on the rim of a hole
MIN_HOLE_FILL = 0.45  # of the square around it; a crack fills less
MIN_RIM_FRACTION = 0.6  # of a hole's outline
MAX_SMALL_HOLE_SIZE = 10  # blocks
MIN_STEP_FRACTION = 0.3  # of a border's length; a ridge with less is a crease or a resolved slope


def find_region_boundaries(unwrapped: FloatArray, sigma: FloatArray | None) -> BoolArray:
    """Return the pixels to remove so that each connected region has a known cycle count.

    Args:
        unwrapped: Continuous radians with shape [rows, columns]; NaN is no data.
        sigma: Their uncertainty in radians, or None. A band of large sigma counts as a step.
    """
    boundaries = np.zeros(unwrapped.shape, bool)
    if min(unwrapped.shape) <= 2 * LAG + LOBE_DISTANCE:
        return boundaries
    is_step, is_abrupt, is_ridge = find_discontinuities(unwrapped, sigma)
    valid = np.isfinite(unwrapped)
    is_lost = (
        np.zeros_like(is_step)
        if sigma is None or valid.all()
        else find_lost_bands(unwrapped, sigma)
    )
    is_step |= is_lost
    if not is_step.any():
        return boundaries
    has_data = (sum_blocks(valid) >= BLOCK_SIZE) | is_lost
    is_border = np.zeros_like(is_step)
    for radius in GAP_RADII:
        is_border |= _find_unsupported_borders(is_step, is_step, has_data & ~is_border, radius)
    if is_abrupt.any():
        # Where an abrupt step passes a whole cycle or is blurred, its ridge of sigma continues.
        is_barrier = is_step | is_ridge
        is_barrier &= sum_over_areas(compute_local_maximum(is_barrier, 1), is_abrupt)[0] > 0
        for radius in SMALL_GAP_RADII:
            is_border |= _find_unsupported_borders(
                is_abrupt, is_step, has_data & ~is_border, radius
            )
        for radius in GAP_RADII:
            is_border |= _find_unsupported_borders(
                is_abrupt, is_barrier, has_data & ~is_border, radius, MIN_RIDGE_CORE_BLOCK_COUNT
            )
        is_border |= _close_rims(is_barrier, is_abrupt, is_border)
    if not is_border.any():
        return boundaries
    # The pixels of the step itself may belong to either side.
    is_border = ndimage.binary_dilation(is_border, iterations=3, mask=is_step)
    boundaries = repeat_blocks(is_border, unwrapped.shape)
    # The band may also cut off slivers, which are too small to be regions.
    labels = ndimage.label(valid & ~boundaries)[0]
    is_sliver = np.bincount(labels.ravel()) < MIN_CORE_BLOCK_COUNT * BLOCK_SIZE**2
    return np.asarray(ndimage.binary_propagation(boundaries, mask=is_sliver[labels]) & valid)


def _close_rims(is_barrier: BoolArray, is_abrupt: BoolArray, is_border: BoolArray) -> BoolArray:
    """Return the outline of each area that a barrier mostly surrounds, or all of a small one.

    The rim of a hole is open where its step passes a whole cycle, and a small hole has no core.
    Barriers that already hold blocks of `is_border` are skipped.
    """
    is_closed = np.zeros_like(is_barrier)
    labels = ndimage.label(compute_local_maximum(is_barrier, 1), np.ones((3, 3)))[0] * is_barrier
    for label, window in enumerate(ndimage.find_objects(labels), 1):
        rim = labels[window] == label
        min_count = max(MIN_ABRUPT_COUNT, MIN_STEP_FRACTION * rim.sum())
        if is_abrupt[window][rim].sum() < min_count or is_border[window][rim].any():
            continue
        from skimage.morphology import convex_hull_image  # slow to import

        hole = convex_hull_image(rim)
        outline = hole & ~ndimage.binary_erosion(hole)
        is_round = hole.sum() >= MIN_HOLE_FILL * max(rim.shape) ** 2
        if is_round and compute_local_maximum(rim, 1)[outline].mean() > MIN_RIM_FRACTION:
            is_closed[window] |= outline if max(rim.shape) > MAX_SMALL_HOLE_SIZE else hole
    return dilate_by_disc(is_closed, 1)


def _find_unsupported_borders(
    is_step: BoolArray,
    is_barrier: BoolArray,
    has_data: BoolArray,
    radius: int,
    min_core_size: int = MIN_CORE_BLOCK_COUNT,
) -> BoolArray:
    """Return the borders between the areas that barriers separate, with gaps of `radius` closed.

    `is_barrier` holds the blocks of `is_step`, and any others that give no support to a border.
    An area needs `min_core_size` blocks that are further than `radius` from them.
    """
    from scipy.sparse import coo_array, csgraph

    cores, core_count = ndimage.label(has_data & ~compute_local_maximum(is_barrier, radius))
    is_large = np.bincount(cores.ravel(), minlength=2) >= min_core_size
    is_large[0] = False
    if np.count_nonzero(is_large) < 2:
        return np.zeros_like(is_step)
    nearest_core = ndimage.distance_transform_edt(
        ~is_large[cores], return_distances=False, return_indices=True
    )
    areas = cores[tuple(nearest_core)] * has_data

    # Two adjacent areas are one region if enough of their common border is free of steps.
    first, second = _find_adjacent_blocks(areas)
    pairs = np.sort([areas.flat[first], areas.flat[second]], axis=0)
    pairs, pair_index, lengths = np.unique(pairs, axis=1, return_inverse=True, return_counts=True)
    step_fraction, barrier_fraction = (
        np.bincount(pair_index, is_near.flat[first] | is_near.flat[second], len(lengths)) / lengths
        for is_near in (compute_local_maximum(x, 1) for x in (is_step, is_barrier))
    )
    joined = pairs[
        :, (step_fraction < MIN_STEP_FRACTION) | (barrier_fraction < MIN_BARRIER_FRACTION)
    ]
    graph = coo_array((np.ones(joined.shape[1]), tuple(joined)), (core_count + 1,) * 2)
    regions = csgraph.connected_components(graph, directed=False)[1][areas]

    is_unsupported = regions.flat[first] != regions.flat[second]
    is_border = np.zeros_like(is_step)
    is_border.flat[first[is_unsupported]] = True
    is_border.flat[second[is_unsupported]] = True
    return is_border


def _find_adjacent_blocks(areas: NDArray[np.int32]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the flat indices of the pairs of adjacent blocks with different non-zero labels."""
    index = np.arange(areas.size).reshape(areas.shape)
    first = np.concatenate([index[:-1].ravel(), index[:, :-1].ravel()])
    second = np.concatenate([index[1:].ravel(), index[:, 1:].ravel()])
    labels = areas.ravel()
    differs = (labels[first] != labels[second]) & (labels[first] > 0) & (labels[second] > 0)
    return first[differs], second[differs]
