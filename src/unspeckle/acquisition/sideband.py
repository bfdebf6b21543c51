"""Detection of the off-axis sideband in the spectrum of a hologram."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy import fft, ndimage

from unspeckle.acquisition.frames import Frames, validate_frames
from unspeckle.acquisition.mosaic import equalize_mosaics
from unspeckle.core.arrays import FloatArray, IntArray, Shape
from unspeckle.core.exceptions import InputError

MIN_HOLOGRAM_SIDE = 32  # pixels
_TILE_COUNTS = (48, 600)  # a sideband of low prominence needs the longer average
_MAX_HOLOGRAM_COUNT = 4
_DILATIONS_PER_TEST = 8  # for convergence
_MIN_POWER_FRACTION = 2e-4
_AMPLE_POWER_FRACTION = 1e-2
_MIN_AZIMUTHAL_CONTRAST = 2.5  # in log power; a ring has less


class Sideband(NamedTuple):
    """A region of the spectrum.

    Attributes:
        centre: Its frequencies along y and x, in cycles per pixel.
        radius: Its half-widths along y and x, in cycles per pixel.
        square: Whether it is a rectangle instead of an ellipse.
    """

    centre: tuple[float, float]
    radius: tuple[float, float]
    square: bool = False

    def twin(self) -> Sideband:
        """Return the mirror image, which holds the conjugate field."""
        return self._replace(centre=(-self.centre[0], -self.centre[1]))

    def scale_radius(self, factor: float) -> Sideband:
        """Return this sideband with both half-widths multiplied by `factor`."""
        return self._replace(radius=(self.radius[0] * factor, self.radius[1] * factor))

    def compute_distance(self, y_frequency: ArrayLike, x_frequency: ArrayLike) -> FloatArray:
        """Return the distance of frequencies from the centre, as a fraction of the radius.

        Args:
            y_frequency: Cycles per pixel, of any shape.
            x_frequency: Cycles per pixel, of a shape that broadcasts with it.
        """
        y, x = (
            (abs(wrap_frequency(np.asarray(frequency, float) - centre)) / radius).astype(np.float32)
            for frequency, centre, radius in zip(
                (y_frequency, x_frequency), self.centre, self.radius, strict=True
            )
        )
        return np.asarray(np.maximum(y, x) if self.square else np.sqrt(y * y + x * x))

    def compute_grid_distance(self, shape: Shape) -> FloatArray:
        """Return `compute_distance` at each bin of an FFT of `shape`."""
        return self.compute_distance(fft.fftfreq(shape[0])[:, None], fft.fftfreq(shape[1]))


def wrap_frequency(frequency: ArrayLike) -> FloatArray:
    """Alias `frequency`, in cycles per pixel and of any shape, into [-0.5, 0.5)."""
    return np.asarray((np.asarray(frequency, float) + 0.5) % 1 - 0.5)


def find_sideband(holograms: ArrayLike) -> Sideband:
    """Find the sideband of an off-axis hologram, or the common one of a stack.

    It is the largest lobe of the spectrum that a saddle separates from the zero order, and that is
    not part of a ring. Of the two mirror images, this returns the one at a negative frequency along
    y; or, within about 10° of the x axis, the one at a negative frequency along x.

    Args:
        holograms: Intensities, [rows, columns] or [holograms, rows, columns].

    Raises:
        InputError: If there is no sideband.
    """
    stack = validate_frames(holograms, "holograms")
    if min(stack.shape[1:]) < MIN_HOLOGRAM_SIDE:
        raise InputError(
            f"a hologram must be at least {MIN_HOLOGRAM_SIDE} x {MIN_HOLOGRAM_SIDE} pixels, "
            f"got {stack.shape[1:]}"
        )
    stack = equalize_mosaics(stack[:: math.ceil(len(stack) / _MAX_HOLOGRAM_COUNT)])
    for tile_count in _TILE_COUNTS:
        power, standard_error = estimate_power_spectrum(stack, tile_count)
        power[0, 0] = power.max()
        log_power = np.log(power / (power.max() or 1) + 1e-6).astype(np.float32)
        lobe = _find_largest_lobe(log_power, standard_error)
        if lobe is not None and _is_off_axis(log_power, lobe):
            break
    else:
        raise InputError(
            "no sideband is separate from the zero order and from its twin: this is not an "
            "off-axis hologram, or its carrier is too low or too near Nyquist; if you know the "
            "sideband, give it. An in-line hologram needs phase-stepped frames"
        )
    size = len(log_power)
    lobe = _trim_streaks(log_power, lobe)
    lobe_power = np.exp(log_power[*(lobe % size).T])
    peak = lobe[lobe_power.argmax()]
    if lobe_power[abs(lobe - peak).max(1) <= 2].sum() > 0.7 * lobe_power.sum():
        sideband = _fit_carrier_peak(stack[0], peak / size, 1 / size)
        max_factor = 1 / max(1 / 1.5, 2 * sideband.radius[0] / _get_twin_distance(sideband.centre))
    else:
        sideband = _fit_pupil(log_power, lobe)
        max_factor = get_max_radius_factor(sideband)
    factor = _compute_covering_factor(sideband, log_power, lobe)
    sideband = sideband.scale_radius(max(min(factor, max_factor), 1))
    y, x = wrap_frequency(sideband.centre).tolist()
    sideband = sideband._replace(centre=(y, x))
    return sideband.twin() if y + 0.18 * x > 0 else sideband


def compute_default_radius(centre: tuple[float, float]) -> float:
    """Return the largest radius that avoids the twin, and a zero order of twice that radius.

    Args:
        centre: The carrier along y and x. It and the result are in cycles per pixel.
    """
    return min(math.hypot(*wrap_frequency(centre)) / 3, _get_twin_distance(centre) / 2)


def get_max_radius_factor(sideband: Sideband) -> float:
    """Return the factor on the radius up to which `sideband` avoids its twin and zero frequency."""
    zero_distance = sideband.compute_distance(0, 0)
    twin_distance = sideband.compute_distance(*sideband.twin().centre)
    return float(min(0.7 * zero_distance, 0.5 * twin_distance))


def estimate_power_spectrum(
    stack: Frames, tile_count: int = _TILE_COUNTS[0]
) -> tuple[FloatArray, float]:
    """Estimate the power spectral density by Welch's method, whose taper keeps peaks narrow.

    Args:
        stack: Intensities, [holograms, rows, columns].
        tile_count: The approximate maximum number of tiles to average.

    Returns:
        The density on a square FFT grid, which for white noise is its variance; and the standard
        error of its logarithm.
    """
    side = min(stack.shape[1:])
    size = 128 if side >= 384 else 64 if side >= 128 else 32
    count_per_side = max(int((tile_count / len(stack)) ** 0.5 + 0.5), 1)
    rows, columns = (
        np.linspace(0, length - size, min(count_per_side, 2 * length // size - 1)).astype(int)
        for length in stack.shape[1:]
    )
    windows = sliding_window_view(stack, (size, size), (1, 2))[:, rows[:, None], columns]
    tiles = windows.astype(np.float32, order="C").reshape(-1, size, size)
    if stack.dtype.kind == "f":
        tiles[~np.isfinite(tiles)] = 0
    scale = float(max(tiles.max(), -tiles.min())) or 1
    taper = np.hanning(size + 1)[:-1].astype(np.float32)
    tiles -= tiles.mean((1, 2), keepdims=True)
    tiles *= np.outer(taper / scale, taper)
    half = (abs(fft.rfft2(tiles, workers=-1)) ** 2).mean(0).astype(float)
    half *= (scale / float(np.sum(taper**2))) ** 2
    power = np.hstack([half, half[-np.arange(size), -2:0:-1]])
    return ndimage.gaussian_filter(power, 0.8, mode="wrap"), 0.6 / (len(rows) * len(columns)) ** 0.5


def _get_twin_distance(centre: tuple[float, float]) -> float:
    return math.hypot(*wrap_frequency(2 * np.array(centre)))


def _compute_saddle_levels(log_power: FloatArray) -> FloatArray:
    """Return the maximum, over paths from the zero order to each bin, of the path's minimum."""
    size = len(log_power)
    # Flat, with a border of one bin that repeats the opposite side, so that a shift is a slice.
    stride = size + 2
    limits = np.pad(log_power, 1, "wrap").ravel()[stride + 1 : -stride - 1]
    padded = np.full((stride, stride), log_power.min())
    padded[1, 1] = log_power[0, 0]
    levels = padded.ravel()
    while True:
        previous = levels.copy()
        for _ in range(_DILATIONS_PER_TEST):
            padded[:, :: size + 1] = padded[:, size : 0 : 1 - size]
            padded[:: size + 1] = padded[size : 0 : 1 - size]
            rows = np.maximum(levels[:-2], levels[2:])
            np.maximum(rows, levels[1:-1], out=rows)
            dilated = np.maximum(rows[: -2 * stride], rows[2 * stride :])
            np.maximum(dilated, rows[stride:-stride], out=dilated)
            np.minimum(dilated, limits, out=levels[stride + 1 : -stride - 1])
        if np.array_equal(previous, levels):
            return padded[1:-1, 1:-1]


