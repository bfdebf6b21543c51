"""Phase-stepped frames to a complex field. Frame k is A + B cos(phase + step[k])."""

import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.acquisition.calibration import calibrate_steps, format_degrees
from unspeckle.acquisition.frames import Frames, validate_frames
from unspeckle.acquisition.step_estimation import (
    StepCalibration,
    build_design_matrix,
    check_has_steps,
    compute_demodulation_weights,
    estimate_steps,
    sample_modulation,
)
from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import TWO_PI, compute_angle, to_phasor

type Steps = Sequence[float] | FloatArray | float | Literal["carre", "auto"] | None

_MAX_FRAME_COUNT = 1000
_MAX_SILENT_CORRECTION = np.radians(15)
_BLOCK_PIXEL_COUNT = 2**15  # are demodulated together, within the cache
_CARRE_BLOCK_SIZE = 16  # pixels
_CARRE_MULTIPLES = np.array([-3, -1, 1, 3])


class StepMismatchWarning(UserWarning):
    """The frames are over 15° from the nominal steps, and the estimated steps were used."""


class Demodulation(NamedTuple):
    """The field of one state, and how it was obtained.

    Attributes:
        field: B·exp(i·phase) as complex64, [rows, columns]; 0 is no data.
        calibration: The steps and gains that were used. For Carré's method, the median steps.
        variance: What an uncertain calibration adds to the variance of the phase, in rad²,
            [rows, columns]; or None.
    """

    field: ComplexArray
    calibration: StepCalibration
    variance: FloatArray | None


def phase_from_frames(frames: ArrayLike, steps: Steps = None) -> FloatArray:
    """Return the wrapped phase of stepped frames, where frame k is A + B cos(phase + step[k]).

    Step errors and gain changes between the frames are corrected where the frames show them.

    Args:
        frames: Three or more, [frames, rows, columns]: speckle frames, smooth fringes or
            correlation fringes. The last are dark at zero phase, so their result is offset by π.
        steps: By default 0, 2π/N, 4π/N and so on. Or each frame's step in radians; or one number,
            the increment between frames; or "carre", for four frames at -3a, -a, a and 3a with a
            unknown; or "auto", for unknown uneven steps from 0. Unknown steps are assumed to
            increase, by less than π between frames on average.

    Returns:
        Float32 radians in [-π, π], [rows, columns]. A pixel is NaN if it is the same in all
        frames, or not finite.

    Warns:
        StepMismatchWarning: If a step was corrected by more than 15°.

    >>> frames = [[[5 + np.cos(1.0 + k * np.pi / 2)]] for k in range(4)]
    >>> phase_from_frames(frames).round(3)
    array([[1.]], dtype=float32)
    """
    field = field_from_frames(frames, steps)
    return np.where(field == 0, np.nan, compute_angle(field))


def field_from_frames(frames: ArrayLike, steps: Steps = None) -> ComplexArray:
    """Return the field B·exp(i·phase) of phase-stepped frames.

    Args:
        frames: Intensities, [frames, rows, columns], as for `phase_from_frames`.
        steps: Radians, "carre" or "auto", as for `phase_from_frames`.

    Returns:
        Complex64 in the unit of the frames, [rows, columns], with 0 for no data.
    """
    return demodulate_frames(frames, steps).field


def demodulate_frames(
    frames: ArrayLike, steps: Steps, calibration: StepCalibration | None = None
) -> Demodulation:
    """Compute the field of `frames`, and the steps and gains. See `field_from_frames`.

    `calibration` is the result of `find_steps` for these `frames` and `steps`, if it is known.
    """
    stack = _validate_stack(frames)
    if calibration is None:
        samples = sample_modulation(stack)
        check_has_steps(stack, samples)
        if isinstance(steps, str) and steps == "carre":
            return _demodulate_carre(stack)
        calibration = _calibrate(stack, steps, samples)
    field = _apply_calibration(stack, calibration)
    return Demodulation(field, calibration, _compute_calibration_variance(stack, calibration))


