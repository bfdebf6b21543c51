"""Input past a limit is refused from its header."""

import os
import struct
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import zarr

from tests.io import writers
from unspeckle import InputError, read_frames

LENGTH = 10**5


def write_hdf5(shape):
    with h5py.File("data", "w") as file:
        file.create_dataset("phase", shape, "f4", chunks=(1, 64, 64))


def write_npz():
    with zipfile.ZipFile("data", "w") as archive, archive.open("phase.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (LENGTH, 1000, 1000)}
        np.lib.format.write_array_header_1_0(file, header)


def write_matlab():
    writers.write_matlab_5("data", phase=np.ones((7, 9)))
    content = Path("data").read_bytes()
    Path("data").write_bytes(
        content.replace(struct.pack("<2i", 7, 9), struct.pack("<2i", LENGTH, LENGTH))
    )


def write_photron():
    writers.write_photron("data", np.zeros((1, 6, 8), int), 8, ".cih")
    content = Path("data.cih").read_bytes()
    Path("data.cih").write_bytes(content.replace(b"Frame : 1", b"Frame : 9999999999"))


def write_csv():
    Path("data").write_text("1,2,3\n" * 100)
    os.truncate("data", 2**30)


@pytest.mark.parametrize(
    "write",
    [
        lambda: write_hdf5((1, LENGTH, LENGTH)),
        lambda: write_hdf5((10**9, 64, 64)),
        lambda: zarr.create_array("data", shape=(LENGTH, LENGTH), chunks=(64, 64), dtype="f4"),
        lambda: tifffile.imwrite("data", shape=(LENGTH, LENGTH), dtype="u1", bigtiff=True),
        lambda: Path("data").write_bytes(f"P5 {LENGTH} {LENGTH} 255\n".encode() + bytes(9)),
        lambda: writers.write_dicom("data", np.zeros((6, 8), "u1"), Rows=60000, Columns=60000),
        write_npz,
        write_matlab,
        write_photron,
        write_csv,
    ],
)
def test_an_oversized_file_is_refused_without_allocation(write):
    write()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit"):
            read_frames(min(Path().iterdir()))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**26
