"""Conversion between wrapped pixels and the unwrapped means of their cells."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from unspeckle.networks.layers import add_constants
from unspeckle.networks.operations import (
    CELL_AREA,
    CELL_SIZE,
    X_DIM,
    Y_DIM,
    average_channels,
    compute_differences,
    mix_channels,
    pad_like,
    shift_forward,
    wrap_phase,
)

MIN_CELL_COUNT = 4  # along each axis; a border is extrapolated from this many


class UnwrappedCells(NamedTuple):
    """Cell means, unwrapped along each axis separately, so that a cycle slip stays local."""

    along_y: Tensor
    along_x: Tensor

    def add_shift(self, shift: Tensor) -> Self:
        return type(self)(self.along_y + shift, self.along_x + shift)


class CellDownsampler(nn.Module):
    """Averages each cell. The slope within it gives the cycle count up to the next cell."""

    anchor: Tensor
    detrender: Tensor

    def __init__(self) -> None:
        super().__init__()
        pixel = torch.eye(CELL_AREA).view(CELL_SIZE, CELL_SIZE, CELL_AREA)
        anchor = torch.stack([pixel[1, 1], pixel[2, 1] - pixel[1, 1], pixel[1, 2] - pixel[1, 1]])
        # A plane through three neighbours has integer weights, so their whole cycles cancel.
        offset = torch.arange(CELL_SIZE) - 1.0
        plane = anchor[0] + offset[:, None, None] * anchor[1] + offset[:, None] * anchor[2]
        add_constants(self, anchor=anchor, detrender=(pixel - plane).flatten(0, 1))

    def forward(self, phase: Tensor) -> UnwrappedCells:
        level, *slopes = mix_channels(self.anchor, phase).chunk(3, 1)
        y_slope, x_slope = map(wrap_phase, slopes)
        deviation = average_channels(wrap_phase(mix_channels(self.detrender, phase)))
        mean = level + (y_slope + x_slope) / 2 + deviation
        return UnwrappedCells(
            _unwrap_axis(mean, y_slope, Y_DIM), _unwrap_axis(mean, x_slope, X_DIM)
        )


def _unwrap_axis(mean: Tensor, slope: Tensor, dim: int) -> Tensor:
    expected_step = (slope + shift_forward(slope, dim)) * (CELL_SIZE / 2)
    jump = compute_differences(mean, dim) - expected_step
    return mean - math.tau * torch.round(jump / math.tau).cumsum(dim)


class CellUpsampler(nn.Module):
    """Interpolates pixels by the quartic that has the means of the five nearest cells."""

    kernel: Tensor

    def __init__(self) -> None:
        super().__init__()
        powers = torch.arange(5.0)
        pixels = (torch.arange(CELL_SIZE) - (CELL_SIZE - 1) / 2) / CELL_SIZE
        means = ((powers[:, None] - 2 + pixels)[..., None] ** powers).mean(1)
        taps = pixels[:, None] ** powers @ means.inverse()
        # Interpolate along y and then along x, by differences, in which whole cycles cancel.
        centre = torch.eye(5)[2]
        along_y = torch.einsum("iy,jx->ijyx", taps, centre.expand(CELL_SIZE, 5))
        along_x = torch.einsum("iy,jx->ijyx", taps, taps - centre)
        add_constants(self, kernel=torch.stack([along_y, along_x], 2).flatten(0, 1))

    def forward(self, cells: UnwrappedCells, reference: Tensor) -> Tensor:
        """The result is padded to the shape of `reference`."""
        extended = _extrapolate(_extrapolate(torch.cat(cells, 1), Y_DIM), X_DIM)
        return functional.conv2d(pad_like(extended, reference, 4), self.kernel)


def _extrapolate(x: Tensor, dim: int) -> Tensor:
    """Add two samples at each end of `dim`, on the cubic through the last four."""
    ends = []
    for first, step in ((0, 1), (x.shape[dim] - 1, -1)):
        edge, *inner = (x.narrow(dim, first + step * n, 1) for n in range(MIN_CELL_COUNT))
        b, c, d = (sample - edge for sample in inner)
        ends.append([edge - 6 * b + 4 * c - d, edge - 20 * b + 15 * c - 4 * d])
    return torch.cat([*ends[0][::-1], x, *ends[1]], dim)
