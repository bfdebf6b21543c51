"""The phase change between two states of the object."""

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray
from unspeckle.core.blocks import compute_block_means
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import to_phasor, validate_phase

_WINDOW_SIGMAS = (0.7, 1.0, 1.4, 2.0, 2.8, 4.0)  # pixels
_BESSEL_SAMPLES_PER_SIDE = 160
_BESSEL_CELL_SHAPE = (4, 4)  # samples
_MAX_ANISOTROPY = 0.5  # the median, over windows, of |mean F²| / mean |F|²


def phase_change(before: ArrayLike, after: ArrayLike) -> ComplexArray:
    """Return the field whose angle is the phase of `after` minus that of `before`.

    Args:
        before: A complex field, or wrapped phase in radians, [rows, columns].
        after: The same, for the second state.

    Returns:
        A complex field, [rows, columns], that is 0 where either state has no data. Its amplitude is
        the product of the two, which `denoise` and `estimate` use as the weight of each pixel.

    >>> phase_change([[2j]], [[-3 + 0j]]).imag
    array([[6.]])
    """
    if np.shape(before) != np.shape(after):
        raise InputError(
            f"the two states must have one shape, got {np.shape(before)} and {np.shape(after)}"
        )
    return convert_to_field(after) * convert_to_field(before).conj()


def convert_to_field(state: ArrayLike) -> ComplexArray:
    """Convert a complex field or wrapped radians, [rows, columns], to a field; 0 is no data."""
    phase_map = validate_phase(state)
    is_complex = np.iscomplexobj(phase_map.values)
    field = np.asarray(phase_map.values) if is_complex else to_phasor(phase_map.to_radians())
    return np.asarray(field if phase_map.valid.all() else np.where(phase_map.valid, field, 0))


def has_bessel_fringes(
    before: ComplexArray, after: ComplexArray, gain: float, mask: BoolArray | None
) -> bool:
    """Return whether `after` is `before` times a real factor that falls to near zero in bands.

    A static deformation conserves the local power and changes the phase. A time average multiplies
    the field by J0 of the vibration amplitude, which does the opposite.

    Args:
        before: A complex field, [rows, columns]; 0 is no data.
        after: The same, for the second state.
        gain: The exposure of the second state over that of the first.
        mask: True where the fields are examined, [rows, columns].
    """
    from scipy import ndimage

    window = tuple(np.s_[:: max(count // _BESSEL_SAMPLES_PER_SIDE, 1)] for count in before.shape)
    first = before[window].astype(complex) * (True if mask is None else mask[window])
    second = after[window].astype(complex) * (first != 0)
    power = compute_block_means(abs(first) ** 2, _BESSEL_CELL_SHAPE)
    is_lit = power > 0.05 * power.mean()
    if np.count_nonzero(is_lit) < 100:
        return False
    # Decorrelation redistributes the power between speckles, but conserves it over many of them.
    second_power = compute_block_means(abs(second) ** 2, _BESSEL_CELL_SHAPE)
    if second_power.sum() > 0.8 * gain**2 * power.sum():
        return False
    broad_second, broad_first = (ndimage.gaussian_filter(x, 2) for x in (second_power, power))
    ratio = broad_second[is_lit] / broad_first[is_lit]
    if np.mean(ratio < 0.45 * np.quantile(ratio, 0.98)) < 0.15:
        return False
    factor = compute_block_means(second * first.conj(), _BESSEL_CELL_SHAPE) / (power + 1e-300)
    factor *= is_lit
    # The phase may drift slowly between the states, so its axis is found in each part of the map.
    part_shape = tuple(-(-count // 4) for count in factor.shape)
    doubled = factor**2 / (abs(factor) + 1e-12)
    if abs(compute_block_means(doubled, part_shape)).mean() < 0.75 * abs(factor).mean():
        return False
    # An object that absorbs is dark too, but it is smooth and does not reverse the sign.
    has_reversals = abs(compute_block_means(factor, part_shape)).mean() < 0.9 * abs(factor).mean()
    mean_amplitude = compute_block_means(abs(first), (8, 8))
    mean_power = compute_block_means(abs(first) ** 2, (8, 8))
    is_speckle = np.sum(mean_amplitude**2) < 0.92 * np.sum(mean_power)  # π/4 for speckle
    return bool(has_reversals or is_speckle)


def compute_single_frame_change(reference: ComplexArray, interference: FloatArray) -> ComplexArray:
    """Compute the phase change from a phase-stepped state to a single frame.

    One frame gives one equation for each pixel, interference = Re(reference · exp(i·change)). The
    change is smooth and the speckle phase is not, so neighbouring pixels supply the second. This is
    their least-squares solution, in the smallest window in which it is well conditioned.

    Args:
        reference: The field B·exp(i·phase) of the first state, at the step of the single frame,
            [rows, columns]; 0 is no data.
        interference: The single frame minus the mean intensity A of the first state, in the same
            unit, [rows, columns]; NaN is no data.

    Returns:
        The complex64 field of the change, [rows, columns], with 0 for no data.
    """
    from scipy import ndimage

    has_data = (reference != 0) & np.isfinite(interference)
    conjugate = np.where(has_data, reference.conj(), 0).astype(np.complex64)
    conjugate /= abs(conjugate).max() or 1
    for window_sigma in _WINDOW_SIGMAS:
        power = ndimage.gaussian_filter(abs(conjugate) ** 2, window_sigma) + 1e-20
        anisotropy = ndimage.gaussian_filter(conjugate**2, window_sigma) / power
        if has_data.any() and np.median(abs(anisotropy[has_data])) < _MAX_ANISOTROPY:
            break
    else:
        raise InputError(
            "a single loaded frame needs speckle or carrier fringes in the stepped frames: their "
            "phase is nearly constant between neighbouring pixels. Record both states with steps"
        )
    product = conjugate * np.where(has_data, interference, 0).astype(np.float32)
    projection = ndimage.gaussian_filter(product, window_sigma)
    # The determinant is not divided out: it weights each pixel by the conditioning of its window.
    return np.asarray(has_data * (projection - anisotropy * projection.conj()), np.complex64)


def fill_isolated_pixels(field: ComplexArray, unmodulated: BoolArray) -> None:
    """Give an isolated unmodulated pixel a negligible weight. Areas of them remain without data.

    Args:
        field: Complex, [rows, columns]. It is changed in place.
        unmodulated: True where `field` is 0.
    """
    if (indices := np.flatnonzero(unmodulated)).size:
        padded = np.pad(unmodulated, 2, "reflect")
        corners = indices + 4 * (indices // field.shape[1])  # of each window, in `padded`
        counts = np.zeros(len(indices), np.uint8)
        for y, x in np.ndindex(5, 5):
            counts += padded.take(corners + (y * padded.shape[1] + x))
        field.flat[indices[counts <= 8]] = 1e-9 * abs(field[::8, ::8]).max()
