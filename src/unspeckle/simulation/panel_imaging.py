"""How an instrument records a panel's deflection, with its noise and its artefacts."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray, Shape
from unspeckle.core.phase import to_phasor
from unspeckle.simulation.camera import Camera, apply_instrument_filter
from unspeckle.simulation.panel_structures import sample_smooth_field
from unspeckle.simulation.sampling import sample_log_uniform
from unspeckle.simulation.speckle import Pupil, simulate_speckle_pair


@dataclass(frozen=True)
class PanelInstrument:
    """A shearography or ESPI instrument. Lengths are pixels.

    The panel is simulated on a grid that exceeds the frame by half the shear on every side.

    Attributes:
        shape: The frame's rows and columns.
        half_shear: Half the shear as (rows, columns). Both are 0 for ESPI.
        grain: The speckle size. 0 replaces speckle by Gaussian phase noise.
        coherence: The correlation of the surface between the two states.
        smoothing: The σ of the instrument's own filter.
        has_tilt_decorrelation: Whether a steep deflection shifts the light out of the pupil.
    """

    shape: Shape
    half_shear: tuple[int, int]
    grain: float
    coherence: float
    smoothing: float
    has_tilt_decorrelation: bool

    @property
    def is_sheared(self) -> bool:
        """Whether it is a shearography instrument."""
        return any(self.half_shear)

    @property
    def grid_shape(self) -> Shape:
        """The rows and columns of the simulated grid."""
        return tuple(n + 2 * abs(s) for n, s in zip(self.shape, self.half_shear, strict=True))

    @property
    def noise_level(self) -> float:
        """The approximate σ in radians of the white noise that would hide a defect as well."""
        spread = float(np.sqrt(1 - self.coherence**2)) / self.coherence
        if not self.grain:
            return spread
        return (0.8 if self.is_sheared else 0.55) * max(self.grain, 2) * (spread + 0.03)

    def get_window(self, side: int) -> tuple[slice, ...]:
        """Return the frame within the grid, moved by `side` (-1, 0 or 1) times half the shear."""
        return tuple(
            slice(abs(s) + side * s, abs(s) + side * s + n)
            for n, s in zip(self.shape, self.half_shear, strict=True)
        )

    def compute_phase(self, deflection: FloatArray) -> FloatArray:
        """Return the noise-free phase in the frame, for a `deflection` in radians on the grid."""
        if not self.is_sheared:
            return deflection
        return deflection[self.get_window(1)] - deflection[self.get_window(-1)]


def sample_instrument(shape: Shape, rng: np.random.Generator) -> PanelInstrument:
    """Draw an instrument whose frame has `shape`."""
    half_shear = (0, 0)
    if rng.random() < 0.85:
        angle = np.pi / 4 * (rng.integers(8) if rng.random() < 0.7 else rng.uniform(0, 8))
        length = 0.16 * min(shape)
        length = max(length, 1.5) ** rng.beta(1.6, 1.4)
        half_shear = (round(length * np.sin(angle)), round(length * np.cos(angle)))
    style = rng.random()
    grain = sample_log_uniform(rng, 1.6, 4.5) if style < 0.8 else sample_log_uniform(rng, 1, 7)
    loss = (
        sample_log_uniform(rng, 0.005, 0.12)
        if rng.random() < 0.8
        else sample_log_uniform(rng, 1e-3, 0.4)
    )
    smoothing = sample_log_uniform(rng, 0.7, 4.5) if rng.random() < 0.25 else 0.0
    if smoothing:
        grain = min(grain, 4)
        loss = sample_log_uniform(rng, 0.02, 0.5)
    elif rng.random() < 0.16:
        grain = 0.0
        loss = sample_log_uniform(rng, 2e-4, 0.15) * (rng.random() < 0.85)
    has_tilt_decorrelation = bool(grain and rng.random() < (0.25 if smoothing else 0.7))
    return PanelInstrument(shape, half_shear, grain, 1 - loss, smoothing, has_tilt_decorrelation)


def sample_blotches(shape: Shape, rng: np.random.Generator) -> FloatArray:
    """Return a phase error of about unit variance, as moving air or an uneven lay-up gives."""
    length = sample_log_uniform(rng, 4, 24)
    exponent = rng.uniform(0, 1)
    weights = 2.0 ** (exponent * np.arange(rng.integers(1, 4)))
    blotches = np.zeros(shape, np.float32)
    for octave, weight in enumerate((weights / np.linalg.norm(weights)).tolist()):
        blotches += weight * sample_smooth_field(shape, length * 2**octave, rng)
    envelope = sample_smooth_field(shape, max(shape) * sample_log_uniform(rng, 0.06, 0.3), rng)
    return blotches * np.exp(rng.uniform(0, 0.35) * envelope)


def sample_border_artefacts(
    instrument: PanelInstrument, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Return the phase error and the fraction of the signal left in strips along the frame."""
    error = np.zeros(instrument.shape, np.float32)
    signal = np.ones(instrument.shape, np.float32)
    max_width = min(48, min(instrument.shape) / 6)
    for side in rng.permutation(4)[: rng.choice([1, 1, 2, 2, 4])].tolist():
        side_error = np.rot90(error, side)
        side_signal = np.rot90(signal, side)
        depth = np.arange(side_error.shape[0], dtype=np.float32)[:, None]
        along = np.linspace(-0.5, 0.5, side_error.shape[1], dtype=np.float32)
        width = sample_log_uniform(rng, 2, max(max_width, 3))
        if rng.random() < 0.25:
            # The rim of a fixture outside the frame leaves a weak, shallow lobe.
            square = ((along - rng.uniform(-0.5, 0.5)) / rng.uniform(0.04, 0.2)) ** 2
            side_error += rng.uniform(-1.3, 1.3) * np.exp(
                -np.minimum(square + (depth / width + 0.4) ** 2, 30)
            )
            continue
        edge = width * (1 + rng.normal(0, 0.4) * along)
        strip = np.clip((edge - depth) / (width * rng.uniform(0.05, 0.8)), 0, 1)
        ripple = sample_smooth_field(strip.shape, sample_log_uniform(rng, 3, 40), rng)
        side_error += strip * (rng.normal(0, 1.8) + sample_log_uniform(rng, 0.05, 1.2) * ripple)
        side_signal *= 1 - strip * min(rng.uniform(0, 1.4), 1)
    return error, signal


