"""Detection rules that need no training, for what the segmentation network leaves unexplained.

All maps are [rows, columns] of cells.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.inspection.features import CELL_SIZE
from unspeckle.inspection.footprints import (
    Footprint,
    create_region_footprint,
    dilate_mask,
    draw_images,
    fill_holes,
    get_bounding_window,
    get_window_origin,
    measure_extent,
    remove_shear,
)
from unspeckle.inspection.matched_filters import Response, combine_scales

_MIN_LOST_AREA = 18  # cells; a glint or a dark speckle spoils less, and more once it is smoothed
_MAX_GLINT_AREA = 12  # cells, on a map that is not smoothed
_MAX_LOST_AGREEMENT = 0.5  # on a part whose fringes are weak everywhere, a gap is low coverage
_MAX_DROPOUT_AGREEMENT = 0.25
_DROPOUT_SCORE = 6.0
_NARROW_DROPOUT_SCORE = 9.0
_MIN_BITE_DEPTH = 0.4  # in widths of the strip along the edge
MIN_SEGMENT_FILL = 0.62  # of its bounding box; a segment of a disc fills 2/3 or more
_MIN_BACKGROUND_AREA = 0.12  # over the area with data
_MAX_CORNER_FILL = 0.95
_CROWDED_SLOPE = 0.15  # radians a cell
_STRONG_SCORE = 14.0
_STRONG_AMPLITUDE = 1.5  # radians
_WEAK_SCORE = 4.0
_WEAK_FRACTION = 0.25  # of its peak amplitude, at which a disturbance ends
MIN_LOBE_PEAK = math.pi
_LOBE_FRACTION = 0.5
_STRIP_WIDTH = 44 // CELL_SIZE  # instruments disturb a strip of up to this width along the frame
_MIN_LONE_AREA = 60  # cells
_EDGE_CONTEXT = 5  # in lengths of a disturbance
_MAX_NEIGHBOUR_AREA = 0.2  # over the area of a disturbance
STRUCTURE_LENGTH = 0.6  # over the part's size; a longer feature that reaches an edge is design
_CLAMP_RADIUS = 0.06  # over the part's size


def find_gaps(
    has_data: BoolArray,
    has_fringes: BoolArray,
    agreement: FloatArray,
    is_explained: BoolArray,
    noise_step: int,
    shear: FloatArray,
    is_clamp: BoolArray,
) -> Iterator[Footprint]:
    """Yield the areas without fringes that the part encloses, or that bite into its edge.

    Args:
        has_data: True in the cells that were measured and are not masked.
        has_fringes: True in the cells that show the part's deformation.
        agreement: The contrast of the fringes, relative to its mean over the part.
        is_explained: True in the cells that show a defect which is already reported.
        noise_step: The cells between independent samples of the noise.
        shear: In cells, as (rows, columns). Zeros if it is unknown.
        is_clamp: The result of `find_lost_clamps`.
    """
    has_fringes = has_fringes & ~_find_dropouts(agreement, has_fringes, noise_step)
    is_lost = has_data & ~has_fringes
    if not is_lost.any():
        return
    is_enclosed = fill_holes(has_fringes)
    is_bite = _find_bites(is_lost & ~is_enclosed & ~is_clamp, has_data, has_fringes, noise_step)
    is_lost = is_lost & is_enclosed | is_bite
    is_interior = _find_interior(has_fringes) | is_bite
    is_gap = np.zeros_like(is_lost)
    min_area = _MIN_LOST_AREA * noise_step**3 if noise_step > 1 else _MAX_GLINT_AREA
    labels = ndimage.label(is_lost)[0]
    for label, window in enumerate(ndimage.find_objects(labels), 1):
        region = labels[window] == label
        area = (region & ~is_explained[window]).sum()
        is_large = area > max(min_area, region.sum() / 2)
        # Lighting fades towards the edge, so weak fringes there are no defect.
        limit = _MAX_DROPOUT_AGREEMENT if is_bite[window][region].any() else _MAX_LOST_AGREEMENT
        is_distinct = agreement[window][region].mean() < limit
        if is_large and is_distinct and is_interior[window][region].any():
            is_gap[window] |= region
    if not is_gap.any():
        return
    # One defect leaves two gaps, which may overlap. The rest have no partner.
    on_part = [
        replace(x, is_on_part=True)
        for x in _iterate_gaps(remove_shear(is_gap, shear), _MIN_LOST_AREA / 2)
    ]
    yield from on_part
    is_paired = draw_images(on_part, shear, is_gap.shape)
    yield from (x for x in _iterate_gaps(is_gap, 0) if not is_paired[*x.cells.T].any())


def _find_bites(
    is_lost: BoolArray,
    has_data: BoolArray,
    has_fringes: BoolArray,
    noise_step: int,
) -> BoolArray:
    """Return the compact areas of `is_lost` at the edge, as a steep defect leaves there.

    A background is long, a strip is shallow and widespread, and an unlit corner is concave or
    square.
    """
    is_bite = np.zeros_like(is_lost)
    # An instrument that smooths its maps frays the whole width of its strip.
    strip_width = get_strip_width(has_fringes)
    min_depth = strip_width * (1 if noise_step > 1 else _MIN_BITE_DEPTH)
    if is_lost.sum() < min(min_depth**2, _MIN_LONE_AREA):
        return is_bite
    depth = measure_depth(has_data)
    is_corner = find_corners(has_data, 0)
    labels = ndimage.label(ndimage.grey_opening(is_lost, 5))[0]
    for label in np.unique(labels[labels > 0]):
        region = labels == label
        may_be_strip = noise_step > 1 or is_corner[region].any() or region.sum() < _MIN_LONE_AREA
        if depth[region].max() <= min_depth and (
            may_be_strip or not is_alone_on_edge(region, is_lost, depth <= strip_width)
        ):
            continue
        fill = region[get_bounding_window(np.argwhere(region))].mean()
        if fill < MIN_SEGMENT_FILL or not is_compact_region(region, has_data, is_cut=True):
            continue
        if not (is_corner[region].any() and fill > _MAX_CORNER_FILL):
            is_bite |= region
    # Where a background surrounds the part, the frame cuts it into compact pieces too.
    return is_bite & ((is_lost & ~is_bite).sum() < _MIN_BACKGROUND_AREA * has_data.sum())


def find_lost_clamps(has_data: BoolArray, has_fringes: BoolArray, slopes: FloatArray) -> BoolArray:
    """Return the areas in a corner towards which the fringes crowd until they are lost.

    Args:
        has_data: True in the cells that were measured and are not masked.
        has_fringes: True in the cells that show the part's deformation.
        slopes: [2, rows, columns]: the slope of the phase along y and x, in radians a cell.
    """
    is_clamp = np.zeros_like(has_data)
    is_lost = has_data & ~has_fringes
    if is_lost.sum() < _MIN_LOST_AREA:
        return is_clamp
    labels = ndimage.label(is_lost)[0]
    for label in np.unique(labels[find_corners(has_data, 0) & is_lost]):
        region = labels == label
        ring = dilate_mask(region, 8) & ~dilate_mask(region, 3) & has_fringes
        slope = np.hypot(*slopes)
        limit = max(_CROWDED_SLOPE, 1.5 * float(np.quantile(slope[has_fringes], 0.9)))
        if ring.any() and np.median(slope[ring]) > limit and is_compact_region(region, has_data):
            is_clamp |= region
    return is_clamp


def _iterate_gaps(is_gap: BoolArray, min_area: float) -> Iterator[Footprint]:
    labels = ndimage.label(is_gap)[0]
    for label, window in enumerate(ndimage.find_objects(labels), 1):
        region = labels[window] == label
        if region.sum() > min_area:
            yield create_region_footprint(region, get_window_origin(window), 0.2, "decorrelated")


def _find_dropouts(agreement: FloatArray, has_fringes: BoolArray, noise_step: int) -> BoolArray:
    """Return the small patches of noise that the de-noiser bridged as if they had fringes."""
    is_dropout = np.zeros_like(has_fringes)
    # The narrow window needs a higher score, as single dark speckles lower its mean.
    windows = [(5 * noise_step, _DROPOUT_SCORE)] + [(3, _NARROW_DROPOUT_SCORE)] * (noise_step == 1)
    for size, score in windows:
        weight = ndimage.uniform_filter(has_fringes.astype(np.float32), size)
        local = ndimage.uniform_filter(agreement * has_fringes, size) / (weight + 1e-6)
        samples = local[::4, ::4][has_fringes[::4, ::4]]
        if not samples.size:
            break
        lower, median = np.quantile(samples, (0.16, 0.5))
        limit = min(_MAX_DROPOUT_AGREEMENT, median - score * (median - lower))
        is_core = has_fringes & (local < limit)
        if is_core.any():
            is_dropout |= ndimage.binary_propagation(is_core, mask=has_fringes & (local < 0.65))
    return is_dropout


def find_low_agreement(agreement: FloatArray, has_data: BoolArray, noise_step: int) -> BoolArray:
    """Return the cells round which the de-noised phase fits the raw phase unusually badly.

    Args:
        agreement: The contrast of the fringes, relative to its mean over the part.
        has_data: True in the cells that were measured and are not masked.
        noise_step: The cells between independent samples of the noise.
    """
    local = ndimage.uniform_filter(np.where(has_data, agreement, np.float32(1)), 4 * noise_step)
    lower, median = np.quantile(local[::4, ::4], (0.16, 0.5))
    return np.asarray(has_data & (local < min(0.7, median - _DROPOUT_SCORE * (median - lower))))


def find_discontinuities(
    is_cut: BoolArray, has_fringes: BoolArray, is_explained: BoolArray
) -> Iterator[Footprint]:
    """Yield the lines across which the fringes do not continue, as at a through-crack.

    Args:
        is_cut: True in the cells that have fringes, but that the unwrapper left out.
        has_fringes: True in the cells that show the part's deformation.
        is_explained: True in the cells that show a defect which is already reported.
    """
    if not is_cut.any():
        return
    is_new = _find_interior(has_fringes) & ~is_explained
    labels = ndimage.label(is_cut, np.ones((3, 3)))[0]
    for label, window in enumerate(ndimage.find_objects(labels), 1):
        region = labels[window] == label
        if is_new[window][region].sum() > max(2 * _MIN_LOST_AREA, region.sum() / 2):
            yield create_region_footprint(region, get_window_origin(window), 0.1, "anomaly")


def find_strong_anomalies(
    responses: list[Response], has_fringes: BoolArray, is_explained: BoolArray
) -> Iterator[Footprint]:
    """Yield the strong local disturbances of the phase that nothing explains.

    A disturbance is explained if it belongs to a reported defect, runs across the part as a
    stiffener does, stays within a strip along the edge, or reaches into a corner as a clamp's does.

    Args:
        responses: The matched filters' output at the scales beyond the grain of the noise.
        has_fringes: True in the cells that show the part's deformation.
        is_explained: True in the cells that show a defect which is already reported.
    """
    shape = has_fringes.shape
    size = math.sqrt(has_fringes.sum())
    responses = [x for x in responses if x.width < size / 20]
    is_seed = (combine_scales(responses, _STRONG_SCORE, shape) > _STRONG_AMPLITUDE) & ~is_explained
    if not is_seed.any():
        return
    is_interior = _find_interior(has_fringes)
    is_accounted = is_explained | find_corners(has_fringes)
    amplitude = combine_scales(responses, _WEAK_SCORE, shape)
    is_seed &= is_interior
    while is_seed.any():
        peak = np.unravel_index(np.argmax(amplitude * is_seed), shape)
        labels = ndimage.label(amplitude > _WEAK_FRACTION * amplitude[peak])[0]
        region = labels == labels[peak]
        (window,) = ndimage.find_objects(region.astype(np.uint8))
        is_long = math.hypot(*region[window].shape) > STRUCTURE_LENGTH * size
        is_structure = is_long and not is_interior[region].all()
        if not (is_structure or is_accounted[region].any()):
            yield create_region_footprint(region[window], get_window_origin(window), 0.3, "anomaly")
        is_accounted = is_accounted | region
        is_seed &= ~region


def find_closed_lobes(
    local: FloatArray, has_fringes: BoolArray, is_explained: BoolArray
) -> Iterator[Footprint]:
    """Yield the compact lobes of over half a fringe. A ridge or a clamp's phase has no closed lobe.

    Args:
        local: The de-noised phase less the global deformation, in radians; NaN if it is invalid.
        has_fringes: True in the cells that show the part's deformation.
        is_explained: True in the cells that show a reported defect or a stiffener.
    """
    local = np.nan_to_num(local)
    is_seed = (abs(local) > MIN_LOBE_PEAK) & has_fringes & ~is_explained
    if not is_seed.any():
        return
    is_seed &= _find_interior(has_fringes)
    is_edge = ~ndimage.minimum_filter(fill_holes(has_fringes), 3, mode="constant")
    while is_seed.any():
        peak = np.unravel_index(np.argmax(abs(local) * is_seed), local.shape)
        labels = ndimage.label(local / local[peak] > _LOBE_FRACTION)[0]
        region = labels == labels[peak]
        is_seed &= ~region
        if region.sum() <= 4 * _MIN_LOST_AREA or (region & (is_edge | is_explained)).any():
            continue
        if is_compact_region(region, has_fringes):
            window = get_bounding_window(np.argwhere(region))
            yield create_region_footprint(region[window], get_window_origin(window), 0.5, "anomaly")


def is_alone_on_edge(region: BoolArray, is_disturbed: BoolArray, is_strip: BoolArray) -> bool:
    """Return whether `is_strip` is undisturbed beside `region`, unlike an instrument's strip."""
    length = measure_extent(region)
    is_beside = is_strip & dilate_mask(region, _EDGE_CONTEXT * length) & ~dilate_mask(region, 3)
    return bool(is_disturbed[is_beside].sum() < _MAX_NEIGHBOUR_AREA * region.sum())


