"""Small defects of many shapes, scattered over a part."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray, Shape
from unspeckle.simulation.sampling import sample_log_uniform, sample_sign
from unspeckle.simulation.surfaces import compute_gaussian, sample_axes

type _Profile = Callable[[FloatArray, FloatArray], FloatArray]  # of y and x, in widths

MAX_DEFECT_COUNT = 31
_WINDOW_RADIUS = 8  # widths


class DefectLocation(NamedTuple):
    """A compact defect's centre and its σ, in pixels."""

    row: float
    column: float
    width: float

    def build_window(self, shape: Shape) -> tuple[tuple[slice, ...], FloatArray, FloatArray]:
        """Return the slices that hold the defect, and their offsets along y and x in widths."""
        radius = _WINDOW_RADIUS * self.width
        window = tuple(
            slice(*np.clip([centre - radius, centre + radius + 1], 0, length).astype(int))
            for centre, length in zip(self[:2], shape, strict=True)
        )
        y, x = (
            (np.arange(span.start, span.stop, dtype=np.float32) - centre) / self.width
            for span, centre in zip(window, self[:2], strict=True)
        )
        return window, y[:, None], x


class Defects(NamedTuple):
    phase: FloatArray  # radians
    neighbourhood: BoolArray
    locations: list[DefectLocation]  # of the compact ones


def sample_defects(
    shape: Shape, traits: set[str], min_width: float, rng: np.random.Generator
) -> Defects:
    """Draw the compact defects and the lines that `traits` asks for, with σ from `min_width` px."""
    defects = Defects(np.zeros(shape, np.float32), np.zeros(shape, bool), [])
    if "defects" in traits:
        _add_compact_defects(defects, min_width, rng)
    for _ in range(rng.integers(1, 3) if "lines" in traits else 0):
        _add_line_defect(defects, min_width, rng)
    return defects


def _add_compact_defects(defects: Defects, min_width: float, rng: np.random.Generator) -> None:
    shape = defects.phase.shape
    typical_width = min_width * max(3.5, 18 / min_width) ** (rng.random() ** 1.6)
    capacity = shape[0] * shape[1] / (rng.choice([25, 70, 70, 70]) + 7 * typical_width) ** 2
    for _ in range(min(1 + rng.poisson(capacity * rng.random()), MAX_DEFECT_COUNT)):
        width = float(typical_width * sample_log_uniform(rng, 0.9, 1.3))
        location = DefectLocation(rng.uniform(0, shape[0]), rng.uniform(0, shape[1]), width)
        window, y, x = location.build_window(shape)
        profile = _sample_bulge(rng) if rng.random() < 0.85 else _sample_lobes(rng)
        height = (_shear_profile(profile, rng) if rng.random() < 0.6 else profile)(y, x)
        height /= abs(height).max() + 1e-6
        defects.phase[window] += height * (sample_log_uniform(rng, 0.4, 4) * sample_sign(rng))
        defects.neighbourhood[window] |= (x * x + y * y < 9) | (abs(height) > 0.05)
        defects.locations.append(location)


def _add_line_defect(defects: Defects, min_width: float, rng: np.random.Generator) -> None:
    """Add a ridge, or its shearogram, along an arc or a ring."""
    normal, tangent = sample_axes(defects.phase.shape, rng)
    width = 0.8 * min_width * sample_log_uniform(rng, 1, 3)
    if rng.random() < 0.3:
        normal = np.hypot(normal, tangent) - width * rng.uniform(4, 12)
        tangent = 0 * tangent
    else:
        normal = normal + tangent * tangent * float(rng.normal(0, 0.002))
    distance = normal / width
    length = width * sample_log_uniform(rng, 4, 40)
    envelope = compute_gaussian(distance**2 + 2 * np.square(np.square(tangent / length)))
    profile = envelope * distance * 1.65 if rng.random() < 0.5 else envelope
    defects.phase[:] += profile * (sample_log_uniform(rng, 0.3, 3) * sample_sign(rng))
    defects.neighbourhood[:] |= envelope > 0.02


def _sample_bulge(rng: np.random.Generator) -> _Profile:
    """Return a round or elliptical profile: a Gaussian, a clamped blister or a flat top."""
    rotation = complex(np.exp(2j * np.pi * rng.random()))
    family = rng.random()
    stretch = float(sample_log_uniform(rng, 1, 2) ** 0.5) if rng.random() < 0.35 else 1

    def evaluate_profile(y: FloatArray, x: FloatArray) -> FloatArray:
        position = (x + 1j * y) * rotation
        square = (position.real / stretch) ** 2 + (position.imag * stretch) ** 2
        if family < 0.7:
            return compute_gaussian(square)
        if family < 0.9:
            blister: FloatArray = np.maximum(1 - square / 6, 0) ** 2
            return blister
        return compute_gaussian(square**2 / 4)

    return evaluate_profile


def _sample_lobes(rng: np.random.Generator) -> _Profile:
    """Return an asymmetric sum of Gaussians."""
    lobes = [(0.0, 0.0, 0.8, 1.0)] + [
        (rng.normal(), rng.normal(), rng.uniform(0.65, 1.2), rng.uniform(-1, 1))
        for _ in range(rng.integers(1, 4))
    ]

    def evaluate_profile(y: FloatArray, x: FloatArray) -> FloatArray:
        total = np.zeros_like(y + x)
        for row, column, width, height in lobes:
            square: FloatArray = np.square(y - row) + np.square(x - column)
            total += height * compute_gaussian(square / (width * width))
        return total

    return evaluate_profile


def _shear_profile(profile: _Profile, rng: np.random.Generator) -> _Profile:
    """Return the butterfly that shearography measures."""
    half = complex(sample_log_uniform(rng, 0.05, 1) * np.exp(2j * np.pi * rng.random()))
    return lambda y, x: (
        profile(y + half.imag, x + half.real) - profile(y - half.imag, x - half.real)
    )
