"""Matched filters for small bulges and butterflies, in units of the map's own noise and clutter."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from unspeckle.core.arrays import BoolArray, FloatArray, Shape
from unspeckle.inspection.features import CELL_SIZE, average_cells
from unspeckle.inspection.footprints import CellIndices

GAUSSIAN_DIAMETER = 5  # in σ: that of the clamped blister which fits a Gaussian best
_WIDTHS = (1.06, 1.5)  # σ in samples, on each level of the pyramid
_WINDOW_RADIUS = 5  # in σ
_MAX_RELATIVE_WIDTH = 0.09  # σ over the root of the part's area
_MIN_CLUTTER = 2e-3  # radians; keeps the rounding errors of a noise-free map from counting
_MIN_NOISE_GROWTH = 1.6  # from one scale to the next, below the grain
_MIN_GRAINY_NOISE = 0.04  # radians
_MIN_AMPLITUDE = 0.15  # radians; the residue of de-noising is smaller
_SUSPECT_MARGIN = 1.2  # standard deviations below significance
_MAX_SUSPECT_WIDTH = 4.5  # σ in samples; a wider shape is resolved at half the resolution
_EDGE_RESPONSE = 1.2  # the amplitude that the frame's edge can give, over the mean step there
_CHI_QUANTILE = 1.193  # the 30% quantile of the length of three standard normal components
_DETECTION_MARGIN = 2.6  # standard deviations above the threshold that give 90% detection
_SMOOTHED_DETECTION_MARGIN = 12.0  # includes the clutter that the defect itself adds


class Response(NamedTuple):
    """The filters' output at one scale.

    Attributes:
        score: [rows, columns] of samples, in standard deviations of the local clutter.
        amplitude: The peak phase in radians of the butterfly that would give the same output.
        step: The cells between samples.
        width: The σ of the matched shape, in cells.
        noise_amplitude: The typical `amplitude` that one standard deviation stands for.
        noise_level: The σ in radians of the white noise in cells that would give that clutter.
    """

    score: FloatArray
    amplitude: FloatArray
    step: int
    width: float
    noise_amplitude: float
    noise_level: float

    @property
    def diameter(self) -> float:
        """The diameter in pixels of the defect that it matches."""
        return round(GAUSSIAN_DIAMETER * CELL_SIZE * self.width, 1)


def compute_score_threshold(cell_count: float) -> float:
    """Return the score that noise reaches in under 1 in 100 parts of `cell_count` cells."""
    return math.sqrt(2 * math.log(CELL_SIZE**2 * cell_count) + 12)


def compute_detection_limits(
    responses: list[Response], cell_count: float, *, is_smoothed: bool = False
) -> dict[float, float]:
    """Map each diameter of `responses` to the peak phase that is found nine times in ten.

    With `is_smoothed`, the instrument has turned bad speckles into bumps that a defect must exceed.
    """
    margin = _SMOOTHED_DETECTION_MARGIN if is_smoothed else _DETECTION_MARGIN
    score = compute_score_threshold(cell_count) + margin
    return {x.diameter: max(score * x.noise_amplitude, 2 * _MIN_AMPLITUDE) for x in responses}


def combine_scales(responses: list[Response], min_score: float, shape: Shape) -> FloatArray:
    """Return on cells of `shape` the largest amplitude of `responses` above `min_score`, or 0."""
    combined = np.zeros(shape, np.float32)
    for response in responses:
        if response.score.max() > min_score:
            amplitude = response.amplitude * (response.score > min_score)
            amplitude = amplitude.repeat(response.step, 0).repeat(response.step, 1)
            np.maximum(combined, amplitude[: shape[0], : shape[1]], out=combined)
    return combined


def find_significant_cells(responses: list[Response], is_valid: BoolArray) -> BoolArray:
    """Return the cells where one of `responses` exceeds the threshold for the area `is_valid`."""
    threshold = compute_score_threshold(int(is_valid.sum()))
    return combine_scales(responses, threshold, is_valid.shape) > _MIN_AMPLITUDE


def find_suspect_cells(
    responses: list[Response], local: FloatArray, is_valid: BoolArray, step: int
) -> BoolArray:
    """Return the cells that are nearly significant at a scale that needs samples `step` apart.

    Args:
        responses: The matched filters' output.
        local: [rows, columns] of cells: the de-noised phase less the global deformation.
        is_valid: [rows, columns] of cells.
        step: In cells.
    """
    max_width = _MAX_SUSPECT_WIDTH * step
    threshold = compute_score_threshold(int(is_valid.sum())) - _SUSPECT_MARGIN
    amplitude = combine_scales(
        [x for x in responses if x.width < max_width], threshold, local.shape
    )
    # To the filters, the edge of the frame is a step from `local` to zero.
    radius = round(_WINDOW_RADIUS * max_width)
    floor = np.full_like(amplitude, _MIN_AMPLITUDE)
    for turn in range(4):
        strip = np.rot90(floor, turn)[:radius]
        # The mean along the edge is little raised by a small defect on it.
        edge = ndimage.uniform_filter1d(np.nan_to_num(abs(np.rot90(local, turn)[0])), 6 * radius)
        np.maximum(strip, _EDGE_RESPONSE * edge, out=strip)
    return np.asarray(amplitude > floor)


def measure_score(responses: list[Response], cells: CellIndices) -> float:
    """Return the highest score of `responses` in `cells`, of which there must be some."""
    return max((float(x.score[*(cells // x.step).T].max()) for x in responses), default=0.0)


def estimate_noise_step(responses: list[Response]) -> int:
    """Return the cells between independent samples of the noise: 1, 2 or 4.

    In `responses`, the equivalent white noise grows with the scale until that passes the grain.
    """
    for finer, coarser in pairwise(responses):
        if coarser.noise_level < _MIN_NOISE_GROWTH * finer.noise_level:
            # A smooth map without noise has no grain to pass.
            has_noise = responses[min(2, len(responses) - 1)].noise_level > _MIN_GRAINY_NOISE
            return (1 if finer.width < 2.5 else 2 if finer.width < 7 else 4) if has_noise else 1
    return 1


def apply_matched_filters(values: FloatArray, is_valid: BoolArray) -> list[Response]:
    """Filter at scales √2 apart, the finest first.

    Args:
        values: [rows, columns] of cells: the phase with its noise, less the global deformation.
        is_valid: [rows, columns] of cells.
    """
    max_width = max(_MAX_RELATIVE_WIDTH * math.sqrt(is_valid.sum()), _WIDTHS[0])
    responses: list[Response] = []
    weight = is_valid.astype(np.float32)
    values = np.where(is_valid, values, 0).astype(np.float32)
    step = 1
    widths: tuple[float, ...] = (*_WIDTHS, 2 * _WIDTHS[0])
    while widths and (weight > 0.5).any():
        responses += _iterate_level_responses(values, weight > 0.5, step, widths)
        padding = [(0, n % 2) for n in values.shape]
        values = average_cells(np.pad(values, padding))
        weight = average_cells(np.pad(weight, padding))
        step *= 2
        widths = tuple(x for x in (_WIDTHS[1], 2 * _WIDTHS[0]) if x * step <= max_width)
    return responses


@cache
def _build_kernels(width: float) -> tuple[FloatArray, float]:
    """Return three orthonormal kernels that are blind to cubics, and a unit butterfly's output."""
    radius = int(_WINDOW_RADIUS * width)
    y_grid, x_grid = np.mgrid[-radius : radius + 1, -radius : radius + 1] / width
    is_inside = np.hypot(y_grid, x_grid) <= _WINDOW_RADIUS + 0.2
    y = y_grid[is_inside]
    x = x_grid[is_inside]
    bulge = np.exp(-(y * y + x * x) / 2)
    cubics = [y**i * x**j for i in range(4) for j in range(4 - i)]
    shapes = [bulge, math.exp(0.5) * y * bulge, math.exp(0.5) * x * bulge]
    orthonormal, triangle = np.linalg.qr(np.stack(cubics + shapes, 1))
    kernels = np.zeros((3, *is_inside.shape), np.float32)
    kernels[:, is_inside] = orthonormal.T[-3:]
    return kernels, float(abs(triangle[-1, -1]))


