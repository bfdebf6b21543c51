"""The shearography paper's deformations and noise. Equation numbers are the paper's."""

import numpy as np

from unspeckle.core.arrays import ComplexArray, FloatArray, Shape
from unspeckle.core.phase import GREY_HALF_RANGE, to_phasor
from unspeckle.simulation.sampling import sample_log_uniform
from unspeckle.simulation.speckle import Pupil, simulate_speckle_pair
from unspeckle.simulation.surfaces import compute_gaussian, compute_peaks

SIDE = 480
WAVELENGTH = 632.8e-9
CARRE_STEPS = np.array([-3, -1, 1, 3]) * np.pi / 4


def convert_height_to_phase(height: FloatArray, incidence: float) -> FloatArray:
    """Eq. 14: the phase of a `height` in metres, lit at `incidence` radians from the normal."""
    return height * float(2 * np.pi / WAVELENGTH * (1 + np.cos(incidence)))


def compute_sheared_bulge(
    shape: Shape, centre: tuple[float, float], width: float, shear: float, unit: float
) -> FloatArray:
    """Eq. 15-16, sheared along the rows. Lengths are pixels, and G counts `unit` metres."""
    y, x = (np.arange(n) - position for n, position in zip(shape, centre, strict=True))
    y_profile, x_profile = (compute_gaussian((u / width) ** 2) for u in (y, x))
    slope = np.outer(y_profile, -x / width**2 * x_profile) * 600 / (2 * np.pi * width**2) * unit
    return convert_height_to_phase((slope * shear).astype(np.float32), 0)


def sample_deformation(rng: np.random.Generator) -> FloatArray:
    """The true phase of a `peaks` variant or of a sheared bulge, with a random constant."""
    if rng.random() < 0.5:
        x = np.linspace(-3, 3, SIDE, dtype=np.float32)
        terms = rng.uniform(-1.3, 1.3, 3) * (rng.permutation(3) < rng.integers(2, 4))
        height = compute_peaks(x, x[:, None], tuple(terms.tolist())) * sample_log_uniform(
            rng, 0.04e-6, 0.2e-6
        )
        phase = convert_height_to_phase(height, rng.uniform(0, np.pi / 4))
    else:
        centre = SIDE / 2 + rng.uniform(-80, 80, 2)
        width = rng.uniform(10, 80)
        shear = rng.uniform(20, 60)
        # In any one unit, narrow bulges would alias and wide ones would have no fringes.
        steepest = 4 * np.pi / WAVELENGTH * shear * 600 / (2 * np.pi * width**4)
        unit = sample_log_uniform(rng, 0.1, 0.7) / steepest
        phase = compute_sheared_bulge((SIDE, SIDE), (centre[0], centre[1]), width, shear, unit)
    return phase + rng.uniform(-np.pi, np.pi)


def add_gamma_noise(
    image: FloatArray, scale: float, sigma: float, rng: np.random.Generator
) -> FloatArray:
    """Eq. 17-19, on the 8-bit image of a sine or cosine. `sigma` is in grey levels."""
    grey = (image + 1) * GREY_HALF_RANGE * rng.gamma(1, scale, image.shape)
    grey = np.clip(np.round(grey + rng.normal(0, sigma, image.shape)), 0, 255)
    noisy: FloatArray = (grey / GREY_HALF_RANGE - 1).astype(np.float32)
    return noisy


def simulate_correlation_fringes(
    truth: FloatArray, grain: float, rng: np.random.Generator
) -> FloatArray:
    """Eq. 1-6 and 20: four fringe patterns at `CARRE_STEPS`, through a pupil of 1/`grain`."""
    pupil = Pupil((grain, grain))
    (one, one_loaded), (other, other_loaded) = (
        simulate_speckle_pair(sign * truth / 2, pupil, 1.0, rng) for sign in (-1, 1)
    )
    loaded = abs(one_loaded + other_loaded * to_phasor(CARRE_STEPS)[:, None, None]) ** 2
    fringes: FloatArray = (loaded - abs(one + other) ** 2) ** 2
    return fringes


def add_aperture_speckle(truth: FloatArray, grain: float, rng: np.random.Generator) -> FloatArray:
    """The wrapped phase read from those fringes. They are dark at zero phase, hence the minus."""
    fringes = simulate_correlation_fringes(truth, grain, rng)
    field: ComplexArray = np.tensordot(to_phasor(-CARRE_STEPS), fringes, 1)
    return np.angle(-field)
