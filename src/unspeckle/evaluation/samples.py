"""Sets of noisy maps with their truth: simulating, writing, listing and scoring them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unspeckle.core.exceptions import InputError
from unspeckle.evaluation.scoring import (
    Pair,
    Scores,
    average_scores,
    build_denoiser,
    score_denoiser,
)
from unspeckle.io.output import check_output, check_outputs, translate_write_errors
from unspeckle.io.pairs import PairFiles, find_pairs, read_pair
from unspeckle.io.tables import write_csv
from unspeckle.io.writing import EXACT_FORMATS, check_format, write_array
from unspeckle.simulation.scenes import check_scene, simulate_indexed_scene


class Sample(NamedTuple):
    """A named pair that is loaded on demand, so that one at a time is in memory."""

    name: str
    load_pair: Callable[[], Pair]
    paths: Sequence[Path | None] = ()


def write_samples(
    output_directory: Path,
    *,
    count: int,
    kind: str,
    shape: tuple[int, int],
    seed: int,
    suffix: str = ".tif",
    overwrite: bool = False,
) -> None:
    """Simulate scenes, and write each as NNN_noisy, NNN_truth and NNN_scored.

    Args:
        output_directory: It is created if it does not exist.
        count: The number of scenes.
        kind: A key of `unspeckle.simulation.kinds.KINDS`.
        shape: (rows, columns) of each scene.
        seed: With the index of a scene, it determines the scene.
        suffix: ".tif" or ".npy".
        overwrite: Replace existing files.
    """
    check_scene(shape, kind)
    suffix = f".{suffix.lstrip('.')}"
    sample_paths = [
        [output_directory / f"{index:03d}_{role}{suffix}" for role in Pair._fields]
        for index in range(count)
    ]
    check_format(sample_paths[0][0], EXACT_FORMATS)
    with translate_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    check_outputs(chain.from_iterable(sample_paths), overwrite=overwrite)
    for index, paths in enumerate(sample_paths):
        scene = simulate_indexed_scene(shape, kind, seed, index)
        arrays = (scene.phase, scene.truth, scene.scored * np.uint8(255))
        for path, values in zip(paths, arrays, strict=True):
            write_array(path, values, overwrite=overwrite)


def list_samples(
    *,
    pairs: Path | None = None,
    noisy: Path | None = None,
    truth: Path | None = None,
    period: float | None = None,
    kind: str | None = None,
    scenes: int | None = None,
    size: int | None = None,
    seed: int | None = None,
) -> list[Sample]:
    """List the samples in the given files or, without files, simulated ones.

    Args:
        pairs: A directory as `write_samples` writes it; NAME_scored is optional.
        noisy: One wrapped map, instead of `pairs`.
        truth: The noise-free phase of `noisy`, wrapped or not.
        period: The range of values of one fringe in the files. Default: inferred.
        kind: The kind of simulated scene. Default: "holography".
        scenes: The number of simulated scenes. Default: 6.
        size: Their side in pixels. Default: 512.
        seed: Their seed. Default: 0.
    """
    if not (pairs or noisy or truth):
        if period is not None:
            raise InputError("--period applies only to files; pass --pairs, or --noisy and --truth")
        shape = (512, 512) if size is None else (size, size)
        simulate_pair = partial(_simulate_pair, shape, kind or "holography", seed or 0)
        indices = range(scenes or 6)
        return [Sample(f"scene {index}", partial(simulate_pair, index)) for index in indices]
    if any(value is not None for value in (kind, scenes, size, seed)):
        raise InputError("--kind, --scenes, --size and --seed apply only to simulated scenes")
    if pairs and not (noisy or truth):
        pair_files = find_pairs(pairs)
    elif noisy and truth and not pairs:
        pair_files = [PairFiles(noisy, truth, None)]
    else:
        raise InputError("pass either --pairs, or both --noisy and --truth")
    return [
        Sample(paths.noisy.name, partial(_read_pair, paths, period), paths) for paths in pair_files
    ]


def _simulate_pair(shape: tuple[int, int], kind: str, seed: int, index: int) -> Pair:
    scene = simulate_indexed_scene(shape, kind, seed, index)
    return Pair(scene.phase, scene.truth, scene.scored)


def _read_pair(paths: PairFiles, period: float | None) -> Pair:
    return Pair(*read_pair(paths, period))


def compare_methods(
    methods: Sequence[str],
    samples: Sequence[Sample],
    *,
    output: Path | None = None,
    overwrite: bool = False,
    track_progress: Callable[[Sequence[Sample]], Iterable[Sample]] = iter,
    **options: Any,
) -> dict[str, Scores]:
    """Score several de-noisers on the same samples.

    Args:
        methods: Names of methods of `denoise`, or "module:function".
        samples: From `list_samples`.
        output: A .csv file for the scores of each method on each sample.
        overwrite: Replace `output` if it exists.
        track_progress: Wraps the iteration over `samples`, for a progress bar.
        **options: Keyword arguments of every method.

    Returns:
        The mean scores of each method.
    """
    if output:
        check_format(output, (".csv",))
        input_paths = [path for sample in samples for path in sample.paths]
        check_output(output, overwrite=overwrite, inputs=input_paths)
    denoisers = {method: build_denoiser(method, **options) for method in methods}
    method_scores: dict[str, list[Scores]] = {method: [] for method in denoisers}
    for sample in track_progress(samples):
        pair = sample.load_pair()
        for method, denoiser in denoisers.items():
            method_scores[method].append(score_denoiser(denoiser, pair))
    if output:
        rows = [
            {"method": method, "map": sample.name} | scores
            for method, sample_scores in method_scores.items()
            for sample, scores in zip(samples, sample_scores, strict=True)
        ]
        write_csv(output, list(rows[0]), rows, overwrite=overwrite)
    return {method: average_scores(scores) for method, scores in method_scores.items()}
