"""The shearography paper's experiments."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.denoising import bm3d, dncnn, obnlm, sdcnn
from unspeckle.denoising.images import ImageFilter
from unspeckle.denoising.methods import denoise
from unspeckle.evaluation.papers.common import (
    add_loss_curves,
    denoise_real_maps,
    denoise_with_options,
    measure_run_times,
)
from unspeckle.evaluation.papers.study import (
    LABELS,
    QUICK_SIDE,
    LineCharts,
    MapGrid,
    Study,
    Table,
    create_keyed_rng,
)
from unspeckle.evaluation.papers.tuning import INITIAL_OPTIONS, Options, tune_options
from unspeckle.evaluation.scoring import Scores, average_scores, compute_scores
from unspeckle.models.runtime import load_model
from unspeckle.simulation import sdcnn_paper as paper

_MAP_COUNT = 6
_REPORTED_METRICS = ("psnr", "ssim", "rmse")
_CALIBRATION_LEVELS = np.linspace(-1, 1, 17, dtype=np.float32)
_CLASSICAL_FILTERS = {"bm3d": bm3d.build_image_filter, "obnlm": obnlm.build_image_filter}


@dataclass(frozen=True)
class ApertureNoise:
    """Speckle through a pupil. The noisy data is a wrapped phase map."""

    grain: float  # pixels

    def __str__(self) -> str:
        return f"grain {self.grain}"

    def add_noise(self, truth: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Return `truth` as noisy wrapped radians."""
        return paper.add_aperture_speckle(truth, self.grain, rng)

    def remove_noise(self, noisy: FloatArray, method: str, options: Options) -> FloatArray:
        """Return radians. This paper applies DnCNN once."""
        if method == "dncnn":
            options = options | {"iterations": 1}
        return denoise_with_options(noisy, method, options)


