import math

import numpy as np
import pytest
from skimage.metrics import structural_similarity

from unspeckle import metrics
from unspeckle.core.phase import wrap_phase
from unspeckle.evaluation.scoring import METRICS


def test_a_constant_error_has_its_closed_forms():
    truth = np.tile(np.arange(200) * np.pi / 20, (30, 1))
    estimate = wrap_phase(truth + 0.1)
    assert metrics.phase_error(estimate, truth) == pytest.approx(0.1)
    assert metrics.peak_to_valley(estimate, truth) == pytest.approx(0, abs=1e-9)
    assert metrics.rmse(estimate, truth) == pytest.approx(0.1 / math.tau)
    assert metrics.psnr(estimate, truth) == pytest.approx(20 * math.log10(math.tau / 0.1))
    assert metrics.cosine_snr(estimate, truth) == pytest.approx(
        -20 * math.log10(2 * math.sin(0.05))
    )


def test_peak_to_valley_spans_both_signs():
    assert metrics.peak_to_valley([[3.0, -3.0, 0.1]], [[-3.0, 3.1, 0.0]]) == pytest.approx(
        2 * math.tau - 12.1
    )


def test_equal_maps_score_perfectly(fringes):
    for truth in (fringes, np.zeros((20, 20))):
        assert metrics.psnr(truth, truth) == metrics.cosine_snr(truth, truth) == math.inf
        assert metrics.ssim(wrap_phase(truth), truth) == pytest.approx(1)
        assert metrics.q_index(wrap_phase(truth), truth) == pytest.approx(1, abs=1e-5)


def test_ssim_agrees_with_scikit_image(fringes):
    noisy = fringes + np.random.default_rng(0).normal(0, 0.3, fringes.shape)
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1}
    expected = np.mean(
        [
            structural_similarity(
                (1 + component(noisy)) / 2, (1 + component(fringes)) / 2, **options
            )
            for component in (np.sin, np.cos)
        ]
    )
    assert metrics.ssim(noisy, fringes) == pytest.approx(expected, abs=0.005)


def test_q_index_of_one_window_matches_published_formula():
    # Every 8 x 8 window contains the whole map.
    estimate, truth = np.random.default_rng(1).normal(1, 0.5, (2, 4, 4))
    indices = []
    for component in (np.sin, np.cos):
        x, y = ((1 + component(phase.ravel())) / 2 for phase in (estimate, truth))
        (xx, xy), (_, yy) = np.cov(x, y)
        indices.append(4 * xy * x.mean() * y.mean() / (xx + yy) / (x.mean() ** 2 + y.mean() ** 2))
    assert metrics.q_index(estimate, truth) == pytest.approx(np.mean(indices), abs=1e-6)


@pytest.mark.parametrize("name", METRICS)
def test_whole_cycles_and_masked_pixels_are_ignored(name, fringes):
    metric = METRICS[name]
    rng = np.random.default_rng(0)
    noisy = fringes + rng.normal(0, 0.2, fringes.shape)
    expected = metric(noisy[:, :90], fringes[:, :90])
    mask = np.broadcast_to(np.arange(160) < 90, fringes.shape)
    shifted = noisy + math.tau * rng.integers(-3, 4, noisy.shape)
    assert metric(np.where(mask, shifted, 7.0), fringes, mask=mask) == pytest.approx(expected)
    assert metric(np.exp(1j * noisy), np.where(mask, fringes, np.nan)) == pytest.approx(expected)
    with pytest.raises(ValueError, match="same shape"):
        metric(noisy[1:], fringes)


def test_method_error_is_the_error_on_a_noise_free_map(fringes):
    def add_bias(phase):
        assert np.nanmax(abs(phase)) <= np.pi
        return phase + 0.02

    assert metrics.method_error(add_bias, fringes, mask=fringes > 0) == pytest.approx(
        0.02, rel=1e-3
    )
