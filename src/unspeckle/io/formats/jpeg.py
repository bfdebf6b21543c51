"""JPEG, which is lossy: it serves for camera frames and masks, but not for phase maps."""

import numpy as np

from unspeckle.io.images import get_exif_orientation
from unspeckle.io.registry import DirectoryRank, Format, Reader, match_signature
from unspeckle.io.stack import Decoder, Frame, Metadata, ReadRequest


def _open_jpeg(request: ReadRequest) -> Decoder:
    from PIL.JpegImagePlugin import JpegImageFile

    def decode_frame(_: int) -> Frame:
        with JpegImageFile(request.path) as image:
            return Frame(np.asarray(image if image.mode == "L" else image.convert("RGB")))

    with JpegImageFile(request.path) as image:
        metadata = Metadata(lossy_compression="JPEG")
        orientation = get_exif_orientation(image)
        return Decoder(1, image.size[::-1], decode_frame, metadata, orientation=orientation)


FORMAT = Format(
    "JPEG",
    Reader(
        match_signature(b"\xff\xd8\xff"),
        _open_jpeg,
        (".jpg", ".jpeg"),
        directory_rank=DirectoryRank.LOSSY,
    ),
)
