"""Linear interpolation along the rows or the columns of an array in which NaN is no data."""

import math

import numpy as np

from unspeckle.core.arrays import FloatArray

_MAX_GAP_LENGTH = 5  # samples


def shift_columns(values: FloatArray, shifts: FloatArray, row_count: int) -> FloatArray:
    """Sample each column at its row indices plus a shift.

    Args:
        values: Of shape [rows, columns].
        shifts: In rows, of shape [columns].
        row_count: The number of rows of the result.
    """
    starts = np.floor(shifts).astype(int)
    margin = max(-starts.min(), 0)
    length = margin + max(len(values), math.ceil(shifts.max()) + row_count + 1)
    column_count = len(shifts)
    padded = np.full((length, column_count), np.nan, np.float32)
    padded[margin : margin + len(values)] = values
    first_indices = (starts + margin) * column_count + np.arange(column_count)
    samples = padded.take(first_indices + column_count * np.arange(row_count + 1)[:, None])
    return _blend(samples[:-1], samples[1:], shifts - starts)


def resample_rows(values: FloatArray, positions: FloatArray) -> FloatArray:
    """Sample each row of `values` at the column indices `positions`, of shape [samples]."""
    padded = np.pad(values, ((0, 0), (1, 1)), constant_values=np.nan)
    floor = np.floor(positions).astype(int)
    lower, upper = (padded.take(floor + offset, 1, mode="clip") for offset in (1, 2))
    return _blend(lower, upper, positions - floor)


def fill_short_gaps(lines: FloatArray) -> FloatArray:
    """Interpolate across each gap of up to 5 samples in `lines`, [lines, samples], in place."""
    is_known = np.isfinite(lines)
    # Each transition is the last index before a gap, or the last index of one.
    rows, columns = np.divmod(
        np.flatnonzero(is_known[:, 1:] != is_known[:, :-1]), max(lines.shape[1] - 1, 1)
    )
    lengths = np.diff(columns)
    is_gap = (np.diff(rows) == 0) & is_known[rows[:-1], columns[:-1]]
    for length in range(1, _MAX_GAP_LENGTH + 1):
        gaps = np.flatnonzero(is_gap & (lengths == length))[:, None]
        offsets = np.arange(1, length + 1)
        fractions = offsets / (length + 1)
        first, last = (lines[rows[gaps], columns[gaps] + offset] for offset in (0, length + 1))
        lines[rows[gaps], columns[gaps] + offsets] = first + fractions * (last - first)
    return lines


def _blend(lower: FloatArray, upper: FloatArray, fractions: FloatArray) -> FloatArray:
    """Interpolate from `lower` to `upper`. Where one is NaN, take the other."""
    blend = upper - lower
    blend *= fractions.astype(np.float32)
    blend += lower
    return np.fmax(lower, upper, out=blend, where=np.isnan(blend))
