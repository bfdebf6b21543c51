"""Dual-tree complex wavelets (Kingsbury 2001) with bivariate shrinkage (Şendur, Selesnick 2002)."""

from itertools import product

import numpy as np
import pywt
from scipy import ndimage

from unspeckle.core.arrays import ComplexArray, FloatArray
from unspeckle.core.validation import STRENGTHS, check_number
from unspeckle.denoising.images import ImageFilter, build_phase_filter, compute_median_noise_level
from unspeckle.denoising.tiling import Filter

_LEVEL_COUNT = 5
_STRIDE = 2**_LEVEL_COUNT
_PADDING = 2 * _STRIDE
# Kingsbury's 14-tap Q-shift filter. Its delay is a quarter of a sample, so it and its reverse
# differ by half a sample.
_Q_SHIFT_TAPS = [
    *(0.00325314, -0.00388321, 0.03466035, -0.03887280, -0.11720389, 0.27529538, 0.75614564),
    *(0.56881042, 0.01186609, -0.10671180, 0.02382538, 0.01702522, -0.00543948, -0.00455690),
]
_Q_SHIFT_WAVELETS = [
    pywt.Wavelet(filter_bank=pywt.orthogonal_filter_bank(_Q_SHIFT_TAPS[::step])) for step in (-1, 1)
]
_TREES = list(product((0, 1), repeat=2))  # the index of the wavelet along y and along x


def build_filter(*, strength: float = 1.7) -> Filter:
    """Build the phase filter. `strength` is a factor on the estimated noise level."""
    image_filter = build_image_filter(strength)
    return build_phase_filter(image_filter, halo=4 * _STRIDE, stride=_STRIDE, tile_size=2048)


def build_image_filter(strength: float) -> ImageFilter:
    """Build the filter for one sine or cosine image. `strength` is as in `build_filter`."""
    check_number("strength", strength, *STRENGTHS)

    def denoise_image(image: FloatArray, noise_level: FloatArray) -> FloatArray:
        row_count, column_count = image.shape
        padding = [(_PADDING, _PADDING + -length % _STRIDE) for length in image.shape]
        low_passes, bands = decompose_image(np.pad(image, padding, "symmetric"))
        sigma = strength * compute_median_noise_level(noise_level)
        parents: list[FloatArray] = [np.abs(band).repeat(2, -1).repeat(2, -2) for band in bands[1:]]
        parents.append(np.zeros(bands[-1].shape, np.float32))
        shrunk_bands = [
            _shrink_band(band, parent, sigma) for band, parent in zip(bands, parents, strict=True)
        ]
        padded = reconstruct_image(low_passes, shrunk_bands)
        return padded[_PADDING : _PADDING + row_count, _PADDING : _PADDING + column_count]

    return denoise_image


def _shrink_band(band: ComplexArray, parent_magnitude: FloatArray, sigma: float) -> ComplexArray:
    """Soft-threshold each coefficient jointly with its parent at the next coarser level."""
    power: FloatArray = np.abs(band) ** 2
    signal_variance = ndimage.uniform_filter(power / 2, 7, mode="wrap", axes=(-2, -1)) - sigma**2
    threshold = 3**0.5 * sigma**2 / np.sqrt(np.maximum(signal_variance, 1e-12))
    joint_magnitude = np.sqrt(power + parent_magnitude**2 + 1e-20)
    shrunk: ComplexArray = band * np.maximum(1 - threshold / joint_magnitude, 0)
    return shrunk


def _get_wavelets(level: int, tree: tuple[int, ...]) -> list[pywt.Wavelet]:
    # At the first level the trees use one wavelet, on inputs that differ by a shift of one pixel.
    return [_Q_SHIFT_WAVELETS[index] if level else pywt.Wavelet("sym6") for index in tree]


def decompose_image(image: FloatArray) -> tuple[list[FloatArray], list[ComplexArray]]:
    """Apply the forward transform.

    Args:
        image: [row, column], with sides that are multiples of 32.

    Returns:
        The low-pass image of each tree, and the six oriented bands of each level as
        [2, 3, row, column].
    """
    low_passes = [np.roll(image, tree, (0, 1)) for tree in _TREES]
    bands = []
    for level in range(_LEVEL_COUNT):
        transforms = [
            pywt.dwt2(low_pass, _get_wavelets(level, tree), "periodization")
            for low_pass, tree in zip(low_passes, _TREES, strict=True)
        ]
        low_passes = [low_pass for low_pass, _ in transforms]
        aa, ab, ba, bb = (np.stack(details) for _, details in transforms)
        bands.append(np.stack([aa - bb + 1j * (ab + ba), aa + bb + 1j * (ab - ba)]) / 2**0.5)
    return low_passes, bands


def reconstruct_image(low_passes: list[FloatArray], bands: list[ComplexArray]) -> FloatArray:
    """Invert `decompose_image`, given the `low_passes` and `bands` that it returns."""
    for level, (positive_bands, negative_bands) in reversed(list(enumerate(bands))):
        total = (positive_bands + negative_bands) / 2**0.5
        difference = (positive_bands - negative_bands) / 2**0.5
        tree_details = (total.real, total.imag, difference.imag, -difference.real)
        low_passes = [
            pywt.idwt2((low_pass, tuple(details)), _get_wavelets(level, tree), "periodization")
            for low_pass, details, tree in zip(low_passes, tree_details, _TREES, strict=True)
        ]
    aligned = [
        np.roll(low_pass, (-y_shift, -x_shift), (0, 1))
        for low_pass, (y_shift, x_shift) in zip(low_passes, _TREES, strict=True)
    ]
    image: FloatArray = np.mean(aligned, 0)
    return image
