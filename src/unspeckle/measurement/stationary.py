"""The stationary pixels of a series, which fix the whole cycles of each step.

A pixel that moves by exactly one fringe in every step looks stationary too. Under a steady load
such pixels form a contour wherever the motion spans a fringe, so a small wrapped step is no proof.
A set of candidates is accepted only on evidence that such a contour would not give:

- it is the only set, and either the steps vary in time, which would shift a contour, or the whole
  object moves by less than half a fringe, about a mean near zero; or else
- it is the only plateau; or, if there is no plateau,
- it is the only set that lies on the object's border with all other motion to one side of it.
"""

import math

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray, IntArray
from unspeckle.core.exceptions import AmbiguousInputError
from unspeckle.core.phase import TWO_PI, wrap_phase

_MAX_DRIFT = 1.2  # RMS radians per step, at the stationary pixels
_TOLERANCE = 0.3  # RMS radians per step, above the least that any pixel has
_BORDER_WIDTH = 3  # pixels; a support may lie this far outside the valid area
_MIN_REGION_SIZE = 64  # pixels
_MIN_VALID_RATIO = 0.9  # of a step's valid pixels to the median; a step with fewer is not used
_MIN_PLATEAU_FRACTION = 0.05  # of the region
# Of the area within half the tolerance to that within twice it: 0.25 at a smooth peak or a zero
# crossing, 0.5 at a smooth ridge, and 1 on a plateau.
_MIN_PLATEAU_RATIO = 0.7
_MIN_VARIATION = 0.15  # of the steps about their mean over time, relative to their RMS
_REMEDY = "name a still reference (--reference), or record faster"


def find_stationary_pixels(steps: FloatArray) -> BoolArray:
    """Find the pixels that do not move.

    Args:
        steps: Some changes from one state to the next, in unwrapped radians of shape [steps, rows,
            columns]. Each connected region of each step may be off by whole cycles. NaN is no data.

    Returns:
        True at the stationary pixels of each region that has any, of shape [rows, columns].

    Raises:
        AmbiguousInputError: If the evidence supports no set of pixels, or more than one.
    """
    valid_counts = np.isfinite(steps).sum((1, 2))
    steps = steps[valid_counts >= _MIN_VALID_RATIO * np.median(valid_counts)]
    valid = np.isfinite(steps).all(0)
    motion = _compute_rms(wrap_phase(steps))
    is_border = valid & ~ndimage.minimum_filter(valid, 3, mode="constant")
    # The least motion within half a pixel, or within `_BORDER_WIDTH` on the border.
    distance = np.where(is_border, _BORDER_WIDTH, 0.5)
    motion = np.where(valid, np.maximum(motion - distance * _compute_gradient(steps), 0), np.inf)
    if motion.min() > _MAX_DRIFT:
        raise AmbiguousInputError(
            "no part of the object stays within a fraction of a fringe from one state to the next, "
            f"so the whole fringes cannot be counted; {_REMEDY}"
        )
    is_candidate = motion <= motion.min() + _TOLERANCE
    labels = ndimage.label(valid)[0]
    sizes = np.bincount(labels[valid])
    stationary = np.zeros_like(valid)
    is_ambiguous = False
    for label in np.unique(labels[is_candidate]):
        if sizes[label] >= min(_MIN_REGION_SIZE, sizes.max()):
            region = labels == label
            selected = _select_candidates(steps[:, region], is_candidate[region], is_border[region])
            stationary[region] = selected
            is_ambiguous |= label == sizes.argmax() and not selected.any()
    if is_ambiguous or not stationary.any():
        raise AmbiguousInputError(
            "the pixels that look stationary may move by whole fringes from one state to the "
            f"next, so the whole fringes cannot be counted; {_REMEDY}"
        )
    return stationary


def align_regions(phase: FloatArray, anchor: BoolArray, target: FloatArray | float) -> FloatArray:
    """Add to each connected region the whole cycles that bring it nearest to `target`.

    Args:
        phase: Unwrapped radians of shape [rows, columns]; NaN is no data.
        anchor: True at the pixels that are compared with `target`.
        target: Radians: one number, or one for each True pixel of `anchor`.

    Returns:
        The shifted phase. A region that has no pixel of `anchor` is NaN.
    """
    valid = np.isfinite(phase)
    if valid.all() and anchor.any():
        cycles = np.rint(np.nan_to_num(target - phase[anchor]).mean() / TWO_PI)
        return phase + np.float32(TWO_PI * cycles)
    labels, region_count = ndimage.label(valid)
    pixel_counts = np.bincount(labels[anchor], minlength=region_count + 1)
    sums = np.bincount(labels[anchor], np.nan_to_num(target - phase[anchor]), region_count + 1)
    cycles = np.rint(sums / np.maximum(pixel_counts, 1) / TWO_PI)
    offsets = np.where(pixel_counts > 0, TWO_PI * cycles, np.nan).astype(np.float32)
    return np.asarray(phase + offsets[labels])