def _iterate_level_responses(
    values: FloatArray, is_valid: BoolArray, step: int, widths: tuple[float, ...]
) -> Iterator[Response]:
    rows, columns = values.shape
    margin = 2 * int(_WINDOW_RADIUS * max(widths)) + 1
    shape = [fft.next_fast_len(n + margin, real=True) for n in values.shape]
    spectrum = fft.rfft2(values, shape)
    for width in widths:
        kernels, gain = _build_kernels(width)
        radius = kernels.shape[1] // 2
        transfer = fft.fft(fft.rfft(kernels, shape[1]), shape[0], axis=1)
        outputs = fft.irfft2(spectrum * transfer, shape)[
            :, radius : radius + rows, radius : radius + columns
        ]
        magnitude = np.sqrt(np.einsum("kij,kij->ij", outputs, outputs)) * is_valid
        local, typical = _estimate_clutter(magnitude, is_valid, width)
        yield Response(
            magnitude / local, magnitude / gain, step, width * step, typical / gain, typical * step
        )


def _estimate_clutter(
    magnitude: FloatArray, is_valid: BoolArray, width: float
) -> tuple[FloatArray, float]:
    """Return the σ of one filter's output at each sample, and its typical value, the minimum."""
    values = magnitude[is_valid]
    quantile = float(np.quantile(values[:: max(values.size // 20_000, 1)], 0.3))
    typical = max(quantile / _CHI_QUANTILE, _MIN_CLUTTER)
    stride = round(2.5 * width)
    weight = is_valid[::stride, ::stride].astype(np.float32)
    # The cap keeps a defect from raising the clutter round itself.
    squares = np.minimum(magnitude[::stride, ::stride], 3.5 * typical) ** 2
    total, count = (ndimage.gaussian_filter(x, 3.5, mode="constant") for x in (squares, 3 * weight))
    local = np.maximum(np.sqrt(total / (count + 1e-9)), typical)
    rows, columns = magnitude.shape
    return local.repeat(stride, 0).repeat(stride, 1)[:rows, :columns], typical
