"""The last step of the chain: values against closed forms, and sigma against sampled errors."""

import numpy as np
import pytest
from scipy import fft

from unspeckle.measurement.uncertainty import UnwrappedPhase, estimate_noise_density
from unspeckle.workflows.chain import compute_result_maps, list_result_variables
from unspeckle.workflows.settings import load_settings

WAVELENGTH = 532e-9
WAVENUMBER = 2 * np.pi / WAVELENGTH
PIXEL_SIZE = (6e-4, 5e-4)
SHAPE = (120, 150)
Y, X = (np.indices(SHAPE) - (np.reshape(SHAPE, (2, 1, 1)) - 1) / 2) * np.reshape(
    PIXEL_SIZE, (2, 1, 1)
)
SOURCES = [(1, 0, 2), (-1, 1, 2), (-1, -1, 2), (0, 1, 1)]
TWO_SHEARS = [(4e-3, 0), (0, 4e-3)]


def convert_phases(phases, sigma=0.01, noise_density=0.04, pixel_size=PIXEL_SIZE, **options):
    settings = load_settings(wavelength=WAVELENGTH, pixel_size=pixel_size, **options)
    unwrapped = [UnwrappedPhase(x, sigma + 0 * x, noise_density) for x in phases]
    maps = compute_result_maps(unwrapped, settings, pixel_size)
    intermediate_names = {"sigma", "unwrapped", "unwrapped_sigma", "aberration_coefficients"}
    assert set(maps) - intermediate_names == set(list_result_variables(settings))
    assert all(maps[name].dtype == np.float32 for name in list_result_variables(settings))
    return maps


def trace_ray(direction, distance):
    """Unit vectors of shape [3, rows, columns] from each pixel to a point."""
    unit_direction = np.reshape(direction, (3, 1, 1)) / np.linalg.norm(direction)
    ray = unit_direction - np.array([X, Y, 0 * X]) / (distance or np.inf)
    return ray / np.linalg.norm(ray, axis=0)


def compute_shearograms(compute_height, shears):
    return [
        2 * WAVENUMBER * (compute_height(X + x, Y + y) - compute_height(X - x, Y - y))
        for x, y in np.divide(shears, 2)
    ]


@pytest.mark.parametrize(
    ("azimuth", "name"), [(0, "strain_xx"), (90, "strain_yy"), (180, "strain_xx"), (30, "strain")]
)
@pytest.mark.parametrize("distance", [None, 0.3])
def test_two_beams_give_the_normal_strain_along_their_plane(azimuth, name, distance):
    x, y = np.cos(np.radians(azimuth)), np.sin(np.radians(azimuth))
    beams = [(x, y, 2), (-x, -y, 2)]
    expected = 40e-6 * (abs(x) * X + y * Y)
    motion = expected * np.reshape([abs(x), y, 0], (3, 1, 1))
    sensitivity = trace_ray(beams[0], distance) - trace_ray(beams[1], distance)
    phase = WAVENUMBER * (sensitivity * motion).sum(0)
    maps = convert_phases([phase], illumination=beams, illumination_distance=distance)
    np.testing.assert_allclose(maps["displacement"], expected, atol=1e-11)
    np.testing.assert_allclose(maps[name], 40e-6, rtol=1e-3)


@pytest.mark.parametrize("distances", [(None, None), ([0.2, 0.3, 0.4, 0.25], 0.5)])
def test_several_directions_give_the_vector_and_the_strain_tensor(distances):
    source_distances, camera_distance = distances
    rotation = 25e-6 * np.array([-Y, X])
    in_plane = 1e-6 * np.array([50 * X + 20 * Y, 20 * X - 10 * Y]) + rotation
    motion = np.array([*in_plane, 2e-3 * X * Y])
    phases = [
        WAVENUMBER
        * ((trace_ray(source, distance) + trace_ray((0, 0, 1), camera_distance)) * motion).sum(0)
        for source, distance in zip(SOURCES, source_distances or [None] * 4, strict=True)
    ]
    phases[1][40:60, 50:70] = np.nan
    maps = convert_phases(
        phases,
        illumination=SOURCES,
        illumination_distance=source_distances,
        observation_distance=camera_distance,
    )
    valid = np.isfinite(phases[1])
    for axis, expected in zip("xyz", motion, strict=True):
        np.testing.assert_allclose(maps[f"displacement_{axis}"][valid], expected[valid], atol=1e-11)
    radius = np.hypot(30, 20)  # of Mohr's circle
    for name, expected in {
        "strain_xx": 50e-6,
        "strain_yy": -10e-6,
        "strain_xy": 20e-6,
        "principal_strain_max": (20 + radius) * 1e-6,
        "principal_strain_min": (20 - radius) * 1e-6,
        "principal_angle": np.arctan2(20, 30) / 2,
    }.items():
        np.testing.assert_allclose(maps[name], np.where(valid, expected, np.nan), rtol=2e-3)


