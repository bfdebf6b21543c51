"""The settings of a measurement, shared by command-line options, keywords and set-up files."""

import inspect
import logging
import os
import re
import tomllib
import unicodedata
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, Self, override

import numpy as np
from pydantic import (
    Field,
    PositiveFloat,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import validate_shear
from unspeckle.denoising.methods import METHODS
from unspeckle.io.text import read_text
from unspeckle.measurement.sensitivity import NORMAL, Geometry
from unspeckle.workflows.acquisition_settings import (
    AcquisitionSettings,
    Angle,
    Frequency,
    Length,
    Number,
    Pair,
)

Direction = float | tuple[float, float, float]
Beams = Direction | tuple[Direction, Direction]
Distances = PositiveFloat | tuple[PositiveFloat, ...] | None
type Setup = Settings | str | os.PathLike[str] | None

SERIES_KEYS = ("series", "frame_rate", "frames_per_state")
_logger = logging.getLogger(__name__)
_MAX_SETUP_BYTES = 2**20
_REQUIREMENTS = {
    "illumination": ["wavelength"],
    "observation": ["wavelength"],
    "illumination_distance": ["wavelength"],
    "observation_distance": ["wavelength"],
    "still_edge": ["shear", "wavelength"],
}
_PIXEL_SIZE_DEPENDENTS = ("still_edge", "illumination_distance", "observation_distance")
_EXCLUSIONS = {
    "transmission": [
        "shear",
        "illumination",
        "observation",
        "illumination_distance",
        "observation_distance",
    ],
    "second_wavelength": ["shear"],
}
_PATH_KEYS = ("model", "aberration_mask")  # in a set-up file they are relative to that file
_MIN_SHEAR_SINE = 0.25  # of the angle between two shears
_build_geometry = lru_cache(maxsize=8)(Geometry)  # a stream needs it many times for each state


class Settings(AcquisitionSettings):
    """A measurement's set-up. Lengths are metres and angles radians, or text such as "532 nm".

    `AcquisitionSettings` lists the inherited settings, such as `wavelength` and `pixel_size`.

    Attributes:
        technique: One of espi, holography or shearography. Shearography needs the shear.
        illumination: The angle from the normal towards x, such as 30deg, or x,y,z to the light.
            Two, such as "30; -30 deg", are the beams of in-plane ESPI. Three or more, each with
            its own recordings, give the displacement along x, y and z.
        observation: The same, towards the camera: one, or one for each illumination.
        illumination_distance: From the centre of the map to a point source: one, or one for each.
            Default: collimated light.
        observation_distance: From the centre of the map to the lens. Default: a telecentric lens.
        shear: On the object, along x or as x,y. The result is then a slope. Two, such as
            "3, 0; 0, 3 mm", each with its own recordings, give the displacement and curvatures.
        still_edge: The edge from which the slope is integrated: left, right, top, bottom or both.
        method: The de-noising method, at its default options.
        model: A file from `unspeckle train`, of the default network or of the method's.
        device: Where the networks run: cpu or cuda.
        reference: A stationary pixel as row,column, or a stationary box as top,left,bottom,right.
        remove_tilt: Subtract the plane that fits the reference box, or else the whole map.
        series: How a series is compared: consecutive, first, totals or increments.
        frame_rate: For a series, the states in one second, such as 100kHz. Default: the file's.
        frames_per_state: For a series of phase-stepped frames. Default: the number of steps.
    """

    technique: Literal["espi", "holography", "shearography"] | None = None
    illumination: Annotated[Direction | tuple[Beams, ...], Angle] = NORMAL
    observation: Annotated[Direction | tuple[Direction, ...], Angle] = NORMAL
    illumination_distance: Annotated[Distances, Length] = None
    observation_distance: Annotated[Distances, Length] = None
    shear: Annotated[float | Pair | tuple[Pair, Pair] | None, Length] = None
    still_edge: Literal["left", "right", "top", "bottom", "both"] | None = None
    method: str = "default"
    model: Path | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    reference: Annotated[tuple[int, int] | tuple[int, int, int, int] | None, Number] = None
    remove_tilt: bool = False
    series: Literal["consecutive", "first", "totals", "increments"] | None = None
    frame_rate: Annotated[PositiveFloat | None, Frequency] = None
    frames_per_state: Annotated[int | None, Field(ge=3)] = None

    @field_validator("*", mode="before")
    @classmethod
    def _normalise_case(cls, value: object, info: ValidationInfo) -> object:
        """Accept a word such as "Shearography" in any case. Units and paths keep theirs."""
        is_word = isinstance(value, str) and value.strip()[:1].isalpha()
        return (
            str(value).strip().lower() if is_word and info.field_name not in _PATH_KEYS else value
        )

    @model_validator(mode="after")
    def _check_measurement(self) -> Self:
        if self.method not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}, got {self.method!r}")
        self._check_requirements(_REQUIREMENTS)
        if self.technique == "shearography" and self.wavelength and self.shear is None:
            raise InputError("shearography needs the shear as well as the wavelength")
        if self.technique in ("espi", "holography") and self.shear is not None:
            raise InputError(f"a shear belongs to shearography, not to {self.technique}")
        self.geometry.compute_factors(np.zeros(3))
        self._check_shears()
        self._check_exclusions()
        return self

    @override
    def check_has_pixel_size(self) -> None:
        super().check_has_pixel_size()
        self._check_requirements(dict.fromkeys(_PIXEL_SIZE_DEPENDENTS, ("pixel_size",)))

    def _check_shears(self) -> None:
        if len(shears := self.shear_vectors) == 2:
            sine = np.linalg.det(shears) / np.linalg.norm(shears, axis=1).prod()
            if abs(sine) < _MIN_SHEAR_SINE:
                raise InputError(f"two shears must be at least 15° apart, got {self.shear}")

    def _check_exclusions(self) -> None:
        for name, excluded_names in _EXCLUSIONS.items():
            if self.is_set(name):
                for excluded in filter(self.is_set, excluded_names):
                    raise InputError(f"{name} cannot be combined with {excluded}")
        if self.geometry.is_dual_beam or self.geometry.direction_count > 1:
            for name in filter(self.is_set, ("shear", "second_wavelength")):
                raise InputError(f"{name} needs one direction of illumination and of observation")
            if len(self.reference or ()) != 4 and not self.aberration_mask:
                for name in filter(self.is_set, ("remove_tilt", "aberration")):
                    raise InputError(
                        f"{name} over the whole map would remove the mean strain; "
                        "give a reference box on an unstrained area"
                    )

    @property
    def geometry(self) -> Geometry:
        """The directions of the light and the camera."""
        return _build_geometry(
            self.illumination,
            self.observation,
            self.illumination_distance,
            self.observation_distance,
        )

    @property
    def shear_vectors(self) -> list[FloatArray]:
        """No, one or two shears, each as (x, y) in metres."""
        if self.shear is None:
            return []
        shears = np.asarray(self.shear)
        return [validate_shear(x.tolist()) for x in (shears if shears.ndim == 2 else [shears])]

    @property
    def direction_count(self) -> int:
        """The number of recordings in one state: one for each sensitivity or shear direction."""
        return max(self.geometry.direction_count, len(self.shear_vectors))


