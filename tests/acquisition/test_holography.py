"""Holographic geometries, through `measure`, against the Fresnel integral and closed forms."""

import numpy as np
import pytest
from scipy import ndimage

from unspeckle import Reconstruction, field_from_frames, find_sideband, measure, reconstruct
from unspeckle.acquisition.aberration import build_aberration_basis
from unspeckle.core.exceptions import AmbiguousInputError
from unspeckle.simulation.camera import Camera
from unspeckle.simulation.recordings import lensless_fields, off_axis, stepped_frames
from unspeckle.simulation.speckle import Pupil, simulate_speckle_pair

WAVELENGTH = 532e-9
PITCH = 10e-6
OPTICS = {"wavelength": WAVELENGTH, "pixel_size": PITCH}
PHASE_PER_METRE = 4 * np.pi / WAVELENGTH
SIZE = 256
Y, X = np.indices((SIZE, SIZE)) - SIZE // 2
RADIUS = np.hypot(X, Y)
CARRIER = (-0.3, -0.3)

pytestmark = pytest.mark.filterwarnings("ignore::unspeckle.SeparateRegionsWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def simulate_disc(rng, distance, radius, reference_distance=np.inf, shape=None):
    """Return the sensor fields of a rough disc of `radius` metres, which bulges by 300 nm."""
    y, x = np.mgrid[-80:80, -80:80] / 80
    phase = PHASE_PER_METRE * compute_bulge(x, y)
    phase = np.where(np.hypot(x, y) < 1 if shape is None else shape(x, y), phase, np.nan)
    fields = lensless_fields(
        phase, rng, object_pixel=radius / 80, distance=distance, sensor=X.shape, **OPTICS
    )
    return fields * np.exp(1j * np.pi * (RADIUS * PITCH) ** 2 / (WAVELENGTH * reference_distance))


def compute_bulge(x, y):
    return 300e-9 * np.exp(-3 * ((x - 0.25) ** 2 + y**2))


def assert_disc_is_measured(result, radius, centre=(0, 0)):
    y, x = (
        (axis.values - axis.values[len(axis) // 2] - offset * axis.values[1]) / radius
        for axis, offset in zip((result.y, result.x), centre, strict=True)
    )
    distance = np.hypot(x, y[:, None])
    assert result.valid.values[distance < 0.9].mean() > 0.99
    assert result.valid.values[distance > 1.25].mean() < 0.01
    error = (result.displacement.values - compute_bulge(x, y[:, None]))[distance < 0.9]
    assert np.nanstd(error) < 8e-9


def record_steps(field, rng):
    steps = np.exp(0.5j * np.pi * np.arange(4))[:, None, None]
    return Camera().expose_frame(abs(field * steps + 1.5) ** 2, rng)


@pytest.mark.parametrize(("distance", "radius"), [(0.3, 3e-3), (0.02, 0.6e-3)])
@pytest.mark.parametrize("form", ["frames", "fields", "conjugate fields"])
def test_on_axis_recordings_are_propagated(form, distance, radius, rng):
    if distance < 0.1:  # the sensor must resolve the light that reaches it
        y, x = Y * PITCH / radius, X * PITCH / radius
        surface = np.stack(
            simulate_speckle_pair(PHASE_PER_METRE * compute_bulge(x, y), Pupil(), 0.98, rng)
        )
        frequency = np.fft.fftfreq(SIZE, PITCH)
        lag = np.pi * WAVELENGTH * distance * (frequency[:, None] ** 2 + frequency**2)
        fields = np.fft.ifft2(np.fft.fft2(surface * (np.hypot(x, y) < 1)) * np.exp(1j * lag))
    else:
        fields = simulate_disc(rng, distance, radius)
    states = [record_steps(field, rng) for field in fields]
    if form != "frames":
        states = [field_from_frames(frames) for frames in states]
    states = np.conj(states) if form == "conjugate fields" else states
    assert_disc_is_measured(measure(*states, distance=distance, **OPTICS), radius)


@pytest.mark.parametrize(
    ("reference_distance", "setting"),
    [(0.4, 0.4), (0.4, "auto"), (1.0, 0.4), (1.0, "auto"), (0.3, 0.4), (-2.0, 0.4)],
)
def test_a_spherical_reference_gives_the_true_scale(reference_distance, setting, rng):
    holograms = off_axis(simulate_disc(rng, 0.4, 2.2e-3, reference_distance), CARRIER, rng)
    result = measure(
        *holograms, distance=setting, reference_distance=reference_distance, padding=384, **OPTICS
    )
    assert float(result.x[1]) == pytest.approx(WAVELENGTH * 0.4 / (384 * PITCH), rel=0.02)
    centre = 384 * (np.array(CARRIER) - result.attrs["sideband"])
    assert_disc_is_measured(result, 2.2e-3, centre)


def test_a_near_point_source_magnifies():
    # A Gaussian beam of waist w at distance d, relative to a point source at distance R.
    waist, distance, reference_distance = 60e-6, 0.01, 0.02
    q = 1 - 1j * distance * WAVELENGTH / (np.pi * waist**2)
    beam = np.exp(-((RADIUS * PITCH / waist) ** 2) / q)
    beam *= np.exp(1j * np.pi * (RADIUS * PITCH) ** 2 / (WAVELENGTH * reference_distance))
    plan = Reconstruction(beam, distance=distance, reference_distance=reference_distance, **OPTICS)
    assert plan.pixel_size == pytest.approx((PITCH / 2, PITCH / 2))
    amplitude = abs(plan(beam))
    expected = np.exp(-((RADIUS * PITCH / 2 / waist) ** 2))
    np.testing.assert_allclose(amplitude / amplitude.max(), expected, atol=2e-3)


def test_two_possible_distances_are_both_named(rng):
    hologram = off_axis(simulate_disc(rng, 0.4, 2.2e-3, 0.6)[0], CARRIER, rng)
    with pytest.raises(AmbiguousInputError, match=r"at 0\.[34]\d+ m and the other at 1\.\d+ m"):
        Reconstruction(hologram, distance="auto", reference_distance=0.6, **OPTICS)


def test_autofocus_is_unbiased_at_long_range_and_knows_its_error(rng):
    plans = [
        Reconstruction(
            off_axis(simulate_disc(rng, 1.0, 5.5e-3)[0], CARRIER, rng), distance="auto", **OPTICS
        )
        for _ in range(5)
    ]
    errors = np.array([plan.distance - 1 for plan in plans])
    sigmas = np.array([plan.distance_sigma for plan in plans])
    assert abs(errors.mean()) < 0.02
    assert np.sum((errors / sigmas) ** 2) < 25.7  # the 99.99% quantile of χ² for 5 draws
    assert np.all(sigmas < 0.04)


@pytest.mark.parametrize(
    "shape",
    [lambda x, y: abs(x) + abs(y) < 1, lambda x, y: np.minimum(abs(x), abs(y)) < 0.3],
    ids=["diamond", "cross"],
)
def test_the_band_does_not_crop_the_object(shape, rng):
    fields = simulate_disc(rng, 1.0, 6e-3, shape=shape)
    plan = Reconstruction(off_axis(fields[0], CARRIER, rng), distance=1.0, **OPTICS)
    power = np.sum(abs(plan(off_axis(fields[0], CARRIER, rng))) ** 2)
    assert power > 0.95 * (20 * 1.5) ** 2 * np.sum(abs(fields[0]) ** 2)


@pytest.mark.parametrize("carrier", [(-0.25, 0.25), (-0.23, 0.21), (-0.12, 0.2)])
def test_the_sideband_of_a_sharp_step_is_detected(carrier, rng):
    field = np.exp(1.2j * (np.maximum(abs(X), abs(Y)) < 40))
    holograms = off_axis(np.stack([field, field**0]), carrier, rng, Camera(30, 0.3))
    assert find_sideband(holograms).centre == pytest.approx(carrier, abs=1e-3)


@pytest.mark.parametrize("brightness", [30, 200])
def test_a_bright_patch_does_not_discard_the_object(brightness, rng):
    surface = (rng.normal(size=X.shape) + 1j * rng.normal(size=X.shape)) * (RADIUS < 60)
    surface *= np.where(np.hypot(X - 20, Y - 20) < 8, brightness**0.5, 1)
    chirp = np.exp(-1j * np.pi * (RADIUS * PITCH) ** 2 / (WAVELENGTH * 0.5))
    states = [
        np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(surface * np.exp(1j * tilt * X)))) * chirp
        for tilt in (0, 0.05)
    ]
    valid = measure(*states, distance=0.5, **OPTICS).valid.values
    # The side lobes of the patch outshine the object along its row and column.
    side_lobes = (np.minimum(abs(X - 20), abs(Y - 20)) < 10) & (brightness > 30)
    assert valid[(RADIUS < 58) & ~side_lobes].mean() > 0.98
    assert not valid[RADIUS > 70].any()


@pytest.mark.parametrize("gain_deviation", [0, 0.02, 0.05])
def test_saturated_and_unlit_areas_of_a_hologram_are_invalid(gain_deviation, rng):
    change = 0.04 * X
    pupil = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIZE)] * 2)) < 0.11
    surface = (rng.normal(size=X.shape) + 1j * rng.normal(size=X.shape)) * (RADIUS < 90)
    surface *= np.where(X > 20, 0.3, 1)  # a dim part, which is signal
    fields = 3 * np.fft.ifft2(np.fft.fft2([surface, surface * np.exp(1j * change)]) * pupil)
    holograms = off_axis(fields, CARRIER, rng) * rng.normal(1, gain_deviation, X.shape)
    holograms[:, :70] = 255
    result = measure(*holograms.clip(0, 255))
    assert not result.valid.values[(RADIUS > 105) | (Y < -68)].any()
    assert result.valid.values[(RADIUS < 82) & (Y > -48)].mean() > 0.99


