"""The papers' training data: pairs of noisy and clean images in -1..1."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from skimage import data
from torch import Tensor

from unspeckle.core.arrays import FloatArray, Shape
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import GREY_HALF_RANGE
from unspeckle.simulation import dncnn_paper, sdcnn_paper
from unspeckle.simulation.instrument import Speckle
from unspeckle.simulation.sampling import sample_log_uniform
from unspeckle.simulation.scenes import SIDE_RANGE, simulate_scene
from unspeckle.training.recipe import SceneMixture, sample_scene_name

# Those that scikit-image's wheel holds, so that none is downloaded.
_PHOTOGRAPHS = (
    *("astronaut", "brick", "camera", "chelsea", "coffee", "coins"),
    *("grass", "gravel", "immunohistochemistry", "moon", "rocket"),
)
_MEASURED_KINDS = (
    *["shearography"] * 8,
    *["holography", "coarse", "defects"] * 2,
    *("dense", "severe", "gaussian", "clean"),
)


class ImagePair(NamedTuple):
    noisy: FloatArray
    clean: FloatArray
    level: tuple[float, float]  # the gamma scale θ, and σ in grey levels


class ImageBatch(NamedTuple):
    """Tensors of shape [images, planes, rows, columns]; see `ImagePair` for their meaning."""

    image: Tensor
    clean: Tensor
    level: Tensor


type _Source = Callable[[Shape, np.random.Generator], ImagePair]


def simulate_image_batch(
    size: Sequence[int], scenes: SceneMixture, _like: Sequence[Speckle], rng: np.random.Generator
) -> ImageBatch:
    """Simulate a batch of `size` [images, rows, columns]."""
    count, *shape = size
    pairs = [SOURCES[sample_scene_name(scenes, rng)](tuple(shape), rng) for _ in range(count)]
    image, clean, level = (
        torch.from_numpy(np.array(values, np.float32)) for values in zip(*pairs, strict=True)
    )
    return ImageBatch(image[:, None], clean[:, None], level[..., None, None].repeat(1, 1, *shape))


def _sample_crop(
    image: FloatArray, shape: Shape, rng: np.random.Generator, centre_bias: float = 1
) -> FloatArray:
    """A `centre_bias` above 1 favours the middle of `image`."""
    margins = np.subtract(image.shape, shape).tolist()
    if min(margins) < 0:
        raise InputError(f"a batch of {shape} pixels does not fit in images of {image.shape}")
    top, left = (round(margin * rng.beta(centre_bias, centre_bias)) for margin in margins)
    return image[top : top + shape[0], left : left + shape[1]]


@cache
def _load_photograph(name: str) -> FloatArray:
    channels = np.atleast_3d(getattr(data, name)())
    grey: FloatArray = (channels.mean(2) / GREY_HALF_RANGE - 1).astype(np.float32)
    return grey


def _sample_photograph(shape: Shape, rng: np.random.Generator) -> ImagePair:
    photograph = _load_photograph(_PHOTOGRAPHS[rng.integers(len(_PHOTOGRAPHS))])
    clean = _sample_crop(np.rot90(photograph, int(rng.integers(4))), shape, rng)
    sigma = rng.uniform(0, 55)
    noise = rng.normal(0, sigma / GREY_HALF_RANGE, shape).astype(np.float32)
    return ImagePair(clean + noise, clean, (0, sigma))


def _sample_quadrature(phase: FloatArray, truth: FloatArray, rng: np.random.Generator) -> ImagePair:
    """Return the sine or the cosine of both phases."""
    function = np.sin if rng.random() < 0.5 else np.cos
    sigma = GREY_HALF_RANGE * float(np.sqrt(np.mean(1 - np.cos(phase - truth))))
    # In use the level is an estimate, so the network must tolerate an error in it.
    sigma *= sample_log_uniform(rng, 0.85, 1.18)
    return ImagePair(function(phase), function(truth), (0, sigma))


def _sample_fringes(
    add_noise: Callable[[FloatArray, float, np.random.Generator], FloatArray],
    snr_range: tuple[float, float],
    shape: Shape,
    rng: np.random.Generator,
) -> ImagePair:
    truth = _sample_crop(dncnn_paper.build_training_phase(int(rng.integers(20))), shape, rng)
    return _sample_quadrature(add_noise(truth, rng.uniform(*snr_range), rng), truth, rng)


def _sample_deformation(shape: Shape, rng: np.random.Generator) -> FloatArray:
    return _sample_crop(sdcnn_paper.sample_deformation(rng), shape, rng, centre_bias=3)


def _sample_gamma_noise(
    scale_range: tuple[float, float], shape: Shape, rng: np.random.Generator
) -> ImagePair:
    clean = np.cos(_sample_deformation(shape, rng))  # its random constant makes it a sine as often
    level = (sample_log_uniform(rng, *scale_range), rng.uniform(25, 100))
    return ImagePair(sdcnn_paper.add_gamma_noise(clean, *level, rng), clean, level)


def _sample_aperture_noise(shape: Shape, rng: np.random.Generator) -> ImagePair:
    truth = _sample_deformation(shape, rng)
    phase = sdcnn_paper.add_aperture_speckle(truth, sample_log_uniform(rng, 1.5, 7), rng)
    return _sample_quadrature(phase, truth, rng)


def _sample_measurement(shape: Shape, rng: np.random.Generator) -> ImagePair:
    kind = _MEASURED_KINDS[rng.integers(len(_MEASURED_KINDS))]
    scene = simulate_scene(tuple(max(n, SIDE_RANGE[0]) for n in shape), rng, kind)
    window = np.s_[: shape[0], : shape[1]]
    return _sample_quadrature(scene.phase[window], scene.truth[window], rng)


def _sample_mixture(
    sources: dict[_Source, float], shape: Shape, rng: np.random.Generator
) -> ImagePair:
    return list(sources)[rng.choice(len(sources), p=list(sources.values()))](shape, rng)


_any_gamma = partial(_sample_gamma_noise, (0.5, 4))
_unit_gamma = partial(_sample_gamma_noise, (1, 1))
SOURCES: dict[str, _Source] = {
    "photographs": _sample_photograph,
    "fringes-gaussian": partial(_sample_fringes, dncnn_paper.add_gaussian_noise, (11, 11)),
    # These SNRs hold on a flat phase. On the patterns they give the paper's 7.31 to 11.45 dB.
    "fringes-speckle": partial(_sample_fringes, dncnn_paper.add_speckle_noise, (8.7, 12.4)),
    "fringes-speckle-wide": partial(_sample_fringes, dncnn_paper.add_speckle_noise, (2.5, 14)),
    "gamma": _any_gamma,
    "gamma-aperture": partial(_sample_mixture, {_unit_gamma: 0.6, _sample_aperture_noise: 0.4}),
    "gamma-aperture-measured": partial(
        _sample_mixture,
        {
            _any_gamma: 0.25,
            _unit_gamma: 0.1,
            _sample_aperture_noise: 0.15,
            _sample_measurement: 0.5,
        },
    ),
}
