"""Geometric operations on the outlines of indications. Coordinates are (row, column)."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from scipy.sparse.csgraph import connected_components

from unspeckle.core.arrays import BoolArray, Shape
from unspeckle.core.optics import PixelSize
from unspeckle.inspection.indications import Indication, create_indication

type Window = tuple[slice, slice]

# The fraction of an outline that may lie outside another one that is said to contain it.
MAX_OUTSIDE_FRACTION = 0.05
# Outlines that share less than this fraction of the smaller one are neighbouring defects.
MIN_OVERLAP = 0.3


def build_polygon(indication: Indication, scale: ArrayLike = 1.0) -> shapely.Geometry:
    """Return the outline as a valid geometry with an area, even if it is a line or crosses itself.

    Args:
        indication: Its outline is in pixels.
        scale: The length of a pixel in the unit of the result: a number, or (height, width).
    """
    vertices = np.asarray(indication.outline) * np.asarray(scale, float)
    ring = np.resize(vertices, (max(len(vertices), 4), 2))
    return shapely.make_valid(shapely.Polygon(ring)).buffer(1e-6 * np.asarray(scale, float).min())


def group_polygons(
    polygons: Sequence[shapely.Geometry], max_gap: ArrayLike = 0.0
) -> list[list[int]]:
    """Return the indices of each set of polygons that are connected by gaps up to `max_gap`.

    Args:
        polygons: The geometries to group.
        max_gap: In their unit: a number, or [polygons, polygons] with a value for each pair.
    """
    if not polygons:
        return []
    geometries: NDArray[np.object_] = np.array(polygons, object)
    is_adjacent = shapely.distance(geometries[:, None], geometries) <= np.asarray(max_gap)
    group_count, labels = connected_components(is_adjacent, directed=False)
    return [np.flatnonzero(labels == label).tolist() for label in range(group_count)]


def rasterize_outline(
    indication: Indication, shape: Shape, margin: float = 1.0
) -> tuple[Window, BoolArray]:
    """Return the bounding window of an outline in a map, and the window's pixels inside it.

    Args:
        indication: Its outline is in pixels of the map.
        shape: The map's (rows, columns). The window is clipped to it.
        margin: The distance by which the outline is dilated, in pixels.
    """
    polygon = build_polygon(indication).buffer(margin)
    top, left = np.clip(np.floor(polygon.bounds[:2]), 0, shape).astype(int)
    bottom, right = np.clip(np.floor(polygon.bounds[2:]) + 1, 0, shape).astype(int)
    rows, columns = np.ogrid[top:bottom, left:right]
    return (slice(top, bottom), slice(left, right)), shapely.contains_xy(polygon, rows, columns)


def replace_outline(
    indication: Indication, outline: ArrayLike, pixel_size: PixelSize | None
) -> Indication:
    """Return `indication` with another outline, and with the position and sizes of that outline.

    Args:
        indication: The source of the fields that do not follow from the outline.
        outline: [vertices, 2] as (row, column) in pixels.
        pixel_size: A pixel's height and width on the part, in metres.
    """
    return create_indication(
        outline,
        indication.kind,
        pixel_size,
        peak_phase=indication.peak_phase,
        significance=indication.significance,
        direction=indication.direction,
        size_sigma=indication.size_sigma,
        is_truncated=indication.is_truncated,
    )


def translate_indication(
    indication: Indication, offset: ArrayLike, pixel_size: PixelSize | None
) -> Indication:
    """Return `indication` moved by `offset`.

    Args:
        indication: The indication to move.
        offset: As (rows, columns) in pixels.
        pixel_size: A pixel's height and width on the part, in metres.
    """
    return replace_outline(indication, np.add(indication.outline, offset), pixel_size)


def contains_indication(outer: Indication, inner: Indication) -> bool:
    """Return whether `inner` lies within `outer`, to within the uncertainty of both sizes."""
    tolerance = 1 + outer.size_sigma + inner.size_sigma
    polygon = build_polygon(inner)
    outside = polygon.difference(build_polygon(outer).buffer(tolerance))
    return bool(outside.area <= MAX_OUTSIDE_FRACTION * polygon.area)


def measure_overlap(first: Indication, second: Indication) -> float:
    """Return the area that `first` and `second` share, as a fraction of the smaller one."""
    polygons = [build_polygon(indication).buffer(1) for indication in (first, second)]
    return float(shapely.intersection(*polygons).area / min(shapely.area(polygons)))


def unite_outlines(indications: Sequence[Indication]) -> NDArray[np.float64]:
    """Return the outline round all `indications`, [vertices, 2] as (row, column) in pixels."""
    union = shapely.union_all([build_polygon(indication) for indication in indications])
    polygon = union if isinstance(union, shapely.Polygon) else union.convex_hull
    return np.asarray(shapely.get_coordinates(shapely.get_exterior_ring(polygon))[:-1])
