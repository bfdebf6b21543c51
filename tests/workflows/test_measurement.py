"""From simulated recordings to metres, through the function, the command and the files."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray
from PIL import Image
from scipy.io import loadmat

import unspeckle
from tests.workflows.experiments import draw_experiment
from unspeckle import Settings, measure
from unspeckle.cli.app import main
from unspeckle.core.phase import wrap_phase
from unspeckle.metrics import phase_error
from unspeckle.models.runtime import WEIGHTS_DIRECTORY, load_model
from unspeckle.simulation.camera import Camera
from unspeckle.simulation.recordings import lensless_fields, off_axis, stepped_frames
from unspeckle.simulation.sdcnn_paper import CARRE_STEPS, simulate_correlation_fringes
from unspeckle.simulation.speckle import Pupil, simulate_beams, simulate_speckle_pair

WAVELENGTH = 532e-9
PHASE_PER_METRE = 4 * np.pi / WAVELENGTH
Y, X = np.mgrid[-192:192, -208:208]


def compute_bulge(x=X, y=Y):
    return 1e-6 * np.exp(-((x - 8) ** 2 + (y + 5) ** 2) / (2 * 50**2))


def assert_measured(result, truth, max_rms, where=True):
    """Assert an RMS error of the displacement under `max_rms` metres, which its sigma covers."""
    error = np.where(where, result.displacement - truth, np.nan)
    is_scored = np.isfinite(error)
    assert is_scored.sum() > 0.99 * np.broadcast_to(where, error.shape).sum()
    assert np.sqrt(np.mean(error[is_scored] ** 2)) < max_rms
    assert np.mean((abs(error) < 2 * result.displacement_sigma.values)[is_scored]) > 0.88


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def frames():
    change = 5 * np.exp(-(X**2 + Y**2) / 900)[144:240, 150:270]
    return stepped_frames(change, np.random.default_rng(0)).astype(np.uint8)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_espi_measures_a_bulge_within_a_nanometre(rng):
    oblique = 2 * np.pi / WAVELENGTH * (1 + np.cos(0.5))
    phase = oblique * compute_bulge() + 0.7
    before, after = stepped_frames(phase, rng)
    result = measure(
        before, after, wavelength=WAVELENGTH, illumination=0.5, reference=(0, 0, 384, 20)
    )
    assert_measured(result, compute_bulge(), 1e-9)
    assert result.attrs["saturated_share"] == np.mean(
        (before == 255).any(0) | (after == 255).any(0)
    )


@pytest.mark.parametrize("method", ["default", "fast"])
def test_two_sigma_covers_the_flat_area_beside_a_bulge(method, rng):
    phase = PHASE_PER_METRE * compute_bulge()
    results = [measure(*stepped_frames(phase, rng), method=method) for _ in range(6)]
    is_covered = [abs(wrap_phase(x.phase.values - phase)) < 2 * x.sigma.values for x in results]
    coverage = np.mean(is_covered, 0)
    assert 0.90 < coverage.mean() < 0.98
    assert 0.90 < coverage[phase < 0.1].mean() < 0.98


@pytest.mark.parametrize("carrier", [(0.3, 0.3), (-0.3, 0.3)])
def test_fresnel_holography_measures_a_bulge_within_a_nanometre(carrier, rng):
    optics = {"wavelength": WAVELENGTH, "pixel_size": 10e-6, "distance": 1.2}
    pixel = WAVELENGTH * 1.2 / (1280 * 10e-6)  # padding by 1.25 makes grains of 2.5 pixels
    y, x = np.mgrid[-170:170:0.5, -170:170:0.5]
    fields = lensless_fields(
        PHASE_PER_METRE * compute_bulge(x, y),
        rng,
        object_pixel=pixel / 2,
        sensor=(1024, 1024),
        **optics,
    )
    holograms = off_axis(fields, carrier, rng)
    result = measure(*holograms, padding=1280, reference=(480, 480, 800, 500), **optics)
    assert float(result.x[1]) == float(result.y[1]) == pytest.approx(pixel)
    centre = 640 + 1280 * (np.array(carrier) - result.attrs["sideband"])
    y, x = np.indices((1280, 1280)) - centre[:, None, None]
    truth = compute_bulge(x, y) - compute_bulge(x, y)[480:800, 480:500].mean()
    assert_measured(result, truth, 1e-9, np.maximum(abs(x), abs(y)) < 168)
    assert not result.valid.values[np.maximum(abs(x), abs(y)) > 178].any()


@pytest.mark.parametrize("edge", ["left", "both"])
def test_shearography_measures_a_bulge_within_three_nanometres(edge, rng):
    difference = compute_bulge(X + 10) - compute_bulge(X - 10)
    before, after = stepped_frames(PHASE_PER_METRE * difference, rng, technique="shearography")
    result = measure(
        before, after, wavelength="532 nm", shear="2 mm", pixel_size="0.1 mm", still_edge=edge
    )
    assert_measured(result, compute_bulge(), 3e-9)
    error = (result.displacement - compute_bulge()).to_numpy()
    sigma = result.displacement_sigma.to_numpy()
    assert sigma.mean() < 4e-9
    assert np.sqrt(np.mean((error / sigma) ** 2)) < 2
    assert np.mean(abs(result.slope - difference / 2e-3) < 2 * result.slope_sigma) > 0.9


def test_spatial_carrier_shearography_measures_the_slope(rng):
    change = PHASE_PER_METRE * (compute_bulge(X + 10) - compute_bulge(X - 10))
    carrier = np.exp(2j * np.pi * 0.3 * (X + 0.3 * Y))
    states = simulate_beams(change, rng, "shearography", Pupil((16, 16)), 0.98)
    images = [Camera().expose_frame(abs(one + other * carrier) ** 2, rng) for one, other in states]
    result = measure(*images, wavelength=WAVELENGTH, shear=2e-3)
    assert "displacement" not in result
    assert phase_error(result.slope.values * 2e-3 * PHASE_PER_METRE, change) < 0.15


def test_each_kind_of_input_is_detected(fringes, rng):
    change = fringes / 3
    fields = np.stack(simulate_speckle_pair(change, Pupil((8, 8)), 0.98, rng))
    cases = [
        ("holograms", off_axis(fields, (-0.3, -0.3), rng), {}),
        ("holograms", off_axis(fields, (-0.3, -0.3), rng) / 255, {}),
        ("holograms", off_axis(fields, (-0.3, -0.3), rng) / 255 - 0.3, {}),
        ("phase", fields, {}),
        ("phase", np.angle(fields), {}),
        ("phase", np.angle(fields) % (2 * np.pi), {}),
        ("phase", [wrap_phase(change)], {}),
        ("fringes", [simulate_correlation_fringes(change, 2, rng)], {"steps": CARRE_STEPS}),
        ("frames", [[9 + np.cos(change + k * np.pi / 2) for k in range(4)]], {}),
    ]
    for kind, states, settings in cases:
        result = measure(*states, **settings)
        assert result.attrs["input"] == kind
        assert "displacement" not in result
        assert phase_error(result.unwrapped.values, change) < 0.12
    flipped = measure(*fields, flip_sign=True)
    assert phase_error(flipped.phase.values, -change) < 0.12


def test_dead_pixels_are_interpolated_and_a_saturated_area_is_no_data(frames):
    degraded = frames.copy()
    degraded[:, :, 10, 10] = degraded[:, :, 60:80, 20:40] = 255
    result = measure(*degraded)
    assert result.valid[10, 10]
    assert not result.valid[61:79, 21:39].any()
    assert result.attrs["unmodulated_share"] == pytest.approx(401 / (96 * 120), abs=1e-3)


def test_a_classical_method_has_at_least_the_uncertainty_of_the_network(frames):
    default = measure(*frames)
    scaf = measure(*frames, method="scaf")
    assert phase_error(default.phase.values, scaf.phase.values) > 0.01
    assert (scaf.sigma >= default.sigma).all()


def test_a_model_goes_to_the_method_that_it_was_trained_for(frames):
    result = measure(*frames, method="fast", model=WEIGHTS_DIRECTORY / "fast.onnx")
    assert result.attrs["model_sha256"] == load_model("fast").sha256
    np.testing.assert_array_equal(result.phase, measure(*frames, method="fast").phase)
    with pytest.raises(ValueError, match="use method 'fast'"):
        measure(*frames, method="scaf", model=WEIGHTS_DIRECTORY / "fast.onnx")


def test_the_command_equals_the_function_however_the_frames_are_named(frames, capsys):
    for name, stack in zip(("a", "b"), frames, strict=True):
        Path(name).mkdir()
        tifffile.imwrite(f"{name}.tif", stack, photometric="minisblack")
        for number, frame in zip((8, 9, 10, 11), stack, strict=True):
            Image.fromarray(frame).save(f"{name}/frame{number}.png")
    Path("setup.toml").write_bytes(
        'wavelength = "0.6 µm"\r\npixel_size = "0.2 mm"\r\n'.encode("utf-8-sig")
    )
    expected = measure(*frames, wavelength=600e-9, pixel_size=2e-4, illumination=-np.pi / 6)
    after_files = [f"b/frame{number}.png" for number in (8, 9, 10, 11)]
    for states in (
        ["a", "b"],
        ["a/*.png", "b.tif"],
        ["--before", "a.tif", "--after", *after_files],
    ):
        options = ["--setup", "setup.toml", "--illumination", "-30deg", "--overwrite"]
        assert main(["measure", *states, *options]) == 0
        xarray.testing.assert_allclose(unspeckle.load_result("result.nc"), expected, atol=0)
    assert "% saturated" in capsys.readouterr().out


def test_a_result_describes_itself_and_exports(frames):
    result = measure(
        *frames, wavelength=WAVELENGTH, pixel_size=(2e-4, 1e-4), mask=X[:96, :120] > -200
    )
    unspeckle.save_result("out.h5", result)
    with xarray.open_dataset("out.h5") as saved:
        xarray.testing.assert_identical(saved, result)
        assert (saved.displacement.units, saved.x.units, float(saved.y[1])) == ("m", "m", 2e-4)
        assert saved.attrs["model_sha256"] == load_model("default").sha256
        assert Settings(**json.loads(saved.attrs["settings"])).wavelength == WAVELENGTH
    readers = {
        "out.tif": tifffile.imread,
        "out.npy": np.load,
        "out.csv": lambda path: np.loadtxt(path, np.float32, delimiter=","),
        "out.mat": lambda path: loadmat(path)["displacement"],
    }
    for name, read in readers.items():
        assert main(["export", "out.h5", "-o", name]) == 0
        np.testing.assert_array_equal(read(name), result.displacement)
    assert main(["export", "out.h5", "-o", "regions.npy", "--variable", "region"]) == 0
    assert np.load("regions.npy")[0, [0, 50]].tolist() == [0, 1]
    assert main(["export", "out.h5", "-o", "out.h5", "--overwrite"]) == 1
    with pytest.raises(FileExistsError):
        unspeckle.save_result("out.h5", result)
    with pytest.raises(ValueError, match="result of `unspeckle measure`"):
        unspeckle.load_result("out.npy")
    unspeckle.save_result("newer.nc", result.assign_attrs(unspeckle_format=99))
    with pytest.raises(ValueError, match="newer format"):
        unspeckle.load_result("newer.nc")


def test_a_failed_write_keeps_the_old_result(frames):
    result = measure(*frames)
    unspeckle.save_result("out.nc", result)
    with pytest.raises(TypeError):
        unspeckle.save_result("out.nc", result.assign_attrs(bad=object()), overwrite=True)
    assert [path.name for path in Path().iterdir()] == ["out.nc"]
    xarray.testing.assert_identical(unspeckle.load_result("out.nc"), result)


def test_recordings_that_cannot_give_an_answer_are_refused(frames):
    other = stepped_frames(np.zeros((96, 120)), np.random.default_rng(5))[0]
    for states, message in (
        ((frames[0], other), "no fringes were found"),
        ((frames[0], frames[0]), "same recording"),
        ((frames[0], frames[1, :3]), "one shape"),
        (frames[:, :2], "takes 3 to"),
        (frames[:, 0], "no sideband"),
    ):
        with pytest.raises(ValueError, match=message):
            measure(*states)


def test_an_absent_frame_or_one_of_another_size_is_named(frames, capsys):
    for number, frame in enumerate([*frames[0, :3], frames[0, 3, :50]]):
        Image.fromarray(frame).save(f"{number}.png")
    assert main(["measure", "*.png"]) == 1
    assert "3.png is (50, 120)" in capsys.readouterr().err
    Path("2.png").unlink()
    assert main(["measure", "*.png"]) == 1
    assert "2.png: No such file" in capsys.readouterr().err
    assert main(["measure", "absent*.png"]) == 1
    assert "No such file" in capsys.readouterr().err


def test_a_result_without_a_reference_says_that_it_is_relative(frames, capsys):
    np.save("before.npy", frames[0])
    np.save("after.npy", frames[1])
    command = ["measure", "before.npy", "after.npy", "--wavelength", "532e-9", "--overwrite"]
    for options, is_relative in (([], True), (["--reference", "0,0,9,9"], False)):
        assert main(command + options) == 0
        result = unspeckle.load_result("result.nc")
        titles = " ".join(axes.get_title() for axes in unspeckle.plot(result).axes)
        summary = capsys.readouterr().out
        for text in (result.displacement.long_name, str(result.attrs), titles, summary):
            assert ("relative" in text.lower()) == is_relative


def test_separate_regions_are_labelled_and_only_the_referenced_one_has_a_finite_sigma(frames):
    mask = abs(np.indices(frames.shape[2:])[1] - 60) > 3
    with pytest.warns(unspeckle.SeparateRegionsWarning, match="2 separate regions"):
        result = measure(*frames, mask=mask, wavelength=WAVELENGTH, reference=(5, 5))
    assert result.region[0, [0, 60, 100]].values.tolist() == [1, 0, 2]
    np.testing.assert_array_equal(np.isfinite(result.displacement_sigma), result.region == 1)


def test_dual_beam_espi_measures_a_uniform_strain_within_one_percent(rng):
    in_plane = 50e-6 * 2e-4 * Y[:128, :128]
    beams = [(0, 0.5, 0.75**0.5), (0, -0.5, 0.75**0.5)]
    states = stepped_frames(2 * np.pi / WAVELENGTH * in_plane, rng)
    result = measure(*states, wavelength=WAVELENGTH, illumination=beams, pixel_size=2e-4)
    assert "in-plane displacement, along (x, y) = (0, 1)" in result.displacement.long_name
    assert result.strain_yy.mean() == pytest.approx(50e-6, rel=0.01)
    assert np.median(abs(result.strain_yy - 50e-6)) < 0.5e-6


def test_asymmetric_beams_are_reported(frames, caplog):
    measure(*frames, wavelength=WAVELENGTH, illumination="30; -20 deg")
    assert "9% of any out-of-plane motion" in caplog.text


@pytest.mark.parametrize(
    ("setup", "options", "name"),
    [
        (
            "three directions",
            ["--illumination", "1,0,1.4; -0.5,0.87,1.4; -0.5,-0.87,1.4"],
            "strain_xy",
        ),
        ("two shears", ["--shear", "3, 0; 0, 3 mm"], "curvature_xy"),
    ],
)
def test_the_command_takes_the_recordings_of_each_direction_in_turn(setup, options, name, rng):
    experiment = draw_experiment(rng, setup, (64, 80))
    settings = {"wavelength": WAVELENGTH, "pixel_size": 5e-4, options[0][2:]: options[1]}
    expected = measure(experiment.before, experiment.after, **settings)
    assert expected.phase.dims == ("direction", "y", "x")
    files = {"before": [], "after": [], "change": []}
    for index, phase in enumerate(expected.raw_phase.values):
        arrays = (experiment.before[index], experiment.after[index], phase)
        for (state, paths), array in zip(files.items(), arrays, strict=True):
            paths.append(f"{state}{index}.npy")
            np.save(paths[-1], array)
    command = ["measure", *options, "--wavelength", "532nm", "--pixel-size", "0.5mm", "--overwrite"]
    states = ["--before", *files["before"], "--after", *files["after"]]
    assert main([*command, *states, "--plot", "plot.png"]) == 0
    xarray.testing.assert_allclose(
        unspeckle.load_result("result.nc")[name], expected[name], atol=1e-10
    )
    assert main([*command, *files["change"]]) == 0
    expected = measure(list(expected.raw_phase.values), **settings)
    xarray.testing.assert_allclose(
        unspeckle.load_result("result.nc")[name], expected[name], atol=1e-10
    )
    with pytest.raises(unspeckle.InputError, match="directions, so each state needs as many"):
        measure(experiment.before[0, 0], experiment.after[0, 0], **settings)


def test_the_labels_of_an_array_and_of_a_file_are_applied(frames):
    phase = measure(*frames).raw_phase.values
    expected = measure(phase, pixel_size=(2e-4, 1e-4))
    coordinates = {"x": ("x", expected.x.values * 1e3, {"units": "mm"}), "y": expected.y}
    array = xarray.DataArray(np.degrees(phase.T), coordinates, ("x", "y"), attrs={"units": "deg"})
    xarray.testing.assert_allclose(measure(array).unwrapped, expected.unwrapped, atol=1e-3)
    with pytest.raises(unspeckle.InputError, match="not phase"):
        measure(array.assign_attrs(units="m"))
    unspeckle.write_phase("map.tif", phase, pixel_size=(2e-4, 1e-4))
    xarray.testing.assert_allclose(unspeckle.measure_files("map.tif"), expected, atol=1e-3)
    unspeckle.write_phase("map.bmp", phase)
    assert unspeckle.measure_files("map.bmp").period == pytest.approx(256, rel=0.01)


def test_a_through_hole_is_a_separate_region_with_an_invalid_rim(rng):
    y, x = np.mgrid[-80:80, -80:80]
    radius = np.hypot(x, y)
    phase = np.where(radius < 35, 0, 2 + 0.12 * x)
    field = np.exp(1j * phase) + 0.2 * (rng.normal(size=(*x.shape, 2)) @ [1, 1j])
    with pytest.warns(unspeckle.SeparateRegionsWarning):
        result = measure(field, wavelength=WAVELENGTH, reference=(0, 0))
    assert 0 != result.region[80, 80] != result.region[0, 0]
    assert np.isinf(result.displacement_sigma[80, 80])
    for name in ("phase", "unwrapped", "displacement", "displacement_sigma"):
        np.testing.assert_array_equal(np.isnan(result[name]), ~result.valid)


def test_a_map_without_noise_is_measured_with_an_unknown_uncertainty(capsys):
    np.save("map.npy", wrap_phase(0.1 * X[:64, :80]))
    options = ["--wavelength", "532nm", "--shear", "2mm", "--pixel-size", "0.2mm"]
    assert main(["measure", "map.npy", *options, "--still-edge", "left", "--plot", "a.png"]) == 0
    assert "uncertainty unknown" in capsys.readouterr().out
    result = unspeckle.load_result("result.nc")
    assert np.isfinite(result.displacement).all()
    assert np.isnan(result.displacement_sigma).all()
