"""Derivatives of a phase map, and the strains and curvatures that are linear in them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import ndimage, special

from unspeckle.core.arrays import FloatArray
from unspeckle.core.optics import PixelSize
from unspeckle.measurement.uncertainty import LevelledPhase, Quantity, compute_gradient_variances

# The standard deviation of the Gaussian over which a derivative is averaged, in pixels.
DERIVATIVE_SMOOTHING = 1.5
_MAX_ANGLE_SIGMA = 0.95 * np.pi / 4  # twice this covers 95% of all orientations
_ISOTROPIC_LOG_ODDS = 2.5  # where the measured principal values are equal


class VectorGradient:
    """The surface gradient of a vector field whose components are linear in some phase maps."""

    def __init__(
        self, phases: Sequence[LevelledPhase], factors: FloatArray, pixel_size: PixelSize
    ) -> None:
        """Differentiate the field.

        Args:
            phases: Phase maps with independent errors.
            factors: The field's x and y component for one radian of each phase, of shape
                [2, phases, rows, columns]. The last two axes may have length 1.
            pixel_size: A pixel's height and width in metres.
        """
        derivatives = [
            partial(differentiate_map, axis=axis, spacing=pixel_size[axis]) for axis in (1, 0)
        ]
        self._factors = factors
        field = (factors * np.array([phase.values for phase in phases])).sum(1)
        # [component, axis, rows, columns] and [phase, axis, rows, columns], with x before y.
        self._gradient = np.array([[derive(part) for derive in derivatives] for part in field])
        self._phase_variances = np.empty((len(phases), 2, *field.shape[1:]), np.float32)
        for phase, variances in zip(phases, self._phase_variances, strict=True):
            pixel_variances = compute_gradient_variances(phase.source, DERIVATIVE_SMOOTHING)
            for index, spacing in enumerate(pixel_size[::-1]):
                variances[index] = phase.add_trend_variance(
                    pixel_variances[index] / spacing**2,
                    derivatives[index],
                    is_offset_invariant=True,
                )

    def compute_tensor(self, prefix: str) -> dict[str, Quantity]:
        """Return the symmetric part of the gradient, named `prefix` and _xx, _yy or _xy."""
        return {
            f"{prefix}_xx": self.compute_normal_component(0.0),
            f"{prefix}_yy": self._contract(0, 1, 0),
            f"{prefix}_xy": self._contract(0, 0, 0.5),
        }

    def compute_normal_component(self, angle: float | FloatArray) -> Quantity:
        """Return the normal component along the direction `angle` radians from x towards y."""
        cosine = np.cos(angle, dtype=np.float32)
        sine = np.sin(angle, dtype=np.float32)
        return self._contract(cosine**2, sine**2, cosine * sine)

    def compute_principal_components(self) -> tuple[Quantity, Quantity, Quantity]:
        """Return the larger and smaller principal value, and the angle from x to the larger."""
        (xx, xy), (yx, yy) = self._gradient
        angle = np.arctan2(xy + yx, xx - yy) / 2
        larger = self.compute_normal_component(angle)
        smaller = self.compute_normal_component(angle + np.pi / 2)
        product = np.sin(2 * angle) / 2
        principal_shear = self._contract(-product, product, np.cos(2 * angle) / 2)
        angle_sigma = _compute_angle_sigma(larger.values - smaller.values, principal_shear.sigma)
        return larger, smaller, Quantity(angle, angle_sigma)

    def _contract(
        self, xx: float | FloatArray, yy: float | FloatArray, xy: float | FloatArray
    ) -> Quantity:
        """The sum of the gradient's elements, weighted by the symmetric tensor of the arguments."""
        values = np.zeros_like(self._gradient[0, 0])
        variance = np.zeros_like(values)
        for axis, (x_weight, y_weight) in enumerate(((xx, xy), (xy, yy))):
            values += x_weight * self._gradient[0, axis] + y_weight * self._gradient[1, axis]
            phase_weights = x_weight * self._factors[0] + y_weight * self._factors[1]
            variance += (np.square(phase_weights) * self._phase_variances[:, axis]).sum(0)
        return Quantity(values, np.where(np.isnan(values), np.nan, np.sqrt(variance)))


def _compute_angle_sigma(difference: FloatArray, shear_sigma: FloatArray) -> FloatArray:
    """Return the uncertainty of the principal angle, in radians.

    Args:
        difference: That of the principal values. Noise alone makes it positive, and then the axes
            may have any orientation; the result mixes that case in with its probability.
        shear_sigma: The uncertainty of the shear component in the principal axes.
    """
    squared_ratio = np.square(difference) / (4 * np.square(shear_sigma) + 1e-36) + 1e-6
    noise_probability = special.expit(_ISOTROPIC_LOG_ODDS - squared_ratio / 2)
    variance = (1 - noise_probability) / (
        4 * squared_ratio
    ) + noise_probability * _MAX_ANGLE_SIGMA**2
    return np.asarray(np.minimum(np.sqrt(variance), _MAX_ANGLE_SIGMA))


def differentiate_map(values: FloatArray, axis: int, spacing: float) -> FloatArray:
    """Return the smoothed derivative of a map. No difference spans a pixel without data.

    Args:
        values: Of shape [rows, columns]; NaN is no data.
        axis: 0 for the derivative along y, or 1 for that along x.
        spacing: The distance between pixels along `axis`.
    """
    differences = np.diff(values, axis=axis).swapaxes(0, axis)
    is_known = np.isfinite(differences)
    sums = np.zeros((2, *values.shape), np.float32)
    for target, source in zip(sums, (np.where(is_known, differences, 0), is_known), strict=True):
        target.swapaxes(0, axis)[1:] += source
        target.swapaxes(0, axis)[:-1] += source
    total, weight = ndimage.gaussian_filter(
        sums, DERIVATIVE_SMOOTHING, mode="constant", truncate=3, axes=(1, 2)
    )
    has_result = np.isfinite(values) & (weight > 0)
    return np.asarray(
        np.divide(total, weight * spacing, out=np.full_like(total, np.nan), where=has_result)
    )
