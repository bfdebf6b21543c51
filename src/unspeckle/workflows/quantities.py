"""The last step of the chain: from unwrapped phase to the quantities that a set-up measures."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unspeckle.acquisition.aberration import build_aberration_basis
from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.core.phase import TWO_PI
from unspeckle.io.reading import read_mask
from unspeckle.io.variables import SIGMA_SUFFIX
from unspeckle.measurement.shearography import measure_one_shear, measure_two_shears
from unspeckle.measurement.strain import VectorGradient
from unspeckle.measurement.uncertainty import (
    LevelledPhase,
    Quantity,
    UnwrappedPhase,
    combine_phases,
)
from unspeckle.unwrapping.levelling import build_reference_mask, build_tilt_terms, level_phase
from unspeckle.workflows.settings import Settings

_MAX_AXIS_ANGLE = math.radians(1)  # within it, the direction of a strain is named after the axis
_TENSOR_SUFFIXES = ("_xx", "_yy", "_xy")
_PRINCIPAL_NAMES = ("principal_strain_max", "principal_strain_min", "principal_angle")


def compute_result_maps(
    phases: Sequence[UnwrappedPhase], settings: Settings, pixel_size: PixelSize | None
) -> dict[str, FloatArray]:
    """Level the phase, and convert it to physical units with uncertainties.

    Args:
        phases: One unlevelled phase change for each of `settings.direction_count` directions. It
            may be the sum of a series' increments.
        settings: The measurement's settings.
        pixel_size: The height and width of a pixel on the object, in metres.

    Returns:
        Float32 arrays by name. Those of `list_result_variables` have shape [rows, columns].
        "sigma", "unwrapped", "unwrapped_sigma" and, with that setting, "aberration_coefficients"
        have a leading axis if there are several directions.
    """
    levelled = []
    coefficients = []
    for phase in phases:
        levelled_phase, phase_coefficients = _level(phase, settings)
        levelled.append(levelled_phase)
        coefficients.append(phase_coefficients)
    quantities: dict[str, Quantity] = {}
    if settings.wavelength is not None:
        levelled, quantities = _convert_to_quantities(levelled, settings, pixel_size)
    unwrapped = [combine_phases([phase], np.ones(1, np.float32)) for phase in levelled]
    per_direction = {
        "sigma": [phase.sigma for phase in phases],
        "unwrapped": [quantity.values for quantity in unwrapped],
        "unwrapped_sigma": [quantity.sigma for quantity in unwrapped],
    }
    if settings.aberration:
        per_direction["aberration_coefficients"] = coefficients
    maps = {name: np.stack(x) if len(x) > 1 else x[0] for name, x in per_direction.items()}
    for name, quantity in quantities.items():
        maps[name] = quantity.values
        maps[name + SIGMA_SUFFIX] = quantity.sigma
    return maps


def list_result_variables(settings: Settings) -> list[str]:
    """Return the names of the quantities that `settings` measure, and of their uncertainties."""
    if settings.wavelength is None:
        return ["sigma", "unwrapped", "unwrapped_sigma"]
    has_pixel_size = settings.pixel_size is not None
    if len(settings.shear_vectors) == 2:
        names = ["slope_x", "slope_y"]
        if has_pixel_size:
            names += ["displacement", *(f"curvature{suffix}" for suffix in _TENSOR_SUFFIXES)]
    elif settings.shear_vectors:
        names = ["slope", "displacement"] if settings.still_edge else ["slope"]
    elif settings.direction_count > 1:
        names = [f"displacement_{axis}" for axis in "xyz"]
        if has_pixel_size:
            names += [*(f"strain{suffix}" for suffix in _TENSOR_SUFFIXES), *_PRINCIPAL_NAMES]
    else:
        names = [_get_scalar_name(settings)]
        if settings.geometry.is_dual_beam and has_pixel_size:
            names.append(_get_strain_name(settings))
    return [name + suffix for name in names for suffix in ("", SIGMA_SUFFIX)]


def list_relative_variables(settings: Settings) -> list[str]:
    """Return the variables of a single measurement with `settings` whose offset is unknown."""
    if settings.reference is not None or settings.aberration_mask or settings.still_edge:
        return []
    prefixes = ("unwrapped", "displacement", "slope", "optical_path", "height")
    names = dict.fromkeys(["unwrapped", *list_result_variables(settings)])
    return [name for name in names if name.startswith(prefixes) and not name.endswith(SIGMA_SUFFIX)]


def _level(phase: UnwrappedPhase, settings: Settings) -> tuple[LevelledPhase, FloatArray]:
    """Apply `reference`, `remove_tilt` and `aberration`; also return the fit's coefficients."""
    values = phase.values.astype(np.float32, copy=False)
    phase = replace(phase, values=values, sigma=phase.sigma.astype(np.float32, copy=False))
    terms = None
    if settings.aberration:
        order = settings.aberration_order
        terms = build_aberration_basis(values.shape, settings.aberration, order)[1:]
    elif settings.remove_tilt:
        terms = build_tilt_terms(values.shape)
    elif settings.reference is None:
        return LevelledPhase(values, phase), np.zeros(0)
    valid = np.isfinite(values)
    fit_area: BoolArray | None = None
    if settings.aberration_mask:
        fit_area = read_mask(settings.aberration_mask, shape=values.shape) & valid
        if not fit_area.any():
            raise InputError(f"aberration_mask {settings.aberration_mask} has no valid pixel")
    reference_area = fit_area
    if settings.reference is not None:
        reference_area = build_reference_mask(settings.reference, valid)
    levelling = level_phase(values, reference_area, terms, fit_area)
    levelled = LevelledPhase(
        levelling.values,
        phase,
        levelling.trend,
        reference_area is not None,
        levelling.is_unreferenced,
    )
    return levelled, levelling.coefficients


