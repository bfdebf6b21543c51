"""The optimisers that a recipe can name. Each one's default rate multiplies the stage's."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEP_COUNT = 5


class Muon(Optimizer):
    """`torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, in float32 and in batches.

    PyTorch's orthogonalises in bfloat16, which takes over half of a training step on a CPU without
    those instructions.
    """

    def __init__(self, matrices: list[Parameter], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 1, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        matrices_by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                matrices_by_shape[matrix.shape].append(matrix)
        for shape, matrices in matrices_by_shape.items():
            updates = _orthogonalise(torch.stack([self._apply_momentum(x) for x in matrices]))
            updates *= 0.2 * max(shape) ** 0.5  # the RMS of a typical AdamW update
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"])

    def _apply_momentum(self, matrix: Parameter) -> Tensor:
        """Update the running mean of the gradient, and return the Nesterov direction."""
        assert matrix.grad is not None
        state = self.state[matrix]
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        return matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix of a batch near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def _build_adam(weights: list[Parameter], decay: float, rate: float = 1) -> list[Optimizer]:
    capturable = weights[0].is_cuda
    return [torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True, capturable=capturable)]


def _build_muon(weights: list[Parameter], decay: float) -> list[Optimizer]:
    matrices = [weight for weight in weights if weight.ndim == 2]
    others = [weight for weight in weights if weight.ndim != 2]
    return [Muon(matrices, decay), *_build_adam(others, decay=0, rate=3)]


def _build_sgd(weights: list[Parameter], decay: float) -> list[Optimizer]:
    return [torch.optim.SGD(weights, 1, momentum=0.9, weight_decay=decay)]


OPTIMISERS: dict[str, Callable[[list[Parameter], float], list[Optimizer]]] = {
    "muon": _build_muon,
    "adam": _build_adam,
    "sgd": _build_sgd,
}
