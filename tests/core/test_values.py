"""What every step accepts as a phase map, and what it refuses."""

from functools import partial
from itertools import product

import numpy as np
import pytest

from unspeckle import InputError, InputTypeError, denoise, unwrap
from unspeckle.core.phase import compute_angle, wrap_phase
from unspeckle.metrics import phase_error

METHODS = ["default", "wft", "scaf"]
STEPS = {**{name: partial(denoise, method=name) for name in [*METHODS, "fast"]}, "unwrap": unwrap}
SMALL_SHAPES = [(1, 1), (1, 2), (1, 300), (300, 1), (2, 2), (3, 40), (7, 5)]
SLOPES = [(0.3, -0.11), (-0.02, 0.9)]
pytestmark = pytest.mark.filterwarnings("ignore::unspeckle.SeparateRegionsWarning")


@pytest.fixture
def noisy(scene):
    return scene.phase[:80, :136].copy()


@pytest.fixture(params=STEPS)
def step(request):
    return STEPS[request.param]


def test_every_encoding_of_no_data_gives_one_result(step, noisy):
    valid = np.random.default_rng(0).random(noisy.shape) > 0.02
    valid[40:70, 60:130] = False
    expected = step(noisy, mask=valid)
    assert expected.dtype == np.float32
    np.testing.assert_array_equal(np.isfinite(expected), valid)
    for fill_value in (np.nan, np.inf, -np.inf):
        np.testing.assert_array_equal(step(np.where(valid, noisy, fill_value)), expected)
    for fill_value in (0.0, 1e300):
        corrupted = np.where(valid, noisy.astype(float), fill_value)
        np.testing.assert_array_equal(step(corrupted, mask=valid), expected)
        np.testing.assert_array_equal(step(corrupted, mask=valid * np.uint8(255)), expected)
        np.testing.assert_array_equal(step(np.ma.masked_array(corrupted, ~valid)), expected)


@pytest.mark.parametrize("value", [0.0, 1.3, -3.1, np.pi])
def test_a_constant_map_is_valid_phase(step, value):
    result = step(np.full((50, 70), value))
    # The fast network has no gate that passes a noise-free map through.
    assert abs(wrap_phase(result - value)).max() < (0.03 if step is STEPS["fast"] else 2e-3)


def test_storage_does_not_matter_and_the_input_is_unchanged(step, noisy):
    expected = step(noisy)
    read_only = noisy.copy()
    read_only.flags.writeable = False
    forms = [
        noisy.astype(np.float64),
        noisy.astype(">f4"),
        noisy % (2 * np.pi),
        noisy.astype(np.float64) + 2000 * np.pi * (noisy < 9),
        np.asfortranarray(noisy),
        np.repeat(noisy, 2, axis=1)[:, ::2],
        noisy[::-1].copy()[::-1],
        read_only,
        np.exp(1j * noisy),
    ]
    for form in forms:
        before = form.copy()
        assert abs(wrap_phase(step(form) - expected)).max() < 1e-3
        np.testing.assert_array_equal(form, before)
    assert phase_error(step(noisy.astype(np.float16)), expected) < 1e-3


def test_zero_amplitude_is_no_data_and_the_unit_does_not_matter(step, scene):
    field = scene.amplitude.astype(float) * np.exp(1j * scene.phase)
    field[20:30, 40:60] = 0
    expected = step(field)
    np.testing.assert_array_equal(np.isnan(expected), field == 0)
    for unit in (1e-60, 1e60):
        assert phase_error(step(field * unit), expected) < 1e-4


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("shape", "slopes"),
    [*product(SMALL_SHAPES, SLOPES), ((264, 384), SLOPES[0]), ((799, 799), SLOPES[1])],
)
def test_a_noise_free_tilt_is_preserved_up_to_the_border(method, shape, slopes):
    y, x = np.indices(shape)
    tilt = slopes[0] * y + slopes[1] * x + 0.5
    assert abs(wrap_phase(denoise(wrap_phase(tilt), method=method) - tilt)).max() < 0.02


@pytest.mark.parametrize(
    ("phase", "mask", "error", "message"),
    [
        (np.zeros((0, 5)), None, InputError, "empty"),
        (np.full((4, 5), np.nan), None, InputError, "no valid pixel"),
        (np.zeros((4, 5), complex), None, InputError, "no valid pixel"),
        (np.zeros((4, 5)), np.zeros((4, 5), bool), InputError, "everything is masked"),
        (np.zeros((4, 5)), np.ones((5, 4), bool), InputError, r"\(4, 5\), got \(5, 4\)"),
        (np.zeros((4, 5)), np.linspace(0, 1, 20).reshape(4, 5), InputError, "threshold it"),
        (np.zeros(5), None, InputError, "2-D"),
        (np.zeros((4, 5, 3)), None, InputError, "2-D"),
        (np.eye(4, dtype=np.uint8) * 255, None, InputError, "uint8 from 0 to 255.*read_phase"),
        (np.eye(4, dtype=int), None, InputError, "from 0 to 1.*grey levels"),
        (np.eye(4) * 360 - 180, None, InputError, "from -180 to 180.*degrees.*unwrapped"),
        ("map.tif", None, InputTypeError, "read_phase"),
        (np.broadcast_to(0.0, (20000, 20000)), None, InputError, "past the limit"),
    ],
)
def test_invalid_input_is_refused(step, phase, mask, error, message):
    with pytest.raises(error, match=message):
        step(phase, mask=mask)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "median"}, InputError, "one of default, fast, wft"),
        ({"window": 5}, InputTypeError, "no option 'window'"),
        ({"method": "wft", "window": 0}, InputError, "window must be"),
        ({"method": "wft", "threshold": float("nan")}, InputError, "threshold must be"),
        ({"method": "scaf", "passes": 2.5}, InputError, "whole number"),
        ({"model": __file__}, InputError, "not an unspeckle model"),
        ({"model": "absent.onnx"}, FileNotFoundError, "absent"),
    ],
)
def test_no_option_is_ignored(noisy, options, error, message):
    with pytest.raises(error, match=message):
        denoise(noisy, **options)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("dtype", ["c8", "c16", ">c8"])
def test_compute_angle_equals_the_arctangent(dtype, scale):
    real, imaginary = np.random.default_rng(0).normal(0, scale, (2, 200, 150))
    field = (real + 1j * imaginary).astype(dtype)
    field[0, :7] = [0, 1, -1, 1j, -1j, 1 + 1j, complex(-1, -0.0)]
    np.testing.assert_allclose(compute_angle(field.T), np.angle(field.T.astype(complex)), 0, 4e-7)
