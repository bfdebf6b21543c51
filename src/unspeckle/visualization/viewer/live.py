"""The viewer's tab for the live map of a watched directory."""

import threading
from contextlib import closing

import numpy as np
from magicgui import widgets
from napari.layers import Layer
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QLabel

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import wrap_phase
from unspeckle.io.variables import SIGMA_SUFFIX, get_display_name, get_display_unit
from unspeckle.visualization.plots import COLOUR_MAPS, MapKind, compute_colour_range
from unspeckle.visualization.viewer.controller import INDICATIONS
from unspeckle.visualization.viewer.layers import build_field_layer, build_map_layer
from unspeckle.visualization.viewer.panel import Panel
from unspeckle.workflows.inspection.inputs import build_part_field
from unspeckle.workflows.series.streams import StreamState
from unspeckle.workflows.series.watching import DirectoryStream

_LAYER_NAME = "live"
_FRINGES = "fringes"
_REFRESH_MILLISECONDS = 15


class LiveTab:
    """Measures `stream` in a thread, and shows its newest state in a tab and a layer of `panel`.

    The thread never waits for the display, so a recording skips no state when the display does.

    Attributes:
        state: The state that is shown; None before the first, and after a new reference.
        quantity: Selects the map.
        status: Describes the state that is shown.
        error: The exception that ended the stream, if any.
        missing_count: The number of states that had no result.
    """

    def __init__(self, panel: Panel, stream: DirectoryStream) -> None:
        self.state: StreamState | None = None
        self.error: Exception | None = None
        self.missing_count = 0
        self._panel = panel
        self._stream = stream
        self._layer: Layer | None = None
        self._kind: MapKind | None = None
        self._choices = [_FRINGES]
        # With the number of results up to it. The measuring thread replaces the pair at once.
        self._newest: tuple[StreamState | None, int] = (None, 0)
        self._last_result_count = 0
        self._shown_count = 0
        self._description = f"Waiting for two states in {stream.directory}"
        self.quantity = widgets.ComboBox(label="Show", choices=lambda _: self._choices)
        self.quantity.changed.connect(self._draw_state)
        self.status = QLabel(self._description, wordWrap=True, textFormat=Qt.TextFormat.PlainText)
        self._container = widgets.Container(
            widgets=[
                self.quantity,
                panel.create_button("New reference", self._request_reference),
                panel.create_button("Inspect this state", self._inspect_state),
                panel.create_button("Back to the live map", self._raise_layer),
            ]
        )
        self._container.native.layout().addWidget(self.status)
        self._container.native.layout().addStretch()
        panel.tabs.insertTab(0, self._container.native, "Live")
        panel.tabs.setCurrentIndex(0)
        self._thread = threading.Thread(target=self._measure_states, daemon=True)
        self._thread.start()
        self._timer = QTimer(panel, interval=_REFRESH_MILLISECONDS)
        self._timer.timeout.connect(self._refresh_display)
        self._timer.start()

    @property
    def result_count(self) -> int:
        """The number of states that have been measured, whether or not they were shown."""
        return self._newest[1]

    def stop_stream(self) -> None:
        """End the measurement, and wait until its last state is saved."""
        self._stream.stop.set()
        self._thread.join()

    def _measure_states(self) -> None:
        try:
            with closing(self._stream.iterate_states()) as states:
                for result_count, state in enumerate(states, 1):
                    self.missing_count += state.unwrapped is None
                    self._newest = state, result_count
        except Exception as error:  # shown by the timer, and raised when the window is closed
            self.error = error

    def _refresh_display(self) -> None:
        is_running = self._thread.is_alive()
        state, result_count = self._newest
        if state and result_count > self._last_result_count:
            self._last_result_count = result_count
            # Until the stream has taken a new reference, its results have the previous zero.
            if not self._stream.new_reference.is_set():
                self._shown_count += 1
                self.state = state
                self._draw_state()
        if not is_running:
            self._timer.stop()
            self._show_description(self._description)

    def _show_description(self, description: str) -> None:
        self._description = description
        if not self._thread.is_alive():
            description += f"\nStopped: {self.error or 'no further frames arrived'}"
        self.status.setText(description)

    def _draw_state(self) -> None:
        if self.state is None:
            return
        result = self.state.result
        if len(self._choices) == 1:
            direction_count = self.state.plan.settings.direction_count
            self._choices += [f"{_FRINGES} {x}" for x in range(2, direction_count + 1)]
            self._choices += map(str, result)
            self.quantity.reset_choices()
        values, kind, description = _select_map(self.state, self.quantity.value)
        skipped_count = result.skipped_count + self._last_result_count - self._shown_count
        heading = f"{_describe_state(self.state).capitalize()}; {skipped_count} skipped"
        self._show_description(f"{heading}\n{description}")
        if self._layer is None:
            layer_data = build_map_layer(_LAYER_NAME, values, kind)
            self._layer = self._panel.controller.viewer.add_layer(Layer.create(*layer_data))
        else:
            self._layer.data = values
        if kind != self._kind:  # otherwise the user's choice of colours is kept
            self._layer.colormap = COLOUR_MAPS[kind]
        if kind != self._kind or kind != "wrapped":
            self._layer.contrast_limits = compute_colour_range(values[::2, ::2], kind)
        self._kind = kind

    def _request_reference(self) -> None:
        if not self._thread.is_alive():
            raise InputError("the measurement has stopped, so it takes no new reference")
        if self._layer is None:
            raise InputError("no state has arrived yet; the first will be the reference")
        self._stream.new_reference.set()
        self.state = None
        self._layer.data = np.full_like(self._layer.data, np.nan)
        self._show_description("New reference taken; waiting for the next state")
        self._raise_layer()

    def _inspect_state(self) -> None:
        if self.state is None:
            raise InputError("there is no state to inspect yet")
        parts = [
            build_part_field(measured, self.state.plan.settings, direction)
            for direction, measured in enumerate(self.state.compute_raw_fields())
        ]
        name = f"{self._stream.directory.name}, {_describe_state(self.state)}"
        controller = self._panel.controller
        controller.viewer.add_layer(Layer.create(*build_field_layer(name, parts, [])))
        controller.request_result(INDICATIONS)

    def _raise_layer(self) -> None:
        layers = self._panel.controller.viewer.layers
        if self._layer is None:
            return
        if self._layer not in layers:
            layers.append(self._layer)
        self._layer.visible = True
        layers.move(layers.index(self._layer), len(layers))


def _describe_state(state: StreamState) -> str:
    zero_index = state.result.zero_index
    zero = f" against state {zero_index}" if zero_index >= 0 else ""
    return f"state {state.result.state_index}{zero}"


def _select_map(state: StreamState, name: str) -> tuple[FloatArray, MapKind, str]:
    """Return the map `name` of `state` in its display unit, with its kind and a description."""
    result = state.result
    if state.unwrapped is None:
        values = np.full(state.plan.shape, np.nan, np.float32)
        return values, "wrapped", f"No result: {result.missing_reason}"
    if name.startswith(_FRINGES):
        direction = int(name.removeprefix(_FRINGES) or 1) - 1
        fringes = wrap_phase(state.unwrapped.reshape(-1, *state.plan.shape)[direction])
        return fringes, "wrapped", f"{np.isfinite(fringes).mean():.0%} of the pixels are valid"
    scale, unit = get_display_unit(result[name].units)
    values = scale * result[name].to_numpy()
    low, high = (function.reduce(values, None) for function in (np.fmin, np.fmax))
    kind: MapKind = "positive" if f"_{name}".endswith(SIGMA_SUFFIX) else "signed"
    return values, kind, f"{get_display_name(result, name)} from {low:.4g} to {high:.4g} {unit}"
