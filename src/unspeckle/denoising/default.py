"""The default de-noiser: a network whose output is checked against its input."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.denoising.evidence import find_signal
from unspeckle.denoising.residual import Residual, compute_residual, correct_lost_structure
from unspeckle.denoising.tiling import Filter
from unspeckle.models.runtime import Model, ModelFile, load_model

TILE_SIZE = 2048


class TiledNetwork(NamedTuple):
    """A phase network and the way to run it on tiles.

    Attributes:
        model: The loaded model.
        run: Maps a tile's phase and weight to the outputs of `get_output_names`.
        halo: The overlap in pixels that a tile needs on each side.
        tile: The maximum side of a tile in pixels.
    """

    model: Model
    run: Callable[[FloatArray, FloatArray], list[FloatArray]]
    halo: int
    tile: int

    @property
    def min_halo(self) -> int:
        """The smallest halo in pixels that the model's stride allows."""
        return self.model.stride // 2


class CheckedOutput(NamedTuple):
    """A network's output for one tile, after the checks against its input.

    Attributes:
        phase: Radians, not wrapped; the input itself in pure noise.
        sigma: The standard uncertainty in radians.
        valid: True where `phase` is a measurement.
        residual: The residual of the network's own output.
    """

    phase: FloatArray
    sigma: FloatArray
    valid: BoolArray
    residual: Residual


def build_filter(*, model: ModelFile = None, device: str = "cpu") -> Filter:
    """Build the filter of the default network; see `denoise` for the options."""
    return build_phase_filter(load_model("default", model, device))


def build_phase_filter(model: Model) -> Filter:
    """Build the filter of a `model` with the inputs "phase" and "weight"."""
    return build_checked_filter(build_tiled_network(model))


def build_tiled_network(model: Model) -> TiledNetwork:
    """Run `model` on whole tiles with its own halo."""
    return TiledNetwork(model, partial(run_network, model), model.halo, TILE_SIZE)


def get_output_names(model: Model) -> list[str]:
    """Return "clean", and "sigma" if `model` has it; a fast model of format 1 may not."""
    return [name for name in ("clean", "sigma") if name in model.output_names]


def run_network(model: Model, phase: FloatArray, weight: FloatArray) -> list[FloatArray]:
    """Return the outputs of `get_output_names` for one tile's `phase` and `weight`."""
    return model.run(get_output_names(model), phase=phase, weight=weight)


def check_output(
    phase: FloatArray, weight: FloatArray, clean: FloatArray, sigma: FloatArray
) -> CheckedOutput:
    """Check a network's output against its input. All maps have the shape [rows, columns].

    Args:
        phase: The input in wrapped radians.
        weight: The input's weight; 0 is no data.
        clean: The de-noised phase in radians.
        sigma: Its uncertainty in radians.
    """
    residual = compute_residual(phase, weight > 0, clean, sigma)
    valid, pure_noise = find_signal(residual, sigma)
    clean, sigma = correct_lost_structure(residual, sigma, valid)
    if pure_noise.any():
        clean = np.where(pure_noise, phase, clean)
    return CheckedOutput(clean, sigma, valid, residual)


def build_checked_filter(network: TiledNetwork) -> Filter:
    """Build the filter that runs `network`, and checks its output if that includes a sigma."""
    model = network.model

    def finish_tile(phase: FloatArray, weight: FloatArray, *outputs: FloatArray) -> FloatArray:
        return check_output(phase, weight, *outputs).phase if len(outputs) > 1 else outputs[0]

    def apply(phase: FloatArray, weight: FloatArray) -> FloatArray:
        return finish_tile(phase, weight, *network.run(phase, weight))

    def apply_batch(phases: list[FloatArray], weights: list[FloatArray]) -> list[FloatArray]:
        inputs = {"phase": np.stack(phases)[:, None], "weight": np.stack(weights)[:, None]}
        outputs = model.run_batch(get_output_names(model), inputs)
        return list(
            map(finish_tile, phases, weights, *(output[:, 0] for output in outputs), strict=True)
        )

    batch_function = apply_batch if model.supports_batches else None
    return Filter(apply, network.halo, model.stride, network.tile, batch_function, network.min_halo)
