"""The files that release 0.1.0 stored, from tests/data/released."""

import json
from pathlib import Path

import h5netcdf
import numpy as np
import pytest
import xarray
import zarr

import unspeckle
from unspeckle.cli.app import main
from unspeckle.workflows.settings import load_settings

DIRECTORY = Path(__file__).parents[1] / "data" / "released"


def assert_holds_everything(result, arrays, attributes):
    """Compare with what the file's own library reads."""
    assert set(result.variables) == set(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(result[name], array[...], name)
        assert result[name].attrs.get("units") == array.attrs.get("units")
    for name, value in attributes.items():
        np.testing.assert_array_equal(result.attrs[name], value, name)
    assert result.unspeckle_format == 1
    unspeckle.Settings(**json.loads(result.settings))


def test_the_result_opens_whole():
    with h5netcdf.File(DIRECTORY / "result.nc") as file:
        result = unspeckle.load_result(DIRECTORY / "result.nc")
        assert_holds_everything(result, file.variables, file.attrs)


def test_the_series_opens_whole():
    group = zarr.open_group(DIRECTORY / "series.zarr", mode="r")
    result = unspeckle.load_result(DIRECTORY / "series.zarr")
    assert_holds_everything(result, dict(group.arrays()), group.attrs)


@pytest.mark.parametrize("arguments", [["result.nc"], ["series.zarr", "--state", "1"]])
def test_the_results_export_and_plot(arguments, tmp_path):
    path = DIRECTORY / arguments[0]
    outputs = ["-o", str(tmp_path / "copy.nc"), "--plot", str(tmp_path / "plot.png")]
    assert main(["export", str(path), *arguments[1:], *outputs]) == 0
    expected = unspeckle.load_result(path).isel(time=1, missing_dims="ignore")
    xarray.testing.assert_equal(unspeckle.load_result(tmp_path / "copy.nc"), expected)


def test_the_setup_file_and_the_map_reproduce_the_result():
    stored = unspeckle.load_result(DIRECTORY / "result.nc")
    stored_settings = load_settings(**json.loads(stored.settings) | {"input": None})
    assert load_settings(DIRECTORY / "setup.toml") == stored_settings
    result = unspeckle.measure_files(DIRECTORY / "map.npy", setup=DIRECTORY / "setup.toml")
    assert set(stored.variables) <= set(result.variables)
    assert set(stored.attrs) <= set(result.attrs)
    xarray.testing.assert_allclose(result.raw_phase, stored.raw_phase, atol=1e-5)
    for name in ("slope", "displacement"):
        assert result[name].units == stored[name].units
        sigma = np.hypot(result[f"{name}_sigma"], stored[f"{name}_sigma"])
        assert np.mean(abs(result[name] - stored[name]) < 2 * sigma) > 0.95
