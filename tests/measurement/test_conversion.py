"""Unwrapped phase to metres, against closed forms."""

import numpy as np
import pytest

from unspeckle import (
    InputError,
    InputTypeError,
    displacement,
    displacement_sigma,
    integrate_slope,
    integrate_slope_sigma,
    level,
    slope,
)

WAVELENGTH = 532e-9
Y, X = np.indices((180, 220))
SOURCES = np.array([[1, 0, 1], [-0.5, 0.9, 1], [-0.5, -0.9, 2]])


def compute_blister(x, y, radius=15):
    """A clamped circular plate of height 1 under pressure, centred on the origin."""
    return np.clip(1 - (x**2 + y**2) / radius**2, 0, None) ** 2


def test_oblique_illumination_has_a_lower_sensitivity():
    for source in (np.pi / 3, (0, -3 * 3**0.5, 3)):
        actual = displacement([[2 * np.pi, np.nan]], wavelength=WAVELENGTH, illumination=source)
        np.testing.assert_allclose(actual, [[WAVELENGTH / 1.5, np.nan]], rtol=1e-6)
    in_plane = {"wavelength": WAVELENGTH, "illumination": -np.pi / 6, "motion": (1, 0, 0)}
    assert displacement(2 * np.pi, **in_plane) == pytest.approx(-2 * WAVELENGTH)
    assert displacement_sigma(2 * np.pi, **in_plane) == pytest.approx(2 * WAVELENGTH)


@pytest.mark.parametrize(
    ("beams", "sign"),
    [
        ((np.pi / 6, -np.pi / 6), 1),
        ((-np.pi / 6, np.pi / 6), -1),
        ([(0, 1, 3**0.5), (0, -1, 3**0.5)], 1),
    ],
)
def test_two_beams_at_30_degrees_have_one_fringe_for_each_wavelength(beams, sign):
    options = {"wavelength": WAVELENGTH, "illumination": beams, "observation": 0.3}
    assert displacement(2 * np.pi, **options) == pytest.approx(sign * WAVELENGTH)


def test_three_directions_give_the_vector_and_its_uncertainty():
    motion = np.array([120e-9, -40e-9, 300e-9])
    sensitivity = SOURCES / np.linalg.norm(SOURCES, axis=1, keepdims=True) + [0, 0, 1]
    sigma = np.array([0.01, 0.03, 0.02])
    phases = 2 * np.pi / WAVELENGTH * sensitivity @ motion
    noisy = np.random.default_rng(0).normal(phases, sigma, (200, 200, 3)).T
    actual = displacement(noisy, wavelength=WAVELENGTH, illumination=SOURCES)
    np.testing.assert_allclose(actual.mean((1, 2)), motion, atol=2e-10)
    stated = displacement_sigma(sigma, wavelength=WAVELENGTH, illumination=SOURCES)
    np.testing.assert_allclose(actual.std((1, 2)), stated, rtol=0.03)


@pytest.mark.parametrize(
    ("shear", "edge"),
    [
        ((20, 0), "left"),
        ((20, 0), "right"),
        ((-20, 0), "left"),
        ((0.6, 0), "left"),
        ((0, 14), "top"),
        ((0, -14), "both"),
        ((12, 12), "left"),
        ((15, -9), "bottom"),
        ((-5, 16), "top"),
    ],
)
def test_a_sheared_bulge_integrates_back_with_its_sign(shear, edge):
    def compute_height(x, y):
        return 1e-6 * np.exp(-((x - 115e-4) ** 2 + (y - 130e-4) ** 2) / (2 * 28e-4**2))

    x = X * 1e-4
    y = Y * 1.5e-4
    dx, dy = np.array(shear) * 1e-4
    difference = compute_height(x + dx / 2, y + dy / 2) - compute_height(x - dx / 2, y - dy / 2)
    slopes = slope(4 * np.pi / WAVELENGTH * difference, wavelength=WAVELENGTH, shear=(dx, dy))
    assert slopes.max() == pytest.approx(1e-6 / 28e-4 * np.exp(-0.5), rel=0.05)
    actual = integrate_slope(slopes, shear=(dx, dy), pixel_size=(1.5e-4, 1e-4), still_edge=edge)
    assert abs(actual - compute_height(x, y)).max() < 2e-9


