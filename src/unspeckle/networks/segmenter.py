"""The network that segments the footprints of defects. docs/detection.md describes its input."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from unspeckle.networks.layers import Conv, Network, Stage, UNet, pad_to_multiple

_VIEW_COUNT = 3
_PLANE_COUNT = 6
_FEATURE_COUNT = 48
_COARSEST_STRIDE = 32
# For each band of the slope: the pooling factor of its low-pass filter, and the gain that brings a
# faint defect of that scale to the knee of the compression.
_BANDS = ((1, 6.0), (2, 16.0), (4, 40.0), (16, 25.0))


class Segmenter(Network):
    """Maps three views of a phase map's slope to the logits of a defect's footprint.

    `footprint` is trained for an unbiased outline, and `confidence` for few false calls.
    Lengths are cells.
    """

    inputs: ClassVar = {"views": _VIEW_COUNT * _PLANE_COUNT, "shear": 2}  # and their channels
    outputs = ("footprint", "confidence")
    halo = 128
    stride = _COARSEST_STRIDE

    def __init__(self) -> None:
        super().__init__()
        # The U-Net works at half the resolution of the cells, where it costs a quarter.
        self.body = Stage(
            Conv(_FEATURE_COUNT, 32, 2, 2),
            UNet((32, 48, 64, 64, 64)),
            Conv(32, 4 * len(self.outputs), 1, gain=0.1),
            nn.PixelShuffle(2),
        )
        binomial = torch.tensor([1.0, 4.0, 6.0, 4.0, 1.0]) / 16
        blur = torch.outer(binomial, binomial).repeat(3 * _VIEW_COUNT, 1, 1, 1)
        derivative = torch.zeros(2, 1, 3, 3)
        derivative[0, 0, :, 1] = derivative[1, 0, 1, :] = torch.tensor([-0.5, 0.0, 0.5])
        self.blur: Tensor
        self.derivative: Tensor
        self.register_buffer("blur", blur, persistent=False)
        self.register_buffer(
            "derivative", derivative.repeat(_VIEW_COUNT, 1, 1, 1), persistent=False
        )

    def forward(self, views: Tensor, shear: Tensor) -> tuple[Tensor, Tensor]:
        """Return both logits as [maps, 1, rows, columns].

        Args:
            views: [maps, 18, rows, columns], from `inspection.features.stack_views`.
            shear: [maps, 2, rows, columns], constant: (rows, columns), or zeros if it is unknown.
        """
        features = self.compute_features(pad_to_multiple(views, _COARSEST_STRIDE))
        logits = self.body([*features, self.encode_shear(pad_to_multiple(shear, _COARSEST_STRIDE))])
        logits = 3 * logits[..., : views.shape[2], : views.shape[3]] - 3
        return logits[:, :1], logits[:, 1:]

    def compute_features(self, views: Tensor) -> list[Tensor]:
        """Split the slope into bands, in float32, so that the global deformation costs no bits."""
        slope_y, slope_x, residual, weight, agreement, has_data = (
            views[:, index::_PLANE_COUNT] for index in range(_PLANE_COUNT)
        )
        detail = functional.conv2d(residual, self.derivative, padding=1, groups=_VIEW_COUNT)
        slope = torch.cat([slope_y + detail[:, ::2], slope_x + detail[:, 1::2]], 1)
        slope_weight = torch.cat([weight, weight], 1)
        weighted = torch.cat([slope * slope_weight, weight], 1)
        features = [weight, agreement - weight, has_data - weight, _compress(2 * residual)]
        previous_factor = 1
        for factor, gain in _BANDS:
            if factor > 1:
                weighted = functional.avg_pool2d(weighted, factor // previous_factor)
            blurred = functional.conv2d(weighted, self.blur, padding=2, groups=3 * _VIEW_COUNT)
            if factor > 1:
                blurred = functional.interpolate(blurred, scale_factor=factor, mode="bilinear")
            total = blurred[:, 2 * _VIEW_COUNT :] + 1e-6
            smooth = blurred[:, : 2 * _VIEW_COUNT] / torch.cat([total, total], 1)
            features.append(_compress(gain * (slope - smooth)) * slope_weight)
            slope = smooth
            previous_factor = factor
        return [*features, _compress(2 * slope) * slope_weight]

    @staticmethod
    def encode_shear(shear: Tensor) -> Tensor:
        """Return 6 channels. A shear under one cell acts as a derivative, whatever its length."""
        length = shear.square().sum(1, keepdim=True).sqrt()
        y, x = (shear / (length + 1e-6)).chunk(2, 1)
        scale = torch.log(length.clamp(min=1)) / 2
        return torch.cat([y, x, x * x - y * y, 2 * x * y, x * x + y * y, scale], 1)


def _compress(values: Tensor) -> Tensor:
    """Keep small values, and take the square root of large ones."""
    return values * (1 + values.abs()).rsqrt()
