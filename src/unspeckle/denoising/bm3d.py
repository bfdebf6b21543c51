"""Block matching and 3-D filtering, BM3D (Dabov et al. 2007), from its authors' package."""

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import MissingDependencyError
from unspeckle.core.validation import STRENGTHS, check_number
from unspeckle.denoising.images import ImageFilter, build_phase_filter, compute_median_noise_level
from unspeckle.denoising.tiling import Filter


def build_filter(*, strength: float = 3) -> Filter:
    """Build the phase filter. `strength` is a factor on the estimated noise level."""
    return build_phase_filter(build_image_filter(strength), halo=32, stride=1, tile_size=1152)


def build_image_filter(strength: float) -> ImageFilter:
    """Build the filter for one sine or cosine image. `strength` is as in `build_filter`."""
    check_number("strength", strength, *STRENGTHS)
    try:
        import bm3d
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            "method='bm3d' requires the package bm3d, which is optional because its licence allows "
            "only non-commercial use; if your use qualifies, run pip install bm3d"
        ) from error

    def denoise_image(image: FloatArray, noise_level: FloatArray) -> FloatArray:
        # BM3D's thresholds on the distance between blocks assume an image in [0, 1].
        sigma = strength * compute_median_noise_level(noise_level) / 2
        return np.asarray(2 * bm3d.bm3d((image + 1) / 2, sigma) - 1, np.float32)

    return denoise_image
