"""The windowed Fourier filter, WFT2F (Kemao 2007)."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from unspeckle.core.arrays import ComplexArray, FloatArray
from unspeckle.core.phase import to_phasor
from unspeckle.core.validation import check_number
from unspeckle.denoising.tiling import Filter

DEFAULT_WINDOW = 10
DEFAULT_THRESHOLD = 3.46
_HOP_COUNT = 7  # the length of a window, in hops
# The gain rises smoothly from 0 to 1 between these multiples of the threshold. A hard threshold
# falls unevenly between the sampled frequencies, and distorts even a noise-free tilt near the
# border. Small coefficients are the most frequent, so a ramp centred on 1 would pass more noise.
_RAMP_START = 0.65
_RAMP_END = 2.0
_THREAD_COUNT = 4


def build_filter(*, window: float = DEFAULT_WINDOW, threshold: float = DEFAULT_THRESHOLD) -> Filter:
    """Build the phase filter; see `apply_windowed_fourier_filter` for `window` and `threshold`."""
    check_number("window", window, 1, 100)
    check_number("threshold", threshold, 0, 1000)
    hop = fft.next_fast_len(round(window))
    denoise_tile = partial(
        apply_windowed_fourier_filter,
        window=window,
        threshold=threshold,
        hop=hop,
        hop_count=_HOP_COUNT,
    )
    halo = hop * _HOP_COUNT
    return Filter(denoise_tile, halo, hop, max(2048, 8 * halo))


def apply_windowed_fourier_filter(
    phase: FloatArray,
    weight: FloatArray,
    *,
    window: float,
    threshold: float,
    hop: int,
    hop_count: int,
) -> FloatArray:
    """Suppress the coefficients of the local spectra that are below `threshold`.

    Args:
        phase: [row, column], wrapped radians.
        weight: [row, column], the amplitude given to each pixel; 0 is no data.
        window: The σ of the Gaussian window, in pixels.
        threshold: The magnitude of a coefficient, for unit phasors and a window of unit energy.
        hop: The distance between windows, in pixels. The published filter has 1. A local spectrum
            changes little within σ, so a hop of σ gives the same result.
        hop_count: The length of a window, in hops.

    Returns:
        [row, column], wrapped radians.
    """
    size = hop * hop_count
    taper = np.exp(-(((np.arange(size) - (size - 1) / 2) / window) ** 2) / 2).astype(np.float32)
    taper /= np.linalg.norm(taper)
    padding = [(size - hop, size - hop + -length % hop) for length in phase.shape]
    field = np.pad(to_phasor(phase) * weight, padding)
    # A window that is partly empty holds less noise energy, and gets a lower threshold.
    energy = np.pad(weight * weight, padding)
    for _ in range(2):
        energy = (sliding_window_view(energy, size, 0)[::hop] @ taper**2).T
    thresholds = threshold * np.sqrt(energy) + 1e-12

    def filter_strip(index: int) -> ComplexArray:
        # The transform along y is common to all windows of a strip.
        strip = fft.fft(field[index * hop : index * hop + size] * taper[:, None], axis=0)
        spectra = fft.fft(sliding_window_view(strip, size, 1)[:, ::hop] * taper, overwrite_x=True)
        magnitude = np.abs(spectra) / thresholds[index, :, None]
        # Most y frequencies are below the threshold in every window, and need no inverse transform.
        active = np.flatnonzero(magnitude.max((1, 2)) > _RAMP_START)
        ramp = np.clip((magnitude[active] - _RAMP_START) / (_RAMP_END - _RAMP_START), 0, 1)
        shrunk = spectra[active] * (ramp * ramp * (3 - 2 * ramp))
        segments = fft.ifft(shrunk, overwrite_x=True) * taper
        window_count = spectra.shape[1]
        overlap_sum = np.zeros((len(active), window_count + hop_count - 1, hop), np.complex64)
        for step in range(hop_count):
            samples = slice(step * hop, (step + 1) * hop)
            overlap_sum[:, step : step + window_count] += segments[..., samples]
        strip[:] = 0
        strip[active] = overlap_sum.reshape(len(active), strip.shape[1])
        filtered: ComplexArray = fft.ifft(strip, axis=0, overwrite_x=True) * taper[:, None]
        return filtered

    # Where no coefficient passes, this small multiple of the input gives its phase instead of 0.
    total: ComplexArray = np.multiply(field, 1e-6 / hop**2)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for index, strip in enumerate(pool.map(filter_strip, range(len(thresholds)))):
            total[index * hop : index * hop + size] += strip
    return np.angle(total[size - hop :, size - hop :][: phase.shape[0], : phase.shape[1]])
