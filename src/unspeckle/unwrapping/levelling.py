"""Set the zero of an unwrapped map, and subtract a fitted surface such as a tilt."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import BoolArray, FloatArray, IntArray, Shape
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import TWO_PI, find_valid_pixels
from unspeckle.unwrapping.solving import label_regions

_MIN_EIGENVALUE_RATIO = 1e-11  # a combination of terms below it is not determined by the fit area


@dataclass(frozen=True)
class Trend:
    """A least-squares surface, as a linear function of the map to which it is fitted.

    Attributes:
        basis: The surface's terms, of shape [terms, rows, columns]. The first is constant.
        support: The pixels on which the fit depends, of shape [rows, columns].
        weights: Of shape [terms, support pixels]. `weights @ values[support]` is the coefficient
            of each term of `basis`.
        transform: Converts the coefficients of `basis` to those of the caller's terms, with the
            constant first.
    """

    basis: FloatArray
    support: BoolArray
    weights: FloatArray
    transform: FloatArray

    def fit(self, values: FloatArray) -> FloatArray:
        """Return the coefficients of `basis` for `values` of shape [rows, columns]."""
        return np.asarray(self.weights @ values[self.support])

    def subtract(self, values: FloatArray, fit: FloatArray | None = None) -> FloatArray:
        """Return `values`, of shape [rows, columns], less the surface; `fit` is that, if known."""
        constant, *coefficients = (self.fit(values) if fit is None else fit).tolist()
        result: FloatArray = values - constant
        for coefficient, term in zip(coefficients, self.basis[1:], strict=True):
            result -= coefficient * term
        return result


@dataclass(frozen=True)
class Levelling:
    """The result of `level_phase`.

    Attributes:
        values: The levelled radians, of shape [rows, columns].
        trend: The fit that was subtracted.
        coefficients: In radians: the constant, then one for each of the caller's terms.
        is_unreferenced: True in each region that the reference does not touch, whose offset is an
            unknown number of cycles. None if there is no reference, or only one region.
    """

    values: FloatArray
    trend: Trend
    coefficients: FloatArray
    is_unreferenced: BoolArray | None


def level(
    unwrapped: ArrayLike, *, reference: ArrayLike | None = None, remove_tilt: bool = False
) -> FloatArray:
    """Make an unwrapped map zero at a stationary reference, and optionally remove its tilt.

    Args:
        unwrapped: Radians of shape [rows, columns]; NaN is no data.
        reference: A pixel as (row, column); a box as (top, left, bottom, right), without its last
            row and column; or a mask. The mean there becomes zero. A region that it does not touch
            keeps an offset of an unknown number of cycles.
        remove_tilt: Also subtract a plane, fitted to the reference if that is an area, and
            otherwise to the whole map.

    Returns:
        Float32 radians of the same shape.

    >>> level([[7.0, 8.0], [9.0, 10.0]], reference=(1, 0))
    array([[-2., -1.],
           [ 0.,  1.]], dtype=float32)
    """
    valid = find_valid_pixels(unwrapped, None, "unwrapped")
    values = np.where(valid, np.ma.getdata(unwrapped), np.nan).astype(np.float32, copy=False)
    if reference is None and not remove_tilt:
        return values
    reference_area = None if reference is None else build_reference_mask(reference, valid)
    terms = build_tilt_terms(values.shape) if remove_tilt else None
    return level_phase(values, reference_area, terms).values


def level_phase(
    values: FloatArray,
    reference_area: BoolArray | None,
    terms: FloatArray | None,
    fit_area: BoolArray | None = None,
) -> Levelling:
    """Subtract a fitted surface, and make the mean over the reference zero.

    Args:
        values: Unwrapped float32 radians of shape [rows, columns]; NaN is no data.
        reference_area: The valid pixels that are stationary, or None for the whole map.
        terms: The non-constant terms of the surface, of shape [terms, rows, columns], or None.
        fit_area: The valid pixels to which `terms` are fitted. Default: `reference_area` if that
            has several pixels, and otherwise the whole map.
    """
    valid = np.isfinite(values)
    zero_area = valid if reference_area is None else reference_area
    if fit_area is None:
        fit_area = zero_area if np.count_nonzero(zero_area) > 1 else valid
    labels = None if valid.all() else label_regions(values)
    if labels is not None and labels.max() == 1:
        labels = None
    trend = build_trend(zero_area, terms, fit_area, labels)
    is_unreferenced = None
    if labels is not None and reference_area is not None:
        # The whole reference is stationary, so the regions that it touches differ only by cycles.
        pixel_counts = np.bincount(labels[zero_area], minlength=labels.max() + 1)
        residual = trend.subtract(values)[zero_area]
        means = np.bincount(labels[zero_area], residual, len(pixel_counts))
        means /= np.maximum(pixel_counts, 1)
        offsets = np.where(pixel_counts, means, -trend.fit(values)[0])
        offsets -= means[pixel_counts.argmax()]
        values = values - (TWO_PI * np.rint(offsets / TWO_PI)).astype(np.float32)[labels]
        is_unreferenced = (pixel_counts == 0)[labels] & valid
    fit = trend.fit(values)
    return Levelling(trend.subtract(values, fit), trend, trend.transform @ fit, is_unreferenced)


def build_trend(
    zero_area: BoolArray,
    terms: FloatArray | None,
    fit_area: BoolArray,
    labels: IntArray | None = None,
) -> Trend:
    """Build the fit of `terms` whose residual has a mean of zero over `zero_area`.

    Args:
        zero_area: Booleans of shape [rows, columns].
        terms: The non-constant terms, of shape [terms, rows, columns], or None for a constant.
        fit_area: The pixels to which `terms` are fitted.
        labels: The number of each pixel's region. The fit gives each region its own constant.
    """
    constant = np.broadcast_to(np.float32(1), (1, *zero_area.shape))
    support = zero_area if terms is None else zero_area | fit_area
    mean_weights = zero_area[support] / np.count_nonzero(zero_area)
    if terms is None:
        return Trend(constant, support, mean_weights[None], np.ones((1, 1)))
    flat_terms = terms.reshape(len(terms), -1)
    design = flat_terms if fit_area.all() else flat_terms.compress(fit_area.ravel(), 1)
    design = design.astype(np.float64)
    term_means = (
        design.mean(1)
        if zero_area is fit_area
        else flat_terms[:, zero_area.ravel()].mean(1, np.float64)
    )
    if labels is None:
        design -= design.mean(1, keepdims=True)
    else:
        regions = labels[fit_area]
        region_sizes = np.maximum(np.bincount(regions), 1)
        for column in design:
            column -= (np.bincount(regions, column) / region_sizes)[regions]
    # Orthonormal terms keep the variance of an extrapolation accurate in float32.
    eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T)
    is_determined = eigenvalues > _MIN_EIGENVALUE_RATIO * max(eigenvalues[-1], 1e-6)
    whitening = (eigenvectors[:, is_determined] / np.sqrt(eigenvalues[is_determined])).T
    basis = np.empty((len(whitening) + 1, *zero_area.shape), np.float32)
    basis[0] = 1
    np.matmul(whitening.astype(np.float32), flat_terms, out=basis.reshape(len(basis), -1)[1:])
    basis[1:] -= (whitening @ term_means).astype(np.float32)[:, None, None]
    weights = np.zeros((len(basis), len(mean_weights)))
    weights[0] = mean_weights
    if design.shape[1] == weights.shape[1]:
        np.matmul(whitening, design, out=weights[1:])
    else:
        weights[1:, fit_area[support]] = whitening @ design
    transform = np.zeros((len(terms) + 1, len(basis)))
    transform[0] = [1, *-(whitening @ term_means)]
    transform[1:, 1:] = whitening.T
    return Trend(basis, support, weights, transform)


def build_tilt_terms(shape: Shape) -> FloatArray:
    """Return the row index and the column index of each pixel, of shape [2, *`shape`]."""
    return np.indices(shape, np.float32)


def build_reference_mask(reference: ArrayLike, valid: BoolArray) -> BoolArray:
    """Return the valid pixels of a reference.

    Args:
        reference: A pixel, box or mask, as for `level`.
        valid: True where the map has data, of shape [rows, columns].
    """
    indices = np.asarray(reference)
    if indices.ndim == 2:
        if indices.shape != valid.shape or indices.dtype != bool:
            raise InputError(
                f"a reference mask must be booleans of shape {valid.shape}, "
                f"got {indices.dtype} of shape {indices.shape}"
            )
        area = indices & valid
    else:
        if indices.shape not in ((2,), (4,)) or indices.dtype.kind not in "iu":
            raise InputError(
                "reference must be (row, column), (top, left, bottom, right) or a mask, "
                f"got {reference!r}"
            )
        start = indices[:2]
        stop = indices[2:] if len(indices) == 4 else start + 1
        if not np.all((start >= 0) & (start < stop) & (stop <= valid.shape)):
            raise InputError(
                f"the reference {reference!r} does not lie within {valid.shape[0]} rows and "
                f"{valid.shape[1]} columns"
            )
        box = np.s_[start[0] : stop[0], start[1] : stop[1]]
        area = np.zeros_like(valid)
        area[box] = valid[box]
    if not area.any():
        raise InputError("the reference has no valid pixel; choose a stationary area on the object")
    return np.asarray(area)
