"""The defect refiner's fixed parts against closed forms. These need the extra [train]."""

import pytest

torch = pytest.importorskip("torch")

from unspeckle.networks.shapelets import (
    ORDER_COUNT,
    SHAPELET_COUNT,
    LaplacianBasis,
    ShapeletWindows,
)
from unspeckle.networks.shrinkage import ShapeletShrinkage

Y, X = torch.meshgrid(torch.arange(160.0), torch.arange(176.0), indexing="ij")
QUARTIC = 0.01 * X * Y + 2e-5 * (X - 50) ** 3 + 1e-7 * (X - 90) ** 2 * (Y - 60) ** 2
DEFECT_LOCATION = (81.3, 90.6, 9.0)  # row, column, σ


def build_window(row, column, width):
    return ShapeletWindows(*torch.tensor([row, column, width]).view(3, 1, 1, 1))


def compute_defect_laplacian(is_butterfly):
    row, column, width = DEFECT_LOCATION
    y = (Y - row) / width
    x = (X - column) / width
    defect = torch.exp(-(x * x + y * y) / 2) * (0.6 * x + 0.8 * y if is_butterfly else 1)
    phase = (defect + QUARTIC).double()
    laplacian = sum(torch.gradient(torch.gradient(phase, dim=d)[0], dim=d)[0] for d in (0, 1))
    return laplacian.float()[None, None]


def test_shapelets_are_orthonormal():
    coefficients = torch.randn(1, 1, SHAPELET_COUNT, generator=torch.manual_seed(0))
    window = build_window(80.2, 85.0, 7)
    pixels = window.synthesise(coefficients, X[None, None], 1)
    torch.testing.assert_close(window.analyse(pixels, 1)[:, 0], coefficients, atol=1e-4, rtol=0)
    torch.testing.assert_close(pixels.norm(), coefficients.norm(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("is_butterfly", [False, True])
def test_a_window_converges_on_a_defect_that_lies_on_a_quartic(is_butterfly):
    laplacian = compute_defect_laplacian(is_butterfly)
    window = build_window(84.0, 88.0, 7.5)
    for _ in range(3):
        window = LaplacianBasis().recentre_windows(window, 1e4 * window.analyse(laplacian, 1)[:, 0])
    assert [float(x) for x in window] == pytest.approx(DEFECT_LOCATION, abs=0.15)


def test_a_bulge_on_a_quartic_needs_only_the_first_seven_basis_vectors():
    shapelets = build_window(*DEFECT_LOCATION).analyse(compute_defect_laplacian(False), 1)
    coefficients = (shapelets @ LaplacianBasis().to_basis).flatten()
    assert coefficients[7:].norm() < 0.03 * coefficients[6].abs()


def test_with_any_weights_the_shrinkage_follows_a_flip():
    torch.manual_seed(0)
    basis = LaplacianBasis().basis
    shrinkage = ShapeletShrinkage(basis, 1, 16)
    torch.nn.init.normal_(shrinkage.learned_synthesis)
    estimate, residual = torch.randn(2, 1, 3, SHAPELET_COUNT)
    features = torch.ones(1, 3, 1)
    flip = (-1.0) ** (torch.arange(SHAPELET_COUNT) // ORDER_COUNT)
    torch.testing.assert_close(
        shrinkage(estimate @ basis * flip @ basis.T, residual * flip, features),
        shrinkage(estimate, residual, features) * flip,
        atol=1e-3,
        rtol=0,
    )
