"""Random simulated measurements, with the true value of every result variable."""

from dataclasses import dataclass

import numpy as np

from unspeckle.simulation.recordings import off_axis, stepped_frames
from unspeckle.simulation.speckle import Pupil, simulate_speckle_pair

WAVELENGTH = 532e-9
WAVENUMBER = 2 * np.pi / WAVELENGTH
PIXEL_SIZE = 5e-4
SETUPS = ("espi", "holography", "one shear", "two shears", "dual beam", "three directions")
STILL_WIDTH = 40  # pixels at the still edge that do not move
SOURCES = np.array([(1, 0, 1.4), (-0.5, 0.87, 1.4), (-0.5, -0.87, 1.4)])


@dataclass
class Experiment:
    before: np.ndarray
    after: np.ndarray
    mask: np.ndarray | None
    settings: dict
    truth: dict  # by variable name


def draw_deformation(rng, shape, edge):
    """Return a function of (x, y) in pixels, of about ±1, that is zero near the still `edge`."""
    centres = rng.uniform(0, 1, (3, 2)) * shape
    widths = rng.uniform(14, 60, 3)
    heights = rng.uniform(-1, 1, 3) * widths / 50

    def compute_deformation(x, y):
        ramp = np.clip(((x if edge == "left" else y) - STILL_WIDTH) / 70, 0, 1)
        bumps = sum(
            height * np.exp(-((y - row) ** 2 + (x - column) ** 2) / (2 * width**2))
            for (row, column), width, height in zip(centres, widths, heights, strict=True)
        )
        return ramp**3 * (10 - 15 * ramp + 6 * ramp**2) * (bumps + 0.5)

    return compute_deformation


def draw_mask(rng, shape):
    y, x = np.indices(shape)
    match rng.integers(3):
        case 0:
            return None
        case 1:
            return np.hypot(x - 0.65 * shape[1], y - rng.uniform(0.3, 0.7) * shape[0]) > 14
        case _:
            return x + y < 0.8 * sum(shape)


def draw_experiment(rng, setup, shape=(144, 144)):
    y, x = np.indices(shape)
    settings = {"wavelength": WAVELENGTH, "pixel_size": PIXEL_SIZE}
    edge = str(rng.choice(["left", "top"]))
    if "shear" in setup:
        phases, truth = _draw_shearography(rng, setup, x, y, edge, settings)
    elif setup in ("espi", "holography"):
        settings["illumination"] = rng.uniform(-0.5, 0.5)
        deformation = draw_deformation(rng, shape, edge)
        truth = {"displacement": rng.uniform(50e-9, 600e-9) * deformation(x, y)}
        phases = [WAVENUMBER * (1 + np.cos(settings["illumination"])) * truth["displacement"]]
    else:
        phases, truth = _draw_strain(rng, setup, x, y, edge, settings)
    truth["unwrapped"] = np.squeeze(phases)
    phases = np.array(phases)
    levelling = rng.choice(["none", "pixel", "box", "tilt"])
    if levelling != "none":
        corners = [(rng.integers(100), 9)] if levelling == "pixel" else [(0, 0), (100, 28)]
        settings["reference"] = (
            np.array(corners)[:, :: 1 if edge == "left" else -1].ravel().tolist()
        )
        phases += rng.uniform(-9, 9)
    if levelling == "tilt":
        settings["remove_tilt"] = True
        phases += rng.normal(0, 0.03) * x + rng.normal(0, 0.03) * y
    truth["phase"] = np.squeeze(phases)
    states = np.squeeze([_record_states(rng, setup, phase) for phase in phases])
    before, after = states if len(phases) == 1 else states.swapaxes(0, 1)
    return Experiment(before, after, draw_mask(rng, shape), settings, truth)


def _record_states(rng, setup, phase):
    coherence = rng.uniform(0.8, 0.99)
    if setup == "holography":
        fields = np.stack(simulate_speckle_pair(phase, Pupil((8, 8)), coherence, rng))
        return off_axis(fields, (-0.3, -0.3), rng)
    technique = "shearography" if "shear" in setup else "espi"
    pupil = Pupil((rng.uniform(2, 5),) * 2)
    return stepped_frames(phase, rng, technique=technique, pupil=pupil, coherence=coherence)


def _draw_shearography(rng, setup, x, y, edge, settings):
    deformation = draw_deformation(rng, x.shape, edge)
    length = rng.uniform(5, 22)
    amplitude = rng.uniform(2e-6, 12e-6) / length
    shears = [(length, 0), (0, length)]
    if setup == "one shear":
        shears = shears[:1] if edge == "left" else shears[1:]
    differences = [
        amplitude * (deformation(x + dx, y + dy) - deformation(x - dx, y - dy))
        for dx, dy in np.divide(shears, 2)
    ]
    slopes = np.divide(differences, length * PIXEL_SIZE)
    settings["shear"] = np.squeeze(np.multiply(shears, PIXEL_SIZE)).tolist()
    settings["still_edge"] = edge
    truth = {"displacement": amplitude * deformation(x, y)}
    if setup == "one shear":
        truth["slope"] = slopes[0]
    else:
        truth |= {"slope_x": slopes[0], "slope_y": slopes[1]}
        truth |= _compute_tensor("curvature", *slopes)
    return [2 * WAVENUMBER * difference for difference in differences], truth


def _draw_strain(rng, setup, x, y, edge, settings):
    amplitude = rng.uniform(100e-9, 500e-9)
    motion = np.array([amplitude * draw_deformation(rng, x.shape, edge)(x, y) for _ in range(3)])
    truth = _compute_tensor("strain", *motion[:2])
    if setup == "dual beam":
        settings["illumination"] = (np.pi / 6, -np.pi / 6)
        return [WAVENUMBER * motion[0]], {
            "displacement": motion[0],
            "strain_xx": truth["strain_xx"],
        }
    settings["illumination"] = SOURCES.tolist()
    sensitivities = SOURCES / np.linalg.norm(SOURCES, axis=1, keepdims=True) + (0, 0, 1)
    xx, yy, xy = truth.values()
    radius = np.hypot((xx - yy) / 2, xy)
    truth |= {f"displacement_{axis}": values for axis, values in zip("xyz", motion, strict=True)}
    truth["principal_strain_max"] = (xx + yy) / 2 + radius
    truth["principal_strain_min"] = (xx + yy) / 2 - radius
    truth["principal_angle"] = np.where(radius > 0, np.arctan2(2 * xy, xx - yy) / 2, np.nan)
    return list(WAVENUMBER * np.tensordot(sensitivities, motion, 1)), truth


def _compute_tensor(name, x_component, y_component):
    xy, xx = np.gradient(x_component, PIXEL_SIZE, edge_order=2)
    yy, yx = np.gradient(y_component, PIXEL_SIZE, edge_order=2)
    return {f"{name}_xx": xx, f"{name}_yy": yy, f"{name}_xy": (xy + yx) / 2}
