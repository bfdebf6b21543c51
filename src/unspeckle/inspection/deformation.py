"""The global deformation of a part, and whether there is any."""

import numpy as np
from scipy import ndimage, sparse

from unspeckle.core.arrays import BoolArray, FloatArray

_MAX_AXIS_DEGREE = 8
_SAMPLES_PER_DEGREE = 200
_BLOCK_COUNT = 36  # in the test for a constant map
_MAX_CONSTANT_VARIANCE_RATIO = 2.5
_MIN_LOAD_PHASE = 0.015  # radians RMS; the residue of de-noising a constant map is smaller


def remove_global_deformation(
    unwrapped: FloatArray, is_sound: BoolArray, degree: int = 2 * _MAX_AXIS_DEGREE
) -> FloatArray:
    """Subtract a polynomial, and a constant for each connected region.

    High degrees are penalised, so the polynomial bridges a defect without overshooting.

    Args:
        unwrapped: [rows, columns] in radians; NaN where it is invalid.
        is_sound: [rows, columns], True where the polynomial is to be fitted.
        degree: The total degree of the polynomial. That along each axis is at most 8.
    """
    is_valid = np.isfinite(unwrapped)
    is_sound = is_sound & is_valid
    if not is_sound.any():
        is_sound = is_valid
    axis_degree = min(degree, _MAX_AXIS_DEGREE)
    stride = max(int(np.sqrt(is_sound.sum() / _SAMPLES_PER_DEGREE / axis_degree)), 1)
    rows, columns = (stride * x for x in np.nonzero(is_sound[::stride, ::stride]))
    if not len(rows):
        return unwrapped * 0
    row_basis, column_basis = (
        _build_basis(count, indices, axis_degree)
        for count, indices in zip(unwrapped.shape, (rows, columns), strict=True)
    )
    terms = (row_basis[rows, :, None] * column_basis[columns, None]).reshape(len(rows), -1)
    system = np.c_[terms, unwrapped[rows, columns]]
    # The whole cycles between regions are unknown, so each region's mean is projected out.
    labels, region_count = (np.array(1), 1) if is_valid.all() else ndimage.label(is_valid)
    sample_labels = np.broadcast_to(labels, unwrapped.shape)[rows, columns]
    shape = (region_count + 1, len(rows))
    means = (
        sparse.coo_array((np.ones(len(rows)), (sample_labels, np.arange(len(rows)))), shape)
        @ system
    )
    counts = np.bincount(sample_labels, minlength=region_count + 1)
    means /= np.maximum(counts, 1)[:, None]
    system -= means[sample_labels]
    degrees = np.add.outer(np.arange(axis_degree + 1), np.arange(axis_degree + 1)).ravel()
    penalty = len(rows) * (
        1e-9 + 1e-4 * (np.maximum(degrees - 3, 0) / 5) ** 4 + 1e3 * (degrees > degree)
    )
    gram = system.T @ system
    coefficients = np.linalg.solve(gram[:-1, :-1] + np.diag(penalty), gram[:-1, -1])
    matrix = coefficients.reshape(axis_degree + 1, -1)
    local = unwrapped - (row_basis @ matrix).astype(np.float32) @ column_basis.T.astype(np.float32)
    offsets = means[:, -1] - means[:, :-1] @ coefficients
    if region_count > 1:
        # A region within a defect has no sample, and is centred on zero.
        totals = np.bincount(labels[is_valid], local[is_valid], region_count + 1)
        sizes = np.bincount(labels[is_valid], minlength=region_count + 1)
        offsets = np.where(counts > 0, offsets, totals / np.maximum(sizes, 1))
    return np.asarray(local - offsets.astype(np.float32)[labels])


def _build_basis(count: int, indices: np.ndarray, degree: int) -> FloatArray:
    """Return Legendre polynomials over the range of `indices`, as [count, degrees]."""
    position = (2 * np.arange(count) - indices.max() - indices.min()) / (np.ptp(indices) + 1)
    return np.polynomial.legendre.legvander(position.clip(-1.05, 1.05), degree)


def is_constant_map(values: FloatArray, noise_level: float) -> bool:
    """Return whether the means of large blocks differ by no more than noise explains.

    Args:
        values: [rows, columns] of unwrapped phase in radians; NaN where it is invalid.
        noise_level: The σ in radians of the white noise that is equivalent to that of `values`.
    """
    rows, columns = np.nonzero(np.isfinite(values))
    side = max(int(np.sqrt(len(rows) / _BLOCK_COUNT)), 1)
    blocks = rows // side * (values.shape[1] // side + 1) + columns // side
    # Wrapping removes the whole cycles between regions. It changes no map of under a fringe.
    samples = values[rows, columns]
    samples = samples - samples[len(samples) // 2]
    if np.ptp(samples) > 2 * np.pi:
        centre = np.arctan2(np.sin(samples).sum(), np.cos(samples).sum())
        samples = (samples - centre + np.pi) % (2 * np.pi) - np.pi
        if samples.std() > 1.5:
            return False
    counts = np.bincount(blocks)
    means = np.bincount(blocks, samples - samples.mean())[counts > 0] / counts[counts > 0]
    variance = float(np.average(means**2, weights=counts[counts > 0]))
    noise_variance = noise_level**2 * len(means) / len(rows)
    return variance < _MAX_CONSTANT_VARIANCE_RATIO * noise_variance + _MIN_LOAD_PHASE**2