@pytest.mark.parametrize("grain", [2.5, 6])
def test_one_loaded_frame_follows_stepped_reference_frames(grain, rng):
    change = 8 * np.exp(-(RADIUS**2) / 3000) + 0.02 * X
    before, after = stepped_frames(change, rng, pupil=Pupil((grain, grain)))
    result = measure(before, 1.05 * after[0])
    error = np.angle(np.exp(1j * (result.phase.values - change)))
    assert result.valid.mean() > 0.99
    assert np.sqrt(np.nanmean(error**2)) < 0.02 * grain
    assert np.mean(abs(error) < 2 * result.sigma.values) > 0.85


def test_one_loaded_frame_needs_speckle():
    frames = [100 + 50 * np.cos(0.01 * X + k * np.pi / 2) for k in range(4)]
    with pytest.raises(ValueError, match="needs speckle or carrier"):
        measure(frames, frames[1])


@pytest.mark.parametrize("aberration", ["polynomial", "zernike"])
def test_the_optical_path_of_a_cell_is_measured_through_an_aberration(aberration, rng):
    path = 400e-9 * np.exp(-((X - 50) ** 2 + Y**2) / 500)
    phase = -2 * np.pi * path / WAVELENGTH + (X**2 + 0.5 * Y**2 + 0.3 * X * Y) / 3000
    hologram = off_axis(np.exp(1j * phase), CARRIER, rng)
    settings = {"transmission": True, "aberration": aberration, "reference": (10, 10, 246, 120)}
    result = measure(hologram, wavelength=WAVELENGTH, **settings)
    error = (result.optical_path.values - path)[10:-10, 10:-10]
    assert np.sqrt(np.mean(error**2)) < 2e-9
    assert np.isfinite(result.optical_path_sigma[10:-10, 10:-10]).all()


