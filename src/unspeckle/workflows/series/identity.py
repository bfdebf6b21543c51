"""The identity of a run's inputs and settings: the same on every worker, and on a resume."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from unspeckle.io.formats import list_companion_files
from unspeckle.workflows.settings import Settings, load_settings


def load_absolute_settings(
    setup: Settings | str | os.PathLike[str] | None, overrides: Mapping[str, object]
) -> Settings:
    """Call `load_settings`, and make its paths independent of the working directory."""
    settings = load_settings(setup, **overrides)
    paths = {name: value.absolute() for name, value in settings if isinstance(value, Path)}
    return load_settings(settings, **paths)


def compute_digest(*parts: object) -> str:
    """Hash the content of each array and the `repr` of each other value in `parts`."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(np.ascontiguousarray(np.ma.getdata(part)).view(np.uint8))
            digest.update(np.ma.getmask(part).tobytes())
        else:
            digest.update(repr(part).encode(errors="backslashreplace"))
    return digest.hexdigest()


def compute_file_digest(*paths: Path) -> str:
    """Hash the names, sizes and modification times of the files that hold the data of `paths`."""
    return compute_digest(*((path, _list_file_versions(path)) for path in paths))


def _list_file_versions(path: Path) -> list[tuple[int, int]]:
    try:
        statuses = map(Path.stat, sorted(list_companion_files(path)))
        return [(status.st_size, status.st_mtime_ns) for status in statuses]
    except FileNotFoundError:  # a gap in the frame numbers, or an input that was deleted
        return []
