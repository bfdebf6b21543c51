"""Shearography: the slope, and the displacement by inverting the shear along lines.

A pixel's phase is that of the point half a shear ahead of it, less that of the point half a shear
behind it. The integral of the slope is therefore the displacement averaged over one shear, and a
feature narrower than the shear has to be recovered from that average.
"""

import math
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft, linalg, ndimage

from unspeckle.core.arrays import BoolArray, FloatArray, IntArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import Shear, validate_pixel_size, validate_shear
from unspeckle.core.validation import check_number
from unspeckle.measurement.interpolation import fill_short_gaps, resample_rows, shift_columns
from unspeckle.measurement.sensitivity import (
    NORMAL,
    Directions,
    convert_to_float_map,
    displacement,
)
from unspeckle.measurement.uncertainty import compute_correlation

Edge = Literal["left", "right", "top", "bottom", "both"]
_MIN_CROSSING_SINE = 0.3  # of the angle between the shear and the still edge
_RESIDUAL_NOISE_RATIO = 0.1  # the relative error of the differences that a small feature causes
_MIN_DECONVOLVED_SHEAR = 3  # pixels; the average over a shorter shear blurs less than speckle does


def slope(
    unwrapped: ArrayLike,
    *,
    wavelength: float,
    shear: Shear,
    illumination: Directions = NORMAL,
    observation: Directions = NORMAL,
    motion: Directions | None = None,
) -> FloatArray:
    """Convert a shearogram's phase to the out-of-plane slope along the shear.

    Args:
        unwrapped: The phase change in radians. Given sigma, this gives the slope's uncertainty.
        wavelength: In metres.
        shear: On the object, in metres: (x, y), or one number for a shear along x.
        illumination: As for `displacement`.
        observation: As for `displacement`.
        motion: As for `displacement`.

    Returns:
        Float32 metres per metre, averaged over one shear.
    """
    difference = displacement(
        unwrapped,
        wavelength=wavelength,
        illumination=illumination,
        observation=observation,
        motion=motion,
    )
    return difference / math.hypot(*validate_shear(shear))


def integrate_slope(
    slope: ArrayLike, *, shear: Shear, pixel_size: ArrayLike, still_edge: Edge
) -> FloatArray:
    """Compute the out-of-plane displacement of one connected part from its slope.

    Each line along the shear starts from zero at its first valid pixel, and is NaN beyond a gap of
    more than 5 pixels. The finite shear is inverted, so a feature may be narrower than it.

    Args:
        slope: From `slope`, of shape [rows, columns]. An offset of it grows along each line.
        shear: As for `slope`.
        pixel_size: On the object, in metres, or as (height, width).
        still_edge: The side on which the part did not move. "both" holds both ends of each line,
            which also removes an offset of the slope.

    Returns:
        Float32 metres, of the same shape.
    """
    values = convert_to_float_map(slope, "slope")
    return ShearLines(np.isfinite(values), shear, pixel_size, still_edge).invert(values)[0]


def integrate_slope_sigma(
    sigma: ArrayLike,
    *,
    shear: Shear,
    pixel_size: ArrayLike,
    still_edge: Edge,
    correlation_length: float = 80,
) -> FloatArray:
    """Compute the standard uncertainty that the slope's noise causes in `integrate_slope`.

    Args:
        sigma: The slope's standard uncertainty, of shape [rows, columns].
        shear: As for `integrate_slope`.
        pixel_size: As for `integrate_slope`.
        still_edge: As for `integrate_slope`.
        correlation_length: The distance in pixels over which the slope's errors are correlated.
            `measure` estimates it from the data and stores it as an attribute of this name. The
            default is that of a map with few fringes, and overstates the uncertainty of others.

    Returns:
        Float32 metres, of the same shape.
    """
    check_number("correlation_length", correlation_length, 1, 1e6)
    values = convert_to_float_map(sigma, "sigma")
    lines = ShearLines(np.isfinite(values), shear, pixel_size, still_edge)
    return np.sqrt(lines.compute_variance(values, correlation_length))


