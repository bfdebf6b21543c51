import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unspeckle import (
    StepMismatchWarning,
    denoise,
    field_from_frames,
    phase_change,
    phase_from_frames,
)
from unspeckle.acquisition.frames import find_saturated_pixels
from unspeckle.metrics import phase_error
from unspeckle.simulation.recordings import stepped_frames
from unspeckle.simulation.sdcnn_paper import CARRE_STEPS, simulate_correlation_fringes

UNEVEN_STEPS = [
    [0, 1.9, 4.4],
    [0, 1.1, 2.9, 4.0],
    [0, 1.5, 3.2, 4.7, 6.3],
    [0, 0.7, 2, 2.6, 4.1, 5, 6.9],
]


def simulate_frames(phase, steps, noise=0.0):
    y, x = np.indices(phase.shape)
    steps = np.asarray(steps, float)
    frames = (
        110
        + 0.1 * y
        + (50 + 0.2 * x) * np.cos(phase + steps.reshape(-1, *steps.shape[1:] or (1, 1)))
    )
    return frames + np.random.default_rng(0).normal(0, noise, frames.shape)


@pytest.mark.parametrize("count", [3, 4, 5, 8, 13])
def test_equal_steps_give_phase_and_modulation(fringes, count):
    field = field_from_frames(simulate_frames(fringes, np.arange(count) * 2 * np.pi / count))
    np.testing.assert_allclose(field, (50 + 0.2 * np.arange(160)) * np.exp(1j * fringes), atol=1e-3)


@given(st.lists(st.floats(0.4, 2.5), min_size=2, max_size=6), st.floats(-3, 3), st.booleans())
def test_any_known_steps_work(increments, first, decreasing):
    phase = np.linspace(-3, 3, 12).reshape(3, 4)
    steps = first + np.r_[0, np.cumsum(increments)] * (-1 if decreasing else 1)
    assert phase_error(phase_from_frames(simulate_frames(phase, steps), steps), phase) < 1e-4


def test_one_number_is_the_step_between_frames(fringes):
    frames = simulate_frames(fringes, np.arange(5) * np.pi / 2)
    assert phase_error(phase_from_frames(frames, np.pi / 2), fringes) < 1e-5
    with pytest.warns(StepMismatchWarning, match="0, 90, 180, 270, 360 degrees"):
        assert phase_error(phase_from_frames(frames), fringes) < 2e-3


@pytest.mark.parametrize("step", [0.7, np.pi / 2, 1.9, 2.6])
def test_carre_resolves_all_four_quadrants(fringes, step):
    frames = simulate_frames(fringes, np.array([-1.5, -0.5, 0.5, 1.5]) * step)
    assert phase_error(phase_from_frames(frames, "carre"), fringes) < 1e-4


def test_carre_follows_a_step_that_varies_across_the_field(fringes):
    step = np.linspace(1.3, 1.8, 160) * np.ones((120, 1))
    frames = simulate_frames(fringes, np.multiply.outer([-1.5, -0.5, 0.5, 1.5], step), noise=0.3)
    assert phase_error(phase_from_frames(frames, "carre"), fringes) < 0.02


@pytest.mark.parametrize("steps", UNEVEN_STEPS)
def test_unknown_steps_are_estimated_in_fringes_and_in_speckle(fringes, steps):
    assert (
        phase_error(phase_from_frames(simulate_frames(fringes, steps, 0.5), "auto"), fringes) < 0.02
    )
    frames = stepped_frames(fringes, np.random.default_rng(0), steps=steps)[0]
    assert phase_error(phase_from_frames(frames, "auto"), phase_from_frames(frames, steps)) < 0.04


def test_decreasing_steps_taken_as_increasing_reverse_the_sign(fringes):
    frames = simulate_frames(fringes, -np.array(UNEVEN_STEPS[3]))
    assert phase_error(phase_from_frames(frames, "auto"), -fringes) < 1e-3


@pytest.mark.parametrize("steps", [CARRE_STEPS, "carre", "auto"])
def test_correlation_fringes_give_the_change_plus_half_a_cycle(fringes, steps):
    frames = simulate_correlation_fringes(fringes / 2, 2, np.random.default_rng(0))
    offset = np.pi + (CARRE_STEPS[0] if isinstance(steps, str) and steps == "auto" else 0)
    assert phase_error(denoise(field_from_frames(frames, steps)), fringes / 2 + offset) < 0.1


def test_the_type_of_the_frames_does_not_matter(fringes):
    frames = np.rint(simulate_frames(fringes, np.arange(4) * np.pi / 2))
    expected = phase_from_frames(frames)
    for variant in (
        frames.astype("u1"),
        list(frames.astype(">u2") * 256),
        frames * 1e-9,
        frames + 1e9,
    ):
        assert phase_error(phase_from_frames(variant), expected) < 1e-5


def test_dead_and_missing_pixels_are_no_data(fringes):
    frames = np.ma.masked_array(simulate_frames(fringes, UNEVEN_STEPS[1]), False)
    frames[:, 1, 1], frames[2, 2, 2], frames[0, 3, 3], frames[1, 4, 4] = (
        255,
        np.nan,
        np.inf,
        np.ma.masked,
    )
    for steps in (UNEVEN_STEPS[1], "auto", "carre"):
        assert np.argwhere(np.isnan(phase_from_frames(frames, steps)))[:, 0].tolist() == [
            1,
            2,
            3,
            4,
        ]


@pytest.mark.parametrize("maximum", [255, 4080, 0.83])
def test_saturation_is_found_at_any_maximum(fringes, maximum):
    frames = stepped_frames(fringes, np.random.default_rng(0))[0]
    np.testing.assert_array_equal(
        find_saturated_pixels(frames / 255 * maximum), (frames == 255).any(0)
    )
    assert not find_saturated_pixels(np.rint(simulate_frames(fringes, UNEVEN_STEPS[1]))).any()


def test_a_change_subtracts_phases_and_multiplies_amplitudes():
    change = phase_change([[2j, np.nan, 1]], np.array([[np.pi, 0, np.nan]]))
    np.testing.assert_allclose(change, [[2j, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("count", [3, 4, 6])
@pytest.mark.parametrize("steps", [None, "auto"])
@pytest.mark.parametrize("noise", [0, 2])
def test_frames_with_no_step_are_refused(fringes, count, steps, noise):
    with pytest.raises(ValueError, match="no phase step"):
        phase_from_frames(simulate_frames(fringes, [0.3] * count, noise), steps)


@pytest.mark.parametrize(
    ("count", "steps", "message"),
    [
        (2, None, "takes 3 to"),
        (4, [0, 1, 2], "4 finite steps"),
        (4, [0, 90, 180, 270], "degrees"),
        (4, 90, "degrees"),
        (4, [0, np.pi, 2 * np.pi, 3 * np.pi], "three clearly different"),
        (5, "carre", "takes 4 frames"),
        (4, "hariharan", "'carre' or 'auto'"),
    ],
)
def test_bad_steps_are_reported(fringes, count, steps, message):
    with pytest.raises(ValueError, match=message):
        phase_from_frames(simulate_frames(fringes, np.arange(count)), steps)


def test_simulate_frames_different_sizes_or_without_fringes_are_reported():
    with pytest.raises(ValueError, match="one size"):
        phase_from_frames([np.ones((4, 4)), np.ones((4, 4)), np.ones((4, 5))])
    with pytest.raises(ValueError, match="vary by about a fringe"):
        phase_from_frames(simulate_frames(np.ones((60, 60)), UNEVEN_STEPS[1], 0.5), "auto")
