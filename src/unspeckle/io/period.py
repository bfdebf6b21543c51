"""Estimating the values in one fringe of a phase map."""

import math

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import AmbiguousInputError
from unspeckle.core.jumps import (
    MIN_JUMP_COUNT,
    MIN_SWING_COUNT,
    LineSample,
    check_phase_appearance,
    check_radians,
)
from unspeckle.core.phase import TWO_PI, get_value_range, spans_one_cycle
from unspeckle.io.stack import Pixels

_REMEDY = "give the values in one fringe with --period (period=)"


def find_period(values: Pixels, valid: BoolArray, name: str) -> float:
    """Estimate the values in one fringe: 2π for radians, or else a number of grey levels.

    Args:
        values: Real values, of shape [rows, columns].
        valid: True where `values` has data, of the same shape.
        name: The map, for error messages.

    Raises:
        InputError: If the map does not look like wrapped phase, or does not show its period.
    """
    if is_grey_levels(values, valid):
        return _find_grey_level_period(LineSample(values, valid), values.dtype, name)
    check_radians(values, valid, name, _REMEDY)
    return TWO_PI


def is_grey_levels(values: Pixels, valid: BoolArray) -> bool:
    """Whether `values` are integers where `valid`, even if they are stored as floats."""
    if values.dtype.kind != "f":
        return True
    if spans_one_cycle(*get_value_range(values, valid)):
        return False
    return bool(np.all(values == np.rint(values), where=valid))


def _find_grey_level_period(sample: LineSample, dtype: np.dtype[np.generic], name: str) -> float:
    levels = sample.values[np.isfinite(sample.values)]
    extreme_fractions = [np.mean(levels == level) for level in (sample.low, sample.high)]
    if sample.span > 0 and sum(extreme_fractions) > 0.97 and min(extreme_fractions) > 0.01:
        raise AmbiguousInputError(
            f"{name} has only two grey levels, like a mask; if it is phase, {_REMEDY}"
        )
    wrap_count, middle_count = sample.count_jumps()
    level_count = 2 ** math.ceil(math.log2(max(sample.high - min(sample.low, 0), 15) + 1))
    # The border of two constant areas is a jump too, but a wrap spans the range or has a ramp.
    is_wrap = middle_count > wrap_count / 10 or sample.span > 0.9 * level_count
    if wrap_count >= MIN_JUMP_COUNT and is_wrap:
        return _estimate_period_from_jumps(sample, levels)
    has_short_dtype = dtype.kind in "iu" and dtype.itemsize <= 2
    dtype_range = 2.0 ** (8 * dtype.itemsize) if has_short_dtype else math.inf
    used_range = min(dtype_range, max(level_count, 256))
    swing_count, dark, bright = sample.count_swings()
    # Noise on a constant phase also swings, but over a small range, and it would wrap at black.
    has_high_contrast = bright - dark > used_range / 4 or 0 <= dark < bright / 3
    if swing_count >= MIN_SWING_COUNT and has_high_contrast:
        raise AmbiguousInputError(
            f"{name} alternates between dark and bright with no 2π jumps, so it looks like cosine "
            "fringes, an intensity frame or a map blurred as grey levels. Use the unfiltered "
            f"wrapped phase; if this is it, {_REMEDY}"
        )
    check_phase_appearance(sample, name, _REMEDY, used_range)
    suits_dtype = dtype_range == 256 or max(sample.high, -sample.low) >= dtype_range / 4
    if not suits_dtype or (wrap_count and middle_count and sample.span < 0.9 * dtype_range):
        raise AmbiguousInputError(
            f"{name} holds grey levels from {sample.low:g} to {sample.high:g}, with too few 2π "
            f"jumps to show their scale; {_REMEDY}, such as 256 for 8 bits or 4096 for 12"
        )
    return dtype_range


def _estimate_period_from_jumps(sample: LineSample, levels: FloatArray) -> float:
    """Return the range that `levels` occupy, unless the jumps are significantly different."""
    distinct_levels, counts = np.unique(levels, return_counts=True)
    level_step = float(np.quantile(np.diff(distinct_levels), 0.8, method="lower"))
    extreme_count = counts[[0, -1]].sum()
    adjacent_count = counts[[1, -2]].sum()
    # If black and white both stand for ±π, each has half as many pixels as another level.
    extremes_coincide = adjacent_count > 50 and extreme_count < 0.72 * adjacent_count
    occupied_range = sample.span + (0 if extremes_coincide else level_step)

    differences = np.diff(sample.values)
    before = differences[:-2]
    jumps = differences[1:-1]
    after = differences[2:]
    half_span = sample.span / 2
    is_jump = abs(jumps) > half_span
    is_isolated = is_jump & (abs(before) < half_span) & (abs(after) < half_span)
    is_isolated &= (before != 0) & (after != 0)  # the border of a filled area is no 2π jump
    periods = abs(jumps[is_isolated] - (before[is_isolated] + after[is_isolated]) / 2)
    if len(periods) >= max(MIN_JUMP_COUNT, np.count_nonzero(is_jump) / 4):
        lower, median, upper = np.quantile(periods, [0.25, 0.5, 0.75])
        if abs(median - occupied_range) > 1.5 * (upper - lower) + 0.004 * occupied_range:
            return float(median)
    return occupied_range
