"""Plate mechanics: the deflection of a skin over a disbond, by finite differences."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve

from unspeckle.core.arrays import ComplexArray, FloatArray
from unspeckle.simulation.sampling import sample_log_uniform

TEMPLATE_COUNT = 128
TEMPLATE_EXTENT = 1.9  # half the side of a template, in nominal radii of its disbond
_NODE_COUNT = 52
_UPSAMPLING = 4


class DisbondTemplate(NamedTuple):
    """Square maps that span ±`TEMPLATE_EXTENT` along both axes."""

    deflection: FloatArray  # with a peak of 1
    level: FloatArray  # positive inside the disbond


def solve_plate(
    stiffness: FloatArray,
    foundation: FloatArray,
    pressure: FloatArray,
    *,
    moment: FloatArray | None = None,
    tension: float = 0.0,
    anisotropy: float = 1.0,
) -> FloatArray:
    """Return the deflection of a Kirchhoff plate that is clamped just outside its square grid.

    The node spacing is the unit of length, and Poisson's ratio is 0.

    Args:
        stiffness: The bending stiffness, [nodes, nodes].
        foundation: The modulus of the elastic foundation, [nodes, nodes].
        pressure: The transverse load, [nodes, nodes].
        moment: The thermal bending moment, [nodes, nodes].
        tension: The in-plane tension, which adds membrane stiffness.
        anisotropy: The factor by which stiffness is higher along y and lower along x.
    """
    count = len(stiffness)
    # The curvature is also taken at the first node outside the grid, which clamps the plate.
    embed = sparse.eye(count + 2, count, k=-1)
    first = sparse.diags([-0.5, 0.5], [-2, 0], (count + 2, count))
    second = sparse.diags([1.0, -2.0, 1.0], [-2, -1, 0], (count + 2, count))
    along_y = sparse.kron(second, embed)
    along_x = sparse.kron(embed, second)
    twist = sparse.kron(first, first)
    laplacian = along_y + along_x
    bending = sparse.diags(np.pad(stiffness, 1, "edge").ravel())
    matrix = (
        anisotropy * along_y.T @ bending @ along_y
        + along_x.T @ bending @ along_x / anisotropy
        + 2 * twist.T @ bending @ twist
        - tension * sparse.kron(embed, embed).T @ laplacian
        + sparse.diags(foundation.ravel())
    )
    load = pressure.ravel()
    if moment is not None:
        load = load - laplacian.T @ np.pad(moment, 1).ravel()
    return np.asarray(spsolve(matrix.tocsc(), load)).reshape(count, count)


@lru_cache(maxsize=TEMPLATE_COUNT)
def build_disbond_template(index: int) -> DisbondTemplate:
    """Solve the disbond with the random seed `index`, under vacuum or heat."""
    rng = np.random.default_rng(index)
    axis = np.linspace(-TEMPLATE_EXTENT, TEMPLATE_EXTENT, _NODE_COUNT)
    position = axis + 1j * axis[:, None]
    level = _sample_disbond_level(position, rng)
    bonded = np.clip(0.5 - level / (axis[1] - axis[0]), 0, 1)
    stiffness = sample_log_uniform(rng, 1, 300) ** bonded
    decay_length = sample_log_uniform(rng, 0.4, 2.0)
    foundation = stiffness * bonded / decay_length**4
    is_thermal = rng.random() < 0.3
    heat = ndimage.gaussian_filter(1 - bonded, rng.uniform(0.7, 2.5))
    deflection = solve_plate(
        stiffness,
        foundation,
        (1 - bonded) * (not is_thermal),
        moment=heat if is_thermal else None,
        tension=sample_log_uniform(rng, 0.002, 1) * (rng.random() < 0.3),
        anisotropy=sample_log_uniform(rng, 0.4, 2.5),
    )
    deflection /= abs(deflection).max()
    return DisbondTemplate(
        *(ndimage.zoom(x, _UPSAMPLING, output=np.float32) for x in (deflection, level))
    )


def _sample_disbond_level(position: ComplexArray, rng: np.random.Generator) -> FloatArray:
    """Return the approximate signed distance to the outline: a polygon, or a chain of discs."""
    if rng.random() < 0.4:
        side_count = rng.choice([3, 4, 4, 4, 5, 6])
        angles = (np.arange(side_count) + rng.normal(0, 0.06, side_count)) * 2 * np.pi / side_count
        distances = [
            np.cos(np.pi / side_count) * rng.uniform(0.9, 1.2) - (position * np.exp(-1j * x)).real
            for x in angles
        ]
        return np.asarray(np.minimum(np.min(distances, 0), 1.35 - abs(position)))
    level: FloatArray = np.full(position.shape, -np.inf)
    centre = 0j
    heading = rng.uniform(0, 2 * np.pi)
    for _ in range(rng.integers(2, 7)):
        radius = min(rng.uniform(0.45, 0.8), 1.35 - abs(centre))
        level = np.maximum(level, radius - abs(position - centre))
        heading += rng.normal(0, 1.0)
        centre += 0.8 * radius * np.exp(1j * heading)
        centre *= min(0.9 / abs(centre), 1)
    return level
