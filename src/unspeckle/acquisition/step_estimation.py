"""The linear model of phase stepping, and the estimation of unknown steps from the frames."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from unspeckle.acquisition.frames import Frames
from unspeckle.core.arrays import ComplexArray, FloatArray, IntArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import TWO_PI, wrap_phase

_SAMPLE_COUNT = 20_000
_MIN_SAMPLE_COUNT = 100  # for any statistical test


class StepCalibration(NamedTuple):
    """The parameters of one stack of frames.

    Attributes:
        steps: Radians, [frames].
        gains: Dimensionless, with a geometric mean of 1, [frames].
        alternatives: If the frames leave the parameters uncertain, the calibrations that differ by
            one standard deviation along each independent direction.
    """

    steps: FloatArray
    gains: FloatArray
    alternatives: tuple[StepCalibration, ...] = ()

    def apply_corrections(self, corrections: FloatArray) -> StepCalibration:
        """Add `corrections` to the steps and then to the log gains of all frames but the first."""
        step_corrections, log_gains = np.insert(corrections.reshape(2, -1), 0, 0, axis=1)
        gains = self.gains * np.exp(log_gains - log_gains.mean())
        return StepCalibration(self.steps + step_corrections, gains)

    def apply_posterior(self, corrections: FloatArray, covariance: FloatArray) -> StepCalibration:
        """Apply `corrections`, and describe their `covariance` by `alternatives`."""
        variances, axes = np.linalg.eigh(covariance)
        deviations = (axes * np.sqrt(np.maximum(variances, 0))).T
        alternatives = tuple(self.apply_corrections(corrections + x) for x in deviations)
        return self.apply_corrections(corrections)._replace(alternatives=alternatives)


def build_design_matrix(steps: FloatArray) -> FloatArray:
    """Return the [frames, 3] matrix from A, B cos(phase) and B sin(phase) to the frames.

    Args:
        steps: The step of each frame in radians, [frames].
    """
    return np.stack([np.ones_like(steps), np.cos(steps), -np.sin(steps)], 1)


def compute_demodulation_weights(steps: FloatArray) -> ComplexArray:
    """Return the [frames] least-squares weights that sum the frames to B·exp(i·phase).

    Args:
        steps: The step of each frame in radians, [frames].
    """
    _, real, imaginary = np.linalg.pinv(build_design_matrix(steps))
    return np.asarray(real + 1j * imaginary)


def sample_modulation(frames: Frames) -> FloatArray:
    """Sample the pixels that vary between `frames`, [frames, rows, columns].

    Returns:
        Each pixel minus its mean, relative to the largest intensity, [frames, pixels].
    """
    pixels = frames.reshape(len(frames), -1).take(_draw_pixel_indices(frames[0].size), 1)
    is_usable = np.isfinite(pixels).all(0) & (pixels != pixels[0]).any(0)
    modulation = pixels.compress(is_usable, 1).astype(float)
    scale = max(modulation.max(initial=0), -modulation.min(initial=0)) or 1
    modulation -= modulation.mean(0)
    modulation /= scale
    return modulation


@lru_cache(maxsize=4)
def _draw_pixel_indices(pixel_count: int) -> IntArray:
    """A regular grid could alias with the fringes."""
    indices = np.sort(np.random.default_rng(0).integers(pixel_count, size=_SAMPLE_COUNT))
    return indices[np.diff(indices, prepend=-1) > 0]


def check_has_steps(frames: Frames, samples: FloatArray) -> None:
    """Raise `InputError` if the frames differ by no more than camera noise.

    Args:
        frames: Intensities, [frames, rows, columns].
        samples: The result of `sample_modulation` for them.
    """
    if samples.shape[1] < _MIN_SAMPLE_COUNT:
        is_static = not np.any(np.isfinite(frames).all(0) & (frames != frames[0]).any(0))
    else:
        # Steps confine the samples to a plane; noise is isotropic.
        eigenvalues = np.linalg.eigvalsh(samples @ samples.T)[1:]
        max_noise_ratio = 1.15 + 6 * (len(frames) / samples.shape[1]) ** 0.5
        is_isotropic = eigenvalues[-1] < max_noise_ratio * eigenvalues[0]
        is_static = is_isotropic and (len(frames) > 3 or _differ_by_white_noise(frames))
    if is_static:
        raise InputError(
            "the frames show no phase step: they differ by no more than noise; "
            "check that the phase shifter moved, and that the files are different frames"
        )


def _differ_by_white_noise(frames: Frames) -> bool:
    """Return whether the modulation is both weak and uncorrelated between adjacent pixels."""
    rows = frames[:, :: max(frames.shape[1] // 64, 1)].astype(float)
    rows = rows[..., np.isfinite(rows).all((0, 1))]
    modulation = rows - rows.mean(0)
    power = np.sum(modulation**2)
    covariance = np.sum(modulation[..., 1:] * modulation[..., :-1])
    return bool(power < 0.15**2 * np.sum(rows**2) and abs(covariance) < 0.05 * power)


def estimate_steps(samples: FloatArray) -> FloatArray | None:
    """Estimate increasing steps, starting at 0.

    Five frames or more determine the steps. Three or four leave the field free to be stretched
    along one axis, so the modulation is also required to be independent of the phase.

    Args:
        samples: The result of `sample_modulation`, [frames, pixels].

    Returns:
        Radians, [frames]; or None if the phase varies too little between the pixels.
    """
    from scipy import optimize

    eigenvalues, eigenvectors = np.linalg.eigh(samples @ samples.T)
    noise_power = max(eigenvalues[1:-2].mean(), 0) if len(samples) > 3 else 0.0
    min_eigenvalue = max(1e-3 * eigenvalues[-1], 1.1 * noise_power)
    if samples.shape[1] < _MIN_SAMPLE_COUNT or eigenvalues[-2] < min_eigenvalue:
        return None
    # If the phase is uniformly distributed, the frames lie on a circle, each at its step.
    plane = eigenvectors[:, -2:]
    points = plane * np.sqrt(eigenvalues[-2:] - noise_power)
    circle = np.linalg.lstsq(np.c_[2 * points, np.ones(len(points))], (points**2).sum(1))[0]
    initial_steps = np.angle((points - circle[:2]) @ [1, 1j])
    tolerance = 0.1 * np.sqrt(noise_power / eigenvalues[-2]) + 1e-4

    def compute_residuals(later_steps: FloatArray) -> FloatArray:
        steps = np.r_[0, later_steps]
        design = build_design_matrix(steps)
        out_of_plane = plane - design @ np.linalg.lstsq(design, plane)[0]
        field = compute_demodulation_weights(steps) @ samples
        amplitude = abs(field)
        second_harmonic = (field / (amplitude + 1e-12)) ** 2
        basis = np.stack([np.ones_like(amplitude), second_harmonic.real, second_harmonic.imag])
        # The square root limits the influence of bright pixels, which may be clipped.
        mean, *ellipticity = np.linalg.lstsq(basis @ basis.T, basis @ amplitude**0.5)[0]
        return np.append(out_of_plane / tolerance, np.divide(ellipticity, 0.01 * mean))

    start = wrap_phase(initial_steps[1:] - initial_steps[0])
    solution = optimize.least_squares(compute_residuals, start, max_nfev=40)
    increments = wrap_phase(np.diff(np.r_[0, solution.x]))
    direction = np.sign(np.sin(increments).sum()) or 1
    return np.append(0.0, np.cumsum((direction * increments + 0.5) % TWO_PI - 0.5))
