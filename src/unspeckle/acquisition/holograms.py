"""Reconstruction of off-axis holograms, and propagation of complex fields, to the object."""

import copy
import dataclasses
import math
from typing import Literal, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.acquisition.demodulation import (
    ROLL_OFF,
    compute_band_area,
    demodulate_hologram,
    estimate_halo_density,
    estimate_noise_density,
)
from unspeckle.acquisition.focus import Autofocus
from unspeckle.acquisition.frames import validate_frames
from unspeckle.acquisition.illumination import find_lit_pixels
from unspeckle.acquisition.mosaic import equalize_mosaics
from unspeckle.acquisition.propagation import (
    MAX_DISTANCE,
    FresnelPropagator,
    PropagationMethod,
    Propagator,
    build_propagator,
)
from unspeckle.acquisition.sideband import (
    MIN_HOLOGRAM_SIDE,
    Sideband,
    compute_default_radius,
    find_sideband,
    get_max_radius_factor,
)
from unspeckle.acquisition.states import convert_to_field
from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, NumericArray, Shape
from unspeckle.core.exceptions import AmbiguousInputError, InputError
from unspeckle.core.optics import PixelSize, validate_pixel_size, validate_wavelength
from unspeckle.core.phase import to_phasor

_MIN_RADIUS = 0.002  # cycles per pixel
# Far from the sensor the band is the field of view, so it gets a margin around the object.
_FIELD_OF_VIEW_FACTOR = 1.35
# Ghosts and scattered light, as a fraction of the object's median power.
_STRAY_FRACTION = 0.015


class ReconstructionOptions(TypedDict, total=False):
    """The keyword arguments of `Reconstruction`."""

    sideband: Sideband | tuple[float, float] | None
    radius: float | None
    flip: bool
    reference: ArrayLike | None
    distance: float | Literal["auto"] | None
    reference_distance: float | None
    wavelength: float | None
    pixel_size: ArrayLike | None
    propagation: PropagationMethod | None
    shape: Shape | int | None


def reconstruct(holograms: ArrayLike, **options: Unpack[ReconstructionOptions]) -> ComplexArray:
    """Reconstruct one off-axis hologram or each of a stack, or propagate complex fields.

    Args:
        holograms: Intensities or complex fields, [rows, columns] or [holograms, rows, columns].
        **options: Those of `Reconstruction`, which also reports the parameters that it detects.

    Returns:
        The complex64 field of each. Without a distance it is on the sensor's grid.

    >>> y, x = np.mgrid[:128, :128]
    >>> field = reconstruct(100 + 40 * np.cos(1.2 * x + 0.9 * y))
    >>> round(float(abs(field[64, 64])))
    20
    """
    return Reconstruction(holograms, **options)(holograms)


