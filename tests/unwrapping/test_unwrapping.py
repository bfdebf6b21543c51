import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unspeckle import SeparateRegionsWarning, denoise, label_regions, unwrap
from unspeckle.core.phase import wrap_phase
from unspeckle.metrics import phase_error, residue_count

SLOPES = st.floats(-3, 3)


@given(st.integers(1, 40), st.integers(1, 40), SLOPES, SLOPES)
def test_a_tilt_keeps_its_sign_axis_and_unit(row_count, column_count, slope_y, slope_x):
    y, x = np.indices((row_count, column_count))
    tilt = slope_y * y + slope_x * x
    result = unwrap(wrap_phase(tilt))
    np.testing.assert_allclose(result - result[0, 0], tilt, atol=1e-4)
    assert abs(result.mean()) < np.pi + 1e-3


def test_sign_and_axis_survive_denoising():
    tilt = 0.25 * np.arange(200) + np.zeros((90, 1))
    noisy = wrap_phase(tilt + np.random.default_rng(0).normal(0, 0.6, tilt.shape))
    slope_y, slope_x = np.gradient(unwrap(denoise(noisy)))
    assert (slope_y.mean(), slope_x.mean()) == pytest.approx((0, 0.25), abs=1e-3)


def test_masked_holes_do_not_change_the_result(fringes):
    valid = np.ones(fringes.shape, bool)
    valid[:90, 40:55] = valid[30:, 100:120] = valid[0, 0] = False
    assert np.ptp((unwrap(wrap_phase(fringes), mask=valid) - fringes)[valid]) < 1e-4


def test_a_patch_of_noise_has_only_a_local_effect(fringes):
    is_signal = np.ones(fringes.shape, bool)
    is_signal[70:100, 20:60] = False
    phase = np.where(
        is_signal,
        wrap_phase(fringes),
        np.random.default_rng(0).uniform(-3.14, 3.14, is_signal.shape),
    )
    result = unwrap(phase)
    assert np.ptp((result - fringes)[is_signal]) < 1e-4
    assert abs(wrap_phase(result - phase)).max() < 1e-4


@pytest.mark.filterwarnings("ignore::unspeckle.SeparateRegionsWarning")
def test_dead_pixels_in_dense_fringes_do_not_offset_their_neighbours():
    rng = np.random.default_rng(0)
    y, x = np.indices((80, 100))
    truth = 1.7 * x - 1.1 * y
    valid = rng.random(x.shape) > 0.2
    phase = wrap_phase(truth)
    phase[:15, :15] = rng.uniform(-3.14, 3.14, (15, 15))  # residues, so that paths disagree
    result = unwrap(phase, mask=valid)
    labels = label_regions(result)
    largest = labels == np.bincount(labels[valid]).argmax()
    assert np.ptp((result - truth)[largest & ((x > 20) | (y > 20))]) < 1e-3


@pytest.mark.parametrize("row_count", [1, 120])
def test_separate_regions_are_unwrapped_with_a_warning(fringes, row_count):
    truth = fringes[:row_count]
    phase = wrap_phase(truth)
    phase[:, 60:75] = phase[:, 158] = np.nan
    with pytest.warns(SeparateRegionsWarning, match="3 separate regions.*unknown"):
        result = unwrap(phase)
    labels = label_regions(result)
    assert labels[0, [0, 65, 100, 159]].tolist() == [1, 0, 2, 3]
    for region in (labels == 1, labels == 2, labels == 3):
        assert np.ptp((result - truth)[region]) < 1e-4
        assert abs(result[region].mean()) <= np.pi


@given(st.integers(0, 1000), st.floats(0.05, 0.6))
@pytest.mark.filterwarnings("ignore::unspeckle.SeparateRegionsWarning")
def test_any_mask_leaves_each_region_correct(seed, missing_fraction):
    rng = np.random.default_rng(seed)
    y, x = np.indices((30, 40))
    truth = rng.uniform(-3, 3) * x + rng.uniform(-3, 3) * y
    result = unwrap(wrap_phase(truth), mask=rng.random(truth.shape) > missing_fraction)
    labels = label_regions(result)
    for label in range(1, labels.max() + 1):
        assert np.ptp((result - truth)[labels == label]) < 1e-3


def test_a_vortex_is_one_residue():
    y, x = np.mgrid[-5:6, -7:8] + 0.5
    assert residue_count(np.arctan2(y, x)) == 1
    assert residue_count(np.arctan2(y, x), mask=x < 0) == 0


def test_phase_error_counts_a_bias_but_not_whole_cycles(fringes):
    assert phase_error(wrap_phase(fringes + 0.2), fringes) == pytest.approx(0.2)


def test_a_cut_follows_the_crack():
    y, x = np.mgrid[-80:80, -100:100] + 0.5
    truth = 0.05 * x + 0.9 * np.sqrt(-(x + 20) + 1j * y + 0.3j * x).imag  # opens by several cycles
    assert np.ptp(unwrap(wrap_phase(truth)) - truth) < 1e-3


@pytest.mark.parametrize("direction", [1, -1])
def test_a_cut_goes_where_sigma_is_large(direction):
    y, x = np.mgrid[-40:40, -40:40] + 0.5
    corridor = (abs(y) < 2) & (direction * x > 0)
    jumps = abs(np.diff(unwrap(np.arctan2(y, x), sigma=np.where(corridor, 1, 0.01)), axis=0)) > 4
    assert jumps.sum() >= 35
    assert not jumps[(direction * x[1:] < -3) | (abs(y[1:]) > 4)].any()
    with pytest.raises(ValueError, match="sigma must not be negative"):
        unwrap(np.arctan2(y, x), sigma=-x)


def test_a_raw_map_keeps_its_whole_cycles(scene):
    error = unwrap(scene.phase) - scene.truth
    assert np.mean(abs(error - np.median(error)) > 4) < 0.01
