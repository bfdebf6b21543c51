"""Scoring de-noisers on maps whose noise-free phase is known."""

import pkgutil
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from unspeckle import metrics
from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import InputError, InputTypeError
from unspeckle.core.phase import find_valid_pixels, validate_phase, wrap_phase
from unspeckle.denoising.methods import build_filter, denoise

type Denoiser = Callable[[FloatArray], ArrayLike]
type Scores = dict[str, float]

METRICS = {
    "phase_error": metrics.phase_error,
    "peak_to_valley": metrics.peak_to_valley,
    "q_index": metrics.q_index,
    "psnr": metrics.psnr,
    "ssim": metrics.ssim,
    "rmse": metrics.rmse,
    "cosine_snr": metrics.cosine_snr,
}


class Pair(NamedTuple):
    """A noisy map and its noise-free phase."""

    noisy: ArrayLike
    truth: ArrayLike
    scored: ArrayLike | None = None  # True for the pixels to score; not given to the de-noiser


def evaluate(
    method: str | Denoiser, pairs: Iterable[Sequence[ArrayLike | None]], **options: Any
) -> list[Scores]:
    """Score a de-noiser on each of several maps.

    Args:
        method: The name of a method of `denoise`, a function, or "module:function". A function
            gets its own float32 map of wrapped radians, with NaN for no data, and returns radians.
        pairs: Each is (noisy, truth) or (noisy, truth, scored), all [row, column]. `noisy` is
            wrapped radians, `truth` is radians, wrapped or not, and `scored` is True for the pixels
            to score.
        **options: Keyword arguments of the method.

    Returns:
        For each pair, the measures of `unspeckle.metrics` by name, and the run time as `seconds`.

    >>> truth = np.zeros((40, 40))
    >>> evaluate(lambda noisy: noisy / 2, [(truth + 0.5, truth)])[0]["phase_error"]
    0.25
    """
    denoiser = build_denoiser(method, **options)
    return [score_denoiser(denoiser, Pair(*pair)) for pair in pairs]  # type: ignore[arg-type]


def build_denoiser(method: str | Denoiser, **options: Any) -> Denoiser:
    """Bind `options` to `method`, which has one of the forms that `evaluate` accepts."""
    if callable(method):
        return partial(method, **options)
    if ":" not in method:
        build_filter(method, **options)  # validates the options, and loads a model before timing
        return partial(denoise, method=method, **options)
    try:
        function = pkgutil.resolve_name(method)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load the function {method}: {error}") from error
    if not callable(function):
        raise InputTypeError(f"{method} is a {type(function).__name__}, not a function")
    return partial(function, **options)


def score_denoiser(denoiser: Denoiser, pair: Pair) -> Scores:
    """Run `denoiser` on `pair`, and compute every metric, the method error and the run time."""
    phase_map = validate_phase(pair.noisy)
    noisy = np.where(phase_map.valid, phase_map.to_radians(), np.nan)
    if np.shape(pair.truth) != noisy.shape:
        raise InputError(
            f"truth must have the shape of the noisy map, {noisy.shape}, got {np.shape(pair.truth)}"
        )
    scored = find_valid_pixels(pair.truth, pair.scored, "truth") & phase_map.valid

    def denoise_and_validate(phase: FloatArray) -> ArrayLike:
        result = denoiser(phase)
        if np.shape(result) != scored.shape:
            raise InputError(f"the method must return shape {scored.shape}, got {np.shape(result)}")
        # A method that omits the noisiest pixels would improve every score.
        returned = find_valid_pixels(result, None, "the method's result")
        if missing_count := np.count_nonzero(scored & ~returned):
            raise InputError(f"the method returned no value for {missing_count} scored pixels")
        return result

    start_time = time.perf_counter()
    estimate = denoise_and_validate(noisy)
    seconds = time.perf_counter() - start_time
    # The de-noiser gets the whole truth, as it got the whole noisy map.
    method_error = metrics.method_error(
        lambda truth: np.ma.masked_array(denoise_and_validate(truth), ~scored),
        pair.truth,
        mask=phase_map.valid,
    )
    scores = compute_scores(estimate, pair.truth, scored)
    return scores | {"method_error": method_error, "seconds": seconds}


def compute_scores(estimate: ArrayLike, truth: ArrayLike, mask: ArrayLike | None = None) -> Scores:
    """Compute each of `METRICS` and the residue count, with the arguments of `phase_error`."""
    scores = {name: metric(estimate, truth, mask=mask) for name, metric in METRICS.items()}
    values = np.ma.getdata(estimate)
    wrapped = values if np.iscomplexobj(values) else wrap_phase(values.astype(float))
    return scores | {"residue_count": metrics.residue_count(wrapped, mask=mask)}


def average_scores(rows: Sequence[Scores]) -> Scores:
    """Compute the mean of each score over `rows`, which all have the same keys."""
    return {name: fmean(row[name] for row in rows) for name in rows[0]}
