"""Random phase maps of sound and defective panels, with the footprints of their defects."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray, Shape
from unspeckle.simulation import panel_structures as structures
from unspeckle.simulation.panel_defects import (
    DEFECT_FAMILIES,
    DefectShape,
    sample_crack,
    sample_dimensions,
)
from unspeckle.simulation.panel_imaging import (
    record_phase,
    sample_blotches,
    sample_border_artefacts,
    sample_glints,
    sample_instrument,
)
from unspeckle.simulation.panel_structures import PartOutline, sample_smooth_field
from unspeckle.simulation.sampling import sample_log_uniform

MIN_PEAK_PHASE = 0.2  # radians; no fainter defect is simulated
_MIN_SIGNAL_TO_NOISE = 7.5  # of an ideal matched filter
_MIN_VISIBLE_FRACTION = 0.08  # of a defect's area
_MIN_FRAGMENT_PHASE = 3.0  # radians, for a defect of which under a quarter is in view


class Panel(NamedTuple):
    """A simulated measurement. All maps are [rows, columns]."""

    phase: FloatArray  # wrapped radians
    has_data: BoolArray
    shear: tuple[float, float]  # as the user states it, in rows and columns; zeros if unknown
    footprints: list[BoolArray]  # on the part if the shear is known, and else both its images


class _PanelBuilder:
    """Adds deformations to one panel, and tracks the clutter that a defect must exceed."""

    def __init__(self, shape: Shape, contrast: float, rng: np.random.Generator) -> None:
        self.rng = rng
        self.instrument = sample_instrument(shape, rng)
        y, x = (np.arange(n, dtype=np.float32) - (n - 1) / 2 for n in self.instrument.grid_shape)
        self.position: ComplexArray = x + 1j * y[:, None]
        self.deflection: FloatArray = np.zeros(self.position.shape, np.float32)
        self.correlation: FloatArray = np.ones(self.position.shape, np.float32)
        self.phase_error: FloatArray = np.zeros(shape, np.float32)
        self.signal: FloatArray = np.ones(shape, np.float32)
        self.has_data: BoolArray = np.ones(shape, bool)
        self.is_visible: BoolArray = np.ones(shape, bool)
        self.outline = PartOutline(0j, shape[1] / 2, shape[0] / 2, 1 + 0j, False)
        self.contrast = contrast
        self.min_peak = contrast * MIN_PEAK_PHASE
        self.global_range = 0.0
        self.stringer_point: complex | None = None
        self.is_shear_known = self.instrument.is_sheared and rng.random() < 0.68
        self.footprints: list[BoolArray] = []

    @property
    def size(self) -> float:
        return 2 * min(self.outline.half_width, self.outline.half_height)

    def compute_max_gain(self, deflection: FloatArray, phase: FloatArray, slope: float) -> float:
        """Return the factor at which the fringes or the tilt reach `slope` radians a pixel."""
        steepest = _compute_max_slope(phase)
        if self.instrument.has_tilt_decorrelation:
            steepest = max(steepest, _compute_max_slope(deflection) * self.instrument.grain / 3)
        return slope * min(1, 1 / (self.instrument.smoothing + 1e-3)) / (steepest + 1e-12)

    def add_structure(self, deflection: FloatArray, peak: float, max_slope: float) -> float:
        """Add `deflection` with up to `peak` radians of phase, and return the peak that it got."""
        phase = self.instrument.compute_phase(deflection)
        half_range = float(np.ptp(phase)) / 2 + 1e-9
        gain = min(peak / half_range, self.compute_max_gain(deflection, phase, max_slope))
        self.deflection += deflection * (gain * float(self.rng.choice([-1, 1])))
        return gain * half_range

    def add_background(self) -> None:
        """Make the part smaller than the frame, with no data, noise or a fixture round it."""
        rng = self.rng
        rows, columns = self.instrument.shape
        rotation = complex(np.exp(1j * rng.normal(0, 0.2) * (rng.random() < 0.5)))
        self.outline = PartOutline(
            complex(columns * rng.normal(0, 0.06), rows * rng.normal(0, 0.06)),
            columns * rng.uniform(0.28, 0.55),
            rows * rng.uniform(0.28, 0.55),
            rotation,
            bool(rng.random() < 0.25),
        )
        x, y = self.outline.normalise_position(self.position)
        is_part = np.hypot(x, y) < 1 if self.outline.is_round else np.maximum(abs(x), abs(y)) < 1
        if rng.random() < 0.5:
            self.has_data = is_part[self.instrument.get_window(0)].copy()
            self.is_visible = self.has_data.copy()
            if rng.random() < 0.75:
                return
        self.correlation *= is_part
        self.is_visible = (
            is_part[self.instrument.get_window(1)] & is_part[self.instrument.get_window(-1)]
        )

    def add_gaps(self) -> None:
        """Mask holes or dead pixels."""
        rng = self.rng
        shape = self.instrument.shape
        if rng.random() < 0.25:
            self.has_data &= rng.random(shape) > sample_log_uniform(rng, 0.002, 0.2)
            return
        position = self.position[self.instrument.get_window(0)]
        for _ in range(rng.integers(1, 4)):
            local = (position - self.sample_point(0.9)) * structures.sample_rotation(rng)
            x = abs(local.real) * sample_log_uniform(rng, 0.3, 1)
            distance = (
                np.hypot(x, local.imag) if rng.random() < 0.6 else np.maximum(x, abs(local.imag))
            )
            self.has_data &= distance > sample_log_uniform(rng, 3, max(self.size / 6, 4))
        self.is_visible &= self.has_data

    def add_sound_deformation(self) -> None:
        rng = self.rng
        position = self.position
        size = self.size
        bending = structures.sample_global_bending(position, size, rng)
        self.global_range = self.add_structure(
            bending, sample_log_uniform(rng, 0.3, 40), rng.uniform(0.1, 0.7)
        )
        if rng.random() < 0.2:
            plate = structures.sample_supported_plate(position, self.outline, rng)
            self.global_range += self.add_structure(
                plate, sample_log_uniform(rng, 1.5, 60), rng.uniform(0.3, 1.3)
            )
        for probability in (0.32, 0.03):
            if rng.random() < probability:
                stringers, self.stringer_point = structures.sample_stringers(position, size, rng)
                peak = self.add_structure(
                    stringers, sample_log_uniform(rng, 0.6, 25), rng.uniform(0.4, 1.4)
                )
                self.min_peak = max(self.min_peak, min(0.12 * peak, 1))
        if rng.random() < 0.2:
            pattern = structures.sample_core_pattern(position, size, rng)
            peak = self.add_structure(pattern, sample_log_uniform(rng, 0.08, 2), 0.7)
            self.min_peak = max(self.min_peak, 1.2 * peak)
        if rng.random() < 0.04:
            fasteners = structures.sample_fasteners(position, size, rng)
            peak = self.add_structure(fasteners, sample_log_uniform(rng, 0.3, 3), 0.7)
            self.min_peak = max(self.min_peak, 1.5 * peak)
        if rng.random() < 0.22:
            margin = max(map(abs, self.instrument.half_shear))
            for _ in range(rng.choice([1, 1, 2, 4])):
                clamp = structures.sample_corner_clamp(position, self.outline, margin, rng)
                self.add_structure(clamp, sample_log_uniform(rng, 1, 30), rng.uniform(0.3, 2.5))

    def add_artefacts(self) -> None:
        rng = self.rng
        instrument = self.instrument
        shape = instrument.shape
        # A smoothed or low-noise map shows the artefacts that speckle would hide.
        probability = 0.6 if instrument.smoothing or not instrument.grain else 0.15
        if rng.random() < probability:
            level = sample_log_uniform(rng, 0.02, 0.4)
            self.phase_error += level * sample_blotches(shape, rng)
            self.min_peak = max(self.min_peak, 6 * level)
        if rng.random() < 1.15 * probability:
            error, signal = sample_border_artefacts(instrument, rng)
            self.phase_error += error
            self.signal *= signal
            self.is_visible &= (signal > 0.5) & (abs(error) < 0.3)
        if rng.random() < 0.15:
            glints = sample_glints(shape, max(3, 1.6 * instrument.smoothing), rng)
            if rng.random() < 0.5:
                self.signal *= ~glints
            else:
                self.phase_error += glints * rng.uniform(-3, 3)
        if rng.random() < 0.35:
            # Uneven lighting, and the loss of coherence towards the edges of the field.
            loss = np.exp(
                sample_smooth_field(self.position.shape, self.size * rng.uniform(0.15, 0.5), rng)
            )
            self.correlation *= instrument.coherence ** (rng.uniform(0, 0.7) * np.minimum(loss, 4))
        if rng.random() < 0.12:
            local = (self.position - self.sample_point(0.3)) * structures.sample_rotation(rng)
            distance = local.real if rng.random() < 0.5 else abs(local) - 0.3 * max(shape)
            distance = distance + rng.uniform(0, 6) * sample_smooth_field(local.shape, 30, rng)
            edge = self.size * rng.uniform(0.1, 0.45)
            lighting = special.expit((edge - distance) / sample_log_uniform(rng, 0.5, 25))
            self.correlation *= lighting
            for side in (-1, 1):
                self.is_visible &= lighting[instrument.get_window(side)] > 0.85

    def sample_point(self, extent: float) -> complex:
        """Return a point within the fraction `extent` of the part's half-sides."""
        x, y = self.rng.uniform(-extent, extent, 2).tolist()
        local = complex(x * self.outline.half_width, y * self.outline.half_height)
        return self.outline.centre + local / self.outline.rotation

    def sample_edge_point(self, width: float) -> tuple[complex, complex]:
        """Return a point at which an edge cuts a defect of `width`, and the edge's direction."""
        rng = self.rng
        half_sides = np.array([self.outline.half_width, self.outline.half_height])
        local = half_sides * rng.uniform(-0.85, 0.85, 2)
        axis = int(rng.integers(2))
        local[axis] = rng.choice([-1, 1]) * (half_sides[axis] - width * rng.uniform(-0.35, 0.6))
        if rng.random() < 0.3:
            # Near a corner, its peak lies on the part along at least one edge, unlike a clamp's.
            insets = rng.permutation([rng.uniform(0.25, 0.7), rng.uniform(-0.25, 0.6)])
            local = np.sign(local) * (half_sides - width * insets)
        rotation = self.outline.rotation
        return self.outline.centre + complex(*local) / rotation, (1j, 1)[axis] * rotation

    def add_defects(self) -> None:
        """Add one defect, or a cluster of similar ones."""
        rng = self.rng
        family = DEFECT_FAMILIES[
            rng.choice(len(DEFECT_FAMILIES), p=[x.probability for x in DEFECT_FAMILIES])
        ]
        min_width = max(6 * self.instrument.smoothing, 3.5 * self.instrument.grain)
        length, width = sample_dimensions(family, min_width, self.size, rng)
        is_crack = family.sample_shape is sample_crack
        rotation = structures.sample_rotation(rng)
        centre = self.sample_point(max(0.95 - length / self.size, 0.3))
        if rng.random() < 0.33:
            centre, edge_direction = self.sample_edge_point(width)
            if rng.random() < 0.5 and not is_crack:
                rotation = edge_direction
        elif self.stringer_point is not None and rng.random() < 0.6:
            centre = self.stringer_point + complex(*rng.normal(0, 11, 2))
        count = (
            int(rng.choice([2, 2, 2, 3])) if rng.random() < 0.25 and length < self.size / 2.5 else 1
        )
        strength = rng.random() ** 0.9
        is_steep = rng.random() < 0.15 and width > 9 and not is_crack
        for _ in range(count):
            radius = max(length, 3.5 * width if is_crack else 0)
            window = self.get_surroundings(centre, radius)
            local = (self.position[window] - centre) * rotation
            if local.size == 0:
                return
            if length > 2 * width and rng.random() < 0.3:
                local = local + 1j * rng.normal(0, 0.6 / length) * local.real**2
            shape = family.sample_shape(local, length / 2, width / 2, rng)
            self.add_defect(shape, window, width, strength, is_steep)
            heading = complex(np.exp(2j * np.pi * rng.random()))
            diameter = 1 / abs(complex(heading.real / length, heading.imag / width))
            centre += heading / rotation * (diameter + sample_log_uniform(rng, 5, 25))
            strength = float(np.clip(strength + rng.normal(0, 0.07), 0, 1))

    def get_surroundings(self, centre: complex, radius: float) -> tuple[slice, ...]:
        return tuple(
            slice(max(int(n / 2 + at - radius), 0), max(int(n / 2 + at + radius) + 1, 0))
            for n, at in zip(self.position.shape, (centre.imag, centre.real), strict=True)
        )

    def add_defect(
        self,
        shape: DefectShape,
        window: tuple[slice, ...],
        width: float,
        strength: float,
        is_steep: bool,
    ) -> None:
        """Add `shape`, if it is in view. `strength` runs from 0, just detectable, to 1."""
        rng = self.rng
        instrument = self.instrument
        deflection = np.zeros_like(self.deflection)
        deflection[window] = shape.deflection
        footprint = np.zeros(deflection.shape, bool)
        footprint[window] = shape.footprint
        images = footprint[instrument.get_window(1)] | footprint[instrument.get_window(-1)]
        label = footprint[instrument.get_window(0)] if self.is_shear_known else images
        # A disturbance of the phase itself has one image, whatever the shear.
        is_single_image = rng.random() < 0.05
        phase = instrument.compute_phase(deflection)
        if is_single_image:
            phase = deflection[instrument.get_window(0)]
            label = images = footprint[instrument.get_window(0)]
        if any((label & other).any() for other in self.footprints) and rng.random() < 0.75:
            return
        visible = phase * self.is_visible
        peak = float(abs(visible).max())
        area = max(int(footprint.sum()), 0.7 * width**2)  # the grid may cut the footprint
        visible_fraction = (images & self.is_visible).sum() / area
        if visible_fraction < _MIN_VISIBLE_FRACTION or not label.any() or peak < 1e-4:
            return
        min_peak = self.min_peak + (width / self.size) ** 2 * (2 + 0.3 * self.global_range)
        if not self.is_visible[images].all() or images[[0, -1]].any() or images[:, [0, -1]].any():
            min_peak = max(1.5 * min_peak, 1.0)
        if visible_fraction < 0.25:
            min_peak = max(min_peak, _MIN_FRAGMENT_PHASE)
        coherence = instrument.coherence * max(float(self.correlation[footprint].max()), 0.3)
        min_norm = (
            self.contrast
            * _MIN_SIGNAL_TO_NOISE
            * replace(instrument, coherence=coherence).noise_level
        )
        # A large defect has more shapes to choose from, and needs more evidence.
        min_norm *= max(footprint.sum() / 1000, 1) ** 0.25
        min_gain = max(min_peak / peak, min_norm / float(np.linalg.norm(visible)))
        max_gain = max(min(self.compute_max_gain(deflection, phase, 1.4), 50 / peak), 2 * min_gain)
        gain = min_gain * (max_gain / min_gain) ** strength
        if is_steep:
            gain = max(gain, sample_log_uniform(rng, 1.2, 12) / _compute_max_slope(deflection))
            if rng.random() < 0.25:
                # A hole or a damaged surface decorrelates, and may not move at all.
                self.correlation *= ~footprint
                gain *= rng.random() < 0.5
                is_single_image = False
                images = footprint[instrument.get_window(1)] | footprint[instrument.get_window(-1)]
                label = label if self.is_shear_known else images
        gain *= float(rng.choice([-1, 1]))
        if is_single_image:
            self.phase_error += gain * phase
        else:
            self.deflection += gain * deflection
        self.footprints.append(label)

    def sample_stated_shear(self) -> tuple[float, float]:
        """Return the shear as a user states it: often inexact, and sometimes wrong."""
        rng = self.rng
        shear = 2 * complex(*self.instrument.half_shear) * self.is_shear_known
        style = rng.random()
        if style < 0.03:
            shear *= sample_log_uniform(rng, 0.3, 2) * structures.sample_rotation(rng)
        elif style < 0.3:
            shear *= complex(1 + rng.normal(0, 0.08), rng.normal(0, 0.05))
        return shear.real, shear.imag


