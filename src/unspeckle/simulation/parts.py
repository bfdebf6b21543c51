"""Where the part lies in the field of view, and which pixels are missing or saturated."""

import numpy as np

from unspeckle.core.arrays import BoolArray, Shape
from unspeckle.simulation.sampling import sample_log_uniform
from unspeckle.simulation.surfaces import build_gaussian_defect, sample_axes, sample_gaussian_field


def sample_outline(shape: Shape, rng: np.random.Generator) -> BoolArray:
    """Return True on a rectangular, round or irregular part, which may have holes."""
    size = max(shape)
    u, v = sample_axes(shape, rng, -0.25)
    half_width, half_height = (size * rng.uniform(0.25, 0.7) for _ in range(2))
    family = rng.random()
    if family < 0.25:
        y, x = (abs(np.arange(n) - n * rng.uniform(0.3, 0.7)) for n in shape)
        part = (y[:, None] < half_height) & (x < half_width)
    elif family < 0.5:
        part = (abs(u) < half_width) & (abs(v) < half_height)
    elif family < 0.75:
        part = (u / half_width) ** 2 + (v / half_height) ** 2 < 1
    else:
        relief = sample_gaussian_field(shape, sample_log_uniform(rng, 15, 60), rng)
        part = relief > np.quantile(relief[::4, ::4], rng.uniform(0.1, 0.7))
    for _ in range(rng.integers(3)):
        u, v = sample_axes(shape, rng)
        part &= u * u + v * v > sample_log_uniform(rng, 3, max(size / 6, 4)) ** 2
    return np.asarray(part)


def sample_present_pixels(shape: Shape, rng: np.random.Generator) -> BoolArray:
    """Return False at scattered dead pixels, dead lines, small blobs, or around a masked part."""
    family = rng.random()
    if family < 0.25:
        return rng.random(shape, dtype=np.float32) > sample_log_uniform(rng, 0.002, 0.6)
    if family < 0.35:
        rows, columns = (rng.random(n) > sample_log_uniform(rng, 0.005, 0.1) for n in shape)
        return np.outer(rows, columns)
    if family < 0.5:
        return sample_gaussian_field(shape, sample_log_uniform(rng, 4, 12), rng) < rng.uniform(
            0.5, 2
        )
    if family < 0.65:
        # A strip in the corner is how a narrow map looks once it is padded.
        sides = [
            n - rng.integers(4) if rng.random() < 0.5 else sample_log_uniform(rng, 1, n)
            for n in shape
        ]
        return np.outer(*(np.arange(n) < int(side) for n, side in zip(shape, sides, strict=True)))
    return sample_outline(shape, rng)


def sample_glints(shape: Shape, rng: np.random.Generator) -> BoolArray:
    """Return True in the irregular spots and the single pixels that saturate the camera."""
    probability = np.full(shape, sample_log_uniform(rng, 1e-4, 0.03), np.float32)
    max_width = 9 if rng.random() < 0.3 else 4.5
    for _ in range(1 + rng.poisson(min(shape[0] * shape[1] / 12000, 20))):
        centre = (rng.uniform(0, shape[0]), rng.uniform(0, shape[1]))
        probability += build_gaussian_defect(
            shape, centre, sample_log_uniform(rng, 1.2, max_width)
        )[0] * rng.uniform(0.6, 2)
    return rng.random(shape, dtype=np.float32) < probability
