"""Removing straight stiffeners, whose phase is the same along their whole length.

What is left of a defect beside one is then as plain as on a flat panel. Lengths are cells.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray

_MAX_SAMPLE_COUNT = 40_000
_MIN_ALIGNMENT = 0.12  # of the slopes with one direction, from 0 to 1
_SEGMENT_COUNT = 6  # along each line; all but one must show a stiffener
_MIN_RELATIVE_LENGTH = 0.5  # of a line, over the root of the part's area
_MIN_SLOPE = 0.02  # radians a cell
_MAX_ROUGHNESS = 0.3  # a profile with a sharper kink belongs to a crack


class Stiffeners(NamedTuple):
    """What the stiffeners add to a map."""

    phase: FloatArray  # [rows, columns] in radians
    slopes: FloatArray  # [2, rows, columns] along y and x, in radians a cell


def estimate_stiffeners(slopes: FloatArray, is_valid: BoolArray) -> Stiffeners | None:
    """Return the smooth features of one direction that run across the whole part, if any.

    Args:
        slopes: [2, rows, columns]: the slope of the phase along y and x, in radians a cell.
        is_valid: [rows, columns], True where `slopes` was measured.
    """
    stride = math.ceil(math.sqrt(is_valid.sum() / _MAX_SAMPLE_COUNT + 1e-9))
    points = stride * np.argwhere(is_valid[::stride, ::stride])
    if len(points) < 1000:
        return None
    y, x = ((points - points.mean(0)) / max(is_valid.shape)).T
    terms = np.stack([y**i * x**j for i in range(4) for j in range(4 - i)])
    projector = np.linalg.pinv(terms @ terms.T) @ terms
    samples = slopes[:, *points.T]
    samples = samples - samples @ projector.T @ terms
    normal = _find_normal(points, samples, stride)
    if normal is None:
        return None
    offset = (points @ normal).min()
    transverse = (points @ normal - offset) / stride
    segments, lengths = _divide_lines(transverse, points @ [normal[1], -normal[0]])
    is_long = lengths > _MIN_RELATIVE_LENGTH * math.sqrt(is_valid.sum())
    lines = np.arange(len(lengths))
    counts = np.bincount(segments, minlength=len(lines) * _SEGMENT_COUNT).reshape(len(lines), -1)
    profile: FloatArray = np.zeros(len(lines))
    # The profile and the global bending are fitted in turn.
    for _ in range(3):
        residual = normal @ samples - np.interp(transverse, lines, profile)
        residual -= projector @ residual @ terms
        deviations = np.bincount(segments, residual, counts.size).reshape(counts.shape)
        deviations /= np.maximum(counts, 1)
        means = profile[:, None] + deviations
        profile = np.median(means, 1) * is_long
    profile = _select_stiffeners(profile, means * (counts > 0))
    if not profile.any():
        return None
    residual = normal @ samples - np.interp(transverse, lines, profile)
    residual -= projector @ residual @ terms
    tangent = np.array([normal[1], -normal[0]]) / max(is_valid.shape)
    gain = _fit_gain(points @ tangent, np.interp(transverse, lines, profile), residual)
    rows, columns = np.ogrid[: is_valid.shape[0], : is_valid.shape[1]]
    position = (rows * normal[0] + columns * normal[1] - offset) / stride
    along = rows * tangent[0] + columns * tangent[1]
    # The phase returns to its level between stiffeners, so only its local part has the gain.
    height = stride * np.cumsum(profile)
    local_height = np.interp(position, lines + 0.5, height - np.median(height))
    phase = local_height * (1 + gain(along))
    slopes = normal[:, None, None] * np.interp(position, lines, profile) * (1 + gain(along))
    slopes += tangent[:, None, None] * local_height * gain.deriv()(along)
    return Stiffeners(phase.astype(np.float32), slopes.astype(np.float32))


def _fit_gain(along: FloatArray, slope: FloatArray, residual: FloatArray) -> Polynomial:
    """Return the relative change of the stiffeners' `slope` with the position `along` them."""
    is_used = abs(slope) > 0.2 * abs(slope).max()
    ratio = residual[is_used] / slope[is_used]
    weight = abs(slope[is_used])
    gain = Polynomial.fit(along[is_used], ratio, 2, w=weight)
    # A defect on a stiffener is an outlier.
    for _ in range(3):
        error = abs(ratio - gain(along[is_used])) * weight
        robust_weight = weight / (1 + (error / (2.5 * np.median(error) + 1e-9)) ** 2)
        gain = Polynomial.fit(along[is_used], ratio, 2, w=robust_weight)
    return gain


