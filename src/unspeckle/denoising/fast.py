"""The small network, for live use."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.denoising.default import TiledNetwork, build_checked_filter, run_network
from unspeckle.denoising.tiling import Filter
from unspeckle.models.runtime import Model, ModelFile, limit_model_threads, load_model

MIN_SPLIT_ROW_COUNT = 384
TILE_SIZE = 1248  # larger tiles overflow the CPU cache


def build_filter(*, model: ModelFile = None, device: str = "cpu") -> Filter:
    """Build the filter of the fast network; see `denoise` for the options."""
    return build_checked_filter(load_fast_network(model, device))


def load_fast_network(file: ModelFile, device: str) -> TiledNetwork:
    """Load the fast network from `file`, or the shipped one for None, to run on `device`."""
    with limit_model_threads(2):
        model = load_model("fast", file, device)
    return TiledNetwork(model, partial(_run_on_halves, model), model.stride, TILE_SIZE)


def _run_on_halves(model: Model, phase: FloatArray, weight: FloatArray) -> list[FloatArray]:
    """Run two overlapping halves concurrently: the layers are too small to use two cores."""
    if len(phase) < MIN_SPLIT_ROW_COUNT:
        return run_network(model, phase, weight)
    overlap = model.stride
    start = len(phase) // (2 * overlap) * overlap
    with ThreadPoolExecutor(1) as pool:
        lower_outputs = pool.submit(run_network, model, phase[start:], weight[start:])
        upper_outputs = run_network(model, phase[: start + overlap], weight[: start + overlap])
    return [
        np.concatenate([upper[: start + overlap // 2], lower[overlap // 2 :]])
        for upper, lower in zip(upper_outputs, lower_outputs.result(), strict=True)
    ]
