"""The commands that read phase maps and write phase maps."""

from pathlib import Path

import numpy as np

import unspeckle
from unspeckle.cli.options import Mask, Output, Overwrite, Period, Variable
from unspeckle.cli.plotting import Plot, check_plot, refuse_plot, save_plot
from unspeckle.cli.series import (
    Scheduler,
    get_default_directory,
    get_sibling_path,
    is_directory_output,
    report_output,
    show_progress,
)
from unspeckle.cli.startup import preload_network
from unspeckle.cli.terminal import print_line
from unspeckle.core.exceptions import InputError
from unspeckle.io.formats import open_stack
from unspeckle.io.frames import is_single_file
from unspeckle.io.output import check_output, check_outputs, lock_output
from unspeckle.io.reading import Reading, read_map
from unspeckle.io.writing import EXACT_FORMATS, GREY_FORMATS, check_format, write_array


def denoise(
    *files: str,
    output: Output = None,
    mask: Mask = None,
    period: Period = None,
    variable: Variable = None,
    method: str = "default",
    model: Path | None = None,
    device: str | None = None,
    window: float | None = None,
    threshold: float | None = None,
    passes: int | None = None,
    noise_level: float | None = None,
    iterations: int | None = None,
    strength: float | None = None,
    scheduler: Scheduler = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
) -> int:
    """Remove the speckle noise from wrapped phase maps. Repeat a stopped command to resume it.

    Args:
        files: A map, a stack, a directory, a pattern or several files.
        output: For one map, a .tif, .npy, .png or .bmp file. For a series, .zarr, .nc, .tif or
            .npy. For unrelated maps, a directory. Default: the input's name with _denoised.
        method: default (the network), fast (a small one), wft (windowed Fourier), scaf (sine/cosine
            average), the published sdcnn and dncnn, or their comparators obnlm, dtdwt and bm3d.
        model: A network from `unspeckle train`, instead of the shipped one.
        device: For the networks, cpu or cuda. Default: cpu.
        window: For wft, the window's sigma in pixels. Default: 10.
        threshold: For wft, the smallest coefficient that is kept. Default: 3.46.
        passes: For scaf, the number of 3 x 3 means. Default: 20.
        noise_level: For sdcnn, the RMS noise of the 8-bit sine and cosine. Default: estimated.
        iterations: For dncnn, from 1 to 5. Default: 3.
        strength: For obnlm, dtdwt and bm3d, a factor on the estimated noise.
    """
    method_options = {
        "model": model,
        "device": device,
        "window": window,
        "threshold": threshold,
        "passes": passes,
        "noise_level": noise_level,
        "iterations": iterations,
        "strength": strength,
    }
    options = {name: value for name, value in method_options.items() if value is not None}
    if not files:
        raise InputError("name at least one FILE")
    path = Path(files[0])
    frame_count = None  # of the one input file, if there is only one
    if len(files) == 1 and is_single_file(path):
        with open_stack(path, variable) as stack:
            frame_count = stack.frame_count
        suffix = "_denoised.tif" if frame_count == 1 else "_denoised.zarr"
        output = output or get_sibling_path(path, suffix)
    output = output or get_default_directory(files[0], "_denoised")
    if frame_count == 1 and output.suffix.lower() != ".zarr" and not scheduler:
        check_format(output, EXACT_FORMATS + GREY_FORMATS)
        check_output(output, overwrite=overwrite, inputs=(path, mask, model))
        check_plot(plot, overwrite, output, (path, mask, model))
        with preload_network(method, model, device):
            denoise_map = unspeckle.denoise  # imported on first use
        with lock_output(output):
            reading = _read_and_describe_map(path, mask, period, variable)
            denoised = denoise_map(reading.data, mask=None, method=method, **options)
            pixel_size = reading.metadata.pixel_size
            unspeckle.write_phase(output, denoised, pixel_size=pixel_size, overwrite=overwrite)
        save_plot(plot, {"Raw": reading.data, "De-noised": denoised}, overwrite)
        return report_output(output, {})
    refuse_plot(plot)
    from unspeckle.workflows.series.directories import denoise_directory

    is_series = frame_count or not is_directory_output(output)
    with show_progress() as report:
        missing = (unspeckle.denoise_series if is_series else denoise_directory)(
            files,
            output,
            mask=mask,
            period=period,
            variable=variable,
            method=method,
            scheduler=scheduler,
            overwrite=overwrite,
            report=report,
            **options,
        )
    return report_output(output, missing)


def unwrap(
    file: Path,
    /,
    *,
    output: Output = None,
    mask: Mask = None,
    period: Period = None,
    variable: Variable = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
) -> int:
    """Unwrap a de-noised phase map.

    If the valid pixels form separate regions, OUTPUT_regions holds their labels.

    Args:
        file: One map.
        output: A .tif or .npy file of radians. Default: FILE_unwrapped.tif.
    """
    output = output or get_sibling_path(file, "_unwrapped.tif")
    labels_path = output.with_stem(f"{output.stem}_regions")
    check_format(output, EXACT_FORMATS)
    check_outputs((output, labels_path), overwrite=overwrite, inputs=(file, mask))
    check_plot(plot, overwrite, output, (file, mask))
    with lock_output(output):
        reading = _read_and_describe_map(file, mask, period, variable)
        unwrapped = unspeckle.unwrap(reading.data)
        labels = unspeckle.label_regions(unwrapped)
        # The labels of an earlier run would describe another map, so they are replaced too.
        if labels.max() > 1 or labels_path.exists():
            write_array(labels_path, labels, overwrite=overwrite)
            print_line(f"wrote {labels_path}")
        pixel_size = reading.metadata.pixel_size
        unspeckle.write_phase(output, unwrapped, pixel_size=pixel_size, overwrite=overwrite)
    save_plot(plot, {"Unwrapped": unwrapped}, overwrite)
    return report_output(output, {})


def _read_and_describe_map(
    path: Path, mask: Path | None, period: float | None, variable: str | None
) -> Reading:
    reading = read_map(path, mask=mask, period=period, variable=variable)
    scale = "a complex field" if np.iscomplexobj(reading.data) else "radians"
    if reading.period:
        scale = f"one fringe = {reading.period:g} levels"
    row_count, column_count = reading.data.shape
    print_line(f"read {path}: {row_count} rows x {column_count} columns, {scale}")
    return reading
