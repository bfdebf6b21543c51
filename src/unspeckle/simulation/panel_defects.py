"""The deflection and the footprint of one defect in a panel. Lengths are pixels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray
from unspeckle.simulation.plates import TEMPLATE_COUNT, TEMPLATE_EXTENT, build_disbond_template
from unspeckle.simulation.sampling import sample_log_uniform

GAUSSIAN_RADIUS = 2.5  # in σ: that of the clamped blister which fits a Gaussian best


class DefectShape(NamedTuple):
    """Maps on the grid of the positions that were given."""

    deflection: FloatArray  # at any scale
    footprint: BoolArray


# Takes positions x + iy from the centre, with the long axis along x, and the two half-axes.
ShapeSampler = Callable[[ComplexArray, float, float, np.random.Generator], DefectShape]


def _sample_radius(
    position: ComplexArray, half_length: float, half_width: float, rng: np.random.Generator
) -> FloatArray:
    """Return the radius that is 1 on an elliptical, rectangular or lobed outline."""
    x = position.real / half_length
    y = position.imag / half_width
    style = rng.random()
    if style < 0.15:
        exponent = rng.uniform(2.5, 8)
        return np.asarray((abs(x) ** exponent + abs(y) ** exponent) ** (1 / exponent))
    radius = np.hypot(x, y)
    if style < 0.35:
        angle = np.arctan2(y, x)
        for order in rng.integers(2, 6, 2).tolist():
            radius *= 1 + rng.uniform(0, 0.6 / order) * np.cos(order * angle + rng.uniform(0, 7))
    return np.asarray(radius)


def sample_blister(
    position: ComplexArray, half_length: float, half_width: float, rng: np.random.Generator
) -> DefectShape:
    """A plate or membrane under pressure, with a clamped or a hinged edge. See `ShapeSampler`."""
    radius = _sample_radius(position, half_length, half_width, rng)
    exponent = 2.0 if rng.random() < 0.7 else rng.uniform(0.9, 2.6)
    deflection = np.maximum(1 - radius**2, 0) ** exponent
    if rng.random() < 0.1:
        deflection = np.cos(np.pi / 2 * np.minimum(radius, 1)) ** 2
    if rng.random() < 0.15:
        # A skin of varying thickness bulges to one side, and a buckled one in several waves.
        wavenumber = rng.uniform(0.5, 7) / half_length
        deflection *= 1 + rng.uniform(0.2, 1.2) * np.sin(wavenumber * position.real + rng.normal())
    return DefectShape(deflection, radius < 1)


def sample_dent(
    position: ComplexArray, half_length: float, half_width: float, rng: np.random.Generator
) -> DefectShape:
    """A deep defect, blurred by the skin, with or without a rebound. See `ShapeSampler`."""
    radius = np.hypot(position.real / half_length, position.imag / half_width)
    exponent = np.minimum((GAUSSIAN_RADIUS * radius) ** 2 / 2, 30)
    deflection = np.exp(-exponent)
    if rng.random() < 0.35:
        deflection = np.exp(-2.2 * exponent) - rng.uniform(0.1, 0.5) * np.exp(-0.7 * exponent)
    return DefectShape(deflection, radius < 1)


def sample_plateau(
    position: ComplexArray, half_length: float, half_width: float, rng: np.random.Generator
) -> DefectShape:
    """A stiff insert or a crushed core, which moves as a whole. See `ShapeSampler`."""
    radius = _sample_radius(position, half_length, half_width, rng)
    shoulder = min(max(rng.uniform(0.1, 0.7), 3 / half_width), 1)
    depth = (1 - radius) / shoulder
    ramp = np.clip(depth, 0, 1)
    match rng.integers(4):
        case 0:
            deflection = special.expit(6 * depth - 1.5)
        case 1:
            deflection = ramp**2 * (3 - 2 * ramp)
        case _:
            deflection = (ramp * (2 - ramp)) ** rng.uniform(1.5, 2.5)
    if rng.random() < 0.3:
        deflection *= 1 + rng.normal(0, 0.3) * position.real / half_length
    return DefectShape(deflection, radius < 1)


def sample_ring(
    position: ComplexArray, half_length: float, half_width: float, rng: np.random.Generator
) -> DefectShape:
    """A disbond round a bonded centre, or an arc of one. See `ShapeSampler`."""
    radius = _sample_radius(position, half_length, half_width, rng)
    half_band = min(max(rng.uniform(0.08, 0.4), 3.5 / half_width), 0.5)
    square = ((radius - 1 + half_band) / half_band) ** 2
    if rng.random() < 0.3:
        angle = np.angle(position * complex(np.exp(1j * rng.uniform(0, 7))))
        excess = np.maximum(abs(angle) - rng.uniform(0.7, 2.2), 0)
        square += (excess * (1 - half_band) / half_band) ** 2
        return DefectShape(np.maximum(1 - square, 0) ** 2, square < 1)
    return DefectShape(np.maximum(1 - square, 0) ** 2, radius < 1)


def sample_crack(
    position: ComplexArray, half_length: float, half_width: float, rng: np.random.Generator
) -> DefectShape:
    """A line across which the slope or the deflection jumps. See `ShapeSampler`."""
    along = position.real / half_length
    transverse = position.imag
    if rng.random() < 0.25:
        transverse = transverse + rng.normal(0, 0.2) * abs(
            position.real - rng.normal(0, 0.3) * half_length
        )
    opening = np.maximum(1 - along**2, 0) ** rng.uniform(0.45, 1.2)
    distance = np.minimum(abs(transverse) / half_width, 20)
    decay = np.exp(-distance) if rng.random() < 0.75 else np.maximum(1 - distance / 2.2, 0) ** 2
    if rng.random() < 0.3:
        decay *= np.tanh(transverse / rng.uniform(0.3, 1.5)) + float(rng.integers(2))
    half_band = float(np.clip(0.7 * half_width, 3, max(0.2 * half_length, 3)))
    return DefectShape(opening * decay, along**8 + (transverse / half_band) ** 2 < 1)


def sample_disbond(
    position: ComplexArray, half_length: float, half_width: float, rng: np.random.Generator
) -> DefectShape:
    """A solution of the plate equation for an irregular outline. See `ShapeSampler`."""
    template = build_disbond_template(int(rng.integers(TEMPLATE_COUNT)))
    scaled = position.real / half_length + 1j * (position.imag / half_width)
    scaled *= complex(np.exp(1j * rng.uniform(0, 7)))
    middle = (len(template.level) - 1) / 2
    indices = middle * (1 + np.stack([scaled.imag, scaled.real]) / TEMPLATE_EXTENT)
    return DefectShape(
        ndimage.map_coordinates(template.deflection, indices, order=1),
        ndimage.map_coordinates(template.level, indices, order=0, cval=-1) > 0,
    )


def sample_wrinkles(
    position: ComplexArray, half_length: float, half_width: float, rng: np.random.Generator
) -> DefectShape:
    """A patch of regular or irregular waves, as after an impact. See `ShapeSampler`."""
    radius = _sample_radius(position, half_length, half_width, rng)
    wavenumber = min(rng.uniform(2, 9) / half_width, 0.6)
    waves = np.zeros(position.shape, np.float32)
    for _ in range(rng.choice([1, 3, 6])):
        wavevector = wavenumber * complex(rng.normal(0, 0.7), rng.normal(0, 0.7))
        waves += np.cos((position * wavevector).real + rng.uniform(0, 7))
    if rng.random() < 0.2:
        waves = np.cos(wavenumber * half_width * radius)
    return DefectShape(waves * np.maximum(1 - radius**4, 0) ** 2, radius < 1)


class DefectFamily(NamedTuple):
    """A kind of shape, and the ranges from which it is drawn."""

    sample_shape: ShapeSampler
    probability: float
    min_length: float
    max_aspect: float


DEFECT_FAMILIES = (
    DefectFamily(sample_blister, 0.38, 9, 9),
    DefectFamily(sample_dent, 0.12, 9, 3),
    DefectFamily(sample_plateau, 0.09, 18, 4),
    DefectFamily(sample_ring, 0.09, 30, 1.8),
    DefectFamily(sample_crack, 0.14, 30, 40),
    DefectFamily(sample_disbond, 0.13, 18, 3),
    DefectFamily(sample_wrinkles, 0.05, 24, 3),
)


def sample_dimensions(
    family: DefectFamily, min_width: float, part_size: float, rng: np.random.Generator
) -> tuple[float, float]:
    """Return a defect's length and width. A crack's width is twice its decay length.

    Args:
        family: The kind of defect.
        min_width: The smallest width that the instrument resolves.
        part_size: The smaller side of the visible part.
        rng: The random generator.
    """
    min_length = max(family.min_length, min_width)
    if family.sample_shape is sample_crack:
        length = sample_log_uniform(rng, 1.2 * min_length, max(0.8 * part_size, 2 * min_length))
        return length, min(sample_log_uniform(rng, max(min_width, 6), 45), length / 2.5)
    max_length = max(0.75 * part_size, 1.2 * min_length)
    length = min_length * (max_length / min_length) ** rng.beta(1.3, 1.3)
    if family.sample_shape is sample_blister and rng.random() < 0.25:
        length = max_length * rng.uniform(0.4, 1)
        return length, max(length / rng.uniform(2.5, family.max_aspect), min(min_length, length))
    if rng.random() < 0.5:
        return length, length
    width = max(length / sample_log_uniform(rng, 1, family.max_aspect), min_length)
    return min(length * rng.uniform(1, 1.6), max(max_length, width)), width
