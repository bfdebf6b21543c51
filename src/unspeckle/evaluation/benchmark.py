"""Error and speed of the shipped networks and the classical filters, on simulated scenes."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from unspeckle.denoising.methods import denoise
from unspeckle.denoising.wft import (
    DEFAULT_THRESHOLD,
    DEFAULT_WINDOW,
    apply_windowed_fourier_filter,
)
from unspeckle.evaluation.scoring import Scores, average_scores
from unspeckle.metrics import phase_error
from unspeckle.models.runtime import ModelFile
from unspeckle.simulation.kinds import KINDS
from unspeckle.simulation.scenes import Scene, check_scene, simulate_indexed_scene

SUITES = [kind for kind in KINDS if not kind.startswith("mixed")]
# A tuned filter uses, for each scene, the entry of its grid with the lowest error.
_WFT_GRID = [
    {"window": window, "threshold": threshold}
    for window, threshold in product((3, 5, 7, 10, 15, 22, 33), (1.5, 2.4, 3.46, 5, 8, 13))
]
_SCAF_GRID = [{"passes": passes} for passes in (1, 2, 5, 10, 20, 50, 120)]
_TIMING_ROUND_COUNT = 3


class BenchmarkResult(NamedTuple):
    """The result of `run_benchmark`."""

    errors: dict[str, Scores]  # mean RMS error in radians, by suite and method
    seconds: dict[str, float]  # run time for one map, by method


def run_benchmark(
    suites: Sequence[str],
    *,
    scene_count: int,
    size: int,
    timed_size: int,
    seed: int,
    time_direct_wft: bool = False,
    model: ModelFile = None,
    track_progress: Callable[[Sequence[str]], Iterable[str]] = iter,
) -> BenchmarkResult:
    """Measure the error and the run time of the networks, WFT2F and SCAF.

    Args:
        suites: Kinds of scene, from `SUITES`.
        scene_count: The number of scenes in each suite.
        size: Their side in pixels.
        timed_size: The side of the timed map, in pixels.
        seed: The seed of the scenes.
        time_direct_wft: Also time, once, WFT2F with a window at every pixel.
        model: A file that replaces the shipped default network.
        track_progress: Wraps the iteration over `suites`, for a progress bar.
    """
    shape = (size, size)
    for suite in suites:
        check_scene(shape, suite)
    seconds = _time_methods(timed_size, time_direct_wft, model)
    errors = {}
    for suite in track_progress(suites):
        scenes = (simulate_indexed_scene(shape, suite, seed, index) for index in range(scene_count))
        errors[suite] = average_scores([_score_scene(scene, suite, model) for scene in scenes])
    return BenchmarkResult(errors, seconds)


def time_interleaved(
    functions: dict[str, Callable[[], object]], round_count: int
) -> dict[str, float]:
    """Call all `functions` in each of `round_count` rounds; return each one's minimum seconds."""
    minimum_seconds = dict.fromkeys(functions, math.inf)
    for _, (name, function) in product(range(round_count), functions.items()):
        start_time = time.perf_counter()
        function()
        minimum_seconds[name] = min(minimum_seconds[name], time.perf_counter() - start_time)
    return minimum_seconds


def _score_scene(scene: Scene, suite: str, model: ModelFile) -> Scores:
    scored = scene.defects if suite == "defects" else scene.scored

    def compute_error(method: str, **options: Any) -> float:
        return phase_error(denoise(scene.phase, method=method, **options), scene.truth, mask=scored)

    return {
        "raw": phase_error(scene.phase, scene.truth, mask=scored),
        "default": compute_error("default", model=model),
        "fast": compute_error("fast"),
        "WFT2F": compute_error("wft"),
        "WFT2F tuned": min(compute_error("wft", **options) for options in _WFT_GRID),
        "SCAF": compute_error("scaf"),
        "SCAF tuned": min(compute_error("scaf", **options) for options in _SCAF_GRID),
    }


def _time_methods(size: int, time_direct_wft: bool, model: ModelFile) -> dict[str, float]:
    phase = simulate_indexed_scene((size, size), "holography", 0, 0).phase
    seconds = time_interleaved(
        {
            "default": partial(denoise, phase, model=model),
            "fast": partial(denoise, phase, method="fast"),
            "WFT2F": partial(denoise, phase, method="wft"),
            "SCAF": partial(denoise, phase, method="scaf"),
        },
        _TIMING_ROUND_COUNT,
    )
    if time_direct_wft:
        run_direct_wft = partial(
            apply_windowed_fourier_filter,
            phase,
            np.ones_like(phase),
            window=DEFAULT_WINDOW,
            threshold=DEFAULT_THRESHOLD,
            hop=1,
            hop_count=6 * DEFAULT_WINDOW,
        )
        seconds |= time_interleaved({"WFT2F direct": run_direct_wft}, 1)
    return seconds
