"""The losses that a stage of a recipe can minimise. Each gives one value for each scene."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import GREY_HALF_RANGE
from unspeckle.networks.defect_refiner import (
    DETECTION_STRIDE,
    DefectCorrection,
    DetectionMaps,
    FusedMaps,
    build_detection_grid,
)
from unspeckle.networks.denoiser import Denoiser, pad_input
from unspeckle.networks.layers import Network
from unspeckle.networks.operations import (
    CELL_SIZE,
    average_channels,
    crop_like,
    interpolate_phase,
    to_cells,
    to_pixels,
    wrap_phase,
)
from unspeckle.networks.resampling import UnwrappedCells
from unspeckle.training.images import ImageBatch
from unspeckle.training.scenes import SceneBatch


def compute_coarse_loss(network: Denoiser, batch: SceneBatch) -> Tensor:
    """Train the coarse estimator alone."""
    return _compute_field_loss(network.estimate_field(batch.phase, batch.weight), batch)


def compute_smoother_loss(network: Denoiser, batch: SceneBatch) -> Tensor:
    """Train the smoother alone, on synthetic cell noise, which costs far less than the real."""
    truth = functional.avg_pool2d(batch.truth, CELL_SIZE)
    # Seeding from the data makes a resume exact, but a CUDA graph cannot read the data.
    generator = None if truth.is_cuda else torch.Generator().manual_seed(hash(float(truth.sum())))

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(len(truth), 1, *shape, generator=generator, device=truth.device)

    patches = sample_normal(4, 4) * sample_normal(1, 1)
    patches = functional.interpolate(patches, truth.shape[2:], mode="bicubic")
    noise = torch.exp(0.7 * sample_normal(1, 1) + 0.2 * patches - 2)
    white = sample_normal(*truth.shape[2:])
    coarse_fraction = torch.sigmoid(2 * sample_normal(1, 1) - 2)
    error = noise * torch.lerp(white, functional.avg_pool2d(white, 3, 1, 1), coarse_fraction)
    variance = (noise * torch.exp(0.08 * sample_normal(1, 1))).square()
    shift: Tensor = network.smoother(UnwrappedCells(truth, truth).add_shift(error), variance).shift
    return ((error + shift).square().mean((1, 2, 3)) / variance.mean((1, 2, 3))).log()


def compute_refiner_loss(network: Denoiser, batch: SceneBatch) -> Tensor:
    """Train the residual estimator, the smoother and the fusion head."""
    with torch.no_grad():
        field = network.estimate_field(batch.phase, batch.weight)
    maps = network.refine_field(batch.phase, batch.weight, field)
    return _compute_fusion_loss(maps, batch) + _compute_sigma_loss(maps, maps.fusion.phase, batch)


def compute_defect_loss(network: Denoiser, batch: SceneBatch) -> Tensor:
    """Train the defect refiner alone."""
    if network.defect_refiner is None:
        raise InputError("the objective defects needs the default network")
    with torch.no_grad():
        field = network.estimate_field(batch.phase, batch.weight)
        maps = network.refine_field(batch.phase, batch.weight, field)
    return _compute_correction_loss(network.defect_refiner(maps), maps, batch)


def compute_joint_loss(network: Denoiser, batch: SceneBatch) -> Tensor:
    """Train all stages."""
    field = network.estimate_field(batch.phase, batch.weight)
    # The coarse estimator learns from its own error: its angle has no useful gradient in noise.
    return _compute_field_loss(field, batch) + _compute_later_losses(network, field.detach(), batch)


def compute_fine_loss(network: Denoiser, batch: SceneBatch) -> Tensor:
    """Train all stages after the coarse estimator."""
    with torch.no_grad():
        field = network.estimate_field(batch.phase, batch.weight)
    return _compute_later_losses(network, field, batch)


def _compute_later_losses(network: Denoiser, field: Tensor, batch: SceneBatch) -> Tensor:
    maps = network.refine_field(batch.phase, batch.weight, field)
    loss = _compute_fusion_loss(maps, batch)
    estimate = maps.fusion.phase
    if network.defect_refiner:
        correction = network.defect_refiner(maps)
        loss = loss + _compute_correction_loss(correction, maps, batch)
        with torch.no_grad():
            estimate = correction.correct_phase(estimate)
    return loss + _compute_sigma_loss(maps, estimate, batch)


def _average_scenes(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum((1, 2, 3)) / (weights.sum((1, 2, 3)) + 1)


def _compute_log_error(squared: Tensor, batch: SceneBatch, floor: float) -> Tensor:
    """The logarithm makes easy scenes count as much as hard ones, down to an RMS error of `floor`.

    Defects cover so few pixels that a network would erase them if they had no term of their own.
    Glints and the pixels beside a mask's edge are few too, and get more weight.
    """
    is_near_gap = functional.max_pool2d((batch.weight == 0).float(), 4, ceil_mode=True)
    is_near_gap = functional.interpolate(
        functional.max_pool2d(is_near_gap, 3, 1, 1), scale_factor=4
    )
    weights = batch.scored * (1 + 2 * crop_like(is_near_gap, squared) + 4 * batch.glints)
    overall = 1 + _average_scenes(squared, weights) / floor**2
    at_defects = 1 + _average_scenes(squared, batch.defects.float()) / floor**2
    # The logarithm alone has almost no gradient once a defect is lost.
    return overall.log() + 0.5 * at_defects.log() + 2 * floor * at_defects.sqrt()


def _compute_roughness(error: Tensor, scored: Tensor) -> Tensor:
    """Return the mean squared difference between neighbours' errors, which causes residues."""
    along_y, along_x = (
        _average_scenes(
            error.diff(dim=dim).square().sum(1, keepdim=True),
            (scored.narrow(dim, 0, n - 1) & scored.narrow(dim, 1, n - 1)).float(),
        )
        for dim, n in enumerate(error.shape[2:], 2)
    )
    return along_y + along_x


