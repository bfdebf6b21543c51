"""The holography paper's experiments."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.core.phase import wrap_phase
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
    Histograms,
    LineCharts,
    MapGrid,
    Study,
    Table,
    create_keyed_rng,
)
from unspeckle.evaluation.papers.tuning import INITIAL_OPTIONS, Options, tune_options
from unspeckle.evaluation.scoring import Scores, average_scores, compute_scores
from unspeckle.metrics import cosine_snr, phase_error
from unspeckle.simulation import dncnn_paper as paper
from unspeckle.simulation.scenes import simulate_indexed_scene
from unspeckle.simulation.speckle import Pupil, observe

# In dB where the phase is constant. Decorrelation by the fringes lowers them to about 3 to 12.
_SNR_LEVELS = (3.3, 5.7, 8.4, 12, 19)
_RANKED_VARIANTS = ("dncnn", "wft", "wft-tuned", "bm3d", "dtdwt", "default")
_REPORTED_METRICS = ("phase_error", "q_index", "psnr", "peak_to_valley")
_VARIANT_LABELS = LABELS | {"wft": "WFT2F usual", "wft-tuned": "WFT2F tuned"}
_ITERATION_COUNT = 5


class ValidationCase(NamedTuple):
    """The parameters of one validation map."""

    pattern: str
    snr: float  # dB
    grain: float  # pixels
    side: int  # pixels

    def simulate_maps(self) -> tuple[FloatArray, FloatArray]:
        """Return an off-centre crop of the pattern rotated by 90°, and that map with noise."""
        start = (paper.SIDE - self.side) * 3 // 8
        crop = slice(start, start + self.side)
        truth = np.rot90(paper.build_pattern(self.pattern))[crop, crop].copy()
        rng = create_keyed_rng("validation", *self)
        return truth, paper.add_speckle_noise(truth, self.snr, rng, self.grain)


def run_experiments(study: Study) -> None:
    """Add every table and figure of the paper to `study`."""
    pretrained = study.train_ablation("model-1", "dncnn", "photographs", "rmse")
    models = {
        "model 1": pretrained,
        "model 2": study.train_ablation("model-2", "dncnn", "fringes-gaussian", "rmse", pretrained),
        "model 3": study.train_ablation("model-3", "dncnn", "fringes-speckle", "rmse", pretrained),
        "shipped": None,
    }
    add_loss_curves(study, "dncnn", models)
    _compare_iteration_counts(study, models)
    _rank_methods(study)
    _rank_methods_on_larger_grains(study)
    _score_other_scene_kinds(study)
    _compare_noise_with_closed_form(study)
    _compare_real_maps_with_wft(study)
    _, noisy = _list_cases(study, paper.SIDE)[0].simulate_maps()
    timed_methods = study.select_methods("dncnn", "wft", "bm3d", "dtdwt", "default")
    measure_run_times(study, noisy, timed_methods)


def _list_cases(
    study: Study, side: int, grain: float = paper.GRAIN, snr_levels: Sequence[float] = _SNR_LEVELS
) -> list[ValidationCase]:
    if study.quick:
        return [ValidationCase("peaks", snr, grain, QUICK_SIDE) for snr in snr_levels[::4]]
    return [
        ValidationCase(pattern, snr, grain, side)
        for pattern, snr in product(paper.PATTERNS, snr_levels)
    ]


def _compute_iteration_errors(
    case: ValidationCase, has_noise: bool, method: str, options: Options, iteration_count: int
) -> list[float]:
    truth, noisy = case.simulate_maps()
    phase = noisy if has_noise else wrap_phase(truth)
    errors = []
    for _ in range(iteration_count):
        phase = denoise_with_options(phase, method, options)
        errors.append(phase_error(phase, truth))
    return errors


def _compare_iteration_counts(study: Study, models: dict[str, Path | None]) -> None:
    iteration_counts = range(1, _ITERATION_COUNT + 1)
    charts = {}
    rows = []
    for title, has_noise in (("error", True), ("method error", False)):
        cases = _list_cases(study, 256, snr_levels=_SNR_LEVELS if has_noise else _SNR_LEVELS[:1])
        curves = {}
        for name, model in models.items():
            options: Options = {"iterations": 1, "model": model}
            arguments = (has_noise, "dncnn", options, _ITERATION_COUNT)
            case_errors = [
                study.compute_cached(
                    (title, name, *case), _compute_iteration_errors, case, *arguments
                )
                for case in study.track_progress(f"{title} of {name}", cases)
            ]
            curves[name] = np.mean(case_errors, 0).tolist()
        wft_error = fmean(
            _compute_iteration_errors(case, has_noise, "wft", {}, 1)[0] for case in cases
        )
        curves["WFT2F usual"] = [wft_error] * _ITERATION_COUNT
        charts[title] = {name: (iteration_counts, errors) for name, errors in curves.items()}
        rows += [
            {"measure": title, "method": name}
            | dict(zip(map(str, iteration_counts), errors, strict=True))
            for name, errors in curves.items()
        ]
    study.sections += [
        Table("iterations", "Radians after 1 to 5 iterations, on crops of the maps.", rows),
        LineCharts("iterations", charts, "iterations", "rad", log_scale=True),
    ]


def _score_case(study: Study, variant: str, case: ValidationCase) -> Scores:
    def add_noise(truth: FloatArray, rng: np.random.Generator) -> FloatArray:
        return paper.add_speckle_noise(truth, case.snr, rng, case.grain)

    method = variant.removesuffix("-tuned")
    options: Options = {}
    if variant != "wft" and method in INITIAL_OPTIONS:
        condition = (case.snr, case.grain)
        options = tune_options(study, method, condition, add_noise, denoise_with_options)
    truth, noisy = case.simulate_maps()
    estimate = denoise_with_options(noisy, method, options)
    return {"input_snr": cosine_snr(noisy, truth)} | compute_scores(estimate, truth)


def _score_cases(study: Study, title: str, cases: list[ValidationCase]) -> dict[str, list[Scores]]:
    """Return the scores on each case, by the variant's label."""
    case_scores: dict[str, list[Scores]] = {}
    variants = study.select_methods(*_RANKED_VARIANTS)
    for case, variant in study.track_progress(title, product(cases, variants)):
        scores = study.compute_cached(("scores", variant, *case), _score_case, study, variant, case)
        case_scores.setdefault(_VARIANT_LABELS[variant], []).append(scores)
    return case_scores


