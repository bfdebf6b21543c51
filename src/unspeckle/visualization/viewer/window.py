"""Open napari with the panel docked."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from unspeckle.core.exceptions import MissingDependencyError
from unspeckle.core.extras import require_extra
from unspeckle.models.runtime import load_model
from unspeckle.visualization.viewer.layers import build_phase_layer

if TYPE_CHECKING:
    from unspeckle.visualization.viewer.panel import Panel
    from unspeckle.workflows.series.watching import DirectoryStream


def open_window(
    files: Sequence[str],
    *,
    model: Path | None = None,
    period: float | None = None,
    variable: str | None = None,
) -> Panel:
    """Create the window, and return its panel. An input that is refused creates none.

    Args:
        files: A map or result, a stack, a directory or a pattern; or none.
        model: A default network from `unspeckle train`, in place of the shipped one.
        period: As for `read_phase`.
        variable: As for `read_phase`.
    """
    # Without a display, Qt aborts the process.
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ):
        raise MissingDependencyError(
            "the viewer needs a display; without one, use `inspect` or --plot"
        )
    if model:
        load_model("default", model)
    layer_data = build_phase_layer(files, period=period, variable=variable) if files else None
    with require_extra("view", "the viewer"):
        import napari

        from unspeckle.visualization.viewer.panel import Panel
    viewer = napari.Viewer(title="unspeckle")
    panel = Panel(viewer)
    panel.model_path = model
    viewer.window.add_dock_widget(panel, name="unspeckle")
    if layer_data:
        viewer.add_layer(napari.layers.Layer.create(*layer_data))
    return panel


def run_live_window(stream: DirectoryStream, *, model: Path | None = None) -> int:
    """Show the live map of `stream` until the window is closed, and raise the error that ended it.

    Args:
        stream: The measurement, which has not started.
        model: As for `open_window`. It applies to the inspection.

    Returns:
        The number of states that had no result.
    """
    panel = open_window([], model=model)

    import napari  # an optional library, whose absence `open_window` reports

    from unspeckle.visualization.viewer.live import LiveTab

    tab = LiveTab(panel, stream)
    try:
        napari.run()
    finally:
        tab.stop_stream()
    if tab.error:
        raise tab.error
    return tab.missing_count
