"""Files of named arrays: variables, MATLAB's types, fill values, labels and chunks."""

import struct
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pytest
import xarray
import zarr
from scipy.io import savemat

from tests.io import writers
from unspeckle import read_frames, read_mask, read_phase, unwrap
from unspeckle.core.dimensions import order_dimensions
from unspeckle.core.phase import wrap_phase
from unspeckle.io import arrays
from unspeckle.io.formats import open_stack
from unspeckle.io.labelled import read_array_metadata

CONTAINER_WRITERS = [
    writers.write_matlab_5,
    writers.write_matlab_73,
    writers.write_hdf5,
    writers.write_npz,
    writers.write_zarr_group,
]
DATASET_WRITERS = {
    "netcdf4": lambda dataset, **options: dataset.to_netcdf("data", engine="h5netcdf", **options),
    "netcdf3": lambda dataset, **options: dataset.to_netcdf("data", engine="scipy", **options),
    "zarr2": lambda dataset, **options: dataset.to_zarr("data", zarr_format=2, **options),
    "zarr3": lambda dataset, **options: dataset.to_zarr("data", consolidated=False, **options),
}


@pytest.fixture
def phase(fringes):
    return wrap_phase(fringes).astype(np.float32)


@pytest.mark.parametrize("write", CONTAINER_WRITERS)
def test_the_only_plausible_array_is_selected(write, phase):
    valid = phase > 0
    write("one", result=np.exp(1j * phase), valid=valid, x=np.arange(160.0)[None], scale=np.eye(2))
    np.testing.assert_allclose(read_phase("one"), phase, atol=1e-6)
    np.testing.assert_array_equal(read_mask("one"), valid)


@pytest.mark.parametrize("write", CONTAINER_WRITERS)
def test_several_plausible_arrays_require_a_variable(write, phase):
    write("two", first=phase, second=-phase)
    with pytest.raises(ValueError, match=r"first \(120, 160\).*--variable"):
        read_phase("two")
    name = "entry/second" if write is writers.write_hdf5 else "second"
    np.testing.assert_allclose(read_phase("two", variable=name), -phase, atol=1e-6)
    np.testing.assert_allclose(read_phase(f"two:{name}"), -phase, atol=1e-6)
    with pytest.raises(ValueError, match="no array 'third'"):
        read_phase("two", variable="third")


def test_matlab_struct_members_keep_their_classes(phase):
    data = {"field": np.exp(1j * phase), "roi": phase > 0}
    savemat("map.mat", {"scan": {"name": "plate", "data": data, "size": 3}})
    np.testing.assert_allclose(read_phase("map.mat"), phase, atol=1e-6)
    np.testing.assert_array_equal(read_mask("map.mat"), phase > 0)


def test_matlab_version_4(phase):
    savemat("map.mat", {"phase": phase, "title": "plate"}, format="4")
    np.testing.assert_allclose(read_phase("map.mat"), phase, atol=1e-6)


def test_a_matlab_double_that_is_stored_as_bytes_is_radians():
    savemat("map.mat", {"phase": np.ones((9, 12), np.uint8)})
    content = bytearray(Path("map.mat").read_bytes())
    content[144] = 6  # mxDOUBLE_CLASS
    Path("map.mat").write_bytes(content)
    assert (read_phase("map.mat") == 1).all()


def test_a_matlab_string_variable_is_ignored(phase):
    def pack_element(type_code, payload):
        return struct.pack("<2I", type_code, len(payload)) + payload + bytes(-len(payload) % 8)

    opaque_class = pack_element(6, struct.pack("<2I", 17, 0))
    names = b"".join(pack_element(1, text) for text in (b"label", b"MCOS", b"string"))
    savemat("map.mat", {"map": phase})
    content = Path("map.mat").read_bytes()
    string = pack_element(14, opaque_class + names + pack_element(14, b""))
    Path("map.mat").write_bytes(content[:128] + string + content[128:])
    np.testing.assert_allclose(read_phase("map.mat"), phase, atol=1e-6)


def test_matlab_cell_and_struct_arrays_are_stacks():
    frames = writers.make_frames(3, "f8")
    cells = np.empty(3, object)
    cells[:] = list(frames)
    records = np.array([(frame, "step") for frame in frames], [("image", object), ("note", object)])
    mixed = np.array(["title", frames[1]], object)
    savemat("frames.mat", {"cells": cells, "records": records, "mixed": mixed})
    np.testing.assert_array_equal(read_frames("frames.mat:cells"), frames)
    np.testing.assert_array_equal(read_frames("frames.mat:records/image"), frames)
    np.testing.assert_array_equal(read_frames("frames.mat:mixed/2"), frames[1:2])
    savemat("beside.mat", {"scan": {"cells": cells, "result": frames[2]}})
    np.testing.assert_array_equal(read_frames("beside.mat"), frames[2:])
    with h5py.File("frames73.mat", "w", userblock_size=512) as file:
        group = file.create_group("#refs#")
        references = [[group.create_dataset(str(i), data=x.T).ref] for i, x in enumerate(frames)]
        dataset = file.create_dataset("cells", data=references, dtype=h5py.ref_dtype)
        dataset.attrs["MATLAB_class"] = np.bytes_("cell")
    writers.write_matlab_header("frames73.mat", b"MATLAB 7.0 MAT-file, HDF5 schema 0.05")
    np.testing.assert_array_equal(read_frames("frames73.mat"), frames)


