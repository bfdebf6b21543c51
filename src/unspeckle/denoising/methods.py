"""The registry of de-noising methods, and the function that runs them."""

import inspect
from functools import partial
from importlib import import_module

from numpy.typing import ArrayLike

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import InputError, InputTypeError
from unspeckle.core.jumps import check_radians
from unspeckle.core.lazy import apply_to_batches, is_labelled_or_lazy
from unspeckle.core.phase import PhaseMap, validate_phase
from unspeckle.denoising.tiling import Filter, run_tiled, run_tiled_batch

# Each module has a function `build_filter`, which converts the method's options to a Filter.
METHODS = {
    "default": "unspeckle.denoising.default",
    "fast": "unspeckle.denoising.fast",
    "wft": "unspeckle.denoising.wft",
    "scaf": "unspeckle.denoising.scaf",
    "sdcnn": "unspeckle.denoising.sdcnn",
    "dncnn": "unspeckle.denoising.dncnn",
    "obnlm": "unspeckle.denoising.obnlm",
    "dtdwt": "unspeckle.denoising.dtdwt",
    "bm3d": "unspeckle.denoising.bm3d",
}


def denoise(
    phase: ArrayLike, *, mask: ArrayLike | None = None, method: str = "default", **options: object
) -> FloatArray:
    """Remove the speckle noise from a wrapped phase map.

    Args:
        phase: A 2-D map of wrapped radians, in -π..π or 0..2π. Or a complex field, whose amplitude
            then tells how reliable each pixel is. NaN, infinity, zero amplitude and the masked
            pixels of a masked array are no data. An xarray or Dask array may hold any number of
            maps on its last two axes, and comes back in the same form; a lazy one stays lazy.
        mask: True where the data is valid, with shape [rows, columns].
        method: "default" is the trained network, which needs no settings, and "fast" a small one
            for live use. "wft" is the windowed Fourier filter and "scaf" the sine/cosine average
            filter. "sdcnn" and "dncnn" are the two published networks, and "obnlm", "dtdwt" and
            "bm3d" their comparators; these five use the phase alone.
        **options: For the networks, `model`: a file from `unspeckle train`, and `device`: "cpu" or
            "cuda". For "wft", `window` (σ in pixels, 10) and `threshold` (3.46). For "scaf",
            `passes` (20). For "sdcnn", `noise_level`: the RMS noise in grey levels of the 8-bit
            sine and cosine, estimated by default. For "dncnn", `iterations` (3). For the
            comparators, `strength`: a factor on the estimated noise.

    Returns:
        A new float32 map of radians in [-π, π], NaN where there is no data. An area filled with a
        constant is returned unchanged, and so is an area of pure noise by "default" and "fast".

    >>> import numpy as np
    >>> noisy = np.random.default_rng(0).normal(1.0, 0.4, (128, 128))
    >>> bool(np.abs(denoise(noisy) - 1.0).mean() < 0.02)
    True
    """
    if is_labelled_or_lazy(phase):
        build_filter(method, **options)  # validate the options before the lazy computation
        return apply_to_batches(partial(_denoise_maps, mask, method, options), phase)
    source = validate_radians(phase, mask)
    return run_tiled(build_filter(method, **options), source)


def validate_radians(phase: ArrayLike, mask: ArrayLike | None) -> PhaseMap:
    """Validate the arguments of `denoise`, and reject a `phase` that wraps with another period."""
    source = validate_phase(phase, mask)
    if source.values.dtype.kind == "f":
        remedy = "multiply it by 2π / period"
        check_radians(source.values, source.valid, "phase", remedy, check_appearance=False)
    return source


def _denoise_maps(
    mask: ArrayLike | None, method: str, options: dict[str, object], maps: list[ArrayLike]
) -> list[FloatArray]:
    sources = [validate_radians(phase, mask) for phase in maps]
    return run_tiled_batch(build_filter(method, **options), sources)


def build_filter(method: str, **options: object) -> Filter:
    """Build the filter of `method` with its `options`; see `denoise` for both."""
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, got {method!r}")
    build = import_module(METHODS[method]).build_filter
    parameters = inspect.signature(build).parameters
    if unknown := [name for name in options if name not in parameters]:
        raise InputTypeError(
            f"method {method!r} has no option {unknown[0]!r}; it takes {', '.join(parameters)}"
        )
    phase_filter: Filter = build(**options)
    return phase_filter
