"""Camera frames from files, directories and patterns, as they were recorded."""

import glob
import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from natsort import natsorted, ns

from unspeckle.core.exceptions import AmbiguousInputError, InputError, PathNotFoundError
from unspeckle.io.formats import is_zarr, list_companion_files, open_stack, split_variable
from unspeckle.io.formats.text_table import count_numeric_columns
from unspeckle.io.numbering import find_missing_files, find_unrelated_files
from unspeckle.io.registry import DirectoryRank, list_readers
from unspeckle.io.stack import Frame, Metadata, Pixels, check_fits_in_memory

type FrameSource = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_LOGGER = logging.getLogger(__name__)
# Notes and logs have these extensions too.
_GENERIC_RANKS = {"": DirectoryRank.NO_EXTENSION} | dict.fromkeys(
    (".txt", ".dat", ".asc"), DirectoryRank.PLAIN_TEXT
)
_TEXT_RANKS = (DirectoryRank.TABLE, DirectoryRank.PLAIN_TEXT)
_MIN_MAP_COLUMN_COUNT = 16  # a narrower table beside images is a log, not a map


class Recording(NamedTuple):
    """Camera `frames` of shape [frames, rows, columns], and the `metadata` of their files."""

    frames: Pixels
    metadata: Metadata


def read_frames(
    source: FrameSource, *, variable: str | None = None, channel: str | None = None
) -> Pixels:
    """Read camera frames or holograms in their own dtype and unit.

    Args:
        source: A file, which may hold a stack; a directory or a pattern such as "before_*.png",
            whose files are read in natural order; or a list of those.
        variable: The array to read from a file that holds several.
        channel: "red", "green" or "blue", for colour frames. Default: the one that the laser lit.

    Returns:
        An array of shape [frames, rows, columns]. If any pixel is transparent or a fill value, it
        is a float array with NaN there.
    """
    return read_recording(source, variable=variable, channel=channel).frames


def read_recording(
    source: FrameSource,
    *,
    variable: str | None = None,
    channel: str | None = None,
    exclude: Path | None = None,
) -> Recording:
    """Read frames with their metadata.

    The arguments are those of `read_frames` and `list_sequence_files`.
    """
    paths = list_sequence_files(source, exclude)
    frames: list[Pixels] = []
    paths_by_format: dict[str, Path] = {}
    file_metadata = []
    for path in paths:
        with open_stack(path, variable, "frames", channel) as stack:
            check_fits_in_memory((max(len(frames) + stack.frame_count, len(paths)), *stack.shape))
            for frame in map(stack.read_frame, range(stack.frame_count)):
                paths_by_format.setdefault(get_frame_format(frame), path)
                if len(paths_by_format) > 1:
                    descriptions = (f"{x} is {name}" for name, x in paths_by_format.items())
                    raise InputError(", but ".join(descriptions))
                frames.append(fill_invalid_pixels(frame))
            file_metadata.append(stack.metadata)
    return Recording(np.stack(frames), _merge_metadata(file_metadata))


def _merge_metadata(items: list[Metadata]) -> Metadata:
    channels = {item.channel for item in items if item.channel}
    if len(channels) > 1:
        raise AmbiguousInputError(
            f"the frames are lit in different channels ({', '.join(sorted(channels))}); "
            "choose one with --channel (channel=)"
        )
    first = items[0]
    return replace(
        first,
        pixel_size=first.pixel_size if len({x.pixel_size for x in items}) == 1 else None,
        frame_rate=first.frame_rate if len({x.frame_rate for x in items}) == 1 else None,
        time=first.time if len(items) == 1 else None,
        lossy_compression=next(filter(None, (x.lossy_compression for x in items)), None),
        channel=next(iter(channels), None),
    )


def get_frame_format(frame: Frame) -> str:
    """Describe the shape and dtype of `frame`, which all frames of one recording must share."""
    dtype = frame.values.dtype
    return f"{frame.values.shape} of {'floats' if dtype.kind == 'f' else dtype}"


def fill_invalid_pixels(frame: Frame) -> Pixels:
    """Return the values of `frame`, as floats with NaN if any pixel is marked as invalid."""
    if frame.valid is None or frame.valid.all():
        return frame.values
    values = frame.values.astype(np.promote_types(frame.values.dtype, np.float32))
    return np.where(frame.valid, values, np.nan)


def is_single_file(source: str | os.PathLike[str]) -> bool:
    """Whether `source` is one existing file or Zarr store, and not a directory or a pattern."""
    path = split_variable(Path(source))[0]
    return path.is_file() or is_zarr(path)


