"""Step errors and gain changes are corrected, and frames without them are left alone."""

import numpy as np
import pytest

from unspeckle import StepMismatchWarning, field_from_frames, measure, phase_from_frames
from unspeckle.acquisition.calibration import calibrate_steps
from unspeckle.metrics import phase_error
from unspeckle.simulation.recordings import stepped_frames
from unspeckle.simulation.sdcnn_paper import CARRE_STEPS, simulate_correlation_fringes

Y, X = np.mgrid[:128, :160]
BUMP = np.exp(-((X - 85) ** 2 + (Y - 60) ** 2) / 1300)
PHASE = 14 * BUMP + 0.1 * X
BEAM = np.exp(-((X - 80) ** 2 + (Y - 64) ** 2) / 9000)


def simulate_frames(phase, steps, gains, rng, illumination=BEAM, noise=1.0):
    fringes = 110 + 80 * np.cos(phase + np.reshape(steps, (-1, 1, 1)))
    frames = np.reshape(gains, (-1, 1, 1)) * illumination * fringes
    return frames + rng.normal(0, noise, frames.shape)


@pytest.mark.parametrize("count", [3, 4, 5, 8])
@pytest.mark.parametrize("seed", range(3))
def test_random_step_and_gain_errors_are_corrected(count, seed):
    rng = np.random.default_rng(seed)
    steps = 2 * np.pi / count * np.arange(count) + np.r_[0, rng.uniform(-0.2, 0.2, count - 1)]
    gains = rng.uniform(0.88, 1.12, count)
    frames = simulate_frames(PHASE, steps, gains, rng)
    noise_limit = phase_error(phase_from_frames(frames / gains[:, None, None], steps), PHASE)
    assert phase_error(phase_from_frames(frames), PHASE) < 1.25 * noise_limit


@pytest.mark.parametrize(("count", "degrees"), [(3, 90), (4, 60), (5, 90), (30, 45)])
def test_wrong_nominal_steps_are_replaced_with_a_warning(count, degrees):
    steps = np.radians(degrees) * np.arange(count)
    frames = simulate_frames(PHASE, steps, np.ones(count), np.random.default_rng(0), noise=0.5)
    with pytest.warns(StepMismatchWarning):
        assert phase_error(phase_from_frames(frames), PHASE) < 0.02


@pytest.mark.filterwarnings("ignore::unspeckle.StepMismatchWarning")
@pytest.mark.parametrize("count", [3, 4, 5])
def test_errors_are_corrected_in_little_more_than_one_fringe(count):
    rng = np.random.default_rng(count)
    steps = 2 * np.pi / count * np.arange(count) - 0.16 * (np.arange(count) % 2)
    frames = simulate_frames(7.5 * BUMP, steps, np.linspace(0.95, 1.05, count), rng, noise=0.2)
    assert phase_error(phase_from_frames(frames), 7.5 * BUMP) < 0.01


@pytest.mark.parametrize("visibility", [1, 1 - ((X - 50) ** 2 + (Y - 90) ** 2) / 7e4], ids=range(2))
@pytest.mark.parametrize("count", [3, 4])
def test_errors_that_part_of_a_fringe_cannot_correct_are_in_sigma(count, visibility):
    phase = 0.025 * X + 1
    steps = 2 * np.pi / count * np.arange(count) + np.array([0, 0.1, 0.15, -0.08])[:count]
    gains = np.array([1, 1.06, 0.95, 1])[:count, None, None]
    frames = gains * (110 + 80 * visibility * np.cos(phase + steps[:, None, None]))
    frames += np.random.default_rng(0).normal(0, 0.5, frames.shape)
    result = measure(frames, method="fast")
    error = np.angle(np.exp(1j * (result.phase.to_numpy() - phase)))
    assert np.sqrt(np.mean(error**2)) < 2 * np.sqrt(np.mean(result.sigma.to_numpy() ** 2)) < 0.5


