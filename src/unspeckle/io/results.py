"""Saving and loading results."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from unspeckle.core.dimensions import order_dimensions
from unspeckle.core.exceptions import InputError, PathNotFoundError, UnspeckleError
from unspeckle.io.formats import hdf5, is_zarr, zarr_store
from unspeckle.io.labelled import read_array_metadata
from unspeckle.io.output import write_atomically
from unspeckle.io.registry import get_result_writers, list_output_suffixes
from unspeckle.io.stack import translate_decoding_errors
from unspeckle.io.variables import FORMAT_VERSION, select_variable
from unspeckle.io.writing import EXACT_FORMATS, check_format, write_array

if TYPE_CHECKING:
    from xarray import Dataset

DATASET_FORMATS = list_output_suffixes("dataset")
UFF_FORMATS = list_output_suffixes("modal")
_MAP_FORMATS = EXACT_FORMATS + list_output_suffixes("text")
RESULT_FORMATS = DATASET_FORMATS + _MAP_FORMATS
_VERSION_ATTRIBUTE = "unspeckle_format"


def save_result(
    path: str | os.PathLike[str],
    result: Dataset,
    *,
    variable: str | None = None,
    overwrite: bool = False,
) -> None:
    """Save a result. An interrupted write leaves no partial file.

    Args:
        path: The file. .nc and .h5 are netCDF-4 with every variable, and .mat has the same content
            for MATLAB. .tif, .npy and .csv hold one map. A result of `vibration` can also be saved
            as .uff or .unv.
        result: A dataset from `measure`, `vibration` or `load_result`.
        variable: The map for a format that holds one. Default: the first that the result has of
            "displacement", "slope" and "unwrapped".
        overwrite: Whether to replace an existing file.
    """
    path = Path(path)
    check_format(path, RESULT_FORMATS + UFF_FORMATS)
    suffix = path.suffix.lower()
    if "time" in result.dims and suffix not in hdf5.SUFFIXES:
        raise InputError(f"{suffix} holds one state; choose it with --state, or isel(time=...)")
    if suffix in _MAP_FORMATS:
        array = result[select_variable(result, variable)]
        if array.ndim < 2:
            raise InputError(f"{array.name} is not a map; save it as {', '.join(DATASET_FORMATS)}")
        metadata = read_array_metadata(array)
        write_array(path, order_dimensions(array).data, overwrite=overwrite, metadata=metadata)
        return
    if variable:
        raise InputError(f"{suffix} holds every map; for one, use {', '.join(_MAP_FORMATS)}")
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        get_result_writers()[suffix].write(temporary_path, result)


def load_result(path: str | os.PathLike[str]) -> Dataset:
    """Load a saved result.

    Args:
        path: A .nc or .h5 file, which is read into memory, or a .zarr series, which is read lazily.
    """
    import xarray

    path = Path(path)
    if not path.exists():
        raise PathNotFoundError(f"{path}: No such file or directory")
    with translate_decoding_errors(str(path), "a result"):
        if is_zarr(path):
            for array in zarr_store.list_arrays(path).values():
                zarr_store.check_codecs(array)
        version = _read_format_version(path)
        if version is None:
            raise InputError("it is not a result of `unspeckle measure`")
        if version > FORMAT_VERSION:
            raise InputError(f"the result has the newer format {version}; upgrade unspeckle")
        if is_zarr(path):
            result: Dataset = xarray.open_zarr(path, consolidated=False)
            return result
        return xarray.load_dataset(path, engine="h5netcdf", phony_dims="access")


def is_result_file(path: Path) -> bool:
    """Whether `path` is a file or a store for `load_result`. Only its attributes are read."""
    try:
        return _read_format_version(path) is not None
    except UnspeckleError, OSError, ValueError:
        return False


def _read_format_version(path: Path) -> int | None:
    if is_zarr(path):
        import zarr

        version = zarr.open(path, mode="r").attrs.get(_VERSION_ATTRIBUTE)
        return version if isinstance(version, int) else None
    with path.open("rb") as raw_file:
        if not hdf5.is_hdf5(path, raw_file.read(8)):
            return None
    import h5py

    with h5py.File(path) as file:
        stored = file.attrs.get(_VERSION_ATTRIBUTE)
    return None if stored is None else int(stored.item())
