"""MATLAB's MAT files of versions 4 to 7. Version 7.3 is HDF5."""

import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unspeckle.core.arrays import Shape
from unspeckle.io.arrays import (
    NUMERIC_KINDS,
    StoredArray,
    VariableSummary,
    build_array_decoder,
    choose_variable,
    convert_to_text,
)
from unspeckle.io.formats.hdf5 import MATLAB_NUMERIC_CLASSES, is_hdf5
from unspeckle.io.labelled import Coordinate
from unspeckle.io.registry import Detection, Format, Reader, Writer
from unspeckle.io.stack import Decoder, Pixels, ReadRequest, check_fits_in_memory

if TYPE_CHECKING:
    from xarray import Dataset

_VERSION_4_HEADER = "5i"  # type code, rows, columns, imaginary flag, length of the name


class _Member(NamedTuple):
    """A numeric array within a struct or a cell array."""

    values: Pixels
    is_in_collection: bool


def _is_mat_file(path: Path, header: bytes) -> bool:
    if header.startswith(b"MATLAB") and header[126:128] in (b"IM", b"MI"):
        return not is_hdf5(path, header)
    size = struct.calcsize(_VERSION_4_HEADER)
    for byte_order, machine_code in (("<", 0), (">", 1000)) if len(header) > size else ():
        code, rows, columns, imaginary, name_length = struct.unpack_from(
            byte_order + _VERSION_4_HEADER, header
        )
        name = header[size : size + name_length].rstrip(b"\0").decode("latin-1")
        is_plausible = min(rows, columns) >= 0 and imaginary in (0, 1) and name.isidentifier()
        if 0 <= code - machine_code <= 52 and is_plausible:
            return True
    return False


def _open_mat_file(request: ReadRequest) -> Decoder:
    path = request.path
    variables = {}
    classes = {}
    members: dict[str, _Member] = {}
    for name, shape, matlab_class in _list_variables(path):
        classes[name] = matlab_class
        if matlab_class in MATLAB_NUMERIC_CLASSES:
            variables[name] = VariableSummary(shape, matlab_class == "logical")
        elif matlab_class in ("struct", "cell"):
            members |= _load_members(path, name)
    for name, (values, is_in_collection) in members.items():
        variables[name] = VariableSummary(values.shape, values.dtype == bool, is_in_collection)
    name = choose_variable(variables, request)
    shape = variables[name].shape
    check_fits_in_memory(shape)

    @cache
    def load_array() -> Pixels:
        if name in members:
            return members[name].values
        # MATLAB stores whole numbers in the smallest type that holds them, whatever their class.
        values = _load_variable(path, name)
        if values.dtype.kind == "c":
            return values
        return values.astype(MATLAB_NUMERIC_CLASSES[classes[name]], copy=False)

    units = _load_units(path) if classes.get("units") == "struct" else {}

    def read_coordinate(dimension: str) -> Coordinate:
        return Coordinate(_load_variable(path, dimension).ravel(), units[dimension])

    has_coordinates = len(shape) == 2 and {"y", "x"} <= units.keys() & classes.keys()
    array = StoredArray(
        shape,
        lambda index: load_array()[index],
        name,
        attributes={"units": units[name]} if name in units else {},
        dimensions=("y", "x") if has_coordinates else (),
        read_coordinate=read_coordinate,
        frames_last=True,
    )
    return build_array_decoder(array, load_array.cache_clear)


def _list_variables(path: Path) -> list[tuple[str, Shape, str]]:
    """Return the name, shape and class of each variable, except objects such as `string`."""
    from scipy.io.matlab import varmats_from_mat, whosmat

    try:
        return list(whosmat(path, appendmat=False))
    except TypeError:  # SciPy fails on an object, which has no shape: list each variable alone
        with path.open("rb") as file:
            parts = varmats_from_mat(file)
    variables = []
    for _, part in parts:
        with suppress(TypeError):
            variables += whosmat(part)
    return [variable for variable in variables if not variable[0].startswith("__")]


def _load_variable(path: Path, name: str, *, restore_classes: bool = False) -> Pixels:
    from scipy.io import loadmat

    content = loadmat(path, appendmat=False, variable_names=[name], mat_dtype=restore_classes)
    return np.asarray(content[name])


def _load_members(path: Path, name: str) -> dict[str, _Member]:
    """Return the numeric arrays within the struct or cell array `name`, by their paths."""
    members = dict(_iterate_members(name, [_load_variable(path, name)]))
    if all(member.values.dtype.kind in "fc" for member in members.values()):
        return members
    # Only a second pass reveals the classes, and it discards imaginary parts.
    with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        restored = dict(_iterate_members(name, [_load_variable(path, name, restore_classes=True)]))
    return {key: x if x.values.dtype.kind == "c" else restored[key] for key, x in members.items()}


def _iterate_members(
    name: str, items: Sequence[object], is_in_collection: bool = False
) -> Iterator[tuple[str, _Member]]:
    """Yield the numeric arrays in `items`: the cells of one array, or one field of its structs.

    Maps of one shape form a stack. Other items are named by their index, counted from 1.
    """
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    if len(items) > 1:
        is_numeric = all(array.dtype.kind in NUMERIC_KINDS and array.ndim == 2 for array in arrays)
        if len(arrays) == len(items) and is_numeric and len({x.shape for x in arrays}) == 1:
            yield name, _Member(np.moveaxis(np.stack(arrays), 0, -1), is_in_collection=True)
        else:
            for number, item in enumerate(items, 1):
                yield from _iterate_members(f"{name}/{number}", [item], is_in_collection=True)
    elif arrays and arrays[0].dtype.kind in NUMERIC_KINDS:
        yield name, _Member(arrays[0], is_in_collection)
    elif arrays and arrays[0].dtype.names:
        for key in arrays[0].dtype.names:
            fields = list(arrays[0][key].ravel("F"))
            yield from _iterate_members(f"{name}/{key}", fields, is_in_collection)
    elif arrays and arrays[0].dtype.kind == "O":
        yield from _iterate_members(name, list(arrays[0].ravel("F")), is_in_collection=True)


def _load_units(path: Path) -> dict[str, str]:
    """Return the struct `units`, in which a saved result gives the unit of each variable."""
    units = _load_variable(path, "units")
    if units.size != 1:
        return {}
    return {name: convert_to_text(units[name].item()) for name in units.dtype.names or ()}


def _write_mat_file(path: Path, result: Dataset) -> None:
    from scipy.io import savemat

    units = {name: x.attrs.get("units", "") for name, x in result.variables.items()}
    arrays = {name: x.to_numpy() for name, x in result.variables.items()}
    content = arrays | {"units": units, "attributes": result.attrs}
    savemat(path, content, long_field_names=True)


FORMAT = Format(
    "MATLAB",
    Reader(_is_mat_file, _open_mat_file, (".mat",), Detection.STRUCTURE, has_variables=True),
    result_writer=Writer(_write_mat_file, (".mat",), "dataset"),
)
