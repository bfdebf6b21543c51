"""Numerical propagation of a field from the sensor back to the object.

The phase decreases along the light's path, so that motion towards the camera increases it.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import fft

from unspeckle.core.arrays import ComplexArray, FloatArray, Shape
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.core.phase import TWO_PI, check_size, to_phasor

type PropagationMethod = Literal["fresnel", "angular"]
type Propagator = FresnelPropagator | AngularSpectrumPropagator

MAX_DISTANCE = 100.0  # metres


def compute_critical_distance(shape: Shape, pitch: PixelSize, wavelength: float) -> float:
    """Return the distance in metres below which the chirp of the Fresnel transform aliases.

    Args:
        shape: The sensor, as (rows, columns).
        pitch: The height and width of a sensor pixel, in metres.
        wavelength: In metres.
    """
    return max(count * size**2 for count, size in zip(shape, pitch, strict=True)) / wavelength


@dataclass(frozen=True)
class FresnelPropagator:
    """The discrete Fresnel transform. Call it on a complex field, [rows, columns].

    Attributes:
        wavelength: In metres.
        pitch: The height and width of a sensor pixel, in metres.
        distance: From the sensor to the object, in metres.
        shape: The rows and columns of the result, to which the field is padded with zeros.
        reference_distance: From the sensor to the source of the reference wave, in metres.
        output_pitch: The pixel size of the result in metres, if not that of a plain FFT.
    """

    wavelength: float
    pitch: PixelSize
    distance: float
    shape: Shape
    reference_distance: float = math.inf
    output_pitch: PixelSize | None = None

    @property
    def pixel_size(self) -> PixelSize:
        """The height and width of a pixel of the result, in metres."""
        height, width = self.output_pitch or (
            self.wavelength * abs(self.distance) / (count * size)
            for count, size in zip(self.shape, self.pitch, strict=True)
        )
        return height, width

    def __call__(self, field: ComplexArray) -> ComplexArray:
        curvature = np.pi / (self.wavelength * self.distance)
        sensor_curvature = curvature - np.pi / (self.wavelength * self.reference_distance)
        for axis in (0, 1):
            input_count = field.shape[axis]
            output_count = self.shape[axis]
            sensor_index = np.arange(input_count) - input_count // 2
            output_index = np.arange(output_count) - output_count // 2
            # Radians for each unit of the product of the two indices.
            rate = 2 * curvature * self.pitch[axis] * self.pixel_size[axis]
            # The linear terms put the optical axis at the centre of both planes.
            input_phase = sensor_curvature * (sensor_index * self.pitch[axis]) ** 2
            input_phase += rate * sensor_index * (output_count // 2)
            output_phase = curvature * (output_index * self.pixel_size[axis]) ** 2
            output_phase += rate * (input_count // 2) * np.arange(output_count)
            output_phase -= np.sign(self.distance) * np.pi / 4
            field = field * np.expand_dims(convert_to_phasor(input_phase), 1 - axis)
            field = self._transform(field, axis, rate)
            field *= np.expand_dims(convert_to_phasor(output_phase), 1 - axis)
        return field

    def _transform(self, field: ComplexArray, axis: int, rate: float) -> ComplexArray:
        if self.output_pitch is None:
            transform = fft.fft if rate > 0 else fft.ifft
            return np.asarray(transform(field, self.shape[axis], axis, "ortho", True, workers=-1))
        from scipy import signal

        result = signal.czt(field, self.shape[axis], np.exp(-1j * rate), axis=axis)
        return np.asarray(result * math.sqrt(abs(rate) / TWO_PI), np.complex64)


@dataclass(frozen=True)
class AngularSpectrumPropagator:
    """Propagation by plane-wave decomposition. Call it on a complex field, [rows, columns].

    Attributes:
        wavelength: In metres.
        pitch: The height and width of a sensor pixel, in metres.
        distance: In metres. With a spherical reference, the equivalent one for a plane wave.
        margin: The rows and columns of zero padding. Light that travels further wraps around.
        scale: The lateral scale of the object relative to the sensor; negative if inverted.
    """

    wavelength: float
    pitch: PixelSize
    distance: float
    margin: tuple[int, int] = (0, 0)
    scale: float = 1.0

    @property
    def pixel_size(self) -> PixelSize:
        """The height and width of a pixel of the result, in metres."""
        return self.pitch[0] * abs(self.scale), self.pitch[1] * abs(self.scale)

    def __call__(self, field: ComplexArray) -> ComplexArray:
        shape = tuple(
            fft.next_fast_len(count + margin)
            for count, margin in zip(field.shape, self.margin, strict=True)
        )
        spectrum = fft.fft2(field, shape, workers=-1)
        spectrum *= self.build_transfer_function(shape)
        padded: ComplexArray = fft.ifft2(spectrum, overwrite_x=True, workers=-1)
        result = padded[: field.shape[0], : field.shape[1]]
        return result if self.scale > 0 else result[::-1, ::-1]

    def build_transfer_function(self, shape: Shape) -> ComplexArray:
        """Return the transfer function on an FFT grid of `shape`; 0 for evanescent waves."""
        y_sine, x_sine = (
            self.wavelength * fft.fftfreq(count, size)
            for count, size in zip(shape, self.pitch, strict=True)
        )
        sine_squared = y_sine[:, None] ** 2 + x_sine**2
        # This is 1 - cos, without cancellation at small angles.
        versine = sine_squared / (1 + np.sqrt(np.maximum(1 - sine_squared, 0)))
        phase = versine * (-TWO_PI * self.distance / self.wavelength)
        return np.asarray(convert_to_phasor(phase) * (sine_squared < 1))


def convert_to_phasor(phase: FloatArray) -> ComplexArray:
    """Return exp(i·`phase`) as complex64, for float64 radians of any magnitude and shape."""
    return to_phasor((phase % TWO_PI).astype(np.float32))


def build_propagator(
    sensor_shape: Shape,
    bandwidth: tuple[float, float],
    *,
    wavelength: float,
    pitch: PixelSize,
    distance: float,
    reference_distance: float = math.inf,
    method: PropagationMethod | None = None,
    shape: Shape | int | None = None,
) -> Propagator:
    """Build the propagator that `method` names, or else the one that does not alias.

    Args:
        sensor_shape: The field's rows and columns.
        bandwidth: The highest frequencies of the field along y and x, in cycles per pixel.
        wavelength: In metres.
        pitch: The height and width of a sensor pixel, in metres.
        distance: From the sensor to the object, in metres.
        reference_distance: From the sensor to the source of the reference wave, in metres.
        method: "fresnel", "angular", or None to choose.
        shape: The rows and columns to which the Fresnel transform pads the field.
    """
    if method not in (None, "fresnel", "angular"):
        raise InputError(f"propagation must be 'fresnel' or 'angular', got {method!r}")
    # A spherical reference acts as a lens: the object appears at distance / scale.
    scale = 1 - distance / reference_distance
    equivalent_distance = distance / scale if scale else math.inf
    critical_distance = compute_critical_distance(sensor_shape, pitch, wavelength)
    is_far = abs(equivalent_distance) >= critical_distance
    if method == "fresnel" or (method is None and (shape is not None or is_far)):
        if not is_far:
            raise InputError(
                f"a distance of {distance:g} m aliases in the Fresnel transform, which needs "
                f"{critical_distance * abs(scale):.3g} m or more with this sensor; use the angular "
                "spectrum, with no shape"
            )
        padded_shape = _validate_padded_shape(shape, sensor_shape)
        return FresnelPropagator(wavelength, pitch, distance, padded_shape, reference_distance)
    if shape is not None:
        raise InputError("the angular spectrum keeps the sensor's grid; omit the shape")
    spread = wavelength * abs(equivalent_distance) * np.array(bandwidth) / np.square(pitch)
    if spread.max() > max(sensor_shape):
        raise InputError(
            f"a distance of {distance:g} m aliases in the angular spectrum, where the light would "
            f"spread by {spread.max():.0f} pixels; use the Fresnel transform"
        )
    margin = (int(spread[0]) + 1, int(spread[1]) + 1)
    return AngularSpectrumPropagator(wavelength, pitch, equivalent_distance, margin, scale)


def _validate_padded_shape(shape: Shape | int | None, sensor_shape: Shape) -> Shape:
    if shape is None:
        return sensor_shape
    padded_shape = tuple(np.broadcast_to(shape, 2).tolist())
    if not all(
        isinstance(count, int) and count >= min_count
        for count, min_count in zip(padded_shape, sensor_shape, strict=True)
    ):
        raise InputError(
            f"shape must be whole numbers from the sensor's {sensor_shape}, got {padded_shape}"
        )
    check_size(padded_shape, "the padded field")
    return padded_shape