def _compute_field_loss(field: Tensor, batch: SceneBatch) -> Tensor:
    real, imaginary = crop_like(to_pixels(field), batch.phase).chunk(2, 1)
    cos = batch.truth.cos()
    sin = batch.truth.sin()
    tangential = imaginary * cos - real * sin
    radial = real * cos + imaginary * sin - 1
    # This term covers every pixel: it bridges small gaps, and takes pure noise to zero magnitude.
    squared_error = (tangential.square() + radial.square()).mean((1, 2, 3))
    inverse_magnitude = (real.square() + imaginary.square() + 0.01).rsqrt()
    direction = torch.cat([tangential, radial + 1], 1) * inverse_magnitude
    return (
        _compute_log_error(tangential.square() + 0.2 * radial.square(), batch, 0.04)
        + 3 * squared_error
        + 10 * _compute_roughness(direction, batch.scored)
    )


def _compute_student_loss(squared: Tensor, log_sigma: Tensor) -> Tensor:
    """Return the negative log-likelihood of a Student t with 8 degrees of freedom.

    Its tails keep a rare lost fringe from inflating every sigma.
    """
    return log_sigma + 4.5 * torch.log1p((squared + 1e-7) * torch.exp(-2 * log_sigma) / 6)


def _compute_residual_loss(maps: FusedMaps, batch: SceneBatch) -> Tensor:
    """Penalise cell means that do not average out as their noise predicts.

    The final error has too few degrees of freedom to teach that.
    """
    truth, scored = (
        average_channels(to_cells(pad_input(x))) for x in (batch.truth, batch.scored.float())
    )
    is_scored = (scored > 0.99).float()
    precision = is_scored * torch.exp(-2 * maps.residual.log_noise)
    weighted_error, total_precision, count = (
        functional.avg_pool2d(x, 7, 2, 3, divisor_override=1)
        for x in (precision * wrap_phase(maps.measured - truth), precision, is_scored)
    )
    total_precision = total_precision + 1e-3
    squared = (weighted_error / total_precision).square()
    return _average_scenes(_compute_student_loss(squared, -total_precision.log() / 2), count)


def _compute_error(maps: FusedMaps, estimate: Tensor, batch: SceneBatch) -> Tensor:
    clean = interpolate_phase(estimate, maps.phase, maps.fusion.input_fraction)
    return wrap_phase(crop_like(to_pixels(clean), batch.phase) - batch.truth)


