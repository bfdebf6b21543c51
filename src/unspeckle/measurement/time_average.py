"""The amplitude of a harmonic vibration, from the Bessel fringes of a time average.

The time-averaged field is the still one times contrast · J0(depth), where the modulation depth is
the vibration amplitude in radians of phase. J0 has no inverse beyond its first lobe, so the squared
depth, which is smooth across nodal lines too, is fitted as a penalised cubic spline. The fit starts
in the first lobe and grows outwards, so that each pixel's lobe follows from continuity.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import interpolate, linalg, ndimage, sparse, special

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, Shape
from unspeckle.core.blocks import compute_block_means, interpolate_block_values
from unspeckle.core.exceptions import InputError

_MAX_CELLS_PER_SIDE = 192
_CELLS_PER_KNOT = 6
_GROWTH_STEP = 3  # cells
_FIRST_LOBE_RATIO = 0.55  # the other lobes of J0 stay below 0.41
_MIN_SIDE = 32  # pixels


class ModulationDepth(NamedTuple):
    """Float32 maps, [rows, columns].

    Attributes:
        depth: The amplitude of the phase modulation in radians; NaN where it is not measured.
        sigma: Its standard uncertainty in radians.
        ratio: The locally averaged, signed modulation of the vibrating state over the still one's.
    """

    depth: FloatArray
    sigma: FloatArray
    ratio: FloatArray


class _Cells(NamedTuple):
    ratio: FloatArray
    weight: FloatArray  # the reciprocal variance of the ratio; 0 is no data


def estimate_modulation_depth(
    still: ComplexArray, vibrating: ComplexArray, is_clipped: BoolArray | bool = False
) -> ModulationDepth:
    """Invert the Bessel fringes between two fields.

    Args:
        still: The complex field of the object at rest, [rows, columns]; 0 is no data.
        vibrating: Its field averaged over many cycles, at the same exposure, [rows, columns].
        is_clipped: True at saturated pixels, [rows, columns]. They are interpolated, not fitted.

    Raises:
        InputError: If no part of the object is nearly still, or no amplitude explains the fringes.
    """
    if min(still.shape) < _MIN_SIDE:
        raise InputError(f"a time average needs {_MIN_SIDE} rows and columns, got {still.shape}")
    cell_size = max(math.ceil(max(still.shape) / _MAX_CELLS_PER_SIDE), 2)
    cells = _compute_cells(np.where(is_clipped, 0, still), vibrating, cell_size)
    smooth_ratio = _smooth(cells.ratio, cells.weight, 1.5)
    is_first_lobe = (smooth_ratio > _FIRST_LOBE_RATIO) & (cells.weight > 0)
    is_first_lobe = ndimage.binary_opening(is_first_lobe, np.ones((2, 2)))
    if np.count_nonzero(is_first_lobe) < 30:
        raise InputError(
            "the vibrating state has no area with the modulation of the still one, so the Bessel "
            "fringes cannot be counted: a nodal line or a clamp must be in view, and the speckle "
            "must stay the same between the states"
        )
    fit = _SplineFit(cells)
    is_fitted = fit.grow(is_first_lobe)
    is_valid = is_fitted & fit.find_explained_cells(is_fitted)
    if np.count_nonzero(is_valid) < 0.5 * np.count_nonzero(is_fitted):
        raise InputError(
            "no smooth vibration amplitude explains the modulation of the second state; check that "
            "it is a time average, and that its Bessel fringes are over 10 pixels apart"
        )

    def enlarge(values: FloatArray) -> FloatArray:
        return interpolate_block_values(values, (cell_size, cell_size), still.shape)

    squared_depth = enlarge(fit.evaluate())
    squared_depth_sigma = enlarge(fit.compute_sigma(is_fitted))
    depth = np.sqrt(np.maximum(squared_depth, 0))
    # Half the longer side of the two-sigma interval, which remains finite on a nodal line.
    lower = np.sqrt(np.maximum(depth**2 - 2 * squared_depth_sigma, 0))
    upper = np.sqrt(depth**2 + 2 * squared_depth_sigma)
    sigma = np.maximum(depth - lower, upper - depth) / 2
    is_measured = (enlarge(is_valid.astype(np.float32)) > 0.5) & (still != 0) & (sigma < 0.5)
    maps = (np.where(is_measured, x, np.nan) for x in (depth, sigma))
    ratio = np.where(still != 0, enlarge(smooth_ratio), np.nan)
    return ModulationDepth(*(values.astype(np.float32) for values in (*maps, ratio)))


def _smooth[T: (FloatArray, ComplexArray)](values: T, weight: FloatArray, width: float) -> T:
    total = ndimage.gaussian_filter(values * weight, width)
    mean: T = total / (ndimage.gaussian_filter(weight, width) + 1e-30)
    return mean


def _compute_cells(still: ComplexArray, vibrating: ComplexArray, cell_size: int) -> _Cells:
    """Regress the vibrating field on the still one in each cell, and remove the phase drift."""
    scale = np.float32(1 / (abs(still).max() or 1))
    still = still * scale
    vibrating = vibrating * (still != 0) * scale
    cell_shape = (cell_size, cell_size)
    coverage = compute_block_means((still != 0).astype(np.float32), cell_shape)
    power = compute_block_means(abs(still) ** 2, cell_shape).astype(float)
    product = compute_block_means(vibrating * still.conj(), cell_shape).astype(complex)
    factor = _smooth(product / (power + 1e-30), power, 1.5)
    drift = _estimate_drift(factor, power)
    product *= drift.conj()
    factor *= drift.conj()
    if np.sum(power * factor.imag**2) > 0.5 * np.sum(power * factor.real**2):
        raise InputError(
            "the phase changes between the states by other amounts than 0 and π, so they differ by "
            "a static deformation or by noise, not by a time average; check input"
        )
    local_ratio = factor.real

    # Where J0 is smallest, the residual is the noise of the vibrating state alone.
    vibrating_power = compute_block_means(abs(vibrating) ** 2, cell_shape)
    residual = vibrating_power - 2 * local_ratio * product.real + local_ratio**2 * power
    is_whole = coverage > 0.7
    if not is_whole.any():
        raise InputError("the still state has no modulation")
    is_weak = is_whole & (abs(local_ratio) <= np.quantile(abs(local_ratio[is_whole]), 0.25))
    noise_power = np.mean((residual / (1 + local_ratio**2))[is_weak]) + 1e-6 * power.mean()
    # Noise adds to the power of the still field, and would shrink the ratio.
    signal_fraction = 1 - noise_power * coverage / (ndimage.gaussian_filter(power, 4) + 1e-30)
    has_signal = (coverage > 0.3) & (signal_fraction > 0.35) & (power > 0)
    signal_power = np.where(has_signal, power * signal_fraction, 1)
    ratio = product.real / signal_power
    variance = noise_power * (1 + local_ratio**2) / (2 * cell_size**2 * signal_power)
    # The floor is the variation of J0 within a cell, which speckle samples unevenly.
    variance += sum(gradient**2 for gradient in np.gradient(local_ratio)) / 24 + 1e-6
    return _Cells(ratio * has_signal, has_signal / variance)


def _estimate_drift(factor: ComplexArray, weight: FloatArray) -> ComplexArray:
    """Return the smooth phasor that makes `factor` real, and its largest values positive."""
    doubled = np.angle(_smooth(factor**2, weight, max(factor.shape) / 10))
    middle = len(doubled) // 2
    unwrapped = np.unwrap(doubled, axis=0)
    unwrapped += np.unwrap(doubled[middle]) - unwrapped[middle]
    drift: ComplexArray = np.exp(0.5j * unwrapped)
    return drift if np.sum(weight * (factor * drift.conj()).real ** 5) > 0 else -drift


def _evaluate_bessel(squared_depth: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return J0(√u) and its derivative by u, continued linearly to negative u."""
    depth = np.sqrt(np.maximum(squared_depth, 1e-12))
    return special.j0(depth) - np.minimum(squared_depth, 0) / 4, -special.j1(depth) / (2 * depth)


