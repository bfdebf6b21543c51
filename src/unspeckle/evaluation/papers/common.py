"""The experiments that are common to both papers."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.denoising.methods import denoise
from unspeckle.evaluation.benchmark import time_interleaved
from unspeckle.evaluation.papers.study import LABELS, LineCharts, MapGrid, Study, Table
from unspeckle.evaluation.papers.tuning import Options
from unspeckle.evaluation.scoring import build_denoiser
from unspeckle.io.output import write_atomically
from unspeckle.metrics import residue_count
from unspeckle.models.runtime import load_model
from unspeckle.unwrapping.solving import SeparateRegionsWarning, unwrap


def denoise_with_options(phase: FloatArray, method: str, options: Options) -> FloatArray:
    """Call `denoise` on `phase` with `method`, and its `options` as one dictionary."""
    return denoise(phase, method=method, **options)


def measure_run_times(study: Study, phase: FloatArray, methods: Sequence[str]) -> None:
    """Add to `study` a table of the seconds that each of `methods` takes on the map `phase`."""

    def time_method(method: str) -> float:
        return time_interleaved({method: partial(build_denoiser(method), phase)}, 1)[method]

    rows = [
        {
            "method": LABELS[method],
            "seconds": study.compute_cached(("time", method), time_method, method),
        }
        for method in study.track_progress("run times", methods)
    ]
    caption = f"One map of {len(phase)} x {len(phase)}, on the CPU."
    study.sections.append(Table("run-times", caption, rows))


def add_loss_curves(study: Study, network: str, models: Mapping[str, Path | None]) -> None:
    """Add to `study` the training loss of `models` of `network`. None is the shipped model."""
    charts = {}
    for name, path in models.items():
        record = load_model(network, path).training
        stages, steps, losses = np.array(record["losses"]).T
        stage_offsets = np.cumsum([0, *(step_count for step_count, _ in record["stages"])])
        steps += stage_offsets[stages.astype(int)]
        charts[name] = {
            f"stage {stage + 1:.0f}": (steps[stages == stage], losses[stages == stage])
            for stage in np.unique(stages)
        }
    study.sections.append(
        LineCharts("loss-curves", charts, "step", "loss (grey levels)", log_scale=True)
    )


def denoise_real_maps(study: Study, methods: Sequence[str]) -> list[dict[str, FloatArray]]:
    """Add to `study` each measured map after each of `methods`, and a table of residue counts.

    Returns:
        For each measured map, the wrapped phase by the method's label.
    """
    results = []
    rows = []
    for number, raw in enumerate(study.real_maps, 1):
        digest = hashlib.sha256(raw.tobytes() + repr(raw.shape).encode()).hexdigest()[:16]
        wrapped = {"raw": raw}
        for method in study.track_progress(f"real map {number}", methods):
            path = study.cache_directory / f"real_{digest}_{method}.npy"
            if not path.exists():
                denoised = denoise(raw, method=method)
                with write_atomically(path, overwrite=True) as partial_path:
                    np.save(partial_path, denoised)
            wrapped[LABELS[method]] = np.load(path)
        with warnings.catch_warnings(action="ignore", category=SeparateRegionsWarning):
            unwrapped = {label: unwrap(phase) for label, phase in wrapped.items()}
        study.sections.append(MapGrid(f"real-{number}", wrapped, unwrapped))
        residue_counts = {label: residue_count(phase) for label, phase in wrapped.items()}
        rows.append({"map": number} | residue_counts)
        results.append(wrapped)
    if rows:
        caption = "The residues that each method leaves with its default options."
        study.sections.append(Table("real-residues", caption, rows))
    return results
