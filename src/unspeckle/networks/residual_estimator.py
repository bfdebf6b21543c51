"""The second stage: the robust mean and the noise of the input minus the coarse estimate.

Speckle noise has heavy tails, from its dark spots. The network learns to weight those down.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unspeckle.networks.layers import Conv, Stage, UNet, add_constants, build_light_stage
from unspeckle.networks.operations import (
    CELL_AREA,
    CELL_SIZE,
    apply_ramp,
    average_channels,
    build_quadrant_means,
    compute_local_mean,
    mix_channels,
    wrap_phase,
)

CONTEXT_CHANNELS = 6  # learned features that are passed on to the fusion head


class CellResidual(NamedTuple):
    """Maps of cells."""

    correction: Tensor  # the robust mean of the residual, in radians
    log_noise: Tensor  # of the white noise that would average out as this noise does
    agreement: Tensor  # about the mean cosine of the residual, times `occupancy`
    occupancy: Tensor  # the fraction of the pixels that hold data


class ResidualDetail(NamedTuple):
    """The maps of cells that only the full estimator computes."""

    quadrant_corrections: Tensor
    log_roughness: Tensor  # of the input's third differences, along each axis
    context: Tensor
    is_quiet: Tensor  # 1 where the input may be free of noise
    is_exact: Tensor  # 1 where it has no more than rounding errors


class _InfluenceFunctions:
    """The residual through two odd functions, a broad and a narrow one, that discount outliers."""

    def __init__(self, phase: Tensor, weight: Tensor, coarse_phase: Tensor) -> None:
        residual = wrap_phase(phase - coarse_phase)
        square = residual * residual
        self.broad_weight = weight * (1 - square * (1 / math.pi**2))
        narrow_weight = weight / (0.25 + 4 * square)
        self.broad = self.broad_weight * residual
        self.narrow = narrow_weight * residual
        self.has_data = (weight * 1e6).clamp(0, 1)
        self.occupancy = average_channels(self.has_data)
        self.mean_weight = average_channels(weight)
        self.mean_broad_weight = average_channels(self.broad_weight)
        self.mean_narrow_weight = average_channels(narrow_weight)
        self.misfit = (self.mean_weight - self.mean_broad_weight).abs() / (self.mean_weight + 1e-6)

    def summarise_cells(self, correction: Tensor, noise_logit: Tensor) -> CellResidual:
        agreement = 3 * self.mean_broad_weight - 2 * self.mean_weight
        log_noise = 5 * torch.tanh(noise_logit / 2 + 0.3) - 3.5
        return CellResidual(correction, log_noise, agreement, self.occupancy)


class ResidualEstimator(nn.Module):
    """Weights each pixel by its neighbourhood."""

    third_differences: Tensor
    difference_supports: Tensor
    quadrant_means: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.output_sizes = [CELL_AREA, CELL_AREA, 1, CONTEXT_CHANNELS, 1]
        self.stage = Stage(
            Conv(3 * CELL_AREA + 8, widths[0], 1),
            UNet(widths, lean=len(widths)),
            Conv(widths[0], sum(self.output_sizes), 1, gain=0.1),
        )
        # Along a middle row and column of each cell; then along the first, which any map has.
        third = torch.zeros(4, CELL_SIZE, CELL_SIZE)
        third[0, 1] = third[1, :, 1] = third[2, 0] = third[3, :, 0] = torch.tensor([1, -3, 3, -1])
        add_constants(
            self,
            third_differences=third.flatten(1),
            difference_supports=(third != 0).float().flatten(1),
            quadrant_means=build_quadrant_means(),
        )

    def forward(
        self, phase: Tensor, weight: Tensor, coarse_phase: Tensor, confidence: Tensor
    ) -> tuple[CellResidual, ResidualDetail]:
        influence = _InfluenceFunctions(phase, weight, coarse_phase)
        # Third differences are pure noise. Their size tells fine speckle from coarse, or from none.
        support_counts = mix_channels(self.difference_supports, influence.has_data)
        is_defined = (support_counts - (CELL_SIZE - 1)).clamp(0, 1)
        roughness = is_defined * wrap_phase(mix_channels(self.third_differences, phase)).abs()
        log_roughness = _compress(roughness[:, :2])
        features = [
            influence.broad,
            2 * influence.narrow,
            3 * influence.broad_weight - 2,
            influence.mean_narrow_weight / 2,
            influence.mean_weight,
            confidence,
            log_roughness,
            _compress(influence.misfit),
            average_channels(is_defined[:, :2]),
            influence.occupancy,
        ]
        outputs = self.stage(features).split(self.output_sizes, 1)
        broad_gain, narrow_gain, noise_logit, context, gain_logit = outputs
        weighted = (broad_gain + 0.5) * influence.broad + (narrow_gain + 0.5) * influence.narrow
        quadrants = mix_channels(self.quadrant_means, weighted) * _compute_gain(gain_logit)

        # Very coarse speckle can resemble a noise-free map, so the residual must also be small.
        occupancy = influence.occupancy
        local_misfit = compute_local_mean(influence.misfit * occupancy, occupancy, 3)
        # The small constant makes an area without defined differences count as rough.
        local_roughness = compute_local_mean(
            average_channels(roughness) + 1e-8, average_channels(is_defined), 3
        )
        is_quiet = torch.maximum(
            apply_ramp(local_misfit, 0.03, 0.015), apply_ramp(local_roughness, 0.04, 0.02)
        )
        is_exact = apply_ramp(local_roughness, 2e-5, 1e-5)
        residual = influence.summarise_cells(average_channels(quadrants), noise_logit)
        return residual, ResidualDetail(quadrants, log_roughness, context, is_quiet, is_exact)


class FastResidualEstimator(nn.Module):
    """Weights each pixel by its own residual alone."""

    def __init__(self) -> None:
        super().__init__()
        self.stage = build_light_stage(7, 4)

    def forward(
        self, phase: Tensor, weight: Tensor, coarse_phase: Tensor, confidence: Tensor
    ) -> tuple[CellResidual, None]:
        influence = _InfluenceFunctions(phase, weight, coarse_phase)
        broad = average_channels(influence.broad)
        narrow = average_channels(influence.narrow)
        features = [
            3 * broad,
            6 * narrow,
            3 * influence.mean_broad_weight - 2,
            influence.mean_narrow_weight / 2,
            influence.mean_weight,
            confidence,
            _compress(influence.misfit),
        ]
        broad_gain, narrow_gain, noise_logit, gain_logit = self.stage(features).chunk(4, 1)
        correction = (broad_gain + 0.5) * broad + (narrow_gain + 0.5) * narrow
        return influence.summarise_cells(correction * _compute_gain(gain_logit), noise_logit), None


def _compute_gain(logit: Tensor) -> Tensor:
    """Return a factor from 1/12 to 12. An unbiased correction grows as 1 / coherence."""
    return torch.exp(2.5 * torch.tanh(logit / 2))


def _compress(magnitude: Tensor) -> Tensor:
    return torch.log(magnitude + 1e-4) / 3
