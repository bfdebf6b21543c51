"""Closed-form panels for the detector's tests. They share no shape with the training simulator."""

import numpy as np

from unspeckle.denoising.estimation import estimate
from unspeckle.inspection.detection import detect_defects
from unspeckle.simulation.speckle import Pupil, observe
from unspeckle.unwrapping.solving import unwrap_regions

SHAPE = (192, 224)
SHEAR = (10, 0)  # pixels, as (x, y)
PIXEL_SIZE = 0.5e-3
Y, X = np.indices(SHAPE)


def make_blister(x0, y0, length, width=None, angle=0.0):
    """A clamped elliptical plate of unit height."""

    def compute_deflection(x, y):
        position = (x - x0 + 1j * (y - y0)) * np.exp(-1j * angle)
        square = (2 * position.real / length) ** 2 + (2 * position.imag / (width or length)) ** 2
        return np.maximum(1 - square, 0) ** 2

    return compute_deflection


def compute_sheared_phase(deflection, peak, shear=SHEAR, shape=SHAPE):
    y, x = np.indices(shape)
    dx, dy = np.array(shear) / 2
    phase = deflection(x + dx, y + dy) - deflection(x - dx, y - dy)
    return peak * phase / abs(phase).max()


def record_shearogram(phase=None, seed=0, coherence=0.97, bending=1.0):
    """Add global bending and speckle noise to `phase`."""
    phase = np.zeros(SHAPE) if phase is None else phase
    y, x = np.indices(phase.shape) / max(phase.shape)
    phase = phase + 4 * bending * np.sin(2 * x - 0.8) * np.cos(1.5 * y - 0.9)
    rng = np.random.default_rng(seed)
    optics = {"technique": "shearography", "pupil": Pupil((2.5, 2.5)), "coherence": coherence}
    return np.angle(observe(phase, rng, **optics))


def run_detector(phase, shear=SHEAR, mask=None, **options):
    phase = np.asarray(phase if mask is None else np.where(mask, phase, np.nan), np.float32)
    result = estimate(phase)
    unwrapped = unwrap_regions(result.phase, result.sigma) if result.valid.any() else result.phase
    return detect_defects(
        phase,
        result,
        unwrapped,
        mask=mask,
        pixel_size=(PIXEL_SIZE, PIXEL_SIZE),
        shear=None if shear is None else PIXEL_SIZE * np.array(shear),
        **options,
    )
