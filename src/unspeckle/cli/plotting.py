"""The --plot option. Matplotlib is imported only if it is given."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from unspeckle.cli.terminal import print_line
from unspeckle.core.arrays import NumericArray
from unspeckle.core.exceptions import InputError
from unspeckle.io.output import check_output, write_atomically
from unspeckle.io.writing import check_format

if TYPE_CHECKING:
    from xarray import Dataset

Plot = Annotated[Path | None, Parameter(help="Also save a figure: a .png, .pdf or .svg file.")]
_RESOLUTION = 110  # dots per inch


def check_plot(
    path: Path | None, overwrite: bool, output: Path, inputs: Iterable[Path | None]
) -> None:
    """Refuse an invalid --plot before the computation starts.

    Args:
        path: The option's value.
        overwrite: Whether an existing file may be replaced.
        output: The command's main output.
        inputs: Every file that the command reads.
    """
    if path:
        check_format(path, (".png", ".pdf", ".svg"))
        check_output(path, overwrite=overwrite, inputs=inputs)
        if path.resolve() == output.resolve():
            raise InputError(f"{path} is also the output; give --plot another name")


def refuse_plot(path: Path | None) -> None:
    """Raise if --plot has the value `path` in a command that processes many maps."""
    if path:
        raise InputError("--plot draws one map; for a series, give it to `export --state`")


def save_plot(
    path: Path | None, data: Dataset | dict[str, NumericArray], overwrite: bool = False
) -> None:
    """Save the figure for --plot.

    Args:
        path: The option's value. None saves nothing.
        data: A result, or phase maps by title.
        overwrite: Whether an existing file may be replaced.
    """
    if not path:
        return
    from unspeckle.visualization.plots import build_phase_panel, plot, plot_panel_grid

    if isinstance(data, dict):
        figure = plot_panel_grid([build_phase_panel(*item) for item in data.items()])
    else:
        figure = plot(data)
    with write_atomically(path, overwrite=overwrite) as partial_path:
        figure.savefig(partial_path, dpi=_RESOLUTION)
    print_line(f"wrote {path}")
