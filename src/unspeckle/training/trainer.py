"""Training, from a recipe to a model file."""

import math
from collections.abc import Collection
from pathlib import Path

import torch

from unspeckle.core.exceptions import InputError
from unspeckle.io.output import check_output
from unspeckle.models.runtime import load_model
from unspeckle.networks.catalogue import NETWORKS, load_weights
from unspeckle.networks.devices import check_device, use_full_precision
from unspeckle.networks.export import export_model
from unspeckle.training.loop import ProgressCallback, TrainingRun
from unspeckle.training.optimisers import OPTIMISERS
from unspeckle.training.recipe import Recipe
from unspeckle.training.tasks import TASKS


def train(
    recipe: Recipe,
    output: Path,
    *,
    minutes: float | None = None,
    start: Path | None = None,
    device: str = "cpu",
    overwrite: bool = False,
    report: ProgressCallback = lambda done, loss: None,
) -> None:
    """Train a network and export it. A run that was stopped resumes from its checkpoint.

    Args:
        recipe: The network, the data and the schedule.
        output: The .onnx file to write. The checkpoint is beside it until the run ends.
        minutes: A time budget, to which the schedule shrinks. None runs all the recipe's steps.
        start: A model file whose weights replace the recipe's `start`, or the random ones.
        device: "cpu" or "cuda".
        overwrite: Whether an existing `output` may be replaced.
        report: Called after each step with the fraction of the run that is done, and the loss.
    """
    check_recipe(recipe)
    check_device(device)
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"minutes must be a positive number, got {minutes}")
    if output.suffix.lower() != ".onnx":
        raise InputError(f"the output must have the extension .onnx, got {output}")
    start = start or recipe.start
    check_output(output, overwrite=overwrite, inputs=[start])
    parent = load_model(recipe.network, start) if start else None

    torch.manual_seed(recipe.seed)
    network = NETWORKS[recipe.network]().to(device)
    if start:
        load_weights(network, start)
    checkpoint_path = get_checkpoint_path(output)
    run = TrainingRun(network, recipe, checkpoint_path, minutes, parent.sha256 if parent else None)
    with use_full_precision():
        run.run_stages(report)
    record = {
        **run.settings,
        "stages": run.progress.finished,
        "device": run.progress.device_name,
        "losses": run.progress.losses,
        "parent": parent.training if parent else None,
    }
    export_model(network, output, record, overwrite=overwrite)
    checkpoint_path.unlink()


def get_checkpoint_path(output: Path) -> Path:
    return output.with_suffix(".checkpoint")


def check_recipe(recipe: Recipe) -> None:
    """Refuse an unknown network, optimiser, kind of scene or objective."""
    _check_name("network", recipe.network, NETWORKS)
    _check_name("optimiser", recipe.optimiser, OPTIMISERS)
    task = TASKS[recipe.network]
    for stage in recipe.stages:
        scenes = recipe.get_scenes(stage)
        for name in [scenes] if isinstance(scenes, str) else scenes:
            _check_name("scenes", name, task.scene_names)
        _check_name("objective", stage.objective, task.objectives)


def _check_name(key: str, name: str, known_names: Collection[str]) -> None:
    if name not in known_names:
        raise InputError(f"{key} must be one of {', '.join(known_names)}, got {name!r}")
