"""Prints the tables of speed and memory in the docs, as Markdown. Run it on a quiet Linux machine.

    python benchmarks/speed.py [--smoke] [SECTION ...]

Without a section it runs all but `memory` and `growth`, which do not need a quiet machine.
"""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import chdir
from dataclasses import dataclass
from functools import partial

import interface
import numpy as np
import series
import tifffile
from common import RUN_COUNT, run_command, time_call

import unspeckle
from unspeckle.core.phase import wrap_phase
from unspeckle.evaluation.benchmark import time_interleaved
from unspeckle.io.tables import format_markdown_table
from unspeckle.simulation.recordings import stepped_frames
from unspeckle.simulation.scenes import simulate_indexed_scene
from unspeckle.simulation.surfaces import build_gaussian_defect


@dataclass(frozen=True)
class Sizes:
    """The inputs of all sections. A shape is rows and columns; a pair is small and large."""

    ratio_size: int = 1024
    large_size: int = 8192
    camera_shape: tuple = (480, 640)
    stream_state_count: int = 40
    memory_state_count: int = 10_000
    growth_frame_count: int = 3000
    cluster_shape: tuple = (264, 384)
    cluster_frame_count: int = 128
    map_shapes: tuple = ((251, 389), (1009, 1409))
    series_shape: tuple = (61, 83)
    state_counts: tuple = (24, 168)


SMOKE_SIZES = Sizes(
    ratio_size=128,
    large_size=256,
    camera_shape=(48, 64),
    stream_state_count=2,
    memory_state_count=100,
    growth_frame_count=40,
    cluster_shape=(96, 128),
    cluster_frame_count=16,
    map_shapes=((127, 151), (131, 173)),
    state_counts=(24, 25),
)
# Of the first call's time to the second's.
RATIOS = (
    ("`denoise`, wft", "`denoise`"),
    ("`denoise`, wft", "`denoise`, fast"),
    ("`measure`", "`denoise`"),
    ("`measure`, fast", "`denoise`, fast"),
    ("`find_defects`", "`denoise`"),
    ("`find_defects`, with a blister", "`denoise`"),
)


def measure_ratios(sizes):
    """The median of three runs, each the minimum of two interleaved rounds.

    `measure` takes eight frames. `find_defects` takes the same map as `denoise`, a sound one.
    """
    scene = simulate_indexed_scene((sizes.ratio_size,) * 2, "holography", 0, 0)
    frames = stepped_frames(scene.truth, np.random.default_rng(0)).astype(np.uint8)
    blister = build_gaussian_defect(scene.phase.shape, (0.4 * sizes.ratio_size,) * 2, 12)[0]
    defective = wrap_phase(scene.phase + 4 * blister)
    denoise = partial(unspeckle.denoise, scene.phase)
    measure = partial(unspeckle.measure, *frames, wavelength=532e-9)
    calls = {
        "`denoise`": denoise,
        "`denoise`, fast": partial(denoise, method="fast"),
        "`denoise`, wft": partial(denoise, method="wft"),
        "`measure`": measure,
        "`measure`, fast": partial(measure, method="fast"),
        "`find_defects`": partial(unspeckle.find_defects, scene.phase),
        "`find_defects`, with a blister": partial(unspeckle.find_defects, defective),
    }
    runs = [time_interleaved(calls, 2) for _ in range(RUN_COUNT)]
    for name, other in RATIOS:
        yield {
            f"call at {sizes.ratio_size} x {sizes.ratio_size}": name,
            "ms": 1000 * statistics.median(run[name] for run in runs),
            "against": other,
            "its ms": 1000 * statistics.median(run[other] for run in runs),
            "ratio": statistics.median(run[name] / run[other] for run in runs),
        }


def measure_startup(sizes):
    """The `measure` command on eight frames, less `measure_files` and `save_result` in Python."""
    scene = simulate_indexed_scene((sizes.ratio_size,) * 2, "holography", 0, 0)
    frames = stepped_frames(scene.truth, np.random.default_rng(0)).astype(np.uint8)
    for name, state in zip(("before.tif", "after.tif"), frames, strict=True):
        tifffile.imwrite(name, state, photometric="minisblack")

    def measure_in_python():
        result = unspeckle.measure_files("before.tif", "after.tif", wavelength=532e-9)
        unspeckle.save_result("result.nc", result, overwrite=True)

    line = interface.MAP_COMMANDS["measure"]
    # The first run loads the network and fills the file cache.
    runs = [(run_command(line)[0], time_call(measure_in_python)) for _ in range(1 + RUN_COUNT)][1:]
    command_seconds, python_seconds = np.transpose(runs)
    yield {
        "command, s": np.median(command_seconds),
        "Python, s": np.median(python_seconds),
        "difference, s": np.median(command_seconds - python_seconds),
    }


def measure_large_map(sizes):
    """`denoise` on a map and on its reflection to a large size: the median of three runs."""
    small = simulate_indexed_scene((sizes.ratio_size,) * 2, "holography", 0, 0).phase
    large = np.pad(small, (0, sizes.large_size - sizes.ratio_size), "reflect")
    for method in ("default", "fast"):
        denoise = partial(unspeckle.denoise, method=method)
        runs = [
            (
                time_interleaved({"small": partial(denoise, small)}, 2)["small"] / small.size,
                time_call(partial(denoise, large)) / large.size,
            )
            for _ in range(RUN_COUNT)
        ]
        small_seconds, large_seconds = np.transpose(runs)
        yield {
            "method": method,
            f"ns per pixel at {sizes.ratio_size}²": 1e9 * np.median(small_seconds),
            f"at {sizes.large_size}²": 1e9 * np.median(large_seconds),
            "ratio": np.median(large_seconds / small_seconds),
        }


SECTIONS = {
    "ratios": measure_ratios,
    "startup": measure_startup,
    "stream": series.measure_stream,
    "cluster": series.measure_cluster,
    "map-commands": interface.measure_map_commands,
    "series-commands": interface.measure_series_commands,
    "map-functions": interface.measure_map_functions,
    "series-functions": interface.measure_series_functions,
    "large": measure_large_map,
}
OPTIONAL_SECTIONS = {"memory": series.measure_memory, "growth": series.measure_growth}


def main():
    sections = SECTIONS | OPTIONAL_SECTIONS
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", choices=sections)
    parser.add_argument("--smoke", action="store_true", help="tiny inputs, to test this script")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unspeckle.SeparateRegionsWarning)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for name in arguments.sections or SECTIONS:
            start = time.perf_counter()
            rows = list(sections[name](SMOKE_SIZES if arguments.smoke else Sizes()))
            print(f"## {name}\n\n{sections[name].__doc__.splitlines()[0]}\n")
            print(format_markdown_table(rows), end="\n\n", flush=True)
            print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
