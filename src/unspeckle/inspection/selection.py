"""Which of the network's candidates are reported.

The confidence that a candidate needs falls with the independent evidence for it, and rises at the
part's edge, where strips and clamps resemble defects. All maps are [rows, columns] of cells.
"""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.inspection.footprints import (
    CellIndices,
    Footprint,
    create_region_footprint,
    dilate_mask,
    expand_window,
    get_bounding_window,
    get_image_cells,
    get_window_origin,
)
from unspeckle.inspection.matched_filters import (
    GAUSSIAN_DIAMETER,
    Response,
    combine_scales,
    compute_score_threshold,
    find_significant_cells,
    measure_score,
)
from unspeckle.inspection.rules import (
    STRUCTURE_LENGTH,
    find_corners,
    get_strip_width,
    measure_depth,
)

# The confidences, as logits, that a candidate needs.
# Where the noise is not plain, a weak one needs less as its score exceeds the filters' threshold.
_CLUTTER_CONFIDENCE = (5.0, 3.0, 1.4, 0.6)
_CLUTTER_EXCESS = (-1.5, 0.0, 3.0, 8.0)  # standard deviations
_EDGE_CONFIDENCE = 3.0
_INTERIOR_CONFIDENCE = 2.0
SIGNIFICANT_CONFIDENCE = 1.0  # a matched filter also finds it, or it has lost its fringes
_LOBE_CONFIDENCE = 0.7  # it lies on a prominent lobe
VERIFIED_CONFIDENCE = -1.5  # it is also isolated in plain noise, or a closed form explains it

_FAINT_CONFIDENCE = VERIFIED_CONFIDENCE + 0.1
_NO_CONFIDENCE = -100.0
_FAINT_MARGIN = 0.2  # standard deviations above significance, without the network's support

_LOCATING_SCALE_COUNT = 6
_SIDE_LOBE_RADIUS = 30  # cells
_MAX_PROMINENT_COUNT = 3
_MAX_NOISE_RATIO = 1.5  # of a scale's clutter to that of the finest, if both are only noise
_MIN_DATA_FRACTION = 0.25
_MAX_CLAMP_FRACTION = 0.6
_PROMINENT_SCORE = 15.0
_PROMINENT_AMPLITUDE = 2.0  # radians; a large defect raises the clutter at its own scale
_MIN_LOST_DEPTH = 0.75  # in widths of the strip along the edge
_MIN_FITTED_DEPTH = 0.5
_MAX_SPECK_AREA = 120  # cells
_MIN_LOST_COUNT = 20  # cells


def select_footprints(
    candidates: list[Footprint],
    responses: list[Response],
    has_data: BoolArray,
    has_fringes: BoolArray,
    shear: FloatArray,
    is_cluttered: BoolArray,
    is_lobe: BoolArray,
    is_clamp: BoolArray,
) -> list[Footprint]:
    """Return the `candidates` that are confident enough.

    Args:
        candidates: The network's footprints.
        responses: The matched filters' output at the scales beyond the grain of the noise.
        has_data: True in the cells that were measured and are not masked.
        has_fringes: True in the cells that show the part's deformation.
        shear: In cells, as (rows, columns). Zeros if it is unknown.
        is_cluttered: True where the noise is not plain: on a stiffener, and everywhere on a map
            that the instrument has smoothed, which turns bad speckles into bumps.
        is_lobe: True in and round the lobes of `find_prominent_lobes`.
        is_clamp: The result of `find_lost_clamps`.
    """
    is_significant = find_significant_cells(responses, has_fringes)
    is_above_noise = find_significant_cells(_select_plain_scales(responses), has_fringes)
    is_above_noise &= ~is_cluttered
    depth = measure_depth(has_fringes) / get_strip_width(has_fringes)
    threshold = compute_score_threshold(int(has_fringes.sum()))
    is_corner = find_corners(has_fringes)
    max_strip_defect_length = STRUCTURE_LENGTH * np.sqrt(has_fringes.sum())
    is_lost = has_data & ~has_fringes
    is_prominent = combine_scales(responses, _PROMINENT_SCORE, has_data.shape) > 0
    is_prominent |= combine_scales(responses, 3, has_data.shape) > _PROMINENT_AMPLITUDE

    def get_required_confidence(footprint: Footprint) -> float:
        cells = get_image_cells(footprint, shear, has_data.shape)
        if has_data[*cells.T].sum() <= _MIN_DATA_FRACTION * len(cells):
            return np.inf
        if is_clamp[*cells.T].mean() > _MAX_CLAMP_FRACTION:
            return _CLUTTER_CONFIDENCE[0]
        depths = depth[*cells.T]
        if depths.max() <= 1 and np.ptp(cells, axis=0).max() > max_strip_defect_length:
            return np.inf
        is_in_corner = is_corner[*cells.T].any() and depths.min() < 0.2
        if (depths[is_lost[*cells.T]] > _MIN_LOST_DEPTH).sum() > _MIN_LOST_COUNT:
            return SIGNIFICANT_CONFIDENCE
        centre = footprint.cells.mean(0)
        is_fitted = footprint.is_closed_form and ((centre > -1) & (centre < has_data.shape)).all()
        # A piece of a disturbed strip can resemble an edge disbond.
        is_fitted = is_fitted and (depths.max() > 1 or _is_isolated(cells, is_significant))
        clutter_confidence = -np.inf
        if is_prominent[*cells.T].any():
            is_speck = len(footprint.cells) < _MAX_SPECK_AREA and is_cluttered[*cells.T].any()
            if is_fitted and depths.max() > _MIN_FITTED_DEPTH and not is_speck:
                return -np.inf
        elif is_cluttered[*cells.T].mean() > 0.25:
            excess = measure_score(responses, cells) - threshold
            clutter_confidence = float(np.interp(excess, _CLUTTER_EXCESS, _CLUTTER_CONFIDENCE))
        if is_above_noise[*cells.T].any() and np.isinf(clutter_confidence):
            if is_fitted:
                return VERIFIED_CONFIDENCE
            is_distinct = np.median(depths) > 0.5 or (
                is_prominent[*cells.T].any() and not is_in_corner
            )
            if is_distinct and _is_isolated(cells, is_significant):
                return VERIFIED_CONFIDENCE
        is_plain = is_significant[*cells.T] & ~is_cluttered[*cells.T]
        interior = SIGNIFICANT_CONFIDENCE if is_plain.any() else _INTERIOR_CONFIDENCE
        relative_depth = 0 if is_in_corner else np.quantile(depths, 0.75)
        if np.isfinite(clutter_confidence):
            interior = clutter_confidence
        edge = max(interior, _EDGE_CONFIDENCE)
        required = float(np.interp(relative_depth, (0.45, 1.05), (edge, interior)))
        return min(required, _LOBE_CONFIDENCE) if is_lobe[*cells.T].mean() > 0.25 else required

    return [x for x in candidates if x.confidence > get_required_confidence(x)]


