"""The closed-form deflections of blisters and cracks, and their outlines. Lengths are cells."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.inspection.features import CELL_SIZE
from unspeckle.inspection.footprints import CellIndices, Footprint, create_footprint

_MODEL_SIGMA = 0.04  # the relative error of the length for a round defect that is not ideal

# Takes the coordinates along and across, in half-axes, and a parameter of the profile.
type Profile = Callable[[FloatArray, FloatArray, float], FloatArray]


def compute_blister(along: FloatArray, transverse: FloatArray, shoulder: float = 1.0) -> FloatArray:
    """A clamped plate under pressure, of which only the outer fraction `shoulder` bends."""
    ramp = np.clip((1 - np.sqrt(along**2 + transverse**2)) / shoulder, 0, 1)
    return np.asarray((ramp * (2 - ramp)) ** 2)


def compute_rectangle(along: FloatArray, transverse: FloatArray, squareness: float) -> FloatArray:
    """A clamped plate that is an ellipse at a `squareness` of 0, and a rectangle at 1."""
    return np.asarray(np.maximum(_compute_level(along, transverse, squareness), 0) ** 2)


def _compute_level(along: FloatArray, transverse: FloatArray, squareness: float) -> FloatArray:
    """Return a function that is positive inside the Fernández-Guasti squircle."""
    level = 1 - along**2 - transverse**2 + squareness * (along * transverse) ** 2
    excess = np.maximum(abs(along), abs(transverse)) - 1
    return np.where(excess < 0, level, -abs(level) - 0.1 * excess)


def compute_plateau(along: FloatArray, transverse: FloatArray, softness: float) -> FloatArray:
    """A flat top on an elastic foundation. Its edge is where the skin bends most."""
    return np.asarray(1 + np.tanh((1 - np.sqrt(along**2 + transverse**2)) / (2 * softness) - 0.66))


def compute_dent(along: FloatArray, transverse: FloatArray, radius: float) -> FloatArray:
    """A deep defect, which the skin blurs to a Gaussian. Its edge is at `radius` times σ."""
    return np.asarray(np.exp(-np.minimum(radius**2 * (along**2 + transverse**2) / 2, 30)))


def compute_crack(along: FloatArray, transverse: FloatArray, exponent: float) -> FloatArray:
    """A kink that decays on both sides. An `exponent` of 0.5 is the opening of an ideal crack."""
    return np.asarray(np.maximum(1 - along**2, 0) ** exponent * np.exp(-1.5 * abs(transverse)))


class Ellipse(NamedTuple):
    """An outline. `angle` is that of the first axis, in radians from x towards y."""

    row: float
    column: float
    log_half_length: float
    log_half_width: float
    angle: float

    @classmethod
    def from_cells(cls, cells: CellIndices) -> Self:
        """Return the ellipse with the second moments of `cells`."""
        variances, axes = np.linalg.eigh(np.cov(cells.T, bias=True) + np.eye(2) / 12)
        log_half_width, log_half_length = np.log(2 * np.sqrt(variances)).tolist()
        row, column = cells.mean(0).tolist()
        return cls(row, column, log_half_length, log_half_width, math.atan2(*axes[:, 1]))

    @property
    def length(self) -> float:
        """The largest diameter."""
        return 2 * math.exp(max(self.log_half_length, self.log_half_width))

    def scale(self, factor: float) -> Self:
        """Return it enlarged by `factor` about its centre."""
        change = math.log(factor)
        return self._replace(
            log_half_length=self.log_half_length + change,
            log_half_width=self.log_half_width + change,
        )

    def normalise_points(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `points`, [..., 2] as (row, column), in half-axes along and across."""
        sine = math.sin(self.angle)
        cosine = math.cos(self.angle)
        y = points[..., 0] - self.row
        x = points[..., 1] - self.column
        along = (y * sine + x * cosine) * math.exp(-self.log_half_length)
        transverse = (y * cosine - x * sine) * math.exp(-self.log_half_width)
        return along, transverse

    def compute_phase(
        self,
        points: FloatArray,
        shear: FloatArray,
        profile: Profile = compute_blister,
        parameter: float = 1.0,
    ) -> FloatArray:
        """Return at `points` the deflection `profile(..., parameter)` under `shear`, if any."""
        if not shear.any():
            return profile(*self.normalise_points(points), parameter)
        ahead, behind = (
            profile(*self.normalise_points(points + side * shear / 2), parameter)
            for side in (1, -1)
        )
        return ahead - behind


def create_ellipse_footprint(
    ellipse: Ellipse, relative_sigma: float, squareness: float = 0.0
) -> Footprint:
    """Return `ellipse` as a footprint.

    Args:
        ellipse: The outline.
        relative_sigma: The fit's uncertainty of the length, as a fraction of it.
        squareness: From 0, for the ellipse, to 1, for the rectangle round it.
    """
    # The ends of a slender defect barely move.
    aspect = math.exp(abs(ellipse.log_half_length - ellipse.log_half_width))
    model_sigma = _MODEL_SIGMA * math.sqrt(aspect)
    size_sigma = (
        CELL_SIZE * ellipse.length * math.hypot(relative_sigma, model_sigma, 0.1 * squareness)
    )
    origin = np.floor(np.array(ellipse[:2]) - 0.75 * ellipse.length - 2).astype(np.intp)
    side = math.ceil(1.5 * ellipse.length) + 6
    points = np.moveaxis(np.indices((side, side), float), 0, -1) + origin
    outline = ellipse._replace(log_half_width=max(ellipse.log_half_width, 0.2))
    return create_footprint(
        _compute_level(*outline.normalise_points(points), squareness), origin, 1, size_sigma
    )
