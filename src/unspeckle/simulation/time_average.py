"""Recordings of a rough object at rest, and averaged over many cycles of a harmonic vibration."""

import numpy as np
from scipy import fft

from unspeckle.core.arrays import ComplexArray, FloatArray
from unspeckle.core.phase import to_phasor
from unspeckle.simulation.camera import Camera
from unspeckle.simulation.sampling import sample_complex_noise
from unspeckle.simulation.speckle import REFERENCE_BEAM, Pupil

_MARGIN = 16  # pixels, which keep the periodic transform from joining opposite borders


def simulate_time_average_fields(
    depth: FloatArray,
    rng: np.random.Generator,
    *,
    grain: float = 2.5,
    drift: FloatArray | float = 0.0,
) -> ComplexArray:
    """Simulate the image-plane field at rest, and its mean over one cycle of the vibration.

    The mean is a numerical quadrature, so it does not assume the Bessel function.

    Args:
        depth: The signed amplitude of the phase modulation in radians, [rows, columns].
        rng: The source of the surface's roughness.
        grain: The size of the speckle, in pixels.
        drift: A static phase change between the states in radians, as a number or a map.

    Returns:
        The two fields, with a mean intensity of 1 at rest, [2, rows, columns].
    """
    sample_count = int(abs(depth).max()) + 8
    instants = np.cos(np.pi * (np.arange(sample_count) + 0.5) / sample_count)
    modulation = sum(to_phasor(depth * instant + drift) for instant in instants) / sample_count
    modulation = np.pad(modulation, _MARGIN, "edge")
    surface = sample_complex_noise(modulation.shape, rng)
    spectra = fft.fft2([surface, surface * modulation])
    fields = fft.ifft2(spectra * Pupil((grain, grain)).compute_transfer(surface.shape))
    return np.asarray(fields[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN], np.complex64)


def simulate_time_average_frames(
    depth: FloatArray,
    rng: np.random.Generator,
    *,
    grain: float = 2.5,
    drift: FloatArray | float = 0.0,
) -> FloatArray:
    """Simulate four ESPI frames, 90° apart, of the still state and of the vibrating one.

    Args:
        depth: The signed amplitude of the phase modulation in radians, [rows, columns].
        rng: The source of the surface's roughness and of the camera's noise.
        grain: The size of the speckle, in pixels.
        drift: A static phase change between the states in radians, as a number or a map.

    Returns:
        Grey levels, [2, 4, rows, columns].
    """
    fields = simulate_time_average_fields(depth, rng, grain=grain, drift=drift)
    # Each beam's own intensity does not average out; only their interference does.
    mean_intensity = abs(fields[0]) ** 2 + REFERENCE_BEAM**2
    stepped = fields[:, None] * to_phasor(np.pi / 2 * np.arange(4))[:, None, None]
    return Camera().expose_frame(mean_intensity + 2 * REFERENCE_BEAM * stepped.real, rng)
