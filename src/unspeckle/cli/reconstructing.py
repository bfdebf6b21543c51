"""The command that shows how holograms are reconstructed."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from unspeckle.cli.options import Channel, Overwrite, Variable
from unspeckle.cli.terminal import print_line
from unspeckle.core.exceptions import InputError

if TYPE_CHECKING:
    from unspeckle.workflows.reconstruction import ReconstructionPreview

_Setting = Annotated[str | None, Parameter(group="Settings", allow_leading_hyphen=True)]
_RESOLUTION = 110  # dots per inch


def reconstruct(
    *holograms: str,
    output: Annotated[Path, Parameter(alias="-o")] = Path("reconstruction.png"),
    amplitude: Path | None = None,
    setup: Path | None = None,
    variable: Variable = None,
    channel: Channel = None,
    overwrite: Overwrite = False,
    wavelength: _Setting = None,
    pixel_size: _Setting = None,
    distance: _Setting = None,
    reference_distance: _Setting = None,
    sideband: _Setting = None,
    sideband_radius: _Setting = None,
    propagation: _Setting = None,
    padding: _Setting = None,
    steps: _Setting = None,
) -> None:
    """Show the spectrum, sideband, amplitude and focus of holograms, as `measure` finds them.

    Args:
        holograms: One hologram, or both of a measurement; with --steps, one state's frames.
        output: The figure: a .png, .pdf or .svg file. It is written also if a stage fails.
        amplitude: Also save the amplitude on the result's grid, to draw a mask on: .png or .tif.
        setup: A TOML file of settings, as for `measure`. Options replace its values.
        wavelength: Such as 532nm. With the pixel size, it adds the focus sweep.
        pixel_size: One pixel of the sensor, such as 6.8um.
        distance: From the sensor to the object, or auto.
        reference_distance: From the sensor to the point source of a spherical reference wave.
        sideband: Its centre in cycles per pixel, as y,x. Default: detected.
        sideband_radius: In cycles per pixel. Default: detected.
        propagation: Either fresnel or angular. Default: the one that suits the distance.
        padding: The rows and columns to which the Fresnel transform pads a hologram.
        steps: For on-axis frames: each frame's step, one step such as 90deg, carre or auto.
    """
    from PIL import Image

    from unspeckle.io.frames import list_sequence_files, read_frames
    from unspeckle.io.output import check_output, write_atomically
    from unspeckle.io.writing import check_format
    from unspeckle.visualization.reconstruction import (
        convert_amplitude_to_image,
        plot_reconstruction,
    )
    from unspeckle.workflows.reconstruction import preview_reconstruction

    options = {
        "wavelength": wavelength,
        "pixel_size": pixel_size,
        "distance": distance,
        "reference_distance": reference_distance,
        "sideband": sideband,
        "sideband_radius": sideband_radius,
        "propagation": propagation,
        "padding": padding,
        "steps": steps,
    }
    settings = {name: value for name, value in options.items() if value is not None}
    if not holograms:
        raise InputError("name one or two holograms")
    paths = list_sequence_files(holograms)
    check_format(output, (".png", ".pdf", ".svg"))
    check_output(output, overwrite=overwrite, inputs=[*paths, setup])
    if amplitude:
        check_format(amplitude, (".png", ".tif", ".tiff"))
        check_output(amplitude, overwrite=overwrite, inputs=[*paths, setup])
        if amplitude.resolve() == output.resolve():
            raise InputError(f"{amplitude} is also the output; give --amplitude another name")

    frames = read_frames(paths, variable=variable, channel=channel)
    preview = preview_reconstruction(frames, setup=setup, **settings)
    _print_summary(preview)
    with write_atomically(output, overwrite=overwrite) as temporary_path:
        plot_reconstruction(preview).savefig(temporary_path, dpi=_RESOLUTION)
    print_line(f"wrote {output}")
    if preview.failure:
        raise InputError(preview.failure)
    if amplitude and preview.amplitude is not None:
        with write_atomically(amplitude, overwrite=overwrite) as temporary_path:
            Image.fromarray(convert_amplitude_to_image(preview.amplitude)).save(temporary_path)
        print_line(f"wrote {amplitude}")


def _print_summary(preview: ReconstructionPreview) -> None:
    if preview.sideband:
        print_line(
            "sideband at {:.4f}, {:.4f} with radius {:.3f}, {:.3f} cycles per pixel (y, x)".format(
                *preview.sideband.centre, *preview.sideband.radius
            )
        )
    if preview.distance is not None and preview.pixel_size:
        uncertainty = f" ± {preview.distance_sigma:.2g}" if preview.distance_sigma else ""
        height, width = (1e6 * size for size in preview.pixel_size)
        print_line(f"distance {preview.distance:.4g}{uncertainty} m")
        print_line(f"pixels of {height:.4g} x {width:.4g} µm on the object")
