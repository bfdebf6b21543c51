"""Lobes of phase that stand out from the whole part, wherever the frame cuts them.

The matched filters need the part all round a defect, and a polynomial of high degree follows a
lobe at the edge. Here the background is stiff, and is fitted without the outliers. A lobe is told
from the design by its topology: a clamp's phase rises into its corner and decays slowly, a ridge
does not close, and a disturbed strip is shallow and widespread. All maps are [rows, columns] of
cells.
"""

import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.inspection.deformation import remove_global_deformation
from unspeckle.inspection.footprints import (
    Footprint,
    create_region_footprint,
    dilate_mask,
    get_bounding_window,
    get_window_origin,
    measure_extent,
)
from unspeckle.inspection.rules import (
    MIN_LOBE_PEAK,
    MIN_SEGMENT_FILL,
    find_corners,
    get_strip_width,
    is_alone_on_edge,
    is_compact_region,
    measure_depth,
)

_MAX_SAMPLE_COUNT = 12_000
# The background's total degree. A low one extrapolates under a wide lobe, and a high one
# follows a strong global deformation.
_DEGREES = (1, 3, 5)
_ITERATION_COUNT = 3
_OUTLIER_SCORE = 3.0
_MIN_OUTLIER_PHASE = 0.5  # radians
_MIN_LOBE_SCORE = 7.0  # the peak over the robust σ of the whole part about its background
_MIN_CLOSURE = 1.0  # radians by which the phase falls between a lobe's peak and any corner
_OUTLINE_FRACTION = 0.15  # of the peak
_OUTLINE_SCORE = 5.0
_MIN_OUTLINE_PHASE = 1.0  # radians
_MAX_TAIL_AREA = 4.8  # over that above half the peak: 2.7 for a Gaussian, 7.5 for an exponential
_REBOUND_FRACTIONS = (0.18, 0.7)  # of the peak
_MIN_REBOUND_SCORE = 3.0
_MIN_LONE_DEPTH = 0.25  # in widths of the strip
_MAX_CLAMP_AREA = 0.05  # over the frame's
_MAX_BACKGROUND_BEND = 0.6  # over the lobe's peak
_GAP_WIDTH = 1  # samples; a line of zero phase parts the lobes of one defect
_MAX_LOBE_COUNT = 12


class LobeKind(Enum):
    """What may explain a lobe, other than a defect."""

    DISTINCT = auto()  # nothing
    STRIP = auto()
    CLAMP = auto()


class Lobe(NamedTuple):
    """A lobe with its neighbours."""

    footprint: Footprint
    kind: LobeKind


def find_prominent_lobes(phase: FloatArray, has_fringes: BoolArray) -> Iterator[Lobe]:
    """Yield the compact lobes of over half a fringe that far exceed the rest of the part.

    Args:
        phase: The de-noised, unwrapped phase in radians; NaN where it is invalid.
        has_fringes: True in the cells that show the part's deformation.
    """
    step = math.ceil(math.sqrt(has_fringes.sum() / _MAX_SAMPLE_COUNT + 1e-9))
    samples = np.where(has_fringes[::step, ::step], phase[::step, ::step], np.nan)
    is_valid = np.isfinite(samples)
    if not is_valid.any():
        return
    is_used = np.zeros_like(is_valid)
    strip_width = get_strip_width(has_fringes) / step
    for index, (relief, spread) in enumerate(_iterate_reliefs(samples, is_valid)):
        for region, kind in _iterate_lobe_regions(
            relief, spread, is_valid, is_used, strip_width, is_planar=_DEGREES[index] == 1
        ):
            # Under an area that it has given up, the background can bend and leave a false lobe.
            bend = _measure_bend(samples - relief, region & is_valid)
            if bend > _MAX_BACKGROUND_BEND * abs(relief[region]).max():
                continue
            is_used |= region & (kind == LobeKind.DISTINCT)
            cells = region.repeat(step, 0).repeat(step, 1)[: len(phase), : phase.shape[1]]
            window = get_bounding_window(np.argwhere(cells))
            origin = get_window_origin(window)
            yield Lobe(create_region_footprint(cells[window], origin, 0.3, "anomaly"), kind)


def _iterate_reliefs(
    samples: FloatArray, is_valid: BoolArray
) -> Iterator[tuple[FloatArray, float]]:
    """Yield `samples` less each background, with 0 if invalid, and their robust σ about it."""
    is_inlier = is_valid
    for degree in _DEGREES:
        for _ in range(_ITERATION_COUNT):
            relief = np.nan_to_num(remove_global_deformation(samples, is_inlier, degree))
            spread = 1.48 * float(np.median(abs(relief[is_valid])))
            is_outlier = abs(relief) > max(_OUTLIER_SCORE * spread, _MIN_OUTLIER_PHASE)
            previous = is_inlier
            is_inlier = is_valid & ~dilate_mask(is_outlier, 2)
            if (is_inlier != previous).mean() < 0.01:
                break
        yield relief, spread


