"""Optimising a classical filter's options, on scenes that are never scored."""

from collections.abc import Callable
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.evaluation.papers.study import QUICK_SIDE, Study, create_keyed_rng
from unspeckle.metrics import phase_error
from unspeckle.simulation import surfaces

type Options = dict[str, Any]  # keyword arguments of a method of `denoise`

INITIAL_OPTIONS: dict[str, Options] = {
    "wft": {"window": 10, "threshold": 3.46},
    "bm3d": {"strength": 2},
    "dtdwt": {"strength": 1.7},
    "obnlm": {"strength": 4},
}
_MAX_STEP_COUNT = 6  # steps of √2: a factor of 8 in each direction
_MIN_RELATIVE_GAIN = 0.003
_TUNING_SURFACES = ((90, 0.1), (55, 0.25))  # correlation length in pixels, slope in rad/pixel


def tune_options(
    study: Study,
    method: str,
    condition: tuple[object, ...],
    add_noise: Callable[[FloatArray, np.random.Generator], FloatArray],
    remove_noise: Callable[[FloatArray, str, Options], FloatArray],
) -> Options:
    """Find the options of `method` that minimise the phase error under one noise model.

    Args:
        study: Caches the result.
        method: A key of `INITIAL_OPTIONS`.
        condition: Identifies the noise model, for the cache and the seed.
        add_noise: Maps noise-free radians and a generator to noisy data.
        remove_noise: Maps that data, `method` and options to radians.
    """

    def search_options() -> Options:
        rng = create_keyed_rng("tuning", *condition)
        side = QUICK_SIDE if study.quick else 208
        truths = [
            surfaces.scale_to_slope(
                surfaces.sample_gaussian_field((side, side), length, rng), slope
            )
            for length, slope in _TUNING_SURFACES[: 1 if study.quick else None]
        ]
        noisy_inputs = [add_noise(truth, rng) for truth in truths]
        # Without two of its borders, a small scene has about a large one's fraction of border.
        interior = np.s_[:-24, :-24]

        def compute_error(options: Options) -> float:
            return fmean(
                phase_error(remove_noise(noisy, method, options)[interior], truth[interior])
                for noisy, truth in zip(noisy_inputs, truths, strict=True)
            )

        max_step_count = 1 if study.quick else _MAX_STEP_COUNT
        return minimise_error(compute_error, INITIAL_OPTIONS[method], max_step_count)

    return study.compute_cached(("tuned", method, *condition), search_options)


def minimise_error(
    compute_error: Callable[[Options], float], initial_options: Options, max_step_count: int
) -> Options:
    """Run coordinate descent, multiplying or dividing one option at a time by √2.

    Args:
        compute_error: The objective.
        initial_options: Positive numbers by name.
        max_step_count: The maximum number of steps of each option from its initial value.
    """

    def scale_options(steps: tuple[int, ...]) -> Options:
        return {
            name: value * 2 ** (step / 2)
            for (name, value), step in zip(initial_options.items(), steps, strict=True)
        }

    compute_error_at = cache(lambda steps: compute_error(scale_options(steps)))
    current = (0,) * len(initial_options)
    while True:
        neighbours = [
            (*current[:axis], current[axis] + direction, *current[axis + 1 :])
            for axis in range(len(current))
            for direction in (-1, 1)
            if abs(current[axis] + direction) <= max_step_count
        ]
        best = min(neighbours, key=compute_error_at)
        if compute_error_at(best) > compute_error_at(current) * (1 - _MIN_RELATIVE_GAIN):
            return scale_options(current)
        current = best
