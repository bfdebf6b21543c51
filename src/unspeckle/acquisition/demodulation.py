"""Extraction of one sideband from an off-axis hologram, and of the noise beside it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

from unspeckle.acquisition.frames import Frames
from unspeckle.acquisition.sideband import Sideband, estimate_power_spectrum, wrap_frequency
from unspeckle.core.arrays import ComplexArray, FloatArray
from unspeckle.core.blocks import compute_block_means
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import TWO_PI, to_phasor

ROLL_OFF = 0.15  # of the radius, on each side; a hard edge would ring far into the field
_MARGIN = 32  # pixels by which each border is continued, so that the filter does not ring there
_PREDICTOR_LENGTH = 12  # pixels
_TRAINING_WIDTH = 64  # pixels from the border
_MAX_TRAINING_LINE_COUNT = 128
_NOISE_RADIUS = 0.06  # cycles per pixel


def demodulate_hologram(
    hologram: Frames, sideband: Sideband, carrier: tuple[float, float] | None = None
) -> ComplexArray:
    """Filter `sideband`, and shift it to zero frequency.

    Args:
        hologram: Intensities, [rows, columns]. Pixels that are not finite count as the mean.
        sideband: The band to keep.
        carrier: The frequencies along y and x, in cycles per pixel, that are shifted to zero.
            Default: the centre of `sideband`.

    Returns:
        The complex64 field on the sensor, in the unit of the hologram, [rows, columns].
    """
    row_count, column_count = hologram.shape
    padded_rows, padded_columns = (
        fft.next_fast_len(count + 2 * _MARGIN, real=True) for count in hologram.shape
    )
    has_data = np.isfinite(hologram) if hologram.dtype.kind == "f" else True
    if not np.any(has_data):
        raise InputError("a hologram has no finite pixel")
    values = np.zeros((padded_rows, padded_columns), np.float32)
    mean = np.float32(np.mean(hologram, where=has_data, dtype=float))
    np.subtract(
        hologram, mean, out=values[:row_count, :column_count], where=has_data, casting="unsafe"
    )
    _continue_rows(values[:row_count], column_count)
    _continue_rows(values.T, row_count)

    # Only the columns of the spectrum that the band covers are transformed along y.
    y_carrier, x_carrier = carrier or sideband.centre
    x_frequency = fft.fftfreq(padded_columns)
    x_distance = sideband.compute_distance(sideband.centre[0], x_frequency)
    columns = np.flatnonzero(x_distance < 1 + ROLL_OFF)
    band = fft.rfft(values, workers=-1)[:, np.minimum(columns, padded_columns - columns)]
    np.conjugate(band, out=band, where=columns > padded_columns // 2)
    band = fft.fft(band, axis=0, overwrite_x=True, workers=-1)
    distance = sideband.compute_distance(fft.fftfreq(padded_rows)[:, None], x_frequency[columns])
    band *= np.clip((1 + ROLL_OFF - distance) / (2 * ROLL_OFF), 0, 1)
    band = fft.ifft(band, axis=0, overwrite_x=True, workers=-1)[:row_count]
    band *= to_phasor(-TWO_PI * y_carrier * np.arange(row_count))[:, None]
    spectrum = np.zeros((row_count, padded_columns), np.complex64)
    spectrum[:, columns] = band
    field: ComplexArray = fft.ifft(spectrum, overwrite_x=True, workers=-1)[:, :column_count]
    return field * to_phasor(-TWO_PI * x_carrier * np.arange(column_count))


def _continue_rows(values: FloatArray, length: int) -> None:
    """Fill the periodic margin after the first `length` columns of `values` by linear prediction.

    A cut at the border would bias the phase of a smooth object over about ten pixels. The predictor
    is fitted to the data beside each border, and its output fades to zero.
    """
    if length < _TRAINING_WIDTH:
        return
    fade = (
        np.cos(np.linspace(0, np.pi / 2, _MARGIN + 2, dtype=np.float32)[1:-1] ** 2 / (np.pi / 2))
        ** 2
    )
    borders = (
        (values[:, length - _TRAINING_WIDTH : length], values[:, length : length + _MARGIN]),
        (values[:, _TRAINING_WIDTH - 1 :: -1], values[:, : -_MARGIN - 1 : -1]),
    )
    for strip, margin in borders:
        lines = strip[:: len(strip) // _MAX_TRAINING_LINE_COUNT + 1].astype(float)
        windows = sliding_window_view(lines, _PREDICTOR_LENGTH + _MARGIN, 1)
        windows = windows.reshape(-1, windows.shape[-1])
        moments = windows[:, :_PREDICTOR_LENGTH].T @ windows
        gram = moments[:, :_PREDICTOR_LENGTH]
        ridge = (1e-7 * np.trace(gram) + 1e-30) * np.eye(_PREDICTOR_LENGTH)
        predictor = np.linalg.solve(gram + ridge, moments[:, _PREDICTOR_LENGTH:])
        margin[:] = strip[:, -_PREDICTOR_LENGTH:] @ (predictor.astype(np.float32) * fade)


def compute_band_area(sideband: Sideband) -> float:
    """Return the fraction of the power of white noise that `demodulate_hologram` passes."""
    area = sideband.radius[0] * sideband.radius[1] * (4 if sideband.square else np.pi)
    return float(area * (1 - 2 * ROLL_OFF / 3))


def estimate_noise_density(holograms: Frames) -> FloatArray:
    """Estimate the local power of white noise that a signal must exceed, in the weakest band.

    Noise that is the same in both holograms, such as a pattern of pixel gains, imitates a
    stationary object, so it has a larger weight than noise that the de-noiser can recognise.

    Args:
        holograms: Intensities, [holograms, rows, columns]. The first two are used.

    Returns:
        The weighted variance in the squared unit of the holograms, on a coarse grid.
    """
    power = estimate_power_spectrum(holograms[:1], 16)[0]
    size = len(power)
    band_power = ndimage.uniform_filter(power, round(2.3 * _NOISE_RADIUS * size) | 1, mode="wrap")
    y, x = wrap_frequency(np.divide(np.unravel_index(band_power.argmin(), power.shape), size))
    band = Sideband((y, x), (_NOISE_RADIUS, _NOISE_RADIUS), square=True)
    first, *others = (demodulate_hologram(image, band)[2::4, 2::4] for image in holograms[:2])

    def average(products: FloatArray) -> FloatArray:
        return np.asarray(ndimage.gaussian_filter(compute_block_means(products, (2, 2)), 4))

    total = average(abs(first) ** 2)
    fixed = average((first * others[0].conj()).real) if others else 0
    weighted = np.clip(0.75 * total + 2 * fixed, 0.75 * total, 1.2 * total)
    return np.asarray(weighted / compute_band_area(band))


def estimate_halo_density(holograms: Frames) -> FloatArray:
    """Estimate the spectral density of the zero order, which overlaps a sideband near it.

    The zero order is the autocorrelation of the object, and is about isotropic. So its level under
    a sideband is taken from other azimuths at the same radius.

    Args:
        holograms: Intensities, [holograms, rows, columns].

    Returns:
        The variance of the white noise that has this density, on a square FFT grid.
    """
    power = estimate_power_spectrum(holograms)[0]
    bins = fft.fftfreq(len(power), 1 / len(power))
    positions = bins[:, None] + 1j * bins
    rotations = (positions * np.exp(1j * np.radians(degrees)) for degrees in (65, 90, 115))
    levels = [
        ndimage.map_coordinates(power, [rotated.real, rotated.imag], order=1, mode="grid-wrap")
        for rotated in rotations
    ]
    return np.asarray(np.min(levels, axis=0))
