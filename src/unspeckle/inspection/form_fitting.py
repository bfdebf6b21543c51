"""Fitting one closed-form deflection to the phase round a defect. Lengths are cells."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage, optimize

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.inspection.deflections import (
    Ellipse,
    Profile,
    compute_blister,
    compute_crack,
    compute_dent,
    compute_plateau,
    compute_rectangle,
    create_ellipse_footprint,
)
from unspeckle.inspection.footprints import Footprint
from unspeckle.inspection.matched_filters import GAUSSIAN_DIAMETER

_WINDOW_RADIUS = 1.6  # in half-axes
_WINDOW_MARGIN = 4
_MAX_SAMPLE_COUNT = 1800
_MIN_INSIDE_COUNT = 30
_MIN_TRACKED_FRACTION = 0.85
_TEST_WIDTH = 1.2  # samples; the σ with which the residual is smoothed for its test
_MAX_UNEXPLAINED_FRACTION = 0.012  # of the fitted form's energy, beyond what noise leaves
_MIN_FIT_SCORE = 5.5  # standard deviations of the noise
_PARAMETER_PENALTY = 8.0  # in noise variances, for a form with a free profile
_MIN_CRACK_ASPECT = 1.6
_MAX_LENGTH_RATIO = 3.0  # to the network's outline
_MAX_RELATIVE_SIGMA = 0.2
_CORRELATION_FACTOR = 2  # on the variance, as neighbouring cells share speckle grains
_DIFFERENCE_STEP = 4e-3  # in half-axes; float32 needs a large one


class _Form(NamedTuple):
    profile: Profile
    start: float
    bounds: tuple[float, float] | None  # None fixes the parameter


_BLISTER = _Form(compute_blister, 1.0, None)
_DENT = _Form(compute_dent, GAUSSIAN_DIAMETER / 2, None)
_FLAT_TOP = _Form(compute_blister, 0.5, (0.08, 1.0))
_PLATEAU = _Form(compute_plateau, 0.07, (0.01, 0.11))
_RECTANGLE = _Form(compute_rectangle, 0.6, (0.0, 1.0))
_CRACK = _Form(compute_crack, 0.7, (0.5, 1.0))


class _Window(NamedTuple):
    step: int  # cells between samples
    is_used: BoolArray  # the samples, on their grid
    points: FloatArray  # [samples, 2]
    background: FloatArray  # [samples, terms]; orthonormal cubics
    target: FloatArray  # [samples]; the phase less its cubic


class _Fit(NamedTuple):
    ellipse: Ellipse
    relative_sigma: float  # of the length
    residual: FloatArray
    squareness: float  # of the outline; 0 is an ellipse
    form_sigma: float = 0.0  # the relative uncertainty of the length from the choice of the form

    @property
    def cost(self) -> float:
        return float(self.residual @ self.residual)


def fit_outline(
    start: Ellipse,
    values: FloatArray,
    is_available: BoolArray,
    shear: FloatArray,
    noise_level: float,
) -> Footprint | None:
    """Return the outline of the closed form near `start` that explains `values`, if one does.

    Args:
        start: The approximate outline.
        values: [rows, columns] of cells: the phase with its noise, in radians; NaN if invalid.
        is_available: [rows, columns], False in the cells that show other defects.
        shear: In cells, as (rows, columns). With zeros, the phase is taken for the deflection.
        noise_level: An upper bound on the σ of the noise and fine clutter in `values`.
    """
    ellipse = start
    # The window follows the fit.
    for _ in range(3):
        sampled = _sample_window(ellipse, values, is_available, shear)
        if sampled is None:
            return None
        window = sampled
        fit = _select_form(window, ellipse, shear)
        has_converged = abs(fit.ellipse.length / ellipse.length - 1) < 0.2
        ellipse = fit.ellipse
        if abs(math.log(ellipse.length / start.length)) > math.log(_MAX_LENGTH_RATIO):
            return None
        if has_converged:
            break
    if fit.relative_sigma > _MAX_RELATIVE_SIGMA or not _is_consistent(
        fit, window, shear, noise_level
    ):
        return None
    relative_sigma = math.hypot(fit.relative_sigma, fit.form_sigma)
    return create_ellipse_footprint(ellipse, relative_sigma, fit.squareness)


def _sample_window(
    ellipse: Ellipse, values: FloatArray, is_available: BoolArray, shear: FloatArray
) -> _Window | None:
    """Return the means of blocks of cells round both images of `ellipse`.

    None if too much of the images has no fringes.
    """
    half_axes = _WINDOW_RADIUS * np.exp(ellipse[2:4]) + _WINDOW_MARGIN
    window = ellipse._replace(
        log_half_length=math.log(half_axes[0]), log_half_width=math.log(half_axes[1])
    )
    step = math.ceil(math.sqrt(1.3 * math.pi * half_axes.prod() / _MAX_SAMPLE_COUNT))
    extent = half_axes.max() + abs(shear) / 2
    start = np.clip(ellipse[:2] - extent, 0, values.shape).astype(int)
    rows, columns = (np.clip(ellipse[:2] + extent + 1, 0, values.shape).astype(int) - start) // step
    crop = np.s_[start[0] : start[0] + rows * step, start[1] : start[1] + columns * step]
    means = values[crop].reshape(rows, step, columns, step).mean((1, 3))
    is_used = is_available[crop].reshape(rows, step, columns, step).all((1, 3))
    points = np.moveaxis(np.indices((rows, columns), float), 0, -1) * step + start + (step - 1) / 2
    is_inside = is_used & (ellipse.compute_phase(points, shear) != 0)
    if (
        is_inside.sum() < _MIN_INSIDE_COUNT
        or np.isfinite(means[is_inside]).mean() < _MIN_TRACKED_FRACTION
    ):
        return None
    is_used &= np.isfinite(means) & (window.compute_phase(points, shear) != 0)
    y, x = ((points[is_used] - ellipse[:2]) / ellipse.length).T
    background = np.linalg.qr(np.stack([y**i * x**j for i in range(4) for j in range(4 - i)], 1))[0]
    samples = means[is_used].astype(float)
    target = (samples - background @ (samples @ background)).astype(np.float32)
    return _Window(step, is_used, points[is_used], background.astype(np.float32), target)


def _select_form(window: _Window, start: Ellipse, shear: FloatArray) -> _Fit:
    """Return the fit of the blister, unless a form with a free profile is significantly better."""

    def select_better(simple: _Fit, rival: _Fit, factor: float = 1) -> _Fit:
        penalty = factor * _PARAMETER_PENALTY * rival.cost / len(rival.residual)
        return rival if rival.cost + penalty < simple.cost else simple

    fits = []

    def fit_form(form: _Form, ellipse: Ellipse) -> _Fit:
        fits.append(_fit_form(form, window, ellipse, shear))
        return fits[-1]

    blister = fit_form(_BLISTER, start)
    ellipse = blister.ellipse
    # A flat top or a crack is shorter than the blister that fits it best.
    best = select_better(blister, fit_form(_FLAT_TOP, ellipse.scale(0.85)))
    if best is not blister:
        best = select_better(best, fit_form(_PLATEAU, best.ellipse.scale(0.9)))
    else:
        best = select_better(blister, fit_form(_DENT, ellipse), 0.5)
    if ellipse.log_half_length - ellipse.log_half_width > math.log(_MIN_CRACK_ASPECT):
        crack = select_better(blister, fit_form(_CRACK, ellipse.scale(0.85)))
        best = min(best, crack, key=lambda fit: fit.cost)
    # The corners of a square decide its angle, which the blister leaves open.
    is_round = abs(ellipse.log_half_length - ellipse.log_half_width) < 0.2
    for turn in (0, math.pi / 4)[: 1 + is_round]:
        turned = ellipse._replace(angle=ellipse.angle + turn)
        rectangle = select_better(blister, fit_form(_RECTANGLE, turned), 2.5)
        best = min(best, rectangle, key=lambda fit: fit.cost)
    # A rival that fits k standard deviations worse has its length within k of them.
    variance = _CORRELATION_FACTOR * best.cost / len(best.residual) + 1e-12
    relative_sigma = max(
        abs(fit.ellipse.length / best.ellipse.length - 1)
        / math.sqrt(max(fit.cost - best.cost, 0) / variance + 1)
        for fit in fits
    )
    return best._replace(form_sigma=relative_sigma)


def _fit_form(form: _Form, window: _Window, start: Ellipse, shear: FloatArray) -> _Fit:
    """Fit by least squares, with the height and the background projected out."""
    ranges = np.array([start.length / 2, start.length / 2, 0.9, 0.9, 2])
    table = np.c_[start, start, ranges]
    if form.bounds:
        table = np.r_[table, [[form.start, np.mean(form.bounds), np.ptp(form.bounds) / 2]]]
    initial, middle, ranges = table.T
    sides = np.array([shear / 2, -shear / 2] if shear.any() else [shear])
    points = (window.points + sides[:, None]).astype(np.float32)

    @lru_cache(maxsize=1)
    def linearise(*angles: float) -> tuple[FloatArray, FloatArray]:
        """Return the residual and its Jacobian. The sine of `angles` keeps the bounds."""
        values = [*(middle + ranges * np.sin(angles)).tolist(), form.start]
        terms = _differentiate_form(form, Ellipse(*values[:5]), values[5], points)
        terms -= terms @ window.background @ window.background.T
        model = terms[0]
        norm = float(model @ model) + 1e-12
        height = float(model @ window.target) / norm
        jacobian = height * (np.outer(terms[1:] @ model / norm, model) - terms[1:])
        return window.target - height * model, jacobian

    # From a start at zero, `factor` is the length of the first step.
    origin = np.arcsin((initial - middle) / ranges)
    angles = (
        origin
        + optimize.leastsq(
            lambda x: linearise(*origin + x)[0],
            np.zeros(len(origin)),
            Dfun=lambda x: linearise(*origin + x)[1] * (ranges * np.cos(origin + x))[:, None],
            full_output=True,
            col_deriv=True,
            ftol=5e-4,
            maxfev=16,
            factor=0.4,
            diag=np.ones(len(ranges)),
        )[0]
    )
    residual, jacobian = (x.astype(float) for x in linearise(*angles))
    values = (middle + ranges * np.sin(angles)).tolist()
    ellipse = Ellipse(*values[:5])
    precision = jacobian @ jacobian.T / (_CORRELATION_FACTOR * np.mean(residual**2) + 1e-12)
    covariance = np.linalg.inv(precision + np.diag((ranges / 2) ** -2))
    index = 2 if ellipse.log_half_length > ellipse.log_half_width else 3
    relative_sigma = math.sqrt(abs(covariance[index, index]))
    return _Fit(ellipse, relative_sigma, residual, values[-1] * (form is _RECTANGLE))


def _differentiate_form(
    form: _Form, ellipse: Ellipse, parameter: float, points: FloatArray
) -> FloatArray:
    """Return the phase, and its derivatives by the fields of `ellipse` and by a free `parameter`.

    `points` is [images, samples, 2], and the result [1 + derivatives, samples].
    """
    along, transverse = ellipse.normalise_points(points)
    step = _DIFFERENCE_STEP
    value, ahead, beside = form.profile(
        np.stack([along, along + step, along]),
        np.stack([transverse, transverse, transverse + step]),
        parameter,
    )
    half_length = math.exp(ellipse.log_half_length)
    half_width = math.exp(ellipse.log_half_width)
    along_slope = (ahead - value) / (step * half_length)
    transverse_slope = (beside - value) / (step * half_width)
    sine = math.sin(ellipse.angle)
    cosine = math.cos(ellipse.angle)
    along *= half_length
    transverse *= half_width
    terms = [
        value,
        -sine * along_slope - cosine * transverse_slope,
        sine * transverse_slope - cosine * along_slope,
        -along * along_slope,
        -transverse * transverse_slope,
        transverse * along_slope - along * transverse_slope,
    ]
    if form.bounds:
        change = step * parameter + 1e-3
        changed = form.profile(along / half_length, transverse / half_width, parameter + change)
        terms.append((changed - value) / change)
    images = np.stack(terms, 1)
    return np.asarray(images[0] - images[1] if len(images) == 2 else images[0])


def _is_consistent(fit: _Fit, window: _Window, shear: FloatArray, noise_level: float) -> bool:
    """Return whether the smoothed residual is no more than the noise round the defect explains."""
    is_inside = fit.ellipse.compute_phase(window.points, shear) != 0
    if is_inside.mean() > 0.9:
        return False
    grid = np.zeros(window.is_used.shape)
    grid[window.is_used] = fit.residual
    squares = ndimage.gaussian_filter(grid, _TEST_WIDTH, mode="constant")[window.is_used] ** 2
    kernel_area = 4 * math.pi * _TEST_WIDTH**2
    noise_variance = (noise_level / window.step) ** 2 / kernel_area
    noise_variance = min(noise_variance, 2 * float(squares[~is_inside].mean()))
    count = len(squares)
    excess = squares.sum() - noise_variance * (count + 3 * math.sqrt(kernel_area * count))
    explained = window.target @ window.target - fit.cost
    is_present = explained > _MIN_FIT_SCORE**2 * kernel_area * noise_variance
    return bool(is_present and excess < _MAX_UNEXPLAINED_FRACTION * explained)
