"""An operator's changes to an inspection. Each function returns a new one that records it."""

from dataclasses import replace
from datetime import datetime
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.exceptions import InputError
from unspeckle.inspection.detection import ExclusionReason
from unspeckle.inspection.indications import Indication, create_indication
from unspeckle.inspection.maps import InspectionMaps
from unspeckle.inspection.polygons import rasterize_outline, replace_outline, translate_indication
from unspeckle.inspection.verdict import Finding, Inspection, OperatorChange, ReviewAction


def accept_indication(inspection: Inspection, index: int, comment: str = "") -> Inspection:
    """Confirm an indication as a defect. The acceptance criteria still apply to it.

    Args:
        inspection: The result to change.
        index: Into `inspection.findings`.
        comment: Text for the report.
    """
    finding = replace(inspection.findings[index], review=ReviewAction.ACCEPTED)
    return _record_change(inspection, index, finding, comment)


def reject_indication(inspection: Inspection, index: int, comment: str = "") -> Inspection:
    """Dismiss an indication as a false call. Its pixels without fringes become uninspected.

    Args:
        inspection: The result to change.
        index: Into `inspection.findings`.
        comment: Text for the report.
    """
    finding = replace(inspection.findings[index], review=ReviewAction.REJECTED)
    return _record_change(inspection, index, finding, comment)


def redraw_indication(
    inspection: Inspection, index: int, outline: ArrayLike, comment: str = ""
) -> Inspection:
    """Replace the outline of an indication. The operator's outline counts as exact.

    Args:
        inspection: The result to change.
        index: Into `inspection.findings`.
        outline: [vertices, 2] as (row, column) in pixels on the part.
        comment: Text for the report.
    """
    previous = inspection.findings[index]
    exact = replace(previous.indication, size_sigma=0.0)
    indication = replace_outline(exact, _validate_outline(outline), inspection.pixel_size)
    indication = replace(indication, is_truncated=_is_truncated(inspection, indication))
    finding = replace(previous, indication=indication, review=ReviewAction.REDRAWN)
    return _record_change(inspection, index, finding, comment)


def add_indication(inspection: Inspection, outline: ArrayLike, comment: str = "") -> Inspection:
    """Add an indication that the detector did not report. Its outline counts as exact.

    Args:
        inspection: The result to change.
        outline: [vertices, 2] as (row, column) in pixels on the part.
        comment: Text for the report.
    """
    indication = create_indication(_validate_outline(outline), "anomaly", inspection.pixel_size)
    indication = replace(indication, is_truncated=_is_truncated(inspection, indication))
    detail = next(iter(inspection.maps.values())).crop_detail(indication)
    finding = Finding(indication, None, detail, review=ReviewAction.ADDED)
    return _record_change(inspection, len(inspection.findings), finding, comment)


def _validate_outline(outline: ArrayLike) -> ArrayLike:
    vertices = np.asarray(outline, float)
    is_polygon = vertices.ndim == 2 and vertices.shape[1] == 2 and len(vertices) >= 2
    if not (is_polygon and np.isfinite(vertices).all() and np.ptp(vertices, axis=0).any()):
        raise InputError(
            f"outline must be two or more distinct (row, column) points, got shape {vertices.shape}"
        )
    return vertices


def _record_change(
    inspection: Inspection, index: int, finding: Finding, comment: str
) -> Inspection:
    assert finding.review is not None
    findings = list(inspection.findings)
    before = findings[index].indication if index < len(findings) else None
    index = index if before is None else index % len(findings)
    findings[index : index + 1] = [finding]
    time = datetime.now().astimezone()
    change = OperatorChange(index, finding.review, before, finding.indication, comment, time)
    unreviewed = inspection.unreviewed or inspection
    false_calls = [each.indication for each in findings if each.review == ReviewAction.REJECTED]
    return replace(
        inspection,
        findings=tuple(findings),
        maps={
            title: reduce(_exclude_lost_pixels, false_calls, maps)
            for title, maps in unreviewed.maps.items()
        },
        changes=(*inspection.changes, change),
        unreviewed=unreviewed,
    )


def _is_truncated(inspection: Inspection, indication: Indication) -> bool:
    all_maps = (inspection.unreviewed or inspection).maps.values()
    return all(maps.reaches_edge(indication) for maps in all_maps)


def _exclude_lost_pixels(maps: InspectionMaps, indication: Indication) -> InspectionMaps:
    on_map = translate_indication(indication, -np.array(maps.origin), None)
    window, inside = rasterize_outline(on_map, maps.shape)
    lost = np.zeros(maps.shape, bool)
    lost[window] = inside & np.isnan(maps.phase[window])
    return maps.exclude_pixels(lost, ExclusionReason.NO_FRINGES)
