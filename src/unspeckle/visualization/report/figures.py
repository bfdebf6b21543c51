"""The figures of a report. Positions are millimetres on the part, or pixels without a scale."""

from base64 import b64encode
from io import BytesIO

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from matplotlib.ticker import MaxNLocator

from unspeckle.core.arrays import FloatArray
from unspeckle.core.optics import PixelSize
from unspeckle.core.phase import wrap_phase
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.maps import INSPECTED, InspectionMaps
from unspeckle.inspection.profiles import sample_profile
from unspeckle.inspection.verdict import Finding, Inspection
from unspeckle.visualization.plots import COLOUR_MAPS, NO_DATA_COLOUR, MapKind, compute_colour_range

UNINSPECTED_COLOUR = "#f2b705"
FIGURE_WIDTH = 10.0  # inches
MAX_SAMPLE_COUNT = 900  # along a side of a map; no figure has more pixels
# The margins round each panel, and the width of its colour bar, in inches.
_LEFT = 0.7
_RIGHT = 0.75
_BOTTOM = 0.5
_TOP = 0.35
_COLOUR_BAR_WIDTH = 0.12


def plot_overview(inspection: Inspection, maps: InspectionMaps) -> Figure:
    """Draw the local phase of `maps`, its uninspected areas and the outlines of `inspection`."""
    figure, (axes,) = _create_grid(1, 1, _get_aspect(maps, inspection.pixel_size), 5.5)
    title = "Phase less the global deformation"
    _draw_map(axes, maps, maps.local_phase, "signed", title, inspection.pixel_size)
    step = _get_display_step(maps)
    uninspected = maps.status[::step, ::step] > INSPECTED
    axes.imshow(
        np.ma.masked_array(uninspected, ~uninspected),
        cmap=ListedColormap([UNINSPECTED_COLOUR]),
        extent=axes.images[0].get_extent(),
        interpolation="nearest",
    )
    scale = _get_scale(inspection.pixel_size)
    for index, finding in enumerate(inspection.findings):
        _draw_outline(
            axes, finding.indication, scale, is_dashed=index not in inspection.assessments
        )
        top_row = max(min(row for row, _ in finding.indication.outline), maps.origin[0])
        is_near_top = top_row - maps.origin[0] < 0.05 * maps.shape[0]
        axes.annotate(
            str(index + 1),
            (finding.indication.column * scale[1], top_row * scale[0]),
            (0, -4 if is_near_top else 4),
            textcoords="offset points",
            ha="center",
            va="top" if is_near_top else "bottom",
            bbox={"facecolor": "white", "pad": 1.5, "linewidth": 0.5},
        )
    return figure


def plot_processing_steps(maps: InspectionMaps, pixel_size: PixelSize | None) -> Figure:
    """Draw `maps` before and after de-noising; `pixel_size` is in metres."""
    panels: list[tuple[FloatArray, MapKind, str]] = [
        (maps.raw_phase, "wrapped", "Raw"),
        (maps.phase, "wrapped", "De-noised"),
        (wrap_phase(maps.raw_phase - maps.phase), "wrapped", "Removed as noise"),
        (maps.sigma, "positive", "Uncertainty"),
    ]
    figure, grid = _create_grid(2, 2, _get_aspect(maps, pixel_size), 3.2)
    for axes, (values, kind, title) in zip(grid, panels, strict=True):
        _draw_map(axes, maps, values, kind, title, pixel_size)
    return figure


