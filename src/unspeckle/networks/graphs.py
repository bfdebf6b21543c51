"""CUDA graphs, which replay a function's thousands of small kernels without launching each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

type TensorFunction = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class GraphedFunction:
    """Runs a function of CUDA tensors, from a graph once its argument shapes repeat.

    The function must have static shapes and never synchronise with the host. All graphs share one
    memory pool, so a result is valid only until the next call.
    """

    def __init__(self, function: TensorFunction, max_graph_count: int) -> None:
        self._function = function
        self._max_graph_count = max_graph_count
        self._pool = torch.cuda.graph_pool_handle()
        self._seen_shapes: set[tuple[torch.Size, ...]] = set()
        self._graphs: dict[
            tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Sequence[Tensor]]
        ] = {}

    def __call__(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        shapes = tuple(x.shape for x in arguments)
        if shapes in self._graphs:
            graph, inputs, outputs = self._graphs[shapes]
            for static_input, argument in zip(inputs, arguments, strict=True):
                static_input.copy_(argument)
            graph.replay()
            return outputs
        # An eager call selects kernels and fills caches, which a capture cannot do.
        results = self._function(arguments)
        if shapes in self._seen_shapes and len(self._graphs) < self._max_graph_count:
            graph = torch.cuda.CUDAGraph()
            inputs = [torch.empty_like(x) for x in arguments]
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                self._graphs[shapes] = graph, inputs, self._function(inputs)
        self._seen_shapes.add(shapes)
        return results
