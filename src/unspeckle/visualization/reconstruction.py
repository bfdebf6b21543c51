"""The figure of a reconstruction: spectrum and sideband, amplitude, and focus sweep."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from numpy.typing import NDArray

from unspeckle.core.arrays import FloatArray
from unspeckle.core.blocks import compute_block_means

if TYPE_CHECKING:
    from unspeckle.acquisition.focus import FocusSweep
    from unspeckle.workflows.reconstruction import ReconstructionPreview

_HIGHLIGHT_COLOUR = "tab:cyan"
_MAX_IMAGE_SIZE = 512  # pixels along a side


def convert_amplitude_to_image(amplitude: FloatArray) -> NDArray[np.uint8]:
    """Map `amplitude`, [rows, columns], to grey levels that show its dim parts too."""
    white = np.quantile(amplitude, 0.999) or 1
    return np.rint(255 * np.minimum(amplitude / white, 1) ** 0.6).astype(np.uint8)


def plot_reconstruction(preview: ReconstructionPreview) -> Figure:
    """Draw each stage of a reconstruction that succeeded.

    Args:
        preview: The result of `preview_reconstruction`.
    """
    figure = Figure(figsize=(12, 9.5 if preview.sweep else 5.5), layout="constrained")
    top: Figure | SubFigure = figure
    if preview.sweep:
        grid = figure.add_gridspec(2, height_ratios=(5.5, 4))
        top = figure.add_subfigure(grid[0])
        _draw_sweep(figure.add_subfigure(grid[1]), preview.sweep, preview.distance)
    panels = [
        draw
        for draw, data in ((_draw_spectrum, preview.spectrum), (_draw_amplitude, preview.amplitude))
        if data is not None
    ]
    for index, draw in enumerate(panels, 1):
        draw(top.add_subplot(1, len(panels), index), preview)
    return figure


def _draw_spectrum(axes: Axes, preview: ReconstructionPreview) -> None:
    assert preview.spectrum is not None
    offset = 0.5 / len(preview.spectrum)
    extent = (-0.5 - offset, 0.5 - offset, 0.5 - offset, -0.5 - offset)
    image = axes.imshow(np.fft.fftshift(preview.spectrum), "magma", extent=extent)
    axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.04, 1)), label="dB")
    axes.set(title="Spectrum", xlabel="x (cycles per pixel)", ylabel="y (cycles per pixel)")
    if preview.passband:
        frequency = np.linspace(-0.5, 0.5, 401)
        distance = preview.passband.compute_distance(frequency[:, None], frequency)
        axes.contour(frequency, frequency, distance, [1], colors=_HIGHLIGHT_COLOUR)
        axes.set_title("Spectrum, with the kept band outlined")


def _draw_amplitude(axes: Axes, preview: ReconstructionPreview) -> None:
    assert preview.amplitude is not None and preview.has_signal is not None
    row_count, column_count = preview.amplitude.shape
    size = -(-max(row_count, column_count) // _MAX_IMAGE_SIZE)
    amplitude = np.sqrt(compute_block_means(preview.amplitude**2, (size, size)))
    height, width = preview.pixel_size or (1, 1)
    extent = (-0.5, column_count - 0.5, row_count - 0.5, -0.5)
    axes.imshow(convert_amplitude_to_image(amplitude), "gray", extent=extent, aspect=height / width)
    axes.set(title="Amplitude", xlabel="column", ylabel="row")
    if preview.has_signal.any() and not preview.has_signal.all():
        axes.contour(preview.has_signal, [0.5], colors=_HIGHLIGHT_COLOUR, linewidths=0.8)
        axes.set_title("Amplitude, with the lit area outlined")


def _draw_sweep(figure: SubFigure, sweep: FocusSweep, distance: float | None) -> None:
    grid = figure.add_gridspec(2, len(sweep.images))
    for index, (image_distance, image) in enumerate(sweep.images):
        axes = figure.add_subplot(grid[0, index])
        axes.imshow(convert_amplitude_to_image(image), "gray")
        axes.set_title(f"{image_distance:.4g} m", fontsize="medium")
        axes.set_axis_off()
    axes = figure.add_subplot(grid[1, :])
    is_finite = np.isfinite(sweep.distance)
    order = np.argsort(sweep.distance[is_finite])
    axes.plot(sweep.distance[is_finite][order], sweep.sharpness[is_finite][order], ".-")
    axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(np.nanmedian(abs(sweep.distance)))))
    axes.set(xlabel="distance (m)", ylabel="sharpness")
    if distance is not None:
        axes.axvline(distance, color=_HIGHLIGHT_COLOUR)
