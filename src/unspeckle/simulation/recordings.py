"""What a camera records of a deforming object: phase-stepped frames, and off-axis holograms."""

from collections.abc import Sequence

import numpy as np

from unspeckle.core.arrays import ComplexArray, FloatArray, Shape
from unspeckle.core.phase import TWO_PI, to_phasor
from unspeckle.simulation.camera import Camera
from unspeckle.simulation.sampling import sample_complex_noise
from unspeckle.simulation.speckle import REFERENCE_BEAM, Pupil, Technique, simulate_beams

QUARTER_STEPS = tuple(k * np.pi / 2 for k in range(4))


def stepped_frames(
    change: FloatArray,
    rng: np.random.Generator,
    *,
    technique: Technique = "espi",
    steps: Sequence[float] = QUARTER_STEPS,
    pupil: Pupil | None = None,
    coherence: float = 0.95,
    camera: Camera | None = None,
) -> FloatArray:
    """Simulate the phase-stepped frames of two states.

    Args:
        change: The unwrapped phase change in radians, of shape [rows, columns].
        rng: The source of all random numbers.
        technique: "espi" or "shearography".
        steps: The phase step of each frame, in radians.
        pupil: The aperture. The default has a grain of 2.5 pixels.
        coherence: The correlation of the two states' microstructure, from 0 to 1.
        camera: The sensor. The default has 8 bits.

    Returns:
        Grey levels of shape [2, steps, rows, columns].
    """
    camera = camera or Camera()
    step_phasors = to_phasor(np.array(steps))[:, None, None]
    states = simulate_beams(change, rng, technique, pupil or Pupil(), coherence)
    return np.stack(
        [
            camera.expose_frame(abs(field * step_phasors + other) ** 2, rng)
            for field, other in states
        ]
    )


def off_axis(
    field: ComplexArray,
    carrier: tuple[float, float],
    rng: np.random.Generator,
    camera: Camera | None = None,
) -> FloatArray:
    """Simulate off-axis holograms.

    Args:
        field: The object's complex field on the sensor, of shape [..., rows, columns].
        carrier: The frequency of its sideband along y and x, in cycles per pixel.
        rng: The source of the sensor's noise.
        camera: The sensor. The default has 8 bits.

    Returns:
        Grey levels of the shape of `field`.
    """
    y_wave, x_wave = (
        to_phasor(-TWO_PI * f * np.arange(n))
        for f, n in zip(carrier, field.shape[-2:], strict=True)
    )
    intensity = abs(field + REFERENCE_BEAM * np.outer(y_wave, x_wave)) ** 2
    return (camera or Camera(exposure=20)).expose_frame(intensity, rng)


def lensless_fields(
    change: FloatArray,
    rng: np.random.Generator,
    *,
    object_pixel: float,
    distance: float,
    sensor: Shape,
    pixel_size: float,
    wavelength: float,
    coherence: float = 0.95,
) -> ComplexArray:
    """Simulate the fields on a bare sensor, from a rough plate with a scatterer at each sample.

    This sums the Fresnel integral directly, so it is independent of the reconstruction.

    Args:
        change: Unwrapped radians, NaN beyond the plate: [rows, columns] for the change between two
            states, or [states, rows, columns] for the phase of each.
        rng: The source of all random numbers.
        object_pixel: The spacing of the samples of `change`, in metres.
        distance: From the plate to the sensor, in metres.
        sensor: The sensor's row and column counts.
        pixel_size: The sensor's pixel pitch, in metres.
        wavelength: In metres.
        coherence: The correlation of consecutive states' microstructure, from 0 to 1.

    Returns:
        Complex fields of shape [states, *sensor]; the first has unit mean intensity.
    """
    phases = np.stack([0 * change, change]) if change.ndim == 2 else change
    y_kernel, x_kernel = (
        to_phasor(
            -np.pi
            * np.subtract.outer(
                (np.arange(m) - m // 2) * pixel_size, (np.arange(n) - n // 2) * object_pixel
            )
            ** 2
            / (wavelength * distance)
        )
        for m, n in zip(sensor, change.shape[-2:], strict=True)
    )
    surface = sample_complex_noise(change.shape[-2:], rng)
    fields = []
    for phase in phases:
        fields.append(y_kernel @ (surface * np.nan_to_num(to_phasor(phase))) @ x_kernel.T)
        surface = coherence * surface + (1 - coherence**2) ** 0.5 * sample_complex_noise(
            surface.shape, rng
        )
    return np.asarray(np.stack(fields) / float(np.sqrt(np.mean(abs(fields[0]) ** 2))))