def find_prominent_candidates(
    responses: list[Response], is_explained: BoolArray, shear: FloatArray
) -> list[Footprint]:
    """Outline roughly the strongest disturbances that the network has passed over.

    They have no confidence, so each is reported only if a closed form then explains it.

    Args:
        responses: The matched filters' output at the scales beyond the grain of the noise.
        is_explained: True in the cells that show a defect which is already reported.
        shear: In cells, as (rows, columns).
    """
    # The finest scales at which a disturbance stands out locate it best.
    amplitude = combine_scales(
        responses[:_LOCATING_SCALE_COUNT], _PROMINENT_SCORE / 2, is_explained.shape
    )
    is_seed = (
        combine_scales(responses[:_LOCATING_SCALE_COUNT], _PROMINENT_SCORE, is_explained.shape) > 0
    )
    # The filters also respond beside a reported defect, with side lobes of under half its peak.
    side_lobes = 0.5 * ndimage.maximum_filter(amplitude * is_explained, 2 * _SIDE_LOBE_RADIUS + 1)
    is_seed &= ~dilate_mask(is_explained, 4) & (amplitude > side_lobes)
    candidates: list[Footprint] = []
    while is_seed.any() and len(candidates) < _MAX_PROMINENT_COUNT:
        peak = np.unravel_index(np.argmax(amplitude * is_seed), amplitude.shape)
        labels = ndimage.label((amplitude > 0.6 * amplitude[peak]) & ~is_explained)[0]
        region = labels == labels[peak]
        is_seed &= ~dilate_mask(region, 6 + round(abs(shear).max()))
        window = get_bounding_window(np.argwhere(region))
        footprint = create_region_footprint(region[window], get_window_origin(window), 0.3, None)
        candidates.append(replace(footprint, confidence=_NO_CONFIDENCE, is_on_part=True))
    return candidates


def find_faint_candidates(responses: list[Response], has_fringes: BoolArray) -> list[Footprint]:
    """Outline the filters' highest peak, if it is significant and the noise is plain at all scales.

    Near the statistical limit the filters are more sensitive than the network.

    Args:
        responses: The matched filters' output at the scales beyond the grain of the noise.
        has_fringes: True in the cells that show the part's deformation.
    """
    if len(_select_plain_scales(responses)) < len(responses):
        return []
    depth = measure_depth(has_fringes)
    strip_width = get_strip_width(has_fringes)
    scores = [
        (x.score * (depth[:: x.step, :: x.step] > max(strip_width, GAUSSIAN_DIAMETER * x.width)), x)
        for x in responses
    ]
    score, response = max(scores, key=lambda pair: pair[0].max())
    if score.max() < compute_score_threshold(int(has_fringes.sum())) + _FAINT_MARGIN:
        return []
    centre = (np.array(np.unravel_index(score.argmax(), score.shape)) + 0.5) * response.step - 0.5
    rows, columns = np.ogrid[: has_fringes.shape[0], : has_fringes.shape[1]]
    region = (
        np.hypot(rows - centre[0], columns - centre[1]) < GAUSSIAN_DIAMETER / 2 * response.width
    )
    window = get_bounding_window(np.argwhere(region))
    footprint = create_region_footprint(region[window], get_window_origin(window), 0.3, None)
    return [replace(footprint, confidence=_FAINT_CONFIDENCE)]


def _select_plain_scales(responses: list[Response]) -> list[Response]:
    """Return the `responses` whose clutter is no more than noise."""
    return [x for x in responses if x.noise_level < _MAX_NOISE_RATIO * responses[0].noise_level]


def _is_isolated(cells: CellIndices, is_significant: BoolArray) -> bool:
    """Return whether the disturbance ends near `cells`, unlike a ridge or a clamp's."""
    radius = max(round(0.5 * np.sqrt(len(cells))), 4)
    window = expand_window(get_bounding_window(cells), 4 * radius)
    is_near = np.zeros(is_significant[window].shape, bool)
    is_near[*(cells - get_window_origin(window)).T] = True
    return bool(dilate_mask(is_near, radius)[is_significant[window]].mean() > 0.8)
