"""The sections of speed.py that time each command and public function on two sizes of input.

A map's large input has more pixels, and a series' has more frames.
"""

import math
import shutil
from contextlib import chdir
from functools import cache, partial
from pathlib import Path

import numpy as np
import tifffile
from common import (
    run_command,
    simulate_holograms,
    simulate_maps,
    simulate_stepped_states,
    time_call,
    write_stack,
)

import unspeckle
from unspeckle import metrics
from unspeckle.simulation.recordings import stepped_frames
from unspeckle.simulation.scenes import simulate_indexed_scene

WAVELENGTH = {"wavelength": 532e-9}
OPTICS = {"pixel_size": 2e-4, "shear": 3e-3}
SERIES_SETTINGS = WAVELENGTH | {"frame_rate": 1e4}
SERIES_OPTIONS = "--wavelength 532nm --frame-rate 10kHz"
MAP_COMMANDS = {
    "info": "info map.tif",
    "denoise": "denoise map.tif -o clean.tif --overwrite",
    "unwrap": "unwrap clean.tif -o unwrapped.tif --overwrite",
    "measure": "measure before.tif after.tif --wavelength 532nm -o result.nc --overwrite",
    "export": "export result.nc -o result.mat --overwrite",
    "reconstruct": "reconstruct hologram.tif --overwrite",
    "inspect": "inspect map.tif -o report.html --overwrite",
    "simulate": "simulate --count 1 --kind holography --rows {} --columns {} --overwrite",
}
SERIES_COMMANDS = {
    "denoise": "denoise series.tif -o clean.zarr --overwrite",
    "measure": f"measure series.tif {SERIES_OPTIONS} -o motion.zarr --overwrite",
    "vibration": "vibration motion.zarr --overwrite",
    "modes": "modes motion.zarr --overwrite",
    "watch -o": "watch camera --frames-per-state 4 --method fast --timeout 0 -o states",
}


@cache
def write_map_inputs(shape):
    """Write the input files of one size, and return their directory and the true phase."""
    directory = Path("map-{}-{}".format(*shape)).absolute()
    directory.mkdir()
    scene = simulate_indexed_scene(shape, "shearography", 0, 0)
    before, after = stepped_frames(scene.truth, np.random.default_rng(0)).astype(np.uint8)
    images = {
        "map": scene.phase,
        "mask": np.full(shape, 255, np.uint8),
        "before": before,
        "after": after,
        "hologram": simulate_holograms([0 * scene.truth])[0],
    }
    for name, image in images.items():
        tifffile.imwrite(directory / f"{name}.tif", image, photometric="minisblack")
    return directory, scene.truth


@cache
def write_series_inputs(shape, state_count):
    """Write a stack of maps and a camera's directory, and return their directory."""
    directory = Path(f"series-{state_count}").absolute()
    (directory / "camera").mkdir(parents=True)
    write_stack(directory / "series.tif", simulate_maps(shape), state_count)
    frames = simulate_stepped_states(shape)
    for index in range(4 * state_count):
        tifffile.imwrite(directory / "camera" / f"{index}.tif", frames[index % len(frames)])
    return directory


def generate_map_calls(truth):
    """Yield each function with its arguments, and receive its result for later calls."""
    phase = yield partial(unspeckle.read_phase, "map.tif")
    yield partial(unspeckle.read_mask, "mask.tif")
    before = yield partial(unspeckle.read_frames, "before.tif")
    after, hologram = map(tifffile.imread, ("after.tif", "hologram.tif"))
    field = yield partial(unspeckle.field_from_frames, before)
    yield partial(unspeckle.phase_from_frames, before)
    yield partial(unspeckle.phase_change, field, unspeckle.field_from_frames(after))
    yield partial(unspeckle.find_sideband, hologram)
    yield partial(unspeckle.reconstruct, hologram)
    preview = yield partial(unspeckle.preview_reconstruction, hologram)
    yield partial(unspeckle.plot_reconstruction, preview)
    clean = yield partial(unspeckle.denoise, phase)
    sigma = (yield partial(unspeckle.estimate, phase)).sigma
    yield partial(unspeckle.write_phase, "written.tif", clean, overwrite=True)
    yield partial(unspeckle.label_regions, clean)
    unwrapped = yield partial(unspeckle.unwrap, clean)
    yield partial(unspeckle.level, unwrapped, remove_tilt=True)
    yield partial(unspeckle.displacement, unwrapped, **WAVELENGTH)
    yield partial(unspeckle.displacement_sigma, sigma, **WAVELENGTH)
    slope = yield partial(unspeckle.slope, unwrapped, shear=OPTICS["shear"], **WAVELENGTH)
    yield partial(unspeckle.integrate_slope, slope, still_edge="left", **OPTICS)
    yield partial(unspeckle.integrate_slope_sigma, 1e-5 * sigma, still_edge="left", **OPTICS)
    result = yield partial(unspeckle.measure, before, after, **WAVELENGTH)
    yield partial(unspeckle.measure_files, "before.tif", "after.tif", **WAVELENGTH)
    yield partial(unspeckle.save_result, "saved.nc", result, overwrite=True)
    yield partial(unspeckle.load_result, "saved.nc")
    yield partial(unspeckle.plot, result)
    inspection = yield partial(unspeckle.inspect_part, phase, **OPTICS)
    yield partial(unspeckle.write_report, "written.html", inspection, overwrite=True)
    yield partial(unspeckle.inspect_views, [phase, phase], offsets=[(0, 0), (0.02, 0)], **OPTICS)
    yield partial(unspeckle.inspect_batch, ["map.tif"], "batch.html", overwrite=True, **OPTICS)
    yield partial(unspeckle.evaluate, "fast", [(phase, truth)])
    for metric in (metrics.phase_error, metrics.psnr, metrics.ssim, metrics.q_index):
        yield partial(metric, clean, truth)


