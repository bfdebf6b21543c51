"""The public functions that inspect one part."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from unspeckle.core.exceptions import InputError, NotInspectableError
from unspeckle.core.optics import PixelSize, Shear
from unspeckle.core.units import parse_length
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.mosaic import combine_directions, combine_views
from unspeckle.inspection.verdict import Inspection, Verdict
from unspeckle.workflows.inspection.inputs import load_part_fields
from unspeckle.workflows.inspection.inspector import Inspector
from unspeckle.workflows.inspection.options import MaskSource, PartData, load_options
from unspeckle.workflows.inspection.series import inspect_series_directions, is_series

type Offset = tuple[float, float] | str


def inspect_part(data: PartData, after: PartData | None = None, **settings: Any) -> Inspection:
    """Find the defects in one part, and give the verdict `pass`, `fail` or `inconclusive`.

    Args:
        data: What `measure` takes as `before`: wrapped radians or a complex field as
            [rows, columns], frames as [frames, rows, columns], or a hologram. Or a result of
            `measure`, whose pixel size and shear apply. Or the files of any of those. With the
            setting `series` or `frames_per_state`, a series as for `inspect_series`. With two
            shears, a list of one recording for each.
        after: The second state, in the same form.
        **settings: `setup` and the keys of `Settings`, such as `pixel_size` and `shear` in metres
            on the part, and these. `mask`: [rows, columns], True on the part, or a mask file.
            `acceptance_size`, `acceptance_area`: the largest acceptable length in metres and area
            in square metres, or text such as "10 mm". Without either, any indication fails the
            part. `acceptance_spacing`: the gap in metres up to which two indications count as one.
            `minimum_coverage`: the fraction of the part that must be inspected; 0.9 by default.
            `reference_part`: a phase map or result of a sound part of the same design, whose
            features are suppressed. `period`, `variable`, `channel`: how files are read.

    Returns:
        The `verdict`, the `indications` and the `coverage`, with the maps that show them.
    """
    return combine_directions(_inspect_view(data, after, Inspector(load_options(**settings))))


def find_defects(phase: PartData, **options: Any) -> list[Indication]:
    """Return the indications of `inspect_part`, the most significant first; none if it is sound.

    Args:
        phase: Wrapped radians or a complex field, [rows, columns]; or other `data` of
            `inspect_part`.
        **options: Its `settings`, such as `mask`, `pixel_size`, `shear` and `model`.

    Raises:
        NotInspectableError: If there is no indication, and the verdict is inconclusive.
    """
    inspection = inspect_part(phase, **options)
    if inspection.verdict == Verdict.INCONCLUSIVE and not inspection.indications:
        reasons = "; ".join(inspection.reasons.values())
        raise NotInspectableError(f"the map is not inspectable: {reasons}")
    return inspection.indications


def inspect_series(source: PartData, **settings: Any) -> Inspection:
    """Inspect one part through a loading or cooling series, and track each defect.

    Args:
        source: Phase maps, phase-stepped frames or holograms, as for `measure_series`: files, or
            an array of [frames, rows, columns].
        **settings: As for `inspect_part`, with `series` and `frames_per_state`.

    Returns:
        One result. Each of its `findings` has a `track`, and is sized at its clearest frame.
    """
    inspector = Inspector(load_options(**settings))
    return combine_directions(inspect_series_directions(source, inspector))


def inspect_views(
    views: Sequence[PartData],
    *,
    shears: Sequence[Shear | str] | None = None,
    offsets: Sequence[Offset] | None = None,
    masks: Sequence[MaskSource] | None = None,
    reference_parts: Sequence[PartData | None] | None = None,
    **settings: Any,
) -> Inspection:
    """Give one verdict for several views of a part: shear directions, overlapping tiles, or both.

    Args:
        views: The `data` of `inspect_part` for each view. A view of two states is a tuple.
        shears: For each view, (x, y) in metres on the part. Default: a result's own, or `shear`.
        offsets: For each view, the position of its first pixel on the part as (x, y) in metres.
            Default: all the views show one area.
        masks: For each view, in place of the setting `mask`.
        reference_parts: For each view, in place of the setting `reference_part`.
        **settings: As for `inspect_part`. They apply to every view.

    Returns:
        One result in the coordinates of `offsets`, with one map for each shear direction.
    """
    if isinstance(views, str) or len(views) == 0:
        raise InputError(f"views must be a list of one or more views, got {views!r}")
    lists = {"shear": shears, "offset": offsets, "mask": masks, "reference_part": reference_parts}
    per_view = {name: values for name, values in lists.items() if values is not None}
    for name, values in per_view.items():
        if len(values) != len(views):
            raise InputError(f"give one {name} for each of {len(views)} views, got {len(values)}")
    positions = [_parse_offset(offset) for offset in per_view.pop("offset", [(0, 0)] * len(views))]
    inspections = {}
    inspection_positions = []
    for index, view in enumerate(views):
        own_settings: dict[str, Any] = {key: values[index] for key, values in per_view.items()}
        results = _inspect_view(view, None, Inspector(load_options(**settings | own_settings)))
        name = f"view {index + 1}" + (f" ({view})" if isinstance(view, str | os.PathLike) else "")
        for direction, result in enumerate(results, 1):
            inspections[name + (f", direction {direction}" if len(results) > 1 else "")] = result
            inspection_positions.append(positions[index])
    if offsets is None and len({_get_shape(each) for each in inspections.values()}) > 1:
        raise InputError("the views differ in shape, so they need offsets; pass --offset for each")
    pixel_size = next(iter(inspections.values())).pixel_size
    pixel_offsets = [_convert_to_pixels(each, pixel_size) for each in inspection_positions]
    return combine_views(inspections, pixel_offsets)


def _inspect_view(data: PartData, after: PartData | None, inspector: Inspector) -> list[Inspection]:
    """Return one result for each direction."""
    if after is None and is_series(data, inspector.options):
        return inspect_series_directions(data, inspector)
    return inspector.inspect_directions(load_part_fields(data, after, inspector.options))


def _get_shape(inspection: Inspection) -> tuple[int, ...]:
    return next(iter(inspection.maps.values())).shape


def _parse_offset(offset: object) -> tuple[float, float]:
    lengths = np.asarray(parse_length(offset, "offset"), float)
    if lengths.shape != (2,) or not np.isfinite(lengths).all():
        raise InputError(f'offset must be x and y on the part, such as "120, 0 mm"; got {offset!r}')
    x, y = lengths.tolist()
    return x, y


def _convert_to_pixels(
    position: tuple[float, float], pixel_size: PixelSize | None
) -> tuple[float, float]:
    """Convert (x, y) in metres to (row, column)."""
    if not any(position):
        return 0.0, 0.0
    if pixel_size is None:
        raise InputError("offsets require pixel_size; pass --pixel-size, such as 0.2mm")
    return position[1] / pixel_size[0], position[0] / pixel_size[1]
