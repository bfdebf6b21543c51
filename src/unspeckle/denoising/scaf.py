"""The sine/cosine average filter: repeated 3 x 3 means of the phase's sine and cosine."""

from functools import partial

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import ComplexArray, FloatArray
from unspeckle.core.phase import compute_angle, to_phasor
from unspeckle.core.validation import check_number
from unspeckle.denoising.tiling import Filter

_GRADIENT_RADIUS = 12  # the phase gradient at a border pixel is averaged over this many pixels


def build_filter(*, passes: int = 20) -> Filter:
    """Build the phase filter. `passes` is the number of 3 x 3 means, from 1 to 500."""
    check_number("passes", passes, 1, 500, whole=True)
    halo = passes + _GRADIENT_RADIUS
    return Filter(partial(_average_phasors, pass_count=passes), halo, 1, max(1024, 8 * halo))


def _average_phasors(phase: FloatArray, weight: FloatArray, *, pass_count: int) -> FloatArray:
    field: ComplexArray = to_phasor(phase) * weight
    valid = np.sign(weight)
    for _ in range(pass_count):
        field = _sum_adjacent_rows(_sum_adjacent_rows(field).T).T
        field *= valid / (np.abs(field) + 1e-20)
    return compute_angle(field)


def _sum_adjacent_rows(field: ComplexArray) -> ComplexArray:
    """Add to each row its two neighbours. Beyond the border, extrapolate the phase linearly."""
    total = field.copy("K")
    if len(field) > 1:
        total[1:] += field[:-1]
        total[:-1] += field[1:]
        for border, rows in ((0, field[:_GRADIENT_RADIUS]), (-1, field[::-1][:_GRADIENT_RADIUS])):
            increment = (rows[:-1] * rows[1:].conj()).sum(0)
            increment = ndimage.uniform_filter1d(increment, 2 * _GRADIENT_RADIUS + 1)
            total[border] += field[border] * increment / (np.abs(increment) + 1e-6)
    return total
