"""Random scenes: a deformation, an instrument and a part, drawn from wide ranges."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, Shape
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import to_phasor, wrap_phase
from unspeckle.simulation import parts, surfaces
from unspeckle.simulation.camera import apply_instrument_filter, quantise_phase
from unspeckle.simulation.defects import DefectLocation, sample_defects
from unspeckle.simulation.deformations import sample_deformation
from unspeckle.simulation.instrument import Speckle
from unspeckle.simulation.kinds import KINDS as KINDS
from unspeckle.simulation.noise import sample_pupil, simulate_field, simulate_specular_field
from unspeckle.simulation.sampling import sample_complex_noise, sample_log_uniform
from unspeckle.simulation.speckle import Pupil, observe

SIDE_RANGE = (16, 8192)


@dataclass(frozen=True)
class Scene:
    """One simulated measurement and its ground truth. All maps have one shape."""

    truth: FloatArray  # unwrapped radians
    phase: FloatArray  # as measured: wrapped radians, NaN where pixels are missing
    amplitude: FloatArray  # of the complex field that `phase` came from
    scored: BoolArray  # where the truth can be known: on the part, and not across a crack
    defects: BoolArray  # the neighbourhoods of the small defects
    defect_locations: list[DefectLocation]
    glints: BoolArray  # the saturated pixels


def check_scene(shape: Shape, kind: str) -> None:
    if kind not in KINDS:
        raise InputError(f"kind must be one of {', '.join(KINDS)}, got {kind!r}")
    shortest, longest = SIDE_RANGE
    if len(shape) != 2 or not all(shortest <= n <= longest for n in shape):
        raise InputError(f"a scene has two sides of {shortest} to {longest} pixels, got {shape}")


def simulate_scene(
    shape: Shape, rng: np.random.Generator, kind: str = "mixed", like: Speckle | None = None
) -> Scene:
    """Draw a random scene.

    Args:
        shape: The row and column counts.
        rng: The source of all random numbers.
        kind: One of `KINDS`.
        like: The noise of a measured map, which replaces that of `kind`.
    """
    check_scene(shape, kind)
    traits = KINDS[kind].sample_traits(rng)
    if like:
        traits -= {"specular", "faint", "decorrelated"}
    if "specular" in traits:
        scene = _simulate_specular_scene(shape, traits, rng)
    else:
        scene = _simulate_speckle_scene(shape, traits, rng, like)
    if "missing" in traits:
        scene = _remove_pixels(scene, parts.sample_present_pixels(shape, rng))
    if "masked" in traits:
        scene = _remove_pixels(scene, parts.sample_outline(shape, rng))
    return replace(scene, defects=scene.defects & scene.scored)


def simulate_indexed_scene(shape: Shape, kind: str, seed: int, index: int) -> Scene:
    """Return scene `index` of a seeded sequence, which no training run ever draws."""
    return simulate_scene(shape, np.random.default_rng([seed, index, *kind.encode()]), kind)


def _remove_pixels(scene: Scene, present: BoolArray) -> Scene:
    phase = np.where(present, scene.phase, np.nan)
    return replace(scene, phase=phase, scored=scene.scored & present)


def _simulate_speckle_scene(
    shape: Shape, traits: set[str], rng: np.random.Generator, like: Speckle | None
) -> Scene:
    if "clean" in traits:
        traits = traits - {"smoothed", "gaussian", "glints"}
    if "smoothed" in traits:
        # Instruments smooth because their maps are noisy, and no roughness survives that.
        traits = (traits - {"rough"}) | ({"severe"} if rng.random() < 0.45 else set())
    pupil = Pupil((1, 1)) if traits & {"clean", "gaussian"} else sample_pupil(traits, rng)
    smoothing = rng.uniform(0.8, 3) ** 2 if "smoothed" in traits else 0.0
    coherence = None
    if like:
        traits = traits - {"clean", "gaussian", "shearography"}
        y_grain, x_grain, smoothing = (
            x * sample_log_uniform(rng, 0.85, 1.18)
            for x in (like.grain_down, like.grain_across, like.smoothing)
        )
        pupil = Pupil((y_grain, x_grain), like.turn)
        coherence = rng.uniform(like.low_coherence, like.high_coherence)
        coherence **= sample_log_uniform(rng, 0.7, 1.4)
    grain = math.sqrt(math.prod(pupil.grain))
    # An instrument that resolves the surface far better than its pixels do adds no blur.
    if rng.random() < (0.45 if "dense" in traits else 0.2):
        traits = traits | {"unblurred"}
    truth = sample_deformation(shape, traits, _get_max_slope(traits, grain, smoothing), rng)

    blur = max(1.5, 0.5 * max(pupil.grain), smoothing)
    scored = np.full(shape, "decorrelated" not in traits)
    defects = sample_defects(shape, traits, max(2.4, 0.9 * grain, 1.5 * smoothing), rng)
    truth += defects.phase
    if "cracks" in traits:
        opening, distance = surfaces.sample_crack(shape, rng)
        truth += opening
        scored &= distance > blur

    field = simulate_field(truth, traits, pupil, rng, coherence)
    if "edges" in traits:
        part = parts.sample_outline(shape, rng)
        background, background_phase = _sample_background(shape, traits, pupil, rng)
        field = np.where(part, field, background)
        if background_phase is None:
            scored &= part
        else:
            truth = np.where(part, truth, background_phase)
            window = 1 + 2 * round(blur)
            scored &= ndimage.maximum_filter(part, window) == ndimage.minimum_filter(part, window)
            defects.neighbourhood[:] &= part
    glints = np.zeros(shape, bool)
    if "glints" in traits:
        # A saturated pixel does not modulate, so the instrument reports one fixed phase for it.
        saturated = to_phasor(np.full(1, rng.uniform(-np.pi, np.pi)))
        if rng.random() < 0.4:
            saturated = saturated + sample_complex_noise(shape, rng) * rng.uniform(0, 0.35)
        glints = parts.sample_glints(shape, rng)
        field = np.where(glints, saturated * sample_log_uniform(rng, 0.05, 1), field)
    if smoothing:
        field = apply_instrument_filter(field, smoothing, int(rng.integers(1, 4)))

    phase = np.angle(field)
    if "clean" not in traits and rng.random() < (0.7 if smoothing else 0.3):
        phase = wrap_phase(quantise_phase(phase, int(rng.choice([64, 195, 256, 256]))))
    return Scene(truth, phase, abs(field), scored, defects.neighbourhood, defects.locations, glints)


def _get_max_slope(traits: set[str], grain: float, smoothing: float) -> float:
    """Return rad/px. Fringes finer than the blur or the instrument's filter cannot be recovered."""
    slope_per_grain = 4.4 if "dense" not in traits else 8.5 if "unblurred" in traits else 5.2
    nyquist_limit = 3 if "clean" in traits else 2.4
    return min(nyquist_limit, slope_per_grain / grain, 1.2 / max(smoothing, 0.1))


