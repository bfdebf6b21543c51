"""Spectra, modes, their exports and velocity, against closed forms."""

import numpy as np
import pytest
import pyuff
import xarray
from PIL import Image
from scipy import ndimage, signal

import unspeckle
from unspeckle import InputError, find_modes, vibration
from unspeckle.cli.app import main
from unspeckle.measurement.motion import compute_velocity

FRAME_RATE = 1e4
NOISE = 1e-9
Y, X = np.mgrid[:17, :25] / np.reshape([16, 24], (2, 1, 1))
# Frequency, damping ratio, and complex shape.
CLOSE_MODES = [
    (400, 0.02, 170e-9j * np.sin(np.pi * X) * np.sin(np.pi * Y)),
    (1000, 0.01, 80e-9j * np.sin(2 * np.pi * X) * np.sin(np.pi * Y)),
    (1000 + FRAME_RATE / 192, 0.015, -40e-9j * np.sin(np.pi * X) * np.sin(2 * np.pi * Y)),
]


def simulate_motion(modes, state_count, start_time=0.0):
    time = np.maximum(np.arange(state_count) / FRAME_RATE - start_time, 0)[:, None, None]
    motion = np.zeros((state_count, *X.shape))
    for frequency, damping_ratio, shape in modes:
        pole = 2 * np.pi * frequency * complex(-damping_ratio, np.sqrt(1 - damping_ratio**2))
        motion += (shape * np.exp(pole * time)).real
    return motion


def build_series(motion, *, is_summed=False, missing=()):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=motion.shape), (0, 1, 1))
    noise *= NOISE / noise.std()
    values = motion + (noise.cumsum(0) if is_summed else noise)
    is_missing = np.isin(np.arange(len(motion)), missing)
    values[is_missing] = np.nan
    return xarray.Dataset(
        {
            "displacement": (("time", "y", "x"), values.astype(np.float32), {"units": "m"}),
            "missing": ("time", is_missing),
        },
        {
            "time": ("time", np.arange(len(motion)) / FRAME_RATE, {"units": "s"}),
            "y": ("y", 0.016 * Y[:, 0], {"units": "m"}),
            "x": ("x", 0.024 * X[0], {"units": "m"}),
        },
        {"unspeckle_format": 1},
    )


@pytest.mark.parametrize(("is_summed", "missing"), [(False, ()), (True, (0, 40, 41, 90))])
def test_modes_one_bin_apart_are_separated_with_calibrated_uncertainty(is_summed, missing):
    series = build_series(simulate_motion(CLOSE_MODES, 192), is_summed=is_summed, missing=missing)
    modes = find_modes(series.chunk(time=50))
    assert modes.sizes["mode"] == len(CLOSE_MODES)
    for number, (frequency, damping_ratio, shape) in enumerate(CLOSE_MODES, 1):
        mode = modes.sel(mode=number)
        assert abs(mode.frequency - frequency) < 5 * mode.frequency_sigma < 0.003 * frequency
        damping_error = abs(mode.damping_ratio - damping_ratio)
        assert damping_error < 5 * mode.damping_ratio_sigma < 0.1 * damping_ratio
        expected = shape * np.exp(-damping_ratio * 2 * np.pi * frequency * modes.start_time)
        normalised_error = abs(mode["shape"] - expected) / mode.amplitude_sigma / np.sqrt(2)
        assert 0.5 < np.sqrt(np.mean(normalised_error**2)) < 2


@pytest.mark.parametrize("start_time", [0, 23e-4])
def test_vibration_gives_the_initial_amplitude_of_an_impact(start_time):
    shape = CLOSE_MODES[0][2]
    result = vibration(build_series(simulate_motion([(1200, 0.05, shape)], 128, start_time)))
    assert result.start_time == pytest.approx(start_time)
    assert result.damping_ratio == pytest.approx(0.05, rel=0.02)
    assert float(result.amplitude.max()) == pytest.approx(170e-9, rel=0.02)
    assert float(result.spectrum.idxmax()) == pytest.approx(1200, abs=100)


def test_vibration_reports_one_of_two_close_tones_without_leakage():
    tones = [(1000, 0, CLOSE_MODES[0][2]), (1100, 0, CLOSE_MODES[1][2] * np.exp(1j))]
    series = build_series(simulate_motion(tones, 96))
    for requested, (frequency, _, shape) in zip((None, "1.1 kHz"), tones, strict=True):
        result = vibration(series, requested)
        assert result.attrs["frequency"] == pytest.approx(frequency, abs=1)
        assert result.damping_ratio == 0
        measured = result.amplitude * np.exp(1j * result.phase)
        np.testing.assert_allclose(measured, shape, atol=2 * NOISE)


