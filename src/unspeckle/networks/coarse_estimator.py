"""The first stage: a complex U-Net that follows the fringes."""

from collections.abc import Sequence

from torch import Tensor, nn

from unspeckle.networks.layers import ComplexConv, Stage, UNet
from unspeckle.networks.operations import CELL_AREA, CELL_SIZE


class CoarseEstimator(nn.Module):
    """Estimates exp(i·phase). The magnitude falls where the phase is uncertain."""

    def __init__(self, widths: Sequence[int], stride: int, lean: int) -> None:
        """The first of the `widths` works at every `stride`-th pixel: 2 or 4."""
        super().__init__()
        output_stride = CELL_SIZE // stride
        self.stage = Stage(
            ComplexConv(2, widths[0], 2 * stride, stride),
            UNet(widths, is_complex=True, lean=lean),
            ComplexConv(widths[0], 2 * CELL_AREA, 2 + output_stride, output_stride, gain=0.5),
        )

    def forward(self, phase: Tensor, weight: Tensor) -> Tensor:
        """Map pixels to cells, with all the real parts and then all the imaginary parts."""
        field: Tensor = self.stage([weight * x for x in _approximate_phasor(phase)])
        return field


def _approximate_phasor(phase: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosine and sine to within 0.002 on [-π, π].

    ONNX Runtime's own operators take a tenth of the fast network's time.
    """
    square = phase * phase
    cosine = ((-0.00096824 * square + 0.0392068) * square - 0.495273) * square + 0.998565
    sine = ((-0.00014494 * square + 0.00795577) * square - 0.165656) * square + 0.999262
    return cosine, sine * phase
