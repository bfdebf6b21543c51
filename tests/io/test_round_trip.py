"""Every reader returns what an independent writer stored, and every writer is read back."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
import pytest
import xarray
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.io import writers
from unspeckle import InputError, load_result, read_frames, read_phase, save_result, write_phase
from unspeckle.core.phase import wrap_phase
from unspeckle.io.formats import can_read, open_stack
from unspeckle.io.registry import get_array_writers, list_output_suffixes, list_readers
from unspeckle.io.results import is_result_file
from unspeckle.io.stack import Metadata
from unspeckle.io.writing import EXACT_FORMATS, GREY_FORMATS, write_array

ALL_TYPES = ["u1", "u2", "f4"]
STACK_WRITERS = [
    ("MATLAB", writers.write_matlab_5, ALL_TYPES),
    ("MATLAB v7.3", writers.write_matlab_73, ALL_TYPES),
    ("HDF5", writers.write_hdf5, ALL_TYPES),
    ("netCDF-3", writers.write_netcdf_3, ALL_TYPES),
    ("NumPy .npz", writers.write_npz, ALL_TYPES),
    ("NumPy .npy", writers.write_npy, ALL_TYPES),
    ("Zarr", writers.write_zarr_group, ALL_TYPES),
    ("Zarr", writers.write_zarr_2, ALL_TYPES),
    ("TIFF", writers.write_tiff, ALL_TYPES),
    ("TIFF", partial(writers.write_tiff, bigtiff=True, byteorder=">"), ALL_TYPES),
    ("TIFF", partial(writers.write_tiff, compression="zlib"), ALL_TYPES),
    ("TIFF", partial(writers.write_tiff, compression="zlib", metadata=None), ALL_TYPES),
    ("TIFF", partial(writers.write_tiff, imagej=True, truncate=True), ALL_TYPES),
    ("TIFF", partial(writers.write_tiff, ome=True), ALL_TYPES),
    ("TIFF", writers.write_tiff_by_page, ALL_TYPES),
    ("PGM or PPM", writers.write_pgm, ["u1", "u2"]),
    ("DICONDE", writers.write_dicom, ["u1", "u2", "i2"]),
    ("video", writers.write_video, ["u1", "u2"]),
    ("video", partial(writers.write_video, container="avi", codec="rawvideo"), ["u1"]),
    ("video", partial(writers.write_video, container="mp4", codec="png"), ["u1"]),
    ("Phantom .cine", writers.write_cine, ["u1", "u2"]),
]
SEEDS = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize(("format_name", "write", "dtypes"), STACK_WRITERS)
@settings(max_examples=8)
@given(seed=SEEDS)
def test_stack_reads_back_under_any_name(tmp_path_factory, format_name, write, dtypes, seed):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 7), *rng.integers(5, 13, 2))
    dtype = np.dtype(rng.choice(dtypes))
    frames = rng.uniform(0, 255 if dtype.itemsize == 1 else 4095, shape).astype(dtype)
    path = tmp_path_factory.mktemp("stack") / "测量 1.PNG"
    write(path, values=frames if len(frames) > 1 else frames[0])
    assert can_read(path)
    np.testing.assert_array_equal(read_frames(path), frames, strict=True)
    with open_stack(path) as stack:
        assert stack.metadata.format == format_name
        for index in rng.permutation(len(frames)).tolist():
            np.testing.assert_array_equal(stack.read_frame(index).values, frames[index])


@pytest.mark.parametrize("write", [write for name, write, _ in STACK_WRITERS if name != "Zarr"])
@pytest.mark.parametrize("fraction", [0.02, 0.3, 0.6])
def test_truncated_stack_is_not_read_as_a_shorter_one(write, fraction):
    write("stack", values=writers.make_frames(6, shape=(20, 24)))
    os.truncate("stack", int(Path("stack").stat().st_size * fraction))
    with pytest.raises(InputError, match="stack"):
        read_frames("stack")


@pytest.mark.parametrize(("suffix", "tolerance"), [("png", 0), ("bmp", 0), ("pgm", 0), ("jpg", 2)])
@settings(max_examples=8)
@given(seed=SEEDS)
def test_image_reads_back(tmp_path_factory, suffix, tolerance, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(256, size=rng.integers(1, 30, 2), dtype=np.uint8)
    path = tmp_path_factory.mktemp("image") / f"frame.{suffix}"
    Image.fromarray(pixels).save(path, quality=100)
    np.testing.assert_allclose(read_frames(path)[0].astype(int), pixels, atol=tolerance)


@settings(max_examples=8)
@given(seed=SEEDS, bits=st.sampled_from([8, 12, 16]), suffix=st.sampled_from([".cih", ".cihx"]))
def test_photron_recording_reads_back(tmp_path_factory, seed, bits, suffix):
    rng = np.random.default_rng(seed)
    frames = rng.integers(2**bits, size=(rng.integers(1, 5), *2 * rng.integers(1, 6, 2)))
    directory = tmp_path_factory.mktemp("photron")
    writers.write_photron(str(directory / "shot"), frames, bits, suffix)
    for path in (directory / f"shot{suffix}", directory / "shot.mraw", directory):
        np.testing.assert_array_equal(read_frames(path), frames)


def test_every_reader_has_a_round_trip_test():
    tested = {name for name, _, _ in STACK_WRITERS} | {
        "PNG",
        "BMP",
        "JPEG",
        "Photron",
        "CSV or text",
    }
    assert {name for name, _ in list_readers()} <= tested


@pytest.mark.parametrize("suffix", [*EXACT_FORMATS, *GREY_FORMATS, ".TIF"])
@settings(max_examples=12)
@given(seed=SEEDS, amplitude=st.floats(0, 3.14))
def test_phase_reads_back(tmp_path_factory, suffix, seed, amplitude):
    y, x = np.indices(np.random.default_rng(seed).integers(2, 60, 2))
    phase = amplitude * np.sin(x / 3) * np.cos(y / 5)
    # Without a unit, a map that spans exactly ±1 is refused as possible cosine fringes.
    assume(abs(phase.max() - 1) > 0.01)
    path = tmp_path_factory.mktemp("phase") / f"map{suffix}"
    if suffix == ".bmp":
        write_phase(path, phase)
        assert abs(wrap_phase(read_phase(path, period=256) - phase)).max() < 1.001 * np.pi / 256
    else:
        phase[0, 0] = np.nan
        write_phase(path, phase)
        np.testing.assert_allclose(read_phase(path), phase, atol=1e-4)


@pytest.mark.parametrize("suffix", EXACT_FORMATS)
@settings(max_examples=6)
@given(seed=SEEDS, dtype=st.sampled_from(["f4", "f8", "i4"]))
def test_lazy_stack_reads_back(tmp_path_factory, suffix, seed, dtype):
    rng = np.random.default_rng(seed)
    frames = rng.normal(0, 50, (rng.integers(1, 8), *rng.integers(5, 12, 2))).astype(dtype)
    path = tmp_path_factory.mktemp("lazy") / f"stack{suffix}"
    metadata = Metadata(units="m", pixel_size=(2e-4, 1e-4), frame_rate=500.0)
    write_array(path, dask.array.from_array(frames, (3, 4, -1)), overwrite=False, metadata=metadata)
    np.testing.assert_array_equal(read_frames(path), frames, strict=True)
    if suffix != ".npy":
        stored = writers.read_metadata(path)
        assert (stored.units, stored.frame_rate) == ("m", 500)
        assert stored.pixel_size == pytest.approx((2e-4, 1e-4))


@pytest.mark.parametrize(
    "suffix", sorted({*list_output_suffixes("dataset"), *get_array_writers()} - set(GREY_FORMATS))
)
@settings(max_examples=5)
@given(seed=SEEDS)
def test_result_reads_back(tmp_path_factory, suffix, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 1e-7, rng.integers(5, 20, 2)).astype(np.float32)
    values[rng.random(values.shape) < 0.1] = np.nan
    values[0] = values[:, -1] = np.nan
    axes = {
        name: (name, np.arange(length) * 2.5e-4, {"units": "m"})
        for name, length in zip("yx", values.shape, strict=True)
    }
    variables = {"displacement": (("y", "x"), values, {"units": "m"})}
    result = xarray.Dataset(variables, axes, {"unspeckle_format": 1})
    path = tmp_path_factory.mktemp("result") / f"result{suffix}"
    save_result(path, result)
    np.testing.assert_array_equal(read_frames(path)[0].astype(np.float32), values)
    assert is_result_file(path) == (suffix in (".nc", ".h5", ".hdf5"))
    if is_result_file(path):
        xarray.testing.assert_identical(load_result(path), result)
    if suffix not in (".npy", ".csv"):
        assert writers.read_metadata(path).pixel_size == pytest.approx((2.5e-4, 2.5e-4))
        with pytest.raises(ValueError, match="is in m, so it is not phase"):
            read_phase(path)


def test_reading_npy_imports_no_other_format_library():
    np.save("map.npy", np.zeros((8, 8)))
    program = "import sys, unspeckle; unspeckle.read_phase('map.npy'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    libraries = "av h5py imagecodecs pandas PIL pint pydicom scipy tifffile xarray zarr"
    assert not set(libraries.split()) & set(modules)


def test_can_read_declines_other_files():
    Path("notes.txt").write_text("no numbers here\n12 May\n")
    Path("program.bin").write_bytes(bytes(range(256)))
    Path("alone.cih").write_text("Total Frame : 1")
    Path("map.txt").write_text("Title\n1 2 3\n4 5 6\n")
    assert can_read(Path("map.txt"))
    for name in ("notes.txt", "program.bin", "alone.cih", "absent.tif", "."):
        assert not can_read(Path(name))


def test_both_ends_of_the_range_keep_their_sign(tmp_path):
    phase = np.linspace(-np.pi, np.pi, 64, dtype=np.float32).reshape(8, 8)
    np.save(tmp_path / "map.npy", phase)
    np.testing.assert_array_equal(read_phase(tmp_path / "map.npy"), phase)
