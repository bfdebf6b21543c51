"""The networks by name, and their weights from a model file."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir
import torch
from torch import nn

from unspeckle.core.exceptions import InputError
from unspeckle.networks.denoiser import DefaultNetwork, FastNetwork
from unspeckle.networks.layers import Network
from unspeckle.networks.migration import migrate_weights
from unspeckle.networks.published import SDCNN, DnCNN
from unspeckle.networks.segmenter import Segmenter

NETWORKS: dict[str, Callable[[], Network]] = {
    "default": DefaultNetwork,
    "fast": FastNetwork,
    "dncnn": DnCNN,
    "sdcnn": SDCNN,
    "segmenter": Segmenter,
}


def load_weights(network: nn.Module, path: Path) -> None:
    """Load the weights of a model file into a PyTorch module.

    Args:
        network: An instance of one of `NETWORKS`; it is modified in place.
        path: A model file of that network, in any format up to the current one.
    """
    model = onnx_ir.load(path, format="protobuf")
    weights = {
        name: torch.tensor(value.const_value.numpy())
        for name, value in model.graph.initializers.items()
        if value.const_value is not None
        and not isinstance(value.const_value, onnx_ir.ExternalTensor)
    }
    expected = network.state_dict()
    if model.metadata_props.get("unspeckle_format") == "1":
        weights = migrate_weights(weights, expected)
    try:
        network.load_state_dict({key: weights[key] for key in expected.keys() & weights.keys()})
    except RuntimeError as error:
        raise InputError(
            f"{path} has other layers than {type(network).__name__}; it can only run on the CPU"
        ) from error
