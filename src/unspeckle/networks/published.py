"""The two papers' networks. Each de-noises one image, a sine or a cosine in -1..1."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from unspeckle.networks.layers import Conv, Network, convolve, pad_to_multiple, run_layers

_WIDTH = 64
_EPSILON = 1e-5


class NormalisedConv(nn.Module):
    """A 3 x 3 convolution and batch normalisation.

    It starts near the identity. A deep stack with no skip connections then learns from the first
    step, where from a random start it spends thousands of them on carrying its input through.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self) -> None:
        super().__init__()
        kernel = torch.randn(_WIDTH, 3, 3, _WIDTH) * 0.005
        kernel[:, 1, 1] += torch.eye(_WIDTH)
        self.weight = nn.Parameter(kernel.flatten(1))
        self.gain = nn.Parameter(torch.ones(_WIDTH))
        self.bias = nn.Parameter(torch.zeros(_WIDTH))
        self.register_buffer("mean", torch.zeros(_WIDTH))
        self.register_buffer("variance", torch.ones(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        layout = (_WIDTH, 3, 3, _WIDTH)
        if self.training:
            x = convolve(x, self.weight.view(layout))
            return functional.batch_norm(
                x, self.mean, self.variance, self.gain, self.bias, training=True, eps=_EPSILON
            )
        # With fixed statistics the normalisation folds into the kernel, and costs nothing.
        scale = self.gain * (self.variance + _EPSILON).rsqrt()
        kernel = (self.weight * scale[:, None]).view(layout)
        return convolve(x, kernel, self.bias - self.mean * scale)


class PlainStack(nn.Module):
    """`depth` convolutions: the first with ReLU, the last linear, the rest normalised with ReLU."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(Conv(inputs, _WIDTH), nn.ReLU(inplace=True))
        for _ in range(depth - 2):
            self.layers.extend([NormalisedConv(), nn.ReLU(inplace=True)])
        self.layers.append(Conv(_WIDTH, outputs, gain=0.05))

    def forward(self, x: Tensor) -> Tensor:
        return run_layers(self.layers, x)


class DnCNN(Network):
    """Predicts the noise and subtracts it (Zhang et al. 2017)."""

    halo = 20
    stride = 1
    inputs: ClassVar = {"image": 1}
    outputs = ("clean",)

    def __init__(self) -> None:
        super().__init__()
        self.stack = PlainStack(1, 1, 20)

    def forward(self, image: Tensor) -> Tensor:
        clean: Tensor = image - self.stack(image)
        return clean


class SDCNN(Network):
    """Works on four sub-images and the noise-level map, as FFDNet does (Zhang et al. 2018).

    `level` has two planes: the gamma scale θ, and the additive σ in grey levels.
    """

    halo = 64
    stride = 2
    inputs: ClassVar = {"image": 1, "level": 2}
    outputs = ("clean",)

    def __init__(self) -> None:
        super().__init__()
        self.stack = PlainStack(4 + 2, 4, 32)

    def forward(self, image: Tensor, level: Tensor) -> Tensor:
        rows, columns = image.shape[-2:]
        scale, sigma = level[..., ::2, ::2].chunk(2, 1)
        subimages = functional.pixel_unshuffle(pad_to_multiple(image, 2), 2)
        clean = self.stack(torch.cat([subimages, scale / 2, sigma / 100], 1))
        return functional.pixel_shuffle(clean, 2)[..., :rows, :columns]
