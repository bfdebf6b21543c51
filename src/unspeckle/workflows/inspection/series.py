"""The frames of a loading or cooling series, inspected one at a time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from unspeckle.core.arrays import NumericArray
from unspeckle.core.exceptions import UnspeckleError
from unspeckle.inspection.tracking import combine_frames
from unspeckle.inspection.verdict import Inspection
from unspeckle.io.frames import list_frame_files
from unspeckle.workflows.chain import MeasuredField
from unspeckle.workflows.inspection.inputs import build_part_field, count_maps, is_file_source
from unspeckle.workflows.inspection.inspector import Inspector
from unspeckle.workflows.inspection.options import InspectionOptions, PartData

if TYPE_CHECKING:
    from unspeckle.workflows.series.sources import SeriesSource
    from unspeckle.workflows.series.states import SeriesPlan


def is_series(data: PartData, options: InspectionOptions) -> bool:
    """Return whether `data` is several states that `options` declare to be one series.

    A stack of phase maps in memory needs no declaration, since it is passed as one part.
    """
    is_declared = bool(options.settings.series or options.settings.frames_per_state)
    if is_file_source(data):
        if not is_declared:
            return False
        paths = list_frame_files(data, exclude=options.mask_path)
        return len(paths) > 1 or count_maps(paths[0], options.reading["variable"]) > 1
    if getattr(data, "ndim", 0) != 3:
        return False
    if options.settings.direction_count > 1:
        return is_declared
    last_frame = np.asarray(cast(NumericArray, data)[-1])
    # Intensities are real and not negative.
    is_phase = last_frame.dtype.kind == "c" or (
        last_frame.dtype.kind == "f" and np.mean(last_frame < -0.5) > 0.01
    )
    return is_declared or bool(is_phase and options.settings.input in (None, "phase"))


def inspect_series_directions(source: PartData, inspector: Inspector) -> list[Inspection]:
    """Return one result for each direction of the set-up, with each defect tracked.

    Args:
        source: As for `measure_series`.
        inspector: Holds the options.
    """
    # The series package imports Dask, which one map does not need.
    from unspeckle.workflows.series.states import plan_series

    options = inspector.options
    if isinstance(source, list | tuple) and not is_file_source(source):
        source = np.asarray(source)
    plan = plan_series(
        cast("SeriesSource", source),
        options.settings,
        mask=options.mask,
        channel=options.channel,
        **options.reading,
    )
    return [
        combine_frames(_inspect_frames(plan, direction, inspector))
        for direction in range(len(plan.readers))
    ]


def _inspect_frames(
    plan: SeriesPlan, direction: int, inspector: Inspector
) -> Iterator[tuple[int, Inspection | str]]:
    """Yield each state's index, with its inspection or the reason why it cannot be read."""
    attributes = plan.attributes | {"series": "first" if plan.mode == "consecutive" else plan.mode}
    for index, field in plan.iterate_fields(direction):
        if isinstance(field, UnspeckleError):
            yield index, str(field)
        else:
            measured = MeasuredField(field, plan.mask, plan.pixel_size, attributes)
            part = build_part_field(measured, plan.settings, direction)
            yield index, inspector.inspect_field(part, direction, len(plan.readers))