def align_to_reference(step: FloatArray, reference: BoolArray) -> FloatArray:
    """Give the regions of an increment consistent whole cycles, for a sum that is levelled later.

    Args:
        step: Unwrapped radians of shape [rows, columns]; NaN is no data.
        reference: True in an area that may drift by any amount, but as a whole.

    Returns:
        The regions that `reference` touches, or the largest region if it touches none.
    """
    values = step[reference & np.isfinite(step)]
    if not values.size:
        return keep_largest_region(step)
    return align_regions(step, reference, float(np.angle(np.exp(1j * values).mean())))


def keep_largest_region(phase: FloatArray) -> FloatArray:
    """Return `phase`, of shape [rows, columns], with NaN outside its largest connected region."""
    labels = ndimage.label(np.isfinite(phase))[0]
    return np.where(labels == np.bincount(labels[labels > 0], minlength=1).argmax(), phase, np.nan)


def _select_candidates(
    steps: FloatArray, is_candidate: BoolArray, is_border: BoolArray
) -> BoolArray:
    """Return the stationary pixels of one region, whose `steps` have shape [steps, pixels]."""
    cycles = np.rint(steps[:, is_candidate] / TWO_PI)
    # Candidates with equal cycle counts in every step are at rest relative to each other.
    keys = np.random.default_rng(0).integers(2**40, size=len(steps)) @ cycles.astype(np.int64)
    first_members: IntArray
    _, first_members, groups = np.unique(keys, return_index=True, return_inverse=True)
    plateaus = []
    supports = []
    for group, first_member in enumerate(first_members):
        is_member = is_candidate.copy()
        is_member[is_candidate] = groups == group
        relative_steps = steps - np.float32(TWO_PI) * cycles[:, [first_member]]
        if len(first_members) == 1 and _is_unaliased(relative_steps):
            return is_member
        if _is_plateau(relative_steps):
            plateaus.append(is_member)
        elif np.any(is_member & is_border) and _is_one_sided(relative_steps):
            supports.append(is_member)
    accepted = plateaus or supports
    return accepted[0] if len(accepted) == 1 else np.zeros_like(is_candidate)


def _is_unaliased(steps: FloatArray) -> bool:
    if np.mean(np.var(steps, axis=0)) > _MIN_VARIATION**2 * np.mean(steps**2):
        return True
    return bool(_compute_rms(steps).max() < math.pi and _compute_rms(steps.mean(1)) < _MAX_DRIFT)


def _is_plateau(steps: FloatArray) -> bool:
    motion = _compute_rms(steps)
    inner_fraction = np.mean(motion < motion.min() + _TOLERANCE / 2)
    outer_fraction = np.mean(motion < motion.min() + 2 * _TOLERANCE)
    return bool(inner_fraction >= max(_MIN_PLATEAU_FRACTION, _MIN_PLATEAU_RATIO * outer_fraction))


def _is_one_sided(steps: FloatArray) -> bool:
    history = steps[:, _compute_rms(steps).argmax()]
    signed_motion = history @ steps / len(steps)
    return bool(np.quantile(signed_motion, 0.002) >= -_TOLERANCE * _compute_rms(history))


def _compute_gradient(steps: FloatArray) -> FloatArray:
    """Return the RMS over the steps of the difference to the steepest valid neighbour."""
    gradient = np.zeros(steps.shape[1:], np.float32)
    for axis, view in ((1, gradient), (2, gradient.T)):
        difference = _compute_rms(np.diff(steps, axis=axis))
        for side in (view[:-1], view[1:]):
            np.fmax(side, difference if axis == 1 else difference.T, out=side)
    return gradient


def _compute_rms(values: FloatArray) -> FloatArray:
    return np.asarray(np.sqrt(np.mean(np.square(values), axis=0)))