def find_steps(frames: ArrayLike, steps: Sequence[float] | float | None) -> StepCalibration:
    """Return the nominal `steps` of `frames` in radians, corrected if they are wrong."""
    stack = _validate_stack(frames)
    samples = sample_modulation(stack)
    check_has_steps(stack, samples)
    return _calibrate(stack, steps, samples)


def compute_mean_intensity(frames: Frames, calibration: StepCalibration) -> FloatArray:
    """Return the term A of `frames`, [frames, rows, columns], as float32 [rows, columns]."""
    weights = np.linalg.pinv(build_design_matrix(calibration.steps))[0] / calibration.gains
    return np.asarray(np.tensordot(weights, frames, 1), np.float32)


def _validate_stack(frames: ArrayLike) -> Frames:
    stack = validate_frames(frames, "frames")
    if not 3 <= len(stack) <= _MAX_FRAME_COUNT:
        raise InputError(
            f"phase stepping takes 3 to {_MAX_FRAME_COUNT} frames as [frames, rows, columns], "
            f"got shape {np.shape(frames)}"
        )
    return np.ascontiguousarray(stack)


def _apply_calibration(stack: Frames, calibration: StepCalibration) -> ComplexArray:
    complex_weights = compute_demodulation_weights(calibration.steps)[1:]
    weights = np.array([complex_weights.real, complex_weights.imag], np.float32)
    pixels = _divide_by_gains(stack, calibration.gains).reshape(len(stack), -1)
    components = np.empty((pixels.shape[1], 2), np.float32)
    # The weights sum to zero, so differences suffice; they are exactly 0 at a dead pixel.
    with np.errstate(invalid="ignore"):
        for start in range(0, len(components), _BLOCK_PIXEL_COUNT):
            block = np.s_[start : start + _BLOCK_PIXEL_COUNT]
            differences = _subtract_frames(pixels[1:, block], pixels[0, block])
            components[block, 0], components[block, 1] = weights @ differences
    field = components.view(np.complex64).reshape(stack.shape[1:])
    if stack.dtype.kind == "f":
        field[~np.isfinite(field)] = 0
    return field


def _compute_calibration_variance(stack: Frames, calibration: StepCalibration) -> FloatArray | None:
    if not calibration.alternatives:
        return None
    conjugate = np.sign(_apply_calibration(stack, calibration).conj())
    variance = np.zeros(conjugate.shape, np.float32)
    for alternative in calibration.alternatives:
        variance += compute_angle(_apply_calibration(stack, alternative) * conjugate) ** 2
    return variance


def _calibrate(stack: Frames, steps: Steps, samples: FloatArray) -> StepCalibration:
    if isinstance(steps, str):
        if steps != "auto":
            raise InputError(f"steps must be radians, 'carre' or 'auto', got {steps!r}")
        if (estimated_steps := estimate_steps(samples)) is None:
            raise InputError(
                "unknown steps cannot be estimated: the phase must vary by about a fringe across "
                "the frames, and at least three of them must differ; give the steps"
            )
        return calibrate_steps(stack, estimated_steps)
    nominal_steps = validate_steps(steps, len(stack))
    calibration = calibrate_steps(stack, nominal_steps)
    if abs(calibration.steps - nominal_steps).max() > _MAX_SILENT_CORRECTION:
        warnings.warn(
            f"the {len(stack)} frames are not at {format_degrees(nominal_steps)}; the estimated "
            f"steps of {format_degrees(calibration.steps)} are used",
            StepMismatchWarning,
            skip_file_prefixes=(__file__.removesuffix(".py"),),
        )
    return calibration


