"""`estimate` and `denoise` with the shipped network."""

import numpy as np
import pytest
from scipy import ndimage

from unspeckle import InputError, denoise, estimate, unwrap
from unspeckle.core.phase import validate_phase, wrap_phase
from unspeckle.denoising import tiling
from unspeckle.denoising.estimation import UNIFORM_SIGMA
from unspeckle.denoising.fill import exclude_filled_areas
from unspeckle.metrics import phase_error
from unspeckle.simulation.scenes import simulate_indexed_scene
from unspeckle.simulation.speckle import Pupil, observe

Y, X = np.mgrid[-128:128, -128:128]
LARGE_Y, LARGE_X = np.mgrid[-160:160, -160:160]
RADIUS = np.hypot(X, Y)


def simulate_phase(truth, coherence, grain=2, seed=0):
    rng = np.random.default_rng(seed)
    return np.angle(observe(truth, rng, pupil=Pupil((grain, grain)), coherence=coherence))


def quantise(phase):
    return np.round(phase * 128 / np.pi) * np.pi / 128


@pytest.mark.parametrize(
    "kind", ["holography", "shearography", "dense", "severe", "coarse", "edges"]
)
def test_two_sigma_covers_the_error_in_the_halves_of_lower_and_higher_sigma(kind):
    is_covered = []
    is_low = []
    valid_fractions = []
    for index in range(16):
        scene = simulate_indexed_scene((320, 320), kind, 21, index)
        result = estimate(scene.phase)
        # A background filled with a constant is scored, but is no measurement.
        is_object = scene.scored & exclude_filled_areas(validate_phase(scene.phase)).valid
        scored = is_object & result.valid
        valid_fractions.append(scored.sum() / is_object.sum())
        sigma = result.sigma[scored]
        is_covered.append(abs(wrap_phase(result.phase - scene.truth))[scored] < 2 * sigma)
        is_low.append(sigma < np.median(sigma))
    is_covered = np.concatenate(is_covered)
    is_low = np.concatenate(is_low)
    assert np.mean(valid_fractions) > 0.95
    assert 0.89 < is_covered[is_low].mean() < 0.985
    assert 0.89 < is_covered[~is_low].mean() < 0.985


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("grain", "radius"), [(1.5, 8), (2.5, 10)])
def test_a_small_hole_without_signal_is_invalid(grain, radius, seed):
    phase = simulate_phase(0.1 * X, np.where(radius > RADIUS, 0, 0.95), grain, seed)
    valid = estimate(phase).valid
    assert valid[radius > RADIUS].mean() < 0.2
    assert valid[radius + 12 < RADIUS].all()


@pytest.mark.parametrize("method", ["default", "fast"])
@pytest.mark.parametrize("is_quantised", [False, True])
def test_a_glint_does_not_come_back_as_a_bump(method, is_quantised):
    truth = 0.03 * X + 1.2
    is_glint = np.random.default_rng(0).random(X.shape) < 1.3 * np.exp(-(RADIUS**2) / 50)
    phase = np.where(is_glint, 0, simulate_phase(truth, 0.9))
    phase = quantise(phase) if is_quantised else phase
    error = wrap_phase(denoise(phase, method=method) - truth)
    assert abs(error[RADIUS < 20]).max() < 0.15
    valid = estimate(phase, method=method).valid
    assert not valid[is_glint & (RADIUS < 8)].any()
    assert valid[RADIUS > 20].all()


@pytest.mark.parametrize("grain", [1.2, 3, 8])
@pytest.mark.parametrize("coherence", [0.6, 0.8, 0.99])
def test_dark_speckles_are_not_holes(grain, coherence):
    assert estimate(simulate_phase(0.05 * X, coherence, grain)).valid.all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("grain", "coherence", "rim"), [(2, 0.95, 4), (2, 0.5, 10), (7, 0.9, 14)])
