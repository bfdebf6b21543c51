"""Convert phase to metres. x runs along the rows, y down the columns, and z towards the camera."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import FloatArray, Shape
from unspeckle.core.exceptions import InputError, InputTypeError
from unspeckle.core.optics import PixelSize, validate_wavelength
from unspeckle.core.phase import TWO_PI

NORMAL = (0.0, 0.0, 1.0)
# An angle in radians, a vector (x, y, z), or a list of those.
type Directions = float | Sequence[Directions] | FloatArray
type Distances = float | Sequence[float] | None
_MIN_SENSITIVITY = 0.02  # a set-up along the normal has 2
_NODE_COUNT = 17  # along each axis, between which a varying sensitivity is interpolated


@dataclass(frozen=True)
class Geometry:
    """The directions of the light and the camera, for each of the phase maps of a measurement.

    Attributes:
        illumination: From the object towards the light. One direction; a list of two, which are the
            beams of an in-plane interferometer; or a list of three or more, one for each phase map,
            of which any may be such a pair.
        observation: From the object towards the camera. One direction, or one for each phase map.
        illumination_distance: From the centre of the map to the light in metres: one number, or one
            for each beam. None is collimated light.
        observation_distance: The same, to the camera. None is a telecentric lens.
        motion: The direction of the motion, which one phase map cannot tell. Default: out of plane,
            or for a pair of beams in the plane of the object.
    """

    illumination: Directions = NORMAL
    observation: Directions = NORMAL
    illumination_distance: Distances = None
    observation_distance: Distances = None
    motion: Directions | None = None

    @property
    def direction_count(self) -> int:
        """The number of phase maps, each of which has its own sensitivity direction."""
        return max(len(self._beams), len(self._cameras))

    @property
    def is_dual_beam(self) -> bool:
        """Whether this is one in-plane interferometer."""
        return self.direction_count == 1 and len(self._beams[0]) == 2

    @property
    def is_uniform(self) -> bool:
        """Whether the sensitivity is the same at every pixel."""
        return self.illumination_distance is None and self.observation_distance is None

    @cached_property
    def motion_direction(self) -> FloatArray:
        """The unit vector (x, y, z) of the displacement that a single phase map measures."""
        if self.motion is not None:
            return _normalise_direction(self.motion, "motion")
        if not self.is_dual_beam:
            return np.array(NORMAL)
        in_plane = (self._beams[0][0] - self._beams[0][1]) * (1, 1, 0)
        sign = np.sign(in_plane[abs(in_plane).argmax()])
        return np.asarray(sign * in_plane / max(float(np.linalg.norm(in_plane)), 1e-12))

    def compute_sensitivities(self, positions: FloatArray) -> FloatArray:
        """Return the change of optical path for a unit displacement along x, y and z.

        Args:
            positions: Points (x, y, z) from the centre of the map, in metres, of shape [..., 3].

        Returns:
            Dimensionless vectors of shape [..., directions, 3].
        """
        if {len(self._beams), len(self._cameras)} - {1, self.direction_count}:
            raise InputError(
                f"illumination has {len(self._beams)} sensitivity directions and observation has "
                f"{len(self._cameras)}; give one observation, or one for each"
            )
        sources = [beam for group in self._beams for beam in group]
        rays = iter(_trace_rays(sources, self.illumination_distance, positions, "illumination"))
        lights = [[next(rays) for _ in group] for group in self._beams]
        cameras = _trace_rays(self._cameras, self.observation_distance, positions, "observation")
        vectors = []
        for index in range(self.direction_count):
            first_beam, *other_beams = lights[index % len(lights)]
            # Two beams share the path to the camera, which cancels.
            second_ray = -other_beams[0] if other_beams else cameras[index % len(cameras)]
            vectors.append(first_beam + second_ray)
        return np.stack(vectors, -2)

    def compute_factors(self, positions: FloatArray) -> FloatArray:
        """Return the displacement for a unit change of optical path in each phase map.

        Args:
            positions: As for `compute_sensitivities`, of shape [..., 3].

        Returns:
            Of shape [..., components, directions]. The components are x, y and z for several
            directions, and otherwise the one along `motion_direction`.
        """
        sensitivities = self.compute_sensitivities(positions)
        if self.direction_count == 1:
            projection = sensitivities @ self.motion_direction[:, None]
            if abs(projection).min() < _MIN_SENSITIVITY or np.ptp(np.sign(projection)):
                raise InputError(
                    "these directions of illumination and observation are insensitive to motion "
                    f"along {self.motion_direction.round(3).tolist()}"
                )
            return np.asarray(1 / projection)
        if self.motion is not None:
            raise InputError("several directions give the whole vector; omit motion")
        if np.any(np.linalg.matrix_rank(sensitivities, _MIN_SENSITIVITY) < 3):
            raise InputError(
                "the 3-D vector needs three sensitivity directions that are not in one plane"
            )
        return np.linalg.pinv(sensitivities)

    def compute_factor_maps(self, shape: Shape, pixel_size: PixelSize | None) -> FloatArray:
        """Evaluate `compute_factors` over a map.

        Args:
            shape: The map's rows and columns.
            pixel_size: A pixel's height and width in metres; needed unless `is_uniform`.

        Returns:
            Float32 of shape [components, directions, rows, columns]. If `is_uniform`, the last two
            axes have length 1.
        """
        if self.is_uniform:
            return self.compute_factors(np.zeros(3)).astype(np.float32)[..., None, None]
        if pixel_size is None:
            raise InputError("a distance to the light or the camera needs pixel_size")
        from scipy.interpolate import CubicSpline

        extents = np.multiply(shape, pixel_size)
        y, x = (np.linspace(-extent / 2, extent / 2, _NODE_COUNT) for extent in extents)
        positions = np.stack(np.broadcast_arrays(x, y[:, None], 0), -1)
        factors = np.moveaxis(self.compute_factors(positions), (0, 1), (2, 3))
        for axis, nodes, count, spacing in zip((2, 3), (y, x), shape, pixel_size, strict=True):
            factors = CubicSpline(nodes, factors, axis)(
                (np.arange(count) - (count - 1) / 2) * spacing
            )
        return np.ascontiguousarray(factors, np.float32)

    @cached_property
    def _beams(self) -> list[list[FloatArray]]:
        """For each entry of `illumination`, the unit vectors of its one or two beams."""
        entries = _list_directions(self.illumination)
        groups = [entries] if len(entries) == 2 else [_list_directions(x) for x in entries]
        if not groups or not all(len(group) in (1, 2) for group in groups):
            raise InputError(
                f"each illumination must be a direction or a pair of them, got {self.illumination}"
            )
        return [[_validate_ray(beam, "illumination") for beam in group] for group in groups]

    @cached_property
    def _cameras(self) -> list[FloatArray]:
        return [_validate_ray(x, "observation") for x in _list_directions(self.observation)]


def displacement(
    unwrapped: ArrayLike,
    *,
    wavelength: float,
    illumination: Directions = NORMAL,
    observation: Directions = NORMAL,
    motion: Directions | None = None,
) -> FloatArray:
    """Convert a phase change to displacement, positive towards the camera.

    Args:
        unwrapped: Radians of any shape; or [directions, ...] for three or more directions.
        wavelength: In metres.
        illumination: From the object towards the light, as (x, y, z) of any length, or as an angle
            in radians from the normal towards x. A list of two is a dual-beam interferometer, which
            measures in-plane displacement. For several maps, give one direction for each.
        observation: The same, from the object towards the camera.
        motion: One map shows one component, so the object is taken to move along this (x, y, z).
            The default is out of plane, or for two beams in plane.

    Returns:
        Float32 metres, NaN where there is no data. For several directions it has the components
        x, y and z on its first axis.

    >>> round(float(displacement([[2 * np.pi]], wavelength=532e-9)[0, 0]) * 1e9)
    266
    """
    scale = validate_wavelength(wavelength) / TWO_PI
    geometry = Geometry(illumination, observation, motion=motion)
    factors = geometry.compute_factors(np.zeros(3))
    return _apply_factors(scale * factors, convert_to_float_map(unwrapped, "unwrapped"), geometry)


def displacement_sigma(
    sigma: ArrayLike,
    *,
    wavelength: float,
    illumination: Directions = NORMAL,
    observation: Directions = NORMAL,
    motion: Directions | None = None,
) -> FloatArray:
    """Convert the standard uncertainty of a phase to that of `displacement`.

    Args:
        sigma: Radians, of the shape of the phase. The errors of several maps are independent.
        wavelength: In metres. It counts as exact, as the directions do.
        illumination: As for `displacement`.
        observation: As for `displacement`.
        motion: As for `displacement`.

    Returns:
        Float32 metres, of the shape of the displacement.
    """
    scale = validate_wavelength(wavelength) / TWO_PI
    geometry = Geometry(illumination, observation, motion=motion)
    variance = np.square(convert_to_float_map(sigma, "sigma"))
    factors = geometry.compute_factors(np.zeros(3))
    return np.sqrt(_apply_factors(factors**2, variance, geometry)) * scale


def convert_to_float_map(values: ArrayLike, name: str) -> FloatArray:
    """Return `values`, the argument called `name`, as a new float32 array with NaN for no data."""
    data = np.asanyarray(values)
    if data.dtype.kind not in "iuf":
        raise InputTypeError(f"{name} must be real numbers, got {data.dtype}")
    result: FloatArray = np.ma.filled(data.astype(np.float32), np.nan)
    result[np.isinf(result)] = np.nan
    return result


def _apply_factors(factors: FloatArray, maps: FloatArray, geometry: Geometry) -> FloatArray:
    if geometry.is_dual_beam and maps.ndim == 3 and len(maps) == 2:
        raise InputError(
            "two illumination directions are the beams of one in-plane interferometer, but there "
            "are two maps; pass one map at a time, or three directions for the 3-D vector"
        )
    if geometry.direction_count == 1:
        maps *= factors.item()
        return maps
    if maps.shape[:1] != (geometry.direction_count,):
        raise InputError(
            f"{geometry.direction_count} directions need as many maps, got shape {maps.shape}"
        )
    return np.tensordot(factors.astype(np.float32), maps, 1)


def _list_directions(directions: Directions) -> list[Directions]:
    """A number is one angle and three numbers are one vector; any other sequence is a list."""
    if isinstance(directions, np.ndarray):
        directions = directions.tolist()
    if not isinstance(directions, Sequence) or isinstance(directions, str):
        return [directions]
    is_vector = len(directions) == 3 and all(map(np.isscalar, directions))
    return [directions] if is_vector else list(directions)


def _validate_ray(direction: Directions, name: str) -> FloatArray:
    vector = _normalise_direction(direction, name)
    if vector[2] < 0:
        raise InputError(
            f"{name} must point away from the object's face, with z positive, got {direction}"
        )
    return vector


def _normalise_direction(direction: Directions, name: str) -> FloatArray:
    message = f"{name} must be an angle in radians or a direction (x, y, z), got {direction}"
    try:
        vector = np.asarray(direction, float)
    except ValueError:
        raise InputError(message) from None
    if vector.ndim == 0:
        if not abs(vector) <= np.pi / 2:
            raise InputError(f"{name} as an angle must be radians within ±π/2, got {direction}")
        return np.array([np.sin(vector), 0, np.cos(vector)])
    if vector.shape != (3,) or not 0 < np.linalg.norm(vector) < np.inf:
        raise InputError(message)
    return np.asarray(vector / np.linalg.norm(vector))


def _trace_rays(
    directions: Sequence[FloatArray], distances: Distances, positions: FloatArray, name: str
) -> list[FloatArray]:
    """The unit vectors from `positions` to the points at `distances` along `directions`."""
    if distances is None:
        return [np.broadcast_to(direction, positions.shape) for direction in directions]
    if np.shape(distances) not in ((), (len(directions),)) or np.min(distances) <= 0:
        raise InputError(
            f"{name}_distance must be one positive length, or one for each of the "
            f"{len(directions)} directions, got {distances}"
        )
    points = np.reshape(distances, (-1, 1)) * np.array(directions)
    rays = [point - positions for point in points]
    return [ray / np.linalg.norm(ray, axis=-1, keepdims=True) for ray in rays]
