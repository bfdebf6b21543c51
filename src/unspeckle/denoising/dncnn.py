"""DnCNN for holography (Montresor, Tahon, Laurent and Picart 2020)."""

from unspeckle.core.validation import check_number
from unspeckle.denoising.images import ImageFilter, build_phase_filter
from unspeckle.denoising.tiling import Filter
from unspeckle.models.runtime import Model, ModelFile, load_model


def build_filter(*, iterations: int = 3, model: ModelFile = None, device: str = "cpu") -> Filter:
    """Build the phase filter.

    Args:
        iterations: The number of passes through the network, from 1 to 5.
        model: A file from `unspeckle train`, or None for the shipped model.
        device: "cpu" or "cuda".
    """
    check_number("iterations", iterations, 1, 5, whole=True)
    network = load_model("dncnn", model, device)
    return build_phase_filter(
        build_image_filter(network),
        halo=network.halo,
        stride=network.stride,
        tile_size=1152,
        iteration_count=iterations,
    )


def build_image_filter(network: Model) -> ImageFilter:
    """Build the filter for one sine or cosine image. `network` takes no noise level."""
    return lambda image, _noise_level: network.run(["clean"], image=image)[0]
