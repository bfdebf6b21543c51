"""The steps that all image formats share: alpha, colour channels and orientation."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import AmbiguousInputError
from unspeckle.core.phase import TWO_PI

if TYPE_CHECKING:
    from PIL.Image import Image

    from unspeckle.io.stack import Pixels

CHANNELS = ("red", "green", "blue")
ORIENTATION_TAG = 274
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_SAMPLE_PIXEL_COUNT = 50_000
_MIN_DOMINANCE = 1.5  # the lit channel's mean, relative to the next brightest
_MIN_CORRELATION = 0.95  # between channels that show the same image


def split_alpha(pixels: Pixels) -> tuple[Pixels, BoolArray | None]:
    """Separate the alpha channel from grey or RGB pixels.

    Args:
        pixels: Of shape [rows, columns], or [rows, columns, samples] with 1 to 4 samples.

    Returns:
        The values as [rows, columns] or [rows, columns, 3], and where they are opaque. The latter
        is None if there is no alpha channel.
    """
    opaque = None
    if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
        alpha = pixels[..., -1]
        # A partly transparent pixel is a blend with the background.
        opaque = (alpha == alpha.max()) & (alpha > 0)
        pixels = pixels[..., :-1]
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return pixels, opaque


def is_grey(rgb: Pixels, valid: BoolArray | None) -> bool:
    """Whether the channels of `rgb`, of shape [rows, columns, 3], are equal where `valid`."""
    red = rgb[..., 0]
    differs = ((rgb[..., 1] != red) | (rgb[..., 2] != red)) & np.isfinite(red)
    return not np.any(differs if valid is None else differs & valid)


def find_lit_channel(rgb: Pixels) -> str:
    """Name the channel of `rgb`, of shape [rows, columns, 3], that a laser illuminates.

    Raises:
        AmbiguousInputError: If no channel dominates and the channels show different images.
    """
    pixels = rgb.reshape(-1, 3)
    sample = np.nan_to_num(pixels[:: len(pixels) // _SAMPLE_PIXEL_COUNT | 1].astype(np.float64))
    means = sample.mean(axis=0)
    _, second, brightest = np.sort(means)
    if brightest >= _MIN_DOMINANCE * second:
        return CHANNELS[means.argmax()]
    lit = sample[:, means * _MIN_DOMINANCE > brightest]
    if lit.std(axis=0).all() and np.corrcoef(lit.T).min() >= _MIN_CORRELATION:
        # Equivalent channels: a fixed preference gives every frame of a recording the same one.
        return CHANNELS[next(i for i in (1, 0) if means[i] * _MIN_DOMINANCE > brightest)]
    levels = ", ".join(f"{name} {mean:.3g}" for name, mean in zip(CHANNELS, means, strict=True))
    raise AmbiguousInputError(
        f"the image is in colour, and no channel dominates (means: {levels}). For a camera frame, "
        "pass --channel (channel=); for a false-colour plot, export grey levels"
    )


def get_exif_orientation(image: Image) -> int:
    """Return the Exif orientation, 1 to 8, from the header of an open `image`."""
    from PIL.Image import Image

    # The PNG subclass would decode the whole image to search behind its pixel data.
    return int(Image.getexif(image).get(ORIENTATION_TAG, 1))


def apply_orientation[T: np.generic](image: NDArray[T], orientation: int) -> NDArray[T]:
    """Return `image`, of shape [rows, columns], as viewers display its Exif `orientation`."""
    if orientation in TRANSPOSING_ORIENTATIONS:
        image = image.T
    if orientation in (2, 3, 6, 7):
        image = image[:, ::-1]
    if orientation in (3, 4, 7, 8):
        image = image[::-1]
    return np.ascontiguousarray(image)


def quantize_phase(radians: FloatArray, period: int) -> FloatArray:
    """Return `radians`, of any shape, as `period` grey levels from black at -π. NaN stays NaN."""
    return np.rint((radians + np.pi) * (period / TWO_PI)) % period