def _iterate_lobe_regions(
    relief: FloatArray,
    spread: float,
    is_valid: BoolArray,
    is_used: BoolArray,
    strip_width: float,
    *,
    is_planar: bool,
) -> Iterator[tuple[BoolArray, LobeKind]]:
    """Yield the fields of `Lobe` for each peak that is not in `is_used`. Lengths are samples.

    Each clamp that is found is added to `is_used`. Unless the background `is_planar`, it rings
    beside a peak, so a rebound is no evidence.
    """
    height = abs(relief)
    is_peak = height > max(MIN_LOBE_PEAK, _MIN_LOBE_SCORE * spread)
    if not is_peak.any():
        return
    is_peak &= height == ndimage.maximum_filter(height, 5)
    is_corner = find_corners(is_valid, 0) | _find_lost_corners(is_valid)
    depth = measure_depth(is_valid)
    is_beside_gap = dilate_mask(~is_valid, 2)
    peaks = sorted(map(tuple, np.argwhere(is_peak).tolist()), key=lambda peak: -height[peak])
    for peak in peaks[:_MAX_LOBE_COUNT]:
        if is_used[peak]:
            continue
        signed = relief * np.sign(relief[peak])
        summit = _select_component(signed > height[peak] - _MIN_CLOSURE, peak)
        body = _select_component(signed > height[peak] / 2, peak)
        # A segment of a disc fills its bounding box, unlike an oblique ridge.
        fill = body[get_bounding_window(np.argwhere(body))].mean()
        is_cut = bool(depth[body].min() <= 1 and fill > MIN_SEGMENT_FILL)
        is_summit = signed[summit].max() <= height[peak]
        if not (is_summit and is_compact_region(body, is_valid, is_cut=is_cut)):
            continue
        length = measure_extent(body) - 1
        is_at_corner = depth[peak] <= 2 and is_corner[dilate_mask(body, length // 3 + 1)].any()
        tail = _select_component(signed > _OUTLINE_FRACTION * height[peak], peak)
        # A shear moves a clamp's peak along the edge, but its phase still decays slowly.
        has_long_tail = is_at_corner and tail.sum() > _MAX_TAIL_AREA * body.sum()
        has_rebound = is_planar and is_at_corner and _has_rebound(signed, body, is_corner, spread)
        if not has_rebound and (has_long_tail or is_corner[summit].any()):
            # A background of higher degree would hide the tail.
            is_used |= dilate_mask(body, length) & has_long_tail
            yield body, LobeKind.CLAMP
            continue
        level = max(_OUTLINE_FRACTION * height[peak], _OUTLINE_SCORE * spread, _MIN_OUTLINE_PHASE)
        is_high = height > level
        is_near = dilate_mask(body, length)
        region = _select_component(dilate_mask(is_high, _GAP_WIDTH) & is_near, peak)
        # The fringes of a strip are frayed, and then only the lobe's own depth counts.
        is_evidence = body if is_beside_gap[body].any() else region & is_high
        relative_depth = depth[is_evidence].max() / strip_width
        is_alone = not is_beside_gap[region].any() and is_alone_on_edge(
            region, is_high | ~is_valid, depth <= strip_width
        )
        is_distinct = has_rebound or relative_depth > (_MIN_LONE_DEPTH if is_alone else 1)
        yield region, LobeKind.DISTINCT if is_distinct else LobeKind.STRIP


def _has_rebound(signed: FloatArray, body: BoolArray, is_corner: BoolArray, spread: float) -> bool:
    """Return whether a weaker trough lies beside `body`, away from the corner.

    The plate round a defect bends back. A clamp's phase decays without overshoot.
    """
    length = measure_extent(body)
    is_beside = dilate_mask(body, 2 * length) & ~dilate_mask(is_corner, length)
    is_trough = is_beside & (signed == ndimage.minimum_filter(signed, 2 * length + 1))
    depth = -signed.min(where=is_trough, initial=0)
    low, high = signed[body].max() * np.array(_REBOUND_FRACTIONS)
    return bool(max(low, _MIN_REBOUND_SCORE * spread) < depth < high)


def _measure_bend(values: FloatArray, region: BoolArray) -> float:
    """Return the range of `values` about their best plane within `region`."""
    terms = np.c_[np.argwhere(region), np.ones(region.sum())]
    return float(np.ptp(values[region] - terms @ np.linalg.lstsq(terms, values[region])[0]))


def _find_lost_corners(is_valid: BoolArray) -> BoolArray:
    """Return the samples in and beside each small invalid area in a corner of the frame."""
    labels = ndimage.label(~is_valid)[0]
    corners = labels[[0, 0, -1, -1], [0, -1, 0, -1]]
    is_small = np.bincount(labels.ravel())[corners] < _MAX_CLAMP_AREA * labels.size
    return dilate_mask(np.isin(labels, corners[is_small & (corners > 0)]), 2)


def _select_component(mask: BoolArray, index: tuple[int, ...]) -> BoolArray:
    labels = ndimage.label(mask)[0]
    return np.asarray(labels == labels[index])
