"""Batches of simulated scenes, on which the default and the fast network train."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unspeckle.denoising.reliability import compute_amplitude_weight
from unspeckle.simulation.defects import MAX_DEFECT_COUNT, DefectLocation
from unspeckle.simulation.instrument import Speckle
from unspeckle.simulation.sampling import sample_sign
from unspeckle.simulation.scenes import simulate_scene
from unspeckle.training.recipe import SceneMixture, sample_scene_name

_AMPLITUDE_PROBABILITY = 0.2
_LIKE_PROBABILITY = 0.8  # the other scenes keep a tuned network from forgetting
_MIN_SCENE_SIDE = 48  # narrower maps are cropped from one of this size
_ABSENT_DEFECT = DefectLocation(-1e5, -1e5, 1)


class SceneBatch(NamedTuple):
    """Maps of shape [scenes, 1, rows, columns]; see `Scene` for their meaning."""

    phase: Tensor
    truth: Tensor
    weight: Tensor
    scored: Tensor
    defects: Tensor
    glints: Tensor
    defect_locations: Tensor  # [scenes, MAX_DEFECT_COUNT, 3], padded with ones far outside


def simulate_scene_batch(
    size: Sequence[int], scenes: SceneMixture, like: Sequence[Speckle], rng: np.random.Generator
) -> SceneBatch:
    """Simulate a batch of `size` [scenes, rows, columns]."""
    count, row_count, column_count = size
    shape = (max(row_count, _MIN_SCENE_SIDE), max(column_count, _MIN_SCENE_SIDE))
    samples = []
    locations = []
    for _ in range(count):
        is_like = bool(like) and rng.random() < _LIKE_PROBABILITY
        speckle = like[int(rng.integers(len(like)))] if is_like else None
        scene = simulate_scene(shape, rng, sample_scene_name(scenes, rng), speckle)
        valid = np.isfinite(scene.phase)
        weight = valid.astype(np.float32)
        if rng.random() < _AMPLITUDE_PROBABILITY:
            weight[:] = compute_amplitude_weight(scene.amplitude, valid)
        phase = np.where(valid, scene.phase, 0)
        samples.append((phase, scene.truth, weight, scene.scored, scene.defects, scene.glints))
        padding = [_ABSENT_DEFECT] * (MAX_DEFECT_COUNT - len(scene.defect_locations))
        locations.append(scene.defect_locations + padding)
    stacks = (
        np.stack([x[None, :row_count, :column_count] for x in maps])
        for maps in zip(*samples, strict=True)
    )
    return SceneBatch._make([*map(torch.from_numpy, stacks), torch.tensor(locations).float()])


def augment_scene_batch(batch: SceneBatch, rng: np.random.Generator) -> SceneBatch:
    """Apply a random symmetry: flips, the sign of the phase and, if square, transposition."""
    flip_dims = [dim for dim in (2, 3) if rng.random() < 0.5]
    is_transposed = rng.random() < 0.5 and batch.phase.shape[2] == batch.phase.shape[3]
    phase, truth, *masks = (
        (x.mT if is_transposed else x).flip(flip_dims).contiguous() for x in batch[:-1]
    )
    *centre, width = batch.defect_locations.unbind(2)
    if is_transposed:
        centre.reverse()
    for dim in flip_dims:
        centre[dim - 2] = phase.shape[dim] - 1 - centre[dim - 2]
    sign = sample_sign(rng)
    return SceneBatch._make([sign * phase, sign * truth, *masks, torch.stack([*centre, width], 2)])
