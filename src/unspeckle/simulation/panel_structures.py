"""What a sound panel does under load. Positions are x + iy in pixels from the frame's centre."""

from typing import NamedTuple

import numpy as np
from scipy import special

from unspeckle.core.arrays import ComplexArray, FloatArray, Shape
from unspeckle.simulation.sampling import sample_log_uniform


class PartOutline(NamedTuple):
    """A rectangle or an ellipse. Lengths are pixels."""

    centre: complex
    half_width: float
    half_height: float
    rotation: complex  # of unit magnitude
    is_round: bool

    def normalise_position(self, position: ComplexArray) -> tuple[FloatArray, FloatArray]:
        """Return x and y along the part's axes, from -1 to 1 across it."""
        local = (position - self.centre) * self.rotation
        return local.real / self.half_width, local.imag / self.half_height


def sample_rotation(rng: np.random.Generator) -> complex:
    """Return a complex number of unit magnitude, often along an axis of the frame."""
    if rng.random() < 0.3:
        return complex(1j ** int(rng.integers(4)))
    return complex(np.exp(2j * np.pi * rng.random()))


def sample_smooth_field(shape: Shape, length: float, rng: np.random.Generator) -> FloatArray:
    """Return white noise of `shape`, blurred by a Gaussian of σ = `length`, at unit variance."""
    kernels = []
    for count in shape:
        nodes = np.arange(-2, count / length + 3)
        kernel = np.exp(-np.minimum((np.arange(count)[:, None] / length - nodes) ** 2 / 2, 30))
        kernels.append((kernel / np.pi**0.25).astype(np.float32))
    noise = rng.standard_normal([kernel.shape[1] for kernel in kernels], dtype=np.float32)
    return np.asarray(kernels[0] @ noise @ kernels[1].T)


def sample_global_bending(
    position: ComplexArray, size: float, rng: np.random.Generator
) -> FloatArray:
    """Return a deflection that varies only over the whole `size` of the part."""
    style = rng.random()
    if style < 0.35:
        return sample_smooth_field(position.shape, size * sample_log_uniform(rng, 0.3, 1.5), rng)
    local = (position / size + complex(*rng.normal(0, 0.2, 2))) * sample_rotation(rng)
    x = local.real
    y = local.imag
    if style < 0.7:
        along_x = np.cos(x * rng.uniform(0.5, 4.5) + rng.normal())
        return np.asarray(along_x * np.cos(y * rng.uniform(0.5, 4.5) + rng.normal()))
    if style < 0.8:
        return np.asarray(np.exp(-(x * x + y * y) / (2 * rng.uniform(0.24, 0.6) ** 2)))
    terms = (x, y, x * x, x * y, y * y, x * x * x, x * x * y, x * y * y, y * y * y)
    return np.asarray(sum(rng.normal() * term for term in terms))


def sample_supported_plate(
    position: ComplexArray, outline: PartOutline, rng: np.random.Generator
) -> FloatArray:
    """Return the deflection of a plate under pressure that is held near its `outline`."""
    x, y = outline.normalise_position(position + complex(*rng.normal(0, 3, 2)))
    span = rng.uniform(0.86, 1.15) if rng.random() < 0.8 else rng.uniform(1.1, 1.6)
    exponent = 2.0 if rng.random() < 0.75 else rng.uniform(1.2, 2.5)
    if outline.is_round or rng.random() < 0.12:
        return np.asarray(np.maximum(1 - (x * x + y * y) / max(span, 0.95) ** 2, 0) ** exponent)
    profiles = [np.maximum(1 - (axis / span) ** 2, 0) ** exponent for axis in (x, y)]
    if rng.random() < 0.2:
        profiles = [np.cos(np.pi / 2 * np.minimum(abs(axis / span), 1)) ** 2 for axis in (x, y)]
    return np.asarray(profiles[0] * profiles[1] if rng.random() < 0.85 else profiles[0])


