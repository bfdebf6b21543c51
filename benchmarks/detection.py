"""The probability of detection against defect size, by the hit/miss method.

python benchmarks/detection.py docs/detection.png

Each de-noiser's estimate goes to the same `detect_defects`, which adds the residual back.
A logistic curve in the logarithm of the size is fitted to the hits and misses. a90 is the size
that is found nine times in ten, and a90/95 its one-sided 95% likelihood-ratio bound.
"""

import argparse
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import optimize, special, stats

from unspeckle.denoising.estimation import estimate
from unspeckle.inspection.detection import detect_defects
from unspeckle.io.tables import format_markdown_table
from unspeckle.simulation import surfaces
from unspeckle.simulation.camera import Camera
from unspeckle.simulation.speckle import Pupil, observe
from unspeckle.unwrapping.solving import unwrap_regions

METHODS = {"default": "unspeckle", "wft": "WFT2F", "scaf": "SCAF"}
SHAPE = (192, 192)
PIXEL_MM = 0.5
SHEAR_MM = 5.0
WAVELENGTH_NM = 532
# At one vacuum level, a clamped blister's height grows as the fourth power of its diameter.
REFERENCE_DIAMETER_MM = 15.0
REFERENCE_HEIGHT_NM = 100.0
DIAMETER_RANGE_MM = (7.0, 18.0)
# For Gaussian butterflies: the σ in pixels, and the range of the peak phase times σ.
BUTTERFLY_WIDTHS = (3, 5, 8)
BUTTERFLY_STRENGTHS = (1.6, 5.5)


class DetectionCurve(NamedTuple):
    a90: float
    a90_95: float
    slope: float

    def compute_probability(self, sizes):
        return special.expit(special.logit(0.9) + self.slope * np.log(sizes / self.a90))


def fit_detection_curve(sizes, hits):
    """Fit by maximum likelihood, and bound a90 by its profile likelihood."""
    signs = np.where(hits, 1, -1)

    def fit_slope(log_a90):
        def compute_deviance(slope):
            logits = special.logit(0.9) + slope * (np.log(sizes) - log_a90)
            return -2 * special.log_expit(signs * logits).sum()

        return optimize.minimize_scalar(compute_deviance, bounds=(0.1, 200))

    low, high = np.log([sizes.min(), 10 * sizes.max()])
    best = optimize.minimize_scalar(lambda x: fit_slope(x).fun, bounds=(low, high))
    limit = best.fun + stats.chi2.ppf(0.9, 1)
    bound = np.inf
    if fit_slope(high).fun > limit:
        bound = optimize.brentq(lambda x: fit_slope(x).fun - limit, best.x, high)
    return DetectionCurve(np.exp(best.x), np.exp(bound), fit_slope(best.x).x)


def simulate_shearogram(rng, defect_phase=0.0):
    bending = surfaces.scale_to_slope(surfaces.sample_bending(SHAPE, rng), rng.uniform(0.02, 0.25))
    waves = surfaces.sample_gaussian_field(SHAPE, rng.uniform(60, 120), rng)
    phase = bending + surfaces.scale_to_slope(waves, rng.uniform(0, 0.1)) + defect_phase
    optics = {"pupil": Pupil((2.5, 2.5)), "coherence": 0.95, "camera": Camera()}
    return np.angle(observe(phase, rng, technique="shearography", **optics))


def find_indications(phase, method, shear_mm=None):
    result = estimate(phase, method=method)
    return detect_defects(
        phase,
        result,
        unwrap_regions(result.phase, result.sigma),
        pixel_size=(1e-3 * PIXEL_MM,) * 2,
        shear=None if shear_mm is None else np.array([1e-3 * shear_mm, 0]),
    ).indications


def is_hit(indications, centre, radius):
    return any(np.hypot(x.row - centre[0], x.column - centre[1]) < radius for x in indications)


def run_blister_trial(diameter_mm, method, rng):
    centre = rng.uniform(20, SHAPE[0] - 20, 2)
    y, x = PIXEL_MM * (np.indices(SHAPE) - centre[:, None, None])
    ahead, behind = (
        np.maximum(1 - ((x + offset) ** 2 + y**2) / (diameter_mm / 2) ** 2, 0) ** 2
        for offset in (SHEAR_MM / 2, -SHEAR_MM / 2)
    )
    height_nm = REFERENCE_HEIGHT_NM * (diameter_mm / REFERENCE_DIAMETER_MM) ** 4
    phase = simulate_shearogram(rng, 4 * np.pi * height_nm / WAVELENGTH_NM * (ahead - behind))
    return is_hit(find_indications(phase, method, SHEAR_MM), centre, diameter_mm / 2 / PIXEL_MM)


def run_butterfly_trial(width, peak, rng):
    centre = rng.uniform(20, SHAPE[0] - 20, 2)
    angle = rng.uniform(0, 2 * np.pi)
    butterfly = surfaces.build_gaussian_defect(SHAPE, centre, width, shear_angle=angle)[0]
    phase = simulate_shearogram(rng, peak * butterfly)
    return is_hit(find_indications(phase, "default"), centre, 2 * width + 2)


def iterate_generators(stream, count):
    """Every method gets the same generators, and so the same parts."""
    return (np.random.default_rng([stream, index]) for index in range(count))


def compare_denoisers(count, image_path):
    diameters = np.geomspace(*DIAMETER_RANGE_MM, count)
    figure = Figure((6.4, 3.6), layout="tight")
    axes = figure.subplots()
    rows = []
    for index, (method, name) in enumerate(METHODS.items()):
        trials = zip(diameters, iterate_generators(1, count), strict=True)
        hits = np.array([run_blister_trial(diameter, method, rng) for diameter, rng in trials])
        false_call_count = sum(
            bool(find_indications(simulate_shearogram(rng), method, SHEAR_MM))
            for rng in iterate_generators(0, count)
        )
        curve = fit_detection_curve(diameters, hits)
        rows.append(
            {
                "De-noiser": name,
                "a90 (mm)": curve.a90,
                "a90/95 (mm)": curve.a90_95,
                "False calls": f"{false_call_count} of {count}",
            }
        )
        (line,) = axes.plot(diameters, curve.compute_probability(diameters), label=name)
        offset = 0.03 * (index + 1)
        axes.plot(diameters, np.where(hits, 1 + offset, -offset), "|", color=line.get_color())
        axes.axvline(curve.a90_95, color=line.get_color(), linestyle=":")
    axes.set(xlabel="blister diameter (mm); dotted: a90/95", ylabel="probability of detection")
    axes.legend(loc="center right")
    figure.savefig(image_path, dpi=90)
    return rows


def measure_faintest_butterflies(count):
    rows = []
    for width in BUTTERFLY_WIDTHS:
        peaks = np.geomspace(*BUTTERFLY_STRENGTHS, count) / width
        trials = zip(peaks, iterate_generators(width, count), strict=True)
        hits = np.array([run_butterfly_trial(width, peak, rng) for peak, rng in trials])
        curve = fit_detection_curve(peaks, hits)
        rows.append({"σ (pixels)": width, "90% (rad)": curve.a90, "90/95 (rad)": curve.a90_95})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="the file for the chart")
    parser.add_argument("--count", type=int, default=150, help="the parts for each curve")
    arguments = parser.parse_args()
    print(format_markdown_table(compare_denoisers(arguments.count, arguments.image)))
    print(format_markdown_table(measure_faintest_butterflies(arguments.count)))
