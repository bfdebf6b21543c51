import numpy as np
import pytest

from unspeckle.inspection.indications import create_indication


@pytest.mark.parametrize("angle", [-1.2, 0.0, 0.4])
def test_a_rectangle_has_its_closed_form_dimensions(angle):
    corners = np.array([-20 - 5j, 20 - 5j, 20 + 5j, -20 + 5j]) * np.exp(1j * angle) + (70 + 30j)
    indication = create_indication(np.c_[corners.imag, corners.real], "bulge", None)
    assert (indication.row, indication.column, indication.area) == pytest.approx((30, 70, 400))
    assert indication.length == pytest.approx(np.hypot(40, 10), rel=1e-3)
    assert indication.width == pytest.approx(10, rel=0.02)
    assert indication.orientation == pytest.approx(angle, abs=0.01)
    assert indication.size_mm is None


def test_pixels_that_are_not_square_are_measured_on_the_part():
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = 10 * np.c_[np.sin(angles), np.cos(angles)] + (40, 60)
    indication = create_indication(circle, "bulge", (2e-3, 1e-3), size_sigma=1)
    assert (indication.x_mm, indication.y_mm) == pytest.approx((60, 80))
    assert (indication.length_mm, indication.width_mm) == pytest.approx((40, 20), rel=1e-3)
    assert indication.area_mm2 == pytest.approx(200 * np.pi, rel=1e-3)
    assert abs(indication.orientation) == pytest.approx(np.pi / 2, abs=0.01)
    assert indication.size_sigma_mm == pytest.approx(2, rel=1e-3)