class ShearLines:
    """The lines along a shear through a map. Internally each line is one row of an array."""

    def __init__(
        self, valid: BoolArray, shear: Shear, pixel_size: ArrayLike, still_edge: Edge
    ) -> None:
        """Orient the lines away from the still edge.

        Args:
            valid: True on the part, of shape [rows, columns].
            shear: On the object, in metres: (x, y), or one number for a shear along x.
            pixel_size: On the object, in metres, or as (height, width).
            still_edge: The side on which the lines start, or "both".
        """
        if still_edge not in get_args(Edge):
            raise InputError(
                f"still_edge must be one of {', '.join(get_args(Edge))}, got {still_edge!r}"
            )
        if valid.ndim != 2:
            raise InputError(f"slope must be one 2-D map, got shape {valid.shape}")
        vector = validate_shear(shear)
        y, x = (vector[::-1] / validate_pixel_size(pixel_size)).tolist()  # in pixels
        inward = {"left": x, "right": -x, "top": y, "bottom": -y, "both": math.inf}[still_edge]
        if abs(inward) < _MIN_CROSSING_SINE * math.hypot(y, x):
            raise InputError(
                f"the shear runs along the {still_edge} edge; name an edge that it crosses"
            )
        self._holds_both_ends = still_edge == "both"
        self._is_transposed = abs(y) > abs(x)
        major, minor = (y, x) if self._is_transposed else (x, y)
        self._stride = 1 if major * inward > 0 else -1
        self._shear_samples = abs(major)
        self._sample_pixels = math.hypot(1, minor / major)
        self._step = math.copysign(
            math.hypot(*vector) / abs(major), inward
        )  # metres along the shear
        self._valid = self._orient(valid)
        drift = np.arange(self._valid.shape[1]) * self._stride * minor / major
        self._drift = drift.max() - drift  # the line index less the row index, for each column
        is_known = np.isfinite(self._to_lines(np.zeros(valid.shape, np.float32)))
        self._first = is_known.argmax(1, keepdims=True)
        self._last = is_known.shape[1] - 1 - is_known[:, ::-1].argmax(1, keepdims=True)

    def invert(self, slope: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the displacement that has this `slope`, in metres.

        The second map is the variance of the component that repeats with the shear, which the
        slope does not show. It adds to that of `compute_variance`.
        """
        increments = self._to_lines(slope) * self._step
        if self._holds_both_ends:  # an offset has no effect, except on the rounding error
            increments -= _take(increments, self._first)
        detail, variance = _deconvolve_lines(increments, self._shear_samples)
        height = _integrate_lines(increments) + detail - _take(detail, self._first)
        variance += _take(variance, self._first)
        return self._to_map(self._hold_far_end(height)), self._to_map(variance)

    def integrate(self, slope: FloatArray) -> FloatArray:
        """Return the linear part of `invert`, which is all of it for a smooth `slope`."""
        height = _integrate_lines(self._to_lines(slope) * self._step)
        return self._to_map(self._hold_far_end(height))

    def deconvolve(self, slope: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the slope at each point from its average over the shear, also beyond holes.

        The second map is a variance of the displacement, as for `invert`.
        """
        detail, variance = _deconvolve_lines(self._to_lines(slope), self._shear_samples)
        if detail.shape[1] > 1:
            slope = slope + np.nan_to_num(self._to_map(np.gradient(detail, axis=1)))
        return slope, self._to_map(variance * self._step**2)

    def compute_variance(self, sigma: FloatArray, correlation_length: float) -> FloatArray:
        """Return the variance that the slope's noise causes in `invert`, in m².

        Args:
            sigma: The slope's standard uncertainty, of shape [rows, columns].
            correlation_length: That of the slope's errors, in pixels.
        """
        step_sigma = self._to_lines(sigma)
        is_known = np.isfinite(step_sigma)
        has_started = np.logical_or.accumulate(is_known, 1)
        is_reached = is_known & np.logical_and.accumulate(is_known == has_started, 1)
        step_sigma = np.where(is_reached, step_sigma, 0)
        sample_count = step_sigma.shape[1]
        # The inversion sums samples one shear apart, so only their correlations count.
        nodes = np.arange(0, sample_count + self._shear_samples, max(self._shear_samples, 1))
        node_correlations = compute_correlation(nodes * self._sample_pixels / correlation_length)
        kernel = np.interp(np.arange(sample_count), nodes, node_correlations).astype(np.float32)
        kernel[0] /= 2
        size = fft.next_fast_len(2 * sample_count, real=True)
        spectrum = fft.rfft(step_sigma, size)
        transfer = fft.rfft(kernel, size)
        earlier = fft.irfft(spectrum * transfer, size)[:, :sample_count]
        variance = 2 * np.cumsum(step_sigma * earlier, 1)
        if self._holds_both_ends:
            others = fft.irfft(spectrum * (2 * transfer.real), size)[:, :sample_count]
            end_covariance = np.cumsum(step_sigma * others, 1)
            fraction = self._compute_line_fraction()
            variance += fraction * (fraction * _take(variance, self._last) - 2 * end_covariance)
            is_reached &= _take(is_reached, self._last)
        # Even at the still edge, the displacement is resolved only to the error of one phase value.
        variance = np.maximum(variance, 0) + (self._shear_samples / 2 * step_sigma) ** 2
        return self._to_map(np.where(is_reached, variance * self._step**2, np.nan))

    def compute_edge_value(self, values: FloatArray) -> float:
        """Return the median of `values` on the still edge; for both edges, the mean between."""
        lines = self._to_lines(values)
        if self._holds_both_ends:
            return float(np.nanmean(lines))
        return float(np.nanmedian(_take(lines, self._first)))

    def _hold_far_end(self, height: FloatArray) -> FloatArray:
        if not self._holds_both_ends:
            return height
        return height - self._compute_line_fraction() * _take(height, self._last)

    def _compute_line_fraction(self) -> FloatArray:
        """Each sample's position, from 0 at the first valid sample of its line to 1 at the last."""
        offsets = np.arange(self._valid.shape[1]) - self._first
        return np.asarray(offsets / np.maximum(self._last - self._first, 1), np.float32)

    def _orient[T: (BoolArray, FloatArray)](self, values: T) -> T:
        return (values.T if self._is_transposed else values)[:, :: self._stride]

    def _to_lines(self, values: FloatArray) -> FloatArray:
        masked = np.where(self._valid, self._orient(values), np.nan)
        lines: FloatArray = masked.astype(np.float32, order="C")
        if self._drift.any():
            lines = shift_columns(lines, -self._drift, len(lines) + math.ceil(self._drift.max()))
        return fill_short_gaps(lines)

    def _to_map(self, lines: FloatArray) -> FloatArray:
        if self._drift.any():
            lines = shift_columns(lines, self._drift, len(self._valid))
        values = np.where(self._valid, lines, np.nan)[:, :: self._stride]
        return np.ascontiguousarray(values.T if self._is_transposed else values, np.float32)


def _deconvolve_lines(increments: FloatArray, shear: float) -> tuple[FloatArray, FloatArray]:
    """Return the displacement less its average over the shear, and the variance of that detail.

    Args:
        increments: The derivative of the average, for one sample, of shape [lines, samples].
        shear: In samples.
    """
    sample_count = increments.shape[1]
    if shear < _MIN_DECONVOLVED_SHEAR or sample_count < 2:
        return 0 * increments, 0 * increments
    period = 2 * math.ceil(shear / 2 - 1e-6)
    spacing = shear / period
    if math.isclose(spacing, 1):
        return _deconvolve_periodic_grid(increments, period)
    positions = np.arange(math.ceil((sample_count - 1) / spacing) + 1) * spacing
    resampled = resample_rows(increments, positions) * spacing
    detail, variance = _deconvolve_periodic_grid(resampled, period)
    originals = np.arange(sample_count) / spacing
    return resample_rows(detail, originals), resample_rows(variance, originals)


def _deconvolve_periodic_grid(increments: FloatArray, period: int) -> tuple[FloatArray, FloatArray]:
    """As `_deconvolve_lines`, for a shear of `period` samples, which is an even number.

    A second-order term gives the detail where the displacement is smooth. Its residual in the
    measured differences links the corrections of samples that are one shear apart, which determines
    them up to a function that repeats with the shear. A least-squares fit resolves that: the
    correction's prior variance is the residual's local mean square, so it is zero in smooth areas.
    """
    is_known = np.isfinite(increments)
    curvature = np.gradient(increments, axis=1)
    detail = -(period**2) / 24 * _average_known(curvature, period / 10 + 0.5)
    detail[~is_known] = np.nan
    line_count, sample_count = increments.shape
    if sample_count <= period:
        return detail, 0 * detail
    filled = np.where(is_known, increments, 0)
    height = filled.cumsum(1, np.float64) - filled / 2 + detail
    half = period // 2
    residual = np.full(increments.shape, np.nan, np.float32)
    residual[:, half:-half] = period * increments[:, half:-half]
    residual[:, half:-half] -= height[:, period:] - height[:, :-period]
    if not is_known.all():
        residual[~ndimage.minimum_filter1d(is_known, period + 1)] = np.nan
    peak = max(float(abs(filled).max()) * period, 1e-30)
    roughness = _average_known(np.square(residual / peak), 0.35 * period) + 1e-12

    def group_by_phase(values: FloatArray, shift: int, fill: float) -> FloatArray:
        """Reorder so that samples one shear apart are adjacent."""
        padded = np.full((line_count, -(-sample_count // period) * period), fill, np.float64)
        padded[:, shift:sample_count] = values[:, : sample_count - shift]
        return padded.reshape(line_count, -1, period).swapaxes(1, 2).ravel()

    links = group_by_phase(residual, half, np.nan)  # from the sample one shear earlier
    is_linked = np.isfinite(links)
    weights = 1 / group_by_phase(roughness, 0, 1)
    link_weights = is_linked / (_RESIDUAL_NOISE_RATIO**2 * group_by_phase(roughness, half, 1))
    diagonal = weights + link_weights + np.roll(link_weights, -1)
    loads = link_weights * np.where(is_linked, links, 0)
    correction = linalg.solveh_banded(
        [-link_weights, diagonal], loads - np.roll(loads, -1), check_finite=False
    )
    chain_starts = np.flatnonzero(~is_linked)
    variance = peak**2 / np.add.reduceat(weights, chain_starts)
    variance = variance.repeat(np.diff(chain_starts, append=len(links)))

    def restore_order(values: FloatArray) -> FloatArray:
        lines = values.astype(np.float32).reshape(line_count, period, -1).swapaxes(1, 2)
        return lines.reshape(line_count, -1)[:, :sample_count]

    return detail + restore_order(correction), 0 * detail + restore_order(variance)


def _average_known(lines: FloatArray, width: float) -> FloatArray:
    """The local mean of the finite samples along each line, or 0 where there is none.

    The window is a triangle with a standard deviation of about `width` samples.
    """
    size = 2 * round(math.sqrt(1.5) * width - 0.4) + 1
    is_known = np.isfinite(lines)
    # Most lines have the same known samples as the previous one, and so the same weights.
    is_new = np.r_[True, (is_known[1:] != is_known[:-1]).any(1)]
    total, weight = (
        ndimage.uniform_filter1d(ndimage.uniform_filter1d(x.astype(np.float32), size), size)
        for x in (np.where(is_known, lines, 0), is_known[is_new])
    )
    weight = weight[is_new.cumsum() - 1]
    is_covered = weight > 0.5 / size**2
    return np.asarray(np.divide(total, weight, out=np.zeros_like(total), where=is_covered))


def _integrate_lines(lines: FloatArray) -> FloatArray:
    """The trapezoid integral from each line's first known sample; NaN before it and after a gap."""
    has_started = np.logical_or.accumulate(np.isfinite(lines), 1)
    total = np.zeros_like(lines)
    np.add(lines[:, 1:], lines[:, :-1], out=total[:, 1:], where=has_started[:, :-1])
    np.multiply(total.cumsum(1, np.float64), 0.5, out=total, casting="same_kind")
    total[~has_started] = np.nan
    return total


def _take[T: (BoolArray, FloatArray)](lines: T, indices: IntArray) -> T:
    return np.take_along_axis(lines, indices, 1)
