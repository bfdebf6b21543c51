"""Wrapping, residues, and the validation of a phase argument."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, NumericArray, Shape
from unspeckle.core.exceptions import InputError, InputTypeError

TWO_PI = 2 * math.pi
GREY_HALF_RANGE = 127.5  # the levels in one unit of a sine or cosine, in its 8-bit image
MAX_PIXELS = 2**28
_MAX_WRAPPED_SPAN = 1.2 * TWO_PI  # allows for rounding and for the overshoot of resampling
_ANGLE_BLOCK_SIZE = 2**15  # pixels, which fit in the cache
# Of arctan(x) / x in descending powers of x², for x up to 1; the error is 2e-8.
_ARCTANGENT_COEFFICIENTS = (
    0.0028662257, -0.0161657367, 0.0429096138, -0.0752896400, 0.1065626393,
    -0.1420889944, 0.1999355085, -0.3333314528, 1.0,
)  # fmt: skip


class PhaseMap(NamedTuple):
    """A validated phase argument. It is converted one window at a time, which avoids a full copy.

    Attributes:
        values: The caller's own radians or complex field, of shape [rows, columns]. Read-only.
        valid: True where `values` holds data.
        angle: The result of `compute_angle` for complex `values`, if the caller has it.
    """

    values: NumericArray
    valid: BoolArray
    angle: FloatArray | None = None

    def to_radians(self, window: tuple[slice, ...] = ()) -> FloatArray:
        """Return `window` as a new float32 array in [-π, π], with 0 where there is no data."""
        valid = self.valid[window]
        if np.iscomplexobj(self.values):
            angle = (
                self.angle[window].copy()
                if self.angle is not None
                else compute_angle(self.values[window])
            )
            if not valid.all():
                angle[~valid] = 0
            return angle
        values = self.values[window]
        values = np.array(values) if valid.all() else np.where(valid, values, 0)
        if max(-values.min(), values.max()) > math.pi:
            values = wrap_phase(values.astype(np.float64))
        return np.ascontiguousarray(values, np.float32)


def wrap_phase(phase: FloatArray) -> FloatArray:
    """Wrap `phase`, in radians, into [-π, π]."""
    if type(phase) is not np.ndarray or not phase.ndim:
        return np.clip(phase - TWO_PI * np.rint(phase / TWO_PI), -math.pi, math.pi)
    wrapped: FloatArray = phase / TWO_PI  # the only allocation
    np.rint(wrapped, out=wrapped)
    wrapped *= -TWO_PI
    wrapped += phase
    return np.clip(wrapped, -math.pi, math.pi, out=wrapped)


def compute_angle(field: NumericArray) -> FloatArray:
    """Return the angle of a complex `field` as float32 radians, within 4e-7 of `numpy.angle`.

    This is several times faster on a CPU for which NumPy has no vectorised arctangent.
    """
    if not field.ndim or not field.size:
        return np.asarray(np.angle(field), np.float32)
    angle = np.empty(field.shape, np.float32)
    row_count = max(_ANGLE_BLOCK_SIZE * len(field) // field.size, 1)
    for start in range(0, len(field), row_count):
        block = field[start : start + row_count]
        x = block.real.copy()
        y = block.imag.copy()
        x_magnitude = abs(x)
        y_magnitude = abs(y)
        larger = np.maximum(x_magnitude, y_magnitude)
        larger += larger == 0
        with np.errstate(invalid="ignore"):
            ratio = (np.minimum(x_magnitude, y_magnitude) / larger).astype(np.float32, copy=False)
        square = ratio * ratio
        result = np.multiply(square, _ARCTANGENT_COEFFICIENTS[0], out=angle[start:][:row_count])
        for coefficient in _ARCTANGENT_COEFFICIENTS[1:-1]:
            result += coefficient
            result *= square
        result += _ARCTANGENT_COEFFICIENTS[-1]
        result *= ratio
        # Reflections about π/4 and π/2, without the branches of `where`.
        for is_reflected, limit in ((y_magnitude > x_magnitude, 0.5), (np.signbit(x), 1.0)):
            result -= is_reflected * np.float32(limit * math.pi)
            np.abs(result, out=result)
        np.copysign(result, y, out=result)
    return angle


def to_phasor(phase: FloatArray) -> ComplexArray:
    """Return exp(i·`phase`) as complex64, several times faster than the complex exponential."""
    field = np.empty(phase.shape, np.complex64)
    field.real = np.cos(phase)
    field.imag = np.sin(phase)
    return field


def count_cycle_jumps(phase: FloatArray, axis: int) -> FloatArray:
    """Return the whole cycles by which `phase` jumps from each pixel to the next along `axis`."""
    jumps: FloatArray = np.diff(phase, axis=axis) / TWO_PI
    return np.rint(jumps, out=jumps)


def find_residues(phase: FloatArray) -> BoolArray:
    """Find the squares of four pixels around which the phase gains or loses a cycle.

    A residue makes unwrapping depend on the path. A square that touches NaN has none.

    Args:
        phase: Wrapped radians of shape [rows, columns].

    Returns:
        Booleans of shape [rows - 1, columns - 1].
    """
    circulation = np.diff(count_cycle_jumps(phase, 0), axis=1)
    circulation -= np.diff(count_cycle_jumps(phase, 1), axis=0)
    return np.abs(circulation) > 0.5


def check_size(shape: Shape, name: str) -> None:
    """Raise if the array called `name`, of `shape`, has more than `MAX_PIXELS` pixels."""
    if math.prod(shape) > MAX_PIXELS:
        raise InputError(
            f"{name} has shape {shape}, past the limit of {MAX_PIXELS:,} pixels; crop or split it"
        )


def find_valid_pixels(values: ArrayLike, mask: ArrayLike | None, name: str) -> BoolArray:
    """Find where a map is finite, not masked and, if it is complex, of non-zero amplitude.

    Args:
        values: Numbers of shape [rows, columns], or a NumPy masked array of them.
        mask: True where the data is valid, of the same shape.
        name: The argument's name, for error messages.

    Raises:
        InputError: If `values` is not one map, or has no valid pixel.
    """
    data = np.ma.getdata(values)
    if data.dtype.kind not in "biufc":
        raise InputTypeError(
            f"{name} must be an array of numbers, got {type(values).__name__} of {data.dtype}; "
            "to open a file, use read_phase"
        )
    if data.size == 0:
        raise InputError(f"{name} is empty: its shape is {data.shape}")
    if data.ndim != 2:
        raise InputError(
            f"{name} must be one 2-D map, got shape {data.shape}; "
            "pass one frame or channel at a time, and a line as shape (1, N)"
        )
    check_size(data.shape, name)
    valid: BoolArray = np.isfinite(data)
    if np.ma.is_masked(values):
        valid &= ~np.ma.getmask(values)
    if data.dtype.kind == "c":
        valid &= data != 0
    if mask is not None:
        valid &= _validate_mask(mask, data.shape, name)
    if not valid.any():
        raise InputError(
            f"{name} has no valid pixel: everything is masked, NaN, infinite or of zero amplitude "
            "(a mask is True, or white, where the data is valid)"
        )
    return valid


def _validate_mask(mask: ArrayLike, shape: Shape, name: str) -> BoolArray:
    flags = np.asarray(np.ma.filled(mask, 0))
    if flags.shape != shape:
        raise InputError(f"mask must have the shape of {name}, {shape}, got {flags.shape}")
    if flags.dtype != bool and not (
        flags.dtype.kind in "iuf" and np.all((flags == 0) | (flags == max(flags.max(), 1)))
    ):
        raise InputError(
            f"mask must be True where the data is valid and False elsewhere, got {flags.dtype} "
            "with other values; threshold it first"
        )
    return flags.astype(bool, copy=False)


def get_value_range(values: NumericArray, valid: BoolArray) -> tuple[float, float]:
    """Return the minimum and the maximum of real `values` where `valid` is True."""
    first = values[np.unravel_index(valid.argmax(), valid.shape)]
    where = True if valid.all() else valid  # a mask makes the reduction several times slower
    minimum = values.min(initial=first, where=where)
    maximum = values.max(initial=first, where=where)
    return float(minimum), float(maximum)


def spans_one_cycle(low: float, high: float) -> bool:
    """Return whether values from `low` to `high` can be wrapped radians."""
    return high - low <= _MAX_WRAPPED_SPAN


def validate_phase(phase: ArrayLike, mask: ArrayLike | None = None) -> PhaseMap:
    """Accept wrapped radians or a complex field, and refuse any other array.

    Args:
        phase: Of shape [rows, columns].
        mask: True where the data is valid, of the same shape.
    """
    valid = find_valid_pixels(phase, mask, "phase")
    data = np.ma.getdata(phase)
    if data.dtype.kind == "c":
        return PhaseMap(data, valid)
    low, high = get_value_range(data, valid)
    if data.dtype.kind != "f" or not spans_one_cycle(low, high):
        raise InputError(
            f"phase must be wrapped radians as floats, got {data.dtype} from {low:g} to {high:g}. "
            "For grey levels use read_phase, for degrees numpy.radians, and for unwrapped phase "
            "numpy.angle(numpy.exp(1j * phase))"
        )
    return PhaseMap(data, valid)
