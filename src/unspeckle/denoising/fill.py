"""Finding areas that software or a saturated sensor filled with a constant."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.phase import TWO_PI, PhaseMap, wrap_phase
from unspeckle.denoising.pyramid import compute_local_maximum

MIN_FILL_AREA = 200  # pixels; a smaller constant patch is a few speckle grains
TOLERANCE = 1e-6  # radians; the rounding error of a float32 angle
MIN_DISCONTINUITY = 1e-3  # radians
MAX_QUANTISATION_STEP = TWO_PI / 32
SAMPLE_SIZE = 4096
MIN_GLINT_CELL_COUNT = 8  # squares of 2 x 2 equal pixels
MIN_GLINT_DOMINANCE = 4  # of that count, over the count of any other value
MAX_GLINT_FRACTION = 0.03  # of the pixels; more are an unlit area
GLINT_RADIUS = 8  # pixels from such a square, in which single pixels are saturated too


def exclude_filled_areas(source: PhaseMap) -> PhaseMap:
    """Return `source` with its filled areas marked as no data; `source` itself if it has none.

    A constant area is filled if the data beside it does not approach its value continuously. That
    holds for noise and for a cut-out, and not for a plateau of a noise-free or quantised map.
    """
    if not _may_have_filled_area(source):
        return source
    from scipy import ndimage  # slow to import, and most maps have no constant area

    radians = source.to_radians()
    is_equal_x = (abs(np.diff(radians)) <= TOLERANCE) & source.valid[:, 1:] & source.valid[:, :-1]
    is_equal_y = abs(np.diff(radians, axis=0)) <= TOLERANCE
    # Cells of 2 x 2 equal pixels overlap their neighbours, so a connected set has one value.
    cell_labels, label_count = ndimage.label(is_equal_x[1:] & is_equal_x[:-1] & is_equal_y[:, 1:])
    labels = np.pad(cell_labels, (0, 1))
    np.copyto(labels[1:], labels[:-1], where=labels[1:] == 0)
    np.copyto(labels[:, 1:], labels[:, :-1], where=labels[:, 1:] == 0)
    is_large = np.bincount(labels.ravel()) >= MIN_FILL_AREA
    is_large[0] = False
    if not is_large.any():
        return source
    is_filled = _find_discontinuous_labels(source, radians, labels * is_large[labels], label_count)
    if not is_filled.any():
        return source
    is_excluded = is_filled[labels]
    # A protrusion one pixel wide belongs to no cell.
    for view, is_equal in ((is_excluded, is_equal_y), (is_excluded.T, is_equal_x.T)):
        view[1:] |= view[:-1] & is_equal
        view[:-1] |= view[1:] & is_equal
    return source._replace(valid=source.valid & ~is_excluded)


def find_glints(phase: FloatArray, valid: BoolArray) -> BoolArray | None:
    """Return the saturated pixels of small spots, or None if there are none.

    A saturated pixel does not modulate, so an instrument gives all of them one phase. No other
    value fills so many squares of 2 x 2 pixels, and the data beside them does not approach it.

    Args:
        phase: Wrapped radians with shape [rows, columns].
        valid: True where `phase` holds data, with the same shape.
    """
    is_equal = (phase[:, 1:] == phase[:, :-1]) & valid[:, 1:]
    is_cell = is_equal[1:] & is_equal[:-1]
    if not MIN_GLINT_CELL_COUNT <= np.count_nonzero(is_cell) < phase.size / 8:
        return None
    rows, columns = np.divmod(np.flatnonzero(is_cell), is_cell.shape[1])
    cell_values = np.where(
        phase[rows, columns] == phase[rows + 1, columns], phase[rows, columns], np.nan
    )
    values, counts = np.unique(cell_values[np.isfinite(cell_values)], return_counts=True)
    second_count, first_count = np.sort([0, 0, *counts])[-2:]
    if first_count < max(MIN_GLINT_CELL_COUNT, MIN_GLINT_DOMINANCE * second_count):
        return None
    value = values[counts.argmax()]
    is_near = np.zeros_like(valid)
    is_near[rows, columns] = cell_values == value
    is_glint = compute_local_maximum(is_near, GLINT_RADIUS) & (phase == value) & valid
    if is_glint.mean() > MAX_GLINT_FRACTION:
        return None
    is_filled = _find_discontinuous_labels(
        PhaseMap(phase, valid), phase, is_glint.view(np.uint8), 1
    )
    return is_glint if is_filled[1] else None


def _find_discontinuous_labels(
    source: PhaseMap, radians: FloatArray, labels: NDArray[np.integer], label_count: int
) -> BoolArray:
    """Return for each label, from 0, whether the data beside that constant area steps away."""
    total, count = np.zeros((2, label_count + 1))
    is_constant = labels > 0
    is_outside = source.valid & ~is_constant
    for rotation_count in range(4):
        rotate = partial(np.rot90, k=rotation_count)
        position, discontinuity = _measure_discontinuity(
            rotate(radians), rotate(is_constant), rotate(is_outside)
        )
        border_labels = rotate(labels)[position]
        total += np.bincount(border_labels, discontinuity, label_count + 1)
        count += np.bincount(border_labels, minlength=label_count + 1)
    limit = max(1.5 * estimate_quantisation_step(source), MIN_DISCONTINUITY)
    return np.asarray(total > count * limit)


def estimate_quantisation_step(source: PhaseMap) -> float:
    """Return the spacing in radians of the values in `source`; 0 if they are not quantised."""
    stride = max(math.isqrt(source.valid.size // SAMPLE_SIZE), 1)
    window = np.s_[::stride, ::stride]
    gaps = np.diff(np.sort(source.to_radians(window)[source.valid[window]]))
    gaps = gaps[gaps > 10 * TOLERANCE]
    if not len(gaps):
        return 0.0
    # Most gaps between quantised values are exactly one step.
    step = float(np.quantile(gaps, 0.25))
    is_quantised = np.mean(abs(gaps - step) < 0.05 * step) > 0.4
    return step if is_quantised and step < MAX_QUANTISATION_STEP else 0.0


def _may_have_filled_area(source: PhaseMap) -> bool:
    """Screen every third pixel for enough constant squares to cover `MIN_FILL_AREA`."""
    window = np.s_[::3, ::3]
    sample = source.to_radians(window)
    is_equal = (abs(np.diff(sample)) <= TOLERANCE) & source.valid[window][:, 1:]
    is_equal = is_equal[1:] & is_equal[:-1] & (abs(np.diff(sample[:, 1:], axis=0)) <= TOLERANCE)
    return bool(np.count_nonzero(is_equal) >= 8)


def _measure_discontinuity(
    radians: FloatArray, is_constant: BoolArray, is_outside: BoolArray
) -> tuple[tuple[np.ndarray, ...], FloatArray]:
    """At each right-hand border pixel, measure the step that the slope outside cannot explain."""
    rows, columns = np.nonzero(is_constant[:, :-2] & is_outside[:, 1:-1] & is_outside[:, 2:])
    step = wrap_phase(radians[rows, columns + 1] - radians[rows, columns])
    limit = 2 * wrap_phase(radians[rows, columns + 2] - radians[rows, columns + 1])
    explained = np.clip(step, np.minimum(limit, 0), np.maximum(limit, 0))
    return (rows, columns), abs(step - explained)
