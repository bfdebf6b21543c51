"""Conversion between a map and the coarser grid of its blocks."""

from collections.abc import Sequence

import numpy as np

from unspeckle.core.arrays import ComplexArray, FloatArray, Shape


def compute_block_means[T: (FloatArray, ComplexArray)](values: T, block_shape: Shape) -> T:
    """Average `values`, [rows, columns], over blocks of `block_shape`; the last may be partial."""
    for axis, size in enumerate(block_shape):
        starts = np.arange(0, values.shape[axis], size)
        counts = np.diff(starts, append=values.shape[axis]).astype(np.float32)
        # Strided sums are several times faster than `reduceat`.
        lines = values.swapaxes(0, axis)
        sums = lines[::size].copy("K")
        for offset in range(1, size):
            addend = lines[offset::size]
            sums[: len(addend)] += addend
        values = (sums / counts[:, None]).swapaxes(0, axis)
    return values


def interpolate_block_values(
    values: FloatArray, block_shape: Sequence[float], shape: Shape
) -> FloatArray:
    """Interpolate bilinearly between the centres of blocks, several times faster than `zoom`.

    Args:
        values: One value for each block, [block rows, block columns].
        block_shape: The height and width of a block, in pixels.
        shape: The rows and columns of the result.
    """
    for axis, (size, count) in enumerate(zip(block_shape, shape, strict=True)):
        last = values.shape[axis] - 1
        position = np.clip((np.arange(count) + 0.5) / size - 0.5, 0, last)
        lower = position.astype(int)
        fraction = np.expand_dims(position - lower, 1 - axis).astype(np.float32)
        start = values.take(lower, axis)
        values = start + fraction * (values.take(np.minimum(lower + 1, last), axis) - start)
    return values