@pytest.mark.parametrize("container", DATASET_WRITERS)
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 1e-4, "_FillValue": -32768},
        {"dtype": "i2", "scale_factor": 1e-4, "add_offset": 0.1, "missing_value": 32767},
        {"_FillValue": -4.1},
        {"_FillValue": 0.0},
    ],
)
def test_fill_values_are_no_data(container, encoding, phase):
    phase[:20, :30] = np.nan
    dataset = xarray.Dataset({"phase": (("y", "x"), phase)})
    DATASET_WRITERS[container](dataset, encoding={"phase": encoding})
    np.testing.assert_allclose(read_phase("data"), phase, atol=1e-4)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_the_default_fill_value_of_zarr_is_data(zarr_format):
    zarr.create_array("data", data=np.eye(8), zarr_format=zarr_format)
    np.testing.assert_array_equal(read_phase("data"), np.eye(8))


def build_labelled_stack():
    coordinates = {
        "time": ("time", 2.0 * np.arange(4), {"units": "ms"}),
        "y": ("y", -0.2 * np.arange(6), {"units": "mm"}),
        "x": ("x", 100.0 * np.arange(8), {"units": "µm"}),
    }
    return xarray.DataArray(writers.make_frames(4, "f4"), coordinates, name="frames")


@pytest.mark.parametrize("container", DATASET_WRITERS)
@pytest.mark.parametrize("order", [("y", "x", "time"), ("x", "time", "y")])
def test_dimension_names_and_coordinates_are_read(container, order):
    stack = build_labelled_stack()
    DATASET_WRITERS[container](stack.transpose(*order).to_dataset())
    np.testing.assert_array_equal(read_frames("data"), stack)
    xarray.testing.assert_identical(order_dimensions(stack.transpose(*order)), stack)
    for metadata in (writers.read_metadata("data"), read_array_metadata(stack.transpose(*order))):
        assert metadata.frame_rate == 500
        assert metadata.pixel_size == pytest.approx((2e-4, 1e-4))
        np.testing.assert_allclose(metadata.time, [0, 0.002, 0.004, 0.006])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_functions_of_maps_follow_dimension_names_and_units(fringes, is_lazy):
    truth = np.stack([fringes, -fringes, 0.5 * fringes], axis=-1)
    degrees = xarray.DataArray(
        np.degrees(wrap_phase(truth)), dims=("y", "x", "time"), attrs={"units": "deg"}
    )
    result = unwrap(degrees.chunk(time=2) if is_lazy else degrees)
    assert (result.dims, result.units) == (degrees.dims, "rad")
    np.testing.assert_allclose(result - result[0, 0], truth - truth[0, 0], atol=1e-4)
    with pytest.raises(ValueError, match="is in nm"):
        unwrap(degrees.assign_attrs(units="nm"))


def test_uneven_dates_give_times_and_no_frame_rate():
    dates = np.datetime64("2024-05-01", "ns") + np.array([0, 1, 2, 5], "timedelta64[m]")
    stack = build_labelled_stack().assign_coords(time=dates)
    stack.to_netcdf("data.nc")
    for metadata in (writers.read_metadata("data.nc"), read_array_metadata(stack)):
        assert metadata.frame_rate is None
        np.testing.assert_allclose(metadata.time, [0, 60, 120, 300])


@pytest.mark.parametrize("container", ["hdf5", "zarr"])
@pytest.mark.parametrize("cache_bytes", [2**28, 100])
def test_each_chunk_is_decoded_once(monkeypatch, container, cache_bytes):
    frames = writers.make_frames(25, "f4", (9, 8))
    if container == "hdf5":
        with h5py.File("data", "w") as file:
            file.create_dataset("frames", data=frames, chunks=(10, 4, 4), compression="gzip")
    else:
        zarr.create_array("data", data=frames, chunks=(10, 4, 4))
    array_type = h5py.Dataset if container == "hdf5" else zarr.Array
    read_region = array_type.__getitem__
    regions = []

    def record_region(array, index):
        regions.append(index)
        return read_region(array, index)

    monkeypatch.setattr(array_type, "__getitem__", record_region)
    monkeypatch.setattr(arrays, "MAX_CACHE_BYTES", cache_bytes)
    np.testing.assert_array_equal(read_frames("data"), frames)
    assert sum(frames[region].size for region in regions) == frames.size
    assert {(region[0].start, region[0].stop) for region in regions} == {
        (0, 10),
        (10, 20),
        (20, 25),
    }


def test_an_open_npz_is_decompressed_once():
    frames = writers.make_frames()
    writers.write_npz("data", frames=frames)
    with open_stack(Path("data")) as stack:
        stack.read_frame(0)
        Path("data").unlink()
        np.testing.assert_array_equal(stack.read_frame(4).values, frames[4])


@pytest.mark.filterwarnings("ignore:The Pickle codec")
def test_nothing_is_unpickled():
    np.savez("objects.npz", phase=np.array([[{}] * 6] * 6))
    zarr.create_array(
        "objects.zarr", shape=(8, 8), dtype="f4", zarr_format=2, filters=[numcodecs.Pickle()]
    )
    for name, message in (("objects.npz", "no 2-D array of numbers"), ("objects.zarr", "pickle")):
        with pytest.raises(ValueError, match=message):
            read_phase(name)
