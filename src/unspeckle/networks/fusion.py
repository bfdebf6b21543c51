"""The fourth stage: it combines the smoothed map with the coarse estimate and the input.

Block smoothing cannot follow cracks, defects, edges or roughness. The fusion head selects the best
source for each pixel, corrects what is left, and estimates the error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unspeckle.networks.layers import Block, Conv, Stage, UNet, add_constants, build_light_stage
from unspeckle.networks.operations import (
    CELL_AREA,
    CELL_SIZE,
    X_DIM,
    Y_DIM,
    average_channels,
    build_cell_kernel,
    build_quadrant_means,
    compute_differences,
    mix_channels,
    wrap_phase,
)
from unspeckle.networks.resampling import UnwrappedCells
from unspeckle.networks.residual_estimator import CONTEXT_CHANNELS, CellResidual, ResidualDetail
from unspeckle.networks.smoother import Smoothing

_SHARED_FEATURE_COUNT = 10
_DETAIL_CUTOFFS = (0.09, 0.16)  # cycles per pixel
_DETAIL_RADIUS = 8  # pixels


class Fusion(NamedTuple):
    """Maps of cells."""

    phase: Tensor  # a channel for each pixel; not wrapped
    log_sigma: Tensor
    input_fraction: Tensor  # 1 where the input is better: free of noise, or too steep to follow


class FusionInputs:
    """The smoothed map, and its differences from the coarse estimate in units of the noise."""

    def __init__(
        self,
        coarse_phase: Tensor,
        confidence: Tensor,
        residual: CellResidual,
        smoothing: Smoothing,
        smooth_cells: UnwrappedCells,
        smooth_phase: Tensor,
        is_inside: Tensor,
    ) -> None:
        """`smooth_cells` holds the smoothed cell means, and `smooth_phase` their pixels.

        `is_inside` is 0 in the padding, where `smooth_phase` is no estimate: a difference from it
        would make the result near the border depend on the absolute phase.
        """
        self.residual = residual
        self.smoothing = smoothing
        self.smooth_phase = smooth_phase
        self.noise = residual.log_noise.exp()
        self.inverse_noise = 1 / (self.noise + 0.003)
        self.coarse_offset = wrap_phase(coarse_phase - smooth_phase) * is_inside
        y_slope = compute_differences(smooth_cells.along_y, Y_DIM)
        x_slope = compute_differences(smooth_cells.along_x, X_DIM)
        curvatures = [
            compute_differences(y_slope, Y_DIM),
            compute_differences(x_slope, X_DIM),
            compute_differences(x_slope, Y_DIM),
        ]
        self.curvatures = torch.cat(curvatures, 1) * self.inverse_noise
        shifts = torch.cat([smoothing.shift, smoothing.shift - smoothing.finest_shift], 1)
        offset_energy = average_channels(self.coarse_offset * self.coarse_offset)
        self.features = [
            torch.tanh(self.curvatures / 3),
            2 * torch.tanh(shifts * (self.inverse_noise / 2)),
            torch.log(offset_energy * (self.inverse_noise / 3) ** 2 + 1e-4) / 4 + 1,
            residual.log_noise / 2 + 1,
            torch.log(1 + y_slope * y_slope + x_slope * x_slope) / 2,
            confidence,
            residual.occupancy,
        ]

    def blend_phase(self, coarse_gain: Tensor, correction: Tensor) -> Tensor:
        """Add `coarse_gain` of the coarse offset, and `correction` in units of the noise."""
        phase = self.smooth_phase + coarse_gain * self.coarse_offset
        return phase + correction * (0.3 * self.noise.clamp(0.0, 0.5))


class FusionHead(nn.Module):
    """Blends each pixel separately."""

    quadrant_means: Tensor
    detail_kernels: Tensor

    def __init__(self, widths: Sequence[int], scale_count: int) -> None:
        super().__init__()
        self.output_sizes = [CELL_AREA, CELL_AREA, 1, 1, 1, 1, len(_DETAIL_CUTOFFS)]
        feature_count = _SHARED_FEATURE_COUNT + CONTEXT_CHANNELS + scale_count + CELL_AREA + 10
        self.stage = Stage(
            Conv(feature_count, widths[0], 1),
            Block(widths[0], 1),
            UNet(widths, lean=1),
            nn.Sequential(nn.Tanh(), Conv(widths[0], sum(self.output_sizes), 1, gain=0.1)),
        )
        add_constants(
            self,
            quadrant_means=build_quadrant_means(),
            detail_kernels=torch.stack([_build_detail_kernel(x) for x in _DETAIL_CUTOFFS]),
        )

    def forward(self, inputs: FusionInputs, detail: ResidualDetail) -> Fusion:
        features = [
            *inputs.features,
            detail.context,
            inputs.smoothing.features,
            2 * torch.tanh(detail.quadrant_corrections * (inputs.inverse_noise / 4)),
            3 * torch.tanh(inputs.coarse_offset * (inputs.inverse_noise / 3)),
            3 * torch.tanh(inputs.curvatures / 24),
            detail.log_roughness,
            inputs.residual.agreement,
        ]
        outputs = self.stage(features).split(self.output_sizes, 1)
        coarse_logit, correction, sigma_logit, quiet_logit, gate_logit, steep_logit, gains = outputs
        # A gate reaches zero more exactly than a sum does.
        correction = correction * (2 * torch.sigmoid(3 * gate_logit))
        # Each filtered measurement replaces its gain's worth of the coarse offset. At a gain of 1
        # that is one Newton step of a Wiener filter with the kernel's cutoff.
        total_gain = len(_DETAIL_CUTOFFS) * average_channels(gains)
        phase = inputs.blend_phase(_compute_coarse_gain(coarse_logit) - total_gain, correction)
        measured = mix_channels(self.quadrant_means, inputs.coarse_offset)
        measured = measured + detail.quadrant_corrections
        for gain, kernel in zip(gains.split(1, 1), self.detail_kernels.unbind(), strict=True):
            phase = phase + gain * functional.conv2d(
                measured, kernel, padding=_DETAIL_RADIUS // CELL_SIZE
            )
        is_clean = torch.sigmoid(4 * quiet_logit - 3) * detail.is_quiet
        is_clean = torch.maximum(is_clean, detail.is_exact)
        input_fraction = torch.maximum(is_clean, torch.sigmoid(4 * steep_logit - 6))
        return Fusion(phase, _compute_log_sigma(sigma_logit), input_fraction)


class FastFusionHead(nn.Module):
    """Blends whole cells."""

    def __init__(self, scale_count: int) -> None:
        super().__init__()
        self.stage = build_light_stage(_SHARED_FEATURE_COUNT + scale_count + 1, 3)

    def forward(self, inputs: FusionInputs, _detail: None) -> Fusion:
        mean_offset = average_channels(inputs.coarse_offset) * (inputs.inverse_noise / 3)
        features = [*inputs.features, inputs.smoothing.features, 3 * torch.tanh(mean_offset)]
        coarse_logit, correction, sigma_logit = self.stage(features).chunk(3, 1)
        phase = inputs.blend_phase(_compute_coarse_gain(coarse_logit), correction)
        return Fusion(phase, _compute_log_sigma(sigma_logit), 0 * sigma_logit)


def _compute_coarse_gain(logit: Tensor) -> Tensor:
    return torch.sigmoid(3 * logit - 3)


def _compute_log_sigma(logit: Tensor) -> Tensor:
    return 0.7 - 9 * torch.sigmoid(logit / 2)


def _build_detail_kernel(cutoff: float) -> Tensor:
    """Build a low-pass filter from a cell's quadrant means to its pixels.

    The response has the shape of the Wiener filter of a power-law surface in white noise, and is
    one half at `cutoff` cycles per pixel.
    """
    frequency = torch.fft.fftfreq(64)
    # Averaging over a quadrant, and repeating that mean, each attenuate by cos(π·frequency).
    attenuation = torch.cos(torch.pi * frequency).square().clamp(min=0.5)
    response = 1 / (1 + (torch.hypot(frequency[:, None], frequency) / cutoff) ** 5)
    kernel = torch.fft.ifft2(response / torch.outer(attenuation, attenuation)).real
    offsets = torch.arange(-_DETAIL_RADIUS, _DETAIL_RADIUS + 1)
    cell_kernel = build_cell_kernel(kernel[offsets][:, offsets], 1)
    quadrant_kernel = torch.einsum("opyx,qp->oqyx", cell_kernel, build_quadrant_means())
    return quadrant_kernel / quadrant_kernel.sum((1, 2, 3), keepdim=True)