def get_setting_help(name: str) -> str:
    """Return the description of the setting `name`, from the docstrings of `Settings`."""
    for settings_class in (Settings, AcquisitionSettings):
        docstring = inspect.cleandoc(settings_class.__doc__ or "")
        if match := re.search(rf"^ {{4}}{name}: (.*(?:\n {{8}}.*)*)", docstring, re.MULTILINE):
            return " ".join(match[1].split())
    return ""


def load_settings(setup: Setup = None, **overrides: object) -> Settings:
    """Build validated settings.

    Args:
        setup: The path of a TOML file, a `Settings`, or None for the defaults.
        **overrides: Settings that replace those of `setup`.

    Raises:
        InputError: If a key is unknown, a value is invalid, or a setting lacks another.
    """
    values: dict[str, object] = {}
    message_prefix = ""
    if isinstance(setup, Settings):
        values = setup.model_dump()
    elif setup is not None:
        values = _read_setup_file(Path(setup))
        message_prefix = f"{setup}: "
    try:
        return Settings.model_validate(values | overrides)
    except ValidationError as error:
        raise InputError(message_prefix + _format_validation_error(error)) from None


def _read_setup_file(path: Path) -> dict[str, object]:
    # Word processors and input methods write no-break spaces and full-width letters.
    lines = [
        line if line.lstrip().startswith(_PATH_KEYS) else unicodedata.normalize("NFKC", line)
        for line in read_text(path, _MAX_SETUP_BYTES).split("\n")
    ]
    try:
        values = tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}; write lines such as wavelength = "532 nm"'
        ) from error
    if not values:
        _logger.warning("%s holds no setting", path)
    for key in _PATH_KEYS:
        if isinstance(values.get(key), str):
            values[key] = path.parent / values[key]
    return values


def _format_validation_error(error: ValidationError) -> str:
    details = error.errors()[0]
    reason = details["msg"].removeprefix("Value error, ")
    if not details["loc"]:
        return reason
    name = str(details["loc"][0])
    if details["type"] == "extra_forbidden":
        if matches := get_close_matches(name.lower(), Settings.model_fields, 1):
            return f"there is no setting {name!r}; did you mean {matches[0]}?"
        return f"there is no setting {name!r}; use {', '.join(Settings.model_fields)}"
    if details["type"] != "value_error":
        reason = get_setting_help(name) or reason
    return f"{name} cannot be {details['input']!r}. {reason[0].upper()}{reason[1:]}"
