"""Local evidence of a discontinuity in a de-noised map, on blocks of pixels."""

import math
from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray, IntArray
from unspeckle.core.phase import TWO_PI
from unspeckle.denoising.evidence import MAX_AREA_SIGMA
from unspeckle.denoising.pyramid import (
    BLOCK_SIZE,
    compute_local_maximum,
    repeat_blocks,
    sample_blocks,
    sum_blocks,
)

LAG = 2  # pixels; the optics and the de-noiser blur a step over about this distance
LOBE_DISTANCE = 3  # pixels between the two curvature peaks of a blurred step
MIN_STEP_CURVATURE = 0.1  # radians; the second difference beside a blurred step of about 0.5 rad
MIN_LOBE_RATIO = 0.25  # the ringing beside a crease is weaker, relative to its peak
ROUGHNESS_FACTOR = 6  # a step also exceeds the map's median second difference by this factor
RIDGE_HALF_WIDTHS = (3, 6)  # blocks
MIN_RIDGE_CONTRAST = 1.4  # of sigma on a ridge, to the larger one beside it
MIN_RIDGE_HEIGHT = 0.3  # of the sigma at the abrupt steps
MAX_ABRUPT_CONTRAST = 0.5  # of the curvature further out, relative to that beside an abrupt step
GAP_LAG = 6  # pixels from a step to the stretch on each side whose slope is continued
MIN_GAP = 0.5  # radians
CREASE_UNCERTAINTY = 3  # pixels by which noise can displace a crease, which opens a gap
CUT_UNCERTAINTY = 1  # blocks by which a branch cut may miss the crack that causes it


class Discontinuities(NamedTuple):
    """Boolean maps with one value for each block.

    Attributes:
        is_step: The phase steps, or is unknown.
        is_abrupt: The step is too sharp for a resolved slope, and too high for a noisy crease.
        is_ridge: Sigma has a ridge, as it has along a step, a crease or a steep slope.
    """

    is_step: BoolArray
    is_abrupt: BoolArray
    is_ridge: BoolArray


def find_discontinuities(unwrapped: FloatArray, sigma: FloatArray | None) -> Discontinuities:
    """Classify the blocks of a map.

    Args:
        unwrapped: Continuous radians with shape [rows, columns]; NaN is no data.
        sigma: Their uncertainty in radians, with the same shape, or None.
    """
    is_step, is_abrupt = _find_steps(unwrapped) | _find_steps(unwrapped.T).mT
    is_ridge = np.zeros_like(is_step)
    if sigma is not None:
        block_sigma = np.where(np.isfinite(sample_blocks(unwrapped)), sample_blocks(sigma), np.nan)
        is_step |= block_sigma > MAX_AREA_SIGMA
        if is_abrupt.any():
            is_ridge = _find_ridges(block_sigma) | _find_ridges(block_sigma.T).T
            step_sigma = np.median(sample_blocks(sigma)[is_abrupt])
            is_ridge &= block_sigma > MIN_RIDGE_HEIGHT * step_sigma
    return Discontinuities(is_step, is_abrupt, is_ridge)


def find_lost_bands(unwrapped: FloatArray, sigma: FloatArray) -> BoolArray:
    """Return the blocks of narrow bands of lost fringes, which may hide a step.

    Args:
        unwrapped: Radians with shape [rows, columns]; NaN is invalid or no data.
        sigma: The uncertainty from `estimate`, which is large only at the former.
    """
    count = sum_blocks(np.isnan(unwrapped) & (sigma > MAX_AREA_SIGMA))
    is_interior = ~compute_local_maximum(count < BLOCK_SIZE**2, 1)
    return (count > 0) & ~compute_local_maximum(is_interior, 3)


def add_cut_uncertainty(unwrapped: FloatArray, sigma: FloatArray) -> FloatArray:
    """Return `sigma`, raised to half the jump beside each branch cut.

    The data locate a cut only roughly, so a pixel beside it may belong to its other side.

    Args:
        unwrapped: Radians with shape [rows, columns]; NaN is no data.
        sigma: The uncertainty of the wrapped phase in radians, with the same shape.
    """
    jumps = np.maximum(_measure_jumps(unwrapped), _measure_jumps(unwrapped.T).T)
    if not jumps.any():
        return sigma
    cycles = np.ceil(compute_local_maximum(jumps, CUT_UNCERTAINTY) / TWO_PI - 0.5)
    return np.hypot(sigma, repeat_blocks(np.float32(math.pi) * cycles, sigma.shape))


