"""Inference with the PyTorch modules themselves, which is how a GPU is used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import torch
from torch import Tensor

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import MissingDependencyError
from unspeckle.core.validation import check_device_name
from unspeckle.networks.catalogue import NETWORKS, load_weights
from unspeckle.networks.graphs import GraphedFunction, TensorFunction

_INFERENCE_LOCK = Lock()  # the precision is a setting of the whole process
_MAX_GRAPH_COUNT = 8


def check_device(device: str) -> None:
    check_device_name(device)
    if device == "cuda" and not torch.cuda.is_available():
        raise MissingDependencyError(
            "PyTorch finds no CUDA device; install its CUDA build on a machine with an NVIDIA GPU, "
            "or use device='cpu'"
        )


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Disable TF32, which rounds to 11 bits: an error of 0.05 in a phase of 100 radians."""
    backends = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    previous_values = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, value in zip(backends, previous_values, strict=True):
            backend.fp32_precision = value


class TorchEngine:
    """Runs a model file's weights on batches of shape [maps, planes, rows, columns]."""

    def __init__(self, network: str, path: Path, device: str) -> None:
        check_device(device)
        with torch.random.fork_rng([]):  # the caller's random state is kept
            module = NETWORKS[network]()
        load_weights(module, path)
        self._module = module.to(device).eval()
        self._device = device
        self._run: TensorFunction = self._run_module
        if device == "cuda":
            self._run = GraphedFunction(self._run_module, _MAX_GRAPH_COUNT)

    def __call__(self, outputs: list[str], inputs: dict[str, FloatArray]) -> list[FloatArray]:
        with _INFERENCE_LOCK, use_full_precision(), torch.no_grad():
            results = self._run(
                [torch.tensor(inputs[name], device=self._device) for name in self._module.inputs]
            )
            return [results[self._module.outputs.index(name)].cpu().numpy() for name in outputs]

    def _run_module(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        results = self._module(*arguments)
        return results if isinstance(results, tuple) else (results,)
