"""Several views of one part as one inspection: overlapping tiles, and shear directions.

Each view has its own global deformation and phase offset, so the views are inspected separately
and their results are combined. No detector ever sees a seam.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import check_size
from unspeckle.inspection.detection import InconclusiveReason
from unspeckle.inspection.maps import OUTSIDE_PART, PHASE_MAP_NAMES, InspectionMaps
from unspeckle.inspection.polygons import (
    build_polygon,
    contains_indication,
    group_polygons,
    replace_outline,
    translate_indication,
    unite_outlines,
)
from unspeckle.inspection.verdict import Finding, Inspection

# A view shows a defect in full at this many pixels, and half the shear, from its edge.
EDGE_MARGIN = 4


class _View(NamedTuple):
    """An inspection of one map in the coordinates of the part."""

    name: str
    direction: str  # the title of its shear direction
    maps: InspectionMaps
    findings: list[Finding]
    edge_margin: float  # in pixels
    is_conclusive: bool


def combine_views(
    inspections: Mapping[str, Inspection], offsets: Sequence[tuple[float, float]]
) -> Inspection:
    """Combine the inspections of several views of one part.

    Args:
        inspections: One for each view, by name. They have one pixel size and the same criteria.
        offsets: The position of each view's first pixel on the part, as (row, column) in pixels.
    """
    first = next(iter(inspections.values()))
    for name, inspection in inspections.items():
        if not np.allclose(inspection.pixel_size or 0, first.pixel_size or 0, rtol=1e-3, atol=0):
            raise InputError(
                f"the views must have one pixel_size, got {first.pixel_size} m and, for {name}, "
                f"{inspection.pixel_size} m"
            )
    views = [
        _position_view(name, inspection, offset, offsets.count(offset) > 1)
        for (name, inspection), offset in zip(inspections.items(), offsets, strict=True)
    ]
    directions: dict[str, list[_View]] = defaultdict(list)
    for view in views:
        directions[view.direction].append(view)
    mosaics = {
        title: _stitch_maps([view.maps for view in tiles]) for title, tiles in directions.items()
    }
    members = [(view, finding) for view in views for finding in view.findings]
    groups = group_polygons([build_polygon(finding.indication) for _, finding in members])
    findings = []
    notes = [f"{name}: {note}" for name, each in inspections.items() for note in each.notes]
    for group in ([members[index] for index in indices] for indices in groups):
        view, finding = group[0]
        if len(group) == 1 and (other := _find_refuting_view(finding, view, views)):
            notes.append(
                f"{view.name} has an indication at its edge, at row {finding.indication.row:.0f} "
                f"and column {finding.indication.column:.0f}. It is not reported, because "
                f"{other.name} shows all of that area to be sound."
            )
        else:
            findings.append(_merge_findings(group, mosaics, first))
    return replace(
        first,
        findings=tuple(sorted(findings, key=lambda finding: -finding.indication.significance)),
        maps=mosaics,
        shear=first.shear if len(mosaics) == 1 else None,
        doubts=_collect_doubts(inspections),
        detection_limits=_find_worst_limits(inspections.values()),
        notes=tuple(notes),
    )


def combine_directions(inspections: Sequence[Inspection]) -> Inspection:
    """Combine `inspections`, which are one or more shear directions of one view."""
    if len(inspections) == 1:
        return inspections[0]
    named = {f"direction {index + 1}": each for index, each in enumerate(inspections)}
    return combine_views(named, [(0, 0)] * len(named))


def _position_view(
    name: str, inspection: Inspection, offset: tuple[float, float], shares_offset: bool
) -> _View:
    (maps,) = inspection.maps.values()
    findings = []
    for finding in inspection.findings:
        moved = translate_indication(finding.indication, offset, inspection.pixel_size)
        row, column = np.add(finding.detail.origin, offset).tolist()
        detail = replace(finding.detail, origin=(row, column))
        findings.append(replace(finding, indication=moved, detected=moved, detail=detail))
    margin: float = EDGE_MARGIN
    # Views of one area with an unknown shear are taken for different directions.
    direction = name if shares_offset else ""
    if inspection.shear is not None and inspection.pixel_size is not None:
        margin += float(np.hypot(*inspection.shear)) / min(inspection.pixel_size) / 2
        direction = "Shear {:.3g}, {:.3g} mm".format(*(1e3 * np.array(inspection.shear)))
    return _View(
        name, direction, replace(maps, origin=offset), findings, margin, not inspection.reasons
    )


def _stitch_maps(tiles: list[InspectionMaps]) -> InspectionMaps:
    """Take each pixel from the tile in which it is farthest from an uninspected one."""
    if len(tiles) == 1:
        return tiles[0]
    origin = np.min([tile.origin for tile in tiles], axis=0)
    corners = np.rint([tile.origin - origin for tile in tiles]).astype(int)
    shape = tuple((corners + [tile.shape for tile in tiles]).max(0).tolist())
    check_size(shape, "the map that the offsets span")
    arrays = {name: np.full(shape, np.nan, np.float32) for name in PHASE_MAP_NAMES}
    status = np.full(shape, OUTSIDE_PART, np.uint8)
    best_priority = np.zeros(shape, np.int32)
    for tile, (top, left) in zip(tiles, corners, strict=True):
        window = np.s_[top : top + tile.shape[0], left : left + tile.shape[1]]
        depth = ndimage.distance_transform_cdt(np.pad(tile.inspected, 1))[1:-1, 1:-1]
        priority = depth + (tile.status != OUTSIDE_PART)
        is_better = priority > best_priority[window]
        np.copyto(best_priority[window], priority, where=is_better)
        np.copyto(status[window], tile.status, where=is_better)
        for name, values in arrays.items():
            np.copyto(values[window], getattr(tile, name), where=is_better)
    return InspectionMaps(**arrays, status=status, origin=(origin[0], origin[1]), step=1)


def _find_refuting_view(finding: Finding, view: _View, views: list[_View]) -> _View | None:
    """Return a view with the same shear that shows all of a truncated indication as sound."""
    if not finding.indication.is_truncated:
        return None
    for other in views:
        if (
            other.direction == view.direction
            and other.maps.origin != view.maps.origin
            and other.is_conclusive
            and not other.maps.reaches_edge(finding.indication, other.edge_margin)
        ):
            return other
    return None


def _merge_findings(
    group: list[tuple[_View, Finding]], mosaics: Mapping[str, InspectionMaps], first: Inspection
) -> Finding:
    """Return the longest complete finding if it contains the others, and else their union."""
    view, primary = min(
        group, key=lambda member: (member[1].indication.is_truncated, -member[1].indication.size)
    )
    indications = [finding.indication for _, finding in group]
    merged = replace(
        primary.indication, significance=max(each.significance for each in indications)
    )
    detail = primary.detail
    if not all(contains_indication(merged, each) for each in indications):
        merged = replace(merged, size_sigma=max(each.size_sigma for each in indications))
        merged = replace_outline(merged, unite_outlines(indications), first.pixel_size)
        mosaic = mosaics[view.direction]
        is_cut_once = len({member.maps.origin for member, _ in group}) == 1
        is_truncated = any(each.is_truncated for each in indications) and (
            is_cut_once or mosaic.reaches_edge(merged, view.edge_margin)
        )
        merged = replace(merged, is_truncated=is_truncated)
        detail = mosaic.crop_detail(merged)
    names = dict.fromkeys([view.name, *(member.name for member, _ in group)])
    source = ", ".join(names) + (f"; {primary.source}" if primary.source else "")
    return replace(primary, indication=merged, detected=merged, detail=detail, source=source)


def _collect_doubts(inspections: Mapping[str, Inspection]) -> dict[InconclusiveReason, str]:
    messages: dict[InconclusiveReason, list[str]] = defaultdict(list)
    for name, inspection in inspections.items():
        for reason, message in inspection.doubts.items():
            messages[reason].append(f"{name}: {message}")
    return {reason: "; ".join(texts) for reason, texts in messages.items()}


def _find_worst_limits(inspections: Iterable[Inspection]) -> dict[float, float]:
    """Return the highest detection limit for each diameter that all the views have."""
    tables = [inspection.detection_limits for inspection in inspections]
    return {
        diameter: max(table[diameter] for table in tables)
        for diameter in tables[0]
        if all(diameter in table for table in tables)
    }