def test_an_object_is_found_in_pure_noise_and_denoise_keeps_the_noise(grain, coherence, rim, seed):
    rng = np.random.default_rng(seed)
    pupil = Pupil((grain, grain))
    signal, noise = (observe(0.15 * LARGE_X, rng, pupil=pupil, coherence=x) for x in (coherence, 0))
    radius = np.hypot(LARGE_X, LARGE_Y)
    depth = np.minimum(radius - 35, 120 - radius)
    phase = np.angle(np.where(depth > 0, signal, noise))
    result = estimate(phase)
    outside = depth < -rim
    assert result.valid[depth > rim].all()
    assert not result.valid[outside].any()
    assert np.isnan(result.phase[outside]).all()
    np.testing.assert_allclose(result.sigma[outside], UNIFORM_SIGMA, rtol=1e-6)
    error = unwrap(result.phase, sigma=result.sigma) - 0.15 * LARGE_X
    assert np.nanmax(error) - np.nanmin(error) < 2

    is_unchanged = abs(denoise(phase) - phase) < 1e-6
    assert is_unchanged[depth < -2 * rim].all()
    assert is_unchanged[(depth > 0) & (depth < rim)].mean() < 0.002


@pytest.mark.parametrize("method", ["default", "fast"])
@pytest.mark.parametrize("grain", [1, 3, 6, 9, 12, 20, 30, 40])
def test_pure_noise_of_any_grain_is_invalid_and_unchanged(grain, method):
    for seed in range(3):
        noise = simulate_phase(0.0 * LARGE_X, 0, grain, seed)
        assert not estimate(noise, method=method).valid.any()
    np.testing.assert_allclose(denoise(noise, method=method), noise, atol=1e-6)


@pytest.mark.parametrize("method", ["default", "fast"])
def test_coarse_noise_does_not_invalidate_the_object_beside_it(method):
    phase = np.where(X < 0, simulate_phase(0.15 * Y, 0.95), simulate_phase(0.0 * X, 0, grain=30))
    valid = estimate(phase, method=method).valid
    assert valid[X < -12].all()
    assert not valid[X > 40].any()


@pytest.mark.parametrize("offset", [0, np.pi])
@pytest.mark.parametrize("shift", [(0, 0.1), (0, 0.3), (0.3, 0.2)])
def test_resampled_noise_is_not_a_constant_phase(shift, offset):
    rng = np.random.default_rng(0)
    fringes = wrap_phase(X / 8 + rng.normal(0, 0.5, X.shape))
    phase = np.where(X < 0, fringes, rng.uniform(-np.pi, np.pi, X.shape)) + offset
    valid = estimate(ndimage.shift(phase, shift, order=1, mode="nearest")).valid
    assert valid[X > 24].mean() < 0.01
    assert valid[X < -24].all()


@pytest.mark.parametrize("grain", [1, 3])
@pytest.mark.parametrize("level_count", [256, 10**6])
def test_noise_that_a_spline_resampled_is_not_a_constant_phase(grain, level_count):
    phase = simulate_phase(X / 8, np.where(X < 0, 0.95, 0), grain)
    levels = ndimage.zoom((phase + np.pi) * level_count / (2 * np.pi), 1.3)[40:296, 40:296]
    levels = np.clip(np.rint(levels), 0, level_count - 1)
    valid = estimate(levels * 2 * np.pi / level_count).valid
    assert valid[X > 24].mean() < 0.01
    assert valid[X < -24].all()


@pytest.mark.parametrize("width", [1, 2])
def test_a_map_that_was_blurred_across_its_jumps_is_refused(width):
    with pytest.raises(InputError, match="blurred"):
        estimate(ndimage.gaussian_filter(simulate_phase(X / 8, 0.9), width))


@pytest.mark.parametrize("read_noise", [0.4, 0.7])
@pytest.mark.parametrize("offset", [0, -np.pi])
def test_an_unlit_area_whose_phase_is_often_undefined_is_invalid(read_noise, offset):
    frames = np.rint(np.random.default_rng(0).normal(5, read_noise, (2, 4, *X.shape)))
    before, after = (x[0] - x[2] + 1j * (x[3] - x[1]) for x in frames)
    unlit = np.angle(after * before.conj() + 0.0)
    assert np.mean(unlit == 0) > 0.2
    phase = np.where(X < 0, simulate_phase(0.15 * X, 0.9), wrap_phase(unlit + offset))
    valid = estimate(phase).valid
    assert not valid[X > 12].any()
    assert valid[X < -12].all()


@pytest.mark.parametrize("noise", [0.003, 0.02, 0.1])
def test_a_quantised_constant_phase_that_repeats_its_values_is_valid(noise):
    phase = quantise(np.random.default_rng(0).normal(0.01, noise, X.shape))
    assert estimate(phase).valid.all()


