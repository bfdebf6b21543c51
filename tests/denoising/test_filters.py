"""The classical filters, and tiling."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from unspeckle import denoise
from unspeckle.core.phase import validate_phase
from unspeckle.denoising.methods import build_filter
from unspeckle.denoising.tiling import run_tiled, split_axis
from unspeckle.metrics import phase_error
from unspeckle.simulation.scenes import simulate_indexed_scene


def build_convolution_matrices(length, window):
    """Stack the matrices that convolve a line with the windowed sinusoid of each frequency."""
    offsets = np.subtract.outer(np.arange(length), np.arange(length))
    taper = np.exp(-((offsets / window) ** 2) / 2) * (abs(offsets) <= 3 * window)
    taper /= np.linalg.norm(taper[length // 2])
    frequencies = np.linspace(-np.pi, np.pi, 6 * window, endpoint=False)
    matrices = [taper * np.exp(1j * frequency * offsets) for frequency in frequencies]
    return np.vstack(matrices, dtype=np.complex64)


def apply_published_wft(phase, window, threshold):
    """Convolve with each windowed sinusoid, apply a hard threshold, convolve again, and sum."""
    along_y, along_x = (build_convolution_matrices(length, window) for length in phase.shape)
    coefficients = along_y @ np.exp(1j * phase) @ along_x.T
    coefficients *= abs(coefficients) >= threshold
    return np.angle(along_y.conj().T @ coefficients @ along_x.conj())


@pytest.mark.parametrize("kind", ["holography", "severe"])
def test_wft_is_as_accurate_as_the_published_filter(kind):
    interior = np.s_[15:-15, 15:-15]
    relative_differences = []
    relative_errors = []
    for index in range(5):
        scene = simulate_indexed_scene((64, 72), kind, 3, index)
        truth = scene.truth[interior]
        published = apply_published_wft(scene.phase, 5, 2.4)[interior]
        actual = denoise(scene.phase, method="wft", window=5, threshold=2.4)[interior]
        published_error = phase_error(published, truth)
        relative_differences.append(phase_error(actual, published) / published_error)
        relative_errors.append(phase_error(actual, truth) / published_error)
    assert np.median(relative_differences) < 0.5
    assert np.median(relative_errors) < 1.05


def test_wft_returns_the_input_if_no_coefficient_passes(noisy):
    assert phase_error(denoise(noisy, method="wft", threshold=1000), noisy) < 1e-5


def test_scaf_is_the_repeated_mean_of_sine_and_cosine(noisy):
    expected = noisy
    for _ in range(4):
        expected = np.angle(ndimage.uniform_filter(np.exp(1j * expected), 3))
    interior = np.s_[4:-4, 4:-4]
    actual = denoise(noisy, method="scaf", passes=4)
    assert phase_error(actual[interior], expected[interior]) < 1e-5


@given(
    st.integers(1, 9000), st.integers(0, 300), st.sampled_from([1, 8, 32]), st.integers(700, 2048)
)
def test_tiles_cover_an_axis_once_with_their_halo(length, halo, stride, tile):
    indices = np.arange(length)
    covered = []
    for span in split_axis(length, halo, stride, tile):
        read = indices[span.read]
        keep = indices[span.keep]
        np.testing.assert_array_equal(read[span.inner], keep)
        assert len(read) <= tile
        assert read[0] % stride == 0
        assert read[0] <= max(keep[0] - halo, 0)
        assert read[-1] >= min(keep[-1] + halo, length - 1)
        covered.extend(keep)
    assert covered == list(indices)


@pytest.mark.parametrize("method", ["default", "fast", "wft", "scaf"])
@pytest.mark.parametrize("kind", ["holography", "coarse", "missing"])
def test_tiled_and_whole_results_agree(method, kind):
    scene = simulate_indexed_scene((300, 1500), kind, 1, 0)
    field = scene.amplitude * np.exp(1j * scene.phase)
    source = validate_phase(field if kind == "missing" else scene.phase)
    phase_filter = build_filter(method)
    whole, tiled = (run_tiled(phase_filter._replace(tile=tile), source) for tile in (1500, 900))
    assert phase_error(tiled, whole) < 0.1 * phase_error(whole, scene.truth)