def _find_largest_lobe(log_power: FloatArray, standard_error: float) -> IntArray | None:
    """Return the [bins, 2] indices of the largest lobe, continued past Nyquist where it wraps."""
    size = len(log_power)
    prominence = log_power - _compute_saddle_levels(log_power)
    power = np.exp(log_power)
    power_fraction = power * -np.expm1(-prominence) / power.sum()
    is_significant = (
        ndimage.uniform_filter(prominence, 5, mode="wrap") > 0.08 + 2.4 * standard_error
    )
    # The steep flanks of a bright peak count less than the plateau of a pupil.
    steepness = ndimage.morphological_gradient(log_power, 3, mode="wrap")
    bin_volume = np.minimum(prominence, 1.5) / (1 + steepness / 2)
    prominence, *bin_statistics = (
        np.tile(values, (2, 2))
        for values in (prominence, bin_volume, power_fraction, is_significant)
    )
    best_score = 0.0
    best_power = 0.0
    # Two twins that touch across Nyquist separate at a higher contour.
    for contour in (1.5 * standard_error, 1, 2, 4, 6):
        labels = ndimage.label(prominence > contour)[0]
        volume, lobe_power, significant_count = (
            np.bincount(labels.ravel(), values.ravel())[1:] for values in bin_statistics
        )
        # The volume ranks a weak pupil above a bright stray peak, and the power ranks it above a
        # fixed pattern of the sensor.
        scores = volume * np.minimum(lobe_power / _AMPLE_POWER_FRACTION, 1)
        scores *= (significant_count > 0) & (lobe_power > _MIN_POWER_FRACTION)
        mirrored = np.roll(labels[::-1, ::-1], 1, (0, 1))
        includes_twin = np.zeros(len(scores) + 1, bool)
        for shift in product((0, size), repeat=2):
            includes_twin[labels[labels == np.roll(mirrored, shift, (0, 1))]] = True
        scores /= 1 + includes_twin[1:]
        if not scores.any():
            break
        best = scores.argmax()
        best_score = max(best_score, scores[best])
        # The diffraction of a sharp step joins the twins; the carrier above it keeps its power.
        best_power = best_power or min(lobe_power[best], lobe_power.sum() / 4)
        if scores[best] <= best_score / 10 and lobe_power[best] < best_power / 5:
            break
        if not includes_twin[best + 1]:
            return np.argwhere(labels == best + 1)
    return None


