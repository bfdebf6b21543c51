"""NumPy's .npy. An array of objects is never unpickled."""

from pathlib import Path

import numpy as np

from unspeckle.io.arrays import StoredArray, build_array_decoder
from unspeckle.io.registry import ArrayStream, Format, Reader, Writer, match_signature
from unspeckle.io.stack import Decoder, Pixels, ReadRequest


def _open_npy(request: ReadRequest) -> Decoder:
    # A memory map that stayed open would count every frame that was read as resident memory.
    def map_array() -> Pixels:
        return np.asarray(np.load(request.path, mmap_mode="r", allow_pickle=False))

    return build_array_decoder(StoredArray(map_array().shape, lambda index: map_array()[index]))


def _write_npy(path: Path, array: ArrayStream) -> None:
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(np.ascontiguousarray(frame, array.dtype).data for frame in array.frames)


FORMAT = Format(
    "NumPy .npy",
    Reader(match_signature(b"\x93NUMPY"), _open_npy, (".npy",)),
    array_writer=Writer(_write_npy, (".npy",), "exact"),
)
