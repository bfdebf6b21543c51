"""The parts that a list of files holds, inspected one at a time."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from unspeckle.core.exceptions import FileError, InputError, UnspeckleError
from unspeckle.inspection.verdict import Inspection
from unspeckle.io.formats import list_companion_files
from unspeckle.io.frames import list_frame_files
from unspeckle.io.reading import open_maps
from unspeckle.io.results import is_result_file
from unspeckle.workflows.chain import build_provenance
from unspeckle.workflows.inspection.inputs import convert_reading, count_maps, load_part_fields
from unspeckle.workflows.inspection.inspector import Inspector
from unspeckle.workflows.inspection.options import Files, InspectionOptions, load_options
from unspeckle.workflows.inspection.part import Offset, inspect_part, inspect_series, inspect_views
from unspeckle.workflows.inspection.series import is_series

MAX_PART_COUNT = 10_000
# The settings that may have a value for each view, and the parameter of `inspect_views` for each.
_PER_VIEW_NAMES = {"shear": "shears", "mask": "masks", "reference_part": "reference_parts"}
_logger = logging.getLogger(__name__)

type Outcome = Inspection | UnspeckleError


class PartName(NamedTuple):
    """The name of a part's input, and the serial number that it has unless one is given."""

    name: str
    serial_number: str


@dataclass(frozen=True)
class Batch:
    """The parts to inspect. Only the headers of their files have been read.

    Attributes:
        names: One for each part.
        input_paths: Every file that the inspection reads.
        iterate_outcomes: Yields each part's inspection, or the error that its input caused.
    """

    names: list[PartName]
    input_paths: list[Path]
    iterate_outcomes: Callable[[], Iterator[Outcome]]


def plan_batch(
    source: Files,
    *,
    after: Files | None = None,
    same_part: bool = False,
    offsets: Sequence[Offset] | None = None,
    **settings: Any,
) -> Batch:
    """Validate the settings, and decide which parts `source` holds. See `inspect_batch`."""
    per_view = {}
    for singular, plural in _PER_VIEW_NAMES.items():
        values = settings.pop(plural, None)
        if values is not None and len(values) == 1:
            settings[singular] = values[0]
        elif values is not None:
            per_view[plural] = values
    options = load_options(**settings)
    paths = list_frame_files(source, exclude=options.mask_path)
    view_inputs = [*per_view.get("masks", ()), *per_view.get("reference_parts", ())]
    input_paths = [
        *(file for path in paths for file in (path, *list_companion_files(path))),
        *(list_frame_files(after) if after else ()),
        *options.input_paths,
        *(Path(each) for each in view_inputs if isinstance(each, str | os.PathLike)),
    ]
    inspect_whole: Callable[[], Inspection]
    if same_part or offsets is not None or per_view:
        if after:
            raise InputError("a view is one phase map or result; run `measure` on its states first")
        inspect_whole = partial(inspect_views, paths, offsets=offsets, **per_view, **settings)
    elif not after and is_series(paths, options):
        inspect_whole = partial(inspect_series, source, **settings)
    elif after or _is_one_recording(paths, options):
        inspect_whole = partial(inspect_part, source, after, **settings)
    else:
        counts = [_count_maps(path, options) for path in paths]
        if len(paths) == 1 and counts[0] > 1:
            _logger.warning(
                "the %d maps of %s are inspected as separate parts; if they are one loading or "
                "cooling series, pass --series totals",
                counts[0],
                paths[0],
            )
        names = _name_maps(paths, counts)
        return Batch(names, input_paths, partial(_inspect_maps, paths, counts, options))
    name = paths[0].name + (f" to {paths[-1].name}" if len(paths) > 1 else "")
    return Batch([PartName(name, paths[0].stem)], input_paths, lambda: iter([inspect_whole()]))


def _is_one_recording(paths: list[Path], options: InspectionOptions) -> bool:
    """Return whether `paths` are stepped correlation fringes, or the maps of two shears."""
    settings = options.map_settings
    if is_result_file(paths[0]):
        return False
    return settings.steps is not None or settings.direction_count > 1


def _count_maps(path: Path, options: InspectionOptions) -> int:
    try:
        return count_maps(path, options.reading["variable"])
    except UnspeckleError, OSError:
        return 1  # the error is raised again, and reported, when the file is read


def _name_maps(paths: list[Path], counts: list[int]) -> list[PartName]:
    if sum(counts) > MAX_PART_COUNT:
        raise InputError(
            f"{sum(counts):,} maps are past the limit of {MAX_PART_COUNT:,} reports in one run"
        )
    # Files of different directories can have one name.
    are_unique = len({path.name for path in paths}) == len(paths)
    names = []
    for path, count in zip(paths, counts, strict=True):
        shown = Path(path.name) if are_unique else path
        for index in range(count):
            suffix = f", frame {index}" if count > 1 else ""
            stem = os.fspath(shown.with_suffix(""))
            names.append(PartName(f"{shown}{suffix}", f"{stem}{suffix}"))
    return names


def _inspect_maps(
    paths: list[Path], counts: list[int], options: InspectionOptions
) -> Iterator[Outcome]:
    inspector = Inspector(options)
    # A bad model or reference part is an error of the whole run, not of each map.
    build_provenance(options.map_settings)
    inspector.load_reference()
    for path, count in zip(paths, counts, strict=True):
        if count > 1:
            yield from _inspect_stack(path, count, inspector)
            continue
        try:
            yield inspector.inspect_part(load_part_fields(path, None, options))
        except (UnspeckleError, OSError) as error:
            yield _convert_error(error, path)


def _inspect_stack(path: Path, count: int, inspector: Inspector) -> Iterator[Outcome]:
    """Open the stack once: opening it for each map would decode a compressed one each time."""
    options = inspector.options
    done_count = 0
    try:
        with open_maps(path, mask=options.mask, role="raw_phase", **options.reading) as maps:
            for index in range(count):
                done_count += 1
                try:
                    yield inspector.inspect_part(convert_reading(maps.read_map(index), options))
                except (UnspeckleError, OSError) as error:
                    yield _convert_error(error, path)
    except (UnspeckleError, OSError) as error:
        yield from [_convert_error(error, path)] * (count - done_count)


def _convert_error(error: UnspeckleError | OSError, path: Path) -> UnspeckleError:
    if isinstance(error, UnspeckleError):
        return error
    return FileError(f"{error.filename or path}: {error.strerror or error}")
