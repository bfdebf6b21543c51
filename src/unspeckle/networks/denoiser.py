"""The default and the fast de-noiser: one design in two sizes.

After the coarse estimator, every feature is a difference of phases, so a constant offset of the
input passes through unchanged.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from unspeckle.networks.coarse_estimator import CoarseEstimator
from unspeckle.networks.defect_refiner import DefectRefiner, FusedMaps
from unspeckle.networks.fusion import FastFusionHead, FusionHead, FusionInputs
from unspeckle.networks.layers import Network, pad_to_multiple
from unspeckle.networks.operations import (
    CELL_SIZE,
    apply_ramp,
    compute_angle,
    crop_like,
    interpolate_phase,
    pad_like,
    to_cells,
    to_pixels,
)
from unspeckle.networks.resampling import (
    MIN_CELL_COUNT,
    CellDownsampler,
    CellUpsampler,
    UnwrappedCells,
)
from unspeckle.networks.residual_estimator import FastResidualEstimator, ResidualEstimator
from unspeckle.networks.smoother import MultiscaleSmoother, Smoothing

_UNIFORM_SIGMA = math.pi / math.sqrt(3)
_SIZE_MULTIPLE = 32  # pixels in one sample of the U-Nets' coarsest level


class Denoiser(Network):
    """Maps phase and weight to the clean phase and its sigma; all [scenes, 1, rows, columns]."""

    inputs: ClassVar = {"phase": 1, "weight": 1}
    outputs = ("clean", "sigma")

    def __init__(
        self,
        coarse_estimator: CoarseEstimator,
        residual_estimator: nn.Module,
        smoother: MultiscaleSmoother,
        fusion_head: nn.Module,
        defect_refiner: DefectRefiner | None = None,
    ) -> None:
        super().__init__()
        self.coarse_estimator = coarse_estimator
        self.residual_estimator = residual_estimator
        self.smoother = smoother
        self.fusion_head = fusion_head
        self.defect_refiner = defect_refiner
        self.downsampler = CellDownsampler()
        self.upsampler = CellUpsampler()

    def estimate_field(self, phase: Tensor, weight: Tensor) -> Tensor:
        """Run the first stage."""
        field: Tensor = self.coarse_estimator(pad_input(phase), pad_input(weight))
        return field

    def refine_field(self, phase: Tensor, weight: Tensor, field: Tensor) -> FusedMaps:
        """Run the second to the fourth stage on the first one's `field`."""
        row_count, column_count = (
            torch.sym_max((n + CELL_SIZE - 1) // CELL_SIZE, MIN_CELL_COUNT) for n in phase.shape[2:]
        )
        phase = to_cells(pad_input(phase))
        weight = to_cells(pad_input(weight))
        real, imaginary = field.chunk(2, 1)
        coarse_phase = compute_angle(real, imaginary)
        centre = slice(CELL_SIZE + 1, CELL_SIZE + 2)
        confidence = real[:, centre] ** 2 + imaginary[:, centre] ** 2
        residual, detail = self.residual_estimator(phase, weight, coarse_phase, confidence)
        measured = self.downsampler(coarse_phase).add_shift(residual.correction)

        # Blocks and interpolation must end where the map does, not where its padding does.
        unpadded = UnwrappedCells(*(x[..., :row_count, :column_count] for x in measured))
        variance = torch.exp(2 * residual.log_noise[..., :row_count, :column_count])
        smoothing = self.smoother(unpadded, variance)
        smooth_phase = self.upsampler(unpadded.add_shift(smoothing.shift), phase)
        smoothing = Smoothing(*(pad_like(x, phase) for x in smoothing))
        smooth_cells = measured.add_shift(smoothing.shift)
        is_inside = pad_like(torch.ones_like(variance), phase)
        inputs = FusionInputs(
            coarse_phase, confidence, residual, smoothing, smooth_cells, smooth_phase, is_inside
        )
        fusion = self.fusion_head(inputs, detail)
        cell_shape = (row_count, column_count)
        return FusedMaps(phase, weight, cell_shape, residual, measured.along_y, fusion)

    def forward(self, phase: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.refine_field(phase, weight, self.estimate_field(phase, weight))
        estimate, log_sigma, input_fraction = maps.fusion
        if self.defect_refiner:
            estimate = self.defect_refiner(maps).correct_phase(estimate)
        is_isolated = _find_isolated_cells(maps.residual.occupancy)
        clean = interpolate_phase(estimate, maps.phase, torch.maximum(is_isolated, input_fraction))
        sigma = torch.maximum(log_sigma.exp(), is_isolated * _UNIFORM_SIGMA)
        sigma = functional.interpolate(sigma, scale_factor=CELL_SIZE, mode="bilinear")
        return crop_like(to_pixels(clean), phase), crop_like(sigma, phase)


class DefaultNetwork(Denoiser):
    halo = 256
    stride = 128

    def __init__(self) -> None:
        scales = ((12, 4), (20, 8), (32, 8), (48, 16), (80, 16), (128, 32))
        super().__init__(
            CoarseEstimator((16, 32, 64, 128), stride=2, lean=0),
            ResidualEstimator((32, 32, 32, 32)),
            MultiscaleSmoother(scales, degree_count=12, width=64, depth=2),
            FusionHead((32, 48, 48, 48), len(scales)),
            DefectRefiner(),
        )


class FastNetwork(Denoiser):
    halo = 192
    stride = 96

    def __init__(self) -> None:
        scales = ((12, 6),)
        super().__init__(
            CoarseEstimator((16, 32, 64, 64), stride=4, lean=3),
            FastResidualEstimator(),
            MultiscaleSmoother(scales, degree_count=12, width=32),
            FastFusionHead(len(scales)),
        )


def pad_input(pixels: Tensor) -> Tensor:
    return pad_to_multiple(pixels, _SIZE_MULTIPLE)


def _find_isolated_cells(occupancy: Tensor) -> Tensor:
    """Return 1 where a window of 40 x 40 pixels holds under about 13 with data."""
    window_mean = functional.avg_pool2d(functional.avg_pool2d(occupancy, 2), 5, 1, 2)
    is_isolated = apply_ramp(window_mean * (10 * CELL_SIZE) ** 2, 15.5, 12.5)
    return functional.interpolate(is_isolated, scale_factor=2, mode="bilinear")
