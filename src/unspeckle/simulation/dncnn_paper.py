"""The holography paper's fringe patterns and noise."""

from functools import cache

import numpy as np
from scipy import optimize, special

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import wrap_phase
from unspeckle.simulation.speckle import Pupil, observe
from unspeckle.simulation.surfaces import compute_membrane, compute_peaks

SIDE = 1024
GRAIN = 2.0
PATTERNS = ("gaussian", "quadratic", "cubic", "peaks", "membrane")


@cache
def build_pattern(name: str) -> FloatArray:
    """One of the five true phase maps, with 6 to 16 fringes from lowest to highest."""
    x = np.linspace(-1, 1, SIDE)
    y = x[:, None]
    phase: FloatArray
    match name:
        case "gaussian":
            phase = 38 * np.exp(-((x + 0.2) ** 2 + (y - 0.1) ** 2) / 0.08) + 18 * x + 27 * y
        case "quadratic":
            phase = 31 * (x - 0.15) ** 2 + 22 * (y + 0.1) ** 2 + 9 * x * y
        case "cubic":
            phase = 24 * x**3 - 30 * x * y * y + 11 * y**3 + 8 * x * x - 6 * y
        case "peaks":
            phase = 3.4 * compute_peaks(3 * x, 3 * y)
        case "membrane":
            phase = 52 * compute_membrane(x, y)
        case _:
            raise InputError(f"pattern must be one of {', '.join(PATTERNS)}, got {name!r}")
    result: FloatArray = phase.astype(np.float32)
    result.flags.writeable = False
    return result


def build_training_phase(index: int) -> FloatArray:
    """One of 20 maps, whose sines and cosines are the 40 training images."""
    base = build_pattern(PATTERNS[index // 4])
    return (base.T if index % 2 else base) + np.float32(np.pi / 4 * (index // 2 % 2))


def compute_noise_density(noise: FloatArray, coherence: float) -> FloatArray:
    """The probability density of the phase noise between two speckle fields."""
    beta = coherence * np.cos(noise)
    shape = beta * np.arcsin(beta) + np.pi * beta / 2 + np.sqrt(1 - beta**2)
    density: FloatArray = (1 - coherence**2) / (2 * np.pi) * (1 - beta**2) ** -1.5 * shape
    return density


def solve_coherence(snr: float) -> float:
    """The coherence at which that noise has a cosine SNR of `snr` dB, on evenly spread phases."""

    def compute_excess(coherence: float) -> float:
        mean_cosine = np.pi / 4 * coherence * special.hyp2f1(0.5, 0.5, 2, coherence**2)
        return float(1 - mean_cosine - 0.5 * 10 ** (-snr / 10))

    return float(optimize.brentq(compute_excess, 0, 1))


def add_speckle_noise(
    truth: FloatArray, snr: float, rng: np.random.Generator, grain: float = GRAIN
) -> FloatArray:
    """`truth` with decorrelation noise: `snr` dB where it is flat, and more in dense fringes."""
    pupil = Pupil((grain, grain))
    return np.angle(observe(truth, rng, pupil=pupil, coherence=solve_coherence(snr)))


def add_gaussian_noise(truth: FloatArray, snr: float, rng: np.random.Generator) -> FloatArray:
    """`truth` with white Gaussian phase noise, at a cosine SNR of `snr` dB."""
    sigma = np.sqrt(-2 * np.log(1 - 0.5 * 10 ** (-snr / 10)))
    return wrap_phase(truth + rng.normal(0, sigma, truth.shape).astype(np.float32))
