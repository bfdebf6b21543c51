"""The decision on the kind of input."""

import numpy as np
import pytest
from scipy import ndimage

from unspeckle import Settings, find_sideband, measure
from unspeckle.core.exceptions import AmbiguousInputError
from unspeckle.core.phase import wrap_phase
from unspeckle.simulation.recordings import off_axis
from unspeckle.simulation.speckle import Pupil, simulate_speckle_pair
from unspeckle.workflows.input_kind import classify_input, detect_input_kind

Y, X = np.mgrid[:192, :192]
BUMP = np.exp(-((X - 100) ** 2 + (Y - 80) ** 2) / 1500)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def encode_phase(phase):
    return np.floor((phase + np.pi) % (2 * np.pi) / (2 * np.pi) * 256).astype(np.uint8)


@pytest.mark.parametrize("encode", [wrap_phase, encode_phase])
@pytest.mark.parametrize("tilt", [0, 0.3, 1.5])
@pytest.mark.parametrize("noise", [0, 0.5])
def test_phase_maps_with_jumps_are_phase_even_with_a_carrier(encode, tilt, noise, rng):
    maps = [encode(tilt * X + peak * BUMP + rng.normal(0, noise, X.shape)) for peak in (1, 9)]
    assert classify_input(maps, Settings()) == ("phase", "2π jumps", None)


@pytest.mark.parametrize("scale", [1, 1 / 255, 5 / 255, 16])
@pytest.mark.parametrize("carrier", [(-0.3, -0.3), (0, -1 / 3), (-0.25, 0.25)])
def test_holograms_are_holograms_at_any_scale(scale, carrier, rng):
    speckle = simulate_speckle_pair(5 * BUMP, Pupil((10, 10)), 0.98, rng)
    for fields in (speckle, np.exp(1j * np.multiply.outer([0, 2], BUMP)), [speckle[0]] * 2):
        holograms = scale * off_axis(np.stack(fields), carrier, rng)
        assert detect_input_kind(holograms, Settings()) == "holograms"


def test_a_series_of_less_than_one_fringe_is_phase_unless_it_has_a_ripple(rng):
    phases = [0.5 * k * BUMP - 0.3 * k + rng.normal(0, 0.02, X.shape) for k in (1, 2, 4, 7)]
    assert detect_input_kind([*map(encode_phase, phases)], Settings(), is_series=True) == "phase"
    rippled = [phase + 0.05 * np.cos(1.8 * Y) for phase in phases]
    assert detect_input_kind(rippled, Settings(), is_series=True) == "phase"
    with pytest.raises(AmbiguousInputError, match="differ outside its sideband"):
        detect_input_kind([*map(encode_phase, rippled)], Settings(), is_series=True)


def test_a_travelling_wave_is_not_taken_for_holograms():
    with pytest.raises(AmbiguousInputError, match="smooth waves"):
        measure(*(2 * np.sin(0.6 * X + 0.2 * Y + shift) for shift in (0, 1)))


@pytest.mark.parametrize("peak", [0.5, 3])
def test_a_stack_of_phase_maps_is_not_taken_for_frames(peak, rng):
    phases = [(peak * BUMP - 0.4) * k + rng.normal(0, 0.05, X.shape) for k in range(8)]
    with pytest.raises(ValueError, match="measure_series"):
        measure(np.stack([*map(encode_phase, phases)]))


@pytest.mark.parametrize("has_pattern", [False, True])
def test_an_ordinary_video_is_rejected(has_pattern, rng):
    def record(row):
        image = np.where(np.hypot(X - 90, Y - row) < 30, 30.0, 300)
        image = np.where((Y > 160) & has_pattern, 110 + 60 * np.cos(1.2 * X + 0.3 * Y), image)
        noisy = ndimage.gaussian_filter(image, 0.8) + rng.normal(0, 1, X.shape)
        return noisy.clip(0, 255).astype(np.uint8)

    for is_series in (False, True):
        with pytest.raises(AmbiguousInputError):
            detect_input_kind([record(60), record(63)], Settings(), is_series=is_series)


@pytest.mark.parametrize("defocus", [60, 150, 600])
@pytest.mark.parametrize("radius", [3, 6])
def test_an_in_line_hologram_has_no_sideband(defocus, radius, rng):
    frequency = np.fft.fftfreq(192)
    transfer = np.exp(-1j * np.pi * defocus * (frequency[:, None] ** 2 + frequency**2))
    opaque = [
        np.hypot(Y - row, X - column) < radius for row, column in rng.integers(0, 192, (9, 2))
    ]
    field = np.fft.ifft2(np.fft.fft2(~np.any(opaque, 0)) * transfer)
    with pytest.raises(ValueError, match="no sideband"):
        find_sideband(rng.poisson(120 * abs(field) ** 2))


def test_one_hologram_is_not_taken_for_radians(rng):
    hologram = off_axis(np.exp(2j * BUMP), (-0.3, -0.2), rng) / 255
    with pytest.raises(AmbiguousInputError, match="one hologram"):
        measure(hologram)


def test_an_array_in_cycles_or_blurred_is_rejected_as_a_file_is(rng):
    phase = wrap_phase(20 * BUMP + rng.normal(0, 0.3, X.shape))
    with pytest.raises(ValueError, match="not radians"):
        measure(phase / (2 * np.pi) % 1, input="phase")
    with pytest.raises(AmbiguousInputError, match="blurred"):
        measure(ndimage.uniform_filter(phase, 5))


@pytest.mark.parametrize("size", [48, 96])
def test_noise_in_small_maps_is_not_taken_for_a_sideband(size, rng):
    for _ in range(25):
        maps = rng.normal(0.5, 0.1, (2, size, size))
        assert detect_input_kind(maps, Settings()) == "phase"


@pytest.mark.parametrize("amplitude", [20, 45, 60, 90, 127])
def test_noise_free_cosines_are_not_taken_for_jumps(amplitude, rng):
    def record(phase):
        return (127.5 + amplitude * np.cos(phase)).astype(np.uint8)

    speckle = rng.uniform(0, 2 * np.pi, X.shape)
    frames = record(np.add.outer(np.pi / 2 * np.arange(4), speckle))
    assert detect_input_kind([frames, frames], Settings()) == "frames"
    for y_rate, x_rate in ((1.9, 1.9), (0.7, 2.1), (0, 1.3), (2.5, 1.0)):
        holograms = [record(y_rate * Y + x_rate * X + peak * BUMP) for peak in (0, 4)]
        assert detect_input_kind(holograms, Settings()) == "holograms"
