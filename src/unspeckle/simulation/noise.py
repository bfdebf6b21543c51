"""Random instruments: the pupil, the coherence and the detection that turn a phase into a field."""

from dataclasses import replace

import numpy as np
from scipy import fft

from unspeckle.core.arrays import ComplexArray, FloatArray
from unspeckle.core.phase import to_phasor
from unspeckle.simulation.camera import Camera
from unspeckle.simulation.sampling import sample_complex_noise, sample_log_uniform
from unspeckle.simulation.speckle import Pupil, Technique, observe
from unspeckle.simulation.surfaces import sample_gaussian_field

_FFT_MARGIN = 32  # pixels


def sample_pupil(traits: set[str], rng: np.random.Generator) -> Pupil:
    if "specular" in traits:
        grain = sample_log_uniform(rng, *((2.5, 14) if rng.random() < 0.8 else (1, 2.5)))
    elif "faint" in traits:
        grain = sample_log_uniform(rng, 0.9, 2.6)
    elif "coarse" in traits:
        grain = sample_log_uniform(rng, 4, 13)
    elif "fine" in traits:
        grain = sample_log_uniform(rng, 0.9, 2)
    else:
        grain = sample_log_uniform(rng, 1.2, 4.6)
        if "dense" in traits:
            grain = min(grain, sample_log_uniform(rng, 1.6, 4.6))
    pupil = Pupil((grain, grain))
    if rng.random() < (0.55 if "coarse" in traits else 0.3):
        minor_grain = max(grain / sample_log_uniform(rng, 1, 2.6), 1.0)
        angle = rng.uniform(0, np.pi) if rng.random() < 0.3 else rng.integers(4) * np.pi / 2
        pupil = Pupil((minor_grain, grain), float(angle))
    if rng.random() < 0.25:
        pupil = replace(pupil, outline=("square", "half", "soft")[rng.choice(3)])
    return pupil


def simulate_field(
    truth: FloatArray,
    traits: set[str],
    pupil: Pupil,
    rng: np.random.Generator,
    measured_coherence: float | None = None,
) -> ComplexArray:
    """Measure the phase `truth` of a rough surface, with the noise that `traits` asks for."""
    if "clean" in traits:
        return to_phasor(truth)
    if "gaussian" in traits:
        noise = sample_complex_noise(truth.shape, rng) * sample_log_uniform(rng, 0.02, 1.8)
        return to_phasor(truth + noise.real) if rng.random() < 0.5 else to_phasor(truth) + noise
    technique: Technique = "espi" if rng.random() < 0.15 else "holography"
    coherence = _sample_coherence(truth, traits, pupil, rng, measured_coherence)
    if "shearography" in traits:
        # Two speckle fields decorrelate, so each need only lose half as much.
        technique = "shearography"
        coherence = coherence**0.5
    camera: Camera | None = None
    illumination: FloatArray | float = 1.0
    has_camera = technique != "holography" or rng.random() < 0.3
    # A measured coherence includes the camera's noise, and a faint one leaves no room for it.
    if has_camera and not measured_coherence and "faint" not in traits:
        exposure = sample_log_uniform(rng, 8, 50)
        camera = Camera(exposure, exposure * sample_log_uniform(rng, 0.02, 0.4))
        if rng.random() < 0.4:
            illumination = np.exp(0.5 * np.tanh(sample_gaussian_field(truth.shape, 50, rng)) - 0.2)
    is_unblurred = "unblurred" in traits
    field = observe(
        0 * truth if is_unblurred else truth,
        rng,
        technique=technique,
        pupil=pupil,
        coherence=coherence,
        camera=camera,
        illumination=illumination,
    )
    return field * to_phasor(truth) if is_unblurred else field


def _sample_coherence(
    truth: FloatArray,
    traits: set[str],
    pupil: Pupil,
    rng: np.random.Generator,
    measured_coherence: float | None,
) -> FloatArray | float:
    grain = max(pupil.grain)
    if "decorrelated" in traits:
        return 0.0
    if "faint" in traits:
        level = sample_log_uniform(rng, 0.08 + 0.04 * grain, 0.4)
    elif "severe" in traits:
        level = rng.uniform(min(0.22 + 0.025 * grain + 0.06 * ("dense" in traits), 0.6), 0.75)
    else:
        level = 1 - sample_log_uniform(rng, 0.04 if "coarse" in traits else 0.008, 0.3)
    level = measured_coherence or level
    coherence: FloatArray | float = level
    if rng.random() < (0.6 if "coarse" in traits else 0.3):
        field = sample_gaussian_field(truth.shape, sample_log_uniform(rng, 20, 90), rng)
        variation = rng.uniform(0.3, 1.1) * (0.3 if "faint" in traits else 1)
        coherence = level ** np.exp(np.tanh(field) * variation)
    if rng.random() < 0.2:
        # Stains and dust decorrelate small patches.
        field = sample_gaussian_field(truth.shape, sample_log_uniform(rng, 6, 25), rng)
        patches = (1 + np.tanh(2 * (field - rng.uniform(1, 2)))) / 2
        coherence = coherence * (1 - rng.uniform(0.5, 0.95) * patches)
    if rng.random() < 0.15:
        # Steep fringes come with tilt and in-plane motion, which decorrelate the speckle too.
        slope = np.hypot(*np.gradient(truth))
        exponent = np.minimum((slope / (np.quantile(slope[::4, ::4], 0.98) + 1e-6)) ** 2, 1.5)
        coherence = coherence * rng.uniform(0.35, 0.9) ** exponent
    return coherence


def simulate_specular_field(
    truth: FloatArray, pupil: Pupil, noise_level: float, is_blurred: bool, rng: np.random.Generator
) -> tuple[ComplexArray, ComplexArray]:
    """Measure a surface without speckle, under Gaussian noise that `pupil` has band-limited.

    Returns:
        The field without noise, and the field with noise of RMS `noise_level`.
    """
    pads = [
        (_FFT_MARGIN, fft.next_fast_len(n + 2 * _FFT_MARGIN) - n - _FFT_MARGIN) for n in truth.shape
    ]
    inner = tuple(slice(_FFT_MARGIN, _FFT_MARGIN + n) for n in truth.shape)
    field = to_phasor(np.pad(truth, pads, "reflect", reflect_type="odd"))
    transfer = pupil.compute_transfer(field.shape)
    noise = fft.ifft2(sample_complex_noise(field.shape, rng) * transfer, norm="ortho")[inner]
    if is_blurred:
        field = fft.ifft2(fft.fft2(field) * (transfer / transfer.max()))
    field = field[inner]
    illumination: FloatArray | float = 1.0
    if rng.random() < 0.4:
        relief = sample_gaussian_field(truth.shape, sample_log_uniform(rng, 15, 90), rng)
        illumination = np.exp(rng.uniform(0.1, 0.9) * np.tanh(relief))
    return field, field * illumination + noise * noise_level
