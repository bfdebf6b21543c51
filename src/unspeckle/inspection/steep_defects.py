"""Outlining a defect that is too steep for its fringes to be followed.

The raw phase agrees with the sound part's deformation right up to such a defect's edge, which the
de-noised phase cannot show. The same comparison can fit a blister to fringes that are too weak to
unwrap. Lengths are cells, unless they are named otherwise.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import ndimage, optimize

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.inspection.deflections import Ellipse, create_ellipse_footprint
from unspeckle.inspection.features import CELL_SIZE, average_cells
from unspeckle.inspection.footprints import (
    Footprint,
    create_footprint,
    dilate_mask,
    expand_window,
    fill_holes,
    get_bounding_window,
    get_image_cells,
    get_window_origin,
    remove_shear,
)

_MAX_AGREEMENT = 0.72  # of the de-noised phase within a defect's images, relative to elsewhere
_MAX_SMALL_AREA = 200
_MAX_BRIDGED_AGREEMENT = 0.4
_MIN_BRIDGED_COUNT = 8  # cells
_MIN_RING_AGREEMENT = 0.3  # the mean cosine of the raw phase less the background
_EDGE_AGREEMENT = 0.55  # relative to the ring's
_RELATIVE_SIGMA = 0.07  # of the length of a disc; it grows with the elongation
_MAX_ELONGATION = 4
_FIT_SIGMA = 0.06  # the relative uncertainty of a blister that is fitted to the wrapped phase
_MAX_SAMPLE_COUNT = 12_000
_MIN_FRINGE_SCORE = 3.5  # the sum of the cosines over the root of their number


def outline_steep_defect(
    footprint: Footprint,
    raw: FloatArray,
    unwrapped: FloatArray,
    denoised_agreement: FloatArray,
    is_sound: BoolArray,
    shear: FloatArray,
) -> Footprint:
    """Return a better outline if `footprint` has lost its fringes, and else `footprint`.

    Args:
        footprint: A defect.
        raw: The raw phase, [2 * rows, 2 * columns] of pixels in radians; NaN is no data.
        unwrapped: [rows, columns] in radians; NaN where there are no fringes.
        denoised_agreement: [rows, columns]: about 1 where the de-noised phase fits, and else 0.
        is_sound: [rows, columns], True in the cells that have fringes and show no defect.
        shear: As (rows, columns). Zeros if it is unknown.
    """
    cells = get_image_cells(footprint, shear, unwrapped.shape)
    if not len(cells):
        return footprint
    if footprint.is_closed_form:
        # A form can fit the remains of a small defect whose fringes the de-noiser lost.
        is_bridged = (
            ndimage.uniform_filter(denoised_agreement, 3)[*cells.T] < _MAX_BRIDGED_AGREEMENT
        )
        if len(footprint.cells) >= _MAX_SMALL_AREA or is_bridged.sum() < _MIN_BRIDGED_COUNT:
            return footprint
    is_measured = np.isfinite(raw[*(CELL_SIZE * cells).T])
    is_lost = denoised_agreement[*cells.T].sum() < _MAX_AGREEMENT * is_measured.sum()
    # The de-noiser bridges the lost fringes of a small defect, whose outline is then too wide.
    is_small = shear.any() and footprint.kind is None and len(footprint.cells) < _MAX_SMALL_AREA
    if not (is_lost or is_small):
        return footprint
    margin = max(round(0.15 * math.sqrt(len(cells))), 6, round(abs(shear).max() / 2))
    window = expand_window(get_bounding_window(cells), margin)
    origin = get_window_origin(window)
    is_inside = np.zeros(unwrapped[window].shape, bool)
    is_inside[*(cells - origin).T] = True
    is_near = dilate_mask(is_inside, margin)
    is_ring = is_near & is_sound[window] & np.isfinite(unwrapped[window])
    if is_ring.sum() < 50:
        return footprint
    pixels = raw[*(slice(CELL_SIZE * x.start, CELL_SIZE * x.stop) for x in window)]
    residual = pixels - _extrapolate_background(unwrapped[window], is_ring)
    cosine = average_cells(np.cos(residual))
    typical = float(np.nanmean(cosine[is_ring]))
    if not typical > _MIN_RING_AGREEMENT:
        return footprint
    agreement = ndimage.gaussian_filter(np.nan_to_num(cosine / typical, nan=1), 1.5)
    images = _keep_overlapping(is_near & (agreement < _EDGE_AGREEMENT), is_inside)
    region = _keep_overlapping(remove_shear(fill_holes(images), shear), is_inside, largest=True)
    if region.sum() < max(0.1 * len(footprint.cells) * is_lost, 6):
        return footprint
    if shear.any() and (
        blister := _fit_wrapped_blister(
            region, residual, typical * denoised_agreement[window], shear
        )
    ):
        ellipse, peak = blister
        ellipse = ellipse._replace(row=ellipse.row + origin[0], column=ellipse.column + origin[1])
        return replace(create_ellipse_footprint(ellipse, _FIT_SIGMA), peak_phase=peak)
    field = ndimage.gaussian_filter(region.astype(np.float32), 1) - 0.45
    if field.max() <= 0 or not is_lost:
        return footprint
    outlined = create_footprint(field, origin, 1, 0, footprint.kind)
    # The ends of a thin or curved defect may keep their fringes.
    excess = max(footprint.length - outlined.length, 0) / 2
    elongation = math.pi / 4 * (outlined.length / CELL_SIZE) ** 2 / len(outlined.cells)
    relative_sigma = _RELATIVE_SIGMA * min(elongation, _MAX_ELONGATION)
    size_sigma = math.hypot(relative_sigma * outlined.length, CELL_SIZE, excess)
    return replace(outlined, size_sigma=size_sigma)


def _keep_overlapping(mask: BoolArray, other: BoolArray, *, largest: bool = False) -> BoolArray:
    """Return the components of `mask` that overlap `other`, or the one that does so most."""
    labels = ndimage.label(mask)[0]
    overlaps = np.bincount(labels[other & mask], minlength=labels.max() + 1)
    return np.asarray((overlaps >= max(int(overlaps.max()) * largest, 1))[labels])


def _extrapolate_background(unwrapped: FloatArray, is_ring: BoolArray) -> FloatArray:
    """Return, on the pixels, the cubic through the cells of `is_ring`."""
    y, x = (2 * (np.arange(CELL_SIZE * n) + 0.5) / (CELL_SIZE * n) - 1 for n in unwrapped.shape)
    rows, columns = np.nonzero(is_ring)
    terms = np.polynomial.polynomial.polyvander2d(
        y.reshape(-1, CELL_SIZE).mean(1)[rows], x.reshape(-1, CELL_SIZE).mean(1)[columns], (3, 3)
    )
    is_cubic = np.add.outer(np.arange(4), np.arange(4)).ravel() <= 3
    coefficients = np.linalg.lstsq(terms * is_cubic, unwrapped[is_ring], rcond=1e-3)[0]
    return np.asarray(np.polynomial.polynomial.polygrid2d(y, x, coefficients.reshape(4, 4)))


def _fit_wrapped_blister(
    region: BoolArray, residual: FloatArray, denoised_cosine: FloatArray, shear: FloatArray
) -> tuple[Ellipse, float] | None:
    """Return the blister near `region` whose fringes the pixels `residual` show, and its peak.

    It must fit them better than the de-noised phase, whose mean cosine is `denoised_cosine`.
    """
    start = Ellipse.from_cells(np.argwhere(region))
    pixels = np.argwhere(np.isfinite(residual))
    points = (pixels + 0.5) / CELL_SIZE - 0.5
    is_near = start.scale(1.4).compute_phase(points, shear) != 0
    stride = 1 + is_near.sum() // _MAX_SAMPLE_COUNT
    points = points[is_near][::stride]
    samples = residual[*pixels[is_near][::stride].T].astype(np.float32)
    if len(samples) < 100:
        return None
    heights = np.geomspace(2.5, 300, 36, dtype=np.float32) * np.array([[1], [-1]], np.float32)
    heights = heights.ravel()
    ellipses = [start.scale(factor) for factor in (1, 1.04, 1.08, 1.14, 1.22, 1.35, 1.5)]
    scores = np.array(
        [
            np.cos(
                samples - heights[:, None] * x.compute_phase(points, shear).astype(np.float32)
            ).sum(1)
            for x in ellipses
        ]
    )
    best, height_index = np.unravel_index(scores.argmax(), scores.shape)

    def compute_error(parameters: FloatArray) -> FloatArray:
        ellipse = Ellipse(*parameters[:5].tolist())
        return np.asarray(samples - parameters[5] * ellipse.compute_phase(points, shear))

    def compute_cost(parameters: FloatArray) -> float:
        return -float(np.cos(compute_error(parameters * scales)).sum()) / len(samples)

    height = float(heights[height_index])
    # A unit step of each parameter changes the phase by about a radian.
    scales = np.array([start.length / 3, start.length / 3, 1, 1, 5, abs(height)]) / abs(height)
    initial = np.array([*ellipses[best], height]) / scales
    solution = optimize.minimize(
        compute_cost, initial, method="BFGS", options={"maxiter": 25, "gtol": 1e-3, "eps": 1e-3}
    )
    parameters = solution.x * scales
    ellipse = Ellipse(*parameters[:5].tolist())
    model = ellipse.compute_phase(points, shear)
    # The rim alone would leave the peak an extrapolation, so the high fringes must show too.
    is_high = abs(model) > 0.25 * abs(model).max()
    cosine = np.cos(compute_error(parameters)[is_high])
    if cosine.sum() < denoised_cosine[*np.rint(points[is_high]).astype(np.intp).T].sum():
        return None
    score = cosine.sum() / math.sqrt(len(cosine) + 1)
    if score < _MIN_FRINGE_SCORE or not 0.9 < ellipse.length / start.length < 1.8:
        return None
    return ellipse, float(parameters[5] * abs(model).max())
