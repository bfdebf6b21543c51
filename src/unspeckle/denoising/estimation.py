"""The de-noised phase with its uncertainty and its validity."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.jumps import RADIANS_REMEDY, check_radians
from unspeckle.core.phase import PhaseMap, validate_phase, wrap_phase
from unspeckle.denoising.bandwidth import account_for_passed_noise
from unspeckle.denoising.default import TiledNetwork, build_tiled_network, check_output
from unspeckle.denoising.dropouts import exclude_dropouts
from unspeckle.denoising.evidence import estimate_coherence
from unspeckle.denoising.fast import load_fast_network
from unspeckle.denoising.fill import estimate_quantisation_step, exclude_filled_areas
from unspeckle.denoising.methods import build_filter
from unspeckle.denoising.noise import MIN_QUIET_COHERENCE, account_for_remaining_noise
from unspeckle.denoising.pyramid import BLOCK_SIZE
from unspeckle.denoising.residual import account_for_faint_structure
from unspeckle.denoising.tiling import iterate_tiles, run_tiled, select_halo
from unspeckle.models.runtime import ModelFile, assign_model_file, has_model, load_model

UNIFORM_SIGMA = math.pi / math.sqrt(3)  # the standard deviation of a uniformly distributed phase
MIN_SPECULAR_COHERENCE = 0.99  # that of a noise of 0.18 rad; speckle rarely reaches it


class Estimate(NamedTuple):
    """The result of `estimate`: maps of the input's shape, NaN or False where it has no data.

    Attributes:
        phase: Wrapped radians; NaN where `valid` is False.
        sigma: The standard uncertainty of `phase` in radians; 1.81 where `valid` is False.
            NaN at all valid pixels if the map has no measurable noise, as when it is de-noised.
        coherence: The coherence of the two speckle fields over about 20 pixels, from 0 to 1.
        valid: False in pure noise, in areas filled with a constant, and where the fringes
            cannot be followed.
    """

    phase: FloatArray
    sigma: FloatArray
    coherence: FloatArray
    valid: BoolArray


def estimate(
    phase: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    method: str = "default",
    model: ModelFile = None,
    device: str = "cpu",
) -> Estimate:
    """De-noise a map, find the object in it, and compute the uncertainty.

    Args:
        phase: Wrapped radians or a complex field with shape [rows, columns], as for `denoise`.
            Radians that look like a blurred phase map or like cosine fringes are refused.
        mask: True where the data is valid, with the same shape. Pure noise needs no mask.
        method: As for `denoise`. For a method with no uncertainty of its own the default network
            also runs, and the difference between the two results is added to `sigma`.
        model: A file from `unspeckle train`, of the default network or of `method`.
        device: "cpu" or "cuda".

    >>> noisy = np.random.default_rng(0).normal(1.0, 0.4, (128, 128))
    >>> result = estimate(noisy)
    >>> bool(result.valid.all() and np.abs(result.phase - 1.0).mean() < 0.02)
    True
    """
    source = validate_phase(phase, mask)
    if source.values.dtype.kind == "f":
        check_radians(source.values, source.valid, "phase", RADIANS_REMEDY)
    return estimate_map(source, method, model, device)


def estimate_map(source: PhaseMap, method: str, model: ModelFile, device: str) -> Estimate:
    """As `estimate`, for a `source` that is known to be phase."""
    default_model, method_model = assign_model_file(method, model)
    network = load_fast_network(method_model, device) if method == "fast" else None
    if network is None or "sigma" not in network.model.output_names or default_model is not None:
        network = build_tiled_network(load_model("default", default_model, device))
    clean, sigma, coherence, valid = _run_checked_network(network, exclude_filled_areas(source))
    if method != network.model.network:
        options = {"model": method_model, "device": device} if has_model(method) else {}
        other = run_tiled(build_filter(method, **options), source)
        sigma = np.hypot(sigma, wrap_phase(other - clean))
        clean = other
    if not valid.all():
        clean[~valid] = np.nan
        sigma[~valid] = UNIFORM_SIGMA
        sigma[~source.valid] = np.nan
        coherence[~source.valid] = np.nan
    return Estimate(clean, sigma, coherence, valid)


def _run_checked_network(network: TiledNetwork, source: PhaseMap) -> Estimate:
    """Assemble the tiles' results; `phase` and `sigma` are arbitrary at the invalid pixels."""
    shape = source.valid.shape
    maps = [np.zeros(shape, dtype) for dtype in (np.float32, np.float32, np.float32, bool)]
    residual = None
    halo = select_halo(source, network.halo, network.min_halo)
    for tile in iterate_tiles(source, halo, network.model.stride, network.tile):
        output = check_output(tile.phase, tile.weight, *network.run(tile.phase, tile.weight))
        coherence = estimate_coherence(output.residual)
        sigma = account_for_passed_noise(output.residual, tile.weight, output.sigma, output.valid)
        if coherence[::BLOCK_SIZE, ::BLOCK_SIZE].max() > MIN_QUIET_COHERENCE:
            residual = np.full(shape, UNIFORM_SIGMA, np.float32) if residual is None else residual
            residual[tile.target] = output.residual.values[tile.interior]
            if np.median(coherence[::16, ::16]) > MIN_SPECULAR_COHERENCE:
                sigma = account_for_faint_structure(output.residual, sigma)
        valid = exclude_dropouts(output.residual, output.valid)
        tile_maps = [wrap_phase(output.phase), sigma, coherence, valid]
        if tile.phase[tile.interior].shape == shape:
            maps = list(map(np.ascontiguousarray, tile_maps))
        else:
            for target, values in zip(maps, tile_maps, strict=True):
                target[tile.target] = values[tile.interior]
    clean, sigma, coherence, valid = maps
    if not source.valid.all():
        coherence *= source.valid
    if residual is not None:
        step = estimate_quantisation_step(source)
        sigma = account_for_remaining_noise(clean, sigma, valid, residual, step, source.values)
    return Estimate(clean, sigma, coherence, valid)
