"""SDCNN for shearography: a convolutional network that is given a map of the noise level."""

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.core.phase import GREY_HALF_RANGE
from unspeckle.core.validation import check_number
from unspeckle.denoising.images import ImageFilter, build_phase_filter
from unspeckle.denoising.tiling import Filter
from unspeckle.models.runtime import Model, ModelFile, load_model


def build_filter(
    *, noise_level: float | None = None, model: ModelFile = None, device: str = "cpu"
) -> Filter:
    """Build the phase filter.

    Args:
        noise_level: The RMS noise of the 8-bit sine and cosine images, in grey levels. With None
            it is estimated at each pixel.
        model: A file from `unspeckle train`, or None for the shipped model.
        device: "cpu" or "cuda".
    """
    if noise_level is not None:
        check_number("noise_level", noise_level, 0, 128)
    network = load_model("sdcnn", model, device)
    image_filter = build_image_filter(network, noise_level)
    return build_phase_filter(
        image_filter, halo=network.halo, stride=network.stride, tile_size=1536
    )


def build_image_filter(
    network: Model, sigma: float | None = None, gamma_scale: float = 0
) -> ImageFilter:
    """Build the filter for one sine or cosine image.

    Args:
        network: An SDCNN model.
        sigma: The RMS noise in grey levels, which replaces the estimated noise level.
        gamma_scale: The scale θ of the paper's gamma noise; 0 for a measured map.
    """

    def denoise_image(image: FloatArray, noise_level: FloatArray) -> FloatArray:
        level_planes = np.empty((2, *image.shape), np.float32)
        level_planes[0] = gamma_scale
        level_planes[1] = noise_level * GREY_HALF_RANGE if sigma is None else sigma
        return network.run(["clean"], image=image, level=level_planes)[0]

    return denoise_image
