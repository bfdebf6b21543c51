"""BMP."""

from pathlib import Path

import numpy as np

from unspeckle.core.exceptions import InputError
from unspeckle.io.images import quantize_phase, split_alpha
from unspeckle.io.registry import ArrayStream, Detection, Format, Reader, Writer, match_signature
from unspeckle.io.stack import Decoder, Frame, ReadRequest


def _open_bmp(request: ReadRequest) -> Decoder:
    from PIL.BmpImagePlugin import BmpImageFile

    def decode_frame(_: int) -> Frame:
        with BmpImageFile(request.path) as image:
            pixels = np.asarray(image.convert("RGB") if image.mode == "P" else image)
        return Frame(*split_alpha(pixels))

    with BmpImageFile(request.path) as image:
        return Decoder(1, image.size[::-1], decode_frame)


def _write_bmp(path: Path, array: ArrayStream) -> None:
    from PIL import Image

    (radians,) = array.frames
    if np.isnan(radians).any():
        raise InputError(".bmp cannot mark pixels that have no data; save as .tif, .npy or .png")
    Image.fromarray(quantize_phase(radians, 256).astype(np.uint8)).save(path)


FORMAT = Format(
    "BMP",
    Reader(match_signature(b"BM"), _open_bmp, (".bmp",), Detection.WEAK_SIGNATURE),
    array_writer=Writer(_write_bmp, (".bmp",), "grey"),
)