def _compute_max_slope(values: FloatArray) -> float:
    """Return the steepest slope, over two pixels so that a jump counts less."""
    return (
        max(float(abs(np.diff(values[::2, ::2], axis=axis)).max()) for axis in (0, 1)) / 2 + 1e-12
    )


def simulate_panel(
    shape: Shape,
    rng: np.random.Generator,
    *,
    defect_probability: float = 0.7,
    contrast: float = 1.0,
) -> Panel:
    """Draw an instrument, a panel's design, its load and its defects, and record the phase.

    Args:
        shape: The map's rows and columns.
        rng: The random generator.
        defect_probability: The probability that defects are drawn. Those out of view are omitted.
        contrast: The factor by which the faintest defect exceeds the limit of detection.
    """
    builder = _PanelBuilder(shape, contrast, rng)
    if rng.random() < 0.2:
        builder.add_background()
    if rng.random() < 0.07:
        builder.add_gaps()
    builder.add_sound_deformation()
    builder.add_artefacts()
    if rng.random() < defect_probability:
        for _ in range(rng.choice([1, 1, 1, 2, 2, 3])):
            builder.add_defects()
    phase = record_phase(
        builder.instrument,
        builder.deflection,
        builder.correlation,
        builder.phase_error + rng.uniform(-np.pi, np.pi),
        builder.signal,
        rng,
    )
    return Panel(phase, builder.has_data, builder.sample_stated_shear(), builder.footprints)
