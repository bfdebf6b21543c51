"""The phase along a line."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from unspeckle.core.arrays import FloatArray
from unspeckle.core.optics import PixelSize
from unspeckle.core.phase import wrap_phase
from unspeckle.inspection.maps import InspectionMaps


class Profile(NamedTuple):
    """Samples along a line, each of shape [samples]; NaN where there is no data.

    Attributes:
        distance: From the start of the line, in millimetres, or in pixels without a pixel size.
        local_phase: The de-noised phase less the global deformation, in radians.
        raw_phase: The same with its noise.
    """

    distance: FloatArray
    local_phase: FloatArray
    raw_phase: FloatArray


def measure_distance(start: ArrayLike, end: ArrayLike, pixel_size: PixelSize | None) -> float:
    """Return the length of a line in millimetres, or in pixels without a pixel size.

    Args:
        start: As (row, column) in pixels.
        end: As (row, column) in pixels.
        pixel_size: A pixel's height and width on the part, in metres.
    """
    scale = 1 if pixel_size is None else 1e3 * np.array(pixel_size)
    return float(np.linalg.norm((np.asarray(end, float) - np.asarray(start, float)) * scale))


def sample_profile(
    maps: InspectionMaps, start: ArrayLike, end: ArrayLike, pixel_size: PixelSize | None
) -> Profile:
    """Sample the local phase about once a pixel along a line.

    Args:
        maps: The maps to sample.
        start: As (row, column) in pixels on the part.
        end: As (row, column) in pixels on the part.
        pixel_size: A pixel's height and width on the part, in metres.
    """
    sample_count = round(measure_distance(start, end, None) / maps.step) + 2
    points = np.linspace(np.asarray(start, float), np.asarray(end, float), sample_count)
    coordinates = ((points - maps.origin) / maps.step).T
    local_phase, phase, raw_phase = (
        ndimage.map_coordinates(values, coordinates, order=0, mode="grid-constant", cval=np.nan)
        for values in (maps.local_phase, maps.phase, maps.raw_phase)
    )
    distance = np.linspace(0, measure_distance(start, end, pixel_size), sample_count)
    return Profile(distance, local_phase, local_phase + wrap_phase(raw_phase - phase))
