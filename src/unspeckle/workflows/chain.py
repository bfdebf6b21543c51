"""The processing chain: frames -> field -> estimate -> unwrapped phase -> physical units.

A single measurement, each state of a series, an inspection and the viewer all call these steps,
so their numbers cannot differ. A step takes and returns arrays, and knows nothing of Dask or plots.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from unspeckle import __version__
from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, IntArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.core.phase import find_valid_pixels
from unspeckle.denoising.estimation import UNIFORM_SIGMA, Estimate, estimate_map
from unspeckle.denoising.methods import validate_radians
from unspeckle.io.reading import resolve_mask
from unspeckle.io.variables import FORMAT_VERSION, get_variable_attributes
from unspeckle.measurement.uncertainty import UnwrappedPhase, estimate_noise_density
from unspeckle.models.runtime import assign_model_file, has_model, load_model
from unspeckle.unwrapping.discontinuities import add_cut_uncertainty
from unspeckle.unwrapping.solving import unwrap_regions
from unspeckle.workflows.acquisition import Acquisition, State
from unspeckle.workflows.quantities import compute_result_maps, list_result_variables
from unspeckle.workflows.settings import Settings

__all__ = [
    "MeasuredField",
    "ResultMaps",
    "UnwrappedPhase",
    "acquire_field",
    "build_provenance",
    "build_variable_attributes",
    "check_has_fringes",
    "check_settings",
    "compute_result_maps",
    "estimate_phase",
    "list_result_variables",
    "process_field",
    "process_time_average",
    "unwrap_estimate",
]


type ResultArray = FloatArray | BoolArray | IntArray

_MAX_CROSS_SENSITIVITY = 0.01  # of an in-plane interferometer, to out-of-plane motion
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MeasuredField:
    """The complex field of a phase change.

    Attributes:
        field: Of shape [rows, columns]; 0 is no data.
        mask: The caller's mask as an array, or None.
        pixel_size: The height and width of a pixel on the object in metres, if known.
        attributes: What was inferred from the recordings, for the result's attributes.
        step_variance: What uncertain steps and gains add to the variance of the phase, in rad².
    """

    field: ComplexArray
    mask: BoolArray | None
    pixel_size: PixelSize | None
    attributes: dict[str, object]
    step_variance: FloatArray | None = None


@dataclass(frozen=True)
class ResultMaps:
    """The content of a result.

    Attributes:
        maps: Arrays of shape [rows, columns] or [directions, rows, columns], by variable name.
        pixel_size: The height and width of a pixel on the object in metres, if known.
        attributes: What was inferred from the recordings.
    """

    maps: Mapping[str, ResultArray]
    pixel_size: PixelSize | None
    attributes: dict[str, object]


def acquire_field(
    recordings: Sequence[ArrayLike], mask: ArrayLike | Path | None, settings: Settings
) -> MeasuredField:
    """Compute the field of the phase change. A series keeps one `Acquisition` for this step.

    Args:
        recordings: The two states, or the change itself, in any form that `measure` takes.
        mask: True where the data is valid, on the field's grid, or the path of a mask file.
        settings: The measurement's settings.
    """
    if settings.input == "time-average":
        raise InputError("a time average has no phase change; `measure` gives its amplitude")
    acquisition, states, valid = _acquire_states(recordings, mask, settings)
    change = acquisition.compute_change(states, valid)
    attributes = acquisition.attributes | change.attributes
    return MeasuredField(
        change.field, valid, acquisition.pixel_size, attributes, change.step_variance
    )


def process_time_average(
    recordings: Sequence[ArrayLike], mask: ArrayLike | Path | None, settings: Settings
) -> ResultMaps:
    """Compute a vibration amplitude. This branch of the chain has no phase to unwrap.

    Args:
        recordings: The still state and the vibrating one.
        mask: As for `acquire_field`.
        settings: The measurement's settings.
    """
    from unspeckle.workflows.time_average import compute_vibration_maps

    acquisition, states, valid = _acquire_states(recordings, mask, settings)
    attributes = acquisition.attributes | acquisition.compute_change(states, valid).attributes
    maps = compute_vibration_maps(acquisition, states, valid)
    return ResultMaps(maps, acquisition.pixel_size, attributes)


def _acquire_states(
    recordings: Sequence[ArrayLike], mask: ArrayLike | Path | None, settings: Settings
) -> tuple[Acquisition[Settings], list[State], BoolArray | None]:
    acquisition = Acquisition(recordings, settings)
    if len(recordings) == 2 and np.array_equal(recordings[0], recordings[1]):
        raise InputError("the two states are the same recording; give one before and one after")
    states = acquisition.compute_states(recordings, is_planned=True)
    shape = states[0].field.shape
    valid = None
    if mask is not None:
        valid = find_valid_pixels(np.ones(shape, bool), resolve_mask(mask, shape), "the field")
    acquisition.check_phase_maps(recordings, valid)
    _logger.info("computed fields of shape %s from %s", shape, acquisition.kind)
    return acquisition, states, valid


def estimate_phase(
    field: ArrayLike, mask: ArrayLike | None, settings: Settings, angle: FloatArray | None = None
) -> Estimate:
    """De-noise a phase change with the `method`, `model` and `device` of `settings`.

    Args:
        field: A complex field or wrapped radians, of shape [rows, columns].
        mask: True where the data is valid, of the same shape.
        settings: The measurement's settings.
        angle: The result of `compute_angle` for a complex `field`, which saves computing it.

    Returns:
        The estimate. It has no valid pixel if the field is pure noise; see `check_has_fringes`.
    """
    source = validate_radians(field, mask)._replace(angle=angle)
    return estimate_map(source, settings.method, settings.model, settings.device)


def process_field(
    field: ArrayLike,
    mask: ArrayLike | None,
    settings: Settings,
    step_variance: FloatArray | None = None,
    angle: FloatArray | None = None,
) -> tuple[Estimate, UnwrappedPhase]:
    """De-noise and unwrap a phase change.

    Args:
        field: A complex field or wrapped radians, of shape [rows, columns].
        mask: True where the data is valid, of the same shape.
        settings: The measurement's settings.
        step_variance: As for `MeasuredField`. It is added to both uncertainties.
        angle: As for `estimate_phase`.

    Returns:
        The result of `estimate_phase` and the unwrapped phase. Both are also invalid along a
        boundary across which the number of cycles is unknown. The mean of each connected region is
        within π of zero.
    """
    phase_estimate = estimate_phase(field, mask, settings, angle)
    phase = unwrap_estimate(field, phase_estimate)
    _logger.info("de-noised and unwrapped, with a noise density of %.3g", phase.noise_density)
    if step_variance is not None and phase_estimate.valid.any():
        phase = phase.add_smooth_error(step_variance)
        total_sigma = np.sqrt(np.nan_to_num(phase_estimate.sigma) ** 2 + step_variance)
        sigma = np.where(phase_estimate.valid, total_sigma, phase_estimate.sigma)
        phase_estimate = phase_estimate._replace(sigma=sigma)
    is_boundary = phase_estimate.valid & np.isnan(phase.values)
    if is_boundary.any():
        phase_estimate = phase_estimate._replace(
            phase=np.where(is_boundary, np.nan, phase_estimate.phase),
            sigma=np.where(is_boundary, UNIFORM_SIGMA, phase_estimate.sigma),
            valid=phase_estimate.valid & ~is_boundary,
        )
    return phase_estimate, phase


def unwrap_estimate(field: ArrayLike, phase_estimate: Estimate) -> UnwrappedPhase:
    """Unwrap `phase_estimate`, the result of `estimate_phase` for `field`."""
    unwrapped = phase_estimate.phase
    if phase_estimate.valid.any():
        unwrapped = unwrap_regions(phase_estimate.phase, phase_estimate.sigma)
    sigma = add_cut_uncertainty(unwrapped, phase_estimate.sigma)
    if (is_missing := np.isnan(unwrapped)).any():
        sigma = np.where(is_missing, np.nan, sigma)
    noise_density = estimate_noise_density(np.ma.getdata(field), unwrapped)
    return UnwrappedPhase(unwrapped, sigma, noise_density)


def check_has_fringes(phase_estimate: Estimate) -> None:
    """Raise `InputError` if `phase_estimate` has no valid pixel."""
    if not phase_estimate.valid.any():
        raise InputError(
            "no fringes were found: the phase change is pure noise. Check that these are two "
            "states of one object, and that the load is small enough to keep the speckle correlated"
        )


def check_settings(settings: Settings) -> None:
    """Raise `InputError` if `compute_result_maps` would ignore one of `settings`.

    An inspection uses the shear without a wavelength, so `Settings` itself accepts that.
    """
    if settings.shear is not None and settings.wavelength is None:
        raise InputError("shear needs wavelength as well")
    if settings.geometry.is_dual_beam:
        x, y, z = settings.geometry.compute_sensitivities(np.zeros(3))[0]
        if (ratio := abs(z) / np.hypot(x, y)) > _MAX_CROSS_SENSITIVITY:
            _logger.warning(
                "the two beams are not symmetric about the normal, so %.0f%% of any out-of-plane "
                "motion is measured as in-plane displacement",
                100 * ratio,
            )


def build_variable_attributes(name: str, settings: Settings) -> dict[str, str]:
    """Return the CF attributes of the result variable `name`, as measured with `settings`."""
    attributes = get_variable_attributes(name)
    if name in ("displacement", "velocity", "strain") and settings.geometry.is_dual_beam:
        x, y, _ = settings.geometry.motion_direction.round(4) + 0.0
        attributes["long_name"] = f"in-plane {name}, along (x, y) = ({x:g}, {y:g})"
    return attributes


def build_provenance(settings: Settings) -> dict[str, str | int]:
    """Return the attributes that record which software, `settings` and model made a result."""
    default_model, method_model = assign_model_file(settings.method, settings.model)
    uses_method_model = method_model or (has_model(settings.method) and not default_model)
    network = settings.method if uses_method_model else "default"
    return {
        "unspeckle_format": FORMAT_VERSION,
        "unspeckle_version": __version__,
        "settings": settings.model_dump_json(exclude_defaults=True),
        "model_sha256": load_model(network, settings.model, settings.device).sha256,
    }
