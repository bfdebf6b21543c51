"""PNG."""

from pathlib import Path

import numpy as np

from unspeckle.core.exceptions import InputError
from unspeckle.io.images import get_exif_orientation, quantize_phase, split_alpha
from unspeckle.io.registry import ArrayStream, Format, Reader, Writer, match_signature
from unspeckle.io.stack import Decoder, Frame, Metadata, ReadRequest

_PERIOD_KEY = "phase_period"  # the text field that states the grey levels in one fringe
_PERIOD = 65535  # levels 0 to 65534 make one fringe
_TRANSPARENT_LEVEL = 65535


def _open_png(request: ReadRequest) -> Decoder:
    import imagecodecs
    from PIL.PngImagePlugin import PngImageFile

    def decode_frame(_: int) -> Frame:
        # Pillow would reduce 16-bit colour and grey with alpha to 8 bits.
        return Frame(*split_alpha(imagecodecs.png_decode(request.path.read_bytes())))

    with PngImageFile(request.path) as image:
        if image.n_frames != 1:
            raise InputError("the image is an animation; save a series as TIFF")
        period = image.info.get(_PERIOD_KEY)
        metadata = Metadata(period=float(period) if period else None)
        orientation = get_exif_orientation(image)
        return Decoder(1, image.size[::-1], decode_frame, metadata, orientation=orientation)


def _write_png(path: Path, array: ArrayStream) -> None:
    from PIL import Image, PngImagePlugin

    (radians,) = array.frames
    levels = np.nan_to_num(quantize_phase(radians, _PERIOD), nan=_TRANSPARENT_LEVEL)
    text = PngImagePlugin.PngInfo()
    text.add_text(_PERIOD_KEY, str(_PERIOD))
    image = Image.fromarray(levels.astype(np.uint16))
    image.save(path, pnginfo=text, transparency=_TRANSPARENT_LEVEL, compress_level=1)


FORMAT = Format(
    "PNG",
    Reader(match_signature(b"\x89PNG"), _open_png, (".png",)),
    array_writer=Writer(_write_png, (".png",), "grey"),
)
