import numpy as np
import pytest
from scipy import ndimage

from unspeckle import Reconstruction, denoise, find_sideband, phase_change, reconstruct
from unspeckle.acquisition.propagation import AngularSpectrumPropagator, FresnelPropagator
from unspeckle.metrics import phase_error
from unspeckle.simulation.recordings import lensless_fields, off_axis
from unspeckle.simulation.speckle import Pupil, simulate_speckle_pair

OPTICS = {"wavelength": 532e-9, "pixel_size": 20e-6}
Y, X = np.indices((200, 260))
BUMP = 6 * np.exp(-((X - 150) ** 2 + (Y - 80) ** 2) / 3000)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def simulate_holograms(carrier, grain, rng, outline="round"):
    fields = simulate_speckle_pair(BUMP, Pupil((grain, grain), 0, outline), 0.98, rng)
    return off_axis(np.stack(fields), carrier, rng)


@pytest.mark.parametrize(
    ("carrier", "grain"),
    [
        ((-0.3, -0.3), 8),
        ((-0.36, 0.35), 5.8),
        ((0, -0.33), 12),
        ((-0.45, -0.2), 8),
        ((-0.13, -0.1), 20),
    ],
)
def test_the_sideband_is_detected_even_across_nyquist_and_beside_brighter_peaks(
    carrier, grain, rng
):
    holograms = simulate_holograms(carrier, grain, rng)
    holograms += 40 * np.cos(0.2 * X + 0.1 * Y) + 25 * np.cos(2.9 * Y - 0.3 * X + 1) * (
        carrier[0] > -0.4
    )
    detected = find_sideband(holograms)
    assert detected.centre == pytest.approx(carrier, abs=0.02)
    assert detected.radius == pytest.approx((1 / grain + 0.02,) * 2, abs=0.035)


@pytest.mark.parametrize("carrier", [(-0.23, 0.21), (0, -0.25)])
def test_a_steep_smooth_object_is_reconstructed_up_to_the_border(carrier):
    phase = 0.3 * X - 0.1 * Y + np.sin(Y / 40)
    reference = np.exp(-2j * np.pi * (carrier[0] * Y + carrier[1] * X))
    hologram = abs(0.6 * np.exp(1j * phase) + reference) ** 2
    field = reconstruct(hologram, sideband=carrier, radius=0.09)
    assert abs(np.angle(field * np.exp(-1j * phase))).max() < 0.02


@pytest.mark.parametrize("edge", [60, 130])
def test_the_diffraction_of_a_sharp_edge_does_not_move_the_sideband(edge, rng):
    y, x = np.indices((160, 140))
    reference = np.exp(-2j * np.pi * (-0.23 * y + 0.21 * x))
    phases = np.array([0 * x, -7 * np.exp(-((x - 85) ** 2) / 900)])
    holograms = rng.poisson(250 * abs(0.6 * np.exp(1j * phases) * (y < edge) + reference) ** 2)
    assert find_sideband(holograms).centre == pytest.approx((-0.23, 0.21), abs=0.04)


def test_the_sign_follows_the_sideband(rng):
    holograms = simulate_holograms((-0.3, 0.3), 8, rng)
    for options, sign in (({}, 1), ({"flip": True}, -1), ({"sideband": (0.3, -0.3)}, -1)):
        fields = reconstruct(holograms, **options)
        assert fields.shape == holograms.shape
        assert phase_error(denoise(phase_change(*fields)), sign * BUMP) < 0.08


def test_a_smooth_object_is_recovered_and_a_reference_removes_the_aberration():
    def record(phase):
        return abs(0.5 * np.exp(1j * phase) + np.exp(2j * np.pi * (0.2137 * Y + 0.171 * X))) ** 2

    inner, lens = np.s_[12:-12, 12:-12], ((X - 100) ** 2 + Y**2) / 4000
    field = reconstruct(record(BUMP), sideband=(-0.2137, -0.171))
    np.testing.assert_allclose(field[inner], 0.5 * np.exp(1j * BUMP[inner]), atol=0.035)
    assert find_sideband(record(0 * X)).centre == pytest.approx((-0.2137, -0.171), abs=5e-5)
    field = reconstruct(record(BUMP + lens), reference=record(lens))
    assert phase_error(field[inner], BUMP[inner]) < 0.01