def plot_finding(finding: Finding, pixel_size: PixelSize | None) -> Figure:
    """Draw the surroundings of `finding`, a profile and its track; `pixel_size` is in metres."""
    figure, (raw_axes, local_axes, profile_axes, *track_axes) = _create_grid(
        *((2, 2) if finding.track else (1, 3)), 1.0, 2.2
    )
    detail = finding.detail
    scale = _get_scale(pixel_size)
    _draw_map(raw_axes, detail, detail.raw_phase, "wrapped", "Raw", pixel_size)
    _draw_map(local_axes, detail, detail.local_phase, "signed", "Local phase", pixel_size)
    _draw_outline(raw_axes, finding.indication, scale, colour="lime")
    _draw_outline(local_axes, finding.indication, scale)
    if finding.detected is not None and finding.detected.outline != finding.indication.outline:
        _draw_outline(local_axes, finding.detected, scale, is_dashed=True)

    indication = finding.indication
    centre = np.array([indication.row, indication.column])
    half_line = indication.size * np.array(
        [np.sin(indication.direction), np.cos(indication.direction)]
    )
    local_axes.plot(
        *(np.array([centre - half_line, centre + half_line]) * scale).T[::-1], "k:", lw=0.8
    )
    profile = sample_profile(detail, centre - half_line, centre + half_line, pixel_size)
    distance = profile.distance - profile.distance[-1] / 2
    profile_axes.plot(distance, profile.raw_phase, color="0.7", lw=0.8)
    profile_axes.plot(distance, profile.local_phase)
    profile_axes.set(
        title="Profile", xlabel=f"{_get_unit(pixel_size)} from the centre", ylabel="rad"
    )
    for axes in track_axes:
        frame_indices = [observation.frame_index for observation in finding.track]
        peaks = [abs(observation.indication.peak_phase) or np.nan for observation in finding.track]
        axes.plot(frame_indices, peaks, "o")
        axes.axvline(finding.frame_index or 0, color="0.5", ls=":")
        axes.set(title="Peak phase", xlabel="frame", ylabel="rad", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def encode_figure(figure: Figure) -> str:
    """Return `figure` as a PNG data URL."""
    image = BytesIO()
    figure.savefig(image, format="png", dpi=100, pil_kwargs={"compress_level": 1})
    return f"data:image/png;base64,{b64encode(image.getvalue()).decode()}"


def _get_scale(pixel_size: PixelSize | None) -> FloatArray:
    return np.ones(2) if pixel_size is None else 1e3 * np.array(pixel_size)


def _get_unit(pixel_size: PixelSize | None) -> str:
    return "px" if pixel_size is None else "mm"


def _get_aspect(maps: InspectionMaps, pixel_size: PixelSize | None) -> float:
    height, width = maps.shape * _get_scale(pixel_size)
    return float(height / width)


def _get_display_step(maps: InspectionMaps) -> int:
    return -(-max(maps.shape) // MAX_SAMPLE_COUNT)


def _create_grid(
    row_count: int, column_count: int, aspect: float, max_height: float
) -> tuple[Figure, list[Axes]]:
    """Create panels at fixed positions; a layout engine would draw every figure twice."""
    cell_width = FIGURE_WIDTH / column_count
    width = cell_width - _LEFT - _RIGHT
    height = float(np.clip(width * aspect, 0.8, max_height))
    cell_height = height + _BOTTOM + _TOP
    figure_height = row_count * cell_height
    figure = Figure(figsize=(FIGURE_WIDTH, figure_height))
    panels = [
        figure.add_axes(
            (
                (column * cell_width + _LEFT) / FIGURE_WIDTH,
                ((row_count - 1 - row) * cell_height + _BOTTOM) / figure_height,
                width / FIGURE_WIDTH,
                height / figure_height,
            )
        )
        for row, column in np.ndindex(row_count, column_count)
    ]
    return figure, panels


def _draw_map(
    axes: Axes,
    maps: InspectionMaps,
    values: FloatArray,
    kind: MapKind,
    title: str,
    pixel_size: PixelSize | None,
) -> None:
    step = _get_display_step(maps)
    shown = values[::step, ::step]
    scale = _get_scale(pixel_size)
    top, left = (np.array(maps.origin) - maps.step / 2) * scale
    bottom, right = (top, left) + np.array(maps.shape) * maps.step * scale
    low, high = compute_colour_range(shown, kind)
    image = axes.imshow(
        shown,
        cmap=colormaps[COLOUR_MAPS[kind]].with_extremes(bad=NO_DATA_COLOUR),
        vmin=low,
        vmax=high,
        extent=(left, right, bottom, top),
        interpolation="nearest",  # interpolated phase has a false line along each 2π jump
    )
    unit = _get_unit(pixel_size)
    axes.set_title(
        f"{title} (rad)", y=1
    )  # a fixed position spares the search for overlapping artists
    axes.set(xlabel=f"x ({unit})", ylabel=f"y ({unit})", autoscale_on=False)
    axes.locator_params(nbins=5)
    assert axes.figure is not None
    bar_width = _COLOUR_BAR_WIDTH / (FIGURE_WIDTH * axes.get_position().width)
    bar_axes = axes.inset_axes((1 + bar_width / 2, 0, bar_width, 1))
    colour_bar = axes.figure.colorbar(image, cax=bar_axes)
    colour_bar.ax.locator_params(nbins=4)
    if kind == "wrapped":
        colour_bar.set_ticks([-np.pi, 0, np.pi], labels=["\N{MINUS SIGN}π", "0", "π"])


def _draw_outline(
    axes: Axes,
    indication: Indication,
    scale: FloatArray,
    *,
    colour: str = "black",
    is_dashed: bool = False,
) -> None:
    vertices = (np.array(indication.outline) * scale)[:, ::-1]
    axes.add_patch(Polygon(vertices, fill=False, color=colour, ls="--" if is_dashed else "-"))
