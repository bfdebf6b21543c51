"""NumPy's .npz archive. An array of objects is never unpickled."""

import zipfile
from functools import cache

import numpy as np

from unspeckle.io.arrays import (
    NUMERIC_KINDS,
    StoredArray,
    VariableSummary,
    build_array_decoder,
    choose_variable,
)
from unspeckle.io.registry import Format, Reader, match_signature
from unspeckle.io.stack import Decoder, Pixels, ReadRequest, check_fits_in_memory


def _open_npz(request: ReadRequest) -> Decoder:
    variables = {}
    with zipfile.ZipFile(request.path) as archive:
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(member) as file:
                if np.lib.format.read_magic(file)[0] == 1:
                    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(file)
            if dtype.kind in NUMERIC_KINDS:
                variables[member.removesuffix(".npy")] = VariableSummary(shape, dtype.kind == "b")
    name = choose_variable(variables, request)
    shape = variables[name].shape
    check_fits_in_memory(shape)

    @cache
    def load_array() -> Pixels:
        with np.load(request.path, allow_pickle=False) as archive:
            return np.asarray(archive[name])

    array = StoredArray(shape, lambda index: load_array()[index], name)
    return build_array_decoder(array, load_array.cache_clear)


FORMAT = Format(
    "NumPy .npz", Reader(match_signature(b"PK\3\4"), _open_npz, (".npz",), has_variables=True)
)
