"""Recipes: which network to train, from which weights, on what data, and for how long."""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from unspeckle.core.exceptions import InputError, PathNotFoundError
from unspeckle.models.runtime import WEIGHTS_DIRECTORY
from unspeckle.simulation.instrument import Speckle

type SceneMixture = str | dict[str, float]  # one name, or the relative weight of each

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
_TUNABLE_NETWORKS = ("default", "fast")
_TUNING_STEPS = 1200
_TUNING_RATE = 4e-4
# The fields of `Stage` whose key in a recipe file has another name.
_STAGE_FIELDS = {"lanes": "batches_per_step", "share": "time_fraction", "showings": "repeat_count"}
_FORMAT_1_OBJECTIVES = {"pilot": "coarse", "cascade": "smoother", "lens": "defects"}


@dataclass(frozen=True)
class Stage:
    """A sequence of steps with one objective and one learning-rate schedule."""

    objective: str
    steps: int
    learning_rate: float
    batches: list[list[int]]  # [scenes, rows, columns], used cyclically
    batches_per_step: int = 1  # on a CPU, each runs on its own core
    time_fraction: float = 1.0  # of a time budget, relative to the other stages
    scenes: SceneMixture | None = None  # overrides the recipe's
    repeat_count: int = 3  # how often each simulated scene is used

    def __post_init__(self) -> None:
        for key in ("steps", "learning_rate", *_STAGE_FIELDS):
            if not (value := getattr(self, _STAGE_FIELDS.get(key, key))) > 0:
                raise InputError(f"a stage's {key} must be positive, got {value}")
        if not self.batches or any(len(size) != 3 or min(size) < 1 for size in self.batches):
            raise InputError(f"batches must list [scenes, rows, columns], got {self.batches}")


@dataclass(frozen=True)
class Recipe:
    """A training run; docs/training.md describes each field."""

    network: str
    stages: list[Stage]
    scenes: SceneMixture = "mixed"
    seed: int = 0
    optimiser: str = "muon"
    weight_decay: float = 0.1
    batch_statistics: bool = True
    like: list[Speckle] = field(default_factory=list)
    start: Path | None = None

    def __post_init__(self) -> None:
        if self.like and self.network not in _TUNABLE_NETWORKS:
            raise InputError(
                f"only the networks {' and '.join(_TUNABLE_NETWORKS)} can be trained like maps, "
                f"got {self.network}"
            )
        for scenes in map(self.get_scenes, self.stages):
            weights = [1] if isinstance(scenes, str) else dict(scenes).values()
            if not weights or not all(0 < weight < math.inf for weight in weights):
                raise InputError(f"the weights of scenes must be positive, got {scenes}")

    def adapt_to_speckle(self, like: list[Speckle]) -> Self:
        """Return one short stage that tunes `start`, or the shipped model, to the noises `like`."""
        last = next((x for x in self.stages[::-1] if x.objective == "refiner"), self.stages[-1])
        stage = replace(last, objective="joint", steps=_TUNING_STEPS, learning_rate=_TUNING_RATE)
        start = self.start or WEIGHTS_DIRECTORY / f"{self.network}.onnx"
        return replace(self, stages=[stage], like=like, start=start)

    def get_scenes(self, stage: Stage) -> SceneMixture:
        return self.scenes if stage.scenes is None else stage.scenes

    def to_table(self) -> dict[str, object]:
        """Return the keys and values of a recipe file, less `start`, which is a local path."""
        file_keys = {name: key for key, name in _STAGE_FIELDS.items()}
        table = asdict(self)
        del table["start"]
        table["stages"] = [_rename_keys(stage, file_keys) for stage in table["stages"]]
        return table


def sample_scene_name(scenes: SceneMixture, rng: np.random.Generator) -> str:
    if isinstance(scenes, str):
        return scenes
    weights = np.array(list(scenes.values()))
    return str(rng.choice(list(scenes), p=weights / weights.sum()))


def load_recipe(source: str | Path) -> Recipe:
    """Read a shipped recipe by name, or a TOML file.

    A relative `start` is resolved against the file's directory, or for a shipped recipe against
    the working directory.
    """
    shipped = {path.stem: path for path in RECIPE_DIRECTORY.glob("*.toml")}
    path = shipped.get(str(source), Path(source))
    if not path.is_file():
        raise PathNotFoundError(
            f"no recipe {source}: give a TOML file or one of {', '.join(sorted(shipped))}"
        )
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
        stages = [Stage(**_rename_keys(x, _STAGE_FIELDS)) for x in table.pop("stages", [])]
        if not stages:
            raise InputError("it has no [[stages]]")
        stages = [
            replace(x, objective=_FORMAT_1_OBJECTIVES.get(x.objective, x.objective)) for x in stages
        ]
        if "start" in table:
            table["start"] = Path(source).parent / table["start"]
        like = [Speckle(**speckle) for speckle in table.pop("like", [])]
        return Recipe(stages=stages, like=like, **table)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source} is not a valid recipe: {error}") from error


def _rename_keys[T](table: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return {names.get(key, key): value for key, value in dict(table).items()}
