"""The commands that measure a deformation and export its result."""

import inspect
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from cyclopts import Parameter

import unspeckle
from unspeckle.cli.options import Channel, Mask, Overwrite, Period, Variable
from unspeckle.cli.plotting import Plot, check_plot, refuse_plot, save_plot
from unspeckle.cli.series import Scheduler, is_directory_output, report_output, show_progress
from unspeckle.cli.startup import preload_network
from unspeckle.cli.terminal import print_line
from unspeckle.core.exceptions import InputError
from unspeckle.io.frames import list_sequence_files
from unspeckle.io.output import check_output, lock_output
from unspeckle.io.results import RESULT_FORMATS, load_result, save_result
from unspeckle.io.variables import (
    get_display_name,
    get_display_unit,
    list_primary_variables,
    select_sigma_variable,
)
from unspeckle.io.writing import check_format
from unspeckle.workflows.settings import Settings, get_setting_help, load_settings

if TYPE_CHECKING:
    from xarray import Dataset

Files = Annotated[list[str] | None, Parameter(consume_multiple=True)]


def measure(
    *states: str,
    before: Files = None,
    after: Files = None,
    output: Annotated[Path, Parameter(alias="-o")] = Path("result.nc"),
    setup: Path | None = None,
    mask: Mask = None,
    period: Period = None,
    variable: Variable = None,
    channel: Channel = None,
    scheduler: Scheduler = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    **options: str | bool | None,
) -> int:
    """Measure a deformation, from camera frames, holograms or phase maps.

    Args:
        states: BEFORE and AFTER, each a file, a directory or a quoted pattern. Or the change
            itself: one phase map for each direction, or three or more stepped correlation fringes.
            Or a whole series.
        before: The first state's files, instead of STATES.
        after: The second state's files.
        output: A .nc, .h5 or .mat file of everything, or a .tif, .npy or .csv of the main map. With
            .zarr the files are a time series, and with a directory they are unrelated phase maps.
        setup: A TOML file of the settings below. An option replaces the file's value.
    """
    overrides = {name: value for name, value in options.items() if value is not None}
    settings = load_settings(setup, **overrides)
    if bool(before) != bool(after) or bool(before) == bool(states):
        raise InputError("name the states either in a row, or with both --before and --after")
    if output.suffix.lower() == ".zarr" or is_directory_output(output):
        refuse_plot(plot)
        if before:
            raise InputError("--before and --after are two states; save their result as .nc")
        arguments: dict[str, object] = {"mask": mask, "period": period, "variable": variable}
        # The path, not `settings`, so that the set-up file counts as an input.
        arguments |= {"setup": setup, "scheduler": scheduler, "overwrite": overwrite}
        return _measure_many(states, output, channel=channel, **arguments, **overrides)
    if scheduler:
        raise InputError("--scheduler is for a series, whose output ends in .zarr")
    sources = [before, after] if before and after else [states] if len(states) > 2 else states
    state_files = [list_sequence_files(source, mask) for source in sources]
    inputs = [setup, mask, settings.model, settings.aberration_mask]
    inputs += [path for files in state_files for path in files]
    check_format(output, RESULT_FORMATS)
    check_output(output, overwrite=overwrite, inputs=inputs)
    check_plot(plot, overwrite, output, inputs)
    with preload_network(settings.method, settings.model, settings.device):
        measure_files = unspeckle.measure_files  # imported on first use
    with lock_output(output):
        result = measure_files(
            *state_files,
            setup=settings,
            mask=mask,
            period=period,
            variable=variable,
            channel=channel,
        )
        save_result(output, result, overwrite=overwrite)
    for line in (*_describe_input(result), *describe_quantities(result)):
        print_line(line)
    save_plot(plot, result, overwrite)
    return report_output(output, {})


