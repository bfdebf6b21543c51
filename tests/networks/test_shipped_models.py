"""The default and the fast network: lower bounds on their quality, and their symmetries."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

from unspeckle import denoise, estimate
from unspeckle.core.phase import wrap_phase
from unspeckle.metrics import phase_error, residue_count
from unspeckle.models.runtime import WEIGHTS_DIRECTORY, load_model
from unspeckle.simulation import surfaces
from unspeckle.simulation.scenes import simulate_indexed_scene
from unspeckle.simulation.speckle import Pupil, observe


@pytest.mark.parametrize(
    ("kind", "min_default_gain", "min_fast_gain"),
    [
        ("holography", 2.0, 1.1),
        ("shearography", 1.8, 1.1),
        ("dense", 1.5, 1.1),
        ("severe", 1.5, 1.1),
        ("coarse", 1.5, 1.1),
        ("edges", 1.3, 1.1),
        ("missing", 1.5, 1.1),
        ("defects", 1.5, 1.1),
        ("specular", 1.5, 1.1),
        ("rough", 1.0, 1.0),
    ],
)
def test_the_networks_beat_the_published_wft_setting(kind, min_default_gain, min_fast_gain):
    scenes = [simulate_indexed_scene((320, 320), kind, 11, index) for index in range(5)]

    def compute_errors(method):
        return [
            phase_error(denoise(s.phase, method=method), s.truth, mask=s.scored) for s in scenes
        ]

    wft_errors = np.array(compute_errors("wft"))
    assert np.median(wft_errors / compute_errors("default")) > min_default_gain
    assert np.median(wft_errors / compute_errors("fast")) > min_fast_gain


@pytest.mark.parametrize("row_count", [384, 575, 701])
def test_the_fast_networks_halves_meet_without_a_seam(row_count):
    scene = simulate_indexed_scene((row_count, 150), "severe", 1, 0)
    (whole,) = load_model("fast").run(
        ["clean"], phase=scene.phase, weight=np.ones_like(scene.phase)
    )
    row_errors = np.sqrt(np.mean(wrap_phase(denoise(scene.phase, method="fast") - whole) ** 2, 1))
    assert row_errors.max() < 0.3 * phase_error(whole, scene.truth)


@pytest.mark.parametrize("width", [4, 12])
def test_a_small_defect_keeps_its_height(width):
    defect, _ = surfaces.build_gaussian_defect((200, 200), (90, 110), width, shear_angle=1)
    background = 0.1 * np.arange(200)
    field = observe(background + 1.5 * defect, np.random.default_rng(0), pupil=Pupil((2, 2)))
    recovered = wrap_phase(denoise(np.angle(field)) - background)
    assert np.sum(recovered * defect) / np.sum(defect**2) == pytest.approx(1.5, rel=0.15)


@pytest.mark.parametrize("width", [3, 6, 12])
def test_around_a_defect_the_default_beats_the_best_wft_setting(width):
    rng = np.random.default_rng(width)
    shape = (320, 320)
    truth = surfaces.scale_to_slope(surfaces.sample_gaussian_field(shape, 80, rng), 0.1)
    scored = np.zeros(shape, bool)
    for centre in itertools.product((60, 160, 260), repeat=2):
        angle = rng.choice([None, rng.uniform(0, np.pi)])
        defect, nearby = surfaces.build_gaussian_defect(shape, centre, width, shear_angle=angle)
        truth += rng.uniform(1, 2) * defect
        scored |= nearby
    raw = np.angle(observe(truth, rng, pupil=Pupil((2, 2))))
    wft_error = min(
        phase_error(denoise(raw, method="wft", window=window, threshold=limit), truth, mask=scored)
        for window, limit in itertools.product((3, 5, 10), (1, 2))
    )
    assert wft_error / phase_error(denoise(raw), truth, mask=scored) > 1.4


def test_amplitude_lowers_the_error():
    scenes = [simulate_indexed_scene((256, 256), "severe", 2, index) for index in range(4)]
    from_phase = sum(phase_error(denoise(s.phase), s.truth) for s in scenes)
    from_field = sum(
        phase_error(denoise(s.amplitude * np.exp(1j * s.phase)), s.truth) for s in scenes
    )
    assert from_field < 0.97 * from_phase


@pytest.mark.parametrize("method", ["default", "fast"])
@pytest.mark.parametrize("grain", [1, 4])
def test_pure_noise_does_not_become_fringes(grain, method):
    y, x = np.mgrid[-200:200, -200:200]
    radius = np.hypot(x, y)
    rng = np.random.default_rng(0)
    background = observe(0.0 * x, rng, pupil=Pupil((grain, grain)), coherence=0)
    raw = np.angle(np.where(radius < 90, observe(0.3 * x, rng), background))
    clean = denoise(raw, method=method)
    assert residue_count(clean, mask=radius < 86) == 0
    assert residue_count(clean, mask=radius > 110) > 0.8 * residue_count(raw, mask=radius > 110)


@pytest.mark.parametrize("method", ["default", "fast"])
def test_the_edge_of_a_part_is_denoised_too(method):
    rng = np.random.default_rng(0)
    x = np.tile(np.arange(300), (200, 1))
    raw = np.where(x < 150, np.angle(observe(0.05 * x, rng)), rng.uniform(-np.pi, np.pi, x.shape))
    assert phase_error(denoise(raw, method=method), 0.05 * x, mask=abs(x - 148) < 2) < 0.12


@pytest.mark.parametrize(("method", "max_fraction"), [("default", 0.05), ("fast", 0.15)])
def test_a_constant_added_to_the_input_passes_through(scene, method, max_fraction):
    expected = denoise(scene.phase, method=method)
    tolerance = max_fraction * phase_error(expected, scene.truth)
    for constant in np.linspace(-np.pi, np.pi, 12):
        shifted = denoise(wrap_phase(scene.phase + constant), method=method)
        assert phase_error(shifted - constant, expected) < tolerance


@pytest.mark.parametrize("method", ["default", "fast"])
@pytest.mark.parametrize("shape", [(139, 170), (200, 150)])
def test_no_pixel_beside_the_padding_depends_on_the_absolute_phase(method, shape):
    phase = simulate_indexed_scene(shape, "shearography", 3, 5).phase
    expected = estimate(phase, method=method)
    change = wrap_phase(denoise(wrap_phase(phase + 2.5), method=method) - 2.5 - expected.phase)
    assert np.max(np.abs(change) / expected.sigma) < 0.2


@pytest.mark.parametrize("flip", [np.flipud, np.fliplr, np.transpose, np.negative])
def test_a_flip_changes_the_result_by_much_less_than_its_uncertainty(scene, flip):
    result = estimate(scene.phase)
    change = wrap_phase(flip(denoise(flip(scene.phase))) - result.phase)
    assert np.sqrt(np.mean((change / result.sigma) ** 2)) < 0.45


def test_a_map_without_noise_is_returned_unchanged(fringes):
    assert phase_error(denoise(wrap_phase(fringes)), fringes) < 5e-4


def test_the_shipped_files_are_small():
    assert max(path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()) < 5_000_000


def test_inference_needs_no_torch_and_starts_no_telemetry(tmp_path):
    # With its telemetry on, ONNX Runtime keeps a device identifier in the user's directories.
    environment = {
        key: value
        for key, value in os.environ.items()
        if key not in ("CI", "ORT_DISABLE_TELEMETRY")
    }
    environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"), str(tmp_path))
    program = (
        "import sys, unspeckle\n"
        "assert 'numpy' not in sys.modules\n"
        "unspeckle.denoise([[0.1, 0.2], [0.3, 0.4]])\n"
        "assert not {'torch', 'scipy', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert not list(tmp_path.iterdir())
