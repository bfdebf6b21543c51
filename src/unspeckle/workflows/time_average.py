"""The branch of the chain for time-average recordings: two fields to a vibration amplitude."""

from collections.abc import Sequence

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import TWO_PI
from unspeckle.measurement.time_average import estimate_modulation_depth
from unspeckle.workflows.acquisition import Acquisition, State, compute_exposure_ratio
from unspeckle.workflows.settings import Settings

_INAPPLICABLE_SETTINGS = (
    "shear",
    "reference",
    "remove_tilt",
    "aberration",
    "transmission",
    "second_wavelength",
    "flip_sign",
    "method",
    "model",
)


def compute_vibration_maps(
    acquisition: Acquisition[Settings], states: Sequence[State], mask: BoolArray | None
) -> dict[str, FloatArray | BoolArray]:
    """Compute the amplitude of a harmonic vibration, with its uncertainty.

    Args:
        acquisition: That of the two states, with the measurement's settings.
        states: The still state and the vibrating one.
        mask: True where the data is valid, [rows, columns].

    Returns:
        Maps of [rows, columns] by variable name: "vibration_amplitude" and its sigma in metres,
        "modulation_ratio" and "valid".
    """
    settings = acquisition.settings
    for name in filter(settings.is_set, _INAPPLICABLE_SETTINGS):
        raise InputError(f"the input is time-average, to which {name} does not apply")
    if settings.direction_count > 1:
        raise InputError(f"time-average input takes one direction, got {settings.direction_count}")
    assert settings.wavelength is not None
    still, vibrating = states
    gain = compute_exposure_ratio(still, vibrating)
    still_field = still.field if mask is None else still.field * mask
    is_on_sensor = acquisition.reconstruction is None
    is_clipped: BoolArray | bool = False
    if is_on_sensor and still.saturated is not None and vibrating.saturated is not None:
        is_clipped = still.saturated | vibrating.saturated
    depth, sigma, ratio = estimate_modulation_depth(still_field, vibrating.field / gain, is_clipped)
    factors = settings.geometry.compute_factor_maps(depth.shape, acquisition.pixel_size)[0, 0]
    metres_per_radian = (abs(factors) * settings.wavelength / TWO_PI).astype(np.float32)
    return {
        "vibration_amplitude": depth * metres_per_radian,
        "vibration_amplitude_sigma": sigma * metres_per_radian,
        "modulation_ratio": ratio,
        "valid": np.isfinite(depth),
    }