class Reconstruction:
    """The parameters that reconstruct `holograms`. Call it on any holograms of the same set-up.

    Args:
        holograms: Intensities, [rows, columns] or [holograms, rows, columns]. Or complex fields on
            the sensor, as from phase stepping, which are only propagated.
        sideband: Its centre along y and x in cycles per pixel, or a `Sideband`. By default
            `find_sideband` detects it; if only its twin is sharp at `distance`, the twin is used.
            By the same rule, complex fields are conjugated.
        radius: The half-width of the band that is kept, in cycles per pixel.
        flip: Conjugate the result, which reverses the sign of the phase.
        reference: A hologram without the object, [rows, columns]. Its phase is subtracted.
        distance: From the sensor to the object in metres, or "auto" to find the focus.
        reference_distance: From the sensor to the point source of a spherical reference wave, in
            metres; negative if it converges. By default the reference is a plane wave.
        wavelength: In metres; required with a distance.
        pixel_size: The sensor's in metres, or as (height, width); required with a distance.
        propagation: "fresnel" or "angular". By default, the one that suits the distance.
        shape: The rows and columns to which the Fresnel transform pads the hologram.
        detected_sideband: The result of `find_sideband` for `holograms`, to avoid repeating it.

    Attributes:
        sideband: The `Sideband` on which the result is centred, or None for complex fields.
        passband: The band that is kept: the sideband, with a margin if it is propagated.
        distance: The distance that is used in metres, or None.
        distance_sigma: Its standard uncertainty in metres, if it was found by autofocus.
        pixel_size: The height and width of a pixel of the result in metres, if known.
        propagator: The propagation from the sensor to the object, or None.
        is_conjugated: Whether complex fields are conjugated before they are propagated.
    """

    def __init__(
        self,
        holograms: ArrayLike,
        *,
        sideband: Sideband | tuple[float, float] | None = None,
        radius: float | None = None,
        flip: bool = False,
        reference: ArrayLike | None = None,
        distance: float | Literal["auto"] | None = None,
        reference_distance: float | None = None,
        wavelength: float | None = None,
        pixel_size: ArrayLike | None = None,
        propagation: PropagationMethod | None = None,
        shape: Shape | int | None = None,
        detected_sideband: Sideband | None = None,
    ) -> None:
        self._is_complex = np.iscomplexobj(holograms)
        stack = self._convert_to_stack(holograms, "holograms")
        self._sensor_shape = stack.shape[1:]
        self._flip = flip
        self._reference = None if reference is None else self._validate(reference, "reference")[0]
        self._correction: ComplexArray | None = None
        self._noise_density: FloatArray | float = 0.0
        self.is_conjugated = False
        self.distance: float | None = None
        self.distance_sigma: float | None = None
        self.propagator: Propagator | None = None
        self.pixel_size = None if pixel_size is None else validate_pixel_size(pixel_size)
        self.sideband: Sideband | None = None
        if not self._is_complex:
            selected = (detected_sideband or find_sideband(stack)) if sideband is None else sideband
            self.sideband = _validate_sideband(selected, radius)
        elif sideband is not None or radius is not None:
            raise InputError("complex fields have no sideband; omit sideband and radius")
        self.passband = self.sideband
        if distance is None:
            if propagation or shape is not None or reference_distance is not None:
                raise InputError("propagation, shape and reference_distance need a distance")
            return

        wavelength = validate_wavelength(wavelength)
        pitch = validate_pixel_size(pixel_size)
        _validate_distances(distance, reference_distance)
        reference_distance = reference_distance or math.inf
        if self.sideband and sideband is None and radius is None:
            self.passband = _widen_sideband(self.sideband)
        self.distance = self._resolve_distance(
            stack[0], distance, reference_distance, wavelength, pitch, may_use_twin=sideband is None
        )
        self.propagator = build_propagator(
            self._sensor_shape,
            self.sideband.radius if self.sideband else self.bandwidth,
            wavelength=wavelength,
            pitch=pitch,
            distance=self.distance,
            reference_distance=reference_distance,
            method=propagation,
            shape=shape,
        )
        self.pixel_size = self.propagator.pixel_size

    def __call__(self, holograms: ArrayLike) -> ComplexArray:
        stack = self._validate(holograms, "holograms")
        first_field = self._reconstruct(stack[0])
        if np.ndim(holograms) == 2:
            return first_field
        fields = np.empty((len(stack), *first_field.shape), np.complex64)
        for index, hologram in enumerate(stack):
            fields[index] = self._reconstruct(hologram) if index else first_field
        return fields

    @property
    def bandwidth(self) -> tuple[float, float]:
        """The half-widths of the field's spectrum along y and x, in cycles per pixel."""
        return self.passband.radius if self.passband else (0.5, 0.5)

    def build_attributes(self) -> dict[str, float | list[float]]:
        """Return the sideband in cycles per pixel and the distance in metres, for a result."""
        attributes: dict[str, float | list[float]] = {}
        if self.sideband:
            attributes["sideband"] = list(self.sideband.centre)
            attributes["sideband_radius"] = list(self.sideband.radius)
        if self.distance is not None:
            attributes["distance"] = self.distance
        if self.distance_sigma is not None:
            attributes["distance_sigma"] = self.distance_sigma
        if self.is_conjugated:
            attributes["conjugated"] = 1
        return attributes

    def compute_sensor_field(self, hologram: NumericArray) -> ComplexArray:
        """Return the field of one `hologram`, [rows, columns], before it is propagated."""
        field = self._demodulate(hologram)
        if self._reference is None:
            return field
        if self._correction is None:
            self._correction = to_phasor(-np.angle(self._demodulate(self._reference)))
        return field * self._correction

    def build_autofocus(
        self, hologram: NumericArray, wavelength: float, pitch: PixelSize
    ) -> Autofocus:
        """Prepare the focus search.

        Args:
            hologram: One hologram, [rows, columns].
            wavelength: In metres.
            pitch: The height and width of a sensor pixel, in metres.
        """
        other = copy.copy(self)
        other.sideband = self.passband
        other._correction = None
        y_bandwidth, x_bandwidth = np.multiply(other.bandwidth, 1 + ROLL_OFF / 2).tolist()
        field = other.compute_sensor_field(hologram)
        return Autofocus(field, (y_bandwidth, x_bandwidth), wavelength, pitch)

    def measure_noise(self, holograms: ArrayLike) -> None:
        """Measure the background for `find_signal_pixels`, in one or two `holograms`."""
        if self.sideband:
            stack = self._validate(holograms, "holograms")
            self._noise_density = estimate_noise_density(np.real(stack))
            if isinstance(self.propagator, FresnelPropagator):
                # Each pixel of a Fresnel image is one frequency of the hologram.
                halo = estimate_halo_density(np.real(stack))
                offsets = np.sign(self.propagator.distance) * (
                    np.arange(len(halo)) / len(halo) - 0.5
                )
                rows, columns = (
                    np.rint((centre + offsets) * len(halo)).astype(int) % len(halo)
                    for centre in self.sideband.centre
                )
                noise = np.mean(self._noise_density)
                self._noise_density = np.maximum(halo[np.ix_(rows, columns)] - noise, noise)

    def find_signal_pixels(self, field: ComplexArray) -> BoolArray:
        """Return False where `field`, a reconstruction of [rows, columns], has no signal."""
        noise_density = self._noise_density
        if isinstance(self.propagator, FresnelPropagator):
            y_grain, x_grain = np.divide(field.shape, self._sensor_shape).tolist()
            # The transform is unitary, so it spreads white noise evenly over the padded image.
            noise_power = noise_density / (y_grain * x_grain)
            return find_lit_pixels(field, (y_grain, x_grain), noise_power, _STRAY_FRACTION)
        band_area = compute_band_area(self.passband) if self.passband else 1
        y_grain, x_grain = (0.5 / frequency for frequency in self.bandwidth)
        return find_lit_pixels(field, (y_grain, x_grain), noise_density * band_area)

    def change_wavelength(self, ratio: float, sideband: Sideband | None) -> Self:
        """Return the reconstruction onto the same grid at another wavelength.

        Args:
            ratio: The other wavelength over this one.
            sideband: The sideband at the other wavelength; None for complex fields.
        """
        other = copy.copy(self)
        other.sideband = sideband
        is_widened = sideband and self.passband != self.sideband
        other.passband = _widen_sideband(sideband) if sideband and is_widened else sideband
        if propagator := self.propagator:
            if isinstance(propagator, FresnelPropagator):
                propagator = dataclasses.replace(propagator, output_pitch=propagator.pixel_size)
            other.propagator = dataclasses.replace(
                propagator, wavelength=ratio * propagator.wavelength
            )
        return other

    def _convert_to_stack(self, holograms: ArrayLike, name: str) -> NumericArray:
        if not self._is_complex:
            return equalize_mosaics(validate_frames(holograms, name))
        fields = np.asanyarray(holograms)
        fields = fields if fields.ndim == 3 else fields[None]
        return np.stack([convert_to_field(field) for field in fields]).astype(np.complex64)

    def _validate(self, holograms: ArrayLike, name: str) -> NumericArray:
        stack = self._convert_to_stack(holograms, name)
        if stack.shape[1:] != self._sensor_shape:
            raise InputError(
                f"{name} must have the shape {self._sensor_shape}, got {stack.shape[1:]}"
            )
        return stack

    def _demodulate(self, hologram: NumericArray) -> ComplexArray:
        if self.sideband and self.passband:
            return demodulate_hologram(np.real(hologram), self.passband, self.sideband.centre)
        return np.asarray(hologram.conj() if self.is_conjugated else hologram, np.complex64)

    def _reconstruct(self, hologram: NumericArray) -> ComplexArray:
        field = self.compute_sensor_field(hologram)
        if self.propagator:
            field = self.propagator(field)
        elif hologram.dtype.kind == "f":
            field[~np.isfinite(hologram)] = 0
        return field.conj() if self._flip else field

    def _resolve_distance(
        self,
        hologram: NumericArray,
        distance: float | Literal["auto"],
        reference_distance: float,
        wavelength: float,
        pitch: PixelSize,
        *,
        may_use_twin: bool,
    ) -> float:
        """Return the distance in metres. If `may_use_twin`, select the twin that is in focus."""
        if min(self._sensor_shape) < MIN_HOLOGRAM_SIDE:
            raise InputError(f"a field of shape {self._sensor_shape} is too small to propagate")
        autofocus = self.build_autofocus(hologram, wavelength, pitch)
        curvature = 1 / reference_distance
        if distance != "auto":
            if may_use_twin and distance and autofocus.is_twin_sharper(1 / distance - curvature):
                self._select_twin()
            return distance

        vergence, vergence_sigma = autofocus.find_focus(allow_infinity=curvature != 0)
        # Each twin is in focus at one distance. A rough object lies in front of the sensor, but
        # the image of a microscope may lie behind it.
        if may_use_twin and autofocus.is_speckle:
            if curvature - abs(vergence) > 1 / MAX_DISTANCE and abs(vergence) > 4 * vergence_sigma:
                near, far = (1 / (curvature + sign * abs(vergence)) for sign in (1, -1))
                raise AmbiguousInputError(
                    f"with reference_distance={reference_distance:g} m, one twin is in focus at "
                    f"{near:.4g} m and the other at {far:.4g} m; give the distance or the sideband"
                )
            if curvature + vergence < 1 / MAX_DISTANCE < curvature - vergence:
                self._select_twin()
                vergence = -vergence
        if abs(curvature + vergence) < 1 / MAX_DISTANCE:
            raise InputError(f"the focus is beyond {MAX_DISTANCE:g} m; check reference_distance")
        focus_distance = 1 / (curvature + vergence)
        self.distance_sigma = vergence_sigma * focus_distance**2
        return focus_distance

    def _select_twin(self) -> None:
        self.sideband = self.sideband and self.sideband.twin()
        self.passband = self.passband and self.passband.twin()
        self.is_conjugated = self._is_complex
        self._correction = None