def sample_glints(shape: Shape, radius: float, rng: np.random.Generator) -> BoolArray:
    """Return a map of `shape` that is True in a few spots of up to `radius` pixels."""
    glints = np.zeros(shape, bool)
    for _ in range(rng.integers(1, 10)):
        top, left = (int(rng.integers(count)) for count in shape)
        size = rng.uniform(0.8, radius)
        window = glints[top : top + int(2 * size) + 1, left : left + int(2 * size) + 1]
        y, x = np.indices(window.shape)
        window |= np.hypot(y - size, x - size) <= size
    return glints


def record_phase(
    instrument: PanelInstrument,
    deflection: FloatArray,
    correlation: FloatArray,
    phase_error: FloatArray,
    signal: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Return the wrapped phase in the frame, in radians.

    Args:
        instrument: The instrument.
        deflection: In radians of phase, on the grid.
        correlation: The factor on the instrument's coherence, on the grid.
        phase_error: Radians to add, in the frame.
        signal: The probability that a pixel is not replaced by noise, in the frame.
        rng: The random generator.
    """
    ahead = instrument.get_window(1)
    behind = instrument.get_window(-1)
    if instrument.has_tilt_decorrelation:
        # Past the Nyquist slope, sampling would alias the light back into the pupil.
        correlation = np.where(np.hypot(*np.gradient(deflection)) < np.pi, correlation, 0)
    else:
        phase_error = phase_error + instrument.compute_phase(deflection)
        deflection = np.zeros_like(deflection)
    if instrument.grain:
        pupil = Pupil((instrument.grain, instrument.grain * rng.uniform(0.85, 1.15)))
        camera = Camera(rng.uniform(15, 50), sample_log_uniform(rng, 0.5, 3))
        before, after = (
            camera.record_stepped_field(
                image[ahead], image[behind] if instrument.is_sheared else 1.5, rng
            )
            for image in simulate_speckle_pair(
                deflection, pupil, instrument.coherence * correlation, rng
            )
        )
        phase = np.angle(after * before.conj()) + phase_error
    else:
        noise = rng.standard_normal(instrument.shape, dtype=np.float32)
        phase = phase_error + instrument.noise_level * noise
        overlap: FloatArray = np.minimum(correlation[ahead], correlation[behind])
        signal = np.asarray(signal * overlap)
    is_lost = rng.random(instrument.shape, dtype=np.float32) > signal
    phase[is_lost] = rng.uniform(-np.pi, np.pi, is_lost.sum())
    field = to_phasor(phase)
    if instrument.smoothing and rng.random() < 0.3:
        field = ndimage.uniform_filter(field, 2 * round(1.6 * instrument.smoothing) + 1)
    elif instrument.smoothing:
        field = apply_instrument_filter(field, instrument.smoothing, int(rng.integers(1, 3)))
    return np.asarray(np.angle(field), np.float32)
