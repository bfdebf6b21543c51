"""The segmentation network's input, on cells of 2 x 2 pixels.

The detector calls these functions with NumPy arrays and the trainer with PyTorch tensors, so `xp`
is either module, and only the operations that both share are used.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, Self

# A NumPy array or a PyTorch tensor; the two have no common static type.
type Array = Any

CELL_SIZE = 2  # pixels
PLANE_NAMES = ("slope_y", "slope_x", "residual", "weight", "agreement", "has_data")
SIGNED_PLANE_COUNT = 3  # the first planes change sign with the phase
VIEW_SIDES = (0, 1, -1)  # each view is shifted by this multiple of half the shear
_RESIDUAL_DAMPING = 0.6


def average_cells(values: Array) -> Array:
    """Average [..., rows, columns] over cells. Both sides must be even."""
    pairs = values[..., ::2, :] + values[..., 1::2, :]
    return (pairs[..., ::2] + pairs[..., 1::2]) / 4


def compute_cell_planes(
    xp: ModuleType, phase: Array, clean: Array, is_tracked: Array, has_data: Array
) -> Array:
    """Return the planes of `PLANE_NAMES` as [..., planes, rows / 2, columns / 2].

    The slopes, in radians a cell, are those of the de-noised phase. The residual restores what the
    de-noiser removed, so their sum depends little on the de-noiser. The agreement is the cosine
    of the residual relative to its mean over the map.

    Args:
        xp: `numpy` or `torch`.
        phase: The raw phase, [..., rows, columns] in radians, finite, with even sides.
        clean: The de-noised phase, alike.
        is_tracked: 1.0 where `clean` follows the fringes, and else 0.0.
        has_data: 1.0 where `phase` was measured, and else 0.0.
    """

    def average_map(values: Array) -> Array:
        total = (values * is_tracked).sum((-2, -1)) / (is_tracked.sum((-2, -1)) + 1)
        return total.clip(0.1, None)[..., None, None]

    cosine = xp.cos(phase - clean)
    # Speckle noise has heavy tails, so large residuals are weighted down. The gain makes the mean
    # response to a small change of phase 1.
    damping = 1 - _RESIDUAL_DAMPING * cosine
    gain = average_map((cosine - _RESIDUAL_DAMPING) / damping**2)
    residual = is_tracked * xp.sin(phase - clean) / (damping * gain)
    slope_y, weight_y = _compute_row_slope(xp, clean, is_tracked)
    slope_x, weight_x = (
        plane.swapaxes(-1, -2)
        for plane in _compute_row_slope(xp, clean.swapaxes(-1, -2), is_tracked.swapaxes(-1, -2))
    )
    planes = [
        slope_y,
        slope_x,
        average_cells(residual),
        xp.minimum(weight_y, weight_x),
        average_cells(cosine * is_tracked) / average_map(cosine),
        average_cells(has_data),
    ]
    return xp.stack(planes, -3)


def _compute_row_slope(xp: ModuleType, clean: Array, is_tracked: Array) -> tuple[Array, Array]:
    """Return each cell's slope from row to row, and the fraction of its differences that exist."""
    is_pair = is_tracked[..., 1:, :] * is_tracked[..., :-1, :]
    difference = clean[..., 1:, :] - clean[..., :-1, :]
    difference = (difference - 2 * xp.pi * xp.round(difference / (2 * xp.pi))) * is_pair

    def average_differences(values: Array) -> Array:
        sums = xp.zeros_like(clean)
        sums[..., 1:, :] += values
        sums[..., :-1, :] += values
        return average_cells(sums) / 2

    weight = average_differences(is_pair)
    return CELL_SIZE * average_differences(difference) / (weight + 1e-6), weight


def stack_views(xp: ModuleType, planes: Array, shear: Sequence[float]) -> Array:
    """Return the map and its two images shifted onto the part, as [3 * planes, rows, columns].

    Args:
        xp: `numpy` or `torch`.
        planes: [planes, rows, columns] of cells.
        shear: In cells, as (rows, columns). Zeros if it is unknown.
    """
    views = []
    for side in VIEW_SIDES:
        source = []
        target = []
        for count, component in zip(planes.shape[-2:], shear, strict=True):
            offset = max(min(side * round(component / 2), count), -count)
            source.append(slice(max(offset, 0), count + min(offset, 0)))
            target.append(slice(max(-offset, 0), count - max(offset, 0)))
        view = xp.zeros_like(planes)
        view[:, *target] = planes[:, *source]
        views.append(view)
    return xp.concatenate(views)


class Orientation(NamedTuple):
    """A mirroring and then a transposition of a map, which brings a shear to 0 <= y <= x.

    The network then has to learn only one octant of shear directions.
    """

    mirrored_axes: tuple[int, ...]  # -2 for rows and -1 for columns
    is_transposed: bool

    @classmethod
    def from_shear(cls, shear: Sequence[float]) -> Self:
        """Return the orientation for `shear`, as (rows, columns)."""
        axes = tuple(axis for axis in (-2, -1) if shear[axis] < 0)
        return cls(axes, bool(abs(shear[0]) > abs(shear[1])))

    def transform_map(self, xp: ModuleType, values: Array) -> Array:
        """Apply it to `values`, [..., rows, columns]."""
        values = xp.flip(values, self.mirrored_axes)
        return values.swapaxes(-1, -2) if self.is_transposed else values

    def transform_planes(self, xp: ModuleType, planes: Array) -> Array:
        """Apply it to `planes`, [planes, rows, columns], whose first two are a vector."""
        planes = self.transform_map(xp, planes)
        slopes = [
            planes[index] * (-1 if axis in self.mirrored_axes else 1)
            for index, axis in enumerate((-2, -1))
        ]
        return xp.stack([*(slopes[::-1] if self.is_transposed else slopes), *planes[2:]])

    def restore_map(self, xp: ModuleType, values: Array) -> Array:
        """Undo `transform_map`."""
        return xp.flip(
            values.swapaxes(-1, -2) if self.is_transposed else values, self.mirrored_axes
        )