def test_pairs_of_beams_combine_with_an_out_of_plane_direction():
    illumination = [(np.pi / 6, -np.pi / 6), [(0, 1, 3**0.5), (0, -1, 3**0.5)], 0]
    maps = convert_phases([2 * np.pi * n + 0 * X for n in (1, 2, 6)], illumination=illumination)
    actual = [maps[f"displacement_{axis}"][0, 0] for axis in "xyz"]
    assert actual == pytest.approx([WAVELENGTH, 2 * WAVELENGTH, 3 * WAVELENGTH])


@pytest.mark.parametrize("shears", [TWO_SHEARS, [(3e-3, 3e-3), (2e-3, -3.3e-3)]])
@pytest.mark.parametrize("edge", ["left", "both"])
def test_two_shears_integrate_around_a_hole_and_give_the_curvatures(shears, edge):
    half_width = X.max()

    def compute_height(x, y):
        return 2e-6 * np.cos(np.pi / 2 * x / half_width) ** 2 * (1 + 10 * y + 200 * y**2)

    has_data = np.hypot(X + 5e-3, Y) > 12e-3
    phases = [
        np.where(has_data, phase + 2 * np.pi * cycles, np.nan)
        for phase, cycles in zip(compute_shearograms(compute_height, shears), (1, -2), strict=True)
    ]
    maps = convert_phases(phases, shear=shears, still_edge=edge)
    expected = np.where(has_data, compute_height(X, Y), np.nan)
    np.testing.assert_allclose(maps["displacement"], expected, atol=2e-9)
    slope_y, slope_x = np.gradient(compute_height(X, Y), *PIXEL_SIZE, edge_order=2)
    expected_maps = {
        "slope_x": slope_x,
        "slope_y": slope_y,
        "curvature_xx": np.gradient(slope_x, PIXEL_SIZE[1], axis=1),
        "curvature_yy": np.gradient(slope_y, PIXEL_SIZE[0], axis=0),
        "curvature_xy": np.gradient(slope_x, PIXEL_SIZE[0], axis=0),
    }
    for name, expected in expected_maps.items():
        error = abs(maps[name] - expected)
        assert np.nanquantile(error, 0.9) < 0.03 * abs(expected).max(), name


def test_two_shears_recover_a_blister_narrower_than_they_are():
    def compute_height(x, y):
        return 150e-9 * np.clip(1 - (x**2 + y**2) / 5e-3**2, 0, None) ** 2

    shears = [(12e-3, 0), (0, 12e-3)]
    maps = convert_phases(
        compute_shearograms(compute_height, shears), shear=shears, reference=(0, 0, 20, 20)
    )
    np.testing.assert_allclose(maps["displacement"], compute_height(X, Y), atol=4e-9)


def test_transmission_and_a_second_wavelength_have_their_own_scales():
    fringe = [np.full(SHAPE, 2 * np.pi)]
    maps = convert_phases(fringe, transmission=True)
    np.testing.assert_allclose(maps["optical_path"], -WAVELENGTH, rtol=1e-6)
    maps = convert_phases(fringe, second_wavelength=532.1e-9)
    np.testing.assert_allclose(maps["height"], -532.1e-9 * 5320 / 2, rtol=1e-5)
    assert (maps["height_sigma"] > 0).all()


def test_aberration_is_fitted_on_its_mask(tmp_path):
    is_flat = np.hypot(X, Y) > 0.02
    np.save(tmp_path / "flat.npy", is_flat)
    y, x = (np.indices(SHAPE) - np.reshape([59.5, 74.5], (2, 1, 1))) / np.hypot(59.5, 74.5)
    bump = np.where(is_flat, 0, 3.0)
    maps = convert_phases(
        [bump + 1 + 2 * x - 3 * y + 4 * x * x + 5 * x * y - 6 * y * y],
        aberration="polynomial",
        aberration_mask=tmp_path / "flat.npy",
    )
    np.testing.assert_allclose(maps["unwrapped"], bump, atol=1e-4)
    np.testing.assert_allclose(maps["aberration_coefficients"], [1, 2, -3, 4, 5, -6], atol=1e-4)


