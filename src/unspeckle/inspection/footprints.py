"""The area that a defect covers, as cells and as an outline."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray, Shape
from unspeckle.inspection.features import CELL_SIZE
from unspeckle.inspection.indications import IndicationKind, measure_diameters

type CellIndices = NDArray[np.intp]  # [cells, 2] as (row, column); may lie outside the map

_MAX_VERTEX_COUNT = 120


@dataclass(frozen=True)
class Footprint:
    """A detected area, before its phase is measured.

    Attributes:
        outline: [vertices, 2] as (row, column) in pixels.
        cells: The cells within the outline.
        size_sigma: The standard uncertainty of the length, in pixels.
        kind: Set if the way in which it was detected decides the kind.
        is_on_part: False if it was found in the map itself, with the shear not removed.
        confidence: The network's largest logit within it.
        is_closed_form: Whether a blister or a crack with this outline explains the phase.
        peak_phase: Radians, if it is known from a fit. Positive for a positive deflection.
    """

    outline: FloatArray
    cells: CellIndices
    size_sigma: float
    kind: IndicationKind | None = None
    is_on_part: bool = True
    confidence: float = np.inf
    is_closed_form: bool = False
    peak_phase: float | None = None

    @property
    def length(self) -> float:
        """The largest diameter, in pixels."""
        return measure_diameters(self.outline)[0]


def trace_outline(field: FloatArray, level: float = 0.0) -> FloatArray:
    """Return the longest contour of `field` at `level`, as [vertices, 2] of fractional indices."""
    from skimage.measure import find_contours  # slow to import, and a sound part needs none

    contour = max(find_contours(np.pad(field, 1, constant_values=-1e3), level), key=len) - 1
    return np.asarray(contour[: -1 : 1 + len(contour) // _MAX_VERTEX_COUNT])


def create_footprint(
    field: FloatArray,
    origin: CellIndices,
    step: int,
    size_sigma: float,
    kind: IndicationKind | None = None,
) -> Footprint:
    """Outline the area in which `field` is positive, with its holes filled.

    Args:
        field: [rows, columns] of samples, whose positive ones are connected.
        origin: The (row, column) of the first sample of `field` in the map, in samples.
        step: The cells between samples.
        size_sigma: The standard uncertainty of the length, in pixels.
        kind: See `Footprint`.
    """
    outline = (trace_outline(field) + origin + 0.5) * step * CELL_SIZE - 0.5
    inside = fill_holes(field > 0).repeat(step, 0).repeat(step, 1)
    return Footprint(outline, np.argwhere(inside) + origin * step, size_sigma, kind)


def create_region_footprint(
    region: BoolArray, origin: CellIndices, relative_sigma: float, kind: IndicationKind | None
) -> Footprint:
    """Outline the connected cells of `region`, whose first cell is at (row, column) `origin`.

    Args:
        region: [rows, columns] of cells.
        origin: In cells.
        relative_sigma: The standard uncertainty of the length, as a fraction of it.
        kind: See `Footprint`.
    """
    size_sigma = CELL_SIZE * np.hypot(relative_sigma * max(region.shape), 1.5)
    footprint = create_footprint(region - np.float32(0.49), origin, 1, float(size_sigma), kind)
    return replace(footprint, is_on_part=False)


def get_image_cells(footprint: Footprint, shear: FloatArray, shape: Shape) -> CellIndices:
    """Return the cells of a map of `shape` that show `footprint`.

    Args:
        footprint: A defect.
        shear: In cells, as (rows, columns). Zeros if it is unknown.
        shape: The map's rows and columns, in cells.
    """
    cells = footprint.cells
    offset = np.rint(shear / 2).astype(np.intp)
    if offset.any() and footprint.is_on_part:
        cells = np.concatenate([cells + offset, cells - offset])
    return cells[((cells >= 0) & (cells < shape)).all(1)]


def draw_images(footprints: list[Footprint], shear: FloatArray, shape: Shape) -> BoolArray:
    """Return a map of `shape` that is True where `footprints` show; see `get_image_cells`."""
    images = np.zeros(shape, bool)
    for footprint in footprints:
        images[*get_image_cells(footprint, shear, shape).T] = True
    return images


def remove_shear(images: BoolArray, shear: FloatArray) -> BoolArray:
    """Return the cells of the part that show in `images` at both ends of `shear`, in cells."""
    # Beyond the frame, either image may continue.
    ahead, behind = (
        ndimage.shift(images, side * np.rint(shear / 2), order=0, mode="nearest")
        for side in (1, -1)
    )
    return np.asarray(ahead & behind)


def get_window_origin(window: tuple[slice, ...]) -> CellIndices:
    """Return the (row, column) of the first element of `window`."""
    return np.array([part.start for part in window])


def measure_extent(region: BoolArray) -> int:
    """Return the longer side, in samples, of the bounding box of a `region` that is not empty."""
    return int(np.ptp(np.argwhere(region), axis=0).max()) + 1


def get_bounding_window(cells: CellIndices) -> tuple[slice, ...]:
    """Return the smallest window that holds `cells`."""
    return tuple(map(slice, cells.min(0), cells.max(0) + 1, strict=True))


def fill_holes(mask: BoolArray) -> BoolArray:
    """Return `mask` with its holes filled, many times faster than `ndimage.binary_fill_holes`."""
    if mask.all():
        return mask
    labels = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    return np.asarray(labels != labels[0, 0])[1:-1, 1:-1]


def expand_window(window: tuple[slice, ...], margin: int) -> tuple[slice, ...]:
    """Return `window` with `margin` more elements on every side."""
    return tuple(slice(max(part.start - margin, 0), part.stop + margin) for part in window)


def dilate_mask(mask: BoolArray, radius: int) -> BoolArray:
    """Return `mask` dilated by a square of side 2 * `radius` + 1."""
    if mask.all() or not mask.any():
        return mask
    # Doubling the reach with shifted copies is many times faster than `ndimage.maximum_filter`.
    dilated = mask.copy()
    for view in (dilated, dilated.T):
        reach = 0
        while reach < radius:
            shift = min(reach + 1, radius - reach)
            view[shift:] |= view[:-shift].copy("K")
            view[:-shift] |= view[shift:].copy("K")
            reach += shift
    return dilated
