"""The true phase of a random scene, before its defects and cracks are added."""

import numpy as np

from unspeckle.core.arrays import FloatArray, Shape
from unspeckle.simulation import surfaces
from unspeckle.simulation.sampling import sample_log_uniform, sample_sign


def sample_deformation(
    shape: Shape, traits: set[str], max_slope: float, rng: np.random.Generator
) -> FloatArray:
    """Return unwrapped radians whose smooth part is no steeper than `max_slope` rad/px."""
    if "dense" in traits or ("rough" in traits and rng.random() < 0.4):
        slope = rng.uniform(0.3, 1) * max_slope
    else:
        slope = min(sample_log_uniform(rng, 0.05, 0.7), max_slope * rng.uniform(0.3, 0.8))
    length = sample_log_uniform(rng, 14, 130)
    if "shearography" in traits and rng.random() < 0.7:
        shear = (int(rng.integers(0, 40)), int(rng.integers(6, 60)))
        extended_shape = (shape[0] + shear[0], shape[1] + shear[1])
        surface = surfaces.shear_surface(_sample_smooth_surface(extended_shape, length, rng), shear)
        surface = surface[:, :: sample_sign(rng)]
    else:
        surface = _sample_smooth_surface(shape, length, rng)
    if rng.random() < 0.1:
        crease = surfaces.scale_to_slope(surfaces.sample_crease(shape, rng), rng.uniform(-0.7, 0.7))
        surface = surfaces.scale_to_slope(surface, 1) + crease
    surface = surfaces.scale_to_slope(surface, slope * sample_sign(rng))
    if "rough" in traits:
        relief = surfaces.sample_roughness(shape, rng.uniform(1.6, 3), rng)
        if rng.random() < 0.4:
            relief = abs(relief - float(relief.mean()))  # ridges, as in buckling or crumpling
        surface += relief * (0.45 * 0.03 ** (rng.random() ** 1.5) * max_slope)
        if rng.random() < 0.5:
            surface += surfaces.sample_scarps(shape, rng) * (rng.uniform(0.5, 1.3) * max_slope)
    return surface - float(surface.mean()) + rng.uniform(-np.pi, np.pi)


def _sample_smooth_surface(shape: Shape, length: float, rng: np.random.Generator) -> FloatArray:
    family = rng.random()
    bending = surfaces.scale_to_slope(surfaces.sample_bending(shape, rng), 1)
    if family < 0.42:
        stretch = sample_log_uniform(rng, 1, 4) if rng.random() < 0.3 else 1
        field = surfaces.sample_gaussian_field(shape, length, rng, stretch)
        surface = surfaces.scale_to_slope(field, 1)
    elif family < 0.82:
        surface = np.zeros(shape, np.float32)
        for _ in range(rng.integers(1, 5)):
            width = length * sample_log_uniform(rng, 0.7, 1.6)
            surface += surfaces.sample_bulge(shape, width, rng) * (width * rng.normal(0, 1.5))
    elif family < 0.92:
        surface = surfaces.scale_to_slope(surfaces.sample_standing_wave(shape, length, rng), 1)
    else:
        return bending
    return surface + bending * (sample_log_uniform(rng, 0.03, 2) if rng.random() < 0.6 else 0.003)
