"""The simulated inputs and the timers of the sections of speed.py."""

import subprocess
import sys
import time
from itertools import cycle, islice

import numpy as np
import tifffile

from unspeckle.simulation.recordings import off_axis, stepped_frames
from unspeckle.simulation.speckle import Pupil, observe, simulate_speckle_pair

PERIOD = 8  # states in one cycle of the simulated vibration
RUN_COUNT = 3  # of which the median is reported
# A fresh interpreter starts each command, since a child inherits its parent's peak memory.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
seconds = time.perf_counter() - start
print(status, seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


def simulate_motion(shape):
    """Return the phase of a clamped plate in each state of one cycle."""
    y, x = np.indices(shape)
    mode = (np.sin(np.pi * y / shape[0]) * np.sin(np.pi * x / shape[1])) ** 2
    amplitudes = 6 * np.sin(2 * np.pi * np.arange(PERIOD) / PERIOD)
    return [(amplitude * mode).astype(np.float32) for amplitude in amplitudes]


def simulate_maps(shape):
    rng = np.random.default_rng(0)
    return np.array([np.angle(observe(phase, rng)) for phase in simulate_motion(shape)], "f4")


def simulate_holograms(phases):
    fields = [
        simulate_speckle_pair(phase, Pupil((7, 7)), 0.98, np.random.default_rng(1))[1]
        for phase in phases
    ]
    return off_axis(np.stack(fields), (-0.3, -0.3), np.random.default_rng(0)).astype(np.uint8)


def simulate_stepped_states(shape):
    """Return four frames for each state of one cycle, as [frames, rows, columns]."""
    states = [stepped_frames(x, np.random.default_rng(0))[1] for x in simulate_motion(shape)]
    return np.concatenate(states).astype(np.uint8)


def write_stack(path, frames, frame_count):
    """Write `frame_count` frames, repeating `frames`."""
    stream = islice(cycle(frames), frame_count)
    tifffile.imwrite(path, stream, shape=(frame_count, *frames.shape[1:]), dtype=frames.dtype)


def time_call(function):
    """Return the wall time of one call in seconds."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def run_command(line):
    """Return the wall time of `unspeckle LINE` in seconds, and its peak resident memory in MB."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "unspeckle", *line.split()]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    status, seconds, peak = process.stdout.split()
    if status not in ("0", "3"):  # 3 is an inconclusive part, or a missing state
        raise RuntimeError(f"unspeckle {line} ended with status {status}: {process.stderr}")
    return float(seconds), int(peak)
