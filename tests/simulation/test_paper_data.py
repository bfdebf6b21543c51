"""The papers' surfaces and noise models, against closed forms."""

import numpy as np
import pytest
from scipy import ndimage

from unspeckle.core.phase import wrap_phase
from unspeckle.metrics import cosine_snr
from unspeckle.simulation import dncnn_paper, sdcnn_paper, surfaces


def test_peaks_has_its_known_extremes():
    x = np.linspace(-3, 3, 601)
    height = surfaces.compute_peaks(x, x[:, None])
    assert (height.min(), height.max()) == pytest.approx((-6.551, 8.106), abs=2e-3)


def test_the_membrane_is_a_mode_of_the_l_shape():
    x = np.linspace(-1, 1, 201)
    height = surfaces.compute_membrane(x, x[:, None])
    assert abs(height[:100, :100]).max() < 1e-12
    inside = np.s_[125:190, 10:190]
    curvature = ndimage.laplace(height)[inside] / 0.01**2
    np.testing.assert_allclose(-curvature, 9.6397 * height[inside], atol=0.03)


def test_the_training_set_has_40_images_of_which_only_the_membrane_repeats():
    phases = map(dncnn_paper.build_training_phase, range(20))
    images = {wave(x[::64, ::64]).round(2).tobytes() for x in phases for wave in (np.sin, np.cos)}
    assert len(images) == 36  # the membrane is its own transpose


@pytest.mark.parametrize(("coherence", "sigma"), [(0.81, 0.898), (0.9, 0.692), (0.99, 0.263)])
def test_the_noise_density_has_its_known_width(coherence, sigma):
    angles = np.linspace(-np.pi, np.pi, 4001)
    density = dncnn_paper.compute_noise_density(angles, coherence)
    assert np.trapezoid(density, angles) == pytest.approx(1)
    assert np.trapezoid(density * angles**2, angles) ** 0.5 == pytest.approx(sigma, abs=1e-3)


@pytest.mark.parametrize("noise", [dncnn_paper.add_speckle_noise, dncnn_paper.add_gaussian_noise])
@pytest.mark.parametrize("snr", [3, 11])
def test_noise_has_the_snr_asked_for(noise, snr):
    truth = np.full((300, 300), np.pi / 4, np.float32)  # where cos² has its mean over a fringe
    assert cosine_snr(noise(truth, snr, np.random.default_rng(0)), truth) == pytest.approx(
        snr, abs=0.2
    )


def test_a_sheared_bulge_is_its_slope_times_the_shear():
    y, x = np.indices((90, 120))
    bulge = 600 / (2 * np.pi * 20**2) * np.exp(-((x - 50) ** 2 + (y - 40) ** 2) / 800) * 1e-6
    expected = 4 * np.pi / 632.8e-9 * np.gradient(bulge, axis=1, edge_order=2) * 30
    actual = sdcnn_paper.compute_sheared_bulge((90, 120), (40, 50), 20, 30, 1e-6)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_gamma_noise_has_its_moments_until_it_saturates():
    rng = np.random.default_rng(0)
    dim = np.full((500, 500), 20 / 127.5 - 1)
    grey = (sdcnn_paper.add_gamma_noise(dim, 0.5, 0, rng) + 1) * 127.5
    assert (grey.mean(), grey.std()) == pytest.approx((10, 10), rel=0.02)
    grey = (sdcnn_paper.add_gamma_noise(dim * 0 - 1, 1, 50, rng) + 1) * 127.5
    assert grey.mean() == pytest.approx(50 / np.sqrt(2 * np.pi), rel=0.02)
    assert sdcnn_paper.add_gamma_noise(-dim, 4, 50, rng).max() == 1


def test_correlation_fringes_give_the_phase_within_a_quarter_cycle():
    truth = np.full((200, 200), 0.8, np.float32)
    noise = wrap_phase(sdcnn_paper.add_aperture_speckle(truth, 2, np.random.default_rng(0)) - truth)
    assert np.quantile(abs(noise), 0.999) < np.pi / 2 + 0.01
    assert (noise.mean(), noise.std()) == pytest.approx((0, np.pi / 12**0.5), abs=0.02)
