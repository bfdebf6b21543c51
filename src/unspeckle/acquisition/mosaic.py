"""Removing the Bayer pattern from raw frames of a colour sensor."""

import numpy as np
from numpy.typing import NDArray

from unspeckle.acquisition.frames import Frames

_MIN_SIZE = 16  # rows and columns
_BAND_COUNT = 8
_SAMPLED_ROW_COUNT = 96  # of cells
_MIN_GAIN_RATIO = 1.1


def equalize_mosaic[T: np.generic](image: NDArray[T]) -> NDArray[T] | NDArray[np.float32]:
    """Divide a raw colour image by the gains of its 2 x 2 filter pattern.

    Under a laser, the red, green and blue sites record one intensity with different gains. That
    modulation copies the spectrum to the Nyquist frequencies, where it looks like sidebands.

    Args:
        image: Intensities, of shape [rows, columns]. NaN is no data.

    Returns:
        `image` itself if it has no such pattern, and otherwise a float32 copy without it.
    """
    if min(image.shape) < _MIN_SIZE:
        return image
    row_count, column_count = (length // 2 for length in image.shape)
    cells = image[: 2 * row_count, : 2 * column_count].reshape(row_count, 2, column_count, 2)
    cells = cells[:: max(row_count // _SAMPLED_ROW_COUNT, 1)]
    # A filter pattern is the same everywhere, unlike speckle or fringes at the Nyquist frequency.
    bands = np.array_split(cells, _BAND_COUNT)
    sums = np.array([np.nansum(band, axis=0, dtype=np.float64).sum(1).ravel() for band in bands])
    totals = sums.sum(axis=0)
    brightest = sums[:, totals.argmax()]
    darkest = sums[:, totals.argmin()]
    is_consistent = np.all((brightest > darkest) | (brightest == 0))
    if not (is_consistent and totals.max() > _MIN_GAIN_RATIO * totals.min() > 0):
        return image
    gains = (totals / totals.max()).reshape(2, 2).astype(np.float32)
    equalized = image.astype(np.float32)
    for (row, column), gain in np.ndenumerate(gains):
        equalized[row::2, column::2] /= gain
    return equalized


def equalize_mosaics(stack: Frames) -> Frames:
    """Apply `equalize_mosaic` to `stack`, [images, rows, columns], if its first image needs it."""
    first = stack[0]
    if equalize_mosaic(first) is first:
        return stack
    return np.stack([equalize_mosaic(image) for image in stack])
