"""Figures of maps: wrapped phase in cyclic colours, signed values in diverging ones about zero."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import find_valid_pixels, get_value_range, spans_one_cycle, wrap_phase
from unspeckle.io.variables import (
    get_display_name,
    get_display_unit,
    list_primary_variables,
    select_sigma_variable,
)

if TYPE_CHECKING:
    from xarray import Dataset

MapKind = Literal["wrapped", "signed", "positive"]
COLOUR_MAPS = {"wrapped": "twilight", "signed": "RdBu_r", "positive": "magma"}
NO_DATA_COLOUR = "seagreen"
_MAX_IMAGE_SIZE = 900  # pixels along a side; larger maps are subsampled


class Panel(NamedTuple):
    """One map of a figure: its `title`, its `values` of shape [rows, columns], and their `unit`."""

    title: str
    values: FloatArray
    kind: MapKind
    unit: str = "rad"


def plot(data: ArrayLike | Dataset) -> Figure:
    """Draw a phase map or a result. Pixels without data are green.

    Args:
        data: Radians of shape [rows, columns], or a result of `measure` or `vibration`. A map that
            spans at most one cycle is drawn as wrapped phase.

    Returns:
        A Matplotlib figure, which no window or pyplot state refers to.
    """
    if not hasattr(data, "data_vars"):
        return plot_panel_grid([build_phase_panel("Phase", data)])
    result = cast("Dataset", data)
    for dimension in {"time", "mode"} & set(result.dims):
        raise InputError(f"a plot shows one {dimension}; select it with isel({dimension}=...)")
    panels = _build_result_panels(result)
    return plot_panel_grid(panels, 2 if len(panels) <= 4 else 3, _get_pixel_aspect(result))


def _build_result_panels(result: Dataset) -> list[Panel]:
    primary_names = [name for name in list_primary_variables(result) if name != "phase"]
    layout: dict[str, tuple[str, MapKind]] = {
        "raw_phase": ("Raw", "wrapped"),
        "phase": ("De-noised" if "raw_phase" in result else "Phase", "wrapped"),
    }
    for name in primary_names:
        kind: MapKind = "positive" if name.endswith("amplitude") else "signed"
        layout[name] = (get_display_name(result, name).capitalize(), kind)
    if sigma_name := select_sigma_variable(result, (primary_names or ["phase"])[0]):
        suffix = f" of {primary_names[0]}" if len(primary_names) > 1 else ""
        layout[sigma_name] = (f"Uncertainty{suffix}", "positive")
    panels = []
    for name, (title, kind) in layout.items():
        if name not in result:
            continue
        variable = result[name]
        if "direction" in variable.dims:
            variable = variable.isel(direction=0)
            title += ", direction 0"
        scale, unit = get_display_unit(variable.attrs["units"])
        if name != "raw_phase" and "valid" in result:
            variable = variable.where(result["valid"])
        panels.append(Panel(title, variable.to_numpy() * scale, kind, unit))
    return panels


def _get_pixel_aspect(result: Dataset) -> float:
    if min(result.sizes["x"], result.sizes["y"]) < 2:
        return 1
    return abs(float((result.y[1] - result.y[0]) / (result.x[1] - result.x[0])))


def build_phase_panel(title: str, phase: ArrayLike) -> Panel:
    """Return the panel called `title` of `phase`, which is radians or a complex field."""
    valid = find_valid_pixels(phase, None, "phase")
    data = np.ma.getdata(phase)
    values = np.where(valid, np.angle(data) if np.iscomplexobj(data) else data, np.nan)
    is_wrapped = spans_one_cycle(*get_value_range(values, valid))
    return Panel(title, values, "wrapped" if is_wrapped else "signed")


def compute_colour_range(values: FloatArray, kind: MapKind) -> tuple[float, float]:
    """Return the colour range of `values`. For the `kind` "positive" it excludes the top 1%."""
    if kind == "wrapped":
        return -np.pi, np.pi
    magnitudes = abs(values[np.isfinite(values)])
    quantile = 1 if kind == "signed" else 0.99
    maximum = float(np.quantile(magnitudes, quantile)) if magnitudes.size else 0
    maximum = maximum or 1
    return (0 if kind == "positive" else -maximum), maximum


def plot_panel_grid(panels: Sequence[Panel], column_count: int = 3, aspect: float = 1) -> Figure:
    """Draw titled maps, each with its colour bar.

    Args:
        panels: The maps. The figure's first axes are theirs, in order.
        column_count: The largest number of panels in a row.
        aspect: A pixel's height over its width.
    """
    column_count = min(column_count, len(panels))
    row_count = -(-len(panels) // column_count)
    map_height, map_width = panels[0].values.shape
    row_height = float(np.clip(3.9 * aspect * map_height / map_width, 1.2, 5)) + 0.6  # inches
    figure_height = row_height * row_count
    figure = Figure(figsize=(5.2 * column_count, figure_height))
    grid = figure.add_gridspec(
        row_count,
        column_count,
        left=0.1 / column_count,
        right=1 - 0.21 / column_count,
        wspace=0.42,
        top=1 - 0.35 / figure_height,
        bottom=0.3 / figure_height,
        hspace=0.75 / row_height,
    )
    all_axes = [figure.add_subplot(grid[index]) for index in range(len(panels))]
    for axes, panel in zip(all_axes, panels, strict=True):
        image = _draw_panel(axes, panel, aspect=aspect)
        colour_bar = figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
        _label_colour_bar(colour_bar, image, panel)
    return figure


def plot_map_grid(
    wrapped: Mapping[str, FloatArray], signed: Mapping[str, FloatArray] | None = None
) -> Figure:
    """Draw maps for comparison, with one colour scale for each row.

    Args:
        wrapped: The first row: wrapped radians by title.
        signed: The second row: signed radians by title.
    """
    groups: dict[MapKind, Mapping[str, FloatArray] | None] = {"wrapped": wrapped, "signed": signed}
    rows = [
        [Panel(title, values, kind) for title, values in maps.items()]
        for kind, maps in groups.items()
        if maps
    ]
    column_count = max(map(len, rows))
    width = min(4.6, 18 / column_count)  # inches
    size = (width * column_count + 0.2, 0.8 * width * len(rows))
    figure = Figure(figsize=size, layout="compressed")
    axes_grid = figure.subplots(len(rows), column_count, squeeze=False)
    for panels, row_axes in zip(rows, axes_grid, strict=True):
        colour_range = max(
            (compute_colour_range(panel.values, panel.kind) for panel in panels), key=max
        )
        images = [
            _draw_panel(axes, panel, colour_range)
            for axes, panel in zip(row_axes, panels, strict=False)
        ]
        for axes in row_axes:
            axes.set_axis_off()
        _label_colour_bar(figure.colorbar(images[0], ax=list(row_axes)), images[0], panels[0])
    return figure


def _draw_panel(
    axes: Axes, panel: Panel, colour_range: tuple[float, float] | None = None, aspect: float = 1
) -> AxesImage:
    stride = -(-max(panel.values.shape) // _MAX_IMAGE_SIZE)
    values = panel.values[::stride, ::stride]
    minimum, maximum = colour_range or compute_colour_range(values, panel.kind)
    if panel.kind == "wrapped":
        values = wrap_phase(values)
    # An infinite uncertainty is the top of the scale, not missing data.
    values = np.where(values == np.inf, maximum, values)
    axes.set_title(panel.title, parse_math=False)
    row_count, column_count = panel.values.shape
    return axes.imshow(
        values,
        cmap=colormaps[COLOUR_MAPS[panel.kind]].with_extremes(bad=NO_DATA_COLOUR),
        vmin=minimum,
        vmax=maximum,
        aspect=aspect,
        extent=(-0.5, column_count - 0.5, row_count - 0.5, -0.5),
        interpolation="nearest",  # interpolating would draw a false line along each 2π jump
    )


def _label_colour_bar(colour_bar: Colorbar, image: AxesImage, panel: Panel) -> None:
    has_gaps = np.ma.is_masked(image.get_array())
    colour_bar.set_label(f"{panel.unit}; green: no data" if has_gaps else panel.unit)
    if panel.kind == "wrapped":
        colour_bar.set_ticks([-np.pi, 0, np.pi], labels=["\N{MINUS SIGN}π", "0", "π"])