def _compute_fusion_loss(maps: FusedMaps, batch: SceneBatch) -> Tensor:
    error = _compute_error(maps, maps.fusion.phase, batch)
    return (
        _compute_log_error(error.square(), batch, 0.002)
        + 10 * _compute_roughness(torch.cat([error.cos(), error.sin()], 1), batch.scored)
        + 0.5 * _compute_residual_loss(maps, batch)
    )


def _compute_sigma_loss(maps: FusedMaps, estimate: Tensor, batch: SceneBatch) -> Tensor:
    """Fit sigma to the error of `estimate`, in pure noise too."""
    with torch.no_grad():
        squared = _compute_error(maps, estimate, batch).square()
    log_sigma = crop_like(to_pixels(maps.fusion.log_sigma.expand_as(maps.phase)), batch.phase)
    weights = (batch.weight > 0) * (1.0 + 2 * batch.defects)
    return 0.25 * _average_scenes(_compute_student_loss(squared, log_sigma), weights)


def _compute_detection_loss(detections: DetectionMaps, batch: SceneBatch) -> Tensor:
    """The odds should peak at each defect, and the samples near it should point to it."""
    rows, columns = build_detection_grid(detections.log_odds)
    row, column, width = batch.defect_locations[..., None, None].unbind(2)
    distance = ((rows - row) ** 2 + (columns - column) ** 2) / (0.6 * width).clamp(min=4.5) ** 2
    distance, nearest = distance.min(1, keepdim=True)
    row, column, width = (torch.take_along_dim(x, nearest, 1) for x in (row, column, width))
    is_visible = functional.avg_pool2d(pad_input(batch.defects.float()), DETECTION_STRIDE) > 0
    target = torch.exp(-distance.clamp(max=60) / 2) * is_visible
    errors = (
        (detections.row - row) / width,
        (detections.column - column) / width,
        2 * (detections.log_width - width.log()),
    )
    regression = sum(torch.log1p((4 * error).square()) for error in errors)
    classification = functional.binary_cross_entropy_with_logits(
        detections.log_odds, target, reduction="none"
    )
    return 20 * (classification + 0.15 * target.square() * regression).mean((1, 2, 3))


def _compute_correction_loss(
    correction: DefectCorrection, maps: FusedMaps, batch: SceneBatch
) -> Tensor:
    """Each window counts equally, so a false bump costs about as much as a missed one."""
    with torch.no_grad():
        error = _compute_error(maps, maps.fusion.phase, batch) * batch.scored
    error = correction.windows.analyse(error, 1)[:, 0] / correction.noise
    before, after = (
        x.square().sum(2, keepdim=True) + 10 for x in (error, error + correction.change)
    )
    log_ratio = (correction.weights * torch.log(after / before)).sum((1, 2))
    area = maps.phase[0].numel() / 128**2
    return log_ratio / area + _compute_detection_loss(correction.detections, batch)


def _compute_image_error(network: Network, batch: ImageBatch) -> Tensor:
    """Return it in 8-bit grey levels, which puts the knee of the smooth-L1 loss at one level."""
    result: Tensor = network(*(getattr(batch, name) for name in network.inputs))
    return (result - batch.clean).flatten(1) * GREY_HALF_RANGE


def compute_mse(network: Network, batch: ImageBatch) -> Tensor:
    return _compute_image_error(network, batch).square().mean(1)


def compute_rmse(network: Network, batch: ImageBatch) -> Tensor:
    return compute_mse(network, batch).sqrt()


def compute_smooth_l1(network: Network, batch: ImageBatch) -> Tensor:
    error = _compute_image_error(network, batch)
    return functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none").mean(1)


SCENE_OBJECTIVES: dict[str, Callable[[Denoiser, SceneBatch], Tensor]] = {
    "coarse": compute_coarse_loss,
    "smoother": compute_smoother_loss,
    "refiner": compute_refiner_loss,
    "defects": compute_defect_loss,
    "fine": compute_fine_loss,
    "joint": compute_joint_loss,
}
IMAGE_OBJECTIVES: dict[str, Callable[[Network, ImageBatch], Tensor]] = {
    "mse": compute_mse,
    "rmse": compute_rmse,
    "smooth-l1": compute_smooth_l1,
}