def _measure_jumps(unwrapped: FloatArray) -> FloatArray:
    """Return the largest difference above π on each block's first row; 0 if it has none."""
    differences = abs(np.diff(unwrapped[::BLOCK_SIZE]))
    jumps = np.zeros((len(differences), -(-unwrapped.shape[1] // BLOCK_SIZE)), np.float32)
    if (is_cut := differences > math.pi).any():
        rows, columns = np.nonzero(is_cut)
        np.maximum.at(jumps, (rows, columns // BLOCK_SIZE), differences[is_cut])
    return jumps


def _find_ridges(sigma: FloatArray) -> BoolArray:
    """Return the crests of `sigma` that its rows cross."""
    margin = max(RIDGE_HALF_WIDTHS)
    padded = np.pad(sigma, ((0, 0), (margin, margin)), constant_values=np.nan)

    def get_larger_neighbour(distance: int) -> FloatArray:
        left, right = (padded[:, margin + x :][:, : sigma.shape[1]] for x in (-distance, distance))
        return np.maximum(left, right)

    base = np.fmin(*map(get_larger_neighbour, RIDGE_HALF_WIDTHS))
    return (sigma > MIN_RIDGE_CONTRAST * base) & (sigma >= get_larger_neighbour(1))


def _find_steps(unwrapped: FloatArray) -> BoolArray:
    """Find the blocks whose central row has a step: two adjacent curvatures of opposite sign.

    A crease has curvature of one sign only, and that of a resolved slope peaks further out.

    Returns:
        `is_step` and `is_abrupt` of `Discontinuities`, stacked.
    """
    indices = np.arange(0, len(unwrapped), BLOCK_SIZE) + BLOCK_SIZE // 2
    rows = unwrapped[np.minimum(indices, len(unwrapped) - 1)]
    slope = rows[:, LAG:] - rows[:, :-LAG]
    curvature = slope[:, LAG:] - slope[:, :-LAG]
    sample = abs(curvature[::4, ::5])
    sample = sample[np.isfinite(sample)]
    threshold = max(MIN_STEP_CURVATURE, ROUGHNESS_FACTOR * np.median(sample) if sample.size else 0)
    # The curvature 4.5 and 1.5 pixels before each position, and 1.5 and 4.5 pixels after it.
    padded = np.pad(curvature, ((0, 0), (LOBE_DISTANCE, LOBE_DISTANCE)))
    outer_left, left, right, outer_right = (
        padded[:, index * LOBE_DISTANCE :][:, : curvature.shape[1] - LOBE_DISTANCE]
        for index in range(4)
    )
    position = np.nonzero(left * right < -(threshold**2))
    lobes = abs(np.array([left[position], right[position]]))
    is_balanced = lobes.min(0) > np.maximum(MIN_LOBE_RATIO * lobes.max(0), threshold)
    outer_contrast = outer_left[position] - outer_right[position]
    contrast = outer_contrast / (left[position] - right[position])
    is_step = is_balanced & (contrast <= 1)
    row_index, column_index = position[0][is_step], position[1][is_step] + LAG + 1
    is_abrupt = (contrast[is_step] < MAX_ABRUPT_CONTRAST) & _has_gap(rows, row_index, column_index)
    blocks = np.zeros((2, len(rows), -(-unwrapped.shape[1] // BLOCK_SIZE)), bool)
    blocks[0, row_index, column_index // BLOCK_SIZE] = True
    blocks[1, row_index[is_abrupt], column_index[is_abrupt] // BLOCK_SIZE] = True
    return blocks


def _has_gap(rows: FloatArray, row_index: IntArray, column_index: IntArray) -> BoolArray:
    """Return whether the lines that continue each side's slope miss each other at the indices."""
    columns = column_index + GAP_LAG * np.array([-2, -1, 1, 2])[:, None]
    outer_left, left, right, outer_right = rows[row_index, columns.clip(0, rows.shape[1] - 1)]
    gap = 2 * (right - left) - (outer_right - outer_left)
    kink = (outer_right - right - left + outer_left) / GAP_LAG
    return np.asarray(abs(gap) > MIN_GAP + CREASE_UNCERTAINTY * abs(kink))