def _build_spline_basis(cell_count: int) -> sparse.csr_array:
    interval_count = math.ceil(cell_count / _CELLS_PER_KNOT)
    knots = np.arange(-3, interval_count + 4) * cell_count / interval_count
    return interpolate.BSpline.design_matrix(np.arange(cell_count) + 0.5, knots, 3)


def _build_penalty(shape: Shape) -> FloatArray:
    """Return the sum of the squared third differences, which leaves quadratics free."""
    y_differences, x_differences = (
        [np.diff(np.eye(count), order, axis=0) for order in range(4)] for count in shape
    )
    penalty = sum(
        math.comb(3, order) * np.kron(y.T @ y, x.T @ x)
        for order, (y, x) in enumerate(zip(y_differences, x_differences[::-1], strict=True))
    )
    return np.asarray(penalty)


class _SplineFit:
    """Gauss-Newton fit of contrast · J0(√spline) to the cells, with the last parameter contrast."""

    def __init__(self, cells: _Cells) -> None:
        self._cells = cells
        self._bases = [_build_spline_basis(count) for count in cells.ratio.shape]
        self._basis = sparse.kron(*self._bases, format="csr")
        self._shape = tuple(basis.shape[1] for basis in self._bases)
        self._penalty = np.pad(_build_penalty(self._shape), (0, 1))
        self._penalty_weight = 1.0
        self._noise_scale = 1.0  # the variance of averages of cells, over what the weights imply
        # With a node in view, the highest ratio is the contrast. Otherwise it can be no lower.
        peak = np.quantile(_smooth(cells.ratio, cells.weight, 1)[cells.weight > 0], 0.998)
        self._has_node = peak > 0.9
        self._contrast_prior = (float(peak), 0.01) if self._has_node else (1.0, 0.1)
        self._parameters = np.append(np.zeros(self._basis.shape[1]), self._contrast_prior[0])

    def evaluate(self) -> FloatArray:
        """Return the squared depth in each cell."""
        return np.asarray(self._basis @ self._parameters[:-1]).reshape(self._cells.ratio.shape)

    def grow(self, is_active: BoolArray) -> BoolArray:
        """Fit the cells of `is_active`, then all that connect to them. Return the fitted cells."""
        has_data = ndimage.binary_closing(np.pad(self._cells.weight > 0, 1, "edge"))[1:-1, 1:-1]
        for _ in range(4):
            self._iterate(is_active)
        while True:
            grown = ndimage.binary_dilation(is_active, iterations=_GROWTH_STEP, mask=has_data)
            if np.array_equal(grown, is_active):
                break
            is_active = grown
            for _ in range(2):
                self._iterate(is_active)
        for _ in range(6):
            self._update_hyperparameters(is_active)
            self._iterate(is_active)
        return is_active

    def find_explained_cells(self, is_active: BoolArray) -> BoolArray:
        """Return where the local mean of the residual is small against the noise or the lobe."""
        weight = self._cells.weight * is_active
        residual = _smooth(self._compute_residual(), weight, 1.5)
        noise = 1 / np.sqrt(4 * np.pi * 1.5**2 * ndimage.gaussian_filter(weight, 1.5) + 1e-30)
        lobe_height = np.sqrt(2 / (np.pi * np.sqrt(np.maximum(self.evaluate(), 0.4))))
        limit = np.hypot(0.3 * lobe_height, 3 * math.sqrt(self._noise_scale) * noise)
        is_wrong = _smooth((residual / limit) ** 2, weight, 3) > 1
        return np.asarray(~ndimage.binary_dilation(is_wrong, iterations=_CELLS_PER_KNOT))

    def compute_sigma(self, is_active: BoolArray) -> FloatArray:
        """Return the posterior standard deviation of the squared depth in each cell."""
        covariance = linalg.inv(self._linearise(is_active)[0] + self._build_prior())[:-1, :-1]
        y_basis, x_basis = (basis.toarray() for basis in self._bases)
        tensor = covariance.reshape(*self._shape, *self._shape)
        by_row = np.einsum("yi,yk,ijkl->yjl", y_basis, y_basis, tensor, optimize=True)
        variance = np.einsum("xj,xl,yjl->yx", x_basis, x_basis, by_row, optimize=True)
        # The squared depth at a node shows the error of the contrast, as from a nonlinear camera.
        # It affects the first lobe only, since the zeros of J0 fix the others.
        node_error = self._get_node_level(is_active) * self._has_node
        model_error = math.hypot(node_error / 2, 0.015) * np.exp(-abs(self.evaluate()) / 8)
        return np.asarray(np.sqrt(np.maximum(variance, 0) + model_error**2))

    def _get_node_level(self, is_active: BoolArray) -> float:
        return float(np.quantile(self.evaluate()[is_active], 0.01))

    def _compute_residual(self) -> FloatArray:
        bessel = _evaluate_bessel(self.evaluate())[0]
        return self._cells.ratio - float(self._parameters[-1]) * bessel

    def _build_prior(self) -> FloatArray:
        prior = self._penalty_weight * self._penalty + 1e-9 * np.eye(len(self._penalty))
        prior[-1, -1] = self._contrast_prior[1] ** -2
        return prior

    def _linearise(self, is_active: BoolArray) -> tuple[FloatArray, FloatArray]:
        """Return the information matrix of the data, and the gradient of their log-likelihood."""
        indices = np.flatnonzero(is_active)
        bessel, derivative = _evaluate_bessel(self.evaluate().ravel()[indices])
        root_weight = np.sqrt(self._cells.weight.ravel()[indices] / self._noise_scale)
        by_spline = (
            self._basis[indices] * (self._parameters[-1] * derivative * root_weight)[:, None]
        )
        jacobian = sparse.hstack([by_spline, (bessel * root_weight)[:, None]], format="csr")
        residual = self._compute_residual().ravel()[indices] * root_weight
        return (jacobian.T @ jacobian).toarray(), jacobian.T @ residual

    def _iterate(self, is_active: BoolArray) -> None:
        information, gradient = self._linearise(is_active)
        prior = self._build_prior()
        gradient -= prior @ self._parameters
        gradient[-1] += prior[-1, -1] * self._contrast_prior[0]
        self._parameters += linalg.cho_solve(linalg.cho_factor(information + prior), gradient)

    def _update_hyperparameters(self, is_active: BoolArray) -> None:
        """Estimate the noise from the residual, and the penalty by maximising the evidence."""
        if self._has_node:
            peak = self._parameters[-1] * (1 - self._get_node_level(is_active) / 4)
            self._contrast_prior = (peak, self._contrast_prior[1])
        weight = self._cells.weight * is_active
        information = self._linearise(is_active)[0]
        posterior = linalg.cho_factor(information + self._build_prior())
        degrees_of_freedom = np.trace(linalg.cho_solve(posterior, information))
        roughness = self._parameters @ self._penalty @ self._parameters
        self._penalty_weight = float(
            np.clip((degrees_of_freedom - 7) / (roughness + 1e-12), 1e-3, 1e6)
        )
        # Speckle correlates adjacent cells, so the noise is measured in blocks of them.
        block_shape = (_CELLS_PER_KNOT // 2,) * 2
        block_weight = compute_block_means(weight, block_shape)
        block_sums = compute_block_means(weight * self._compute_residual(), block_shape)
        chi_squared = np.prod(block_shape) * np.sum(block_sums**2 / (block_weight + 1e-30))
        residual_count = max(np.count_nonzero(block_weight) - degrees_of_freedom, 1)
        self._noise_scale = max(float(chi_squared / residual_count), 1e-3)
