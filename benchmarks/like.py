"""What `train --like` gains on speckle far coarser than any in the shipped network's training.

python benchmarks/like.py MINUTES
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import unspeckle
from unspeckle.cli.app import main
from unspeckle.core.phase import wrap_phase
from unspeckle.io.tables import format_markdown_table
from unspeckle.metrics import phase_error
from unspeckle.simulation import surfaces
from unspeckle.simulation.speckle import Pupil, observe


def simulate_measurement(seed):
    rng = np.random.default_rng(seed)
    surface = surfaces.sample_gaussian_field((512, 512), rng.uniform(70, 130), rng)
    truth = surfaces.scale_to_slope(surface, 0.08)
    return truth, np.angle(observe(truth, rng, pupil=Pupil((30, 16)), coherence=0.85))


def score_model(model):
    rows = []
    for truth, raw in map(simulate_measurement, range(100, 110)):
        result = unspeckle.estimate(raw, model=model)
        is_covered = abs(wrap_phase(result.phase - truth)) < 2 * result.sigma
        error = phase_error(unspeckle.denoise(raw, model=model), truth)
        rows.append((error, result.valid.mean(), is_covered.mean()))
    error, valid, covered = np.mean(rows, 0).tolist()
    return {"error (rad)": error, "valid": valid, "within 2 sigma": covered / valid}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        maps_path = Path(directory, "raw.npy")
        tuned_path = Path(directory, "tuned.onnx")
        np.save(maps_path, [simulate_measurement(seed)[1] for seed in range(3)])
        main(["train", "--like", str(maps_path), "--minutes", sys.argv[1], "-o", str(tuned_path)])
        models = {"shipped": None, "tuned": tuned_path}
        rows = [{"model": name} | score_model(model) for name, model in models.items()]
        print(format_markdown_table(rows))
