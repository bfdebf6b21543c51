"""Netpbm's PGM and PPM, binary or plain.

Pillow rescales these to the full range of 8 or 16 bits, which would change the recorded levels.
"""

import math
import re

import numpy as np

from unspeckle.io.registry import HEADER_SIZE, Format, Reader
from unspeckle.io.stack import Decoder, Frame, ReadRequest

_SEPARATOR = rb"(?:\s|#[^\r\n]*+)++"
_HEADER = re.compile(rb"P([2356])" + (_SEPARATOR + rb"(\d+)") * 3 + rb"\s")
_PLAIN_TYPES = (2, 3)
_COLOUR_TYPES = (3, 6)


def _open_netpbm(request: ReadRequest) -> Decoder:
    path = request.path
    with path.open("rb") as file:
        header = _HEADER.match(file.read(HEADER_SIZE))
    assert header is not None
    file_type, column_count, row_count, max_value = map(int, header.groups())
    shape = (
        (row_count, column_count, 3) if file_type in _COLOUR_TYPES else (row_count, column_count)
    )
    dtype = np.dtype(">u2" if max_value > 255 else "u1")
    # A binary file may be a sequence of images, each with its own header.
    image_size = header.end() + math.prod(shape) * dtype.itemsize
    frame_count = 1 if file_type in _PLAIN_TYPES else (path.stat().st_size - 3) // image_size + 1

    def decode_frame(index: int) -> Frame:
        with path.open("rb") as file:
            file.seek(index * image_size)
            if file.read(header.end()) != header[0]:
                raise ValueError("its header differs from that of the first image")
            if file_type in _PLAIN_TYPES:
                values = np.array(re.sub(rb"#.*", b"", file.read()).split()).astype(dtype)
            else:
                values = np.fromfile(file, dtype, math.prod(shape))
        if values.size < math.prod(shape):
            raise EOFError("the file is truncated")
        return Frame(values.astype(dtype.newbyteorder("=")).reshape(shape))

    return Decoder(frame_count, shape[:2], decode_frame)


FORMAT = Format(
    "PGM or PPM",
    Reader(lambda _, header: bool(_HEADER.match(header)), _open_netpbm, (".pgm", ".ppm", ".pnm")),
)