def _build_ranking_rows(case_scores: dict[str, list[Scores]]) -> list[dict[str, object]]:
    mean_scores = {label: average_scores(scores) for label, scores in case_scores.items()}
    return [
        {"method": label} | {metric: mean_scores[label][metric] for metric in _REPORTED_METRICS}
        for label in sorted(mean_scores, key=lambda label: mean_scores[label]["phase_error"])
    ]


def _rank_methods(study: Study) -> None:
    cases = _list_cases(study, paper.SIDE)
    case_scores = _score_cases(study, "ranking", cases)
    snr_scores = {
        label: [
            average_scores(
                [row for row, case in zip(scores, cases, strict=True) if case.snr == snr]
            )
            for snr in sorted({case.snr for case in cases})
        ]
        for label, scores in case_scores.items()
    }
    snr_rows = [
        {"method": label} | {metric: row[metric] for metric in ("input_snr", *_REPORTED_METRICS)}
        for label, scores in snr_scores.items()
        for row in scores
    ]
    charts = {
        metric: {
            label: ([row["input_snr"] for row in scores], [row[metric] for row in scores])
            for label, scores in snr_scores.items()
        }
        for metric in _REPORTED_METRICS
    }
    ranking_caption = f"The mean of {len(cases)} maps, on 2-pixel grains."
    snr_caption = "The mean at each noise level. The input's cosine SNR is in dB."
    study.sections += [
        Table("ranking", ranking_caption, _build_ranking_rows(case_scores)),
        Table("against-snr", snr_caption, snr_rows),
        LineCharts("against-snr", charts, "input cosine SNR (dB)"),
    ]


def _rank_methods_on_larger_grains(study: Study) -> None:
    rows = []
    for grain in (4,) if study.quick else (4, 6):
        cases = _list_cases(study, 384, grain, _SNR_LEVELS[3:4])
        case_scores = _score_cases(study, f"grain {grain}", cases)
        rows += [{"grain": grain} | row for row in _build_ranking_rows(case_scores)]
    caption = "On crops of the patterns. No network is retrained."
    study.sections.append(Table("larger-grains", caption, rows))


def _score_other_scene_kinds(study: Study) -> None:
    shape = (QUICK_SIDE, QUICK_SIDE) if study.quick else (256, 256)
    scene_count = 1 if study.quick else 6

    def compute_error(method: str, kind: str) -> float:
        scenes = (simulate_indexed_scene(shape, kind, 0, index) for index in range(scene_count))
        return fmean(
            phase_error(denoise(scene.phase, method=method), scene.truth) for scene in scenes
        )

    rows = []
    kinds = ("holography", "shearography", "dense", "coarse")
    for kind in study.track_progress("other families", kinds):
        row: dict[str, object] = {"scenes": kind}
        for method in ("dncnn", "wft", "default"):
            key = ("family", method, kind)
            row[_VARIANT_LABELS[method]] = study.compute_cached(key, compute_error, method, kind)
        rows.append(row)
    caption = "Error in radians on patterns unlike the training set."
    study.sections.append(Table("other-families", caption, rows))


def _compare_noise_with_closed_form(study: Study) -> None:
    zero_phase = np.zeros((256, 256) if study.quick else (paper.SIDE, paper.SIDE), np.float32)
    angles = np.linspace(-np.pi, np.pi, 2001)
    pupil = Pupil((paper.GRAIN, paper.GRAIN))
    samples = {}
    densities = {}
    rows = []
    for coherence in (0.81, 0.9, 0.99):
        rng = create_keyed_rng(coherence)
        noise = np.angle(observe(zero_phase, rng, pupil=pupil, coherence=coherence))
        density = paper.compute_noise_density(angles, coherence)
        title = f"coherence {coherence}"
        samples[title] = noise
        densities[title] = (angles, density)
        expected = float(np.sqrt(np.trapezoid(density * angles**2, angles)))
        rows.append(
            {"coherence": str(coherence), "simulated": float(noise.std()), "closed form": expected}
        )
    study.sections += [
        Table("noise", "The standard deviation of the phase noise, in radians.", rows),
        Histograms("noise", samples, "phase noise (rad)", densities),
    ]


def _compare_real_maps_with_wft(study: Study) -> None:
    rows = []
    results = denoise_real_maps(study, ("wft", "dncnn", "dtdwt", "default"))
    for number, wrapped in enumerate(results, 1):
        differences = {
            f"{label} - WFT2F": wrap_phase(wrapped[label] - wrapped["WFT2F"])
            for label in ("DnCNN", "default")
        }
        study.sections += [
            MapGrid(f"real-{number}-difference", {}, differences),
            Histograms(f"real-{number}-histogram", differences, "difference (rad)"),
        ]
        deviations = {title: float(np.nanstd(values)) for title, values in differences.items()}
        rows.append({"map": number} | deviations)
    if rows:
        study.sections.append(Table("real-difference", "Standard deviations in radians.", rows))
