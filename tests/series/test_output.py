"""Locks, ownership checks and write failures of outputs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr

from unspeckle.core.exceptions import OutputExistsError
from unspeckle.io.output import (
    OutputLockedError,
    check_output,
    check_outputs,
    lock_output,
    write_atomically,
)


def write_text(path, text):
    with write_atomically(path, overwrite=True) as partial_path:
        partial_path.write_text(text)


def test_lock_refuses_a_second_writer_and_leaves_no_file(tmp_path):
    output = tmp_path / ("long" * 60 + ".tif")
    with lock_output(output), ThreadPoolExecutor() as executor:
        with pytest.raises(OutputLockedError, match="another run"):
            executor.submit(write_text, output, "second").result()
        write_text(output, "first")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


def test_dead_process_neither_blocks_nor_leaves_a_partial_file(tmp_path):
    script = (
        "import os, pathlib; from unspeckle.io.output import write_atomically\n"
        "with write_atomically(pathlib.Path('out.tif'), overwrite=False) as path:\n"
        "    path.write_text('partial'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    assert len(list(tmp_path.iterdir())) == 2
    write_text(tmp_path / "out.tif", "complete")
    assert [path.name for path in tmp_path.iterdir()] == ["out.tif"]


def test_file_that_appears_during_a_write_is_kept(tmp_path):
    output = tmp_path / "out.tif"
    with pytest.raises(OutputExistsError), write_atomically(output, overwrite=False) as partial:
        partial.write_text("result")
        output.write_text("foreign")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["foreign"]


@pytest.mark.parametrize("foreign_name", ["notes.txt", "phase/notes.txt", "raw/zarr.json"])
def test_overwrite_refuses_foreign_content_of_a_store(tmp_path, foreign_name):
    store = tmp_path / "out.zarr"
    group = zarr.open_group(store, mode="w")
    group["phase"] = np.ones((2, 2))
    with pytest.raises(OutputExistsError, match="did not write"):
        check_output(store, overwrite=True)
    group.attrs["unspeckle_format"] = 1
    check_output(store, overwrite=True)
    (store / foreign_name).parent.mkdir(exist_ok=True)
    (store / foreign_name).touch()
    with pytest.raises(OutputExistsError, match="did not write"):
        check_output(store, overwrite=True)
    with pytest.raises(OutputExistsError, match="contains an input"):
        check_output(store, overwrite=True, inputs=[store / foreign_name])


def test_checking_many_outputs_takes_a_linear_number_of_system_calls(tmp_path, monkeypatch):
    paths = [tmp_path / f"{index}.npy" for index in range(200)]
    for path in paths:
        path.touch()
    calls = []
    stat = Path.stat
    monkeypatch.setattr(Path, "stat", lambda path, **options: calls.append(path) or stat(path))
    check_outputs(paths[:100], overwrite=True, inputs=paths[100:])
    assert len(calls) < 5 * len(paths)
    with pytest.raises(OutputExistsError, match="is an input"):
        check_outputs(paths[:101], overwrite=True, inputs=paths[100:])


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_failed_hdf5_write_raises_and_does_not_crash(tmp_path):
    script = (
        "import pathlib, resource, sys, h5py, numpy\n"
        "from unspeckle.io.output import *\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
        "try:\n"
        "    with write_atomically(pathlib.Path('out.h5'), overwrite=False) as path:\n"
        "        with open_hdf5_output(path) as target, h5py.File(target, 'w') as file:\n"
        "            for name in 'abc': file[name] = numpy.ones(10_000)\n"
        "except OutputWriteError as error: sys.exit(str(error))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (1, "cannot write out.h5: File too large\n")
    assert not list(tmp_path.iterdir())
