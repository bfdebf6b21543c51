"""Keeps the viewer's result layers in step with its inputs. Computation runs in a worker thread."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import napari
import numpy as np
from napari.layers import Layer
from napari.qt.threading import create_worker
from napari.utils.events import Event

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import InputError, UnspeckleError
from unspeckle.inspection.maps import INSPECTED, InspectionMaps
from unspeckle.inspection.mosaic import combine_directions
from unspeckle.inspection.verdict import Inspection
from unspeckle.visualization.plots import MapKind
from unspeckle.visualization.viewer.layers import (
    SOURCE_KEY,
    LayerData,
    PhaseSource,
    build_indication_layer,
    build_map_layer,
)
from unspeckle.visualization.viewer.model import MapName, ViewerModel
from unspeckle.workflows.settings import Settings

INDICATIONS = "indications"
LOCAL_PHASE = "local phase"
UNINSPECTED = "not inspected"
MASK = "mask"
LINE = "line"
OUTLINE = "outline"
MAP_LAYERS: dict[str, tuple[MapName, MapKind]] = {
    "de-noised": ("phase", "wrapped"),
    "unwrapped": ("unwrapped", "signed"),
    "uncertainty": ("sigma", "positive"),
}
_ROLE_KEY = "unspeckle_role"  # in a layer's metadata, so that the user may rename the layer
_OVERLAY_ROLES = (UNINSPECTED, INDICATIONS, MASK, LINE, OUTLINE)
_DRAWING_MODES = {MASK: "add_polygon", LINE: "add_line", OUTLINE: "add_polygon"}


@dataclass(frozen=True)
class _Failure:
    """A worker's exception. napari 0.10 fails on one that a worker raises or returns directly."""

    error: Exception


