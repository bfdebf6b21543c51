"""The function, the command, a series and the viewer give the same numbers for any settings."""

import json
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import unspeckle
from unspeckle.cli.app import main
from unspeckle.models.runtime import WEIGHTS_DIRECTORY
from unspeckle.simulation.recordings import stepped_frames
from unspeckle.visualization.viewer.model import ViewerModel
from unspeckle.workflows.chain import list_result_variables
from unspeckle.workflows.settings import load_settings

Y, X = np.indices((56, 72))
OPTICS = {"wavelength": "532 nm", "pixel_size": "0.5 mm"}
SETUPS = [
    {},
    {"wavelength": 633e-9, "illumination": "25 deg"},
    OPTICS | {"illumination": [1, 1, 3], "illumination_distance": 0.3},
    OPTICS | {"illumination": ["30 deg", "-30 deg"]},
    OPTICS | {"shear": "4 mm"},
    OPTICS | {"shear": ["4 mm", "1 mm"], "still_edge": "left"},
    OPTICS | {"shear": ["0 mm", "3.2 mm"], "still_edge": "both"},
    OPTICS | {"transmission": True},
]
LEVELLINGS = [
    {},
    {"reference": [5, 6]},
    {"reference": [0, 0, 56, 12]},
    {"reference": [0, 0, 56, 16], "remove_tilt": True},
    {"reference": [0, 0, 20, 72], "aberration": "zernike"},
]
METHODS = [
    {},
    {"method": "scaf"},
    {"method": "fast", "model": str(WEIGHTS_DIRECTORY / "fast.onnx")},
]


# Shrinking a failure would run the four interfaces for minutes.
@settings(max_examples=15, phases=[Phase.generate])
@given(
    setup=st.sampled_from(SETUPS),
    levelling=st.sampled_from(LEVELLINGS),
    method=st.sampled_from(METHODS),
    flip_sign=st.booleans(),
    is_masked=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_every_interface_gives_the_same_numbers(
    setup, levelling, method, flip_sign, is_masked, seed
):
    options = setup | levelling | method | {"flip_sign": flip_sign}
    change = 5 * np.exp(-((X - 42) ** 2 + (Y - 30) ** 2) / 200)
    before, after = map(
        unspeckle.field_from_frames, stepped_frames(change, np.random.default_rng(seed))
    )
    field = after * before.conj()
    mask = (X + Y < 110) | (not is_masked)
    expected = unspeckle.measure(field, mask=mask, **options)
    loaded_settings = load_settings(**options)
    names = list_result_variables(loaded_settings)

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        setup_path = directory / "setup.toml"
        setup_path.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in options.items()))
        np.save(directory / "field.npy", field)
        np.save(directory / "mask.npy", mask)
        paths = [directory / "field.npy", "-o", directory / "result.nc", "--setup", setup_path]
        assert main(["measure", *map(str, paths), "--mask", str(directory / "mask.npy")]) == 0
        series = unspeckle.measure_series(
            np.stack([field, field]),
            directory / "series.zarr",
            setup=setup_path,
            mask=mask,
            series="totals",
        )
        results = {
            "command": unspeckle.load_result(directory / "result.nc"),
            "series": series.isel(time=1).load(),
            "viewer": ViewerModel(field, mask, loaded_settings).result_maps,
        }
    for interface, result in results.items():
        for name in names:
            values = expected[name].where(expected.valid)
            tolerance = 1e-5 * float(abs(values).max())
            np.testing.assert_allclose(
                result[name], values, 1e-4, tolerance, err_msg=f"{name} of the {interface}"
            )
