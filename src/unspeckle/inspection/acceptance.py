"""Acceptance criteria: which indications reject a part.

The decision rule is guarded acceptance. An indication is acceptable only if it is within every
limit by `COVERAGE_FACTOR` standard uncertainties, and if its whole outline was inspected.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial.distance import pdist

from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.polygons import build_polygon, group_polygons

COVERAGE_FACTOR = 2.0
# A larger value in metres is a value in millimetres whose unit was left out.
MAX_LENGTH = 0.5


@dataclass(frozen=True)
class AcceptanceCriteria:
    """The limits for an indication. Without `size` and `area`, every indication is rejectable.

    Attributes:
        size: The largest acceptable length, in metres.
        area: The largest acceptable area, in square metres.
        spacing: Indications with at most this gap between their outlines count as one, in metres.
    """

    size: float | None = None
    area: float | None = None
    spacing: float | None = None

    def __post_init__(self) -> None:
        for name, value, maximum, example in (
            ("size", self.size, MAX_LENGTH, "10mm"),
            ("area", self.area, MAX_LENGTH**2, "80mm2"),
            ("spacing", self.spacing, MAX_LENGTH, "25mm"),
        ):
            if value is not None and not 0 < value < maximum:
                raise InputError(
                    f"acceptance_{name} must be one positive value with its unit, such as "
                    f"{example}; got {value:g} in SI units"
                )
        if self.spacing is not None and not self.has_limits:
            raise InputError("acceptance_spacing requires acceptance_size or acceptance_area")

    @property
    def has_limits(self) -> bool:
        """Whether any indication can be acceptable."""
        return self.size is not None or self.area is not None

    def check_pixel_size(self, pixel_size: PixelSize | None) -> None:
        """Raise `InputError` if there are limits and `pixel_size`, in metres, is None."""
        if self.has_limits and pixel_size is None:
            name = "acceptance_size" if self.size is not None else "acceptance_area"
            raise InputError(f"{name} requires pixel_size; pass --pixel-size, such as 0.2mm")


class Assessment(NamedTuple):
    """The decision on one indication.

    Attributes:
        is_rejectable: Whether it fails the part.
        reason: The decision in words.
        group: The indices of the indications that count as one with it, its own included.
    """

    is_rejectable: bool
    reason: str
    group: tuple[int, ...]


class _Extent(NamedTuple):
    """Sizes in millimetres, each with its expanded uncertainty."""

    length: float
    length_uncertainty: float
    area: float
    area_uncertainty: float


def assess_indications(
    indications: Sequence[Indication], criteria: AcceptanceCriteria, pixel_size: PixelSize | None
) -> list[Assessment]:
    """Apply `criteria`, and return one assessment for each indication, in the same order.

    Args:
        indications: Those of one part.
        criteria: The limits.
        pixel_size: A pixel's height and width on the part, in metres. Limits require it.
    """
    criteria.check_pixel_size(pixel_size)
    if not criteria.has_limits or pixel_size is None:
        return [
            Assessment(True, "no acceptance criteria", (index,))
            for index in range(len(indications))
        ]
    polygons = [build_polygon(indication, 1e3 * np.array(pixel_size)) for indication in indications]
    # Each of the two ends of an outline contributes half of the uncertainty of its length.
    margins = np.array([COVERAGE_FACTOR * (each.size_sigma_mm or 0) / 2 for each in indications])
    if criteria.spacing is None:
        groups = [[index] for index in range(len(indications))]
    else:
        groups = group_polygons(polygons, 1e3 * criteria.spacing + margins[:, None] + margins)
    assessments = {}
    for group in groups:
        extent = _measure_extent([polygons[index] for index in group], margins[group].max())
        is_truncated = any(indications[index].is_truncated for index in group)
        violation = _find_violation(extent, is_truncated, criteria)
        for index in group:
            assessments[index] = Assessment(
                violation is not None, violation or "within the limits", tuple(group)
            )
    return [assessments[index] for index in range(len(indications))]


def _measure_extent(polygons: list[shapely.Geometry], margin: float) -> _Extent:
    """Measure one polygon, or the convex hull of several. `margin` is an edge's uncertainty."""
    envelope = polygons[0] if len(polygons) == 1 else shapely.union_all(polygons).convex_hull
    length = float(pdist(shapely.get_coordinates(envelope.convex_hull)).max())
    return _Extent(length, 2 * margin, envelope.area, envelope.buffer(margin).area - envelope.area)


def _find_violation(
    extent: _Extent, is_truncated: bool, criteria: AcceptanceCriteria
) -> str | None:
    """Return why `extent` is not acceptable, or None. A certain violation takes precedence."""
    checks = []
    if criteria.size is not None:
        checks.append(
            ("length", extent.length, extent.length_uncertainty, 1e3 * criteria.size, "mm")
        )
    if criteria.area is not None:
        checks.append(("area", extent.area, extent.area_uncertainty, 1e6 * criteria.area, "mm²"))
    for name, value, _, limit, unit in checks:
        if value > limit:
            return f"{name} {value:.1f} {unit} exceeds {limit:g} {unit}"
    for name, value, uncertainty, limit, unit in checks:
        if value + uncertainty > limit:
            return f"{name} {value:.1f} ± {uncertainty:.1f} {unit} may exceed {limit:g} {unit}"
    if is_truncated:
        return "reaches the edge of the inspected area, so it may exceed the limits"
    return None
