"""Velocity from displacement against time."""

from functools import cache

import numpy as np

from unspeckle.core.arrays import FloatArray

VELOCITY_FILTER_RADIUS = 12  # frames on each side
_MIN_FILTER_RADIUS = 3


def compute_velocity(displacement: FloatArray, frame_rate: float, frames: range) -> FloatArray:
    """Differentiate over time, accurate to 0.5% up to 0.4 times the frame rate.

    A central difference would read 17% low at a sixth of the frame rate. Near either end, and near
    a frame that is all NaN, the band narrows; within three frames the result is NaN.

    Args:
        displacement: Metres, of shape [frames, rows, columns].
        frame_rate: In Hz.
        frames: The indices at which to differentiate.

    Returns:
        Float32 metres per second, of shape [len(frames), rows, columns].
    """
    gaps = np.flatnonzero(np.r_[True, np.isnan(displacement).all((1, 2)), True]) - 1
    velocities = np.full((len(frames), *displacement.shape[1:]), np.nan, np.float32)
    for velocity, frame in zip(velocities, frames, strict=True):
        radius = min(int(abs(gaps - frame).min()) - 1, VELOCITY_FILTER_RADIUS)
        if radius >= _MIN_FILTER_RADIUS:
            window = displacement[frame - radius : frame + radius + 1]
            kernel = _design_differentiator(radius) * np.float32(frame_rate)
            velocity[:] = np.tensordot(kernel, window, 1)
    return velocities


@cache
def _design_differentiator(radius: int) -> FloatArray:
    """The odd filter with the least relative error over the widest band that `radius` allows."""
    angles = 2 * np.pi * np.linspace(1e-3, 0.5 - 1.1 / (radius + 0.5), 200)
    weights = 1 + 10 * (angles < 0.1)  # accuracy matters most for slow motion
    response = 2 * np.sin(np.outer(angles, np.arange(1, radius + 1))) / angles[:, None]
    taps = np.linalg.lstsq(response * weights[:, None], weights)[0]
    return np.concatenate([-taps[::-1], [0], taps]).astype(np.float32)
