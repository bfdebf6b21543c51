"""The viewer's controls."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import napari
import numpy as np
from magicgui import widgets
from matplotlib.backends.backend_qtagg import FigureCanvasQTAgg
from matplotlib.figure import Figure
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFileDialog, QLabel, QTabWidget, QVBoxLayout, QWidget

from unspeckle.core.exceptions import InputError, UnspeckleError
from unspeckle.core.optics import PixelSize, validate_pixel_size, validate_shear
from unspeckle.core.units import parse_positive_quantity
from unspeckle.denoising.methods import METHODS
from unspeckle.inspection import review
from unspeckle.inspection.profiles import measure_distance, sample_profile
from unspeckle.inspection.verdict import Inspection
from unspeckle.io.output import check_outputs
from unspeckle.io.writing import write_phase
from unspeckle.visualization.report.pages import list_report_files, write_report
from unspeckle.visualization.viewer.controller import (
    INDICATIONS,
    LINE,
    LOCAL_PHASE,
    MAP_LAYERS,
    MASK,
    OUTLINE,
    ViewerController,
)
from unspeckle.visualization.viewer.layers import SOURCE_KEY, PhaseSource
from unspeckle.workflows.settings import Settings, load_settings

# The label and the example of each text field.
_OPTICS_FIELDS = {"pixel_size": ("Pixel size", "0.2 mm"), "shear": ("Shear (x, y)", "5, 0 mm")}
_CRITERIA_FIELDS = {
    "acceptance_size": ("Acceptance size", "10 mm"),
    "acceptance_area": ("Acceptance area", "80 mm2"),
    "acceptance_spacing": ("Spacing", "25 mm"),
}
_REPORT_FIELDS = {
    "serial_number": ("Serial number", ""),
    "part": ("Part", ""),
    "operator": ("Operator", ""),
    "load": ("Load", ""),
    "notes": ("Notes", ""),
}
_OTHER_FIELDS = {"line_length": ("Known length", "50 mm"), "comment": ("Comment", "")}


class Panel(QWidget):  # type: ignore[misc]
    """The dock widget: a tab each for the maps, the ruler, the review and the report.

    Attributes:
        controller: Owns the layers.
        model_path: A network from `unspeckle train`, in place of the shipped one.
        fields: The text fields, by setting name.
        buttons: The buttons, by their text.
        tabs: The pages.
    """

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__()
        self.model_path: Path | None = None
        self.fields: dict[str, widgets.LineEdit] = {}
        self.buttons: dict[str, widgets.PushButton] = {}
        self.method = widgets.ComboBox(label="Method", choices=list(METHODS))
        self.finding = widgets.ComboBox(label="Indication", choices=self._list_findings)
        self.status = QLabel(wordWrap=True, textFormat=Qt.TextFormat.PlainText)
        self.profile_canvas = FigureCanvasQTAgg(Figure((3, 2), layout="constrained"))  # type: ignore[no-untyped-call]
        self.profile_axes = self.profile_canvas.figure.add_subplot()
        self._stored_optics: dict[str, str] = {}
        self._applied_texts: list[str] = []
        self.controller = ViewerController(
            napari_viewer,
            read_settings=self._read_settings,
            show_status=self.status.setText,
            on_source=self._show_stored_optics,
            on_inspection=self._update_findings,
        )
        self._create_fields()
        self.tabs = self._create_tabs()
        layout = QVBoxLayout(self)
        layout.addWidget(self.tabs)
        layout.addWidget(self.status)
        self.method.changed.connect(self.controller.invalidate_results)
        self.controller.connect_viewer()

    def save_layer(self, path: Path) -> None:
        """Write the selected result layer to `path`, replacing any file but an input."""
        layer = self.controller.viewer.layers.selection.active
        results = [self.controller.find_layer(role) for role in (*MAP_LAYERS, LOCAL_PHASE)]
        if layer is None or layer not in results:
            raise InputError("select the de-noised, unwrapped, uncertainty or local phase layer")
        check_outputs([path], overwrite=True, inputs=self._list_input_paths())
        write_phase(path, layer.data, overwrite=True)
        self.status.setText(f"Wrote {path}")

    def save_report(self, path: Path) -> None:
        """Write the report with the operator's changes to the .html file `path`."""
        inspection = self._get_inspection()
        texts = {name: self.fields[name].value for name in _REPORT_FIELDS}
        if inspection.changes and not texts["operator"].strip():
            raise InputError("a report with changes needs the operator's name; fill in Operator")
        # The file dialog has asked about the page only, so tables without a page are kept.
        overwrite = path.exists()
        check_outputs(list_report_files(path), overwrite=overwrite, inputs=self._list_input_paths())
        source = self.controller.source
        assert source is not None
        name = source.name
        if source.is_series:
            name += f", frame {self.controller.frame_index}"
        write_report(path, inspection, file=name, overwrite=overwrite, **texts)
        self.status.setText(f"Wrote {path}")

    def create_button[**P](
        self, text: str, action: Callable[P, None], *args: P.args, **kwargs: P.kwargs
    ) -> widgets.PushButton:
        """Return a button `text` that calls `action`, and shows a user's mistake as the status."""
        button = self.buttons[text] = widgets.PushButton(text=text)
        button.native.clicked.connect(lambda: self._run_action(partial(action, *args, **kwargs)))
        return button

    def _create_fields(self) -> None:
        definitions = _OPTICS_FIELDS | _CRITERIA_FIELDS | _REPORT_FIELDS | _OTHER_FIELDS
        for name, (label, example) in definitions.items():
            self.fields[name] = widgets.LineEdit(label=label)
            self.fields[name].native.setPlaceholderText(example and f"such as {example}")
        for name in _OPTICS_FIELDS | _CRITERIA_FIELDS:
            self.fields[name].native.editingFinished.connect(self._apply_fields)

    def _create_tabs(self) -> QTabWidget:
        controller = self.controller
        pages = {
            "Maps": [
                self.method,
                *(self.fields[name] for name in _OPTICS_FIELDS | _CRITERIA_FIELDS),
                self.create_button("Draw mask", controller.start_drawing, MASK),
                self.create_button("De-noise", controller.request_result, "de-noised"),
                self.create_button("Unwrap", controller.request_result, "unwrapped"),
                self.create_button("Uncertainty", controller.request_result, "uncertainty"),
                self.create_button("Find defects", controller.request_result, INDICATIONS),
                self.create_button("Save selected layer", self._ask_for_layer_path),
            ],
            "Ruler": [
                self.create_button("Draw line", controller.start_drawing, LINE),
                self.create_button("Measure line", self._measure_line),
                self.fields["line_length"],
                self.create_button("Line sets scale", self._set_scale),
                self.create_button("Line sets shear", self._set_shear),
            ],
            "Review": [
                self.finding,
                self.fields["comment"],
                self.create_button("Accept as a defect", self._decide, review.accept_indication),
                self.create_button(
                    "Reject as a false call", self._decide, review.reject_indication
                ),
                self.create_button("Draw outline", controller.start_drawing, OUTLINE),
                self.create_button("Redraw with outline", self._redraw_indication),
                self.create_button("Add outline", self._add_indication),
            ],
            "Report": [
                *(self.fields[name] for name in _REPORT_FIELDS),
                self.create_button("Save report", self._ask_for_report_path),
            ],
        }
        self._containers = {title: widgets.Container(widgets=page) for title, page in pages.items()}
        self._containers["Ruler"].native.layout().addWidget(self.profile_canvas)
        tabs = QTabWidget()
        for title, container in self._containers.items():
            container.native.layout().addStretch()
            tabs.addTab(container.native, title)
        return tabs

    def _run_action(self, action: Callable[[], None]) -> None:
        try:
            self._apply_fields()
            action()
        except (UnspeckleError, OSError) as error:
            self.status.setText(str(error))

    def _apply_fields(self) -> None:
        """Compute the results again if a field that they depend on has changed."""
        if (texts := self._list_texts()) != self._applied_texts:
            self._applied_texts = texts
            self.controller.invalidate_results()

    def _list_texts(self) -> list[str]:
        return [self.fields[name].value for name in _OPTICS_FIELDS | _CRITERIA_FIELDS]

    def _read_quantities(self, fields: dict[str, tuple[str, str]]) -> dict[str, object]:
        quantities: dict[str, object] = {}
        for name, (label, example) in fields.items():
            if text := self.fields[name].value.strip():
                if not any(map(str.isalpha, text)):
                    raise InputError(f"{label} needs a unit, such as {example}; got {text!r}")
                quantities[name] = text
        return quantities

    def _read_settings(self) -> tuple[Settings, dict[str, object]]:
        optics = self._read_quantities(_OPTICS_FIELDS)
        settings = load_settings(method=self.method.value, model=self.model_path, **optics)  # type: ignore[arg-type]
        return settings, self._read_quantities(_CRITERIA_FIELDS)

    def _read_pixel_size(self) -> PixelSize | None:
        pixel_size = self._read_settings()[0].pixel_size
        return None if pixel_size is None else validate_pixel_size(pixel_size)

    def _show_stored_optics(self, source: PhaseSource) -> None:
        """Show the optics that a file states. Those of an earlier file go; typed ones stay."""
        for name, lengths in (("pixel_size", source.pixel_size), ("shear", source.shear)):
            text = _format_lengths(*lengths) if lengths else ""
            if text or self.fields[name].value == self._stored_optics.get(name):
                self.fields[name].value = text
            self._stored_optics[name] = text
        self._applied_texts = self._list_texts()  # a new input invalidates the results by itself

    def _list_input_paths(self) -> list[Path]:
        sources = (layer.metadata.get(SOURCE_KEY) for layer in self.controller.viewer.layers)
        return [path for source in sources if source for path in source.paths]

    def _ask_for_layer_path(self) -> None:
        if name := QFileDialog.getSaveFileName(self, filter="Maps (*.tif *.npy *.png)")[0]:
            self.save_layer(Path(name))

    def _ask_for_report_path(self) -> None:
        self._get_inspection()
        if name := QFileDialog.getSaveFileName(self, "", "report.html", "Report (*.html)")[0]:
            self.save_report(Path(name))

    def _measure_line(self) -> None:
        start, *_, end = self.controller.get_last_shape(LINE)
        pixel_size = self._read_pixel_size()
        unit = "px" if pixel_size is None else "mm"
        text = f"The line is {measure_distance(start, end, pixel_size):.4g} {unit} long"
        self.profile_axes.clear()
        if self.controller.inspection is None:
            text += "; for its profile, press Find defects first"
        else:
            maps = self.controller.get_shown_maps(self.controller.inspection)
            profile = sample_profile(maps, start, end, pixel_size)
            self.profile_axes.plot(profile.distance, profile.raw_phase, color="0.7", lw=0.8)
            self.profile_axes.plot(profile.distance, profile.local_phase)
            self.profile_axes.set(xlabel=unit, ylabel="local phase (rad)")
        self.profile_canvas.draw_idle()  # type: ignore[no-untyped-call]
        self.status.setText(text)

    def _set_scale(self) -> None:
        start, *_, end = self.controller.get_last_shape(LINE)
        self._read_quantities({"line_length": _OTHER_FIELDS["line_length"]})
        length = parse_positive_quantity(self.fields["line_length"].value, "length", "Known length")
        pixel_size = validate_pixel_size(length / measure_distance(start, end, None))[0]
        previous_size = self._read_pixel_size()
        shears = self._read_settings()[0].shear_vectors
        if shears and previous_size is not None:  # the shear keeps its length in pixels
            x, y = shears[0] * pixel_size / previous_size[::-1]
            self.fields["shear"].value = _format_lengths(x, y)
        self.fields["pixel_size"].value = _format_lengths(pixel_size)
        self._apply_fields()

    def _set_shear(self) -> None:
        if (pixel_size := self._read_pixel_size()) is None:
            raise InputError("set the scale first")
        start, *_, end = self.controller.get_last_shape(LINE)
        y, x = (end - start) * np.array(pixel_size)
        self.fields["shear"].value = _format_lengths(*validate_shear((x, y)))
        self._apply_fields()

    def _get_inspection(self) -> Inspection:
        if self.controller.inspection is None:
            raise InputError("press Find defects first, and wait for its result")
        return self.controller.inspection

    def _list_findings(self, _widget: object) -> list[tuple[str, int]]:
        inspection = self.controller.inspection if hasattr(self, "controller") else None
        choices = []
        for index, finding in enumerate(inspection.findings if inspection else ()):
            indication = finding.indication
            size = (
                f"{indication.size_mm:.1f} mm"
                if indication.size_mm
                else f"{indication.size:.0f} px"
            )
            state = f", {finding.review}" if finding.review else ""
            choices.append((f"{index + 1}: {indication.kind}, {size}{state}", index))
        return choices

    def _update_findings(self) -> None:
        selected_index = self.finding.value
        self.finding.reset_choices()
        if selected_index in self.finding.choices:
            self.finding.value = selected_index
        self.profile_axes.clear()
        self.profile_canvas.draw_idle()  # type: ignore[no-untyped-call]

    def _get_finding_index(self) -> int:
        if self.finding.value is None:
            raise InputError("there is no indication to change")
        return int(self.finding.value)

    def _decide(self, decide: Callable[[Inspection, int, str], Inspection]) -> None:
        comment = self.fields["comment"].value
        self._finish_review(decide(self._get_inspection(), self._get_finding_index(), comment))

    def _redraw_indication(self) -> None:
        inspection = self._get_inspection()
        index = self._get_finding_index()
        comment = self.fields["comment"].value
        self._finish_review(
            review.redraw_indication(inspection, index, self._take_outline(), comment)
        )

    def _add_indication(self) -> None:
        inspection = self._get_inspection()
        comment = self.fields["comment"].value
        self._finish_review(review.add_indication(inspection, self._take_outline(), comment))

    def _take_outline(self) -> np.ndarray:
        """Return the last outline that was drawn, and remove its layer."""
        outline = self.controller.get_last_shape(OUTLINE)
        self.controller.viewer.layers.remove(self.controller.find_layer(OUTLINE))
        return outline

    def _finish_review(self, inspection: Inspection) -> None:
        self.fields["comment"].value = ""
        self.controller.apply_review(inspection)


def _format_lengths(*lengths: float) -> str:
    """Format `lengths` in metres as text for a field."""
    return ", ".join(f"{1e3 * length:.7g}" for length in lengths) + " mm"
