"""Per-pixel weights from the amplitude of a complex field."""

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.denoising.pyramid import BLOCK_SIZE, sum_blocks, upsample

WEIGHT_RADIUS = 16  # pixels; a power of 2


def compute_amplitude_weight(amplitude: FloatArray, valid: BoolArray) -> FloatArray:
    """Divide the square root of the amplitude by its local mean.

    The division removes the unit and uneven illumination, and keeps the dark speckles.

    Args:
        amplitude: The field's modulus in any unit, with shape [rows, columns].
        valid: True where there is data, with the same shape.

    Returns:
        Float32 weights from 0.001 to 4 with a local mean near 1, and 0 where `valid` is False.
    """
    is_complete = valid.all()
    root = np.sqrt(amplitude if is_complete else np.where(valid, amplitude, 0))
    root /= max(root.max(), np.finfo(root.dtype).tiny)
    weight = root.astype(np.float32, copy=False)
    count, total = (_sum_windows(sum_blocks(values)) for values in (valid, weight))
    weight /= upsample(np.maximum(total / (count + 1e-6), 1e-20), BLOCK_SIZE, weight.shape)
    np.clip(weight, 1e-3, 4, out=weight)
    return weight if is_complete else np.asarray(weight * valid)


def _sum_windows(blocks: FloatArray) -> FloatArray:
    """Sum over squares that reach `WEIGHT_RADIUS` from the centre of each block."""
    radius = WEIGHT_RADIUS // BLOCK_SIZE
    for _ in range(2):
        rows = np.zeros((len(blocks) + 2 * radius, blocks.shape[1]), np.float32)
        rows[radius:-radius] = blocks
        rows = rows[1:] + rows[:-1]
        for shift in 2 ** np.arange(radius.bit_length()):
            rows = rows[shift:] + rows[:-shift]
        blocks = rows.T
    return blocks
