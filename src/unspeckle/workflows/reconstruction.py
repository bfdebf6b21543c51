"""A preview of how `measure` reconstructs holograms, with which to check it and draw a mask."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.acquisition.focus import FocusSweep
from unspeckle.acquisition.frames import validate_frames
from unspeckle.acquisition.holograms import Reconstruction
from unspeckle.acquisition.mosaic import equalize_mosaics
from unspeckle.acquisition.sideband import Sideband, estimate_power_spectrum
from unspeckle.acquisition.stepping import field_from_frames
from unspeckle.core.arrays import BoolArray, FloatArray, NumericArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize, validate_pixel_size
from unspeckle.workflows.acquisition import plan_reconstruction
from unspeckle.workflows.settings import Settings, Setup, load_settings

_SPECTRUM_TILE_COUNT = 200
_SENSOR_PLANE = dict.fromkeys(["distance", "reference_distance", "propagation", "padding"])


@dataclass(frozen=True)
class ReconstructionPreview:
    """The stages of a reconstruction. Those after a stage that failed are None.

    Attributes:
        spectrum: The power in decibels from its maximum, on a square FFT grid; None for fields.
        sideband: The detected or given sideband.
        passband: The band that is kept.
        amplitude: That of the first hologram's field, [rows, columns] on the grid of `measure`.
        has_signal: True where `measure` finds light from the object, [rows, columns].
        pixel_size: The height and width of a pixel of `amplitude` in metres, if known.
        distance: The distance that is used, in metres.
        distance_sigma: Its standard uncertainty in metres, if it was found by autofocus.
        sweep: The sharpness against distance, if the wavelength and the pixel size are known.
        failure: The message with which `measure` rejects these holograms and settings.
    """

    spectrum: FloatArray | None
    sideband: Sideband | None = None
    passband: Sideband | None = None
    amplitude: FloatArray | None = None
    has_signal: BoolArray | None = None
    pixel_size: PixelSize | None = None
    distance: float | None = None
    distance_sigma: float | None = None
    sweep: FocusSweep | None = None
    failure: str | None = None


def preview_reconstruction(
    holograms: ArrayLike, *, setup: Setup = None, **settings: object
) -> ReconstructionPreview:
    """Reconstruct holograms as `measure` does, and return each stage, also if a later one fails.

    Args:
        holograms: Off-axis holograms or complex fields, [rows, columns] or [states, rows, columns].
            Give both states to get the sideband and the grid of their measurement. With `steps`
            or `input="frames"`, the phase-stepped frames of one state.
        setup: The path of a TOML file of settings, or a `Settings`.
        **settings: Any of those of `Settings`; they replace the set-up's.
    """
    loaded = load_settings(setup, **settings)
    stack: NumericArray = np.asarray(holograms)
    spectrum = None
    if loaded.input == "frames" or loaded.is_set("steps"):
        stack = field_from_frames(holograms, loaded.steps)[None]
    elif np.iscomplexobj(stack):
        stack = stack[:2] if stack.ndim == 3 else stack[None]
    else:
        stack = frames = equalize_mosaics(validate_frames(holograms, "holograms")[:2])
        power = estimate_power_spectrum(frames, _SPECTRUM_TILE_COUNT)[0]
        spectrum = 10 * np.log10(power / (power.max() or 1) + 1e-9)
    failure = None
    try:
        reconstruction = plan_reconstruction(stack, loaded)
    except InputError as error:
        failure = str(error)
        try:
            reconstruction = plan_reconstruction(stack, loaded.model_copy(update=_SENSOR_PLANE))
        except InputError:
            return ReconstructionPreview(spectrum, failure=failure)
    field = reconstruction(stack[0])
    return ReconstructionPreview(
        spectrum,
        reconstruction.sideband,
        reconstruction.passband,
        abs(field),
        reconstruction.find_signal_pixels(field),
        reconstruction.pixel_size,
        reconstruction.distance,
        reconstruction.distance_sigma,
        _sweep_focus(reconstruction, stack[0], loaded),
        failure,
    )


def _sweep_focus(
    reconstruction: Reconstruction, hologram: NumericArray, settings: Settings
) -> FocusSweep | None:
    if settings.wavelength is None or settings.pixel_size is None:
        return None
    pitch = validate_pixel_size(settings.pixel_size)
    autofocus = reconstruction.build_autofocus(hologram, settings.wavelength, pitch)
    curvature = 1 / (settings.reference_distance or np.inf)
    vergence = None
    if reconstruction.distance is not None:
        vergence = 1 / (reconstruction.distance or 1e-12) - curvature
    else:
        with suppress(InputError):
            vergence = autofocus.find_focus(allow_infinity=curvature != 0).vergence
    return autofocus.sweep(curvature, vergence)
