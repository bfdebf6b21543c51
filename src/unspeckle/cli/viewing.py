"""The command that opens the viewer."""

from pathlib import Path

from unspeckle.cli.options import Period, Variable
from unspeckle.visualization.viewer.window import open_window


def view(
    *files: str, period: Period = None, variable: Variable = None, model: Path | None = None
) -> None:
    """Open phase maps in napari, with the controls to de-noise, inspect and review them.

    Args:
        files: A map or result, a stack, a directory or a pattern. Or none, to drop a file on the
            window.
        model: A default network from `unspeckle train`, in place of the shipped one.
    """
    open_window(files, model=model, period=period, variable=variable)

    import napari  # an optional library, whose absence `open_window` reports

    napari.run()
