"""Comparison with a shearogram of a sound part of the same design.

The reference is registered and scaled on the phase gradient, which does not depend on the offset
of either map. The caller subtracts the result from the part, and detects defects in the difference.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage, optimize, signal

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, Shape
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.polygons import (
    MIN_OVERLAP,
    contains_indication,
    measure_overlap,
    rasterize_outline,
)

MAX_SHIFT_FRACTION = 0.25  # of the map's height and width
MAX_DISTORTION = 0.1  # the rotation in radians, and the relative change of magnification
MAX_LOAD_RATIO = 4.0
# The factor by which the response of the design may differ from that of the global deformation.
# Without this limit, a disbond that only amplifies a feature would be taken for a higher load.
MAX_RESPONSE_RATIO = 1.5
MIN_GLOBAL_CORRELATION = 0.995
MIN_FEATURE_CONTRAST = 2.0  # the RMS phase of a feature over the uncertainty of the phase
MIN_DIFFERENCE_CONTRAST = 4.0  # the peak of a difference over the uncertainty of the reference
REGISTRATION_SIZE = 256  # the largest side of the maps that are registered, in samples
MAX_FIT_SAMPLE_COUNT = 8000
CANDIDATE_COUNT = 3
HOLE_TOLERANCE = 4  # pixels by which the edge of an area without fringes differs between parts


@dataclass(frozen=True)
class Registration:
    """The reference on the grid of the part.

    Attributes:
        phase: The scaled unwrapped phase, [rows, columns] in radians. It is extrapolated where
            `valid` is False.
        sigma: The standard uncertainty of `phase`, [rows, columns] in radians.
        valid: [rows, columns], True where the reference has fringes.
        holes: [rows, columns], True within the frame of the reference where it has no fringes.
        shift: The position of the part relative to the reference, as (rows, columns) in pixels.
        rotation: Of the part relative to the reference, in radians from x towards y.
        magnification: Of the part relative to the reference.
        load_ratio: The part's phase over that of the reference. Negative for opposite signs.
    """

    phase: FloatArray
    sigma: FloatArray
    valid: BoolArray
    holes: BoolArray
    shift: tuple[float, float]
    rotation: float
    magnification: float
    load_ratio: float


class _Gradient(NamedTuple):
    """A phase gradient as d/dx + i d/dy in radians per sample, split into two components."""

    features: ComplexArray  # 0 where invalid
    trend: ComplexArray  # a quadratic polynomial: the global deformation
    valid: BoolArray


class _Fit(NamedTuple):
    """The part at z = x + iy matches `gain` times the reference at `factor` * z + `offset`."""

    offset: complex  # in samples; z is relative to the centre of each map
    factor: complex
    gain: float
    cost_reduction: float


def register_reference(
    unwrapped: FloatArray, reference: FloatArray, sigma: FloatArray
) -> Registration | None:
    """Fit the position, rotation, magnification and load of `reference` to a part.

    Args:
        unwrapped: The part's de-noised unwrapped phase, [rows, columns] in radians; NaN if invalid.
        reference: The same for the sound part, with the same shape and shear.
        sigma: The standard uncertainty of `reference`, [rows, columns] in radians; NaN is none.

    Returns:
        None if either map has too few valid pixels, or no feature of the reference matches.
    """
    step = -(-max(unwrapped.shape) // REGISTRATION_SIZE)
    target = _compute_gradient(unwrapped[::step, ::step])
    source = _compute_gradient(reference[::step, ::step])
    if target is None or source is None:
        return None
    amplitude = float(np.quantile(abs(source.features[source.valid]), 0.998))
    holes = ~np.isfinite(reference)
    sigma = np.where(holes, 0, np.nan_to_num(sigma))
    if amplitude <= np.median(sigma) and not holes.any():
        return None
    fits = [
        _refine_fit(target, source, offset, amplitude)
        for offset in _find_candidate_offsets(target, source, amplitude)
    ]
    # A defect can resemble a feature of the design. Of similar fits, the smallest shift is right.
    best_reduction = max(fit.cost_reduction for fit in fits)
    fit = min(
        (fit for fit in fits if fit.cost_reduction >= 0.7 * best_reduction),
        key=lambda fit: abs(fit.offset),
    )
    gain = _limit_gain(target, source, fit)
    if abs(gain) < 1 / MAX_LOAD_RATIO:
        return None

    centre = step * _get_centre(target.valid.shape)
    positions = fit.factor * (_build_positions(unwrapped.shape) - centre)
    positions += centre + step * fit.offset
    nearest = ndimage.distance_transform_edt(holes, return_distances=False, return_indices=True)
    phase = gain * _interpolate(reference[*nearest], positions).real
    coordinates = [positions.imag, positions.real]
    validity = ndimage.map_coordinates(1.0 - holes, coordinates, order=1, cval=np.nan)
    shift = -step * fit.offset / fit.factor
    return Registration(
        phase=phase.astype(np.float32),
        sigma=(abs(gain) * _interpolate(sigma, positions).real).astype(np.float32),
        valid=validity > 0.999,
        holes=validity <= 0.999,
        shift=(shift.imag, shift.real),
        rotation=-float(np.angle(fit.factor)),
        magnification=1 / abs(fit.factor),
        load_ratio=gain,
    )


def suppress_design_features(
    indications: list[Indication],
    difference_indications: list[Indication],
    unwrapped: FloatArray,
    registration: Registration,
) -> tuple[list[Indication], BoolArray]:
    """Combine the indications of a part with those of its difference from the reference.

    The difference has the noise of both maps, so it would miss the faintest defects. An indication
    of the part itself is therefore kept, with its own size, unless the reference has a feature
    there that explains it or that the difference shows a defect on.

    Args:
        indications: Those of the part itself.
        difference_indications: Those of the part less `registration.phase`.
        unwrapped: The part's de-noised unwrapped phase, [rows, columns] in radians.
        registration: The reference.

    Returns:
        The indications, the most significant first; and [rows, columns], True within the
        outlines that were suppressed.
    """
    difference_indications = [
        each for each in difference_indications if _exceeds_uncertainty(each, registration)
    ]
    own = []
    suppressed = np.zeros(unwrapped.shape, bool)
    holes = ndimage.maximum_filter(registration.holes, 2 * HOLE_TOLERANCE + 1)
    for indication in indications:
        window, inside = rasterize_outline(indication, unwrapped.shape, margin=2)
        if _has_feature(registration, indication) and (
            _overlaps_any(indication, difference_indications)
            or _is_explained(unwrapped[window], registration.phase[window], holes[window], inside)
        ):
            suppressed[window] |= inside
        else:
            own.append(indication)
    combined = own + [
        indication
        for indication in difference_indications
        if not any(contains_indication(other, indication) for other in own)
    ]
    return sorted(combined, key=lambda indication: -indication.significance), suppressed


def _overlaps_any(indication: Indication, others: list[Indication]) -> bool:
    return any(measure_overlap(indication, other) >= MIN_OVERLAP for other in others)


def _has_feature(registration: Registration, indication: Indication) -> bool:
    """Return whether the reference has a hole, or more than its noise, round `indication`."""
    window, inside = rasterize_outline(indication, registration.phase.shape, indication.size / 4)
    if registration.holes[window][inside].any():
        return True
    basis = _build_quadratic_basis(_build_positions(inside.shape)[inside], inside.shape)
    values = registration.phase[window][inside]
    residual = values - basis @ np.linalg.lstsq(basis, values)[0]
    noise = MIN_FEATURE_CONTRAST * registration.sigma[window][inside]
    return bool(np.sum(residual**2) > np.sum(noise**2))


def _exceeds_uncertainty(indication: Indication, registration: Registration) -> bool:
    """Return whether a difference is more than the error of the de-noised reference.

    That error is largest on the features, and the detector knows only the noise of the part.
    """
    window, inside = rasterize_outline(indication, registration.phase.shape)
    sigma = registration.sigma[window][inside]
    if indication.kind == "decorrelated" or not indication.peak_phase or not sigma.size:
        return True
    return bool(abs(indication.peak_phase) > MIN_DIFFERENCE_CONTRAST * np.quantile(sigma, 0.9))


def _is_explained(
    unwrapped: FloatArray, reference: FloatArray, holes: BoolArray, inside: BoolArray
) -> bool:
    """Return whether the reference has the same hole, or most of the same gradient, `inside`."""
    lost = inside & ~np.isfinite(unwrapped)
    if lost.sum() > 0.25 * inside.sum():
        return bool(holes[lost].mean() > 0.95)
    if min(inside.shape) < 2:
        return False
    gradient = _differentiate(unwrapped)
    usable = inside & np.isfinite(gradient)
    residual = gradient - _differentiate(reference)
    return bool(usable.any() and residual[usable].var() < 0.5 * gradient[usable].var())


def _differentiate(values: FloatArray) -> ComplexArray:
    y_derivative, x_derivative = np.gradient(values)
    return np.asarray(x_derivative + 1j * y_derivative)


def _build_positions(shape: Shape) -> ComplexArray:
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return np.asarray(columns + 1j * rows)


def _get_centre(shape: Shape) -> complex:
    return complex(shape[1] - 1, shape[0] - 1) / 2


def _interpolate(values: FloatArray | ComplexArray, positions: ComplexArray) -> ComplexArray:
    coordinates = [positions.imag, positions.real]
    return np.asarray(ndimage.map_coordinates(values, coordinates, order=1, mode="nearest"))


def _build_quadratic_basis(positions: ComplexArray, shape: Shape) -> FloatArray:
    """Return [..., 6]: the monomials up to degree 2."""
    scaled = (positions - _get_centre(shape)) / max(shape)
    y, x = scaled.imag, scaled.real
    return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], -1)


def _compute_gradient(unwrapped: FloatArray) -> _Gradient | None:
    if min(unwrapped.shape) < 2:
        return None
    gradient = _differentiate(unwrapped.astype(np.float64))
    valid = np.isfinite(gradient)
    if valid.sum() < 100:
        return None
    basis = _build_quadratic_basis(_build_positions(valid.shape), valid.shape)
    trend = basis @ np.linalg.lstsq(basis[valid], gradient[valid])[0]
    features = ndimage.gaussian_filter(np.where(valid, gradient - trend, 0), 1.5)
    return _Gradient(features * valid, trend, valid)


def _find_candidate_offsets(
    target: _Gradient, source: _Gradient, amplitude: float
) -> list[complex]:
    """Return no shift, and the shifts at the strongest peaks of the cross-correlation."""
    # Clipping keeps a defect from outweighing the features of the design.
    clipped = target.features / np.maximum(abs(target.features) / (amplitude + 1e-12), 1)
    correlation = abs(signal.correlate(source.features, clipped, method="fft").real)
    offsets = _build_positions(correlation.shape) - _get_centre(correlation.shape)
    is_peak = correlation == ndimage.maximum_filter(correlation, 5)
    is_peak &= abs(offsets.imag) <= MAX_SHIFT_FRACTION * clipped.shape[0]
    is_peak &= abs(offsets.real) <= MAX_SHIFT_FRACTION * clipped.shape[1]
    strongest = np.argsort(-correlation[is_peak])[:CANDIDATE_COUNT]
    return [0j, *offsets[is_peak][strongest].tolist()]


def _refine_fit(target: _Gradient, source: _Gradient, offset: complex, amplitude: float) -> _Fit:
    """Fit a similarity transform and a gain from `offset`, with a loss that ignores defects."""
    shape = target.valid.shape
    centre = _get_centre(shape)
    stride = int(np.ceil(np.sqrt(target.valid.sum() / MAX_FIT_SAMPLE_COUNT)))
    selected = np.zeros(shape, bool)
    selected[::stride, ::stride] = target.valid[::stride, ::stride]
    positions = _build_positions(shape)[selected]
    values = target.features[selected] / (amplitude + 1e-12)
    features = source.features / (amplitude + 1e-12)
    trend_basis = np.linalg.qr(_build_quadratic_basis(positions, shape))[0]

    def sample_reference(parameters: FloatArray) -> ComplexArray:
        factor = np.exp(complex(*parameters[2:4]))
        moved = factor * (positions - centre) + centre + complex(*parameters[:2])
        return np.asarray(factor.conjugate() * _interpolate(features, moved))

    def compute_residuals(parameters: FloatArray) -> FloatArray:
        residual = values - parameters[4] * sample_reference(parameters)
        components = np.c_[residual.real, residual.imag]
        components -= trend_basis @ (trend_basis.T @ components)
        # The prior fixes the parameters that the design leaves free, as along a stringer.
        prior = np.r_[parameters[:2] / max(shape), parameters[2:4]]
        return np.r_[components.ravel(), prior]

    start = np.array([offset.real, offset.imag, 0, 0, 0])
    sampled = sample_reference(start)
    start[4] = np.clip(
        np.vdot(sampled, values).real / (np.vdot(sampled, sampled).real + 1e-12), -2, 2
    )
    max_shift = MAX_SHIFT_FRACTION * np.array(shape[::-1]) + 1
    limits = np.r_[max_shift, MAX_DISTORTION, MAX_DISTORTION, MAX_LOAD_RATIO]
    loss_scale = 0.15
    solution = optimize.least_squares(
        compute_residuals,
        start,
        bounds=(-limits, limits),
        x_scale=[1, 1, 0.01, 0.01, 0.1],
        loss="cauchy",
        f_scale=loss_scale,
        ftol=1e-4,
        max_nfev=25,
    )
    unfitted = compute_residuals(np.zeros(5)) / loss_scale
    initial_cost = loss_scale**2 * np.log1p(unfitted**2).sum() / 2
    return _Fit(
        offset=complex(*solution.x[:2]),
        factor=complex(np.exp(complex(*solution.x[2:4]))),
        gain=float(solution.x[4]),
        cost_reduction=max(float(initial_cost - solution.cost), 0.0),
    )


def _limit_gain(target: _Gradient, source: _Gradient, fit: _Fit) -> float:
    """Keep the gain near the ratio of the global deformations, if those have the same shape."""
    centre = _get_centre(target.valid.shape)
    positions = _build_positions(target.valid.shape)[target.valid]
    moved = fit.factor * (positions - centre) + centre + fit.offset
    source_trend = fit.factor.conjugate() * _interpolate(source.trend, moved)
    target_trend = target.trend[target.valid]
    product = float(np.vdot(source_trend, target_trend).real)
    source_norm = float(np.linalg.norm(source_trend))
    if abs(product) <= MIN_GLOBAL_CORRELATION * source_norm * np.linalg.norm(target_trend):
        return fit.gain
    ratio = product / source_norm**2
    return ratio * float(np.clip(fit.gain / ratio, 1 / MAX_RESPONSE_RATIO, MAX_RESPONSE_RATIO))
