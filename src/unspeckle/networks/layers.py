"""Convolutions and the U-Net that the networks are assembled from.

Weights are stored as matrices, one row for each output channel, as the Muon optimiser needs them.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional


class Network(nn.Module):
    """A module that can be exported to a model file."""

    inputs: ClassVar[dict[str, int]]  # the channel count of each argument of `forward`
    outputs: ClassVar[tuple[str, ...]]
    halo: ClassVar[int]  # pixels of overlap that a tile needs
    stride: ClassVar[int]  # tiles start at multiples of this many pixels


def add_constants(module: nn.Module, **constants: Tensor) -> None:
    """Attach tensors that move with `module` but are not among its saved weights."""
    for name, value in constants.items():
        module.register_buffer(name, value, persistent=False)


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Append zeros until the row and column counts are multiples of `multiple`."""
    rows, columns = ((n + multiple - 1) // multiple * multiple - n for n in x.shape[-2:])
    return functional.pad(x, (0, columns, 0, rows))


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None = None, stride: int = 1) -> Tensor:
    """Convolve with a centred `kernel` indexed [output, row, column, input]."""
    padding = (kernel.shape[1] - stride + 1) // 2
    return functional.conv2d(x, kernel.permute(0, 3, 1, 2), bias, stride, padding)


def _sample_matrix(outputs: int, fan_in: int, gain: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(outputs, fan_in) * gain / fan_in**0.5)


class Conv(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, size: int = 3, stride: int = 1, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.layout = (-1, size, size, inputs)
        self.stride = stride
        self.weight = _sample_matrix(outputs, size * size * inputs, gain)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight.view(self.layout), self.bias, self.stride)


class ComplexConv(nn.Module):
    """A complex convolution, on channels that hold all real parts and then all imaginary parts.

    It has no bias, so rotating every input by one angle rotates every output by that angle.
    """

    def __init__(
        self, inputs: int, outputs: int, size: int = 3, stride: int = 1, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.layout = (-1, size, size, inputs)
        self.stride = stride
        self.weight = _sample_matrix(outputs // 2, size * size * inputs, gain)

    def build_kernel(self) -> Tensor:
        to_real = self.weight.view(self.layout)
        half = self.layout[-1] // 2
        to_imaginary = torch.cat([-to_real[..., half:], to_real[..., :half]], 3)
        return torch.cat([to_real, to_imaginary])

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.build_kernel(), stride=self.stride)


class ComplexUpsampler(ComplexConv):
    """Doubles the resolution. Features carry fringes, so each output pixel has its own weights."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, 4 * outputs, 1, gain=0.5)
        self.outputs = outputs

    def forward(self, x: Tensor) -> Tensor:
        # This is a pixel shuffle with the channels last, where it moves whole blocks of memory.
        scenes, _, rows, columns = x.shape
        kernel = torch.unflatten(self.build_kernel(), 0, (self.outputs, 4))
        x = convolve(x, kernel.transpose(0, 1).flatten(0, 1))
        pairs = x.permute(0, 2, 3, 1).reshape(-1, columns, 2, 2 * self.outputs)
        x = pairs.transpose(1, 2).reshape(scenes, 2 * rows, 2 * columns, self.outputs)
        x = x.permute(0, 3, 1, 2)
        if torch.onnx.is_in_onnx_export():
            # This changes no value. It returns ONNX Runtime to its blocked memory layout, without
            # which the next convolutions run at half speed.
            x = functional.conv2d(x, x.new_ones(self.outputs, 1, 1, 1), groups=self.outputs)
        return x


class Block(nn.Module):
    """A residual block."""

    def __init__(self, width: int, size: int = 3) -> None:
        super().__init__()
        self.first = Conv(width, width, size, gain=1.4)
        self.second = Conv(width, width, size, gain=0.3)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.second(functional.relu(self.first(x)))
        return result


class ComplexBlock(nn.Module):
    """A residual block that gates each complex channel by the energies of all of them.

    This is a learned form of the windowed Fourier filter's threshold. Energy ignores a constant
    phase, so the block keeps the symmetry of its convolutions.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = ComplexConv(width, width)
        self.second = ComplexConv(width, width, gain=0.3)
        self.gate = nn.Parameter(torch.randn(width // 2, width // 2) / width**0.5)
        self.threshold = nn.Parameter(torch.zeros(width // 2))

    def forward(self, x: Tensor) -> Tensor:
        bands = self.first(x)
        # Repeating the weights sums re² and im², and gives both parts the same gate.
        tied_weights = self.gate.repeat(2, 2)[:, None, None]
        gates = torch.sigmoid(convolve(bands * bands, tied_weights, self.threshold.repeat(2)))
        result: Tensor = x + self.second(bands * gates)
        return result


class UNet(nn.Module):
    """Halves the resolution for each width after the first, and returns to the first level.

    The first `lean` levels, which cost the most, have a decoder block but no encoder block.
    """

    def __init__(self, widths: Sequence[int], *, is_complex: bool = False, lean: int = 0) -> None:
        super().__init__()
        conv, block = (ComplexConv, ComplexBlock) if is_complex else (Conv, Block)
        width, *deeper = widths
        self.encoder = block(width) if lean <= 0 else nn.Identity()
        self.inner = nn.Sequential()
        if deeper:
            self.inner.append(conv(width, deeper[0], 2, 2))
            self.inner.append(UNet(deeper, is_complex=is_complex, lean=lean - 1))
            if is_complex:
                self.inner.append(ComplexUpsampler(deeper[0], width))
            else:
                self.inner.append(Conv(deeper[0], width, 1, gain=0.5))
                self.inner.append(nn.Upsample(scale_factor=2))
        self.decoder = block(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.encoder(x)
        result: Tensor = self.decoder(x + self.inner(x) if self.inner else x)
        return result


class RMSNorm(nn.Module):
    """Scales each pixel's channels to unit RMS, which bounds the next layer's output."""

    def forward(self, x: Tensor) -> Tensor:
        return x * ((x * x).mean(1, keepdim=True) + 0.1).rsqrt()


def use_reduced_precision(x: Tensor, training: bool) -> AbstractContextManager[object]:
    """Return a context for training in bfloat16, if that is faster on the device of `x`."""
    if not training:
        return nullcontext()
    enabled = torch.cuda.is_bf16_supported() if x.is_cuda else torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(x.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def run_layers(layers: nn.Module, x: Tensor) -> Tensor:
    """Map float32 to float32; in training, by the fastest precision and memory layout."""
    if not layers.training:
        exact: Tensor = layers(x)
        return exact
    with use_reduced_precision(x, True):
        reduced: Tensor = layers(x.contiguous(memory_format=torch.channels_last))
    return reduced.to(torch.float32, memory_format=torch.contiguous_format)


class Stage(nn.Module):
    """Layers that run on the concatenated channels of several float32 maps."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return run_layers(self.layers, torch.cat(list(maps), 1))


def build_light_stage(inputs: int, outputs: int) -> Stage:
    """Build the cheapest useful stage, which works at half the resolution of its input."""
    body = UNet((16, 16), lean=2)
    head = Conv(16, 4 * outputs, 1, gain=0.1)
    return Stage(Conv(inputs, 16, 2, 2), body, nn.Tanh(), head, nn.PixelShuffle(2))
