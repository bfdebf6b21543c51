"""The validation of optical quantities. Lengths are metres."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import InputError

Shear = float | Sequence[float] | FloatArray  # along x, or (x, y)
PixelSize = tuple[float, float]  # a pixel's height and width


def validate_wavelength(wavelength: float | None) -> float:
    """Return `wavelength` as a float, or raise if it is not a plausible number of metres."""
    if wavelength is None:
        raise InputError("wavelength is missing; pass it in metres, such as 532e-9")
    if not 100e-9 <= wavelength <= 1e-3:
        raise InputError(f"wavelength must be in metres, such as 532e-9, got {wavelength}")
    return float(wavelength)


def validate_pixel_size(pixel_size: ArrayLike | None) -> PixelSize:
    """Return `pixel_size`, one number or (height, width) in metres, as (height, width)."""
    if pixel_size is None:
        raise InputError("pixel_size is missing; pass it in metres, such as 6.8e-6")
    sizes = np.asarray(pixel_size, float)
    if sizes.shape not in ((), (2,)) or not np.all((sizes >= 1e-9) & (sizes <= 0.05)):
        raise InputError(
            "pixel_size must be in metres, as one number such as 6.8e-6 or as (height, width), "
            f"got {pixel_size}"
        )
    height, width = np.broadcast_to(sizes, 2).tolist()
    return height, width


def validate_shear(shear: Shear | None) -> FloatArray:
    """Return `shear`, one number along x or (x, y) in metres, as (x, y)."""
    vector = np.asarray(np.nan if shear is None else shear, float)
    vector = np.array([vector, 0]) if vector.ndim == 0 else vector
    if vector.shape != (2,) or not 1e-8 < np.hypot(*vector) < 0.5:
        raise InputError(
            f"shear must be metres on the object, such as 0.005 or (0.003, 0.003), got {shear}"
        )
    return vector