def _find_normal(points: np.ndarray, slopes: FloatArray, stride: int) -> FloatArray | None:
    """Return the unit vector along which `slopes`, [2, points], vary, if they have one."""
    vectors = slopes[1] + 1j * slopes[0]
    magnitude = abs(vectors)
    # The cap keeps a strong defect from deciding the direction.
    cap = np.quantile(magnitude[::7], 0.9) + 1e-6
    vectors *= cap / np.maximum(magnitude, cap)
    tensor = (vectors**2).sum()
    if abs(tensor) <= _MIN_ALIGNMENT * (abs(vectors) ** 2).sum():
        return None
    y, x = points.T / stride

    def compute_line_energy(angle: float) -> float:
        transverse = y * math.sin(angle) + x * math.cos(angle)
        lines = (transverse - transverse.min()).astype(np.intp)
        totals = np.bincount(lines, vectors.imag * math.sin(angle) + vectors.real * math.cos(angle))
        return float((totals**2 / np.maximum(np.bincount(lines), 1)).sum())

    angle = float(np.angle(tensor)) / 2
    for spacing, count in ((0.04, 3), (0.013, 2), (0.004, 2)):
        angles = angle + spacing * np.arange(-count, count + 1)
        energies = np.array([compute_line_energy(x) for x in angles.tolist()])
        angle = float(angles[energies.argmax()])
    # The last grid is narrower than the peak, so a parabola fits it.
    curvature, gradient, _ = np.polyfit(angles - angle, energies, 2)
    if curvature < 0:
        angle += float(np.clip(-gradient / (2 * curvature), -spacing, spacing))
    return np.array([math.sin(angle), math.cos(angle)])


def _divide_lines(transverse: FloatArray, along: FloatArray) -> tuple[np.ndarray, FloatArray]:
    """Return each point's index among the equal segments of all lines, and each line's length."""
    lines = np.rint(transverse).astype(np.intp)
    starts = np.full(lines.max() + 1, along.max())
    stops = np.full(lines.max() + 1, along.min())
    np.minimum.at(starts, lines, along)
    np.maximum.at(stops, lines, along)
    lengths = stops - starts + 1
    segments = (_SEGMENT_COUNT * (along - starts[lines]) / lengths[lines]).astype(np.intp)
    return lines * _SEGMENT_COUNT + segments, lengths


def _select_stiffeners(profile: FloatArray, segment_means: FloatArray) -> FloatArray:
    """Keep `profile`, [lines], in the smooth bands on which `segment_means` agree."""
    energy = ndimage.gaussian_filter1d(profile**2, 4)
    products = ndimage.gaussian_filter1d(segment_means * profile[:, None], 4, axis=0)
    is_stiffener = (np.sort(products, 1)[:, 1] > 0.6 * energy) & (energy > _MIN_SLOPE**2)
    roughness = abs(profile - ndimage.gaussian_filter1d(profile, 1))
    labels, count = ndimage.label(ndimage.binary_dilation(is_stiffener, iterations=4))
    for label in range(1, count + 1):
        band = labels == label
        if roughness[band].max() > _MAX_ROUGHNESS * abs(profile[band]).max():
            labels[band] = 0
    return np.asarray(profile * ndimage.gaussian_filter1d((labels > 0).astype(float), 2))
