"""Learned shrinkage of transform coefficients: a block's polynomials, and a defect's shapelets.

Coefficients lie along the last axis, in standard deviations of the noise.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from unspeckle.networks.layers import Block, RMSNorm, add_constants, use_reduced_precision
from unspeckle.networks.shapelets import ORDER_COUNT, SHAPELET_COUNT

# The largest coefficients that can be moved, in standard deviations.
_BLOCK_CUTOFF = 7
_SHAPELET_CUTOFF = 12


class FinerScale(NamedTuple):
    """The result of the smaller blocks, in the coefficients of the current ones."""

    change: Tensor
    hidden_state: Tensor


class BlockOutput(NamedTuple):
    change: Tensor  # to add to the coefficients
    weight: Tensor  # of the block among those that overlap it
    feature: Tensor
    hidden_state: Tensor  # with its channels second


class BlockShrinkage(nn.Module):
    """One network for all scales, so that the few large blocks learn from the many small ones."""

    def __init__(self, coefficient_count: int, width: int, depth: int, scale_count: int) -> None:
        super().__init__()
        self.data_embedding = nn.Linear(coefficient_count, width)
        self.noise_embedding = nn.Linear(1, width, False)
        self.scale_embedding = nn.Parameter(torch.zeros(scale_count, width, 1, 1))
        spatial_blocks = (Block(width, 3) for _ in range(depth))
        self.backbone = nn.Sequential(Block(width, 1), *spatial_blocks, RMSNorm())
        self.shrinkage_head = _build_head(width, coefficient_count)
        self.weight_head = _build_head(width, 1)
        self.feature_head = _build_head(width, 1)
        self.energy_gain = nn.Parameter(torch.ones(coefficient_count))
        if scale_count > 1:
            self.result_embedding = nn.Linear(coefficient_count, width, False)
            self.finer_embedding = nn.Linear(width, width, False)
            self.restoration_head = _build_head(width, coefficient_count)

    def forward(
        self,
        coefficients: Tensor,
        heterogeneity: Tensor,
        finer: FinerScale | None,
        scale_index: int,
    ) -> BlockOutput:
        """`heterogeneity` is the log ratio of a block's mean variance to its harmonic mean."""
        log_energy = _compute_log_energy(coefficients)
        data_log_energy = _compute_log_energy(coefficients - finer.change) if finer else log_energy
        with use_reduced_precision(coefficients, self.training):
            embedding = self.data_embedding(0.3 * data_log_energy)
            embedding = embedding + self.noise_embedding(heterogeneity)
            if finer:
                embedding = embedding + self.result_embedding(0.3 * log_energy)
                embedding = embedding + self.finer_embedding(finer.hidden_state)
            embedding = embedding.permute(0, 3, 1, 2) + self.scale_embedding[scale_index]
            hidden_state = self.backbone(embedding)
            channels_last = hidden_state.permute(0, 2, 3, 1)
            shrinkage_logits, weight_logit, feature = (
                head(channels_last).float()
                for head in (self.shrinkage_head, self.weight_head, self.feature_head)
            )
            # A larger block has more data, so it may restore what the smaller ones removed.
            if finer:
                restoration_logits = self.restoration_head(channels_last).float()
                reverted = torch.sigmoid(3 * restoration_logits) * finer.change
                coefficients = coefficients - reverted
        logits = 3 * shrinkage_logits + 2 - self.energy_gain * log_energy
        removed = shrink_coefficients(coefficients, logits, _BLOCK_CUTOFF)
        change = -(removed + reverted if finer else removed)
        return BlockOutput(change, torch.exp(4 * torch.tanh(weight_logit)), feature, hidden_state)


class ShapeletShrinkage(nn.Module):
    """Removes noise from the estimate of a defect, and restores what is left in the residual."""

    fixed_synthesis: Tensor
    same_parity: Tensor

    def __init__(self, basis: Tensor, feature_count: int, width: int) -> None:
        """Each row of `basis` holds the shapelets of one of the estimate's coefficients."""
        super().__init__()
        synthesis = torch.cat([-basis, torch.eye(SHAPELET_COUNT)])
        self.embedding = nn.Linear(len(synthesis) + feature_count, width)
        self.backbone = nn.Sequential(Block(width, 1), Block(width, 1), RMSNorm())
        self.shrinkage_head = _build_head(width, len(synthesis))
        self.energy_gain = nn.Parameter(torch.ones(len(synthesis)))
        self.learned_synthesis = nn.Parameter(torch.zeros_like(synthesis))
        # Only coefficients of equal parity are coupled, which makes the result follow a flip.
        is_odd = torch.arange(ORDER_COUNT) % 2
        parity = (2 * is_odd[:, None] + is_odd).flatten()
        same_parity = parity[synthesis.abs().argmax(1), None] == parity
        add_constants(self, fixed_synthesis=synthesis, same_parity=same_parity.float())

    def forward(self, estimate: Tensor, residual: Tensor, features: Tensor) -> Tensor:
        """Return the shapelet coefficients to add, from those of the `estimate` and `residual`."""
        coefficients = torch.cat([estimate, residual], 2)
        log_energy = _compute_log_energy(coefficients)
        embedding = self.embedding(torch.cat([0.3 * log_energy, features], 2))
        hidden_state = self.backbone(embedding.mT[..., None])[..., 0].mT
        logits = 3 * self.shrinkage_head(hidden_state) - 2 - self.energy_gain * log_energy
        moved = shrink_coefficients(coefficients, logits, _SHAPELET_CUTOFF)
        return moved @ (self.fixed_synthesis + self.same_parity * self.learned_synthesis)


def shrink_coefficients(coefficients: Tensor, logits: Tensor, cutoff: float) -> Tensor:
    """Scale `coefficients` by sigmoid(`logits`), and suppress magnitudes above `cutoff`.

    `coefficients` and `cutoff` are in standard deviations of the noise.
    """
    excess = (coefficients * (1 / cutoff)).square().square()
    return coefficients * torch.sigmoid(logits) / (1 + excess)


def _compute_log_energy(coefficients: Tensor) -> Tensor:
    return torch.log(0.1 + coefficients * coefficients)


def _build_head(inputs: int, outputs: int) -> nn.Linear:
    """Build a linear layer whose initial output is small."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.06 / inputs**0.5)
    return layer
