"""The third stage: a learned Wiener filter on the cells, in blocks of increasing size.

A block is expanded in polynomials, and a small network shrinks the coefficients that are noise.
Only coefficients of about the size of the noise can be removed. So a block that holds a crack, a
defect or a cycle slip stays as the smaller blocks left it, and nothing rings.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unspeckle.networks.blocks import BlockBasis, BlockGrid, build_block_bases
from unspeckle.networks.layers import add_constants
from unspeckle.networks.resampling import UnwrappedCells
from unspeckle.networks.shrinkage import BlockShrinkage, FinerScale

_build_cached_bases = lru_cache(32)(build_block_bases)  # a run repeats a few sizes


class Smoothing(NamedTuple):
    """Maps of cells."""

    shift: Tensor  # radians to add to the input
    finest_shift: Tensor  # the smallest blocks' part of that
    features: Tensor  # one learned channel from each scale, for the fusion head


class MultiscaleSmoother(nn.Module):
    is_nonconstant: Tensor

    def __init__(
        self, scales: Sequence[tuple[int, int]], degree_count: int, width: int, depth: int = 1
    ) -> None:
        """`scales` holds each block length and hop in cells. The first length is `degree_count`."""
        super().__init__()
        self.scales = tuple(scales)
        self.degree_count = degree_count
        self.shrinkage = BlockShrinkage(degree_count**2, width, depth, len(scales))
        self._captured_bases: dict[int, list[BlockBasis]] = {}
        add_constants(self, is_nonconstant=(torch.arange(degree_count**2) > 0).float())

    def forward(self, cells: UnwrappedCells, variance: Tensor) -> Smoothing:
        """`variance` is that of the white noise in each cell."""
        y_bases, x_bases = (self._get_bases(n, variance.device) for n in variance.shape[2:])
        precision = 1 / variance
        shifts: list[Tensor] = []
        features = []
        previous: tuple[BlockGrid, Tensor] | None = None
        for scale_index, (y_basis, x_basis) in enumerate(zip(y_bases, x_bases, strict=True)):
            grid = BlockGrid(y_basis, x_basis, self.degree_count)
            block_precision = grid.average_blocks(precision)
            noise = block_precision.rsqrt()
            heterogeneity = torch.log(grid.average_blocks(variance) * block_precision)
            current = cells
            finer = None
            if previous:
                current = cells.add_shift(shifts[-1])
                hidden_state = _pool_hidden_state(*previous, grid, self.scales[scale_index][1])
                finer = FinerScale(grid.analyse(shifts[-1] * precision) * noise, hidden_state)
            # A block's constant term is left out, as it holds the arbitrary cycle count.
            coefficients = grid.analyse_unwrapped(current) * (self.is_nonconstant / noise)
            output = self.shrinkage(coefficients, heterogeneity, finer, scale_index)
            normaliser = 1 / grid.overlap_add(output.weight)
            shift = grid.synthesise(output.change * (noise * output.weight)) * normaliser
            shifts.append(shifts[-1] + shift if previous else shift)
            features.append(grid.overlap_add(output.feature * output.weight) * normaliser)
            previous = grid, output.hidden_state
        return Smoothing(shifts[-1], shifts[0], torch.cat(features, 1))

    def _get_bases(self, cell_count: int, device: torch.device) -> list[BlockBasis]:
        if torch.compiler.is_exporting():
            return build_block_bases(cell_count, self.scales, self.degree_count, device)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A CUDA graph reads these tensors at each replay, so they must outlive the cache.
            bases = _build_cached_bases(cell_count, self.scales, self.degree_count, device)
            return self._captured_bases.setdefault(cell_count, bases)
        return _build_cached_bases(cell_count, self.scales, self.degree_count, device)


def _pool_hidden_state(
    fine: BlockGrid, hidden_state: Tensor, coarse: BlockGrid, hop: int
) -> Tensor:
    """Average the `hidden_state` of the `fine` blocks around the centre of each `coarse` one."""
    weights = (
        (1 - (large.centres[:, None] - small.centres).abs() / (1.5 * hop)).clamp(min=1e-6)
        for large, small in ((coarse.y, fine.y), (coarse.x, fine.x))
    )
    y_weights, x_weights = (x / x.sum(1, keepdim=True) for x in weights)
    return (y_weights @ (hidden_state @ x_weights.T)).permute(0, 2, 3, 1)
