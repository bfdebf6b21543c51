"""True phase maps: smooth deformations, roughness, defects and cracks. All in radians."""

import numpy as np
from scipy import fft, special

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, Shape
from unspeckle.simulation.sampling import sample_complex_noise, sample_log_uniform

_MEMBRANE_EIGENVALUE = 9.6397238


def compute_gaussian(square: FloatArray) -> FloatArray:
    """Return exp(-`square` / 2). The floor avoids denormal numbers, which are very slow."""
    gaussian: FloatArray = np.exp(-np.minimum(square / 2, 30))
    return gaussian


def sample_axes(
    shape: Shape, rng: np.random.Generator, margin: float = 0.0
) -> tuple[FloatArray, FloatArray]:
    """Pixel coordinates about a random origin, rotated by a random angle.

    The origin may lie outside the map by `margin` times its size.
    """
    y, x = (np.arange(n, dtype=np.float32) - n * rng.uniform(-margin, 1 + margin) for n in shape)
    angle = rng.uniform(0, 2 * np.pi)
    cos = float(np.cos(angle))
    sin = float(np.sin(angle))
    return cos * x + sin * y[:, None], cos * y[:, None] - sin * x


def scale_to_slope(surface: FloatArray, slope: float) -> FloatArray:
    """Scale a surface so that its steepest slope is `slope` rad/px."""
    y_slope = np.diff(surface, axis=0)[:, 1:]
    x_slope = np.diff(surface, axis=1)[1:]
    steepest = float(np.sqrt((y_slope * y_slope + x_slope * x_slope).max()))
    return surface * (slope / max(steepest, 1e-12))


def sample_gaussian_field(
    shape: Shape, length: float, rng: np.random.Generator, stretch: float = 1
) -> FloatArray:
    """A Gaussian random field of unit variance: white noise blurred over `length` pixels."""
    # Summing only the few waves that survive the blur is much cheaper than a transform.
    max_wavenumber = 5 / length
    waves = []
    frequencies = []
    for n in shape:
        step = 2 * np.pi / (n + 5 * length * stretch)
        k = step * np.arange(-np.ceil(max_wavenumber / step), np.ceil(max_wavenumber / step) + 1)
        frequencies.append(k)
        waves.append(np.exp(1j * np.outer(np.arange(n), k)).astype(np.complex64))
    k = (frequencies[1] + 1j * frequencies[0][:, None]) * np.exp(2j * np.pi * rng.random())
    gain = np.exp(-(length**2) * ((stretch * k.real) ** 2 + k.imag**2) / 2)
    gain /= np.sqrt(np.sum(gain**2) / 2)
    spectrum: ComplexArray = sample_complex_noise(gain.shape, rng) * gain.astype(np.float32)
    return np.ascontiguousarray((waves[0] @ spectrum @ waves[1].T).real)


