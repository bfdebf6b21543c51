"""The state of a training run, in one file without pickles."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn
from torch.optim import Optimizer

from unspeckle.core.exceptions import InputError
from unspeckle.io.output import write_atomically


@dataclass
class Progress:
    """How far a run has come."""

    device_name: str
    stage: int = 0
    step: int = 0
    seconds: float = 0.0  # spent in this stage
    losses: list[tuple[int, int, float]] = field(default_factory=list)  # stage, step, recent mean
    finished: list[tuple[int, float]] = field(default_factory=list)  # each stage's steps, seconds

    def advance_stage(self) -> Self:
        finished = [*self.finished, (self.step, self.seconds)]
        return type(self)(self.device_name, self.stage + 1, losses=self.losses, finished=finished)


def save_checkpoint(
    path: Path,
    settings: Mapping[str, object],
    progress: Progress,
    network: nn.Module,
    optimisers: Sequence[Optimizer],
) -> None:
    tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
    for optimiser_index, optimiser in enumerate(optimisers):
        for weight_index, state in optimiser.state_dict()["state"].items():
            prefix = f"{optimiser_index}/{weight_index}"
            tensors |= {f"{prefix}/{name}": value for name, value in state.items()}
    metadata = {"settings": json.dumps(settings), "progress": json.dumps(asdict(progress))}
    with write_atomically(path, overwrite=True) as temporary_path:
        save_file(tensors, temporary_path, metadata)


def load_checkpoint(
    path: Path, settings: Mapping[str, object], network: nn.Module, optimisers: Sequence[Optimizer]
) -> Progress:
    """Restore `network` and `optimisers` in place, if the file is of a run with `settings`."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise InputError(f"{path} is not a checkpoint ({error}); move it to restart") from error
    if "progress" not in metadata or json.loads(metadata["settings"]) != settings:
        raise InputError(
            f"{path} belongs to a run with another recipe, seed, start or time budget; "
            "repeat that run's options, or choose another output"
        )
    weights = {}
    states = [optimiser.state_dict() for optimiser in optimisers]
    for name, value in tensors.items():
        owner, key = name.split("/", 1)
        if owner == "network":
            weights[key] = value
        else:
            weight_index, key = key.split("/")
            states[int(owner)]["state"].setdefault(int(weight_index), {})[key] = value
    network.load_state_dict(weights)
    for optimiser, state in zip(optimisers, states, strict=True):
        optimiser.load_state_dict(state)
    return Progress(**json.loads(metadata["progress"]))
