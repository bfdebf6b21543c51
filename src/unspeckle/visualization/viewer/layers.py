"""Files and results as napari's layer tuples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import UnspeckleError
from unspeckle.core.optics import PixelSize
from unspeckle.core.phase import TWO_PI, compute_angle
from unspeckle.inspection.verdict import Inspection
from unspeckle.io.formats import can_read, open_stack
from unspeckle.io.frames import list_frame_files
from unspeckle.io.reading import open_maps
from unspeckle.visualization.plots import COLOUR_MAPS, MapKind, compute_colour_range
from unspeckle.workflows.inspection.inputs import PartField, count_maps, load_part_fields
from unspeckle.workflows.inspection.options import load_options

type LayerData = tuple[Any, dict[str, Any], str]
type Source = str | Sequence[str]

SOURCE_KEY = "unspeckle_source"  # the key of a `PhaseSource` in a layer's metadata


@dataclass(frozen=True, eq=False)
class PhaseSource:
    """The input behind a layer.

    Attributes:
        name: For the layer and the report.
        frames: Wrapped radians or complex fields: [rows, columns], or lazy [frames, rows, columns].
        paths: The files that hold them.
        pixel_size: A pixel's height and width on the part in metres, if the file states it.
        shear: As (x, y) in metres, if the file states it.
        mask: True at the pixels that an inspection must cover, in the shape of `frames`. None
            takes the pixels with data.
        direction_shears: If the frames are the directions of one view, the shear of each.
    """

    name: str
    frames: Any
    paths: list[Path]
    pixel_size: PixelSize | None
    shear: tuple[float, float] | None = None
    mask: BoolArray | None = None
    direction_shears: tuple[tuple[float, float] | None, ...] = ()

    @property
    def is_series(self) -> bool:
        """Whether the frames are separate measurements."""
        return self.frames.ndim == 3 and not self.direction_shears


def get_reader(path: Source) -> Callable[[Source], list[LayerData]] | None:
    """Return napari's reader function, or None if `path` does not hold phase maps."""
    try:
        first_path = list_frame_files(path)[0]
        if not can_read(first_path):
            return None
        with open_maps(first_path, role="raw_phase") as maps:
            maps.read_map(maps.frame_count - 1)
    except UnspeckleError, OSError:
        return None
    return lambda source: [build_phase_layer(source)]


def build_phase_layer(
    source: Source, *, period: float | None = None, variable: str | None = None
) -> LayerData:
    """Read one map, or open a series whose frames are read as they are shown.

    Args:
        source: A map or result, a stack, a directory, a pattern or a list of files.
        period: As for `read_phase`.
        variable: As for `read_phase`.
    """
    paths = list_frame_files(source)
    name = Path(source if isinstance(source, str) else source[0]).name
    if len(paths) == 1 and count_maps(paths[0], variable) == 1:
        parts = load_part_fields(paths[0], None, load_options(period=period, variable=variable))
        return build_field_layer(name, parts, paths)
    from unspeckle.workflows.series.lazy import open_series  # it imports Dask

    with open_stack(paths[0], variable) as stack:
        pixel_size = stack.metadata.pixel_size
    frames = open_series(source, period=period, variable=variable).data
    shown = np.angle(frames) if np.iscomplexobj(frames) else (frames + np.pi) % TWO_PI - np.pi
    return _build_source_layer(shown, PhaseSource(name, frames, paths, pixel_size))


def build_field_layer(name: str, parts: Sequence[PartField], paths: list[Path]) -> LayerData:
    """Return the input layer `name` for the directions `parts`, which come from the files `paths`.

    Several directions are shown as frames, and inspected together.
    """
    first = parts[0]
    source = PhaseSource(name, first.field, paths, first.pixel_size, first.shear, first.mask)
    if len(parts) > 1:
        masks = [part.mask for part in parts if part.mask is not None]
        frames = np.stack([part.field for part in parts])
        source = replace(
            source,
            frames=frames,
            shear=None,
            mask=np.stack(masks) if masks else None,
            direction_shears=tuple(part.shear for part in parts),
        )
    shown = np.where(source.frames == 0, np.nan, compute_angle(source.frames))
    return _build_source_layer(shown, source)


def _build_source_layer(shown: FloatArray, source: PhaseSource) -> LayerData:
    attributes = {
        "name": source.name,
        "colormap": COLOUR_MAPS["wrapped"],
        "contrast_limits": (-np.pi, np.pi),
        "metadata": {SOURCE_KEY: source},
        "multiscale": False,
        "rgb": False,
    }
    return shown, attributes, "image"


def build_map_layer(name: str, values: FloatArray, kind: MapKind) -> LayerData:
    """Return the layer `name` for `values`, [rows, columns], in the colours for `kind`."""
    attributes = {
        "name": name,
        "colormap": COLOUR_MAPS[kind],
        "contrast_limits": compute_colour_range(values, kind),
        "rgb": False,
        "blending": "opaque",
    }
    return values, attributes, "image"


def build_indication_layer(name: str, inspection: Inspection) -> LayerData:
    """Return the layer `name`, with a numbered outline for each finding of `inspection`."""
    colours = [
        "grey"
        if index not in inspection.assessments
        else "red"
        if inspection.assessments[index].is_rejectable
        else "green"
        for index in range(len(inspection.findings))
    ]
    outlines = [np.array(finding.indication.outline) for finding in inspection.findings]
    attributes: dict[str, Any] = {"name": name, "ndim": 2, "face_color": "transparent"}
    if outlines:
        attributes |= {
            "shape_type": "path",
            "edge_color": colours,
            "edge_width": max(next(iter(inspection.maps.values())).shape) / 300,
            "features": {"number": np.arange(len(outlines)) + 1},
            "text": {"string": "{number}", "color": {"array": colours}, "anchor": "upper_left"},
            "opacity": 1.0,
        }
    return [np.vstack([outline, outline[:1]]) for outline in outlines], attributes, "shapes"
