"""Which pixels belong to the part, and which of them show fringes."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.denoising.estimation import Estimate
from unspeckle.inspection.footprints import dilate_mask

_MIN_COHERENCE = 0.3
_COHERENCE_STRIDE = 4  # pixels
_MIN_REGION_AREA = 40**2  # pixels
_MIN_REGION_WIDTH = 24
_MIN_CONSTANT_AREA = 64
_CONSTANT_MARGIN = 3  # pixels beside a constant area in which the de-noised phase is biased
_MIN_BACKGROUND_PERIMETER = 0.5  # the fraction of the frame's edge that a background occupies


class Coverage(NamedTuple):
    """Maps of pixels. Each is a subset of the one before it.

    Attributes:
        part: The pixels that must be inspected.
        has_data: Those that were measured.
        is_tracked: Those at which the de-noised phase is valid.
        has_fringes: Those that lie in no area of low coherence.
        is_searchable: Those in a region that is large enough to show a defect.
    """

    part: BoolArray
    has_data: BoolArray
    is_tracked: BoolArray
    has_fringes: BoolArray
    is_searchable: BoolArray


def classify_pixels(phase: FloatArray, estimate: Estimate, mask: BoolArray | None) -> Coverage:
    """Sort the pixels of a map by how much they show.

    Args:
        phase: The raw phase, [rows, columns] in radians; NaN is no data.
        estimate: The de-noised `phase`.
        mask: [rows, columns], True on the part. None takes the pixels with data.
    """
    has_data = np.isfinite(phase) if mask is None else np.isfinite(phase) & mask
    part = has_data if mask is None else mask
    is_filled = _find_filled_border(phase, has_data & ~estimate.valid)
    if is_filled.any():
        is_filled = dilate_mask(is_filled, _CONSTANT_MARGIN)
        has_data = has_data & ~is_filled
        # A constant area that does not surround the part may be a saturated area of it.
        edge = np.concatenate([is_filled[[0, -1]].ravel(), is_filled[:, [0, -1]].ravel()])
        if mask is None and edge.mean() > _MIN_BACKGROUND_PERIMETER:
            part = has_data
    is_tracked = has_data & estimate.valid
    has_fringes = is_tracked & ~_find_weak_areas(estimate.coherence)
    return Coverage(part, has_data, is_tracked, has_fringes, _remove_small_regions(has_fringes))


def _find_filled_border(phase: FloatArray, is_invalid: BoolArray) -> BoolArray:
    """Return the invalid areas of exactly constant phase that reach the edge of the frame."""
    if not is_invalid.any():
        return is_invalid
    is_constant = np.zeros(phase.shape, bool)
    is_constant[1:, 1:] = (phase[1:, 1:] == phase[:-1, 1:]) & (phase[1:, 1:] == phase[1:, :-1])
    if is_constant.sum() < _MIN_CONSTANT_AREA:
        return np.zeros(phase.shape, bool)
    is_constant[0] = is_constant[1]
    is_constant[:, 0] = is_constant[:, 1]
    labels, count = ndimage.label(is_constant)
    areas = np.bincount(labels.ravel())
    is_filled = np.zeros(count + 1, bool)
    is_filled[labels[[0, -1]]] = is_filled[labels[:, [0, -1]]] = True
    is_filled &= areas >= _MIN_CONSTANT_AREA
    is_filled &= np.bincount(labels[is_invalid], minlength=count + 1) > areas / 2
    is_filled[0] = False
    return np.asarray(is_filled[labels])


def _find_weak_areas(coherence: FloatArray) -> BoolArray:
    """Return the areas of low coherence, less those so narrow that steep fringes explain them."""
    stride = _COHERENCE_STRIDE
    is_weak = ndimage.grey_opening(coherence[::stride, ::stride] < _MIN_COHERENCE, 5)
    rows, columns = coherence.shape
    return np.asarray(is_weak.repeat(stride, 0).repeat(stride, 1)[:rows, :columns])


def _remove_small_regions(mask: BoolArray) -> BoolArray:
    if mask.all():
        return mask & (mask.size >= _MIN_REGION_AREA and min(mask.shape) >= _MIN_REGION_WIDTH)
    labels = ndimage.label(mask)[0]
    widths = [min(x.stop - x.start for x in window) for window in ndimage.find_objects(labels)]
    is_large = np.bincount(labels.ravel()) >= _MIN_REGION_AREA
    is_large &= np.array([0, *widths]) >= _MIN_REGION_WIDTH
    return np.asarray(is_large[labels])
