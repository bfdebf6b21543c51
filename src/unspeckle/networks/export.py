"""Export of a PyTorch module to the ONNX file that the product runs."""

import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx_ir
import torch
from onnxscript import FLOAT, opset18, optimizer

from unspeckle.io.output import write_atomically
from unspeckle.networks.layers import Network
from unspeckle.networks.metadata import FORMAT_VERSION

# These lengths are multiples of no stride and hold several of the largest blocks, so that tracing
# specialises on nothing about them.
_EXAMPLE_SHAPE = (683, 811)


def export_model(
    network: Network, path: Path, training: Mapping[str, object], *, overwrite: bool
) -> None:
    """Write `network` for maps of any size, with the record `training` in its metadata."""
    example = tuple(torch.ones(1, count, *_EXAMPLE_SHAPE) for count in network.inputs.values())
    dynamic_axes = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    for logger_name in ("torch.onnx", "torch.fx.experimental.symbolic_shapes"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            network.cpu().eval(),
            example,
            input_names=list(network.inputs),
            output_names=list(network.outputs),
            dynamic_shapes=(dynamic_axes,) * len(example),
            opset_version=18,
            optimize=False,
            custom_translation_table={torch.ops.aten.pixel_unshuffle.default: _translate_unshuffle},
            verbose=False,
        )
    assert program is not None
    model = program.model
    weights = network.state_dict()

    def should_fold(node: onnx_ir.Node) -> bool | None:
        # Left unfolded, the weights keep their names, and complex ones take half the space.
        return False if any(x is not None and x.name in weights for x in node.inputs) else None

    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold)
    optimizer.remove_unused_nodes(model)
    _store_matrices_as_float16(model.graph, weights)
    _remove_exporter_metadata(model.graph)
    model.metadata_props.update(
        unspeckle_format=str(FORMAT_VERSION),
        halo=str(network.halo),
        stride=str(network.stride),
        training=json.dumps(training),
    )
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        onnx_ir.save(model, temporary_path, format="protobuf")


def _store_matrices_as_float16(graph: onnx_ir.Graph, weights: dict[str, torch.Tensor]) -> None:
    """That is finer than the bfloat16 they were trained in. Loading casts them to float32."""
    for name, weight in weights.items():
        if weight.ndim == 2:
            initializer = graph.initializers[name]
            cast = onnx_ir.node("Cast", [None], {"to": onnx_ir.DataType.FLOAT})
            initializer.replace_all_uses_with(cast.outputs[0])
            cast.replace_input_with(0, initializer)
            graph.insert_before(graph[0], cast)
            initializer.const_value = onnx_ir.tensor(weight.half().numpy())
            initializer.dtype = onnx_ir.DataType.FLOAT16


def _remove_exporter_metadata(graph: onnx_ir.Graph) -> None:
    """It holds the paths of the machine that ran the export."""
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
        value.metadata_props.clear()
    for node in graph:
        node.name = None
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()


def _translate_unshuffle(x: FLOAT, downscale_factor: int) -> FLOAT:
    """This is ten times as fast as the exporter's own form, and equal for a single channel."""
    cells: FLOAT = opset18.SpaceToDepth(x, blocksize=downscale_factor)
    return cells
