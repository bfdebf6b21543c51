"""The before/after figure of `unspeckle demo`."""

import time
from itertools import count
from pathlib import Path
from typing import NamedTuple

from unspeckle.denoising.methods import denoise
from unspeckle.io.output import check_output, write_atomically
from unspeckle.io.writing import check_format
from unspeckle.metrics import phase_error
from unspeckle.simulation.example import simulate_disbonded_panel
from unspeckle.visualization.plots import plot_map_grid


class DemoResult(NamedTuple):
    """The figure's path, three RMS errors in radians, and the network's run time."""

    path: Path
    raw_error: float
    wft_error: float
    network_error: float
    seconds: float


def run_demo(output: Path | None = None, *, seed: int = 0, overwrite: bool = False) -> DemoResult:
    """De-noise a simulated shearogram, and save it beside the noisy map.

    Args:
        output: A .png file. Default: unspeckle_demo.png, with a number if that exists.
        seed: The seed of the speckle.
        overwrite: Replace `output` if it exists.
    """
    path = output or _choose_default_path(overwrite)
    check_format(path, (".png",))
    check_output(path, overwrite=overwrite)
    truth, noisy = simulate_disbonded_panel(seed)
    start_time = time.perf_counter()
    denoised = denoise(noisy)
    seconds = time.perf_counter() - start_time
    raw_error = phase_error(noisy, truth)
    network_error = phase_error(denoised, truth)
    wft_error = phase_error(denoise(noisy, method="wft"), truth)
    figure = plot_map_grid(
        {
            f"Before: error {raw_error:.2f} rad": noisy,
            f"After: error {network_error:.3f} rad": denoised,
        }
    )
    with write_atomically(path, overwrite=overwrite) as partial_path:
        figure.savefig(partial_path, dpi=120, bbox_inches="tight")
    return DemoResult(path, raw_error, wft_error, network_error, seconds)


def _choose_default_path(overwrite: bool) -> Path:
    path = Path("unspeckle_demo.png")
    numbers = count(2)
    while path.exists() and not overwrite:
        path = Path(f"unspeckle_demo_{next(numbers)}.png")
    return path
