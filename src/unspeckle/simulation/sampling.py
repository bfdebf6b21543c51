"""Random variables that several simulation modules use."""

import numpy as np

from unspeckle.core.arrays import ComplexArray, Shape


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def sample_sign(rng: np.random.Generator) -> int:
    return int(rng.choice([-1, 1]))


def sample_complex_noise(shape: Shape, rng: np.random.Generator) -> ComplexArray:
    """Return circular Gaussian white noise of unit power."""
    parts = rng.standard_normal((*shape, 2), dtype=np.float32)
    parts *= 0.5**0.5
    return parts.view(np.complex64)[..., 0]
