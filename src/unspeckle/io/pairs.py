"""Noisy maps with their ground truth, from files."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import AmbiguousInputError, InputError, PathNotFoundError
from unspeckle.core.phase import TWO_PI
from unspeckle.io.formats import read_single_frame
from unspeckle.io.period import is_grey_levels
from unspeckle.io.reading import read_mask, read_phase

_MIN_MEAN_COSINE = 0.1  # of the noise; 0.3 is already severe


class PairFiles(NamedTuple):
    """The files of one scene: the `noisy` map, its `truth`, and a mask of the `scored` pixels."""

    noisy: Path
    truth: Path
    scored: Path | None


def find_pairs(directory: Path) -> list[PairFiles]:
    """List each NAME_noisy in `directory` with its NAME_truth and its optional NAME_scored."""
    if not directory.is_dir():
        raise PathNotFoundError(f"{directory}: No such directory")
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    paths_by_stem = defaultdict(list)
    for path in paths:
        paths_by_stem[path.stem.lower()].append(path)

    def find_companion(noisy: Path, role: str) -> Path | None:
        matches = paths_by_stem[noisy.stem.lower().removesuffix("noisy") + role]
        if len(matches) > 1:
            names = ", ".join(map(str, matches))
            raise AmbiguousInputError(f"{noisy} has several {role} files: {names}")
        return matches[0] if matches else None

    pairs = []
    for noisy in (path for path in paths if path.stem.lower().endswith("_noisy")):
        if (truth := find_companion(noisy, "truth")) is None:
            raise PathNotFoundError(f"{noisy} has no {noisy.stem[:-5]}truth file beside it")
        pairs.append(PairFiles(noisy, truth, find_companion(noisy, "scored")))
    if not pairs:
        raise PathNotFoundError(f"{directory} holds no pair of NAME_noisy and NAME_truth files")
    return pairs


def read_pair(
    files: PairFiles, period: float | None
) -> tuple[FloatArray, FloatArray, BoolArray | None]:
    """Read one scene, and check that its maps agree.

    Args:
        files: An item of `find_pairs`.
        period: The files' values in one fringe. Default: estimated.

    Returns:
        The noisy map and the truth in wrapped radians, and the mask of scored pixels if there is
        one. Each has the shape [rows, columns].
    """
    noisy_path, truth_path, scored_path = files
    noisy = read_phase(noisy_path, period=period)
    stored = read_single_frame(truth_path)
    # A truth may be unwrapped, so that no jumps show its scale. Floats are then radians.
    if not stored.metadata.units and not is_grey_levels(stored.values, np.isfinite(stored.values)):
        period = period or TWO_PI
    truth = read_phase(truth_path, period=None if np.iscomplexobj(stored.values) else period)
    scored = read_mask(scored_path, shape=noisy.shape) if scored_path else None
    for path, other in ((truth_path, truth), (scored_path, scored)):
        if other is not None and other.shape != noisy.shape:
            raise InputError(f"{noisy_path} is {noisy.shape} but {path} is {other.shape}")
    cosine = np.cos(noisy - truth)
    if not np.nanmean(cosine if scored is None else cosine[scored]) > _MIN_MEAN_COSINE:
        raise InputError(
            f"{truth_path} does not match {noisy_path}; "
            "check that they show one scene, with the same unit, sign and zero"
        )
    return noisy, truth, scored
