import csv
import sys
from pathlib import Path

import numpy as np
import pytest

import unspeckle
from unspeckle.cli.app import main
from unspeckle.metrics import phase_error
from unspeckle.simulation.scenes import simulate_indexed_scene


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def read_scores(path="scores.csv"):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_simulated_scenes_and_their_files_have_equal_scores():
    for command in (
        "simulate --kind edges --count 2 --rows 80 --columns 80 --seed 4",
        "evaluate wft default --pairs samples -o files.csv",
        "evaluate wft --kind edges --scenes 2 --size 80 --seed 4 -o scores.csv",
    ):
        assert main(command.split()) == 0
    scene = simulate_indexed_scene((80, 80), "edges", 4, 1)
    denoised = unspeckle.denoise(scene.phase, method="wft")
    expected = phase_error(denoised, scene.truth, mask=scene.scored)
    assert [row["method"] for row in read_scores("files.csv")] == [
        "wft",
        "wft",
        "default",
        "default",
    ]
    for rows in (read_scores("files.csv"), read_scores()):
        assert float(rows[1]["phase_error"]) == pytest.approx(expected, rel=1e-4)


def test_function_in_working_directory_is_scored_and_formulas_are_escaped(fringes):
    Path("my_filter.py").write_text("def add_bias(phase):\n    phase += 0.25\n    return phase\n")
    unspeckle.write_phase("=1+1.png", np.angle(np.exp(1j * fringes)))
    np.save("truth.npy", fringes)
    command = "evaluate my_filter:add_bias --noisy =1+1.png --truth truth.npy -o scores.csv"
    assert main(command.split()) == 0
    (row,) = read_scores()
    assert row["map"] == "'=1+1.png"
    assert float(row["phase_error"]) == pytest.approx(0.25, rel=1e-3)
    assert float(row["method_error"]) == pytest.approx(0.25, rel=1e-3)


def test_method_cannot_modify_the_input_or_omit_pixels(scene, noisy):
    unspeckle.evaluate(lambda phase: np.negative(phase, out=phase), [(noisy, scene.truth)])
    np.testing.assert_array_equal(noisy, scene.phase)
    with pytest.raises(ValueError, match="no value for"):
        unspeckle.evaluate(lambda x: np.where(x > 3, np.nan, x), [(noisy, scene.truth)])
    with pytest.raises(ValueError, match="must return shape"):
        unspeckle.evaluate(lambda x: None, [(noisy, scene.truth)])


def test_method_does_not_receive_the_scoring_mask(scene):
    def assert_finite(phase):
        assert np.isfinite(phase).all()
        return phase

    (scores,) = unspeckle.evaluate(assert_finite, [(scene.phase, scene.truth, scene.truth > 0)])
    assert scores["method_error"] < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent:function", "cannot load the function"),
        ("math:pi", "not a function"),
        ("median", "must be one of"),
        ("--noisy a_noisy.npy", "both --noisy and --truth"),
        ("--pairs .", "no a_truth file"),
        ("--noisy a_noisy.npy --truth flipped.npy", "same unit, sign and zero"),
        ("--noisy a_noisy.npy --truth small.npy", "but small.npy is"),
        ("--noisy a_noisy.npy --truth flipped.npy --size 64", "only to simulated scenes"),
        ("--period 256", "only to files"),
        ("-o scores.txt", ".csv"),
    ],
)
def test_invalid_arguments_are_reported(arguments, message, scene, capsys):
    np.save("a_noisy.npy", scene.phase)
    np.save("flipped.npy", scene.truth + np.pi)
    np.save("small.npy", scene.truth[:50])
    assert main(["evaluate", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