def validate_steps(
    steps: Sequence[float] | FloatArray | float | None, frame_count: int
) -> FloatArray:
    """Return the radians of each of `frame_count` frames, from `steps` as for `find_steps`."""
    angles = np.asarray(TWO_PI / frame_count if steps is None else steps, float)
    if angles.ndim == 0:
        angles = angles * np.arange(frame_count)
    if angles.shape != (frame_count,) or not np.isfinite(angles).all():
        raise InputError(f"{frame_count} frames need {frame_count} finite steps, got {steps}")
    if np.diff(np.sort(angles)).max() > TWO_PI + 1e-6:
        raise InputError(f"steps must be radians, got {steps}, which looks like degrees")
    if np.linalg.cond(build_design_matrix(angles)) > 1000:
        raise InputError(f"steps must hold three clearly different angles, got {steps}")
    return angles


def _divide_by_gains(stack: Frames, gains: FloatArray) -> Frames:
    """Equalise the frames. A pixel that is the same in all of them, as if saturated, stays so."""
    if np.all(gains == 1):
        return stack
    is_constant: BoolArray = (stack == stack[0]).all(0)
    return np.where(is_constant, stack, stack / gains.astype(np.float32)[:, None, None])


def _subtract_frames(minuend: Frames, subtrahend: Frames) -> FloatArray:
    difference = np.subtract(minuend, subtrahend, dtype=np.result_type(minuend, np.float32))
    return np.asarray(difference, np.float32)


def _demodulate_carre(stack: Frames) -> Demodulation:
    if len(stack) != 4:
        raise InputError(f"'carre' takes 4 frames, got {len(stack)}; for other counts use 'auto'")
    field, half_step = _apply_carre_formula(stack)
    calibration = calibrate_steps(stack, half_step * _CARRE_MULTIPLES)
    if np.any(calibration.gains != 1):
        field, half_step = _apply_carre_formula(_divide_by_gains(stack, calibration.gains))
    calibration = calibration._replace(steps=half_step * _CARRE_MULTIPLES)
    return Demodulation(field, calibration, _compute_calibration_variance(stack, calibration))


def _apply_carre_formula(stack: Frames) -> tuple[ComplexArray, float]:
    """Return the field, and the median half step in radians.

    The step is noisy at each pixel and undefined at some, so it is estimated over blocks.
    """
    from scipy import ndimage

    with np.errstate(invalid="ignore"):
        inner = _subtract_frames(stack[1], stack[2])
        outer = _subtract_frames(stack[0], stack[3])
        middle = _subtract_frames(stack[1], stack[0]) + _subtract_frames(stack[2], stack[3])
        has_data = np.isfinite(inner + outer)
    inner = np.where(has_data, inner, 0)
    outer = np.where(has_data, outer, 0)
    # outer = (1 + 2 cos 2a) · inner. Both are equally noisy, so fit the principal axis.
    moments = (inner + 1j * outer) ** 2
    for axis, length in enumerate(moments.shape):
        moments = np.add.reduceat(moments, np.arange(0, length, _CARRE_BLOCK_SIZE), axis)
    moments = ndimage.gaussian_filter(moments, 1.5) + 0.03 * moments.mean()
    step_cosine = (np.tan(np.angle(moments) / 2) - 1) / 2
    if not abs(np.median(step_cosine)) < 0.99 or abs(moments).max() == 0:
        raise InputError("Carré's formula finds no equal step in these frames; try 'auto'")
    block_half_step = np.arccos(np.clip(step_cosine, -0.99, 0.99)) / 2
    half_step = ndimage.zoom(
        block_half_step, _CARRE_BLOCK_SIZE, order=1, mode="nearest", grid_mode=True
    )
    first = to_phasor(half_step[: inner.shape[0], : inner.shape[1]])
    third = first * first * first
    sine = (inner * first.imag + outer * third.imag) / (2 * (first.imag**2 + third.imag**2))
    field = np.asarray(middle / (2 * (first.real - third.real)) + 1j * sine, np.complex64)
    field[~np.isfinite(field)] = 0
    return field, float(np.median(block_half_step))
