"""The state of one run of a paper's experiments: its options, its cache and its results."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from rich.progress import Progress

from unspeckle import __version__
from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import MissingDependencyError, OutputExistsError
from unspeckle.core.extras import require_extra
from unspeckle.denoising.methods import build_filter
from unspeckle.io.output import lock_output, translate_write_errors, write_atomically
from unspeckle.io.tables import Row
from unspeckle.models.runtime import load_model
from unspeckle.training.recipe import Stage, load_recipe

LABELS = {
    "default": "default",
    "wft": "WFT2F",
    "dncnn": "DnCNN",
    "sdcnn": "SDCNN",
    "bm3d": "BM3D",
    "obnlm": "OBNLM",
    "dtdwt": "DTDWT",
}
QUICK_SIDE = 32  # pixels
_ABLATION_STEP_COUNT = 1000
_ABLATION_BATCH = [2, 64, 64]  # patches, rows, columns
_QUICK_STEP_COUNT = 2  # the first step records no point of the loss curve
_QUICK_BATCH = [1, 32, 32]

type Curves = Mapping[str, tuple[ArrayLike, ArrayLike]]  # x and y, by name


class Table(NamedTuple):
    """A table of results. The keys of the first row are the header."""

    name: str
    caption: str
    rows: Sequence[Row]


class LineCharts(NamedTuple):
    """The data of a figure with one line chart for each title in `charts`."""

    name: str
    charts: Mapping[str, Curves]
    x_label: str
    y_label: str = ""
    log_scale: bool = False


class Histograms(NamedTuple):
    """The data of a figure with one histogram for each title in `samples`."""

    name: str
    samples: Mapping[str, FloatArray]
    x_label: str
    densities: Curves | None = None


class MapGrid(NamedTuple):
    """The data of a figure with a row of wrapped maps and a row of signed maps, in radians."""

    name: str
    wrapped: Mapping[str, FloatArray]
    signed: Mapping[str, FloatArray] | None = None


type Section = Table | LineCharts | Histograms | MapGrid


@dataclass
class Study:
    """One run. Experiments append to `sections`, and cache each result so that a run can resume."""

    paper: str
    directory: Path
    progress: Progress
    quick: bool = False
    include_bm3d: bool = True
    real_maps: Sequence[FloatArray] = ()
    device: str = "cpu"
    sections: list[Section] = field(default_factory=list)

    @property
    def cache_directory(self) -> Path:
        """The subdirectory for intermediate results and trained models."""
        return self.directory / "cache"

    @contextmanager
    def open_directory(self) -> Iterator[None]:
        """Create the directory or check that it is from the same run, and hold its lock."""
        self._check_dependencies()
        identity = {
            "paper": self.paper,
            "quick": self.quick,
            "version": __version__,
            "models": [load_model(name).sha256 for name in (self.paper, "default")],
        }
        identity_path = self._get_cache_path(("identity",))
        if any(self.directory.glob("*")) and not identity_path.exists():
            raise OutputExistsError(
                f"{self.directory} contains other files; name a new or empty directory"
            )
        with translate_write_errors(self.directory):
            self.cache_directory.mkdir(parents=True, exist_ok=True)
        with lock_output(self.cache_directory):
            if self.compute_cached(("identity",), lambda: identity) != identity:
                raise OutputExistsError(
                    f"{self.directory} contains a run of another paper, mode or release; "
                    "name another directory"
                )
            yield

    def _check_dependencies(self) -> None:
        with require_extra("train", "training"):
            from unspeckle.networks.devices import check_device

        check_device(self.device)
        if self.include_bm3d:
            try:
                build_filter("bm3d")
            except MissingDependencyError as error:
                raise MissingDependencyError(f"{error}; or pass --without-bm3d") from error

    def _get_cache_path(self, key: tuple[object, ...]) -> Path:
        return self.cache_directory / f"{'_'.join(map(str, key))}.json"

    def compute_cached[*Arguments, Result](
        self,
        key: tuple[object, ...],
        compute: Callable[[*Arguments], Result],
        *arguments: *Arguments,
    ) -> Result:
        """Return `compute(*arguments)`, which is stored as JSON under `key` for later runs."""
        path = self._get_cache_path(key)
        if not path.exists():
            text = json.dumps(compute(*arguments))
            with write_atomically(path, overwrite=True) as partial_path:
                partial_path.write_text(text)
        result: Result = json.loads(path.read_text())
        return result

    def track_progress[Item](self, title: str, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`, and display the progress under `title`."""
        item_list = list(items)
        with self._open_task(title, len(item_list)) as set_completed:
            for completed_count, item in enumerate(item_list, 1):
                yield item
                set_completed(completed_count)

    @contextmanager
    def _open_task(self, title: str, total: int) -> Iterator[Callable[[float], None]]:
        task = self.progress.add_task(title, total=total)
        yield lambda completed: self.progress.update(task, completed=completed)
        self.progress.remove_task(task)
        self.progress.console.print(f"done: {title}", highlight=False)

    def train_ablation(
        self, name: str, network: str, scenes: str, objective: str, start: Path | None = None
    ) -> Path:
        """Train a model on the small budget that is common to all ablations, unless it is cached.

        Args:
            name: The stem of the model file.
            network: "sdcnn" or "dncnn".
            scenes: The recipe's source of training images.
            objective: The recipe's loss.
            start: A model whose weights initialise the network.

        Returns:
            The path of the model file.
        """
        with require_extra("train", "training"):
            from unspeckle.training.trainer import train

        path = self.cache_directory / f"{name}.onnx"
        if path.exists():
            return path
        step_count = _QUICK_STEP_COUNT if self.quick else _ABLATION_STEP_COUNT
        batch = _QUICK_BATCH if self.quick else _ABLATION_BATCH
        stage = Stage(objective, step_count, 8e-4, [batch], batches_per_step=2)
        recipe = replace(load_recipe(network), scenes=scenes, stages=[stage])
        with self._open_task(f"training {name}", 1) as set_completed:
            train(
                recipe,
                path,
                start=start,
                device=self.device,
                report=lambda fraction, _loss: set_completed(fraction),
            )
        return path

    def select_methods(self, *methods: str) -> list[str]:
        """Return `methods`, without BM3D if it is excluded."""
        return [method for method in methods if self.include_bm3d or method != "bm3d"]


def create_keyed_rng(*key: object) -> np.random.Generator:
    """Create a generator that is independent of other keys' and of every training run's."""
    return np.random.default_rng(list(hashlib.sha256(repr(key).encode()).digest()))
