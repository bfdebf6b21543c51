"""The slopes, curvatures and displacement of one or two shearograms, with their uncertainties."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.core.phase import TWO_PI
from unspeckle.measurement.shear import Edge, ShearLines
from unspeckle.measurement.strain import VectorGradient
from unspeckle.measurement.surface import SurfaceIntegrator, find_edge_pixels
from unspeckle.measurement.uncertainty import LevelledPhase, Quantity, combine_phases
from unspeckle.unwrapping.solving import label_regions


def measure_one_shear(
    phase: LevelledPhase,
    factor: FloatArray,
    shear: FloatArray,
    pixel_size: PixelSize | None,
    still_edge: Edge | None,
) -> tuple[list[LevelledPhase], dict[str, Quantity]]:
    """Compute "slope" and, from a still edge, "displacement".

    Args:
        phase: The shearogram.
        factor: Metres of displacement for one radian, of shape [rows, columns] or [1, 1].
        shear: (x, y) on the object, in metres.
        pixel_size: A pixel's height and width in metres; needed with `still_edge`.
        still_edge: The edge that did not move. Without a reference, it also sets the whole cycles
            of the phase, such that the slope there is nearest to zero.

    Returns:
        A list of the phase with those cycles, and the quantities by name.
    """
    slope_factor = factor / math.hypot(*shear)
    quantities = {}
    if still_edge and pixel_size:
        part = _find_part([phase])
        lines = ShearLines(part, shear, pixel_size, still_edge)
        if not phase.has_reference:
            phase = _subtract_cycles(phase, lines.compute_edge_value(phase.values))
        height, inversion_variance = lines.invert(slope_factor * phase.values)
        variance = lines.compute_variance(
            slope_factor * phase.source.integrated_sigma, phase.source.correlation_length
        )
        variance = phase.add_trend_variance(variance, lambda x: lines.integrate(slope_factor * x))
        quantities["displacement"] = Quantity(height, np.sqrt(variance + inversion_variance))
    return [phase], {"slope": combine_phases([phase], slope_factor[None]), **quantities}


def measure_two_shears(
    phases: list[LevelledPhase],
    factor: FloatArray,
    shears: Sequence[FloatArray],
    pixel_size: PixelSize | None,
    still_edge: Edge | None,
    reference_area: BoolArray | None,
) -> tuple[list[LevelledPhase], dict[str, Quantity]]:
    """Compute the slopes along x and y and, with a pixel size, the displacement and curvatures.

    Args:
        phases: The two shearograms of one view.
        factor: As for `measure_one_shear`.
        shears: For each phase, (x, y) on the object in metres.
        pixel_size: A pixel's height and width in metres.
        still_edge: As for `measure_one_shear`. "both" is the left and the right edge.
        reference_area: Without `still_edge`, where the displacement is zero on average. Default:
            the whole part.

    Returns:
        As for `measure_one_shear`.
    """
    slope_factors = np.linalg.inv(shears).astype(np.float32)[..., None, None] * factor
    quantities = {}
    if pixel_size:
        part = _find_part(phases)
        zero_area = part if reference_area is None else part & reference_area
        integrator = SurfaceIntegrator(part, pixel_size, still_edge, zero_area)
        surface = _ShearSurface(integrator, part, factor, shears, pixel_size)
        if still_edge and not phases[0].has_reference:
            if still_edge == "both":
                offsets = surface.compute_tilt_phases(phases)
            else:
                edge = find_edge_pixels(part, still_edge)
                offsets = [float(np.median(phase.values[edge])) for phase in phases]
            phases = list(map(_subtract_cycles, phases, offsets, strict=True))
        quantities["displacement"] = surface.compute_displacement(phases)
        quantities |= VectorGradient(phases, slope_factors, pixel_size).compute_tensor("curvature")
    slopes = {
        f"slope_{axis}": combine_phases(phases, axis_factors)
        for axis, axis_factors in zip("xy", slope_factors, strict=True)
    }
    return phases, slopes | quantities


class _ShearSurface:
    """The least-squares displacement, as a function of the phases of two shears."""

    def __init__(
        self,
        integrator: SurfaceIntegrator,
        part: BoolArray,
        factor: FloatArray,
        shears: Sequence[FloatArray],
        pixel_size: PixelSize,
    ) -> None:
        self._integrator = integrator
        self._part = part
        self._factor = factor
        self._shears = shears
        self._pixel_size = pixel_size
        self._lengths = [math.hypot(*shear) for shear in shears]
        # For each shear, the gradient (x, y) that a unit slope along it contributes.
        self._directions = (np.linalg.inv(shears) * self._lengths).T

    def compute_displacement(self, phases: Sequence[LevelledPhase]) -> Quantity:
        gradient = np.zeros((2, *self._part.shape))
        variance = np.zeros(self._part.shape, np.float32)
        for index, phase in enumerate(phases):
            slope_factor = self._factor / self._lengths[index]
            direction = self._directions[index]
            lines = ShearLines(self._part, self._shears[index], self._pixel_size, "both")
            slope, inversion_variance = lines.deconvolve(slope_factor * phase.values)
            gradient += direction[:, None, None] * slope
            noise_variance = self._integrator.compute_variance(
                slope_factor * phase.source.integrated_sigma,
                direction,
                phase.source.correlation_length,
            )
            variance += phase.add_trend_variance(noise_variance, partial(self._integrate, index))
            # As along one line, but the fit takes the mean of the two shears.
            variance += (inversion_variance + np.square(self._factor * phase.source.sigma / 2)) / 4
        height = self._integrator.trend.subtract(self._integrator.integrate(gradient))
        return Quantity(height, np.sqrt(variance))

    def compute_tilt_phases(self, phases: Sequence[LevelledPhase]) -> list[float]:
        """For each shear, the phase of the plane that fits the surface at both still edges."""
        gradient = self._compute_gradient(0, phases[0].values)
        gradient += self._compute_gradient(1, phases[1].values)
        trend = self._integrator.trend
        _, *rise_per_pixel = trend.transform @ trend.fit(self._integrator.integrate(gradient))
        plane_gradient = np.divide(rise_per_pixel, self._pixel_size)[::-1]
        return [float(plane_gradient @ shear / self._factor.mean()) for shear in self._shears]

    def _integrate(self, index: int, values: FloatArray) -> FloatArray:
        height = self._integrator.integrate(self._compute_gradient(index, values))
        return self._integrator.trend.subtract(height)

    def _compute_gradient(self, index: int, values: FloatArray) -> FloatArray:
        slope = self._factor / self._lengths[index] * values
        return np.asarray(self._directions[index][:, None, None] * slope)


def _find_part(phases: Sequence[LevelledPhase]) -> BoolArray:
    """The largest region whose whole cycles are known. Each unknown cycle would tilt its shape."""
    is_usable = np.logical_and.reduce([np.isfinite(phase.values) for phase in phases])
    for phase in phases:
        if phase.is_unreferenced is not None:
            is_usable &= ~phase.is_unreferenced
    if not is_usable.any():
        raise InputError("the two shearograms have no valid region in common")
    labels = label_regions(phases[0].values, mask=is_usable)
    return np.asarray(labels == np.bincount(labels.ravel())[1:].argmax() + 1)


def _subtract_cycles(phase: LevelledPhase, offset: float) -> LevelledPhase:
    """Subtract the whole number of cycles that is nearest to `offset` radians."""
    return replace(phase, values=phase.values - TWO_PI * round(offset / TWO_PI))