def _convert_to_quantities(
    phases: list[LevelledPhase], settings: Settings, pixel_size: PixelSize | None
) -> tuple[list[LevelledPhase], dict[str, Quantity]]:
    """Also return `phases`, to which a still edge adds whole cycles."""
    geometry = settings.geometry
    shape = phases[0].values.shape
    factors = geometry.compute_factor_maps(shape, pixel_size) * _compute_path_per_radian(settings)
    shears = settings.shear_vectors
    if len(shears) == 1:
        return measure_one_shear(
            phases[0], factors[0, 0], shears[0], pixel_size, settings.still_edge
        )
    if shears:
        reference_area = None
        if settings.reference is not None:
            reference_area = build_reference_mask(settings.reference, np.ones(shape, bool))
        return measure_two_shears(
            phases, factors[0, 0], shears, pixel_size, settings.still_edge, reference_area
        )
    if geometry.direction_count > 1:
        quantities = {
            f"displacement_{axis}": combine_phases(phases, axis_factors)
            for axis, axis_factors in zip("xyz", factors, strict=True)
        }
        if pixel_size:
            gradient = VectorGradient(phases, factors[:2], pixel_size)
            quantities |= gradient.compute_tensor("strain")
            quantities |= zip(
                _PRINCIPAL_NAMES, gradient.compute_principal_components(), strict=True
            )
        return phases, quantities
    quantities = {_get_scalar_name(settings): combine_phases(phases, factors[0])}
    if geometry.is_dual_beam and pixel_size:
        x, y, _ = geometry.motion_direction.tolist()
        gradient = VectorGradient(phases, np.concatenate([x * factors, y * factors]), pixel_size)
        quantities[_get_strain_name(settings)] = gradient.compute_normal_component(math.atan2(y, x))
    return phases, quantities


def _compute_path_per_radian(settings: Settings) -> float:
    """The length that multiplies the geometry's factors, in metres."""
    assert settings.wavelength is not None
    if settings.transmission:
        # The phase falls along the path, and the factor of 1/2 for a reflection does not apply.
        return -2 * settings.wavelength / TWO_PI
    if settings.second_wavelength:
        return 1 / (1 / settings.second_wavelength - 1 / settings.wavelength) / TWO_PI
    return settings.wavelength / TWO_PI


def _get_scalar_name(settings: Settings) -> str:
    if settings.transmission:
        return "optical_path"
    return "height" if settings.second_wavelength else "displacement"


def _get_strain_name(settings: Settings) -> str:
    x, y, _ = abs(settings.geometry.motion_direction)
    if min(x, y) > math.sin(_MAX_AXIS_ANGLE):
        return "strain"
    return "strain_xx" if x > y else "strain_yy"
