"""ImageJ's regions of interest as masks."""

import math
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray, Shape
from unspeckle.core.exceptions import InputError
from unspeckle.io.stack import translate_decoding_errors

if TYPE_CHECKING:
    from roifile import ImagejRoi

# The points that follow each code of java.awt.geom.PathIterator: move, line, quad, cubic, close.
_POINT_COUNTS = (1, 1, 2, 3, 0)
_MOVE_CODE = 0
_CURVE_SAMPLE_COUNT = 32
_MIN_SPLINE_SAMPLE_COUNT = 100


def is_roi(path: Path) -> bool:
    """Whether `path` is an ImageJ .roi file, or a ZIP archive of them."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        signature = file.read(4)
    if signature == b"PK\3\4" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".roi") for name in archive.namelist())
    return signature == b"Iout"


def read_roi_mask(path: Path, shape: Shape) -> BoolArray:
    """Return a mask of `shape` that is True where a pixel's centre is in an area of `path`."""
    from roifile import ROI_TYPE, ImagejRoi

    mask = np.zeros(shape, bool)
    with translate_decoding_errors(str(path), "an ImageJ ROI"):
        content = ImagejRoi.fromfile(path)
        for roi in content if isinstance(content, list) else [content]:
            if roi.multi_coordinates is not None:
                _fill_polygons(mask, _flatten_path(roi.multi_coordinates))
            elif roi.roitype == ROI_TYPE.OVAL:
                _fill_rounded_rectangle(mask, roi, math.inf)
            elif roi.roitype == ROI_TYPE.RECT and roi.rounded_rect_arc_size:
                _fill_rounded_rectangle(mask, roi, roi.rounded_rect_arc_size)
            elif roi.roitype in (
                ROI_TYPE.RECT,
                ROI_TYPE.POLYGON,
                ROI_TYPE.FREEHAND,
                ROI_TYPE.TRACED,
            ):
                _fill_polygons(mask, [_build_outline(roi)])
            else:
                raise InputError("an ROI is a line or points; select an area in ImageJ")
    return mask


def _build_outline(roi: ImagejRoi) -> FloatArray:
    """Return the vertices as [points, (x, y)].

    A spline ROI stores only its nodes. ImageJ joins them with a closed cubic spline whose parameter
    advances by the square root of each chord.
    """
    from roifile import ROI_OPTIONS

    nodes = np.asarray(roi.coordinates(), np.float64)
    if not roi.options & ROI_OPTIONS.SPLINE_FIT or len(nodes) < 3:
        return nodes
    from scipy.interpolate import CubicSpline

    nodes = np.vstack([nodes, nodes[:1]])
    chords = np.hypot(*np.diff(nodes, axis=0).T)
    parameters = np.cumulative_sum(np.maximum(np.sqrt(chords), 1e-3), include_initial=True)
    sample_count = max(int(chords.sum() / 2), _MIN_SPLINE_SAMPLE_COUNT)
    spline = CubicSpline(parameters, nodes, bc_type="periodic")
    return np.asarray(spline(np.linspace(0, parameters[-1], sample_count)))


def _flatten_path(segments: FloatArray) -> list[FloatArray]:
    """Return the polygons, each [points, (x, y)], of a composite ROI's codes and coordinates."""
    from matplotlib.bezier import BezierSegment

    polygons: list[list[FloatArray]] = []
    position = 0
    while position < len(segments):
        code = int(segments[position])
        stop = position + 1 + 2 * _POINT_COUNTS[code]
        points = segments[position + 1 : stop].reshape(-1, 2)
        position = stop
        if code == _MOVE_CODE:
            polygons.append([])
        if len(points) > 1:
            curve = BezierSegment(np.vstack([polygons[-1][-1], points]))
            points = curve(np.linspace(0, 1, _CURVE_SAMPLE_COUNT))
        polygons[-1].extend(points)
    return [np.array(polygon) for polygon in polygons]


def _fill_polygons(mask: BoolArray, polygons: list[FloatArray]) -> None:
    """Set `mask` within `polygons`, of which one that lies inside another is a hole."""
    from matplotlib.path import Path as Outline

    vertices = np.vstack(polygons)
    left, top = np.maximum(np.floor(vertices.min(axis=0)), 0).astype(int)
    right, bottom = np.maximum(np.ceil(vertices.max(axis=0)), 0).astype(int)
    window = mask[top:bottom, left:right]
    y, x = np.indices(window.shape)
    centres = np.column_stack([x.ravel() + left, y.ravel() + top]) + 0.5
    inside = np.logical_xor.reduce([Outline(x).contains_points(centres) for x in polygons])
    window |= inside.reshape(window.shape)


def _fill_rounded_rectangle(mask: BoolArray, roi: ImagejRoi, corner_diameter: float) -> None:
    """Set `mask` within the bounds of `roi`, less its corners. The widest corners make an oval."""

    def compute_corner_distance(length: int, start: int, stop: int) -> FloatArray:
        half_size = max(stop - start, 1) / 2
        radius = min(corner_diameter / 2, half_size)
        offset = abs(np.arange(length) + 0.5 - (start + stop) / 2)
        return np.asarray(np.maximum(offset - half_size + radius, 0) / radius)

    y = compute_corner_distance(mask.shape[0], roi.top, roi.bottom)
    x = compute_corner_distance(mask.shape[1], roi.left, roi.right)
    mask |= np.less(y[:, np.newaxis] ** 2, 1 - x**2)
