"""Published measurements, read from the directory UNSPECKLE_REAL_DATA. They are not shipped."""

import os
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import unspeckle
from unspeckle.metrics import phase_error, residue_count

REAL = Path(os.environ.get("UNSPECKLE_REAL_DATA", "absent"))
pytestmark = [
    pytest.mark.skipif(not REAL.is_dir(), reason="needs UNSPECKLE_REAL_DATA"),
    pytest.mark.filterwarnings("ignore::unspeckle.SeparateRegionsWarning"),
]


def test_the_die_comes_into_focus():
    hologram = unspeckle.read_frames(REAL / "holograms/ulf7.BMP")[0]
    optics = {"wavelength": 632.8e-9, "pixel_size": 6.8e-6}

    def compute_contrast(**options):
        image = abs(unspeckle.reconstruct(hologram, **optics, **options))
        return np.sum(ndimage.gaussian_gradient_magnitude(image, 3) ** 2)

    reconstruction = unspeckle.Reconstruction(hologram, distance="auto", **optics)
    assert reconstruction.distance == pytest.approx(1.054, rel=0.1)
    assert compute_contrast(distance=1.054) > 1.3 * compute_contrast(distance=0.6)


def test_two_image_plane_holograms_need_no_settings():
    result = unspeckle.measure(*unspeckle.read_frames(REAL / "holograms/NZ[23].bmp"))
    plate = result.isel(y=slice(320, 740), x=slice(160, 860))
    assert plate.valid.all()
    assert residue_count(plate.phase.values) == 0
    assert np.ptp(plate.unwrapped.values) > 5 * 2 * np.pi


def test_correlation_fringes_give_one_map_with_or_without_their_steps():
    frames = unspeckle.read_frames(REAL / "espi/Corre4?")
    equal_steps, fitted_steps = (unspeckle.measure(frames, steps=steps) for steps in (None, "auto"))
    assert equal_steps.valid.mean() > 0.98
    assert phase_error(equal_steps.phase.values, fitted_steps.phase.values) < 0.2


def test_the_medal_rotates_between_its_two_states():
    states = [
        unspeckle.read_frames(REAL / f"other/{name}-amp.png")[0]
        * np.exp(1j * unspeckle.read_phase(REAL / f"other/{name}-ph.png"))
        for name in "ab"
    ]
    line = unspeckle.measure(*states).unwrapped.values[400, 100:700]
    assert abs(np.ma.corrcoef(np.ma.masked_invalid(line), np.arange(600))[0, 1]) > 0.99


@pytest.mark.filterwarnings("ignore:Interface")
def test_the_cell_agrees_with_qpretrieve():
    qpretrieve = pytest.importorskip("qpretrieve")
    with np.load(REAL / "holograms/hologram_cell.npz") as file:
        cell = file["data"]
        background = file["bg_data"]
    expected = qpretrieve.OffAxisHologram(np.stack([cell, background])).run_pipeline()
    assert (
        phase_error(unspeckle.reconstruct(cell, reference=background), expected[0] / expected[1])
        < 0.03
    )


@pytest.mark.parametrize("path", sorted(REAL.glob("shearography/*.png")), ids=lambda x: x.stem)
def test_faulty_parts_have_indications_and_sound_ones_none(path):
    assert bool(unspeckle.find_defects(unspeckle.read_phase(path))) == ("fault" in path.name)


def test_the_three_bulges_are_the_largest_indications():
    indications = unspeckle.find_defects(unspeckle.read_phase(REAL / "espi/ESPI4.tif"))
    positions = sorted(
        (x.row, x.column) for x in sorted(indications, key=lambda x: -abs(x.peak_phase))[:3]
    )
    np.testing.assert_allclose(positions, [(232, 181), (300, 300), (362, 177)], atol=6)
