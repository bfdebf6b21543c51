"""The noise of one real instrument, as far as a simulation has to match it."""

import math
from dataclasses import dataclass

from unspeckle.core.exceptions import InputError


@dataclass(frozen=True)
class Speckle:
    """The noise in one map. Lengths are pixels."""

    grain_down: float  # as in `Pupil`: along y, before the rotation by `turn` radians
    grain_across: float
    turn: float
    low_coherence: float  # the 10th percentile over the map
    high_coherence: float  # the 90th percentile
    smoothing: float = 0.0  # the sigma of the instrument's own filter

    def __post_init__(self) -> None:
        if not 0 < self.low_coherence <= self.high_coherence < 1:
            raise InputError(
                "low_coherence and high_coherence must increase within (0, 1), "
                f"got {self.low_coherence} and {self.high_coherence}"
            )
        if not (min(self.grain_down, self.grain_across) >= 1 and 0 <= self.smoothing <= 30):
            raise InputError(
                "grain_down and grain_across must be at least 1 pixel and smoothing from 0 to 30, "
                f"got {self.grain_down}, {self.grain_across} and {self.smoothing}"
            )

    def __str__(self) -> str:
        coherence = f"coherence {self.low_coherence:.3g} to {self.high_coherence:.3g}"
        if self.smoothing:
            return f"already smoothed over {self.smoothing:.1f} pixels, {coherence}"
        grain = f"grain {self.grain_down:.1f} x {self.grain_across:.1f} pixels"
        if self.grain_down > 1.2 * self.grain_across:
            grain += f", long axis {abs(math.degrees(self.turn)):.0f} degrees from the vertical"
        return f"{grain}, {coherence}"