def generate_series_calls():
    """As `generate_map_calls`. The time of a lazy result includes its evaluation."""

    def open_series():
        return unspeckle.open_series("series.tif").compute()

    def watch_directory():
        return list(unspeckle.watch_directory("camera", timeout=0))

    def process_stream(frames):
        return sum(1 for _ in unspeckle.process_stream(frames, frames_per_state=4, method="fast"))

    yield partial(open_series)
    yield partial(unspeckle.denoise_series, "series.tif", "clean.zarr", overwrite=True)
    series = yield partial(
        unspeckle.measure_series, "series.tif", "motion.zarr", overwrite=True, **SERIES_SETTINGS
    )
    shape = yield partial(unspeckle.vibration, series)
    yield partial(unspeckle.find_modes, series)
    yield partial(unspeckle.save_animation, "shape.gif", shape, overwrite=True)
    yield partial(unspeckle.inspect_series, "series.tif")
    frames = yield partial(watch_directory)
    yield partial(process_stream, frames)


def time_calls(directory, calls):
    """Return the milliseconds of each of `calls`, by the function's name."""
    milliseconds = {}
    results = [None]
    with chdir(directory):
        while True:
            try:
                call = calls.send(results.pop())
            except StopIteration:
                return milliseconds
            seconds = time_call(lambda call=call: results.append(call()))
            milliseconds[call.func.__name__] = 1000 * seconds


def build_function_rows(labels, size_ratio, small_times, large_times):
    for name, small_time in small_times.items():
        yield {
            "function": f"`{name}`",
            f"ms, {labels[0]}": small_time,
            f"ms, {labels[1]}": large_times[name],
            "growth over that of the input": large_times[name] / small_time / size_ratio,
        }


def measure_map_functions(sizes):
    """One call of each function on a map, after a first that imports and loads."""
    small, large = sizes.map_shapes
    _, *times = (
        time_calls(directory, generate_map_calls(truth))
        for directory, truth in map(write_map_inputs, (small, small, large))
    )
    labels = ["{} x {}".format(*shape) for shape in sizes.map_shapes]
    return build_function_rows(labels, math.prod(large) / math.prod(small), *times)


def measure_series_functions(sizes):
    """One call of each function on a series, after a first that imports and loads."""
    small, large = sizes.state_counts
    _, *times = (
        time_calls(write_series_inputs(sizes.series_shape, count), generate_series_calls())
        for count in (small, small, large)
    )
    return build_function_rows(list_series_labels(sizes), large / small, *times)


def list_series_labels(sizes):
    return ["{} states of {} x {}".format(x, *sizes.series_shape) for x in sizes.state_counts]


def build_command_rows(commands, inputs):
    """Run `commands` on each of `inputs`, which maps a label to a directory and a shape."""
    for name, line in commands.items():
        row = {"command": f"`{name}`"}
        for index, (label, (directory, shape)) in enumerate(inputs.items()):
            with chdir(directory):
                shutil.rmtree("states", ignore_errors=True)
                seconds, peak = run_command(line.format(*shape))
            row |= {f"s, {label}": seconds, ("MB", "MB, large")[index]: peak}
        yield row


def measure_map_commands(sizes):
    """One run of each command on a map, from start-up to the written file, with its peak memory."""
    inputs = {"{} x {}".format(*x): (write_map_inputs(x)[0], x) for x in sizes.map_shapes}
    return build_command_rows(MAP_COMMANDS, inputs)


def measure_series_commands(sizes):
    """The same for each command on a series."""
    inputs = {
        label: (write_series_inputs(sizes.series_shape, count), sizes.series_shape)
        for label, count in zip(list_series_labels(sizes), sizes.state_counts, strict=True)
    }
    return build_command_rows(SERIES_COMMANDS, inputs)