@pytest.mark.parametrize("shear", [(10, 0), (40, 0), (37.3, 0), (-41, 0), (30, 20)])
@pytest.mark.parametrize("edge", ["left", "both"])
def test_a_blister_narrower_than_the_shear_keeps_its_height(shear, edge):
    def compute_height(x, y):
        bending = np.sin(np.pi * np.clip(x / 219, 0, 1)) ** 4 if shear[1] == 0 else 0
        return 150e-9 * compute_blister(x - 100, y - 90) + 300e-9 * bending

    dx, dy = np.divide(shear, 2)
    difference = compute_height(X + dx, Y + dy) - compute_height(X - dx, Y - dy)
    slopes = difference / (1e-3 * np.hypot(*shear))
    options = {"shear": np.multiply(shear, 1e-3), "pixel_size": 1e-3, "still_edge": edge}
    assert abs(integrate_slope(slopes, **options) - compute_height(X, Y)).max() < 3e-9


@pytest.mark.parametrize("shear", [0.002, 0.006])
def test_lines_interpolate_a_dead_pixel_and_end_at_a_hole(shear):
    slopes = np.full((4, 50), 2.0)
    slopes[0, :10] = slopes[1, 20:23] = slopes[2, 20:30] = np.nan
    options = {"shear": shear, "pixel_size": 0.001}
    actual = integrate_slope(slopes, still_edge="left", **options)
    np.testing.assert_allclose(actual[:, 40], [0.06, 0.08, np.nan, 0.08], rtol=1e-6)
    assert np.isnan(actual[1, 21])
    assert abs(integrate_slope(slopes, still_edge="both", **options)[3]).max() < 1e-9
    for edge in ("left", "both"):
        sigma = integrate_slope_sigma(slopes, still_edge=edge, **options)
        expected = integrate_slope(slopes, still_edge=edge, **options)
        np.testing.assert_array_equal(np.isnan(sigma), np.isnan(expected))


def test_the_uncertainty_grows_as_a_random_walk_from_the_still_edges():
    options = {"shear": 0.002, "pixel_size": 0.001, "correlation_length": 8}
    one_edge, both_edges = (
        integrate_slope_sigma(np.ones((1, 801)), still_edge=edge, **options)[0]
        for edge in ("left", "both")
    )
    line_integral = 8 * 2 / np.sqrt(np.pi)  # of the correlation function
    assert one_edge[800] == pytest.approx(0.001 * np.sqrt(800 * line_integral), rel=0.01)
    assert one_edge[800] == pytest.approx(2 * one_edge[200], rel=0.02)
    assert both_edges[400] == pytest.approx(one_edge[800] / 2, rel=0.02)
    assert max(both_edges[0], both_edges[800]) < 0.05 * both_edges[400]


def test_levelling_sets_the_zero_and_removes_one_tilt_across_regions():
    bump = np.exp(-((X - 150) ** 2 + (Y - 90) ** 2) / 100)
    phase = np.where(abs(X - 100) < 3, np.nan, bump + 0.1 * X - 0.05 * Y + 4 * np.pi * (X > 100))
    assert level(phase, reference=(10, 20))[10, 20] == 0
    assert np.nanmax(abs(level(phase, reference=(0, 0, 30, 220), remove_tilt=True) - bump)) < 1e-4
    assert np.nanmax(abs(level(phase, reference=Y < 30, remove_tilt=True) - bump)) < 1e-4
    assert abs(level(0.1 * X - Y, remove_tilt=True)).max() < 1e-3
    assert abs(level(0.1 * X[:1], remove_tilt=True)).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wavelength": None}, "missing"),
        ({"wavelength": 532}, "metres"),
        ({"illumination": 30}, "radians"),
        ({"illumination": (0, 0, -1)}, "away"),
        ({"illumination": "left"}, "must be an angle"),
        ({"illumination": []}, "direction or a pair"),
        ({"motion": (1, 0, 0)}, "insensitive"),
        ({"illumination": (0.2, 0.2)}, "insensitive"),
        ({"illumination": SOURCES}, "as many maps"),
        ({"illumination": SOURCES[:2]}, "three directions"),
        ({"illumination": [(1, 0, 1), (0, 0, 1), (-1, 0, 1)]}, "not in one plane"),
        ({"illumination": SOURCES, "observation": SOURCES[:2]}, "one for each"),
    ],
)
def test_missing_or_impossible_optics_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        displacement([X, X], **{"wavelength": WAVELENGTH} | options)


def test_other_invalid_arguments_are_refused():
    with pytest.raises(InputTypeError, match="real"):
        displacement(X * 1j, wavelength=WAVELENGTH)
    with pytest.raises(InputError, match="metres on the object"):
        slope(X, wavelength=WAVELENGTH, shear=20)
    with pytest.raises(InputError, match="crosses"):
        integrate_slope(X, shear=0.01, pixel_size=1e-3, still_edge="top")
    with pytest.raises(InputError, match="within 180 rows"):
        level(X, reference=(500, 3))
    with pytest.raises(InputError, match="no valid pixel"):
        level(np.where(X < 5, np.nan, X), reference=(0, 0))
