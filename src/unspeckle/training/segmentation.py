"""Batches and the loss for the segmentation network."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional

from unspeckle.core.arrays import Shape
from unspeckle.inspection.features import (
    CELL_SIZE,
    PLANE_NAMES,
    SIGNED_PLANE_COUNT,
    VIEW_SIDES,
    Orientation,
    average_cells,
    compute_cell_planes,
    stack_views,
)
from unspeckle.models.runtime import WEIGHTS_DIRECTORY
from unspeckle.networks.catalogue import NETWORKS, load_weights
from unspeckle.simulation.panels import Panel, simulate_panel

_DENOISED_PROBABILITY = 0.07  # of a panel that is de-noised before it is inspected
_DENOISED_CONTRAST = 3.5  # the first de-noising may erase a fainter defect
_PADDING_PROBABILITY = 0.6
_COARSE_LEVEL_PROBABILITY = 0.35
_DEFECT_WEIGHT = 1500.0  # each defect weighs as much as this number of background cells
_TILE_SIZE = 16  # cells; the most confident cell of each sound tile counts as a false call


class PanelBatch(NamedTuple):
    """Simulated panels. Maps are [panels, 1, rows, columns], of pixels or of cells."""

    phase: Tensor  # pixels; wrapped radians
    has_data: Tensor  # pixels
    is_denoised: Tensor  # [panels]; whether `phase` is to be de-noised first
    shear: Tensor  # [panels, 2] in cells; zeros if unknown
    footprint: Tensor  # cells; the fraction that is defective
    emphasis: Tensor  # cells; the weight of the defects' surroundings, and 0 elsewhere


class SegmentationBatch(NamedTuple):
    """The network's inputs, and the targets of `PanelBatch`."""

    views: Tensor
    shear: Tensor
    footprint: Tensor
    emphasis: Tensor