def sample_stringers(
    position: ComplexArray, size: float, rng: np.random.Generator
) -> tuple[FloatArray, complex]:
    """Return the deflection by stiffeners or a ply drop across the part, and a point on one."""
    anchor = size * complex(*rng.uniform(-0.4, 0.4, 2))
    rotation = sample_rotation(rng)
    local = (position - anchor) * rotation
    transverse = local.imag
    if rng.random() < 0.2:
        transverse = transverse + rng.normal(0, 0.25 / size) * local.real**2
    half_width = sample_log_uniform(rng, 4, 36)
    style = rng.random()
    if style < 0.1:
        return np.tanh(transverse / half_width), anchor
    if style < 0.2:
        return np.maximum(transverse, 0) ** 2 + rng.normal(0, 0.3) * transverse**2, anchor
    if rng.random() < 0.35:
        pitch = max(size * rng.uniform(0.2, 0.8), 4 * half_width)
        transverse = pitch * (transverse / pitch - np.rint(transverse / pitch))
        if style < 0.35:
            return (1 - (1 - 2 * abs(transverse) / pitch) ** 2) ** 2, anchor
    distance = np.minimum(abs(transverse) / half_width, 6)
    if style < 0.7:
        profile = np.exp(-(distance**2))
    elif style < 0.8:
        profile = special.expit((1 - distance) * min(rng.uniform(3, 8), half_width / 2))
    elif style < 0.9:
        profile = np.maximum(1 - (distance / 1.7) ** 2, 0) ** 2
    else:
        profile = np.exp(-1.3 * distance) * (np.cos(1.3 * distance) + np.sin(1.3 * distance))
    if rng.random() < 0.4:
        profile *= 1 + rng.uniform(0, 0.4) * np.cos(
            local.real * rng.uniform(1, 4) / size + rng.normal()
        )
    return profile, anchor


def sample_core_pattern(
    position: ComplexArray, size: float, rng: np.random.Generator
) -> FloatArray:
    """Return the print-through of a honeycomb, a square grid or a corrugated core."""
    local = position * sample_rotation(rng)
    if rng.random() < 0.3:
        local = local.real * rng.uniform(0.7, 1.3) + 1j * local.imag
    if rng.random() < 0.3:
        local = local + rng.uniform(0, 2) * sample_smooth_field(position.shape, 40, rng)
    wavenumber = 2 * np.pi / sample_log_uniform(rng, 7, max(size / 6, 28))
    direction_count = int(rng.choice([3, 3, 3, 2, 1]))
    local = (local + complex(*rng.uniform(0, 50, 2))) * wavenumber
    pattern = np.zeros(position.shape, np.float32)
    for index in range(direction_count):
        pattern += np.cos((local * complex(np.exp(1j * np.pi * index / direction_count))).real)
    if rng.random() < 0.35:
        pattern += rng.normal(0, 0.2) * pattern**2
    if rng.random() < 0.4:
        pattern *= np.exp(rng.uniform(0, 0.3) * sample_smooth_field(position.shape, size / 4, rng))
    return pattern


def sample_fasteners(position: ComplexArray, size: float, rng: np.random.Generator) -> FloatArray:
    """Return the equal dimples of a row of fasteners across the part."""
    local = (position - size * complex(*rng.uniform(-0.4, 0.4, 2))) * sample_rotation(rng)
    pitch = size * rng.uniform(0.07, 0.15)
    along = pitch * (local.real / pitch - np.rint(local.real / pitch))
    square = (along**2 + local.imag**2) / (pitch * rng.uniform(0.12, 0.25)) ** 2
    return np.asarray(np.exp(-np.minimum(square, 30)))


def sample_corner_clamp(
    position: ComplexArray, outline: PartOutline, margin: float, rng: np.random.Generator
) -> FloatArray:
    """Return a deflection that steepens towards a clamp, at least `margin` beyond a corner."""
    size = 2 * min(outline.half_width, outline.half_height)
    signs = rng.choice([-1, 1], 2)
    offsets = margin + size * rng.uniform(0, 0.06, 2)
    corner = complex(*(signs * (np.array([outline.half_width, outline.half_height]) + offsets)))
    local = (position - outline.centre) * outline.rotation - corner
    stretch = sample_log_uniform(rng, 0.6, 1.7)
    distance = np.hypot(local.real * stretch, local.imag / stretch)
    distance /= size * sample_log_uniform(rng, 0.04, 0.3)
    if rng.random() < 0.5:
        return np.asarray(np.exp(-np.minimum(distance, 30)))
    return np.asarray((1 + distance**2) ** -rng.uniform(0.3, 1.5))
