"""The frame numbers in file names, and the gaps in them."""

import logging
import math
import re
from collections import defaultdict
from itertools import pairwise, product
from pathlib import Path

from unspeckle.core.exceptions import AmbiguousInputError

_LOGGER = logging.getLogger(__name__)
_NUMBER = re.compile(r"([0-9]+)")
_MIN_SEQUENCE_LENGTH = 3
_MAX_UNRELATED_FRACTION = 0.25
_MIN_GRID_FILL_FRACTION = 0.75
_MAX_MISSING_COUNT = 10_000

type Template = tuple[str, ...]  # the text around the numbers of a path


def find_unrelated_files(paths: list[Path]) -> list[Path]:
    """Return the few `paths`, such as dark.tif, that lie beside a numbered sequence."""
    groups = _group_by_template(paths)
    sequences = {key for key, group in groups.items() if len(group) >= _MIN_SEQUENCE_LENGTH}
    # Some programs leave the first frame unnumbered: image.tif, image (2).tif, image (3).tif.
    first_stems = {template[1].rstrip(" _-(") for template in sequences}
    unrelated = [
        path
        for template, group in groups.items()
        for path in group
        if template not in sequences and path.stem.lower() not in first_stems
    ]
    return unrelated if len(unrelated) <= _MAX_UNRELATED_FRACTION * len(paths) else []


def find_missing_files(paths: list[Path], *, warn: bool = True) -> list[Path]:
    """Return the names that are absent from the numbered sequences among `paths`.

    A constant stride, as in f0, f10, f20, is no gap. With `warn`, irregular numbers are logged.
    """
    groups = _group_by_template(paths).values()
    sequences = (group for group in groups if len(group) >= _MIN_SEQUENCE_LENGTH)
    return [path for sequence in sequences for path in _find_gaps(sequence, warn)]


def _group_by_template(paths: list[Path]) -> dict[Template, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        text = _NUMBER.split(path.stem.lower())[::2]
        groups[str(path.parent), *text, path.suffix.lower()].append(path)
    return groups


def _find_gaps(paths: list[Path], warn: bool) -> list[Path]:
    rows = sorted((tuple(map(int, _NUMBER.findall(path.stem))), path) for path in paths)
    by_numbers = dict(rows)
    columns = [sorted(set(column)) for column in zip(*by_numbers, strict=True)]
    ranges = [_find_range(column) for column in columns]
    # One counter, perhaps beside timestamps: f_001_1520.tif.
    for field, (column, expected) in reversed(list(enumerate(zip(columns, ranges, strict=True)))):
        if len(column) == len(by_numbers) and expected:
            _check_missing_count(len(expected) - len(column), paths)
            return [
                _replace_numbers(path, {field: number})
                for (numbers, path), (next_numbers, _) in pairwise(rows)
                if not _is_clock_rollover(numbers[field], next_numbers[field], expected.step)
                for number in range(numbers[field], next_numbers[field], expected.step)[1:]
            ]
    # Nested counters: state_3_step_0.tif.
    axes = [expected or column for expected, column in zip(ranges, columns, strict=True)]
    varying_count = sum(len(column) > 1 for column in columns)
    if varying_count > 1 and len(paths) >= _MIN_GRID_FILL_FRACTION * math.prod(map(len, axes)):
        inside = (numbers for numbers in product(*axes) if rows[0][0] < numbers < rows[-1][0])
        absent = (numbers for numbers in inside if numbers not in by_numbers)
        return [_replace_numbers(paths[0], dict(enumerate(numbers))) for numbers in absent]
    if warn and varying_count == 1:
        _LOGGER.warning(
            "the numbers of %s to %s have no constant step; the files are read as consecutive",
            paths[0],
            paths[-1].name,
        )
    return []


def _find_range(numbers: list[int]) -> range | None:
    """Return the range that the sorted `numbers` fill, if at least half of their steps agree."""
    steps = [second - first for first, second in pairwise(numbers)] or [1]
    stride = min(steps)
    if any(step % stride for step in steps) or 2 * steps.count(stride) < len(steps):
        return None
    return range(numbers[0], numbers[-1] + 1, stride)


def _is_clock_rollover(number: int, next_number: int, stride: int) -> bool:
    """Whether the numbers are times of day on both sides of a full minute: 120059, 120100."""
    return (
        number > 10_000
        and number % 100 + stride >= 60 > number % 100
        and (next_number % 100 == (number % 100 + stride) % 60)
    )


def _check_missing_count(missing_count: int, paths: list[Path]) -> None:
    if missing_count > max(_MAX_MISSING_COUNT, len(paths)):
        raise AmbiguousInputError(
            f"{missing_count:,} numbers are missing between {paths[0]} and {paths[-1].name}; "
            "if these files are one sequence, list them explicitly"
        )


def _replace_numbers(path: Path, numbers: dict[int, int]) -> Path:
    """Return `path` with the numeric fields at the keys of `numbers` replaced by its values."""
    parts = _NUMBER.split(path.stem)
    for field, number in numbers.items():
        parts[2 * field + 1] = f"{number:0{len(parts[2 * field + 1])}}"
    return path.with_stem("".join(parts))
