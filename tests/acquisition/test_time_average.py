"""Bessel fringes, against J0 of a known amplitude."""

import numpy as np
import pytest
from scipy.special import j0

from unspeckle import measure
from unspeckle.acquisition.states import has_bessel_fringes
from unspeckle.core.exceptions import AmbiguousInputError
from unspeckle.simulation.recordings import off_axis
from unspeckle.simulation.speckle import Pupil, simulate_speckle_pair
from unspeckle.simulation.time_average import (
    simulate_time_average_fields,
    simulate_time_average_frames,
)

WAVELENGTH = 532e-9
PHASE_PER_METRE = 4 * np.pi / WAVELENGTH
Y, X = np.mgrid[0:1:160j, 0:1:200j]
MODES = {
    "fundamental": np.sin(np.pi * X) * np.sin(np.pi * Y),
    "nodal line": np.sin(2 * np.pi * X) * np.sin(np.pi * Y),
    "cantilever": X**2,
    "free plate": (2 * X - 1) * (2 * Y - 1),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_amplitude(result, amplitude, max_error=10e-9):
    error = result.vibration_amplitude.values - abs(amplitude)
    assert result.valid.mean() > 0.97
    assert np.sqrt(np.nanmean(error**2)) < max_error
    assert np.mean(abs(error) < 2 * result.vibration_amplitude_sigma.values) > 0.8


@pytest.mark.parametrize(
    ("mode", "peak"),
    [*((mode, 450e-9) for mode in MODES), ("fundamental", 60e-9), ("fundamental", 900e-9)],
)
def test_the_amplitude_is_measured_within_ten_nanometres(mode, peak, rng):
    frames = simulate_time_average_frames(PHASE_PER_METRE * peak * MODES[mode], rng)
    result = measure(*frames, input="time-average", wavelength=WAVELENGTH)
    assert_amplitude(result, peak * MODES[mode])
    assert "displacement" not in result


def test_drift_exposure_and_oblique_light_do_not_matter(rng):
    amplitude = 450e-9 * MODES["fundamental"]
    depth = 2 * np.pi / WAVELENGTH * (1 + np.cos(0.5)) * amplitude
    still, vibrating = simulate_time_average_frames(depth, rng, drift=2.5 + 1.5 * X)
    settings = {"input": "time-average", "wavelength": WAVELENGTH, "illumination": 0.5}
    result = measure(still, 0.7 * vibrating, **settings)
    assert_amplitude(result, amplitude)
    assert np.nanmean(abs(result.modulation_ratio - j0(depth))) < 0.06


def test_holograms_of_a_part_in_a_dark_background_are_measured(rng):
    radius = np.hypot(2.5 * X - 1.25, 2 * Y - 1) / 0.9
    amplitude = 300e-9 * np.clip(1 - radius**2, 0, 1) ** 2
    fields = simulate_time_average_fields(PHASE_PER_METRE * amplitude, rng, grain=7)
    holograms = off_axis(fields * (radius < 1), (-0.33, -0.33), rng)
    result = measure(*holograms, input="time-average", wavelength=WAVELENGTH)
    assert not result.valid.values[radius > 1.2].any()
    error = (result.vibration_amplitude.values - amplitude)[radius < 0.95]
    assert np.isfinite(error).mean() > 0.97
    assert np.sqrt(np.nanmean(error**2)) < 10e-9


@pytest.mark.parametrize("peak", [90e-9, 200e-9, 450e-9, 900e-9])
@pytest.mark.parametrize("mode", ["fundamental", "cantilever"])
def test_bessel_fringes_are_not_taken_for_a_static_displacement(mode, peak, rng):
    frames = simulate_time_average_frames(PHASE_PER_METRE * peak * MODES[mode], rng, drift=0.7)
    with pytest.raises(AmbiguousInputError, match="time-average"):
        measure(*frames, wavelength=WAVELENGTH)


@pytest.mark.parametrize("grain", [2.5, 6, 12])
@pytest.mark.parametrize("coherence", [0.5, 0.85])
def test_decorrelation_under_a_small_load_is_not_taken_for_bessel_fringes(grain, coherence, rng):
    for _ in range(5):
        change = rng.uniform(0, 1) * MODES["fundamental"][:128, :128]
        before, after = simulate_speckle_pair(change, Pupil((grain, grain)), coherence, rng)
        assert not has_bessel_fringes(before, after, 1, None)


def test_recordings_that_give_no_amplitude_are_rejected(rng):
    settings = {"input": "time-average", "wavelength": WAVELENGTH}
    frames = simulate_time_average_frames(3 + 5 * X, rng)
    with pytest.raises(ValueError, match="nodal line or a clamp"):
        measure(*frames, **settings)
    with pytest.raises(ValueError, match="remove_tilt does not apply"):
        measure(*frames, remove_tilt=True, **settings)
    with pytest.raises(ValueError, match="needs two states"):
        measure(frames[0], **settings)
    static = simulate_time_average_frames(0 * X, rng, drift=25 * MODES["fundamental"])
    with pytest.raises(ValueError, match="static"):
        measure(*static, **settings)
