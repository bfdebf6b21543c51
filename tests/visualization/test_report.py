import csv
import json
import os
import re
import shutil
import subprocess
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import unspeckle
from tests.workflows.shearograms import (
    OPTICS,
    SHAPE,
    compute_phase,
    make_blister,
    simulate_frames,
    simulate_map,
)
from unspeckle.cli.app import main
from unspeckle.visualization.report import figures

CHROMIUM = shutil.which("chromium")
MARKUP = "<img src=x onerror=\"document.title='run'\">&amp;"
OPTIC_OPTIONS = ["--pixel-size", "0.5mm", "--shear", "4mm"]
SMALL = make_blister(22, 22, 12, 3)
LARGE = make_blister(58, 44, 26, 6)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """An empty working directory. Figures take most of a report's time, so they are left blank."""
    monkeypatch.chdir(tmp_path)
    for name in ("plot_overview", "plot_processing_steps", "plot_finding"):
        monkeypatch.setattr(figures, name, lambda *_: None)
    monkeypatch.setattr(figures, "encode_figure", lambda _: "data:,")
    return tmp_path


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The report of two blisters, beside an area without fringes."""
    path = tmp_path_factory.mktemp("report") / "=map.npy"
    phase = simulate_map(SMALL, LARGE)
    phase[124:, :50] = simulate_map(coherence=0)[124:, :50]
    np.save(path, phase)
    options = ["--acceptance-size", "20mm", "--part", MARKUP, "--load", "-5 kN"]
    output = path.with_name("report.html")
    assert main(["inspect", str(path), "-o", str(output), *OPTIC_OPTIONS, *options]) == 4
    return output


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def list_files():
    return sorted(path.as_posix() for path in Path().rglob("*") if path.is_file())


def test_the_tables_equal_the_function_and_text_stays_text(page):
    expected = unspeckle.find_defects(np.load(page.with_name("=map.npy")), **OPTICS)
    record = read_json(page.with_suffix(".json"))
    assert (record["verdict"], record["serial_number"]) == ("fail", "=map")
    assert datetime.fromisoformat(record["date"]).tzinfo
    for stored, indication in zip(record["indications"], expected, strict=True):
        np.testing.assert_allclose(stored["outline"], indication.outline, atol=0.01)
        assert stored["is_rejectable"] == (indication.x_mm > 40)
    rows = read_rows(page.with_suffix(".csv"))
    assert [float(row["size_mm"]) for row in rows] == [x["size_mm"] for x in record["indications"]]
    assert (rows[0]["file"], rows[0]["load"], rows[0]["part"]) == ("'=map.npy", "'-5 kN", MARKUP)
    text = page.read_text("utf-8")
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)', text))
    assert record["uninspected_pixels"]["map"]["no_fringes"] == pytest.approx(1000, rel=0.6)
    assert "No fringes" in text


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_browser_shows_and_prints_the_page(page, tmp_path):
    options = [
        *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        f"--user-data-dir={tmp_path / 'profile'}",
        *("--window-size=1000,1200", "--dump-dom", "--screenshot=page.png"),
        "--print-to-pdf=page.pdf",
    ]
    document = subprocess.check_output(
        [CHROMIUM, *options, page.as_uri()], cwd=tmp_path, encoding="utf-8", timeout=180
    )
    assert "<title>Inspection of =map.npy</title>" in document
    assert document.count("<img ") == 4
    assert "&lt;img src=x" in document
    screenshot = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    assert np.mean(np.ptp(screenshot, axis=2) > 30) > 0.035
    assert 1 <= len(re.findall(rb"/Type /Page\b", (tmp_path / "page.pdf").read_bytes())) <= 4


def test_a_batch_has_one_table_and_an_index_by_severity(directory):
    Path("maps").mkdir()
    np.save("maps/a sound.npy", simulate_map())
    np.save("maps/b noise.npy", simulate_map(coherence=0))
    np.savez_compressed("maps/c stack.npz", [simulate_map(SMALL), simulate_map(LARGE)])
    Path("maps/d broken.npy").write_bytes(b"\x93NUMPY")
    result = unspeckle.inspect_batch("maps", "all.html", serial_numbers=list("ABCDE"), **OPTICS)
    verdicts = ["pass", "inconclusive", "fail", "fail", "inconclusive"]
    assert ([part.verdict for part in result.parts], result.exit_status) == (verdicts, 3)
    for table in (read_rows("all.csv"), read_json("all.json")):
        assert [(x["serial_number"], x["verdict"]) for x in table] == list(
            zip("ABCDE", verdicts, strict=True)
        )
    index = Path("all.html").read_text("utf-8")
    order = ["c stack.npz, frame 1", "c stack.npz, frame 0", "b noise", "d broken", "a sound"]
    assert sorted(order, key=index.index) == order
    links = re.findall(r'href="([^"]*)', index)
    assert len(links) == 4
    assert "Inconclusive" in Path(links[2]).read_text("utf-8")
    assert "Pass: no indication" in Path(links[3]).read_text("utf-8")


def test_overwrite_leaves_no_stale_report_and_keeps_other_files(directory):
    noise = simulate_map(coherence=0, shape=(48, 48))
    np.save("three.npy", [noise] * 3)
    np.save("two.npy", [noise] * 2)
    assert main(["inspect", "three.npy"]) == 3
    Path("report_reports/0009.json").write_text("{}")
    earlier_files = list_files()
    assert main(["inspect", "two.npy"]) == 1
    assert main(["inspect", "two.npy", "--overwrite", "--acceptance-size", "5mm"]) == 1
    assert list_files() == earlier_files
    Path(".report.html.partial").mkdir()
    Path(".report.html.partial/0001.html").touch()
    assert main(["inspect", "two.npy", "--overwrite"]) == 3
    assert list_files() == [name for name in earlier_files if "0003" not in name]


def test_an_input_is_never_replaced(directory, capsys):
    np.savetxt("report.csv", simulate_map(), delimiter=",")
    assert main(["inspect", "report.csv", "--overwrite"]) == 1
    assert "is an input" in capsys.readouterr().err


def test_a_stack_is_opened_the_same_number_of_times_at_any_length(directory, monkeypatch):
    opened = []
    load = np.load
    monkeypatch.setattr(
        np, "load", lambda *args, **kwargs: opened.append(1) or load(*args, **kwargs)
    )
    counts = []
    for length in (2, 6):
        np.savez_compressed("stack.npz", [simulate_map(coherence=0, shape=(48, 48))] * length)
        opened.clear()
        assert len(unspeckle.inspect_batch("stack.npz", f"{length}.html").parts) == length
        counts.append(len(opened))
    assert counts[0] == counts[1] > 0


def test_camera_frames_and_results_are_inspected(directory, capsys):
    before, after = simulate_frames([np.zeros(SHAPE), compute_phase(LARGE)])
    np.save("before.npy", before)
    np.save("after.npy", after)
    states = ["--before", "before.npy", "--after", "after.npy"]
    assert main(["inspect", *states, *OPTIC_OPTIONS]) == 0
    assert main(["measure", *states, *OPTIC_OPTIONS, "--wavelength", "532nm"]) == 0
    assert main(["inspect", "result.nc", "--acceptance-size", "10mm", "-o", "result.html"]) == 4
    sizes = [float(read_rows(name)[0]["size_mm"]) for name in ("report.csv", "result.csv")]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)
    assert main(["inspect", "result.nc", "--variable", "slope", "-o", "slope.html"]) == 1
    assert "m/m" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("second", "options"),
    [
        ({"shear": (0, 4)}, ["--shear", "0, 4 mm"]),
        ({"offset": (20, 0)}, ["--offset", "0, 0 mm", "--offset", "20, 0 mm"]),
        ({"load": 0.5}, ["--series", "totals"]),
    ],
)
def test_several_maps_of_one_part_give_one_report(directory, second, options):
    np.save("a.npy", simulate_map(LARGE))
    np.save("b.npy", simulate_map(LARGE, seed=1, **second))
    assert main(["inspect", "a.npy", "b.npy", *OPTIC_OPTIONS, *options]) == 0
    (row,) = read_rows("report.csv")
    assert (float(row["x_mm"]), float(row["y_mm"])) == pytest.approx((58, 44), abs=2)
    assert not Path("report_reports").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--acceptance-size 5mm", "requires pixel_size"),
        ("--acceptance-size 5 --pixel-size 1mm", "with its unit"),
        ("--pixel-size wide", "pixel_size cannot be"),
        ("--serial-number A --serial-number B", "one serial number for each of 1"),
        ("--reference-part missing.png", "missing.png"),
        ("-o report.pdf", ".html"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(directory, options, message, capsys):
    np.save("map.npy", simulate_map())
    assert main(["inspect", "map.npy", *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("map.npy")]
