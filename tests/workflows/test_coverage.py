"""The promise of the uncertainty, from camera frames to every variable of a result.

UNSPECKLE_DRAW_COUNT sets the number of experiments of each set-up; --log-cli-level=INFO shows the
coverages.
"""

import logging
import os
from collections import defaultdict

import numpy as np
import pytest

from tests.workflows.experiments import SETUPS, WAVELENGTH, draw_experiment
from unspeckle import displacement, measure

DRAW_COUNT = int(os.environ.get("UNSPECKLE_DRAW_COUNT", 10))
LOGGER = logging.getLogger(__name__)
PERIODS = {"phase": 2 * np.pi, "principal_angle": np.pi}
pytestmark = pytest.mark.filterwarnings("ignore::unspeckle.SeparateRegionsWarning")


def compute_normalised_errors(experiment):
    """Return |error| / sigma at the valid pixels, for each variable that has an uncertainty."""
    result = measure(
        experiment.before, experiment.after, mask=experiment.mask, **experiment.settings
    )
    names = {name.removesuffix("_sigma") for name in result if name.endswith("_sigma")}
    assert names | {"phase"} == set(experiment.truth)
    if "offset" in result.attrs:
        return _normalise(result, remove_cycles(result, experiment))
    return _normalise(result, experiment.truth)


def remove_cycles(result, experiment):
    """Return the truth with the whole cycles that a relative result has as its offset."""
    difference = result.unwrapped.to_numpy() - experiment.truth["unwrapped"]
    offset = 2 * np.pi * np.rint(np.nanmedian(difference, (-2, -1), keepdims=True) / (2 * np.pi))
    illumination = experiment.settings["illumination"]
    motion = displacement(offset, wavelength=WAVELENGTH, illumination=illumination)
    offsets = {"unwrapped": offset, "displacement": motion}
    offsets |= {f"displacement_{axis}": x for axis, x in zip("xyz", motion, strict=False)}
    return {name: values + offsets.get(name, 0) for name, values in experiment.truth.items()}


def _normalise(result, truth):
    errors = {}
    for name, expected in truth.items():
        error = result[name].to_numpy() - expected
        if period := PERIODS.get(name):
            error = (error + period / 2) % period - period / 2
        sigma = result["sigma" if name == "phase" else f"{name}_sigma"].to_numpy()
        errors[name] = abs(error / sigma)[np.isfinite(error)]
    assert result.valid.mean() > 0.7
    return errors


def estimate_fraction(draws, limit):
    """Return the fraction of errors within `limit` sigma, and its standard error.

    The errors of one draw are correlated, so the draws are the independent samples.
    """
    fractions = [np.mean(errors <= limit) for errors in draws]
    return np.mean(fractions), np.std(fractions, ddof=1) / np.sqrt(len(fractions))


def test_two_sigma_covers_the_errors_of_every_variable():
    draws = defaultdict(list)
    for seed in range(DRAW_COUNT):
        for index, setup in enumerate(SETUPS):
            experiment = draw_experiment(np.random.default_rng([seed, index]), setup)
            for name, errors in compute_normalised_errors(experiment).items():
                draws[name].append(errors)
    estimates = {
        name: (*estimate_fraction(errors, 2), *estimate_fraction(errors, 6))
        for name, errors in draws.items()
    }
    for name, (coverage, error, six_sigma_coverage, _) in estimates.items():
        LOGGER.info(
            "%s: %.3f ± %.3f, beyond 6σ %.5f", name, coverage, error, 1 - six_sigma_coverage
        )
    for name, (coverage, error, six_sigma_coverage, six_sigma_error) in estimates.items():
        # The bounds allow for the sampling error, which is at least that of one failed draw.
        margin = 3.5 * max(error, 0.05 / len(draws[name]))
        assert 0.90 - margin <= coverage <= 0.98 + margin, name
        assert 1 - six_sigma_coverage < 0.001 + 3.5 * six_sigma_error, name
    mean_coverage = np.mean([coverage for coverage, *_ in estimates.values()])
    assert 0.90 <= mean_coverage <= 0.98
