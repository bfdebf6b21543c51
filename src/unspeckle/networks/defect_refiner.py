"""The last stage: it estimates each small defect again, at its own position and width.

Fixed blocks keep a defect only by also keeping much of the noise around it. In shapelets that fit
it, a defect separates far better from the noise, and what was smoothed away shows in the residual.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unspeckle.networks.fusion import Fusion
from unspeckle.networks.layers import Conv, Stage, UNet, add_constants
from unspeckle.networks.operations import (
    CELL_SIZE,
    apply_ramp,
    average_channels,
    build_cell_kernel,
    build_quadrant_means,
    pad_like,
    to_cells,
    wrap_phase,
)
from unspeckle.networks.residual_estimator import CellResidual
from unspeckle.networks.shapelets import WIDTH_RANGE, LaplacianBasis, ShapeletWindows
from unspeckle.networks.shrinkage import ShapeletShrinkage

DETECTION_STRIDE = 2 * CELL_SIZE  # pixels
_QUADRANT_SIZE = CELL_SIZE // 2
_MAX_WINDOW_COUNT = 192
_PROBABILITY_RAMP = (0.03, 0.06)  # a window's weight rises from 0 to 1 between these


class FusedMaps(NamedTuple):
    """The first four stages' maps of cells, which are padded beyond the input."""

    phase: Tensor  # the input
    weight: Tensor
    cell_shape: tuple[int | torch.SymInt, int | torch.SymInt]  # of the cells that hold the input
    residual: CellResidual
    measured: Tensor  # the coarse estimate's cell means plus the correction, modulo 2π
    fusion: Fusion


class DetectionMaps(NamedTuple):
    """For every `DETECTION_STRIDE`-th pixel, the nearest defect; lengths are pixels."""

    log_odds: Tensor
    row: Tensor
    column: Tensor
    log_width: Tensor


class DefectCorrection(NamedTuple):
    """All but `detections` have the shape [scenes, windows, values]."""

    detections: DetectionMaps
    windows: ShapeletWindows
    weights: Tensor
    noise: Tensor  # in radians, of one pixel and so of one coefficient
    change: Tensor  # the shapelet coefficients to add, in units of `noise`

    def correct_phase(self, phase: Tensor) -> Tensor:
        coefficients = self.change * (self.noise * self.weights)
        return phase + to_cells(self.windows.synthesise(coefficients, phase, CELL_SIZE))


class DefectRefiner(nn.Module):
    laplacian_kernel: Tensor
    downsampling_kernel: Tensor
    quadrant_kernel: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.detector = Stage(
            Conv(13, 32, 2, 2), UNet((32, 32, 32), lean=1), nn.Tanh(), Conv(32, 4, 1, gain=0.1)
        )
        self.laplacian_basis = LaplacianBasis()
        self.shrinkage = ShapeletShrinkage(self.laplacian_basis.basis, feature_count=5, width=128)
        stencil = torch.tensor([[0, 1, 0], [1, -4, 1], [0, 1, 0.0]])
        taper = torch.tensor([1, 3, 3, 1]) / 8
        add_constants(
            self,
            laplacian_kernel=build_cell_kernel(stencil, 1),
            downsampling_kernel=build_cell_kernel(torch.outer(taper, taper), _QUADRANT_SIZE),
            quadrant_kernel=build_quadrant_means()[..., None, None],
        )

    def forward(self, maps: FusedMaps) -> DefectCorrection:
        # The earlier stages learn from their own errors alone.
        cells = CellResidual(*(x.detach() for x in maps.residual))
        estimate, log_sigma, _ = (x.detach() for x in maps.fusion)
        laplacian = wrap_phase(functional.conv2d(estimate, self.laplacian_kernel, padding=1))
        # The outermost cells have neighbours that hold no estimate.
        row_count, column_count = maps.cell_shape
        laplacian = functional.conv2d(laplacian, self.downsampling_kernel)
        laplacian = laplacian[..., : row_count - 2, : column_count - 2]
        laplacian = pad_like(functional.pad(laplacian, (1, 0, 1, 0)), maps.phase)
        residual = wrap_phase(maps.phase - estimate)
        square = residual * residual
        robust_weight = maps.weight * (1 - square * (1 / math.pi**2)) / (0.5 + square)
        residual = functional.conv2d(robust_weight * residual, self.quadrant_kernel)
        robust_weight = average_channels(robust_weight)

        inverse_noise = 1 / (cells.log_noise.exp() + 0.003)
        features = [
            3 * torch.tanh(laplacian * (inverse_noise / 4)),
            2 * torch.tanh(average_channels(laplacian) * (4 * inverse_noise)),
            2 * torch.tanh(residual * (inverse_noise / 3)),
            cells.log_noise / 2 + 1,
            log_sigma - cells.log_noise + 2,
            robust_weight,
            cells.occupancy,
        ]
        detections = _decode_detections(self.detector(features))
        windows, log_odds = _select_windows(DetectionMaps(*(x.detach() for x in detections)))

        laplacian = torch.pixel_shuffle(laplacian, _QUADRANT_SIZE)
        residual = torch.pixel_shuffle(residual, _QUADRANT_SIZE)
        statistics = torch.cat([cells.log_noise, robust_weight, cells.agreement], 1)
        log_noise, robust_weight, agreement = windows.average(statistics, CELL_SIZE).chunk(3, 2)
        noise = CELL_SIZE * log_noise.exp()
        for _ in range(2):
            coefficients = windows.analyse(laplacian, _QUADRANT_SIZE)[:, 0]
            coefficients = coefficients * (windows.width**2 / noise)
            windows = self.laplacian_basis.recentre_windows(windows, coefficients)
        both = windows.analyse(torch.cat([laplacian, residual], 1), _QUADRANT_SIZE)
        estimate, residual = both.unbind(1)
        estimate = estimate @ self.laplacian_basis.to_basis * (windows.width**2 / noise)
        # The noisier the residual, the less its mean follows a change of the phase.
        residual = residual / (noise * (robust_weight * agreement).clamp(min=0.1))
        log_width = windows.width.log()
        features = [log_noise + 2, 2 * log_width - 3.4, 2 * robust_weight, log_odds / 2, agreement]
        change = self.shrinkage(estimate, residual, torch.cat(features, 2))
        weights = _compute_window_weights(windows, log_odds)
        return DefectCorrection(detections, windows, weights, noise, change)


