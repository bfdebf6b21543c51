"""Autofocus: the distance at which a field is sharpest, and its uncertainty.

Blur is linear in the distance near the sensor, and in its reciprocal, the vergence, far from it.
The search variable `position` covers both: from -1 to 1 it is the distance over the critical
distance, and from there to ±2 the vergence falls linearly to zero.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from unspeckle.acquisition.propagation import (
    MAX_DISTANCE,
    AngularSpectrumPropagator,
    compute_critical_distance,
    convert_to_phasor,
)
from unspeckle.core.arrays import ComplexArray, FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize

_TRIAL_COUNT = 61
_BORDER_WIDTH = 4  # samples
_MIN_SIGNIFICANCE = 5  # standard deviations
_MAX_OVERSAMPLED_SIDE = 512  # samples


class Focus(NamedTuple):
    """The reciprocal distance in 1/m, for a plane reference, and its standard uncertainty."""

    vergence: float
    vergence_sigma: float


class FocusSweep(NamedTuple):
    """The sharpness of a field against distance.

    Attributes:
        distance: From the sensor in metres, [trials]. It can be infinite.
        sharpness: Dimensionless, [trials].
        images: Some distances around the focus, each with the amplitude there, [rows, columns].
    """

    distance: FloatArray
    sharpness: FloatArray
    images: list[tuple[float, FloatArray]]


def is_speckle_field(field: ComplexArray, bandwidth: tuple[float, float]) -> bool:
    """Return whether the phase gradient is random between points a few grains apart.

    Args:
        field: Complex, [rows, columns].
        bandwidth: Its highest frequencies along y and x, in cycles per pixel.
    """
    y_stride, x_stride = (max(int(0.5 / frequency), 1) for frequency in bandwidth)
    samples = field[::y_stride, ::x_stride]
    products = samples[:, 4:] * samples[:, :-4].conj()
    return bool(abs(ndimage.uniform_filter(products, 12)).sum() < 0.6 * abs(products).sum())


class Autofocus:
    """The sharpness of a field against distance, on as few samples as its bandwidth needs.

    Args:
        field: The complex field on the sensor, [rows, columns].
        bandwidth: Its highest frequencies along y and x, in cycles per pixel.
        wavelength: In metres.
        pitch: The height and width of a sensor pixel, in metres.

    Attributes:
        is_speckle: Whether the object is rough.
        critical_distance: That of the decimated field, in metres.
    """

    def __init__(
        self,
        field: ComplexArray,
        bandwidth: tuple[float, float],
        wavelength: float,
        pitch: PixelSize,
    ) -> None:
        y_stride, x_stride = (max(int(0.5 / frequency), 1) for frequency in bandwidth)
        samples = field[::y_stride, ::x_stride]
        row_count, column_count = (fft.prev_fast_len(count) for count in samples.shape)
        samples = samples[:row_count, :column_count] / (abs(samples).max() or 1)
        self.is_speckle = is_speckle_field(field, bandwidth)
        self._wavelength = wavelength
        self._pitch = (pitch[0] * y_stride, pitch[1] * x_stride)
        self._shape = samples.shape
        self.critical_distance = compute_critical_distance(self._shape, self._pitch, wavelength)
        if not self.is_speckle:
            # The border of the sensor must not count as a sharp edge.
            interior = samples[_BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH]
            samples = np.pad(interior, _BORDER_WIDTH, "symmetric")
            samples = np.pad(samples, ((0, row_count), (0, column_count)), "symmetric")
        self._field = samples
        self._spectrum = fft.fft2(samples)
        diagonal = np.add.outer(*(np.arange(count) / count for count in samples.shape))
        self._half_aperture = diagonal < 1

    def sweep(self, reference_curvature: float, vergence: float | None) -> FocusSweep:
        """Evaluate the sharpness over all distances that the sampling allows.

        Args:
            reference_curvature: The reciprocal of the distance of the reference source, in 1/m.
            vergence: That of the focus in 1/m, as in `Focus`. Default: the sharpest trial.
        """

        def convert_to_distance(position: float) -> float:
            defocus = _get_defocus(position) or 1e-12
            trial_vergence = (
                defocus if abs(position) > 1 else 1 / defocus
            ) / self.critical_distance
            distance = 1 / (trial_vergence + reference_curvature)
            return distance if abs(distance) <= MAX_DISTANCE else math.inf

        positions = self._list_positions()
        if vergence is not None:
            positions = np.append(positions, self._convert_to_position(vergence))
        sharpness = np.array([self._compute_sharpness(position) for position in positions])
        focus = positions[sharpness.argmax() if vergence is None else -1]
        images = []
        for position in focus + np.arange(-2, 3) * 12 / max(self._shape):
            is_far = abs(position) > 1
            amplitude = abs(self._propagate(_get_defocus(position), is_far))
            if is_far:
                amplitude = fft.fftshift(amplitude)
            images.append(
                (convert_to_distance(position), amplitude[: self._shape[0], : self._shape[1]])
            )
        return FocusSweep(np.array([*map(convert_to_distance, positions)]), sharpness, images)

    def find_focus(self, *, allow_infinity: bool) -> Focus:
        """Find the focus. It is negative for the twin image, or for an image behind the sensor.

        Args:
            allow_infinity: Accept a vergence of zero. The aperture of a lens is sharp there too.

        Raises:
            InputError: If no distance is significantly sharper than the others.
        """
        positions = self._list_positions()
        sharpness = np.array([self._compute_sharpness(position) for position in positions])
        threshold = _MIN_SIGNIFICANCE if self.is_speckle else 1.25 * float(np.median(sharpness))
        is_finite_peak = (sharpness == ndimage.maximum_filter(sharpness, 7)) & (
            abs(positions) < 1.7
        )
        finite_peaks = np.where(is_finite_peak, sharpness, -np.inf)
        hint = "measure it, and give it"
        for index in dict.fromkeys([sharpness.argmax(), finite_peaks.argmax()]):
            spacing = float(np.gradient(positions)[index])
            focus = self._locate_peak(float(positions[index]), spacing, threshold)
            if focus is None:
                break
            is_far = abs(focus.vergence) * self.critical_distance < 1
            if allow_infinity or not is_far or abs(focus.vergence) > 4 * focus.vergence_sigma:
                return focus
            hint = "for a lensless Fourier hologram give reference_distance; otherwise " + hint
            if not finite_peaks.max() > 2 * threshold:
                break
        raise InputError(f"no distance stands out as the focus; {hint}")

    def _locate_peak(self, position: float, spacing: float, threshold: float) -> Focus | None:
        """Refine the peak within `spacing` of `position`. Return None if it is not significant."""
        from scipy import optimize

        coarse = optimize.minimize_scalar(
            lambda trial: -self._compute_sharpness(trial),
            bounds=(position - spacing, position + spacing),
            options={"xatol": 0.2 / max(self._shape)},
        )
        if not -coarse.fun > threshold:
            return None
        is_far = abs(coarse.x) > 1 and self.is_speckle
        defocus, sigma = self._refine(_get_defocus(coarse.x) if is_far else coarse.x, is_far)
        if not math.isfinite(sigma):
            return None
        if is_far:
            return Focus(defocus / self.critical_distance, sigma / self.critical_distance)
        vergence = 1 / ((defocus or 1e-12) * self.critical_distance)
        return Focus(vergence, sigma * self.critical_distance * vergence**2)

    def is_twin_sharper(self, vergence: float) -> bool:
        """Return whether the conjugate of a speckle field is sharper at `vergence`, in 1/m."""
        if not self.is_speckle:
            return False
        position = self._convert_to_position(vergence)
        return self._compute_sharpness(-position) > self._compute_sharpness(position) + 3

    def _convert_to_position(self, vergence: float) -> float:
        defocus = vergence * self.critical_distance
        return 1 / defocus if abs(defocus) >= 1 else math.copysign(2, defocus) - defocus

    def _list_positions(self) -> FloatArray:
        positions = np.linspace(-1, 1, _TRIAL_COUNT)
        return 2 * positions if self.is_speckle else positions * abs(positions)

    def _propagate(
        self, defocus: float, is_far: bool, *, half_aperture: bool = False, oversampling: int = 1
    ) -> ComplexArray:
        """Return the image, up to its phase curvature, at a normalised vergence or distance."""
        if is_far:
            curvature = np.pi * defocus / (self.critical_distance * self._wavelength)
            y_chirp, x_chirp = (
                convert_to_phasor(curvature * ((np.arange(count) - count / 2) * size) ** 2)
                for count, size in zip(self._shape, self._pitch, strict=True)
            )
            pupil = self._field * y_chirp[:, None] * x_chirp
            pupil = pupil * self._half_aperture if half_aperture else pupil
            shape = [oversampling * count for count in self._shape]
            return np.asarray(fft.fft2(pupil, shape, norm="ortho", workers=-1))
        distance = defocus * self.critical_distance
        propagator = AngularSpectrumPropagator(self._wavelength, self._pitch, distance)
        pupil = self._spectrum * propagator.build_transfer_function(self._spectrum.shape)
        pupil = pupil * fft.ifftshift(self._half_aperture) if half_aperture else pupil
        return np.asarray(fft.ifft2(pupil, workers=-1))

    def _compute_sharpness(self, position: float) -> float:
        """Return a sharpness that is robust to large defocus; for speckle, as a significance."""
        if not self.is_speckle:
            # Edges of amplitude and of phase are sparsest in focus (Zhang et al. 2017).
            edges = np.hypot(*abs(_compute_gradient(self._propagate(position, False))))
            return float(edges.std() / (edges.mean() + 1e-20))
        # Two halves of the aperture image one object through independent speckle, and their
        # images coincide in focus. The aperture is the sensor if far, and the band if near.
        plane = (_get_defocus(position), abs(position) > 1)
        half_image = self._propagate(*plane, half_aperture=True)
        first, second = (
            _compute_gradient(ndimage.gaussian_filter(abs(image), 2, mode="wrap"))
            for image in (half_image, self._propagate(*plane) - half_image)
        )
        standard_error = 3 * np.sqrt(np.sum(first**2) * np.sum(second**2) / half_image.size)
        return float(np.sum(first * second) / (standard_error + 1e-30))

    def _refine(self, defocus: float, is_far: bool) -> tuple[float, float]:
        """Minimise a sum over pixels near `defocus`; return the minimum and its sandwich sigma.

        For speckle the sum is that of log(local intensity), the negative log-likelihood of an
        object of unknown reflectivity. The dark side of each edge dominates it. Its value at a
        coarser scale is subtracted, which removes the zero order's halo and the edge of the band.
        """
        from scipy import optimize

        depth_of_focus = 2 / max(self._shape)
        oversampling = 2 if is_far and max(self._shape) <= _MAX_OVERSAMPLED_SIDE else 1
        intensity = abs(self._propagate(defocus, is_far, oversampling=oversampling)) ** 2
        # Far above the noise, so that the edge of the band, sharp at infinity, has no influence.
        floor = 0.05 * np.quantile(ndimage.uniform_filter(intensity, 5 * oversampling), 0.98)

        def compute_costs(trial: float) -> FloatArray:
            image = self._propagate(trial, is_far, oversampling=oversampling)
            if not self.is_speckle:
                gradient = _compute_gradient(image[: self._shape[0], : self._shape[1]])
                return np.asarray(np.hypot(*abs(gradient)), float)
            local = ndimage.gaussian_filter(abs(image) ** 2, 1.2 * oversampling, mode="wrap")
            broad = local
            for _ in range(2):
                broad = ndimage.uniform_filter(broad, 10 * oversampling + 1, mode="wrap")
            return np.asarray(np.log((local + floor) / (broad + floor)), float)

        defocus = optimize.minimize_scalar(
            lambda trial: compute_costs(trial).sum(),
            bounds=(defocus - 4 * depth_of_focus, defocus + 4 * depth_of_focus),
            options={"xatol": 0.01 * depth_of_focus},
        ).x
        step = depth_of_focus / 2
        before, centre, after = (compute_costs(defocus + step * index) for index in (-1, 0, 1))
        curvature = (before + after - 2 * centre).sum() / step**2
        scores = (after - before) / (2 * step)
        # The scores of nearby pixels are correlated, so their variance is summed over windows.
        width = 5 * oversampling
        local_scores = ndimage.gaussian_filter(scores - scores.mean(), width, mode="wrap")
        score_sigma = math.sqrt(4 * np.pi * width**2 * np.sum(local_scores**2))
        return float(defocus), float(score_sigma / curvature) if curvature > 0 else math.inf


def _get_defocus(position: float) -> float:
    """Convert `position` to a distance if near, or a vergence if far, in critical units."""
    return position if abs(position) <= 1 else math.copysign(2, position) - position


def _compute_gradient(image: FloatArray | ComplexArray) -> FloatArray:
    return np.stack([np.diff(image, axis=0)[:, 1:], np.diff(image, axis=1)[1:]])