@pytest.mark.parametrize("shape", [(264, 384), (2048, 2048), (301, 511)])
def test_a_point_is_imaged_at_its_position_on_a_sensor_that_is_not_square(shape):
    y, x = np.ogrid[-132:132, -192:192]
    transform = FresnelPropagator(532e-9, (20e-6, 20e-6), 1.5, shape)
    assert transform.pixel_size == pytest.approx([532e-9 * 1.5 / (n * 20e-6) for n in shape])
    point = np.array([-20, 31]) * transform.pixel_size
    path = np.sqrt(1.5**2 + (y * 20e-6 - point[0]) ** 2 + (x * 20e-6 - point[1]) ** 2) - 1.5
    image = transform(np.exp(-2j * np.pi * path / 532e-9).astype(np.complex64))
    peak = np.unravel_index(abs(image).argmax(), shape)
    assert peak == (shape[0] // 2 - 20, shape[1] // 2 + 31)
    assert np.angle(image[peak]) == pytest.approx(-np.pi / 2, abs=0.01)
    assert np.sum(abs(image) ** 2) == pytest.approx(264 * 384, rel=1e-3)


@pytest.mark.parametrize("distance", [0.2, -0.2])
def test_both_propagators_narrow_a_gaussian_beam_to_its_waist(distance):
    def compute_beam(z, pitch):
        y, x = ((np.arange(n) - n // 2) * size for n, size in zip((100, 128), pitch, strict=True))
        q = 1 - 1j * z * 532e-9 / (np.pi * 2e-4**2)
        return (np.exp(-(x**2 + y[:, None] ** 2) / 2e-4**2 / q) / q).astype(np.complex64)

    at_sensor = compute_beam(distance, (20e-6, 20e-6))
    for propagate in (
        AngularSpectrumPropagator(532e-9, (20e-6, 20e-6), distance),
        FresnelPropagator(532e-9, (20e-6, 20e-6), distance, (100, 128)),
    ):
        scale = np.sqrt(np.prod(propagate.pixel_size)) / 20e-6
        np.testing.assert_allclose(
            propagate(at_sensor) / scale, compute_beam(0, propagate.pixel_size), atol=2e-3
        )


@pytest.mark.parametrize("carrier", [(-0.3, -0.3), (0.3, 0.3)])
def test_a_lensless_hologram_finds_its_focus_and_its_true_sideband(carrier, rng):
    fields = lensless_fields(BUMP, rng, object_pixel=5e-5, distance=2, sensor=(264, 384), **OPTICS)
    holograms = off_axis(fields, carrier, rng)
    detected = Reconstruction(holograms, distance="auto", **OPTICS)
    assert detected.distance == pytest.approx(2, rel=0.03)
    for reconstruction in (detected, Reconstruction(holograms, distance=2, **OPTICS)):
        assert reconstruction.sideband.centre == pytest.approx(carrier, abs=0.02)


@pytest.mark.parametrize("distance", [3e-3, -2e-3])
def test_a_transparent_object_finds_its_focus_on_either_side(distance, rng):
    cells = (np.hypot(X - 100, Y - 90) < 30) | (np.hypot(X - 170, Y - 130) < 12)
    field = np.exp(1j * ndimage.gaussian_filter(1.5 * cells, 1)).astype(np.complex64)
    hologram = off_axis(
        AngularSpectrumPropagator(633e-9, (3e-6, 3e-6), -distance)(field), (-0.3, -0.25), rng
    )
    detected = Reconstruction(hologram, distance="auto", wavelength=633e-9, pixel_size=3e-6)
    assert detected.distance == pytest.approx(distance, abs=3e-4)


def test_a_featureless_image_has_no_focus(rng):
    hologram = simulate_holograms((-0.3, -0.3), 8, rng)
    with pytest.raises(ValueError, match="no distance stands out"):
        reconstruct(hologram, distance="auto", **OPTICS)


def test_a_missing_pixel_is_no_data_and_harms_little_else(rng):
    holograms = simulate_holograms((-0.3, -0.3), 8, rng)
    reconstruction, damaged = Reconstruction(holograms), holograms[0].copy()
    damaged[50, 60] = np.nan
    field = reconstruction(damaged)
    assert np.argwhere(field == 0).tolist() == [[50, 60]]
    assert phase_error(field[80:], reconstruction(holograms[0])[80:]) < 0.01


def test_images_with_no_carrier_are_refused(rng):
    speckle = abs(simulate_speckle_pair(BUMP, Pupil((6, 6)), 1, rng)[0]) ** 2
    for image in (speckle, rng.normal(size=X.shape), 0 * X, X + Y, np.cos(BUMP)):
        with pytest.raises(ValueError, match="no sideband"):
            reconstruct(image)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"distance": 0.05, "propagation": "fresnel", **OPTICS},
            r"aliases in the Fresnel.*0.195 m",
        ),
        ({"distance": 5, "propagation": "angular", **OPTICS}, "aliases in the angular"),
        ({"distance": 1054, **OPTICS}, "metres"),
        ({"distance": 1, "shape": 128, **OPTICS}, "from the sensor's"),
        ({"distance": 1, "shape": 10**6, **OPTICS}, "past the limit"),
        ({"distance": 1, "pixel_size": 5e-6}, "wavelength is missing"),
        ({"distance": 1, "wavelength": 532, "pixel_size": 5e-6}, "wavelength must be in metres"),
        ({"distance": 1, "wavelength": 532e-9}, "pixel_size is missing"),
        ({"shape": 512}, "need a distance"),
        ({"sideband": (60, 78)}, "cycles per pixel"),
        ({"radius": 0.6}, "radius must be"),
        ({"reference": np.ones((50, 50))}, "reference must have the shape"),
    ],
)
def test_bad_options_are_reported(options, message, rng):
    with pytest.raises(ValueError, match=message):
        reconstruct(simulate_holograms((-0.3, -0.3), 8, rng), **options)


def test_a_bayer_mosaic_does_not_change_the_sideband_or_the_phase(rng):
    holograms = simulate_holograms((-0.3, 0.3), 12, rng)
    mosaics = holograms * np.tile([[1, 0.15], [0.15, 0.03]], (100, 130))
    assert find_sideband(mosaics).centre == pytest.approx((-0.3, 0.3), abs=0.01)
    assert phase_error(*(phase_change(*reconstruct(x)) for x in (mosaics, holograms))) < 0.15
