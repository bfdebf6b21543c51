"""Validation and statistics of camera frames."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unspeckle.core.arrays import BoolArray
from unspeckle.core.exceptions import InputError, InputTypeError
from unspeckle.core.phase import check_size

# Intensities, [frames, rows, columns] or one frame. This is the caller's array: never write to it.
type Frames = NDArray[np.integer | np.floating]

_MIN_SPECKLE_CONTRAST = 0.2  # the RMS difference of adjacent pixels, over the RMS intensity


def validate_frames(frames: ArrayLike, name: str) -> Frames:
    """Convert one frame or a stack of frames to a stack.

    Args:
        frames: Intensities in any unit, [rows, columns] or [frames, rows, columns].
        name: The name of the argument, for messages.

    Returns:
        The intensities as [frames, rows, columns], with NaN for masked pixels.
    """
    is_sequence = isinstance(frames, list | tuple)
    items = frames if isinstance(frames, list | tuple) else []
    if len(shapes := {np.shape(item) for item in items}) > 1:
        raise InputError(f"{name} must all have one size, got {' and '.join(map(str, shapes))}")
    has_masked_item = is_sequence and any(map(np.ma.is_masked, items))
    stack = np.ma.asarray(frames) if has_masked_item else np.asanyarray(frames)
    if stack.dtype.kind not in "iuf":
        raise InputTypeError(
            f"{name} must be arrays of intensity, got {stack.dtype}; to open files, use read_frames"
        )
    if stack.ndim not in (2, 3) or stack.size == 0:
        raise InputError(f"{name} must be [frames, rows, columns], got shape {stack.shape}")
    check_size(stack.shape[-2:], name)
    if np.ma.is_masked(stack):
        stack = np.ma.filled(stack.astype(np.float32), np.nan)
    return np.asarray(stack).reshape(-1, *stack.shape[-2:])


def find_saturated_pixels(frames: Frames) -> BoolArray:
    """Find the pixels at which any frame is clipped at the sensor's maximum.

    Args:
        frames: Intensities, [frames, rows, columns].

    Returns:
        True where saturated, [rows, columns].
    """
    brightest = frames.max(0)
    maximum = float(np.fmax.reduce(brightest, None))
    is_at_maximum: BoolArray = brightest == maximum
    is_full_scale = maximum >= 255 and maximum.is_integer() and int(maximum + 1).bit_count() == 1
    if is_full_scale:
        return is_at_maximum
    # Noise-free fringes also accumulate at their maximum, but equally at the levels just below it.
    if np.count_nonzero(is_at_maximum) > 10 + np.count_nonzero(brightest > 0.98 * maximum) / 2:
        return is_at_maximum
    return np.zeros_like(is_at_maximum)


def has_speckled_mean(frames: Frames) -> bool:
    """Return whether the mean of `frames`, [frames, rows, columns], has speckle contrast."""
    mean = np.nan_to_num(frames[:, ::8].mean(0, dtype=float), posinf=0, neginf=0)
    return bool(np.sum(np.diff(mean) ** 2) > _MIN_SPECKLE_CONTRAST**2 * np.sum(mean**2))
