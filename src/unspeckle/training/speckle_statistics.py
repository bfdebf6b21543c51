"""Measurement of the speckle in a raw map, without a truth, so that training can simulate it."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft, ndimage

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import to_phasor, validate_phase, wrap_phase
from unspeckle.denoising.estimation import estimate
from unspeckle.denoising.evidence import compute_coherence
from unspeckle.io.frames import FrameSource, list_frame_files
from unspeckle.io.reading import open_maps
from unspeckle.simulation.camera import apply_instrument_filter
from unspeckle.simulation.instrument import Speckle
from unspeckle.simulation.speckle import Pupil, observe

MAX_GRAIN = 40  # pixels
MAX_MAP_COUNT = 12
_STRIDES = (1, 2, 4, 8)
# Correlation widths in samples. The network takes a part of wider noise for signal.
_MAX_SPECKLE_WIDTH = 3
_MAX_SMOOTHED_WIDTH = 6
_WIDTH_LEVEL = 0.3  # of the correlation's peak, at which its width is taken
_MIN_SAMPLE_COUNT = 48 * 48
_MIN_NOISE = 0.01  # radians; the rounding to 8 bits is less
_MAX_TAIL_RATIO = 5  # the 99th percentile over the mean: 3.2 for normal noise


class _Noise(NamedTuple):
    residual: FloatArray  # 0 where it is not valid
    valid: BoolArray

    @property
    def rms(self) -> float:
        return float(np.sqrt(np.mean(self.residual[self.valid] ** 2)))

    def is_smoothed(self, raw: FloatArray) -> bool:
        """Speckle has sharp jumps at its dark spots. An instrument's filter removes those tails."""
        interior = self.valid[2:] & self.valid[1:-1] & self.valid[:-2]
        curvature = abs(wrap_phase(np.diff(raw, 2, axis=0)[interior]))
        mean = float(curvature.mean())
        return mean < self.rms < 0.6 and bool(np.quantile(curvature, 0.99) < _MAX_TAIL_RATIO * mean)


