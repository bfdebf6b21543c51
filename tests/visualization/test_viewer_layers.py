"""The napari reader, which needs neither napari nor a display."""

import numpy as np
from PIL import Image

import unspeckle
from tests.workflows.shearograms import OPTICS, simulate_map
from unspeckle.visualization.viewer.layers import SOURCE_KEY, get_reader


def test_the_reader_declines_what_is_not_phase(tmp_path):
    colours = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(colours).save(tmp_path / "photograph.png")
    (tmp_path / "notes.txt").write_text("Panel 7, second attempt")
    (tmp_path / "truncated.tif").write_bytes(b"II*\0")
    (tmp_path / "empty").mkdir()
    for path in (*tmp_path.iterdir(), tmp_path / "missing.png"):
        assert get_reader(str(path)) is None, path


def test_the_reader_takes_the_optics_of_a_result(tmp_path):
    path = str(tmp_path / "result.nc")
    result = unspeckle.measure(simulate_map(), wavelength=532e-9, **OPTICS)
    unspeckle.save_result(path, result)
    ((shown, attributes, _),) = get_reader(path)(path)
    np.testing.assert_allclose(np.exp(1j * shown), np.exp(1j * result.raw_phase), atol=1e-5)
    source = attributes["metadata"][SOURCE_KEY]
    np.testing.assert_allclose([*source.pixel_size, *source.shear], [5e-4, 5e-4, 4e-3, 0])
