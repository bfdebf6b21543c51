"""The stream of batches. Each is a function of the seed and the step, so a resume repeats it.

Simulating costs more than a GPU step does, so batches stay in a replay buffer, and each is used
`repeat_count` times, far apart and with different augmentations.
"""

import os
from collections.abc import Generator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from unspeckle.training.recipe import Recipe
from unspeckle.training.tasks import TASKS, Batch

_SLOT_COUNT = 64  # steps between two uses of a batch


def stream_batches(
    recipe: Recipe, stage_index: int, first_step: int, device: torch.device
) -> Generator[list[Batch]]:
    """Yield the batches of each step, on `device`, from `first_step` to the end of the stage."""
    task = TASKS[recipe.network]
    stage = recipe.stages[stage_index]
    repeat_count = stage.repeat_count if task.augment_batch else 1

    def get_source(step: int) -> tuple[int, int]:
        """Return the slot and its generation. Slots are renewed in turn, at a constant rate."""
        cycle, slot = divmod(step, _SLOT_COUNT)
        return slot, (cycle + slot) // repeat_count

    def is_renewed(step: int) -> bool:
        previous = step - _SLOT_COUNT
        return previous < first_step or get_source(previous) != get_source(step)

    steps = range(first_step, stage.steps)
    executor, worker_count = _create_executor(device)
    replay_buffer: dict[int, list[Batch]] = {}
    try:
        simulated = executor.map(
            partial(_simulate_batches, recipe, stage_index),
            map(get_source, filter(is_renewed, steps)),
            buffersize=2 * worker_count,
        )
        for step in steps:
            slot = step % _SLOT_COUNT if repeat_count > 1 else 0
            if is_renewed(step):
                batches = [x._make(tensor.to(device) for tensor in x) for x in next(simulated)]
                with torch.no_grad():
                    replay_buffer[slot] = [
                        task.prepare_batch(x) if task.prepare_batch else x for x in batches
                    ]
            rng = np.random.default_rng([recipe.seed, stage_index, 1, step])
            yield [
                task.augment_batch(x, rng) if task.augment_batch else x for x in replay_buffer[slot]
            ]
    finally:
        executor.shutdown(cancel_futures=True)


def _create_executor(device: torch.device) -> tuple[Executor, int]:
    """Return the pool that simulates, and its size. A GPU needs every core to supply it."""
    core_count = os.process_cpu_count() or 1
    if device.type == "cpu":
        worker_count = max(core_count // 4, 1)
        return ThreadPoolExecutor(worker_count), worker_count
    return ProcessPoolExecutor(core_count, initializer=threadpool_limits, initargs=(1,)), core_count


def _simulate_batches(recipe: Recipe, stage_index: int, source: tuple[int, int]) -> list[Batch]:
    slot, generation = source
    stage = recipe.stages[stage_index]
    rng = np.random.default_rng([recipe.seed, stage_index, 0, generation, slot])
    indices = range(slot * stage.batches_per_step, (slot + 1) * stage.batches_per_step)
    sizes = (stage.batches[index % len(stage.batches)] for index in indices)
    simulate_batch = TASKS[recipe.network].simulate_batch
    return [simulate_batch(size, recipe.get_scenes(stage), recipe.like, rng) for size in sizes]
