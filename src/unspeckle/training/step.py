"""One optimiser step. On a GPU it is replayed from a CUDA graph."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from unspeckle.networks.graphs import GraphedFunction, TensorFunction
from unspeckle.training.recipe import Stage
from unspeckle.training.tasks import Batch

type _LossAndGradients = tuple[Tensor, tuple[Tensor | None, ...]]


class OptimiserStep:
    """Updates a network in place from the batches of one step."""

    def __init__(
        self,
        network: nn.Module,
        optimisers: Sequence[Optimizer],
        objective: Callable[..., Tensor],
        stage: Stage,
        map_batches: Callable[..., Iterable[_LossAndGradients]],
    ) -> None:
        """`map_batches(function, batches)` may run the batches in parallel."""
        self._network = network
        self._weights = list(network.parameters())
        self._optimisers = optimisers
        self._objective = objective
        self._map_batches = map_batches
        self._run: TensorFunction = self._update_weights
        if self._weights[0].is_cuda:
            self._run = GraphedFunction(self._update_weights, len(stage.batches))
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = stage.learning_rate * optimiser.defaults["lr"]

    def __call__(self, batches: Sequence[Batch], learning_rate_factor: float) -> float:
        """Return the mean loss."""
        self._template = batches[0]
        factor = self._weights[0].new_full((), learning_rate_factor)
        return self._run([factor, *(tensor for batch in batches for tensor in batch)])[0].item()

    def _update_weights(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        factor, *tensors = arguments
        groups = batched(tensors, len(self._template), strict=True)
        batches = list(map(self._template._make, groups))
        losses, gradients = zip(*self._map_batches(self._compute_gradients, batches), strict=True)
        for weight, (first, *rest) in zip(self._weights, zip(*gradients, strict=True), strict=True):
            weight.grad = None if first is None else (sum(rest, first) / len(batches)).contiguous()
        for module in self._network.children():
            if weights := list(module.parameters()):
                nn.utils.clip_grad_norm_(weights, 1.0)
        with torch.no_grad():
            updated = [(x, x.grad, x.clone()) for x in self._weights if x.grad is not None]
            # A graph cannot skip a step, so a batch that overflowed contributes no gradient.
            for _, gradient, _ in updated:
                gradient.nan_to_num_(0, 0, 0)
            for optimiser in self._optimisers:
                optimiser.step()
            # A graph fixes the learning rate, but every optimiser's step is proportional to it.
            remainder = 1 - factor
            for weight, _, previous in updated:
                weight.lerp_(previous, remainder)
        self._network.zero_grad()
        return [torch.stack(losses).mean()]

    def _compute_gradients(self, batch: Batch) -> _LossAndGradients:
        loss = self._objective(self._network, batch).mean()
        return loss.detach(), torch.autograd.grad(loss, self._weights, allow_unused=True)
