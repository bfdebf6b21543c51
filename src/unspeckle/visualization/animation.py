"""Animations of deflection shapes and modes."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from unspeckle.core.exceptions import InputError
from unspeckle.io.output import write_atomically
from unspeckle.io.variables import get_display_unit
from unspeckle.io.writing import check_format
from unspeckle.visualization.plots import Panel, plot_panel_grid

if TYPE_CHECKING:
    from xarray import Dataset

ANIMATION_FORMATS = (".gif",)
_FRAME_COUNT = 20  # in one period
_FRAME_MILLISECONDS = 100  # GIF stores durations in steps of 10 ms
_DOTS_PER_INCH = 80
_MAX_SIDE_LENGTH = 600  # pixels of a map that are drawn


def save_animation(
    path: str | os.PathLike[str], result: Dataset, *, overwrite: bool = False
) -> None:
    """Save one period of a deflection shape, or of each mode side by side, as a looping GIF.

    Args:
        path: A .gif file.
        result: From `vibration` or `find_modes`, or one mode such as `modes.sel(mode=2)`.
        overwrite: Replace an existing file.
    """
    path = Path(path)
    check_format(path, ANIMATION_FORMATS)
    if "amplitude_sigma" not in result and "spectrum" not in result:
        raise InputError("result must come from vibration or find_modes")
    stride = math.ceil(max(result.sizes["y"], result.sizes["x"]) / _MAX_SIDE_LENGTH)
    result = result.thin(y=stride, x=stride)
    scale, unit = get_display_unit(result.amplitude.units)
    shapes = scale * (result.amplitude * np.exp(1j * result.phase)).to_numpy()
    shapes = shapes.reshape(-1, *shapes.shape[-2:])
    frequencies = np.atleast_1d(
        result.frequency if "mode" in result.coords else result.attrs["frequency"]
    )
    # The magnitude sets each panel's colour range.
    panels = [
        Panel(f"{frequency:.6g} Hz", abs(shape), "signed", unit)
        for frequency, shape in zip(frequencies, shapes, strict=True)
    ]
    aspect = 1.0
    if min(shapes.shape[1:]) > 1:
        aspect = abs(float(result.y.diff("y")[0] / result.x.diff("x")[0]))
    figure = plot_panel_grid(panels, aspect=aspect)
    figure.set_dpi(_DOTS_PER_INCH)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    images = []
    for rotation in np.exp(2j * np.pi * np.arange(_FRAME_COUNT) / _FRAME_COUNT):
        # Only the maps and their frames are drawn again; the layout and the text take far longer.
        for axes, shape in zip(figure.axes, shapes, strict=False):
            axes.images[0].set_data((shape * rotation).real)
            for artist in (axes.images[0], *axes.spines.values()):
                axes.draw_artist(artist)
        pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
        images.append(Image.fromarray(pixels).convert("RGB"))
    with write_atomically(path, overwrite=overwrite) as partial_path:
        images[0].save(
            partial_path,
            "GIF",
            save_all=True,
            append_images=images[1:],
            duration=_FRAME_MILLISECONDS,
            loop=0,
        )
