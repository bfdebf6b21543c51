"""The kind, the peak phase and the significance of a detected footprint."""

import math
from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.inspection.features import CELL_SIZE
from unspeckle.inspection.footprints import (
    CellIndices,
    Footprint,
    dilate_mask,
    expand_window,
    get_bounding_window,
    get_window_origin,
)
from unspeckle.inspection.indications import IndicationKind
from unspeckle.inspection.matched_filters import Response, measure_score

_MIN_LOBE_RATIO = 0.4  # the weaker lobe of a butterfly over the stronger
_MAX_LOST_FRACTION = 0.3  # with more of its images lost, a defect's peak is not in view


class Signature(NamedTuple):
    """The fields of `Indication` that come from the phase. A direction of None is the outline's."""

    kind: IndicationKind
    peak_phase: float
    direction: float | None
    centre: FloatArray | None = None  # (row, column) in pixels, if not the outline's centroid


def measure_signature(
    footprint: Footprint,
    image_cells: CellIndices,
    local: FloatArray,
    is_sound: BoolArray,
    shear: FloatArray,
) -> Signature:
    """Measure the phase of one defect against the part round it.

    Args:
        footprint: The defect.
        image_cells: The cells that show it.
        local: [rows, columns] of cells: the de-noised phase less the global deformation, in
            radians; NaN where there are no fringes.
        is_sound: [rows, columns], True in the cells that have fringes and show no defect.
        shear: In cells, as (rows, columns). Zeros if it is unknown.
    """
    if (peak := footprint.peak_phase) is not None:
        return Signature("butterfly", abs(peak), math.atan2(*(-np.sign(peak) * shear)))
    values = local[*image_cells.T]
    is_tracked = np.isfinite(values)
    if footprint.kind == "decorrelated" or not is_tracked.any():
        return Signature("decorrelated", 0.0, None)
    lost_fraction = 1 - is_tracked.mean()
    cells = image_cells[is_tracked]
    if lost_fraction > _MAX_LOST_FRACTION:
        return Signature("decorrelated", 0.0, None)
    values = values[is_tracked] - _fit_surrounding_plane(cells, local, is_sound)
    positive = np.maximum(values, 0)
    negative = np.maximum(-values, 0)
    weaker, stronger = sorted(float(lobe.max()) for lobe in (positive, negative))
    if weaker <= _MIN_LOBE_RATIO * stronger:
        # Without shear, a bulge's phase locates it better than its fading edge does.
        centre = (
            None
            if shear.any()
            else CELL_SIZE * (np.average(cells, 0, values**2 + 1e-12) + 0.5) - 0.5
        )
        return Signature(
            footprint.kind or "bulge", float(values[abs(values).argmax()]), None, centre
        )
    high, low = (np.average(cells, 0, lobe**2) for lobe in (positive, negative))
    # The mean of two similar lobes is free of the error of the background.
    peak = (weaker + stronger) / 2 if weaker > 0.7 * stronger else stronger
    return Signature(footprint.kind or "butterfly", peak, math.atan2(*(high - low)))


def _fit_surrounding_plane(
    cells: CellIndices, local: FloatArray, is_sound: BoolArray
) -> FloatArray:
    """Return, at `cells`, the plane through the sound cells next to them."""
    radius = max(round(0.2 * math.sqrt(len(cells))), 3)
    window = expand_window(get_bounding_window(cells), radius)
    origin = get_window_origin(window)
    is_inside = np.zeros(local[window].shape, bool)
    is_inside[*(cells - origin).T] = True
    ring = np.argwhere(dilate_mask(is_inside, radius) & is_sound[window]) + origin

    def build_terms(points: CellIndices) -> FloatArray:
        return np.c_[np.ones(len(points)), (points - cells.mean(0)) / (5 * radius)]

    terms = build_terms(ring)
    # The ridge keeps a ring that the frame cuts from tilting the plane.
    gram = terms.T @ terms + np.diag([1e-6, 0.03, 0.03]) * (len(ring) + 1)
    return np.asarray(build_terms(cells) @ np.linalg.solve(gram, terms.T @ local[*ring.T]))


def measure_significance(
    image_cells: CellIndices,
    responses: list[Response],
    agreement: FloatArray,
) -> float:
    """Return the larger of the matched filters' score and that of the loss of fringes.

    Args:
        image_cells: The cells that show the defect.
        responses: The matched filters' output.
        agreement: [rows, columns] of cells: about 1 where there are fringes, and 0 in pure noise.
    """
    if not len(image_cells):
        return 0.0
    deficit = (1 - agreement[*image_cells.T]).sum() / math.sqrt(len(image_cells))
    agreement_sigma = max(float(agreement[::4, ::4].std()), 0.05)
    return max(measure_score(responses, image_cells), float(deficit) / agreement_sigma)
