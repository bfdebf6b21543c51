"""The commands that analyse the vibration of a measured series."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import unspeckle
from unspeckle.cli.options import Overwrite
from unspeckle.cli.plotting import Plot, check_plot, save_plot
from unspeckle.cli.terminal import print_line
from unspeckle.io.output import check_outputs, lock_output
from unspeckle.io.results import DATASET_FORMATS, UFF_FORMATS, load_result, save_result
from unspeckle.io.variables import get_display_unit
from unspeckle.io.writing import check_format

if TYPE_CHECKING:
    from xarray import Dataset

Animation = Annotated[Path | None, Parameter(help="Also save one period of the motion as a .gif.")]
Start = Annotated[int | None, Parameter(help="The index of the first state to analyse.")]
Stop = Annotated[int | None, Parameter(help="The index after the last state to analyse.")]


def vibration(
    series: Path,
    /,
    *,
    frequency: str | None = None,
    output: Annotated[Path, Parameter(alias="-o")] = Path("vibration.nc"),
    start: Start = None,
    stop: Stop = None,
    plot: Plot = None,
    animation: Animation = None,
    overwrite: Overwrite = False,
) -> None:
    """Compute the spectrum of a measured series, and its deflection shape at one frequency.

    Args:
        series: A .zarr store from `measure`, with a frame rate.
        frequency: Such as 17.5kHz. Default: that of the strongest mode.
        output: A .uff file for modal-analysis programs, or .nc, .h5 or .mat.
    """
    check_plot(plot, overwrite, output, [series])
    result = _analyse_and_save(
        lambda states: unspeckle.vibration(states, frequency),
        series,
        slice(start, stop),
        output,
        animation,
        overwrite,
    )
    save_plot(plot, result, overwrite)
    print_line(
        f"frequency {result.attrs['frequency']:.6g} Hz, "
        f"damping ratio {result.attrs['damping_ratio']:.3g}, {_format_peak(result)}"
    )
    print_line(f"wrote {output}")


def modes(
    series: Path,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")] = Path("modes.nc"),
    start: Start = None,
    stop: Stop = None,
    animation: Animation = None,
    overwrite: Overwrite = False,
) -> None:
    """Identify the frequency, damping and shape of each mode of a measured series.

    Args:
        series: A .zarr store from `measure`, with a frame rate.
        output: A .uff file for modal-analysis programs, or .nc, .h5 or .mat.
    """
    result = _analyse_and_save(
        unspeckle.find_modes, series, slice(start, stop), output, animation, overwrite
    )
    for number in result.mode.to_numpy():
        mode = result.sel(mode=number)
        print_line(
            f"mode {number}: {mode.frequency:.6g} ± {mode.frequency_sigma:.2g} Hz, damping ratio "
            f"{mode.damping_ratio:.3g} ± {mode.damping_ratio_sigma:.2g}, {_format_peak(mode)}"
        )
    print_line(f"wrote {output}")


def _analyse_and_save(
    analyse: Callable[[Dataset], Dataset],
    series: Path,
    states: slice,
    output: Path,
    animation: Path | None,
    overwrite: bool,
) -> Dataset:
    check_format(output, DATASET_FORMATS + UFF_FORMATS)
    if animation:
        from unspeckle.visualization.animation import ANIMATION_FORMATS

        check_format(animation, ANIMATION_FORMATS)
    check_outputs(filter(None, (output, animation)), overwrite=overwrite, inputs=[series])
    with lock_output(output):
        result = analyse(load_result(series).isel(time=states, missing_dims="ignore"))
        save_result(output, result, overwrite=overwrite)
    if animation:
        unspeckle.save_animation(animation, result, overwrite=overwrite)
        print_line(f"wrote {animation}")
    return result


def _format_peak(result: Dataset) -> str:
    scale, unit = get_display_unit(result.amplitude.units)
    return f"largest amplitude {scale * float(result.amplitude.max()):.4g} {unit}"
