"""The `reconstruct` command."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from unspeckle import load_result, preview_reconstruction
from unspeckle.cli.app import main
from unspeckle.simulation.recordings import lensless_fields, off_axis

OPTICS = {"wavelength": 532e-9, "pixel_size": 10e-6}
OPTIONS = ["--wavelength", "532nm", "--pixel-size", "10um", "--distance", "auto"]


@pytest.fixture(autouse=True)
def holograms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    change = 0.1 * np.indices((100, 100))[1]
    fields = lensless_fields(
        change, rng, object_pixel=4e-5, distance=0.4, sensor=(192, 192), **OPTICS
    )
    stack = off_axis(fields, (-0.3, 0.3), rng).astype(np.uint8)
    for name, hologram in zip(("a.png", "b.png"), stack, strict=True):
        Image.fromarray(hologram).save(name)
    return stack


def test_a_mask_drawn_on_the_amplitude_fits_the_measurement(capsys):
    assert main(["reconstruct", "a.png", "b.png", *OPTIONS, "--amplitude", "amplitude.png"]) == 0
    assert " ± " in capsys.readouterr().out
    assert Image.open("reconstruction.png").height > 1000
    amplitude = np.array(Image.open("amplitude.png"))
    assert main(["measure", "a.png", "b.png", *OPTIONS]) == 0
    result = load_result("result.nc")
    assert np.corrcoef(amplitude.ravel() ** 3.0, result.amplitude.values.ravel())[0, 1] > 0.9
    assert main(["reconstruct", "a.png"]) == 1
    assert main(["reconstruct", "a.png", "-o", "a.png", "--overwrite"]) == 1


def test_the_sweep_peaks_at_the_focus_without_a_distance(holograms):
    preview = preview_reconstruction(holograms, **OPTICS)
    assert preview.distance is None
    assert preview.sweep.distance[preview.sweep.sharpness.argmax()] == pytest.approx(0.4, rel=0.05)


def test_the_spectrum_is_shown_when_there_is_no_sideband(capsys):
    Image.fromarray(np.random.default_rng(0).poisson(80, (64, 64)).astype(np.uint8)).save("c.png")
    assert main(["reconstruct", "c.png"]) == 1
    assert "no sideband" in capsys.readouterr().err
    assert Path("reconstruction.png").exists()