def simulate_panel_batch(
    size: Sequence[int], _scenes: object, _like: object, rng: np.random.Generator
) -> PanelBatch:
    """Simulate panels on the CPU.

    Args:
        size: The number of panels, and their rows and columns, which must be equal and even.
        _scenes: Unused: there is one mixture of panels.
        _like: Unused.
        rng: The random generator.
    """
    count, rows, columns = size
    is_denoised = rng.random(count) < _DENOISED_PROBABILITY
    panels = [
        _simulate_padded_panel((rows, columns), _DENOISED_CONTRAST if flag else 1, rng)
        for flag in is_denoised
    ]
    footprints = np.zeros((count, 1, rows // CELL_SIZE, columns // CELL_SIZE), np.float32)
    emphasis = np.zeros_like(footprints)
    for index, panel in enumerate(panels):
        for pixels in panel.footprints:
            cells = average_cells(pixels.astype(np.float32))
            radius = int(np.clip(0.25 * cells.sum() ** 0.5, 3, 10))
            surroundings = ndimage.maximum_filter(cells > 0, 2 * radius + 1)
            footprints[index] = np.maximum(footprints[index], cells)
            emphasis[index] += surroundings * np.float32(_DEFECT_WEIGHT / surroundings.sum())
    return PanelBatch(
        torch.from_numpy(np.stack([panel.phase for panel in panels])[:, None]),
        torch.from_numpy(np.stack([panel.has_data for panel in panels])[:, None]),
        torch.from_numpy(is_denoised),
        torch.tensor([panel.shear for panel in panels], dtype=torch.float32) / CELL_SIZE,
        torch.from_numpy(footprints),
        torch.from_numpy(emphasis),
    )


def _simulate_padded_panel(shape: Shape, contrast: float, rng: np.random.Generator) -> Panel:
    """Often leave margins without data, as a map has once it is padded to the network's stride."""
    if rng.random() > _PADDING_PROBABILITY:
        return simulate_panel(shape, rng, contrast=contrast)
    padding = []
    for count in shape:
        total = int(rng.integers(2 * count // 5))
        before = total // 2 if rng.random() < 0.6 else int(rng.choice([0, total]))
        padding.append((before, total - before))
    inner_shape = tuple(count - sum(sides) for count, sides in zip(shape, padding, strict=True))
    panel = simulate_panel(inner_shape, rng, contrast=contrast)
    return Panel(
        np.pad(panel.phase, padding),
        np.pad(panel.has_data, padding),
        panel.shear,
        [np.pad(footprint, padding) for footprint in panel.footprints],
    )


@cache
def _load_denoiser(device: torch.device) -> nn.Module:
    network = NETWORKS["default"]()
    load_weights(network, WEIGHTS_DIRECTORY / "default.onnx")
    return network.to(device).eval()


def prepare_panel_batch(batch: PanelBatch) -> SegmentationBatch:
    """De-noise the panels of `batch` on its device, and compute the network's input."""
    denoiser = _load_denoiser(batch.phase.device)
    has_data = batch.has_data.float()
    phase = batch.phase * has_data
    if (selected := batch.is_denoised).any():
        denoised = denoiser(phase[selected], has_data[selected])[0]
        phase[selected] = torch.atan2(denoised.sin(), denoised.cos()) * has_data[selected]
    clean, sigma = denoiser(phase, has_data)
    is_tracked = _sample_tracked_pixels(phase - clean, sigma, has_data)
    planes = compute_cell_planes(torch, *(x[:, 0] for x in (phase, clean, is_tracked, has_data)))
    shear = batch.shear.abs().sort(1).values
    views = []
    targets = []
    for index, panel_targets in enumerate(torch.stack([batch.footprint, batch.emphasis], 1)):
        orientation = Orientation.from_shear(batch.shear[index].tolist())
        oriented = orientation.transform_planes(torch, planes[index].nan_to_num())
        views.append(stack_views(torch, oriented, shear[index].tolist()))
        targets.append(orientation.transform_map(torch, panel_targets))
    return SegmentationBatch(torch.stack(views), shear, *torch.stack(targets, 1))


def _sample_tracked_pixels(residual: Tensor, sigma: Tensor, has_data: Tensor) -> Tensor:
    """Mark the valid pixels with random thresholds, so that the network depends on no one rule."""

    def sample_uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(len(sigma), 1, 1, 1, device=sigma.device)

    def average_nearby(values: Tensor, size: int) -> Tensor:
        total, count = (
            functional.avg_pool2d(functional.avg_pool2d(x, 4, ceil_mode=True), size, 1, size // 2)
            for x in (values, has_data)
        )
        return total / (count + 1e-6)

    is_confident = has_data * (sigma < sample_uniform(0.4, 0.9))
    cosine = is_confident * residual.cos()
    broad = average_nearby(cosine, 7)
    local = torch.lerp(average_nearby(cosine, 3), broad, sample_uniform(-0.5, 1).clamp(min=0))
    limit = sample_uniform(0.15, 0.6) * functional.max_pool2d(broad, 15, 1, 7)
    margin = functional.interpolate(local - limit.clamp(min=0.08), sigma.shape[2:], mode="bilinear")
    return is_confident * (margin > 0)


def augment_panel_batch(batch: SegmentationBatch, rng: np.random.Generator) -> SegmentationBatch:
    """Turn `batch` by 180°, and change the sign and the scale of its phase, at random."""
    views = torch.unflatten(batch.views, 1, (len(VIEW_SIDES), len(PLANE_NAMES))).clone()
    targets = [batch.footprint, batch.emphasis]
    if rng.random() < 0.5:
        # The two shifted views change places, so the shear stays in its octant.
        views = torch.cat([views[:, :1], views[:, 1:].flip(1)], 1).flip(-2, -1)
        views[:, :, :2] *= -1
        targets = [target.flip(-2, -1) for target in targets]
    views[:, :, :SIGNED_PLANE_COUNT] *= float(rng.choice([-1, 1]) * np.exp(rng.normal(0, 0.12)))
    if rng.random() < _COARSE_LEVEL_PROBABILITY:
        # A coarser level of the pyramid has steeper slopes and less noise.
        views[:, :, :2] *= rng.uniform(1, 1.8)
        views[:, :, PLANE_NAMES.index("residual")] *= rng.uniform(0.4, 1)
        agreement, weight = (views[:, :, PLANE_NAMES.index(x)] for x in ("agreement", "weight"))
        agreement.lerp_(weight, rng.uniform(0, 0.6))
    return SegmentationBatch(views.flatten(1, 2), batch.shear, *targets)


def compute_segmentation_loss(network: nn.Module, batch: SegmentationBatch) -> Tensor:
    """Return one loss for each panel of `batch`."""
    shear = batch.shear[..., None, None].expand(-1, -1, *batch.views.shape[2:])
    footprint, confidence = network(batch.views, shear)
    has_data = batch.views[:, PLANE_NAMES.index("has_data") :: len(PLANE_NAMES)]
    is_seen = (has_data.amax(1, keepdim=True) > 0).float()
    is_far = (batch.emphasis == 0).float()

    def compute_cross_entropy(logits: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(
            logits, batch.footprint, reduction="none"
        )

    def sum_cells(values: Tensor) -> Tensor:
        return (values * is_seen).sum((1, 2, 3)) / _DEFECT_WEIGHT

    # The weight is the same on both sides of an outline, so the outline is not biased.
    outline_loss = sum_cells(compute_cross_entropy(footprint) * (0.15 + batch.emphasis))
    detection_loss = sum_cells(
        compute_cross_entropy(confidence) * (0.15 + batch.emphasis * batch.footprint)
    )
    tile_logits = functional.max_pool2d(confidence - 50 * (1 - is_far * is_seen), _TILE_SIZE)
    false_call_loss = functional.softplus(tile_logits).sum((1, 2, 3))
    return 2 * outline_loss + detection_loss + 0.09 * false_call_loss