def _sample_background(
    shape: Shape, traits: set[str], pupil: Pupil, rng: np.random.Generator
) -> tuple[ComplexArray, float | None]:
    """Return the field around the part, and its phase if it is a fixture or a blanked area."""
    flat = np.zeros(shape, np.float32)
    family = rng.random()
    if family < 0.5:
        return sample_complex_noise(shape, rng) * sample_log_uniform(rng, 0.01, 1), None
    if family < 0.72:
        return observe(flat, rng, pupil=pupil, coherence=0) * sample_log_uniform(rng, 0.05, 1), None
    phase = rng.uniform(-np.pi, np.pi)
    if family < 0.9:
        return simulate_field(flat + phase, traits, pupil, rng), phase
    return to_phasor(flat + phase), phase


def _simulate_specular_scene(shape: Shape, traits: set[str], rng: np.random.Generator) -> Scene:
    """The noise is Gaussian, so a bump far above its RMS is a feature and never a dark speckle."""
    pupil = sample_pupil(traits, rng)
    grain = max(pupil.grain)
    truth = sample_deformation(shape, traits, min(2.4, 3.5 / grain), rng)
    if rng.random() < 0.35:
        truth *= sample_log_uniform(rng, 0.005, 0.3)
    noise_level = sample_log_uniform(rng, 0.004, 0.8)
    defects = sample_defects(shape, traits, max(2.4, 0.25 * grain), rng)
    min_scale = min(max(2 * noise_level, 0.03), 0.9)
    truth += defects.phase * sample_log_uniform(rng, min_scale, min(40 * min_scale, 1))
    is_blurred = rng.random() < 0.55
    if is_blurred and rng.random() < 0.3:
        truth += parts.sample_outline(shape, rng) * np.float32(rng.normal(0, 1))  # an etched step
    clean_field, field = simulate_specular_field(truth, pupil, noise_level, is_blurred, rng)
    # What the pupil removed cannot be recovered, so the truth is the phase that passed it.
    truth += np.angle(clean_field * to_phasor(-truth))
    phase = np.angle(field)
    if rng.random() < 0.15:
        phase = wrap_phase(quantise_phase(phase, 256))
    scored = np.abs(clean_field) > 0.4
    glints = np.zeros(shape, bool)
    return Scene(truth, phase, abs(field), scored, defects.neighbourhood, defects.locations, glints)
