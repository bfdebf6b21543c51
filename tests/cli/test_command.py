"""The commands, run in process."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import unspeckle
from unspeckle.cli.app import main
from unspeckle.core.phase import wrap_phase
from unspeckle.metrics import phase_error


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, noisy):
    monkeypatch.chdir(tmp_path)
    unspeckle.write_phase("map.tif", noisy)


def read_directory():
    return {path: path.read_bytes() for path in Path().rglob("*.*")}


def test_denoise_gives_the_numbers_of_the_api(noisy):
    assert main(["denoise", "map.tif", "-o", "clean.tif"]) == 0
    np.testing.assert_array_equal(tifffile.imread("clean.tif"), unspeckle.denoise(noisy))
    assert main(["denoise", "map.tif", "--method", "wft", "--window", "6"]) == 0
    expected = unspeckle.denoise(noisy, method="wft", window=6)
    np.testing.assert_array_equal(tifffile.imread("map_denoised.tif"), expected)


def test_a_complex_file_keeps_its_amplitude(scene):
    field = scene.amplitude * np.exp(1j * scene.phase)
    np.save("field.npy", field)
    assert main(["denoise", "field.npy", "-o", "clean.npy"]) == 0
    np.testing.assert_array_equal(np.load("clean.npy"), unspeckle.denoise(field))


def test_the_period_is_reported(noisy, capsys):
    unspeckle.write_phase("map.bmp", noisy)
    assert main(["denoise", "map.bmp"]) == 0
    assert "one fringe = 256 levels" in capsys.readouterr().out


def test_unwrap_labels_separate_regions_and_warns(fringes, capsys):
    valid = np.ones(fringes.shape, bool)
    valid[:, 50:60] = False
    Image.fromarray(valid).save("mask.png")
    unspeckle.write_phase("smooth.png", wrap_phase(fringes))
    assert main(["unwrap", "smooth.png", "--mask", "mask.png", "-o", "out.npy"]) == 0
    assert "2 separate regions" in capsys.readouterr().err
    assert np.load("out_regions.npy")[0, [0, 55, 70]].tolist() == [1, 0, 2]
    assert np.ptp((np.load("out.npy") - fringes)[:, 60:]) < 1e-3
    assert main(["unwrap", "smooth.png", "-o", "out.npy", "--overwrite"]) == 0
    assert (np.load("out_regions.npy") == 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("denoise absent.tif", "absent.tif: No such file"),
        ("denoise map.tif -o map.tif --overwrite", "is an input"),
        ("denoise map.tif -o ./existing.tif --mask existing.tif --overwrite", "is an input"),
        ("denoise map.tif -o existing.tif", "--overwrite"),
        ("denoise map.tif -o out.jpg", "end the name in"),
        ("denoise map.tif -o absent/out.tif", "does not exist"),
        ("denoise map.tif --method median", "one of default"),
        ("denoise map.tif --passes 3", "no option 'passes'"),
        ("denoise map.tif --period 0", "positive"),
        ("denoise map.tif --period many", "--period"),
        ("denoise map.tif --colour", "--colour"),
        ("denoise existing.tif", "no table of numbers"),
        ("denoise truncated.tif", "cannot be read as TIFF"),
        ("denoise", "FILE"),
        ("unwrap map.tif -o out.png", "end the name in"),
        ("simulate --kind foggy", "kind must be"),
        ("simulate --count 0", "--count"),
        ("benchmark foggy", "must be one of"),
        ("train absent", "no recipe"),
        ("despeckle", "despeckle"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(arguments, message, capfd):
    Path("existing.tif").write_text("mine")
    Path("truncated.tif").write_bytes(Path("map.tif").read_bytes()[:100])
    expected_files = read_directory()
    assert main(arguments.split()) != 0
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert read_directory() == expected_files


@pytest.mark.parametrize("error_type", [ValueError, TypeError, KeyError])
def test_a_programming_error_keeps_its_traceback(error_type, monkeypatch):
    def raise_error(*arguments, **options):
        raise error_type("a bug")

    monkeypatch.setattr(unspeckle, "denoise", raise_error)
    with pytest.raises(error_type, match="a bug"):
        main(["denoise", "map.tif"])


def test_running_out_of_memory_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(unspeckle, "denoise", lambda *arguments, **options: np.empty(2**58))
    assert main(["denoise", "map.tif"]) == 1
    assert "not enough memory" in capsys.readouterr().err


def test_control_characters_do_not_reach_the_terminal(capsys):
    assert main(["unwrap", "é\x1b[2J\n\x9b.tif"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert r"é\x1b[2J\n\x9b.tif" in line


def test_only_verbose_shows_the_steps(capsys):
    assert main(["measure", "map.tif"]) == 0
    assert "info:" not in capsys.readouterr().err
    assert main(["--verbose", "measure", "map.tif", "--overwrite"]) == 0
    assert "unspeckle: info: de-noised" in capsys.readouterr().err


def test_the_help_imports_no_heavy_library():
    script = (
        "import sys; from unspeckle.cli.app import main; main(['--help']); "
        "assert not {'numpy', 'scipy', 'pydantic', 'xarray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_demo_denoises_and_never_replaces_an_image(capsys):
    assert main(["demo"]) == 0
    raw, wft, default = map(float, re.findall(r"([\d.]+) rad", capsys.readouterr().out))
    assert default < wft / 1.5 < raw / 10
    assert np.asarray(Image.open("unspeckle_demo.png")).std() > 30
    assert main(["demo"]) == 0
    assert Path("unspeckle_demo_2.png").exists()


def test_simulate_is_seeded_and_comes_with_its_truth():
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        options = f"--count 2 --rows 64 --columns 80 --kind holography --seed {seed}"
        assert main(["simulate", "-o", name, *options.split()]) == 0
    a, b, c = (unspeckle.read_phase(f"{name}/001_noisy.tif") for name in "abc")
    assert a.shape == (64, 80)
    assert phase_error(a, b) == 0 < phase_error(a, c)
    scored = unspeckle.read_mask("a/001_scored.tif")
    assert 0.1 < phase_error(a, tifffile.imread("a/001_truth.tif"), mask=scored) < 1.3


def test_benchmark_reports_error_and_speed(capsys):
    options = "--scenes 1 --size 128 --timed-size 64 --direct"
    assert main(["benchmark", "holography", *options.split()]) == 0
    rows = [
        re.findall(r"[^| ][^|]*?(?= *\|)", line) for line in capsys.readouterr().out.splitlines()
    ]
    table = {row[0]: row[1:] for row in rows if row}
    errors = dict(zip(table["suite"], map(float, table["holography"]), strict=True))
    assert errors["default"] < errors["SCAF tuned"] <= errors["SCAF"] < errors["raw"]
    assert errors["WFT2F tuned"] <= errors["WFT2F"]
    assert {"default", "WFT2F", "SCAF", "WFT2F direct"} < set(table)
