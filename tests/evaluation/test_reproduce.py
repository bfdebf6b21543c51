"""The papers' experiments in quick mode. These require the extra [train]."""

import csv

import numpy as np
import pytest

pytest.importorskip("torch")

from unspeckle.cli.app import main
from unspeckle.visualization import experiments

TABLES = {
    "sdcnn": {"mismatch", "comparison-sigma", "comparison-grain"},
    "dncnn": {"iterations", "ranking", "against-snr", "larger-grains", "other-families", "noise"},
}


@pytest.mark.parametrize("paper", TABLES)
def test_interrupted_run_resumes_and_writes_every_file(paper, tmp_path, monkeypatch, noisy, capsys):
    directory = tmp_path / "output"
    real_path = tmp_path / "real.npy"
    np.save(real_path, noisy[:48, :60])
    arguments = ["reproduce", paper, "--quick", "--without-bm3d"]
    arguments += ["-o", str(directory), "--real", str(real_path)]

    def raise_disk_full(*_arguments, **_options):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(experiments, "_write_section", raise_disk_full)
        assert main(arguments) == 1
    write_times = {path: path.stat().st_mtime_ns for path in (directory / "cache").iterdir()}
    assert sum(path.suffix == ".onnx" for path in write_times) == 3
    assert main(arguments) == 0
    assert write_times == {path: path.stat().st_mtime_ns for path in write_times}

    report = (directory / "report.md").read_text("utf-8")
    for name in TABLES[paper] | {"run-times", "real-residues"}:
        assert f"## {name}" in report
        assert list(csv.DictReader((directory / f"{name}.csv").read_text("utf-8-sig").splitlines()))
    assert "nan" not in report.split()
    assert all(f"({path.name})" in report for path in directory.glob("*.png"))
    assert {"loss-curves.png", "real-1.png"} < {path.name for path in directory.iterdir()}

    arguments.remove("--quick")
    assert main(arguments) == 1
    assert "another paper, mode or release" in capsys.readouterr().err


def test_directory_with_other_files_is_not_modified(tmp_path, capsys):
    (tmp_path / "report.md").write_text("user data")
    assert main(["reproduce", "dncnn", "--without-bm3d", "-o", str(tmp_path)]) == 1
    assert "contains other files" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]