def test_zernike_terms_are_orthonormal_on_the_unit_circle():
    basis = build_aberration_basis((3, 2001), "zernike", 4)[:, 1]
    x = np.linspace(-1, 1, 2001)
    np.testing.assert_allclose(basis[4], 3**0.5 * (2 * x**2 - 1), atol=1e-4)
    np.testing.assert_allclose(basis[5], 6**0.5 * x**2, atol=1e-4)
    np.testing.assert_allclose(basis[8], 8**0.5 * (3 * x**3 - 2 * x), atol=1e-4)
    np.testing.assert_allclose(basis[12], 5**0.5 * (6 * x**4 - 6 * x**2 + 1), atol=1e-4)


@pytest.mark.parametrize("second_wavelength", [528e-9, 540e-9])
@pytest.mark.parametrize("is_lensless", [False, True])
def test_two_wavelengths_give_the_height(is_lensless, second_wavelength, rng):
    y, x = np.mgrid[-1:1:160j, -1:1:160j] if is_lensless else (Y / 128, X / 128)
    height = 100 * compute_bulge(x, y)
    roughness = rng.normal(0, 0.4e-6, x.shape)
    holograms = []
    for wavelength in (WAVELENGTH, second_wavelength):
        phase = 4 * np.pi * (height + roughness) / wavelength
        if is_lensless:
            offsets = np.subtract.outer(X[0] * PITCH, x[0] * 3e-3)
            kernel = np.exp(-1j * np.pi * offsets**2 / (wavelength * 0.6))
            field = kernel @ np.exp(1j * phase) @ kernel.T
        else:
            field = np.fft.ifft2(
                np.fft.fft2(np.exp(1j * phase)) * Pupil((8, 8)).compute_transfer(X.shape)
            )
        carrier = np.multiply(CARRIER, WAVELENGTH / wavelength)
        holograms.append(off_axis(field / field.std(), carrier, rng))
    settings = {"distance": 0.6, "padding": 384} if is_lensless else {}
    result = measure(*holograms, second_wavelength=second_wavelength, **settings, **OPTICS)
    if is_lensless:
        centre = 192 + 384 * (np.array(CARRIER) - result.attrs["sideband"])
        y, x = (np.indices((384, 384)) - centre[:, None, None]) * float(result.x[1]) / 3e-3
    is_inside = np.maximum(abs(x), abs(y)) < 0.9
    error = (result.height.values - 100 * compute_bulge(x, y))[is_inside]
    plane = np.stack([np.ones_like(error), x[is_inside], y[is_inside]], 1)
    assert np.std(error - plane @ np.linalg.lstsq(plane, error)[0]) < 0.3e-6
    assert np.std(error) < 1.5e-6


def test_a_steep_smooth_object_is_not_cropped(rng):
    phase = 0.14 * 2 * np.pi * ndimage.gaussian_filter1d(np.clip(X - 60.0, 0, 30), 4, axis=1)
    field = reconstruct(off_axis(np.exp(1j * phase), (-0.22, 0.22), rng))
    assert abs(field)[20:-20, 20:-20].mean(0).min() > 0.6 * np.median(abs(field))