def measure_files(
    source: FrameSource,
    *,
    mask: Path | None = None,
    period: float | None = None,
    variable: str | None = None,
) -> Iterator[tuple[str, Speckle]]:
    """Yield the name and the speckle of up to `MAX_MAP_COUNT` maps, evenly spaced over `source`.

    The arguments are those of `read_phase`; `source` may be several files or a directory.
    """
    paths = list_frame_files(source, mask)
    for path in _select_evenly(paths, MAX_MAP_COUNT):
        with open_maps(path, period=period, mask=mask, variable=variable) as maps:
            count = max(MAX_MAP_COUNT // len(paths), 1)
            for index in _select_evenly(range(maps.frame_count), count):
                name = f"{path}, frame {index}" if maps.frame_count > 1 else str(path)
                phase = maps.read_map(index).data
                try:
                    speckle = measure_speckle(phase)
                except InputError as error:
                    raise InputError(f"cannot train like {name}: {error}") from error
                yield name, speckle


def measure_speckle(phase: ArrayLike) -> Speckle:
    """Measure the grain and coherence of a map of wrapped radians, or of a complex field."""
    source = validate_phase(phase)
    raw = np.where(source.valid, source.to_radians(), np.nan)
    noise = _extract_noise(raw)
    if noise.rms < _MIN_NOISE:
        raise InputError("it has no noise to measure; give the raw map, not a de-noised one")
    widths, angle = _measure_correlation(noise)
    if noise.is_smoothed(raw):
        return _fit_instrument_filter(noise.rms, math.sqrt(math.prod(widths)))

    window = int(max(48, 20 * max(widths)))
    total, count = (
        ndimage.uniform_filter(x * noise.valid, window, mode="constant")[noise.valid]
        for x in (np.cos(noise.residual), np.float32(1))
    )
    mean_cosines = np.quantile(total / count, [0.1, 0.5, 0.9])
    low, median, high = compute_coherence(mean_cosines).clip(0.2, 0.998).tolist()
    # The width of the phase's correlation has no closed form, so simulate it for a known grain.
    grains = 3 * np.array(widths)
    for _ in range(3):
        grains = grains.clip(1, 2 * MAX_GRAIN)
        simulated = _simulate_noise(Pupil((grains[0], grains[1]), angle), median)
        grains *= np.divide(widths, _measure_correlation(simulated)[0])
    if max(grains) > MAX_GRAIN:
        raise InputError(f"its grain is over {MAX_GRAIN} pixels; bin the pixels first")
    y_grain, x_grain = (round(max(grain, 1), 2) for grain in grains.tolist())
    return Speckle(y_grain, x_grain, round(angle, 2), round(low, 3), round(high, 3))


def _select_evenly[T](items: Sequence[T], max_count: int) -> Sequence[T]:
    step = math.ceil(len(items) / max_count)
    return items[step // 2 :: step]


def _extract_noise(raw: FloatArray) -> _Noise:
    """Subtract the fringes. Coarse noise is subsampled until it is in the network's range."""
    noise = None
    for stride in _STRIDES:
        subsampled = raw[::stride, ::stride]
        if np.isfinite(subsampled).sum() < _MIN_SAMPLE_COUNT:
            break
        fringes = estimate(subsampled)
        valid = ndimage.minimum_filter(fringes.valid, 5)
        if valid.sum() < _MIN_SAMPLE_COUNT / 2:
            continue
        if np.std(wrap_phase(subsampled - fringes.phase)[valid]) < _MIN_NOISE:
            noise = noise or _Noise(np.zeros(raw.shape, np.float32), np.isfinite(raw))
            continue
        field = to_phasor(np.nan_to_num(fringes.phase))
        if stride > 1:
            coordinates = np.indices(raw.shape, np.float32) / stride
            field = ndimage.map_coordinates(field, coordinates, order=1, mode="nearest")
            valid = ndimage.map_coordinates(valid, coordinates, order=0, mode="nearest")
        valid &= np.isfinite(raw)
        residual = np.where(valid, wrap_phase(raw - np.angle(field)), 0)
        noise = _Noise(residual.astype(np.float32), valid)
        max_width = _MAX_SMOOTHED_WIDTH if noise.is_smoothed(raw) else _MAX_SPECKLE_WIDTH
        if max(_measure_correlation(noise)[0]) < max_width * stride:
            break
    if noise is None:
        raise InputError("it shows too little of an object with fringes to measure the noise on")
    return noise


def _measure_correlation(noise: _Noise) -> tuple[tuple[float, float], float]:
    """Return the half widths of the autocorrelation, the larger first, and their rotation."""
    radius = min(MAX_GRAIN, min(noise.valid.shape) // 3)
    shape = [fft.next_fast_len(n + radius, real=True) for n in noise.valid.shape]
    window = np.s_[: 2 * radius + 1, : 2 * radius + 1]
    products, pair_counts = (
        np.roll(fft.irfft2(abs(fft.rfft2(x, shape)) ** 2, shape), radius, (0, 1))[window]
        for x in (np.sin(noise.residual), noise.valid.astype(np.float32))
    )
    correlation = products / np.maximum(pair_counts, 1)
    angles = np.linspace(0, np.pi, 16, endpoint=False)
    lags = np.arange(0, radius, 0.05)
    directions = np.array([np.cos(angles), -np.sin(angles)])
    profiles = ndimage.map_coordinates(correlation, radius + directions[..., None] * lags)
    is_above = np.minimum.accumulate(profiles, 1) > correlation[radius, radius] * _WIDTH_LEVEL
    inverse_square = (0.05 * is_above.sum(1).clip(1)) ** -2.0
    # Around an ellipse, this is a constant plus the second harmonic of the angle.
    mean = inverse_square.mean()
    harmonic = 2 * np.mean(inverse_square * np.exp(2j * angles))
    major = float(max(mean - abs(harmonic), inverse_square.min()) ** -0.5)
    minor = float((mean + abs(harmonic)) ** -0.5)
    return (major, minor), float(np.angle(-harmonic) / 2)


def _simulate_noise(pupil: Pupil, coherence: float, smoothing: float = 0) -> _Noise:
    flat = np.zeros((512, 512), np.float32)
    field = observe(flat, np.random.default_rng(0), pupil=pupil, coherence=coherence)
    if smoothing:
        field = apply_instrument_filter(field, smoothing)
    return _Noise(np.angle(field), flat == 0)


def _fit_instrument_filter(rms: float, width: float) -> Speckle:
    """The filter hides the grain, so assume a typical one, and fit the coherence to `rms`."""
    smoothing = width / (2 * math.sqrt(-math.log(_WIDTH_LEVEL)))
    grain = max(smoothing / 2, 1.5)
    coherences = (0.99, 0.95, 0.8, 0.6, 0.4, 0.25)
    simulated_rms = [_simulate_noise(Pupil((grain, grain)), x, smoothing).rms for x in coherences]
    high, low = np.interp([0.8 * rms, 1.3 * rms], simulated_rms, coherences).round(3).tolist()
    return Speckle(round(grain, 2), round(grain, 2), 0, low, high, round(smoothing, 2))
