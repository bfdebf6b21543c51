"""Series measured against time: whole cycles, sums, and agreement with `measure`."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray

import unspeckle
from unspeckle import AmbiguousInputError, InputError, measure_series
from unspeckle.cli.app import main
from unspeckle.core.phase import TWO_PI, wrap_phase
from unspeckle.measurement.modal import compute_modal_assurance
from unspeckle.measurement.stationary import find_stationary_pixels
from unspeckle.simulation.camera import Camera
from unspeckle.simulation.recordings import lensless_fields, off_axis
from unspeckle.simulation.speckle import Pupil, simulate_speckle_pair
from unspeckle.workflows.series import sources
from unspeckle.workflows.series.states import plan_series

WAVELENGTH = 532e-9
RADIANS_PER_METRE = 4 * np.pi / WAVELENGTH
OPTICS = {"wavelength": WAVELENGTH, "pixel_size": 20e-6, "distance": 2.4}
FRAME_RATE = 100e3
CARRIER = (-0.3, 0.29)
Y, X = np.indices((48, 64))
RAMP = np.maximum(X - 12, 0) ** 2 / 51**2  # stationary at the left edge
BULGE = np.exp(-((X - 32) ** 2 + (Y - 24) ** 2) / 160)
HALF_SINE = np.sin(np.pi * X / 63)  # simply supported at the left and right edges
STILL_BOX = (0, 0, 48, 8)


@pytest.fixture(autouse=True)
def use_short_chunks_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "_MAX_CHUNK_LENGTH", 4)


def scale(shape, factors):
    return np.reshape(factors, (-1, 1, 1)) * shape


def add_noise(phase, level=0.3):
    noise = np.random.default_rng(0).normal(0, level, (2, *phase.shape))
    return np.angle(np.exp(1j * phase) + noise[0] + 1j * noise[1]).astype(np.float32)


def compute_plate_mode(y, x):
    """A mode of unit peak, with zero height and slope at the rim of an 18 x 20 mm plate."""
    positions = (np.clip(y / 9e-3, -1, 1), np.clip(x / 10e-3, -1, 1))
    return np.prod(np.cos(np.pi / 2 * np.array(positions)) ** 2, 0)


def record_plate(compute_motion, state_count):
    rng = np.random.default_rng(0)
    y, x = np.mgrid[-90:90, -100:100] * 1e-4
    motion = [compute_motion(index / FRAME_RATE, y, x) for index in range(state_count)]
    fields = lensless_fields(
        RADIANS_PER_METRE * np.array(motion),
        rng,
        object_pixel=1e-4,
        sensor=(264, 384),
        coherence=0.98,
        **OPTICS,
    )
    np.save("holograms.npy", off_axis(fields, CARRIER, rng).astype(np.uint8))


def get_plate_coordinates(series):
    shifts = (np.array(CARRIER) - series.sideband) * WAVELENGTH * 2.4 / 20e-6
    y, x = (
        axis - axis[len(axis) // 2] - shift
        for axis, shift in zip((series.y.values, series.x.values), shifts, strict=True)
    )
    return np.meshgrid(y, x, indexing="ij")


def test_holograms_of_a_vibrating_plate_give_its_frequency_amplitude_and_shape():
    rate = TWO_PI * 17_512
    record_plate(lambda t, y, x: 500e-9 * compute_plate_mode(y, x) * np.cos(rate * t + 1), 18)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in OPTICS.items()]
    assert main(["measure", "holograms.npy", *options, "--frame-rate=100kHz", "-o", "a.zarr"]) == 0
    series = unspeckle.load_result("a.zarr")
    expected_shape = compute_plate_mode(*get_plate_coordinates(series))
    peak = np.unravel_index(expected_shape.argmax(), expected_shape.shape)
    result = unspeckle.vibration(series)
    assert result.attrs["frequency"] == pytest.approx(17_512, abs=39)
    assert float(result.amplitude[peak]) == pytest.approx(500e-9, rel=0.02)
    assert float(result.phase[peak]) == pytest.approx(1, abs=0.02)
    velocity = series.velocity[3:-3, *peak]
    expected_velocity = -rate * 500e-9 * np.sin(rate * velocity.time + 1)
    np.testing.assert_allclose(velocity, expected_velocity, atol=0.02 * rate * 500e-9)
    shape = (result.amplitude * np.exp(1j * result.phase)).values
    valid = np.isfinite(shape)
    assert valid[expected_shape > 0.01].all()
    assert compute_modal_assurance(np.array([shape[valid], expected_shape[valid]]))[0, 1] > 0.99


def test_holograms_of_an_impact_give_its_motion():
    def compute_motion(time, y, x):
        elapsed = max(time - 2e-5, 0)
        first, second = np.exp(-elapsed / 4e-4) * np.sin(TWO_PI * elapsed * np.array([4200, 9100]))
        second_shape = 2.6 * np.sin(np.pi / 2 * x / 10e-3)
        return (900e-9 * first + 120e-9 * second * second_shape) * compute_plate_mode(y, x)

    record_plate(compute_motion, 16)
    series = measure_series("holograms.npy", "impact.zarr", frame_rate=FRAME_RATE, **OPTICS)
    y, x = get_plate_coordinates(series)
    truth = np.stack([compute_motion(time, y, x) for time in series.time.values])
    on_plate = compute_plate_mode(y, x) > 0.05
    error = (series.displacement.values - truth)[:, on_plate]
    assert np.sqrt(np.mean(error**2, 1)).max() < 0.01 * truth.max()
    assert abs(error[:, truth.max(0)[on_plate].argmax()]).max() < 0.02 * truth.max()


@pytest.mark.parametrize(
    "settings",
    [
        {"reference": (0, 0, 12, 12)},
        {"reference": STILL_BOX, "remove_tilt": True, "wavelength": WAVELENGTH, "method": "fast"},
        {"wavelength": WAVELENGTH, "shear": 2e-3, "pixel_size": 1e-3, "still_edge": "left"},
    ],
)
@pytest.mark.parametrize("mode", ["consecutive", "first"])
def test_state_equals_the_single_measurement(settings, mode):
    speckle = np.random.default_rng(1).uniform(-np.pi, np.pi, X.shape)
    states = add_noise(speckle + scale(RAMP, [0, 9]))
    expected = unspeckle.measure(*states, **settings)
    state = measure_series(states, "out.zarr", series=mode, **settings).isel(time=1)
    for name in set(state) - {"missing", "stationary"}:
        tolerance = 1e-5 * float(abs(expected[name]).max())
        np.testing.assert_allclose(state[name], expected[name], atol=tolerance, err_msg=name)


def test_each_direction_has_its_own_frames():
    settings = {"wavelength": WAVELENGTH, "shear": [(2e-3, 0), (0, 2e-3)], "reference": STILL_BOX}
    maps = add_noise(scale(RAMP, [2, -1, 4, -2, 6, -3]))
    series = measure_series(maps, "out.zarr", **settings)
    expected = unspeckle.measure(maps[4:], input="phase", **settings)
    for name in ("slope_x", "slope_y", "slope_y_sigma"):
        np.testing.assert_allclose(series[name][2], expected[name], atol=1e-10)


def test_period_is_estimated_inside_the_mask_for_a_series_that_starts_flat():
    truth = scale(RAMP, np.linspace(0, 30, 6))
    levels = np.floor((add_noise(truth, 0.1) + np.pi) / TWO_PI * 200) % 200
    mask = (Y < 40) | (X < 40)
    tifffile.imwrite("load.tif", np.where(mask, levels, 255).astype(np.uint8))
    series = measure_series("load.tif", "out.zarr", mask=mask)
    assert (series.input, series.series) == ("phase", "totals")
    assert series.period == pytest.approx(200, rel=0.01)
    assert abs(series.unwrapped - truth).max() < 0.3


@pytest.mark.parametrize("reference", [None, STILL_BOX])
def test_slow_loading_is_followed_through_decorrelation_and_a_blank_state(reference):
    rng = np.random.default_rng(0)
    truth = scale(RAMP, np.arange(14))
    drift = scale(1, np.arange(14)) * (2.5 if reference else 0)
    field = 0
    frames = []
    for phase in truth + drift:
        renewal = simulate_speckle_pair(truth[0], Pupil((2, 2)), 1, rng)[0]
        field = 0.9 * field + 0.19**0.5 * renewal if frames else renewal
        intensities = (abs(field * np.exp(1j * phase) * 1j**step + 1.5) ** 2 for step in range(4))
        frames += [Camera().expose_frame(intensity, rng) for intensity in intensities]
    frames = np.array(frames)
    frames[28:32] = 0
    series = measure_series(frames, "out.zarr", frames_per_state=4, reference=reference)
    assert np.flatnonzero(series.missing).tolist() == [7]
    assert series.unwrapped[7].isnull().all()
    error = series.unwrapped[-1] - truth[-1]
    assert np.sqrt(np.mean(error.values**2)) < 0.25
    assert (abs(error) < 2 * series.unwrapped_sigma[-1]).mean() > 0.75
    assert (abs(error) < 4 * series.unwrapped_sigma[-1]).mean() > 0.98


@pytest.mark.parametrize("reference", [None, STILL_BOX])
def test_totals_have_no_false_cycle_jumps(reference):
    motion = scale(RAMP, np.arange(22))
    truth = motion + scale(0.4, np.arange(22))
    maps = add_noise(truth)
    maps[5, :, :20] = maps[8] = maps[10, 20:30, 30:40] = np.nan
    series = measure_series(maps, "out.zarr", reference=reference)
    assert series.series == "totals"
    assert {8} <= set(np.flatnonzero(series.missing)) <= {5, 8}
    error = series.unwrapped - (motion if reference else truth)
    assert abs(error).max() < 1
    assert np.isfinite(error[-1]).all()


def test_states_after_a_gap_that_the_drift_could_alias_are_missing():
    maps = add_noise(scale(RAMP + 0.7, np.arange(12)))
    maps[5:9] = np.nan
    assert np.flatnonzero(measure_series(maps, "out.zarr").missing).tolist() == [*range(5, 12)]


def test_offset_of_totals_under_a_constant_load_comes_from_the_first_map():
    series = measure_series(add_noise(scale(RAMP, [20, 20.1, 20.2])), "out.zarr")
    assert abs(series.unwrapped[0] - 20 * RAMP).max() < 0.5
    assert "offset" not in series.attrs
    assert "relative" in measure_series(add_noise(scale(X, [0.3, 0.3])), "tilt.zarr").offset


def test_states_after_a_step_without_fringes_are_missing():
    steps = scale(RAMP, np.ones(7))
    steps[4] = np.random.default_rng(1).uniform(-np.pi, np.pi, X.shape)
    series = measure_series(steps, "out.zarr", series="increments")
    np.testing.assert_allclose(series.unwrapped[:4], scale(RAMP, [1, 2, 3, 4]), atol=0.05)
    assert series.unwrapped[4:].isnull().all()
    assert series.missing.values.tolist() == [False] * 4 + [True] * 3


def test_sigma_of_a_sum_includes_the_errors_that_repeat():
    step = 1.5 * BULGE + 0.3 * np.exp(-((X - 52) ** 2 + (Y - 12) ** 2) / 8)
    # The same noise in every step: the error of the sum grows with the count, not its root.
    repeated = measure_series(np.stack([add_noise(step)] * 9), "a.zarr", series="increments")
    assert np.median(repeated.sigma[8] / repeated.sigma[0]) == pytest.approx(9, rel=0.01)
    steps = add_noise(scale(step, np.ones(16)), 0.6)
    series = measure_series(steps, "b.zarr", series="increments")
    normalised_error = abs(series.unwrapped[-1] - 16 * step) / series.sigma[-1]
    assert (normalised_error < 2).mean() > 0.85
    assert (normalised_error > 6).mean() < 0.001
    assert 3 < np.median(series.sigma[-1] / series.sigma[0]) < 8


@pytest.mark.parametrize("hidden_height", [0, 0.8])
def test_pixel_that_was_invalid_is_recovered_with_a_matching_sigma(hidden_height):
    step = 1.5 * BULGE + hidden_height * np.exp(-((X - 30) ** 2 + (Y - 22) ** 2) / 18)
    steps = add_noise(scale(step, np.ones(8)), 0.2)
    hole = (abs(X - 30) < 9) & (abs(Y - 22) < 9)
    steps[3:5, hole] = np.nan
    series = measure_series(steps, "out.zarr", series="increments")
    np.testing.assert_array_equal(series.unwrapped[4].isnull(), hole)
    error = abs(series.unwrapped[-1] - 8 * step).values[hole]
    sigma = series.sigma[-1].values[hole]
    assert np.all(error < 4 * sigma)
    assert sigma.max() < 1 + 3 * hidden_height
    assert np.median(sigma) > 1.5 * np.median(series.sigma[-1])


def test_area_that_was_cut_off_from_the_stationary_pixels_is_not_extrapolated():
    steps = scale(RAMP, np.ones(5))
    steps[2, :, 40:] += 5  # a slip, across a band without data
    steps[2, :, 36:40] = np.nan
    last = measure_series(add_noise(steps), "out.zarr", series="increments").unwrapped[-1]
    assert last[:, 40:].isnull().all()
    assert abs(last - 5 * RAMP)[:, :36].max(skipna=False) < 0.5


@pytest.mark.parametrize(
    ("steps", "is_determined"),
    [
        *((scale(HALF_SINE, [peak] * 8), True) for peak in (0.3, 2.4, 4.7, 7.5, 9.4)),
        *((scale(BULGE, [peak] * 8), True) for peak in (TWO_PI, 2 * TWO_PI, 9)),
        *((scale(RAMP, [tip] * 8), True) for tip in (TWO_PI, 10)),
        (scale(X / 32 - 1, [2.5] * 8), True),
        (scale(np.sin(TWO_PI * (X + 8) / 70), 9 * np.sin(np.arange(20))), True),
        *((scale(HALF_SINE, [peak] * 8), False) for peak in (TWO_PI, 2 * TWO_PI)),
        (scale(4 + 3 * BULGE, np.ones(8)), False),
        (scale(2 + 8 * X / 63, np.ones(8)), False),
        (scale(1, 1.7 * np.arange(20)) + 0.01 * X, False),
    ],
)
def test_stationary_pixels_are_right_or_refused(steps, is_determined):
    rng = np.random.default_rng(0)
    cycles = scale(TWO_PI, rng.integers(-2, 3, len(steps)))
    measured = (steps + cycles + rng.normal(0, 0.01, steps.shape)).astype(np.float32)
    if is_determined:
        assert abs(steps[:, find_stationary_pixels(measured)].mean(1)).max() < 1
    else:
        with pytest.raises(AmbiguousInputError, match="reference"):
            find_stationary_pixels(measured)


def test_refused_run_continues_with_a_reference_without_denoising_again():
    steps = add_noise(scale(HALF_SINE, [TWO_PI] * 3))
    with pytest.raises(AmbiguousInputError, match="name a still reference"):
        measure_series(steps, "out.zarr", series="increments")
    progress = []
    series = measure_series(
        steps,
        "out.zarr",
        series="increments",
        reference=(0, 0, 48, 1),
        report=lambda *x: progress.append(x),
    )
    assert progress[0] == ("de-noising", 1, 1)
    assert abs(series.unwrapped[-1] - 3 * TWO_PI * HALF_SINE).max() < 0.6
    assert [path.name for path in Path().iterdir()] == ["out.zarr"]


def test_uneven_times_and_the_pixel_size_come_from_the_labels(caplog):
    coordinates = {
        "time": ("time", [0, 1, 3], {"units": "min"}),
        "y": ("y", 0.2 * Y[:, 0], {"units": "mm"}),
        "x": ("x", 0.2 * X[0], {"units": "mm"}),
    }
    maps = xarray.DataArray(add_noise(scale(RAMP, [0, 1, 3])), coordinates, ("time", "y", "x"))
    series = measure_series(maps, "out.zarr", wavelength=WAVELENGTH)
    assert series.time.values.tolist() == [0, 60, 180]
    assert float(series.x[1]) == pytest.approx(2e-4)
    assert "velocity" not in series
    assert "not evenly spaced" in caplog.text


def test_plan_yields_the_total_change_of_each_state():
    steps = wrap_phase(scale(RAMP, [2, 3, np.nan, 1]))
    plan = plan_series(steps, unspeckle.Settings(series="increments"))
    fields = dict(plan.iterate_fields())
    assert abs(np.angle(fields[1] * np.exp(-5j * RAMP))).max() < 1e-4
    assert all(isinstance(fields[index], InputError) for index in (2, 3))


def test_invalid_request_names_its_cause():
    maps = add_noise(scale(RAMP, np.ones(4)))
    noise = np.random.default_rng(0).uniform(-np.pi, np.pi, maps.shape)
    for call, message in (
        (lambda: measure_series(maps, "out.zarr", steps="auto"), "frames_per_state"),
        (lambda: measure_series(maps, "out.zarr", frames_per_state=3), "states of 3 frames"),
        (lambda: measure_series(noise, "out.zarr"), "no state gave a result"),
        (lambda: unspeckle.measure(maps[0], frame_rate=5), "for a series"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    assert not list(Path().iterdir())