def _trim_streaks(log_power: FloatArray, lobe: IntArray) -> IntArray:
    """Remove the diffraction of a sharp edge from `lobe`: a faint streak across the spectrum.

    It would move the centre far from the carrier, which can select the wrong twin. The pupil of a
    slit is as long, but its power is spread along it.
    """
    size = len(log_power)
    for axis in (0, 1):
        power = np.exp(log_power[*(lobe % size).T])
        positions = lobe[:, axis] - lobe[power.argmax(), axis]
        offsets = (positions + size // 2) % size - size // 2
        is_near = abs(offsets) <= size / 8
        if np.ptp(positions) > size / 2 and power[is_near].sum() > 0.9 * power.sum():
            lobe = lobe[is_near]
            lobe[:, axis] += (offsets - positions)[is_near]
            lobe = np.unique(lobe, axis=0)
    return lobe


def _is_off_axis(log_power: FloatArray, lobe: IntArray) -> bool:
    """Return whether `lobe` exceeds the other azimuths, unlike the rings of an in-line hologram."""
    size = len(log_power)
    bins = (lobe + size // 2) % size - size // 2
    levels = log_power[*bins.T]
    weights = np.exp(levels)

    def compute_contrast(degrees: float) -> float:
        rotated = (bins @ [1, 1j]) * np.exp(1j * math.radians(degrees))
        rows, columns = np.rint([rotated.real, rotated.imag]).astype(int) % size
        return float(np.average(levels - log_power[rows, columns], weights=weights))

    # Two multiplexed carriers can be at right angles, but then have nothing between them.
    if compute_contrast(90) > min(1, 0.5 * np.ptp(levels)):
        return True
    if np.hypot(*bins.T).mean() > 0.4 * size:  # the rotated lobe may alias onto itself
        return True
    return min(compute_contrast(45), compute_contrast(-45)) > _MIN_AZIMUTHAL_CONTRAST


def _compute_covering_factor(sideband: Sideband, log_power: FloatArray, lobe: IntArray) -> float:
    """Return the factor on the radius at which `sideband` covers the dim parts of `lobe` too."""
    size = len(log_power)
    levels = log_power[*(lobe % size).T]
    is_signal = levels > max(np.quantile(log_power, 0.2) + 1, levels.max() - 8)
    if not is_signal.any():
        return 1.0
    distances = sideband.compute_distance(*(lobe[is_signal].T / size))
    taper_width = 2.5 / size  # by which Welch's method widens a lobe
    return float(np.quantile(distances, 0.99) - taper_width / min(sideband.radius))


def _fit_carrier_peak(hologram: Frames, guess: FloatArray, search_radius: float) -> Sideband:
    """Locate the carrier peak of a smooth object to a fraction of a bin."""
    values = np.nan_to_num(hologram.astype(np.float32), posinf=0, neginf=0)
    values -= values.mean()
    centre = guess
    for _ in range(3):
        trial_count = int(np.clip(4 * search_radius * max(values.shape), 9, 65)) | 1
        trials = centre[:, None] + np.linspace(-search_radius, search_radius, trial_count)
        y_waves, x_waves = (
            np.exp(-2j * np.pi * np.outer(frequencies, np.arange(length))).astype(np.complex64)
            for frequencies, length in zip(trials, values.shape, strict=True)
        )
        amplitude = abs((y_waves.real @ values + 1j * (y_waves.imag @ values)) @ x_waves.T)
        centre = trials[(0, 1), np.unravel_index(amplitude.argmax(), amplitude.shape)]
        search_radius *= 2 / (trial_count - 1)
    y, x = centre.tolist()
    radius = compute_default_radius((y, x))
    return Sideband((y, x), (radius, radius))


def _fit_pupil(log_power: FloatArray, lobe: IntArray) -> Sideband:
    """Fit the pupil that speckle fills, from its outline on the side away from the zero order."""
    size = len(log_power)
    centroid = lobe.mean(0)
    centre_bin = np.rint(centroid).astype(int)
    plateau = np.quantile(log_power[*(lobe % size).T], 0.7)
    noise_floor = np.quantile(log_power, 0.2)
    centre = wrap_frequency(centroid / size)
    centred = np.roll(log_power, size // 2 - centre_bin, (0, 1))
    offsets = (
        np.indices(centred.shape) - size // 2 - (centroid - centre_bin)[:, None, None]
    ) / size
    twin_offset = wrap_frequency(-2 * centre)
    is_outer_half = np.tensordot(centre, offsets, 1) >= 0
    is_nearer_than_twin = np.tensordot(twin_offset, offsets, 1) < twin_offset @ twin_offset / 2
    is_bright = centred > max(plateau - 3, 0.45 * plateau + 0.55 * noise_floor)
    labels = ndimage.label(is_outer_half & is_nearer_than_twin & is_bright)[0]
    overlaps = np.bincount(labels[*((lobe - centre_bin + size // 2) % size).T], minlength=2)[1:]
    pupil = ndimage.binary_fill_holes(labels == overlaps.argmax() + 1)
    if not pupil.any():  # a lobe that surrounds its own centroid
        pupil = np.hypot(*offsets) < math.sqrt(len(lobe) / np.pi) / size + 1 / size
    y_squared, x_squared = offsets[:, pupil] ** 2
    # These moments distinguish a rectangle from an ellipse, and give the size of each.
    deviations = np.sqrt([y_squared.mean(), x_squared.mean()])
    corners = np.rint(1.7 * size * deviations * [[-1], [1]]).astype(int) + size // 2
    includes_zero_order = centred[np.ix_(*corners.T % size)].max() >= plateau + 0.7
    has_corners = np.mean(y_squared * x_squared) > 0.86 * np.prod(deviations) ** 2
    square = bool(has_corners and not includes_zero_order)
    outline = (3**0.5 if square else 2) * deviations
    # Welch's taper widens a bright pupil by up to 1.5 bins, which for a small one is mostly noise.
    pupil_radius = outline - 1.5 / size * min((plateau - noise_floor) / 5.5, 1)
    radius = np.minimum(outline + 0.5 / size, np.maximum(pupil_radius / 0.85, 2 / size))
    zero_distance = np.linalg.norm(centre / (radius + 1.5 / size), np.inf if square else 2)
    radius *= min(float(zero_distance), 1)
    return Sideband(tuple(centre.tolist()), tuple(radius.tolist()), square)
