"""The command that describes a file."""

from collections.abc import Iterator

from unspeckle.cli.options import Channel, Period, Variable
from unspeckle.cli.terminal import print_line
from unspeckle.io.stack import Metadata
from unspeckle.workflows.description import FileContent, describe_source


def info(
    file: str, /, *, variable: Variable = None, period: Period = None, channel: Channel = None
) -> None:
    """Show what a file, a directory or a pattern holds, and how it would be read.

    Args:
        file: Of several files or frames, the first is described.
        variable: The array to read from a file that holds several.
        period: The file's values in one fringe.
        channel: The channel of colour frames.
    """
    description = describe_source(file, variable=variable, period=period, channel=channel)
    paths = description.paths
    if len(paths) > 1:
        print_line(f"files: {len(paths)}, from {paths[0].name} to {paths[-1].name}")
    if description.content is None:
        print_line("format: an ImageJ ROI, for --mask; its inside is valid")
        return
    for line in (
        *_format_metadata(description.content.metadata),
        *_format_content(description.content),
    ):
        print_line(line)


def _format_metadata(metadata: Metadata) -> Iterator[str]:
    for name in ("format", "variable", "units", "channel", "lossy_compression"):
        if value := getattr(metadata, name):
            yield f"{name.replace('_', ' ')}: {value}"
    if metadata.pixel_size:
        yield "pixel size: {:g} m x {:g} m (height x width)".format(*metadata.pixel_size)
    if metadata.frame_rate:
        yield f"frame rate: {metadata.frame_rate:g} Hz"
    elif metadata.time is not None:
        yield f"time: from {metadata.time[0]:g} s to {metadata.time[-1]:g} s, with no constant rate"


def _format_content(content: FileContent) -> Iterator[str]:
    yield "frames: {}, of {} rows x {} columns".format(content.frame_count, *content.shape)
    value_range = " from {:g} to {:g}".format(*content.value_range) if content.value_range else ""
    yield f"values: {content.dtype}{value_range}; {content.no_data_fraction:.1%} without data"
    if content.period:
        yield f"as phase: one fringe = {content.period:g} levels"
    elif content.phase_error is None:
        yield f"as phase: {'a complex field' if content.dtype.kind == 'c' else 'radians'}"
    else:
        yield f"as phase: refused, because {content.phase_error}"
        if content.sideband:
            yield "as a hologram: sideband at {:.3f}, {:.3f} cycles per pixel (y, x)".format(
                *content.sideband
            )
        else:
            yield "as a hologram: refused, because it has no sideband"