def test_a_constant_phase_of_zero_in_heavy_noise_is_valid():
    assert estimate(simulate_phase(0.0 * X, 0.4)).valid.all()
    assert estimate(wrap_phase(np.random.default_rng(0).normal(0, 1.2, X.shape))).valid.all()


@pytest.mark.parametrize("method", ["default", "fast", "wft"])
def test_a_filled_background_is_invalid_unchanged_and_without_effect(method):
    is_object = RADIUS < 90
    phase = np.where(is_object, simulate_phase(0.2 * X, 0.95), 0.5)
    cleaned = denoise(phase, method=method)
    np.testing.assert_array_equal(cleaned[~is_object], 0.5)
    masked = denoise(phase, mask=is_object, method=method)
    np.testing.assert_array_equal(cleaned[is_object], masked[is_object])
    result = estimate(phase, method=method)
    np.testing.assert_array_equal(result.valid, is_object)
    np.testing.assert_array_equal(result.coherence[~is_object], 0)


@pytest.mark.parametrize("convert", [np.asarray, quantise])
@pytest.mark.parametrize("is_denoised", [False, True])
def test_a_map_without_measurable_noise_is_valid_with_nan_sigma(fringes, is_denoised, convert):
    phase = denoise(simulate_phase(fringes, 0.9)) if is_denoised else wrap_phase(fringes)
    result = estimate(convert(phase))
    assert result.valid.all()
    assert np.isnan(result.sigma).all()
    assert np.ptp(unwrap(result.phase, sigma=result.sigma) - fringes) < 1


@pytest.mark.parametrize("coherence", [0.5, 0.8, 0.97])
def test_coherence_is_that_of_the_speckle(coherence):
    result = estimate(simulate_phase(0.01 * X, coherence))
    assert np.median(result.coherence) == pytest.approx(coherence, abs=0.02)


@pytest.mark.parametrize("shape", [(1, 40), (40, 1)])
def test_two_sigma_covers_the_error_of_a_single_line(shape, fringes):
    truth = fringes[: shape[0], : shape[1]]
    lines = truth + np.random.default_rng(0).normal(0, 0.3, (30, *shape))
    results = [estimate(wrap_phase(line)) for line in lines]
    is_covered = [abs(wrap_phase(result.phase - truth)) < 2 * result.sigma for result in results]
    assert np.mean(is_covered) > 0.9
    assert np.median([result.sigma for result in results]) > 0.1


@pytest.mark.parametrize("method", ["default", "fast"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 40), (9, 11), (119, 157)])
def test_estimate_agrees_with_denoise_and_keeps_missing_data(shape, fringes, method):
    phase = simulate_phase(fringes, 0.98)[: shape[0], : shape[1]]
    mask = np.indices(shape)[1] != 3
    result = estimate(phase, mask=mask, method=method)
    cleaned = denoise(phase, mask=mask, method=method)
    assert not result.valid[~mask].any()
    np.testing.assert_array_equal(result.phase[result.valid], cleaned[result.valid])
    np.testing.assert_array_equal(np.isfinite(result.sigma + result.coherence), mask)
    assert result.valid.any() == (phase.size > 1)


def test_the_narrow_halo_of_a_large_map_costs_little_accuracy(monkeypatch):
    scene = simulate_indexed_scene((192, 2304), "holography", 1, 0)
    full_halo_phase = denoise(scene.phase)
    monkeypatch.setattr(tiling, "LARGE_MAP_PIXELS", 0)
    min_halo_phase = denoise(scene.phase)
    assert (
        0
        < phase_error(min_halo_phase, full_halo_phase)
        < 0.3 * phase_error(full_halo_phase, scene.truth)
    )
    assert phase_error(min_halo_phase, scene.truth) < 1.03 * phase_error(
        full_halo_phase, scene.truth
    )
    np.testing.assert_array_equal(estimate(scene.phase).phase, min_halo_phase)


@pytest.mark.parametrize("function", [denoise, estimate])
def test_a_map_in_cycles_is_refused(function, fringes):
    with pytest.raises(InputError, match="not radians"):
        function(simulate_phase(fringes, 0.95) / (2 * np.pi))


def test_faint_fringes_are_valid_and_contain_no_raw_noise():
    truth = 0.1 * X + 3 * np.sin(Y / 60)
    result = estimate(simulate_phase(truth, 0.17, grain=1))
    assert result.valid.mean() > 0.99
    assert phase_error(denoise(simulate_phase(truth, 0.17, grain=1)), truth) < 0.25
