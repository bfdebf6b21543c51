"""The sections of speed.py on series and streams."""

import os
import resource
import statistics
import time
from collections import defaultdict
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
import zarr
from common import (
    PERIOD,
    RUN_COUNT,
    simulate_holograms,
    simulate_maps,
    simulate_motion,
    simulate_stepped_states,
    write_stack,
)

import unspeckle

STREAM_SETTINGS = {"method": "fast", "frames_per_state": 4, "wavelength": 532e-9}
REFERENCE = {"reference": (0, 0, 9, 9)}
STREAM_CASES = {
    "relative": {},
    "with a reference area": REFERENCE,
    "the same, `read_ahead=False`": REFERENCE | {"read_ahead": False},
    "the same, renewed at every state": REFERENCE | {"series": "consecutive"},
}
# The stages of `measure_series` by column. Any other is part of the sum over time.
STAGE_COLUMNS = {"de-noising": "de-noising", "writing": "writing"}


def consume_results(results, state_count):
    for result in islice(results, state_count):
        if reason := result.attrs.get("missing_reason"):
            raise RuntimeError(f"state {result.state_index} has no result: {reason}")


def measure_stream(sizes):
    """`process_stream` with the fast network, from four frames for each state."""
    frames = simulate_stepped_states(sizes.camera_shape)
    state_count = sizes.stream_state_count
    samples = defaultdict(list)
    for name, options in RUN_COUNT * list(STREAM_CASES.items()):
        results = unspeckle.process_stream(cycle(frames), **STREAM_SETTINGS, **options)
        with closing(results):
            consume_results(results, 4)
            start = np.array([time.perf_counter(), time.process_time()])
            consume_results(results, state_count)
            samples[name].append(([time.perf_counter(), time.process_time()] - start) / state_count)
    for name, times in samples.items():
        seconds, cpu_seconds = np.median(times, 0)
        yield {
            "stream of {} x {}".format(*sizes.camera_shape): name,
            "states per second": 1 / seconds,
            "CPU ms per state": 1000 * cpu_seconds,
        }


def measure_memory(sizes):
    """The resident memory of a stream of 48 x 64 frames, whose reference is renewed every state."""
    frames = cycle(simulate_stepped_states((48, 64)))
    total_count = 0
    results = unspeckle.process_stream(frames, series="consecutive", **STREAM_SETTINGS)
    with closing(results):
        for fraction in (0.01, 0.1, 0.5, 1):
            state_count = round(fraction * sizes.memory_state_count) - total_count
            consume_results(results, state_count)
            total_count += state_count
            page_count = int(Path("/proc/self/statm").read_text().split()[1])
            yield {"states": total_count, "MB": page_count * resource.getpagesize() / 2**20}


def measure_growth(sizes):
    """CPU time against length, for compressed stacks with their library's default chunks."""
    maps = simulate_maps((64, 64))
    unspeckle.denoise_series(maps, "warm.zarr", method="scaf", passes=1)
    for frame_count in (sizes.growth_frame_count // 10, sizes.growth_frame_count):
        stack = maps[np.arange(frame_count) % PERIOD]
        with h5py.File("stack.h5", "w") as file:
            file.create_dataset("phase", data=stack, compression="gzip")
        zarr.create_array("stack.zarr", data=stack, overwrite=True)
        for name in ("stack.h5", "stack.zarr"):
            start = time.process_time()
            unspeckle.open_series(name).compute()
            middle = time.process_time()
            unspeckle.denoise_series(name, "o.zarr", method="scaf", passes=1, overwrite=True)
            yield {
                "stack": name,
                "frames": frame_count,
                "open_series, CPU ms per frame": 1000 * (middle - start) / frame_count,
                "denoise_series": 1000 * (time.process_time() - middle) / frame_count,
            }


def time_stages(client):
    """Return the wall time in seconds of `measure_series` on stack.tif, by column."""
    stage_times = defaultdict(list)
    start = time.perf_counter()
    unspeckle.measure_series(
        "stack.tif",
        "o.zarr",
        method="fast",
        scheduler=client,
        overwrite=True,
        report=lambda stage, *_: stage_times[stage].append(time.perf_counter()),
    )
    seconds = dict.fromkeys(["de-noising", "summing", "writing"], 0.0)
    for stage, times in stage_times.items():
        seconds[STAGE_COLUMNS.get(stage, "summing")] += times[-1] - times[0]
    return seconds | {"whole run": time.perf_counter() - start}


def measure_cluster(sizes):
    """Seconds in each stage of `measure_series`, on local Dask workers of one core each."""
    from distributed import Client, LocalCluster

    holograms = simulate_holograms(simulate_motion(sizes.cluster_shape))
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    for worker_count in sorted({1, 2, os.process_cpu_count()}):
        with (
            patch.dict(os.environ, PYTHON_CPU_COUNT="1"),
            LocalCluster(n_workers=worker_count, **options) as cluster,
            Client(cluster) as client,
        ):
            write_stack("stack.tif", holograms, 33 * worker_count)
            time_stages(client)  # the workers import the package and load the network
            write_stack("stack.tif", holograms, sizes.cluster_frame_count)
            runs = [time_stages(client) for _ in range(RUN_COUNT)]
        label = "workers, {} holograms of {} x {}".format(
            sizes.cluster_frame_count, *sizes.cluster_shape
        )
        medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        yield {label: worker_count} | medians