@pytest.mark.parametrize("slope", [0.012, 0.03])
def test_errors_of_three_frames_that_an_uneven_visibility_hides_are_in_sigma(slope):
    phase = slope * X + 1
    steps = 2 * np.pi / 3 * np.arange(3) + np.array([0, 0.1, -0.08])
    modulation = 75 + 8 * np.sin(X / 25) * np.cos(Y / 30)
    frames = 110 + modulation * np.cos(phase + steps[:, None, None])
    result = measure(frames + np.random.default_rng(0).normal(0, 0.5, frames.shape), method="fast")
    error = np.angle(np.exp(1j * (result.phase.to_numpy() - phase)))
    assert np.mean(abs(error) < 2 * result.sigma.to_numpy()) > 0.9
    assert result.sigma.max() < 0.15


def test_a_visibility_that_varies_changes_no_step():
    steps = 2 * np.pi / 3 * np.arange(3)
    for phase in (2 * BUMP, 7 * BUMP, 0.05 * X):
        frames = 110 + (50 + 30 * BUMP) * np.cos(phase + steps[:, None, None])
        frames += np.random.default_rng(0).normal(0, 0.5, frames.shape)
        np.testing.assert_array_equal(calibrate_steps(frames, steps).steps, steps)


def test_carre_frames_are_corrected_for_gain():
    steps = np.array([-1.5, -0.5, 0.5, 1.5]) * 1.7
    frames = simulate_frames(PHASE, steps, [1, 1.08, 0.95, 1], np.random.default_rng(0))
    assert phase_error(phase_from_frames(frames, "carre"), PHASE) < 0.03


def test_the_steps_of_speckle_frames_are_estimated_once_and_stored():
    steps = np.radians([0, 90, 180])
    before, after = stepped_frames(PHASE / 3, np.random.default_rng(0), steps=steps)
    with pytest.warns(StepMismatchWarning):
        result = measure(before, after)
    np.testing.assert_allclose(result.attrs["steps"], steps, atol=0.12)
    assert phase_error(result.phase.values, measure(before, after, steps=steps).phase.values) < 0.02


@pytest.mark.parametrize("count", [3, 4, 6])
@pytest.mark.parametrize(
    "phase", [PHASE, 0 * BUMP, 3 * BUMP, 7 * BUMP, 13 * BEAM, 0.045 * X], ids=range(6)
)
def test_illumination_that_follows_the_phase_is_not_taken_for_an_error(count, phase):
    rng = np.random.default_rng(count)
    steps = 2 * np.pi / count * np.arange(count)
    for illumination in (BEAM, BUMP + 0.3, BUMP > 0.2, BEAM * rng.uniform(0.3, 1, X.shape)):
        frames = simulate_frames(phase, steps, np.ones(count), rng, illumination)
        calibration = calibrate_steps(frames, steps)
        np.testing.assert_allclose(calibration.steps, steps, atol=5e-3)
        np.testing.assert_allclose(calibration.gains, 1, atol=5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_speckle_is_not_taken_for_an_error(seed):
    rng = np.random.default_rng(seed)
    steps = np.array([0, 1.1, 2.9, 4.0])
    for technique in ("espi", "shearography"):
        frames = stepped_frames(PHASE, rng, steps=steps, technique=technique)[0]
        np.testing.assert_array_equal(calibrate_steps(frames, steps).steps, steps)
    frames = simulate_correlation_fringes(PHASE, 2, rng)
    np.testing.assert_array_equal(calibrate_steps(frames, CARRE_STEPS).steps, CARRE_STEPS)


def test_a_saturated_pixel_remains_without_data_after_a_gain_correction():
    steps = np.pi / 2 * np.arange(4)
    frames = simulate_frames(PHASE, steps, [1, 1.08, 0.95, 1], np.random.default_rng(0))
    frames[:, 5, 7] = 255
    assert np.argwhere(field_from_frames(frames) == 0).tolist() == [[5, 7]]


def test_frames_that_no_steps_explain_are_rejected():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="check their order"):
        phase_from_frames(simulate_frames(PHASE, np.radians([0, 180, 90, 270]), np.ones(4), rng))
    with pytest.raises(ValueError, match="check their order"):
        phase_from_frames(stepped_frames(PHASE, rng)[0, [0, 2, 1, 3]])
    video = [50 + 150 * (np.hypot(X - 40 - 9 * k, Y - 60) < 25) for k in range(6)]
    with pytest.raises(ValueError, match="unexplained"):
        phase_from_frames(video + rng.normal(0, 2, (6, *X.shape)))
