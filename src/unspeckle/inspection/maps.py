"""The maps that document an inspection."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from unspeckle.core.arrays import BoolArray, FloatArray, Shape
from unspeckle.denoising.estimation import Estimate
from unspeckle.inspection.detection import Detection, ExclusionReason
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.polygons import build_polygon, rasterize_outline, translate_indication

OUTSIDE_PART = 0
INSPECTED = 1
EXCLUSION_CODES = {reason: code for code, reason in enumerate(ExclusionReason, INSPECTED + 1)}
PHASE_MAP_NAMES = ("raw_phase", "phase", "sigma", "unwrapped", "local_phase")
MAX_DETAIL_SIZE = 512  # samples along each side of a stored detail


@dataclass(frozen=True)
class InspectionMaps:
    """Maps of one shape, [rows, columns]. Phases are radians, with NaN for no data.

    Attributes:
        raw_phase: The wrapped phase as measured.
        phase: The de-noised wrapped phase.
        sigma: The standard uncertainty of `phase`.
        unwrapped: The de-noised phase, unwrapped.
        local_phase: The unwrapped phase less the global deformation, and less a reference part.
        status: `OUTSIDE_PART`, `INSPECTED`, or one of the values of `EXCLUSION_CODES`.
        origin: The position of the first sample on the part, as (row, column) in pixels.
        step: The distance between samples, in pixels.
    """

    raw_phase: FloatArray
    phase: FloatArray
    sigma: FloatArray
    unwrapped: FloatArray
    local_phase: FloatArray
    status: NDArray[np.uint8]
    origin: tuple[float, float] = (0, 0)
    step: int = 1

    @classmethod
    def from_detection(
        cls, raw_phase: FloatArray, estimate: Estimate, unwrapped: FloatArray, detection: Detection
    ) -> Self:
        """Collect the arguments and the result of `detect_defects`."""
        status = np.where(detection.part, INSPECTED, OUTSIDE_PART).astype(np.uint8)
        for reason, pixels in detection.excluded.items():
            status[pixels] = EXCLUSION_CODES[reason]
        sigma = np.where(estimate.valid, estimate.sigma, np.nan)
        return cls(raw_phase, estimate.phase, sigma, unwrapped, detection.local_phase, status)

    @property
    def shape(self) -> Shape:
        """The numbers of rows and columns."""
        return self.status.shape

    @property
    def inspected(self) -> BoolArray:
        """True on the pixels that are sound or belong to an indication."""
        return np.asarray(self.status == INSPECTED)

    @property
    def coverage(self) -> float:
        """The fraction of the part that was inspected."""
        return int(np.count_nonzero(self.inspected)) / max(int(np.count_nonzero(self.status)), 1)

    def count_exclusions(self) -> dict[ExclusionReason, int]:
        """Return the number of pixels of the part that each reason kept from being inspected."""
        counts = {
            reason: int(np.count_nonzero(self.status == code))
            for reason, code in EXCLUSION_CODES.items()
        }
        return {reason: count for reason, count in counts.items() if count}

    def exclude_pixels(self, pixels: BoolArray, reason: ExclusionReason) -> Self:
        """Return a copy in which the inspected `pixels`, [rows, columns], are excluded."""
        status = self.status.copy()
        status[pixels & self.inspected] = EXCLUSION_CODES[reason]
        return replace(self, status=status)

    def reaches_edge(self, indication: Indication, margin: float = 1.0) -> bool:
        """Return whether an outline comes near the frame or pixels that were not inspected.

        Args:
            indication: Its outline is in pixels on the part.
            margin: The distance that counts as near, in pixels.
        """
        on_map = translate_indication(indication, -np.array(self.origin), None)
        vertices = np.array(on_map.outline)
        if (vertices < margin - 0.5).any() or (vertices + margin + 0.5 > self.shape).any():
            return True
        window, inside = rasterize_outline(on_map, self.shape, margin)
        return bool((self.status[window][inside] != INSPECTED).any())

    def has_lost_fringes(self, indication: Indication) -> bool:
        """Return whether a measured pixel within `indication` has no unwrapped phase."""
        positions = np.argwhere(np.isnan(self.unwrapped) & np.isfinite(self.raw_phase))
        rows, columns = (positions * self.step + self.origin).T
        return bool(shapely.contains_xy(build_polygon(indication), rows, columns).any())

    def crop_detail(self, indication: Indication) -> Self:
        """Return a copy of the surroundings of `indication`, whose outline is on the part."""
        centre = (np.array([indication.row, indication.column]) - self.origin) / self.step
        radius = max(1.2 * indication.size, 24) / self.step
        shape = np.array(self.shape)
        top, left = np.clip(np.floor(centre - radius), 0, shape - 1).astype(int).tolist()
        bottom, right = np.clip(np.ceil(centre + radius) + 1, 1, shape).astype(int).tolist()
        stride = -(-max(bottom - top, right - left) // MAX_DETAIL_SIZE)
        window = np.s_[top:bottom:stride, left:right:stride]
        return replace(
            self,
            **{name: getattr(self, name)[window].copy() for name in (*PHASE_MAP_NAMES, "status")},
            origin=(self.origin[0] + top * self.step, self.origin[1] + left * self.step),
            step=self.step * stride,
        )