def sample_roughness(shape: Shape, exponent: float, rng: np.random.Generator) -> FloatArray:
    """A surface whose amplitude spectrum falls as frequency**-exponent, with unit RMS slope."""
    rows, columns = (fft.next_fast_len(n + n // 4, real=True) for n in shape)
    frequency = np.hypot(fft.fftfreq(rows)[:, None], fft.rfftfreq(columns)).astype(np.float32)
    gain = (frequency + 1 / max(rows, columns)) ** -exponent
    periodic = fft.irfft2(sample_complex_noise(gain.shape, rng) * gain, (rows, columns))
    surface: FloatArray = periodic[: shape[0], : shape[1]]
    return surface / float(np.sqrt(2 * np.mean(np.diff(surface) ** 2)))


def sample_scarps(shape: Shape, rng: np.random.Generator) -> FloatArray:
    """Steps a few pixels wide, as at folds, that wind and fade. The steepest has unit slope."""
    level = sample_gaussian_field(
        shape, sample_log_uniform(rng, 8, 40), rng, sample_log_uniform(rng, 1, 3)
    ) - rng.normal(0, 0.5)
    distance = level / (np.hypot(*np.gradient(level)).mean() * sample_log_uniform(rng, 0.8, 4))
    height = np.maximum(sample_gaussian_field(shape, sample_log_uniform(rng, 15, 60), rng) + 1, 0)
    return scale_to_slope(np.tanh(distance) * np.tanh(height), 1)


def sample_bulge(shape: Shape, width: float, rng: np.random.Generator) -> FloatArray:
    """One elliptical bulge: Gaussian, a point load, a clamped blister or a flat-topped patch."""
    u, v = sample_axes(shape, rng, 0.1)
    square: FloatArray = (u / width) ** 2 + (v / (width * sample_log_uniform(rng, 1, 3.5))) ** 2
    profile = rng.random()
    if profile < 0.65:
        height: FloatArray = compute_gaussian(square)
    elif profile < 0.78:
        height = 1 / (1 + square / 2)
    elif profile < 0.92:
        height = np.maximum(1 - square / 6, 0) ** 2
    else:
        height = compute_gaussian(square * square / 4)
    return np.asarray(height)


def sample_bending(shape: Shape, rng: np.random.Generator) -> FloatArray:
    """A random cubic: the tilt and bending of a periodic part."""
    y, x = (np.vander(np.linspace(-1, 1, n) * n / max(shape), 4, increasing=True) for n in shape)
    degree = np.add.outer(np.arange(4), np.arange(4))
    terms = rng.normal(size=(4, 4)) * sample_log_uniform(rng, 0.05, 1) ** degree * (degree <= 3)
    surface: FloatArray = (y @ terms).astype(np.float32) @ x.T.astype(np.float32)
    return surface


def sample_standing_wave(shape: Shape, length: float, rng: np.random.Generator) -> FloatArray:
    """A standing wave of a rectangular or a round plate."""
    u, v = sample_axes(shape, rng, 0.3)
    if rng.random() < 0.5:
        wave: FloatArray = np.cos(u / length) * np.cos(v / (length * sample_log_uniform(rng, 1, 5)))
    else:
        radius = np.sqrt(u * u + v * v) / length
        wave = np.cos(radius) / (1 + radius * radius) ** 0.25
    return wave


def sample_crease(shape: Shape, rng: np.random.Generator) -> FloatArray:
    """A hinge line or the cusp at a re-entrant corner: continuous, with a jump in slope."""
    u, v = sample_axes(shape, rng)
    if rng.random() < 0.6:
        fold: FloatArray = np.maximum(u, 0) * np.maximum(v + rng.uniform(0, max(shape)), 0)
        return fold
    return (u * u + v * v + 1) ** rng.uniform(0.3, 0.6)


def compute_peaks(x: FloatArray, y: FloatArray, terms: tuple[float, ...] = (1, 1, 1)) -> FloatArray:
    """The test surface known as `peaks`, with a factor on each of its three terms."""
    first, second, third = terms
    height: FloatArray = (
        3 * first * (1 - x) ** 2 * np.exp(-x * x) * np.exp(-((y + 1) ** 2))
        - 10 * second * (x / 5 - x**3 - y**5) * np.exp(-x * x) * np.exp(-y * y)
        - third / 3 * np.exp(-((x + 1) ** 2)) * np.exp(-y * y)
    )
    return height


def compute_membrane(x: FloatArray, y: FloatArray) -> FloatArray:
    """The lowest mode of an L-shaped membrane on -1..1, of unit peak; 0 where x and y are negative.

    Like the surface known as `membrane`, it keeps two terms of the series about the inner corner.
    """
    radius = np.hypot(x, y) * _MEMBRANE_EIGENVALUE**0.5
    angle = np.minimum((np.arctan2(y, x) + np.pi / 2) % (2 * np.pi), 1.5 * np.pi)
    orders = np.array([1, 5, 7, 11, 13]) * 2 / 3

    def evaluate_series(radius: FloatArray, angle: FloatArray, count: int) -> FloatArray:
        return np.stack([special.jv(n, radius) * np.sin(n * angle) for n in orders[:count]], -1)

    # The full series vanishes on the outer rim. By symmetry, half of the rim is enough.
    along = np.linspace(0, 1, 20)
    rim = np.concatenate([along - 1j, 1 + 1j * (2 * along - 1)])
    on_rim = evaluate_series(
        abs(rim) * _MEMBRANE_EIGENVALUE**0.5, np.angle(rim) + np.pi / 2, len(orders)
    )
    second = np.linalg.lstsq(on_rim[:, 1:], -on_rim[:, 0])[0][0]
    height: FloatArray = evaluate_series(radius, angle, 2) @ [1, second]
    return height / float(height.max())


def shear_surface(surface: FloatArray, shift: tuple[int, int]) -> FloatArray:
    """The difference between points `shift` pixels apart; smaller than `surface` by that shift."""
    rows = surface.shape[0] - shift[0]
    columns = surface.shape[1] - shift[1]
    return surface[shift[0] :, shift[1] :] - surface[:rows, :columns]


def build_gaussian_defect(
    shape: Shape, centre: tuple[float, float], width: float, *, shear_angle: float | None = None
) -> tuple[FloatArray, BoolArray]:
    """A defect of unit peak and its neighbourhood: a bulge, or a butterfly along `shear_angle`."""
    y, x = (
        (np.arange(n, dtype=np.float32) - float(position)) / width
        for n, position in zip(shape, centre, strict=True)
    )
    defect = np.outer(*(compute_gaussian(axis * axis) for axis in (y, x)))
    neighbourhood = defect > np.exp(-4.5)
    if shear_angle is not None:
        along = float(np.cos(shear_angle)) * x + float(np.sin(shear_angle)) * y[:, None]
        defect *= along * float(np.exp(0.5))
    return defect, neighbourhood


def sample_crack(shape: Shape, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
    """A jump in phase along a line, and each pixel's distance from that line."""
    u, v = sample_axes(shape, rng)
    if rng.random() < 0.4:
        v += sample_gaussian_field(shape, 30, rng) * rng.uniform(0, 8)
    if rng.random() < 0.3:
        return np.sign(v) * (rng.uniform(0.2, 3) + u * rng.normal(0, 0.02)), abs(v)
    # Linear fracture mechanics: the faces open as the root of the distance from the tip.
    radius = np.sqrt(u * u + v * v)
    opening = (
        np.sign(v) * np.sqrt(np.maximum(radius + u, 0) / 2) * sample_log_uniform(rng, 0.04, 0.6)
    )
    return opening, np.where(u > 0, abs(v), radius)
