"""Measuring an instrument's speckle without a truth, and simulating it."""

import numpy as np
import pytest

from unspeckle.core.phase import wrap_phase
from unspeckle.simulation.camera import apply_instrument_filter
from unspeckle.simulation.instrument import Speckle
from unspeckle.simulation.scenes import simulate_scene
from unspeckle.simulation.speckle import Pupil, observe
from unspeckle.training.speckle_statistics import measure_speckle

Y, X = np.mgrid[-200:200, -200:200]
BULGE = 5 * np.exp(-(X**2 + Y**2) / 20000)


def simulate_field(grain, angle=0.0, coherence=0.8):
    return observe(BULGE, np.random.default_rng(0), pupil=Pupil(grain, angle), coherence=coherence)


@pytest.mark.parametrize(("grain", "coherence"), [(2.5, 0.95), (5, 0.6), (20, 0.85)])
def test_grain_and_coherence_are_measured_through_the_fringes(grain, coherence):
    measured = measure_speckle(np.angle(simulate_field((grain, grain), 0, coherence)))
    assert (measured.grain_down, measured.grain_across) == pytest.approx((grain, grain), rel=0.2)
    assert (measured.low_coherence + measured.high_coherence) / 2 == pytest.approx(
        coherence, abs=0.05
    )
    assert measured.smoothing == 0


@pytest.mark.parametrize("angle", [0, 0.6, -1.1])
def test_a_long_grain_keeps_its_direction_and_noise_around_the_part_is_left_out(angle):
    background = np.random.default_rng(1).uniform(-np.pi, np.pi, X.shape)
    measured = measure_speckle(
        np.where(X < 100, np.angle(simulate_field((10, 3), angle)), background)
    )
    assert (measured.grain_down, measured.grain_across) == pytest.approx((10, 3), rel=0.2)
    assert measured.turn == pytest.approx(angle, abs=0.1)


@pytest.mark.parametrize("width", [1.5, 4])
def test_an_instruments_own_filter_is_distinguished_from_coarse_speckle(width):
    measured = measure_speckle(np.angle(apply_instrument_filter(simulate_field((2, 2)), width)))
    assert measured.smoothing == pytest.approx(width, rel=0.2)


def test_scenes_like_a_measurement_have_its_speckle():
    like = Speckle(12, 4, 0.5, 0.8, 0.85)
    scenes = (
        simulate_scene((300, 300), np.random.default_rng(n), "holography", like) for n in range(3)
    )
    measured = [measure_speckle(scene.phase) for scene in scenes]
    assert np.median([x.grain_down for x in measured]) == pytest.approx(12, rel=0.25)
    assert np.median([x.turn for x in measured]) == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        (wrap_phase(BULGE), "no noise"),
        (np.random.default_rng(0).uniform(-np.pi, np.pi, X.shape), "too little of an object"),
        (np.zeros((20, 20)), "too little of an object"),
    ],
)
def test_a_map_that_tells_nothing_of_the_speckle_is_refused(phase, message):
    with pytest.raises(ValueError, match=message):
        measure_speckle(phase)