def list_frame_files(source: FrameSource, exclude: Path | None = None) -> list[Path]:
    """List files of unrelated maps in natural order, and log a warning for each that is skipped.

    Args:
        source: A file, a directory, a pattern, or a list of those.
        exclude: A file that is not data, such as a mask, and may lie among the others.
    """
    return _list_files(source, exclude, is_sequence=False)


def list_sequence_files(source: FrameSource, exclude: Path | None = None) -> list[Path]:
    """List the files of one sequence of frames. The arguments are those of `list_frame_files`.

    A gap in the numbers of a directory or a pattern is returned as paths that do not exist, so that
    later frames keep their index. Files that are listed explicitly are returned as they are.
    """
    paths = _list_files(source, exclude, is_sequence=True)
    if not isinstance(source, str | os.PathLike):
        # A shell expands a pattern to such a list, and its gaps are then not intended.
        with suppress(AmbiguousInputError):
            if missing := find_missing_files(paths):
                _LOGGER.warning(
                    "the listed files skip %s, and are read as consecutive frames",
                    missing[0].name + (f" and {len(missing) - 1} more" if missing[1:] else ""),
                )
    return paths


def _list_files(source: FrameSource, exclude: Path | None, *, is_sequence: bool) -> list[Path]:
    parts = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not parts:
        raise InputError("name at least one FILE")
    paths = []
    for path in map(Path, parts):
        if not is_single_file(path):
            paths += _expand_source(path, exclude, is_sequence=is_sequence)
        elif len(parts) == 1 or not _is_same_file(path, exclude):
            paths.append(path)
    return paths


def _is_same_file(path: Path, other: Path | None) -> bool:
    return other is not None and path.name == other.name and path.resolve() == other.resolve()


def _expand_source(source: Path, exclude: Path | None, *, is_sequence: bool) -> list[Path]:
    """List the files of a directory or a pattern."""
    if source.is_dir():
        present = [x for x in source.iterdir() if not x.name.startswith(".") and x.is_file()]
    else:
        # Path.glob does not accept an absolute pattern.
        present = [Path(x) for x in glob.glob(str(source)) if is_single_file(x)]  # noqa: PTH207
    present = _sort_naturally(path for path in present if not _is_same_file(path, exclude))
    selected = _select_data_files(present, is_sequence=is_sequence) if source.is_dir() else present
    if not selected:
        raise PathNotFoundError(f"{source}: No such file, directory of frames or matching pattern")
    if is_sequence:
        unrelated = set(find_unrelated_files(selected))
        selected = [path for path in selected if path not in unrelated]
    _log_skipped_files(source, present, selected)
    missing = find_missing_files(selected) if is_sequence else []
    return _sort_naturally([*selected, *missing]) if missing else selected


def _sort_naturally(paths: Iterable[Path]) -> list[Path]:
    return natsorted(paths, alg=ns.PATH | ns.IGNORECASE)


def _select_data_files(paths: list[Path], *, is_sequence: bool) -> list[Path]:
    """Select the data among the files of a directory, which may also hold previews and notes."""
    ranks = _GENERIC_RANKS | {
        suffix: reader.directory_rank for _, reader in list_readers() for suffix in reader.suffixes
    }
    groups = defaultdict(list)
    for path in paths:
        if rank := ranks.get(path.suffix.lower()):
            groups[rank].append(path)
    if not groups:
        return []
    preferred = groups.pop(min(groups))
    # A table with the name of an image is another export of the same map.
    stems = {path.stem for path in preferred}
    tables = [
        path
        for rank in _TEXT_RANKS
        for path in groups[rank]
        if path.stem not in stems and count_numeric_columns(path) >= _MIN_MAP_COLUMN_COUNT
    ]
    if not is_sequence:
        return _sort_naturally([*preferred, *tables])
    # A sequence has one format. Two files of a lower rank are more likely previews than frames.
    largest = max(tables, groups[DirectoryRank.LOSSY], key=len)
    return largest if len(largest) > max(len(preferred), 2) else preferred


def _log_skipped_files(source: Path, present: list[Path], selected: list[Path]) -> None:
    skipped = set(present) - set(selected)
    skipped_stems = {path.stem for path in skipped}
    for path in selected:
        if path.stem in skipped_stems:
            skipped -= set(list_companion_files(path))
    if skipped:
        names = ", ".join(path.name for path in present if path in skipped)
        _LOGGER.warning("skipped in %s: %s; list a file explicitly to read it", source, names)