def build_detection_grid(detection_map: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and column, in pixels, of each sample of `detection_map`."""
    rows, columns = (
        torch.arange(n, device=detection_map.device) * DETECTION_STRIDE + (DETECTION_STRIDE - 1) / 2
        for n in detection_map.shape[2:]
    )
    return rows[:, None], columns


def _decode_detections(outputs: Tensor) -> DetectionMaps:
    logit, y_offset, x_offset, size = outputs.chunk(4, 1)
    rows, columns = build_detection_grid(outputs)
    return DetectionMaps(3 * logit - 5, rows + 5 * y_offset, columns + 5 * x_offset, size / 2 + 1.8)


def _select_windows(detections: DetectionMaps) -> tuple[ShapeletWindows, Tensor]:
    """Return the local maxima of the odds. All scenes of a batch get the same number."""
    log_odds = detections.log_odds
    # A near tie keeps both positions, so that rounding cannot make a window jump.
    log_odds = (log_odds - 20 * (functional.max_pool2d(log_odds, 3, 1, 1) - log_odds)).flatten(1)
    log_odds, indices = log_odds.topk(torch.sym_min(log_odds.shape[1], _MAX_WINDOW_COUNT))
    # Windows of zero weight are dropped to save time, except where shapes must be static.
    if not log_odds.is_cuda:
        is_first = torch.arange(log_odds.shape[1], device=log_odds.device) == 0
        is_active = torch.sigmoid(log_odds.amax(0)) > _PROBABILITY_RAMP[0]
        selected = (is_first | is_active).nonzero()[:, 0]
        torch._check(selected.shape[0] > 0)
        log_odds = log_odds.index_select(1, selected)
        indices = indices.index_select(1, selected)
    row, column, log_width = (x.flatten(1).gather(1, indices)[..., None] for x in detections[1:])
    windows = ShapeletWindows(row, column, log_width.exp().clamp(*WIDTH_RANGE))
    return windows, log_odds[..., None].clamp(min=-6)


def _compute_window_weights(windows: ShapeletWindows, log_odds: Tensor) -> Tensor:
    """Divide one defect's correction among the windows that overlap on it."""
    row, column, width = windows
    distance = ((row - row.mT) ** 2 + (column - column.mT) ** 2) / (4 * width * width.mT)
    overlap = torch.exp(-(distance + (width / width.mT).log() ** 2).clamp(max=30))
    weights = apply_ramp(torch.sigmoid(log_odds), *_PROBABILITY_RAMP)
    return weights / (overlap @ weights).clamp(min=1)