def export(
    result: Path,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    variable: str | None = None,
    state: int | None = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
) -> int:
    """Convert a result of `measure`.

    Args:
        result: A .nc or .h5 file, or a .zarr series.
        output: A .mat file of everything, or a .tif, .npy or .csv of one map.
        variable: That map. Default: displacement, or else slope, or else unwrapped.
        state: The index of one state of a series, from 0.
    """
    check_output(output, overwrite=overwrite, inputs=[result])
    check_plot(plot, overwrite, output, [result])
    dataset = load_result(result)
    if state is not None:
        state_count = dataset.sizes.get("time", 0)
        if not 0 <= state < state_count:
            raise InputError(f"{result} has {state_count or 'no'} states, got --state {state}")
        dataset = dataset.isel(time=state)
    save_plot(plot, dataset, overwrite)
    save_result(output, dataset, variable=variable, overwrite=overwrite)
    return report_output(output, {})


def _measure_many(sources: tuple[str, ...], output: Path, **arguments: Any) -> int:
    """Measure a series or a directory, with the keyword `arguments` of `measure_series`."""
    from unspeckle.workflows.series.directories import measure_directory

    channel = arguments.pop("channel")
    with show_progress() as report:
        if is_directory_output(output):
            if channel:
                raise InputError("--channel is for camera frames; a directory output takes phase")
            missing = measure_directory(sources, output, report=report, **arguments)
            result = None
        else:
            arguments |= {"channel": channel} if channel else {}
            result = unspeckle.measure_series(sources, output, report=report, **arguments)
    if result is None:
        return report_output(output, missing)
    print_line(f"read {result.sizes['time']} states of {result.input}, compared as {result.series}")
    missing = {int(index): reason for index, reason in json.loads(result.missing_frames).items()}
    return report_output(output, missing, int(result.missing.sum()))


def _describe_input(result: Dataset) -> list[str]:
    attributes = result.attrs
    size = f"{result.sizes['y']} rows x {result.sizes['x']} columns"
    lines = [f"read {attributes['input']}: {size}"]
    if not math.isclose(attributes.get("period", math.tau), math.tau):
        lines[0] += f", one fringe = {attributes['period']:g} levels"
    if "sideband" in attributes:
        y, x = attributes["sideband"]
        lines.append(f"sideband at {y:.3f}, {x:.3f} cycles per pixel (y, x)")
    if "distance" in attributes:
        sigma = attributes.get("distance_sigma")
        uncertainty = f" ± {sigma:.2g}" if sigma else ""
        lines.append(f"distance {attributes['distance']:.4g}{uncertainty} m")
    fractions = {name: attributes.get(f"{name}_share") for name in ("saturated", "unmodulated")}
    fractions["valid"] = float(result.valid.mean())
    parts = (f"{value:.1%} {name}" for name, value in fractions.items() if value is not None)
    return [*lines, f"pixels: {', '.join(parts)}"]


def describe_quantities(result: Dataset) -> list[str]:
    """Return one line with the range and uncertainty of each main quantity of `result`."""
    lines = []
    for name in list_primary_variables(result):
        scale, unit = get_display_unit(result[name].units)
        values = scale * result[name].to_numpy()
        is_known = np.isfinite(values)
        if not is_known.any():
            lines.append(f"{name} has no valid pixel")
            continue
        sigma = scale * result[select_sigma_variable(result, name)].to_numpy()[is_known]
        sigma = sigma[np.isfinite(sigma)]
        uncertainty = "uncertainty unknown, as the input has no measurable noise"
        if sigma.size:
            uncertainty = f"median uncertainty {np.median(sigma):.2g} {unit}"
        value_range = f"from {values[is_known].min():.4g} to {values[is_known].max():.4g} {unit}"
        lines.append(f"{get_display_name(result, name)} {value_range}, {uncertainty}")
    if "offset" in result.attrs:
        lines.append("the offset is unknown; for absolute values, give a stationary --reference")
    return lines


def add_setting_options(signature: inspect.Signature) -> inspect.Signature:
    """Replace **options in `signature` by one option for each setting, which `Settings` parses."""
    options = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                bool | None if field.annotation is bool else str | None,
                Parameter(
                    help=get_setting_help(name),
                    group="Settings",
                    allow_leading_hyphen=True,
                    negative=None if field.annotation is bool else (),
                ),
            ],
        )
        for name, field in Settings.model_fields.items()
    ]
    return signature.replace(parameters=[*list(signature.parameters.values())[:-1], *options])


measure.__signature__ = add_setting_options(inspect.signature(measure))  # type: ignore[attr-defined]
