"""Overlapping blocks of cells, and the polynomial transform of each block.

Every block lies inside the map, so nothing is extrapolated beyond a border.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unspeckle.networks.resampling import UnwrappedCells


class BlockBasis(NamedTuple):
    """The blocks along one axis, as matrices with one row for each sample."""

    analysis: Tensor  # [block x degree]: orthonormal within each block
    synthesis: Tensor  # the same, times `window`
    constant: Tensor  # [block]: the columns of `analysis` that are of degree 0
    window: Tensor  # [block]: tapered
    centres: Tensor  # of the blocks, in samples


class BlockGrid(NamedTuple):
    """The blocks of one scale. Their values have the shape [scenes, y, x, coefficients]."""

    y: BlockBasis
    x: BlockBasis
    degree_count: int

    def average_blocks(self, cells: Tensor) -> Tensor:
        return (self.y.constant.square().T @ cells[:, 0] @ self.x.constant.square())[..., None]

    def overlap_add(self, values: Tensor) -> Tensor:
        """Return the windowed sum, at each cell, of one value for each block."""
        return (self.y.window @ values[..., 0] @ self.x.window.T)[:, None]

    def analyse(self, cells: Tensor) -> Tensor:
        return self._analyse_columns(cells @ self.x.analysis)

    def analyse_unwrapped(self, cells: UnwrappedCells) -> Tensor:
        """Only a row's constant term depends on its cycle count, which the columns supply."""
        rows = torch.unflatten(cells.along_x @ self.x.analysis, 3, (-1, self.degree_count))
        constants = cells.along_y @ self.x.constant
        return self._analyse_columns(torch.cat([constants[..., None], rows[..., 1:]], 4).flatten(3))

    def _analyse_columns(self, rows: Tensor) -> Tensor:
        coefficients = torch.unflatten(self.y.analysis.T @ rows[:, 0], 2, (-1, self.degree_count))
        return torch.unflatten(coefficients, 1, (-1, self.degree_count)).transpose(2, 3).flatten(3)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        blocks = torch.unflatten(coefficients, 3, (self.degree_count, self.degree_count))
        matrix = blocks.transpose(2, 3).flatten(3).flatten(1, 2)
        return (self.y.synthesis @ matrix @ self.x.synthesis.T)[:, None]


def build_block_bases(
    sample_count: int, scales: Sequence[tuple[int, int]], degree_count: int, device: torch.device
) -> list[BlockBasis]:
    """Cover an axis for each (length, hop) of `scales`. The last block ends where the axis does."""
    max_length = max(length for length, _ in scales)
    lengths = torch.tensor(scales, device=device)[:, :1].clamp(max=sample_count).double()
    # Each table starts and ends with a row of zeros, for the samples outside a block.
    x = (2 * torch.arange(-1, max_length + 1, device=device) + 1) / lengths - 1
    inside = (x.abs() < 1).double()
    polynomials = _build_gram_polynomials(x, inside, lengths, degree_count).float()
    windows = (((1 - x * x) ** 2 + 1e-3) * inside).float()[..., None]
    tables = (polynomials, polynomials * windows, polynomials[..., :1], windows)
    half_lengths = (lengths / 2).float().unbind()

    position = torch.arange(1, sample_count + 1, device=device)[:, None]
    bases = []
    for index, (length, hop) in enumerate(scales):
        last = torch.sym_max(sample_count - length, 0)
        starts = (torch.arange((last + hop - 1) // hop + 1, device=device) * hop).clamp(max=last)
        indices = (position - starts).clamp(0, max_length + 1)
        analysis, synthesis, constant, window = (
            functional.embedding(indices, table[index]).flatten(1) for table in tables
        )
        centres = starts + half_lengths[index]
        bases.append(BlockBasis(analysis, synthesis, constant, window, centres))
    return bases


def _build_gram_polynomials(x: Tensor, inside: Tensor, lengths: Tensor, count: int) -> Tensor:
    """Evaluate them by their recurrence. Those of a degree over length - 1 are zero."""
    degree = torch.arange(1, count, device=x.device).double()[:, None, None]
    factors = degree * ((1 - (degree / lengths) ** 2).clamp(min=0) / (4 * degree**2 - 1)).sqrt()
    inverses = factors / (factors**2 + 1e-30)
    polynomials = [inside / lengths.sqrt()]
    previous_term = torch.zeros_like(x)
    for factor, inverse in zip(factors.unbind(), inverses.unbind(), strict=True):
        polynomials.append((x * polynomials[-1] - previous_term) * inverse)
        previous_term = factor * polynomials[-2]
    return torch.stack(polynomials, 2)
