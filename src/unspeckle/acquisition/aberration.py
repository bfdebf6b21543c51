"""The basis functions with which the aberration of an optical system is fitted."""

import math
from typing import Literal

import numpy as np
from scipy import special

from unspeckle.core.arrays import FloatArray, Shape

type AberrationKind = Literal["polynomial", "zernike"]


def build_aberration_basis(shape: Shape, kind: AberrationKind, order: int) -> FloatArray:
    """Evaluate every term up to `order` on a pixel grid.

    Both kinds span the same functions, so they remove the same surface; only the coefficients
    differ. The origin is the centre of the grid, and the unit radius passes through its corners.

    Args:
        shape: The grid, as (rows, columns).
        kind: "polynomial" for 1, x, y, x², xy, y² and so on; "zernike" for the Zernike polynomials
            in OSA/ANSI order, each with an RMS of 1 over the unit circle.
        order: The highest total degree, which is the highest radial order.

    Returns:
        Dimensionless float32 terms, [terms, rows, columns]. The first is the constant 1.
    """
    unit_radius = max(math.hypot(shape[0] - 1, shape[1] - 1) / 2, 1)
    y = ((np.arange(shape[0]) - (shape[0] - 1) / 2) / unit_radius)[:, None]
    x = (np.arange(shape[1]) - (shape[1] - 1) / 2) / unit_radius
    indices = [(degree, index) for degree in range(order + 1) for index in range(degree + 1)]
    basis = np.empty((len(indices), *shape), np.float32)
    for term, (degree, index) in zip(basis, indices, strict=True):
        if kind == "polynomial":
            term[:] = x ** (degree - index) * y**index
        else:
            term[:] = _evaluate_zernike(degree, 2 * index - degree, x, y)
    return basis


def _evaluate_zernike(
    radial_order: int, azimuthal_order: int, x: FloatArray, y: FloatArray
) -> FloatArray:
    frequency = abs(azimuthal_order)
    degree = (radial_order - frequency) // 2
    radial = special.eval_jacobi(degree, 0, frequency, 2 * (x**2 + y**2) - 1)
    angular = (x + 1j * y) ** frequency
    norm = math.sqrt((radial_order + 1) * (2 if frequency else 1))
    return np.asarray(norm * radial * (angular.imag if azimuthal_order < 0 else angular.real))