def _widen_sideband(sideband: Sideband) -> Sideband:
    """Add a margin, because a band that cuts the object's outline crops it and biases the focus."""
    factor = min(_FIELD_OF_VIEW_FACTOR, get_max_radius_factor(sideband))
    # Near the zero order, the band can only grow outwards.
    zero_distance = float(sideband.compute_distance(0, 0))
    if zero_distance < _FIELD_OF_VIEW_FACTOR * (1 + ROLL_OFF):
        shift = _FIELD_OF_VIEW_FACTOR * (1 + ROLL_OFF) / zero_distance
        y, x = np.multiply(sideband.centre, shift).tolist()
        shifted = sideband.scale_radius(_FIELD_OF_VIEW_FACTOR)._replace(centre=(y, x))
        if max(abs(y), abs(x)) < 0.5 and shifted.compute_distance(-y, -x) > 2:
            return shifted
    return sideband.scale_radius(max(factor, 1))


def _validate_distances(distance: float | str, reference_distance: float | None) -> None:
    if isinstance(distance, str):
        if distance != "auto":
            raise InputError(f"distance must be metres or 'auto', got {distance!r}")
    elif not abs(distance) <= MAX_DISTANCE:
        raise InputError(f"distance must be in metres, such as 0.5, got {distance}")
    if reference_distance is None or math.isinf(reference_distance):
        return
    if not 1e-5 < abs(reference_distance) <= MAX_DISTANCE:
        raise InputError(
            f"reference_distance must be in metres, such as 0.5, got {reference_distance}; "
            "omit it for a plane wave"
        )


def _validate_sideband(sideband: Sideband | tuple[float, float], radius: float | None) -> Sideband:
    """Validate `sideband` and `radius`. A centre without a radius gets the default one."""
    centre = np.asarray(sideband.centre if isinstance(sideband, Sideband) else sideband, float)
    if centre.shape != (2,) or not 0 < abs(centre).max() <= 0.5:
        raise InputError(f"sideband must be (y, x) in cycles per pixel, up to ±0.5, got {sideband}")
    if isinstance(sideband, Sideband) and radius is None:
        return sideband
    y, x = centre.tolist()
    radius = compute_default_radius((y, x)) if radius is None else radius
    if not _MIN_RADIUS <= radius < math.hypot(y, x):
        raise InputError(
            f"the radius must be from {_MIN_RADIUS} cycles per pixel to the sideband's distance "
            f"from zero, {math.hypot(y, x):.3g}, got {radius:.3g}"
        )
    return Sideband((y, x), (radius, radius))