def is_compact_region(region: BoolArray, is_part: BoolArray, *, is_cut: bool = False) -> bool:
    """Return whether `region` is neither a thin line, nor as long as a feature of the design.

    With `is_cut`, at least half of it may lie beyond the edge of the part.
    """
    length = measure_extent(region)
    is_short = length < STRUCTURE_LENGTH * math.sqrt(is_part.sum())
    return bool(is_short and (1 + is_cut) * region.sum() > 0.25 * length**2)


def measure_depth(has_fringes: BoolArray) -> FloatArray:
    """Return each cell's distance from the edge of the part, whose bays count as the part."""
    filled = has_fringes.copy()
    for axis in (0, 1):
        is_before = np.flip(np.logical_or.accumulate(np.flip(has_fringes, axis), axis), axis)
        filled |= is_before & np.logical_or.accumulate(has_fringes, axis)
    return np.asarray(ndimage.distance_transform_cdt(np.pad(filled, 1))[1:-1, 1:-1], np.float32)


def get_strip_width(has_fringes: BoolArray) -> int:
    """Return the width in cells of the strip along the edge of the part `has_fringes`."""
    return min(_STRIP_WIDTH, max(round(math.sqrt(has_fringes.sum()) / 7), 1))


def _find_interior(has_fringes: BoolArray) -> BoolArray:
    """Return the cells of the part that lie beyond the strip along its edge."""
    width = get_strip_width(has_fringes)
    is_part = fill_holes(has_fringes)
    return np.asarray(ndimage.minimum_filter(is_part, 2 * width + 1, mode="constant"))


def find_corners(mask: BoolArray, radius: float = _CLAMP_RADIUS) -> BoolArray:
    """Return the cells within `radius`, over the size of `mask`, of its diagonal extremes."""
    rows, columns = np.nonzero(mask)
    corners = np.zeros(mask.shape, bool)
    for diagonal in (rows + columns, rows - columns):
        extremes = [diagonal.argmin(), diagonal.argmax()]
        corners[rows[extremes], columns[extremes]] = True
    return dilate_mask(corners, max(round(radius * math.sqrt(len(rows))), 1))
