"""The surface that best fits a gradient field, by least squares over a part of any shape."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import fft, linalg, ndimage, sparse
from scipy.sparse.linalg import LinearOperator, cg

from unspeckle.core.arrays import BoolArray, FloatArray, IntArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.measurement.shear import Edge
from unspeckle.measurement.uncertainty import compute_correlation
from unspeckle.unwrapping.levelling import Trend, build_tilt_terms, build_trend

_TOLERANCE = 1e-6  # of the normal equations' residual, relative to their right-hand side
_MAX_ITERATION_COUNT = 2000
_COARSE_CELL_COUNT = 900  # of the grid on which the errors' covariance is a dense matrix


class SurfaceIntegrator:
    """Integrates gradient fields over one connected part, around any holes."""

    def __init__(
        self,
        part: BoolArray,
        pixel_size: PixelSize,
        still_edge: Edge | None,
        zero_area: BoolArray,
    ) -> None:
        """Build the normal equations.

        Args:
            part: True on one connected region, of shape [rows, columns].
            pixel_size: A pixel's height and width in metres.
            still_edge: The edge to which the surface is fitted as zero, or None. "both" is the
                left and the right edge.
            zero_area: Without `still_edge`, the pixels of `part` whose mean height is zero.
        """
        self._part = part
        self._pixel_size = pixel_size
        self._still_edge = still_edge
        self._zero_area = zero_area
        self.trend = self._build_trend()
        indices = part.cumsum(dtype=np.int32).reshape(part.shape) - 1
        pixel_count = int(indices[-1, -1]) + 1
        # For x and for y: the matrix from the slopes to the right-hand side.
        self._divergences = []
        self._laplacian = sparse.csr_array((pixel_count, pixel_count))
        for axis in (1, 0):
            oriented_part = part.swapaxes(0, axis)
            is_pair = oriented_part[1:] & oriented_part[:-1]
            oriented_indices = indices.swapaxes(0, axis)
            first, second = (
                _build_selection(side[is_pair], pixel_count)
                for side in (oriented_indices[:-1], oriented_indices[1:])
            )
            difference = second - first
            self._divergences.append(difference.T @ (second + first) * (pixel_size[axis] / 2))
            self._laplacian += difference.T @ difference

    def integrate(self, gradient: Sequence[FloatArray] | FloatArray) -> FloatArray:
        """Return the surface of `gradient` before `trend` is subtracted, in metres.

        Args:
            gradient: The slopes along x and y, of shape [2, rows, columns].
        """
        right_side = sum(
            divergence @ slope[self._part]
            for divergence, slope in zip(self._divergences, gradient, strict=True)
        )
        solution, status = cg(
            self._laplacian,
            right_side,
            rtol=_TOLERANCE,
            maxiter=_MAX_ITERATION_COUNT,
            M=self._build_preconditioner(),
        )
        if status:
            raise InputError(
                f"the slopes cannot be integrated in {_MAX_ITERATION_COUNT} iterations, as the "
                "valid pixels are too fragmented; mask the areas where they are scattered"
            )
        surface = np.full(self._part.shape, np.nan, np.float32)
        surface[self._part] = solution
        return surface

    def compute_variance(
        self, sigma: FloatArray, direction: FloatArray, correlation_length: float
    ) -> FloatArray:
        """Return the variance of the surface after `trend` is subtracted, in m².

        It varies slowly, so the covariance is propagated exactly on a coarse grid.

        Args:
            sigma: The standard uncertainty of one measured slope, of shape [rows, columns].
            direction: The gradient (x, y) for a unit error of that slope.
            correlation_length: That of the slope's errors, in pixels.
        """
        cell_size = math.ceil(math.sqrt(self._part.size / _COARSE_CELL_COUNT))
        pixel_counts = _sum_cells(self._part, cell_size)
        cells = pixel_counts > 0
        cell_sigma = _sum_cells(np.where(self._part, sigma, 0), cell_size)[cells]
        cell_sigma /= pixel_counts[cells]
        height, width = self._pixel_size
        coarse = SurfaceIntegrator(
            cells,
            (height * cell_size, width * cell_size),
            self._still_edge,
            _sum_cells(self._zero_area, cell_size) > 0,
        )
        response = coarse._compute_response(direction) * cell_sigma
        # Errors that the grid cannot resolve are replaced by longer ones of the same noise density.
        resolved_length = max(correlation_length, 2 * cell_size)
        y, x = np.indices(cells.shape)
        correlations = compute_correlation(np.hypot(y, x) * cell_size / resolved_length)
        rows, columns = (abs(np.subtract.outer(index, index)) for index in np.nonzero(cells))
        variance = np.zeros(cells.shape)
        variance[cells] = ((response @ correlations[rows, columns]) * response).sum(1)
        variance *= (correlation_length / resolved_length) ** 2
        # Each octave of spatial frequency between the two lengths adds the same variance.
        rise = math.hypot(*(direction * (width, height))) * correlation_length * sigma
        unresolved = np.square(rise) * math.log(resolved_length / correlation_length) / (4 * np.pi)
        nearest = ndimage.distance_transform_edt(
            ~cells, return_distances=False, return_indices=True
        )
        enlarged = ndimage.zoom(
            variance[*nearest], cell_size, order=1, mode="nearest", grid_mode=True
        )
        enlarged = enlarged[: sigma.shape[0], : sigma.shape[1]]
        return np.asarray(np.where(self._part, enlarged + unresolved, np.nan), np.float32)

    def _compute_response(self, direction: FloatArray) -> FloatArray:
        """The dense matrix from a slope along `direction` at each pixel to the levelled surface."""
        x_weight, y_weight = direction
        right_side = (x_weight * self._divergences[0] + y_weight * self._divergences[1]).toarray()
        # The added constant makes the matrix definite, and only sets the mean height to zero.
        response = linalg.solve(self._laplacian.toarray() + 1e-3, right_side, assume_a="pos")
        coefficients = self.trend.weights @ response[self.trend.support[self._part]]
        return np.asarray(response - self.trend.basis[:, self._part].T @ coefficients)

    def _build_trend(self) -> Trend:
        if self._still_edge is None:
            return build_trend(self._zero_area, None, self._zero_area)
        edge = find_edge_pixels(self._part, self._still_edge)
        # One edge determines the offset and the slope along it; two determine a plane.
        axes = {"left": [0], "right": [0], "top": [1], "bottom": [1], "both": [0, 1]}
        return build_trend(edge, build_tilt_terms(edge.shape)[axes[self._still_edge]], edge)

    def _build_preconditioner(self) -> LinearOperator:
        """The solution on the whole rectangle, which the cosine transform gives directly."""
        shape = [fft.next_fast_len(count, real=True) for count in self._part.shape]
        y, x = (2 - 2 * np.cos(np.pi * np.arange(count) / count) for count in shape)
        eigenvalues = y[:, None] + x
        eigenvalues[0, 0] = np.inf
        padded = np.zeros(shape)
        window = np.s_[: self._part.shape[0], : self._part.shape[1]]

        def solve_rectangle(residual: FloatArray) -> FloatArray:
            padded[window][self._part] = residual
            return np.asarray(fft.idctn(fft.dctn(padded) / eigenvalues)[window][self._part])

        return LinearOperator(self._laplacian.shape, solve_rectangle, dtype=np.float64)


def find_edge_pixels(part: BoolArray, edge: Edge) -> BoolArray:
    """Return the first pixel of `part` in each row or column, as seen from `edge`."""
    if edge == "both":
        return find_edge_pixels(part, "left") | find_edge_pixels(part, "right")
    axis = 1 if edge in ("left", "right") else 0
    flipped_axes = axis if edge in ("right", "bottom") else ()
    counts = np.flip(np.flip(part, flipped_axes).cumsum(axis, np.int32), flipped_axes)
    return np.asarray(part & (counts == 1))


def _build_selection(indices: IntArray, pixel_count: int) -> sparse.csr_array:
    """The matrix that takes the elements `indices` of a vector of length `pixel_count`."""
    entries = (np.ones(len(indices)), indices, np.arange(len(indices) + 1))
    return sparse.csr_array(entries, (len(indices), pixel_count))


def _sum_cells(values: FloatArray | BoolArray, cell_size: int) -> FloatArray:
    sums = values.astype(np.float64)
    for axis, count in enumerate(values.shape):
        sums = np.add.reduceat(sums, np.arange(0, count, cell_size), axis)
    return sums
