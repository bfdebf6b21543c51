"""The settings of the step from recorded states to a complex field."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import validate_pixel_size, validate_wavelength
from unspeckle.core.units import parse_quantity

# Annotations that convert text with a unit to SI numbers.
Length = BeforeValidator(partial(parse_quantity, dimension="length"))
Angle = BeforeValidator(partial(parse_quantity, dimension="angle"))
Frequency = BeforeValidator(partial(parse_quantity, dimension="frequency"))
Number = BeforeValidator(partial(parse_quantity, dimension="number"))
Pair = tuple[float, float]

_REQUIREMENTS = {
    "distance": ["wavelength"],
    "propagation": ["distance"],
    "padding": ["distance"],
    "reference_distance": ["distance"],
    "transmission": ["wavelength"],
    "second_wavelength": ["wavelength"],
    "aberration_order": ["aberration"],
    "aberration_mask": ["aberration"],
}


class AcquisitionSettings(BaseModel):
    """The base of `Settings`. Each entry below is also the help of a command-line option.

    Attributes:
        wavelength: The laser's, such as 532nm. Without it the result stays in radians.
        pixel_size: One pixel on the object, or on the sensor if a distance is given.
        input: The kind of input: frames, fringes (correlation), holograms or phase; or
            time-average, for a still and a vibrating state. Default: detected.
        steps: Each frame's step, such as "0, 90, 180, 270 deg"; one step; carre; or auto.
        sideband: Its centre in cycles per pixel, as y,x. Default: detected.
        sideband_radius: In cycles per pixel. Default: detected.
        distance: From the sensor to the object, for lensless holograms; or auto.
        propagation: Either fresnel or angular. Default: the one that suits the distance.
        padding: The rows and columns to which the Fresnel transform pads a hologram.
        reference_distance: From the sensor to the point source of a spherical reference wave.
            In the lensless Fourier geometry it equals the distance. Default: a plane wave.
        transmission: The light passes through the object; the result is its optical path.
        second_wavelength: That of the second state, for the height of an object at rest.
        aberration: Fit and subtract the phase of the optics: polynomial or zernike terms.
        aberration_order: The highest degree of those terms, from 1 to 8. Default: 2.
        aberration_mask: A mask file that is white on the flat area to which they are fitted.
            Default: the reference box, or else the whole map.
        flip_sign: Negate the phase, if a known motion towards the camera is measured as negative.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    wavelength: Annotated[float | None, Length] = None
    pixel_size: Annotated[float | Pair | None, Length] = None
    input: Literal["frames", "fringes", "holograms", "phase", "time-average"] | None = None
    steps: Annotated[float | tuple[float, ...] | Literal["carre", "auto"] | None, Angle] = None
    sideband: Annotated[Pair | None, Number] = None
    sideband_radius: Annotated[float | None, Number] = None
    distance: Annotated[float | Literal["auto"] | None, Length] = None
    propagation: Literal["fresnel", "angular"] | None = None
    padding: Annotated[int | tuple[int, int] | None, Number] = None
    reference_distance: Annotated[float | None, Length] = None
    transmission: bool = False
    second_wavelength: Annotated[float | None, Length] = None
    aberration: Literal["polynomial", "zernike"] | None = None
    aberration_order: Annotated[int, Field(ge=1, le=8)] = 2
    aberration_mask: Path | None = None
    flip_sign: bool = False

    @model_validator(mode="after")
    def _check_acquisition(self) -> Self:
        self._check_requirements(_REQUIREMENTS)
        if self.wavelength is not None:
            validate_wavelength(self.wavelength)
        if self.pixel_size is not None:
            validate_pixel_size(self.pixel_size)
        if self.input == "time-average" and self.wavelength is None:
            raise InputError("time-average input needs wavelength as well")
        if self.second_wavelength is not None:
            validate_wavelength(self.second_wavelength)
            if self.second_wavelength == self.wavelength:
                raise InputError(f"second_wavelength must differ from wavelength={self.wavelength}")
            if self.transmission:
                raise InputError(
                    "second_wavelength measures height in reflection, not transmission"
                )
        return self

    def check_has_pixel_size(self) -> None:
        """Raise if a setting needs the pixel size. Call this after applying a file's metadata."""
        self._check_requirements({"distance": ["pixel_size"]})

    def is_set(self, name: str) -> bool:
        """Return whether the setting `name` differs from its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    def _check_requirements(self, requirements: Mapping[str, Sequence[str]]) -> None:
        """Raise if a setting that is a key of `requirements` is set without those it lists."""
        for name, required_names in requirements.items():
            missing_names = [required for required in required_names if not self.is_set(required)]
            if self.is_set(name) and missing_names:
                raise InputError(f"{name} needs {' and '.join(missing_names)} as well")
