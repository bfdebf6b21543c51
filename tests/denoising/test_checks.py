"""The checks of a network's output, on outputs with known faults. No network runs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from unspeckle.core.phase import validate_phase, wrap_phase
from unspeckle.denoising.bandwidth import account_for_passed_noise
from unspeckle.denoising.default import check_output
from unspeckle.denoising.fill import estimate_quantisation_step, exclude_filled_areas
from unspeckle.denoising.noise import account_for_remaining_noise
from unspeckle.denoising.pyramid import compute_local_maximum, sum_blocks, upsample
from unspeckle.denoising.residual import account_for_faint_structure
from unspeckle.simulation.speckle import Pupil, observe

Y, X = np.mgrid[-128:128, -128:128]
RADIUS = np.hypot(X, Y)
TILT = 0.1 * X - 0.04 * Y
SEEDS = st.integers(0, 10_000)


def simulate_speckle(truth, coherence, grain, seed):
    rng = np.random.default_rng(seed)
    return np.angle(observe(0.0 * X, rng, pupil=Pupil((grain, grain)), coherence=coherence)) + truth


def simulate_band_limited_noise(rms, grain, seed):
    white = np.random.default_rng(seed).normal(size=X.shape)
    frequency = np.fft.fftfreq(len(X))
    noise = np.fft.ifft2(np.fft.fft2(white) * (np.hypot(frequency[:, None], frequency) < 1 / grain))
    return rms * noise.real / noise.real.std()


def build_bumps(width):
    distance = np.hypot(X % 64 - 32, Y % 64 - 32)
    return np.exp(-(distance**2) / (2 * width**2)), distance == 0


def run_checks(phase, clean, sigma):
    maps = (wrap_phase(phase), np.ones(X.shape), clean, np.full(X.shape, sigma))
    return check_output(*(values.astype(np.float32) for values in maps))


@given(SEEDS, st.floats(0.3, 0.97), st.floats(1, 5))
def test_a_correct_output_is_valid_and_unchanged(seed, coherence, grain):
    output = run_checks(simulate_speckle(TILT, coherence, grain, seed), TILT, 0.02)
    assert output.valid.all()
    np.testing.assert_array_equal(output.phase, TILT.astype(np.float32))
    assert np.mean(output.sigma > 0.021) < 0.04


@given(SEEDS, st.floats(3, 7), st.floats(1, 6))
def test_features_erased_under_gaussian_noise_are_restored(seed, width, grain):
    bumps, is_peak = build_bumps(width)
    truth = TILT + 0.5 * bumps
    output = run_checks(truth + simulate_band_limited_noise(0.03, grain, seed), TILT, 0.005)
    assert np.median((output.phase - TILT)[is_peak]) == pytest.approx(0.5, abs=0.1)
    assert np.mean(abs(output.phase - truth) < 2 * output.sigma) > 0.85
    assert np.mean(abs(output.phase - truth) > 6 * output.sigma) < 0.01


@given(SEEDS)
def test_a_feature_erased_under_speckle_raises_sigma(seed):
    truth = TILT + np.exp(-(RADIUS**2) / 50)
    output = run_checks(simulate_speckle(truth, 0.95, 2, seed), TILT, 0.01)
    assert (abs(output.phase - truth) < 2.5 * output.sigma).all()
    assert np.median(output.sigma) == pytest.approx(0.01)


def test_features_too_faint_to_be_restored_raise_sigma():
    bumps, is_peak = build_bumps(3)
    noise = simulate_band_limited_noise(0.025, 10, 0)
    output = run_checks(TILT + 0.17 * bumps + noise, TILT, 0.01)
    sigma = account_for_faint_structure(output.residual, output.sigma)
    is_covered = abs(output.phase - TILT - 0.17 * bumps) < 3 * sigma
    assert is_covered[is_peak].mean() > 0.8
    assert np.median(sigma) == pytest.approx(0.01)


def test_noise_that_detail_hides_in_the_phase_is_measured_in_the_amplitude():
    real, imaginary = (simulate_band_limited_noise(0.02, 8, seed) for seed in range(2))
    phase = build_bumps(8)[0] + imaginary
    valid = np.ones(X.shape, bool)
    arguments = (phase, 4e-4 * valid, valid, 0.0 * X, 0)
    assert np.isnan(account_for_remaining_noise(*arguments)).all()
    sigma = account_for_remaining_noise(*arguments, (1 + real) * np.exp(1j * phase))
    np.testing.assert_allclose(sigma, 0.02, rtol=0.25)


@given(SEEDS)
def test_faint_fringes_are_valid(seed):
    output = run_checks(simulate_speckle(TILT, 0.15, 1, seed), TILT, 0.15)
    assert output.valid.all()


@given(SEEDS)
def test_a_faint_area_beside_a_coherent_one_is_valid(seed):
    coherence = np.where(X < 0, 0.95, 0.25)
    assert run_checks(simulate_speckle(TILT, coherence, 1, seed), TILT, 0.1).valid.mean() > 0.99


@given(SEEDS)
def test_fringes_extrapolated_into_noise_are_invalid_whatever_sigma_claims(seed):
    phase = simulate_speckle(TILT, np.where(RADIUS < 70, 0.95, 0), 2, seed)
    output = run_checks(phase, TILT, 0.05)
    assert output.valid[RADIUS < 68].all()
    assert not output.valid[RADIUS > 74].any()
    np.testing.assert_array_equal(output.phase[RADIUS < 70], TILT[RADIUS < 70].astype(np.float32))
    np.testing.assert_allclose(output.phase[RADIUS > 78], wrap_phase(phase)[RADIUS > 78], 1e-6)


@given(SEEDS)
def test_a_hole_in_a_faint_object_is_invalid(seed):
    output = run_checks(simulate_speckle(TILT, 0.35 * (RADIUS > 30), 1, seed), TILT, 0.05)
    assert not output.valid[RADIUS < 18].any()
    assert output.valid[RADIUS > 44].all()


@given(SEEDS)
def test_a_narrow_faint_object_in_noise_is_found(seed):
    is_object = abs(Y) < 14
    output = run_checks(simulate_speckle(TILT, 0.4 * is_object, 1, seed), TILT, 0.1)
    assert output.valid[is_object].mean() > 0.8
    assert not output.valid[abs(Y) > 26].any()


@given(SEEDS, st.floats(0.005, 0.03), st.floats(1, 8))
def test_noise_that_the_network_passed_through_raises_sigma(seed, rms, grain):
    clean = wrap_phase(TILT + 3 * np.exp(-(RADIUS**2) / 4000))
    clean += simulate_band_limited_noise(rms, grain, seed)
    valid = np.ones(X.shape, bool)
    sigma = account_for_remaining_noise(clean, 4e-4 * valid, valid, 0.0 * X, 0)
    np.testing.assert_allclose(sigma, rms, rtol=0.25)


@pytest.mark.parametrize(("sigma_ratio", "expected_ratio"), [(0.75, 1), (1.3, 1.3)])
def test_a_sigma_below_the_noise_that_a_filter_passed_is_raised(sigma_ratio, expected_ratio):
    frequency = np.fft.fftfreq(len(X))
    is_passed = np.hypot(frequency[:, None], frequency) < 0.04
    ratios = []
    for noise in np.random.default_rng(0).normal(0, 0.3, (4, *X.shape)):
        error = np.fft.ifft2(np.fft.fft2(noise) * is_passed).real
        output = run_checks(TILT + noise, TILT + error, sigma_ratio * error.std())
        weight = np.ones(X.shape, np.float32)
        sigma = account_for_passed_noise(output.residual, weight, output.sigma, output.valid)
        ratios.append(np.median(sigma) / error.std())
    assert np.mean(ratios) == pytest.approx(expected_ratio, abs=0.1)


@pytest.mark.parametrize(
    "phase",
    [
        np.zeros(X.shape),
        np.where(X < 0, 0.0, 1.0),
        wrap_phase(0.2 * np.maximum(X + 0.3 * Y, 0)),
        wrap_phase(20 * np.maximum(1 - (RADIUS / 80) ** 2, 0) ** 2),
        np.round(np.exp(-(RADIUS**2) / 3000) * 128 / np.pi) * np.pi / 128,
        np.where((abs(X) < 6) & (abs(Y) < 6), 0, wrap_phase(simulate_speckle(TILT, 0.9, 3, 0))),
    ],
    ids=["constant", "two levels", "crease", "bulge", "quantised", "few grains"],
)
def test_a_plateau_or_a_small_patch_is_data(phase):
    assert exclude_filled_areas(validate_phase(phase)).valid.all()


@pytest.mark.parametrize("as_field", [False, True])
@pytest.mark.parametrize("noise", [0, 0.02, 0.5])
def test_a_filled_area_is_excluded_exactly(noise, as_field):
    rng = np.random.default_rng(0)
    is_data = (Y > -100) & (np.hypot(X - 30, Y) > 12)
    phase = np.where(is_data, wrap_phase(TILT + rng.normal(0, noise, X.shape)), 0.777)
    values = rng.uniform(1, 2, X.shape) * np.exp(1j * phase) if as_field else phase
    np.testing.assert_array_equal(exclude_filled_areas(validate_phase(values)).valid, is_data)


@pytest.mark.parametrize("level_count", [64, 195, 256, None])
def test_the_quantisation_step_is_measured(level_count):
    phase = np.random.default_rng(0).uniform(-3, 3, X.shape)
    step = 2 * np.pi / level_count if level_count else 0
    phase = np.round(phase / step) * step if step else phase
    assert estimate_quantisation_step(validate_phase(phase)) == pytest.approx(step, rel=1e-3)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 5))
def test_block_operations_match_scipy(row_count, column_count, size):
    values = np.random.default_rng(0).random((row_count, column_count), np.float32)
    assert sum_blocks(values, size).sum() == pytest.approx(values.sum(), rel=1e-5)
    assert sum_blocks(values, size)[0, 0] == pytest.approx(values[:size, :size].sum(), rel=1e-5)
    expected = ndimage.maximum_filter(values, 2 * size + 1, mode="nearest")
    np.testing.assert_array_equal(compute_local_maximum(values, size), expected)
    expected = ndimage.zoom(values, size, order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(upsample(values, size, expected.shape), expected, atol=1e-6)
