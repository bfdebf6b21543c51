"""The viewer in one real window. These need the extra [view] and a display."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("napari")
if sys.platform == "linux" and "DISPLAY" not in os.environ:
    pytest.skip("needs a display", allow_module_level=True)

from qtpy.QtWidgets import QApplication

import unspeckle
from tests.workflows.shearograms import (
    OPTICS,
    compute_phase,
    make_blister,
    simulate_frames,
    simulate_map,
)
from unspeckle.cli.app import main
from unspeckle.models.runtime import WEIGHTS_DIRECTORY
from unspeckle.visualization.viewer import live
from unspeckle.visualization.viewer.window import open_window
from unspeckle.workflows import chain
from unspeckle.workflows.series import watching

DEFECTIVE = simulate_map(make_blister(45, 36, 18))


@pytest.fixture(scope="module")
def window():
    panel = open_window([])
    panel.window().hide()  # software rendering of every change would double the time
    yield panel
    panel.controller.viewer.close()


@pytest.fixture
def panel(window, tmp_path, monkeypatch):
    """The panel without layers. Qt hands an exception in a slot to the hook, not to the test."""
    monkeypatch.chdir(tmp_path)
    errors = []
    monkeypatch.setattr(sys, "excepthook", lambda _type, error, _traceback: errors.append(error))
    np.save("map.npy", DEFECTIVE)
    yield window
    window.controller.viewer.layers.clear()
    wait_until_idle(window)
    window.model_path = None
    for field in window.fields.values():
        field.value = ""
    assert errors == []


def wait_until(condition, process_events=QApplication.processEvents):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        process_events()
        time.sleep(0.02)


def wait_until_idle(panel):
    wait_until(lambda: not panel.controller.is_busy)


def press_buttons(panel, *texts, **fields):
    for name, value in fields.items():
        panel.fields[name].value = value
    for text in texts:
        panel.buttons[text].native.click()
    wait_until_idle(panel)


def test_the_layers_hold_the_numbers_of_measure(panel, monkeypatch):
    viewer = panel.controller.viewer
    threads = []
    estimate_phase = chain.estimate_phase
    monkeypatch.setattr(
        chain,
        "estimate_phase",
        lambda *args: threads.append(threading.current_thread()) or estimate_phase(*args),
    )
    press_buttons(panel, "De-noise")
    assert "open a phase map" in panel.status.text()
    viewer.open("map.npy", plugin="unspeckle")
    press_buttons(panel, "Unwrap", "Uncertainty")
    assert threads
    assert threading.main_thread() not in threads
    for method in ("fast", "default"):
        panel.method.value = method
        wait_until_idle(panel)
        expected = unspeckle.measure(DEFECTIVE, method=method)
        for name, variable in (
            ("de-noised", "phase"),
            ("unwrapped",) * 2,
            ("uncertainty", "sigma"),
        ):
            np.testing.assert_array_equal(viewer.layers[name].data, expected[variable])
    viewer.layers.selection.active = viewer.layers["unwrapped"]
    panel.save_layer(Path("saved.npy"))
    np.testing.assert_array_equal(np.load("saved.npy"), viewer.layers["unwrapped"].data)
    with pytest.raises(FileExistsError, match="is an input"):
        panel.save_layer(Path("map.npy"))
    panel.window().show()
    assert viewer.screenshot(flash=False)[..., :3].std() > 20
    panel.window().hide()


def test_two_shears_give_one_verdict(panel):
    maps = [simulate_map(), simulate_map(make_blister(45, 36, 18), shear=(0, 4))]
    result = unspeckle.measure(
        maps, shear=[(4e-3, 0), (0, 4e-3)], pixel_size=5e-4, wavelength=532e-9, input="phase"
    )
    unspeckle.save_result("both.nc", result)
    viewer = panel.controller.viewer
    viewer.open("both.nc", plugin="unspeckle")
    viewer.dims.set_current_step(0, 0)
    press_buttons(panel, "Find defects")
    assert panel.status.text().startswith("Fail: 1 indication")
    assert np.nanmax(abs(viewer.layers["local phase"].data)) < 1
    press_buttons(panel, "Reject as a false call")
    viewer.dims.set_current_step(0, 1)
    wait_until_idle(panel)
    assert panel.status.text().startswith("Pass")
    assert np.nanmax(abs(viewer.layers["local phase"].data)) > 2
    press_buttons(panel, "Find defects", shear="4 mm")
    assert "clear the field Shear" in panel.status.text()


def test_a_users_model_is_used(panel):
    with pytest.raises(ValueError, match="fast network"):
        open_window(["map.npy"], model=WEIGHTS_DIRECTORY / "fast.onnx")
    panel.model_path = Path("mine.onnx")
    panel.model_path.write_text("damaged")
    panel.controller.viewer.open("map.npy", plugin="unspeckle")
    press_buttons(panel, "Find defects")
    assert "mine.onnx is not an unspeckle model" in panel.status.text()
    panel.model_path = None


def test_an_operator_reviews_the_indications_and_saves_the_report(panel):
    viewer = panel.controller.viewer
    viewer.open("map.npy", plugin="unspeckle")
    press_buttons(panel, "Find defects", pixel_size="0.5", shear="4 mm", acceptance_size="10 mm")
    assert "Pixel size needs a unit" in panel.status.text()
    press_buttons(panel, "Find defects", "Draw line", pixel_size="0.5 mm")
    (expected,) = unspeckle.find_defects(DEFECTIVE, **OPTICS)
    assert panel.controller.inspection.indications[0].size_mm == pytest.approx(
        expected.size_mm, 0.01
    )
    assert panel.status.text().startswith("Fail")
    assert np.nanmax(abs(viewer.layers["local phase"].data[:, :40])) < 1

    viewer.layers["line"].add_lines([[72, 50], [72, 130]])
    press_buttons(panel, "Measure line")
    assert "40 mm" in panel.status.text()
    assert np.ptp(panel.profile_axes.lines[1].get_ydata()) > 3

    press_buttons(panel, "Reject as a false call", comment="a label")
    assert panel.status.text().startswith("Pass")
    press_buttons(panel, "Accept as a defect", "Draw outline")
    viewer.layers["outline"].add_ellipses([[72, 90], [8, 6]])
    press_buttons(panel, "Redraw with outline", "Draw outline")
    assert panel.controller.inspection.indications[0].size_mm == pytest.approx(8, abs=0.05)
    viewer.layers["outline"].add_polygons([[[20, 20], [20, 60], [24, 60]]])
    press_buttons(panel, "Add outline")
    assert viewer.layers["indications"].nshapes == 2
    with pytest.raises(ValueError, match="operator's name"):
        panel.save_report(Path("report.html"))
    panel.fields["operator"].value = "Shift 2"
    panel.save_report(Path("report.html"))
    record = json.loads(Path("report.json").read_text())
    actions = [(change["action"], change["comment"]) for change in record["operator_changes"]]
    assert actions == [("rejected", "a label"), ("accepted", ""), ("redrawn", ""), ("added", "")]
    assert "rejected as a false call" in Path("report.html").read_text("utf-8")

    # Other criteria keep the operator's work.
    press_buttons(panel, "Find defects", acceptance_size="30 mm")
    assert (panel.controller.inspection.verdict, len(panel.controller.inspection.changes)) == (
        "pass",
        4,
    )


def test_a_series_is_stepped_with_drawn_optics_and_any_layer_can_be_removed(panel):
    viewer = panel.controller.viewer
    np.save("series.npy", [simulate_map(), DEFECTIVE])
    viewer.open("series.npy", plugin="unspeckle")
    viewer.dims.set_current_step(0, 0)
    press_buttons(panel, "Draw mask", "Draw line", "Line sets shear")
    assert "set the scale first" in panel.status.text()
    viewer.layers["mask"].add_rectangles([[10, 20], [135, 165]])
    viewer.layers["line"].add_lines([[10, 10], [40, 50]])
    press_buttons(panel, "Line sets scale", line_length="25 mm")
    viewer.layers["line"].add_lines([[10, 10], [10, 18]])
    press_buttons(panel, "Line sets shear", "De-noise", "Find defects")
    assert (panel.fields["pixel_size"].value, panel.fields["shear"].value) == ("0.5 mm", "4, 0 mm")
    assert panel.controller.inspection.verdict == "pass"
    assert "one of 2 frames" in panel.status.text()
    viewer.dims.set_current_step(0, 1)
    assert panel.controller.inspection is None
    wait_until_idle(panel)
    assert panel.controller.inspection.verdict == "fail"
    assert np.isnan(viewer.layers["de-noised"].data[:8]).all()

    viewer.layers["de-noised"].name = "renamed"
    viewer.layers.remove("mask")
    wait_until_idle(panel)
    assert np.isfinite(viewer.layers["renamed"].data[:8]).all()
    for name in ("indications", "renamed", "line", "local phase", "series.npy", "not inspected"):
        viewer.layers.remove(name)
    press_buttons(panel, "Measure line", "Add outline", "Reject as a false call", "Unwrap")
    assert "open a phase map" in panel.status.text()


def test_watch_shows_the_newest_state_inspects_it_and_takes_a_new_reference(
    panel, monkeypatch, capsys
):
    viewer = panel.controller.viewer
    bending = compute_phase(load=0.2)
    defective = compute_phase(make_blister(45, 36, 18))
    states = simulate_frames([0 * bending, bending, 2 * bending, defective, defective + bending])
    states[..., :, :6] = 0  # unlit
    tabs = []

    def write_states(*indices):
        for index in indices:
            np.save(f"camera/state{index}.npy", states[index])

    def operate_window():
        (tab,) = tabs
        press_buttons(panel, "Inspect this state")
        assert "no state to inspect" in panel.status.text()
        write_states(0, 1, 2, 3)
        # The display is blocked until all are recorded, so it is behind by two states.
        wait_until(lambda: tab.result_count == 3, process_events=lambda: None)
        wait_until(lambda: "State 3 against state 0; 2 skipped" in tab.status.text())
        error = np.angle(np.exp(1j * (viewer.layers["live"].data - defective)))
        assert np.nanstd(error) < 0.15
        tab.quantity.value = "slope"
        assert "slope from" in tab.status.text()
        expected = unspeckle.load_result("states/state_000003.nc").slope
        np.testing.assert_allclose(viewer.layers["live"].data, 1e6 * expected, rtol=1e-6)

        press_buttons(panel, "Inspect this state")
        expected = unspeckle.inspect_part(states[0], states[3], **OPTICS)
        inspection = panel.controller.inspection
        assert (inspection.verdict, inspection.coverage) == ("fail", expected.coverage)
        assert inspection.indications == expected.indications
        panel.save_report(Path("report.html"))
        assert "camera, state 3 against state 0" in Path("report.html").read_text("utf-8")

        viewer.layers.remove("live")
        press_buttons(panel, "New reference")
        assert np.isnan(viewer.layers[-1].data).all()
        tab.quantity.value = "fringes"
        write_states(4)
        wait_until(lambda: "State 4 against state 3; 2 skipped" in tab.status.text())
        assert np.nanstd(np.angle(np.exp(1j * (viewer.layers["live"].data - bending)))) < 0.1
        press_buttons(panel, "Inspect this state")
        assert panel.controller.inspection.indications == []
        np.save("camera/state6.npy", states[0])
        wait_until(lambda: "Stopped: state5.npy is missing" in tab.status.text())

    Path("camera").mkdir()
    create_tab = live.LiveTab
    monkeypatch.setattr(watching, "_SETTLING_TIME", 0.05)
    monkeypatch.setattr("unspeckle.visualization.viewer.window.open_window", lambda *_, **__: panel)
    monkeypatch.setattr(live, "LiveTab", lambda *args: tabs.append(create_tab(*args)) or tabs[0])
    monkeypatch.setattr("napari.run", operate_window)
    options = ["--frames-per-state=4", "--wavelength=532nm", "--pixel-size=0.5mm", "--shear=4mm"]
    assert main(["watch", "camera", "--view", "--method=fast", "-o", "states", *options]) == 1
    assert "state5.npy is missing" in capsys.readouterr().err
    assert len(list(Path("states").iterdir())) == 4
