"""Shapelets: Gauss-Hermite functions around a point.

At the right position and width, a compact defect needs only a few of them, and white noise spreads
evenly over all. Coefficients have the shape [scenes, windows, y order x x order].
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unspeckle.networks.layers import add_constants

ORDER_COUNT = 10  # along each axis
SHAPELET_COUNT = ORDER_COUNT * ORDER_COUNT
WIDTH_RANGE = (2.4, 64.0)  # pixels
_MAX_CENTRING_ORDER = 5


class ShapeletWindows(NamedTuple):
    """Centres and widths in pixels, each of shape [scenes, windows, 1]."""

    row: Tensor
    column: Tensor
    width: Tensor

    def analyse(self, maps: Tensor, step: int) -> Tensor:
        """Return [scenes, channels, windows, coefficients]. A sample spans `step` pixels."""
        y, x = (_evaluate_hermite(u, self.width) for u in self._compute_offsets(maps, step))
        rows = torch.unflatten(y.flatten(1, 2)[:, None] @ maps, 2, (-1, ORDER_COUNT))
        return (rows @ x.mT[:, None]).flatten(3) * step**2

    def average(self, maps: Tensor, step: int) -> Tensor:
        """Return the Gaussian-weighted means of `maps`, as [scenes, windows, channels]."""
        y, x = (torch.softmax(-u * u / 2, 2)[:, None] for u in self._compute_offsets(maps, step))
        return ((y @ maps) * x).sum(3).mT

    def synthesise(self, coefficients: Tensor, reference: Tensor, step: int) -> Tensor:
        """Sum the windows over the pixels of `reference`, whose samples span `step` pixels."""
        offsets = self._compute_offsets(reference, 1, step)
        y, x = (_evaluate_hermite(u, self.width) for u in offsets)
        rows = torch.unflatten(coefficients, 2, (ORDER_COUNT, ORDER_COUNT)) @ x
        return (y.flatten(1, 2).mT @ rows.flatten(1, 2))[:, None]

    def _compute_offsets(self, maps: Tensor, step: int, upsampling: int = 1) -> list[Tensor]:
        """Return each sample's distance from each centre along y and x, in widths."""
        return [
            (torch.arange(n * upsampling, device=maps.device) * step + (step - 1) / 2 - centre)
            / self.width
            for n, centre in zip(maps.shape[2:], (self.row, self.column), strict=True)
        ]


def _evaluate_hermite(u: Tensor, width: Tensor) -> Tensor:
    """They are orthonormal over the pixels. The clamp avoids denormal numbers, which are slow."""
    u = u.clamp(-7.5, 7.5)
    values = [torch.zeros_like(u), torch.exp(-u * u / 2) * (width * math.sqrt(math.pi)).rsqrt()]
    for order in range(1, ORDER_COUNT):
        values.append(math.sqrt(2 / order) * u * values[-1] - math.sqrt(1 - 1 / order) * values[-2])
    return torch.stack(values[1:], 2)


class LaplacianBasis(nn.Module):
    """Recovers a defect from the shapelets of the phase's Laplacian, which has no cycle jumps.

    The smooth phase under the defect is modelled as a quartic, whose Laplacian is a quadratic.
    """

    basis: Tensor
    to_basis: Tensor
    to_low_orders: Tensor
    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        ladder = torch.diag(torch.arange(1, ORDER_COUNT + 1).double().sqrt(), 1) / math.sqrt(2)
        position = ladder + ladder.T
        derivative = ladder - ladder.T
        position, square, second_derivative = (
            x[:-1, :-1].clone() for x in (position, position @ position, derivative @ derivative)
        )
        identity = torch.eye(ORDER_COUNT).double()
        laplacian = torch.kron(second_derivative, identity)
        inverse_laplacian = (laplacian + torch.kron(identity, second_derivative)).inverse()

        u = torch.linspace(-7.5, 7.5, 301).double()[None, None]
        powers = (_evaluate_hermite(u, torch.ones(1))[0, 0] @ u[0].T ** torch.arange(3)).T
        quadratics = torch.stack(
            [torch.kron(powers[i], powers[n - i]) for n in range(3) for i in range(n + 1)], 1
        )
        order = (torch.arange(ORDER_COUNT)[:, None] + torch.arange(ORDER_COUNT)).flatten()
        by_order = torch.eye(SHAPELET_COUNT).double()[:, order.argsort(stable=True)]
        # The first six vectors absorb the quartic, so the others hold only the defect and noise.
        basis = _orthonormalise(torch.cat([inverse_laplacian @ quadratics, by_order], 1))
        low_orders = by_order[:, : int((order <= _MAX_CENTRING_ORDER).sum())]
        fit = torch.linalg.pinv(torch.cat([low_orders, quadratics], 1))[: low_orders.shape[1]]
        moments = [
            torch.kron(position, identity),
            torch.kron(identity, position),
            torch.kron(square, identity) + torch.kron(identity, square),
            -inverse_laplacian.inverse(),
        ]
        add_constants(
            self,
            basis=basis.T.float(),
            to_basis=(inverse_laplacian.T @ basis).float(),
            to_low_orders=(low_orders @ fit).T.float(),
            moments=torch.cat(moments, 1).float(),
        )

    def recentre_windows(self, windows: ShapeletWindows, coefficients: Tensor) -> ShapeletWindows:
        """Move each window to its defect's centroid and width, as far as the noise allows."""
        low_orders = coefficients @ self.to_low_orders
        energy = (low_orders * low_orders).sum(2, keepdim=True) + 1e-6
        products = torch.unflatten(low_orders @ self.moments, 2, (-1, SHAPELET_COUNT))
        y, x, square, bandwidth = ((products * low_orders[:, :, None]).sum(3) / energy).chunk(4, 2)
        # The Laplacian of a bulge or a butterfly of unit width has a ratio of one third.
        ratio = (square - y * y - x * x).clamp(min=0.1) / bandwidth.clamp(min=0.1)
        confidence = energy / (energy + 300)
        return ShapeletWindows(
            windows.row + confidence * y * windows.width,
            windows.column + confidence * x * windows.width,
            (windows.width * (3 * ratio) ** (confidence / 4)).clamp(*WIDTH_RANGE),
        )


def _orthonormalise(columns: Tensor) -> Tensor:
    """Apply Gram-Schmidt, dropping dependent columns. Unlike QR, that fixes every sign."""
    basis = columns[:, :0]
    for column in (columns / columns.norm(dim=0)).T:
        for _ in range(2):
            column = column - basis @ (basis.T @ column)
        if column.norm() > 1e-6:
            basis = torch.cat([basis, (column / column.norm())[:, None]], 1)
    return basis