def test_random_excitation_is_not_taken_for_modes():
    pole = np.exp(0.6j - 0.002)
    force = np.random.default_rng(0).normal(0, 10e-9, 2300)
    response = signal.lfilter([1], [1, -2 * pole.real, abs(pole) ** 2], force)[-300:]
    series = build_series(response[:, None, None] * np.sin(np.pi * X))
    with pytest.raises(InputError, match="not a free decay"):
        find_modes(series)
    assert vibration(series).attrs["frequency"] == pytest.approx(955, rel=0.05)


@pytest.mark.parametrize("is_summed", [False, True])
def test_series_that_cannot_be_analysed_is_refused_with_the_cause(is_summed, tmp_path):
    series = build_series(np.zeros((40, *X.shape)), is_summed=is_summed)
    in_radians = series.rename(displacement="unwrapped").copy(deep=True)
    in_radians.unwrapped.attrs["units"] = "rad"
    for call, message in (
        (lambda: vibration(series.assign_coords(time=np.arange(40))), "frame_rate"),
        (lambda: vibration(series.drop_isel(time=7)), "equal intervals"),
        (lambda: vibration(series), "no frequency stands out"),
        (lambda: find_modes(series), "no mode stands out"),
        (lambda: vibration(series, 6000), "half its frame rate"),
        (lambda: vibration(series.isel(time=slice(5))), "16 states"),
        (lambda: unspeckle.save_result(tmp_path / "a.uff", vibration(in_radians, 2e3)), "wavel"),
    ):
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.filterwarnings("error::DeprecationWarning:unspeckle")
def test_commands_export_modes_and_shapes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    series = build_series(simulate_motion(CLOSE_MODES[:2], 96))
    series["displacement"][:, :3, :4] = np.nan
    series.to_zarr("plate.zarr", consolidated=False)

    assert main(["modes", "plate.zarr"]) == 0
    assert "mode 2: " in capsys.readouterr().out
    modes = unspeckle.load_result("modes.nc")
    xarray.testing.assert_allclose(modes, find_modes(series), atol=1e-12)
    unspeckle.save_result("modes.uff", modes)
    units, nodes, elements, *shapes = pyuff.UFF("modes.uff").read_datasets()
    assert (units["units_code"], units["length"]) == (1, 1)
    assert len(nodes["node_nums"]) == X.size - 12
    positions = np.array(nodes["x"]) + 1j * np.array(nodes["y"])
    corners = positions[np.array([element["nodes_nums"] for element in elements[94]]) - 1]
    signed_areas = np.sum(corners.conj() * np.roll(corners, -1, 1), 1).imag / 2
    np.testing.assert_allclose(signed_areas, np.full(16 * 24 - 12, 1e-6), rtol=1e-3)
    for dataset, (frequency, damping_ratio, shape) in zip(shapes, CLOSE_MODES[:2], strict=True):
        assert abs(dataset["eig"]) / (2 * np.pi) == pytest.approx(frequency, rel=0.003)
        assert -np.cos(np.angle(dataset["eig"])) == pytest.approx(damping_ratio, rel=0.1)
        expected = shape[np.isfinite(series.displacement[0])]
        np.testing.assert_allclose(dataset["r3"], expected, atol=3 * NOISE)

    arguments = ["plate.zarr", "--frequency", "400Hz", "-o", "shape.uff", "--animation", "a.gif"]
    assert main(["vibration", *arguments]) == 0
    _, nodes, _, shape, spectrum = pyuff.UFF("shape.uff").read_datasets()
    assert shape["freq"] == 400
    assert spectrum["rsp_node"] == shape["node_nums"][abs(shape["r3"]).argmax()]
    assert (spectrum["ordinate_spec_data_type"], spectrum["ordinate_len_unit_exp"]) == (1, 2)
    np.testing.assert_allclose(spectrum["data"], vibration(series, 400).spectrum ** 2, rtol=1e-4)
    with Image.open("a.gif") as animation:
        colours = []
        for index in (5, 15):  # the extremes of a shape with a phase of π/2
            animation.seek(index)
            centre = (animation.width * 2 // 5, animation.height // 2)
            red, _, blue = animation.convert("RGB").getpixel(centre)
            colours.append("red" if red > blue else "blue")
    assert colours == ["blue", "red"]


@pytest.mark.parametrize("cycles_per_frame", [0.001, 0.05, 0.175, 0.3, 0.4])
def test_velocity_is_accurate_across_the_band(cycles_per_frame):
    angles = 2 * np.pi * cycles_per_frame * np.arange(60.0)[:, None, None]
    velocity = compute_velocity(np.sin(angles), 2.0, range(60)) / (4 * np.pi * cycles_per_frame)
    np.testing.assert_allclose(velocity[12:-12], np.cos(angles)[12:-12], atol=0.005)
    assert np.isnan(velocity[[0, 2, -3, -1]]).all()
