"""Operations on maps of shape [scenes, channels, rows, columns].

The networks hold a map as cells of 4 x 4 pixels, with one channel for each pixel of a cell. Several
functions have one-line equivalents in PyTorch, but those export to operators that ONNX Runtime runs
on one core and an element at a time.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

Y_DIM = 2
X_DIM = 3
CELL_SIZE = 4
CELL_AREA = CELL_SIZE * CELL_SIZE


def to_cells(pixels: Tensor) -> Tensor:
    return torch.pixel_unshuffle(pixels, CELL_SIZE)


def to_pixels(cells: Tensor) -> Tensor:
    return torch.pixel_shuffle(cells, CELL_SIZE)


def build_cell_kernel(kernel: Tensor, stride: int) -> Tensor:
    """Convert a centred `kernel` over pixels to the equivalent kernel over neighbouring cells."""
    padding = (len(kernel) - stride) // 2
    radius = math.ceil(padding / CELL_SIZE)
    size = 2 * radius + 1
    impulses = to_pixels(torch.eye(size * size * CELL_AREA).view(-1, CELL_AREA, size, size))
    responses = functional.conv2d(impulses, kernel[None, None], None, stride, padding)
    centre = torch.pixel_unshuffle(responses, CELL_SIZE // stride)[..., radius, radius]
    return centre.T.reshape(-1, CELL_AREA, size, size)


def build_quadrant_means() -> Tensor:
    """Return the [4, 16] matrix that averages the pixels of each 2 x 2 quadrant of a cell."""
    half = torch.eye(2).repeat_interleave(CELL_SIZE // 2, 1) / (CELL_SIZE // 2)
    return torch.kron(half, half)


def mix_channels(matrix: Tensor, x: Tensor) -> Tensor:
    """Combine the channels of `x` by a `matrix` of shape [outputs, channels]."""
    return torch.unflatten(matrix @ x.flatten(2), 2, x.shape[2:])


def average_channels(x: Tensor) -> Tensor:
    return mix_channels(x.new_full((1, x.shape[1]), 1 / x.shape[1]), x)


def wrap_phase(phase: Tensor) -> Tensor:
    return phase - math.tau * torch.round(phase * (1 / math.tau))


def compute_angle(real: Tensor, imaginary: Tensor) -> Tensor:
    """Return the angle of a complex number, modulo 2π; it is finite at zero."""
    real = real + 1e-20
    return torch.atan(imaginary / real) + math.pi * (real < 0).float()


def compute_local_mean(total: Tensor, count: Tensor, radius: int) -> Tensor:
    """Return sum(`total`) / sum(`count`) within `radius` samples, and 0 where the count is 0."""
    total, count = (functional.avg_pool2d(x, 2 * radius + 1, 1, radius) for x in (total, count))
    return total / (count + 1e-6)


def apply_ramp(x: Tensor, zero_at: float, one_at: float) -> Tensor:
    return ((x - zero_at) / (one_at - zero_at)).clamp(0, 1)


def shift_forward(x: Tensor, dim: int) -> Tensor:
    """Return each sample's predecessor along `dim`; the first sample is repeated."""
    return torch.cat([x.narrow(dim, 0, 1), x.narrow(dim, 0, x.shape[dim] - 1)], dim)


def compute_differences(x: Tensor, dim: int) -> Tensor:
    return x - shift_forward(x, dim)


def interpolate_phase(phase: Tensor, target: Tensor, fraction: Tensor) -> Tensor:
    """Move `phase` by `fraction` of the shorter arc to `target`."""
    return phase + fraction * wrap_phase(target - phase)


def pad_like(x: Tensor, reference: Tensor, extra: int = 0) -> Tensor:
    """Append zeros until `x` has `extra` more rows and columns than `reference`."""
    rows, columns = (reference.shape[dim] + extra - x.shape[dim] for dim in (Y_DIM, X_DIM))
    return functional.pad(x, (0, columns, 0, rows))


def crop_like(x: Tensor, reference: Tensor) -> Tensor:
    return x[..., : reference.shape[Y_DIM], : reference.shape[X_DIM]]
