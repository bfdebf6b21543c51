"""Speckle imaging: a rough surface seen through a 4-f pupil before and after a deformation."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from scipy import fft

from unspeckle.core.arrays import ComplexArray, FloatArray, Shape
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import to_phasor
from unspeckle.simulation.camera import Camera
from unspeckle.simulation.sampling import sample_complex_noise

Technique = Literal["holography", "espi", "shearography"]
REFERENCE_BEAM = 1.5  # amplitude, relative to the object beam's RMS


@dataclass(frozen=True)
class Pupil:
    """An aperture that passes frequencies up to 1/grain cycles per pixel.

    Attributes:
        grain: The speckle size in pixels along y and x, before the rotation.
        turn: The rotation of the aperture in radians.
        outline: The shape of the aperture; "soft" is a Gaussian.
    """

    grain: tuple[float, float] = (2.5, 2.5)
    turn: float = 0.0
    outline: Literal["round", "square", "half", "soft"] = "round"

    def __post_init__(self) -> None:
        if not all(0 < size <= 100 for size in self.grain):
            raise InputError(f"grain must be above 0 and at most 100 pixels, got {self.grain}")

    def compute_transfer(self, shape: Shape) -> FloatArray:
        """Return the amplitude transfer function on an FFT grid, at unit mean intensity."""
        fy, fx = (fft.fftfreq(n).astype(np.float32) for n in shape)
        cos = float(np.cos(self.turn))
        sin = float(np.sin(self.turn))
        v = (cos * fy[:, None] - sin * fx) * float(self.grain[0])
        u = (sin * fy[:, None] + cos * fx) * float(self.grain[1])
        match self.outline:
            case "round":
                aperture = u * u + v * v <= 1
            case "square":
                aperture = np.maximum(abs(u), abs(v)) <= 1
            case "half":
                aperture = (u >= -0.75) & ((u + 0.75) ** 2 / 3.2 + v * v <= 1)
            case "soft":
                aperture = np.exp(-np.minimum(1.5 * (u * u + v * v), 20))
        gain: FloatArray = aperture.astype(np.float32)
        return gain / float(np.sqrt(np.mean(gain * gain)))


def simulate_speckle_pair(
    change: FloatArray, pupil: Pupil, coherence: FloatArray | float, rng: np.random.Generator
) -> tuple[ComplexArray, ComplexArray]:
    """Return the image-plane fields before and after the surface's phase moves by `change`.

    `coherence` is the correlation of the surface's microstructure between the two states. Steep
    fringes decorrelate the images further, because they shift the light within the pupil.
    """
    # The transform is periodic: a margin keeps one edge's phase away from the other.
    margin = round(4 + 1.5 * max(pupil.grain))
    pads = [(margin, fft.next_fast_len(n + 2 * margin) - n - margin) for n in change.shape]
    inner = tuple(slice(margin, margin + n) for n in change.shape)
    change = np.pad(change, pads, "reflect", reflect_type="odd")
    correlation = np.pad(coherence, pads, "edge") if np.ndim(coherence) else np.float32(coherence)
    before, independent = sample_complex_noise((2, *change.shape), rng)
    after = (
        correlation * before + np.sqrt(1 - correlation * correlation) * independent
    ) * to_phasor(change)
    transfer = pupil.compute_transfer(change.shape)
    first, second = (
        fft.ifft2(fft.fft2(field) * transfer, overwrite_x=True)[inner] for field in (before, after)
    )
    return first, second


def simulate_beams(
    change: FloatArray,
    rng: np.random.Generator,
    technique: Technique,
    pupil: Pupil,
    coherence: FloatArray | float,
    illumination: FloatArray | float = 1.0,
) -> list[tuple[ComplexArray, ComplexArray | float]]:
    """Return, for each state, the object's field and the field that it interferes with."""
    if technique not in get_args(Technique):
        raise InputError(f"technique must be one of {get_args(Technique)}, got {technique!r}")
    if not np.all((np.asarray(coherence) >= 0) & (np.asarray(coherence) <= 1)):
        raise InputError(f"coherence must lie between 0 and 1, got {coherence}")
    change = np.asarray(change, np.float32)
    references: tuple[ComplexArray | float, ...] = (REFERENCE_BEAM, REFERENCE_BEAM)
    if technique == "shearography":
        # The two sheared points lie many grains apart, so their speckle is independent.
        change = change / 2
        references = tuple(
            illumination * f for f in simulate_speckle_pair(-change, pupil, coherence, rng)
        )
    fields = (
        field * illumination for field in simulate_speckle_pair(change, pupil, coherence, rng)
    )
    return list(zip(fields, references, strict=True))


def observe(
    change: FloatArray,
    rng: np.random.Generator,
    *,
    technique: Technique = "holography",
    pupil: Pupil | None = None,
    coherence: FloatArray | float = 0.95,
    camera: Camera | None = None,
    illumination: FloatArray | float = 1.0,
) -> ComplexArray:
    """Simulate the measurement of a phase change.

    Args:
        change: The true unwrapped phase change in radians, of shape [rows, columns].
        rng: The source of all random numbers.
        technique: "holography" records each state's field. "espi" interferes it with a smooth
            reference beam, and "shearography" with a second speckle field from the sheared point;
            both are phase-stepped.
        pupil: The aperture. The default has a grain of 2.5 pixels.
        coherence: The correlation of the two states' microstructure, from 0 to 1; one value or a
            map of the shape of `change`.
        camera: The sensor. None is ideal detection.
        illumination: A factor on the object's amplitude; one value or a map.

    Returns:
        The complex field of the shape of `change`, whose angle is the noisy wrapped phase.
    """
    states = []
    for field, reference in simulate_beams(
        change, rng, technique, pupil or Pupil(), coherence, illumination
    ):
        if camera is None:
            states.append(field * np.conj(reference))
        elif technique == "holography":
            states.append(camera.record_hologram_field(field, rng))
        else:
            states.append(camera.record_stepped_field(field, reference, rng))
    measured: ComplexArray = (states[1] * states[0].conj()).astype(np.complex64, copy=False)
    return measured