@dataclass(frozen=True)
class GammaNoise:
    """Gamma and Gaussian noise. The noisy data is the sine and cosine images, [2, row, column]."""

    scale: float
    sigma: float  # grey levels

    def __str__(self) -> str:
        return f"gamma {self.scale} sigma {self.sigma}"

    def add_noise(self, truth: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Return the noisy sine and cosine of `truth`."""
        images = np.stack([np.sin(truth), np.cos(truth)])
        return paper.add_gamma_noise(images, self.scale, self.sigma, rng)

    def remove_noise(self, noisy: FloatArray, method: str, options: Options) -> FloatArray:
        """Return radians.

        Clipping biases the images. The paper's networks have learnt that bias; for the other
        methods it is removed by calibration.
        """
        mean_response, rms_noise = _calibrate_gamma_noise(self.scale, self.sigma)
        if method == "default":
            return denoise(np.arctan2(*(noisy - mean_response.mean())))
        image_filter = self._build_image_filter(method, options)
        noise_level = np.full(noisy.shape[1:], rms_noise)
        images = [image_filter(image, noise_level) for image in noisy]
        if method in _CLASSICAL_FILTERS:
            images = [np.interp(image, mean_response, _CALIBRATION_LEVELS) for image in images]
        return np.arctan2(images[0], images[1])

    def _build_image_filter(self, method: str, options: Options) -> ImageFilter:
        if method in _CLASSICAL_FILTERS:
            return _CLASSICAL_FILTERS[method](**options)
        network = load_model(method, options.get("model"))
        if method == "dncnn":
            return dncnn.build_image_filter(network)
        return sdcnn.build_image_filter(network, options.get("noise_level", self.sigma), self.scale)


@cache
def _calibrate_gamma_noise(scale: float, sigma: float) -> tuple[FloatArray, np.floating]:
    """Return the mean noisy value at each of `_CALIBRATION_LEVELS`, and the mean RMS noise."""
    levels = np.repeat(_CALIBRATION_LEVELS[:, None], 50_000, 1)
    samples = paper.add_gamma_noise(levels, scale, sigma, create_keyed_rng("darkening"))
    return samples.mean(1), samples.std(1).mean()


type NoiseModel = ApertureNoise | GammaNoise


class Variant(NamedTuple):
    """A method with its options, and its label in the tables. Classical filters are tuned."""

    label: str
    method: str
    options: Options


def run_experiments(study: Study) -> None:
    """Add every table and figure of the paper to `study`."""

    def train_model(name: str, network: str, objective: str) -> Path:
        return study.train_ablation(name, network, "gamma-aperture", objective)

    smooth_l1_model = train_model("sdcnn-smooth-l1", "sdcnn", "smooth-l1")
    mse_model = train_model("sdcnn-mse", "sdcnn", "mse")
    dncnn_model = train_model("dncnn", "dncnn", "mse")
    variants = [
        *(Variant(LABELS[method], method, {}) for method in study.select_methods("obnlm", "bm3d")),
        Variant("DnCNN small", "dncnn", {"model": dncnn_model}),
        Variant("SDCNN small MSE", "sdcnn", {"model": mse_model}),
        Variant("SDCNN small", "sdcnn", {"model": smooth_l1_model}),
        Variant("SDCNN shipped", "sdcnn", {}),
        Variant("default", "default", {}),
    ]
    models = {"smooth-L1": smooth_l1_model, "MSE": mse_model, "shipped": None}
    add_loss_curves(study, "sdcnn", models)
    _score_noise_level_mismatch(study)
    _compare_variants(study, variants)
    _add_example_maps(study, variants)
    denoise_real_maps(study, study.select_methods("bm3d", "dncnn", "sdcnn", "default"))
    noisy = ApertureNoise(3).add_noise(_simulate_truth(study, 0), create_keyed_rng("timed"))
    timed_methods = study.select_methods("obnlm", "bm3d", "dncnn", "sdcnn", "default")
    measure_run_times(study, noisy, timed_methods)


def _simulate_truth(study: Study, index: int) -> FloatArray:
    truth = paper.sample_deformation(create_keyed_rng("deformation", index))
    crop = slice(200, 200 + QUICK_SIDE) if study.quick else slice(None)
    return truth[crop, crop]


def _simulate_pair(study: Study, noise: NoiseModel, index: int) -> tuple[FloatArray, FloatArray]:
    truth = _simulate_truth(study, index)
    return truth, noise.add_noise(truth, create_keyed_rng("noise", str(noise), index))


def _apply_variant(
    study: Study, variant: Variant, noise: NoiseModel, noisy: FloatArray
) -> FloatArray:
    _, method, options = variant
    if method in INITIAL_OPTIONS:
        options = tune_options(study, method, (str(noise),), noise.add_noise, noise.remove_noise)
    return noise.remove_noise(noisy, method, options)


def _score_variant(study: Study, variant: Variant, noise: NoiseModel) -> Scores:
    def score_map(index: int) -> Scores:
        truth, noisy = _simulate_pair(study, noise, index)
        return compute_scores(_apply_variant(study, variant, noise, noisy), truth)

    map_scores = [
        study.compute_cached(("scores", variant.label, noise, index), score_map, index)
        for index in range(1 if study.quick else _MAP_COUNT)
    ]
    mean_scores = average_scores(map_scores)
    return {metric: mean_scores[metric] for metric in _REPORTED_METRICS}


def _score_noise_level_mismatch(study: Study) -> None:
    scales = (1,) if study.quick else (0.5, 1, 2, 4)
    rows = []
    for scale, given_sigma in study.track_progress("mismatch", product(scales, (25, 50, 75, 100))):
        variant = Variant(f"given {given_sigma}", "sdcnn", {"noise_level": given_sigma})
        row: dict[str, object] = {"θ": str(scale), "σ given": given_sigma}
        for true_sigma in (10, 50, 90):
            scores = _score_variant(study, variant, GammaNoise(scale, true_sigma))
            row |= {f"{metric} at σ {true_sigma}": value for metric, value in scores.items()}
        rows.append(row)
    caption = "Table 1: the shipped SDCNN, given a wrong noise level."
    study.sections.append(Table("mismatch", caption, rows))


def _compare_variants(study: Study, variants: list[Variant]) -> None:
    sweeps: dict[str, dict[float, NoiseModel]] = {
        "sigma": {sigma: GammaNoise(1, sigma) for sigma in (25, 50, 75, 100)},
        "grain": {grain: ApertureNoise(grain) for grain in (2, 4, 6)},
    }
    caption = "Table 2. The small networks had equal training budgets; MSE is the loss ablation."
    for parameter, noise_models in sweeps.items():
        values = list(noise_models)[: 1 if study.quick else None]
        jobs = study.track_progress(f"comparison by {parameter}", product(variants, values))
        scores = {
            (variant.label, value): _score_variant(study, variant, noise_models[value])
            for variant, value in jobs
        }
        rows = [{"method": label, parameter: value} | row for (label, value), row in scores.items()]
        charts = {
            metric: {
                label: (values, [scores[label, value][metric] for value in values])
                for label, _, _ in variants
            }
            for metric in _REPORTED_METRICS
        }
        name = f"comparison-{parameter}"
        study.sections += [Table(name, caption, rows), LineCharts(name, charts, parameter)]


def _add_example_maps(study: Study, variants: list[Variant]) -> None:
    noise = ApertureNoise(2)
    truth, noisy = _simulate_pair(study, noise, 0)
    maps = {"truth": truth, "noisy": noisy}
    plotted = [variant for variant in variants if not variant.label.startswith("SDCNN small")]
    for variant in study.track_progress("example", plotted):
        maps[variant.label] = _apply_variant(study, variant, noise, noisy)
    study.sections.append(MapGrid("example", maps))
