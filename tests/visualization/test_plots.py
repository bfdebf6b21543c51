from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import unspeckle
from tests.workflows.shearograms import SHAPE, simulate_map
from unspeckle.cli.app import main


def test_each_map_has_the_colours_of_its_kind():
    result = unspeckle.measure(simulate_map(), wavelength=532e-9, mask=np.indices(SHAPE)[1] > 9)
    images = [axes.images[0] for axes in unspeckle.plot(result).axes if axes.images]
    assert [each.get_cmap().name for each in images] == ["twilight", "twilight", "RdBu_r", "magma"]
    limit = 1e9 * float(abs(result.displacement).max())
    assert images[2].get_clim() == pytest.approx((-limit, limit))
    assert images[2].colorbar.ax.get_ylabel() == "nm; green: no data"


def test_the_commands_write_a_plot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("map.npy", simulate_map())
    for command in (
        "denoise map.npy -o a.tif",
        "unwrap a.tif",
        "measure a.tif",
        "export result.nc -o b.npy",
    ):
        assert main([*command.split(), "--plot", "plot.png"]) == 0
        assert np.asarray(Image.open("plot.png")).std() > 20
        Path("plot.png").unlink()