class ViewerController:
    """Owns the layers of one viewer. A result is a key of `MAP_LAYERS`, or `INDICATIONS`.

    Attributes:
        viewer: The napari viewer.
        source: The input; None until a phase map is opened, and after its layer is removed.
        inspection: The current result with the operator's changes; None while it is out of date.
        is_busy: Whether a worker is running.
    """

    def __init__(
        self,
        viewer: napari.Viewer,
        *,
        read_settings: Callable[[], tuple[Settings, dict[str, object]]],
        show_status: Callable[[str], None],
        on_source: Callable[[PhaseSource], None],
        on_inspection: Callable[[], None],
    ) -> None:
        self.viewer = viewer
        self.source: PhaseSource | None = None
        self.inspection: Inspection | None = None
        self.is_busy = False
        self.frame_index = 0
        self._read_settings = read_settings
        self._show_status = show_status
        self._on_source = on_source
        self._on_inspection = on_inspection
        # One for each direction of the source, or else one for the current frame.
        self._models: list[ViewerModel] = []
        self._model_key: tuple[object, ...] = ()
        # An operator's work is kept by input, and returns with that input.
        self._reviews: dict[tuple[object, ...], Inspection] = {}
        self._active_results: list[str] = []
        self._pending_results: list[str] = []
        self._is_removing = False

    def connect_viewer(self) -> None:
        """Follow the viewer's events, and take the last phase map that it already shows."""
        layers = self.viewer.layers
        self.viewer.dims.events.current_step.connect(self._handle_step)
        layers.events.inserted.connect(self._handle_new_layer)
        layers.events.removed.connect(self._handle_removed_layer)
        layers.selection.events.active.connect(self._handle_new_layer)
        for layer in layers:
            self._adopt_source(layer)

    def find_layer(self, role: str) -> Layer | None:
        """Return the layer that has `role`, such as `MASK` or a result, if there is one."""
        return next((x for x in self.viewer.layers if x.metadata.get(_ROLE_KEY) == role), None)

    def request_result(self, name: str) -> None:
        """Show the result `name`, and keep it up to date until its layer is removed."""
        self._active_results = [*(each for each in self._active_results if each != name), name]
        if name not in self._pending_results:
            self._pending_results.append(name)
        self._start_next_result()

    def invalidate_results(self) -> None:
        """Blank the results, whose input has changed, and compute them again."""
        self._models = []
        self._refresh_results()

    def get_shown_maps(self, inspection: Inspection) -> InspectionMaps:
        """Return the maps of `inspection` in the direction that is shown."""
        return list(inspection.maps.values())[min(self.frame_index, len(inspection.maps) - 1)]

    def apply_review(self, inspection: Inspection) -> None:
        """Show `inspection`, which is the current one with a change by the operator."""
        self._reviews[self._model_key] = inspection
        self._show_inspection(inspection)

    def start_drawing(self, role: str) -> None:
        """Select the drawing tool of the layer `MASK`, `LINE` or `OUTLINE`."""
        if (layer := self.find_layer(role)) is None:
            layer = self.viewer.add_shapes(
                name=role,
                ndim=2,
                face_color="transparent",
                edge_color="yellow",
                metadata={_ROLE_KEY: role},
            )
            if role == MASK:
                layer.events.data.connect(self._handle_mask_change)
        self.viewer.layers.selection.active = layer
        layer.mode = _DRAWING_MODES[role]

    def get_last_shape(self, role: str) -> FloatArray:
        """Return the last shape of the layer `role`, [vertices, 2] as (row, column) in pixels."""
        layer = self.find_layer(role)
        if layer is None or not layer.nshapes or not np.ptp(layer.data[-1], axis=0).any():
            raise InputError(f"draw the {role} first")
        vertices = np.asarray(layer.data[-1], float)
        if layer.shape_type[-1] == "ellipse":  # its vertices are the corners of a rectangle
            angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
            semi_axes = (vertices[[1, 3]] - vertices[0]) / 2
            vertices = vertices.mean(0) + np.c_[np.cos(angles), np.sin(angles)] @ semi_axes
        return vertices

    def _refresh_results(self) -> None:
        self.inspection = None
        for role in (*MAP_LAYERS, LOCAL_PHASE, UNINSPECTED, INDICATIONS):
            if (layer := self.find_layer(role)) is not None:
                layer.visible = False
                if role in (*MAP_LAYERS, LOCAL_PHASE):
                    layer.data = np.full_like(layer.data, np.nan)
        self._on_inspection()
        self._pending_results = list(self._active_results)
        self._start_next_result()

    def _handle_new_layer(self, event: Event) -> None:
        self._adopt_source(event.value)

    def _adopt_source(self, layer: Layer | None) -> None:
        source = None if layer is None else layer.metadata.get(SOURCE_KEY)
        if source is not None and source is not self.source and layer in self.viewer.layers:
            self.source = source
            self._on_source(source)
            self.invalidate_results()

    def _handle_removed_layer(self, event: Event) -> None:
        if self._is_removing:
            return
        role = event.value.metadata.get(_ROLE_KEY)
        self._active_results = [name for name in self._active_results if name != role]
        self._pending_results = [name for name in self._pending_results if name != role]
        is_source = self.source is not None and event.value.metadata.get(SOURCE_KEY) is self.source
        if is_source:
            self.source = None
        if is_source or role == MASK:
            self.invalidate_results()

    def _handle_step(self, _event: Event) -> None:
        dimensions = self.viewer.dims
        frame_index = dimensions.current_step[-3] if dimensions.ndim >= 3 else 0
        if frame_index != self.frame_index:
            self.frame_index = frame_index
            if self.source is not None and self.source.direction_shears:
                self._refresh_results()
            elif self.source is not None and self.source.frames.ndim == 3:
                self.invalidate_results()

    def _handle_mask_change(self, event: Event) -> None:
        if event.action in ("added", "changed", "removed"):
            self.invalidate_results()

    def _build_mask(self, source: PhaseSource, frame_index: int | None) -> BoolArray | None:
        """Return the intersection of the input's own mask and the drawn one, if any."""
        masks = []
        if source.mask is not None:
            masks.append(source.mask if frame_index is None else source.mask[frame_index])
        if (layer := self.find_layer(MASK)) is not None and layer.nshapes:
            masks.append(layer.to_masks(source.frames.shape[-2:]).any(0))
        return np.all(masks, 0) if masks else None

    def _get_models(self) -> list[ViewerModel]:
        source = self.source
        if source is None:
            raise InputError("open a phase map with the unspeckle reader first")
        if not self._models:
            settings, criteria = self._read_settings()
            if source.direction_shears and settings.shear is not None:
                raise InputError(f"{source.name} has its own directions; clear the field Shear")
            frame_index = (
                min(self.frame_index, len(source.frames) - 1) if source.is_series else None
            )
            frame_settings: dict[int | None, Settings] = {
                index: settings.model_copy(update={"shear": shear})
                for index, shear in enumerate(source.direction_shears)
            } or {frame_index: settings}
            self._models = [
                ViewerModel(
                    source.frames if index is None else source.frames[index],
                    self._build_mask(source, index),
                    own_settings,
                    criteria,
                )
                for index, own_settings in frame_settings.items()
            ]
            masks = (np.packbits(x.mask).tobytes() for x in self._models if x.mask is not None)
            self._model_key = (source, frame_index, settings, *masks)
        return self._models

    def _start_next_result(self) -> None:
        if self.is_busy or not self._pending_results:
            return
        try:
            models = self._get_models()
        except UnspeckleError as error:
            self._pending_results.clear()
            self._show_status(str(error))
            return
        name = self._pending_results[0]
        self.is_busy = True
        self._show_status(f"Computing: {name}")
        finish = partial(self._finish_result, name, models, self.frame_index)
        create_worker(
            _compute_result, models, self.frame_index, name, _connect={"returned": finish}
        )

    def _finish_result(
        self,
        name: str,
        models: list[ViewerModel],
        frame_index: int,
        result: FloatArray | Inspection | _Failure,
    ) -> None:
        self.is_busy = False
        is_current = models is self._models and (
            len(models) == 1 or frame_index == self.frame_index
        )
        if is_current and name in self._pending_results:
            self._pending_results.remove(name)
            if isinstance(result, _Failure):
                self._show_status(str(result.error))
            elif isinstance(result, Inspection):
                reviewed = self._reviews.get(self._model_key, result)
                self._show_inspection(replace(reviewed, criteria=result.criteria))
            else:
                self._show_layer(build_map_layer(name, result, MAP_LAYERS[name][1]))
                self._show_status(f"Shown: {name}")
        self._start_next_result()
        if isinstance(result, _Failure) and not isinstance(result.error, UnspeckleError | OSError):
            raise result.error  # a bug, whose traceback napari shows

    def _show_inspection(self, inspection: Inspection) -> None:
        self.inspection = inspection
        maps = self.get_shown_maps(inspection)
        self._show_layer(build_map_layer(LOCAL_PHASE, maps.local_phase, "signed"))
        uninspected = (maps.status > INSPECTED).astype(np.uint8)
        colours = {None: "transparent", 0: "transparent", 1: "gold"}
        self._show_layer((uninspected, {"name": UNINSPECTED, "colormap": colours}, "labels"))
        # A Shapes layer cannot change its data, colours and features in one consistent step.
        if (previous := self.find_layer(INDICATIONS)) is not None:
            self._is_removing = True
            try:
                self.viewer.layers.remove(previous)
            finally:
                self._is_removing = False
        self._show_layer(build_indication_layer(INDICATIONS, inspection)).editable = False
        self._on_inspection()
        summary = inspection.format_summary()
        if self.source is not None and self.source.is_series:
            summary += f". This covers one of {len(self.source.frames)} frames"
        self._show_status(summary)

    def _show_layer(self, layer_data: LayerData) -> Layer:
        data, attributes, layer_type = layer_data
        role = attributes["name"]
        layers = self.viewer.layers
        active_layer = layers.selection.active
        layer = self.find_layer(role)
        if layer is None:
            attributes = attributes | {"metadata": {_ROLE_KEY: role}}
            layer = self.viewer.add_layer(Layer.create(data, attributes, layer_type))
        else:  # it is kept for the user's choice of colours
            layer.data = data
            layer.visible = True
            if "contrast_limits" in attributes:
                layer.contrast_limits = attributes["contrast_limits"]
        # The input that was opened last would hide the maps, and the maps would hide the overlays.
        for raised in (layer, *map(self.find_layer, _OVERLAY_ROLES)):
            if raised is not None and layers[-1] is not raised:
                layers.move(layers.index(raised), len(layers))
        # A new layer is selected, which would interrupt the drawing of a mask or a line.
        if active_layer is not None and active_layer.metadata.get(_ROLE_KEY) in _DRAWING_MODES:
            layers.selection.active = active_layer
        return layer


def _compute_result(
    models: list[ViewerModel], frame_index: int, name: str
) -> FloatArray | Inspection | _Failure:
    try:
        if name == INDICATIONS:
            return combine_directions([model.inspection for model in models])
        return models[min(frame_index, len(models) - 1)].compute_map(MAP_LAYERS[name][0])
    except Exception as error:
        return _Failure(error)
