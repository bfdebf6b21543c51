"""The training loop: the schedule, the time budget and the checkpoints."""

import ctypes
import logging
import math
import os
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from unspeckle.core.exceptions import InputError
from unspeckle.networks.published import NormalisedConv
from unspeckle.training.checkpoint import Progress, load_checkpoint, save_checkpoint
from unspeckle.training.data import stream_batches
from unspeckle.training.optimisers import OPTIMISERS
from unspeckle.training.recipe import Recipe, Stage
from unspeckle.training.step import OptimiserStep
from unspeckle.training.tasks import TASKS

type ProgressCallback = Callable[[float, float], None]  # the fraction done, and the latest loss

_CHECKPOINT_SECONDS = 20
_CURVE_POINT_COUNT = 50  # for each stage
_WARM_UP_STEPS = 100
_DECAY_FRACTION = 0.7
_MAX_NONFINITE_STEPS = 10  # consecutive

logger = logging.getLogger(__name__)


class TrainingRun:
    """Trains `network` in place, resuming from `checkpoint_path` if that file exists.

    With `minutes`, the schedule follows the clock whenever the steps fall behind it, so a short
    run still ends on a decayed learning rate.
    """

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        checkpoint_path: Path,
        minutes: float | None = None,
        start_sha256: str | None = None,  # of the model that `network` was loaded from
    ) -> None:
        self.network = network.train()
        self.recipe = recipe
        self.settings = {"recipe": recipe.to_table(), "minutes": minutes, "start": start_sha256}
        self._checkpoint_path = checkpoint_path
        self._budget_seconds = 60 * minutes if minutes else math.inf
        weights = list(network.parameters())
        self._device = weights[0].device
        for layer in network.modules():
            if isinstance(layer, NormalisedConv):
                layer.train(recipe.batch_statistics)
        self._optimisers = OPTIMISERS[recipe.optimiser](weights, recipe.weight_decay)
        if checkpoint_path.exists():
            self.progress = load_checkpoint(
                checkpoint_path, self.settings, network, self._optimisers
            )
        elif weights[0].is_cuda:
            self.progress = Progress(torch.cuda.get_device_name())
        else:
            self.progress = Progress(f"CPU, {torch.get_num_threads()} threads")

    def run_stages(self, report: ProgressCallback) -> None:
        _retain_freed_memory()
        _enlarge_kernel_caches()
        total = sum(stage.time_fraction for stage in self.recipe.stages)
        fractions = [stage.time_fraction / total for stage in self.recipe.stages]
        for index in range(self.progress.stage, len(fractions)):
            for done, loss in self._run_stage(self._budget_seconds * fractions[index]):
                report(sum(fractions[:index]) + fractions[index] * done, loss)
            self.progress = self.progress.advance_stage()
            self._save_checkpoint()

    def _run_stage(self, budget_seconds: float) -> Iterator[tuple[float, float]]:
        progress = self.progress
        stage = self.recipe.stages[progress.stage]
        stream = stream_batches(self.recipe, progress.stage, progress.step, self._device)
        start_time = time.monotonic() - progress.seconds
        saved_seconds = progress.seconds
        recorded_remainder = 1.0
        recent_losses = []
        nonfinite_count = 0
        with closing(stream), self._create_step(stage) as run_step:
            for batches in stream:
                remainder = 1 - max(progress.step / stage.steps, progress.seconds / budget_seconds)
                if remainder <= 0:
                    break
                factor = min((progress.step + 1) / _WARM_UP_STEPS, 1, remainder / _DECAY_FRACTION)
                loss = run_step(batches, factor)
                progress.step += 1
                progress.seconds = time.monotonic() - start_time
                nonfinite_count = 0 if math.isfinite(loss) else nonfinite_count + 1
                if nonfinite_count == _MAX_NONFINITE_STEPS:
                    raise InputError(f"training diverged at learning_rate={stage.learning_rate}")
                if nonfinite_count:
                    logger.warning("step %d has a loss of %s and is ignored", progress.step, loss)
                    continue
                recent_losses.append(loss)
                loss = fmean(recent_losses)
                if recorded_remainder - remainder >= 1 / _CURVE_POINT_COUNT:
                    progress.losses.append((progress.stage, progress.step, round(loss, 4)))
                    recorded_remainder = remainder
                    recent_losses = []
                if progress.seconds - saved_seconds > _CHECKPOINT_SECONDS:
                    saved_seconds = progress.seconds
                    self._save_checkpoint()
                yield 1 - remainder, loss

    @contextmanager
    def _create_step(self, stage: Stage) -> Iterator[OptimiserStep]:
        objective = TASKS[self.recipe.network].objectives[stage.objective]
        if self._device.type == "cuda":
            yield OptimiserStep(self.network, self._optimisers, objective, stage, map)
            return
        # Small convolutions parallelise badly, so each core takes a batch of its own.
        thread_count = torch.get_num_threads()
        worker_count = min(thread_count, stage.batches_per_step)
        try:
            torch.set_num_threads(thread_count // worker_count)
            with ThreadPoolExecutor(worker_count, "", torch.set_flush_denormal, (True,)) as pool:
                yield OptimiserStep(self.network, self._optimisers, objective, stage, pool.map)
        finally:
            torch.set_num_threads(thread_count)

    def _save_checkpoint(self) -> None:
        save_checkpoint(
            self._checkpoint_path, self.settings, self.progress, self.network, self._optimisers
        )


def _enlarge_kernel_caches() -> None:
    """Each layer has kernels for each batch shape: far more than the 1,024 kept by default."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "65536")


def _retain_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which halves the speed."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-8, 1)  # M_ARENA_MAX
