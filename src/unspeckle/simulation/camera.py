"""The detector, and the smoothing that some instruments apply before they save a map."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import ComplexArray, FloatArray
from unspeckle.core.phase import to_phasor
from unspeckle.simulation.sampling import sample_complex_noise


@dataclass(frozen=True)
class Camera:
    """An image sensor.

    Attributes:
        exposure: The grey levels that unit intensity gives.
        noise: The RMS of the additive noise, in grey levels.
        full_scale: The grey level at which the sensor saturates.
    """

    exposure: float = 30.0
    noise: float = 2.0
    full_scale: int = 255

    def expose_frame(self, intensity: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Expose one frame: noise, rounding to whole grey levels, and saturation."""
        noise = rng.standard_normal(intensity.shape, dtype=np.float32)
        return np.clip(np.rint(self.exposure * intensity + self.noise * noise), 0, self.full_scale)

    def record_stepped_field(
        self, field: ComplexArray, reference: ComplexArray | float, rng: np.random.Generator
    ) -> ComplexArray:
        """Return `field` times the conjugate `reference`, from four frames 90° apart."""
        mean = abs(field) ** 2 + np.abs(reference) ** 2
        cross = 2 * field * np.conj(reference)
        a, b, c, d = (
            self.expose_frame(mean + term, rng)
            for term in (cross.real, -cross.imag, -cross.real, cross.imag)
        )
        return np.asarray((a - c) + 1j * (d - b), np.complex64) / (4 * self.exposure)

    def record_hologram_field(self, field: ComplexArray, rng: np.random.Generator) -> ComplexArray:
        """Return `field` from a hologram, whose reconstruction makes sensor noise Gaussian."""
        return field + sample_complex_noise(field.shape, rng) * (self.noise / self.exposure)


def apply_instrument_filter(field: ComplexArray, width: float, passes: int = 1) -> ComplexArray:
    """Blur the sine and cosine, by a Gaussian of `width` pixels spread over several passes."""
    for _ in range(passes):
        field = ndimage.gaussian_filter(to_phasor(np.angle(field)), width / passes**0.5, truncate=3)
    return field


def quantise_phase(phase: FloatArray, levels: int) -> FloatArray:
    """Round to the `levels` grey levels a fringe that an image file holds."""
    step = 2 * np.pi / levels
    rounded: FloatArray = np.rint(phase / step) * step
    return rounded
