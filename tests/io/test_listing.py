"""The files of directories, patterns and lists."""

from pathlib import Path

import numpy as np
import pytest

from unspeckle import AmbiguousInputError, read_frames
from unspeckle.io.frames import list_frame_files, list_sequence_files


def create_files(names):
    for name in names:
        Path(name).touch()


def list_names(paths):
    return [path.name for path in paths]


@pytest.mark.parametrize("source", [".", "*.tif"])
@pytest.mark.parametrize("template", ["f{:03}.tif", "run2_{}_v1.tif"])
@pytest.mark.parametrize("stride", [1, 10])
@pytest.mark.parametrize("gap", [range(0), range(4, 5), range(5, 25)])
def test_gaps_keep_their_positions(source, template, stride, gap, caplog):
    names = [template.format(stride * number) for number in range(30)]
    create_files(name for number, name in enumerate(names) if number not in gap)
    create_files(["reference.tif", "mask.tif"])
    assert list_names(list_sequence_files(source, exclude=Path("mask.tif"))) == names
    assert "reference.tif" in caplog.text
    assert "mask.tif" not in caplog.text


def test_a_gap_in_nested_counters_is_found():
    names = [f"state{state}_step{step}.png" for state in range(3) for step in range(4)]
    create_files(names[:6] + names[7:])
    assert list_names(list_sequence_files(".")) == names


def test_a_gap_in_a_counter_beside_a_timestamp_is_found():
    create_files(f"f{number}_{1000 + 33 * number + number % 2}.png" for number in (0, 1, 2, 4, 5))
    assert [path.exists() for path in list_sequence_files(".")] == [1, 1, 1, 0, 1, 1]


@pytest.mark.parametrize(
    "names",
    [
        ["load_0.tif", "load_5.tif", "load_12.tif", "load_50.tif"],
        ["t120058.tif", "t120059.tif", "t120100.tif", "t120101.tif"],
        ["image.tif", "image (2).tif", "image (3).tif", "image (4).tif"],
        ["t0.0.tif", "t0.5.tif", "t1.0.tif", "t1.5.tif", "t2.0.tif"],
        ["a.tif", "b.tif", "c1.tif", "c2.tif", "c3.tif"],
    ],
)
def test_other_names_have_no_gaps(names):
    create_files(names)
    assert list_names(list_sequence_files(".")) == names


def test_an_implausibly_long_gap_is_refused():
    create_files(["f1.tif", "f2.tif", "f3.tif", "f20240501.tif"])
    with pytest.raises(AmbiguousInputError, match="list them explicitly"):
        list_sequence_files(".")


def test_only_a_directory_of_frames_fails_on_a_missing_number(caplog):
    names = ["f1.npy", "f2.npy", "f4.npy"]
    for name in names:
        np.save(name, np.eye(6))
    assert list_names(list_frame_files(".")) == names
    assert len(read_frames(names)) == 3
    assert "skip f3.npy" in caplog.text
    with pytest.raises(FileNotFoundError, match=r"f3\.npy"):
        read_frames(".")


def test_an_image_does_not_hide_tables_and_skipped_files_are_named(caplog):
    tables = [f"part{number}.csv" for number in range(3)]
    for name in (*tables, "sound.csv"):
        np.savetxt(name, np.eye(20), delimiter=",")
    np.savetxt("load.csv", np.ones((20, 2)), delimiter=",")
    create_files(["sound.png", "notes.txt", "preview.jpg"])
    assert list_names(list_frame_files(".")) == [*tables, "sound.png"]
    assert "load.csv, notes.txt, preview.jpg, sound.csv" in caplog.text
    assert list_names(list_sequence_files(".")) == tables


def test_frames_of_different_shapes_are_named():
    np.save("f1.npy", np.eye(6))
    np.save("f2.npy", np.eye(7))
    with pytest.raises(ValueError, match=r"f1\.npy is \(6, 6\).*f2\.npy is \(7, 7\)"):
        read_frames(".")
