"""Defect detection on one phase map: arrays in, indications and coverage out."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.optics import PixelSize
from unspeckle.denoising.estimation import Estimate
from unspeckle.inspection.coverage import classify_pixels
from unspeckle.inspection.features import CELL_SIZE
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.search import DefectSearch

DEFAULT_MINIMUM_COVERAGE = 0.9
_CLAMP_NOTE = (
    "Fringes that crowd in a corner were taken for a clamp. A defect that peaks in that corner "
    "looks the same; if no clamp is there, add a view that shows the corner's surroundings."
)
_NO_LOAD_MESSAGE = "the phase cannot be told from a constant; check that the load was applied"


class InconclusiveReason(StrEnum):
    """Why the absence of indications does not show that the part is sound."""

    LOW_COVERAGE = "low_coverage"
    NO_LOAD = "no_load"
    LOW_SENSITIVITY = "low_sensitivity"
    UNREADABLE_FRAMES = "unreadable_frames"


class ExclusionReason(StrEnum):
    """Why pixels of the part were not inspected."""

    NO_DATA = "no_data"
    NO_FRINGES = "no_fringes"
    REGION_TOO_SMALL = "region_too_small"
    NO_REFERENCE = "no_reference"


@dataclass(frozen=True)
class Detection:
    """The result for one map. Every map in it is [rows, columns].

    Attributes:
        indications: The most significant first.
        part: True on the pixels that must be inspected: the mask, or else those with data.
        inspected: True on the pixels of `part` that are sound or belong to an indication.
        excluded: The rest of `part`, as disjoint maps. Reasons without pixels are omitted.
        inconclusive: A message for each reason; empty if a part without indications is sound.
        detection_limits: For each defect diameter in pixels, the peak phase in radians that is
            detected with a probability of 90%.
        local_phase: The unwrapped phase less the global deformation, in radians; NaN if invalid.
        notes: Statements for the report that do not affect the verdict.
    """

    indications: list[Indication]
    part: BoolArray
    inspected: BoolArray
    excluded: dict[ExclusionReason, BoolArray]
    inconclusive: dict[InconclusiveReason, str]
    detection_limits: dict[float, float]
    local_phase: FloatArray
    notes: tuple[str, ...]

    @property
    def coverage(self) -> float:
        """The fraction of `part` that was inspected."""
        return int(self.inspected.sum()) / max(int(self.part.sum()), 1)


def detect_defects(
    phase: FloatArray,
    estimate: Estimate,
    unwrapped: FloatArray,
    *,
    mask: BoolArray | None = None,
    pixel_size: PixelSize | None = None,
    shear: FloatArray | None = None,
    minimum_coverage: float = DEFAULT_MINIMUM_COVERAGE,
) -> Detection:
    """Find the defects in one map, and decide whether the rest of it is shown to be sound.

    Args:
        phase: The wrapped phase before de-noising, [rows, columns] in radians; NaN is no data.
        estimate: The de-noised `phase`.
        unwrapped: `estimate.phase` unwrapped, [rows, columns] in radians.
        mask: [rows, columns], True on the part. None takes the pixels with data.
        pixel_size: A pixel's height and width on the part, in metres.
        shear: The shear as (x, y) in metres on the part. Requires `pixel_size`.
        minimum_coverage: The fraction of the part below which the result is inconclusive.
    """
    coverage = classify_pixels(phase, estimate, mask)
    shear_cells = np.zeros(2) if shear is None else shear[::-1] / np.array(pixel_size) / CELL_SIZE
    unwrapped = np.where(coverage.is_tracked, unwrapped, np.nan)
    inspected = coverage.is_searchable
    indications: list[Indication] = []
    limits: dict[float, float] = {}
    inconclusive = {}
    notes: tuple[str, ...] = ()
    local_phase: FloatArray = np.full_like(unwrapped, np.nan)
    if inspected.any():
        search = DefectSearch(phase, estimate.phase, unwrapped, coverage, shear_cells)
        indications = search.list_indications(pixel_size)
        limits = search.compute_detection_limits()
        local_phase = search.compute_local_phase()
        inspected = inspected | (search.draw_defect_pixels() & coverage.has_data)
        notes = (_CLAMP_NOTE,) if search.has_clamp() else ()
        if search.is_insensitive():
            inconclusive[InconclusiveReason.LOW_SENSITIVITY] = (
                "its noise or clutter would hide a defect of any size"
            )
        elif all(x.kind == "decorrelated" for x in indications) and search.is_unloaded():
            inconclusive[InconclusiveReason.NO_LOAD] = _NO_LOAD_MESSAGE
    elif coverage.has_data.any() and np.ptp(phase[coverage.has_data]) == 0:
        inconclusive[InconclusiveReason.NO_LOAD] = _NO_LOAD_MESSAGE
    fraction = int(inspected.sum()) / max(int(coverage.part.sum()), 1)
    if fraction < minimum_coverage or not inspected.any():
        inconclusive[InconclusiveReason.LOW_COVERAGE] = (
            f"only {np.floor(100 * fraction):.0f}% of it shows fringes, and minimum_coverage is "
            f"{minimum_coverage:.0%}; if the rest is not the part, mask it"
        )
    exclusions = {
        ExclusionReason.NO_DATA: coverage.part & ~coverage.has_data,
        ExclusionReason.NO_FRINGES: coverage.has_data & ~coverage.has_fringes & ~inspected,
        ExclusionReason.REGION_TOO_SMALL: coverage.has_fringes & ~inspected,
    }
    excluded = {reason: pixels for reason, pixels in exclusions.items() if pixels.any()}
    return Detection(
        indications, coverage.part, inspected, excluded, inconclusive, limits, local_phase, notes
    )
