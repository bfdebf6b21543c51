"""What an inspector reports about one defect."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import FloatArray
from unspeckle.core.optics import PixelSize

type IndicationKind = Literal["bulge", "butterfly", "decorrelated", "anomaly"]


@dataclass(frozen=True)
class Indication:
    """A local anomaly. The fields in millimetres are None unless the pixel size is known.

    Positions and sizes are those of the footprint on the part, with the shear removed.

    Attributes:
        kind: `bulge` has one lobe of phase and `butterfly` two of opposite signs. `decorrelated`
            is an area without fringes, and `anomaly` has no known shape.
        row: The centre's row, in pixels.
        column: The centre's column, in pixels.
        size: The length, which is the largest diameter, in pixels.
        peak_phase: Radians from the surrounding part. A butterfly's is positive; 0 is unknown.
        significance: In standard deviations of the map's noise and clutter at that size.
        direction: Of a butterfly's lobes or else of the long axis, in radians from x towards y.
        x_mm: The centre's distance from column 0.
        y_mm: The centre's distance from row 0.
        size_mm: The length.
        width: The smallest diameter, in pixels.
        area: The area within the outline, in square pixels.
        orientation: Of the long axis, in radians from x towards y, from -π/2 to π/2.
        size_sigma: The standard uncertainty of the length, in pixels.
        width_mm: The smallest diameter.
        area_mm2: The area within the outline.
        size_sigma_mm: The standard uncertainty of the length.
        is_truncated: Whether it reaches the edge of the inspected area, and so may be larger.
        outline: The vertices of the footprint, as (row, column) in pixels.
    """

    kind: IndicationKind
    row: float
    column: float
    size: float
    peak_phase: float
    significance: float
    direction: float
    x_mm: float | None = None
    y_mm: float | None = None
    size_mm: float | None = None
    width: float = 0.0
    area: float = 0.0
    orientation: float = 0.0
    size_sigma: float = 0.0
    width_mm: float | None = None
    area_mm2: float | None = None
    size_sigma_mm: float | None = None
    is_truncated: bool = False
    outline: tuple[tuple[float, float], ...] = field(default=(), repr=False)

    @property
    def length(self) -> float:
        """The same as `size`."""
        return self.size

    @property
    def length_mm(self) -> float | None:
        """The same as `size_mm`."""
        return self.size_mm


def create_indication(
    outline: ArrayLike,
    kind: IndicationKind,
    pixel_size: PixelSize | None,
    *,
    peak_phase: float = 0.0,
    significance: float = 0.0,
    direction: float | None = None,
    centre: ArrayLike | None = None,
    size_sigma: float = 0.0,
    is_truncated: bool = False,
) -> Indication:
    """Measure an outline.

    Args:
        outline: [vertices, 2] as (row, column) in pixels. It need not be closed, and may be a line.
        kind: See `Indication`.
        pixel_size: A pixel's height and width on the part, in metres.
        peak_phase: In radians.
        significance: In standard deviations.
        direction: In radians from x towards y. None takes the orientation of the outline.
        centre: (row, column) in pixels. None takes the centroid of the outline.
        size_sigma: The standard uncertainty of the length, in pixels.
        is_truncated: Whether the outline reaches the edge of the inspected area.
    """
    vertices = np.asarray(outline, float)
    area, centroid = _compute_area_and_centroid(vertices)
    row, column = centroid if centre is None else np.asarray(centre, float)
    length, width, orientation = measure_diameters(vertices)
    indication = Indication(
        kind,
        float(row),
        float(column),
        length,
        float(peak_phase),
        float(significance),
        orientation if direction is None else float(direction),
        width=width,
        area=area,
        orientation=orientation,
        size_sigma=float(size_sigma),
        is_truncated=bool(is_truncated),
        outline=tuple((y, x) for y, x in vertices.tolist()),
    )
    if pixel_size is None:
        return indication
    pitch_mm = 1e3 * np.array(pixel_size)
    length_mm, width_mm, orientation = measure_diameters(vertices * pitch_mm)
    return replace(
        indication,
        x_mm=float(column * pitch_mm[1]),
        y_mm=float(row * pitch_mm[0]),
        size_mm=length_mm,
        width_mm=width_mm,
        area_mm2=float(area * pitch_mm.prod()),
        orientation=orientation,
        size_sigma_mm=float(size_sigma * length_mm / max(length, 1e-9)),
    )


def _compute_area_and_centroid(vertices: FloatArray) -> tuple[float, FloatArray]:
    """Apply the shoelace formula. A degenerate polygon has the mean of its vertices as centroid."""
    following = np.roll(vertices, -1, 0)
    cross = vertices[:, 0] * following[:, 1] - vertices[:, 1] * following[:, 0]
    if abs(cross.sum()) < 1e-6:
        return 0.0, vertices.mean(0)
    return float(abs(cross.sum()) / 2), cross @ (vertices + following) / (3 * cross.sum())


def measure_diameters(vertices: FloatArray) -> tuple[float, float, float]:
    """Return the largest and smallest diameter of `vertices`, [n, 2], and its long axis's angle."""
    angles = np.radians(np.arange(-90, 90, 0.5))
    diameters = np.ptp(vertices @ np.stack([np.sin(angles), np.cos(angles)]), axis=0)
    # The second harmonic gives a rectangle's axis, where the largest diameter is its diagonal.
    orientation = np.angle(diameters @ np.exp(2j * angles)) / 2
    return float(diameters.max()), float(diameters.min()), float(orientation)
