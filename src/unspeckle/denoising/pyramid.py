"""Local means on a pyramid of blocks, which cost a small fraction of a full-resolution filter.

Level 0 has one sample for each block of `BLOCK_SIZE` pixels, and each further level halves the
resolution. The windows are nearly Gaussian. SciPy imports slowly, so it is imported on use.
"""

import numpy as np
from numpy.typing import NDArray

from unspeckle.core.arrays import BoolArray, FloatArray, Shape

BLOCK_SIZE = 4
WINDOW_WIDTHS = (3.0, 6.7, 13.7, 27.7)  # each level's standard deviation in pixels


def sum_blocks(values: FloatArray | BoolArray, size: int = BLOCK_SIZE) -> FloatArray:
    """Sum `values` over squares of `size` samples; the last row and column may be partial."""
    return sum_rectangles(values, size, size)


def sum_rectangles(values: FloatArray | BoolArray, height: int, width: int) -> FloatArray:
    """As `sum_blocks`, for rectangles of `height` rows and `width` columns."""
    rows = values[::height].astype(np.float32)
    for offset in range(1, height):
        addend = values[offset::height]
        rows[: len(addend)] += addend
    blocks = rows[:, ::width].copy()
    for offset in range(1, width):
        addend = rows[:, offset::width]
        blocks[:, : addend.shape[1]] += addend
    return blocks


def sample_blocks(values: FloatArray) -> FloatArray:
    """Return a central pixel of each block of `values`."""
    if not any(length % BLOCK_SIZE for length in values.shape):
        return values[BLOCK_SIZE // 2 :: BLOCK_SIZE, BLOCK_SIZE // 2 :: BLOCK_SIZE].copy()
    for axis, length in enumerate(values.shape):
        index = np.arange(0, length, BLOCK_SIZE) + BLOCK_SIZE // 2
        values = values.take(index, axis, mode="clip")
    return values


def smooth_blocks(values: FloatArray) -> FloatArray:
    """Convolve with the binomial kernel [1, 2, 1] / 4 on both axes, with zeros outside."""
    # In the flat array with a column of zeros, both passes work on contiguous memory.
    row_count, column_count = values.shape
    padded = np.zeros((row_count + 2, column_count + 1), np.result_type(values, np.float32))
    np.multiply(values, 1 / 16, out=padded[1:-1, 1:])
    pairs = padded[1:] + padded[:-1]
    flat = padded.ravel()[: row_count * (column_count + 1) + 1]
    np.add(pairs[1:], pairs[:-1], out=padded[:row_count])
    flat[-1] = 0
    flat_pairs = np.add(flat[1:], flat[:-1], out=pairs.ravel()[: len(flat) - 1])
    np.add(flat_pairs[1:], flat_pairs[:-1], out=flat[:-2])
    return padded[:row_count, :-1].copy()


def build_pyramid(blocks: FloatArray, level_count: int) -> list[FloatArray]:
    """Return the windowed sums of `blocks` at its own level and `level_count` - 1 coarser ones."""
    levels = [smooth_blocks(blocks)]
    while len(levels) < level_count:
        levels.append(smooth_blocks(sum_blocks(levels[-1], 2)))
    return levels


def compute_local_mean(values: FloatArray, weight: FloatArray, level: int) -> FloatArray:
    """Average `values` with `weight` over about the window `level` levels up, on their own grid."""
    total = smooth_blocks(sum_blocks(values * weight, 2**level))
    total_weight = smooth_blocks(sum_blocks(weight, 2**level))
    return upsample(total / (total_weight + 1e-9), 2**level, values.shape)


def compute_local_maximum[T: np.floating | np.bool_](values: NDArray[T], radius: int) -> NDArray[T]:
    """Return the maximum of `values` within `radius` samples along both axes; a dilation."""
    result = values.copy()
    for view in (result, result.T):
        for _ in range(radius):
            pairs = np.maximum(view[1:], view[:-1])
            view[1:] = pairs
            np.maximum(view[:-1], pairs, out=view[:-1])
    return result


def dilate_by_disc(mask: BoolArray, radius: int) -> BoolArray:
    """Dilate `mask` by an octagon that approximates a disc of `radius` samples."""
    square_radius = round(0.41 * radius)
    result = compute_local_maximum(mask, square_radius)
    for _ in range(radius - square_radius):
        previous = result.copy()
        for target, source in ((result, previous), (result.T, previous.T)):
            target[1:] |= source[:-1]
            target[:-1] |= source[1:]
    return result


def sum_over_areas(areas: BoolArray, *maps: FloatArray | BoolArray) -> list[FloatArray]:
    """At each sample of `areas`, sum each of `maps` over its connected area; 0 elsewhere."""
    from scipy import ndimage

    labels = ndimage.label(areas)[0]
    return [np.bincount(labels.ravel(), values.ravel())[labels] * areas for values in maps]


def upsample(values: FloatArray, factor: int, shape: Shape) -> FloatArray:
    """Interpolate `values` bilinearly by `factor` to `shape`; much faster than `ndimage.zoom`."""
    if factor == 1:
        return values
    return _upsample_rows(_upsample_rows(values.T, factor, shape[1]).T, factor, shape[0])


def _upsample_rows(values: FloatArray, factor: int, row_count: int) -> FloatArray:
    rows = np.concatenate([values[:1], values, values[-1:]])
    pairs = np.stack([rows[:-1], rows[1:]], 1)
    offset = factor // 2
    fractions = (np.arange(factor, dtype=np.float32) + (1 - factor % 2) / 2) / factor
    interpolated = np.stack([1 - fractions, fractions], 1) @ np.ascontiguousarray(pairs)
    start = factor - offset
    return np.asarray(interpolated.reshape(-1, values.shape[1])[start : start + row_count])


def repeat_blocks[T: np.generic](
    blocks: NDArray[T], shape: Shape, factor: int = BLOCK_SIZE
) -> NDArray[T]:
    """Copy each of `blocks` to its `factor` x `factor` samples of an array of `shape`."""
    return blocks.repeat(factor, 1)[:, : shape[1]].repeat(factor, 0)[: shape[0]]
