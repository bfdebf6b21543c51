import numpy as np
import pytest
from scipy import special

from unspeckle.core.phase import wrap_phase
from unspeckle.simulation import surfaces
from unspeckle.simulation.camera import Camera, apply_instrument_filter
from unspeckle.simulation.scenes import KINDS, simulate_indexed_scene
from unspeckle.simulation.speckle import Pupil, observe, simulate_speckle_pair

FLAT = np.zeros((512, 512), np.float32)


def compute_density(error, coherence):
    beta = coherence * np.cos(error)
    shape = beta * np.arcsin(beta) + np.pi * beta / 2 + np.sqrt(1 - beta**2)
    return (1 - coherence**2) / (2 * np.pi) * (1 - beta**2) ** -1.5 * shape


def compute_correlation(a, b):
    return abs(np.mean(a * b.conj())) / np.sqrt(np.mean(abs(a) ** 2) * np.mean(abs(b) ** 2))


@pytest.mark.parametrize("technique", ["holography", "espi"])
@pytest.mark.parametrize(("coherence", "sigma"), [(0.81, 0.898), (0.9, 0.692), (0.99, 0.263)])
def test_noise_follows_the_closed_form(technique, coherence, sigma):
    camera = Camera(2000, 0, 65535) if technique == "espi" else None
    rng = np.random.default_rng(0)
    field = observe(
        FLAT + 1, rng, technique=technique, pupil=Pupil((2, 2)), coherence=coherence, camera=camera
    )
    error = wrap_phase(np.angle(field) - 1).ravel()
    assert error.std() == pytest.approx(sigma, rel=0.015)
    edges = np.linspace(-np.pi, np.pi, 2001)
    expected = np.cumsum(compute_density((edges[1:] + edges[:-1]) / 2, coherence)) * np.diff(edges)
    actual = np.cumsum(np.histogram(error, edges)[0]) / error.size
    assert abs(actual - expected).max() < 0.005


def test_shearography_noise_is_that_of_two_independent_speckle_pairs():
    coherence = 0.9
    field = observe(FLAT + 1, np.random.default_rng(0), technique="shearography", coherence=0.9)
    one_pair = np.pi / 4 * coherence * special.hyp2f1(0.5, 0.5, 2, coherence**2)
    mean = np.mean(field / abs(field))
    assert abs(mean) == pytest.approx(one_pair**2, rel=0.01)
    assert np.angle(mean) == pytest.approx(1, abs=0.01)


def test_grains_have_the_airy_correlation_of_their_pupil():
    field, _ = simulate_speckle_pair(FLAT, Pupil((4, 10)), 1.0, np.random.default_rng(0))
    for grain, lines in ((4, field), (10, field.T)):
        argument = 2 * np.pi * 2 / grain
        airy = abs(2 * special.j1(argument) / argument)
        assert compute_correlation(lines[2:], lines[:-2]) == pytest.approx(airy, abs=0.015)
    assert np.mean(abs(field) ** 2) == pytest.approx(1, rel=0.03)


def test_a_tilt_decorrelates_by_the_overlap_of_the_shifted_pupils():
    tilt = FLAT + 0.8 * np.arange(512, dtype=np.float32)
    grain = 4
    before, after = simulate_speckle_pair(
        tilt, Pupil((grain, grain)), 1.0, np.random.default_rng(0)
    )
    shift = 0.8 / (2 * np.pi) * grain / 2
    overlap = 2 / np.pi * (np.arccos(shift) - shift * np.sqrt(1 - shift**2))
    assert compute_correlation(after, before * np.exp(1j * tilt)) == pytest.approx(
        overlap, abs=0.01
    )


def test_coherence_can_vary_over_the_field():
    coherence = np.where(np.arange(512) < 256, 0.5, 0.95).astype(np.float32) + FLAT
    before, after = simulate_speckle_pair(FLAT, Pupil(), coherence, np.random.default_rng(0))
    assert compute_correlation(before[:, :250], after[:, :250]) == pytest.approx(0.5, abs=0.01)
    assert compute_correlation(before[:, 262:], after[:, 262:]) == pytest.approx(0.95, abs=0.01)


def test_the_camera_adds_noise_rounds_and_saturates():
    camera = Camera(exposure=30, noise=2)
    rng = np.random.default_rng(0)
    frame = camera.expose_frame(FLAT + 3, rng)
    assert frame.mean() == pytest.approx(90, abs=0.02)
    assert frame.var() == pytest.approx(4 + 1 / 12, rel=0.01)
    assert (camera.expose_frame(FLAT + 20, rng) == 255).all()


def test_instrument_smoothing_averages_white_noise_over_its_window():
    noise = np.random.default_rng(0).normal(0, 0.1, FLAT.shape)
    smoothed = np.angle(apply_instrument_filter(np.exp(1j * noise), 3, passes=2))
    assert smoothed.std() == pytest.approx(0.1 / (2 * np.sqrt(np.pi) * 3), rel=0.06)


def test_a_gaussian_field_has_the_slope_that_its_length_implies():
    field = surfaces.sample_gaussian_field((900, 900), 8, np.random.default_rng(0))
    assert field.std() == pytest.approx(1, rel=0.06)
    assert np.diff(field).std() / field.std() == pytest.approx(1 / (8 * np.sqrt(2)), rel=0.04)


def test_roughness_grows_as_a_power_of_distance():
    surface = surfaces.sample_roughness((800, 800), 1.5, np.random.default_rng(0))
    near, far = (np.std(surface[lag:] - surface[:-lag]) for lag in (4, 16))
    assert np.log(far / near) / np.log(4) == pytest.approx(0.5, abs=0.06)


def test_a_butterfly_peaks_one_width_along_the_shear():
    defect, neighbourhood = surfaces.build_gaussian_defect((60, 80), (30, 40), 5, shear_angle=0)
    assert (defect[30, 45], defect[30, 35]) == pytest.approx((1, -1))
    assert neighbourhood.sum() == pytest.approx(np.pi * 15**2, rel=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_scenes_are_seeded_and_agree_with_their_truth(kind):
    scenes = [simulate_indexed_scene((160, 200), kind, 5, index) for index in range(6)]
    again = simulate_indexed_scene((160, 200), kind, 5, 0)
    np.testing.assert_array_equal(again.phase, scenes[0].phase)
    assert not np.array_equal(scenes[0].truth, scenes[1].truth)
    errors = np.concatenate([(s.phase - s.truth)[s.scored] for s in scenes])
    assert np.mean(np.cos(errors)) > (0.05 if "faint" in kind else 0.2)
    assert abs(np.mean(np.sin(errors))) < 0.02
    assert all(s.phase.dtype == np.float32 and np.nanmax(abs(s.phase)) < 3.1416 for s in scenes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rng: observe(FLAT, rng, coherence=1.2), "between 0 and 1"),
        (lambda rng: observe(FLAT, rng, technique="moire"), "technique must be"),
        (lambda rng: Pupil((0, 2)), "grain must be"),
        (lambda rng: simulate_indexed_scene((8, 64), "mixed", 0, 0), "16 to 8192"),
        (lambda rng: simulate_indexed_scene((64, 64), "foggy", 0, 0), "kind must be"),
    ],
)
def test_impossible_settings_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.random.default_rng(0))
