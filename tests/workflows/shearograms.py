"""Small shearograms of panels, from closed-form deformations. Lengths are millimetres."""

import numpy as np

SHAPE = (144, 176)
PIXEL_MM = 0.5
SHEAR_MM = 4.0
OPTICS = {"pixel_size": PIXEL_MM * 1e-3, "shear": SHEAR_MM * 1e-3}


def make_blister(x0, y0, diameter, height=4.0):
    """A clamped circular plate under uniform pressure. `height` is radians of phase."""
    return lambda x, y: (
        height * np.maximum(1 - 4 * np.hypot(x - x0, y - y0) ** 2 / diameter**2, 0) ** 2
    )


def make_runout(x0, y0, height=-6.0):
    """A stringer along y that ends at `y0`."""
    return lambda x, y: height * np.exp(-(((x - x0) / 5) ** 2)) / (1 + np.exp((y - y0) / 3))


def compute_bending(x, y):
    return 45 * np.cos((x - 35) / 60) * np.cos((y - 45) / 70)


def compute_phase(*features, load=1.0, shear=(SHEAR_MM, 0), offset=(0, 0), shape=SHAPE):
    """The noise-free phase of a bent panel with `features`, seen from `offset` as (x, y)."""
    y, x = np.indices(shape) * PIXEL_MM + np.reshape(offset[::-1], (2, 1, 1))
    dx, dy = np.divide(shear, 2)
    return load * sum(f(x + dx, y + dy) - f(x - dx, y - dy) for f in (compute_bending, *features))


def sample_speckle(rng, shape):
    radius = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.fftfreq(shape[1]))
    pupil = radius < 0.3
    field = np.fft.ifft2(np.fft.fft2(rng.normal(size=(*shape, 2)) @ [1, 1j]) * pupil)
    return field / np.sqrt(2 * pupil.mean())


def simulate_states(phases, seed=0, coherence=0.97):
    """The two sheared fields of each state, whose relative phases are `phases`."""
    rng = np.random.default_rng(seed)
    shape = np.shape(phases[0])
    surfaces = [sample_speckle(rng, shape) for _ in range(2)]
    states = []
    for phase in phases:
        first, second = (
            np.sqrt(coherence) * surface + np.sqrt(1 - coherence) * sample_speckle(rng, shape)
            for surface in surfaces
        )
        states.append((first * np.exp(1j * phase), second))
    return states


def simulate_frames(phases, seed=0):
    """Four 8-bit frames at steps of 90° for each state, as [states, 4, rows, columns]."""
    frames = [
        [20 * abs(first * 1j**step + second) ** 2 + 3 for step in range(4)]
        for first, second in simulate_states(phases, seed)
    ]
    return np.clip(np.rint(frames), 0, 255).astype(np.uint8)


def simulate_map(*features, seed=0, coherence=0.97, **geometry):
    """The wrapped shearogram of `compute_phase`, with speckle noise."""
    phase = compute_phase(*features, **geometry)
    before, after = (a * b.conj() for a, b in simulate_states([0 * phase, phase], seed, coherence))
    return np.angle(after * before.conj()).astype(np.float32)
