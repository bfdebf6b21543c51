"""Zarr arrays and groups, of versions 2 and 3."""

import json
import posixpath
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unspeckle.core.exceptions import InputError
from unspeckle.io.arrays import (
    NUMERIC_KINDS,
    StoredArray,
    VariableSummary,
    build_array_decoder,
    build_coordinate,
    choose_variable,
)
from unspeckle.io.formats import is_zarr
from unspeckle.io.labelled import Coordinate
from unspeckle.io.registry import Format, Reader
from unspeckle.io.stack import Decoder, ReadRequest, check_fits_in_memory

if TYPE_CHECKING:
    from zarr.types import AnyArray

_MAX_GROUP_DEPTH = 4
_DIMENSIONS_KEY = "_ARRAY_DIMENSIONS"  # xarray's attribute for dimension names in version 2


def list_arrays(path: Path) -> dict[str, AnyArray]:
    """Return the arrays of the store at `path` by name. A bare array has the name "".

    Raises:
        InputError: If the store belongs to a run that has not finished.
    """
    import zarr

    if any(part.endswith(".unfinished") for part in path.resolve().parts):
        raise InputError("the store is an unfinished run; repeat its command to finish it")
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        return {"": root}
    # Consolidated metadata can disagree with the arrays' own, which is what decodes the chunks.
    members = zarr.open_group(path, mode="r", use_consolidated=False).members(_MAX_GROUP_DEPTH)
    return {name: member for name, member in members if isinstance(member, zarr.Array)}


def check_codecs(array: AnyArray) -> None:
    """Raise `InputError` if decoding `array` would unpickle data."""
    layout = {key: x for key, x in array.metadata.to_dict().items() if key != "attributes"}
    if "pickle" in json.dumps(layout, default=repr).lower():
        raise InputError("the store holds pickled data, which is never loaded")


def _open_zarr(request: ReadRequest) -> Decoder:
    arrays = {
        name: array
        for name, array in list_arrays(request.path).items()
        if array.dtype.kind in NUMERIC_KINDS
    }
    variables = {name: VariableSummary(x.shape, x.dtype.kind == "b") for name, x in arrays.items()}
    name = choose_variable(variables, request)
    array = arrays[name]
    _check_array(array)

    def read_coordinate(dimension: str) -> Coordinate | None:
        coordinate = arrays.get(posixpath.join(posixpath.dirname(name), dimension))
        if coordinate is None or coordinate.shape != (array.shape[dimensions.index(dimension)],):
            return None
        _check_array(coordinate)
        check_fits_in_memory(coordinate.shape)
        return build_coordinate(np.asarray(coordinate[:]), _read_attributes(coordinate))

    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_DIMENSIONS_KEY)
    dimensions = [str(item) for item in names] if isinstance(names, list | tuple) else []
    stored = StoredArray(
        array.shape,
        lambda index: np.asarray(array[index]),
        name or None,
        _read_attributes(array),
        dimensions,
        read_coordinate,
        array.chunks,
    )
    return build_array_decoder(stored)


def _check_array(array: AnyArray) -> None:
    check_fits_in_memory(array.chunks)
    check_codecs(array)


def _read_attributes(array: AnyArray) -> dict[str, object]:
    """Return the attributes of `array`, with its fill value in the form of the CF conventions."""
    attributes: dict[str, object] = dict(array.attrs)
    encoded = attributes.get("_FillValue")
    if isinstance(encoded, str) and encoded.endswith("=") and array.dtype.kind == "f":
        from xarray.backends.zarr import FillValueCoder

        attributes["_FillValue"] = FillValueCoder.decode(encoded, array.dtype)
    # Zarr's default fill value, zero, is valid data, unless xarray wrote it to mark missing data.
    if array.metadata.zarr_format == 2:
        marks_missing_data = bool(array.fill_value) or _DIMENSIONS_KEY in attributes
    else:
        marks_missing_data = bool(array.fill_value) and array.dtype.kind == "f"
    if marks_missing_data and array.fill_value is not None:
        attributes.setdefault("_FillValue", array.fill_value)
    return attributes


FORMAT = Format(
    "Zarr",
    Reader(
        lambda path, header: not header and is_zarr(path),
        _open_zarr,
        (".zarr",),
        has_variables=True,
        list_companion_files=lambda path: sorted(x for x in path.rglob("*") if x.is_file()),
    ),
)
