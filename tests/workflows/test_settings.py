"""Settings from set-up files."""

from pathlib import Path

import numpy as np
import pytest

from unspeckle import InputError, Settings, measure, measure_files, write_phase
from unspeckle.workflows.settings import get_setting_help, load_settings


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_setting_has_help():
    assert all(get_setting_help(name).endswith(".") for name in Settings.model_fields)


def test_settings_survive_their_json_form():
    settings = load_settings(
        wavelength="532 nm", illumination=["30; -30 deg", [(0, 1, 2), (0, -1, 2)], 0]
    )
    assert settings.direction_count == 3
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('steps = "0, 90, 180 deg"', (0, np.pi / 2, np.pi)),
        ('steps = ["0deg", "90°", 3]', (0, np.pi / 2, 3)),
        ('steps = "auto"', "auto"),
        ('pixel_size = "6.8e0 UM"', 6.8e-6),
        ('reference = "3,4"', (3, 4)),
        ('steps = "Carre"', "carre"),
        ('technique = "ESPI"', "espi"),
        ('method\N{NO-BREAK SPACE}= "\N{FULLWIDTH LATIN CAPITAL LETTER W}ft"', "wft"),
        ('model = "My\N{NO-BREAK SPACE}Model.onnx"', Path("My\N{NO-BREAK SPACE}Model.onnx")),
    ],
)
def test_quantities_are_read_with_their_units(text, value):
    Path("setup.toml").write_text(text, "utf-8")
    assert getattr(load_settings("setup.toml"), text.split()[0]) == pytest.approx(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wavelenght = 532e-9", "no setting 'wavelenght'; did you mean wavelength"),
        ("[optics]\nwavelength = 532e-9", "no setting 'optics'"),
        ("wavelength = 532", "must be in metres"),
        ("wavelength = -532e-9", "must be in metres"),
        ("wavelength = nan", "wavelength cannot be nan"),
        ("wavelength = true", "Expected a number"),
        ("wavelength = 532 nm", "not valid TOML"),
        ('wavelength = "532 nn"', "unit must be one of"),
        ('pixel_size = "6,8 um"', "decimal point"),
        ("pixel_size = 6.8", "must be in metres"),
        ("wavelength = 5e-7\nillumination = 30", "radians"),
        ("shear = 0.002", "shear needs wavelength"),
        ('wavelength = 5e-7\ntechnique = "shearography"', "needs the shear"),
        ('wavelength = 5e-7\nshear = 0.002\nstill_edge = "left"', "needs pixel_size"),
        ("wavelength = 5e-7\ndistance = 1", "distance needs pixel_size"),
        ('shear = "1, 0; 2, 0.1 mm"', "15° apart"),
        ('wavelength = 5e-7\nillumination = "30; -30 deg"\nshear = 1e-3', "one direction"),
        ('wavelength = 5e-7\nillumination = "30; -30 deg"\nremove_tilt = true', "mean strain"),
        ("wavelength = 5e-7\nillumination_distance = 1", "needs pixel_size"),
        ("wavelength = 5e-7\npixel_size = 1e-3\nillumination_distance = [1, 2]", "one for each"),
        ("wavelength = 5e-7\ntransmission = true\nshear = 1e-3", "cannot be combined"),
        ("frame_rate = 100", "for a series"),
        ('technique = "moire"', "espi, holography or shearography"),
        ('method = "median"', "method must be one of"),
        ('input = "phase"\nsideband = [0.2, 0.2]', "sideband does not apply"),
    ],
)
def test_an_invalid_setup_file_is_refused(text, message):
    Path("setup.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        measure(np.zeros((8, 8)), setup="setup.toml")


def test_the_pixel_size_of_a_file_satisfies_the_settings_that_need_one():
    phase = np.random.default_rng(0).normal(0.5, 0.1, (48, 64))
    write_phase("map.tif", phase, pixel_size=2e-4)
    settings = {"wavelength": 5e-7, "shear": 1e-3, "still_edge": "left", "method": "fast"}
    result = measure_files("map.tif", **settings)
    expected = 0.5 * 5e-7 / (4 * np.pi) / 1e-3 * 63 * 2e-4
    assert result.displacement[:, -1].mean() == pytest.approx(expected, rel=0.05)
