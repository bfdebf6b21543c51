"""Line charts and histograms."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from unspeckle.core.arrays import FloatArray

type Curve = tuple[ArrayLike, ArrayLike]  # x and y, both [point]

_MAX_MARKED_POINT_COUNT = 19
_MAX_COLUMN_COUNT = 4
_BIN_COUNT = 151


def plot_line_charts(
    charts: Mapping[str, Mapping[str, Curve]],
    x_label: str,
    y_label: str = "",
    *,
    log_scale: bool = False,
) -> Figure:
    """Plot a grid of line charts with one legend.

    Args:
        charts: For each chart's title, its curves by name.
        x_label: The label of every x axis.
        y_label: The label of the y axes in the first column.
        log_scale: Use logarithmic y axes.
    """
    figure, all_axes = _create_axes_grid(list(charts), x_label, y_label)
    lines = {}
    for axes, curves in zip(all_axes, charts.values(), strict=True):
        for name, (x, y) in curves.items():
            marker = "o" if np.size(x) <= _MAX_MARKED_POINT_COUNT else ""
            (lines[name],) = axes.plot(x, y, marker=marker)
        axes.set_yscale("log" if log_scale else "linear")
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False
    )
    return figure


def plot_histograms(
    samples: Mapping[str, FloatArray], x_label: str, densities: Mapping[str, Curve] | None = None
) -> Figure:
    """Plot a grid of normalised histograms.

    Args:
        samples: For each histogram's title, values of any shape. Non-finite values are omitted.
        x_label: The label of every x axis.
        densities: For each title, a probability density to draw over the histogram.
    """
    figure, all_axes = _create_axes_grid(list(samples), x_label, "density")
    for axes, (title, values) in zip(all_axes, samples.items(), strict=True):
        axes.hist(values[np.isfinite(values)], _BIN_COUNT, density=True, histtype="stepfilled")
        if densities:
            axes.plot(*densities[title], color="crimson", linewidth=1)
    return figure


def _create_axes_grid(titles: list[str], x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    column_count = min(_MAX_COLUMN_COUNT, len(titles))
    row_count = math.ceil(len(titles) / column_count)
    figure = Figure(figsize=(3.7 * column_count + 0.6, 2.9 * row_count + 0.6), layout="constrained")
    all_axes = []
    for index, title in enumerate(titles):
        axes = figure.add_subplot(row_count, column_count, index + 1, title=title, xlabel=x_label)
        axes.grid(alpha=0.3)
        if index % column_count == 0:
            axes.set_ylabel(y_label)
        all_axes.append(axes)
    return figure, all_axes
