"""Compares reconstruction and unwrapping with their fastest peers, interleaved in one run.

pip install scikit-image qpretrieve pyfftw
python benchmarks/peers.py
"""

import warnings
from functools import partial

import numpy as np
import qpretrieve
from skimage.restoration import unwrap_phase

import unspeckle
from unspeckle.evaluation.benchmark import time_interleaved
from unspeckle.io.tables import format_markdown_table
from unspeckle.metrics import phase_error
from unspeckle.simulation.recordings import off_axis
from unspeckle.simulation.scenes import simulate_indexed_scene
from unspeckle.simulation.speckle import Pupil, simulate_speckle_pair

ROUND_COUNT = 7
SCENE_COUNT = 20
SCENE_KINDS = ("holography", "severe", "dense", "missing", "edges")


def time_against_peer(step, run_step, peer_name, run_peer):
    seconds = time_interleaved({"step": run_step, "peer": run_peer}, ROUND_COUNT)
    return {
        "step": step,
        "ms": 1000 * seconds["step"],
        "peer": peer_name,
        "peer ms": 1000 * seconds["peer"],
        "ratio": seconds["peer"] / seconds["step"],
    }


def reconstruct_with_qpretrieve(hologram):
    return qpretrieve.OffAxisHologram(hologram).run_pipeline()


def unwrap_with_scikit_image(phase):
    masked = np.ma.masked_array(np.nan_to_num(phase), np.isnan(phase))
    return unwrap_phase(masked if masked.mask.any() else phase, rng=0)


def count_cycle_errors(unwrapped, scene, regions):
    """Count the pixels whose offset from the truth, in cycles, is not the mode of their region."""
    offsets = np.rint((np.ma.filled(unwrapped, np.nan) - scene.truth) / (2 * np.pi))
    scored = scene.scored & (regions > 0)
    error_count = 0
    for label in np.unique(regions[scored]):
        _, counts = np.unique(offsets[scored & (regions == label)], return_counts=True)
        error_count += counts.sum() - counts.max()
    return error_count


def measure_speed():
    rng = np.random.default_rng(0)
    rows = []
    for shape in ((264, 384), (1024, 1024)):
        field = simulate_speckle_pair(np.zeros(shape, np.float32), Pupil((8, 8)), 1, rng)[0]
        hologram = off_axis(field, (-0.3, -0.3), rng).astype(np.uint8)
        rows.append(
            time_against_peer(
                f"reconstruct {shape}",
                partial(unspeckle.reconstruct, hologram),
                "qpretrieve",
                partial(reconstruct_with_qpretrieve, hologram),
            )
        )
    for kind in ("holography", "edges"):
        denoised = unspeckle.denoise(simulate_indexed_scene((1024, 1024), kind, 0, 0).phase)
        rows.append(
            time_against_peer(
                f"unwrap {kind}",
                partial(unspeckle.unwrap, denoised),
                "scikit-image",
                partial(unwrap_with_scikit_image, denoised),
            )
        )
    return rows


def measure_accuracy(kind):
    """Cycle errors are counted only on maps where one unwrapper has under 10% of them."""
    phase_errors = []
    cycle_errors = []
    for index in range(SCENE_COUNT):
        scene = simulate_indexed_scene((512, 512), kind, 0, index)
        field = scene.amplitude * np.exp(1j * scene.phase)
        phase_errors.append(
            [
                phase_error(unspeckle.denoise(data), scene.truth, mask=scene.scored)
                for data in (scene.phase, field)
            ]
        )
        estimate = unspeckle.estimate(scene.phase)
        unwrapped_maps = (
            unspeckle.unwrap(estimate.phase, sigma=estimate.sigma),
            unwrap_with_scikit_image(estimate.phase),
        )
        # `unwrap` splits regions at steps, and claims no cycle count from one to another.
        regions = unspeckle.label_regions(unwrapped_maps[0])
        counts = [count_cycle_errors(unwrapped, scene, regions) for unwrapped in unwrapped_maps]
        if min(counts) < scene.scored.sum() / 10:
            cycle_errors.append(counts)
    error_from_phase, error_from_field = np.mean(phase_errors, 0)
    error_count, peer_error_count = np.sum(cycle_errors, 0)
    return {
        "scenes": kind,
        "error from phase": float(error_from_phase),
        "error from field": float(error_from_field),
        "maps unwrapped": len(cycle_errors),
        "cycle errors": error_count,
        "scikit-image's": peer_error_count,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", unspeckle.SeparateRegionsWarning)
    print(format_markdown_table(measure_speed()), end="\n\n", flush=True)
    print(format_markdown_table([measure_accuracy(kind) for kind in SCENE_KINDS]))
