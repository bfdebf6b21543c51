import numpy as np
import pytest
from scipy import ndimage

from unspeckle import SeparateRegionsWarning, estimate, label_regions, measure, unwrap
from unspeckle.core.phase import wrap_phase
from unspeckle.simulation.speckle import Pupil, observe
from unspeckle.unwrapping.solving import unwrap_regions

pytestmark = pytest.mark.filterwarnings("error::unspeckle.SeparateRegionsWarning")

Y, X = np.mgrid[-96:96, -96:96]
RADIUS = np.hypot(X, Y)
HOLE_LOAD = (8 + 25 * np.cos(2 * np.arctan2(Y, X))) * (45 / np.maximum(RADIUS, 45)) ** 2
DIVIDED_MAPS = {
    "hole": np.where(RADIUS < 45, 0, HOLE_LOAD),
    "crack": 0.1 * X + 5 * (Y > 0),
    "oblique crack": 0.1 * X + 2.5 * (Y > 0.6 * X),
    "crack whose opening passes a whole cycle": 0.1 * X + (Y > 0) * (7 + 0.05 * X),
}
CONNECTED_MAPS = {
    "crack with a tip": 0.05 * X + 0.9 * np.sqrt(50 - X + 1j * (Y + 0.5)).imag,
    "crease": 0.5 * abs(X),
    "flat-topped blister": 6 / (1 + np.exp((RADIUS - 40) / 3)),
    "ring": 2 * np.exp(-((RADIUS - 40) ** 2) / 32),
    "rough": 12 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=X.shape), 3),
}


def estimate_map(truth, is_noisy):
    if not is_noisy:
        return wrap_phase(truth), np.full(truth.shape, np.nan)
    return estimate(observe(truth, np.random.default_rng(0), pupil=Pupil((2, 2))))[:2]


@pytest.mark.parametrize("is_noisy", [False, True])
@pytest.mark.parametrize("truth", DIVIDED_MAPS.values(), ids=DIVIDED_MAPS)
def test_a_dividing_step_separates_two_regions(truth, is_noisy):
    phase, sigma = estimate_map(truth, is_noisy)
    with pytest.warns(SeparateRegionsWarning, match="2 separate regions"):
        unwrapped = unwrap(phase, sigma=sigma)
    labels = label_regions(unwrapped)
    assert np.mean(labels > 0) > 0.9
    for label in (1, 2):
        error = (unwrapped - truth)[labels == label]
        assert np.mean(abs(error - np.median(error)) > np.pi) < 0.002


@pytest.mark.parametrize("is_noisy", [False, True])
@pytest.mark.parametrize("truth", CONNECTED_MAPS.values(), ids=CONNECTED_MAPS)
def test_a_map_with_a_continuous_path_stays_one_region(truth, is_noisy):
    phase, sigma = estimate_map(truth, is_noisy)
    np.testing.assert_array_equal(np.isnan(unwrap(phase, sigma=sigma)), np.isnan(phase))


def test_a_hole_whose_rim_is_lined_with_residues_is_not_coarse_noise():
    real, imaginary = np.random.default_rng(0).normal(0, 0.3, (2, *X.shape))
    result = estimate(np.exp(1j * DIVIDED_MAPS["hole"]) + real + 1j * imaginary)
    assert result.valid[RADIUS < 30].all()


def test_without_sigma_a_dividing_step_warns_and_keeps_every_pixel():
    phase, sigma = estimate_map(DIVIDED_MAPS["crack"], is_noisy=False)
    with pytest.warns(SeparateRegionsWarning, match="a step divides the map"):
        unwrapped = unwrap(phase)
    assert np.isfinite(unwrapped).all()
    np.testing.assert_array_equal(unwrap_regions(phase, sigma, split_regions=False), unwrapped)


@pytest.mark.parametrize("is_noisy", [False, True])
@pytest.mark.parametrize("radius", [6, 9, 13, 17])
def test_a_small_hole_is_not_joined_to_the_plate(radius, is_noisy):
    phase, sigma = estimate_map(np.where(radius > RADIUS, 0, 9 + 0.04 * X), is_noisy)
    labels = label_regions(unwrap_regions(phase, sigma))
    assert labels[96, 96] != labels[0, 0] > 0


@pytest.mark.parametrize("is_noisy", [False, True])
def test_a_hole_is_not_joined_where_its_rim_steps_by_a_whole_cycle(is_noisy):
    plate = 2 * np.pi + 2 * np.clip((X + 30) / 40, 0, 1) ** 2
    phase, sigma = estimate_map(np.where(RADIUS < 40, 0, plate + 1.5 * (Y / 40) ** 2), is_noisy)
    labels = label_regions(unwrap_regions(phase, sigma))
    assert labels[96, 96] != labels[0, 0] > 0


def test_the_ridge_of_sigma_continues_a_crack_where_its_step_is_invisible():
    step = 1.5 * np.clip(-X / 20, 0, 1)
    phase = wrap_phase(0.1 * X + step * (Y > 0))
    sigma = np.full(X.shape, 0.02)
    assert label_regions(unwrap_regions(phase, sigma)).max() == 1
    labels = label_regions(unwrap_regions(phase, sigma + 0.2 * np.exp(-(Y**2) / 18)))
    assert labels[[0, -1], -1].tolist() == [1, 2]


@pytest.mark.parametrize(("band_sigma", "region_count"), [(1.81, 2), (np.nan, 1)])
def test_a_narrow_bridge_crosses_a_mask_but_not_a_rim_of_lost_fringes(band_sigma, region_count):
    is_band = (abs(RADIUS - 45) < 2) & (abs(X) > 8)
    phase = np.where(is_band, np.nan, wrap_phase(0.1 * X))
    unwrapped = unwrap_regions(phase, np.where(is_band, band_sigma, 0.02))
    assert label_regions(unwrapped).max() == region_count


@pytest.mark.parametrize("slope", [0.3, 1.1])
def test_sigma_covers_the_whole_cycles_beside_a_branch_cut(slope):
    truth = 0.05 * X + 0.6 * np.sqrt((X + 1j * Y + 0.5j) * np.exp(1j * slope)).imag
    result = measure(observe(truth, np.random.default_rng(0), pupil=Pupil((2, 2))))
    error = result.unwrapped.values - truth
    error -= 2 * np.pi * np.rint(np.nanmedian(error) / (2 * np.pi))
    assert np.mean(abs(error) > 6 * result.unwrapped_sigma.values) < 0.001
    assert np.mean(result.unwrapped_sigma > 1) < 0.05
    assert np.mean(result.sigma > 1) < 0.002
