"""HDF5, and the formats built on it: netCDF-4 and MATLAB v7.3."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unspeckle.io.arrays import (
    NUMERIC_KINDS,
    Index,
    StoredArray,
    VariableSummary,
    build_array_decoder,
    build_coordinate,
    choose_variable,
    convert_to_text,
)
from unspeckle.io.labelled import Coordinate
from unspeckle.io.output import open_hdf5_output
from unspeckle.io.registry import Detection, Format, Reader, Writer
from unspeckle.io.stack import Decoder, Frame, Pixels, ReadRequest, check_fits_in_memory

if TYPE_CHECKING:
    import h5py
    import xarray

SUFFIXES = (".nc", ".h5", ".hdf5")
MATLAB_NUMERIC_CLASSES = {"double": "float64", "single": "float32", "logical": "bool"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MIN_USER_BLOCK_SIZE = 512


def is_hdf5(path: Path, header: bytes) -> bool:
    """Whether the file at `path`, which starts with `header`, is HDF5.

    The signature is at offset 0, or behind a user block of 512, 1024, 2048, ... bytes.
    """
    if not header or header.startswith(_SIGNATURE):
        return bool(header)
    offset = _MIN_USER_BLOCK_SIZE
    with path.open("rb") as file:
        while True:
            file.seek(offset)
            content = file.read(len(_SIGNATURE))
            if content in (_SIGNATURE, b""):
                return bool(content)
            offset *= 2


def _open_hdf5(request: ReadRequest) -> Decoder:
    import h5py

    with request.path.open("rb") as raw_file:
        is_matlab = raw_file.read(6) == b"MATLAB"
    with ExitStack() as cleanup:
        file = cleanup.enter_context(h5py.File(request.path))
        datasets = _find_datasets(file)
        variables = {name: _summarize(x, is_matlab=is_matlab) for name, x in datasets.items()}
        name = choose_variable(variables, request)
        if is_matlab:
            decoder = _build_matlab_decoder(name, datasets[name])
        else:
            decoder = build_array_decoder(_describe_dataset(name, datasets[name][0]))
        return replace(decoder, close=cleanup.pop_all().close)


def _find_datasets(file: h5py.File) -> dict[str, list[h5py.Dataset]]:
    """Return each numeric dataset as a list of one, and a MATLAB cell array of maps as several."""
    import h5py

    datasets = {}

    def visit_item(name: str, item: h5py.HLObject) -> None:
        if not isinstance(item, h5py.Dataset) or not item.shape or name.startswith("#"):
            return
        if _is_numeric(item):
            datasets[name] = [item]
        elif h5py.check_ref_dtype(item.dtype) is h5py.Reference and "#refs#" in file:
            cells = [file[reference] for reference in item[()].ravel()]
            numeric = {
                f"{name}/{number}": cell
                for number, cell in enumerate(cells, 1)
                if isinstance(cell, h5py.Dataset) and _is_numeric(cell)
            }
            shapes = {cell.shape for cell in numeric.values()}
            if len(numeric) == len(cells) and len(shapes) == 1 and cells[0].ndim == 2:
                datasets[name] = cells
            else:
                datasets.update({key: [cell] for key, cell in numeric.items()})

    file.visititems(visit_item)
    return datasets


def _get_matlab_class(dataset: h5py.Dataset) -> str:
    return convert_to_text(dataset.attrs.get("MATLAB_class", "double"))


def _is_numeric(dataset: h5py.Dataset) -> bool:
    holds_numbers = dataset.dtype.kind in NUMERIC_KINDS or dataset.dtype.names == ("real", "imag")
    return holds_numbers and _get_matlab_class(dataset) in MATLAB_NUMERIC_CLASSES


def _summarize(datasets: list[h5py.Dataset], *, is_matlab: bool) -> VariableSummary:
    first = datasets[0]
    shape = first.shape if len(datasets) == 1 else (len(datasets), *first.shape)
    is_boolean = first.dtype.kind == "b" or _get_matlab_class(first) == "logical"
    is_in_collection = first.name.startswith("/#refs#/")
    return VariableSummary(shape[::-1] if is_matlab else shape, is_boolean, is_in_collection)


def _read_values(dataset: h5py.Dataset, index: Index) -> Pixels:
    if dataset.chunks:
        check_fits_in_memory(dataset.chunks)
    values = dataset[index]
    return np.asarray(values["real"] + 1j * values["imag"] if values.dtype.names else values)


def _describe_dataset(name: str, dataset: h5py.Dataset) -> StoredArray:
    dimensions = []
    scales = {}
    for axis, dimension in enumerate(dataset.dims):
        scale = dimension[0] if len(dimension) else None
        scale_name = "" if scale is None else scale.name.rsplit("/")[-1]
        dimensions.append(dimension.label or scale_name or f"axis_{axis}")
        if scale is not None and scale.shape == (dataset.shape[axis],):
            scales[dimensions[-1]] = scale

    def read_coordinate(dimension: str) -> Coordinate | None:
        if dimension not in scales:
            return None
        check_fits_in_memory(scales[dimension].shape)
        return build_coordinate(scales[dimension][()], dict(scales[dimension].attrs))

    attributes = dict(dataset.attrs)
    # Elements that were never written hold this value. HDF5's default, zero, is valid data.
    if dataset.dtype.kind == "f" and dataset.fillvalue:
        attributes.setdefault("_FillValue", dataset.fillvalue)
    return StoredArray(
        dataset.shape,
        lambda index: _read_values(dataset, index),
        name,
        attributes,
        dimensions,
        read_coordinate,
        dataset.chunks,
    )


def _build_matlab_decoder(name: str, datasets: list[h5py.Dataset]) -> Decoder:
    """MATLAB stores the axes in reverse order."""
    first = datasets[0]
    array = StoredArray(
        first.shape[::-1],
        lambda index: _read_values(first, index[::-1]).T,
        name,
        chunks=first.chunks and first.chunks[::-1],
        frames_last=True,
    )
    decoder = build_array_decoder(array)
    decoder = replace(decoder, metadata=replace(decoder.metadata, format="MATLAB v7.3"))
    if len(datasets) == 1:
        return decoder
    return replace(
        decoder,
        frame_count=len(datasets),
        decode_frame=lambda index: Frame(_read_values(datasets[index], ()).T),
    )


def _write_netcdf(path: Path, result: xarray.Dataset) -> None:
    from xarray.backends import H5NetCDFStore
    from xarray.backends.locks import HDF5_LOCK

    result = result.drop_encoding()
    with open_hdf5_output(path) as file:
        if any(variable.chunks for variable in result.variables.values()):
            result.to_netcdf(file, engine="h5netcdf")
            return
        # `to_netcdf` would import Dask and its distributed scheduler only to choose a lock.
        with closing(H5NetCDFStore.open(file, mode="w", lock=HDF5_LOCK)) as store:
            result.dump_to_store(store)


FORMAT = Format(
    "HDF5",
    Reader(is_hdf5, _open_hdf5, SUFFIXES, Detection.STRUCTURE, has_variables=True),
    result_writer=Writer(_write_netcdf, SUFFIXES, "dataset"),
)
