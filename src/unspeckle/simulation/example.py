"""The scene behind `unspeckle demo`."""

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.simulation import surfaces
from unspeckle.simulation.camera import Camera
from unspeckle.simulation.speckle import Pupil, observe


def simulate_disbonded_panel(seed: int) -> tuple[FloatArray, FloatArray]:
    """Return the true and the measured shearogram of a panel with two disbonds."""
    shape = (480, 640)
    load, large, small = (
        surfaces.build_gaussian_defect(shape, centre, width, shear_angle=0)[0]
        for centre, width in (((240, 320), 190), ((170, 230), 22), ((330, 450), 8))
    )
    truth = 13 * load + 7 * large + 2 * small
    rng = np.random.default_rng(seed)
    field = observe(
        truth,
        rng,
        technique="shearography",
        pupil=Pupil((2.5, 2.5)),
        coherence=0.9,
        camera=Camera(),
    )
    return truth, np.angle(field)
