"""What each network trains on: its data, and the objectives that a recipe can name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from unspeckle.simulation.instrument import Speckle
from unspeckle.simulation.kinds import KINDS
from unspeckle.training import images, scenes, segmentation
from unspeckle.training.objectives import IMAGE_OBJECTIVES, SCENE_OBJECTIVES
from unspeckle.training.recipe import SceneMixture

type Batch = Any  # a NamedTuple of tensors; each task has its own


class Task(NamedTuple):
    scene_names: Collection[str]
    objectives: Mapping[str, Callable[..., Tensor]]  # (network, batch) to a loss for each scene
    # Runs on the CPU, in a worker.
    simulate_batch: Callable[
        [Sequence[int], SceneMixture, Sequence[Speckle], np.random.Generator], Batch
    ]
    # Runs at each step and keeps all shapes. Without it, each batch is used once.
    augment_batch: Callable[[Batch, np.random.Generator], Batch] | None = None
    # Runs once for each simulated batch, on the training device.
    prepare_batch: Callable[[Batch], Batch] | None = None


_SCENE_TASK = Task(KINDS, SCENE_OBJECTIVES, scenes.simulate_scene_batch, scenes.augment_scene_batch)
_IMAGE_TASK = Task(images.SOURCES, IMAGE_OBJECTIVES, images.simulate_image_batch)
TASKS = {
    "default": _SCENE_TASK,
    "fast": _SCENE_TASK,
    "dncnn": _IMAGE_TASK,
    "sdcnn": _IMAGE_TASK,
    "segmenter": Task(
        ["panels"],
        {"segmentation": segmentation.compute_segmentation_loss},
        segmentation.simulate_panel_batch,
        segmentation.augment_panel_batch,
        segmentation.prepare_panel_batch,
    ),
}