def test_a_region_without_the_reference_has_an_unbounded_uncertainty():
    phase = np.where(abs(X - 0.01) < 1e-3, np.nan, 0.0)
    maps = convert_phases([phase], reference=(0, 0, 10, 10))
    np.testing.assert_array_equal(np.isinf(maps["displacement_sigma"]), X > 0.011)
    maps = convert_phases([phase], shear=4e-3, still_edge="right", reference=(0, 140, 10, 150))
    np.testing.assert_array_equal(np.isfinite(maps["displacement"]), X > 0.011)


@pytest.mark.parametrize("sigma", [0.0, np.nan])
@pytest.mark.parametrize(
    "options",
    [
        {"reference": (0, 0, 20, 20), "remove_tilt": True},
        {"shear": 4e-3, "still_edge": "both", "reference": (5, 5)},
        {"shear": TWO_SHEARS},
        {"illumination": (0.5, -0.5)},
    ],
)
def test_a_zero_or_unknown_sigma_propagates(sigma, options):
    phases = [np.zeros((30, 40))] * (2 if options.get("shear") == TWO_SHEARS else 1)
    for name, values in convert_phases(phases, sigma, 0.0, **options).items():
        np.testing.assert_allclose(values, sigma if name.endswith("sigma") else 0, atol=1e-12)


@pytest.fixture(scope="module")
def model_errors():
    """Unit-variance samples of the error model, with a correlation length of 12 pixels."""
    frequency = fft.fftfreq(512)
    is_passed = np.hypot(frequency[:, None], frequency) < 1 / (12 * np.sqrt(np.pi))
    noise = np.random.default_rng(0).normal(size=(3, 512, 512))
    errors = fft.ifft2(fft.fft2(noise) * is_passed).real / np.sqrt(is_passed.mean())
    return errors.reshape(3, 8, 64, 8, 64).swapaxes(2, 3).reshape(-1, 64, 64)[:, :36, :48]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"reference": (5, 5)}, ["displacement"]),
        ({"reference": (0, 0, 36, 10), "remove_tilt": True}, ["displacement"]),
        ({"reference": (0, 0, 24, 48), "aberration": "zernike"}, ["displacement"]),
        ({"shear": 2e-3, "still_edge": "left", "reference": (0, 0, 36, 8)}, ["displacement"]),
        ({"shear": (2e-3, 1e-3), "still_edge": "both"}, ["displacement"]),
        (
            {"illumination": SOURCES[:3], "reference": (0, 0, 12, 12), "remove_tilt": True},
            ["displacement_x", "displacement_z", "strain_xx", "strain_xy", "principal_strain_max"],
        ),
    ],
)
def test_sigma_equals_the_scatter_of_the_modelled_errors(model_errors, options, names):
    count = load_settings(wavelength=WAVELENGTH, pixel_size=1e-3, **options).direction_count
    # A strain that is far above the noise keeps the principal axes fixed.
    signal = np.clip(np.arange(48) - 20, 0, None) * np.eye(count)[0][:, None, None] * (count > 1)
    samples = [
        convert_phases(signal + 0.01 * errors, 0.01, 0.12**2, **options)
        for errors in model_errors.reshape(-1, count, 36, 48)[:96]
    ]
    for name in names:
        scatter = np.std([maps[name][:, 26:-6] for maps in samples], 0)
        ratio = scatter / samples[0][f"{name}_sigma"][:, 26:-6]
        assert np.median(ratio) == pytest.approx(1, abs=3.5 / np.sqrt(2 * len(samples))), name


def test_the_sigma_of_two_shears_equals_the_scatter_of_the_modelled_errors(model_errors):
    options = {"shear": [(2e-3, 0), (0, 2e-3)], "still_edge": "left", "pixel_size": (1e-3, 1e-3)}
    samples = [
        convert_phases(0.01 * errors[:, :24:2, ::2], 0.01, 0.06**2, **options)
        for errors in model_errors.reshape(-1, 2, 36, 48)[:64]
    ]
    for name in ("displacement", "slope_x", "curvature_xy"):
        ratio = np.std([maps[name] for maps in samples], 0) / samples[0][f"{name}_sigma"]
        assert np.median(ratio) == pytest.approx(1, abs=0.25), name


@pytest.mark.parametrize("grain_size", [1, 3])
def test_the_noise_density_is_the_variance_times_the_grain_area(grain_size):
    noise = np.random.default_rng(0).normal(0, 0.1, (64, 64))
    noise = noise.repeat(grain_size, 0).repeat(grain_size, 1)
    phase = 0.2 * np.indices(noise.shape)[1]
    for field in (phase + noise, 1e-20 * np.exp(1j * (phase + noise))):
        density = estimate_noise_density(field, phase)
        assert density == pytest.approx(0.01 * grain_size**2, rel=0.35)
