"""Floats that are not wrapped radians are rejected, and maps without contrary evidence are not."""

import numpy as np
import pytest
from scipy import ndimage

from unspeckle.core.jumps import LineSample, check_phase_appearance, check_radians
from unspeckle.core.phase import wrap_phase

Y, X = np.mgrid[:192, :240]
BUMP = np.exp(-((X - 130) ** 2 + (Y - 90) ** 2) / 3000)
VALID = np.ones(X.shape, bool)
NOISE = np.random.default_rng(0).normal(size=X.shape)
TERRAIN = ndimage.gaussian_filter(NOISE, 6) / np.ptp(ndimage.gaussian_filter(NOISE, 6))
FRINGES = {"bump": 22 * BUMP, "few": 11 * BUMP, "tilt": 0.05 * X + 0.02 * Y, "dense": 0.3 * X}


@pytest.mark.parametrize("noise", [0, 0.3, 0.9])
@pytest.mark.parametrize("name", FRINGES)
def test_wrapped_phase_is_accepted_only_in_radians(name, noise):
    phase = wrap_phase(FRINGES[name] + noise * NOISE)
    check_radians(phase, VALID, "phase", "")
    for period in (1, 2, np.pi, 266e-9):
        with pytest.raises(ValueError, match="not radians"):
            check_radians(phase / (2 * np.pi) * period, VALID, "phase", "")


@pytest.mark.parametrize("noise", [0, 0.4])
@pytest.mark.parametrize("width", [3, 5, 7])
@pytest.mark.parametrize("name", FRINGES)
def test_a_map_blurred_across_its_jumps_is_rejected(name, width, noise):
    blurred = ndimage.uniform_filter(wrap_phase(FRINGES[name] + noise * NOISE), width)
    with pytest.raises(ValueError, match="blurred"):
        check_radians(blurred, VALID, "phase", "")


@pytest.mark.parametrize(("offset", "amplitude"), [(0, 1), (0.5, 0.5), (0.5, 0.4)])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_normalised_cosine_fringes_are_rejected(offset, amplitude, noise):
    image = offset + amplitude * (np.cos(22 * BUMP + 0.08 * X) + noise * NOISE)
    with pytest.raises(ValueError, match="cosine fringes"):
        check_radians(image, VALID, "phase", "")


def test_grey_levels_with_few_cosine_fringes_are_rejected():
    image = 127.5 + 120 * np.cos(3 * np.pi * X / 240) + 2 * NOISE
    with pytest.raises(ValueError, match="cosine fringes"):
        check_phase_appearance(LineSample(image, VALID), "image", "", 256)
    check_phase_appearance(LineSample(10 + 235 * BUMP, VALID), "image", "", 256)


@pytest.mark.parametrize("noise", [0, 0.05, 0.3])
@pytest.mark.parametrize(
    "phase",
    [
        0 * X,
        5 * BUMP - 2.5,
        2.8 * np.sin(X / 12) * np.sin(Y / 15),
        0.9 * np.sin(X / 5),
        2.5 * np.sin(X**2 / 1500),
        5.5 * TERRAIN,
        2.5 * (Y > 96) + 0.006 * X - 2,
        -2.5 * (X > 120) + 0.008 * X,
        1.2 * ((X // 30 + Y // 30) % 2),
        0.02 * X - 2.4 - 0.3 * (X - 120) * np.exp(-((X - 120) ** 2 + (Y - 90) ** 2) / 400),
    ],
    ids=range(10),
)
def test_maps_of_less_than_one_fringe_are_accepted(phase, noise):
    check_radians(wrap_phase(phase + noise * NOISE), VALID, "phase", "")


@pytest.mark.parametrize("seed", range(5))
def test_raw_speckle_phase_is_never_taken_for_blurred(seed):
    noise = np.random.default_rng(seed).standard_t(2, X.shape)
    for phase in FRINGES.values():
        assert not LineSample(wrap_phase(phase + 0.2 * noise), VALID).has_blurred_jumps()


def test_white_noise_is_never_taken_for_blurred_jumps():
    y, x = np.mgrid[:48, :64]
    field = np.exp(1.5j * np.exp(-((x - 32) ** 2 + (y - 24) ** 2) / 160))
    for noise in np.random.default_rng(0).normal(0, 0.5, (200, 2, 48, 64)):
        phase = np.angle(field + noise[0] + 1j * noise[1])
        assert not LineSample(phase, np.isfinite(phase)).has_blurred_jumps()


def test_a_hologram_in_a_quiet_background_has_no_jumps():
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:128, :160]
    real, imaginary = ndimage.gaussian_filter(rng.normal(0, 11, (2, 128, 160)), (0, 3, 3))
    field = (real + 1j * imaginary) * (np.hypot(x - 80, y - 64) < 45)
    intensity = 20 * abs(field + 1.5 * np.exp(2.07j * (x + y))) ** 2
    hologram = np.clip(intensity + rng.normal(0, 1, x.shape), 0, 255)
    assert LineSample(hologram, np.isfinite(hologram)).count_jumps().wrap_count == 0
