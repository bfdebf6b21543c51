"""The published networks and their comparators."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest

from unspeckle import denoise
from unspeckle.core.phase import GREY_HALF_RANGE, validate_phase, wrap_phase
from unspeckle.denoising import dtdwt, obnlm
from unspeckle.denoising.images import estimate_noise_level
from unspeckle.denoising.methods import build_filter
from unspeckle.denoising.tiling import run_tiled
from unspeckle.metrics import phase_error
from unspeckle.models.runtime import WEIGHTS_DIRECTORY
from unspeckle.simulation import dncnn_paper
from unspeckle.simulation.scenes import simulate_indexed_scene

requires_bm3d = pytest.mark.skipif(not find_spec("bm3d"), reason="requires the extra [bm3d]")
METHODS = ["sdcnn", "dncnn", "obnlm", "dtdwt", pytest.param("bm3d", marks=requires_bm3d)]


def simulate_noisy_fringes(side, grain=2, snr=8):
    truth = np.rot90(dncnn_paper.build_pattern("cubic"))[100 : 100 + side, 600 : 600 + side]
    return truth, dncnn_paper.add_speckle_noise(truth, snr, np.random.default_rng(0), grain)


@pytest.mark.parametrize("method", METHODS)
def test_masked_values_are_ignored_and_the_mask_edge_is_denoised(method):
    truth, noisy = simulate_noisy_fringes(80)
    valid, near_hole = np.ones((2, 80, 80), bool)
    valid[25:55, 30:50] = False
    near_hole[:21] = near_hole[59:] = near_hole[:, :26] = near_hole[:, 54:] = False
    denoised = denoise(np.where(valid, noisy, 3.0), mask=valid, method=method)
    np.testing.assert_array_equal(np.isfinite(denoised), valid)
    assert phase_error(denoised, denoise(np.where(valid, noisy, np.nan), method=method)) < 1e-4
    assert phase_error(denoised, truth) < phase_error(noisy, truth) / 3
    assert phase_error(denoised, truth, mask=near_hole) < 0.13


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (7, 5), (45, 33)])
def test_any_shape_works(method, shape):
    tilt = 0.5 + np.indices(shape).sum(0) * 0.03
    assert phase_error(denoise(wrap_phase(tilt), method=method), tilt) < 0.1


@pytest.mark.parametrize("method", ["sdcnn", "dncnn", "obnlm", "dtdwt"])
def test_tiled_and_whole_results_agree(method):
    source = validate_phase(simulate_noisy_fringes(420)[1][:40])
    phase_filter = build_filter(method)
    tiled = run_tiled(phase_filter._replace(tile=2 * phase_filter.halo + 64), source)
    assert phase_error(tiled, run_tiled(phase_filter, source)) < 0.002


def test_dncnn_error_is_close_to_wft_on_fine_grains():
    truth, noisy = simulate_noisy_fringes(200)
    dncnn, wft = (phase_error(denoise(noisy, method=name), truth) for name in ("dncnn", "wft"))
    assert dncnn < 1.3 * wft


def test_an_iteration_is_one_more_pass():
    noisy = simulate_noisy_fringes(40)[1]
    once = denoise(noisy, method="dncnn", iterations=1)
    thrice = denoise(once, method="dncnn", iterations=2)
    assert phase_error(denoise(noisy, method="dncnn"), thrice) < 1e-5 < phase_error(once, thrice)


def test_sdcnn_has_lower_error_than_scaf_on_shearography():
    ratios = []
    for index in range(5):
        scene = simulate_indexed_scene((200, 200), "shearography", 5, index)
        sdcnn, scaf = (
            phase_error(denoise(scene.phase, method=name), scene.truth)
            for name in ("sdcnn", "scaf")
        )
        ratios.append(scaf / sdcnn)
    assert np.median(ratios) > 1.4


def test_sdcnn_is_as_accurate_with_estimated_as_with_true_noise_level():
    truth, noisy = simulate_noisy_fringes(128, snr=4)
    level = GREY_HALF_RANGE * np.sqrt(np.mean(1 - np.cos(noisy - truth)))
    estimated, exact, too_low = (
        phase_error(denoise(noisy, method="sdcnn", noise_level=noise_level), truth)
        for noise_level in (None, level, 0)
    )
    assert estimated == pytest.approx(exact, rel=0.1)
    assert too_low > 1.2 * exact


@pytest.mark.parametrize(("grain", "snr"), [(2, 12), (2, 3), (5, 6)])
def test_noise_level_estimate_is_unaffected_by_fringes(grain, snr):
    truth, noisy = simulate_noisy_fringes(200, grain, snr)
    estimated = np.median(estimate_noise_level(noisy, np.ones_like(noisy)))
    assert estimated == pytest.approx(np.sqrt(np.mean(1 - np.cos(noisy - truth))), rel=0.08)


def test_wavelet_transform_is_invertible_and_nearly_shift_invariant():
    image = np.random.default_rng(0).normal(size=(64, 96))
    assert abs(dtdwt.reconstruct_image(*dtdwt.decompose_image(image)) - image).max() < 1e-5
    lines = (np.tile(np.arange(128) == 40 + shift, (128, 1)) * 1.0 for shift in range(16))
    energies = np.array(
        [[np.sum(abs(x) ** 2) for x in dtdwt.decompose_image(line)[1]] for line in lines]
    )
    assert (np.ptp(energies, axis=0) < 0.15 * energies.mean(0)).all()


def test_wavelet_bands_separate_the_two_diagonals():
    y, x = np.indices((128, 128)) * 2 * np.pi * 11 / 128
    for wave, band in ((np.cos(x + y), 0), (np.cos(x - y), 1)):
        energies = (abs(dtdwt.decompose_image(wave)[1][2][:, 2]) ** 2).sum((1, 2))
        assert energies[band] > 50 * energies[1 - band]


def test_obnlm_preserves_a_step_edge():
    step = np.tile(np.where(np.arange(60) < 30, -0.7, 0.7), (40, 1))
    noisy = step + np.random.default_rng(0).normal(0, 0.1, step.shape)
    assert abs(obnlm.build_image_filter(1)(noisy, np.full(step.shape, 0.1)) - step).max() < 0.1


def test_missing_bm3d_package_is_reported(monkeypatch, noisy):
    monkeypatch.setitem(sys.modules, "bm3d", None)
    with pytest.raises(ValueError, match=r"non-commercial.*pip install bm3d"):
        denoise(noisy, method="bm3d")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dncnn", "iterations": 6}, "from 1 to 5"),
        ({"method": "sdcnn", "noise_level": -1}, "noise_level must be"),
        ({"method": "dtdwt", "strength": 0}, "strength must be"),
        ({"model": WEIGHTS_DIRECTORY / "sdcnn.onnx"}, "use method 'sdcnn'"),
        (
            {"method": "dncnn", "model": WEIGHTS_DIRECTORY / "default.onnx"},
            "holds the default network",
        ),
    ],
)
def test_invalid_options_are_reported(noisy, options, message):
    with pytest.raises(ValueError, match=message):
        denoise(noisy, **options)
