"""Measuring the noise of a nearly noise-free map without the network.

A network can take faint, band-limited noise for signal, and return it with a sigma near zero. The
residual cannot show that, but the spectrum of the result does: the energy per octave of a surface
or of a de-noised map falls with frequency, and that of noise rises up to its band limit.
"""

import math

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray, NumericArray
from unspeckle.core.phase import wrap_phase
from unspeckle.denoising.pyramid import BLOCK_SIZE, compute_local_mean, repeat_blocks, sum_blocks
from unspeckle.denoising.residual import GAUSSIAN_RMS_RATIO

MIN_MEASURABLE_NOISE = 0.002  # radians; a network's own artefacts are smaller
QUANTISATION_NOISE_LIMIT = 0.45  # steps; rounding alone gives 0.29
MAX_QUIET_RESIDUAL = 0.03  # radians RMS; above this the network has recognised the noise
MIN_QUIET_COHERENCE = 0.98  # a tile whose coherence is lower everywhere has no such area
MAX_ADDITIVE_NOISE = 0.1  # relative; an amplitude that varies more has texture or speckle
PATCH_SIZES = (64, 32, 16)  # pixels; the largest that fits is used
MAX_PATCH_COUNT = 32
LEAKY_BAND_COUNT = 2  # the lowest bands, whose energy the window of a patch distorts


def account_for_remaining_noise(
    clean: FloatArray,
    sigma: FloatArray,
    valid: BoolArray,
    residual: FloatArray,
    quantisation_step: float,
    field: NumericArray | None = None,
) -> FloatArray:
    """Return `sigma` raised to the noise left in `clean`, or NaN if no noise is measurable.

    Args:
        clean: The de-noised phase in radians, with shape [rows, columns].
        sigma: Its uncertainty in radians.
        valid: True where `clean` is a measurement.
        residual: The input minus the network's output, in wrapped radians.
        quantisation_step: The spacing of the input's values in radians, or 0.
        field: The input. If it is complex, its amplitude shows noise that fine detail in the
            phase hides, because additive noise changes both equally.
    """
    count = sum_blocks(valid)
    modulus = sum_blocks(abs(residual) * valid) / (count + 1e-6)
    removed = GAUSSIAN_RMS_RATIO * compute_local_mean(modulus, count, 1)
    noise_floor = max(MIN_MEASURABLE_NOISE, QUANTISATION_NOISE_LIMIT * quantisation_step)
    is_quiet = (removed < max(MAX_QUIET_RESIDUAL, noise_floor)) & (count > 0)
    if not is_quiet.any():
        return sigma
    # Without a patch to measure, only what the network removed is known.
    is_complete = is_quiet & (count == BLOCK_SIZE**2)
    remaining = 0.0
    if windows := _select_patches(is_complete):
        energy = _measure_band_energies([clean[window] for window in windows])
        remaining = _measure_rising_energy(energy[LEAKY_BAND_COUNT:])
        if field is not None and field.dtype.kind == "c":
            amplitude_energy = _measure_band_energies([np.log(abs(field[x])) for x in windows])
            if amplitude_energy.sum() < MAX_ADDITIVE_NOISE**2:
                remaining = max(remaining, math.sqrt(np.minimum(energy, amplitude_energy).sum()))
    removed_nothing = np.median(removed[count > 0]) < noise_floor
    # A sigma above all the noise in the map comes from the network's prior alone.
    if removed_nothing and remaining < max(noise_floor, float(np.median(sigma[valid]))):
        return np.full_like(sigma, np.nan)
    is_passed_through = is_quiet & (removed < 2 * remaining)
    if remaining < noise_floor or not is_passed_through.any():
        return sigma
    return np.where(
        repeat_blocks(is_passed_through, sigma.shape), np.maximum(sigma, remaining), sigma
    )


def _select_patches(is_usable: BoolArray) -> list[tuple[slice, slice]]:
    """Return evenly spread square windows of pixels that lie in the blocks of `is_usable`."""
    for size in PATCH_SIZES:
        side = size // BLOCK_SIZE
        corners = size * np.argwhere(sum_blocks(is_usable, side) == side**2)
        if len(corners) >= 3 or size == PATCH_SIZES[-1]:
            break
    corners = corners[:: len(corners) // MAX_PATCH_COUNT + 1]
    return [np.s_[row : row + size, column : column + size] for row, column in corners]


def _measure_rising_energy(energy: FloatArray) -> float:
    """Return the RMS in radians above the frequency at which the energy per band starts to rise."""
    rising = np.flatnonzero(np.diff(energy) > 0)
    return float(np.sqrt(energy[rising[0] :].sum())) if len(rising) else 0.0


def _measure_band_energies(patches: list[FloatArray]) -> FloatArray:
    """Return the variance of `patches`, in rad², in each half octave of frequency."""
    # The Laplacian whitens the signal, whose low frequencies would otherwise leak into all bands.
    phase = np.array(patches, np.float64)
    laplacian = np.diff(wrap_phase(np.diff(phase[:, :, 1:-1], axis=1)), axis=1)
    laplacian += np.diff(wrap_phase(np.diff(phase[:, 1:-1], axis=2)), axis=2)
    laplacian -= laplacian.mean((1, 2), keepdims=True)
    size = laplacian.shape[1]
    window = np.outer(np.hanning(size), np.hanning(size))
    power = abs(np.fft.fft2(laplacian * window)) ** 2 / (size**2 * np.sum(window**2))

    frequency = np.fft.fftfreq(size)
    axis_gain = 2 - 2 * np.cos(2 * np.pi * frequency)
    power /= np.maximum(axis_gain[:, None] + axis_gain, 1e-9) ** 2
    radius = np.hypot(frequency[:, None], frequency)
    edges = 2.5 / size * np.sqrt(2) ** np.arange(-LEAKY_BAND_COUNT, 2 * np.log2(size / 2.5) + 1)
    bands = (radius >= edges[:-1, None, None]) & (radius < edges[1:, None, None])
    # The median over the patches ignores local features.
    return np.asarray(np.median(np.tensordot(power, bands, ((1, 2), (1, 2))), axis=0))
