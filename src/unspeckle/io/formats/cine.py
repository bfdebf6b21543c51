"""Phantom .cine recordings, decoded by FFmpeg through PyAV."""

import struct
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.io.formats.video import open_video
from unspeckle.io.labelled import find_frame_rate
from unspeckle.io.registry import DirectoryRank, Format, Reader, match_signature
from unspeckle.io.stack import Decoder, Frame, ReadRequest

_TIME_BLOCK_TYPE = 1002
_BLOCK_HEADER = "<IHH"  # the size of the whole block, its type, a reserved field


def _open_cine(request: ReadRequest) -> Decoder:
    with request.path.open("rb") as file:
        frame_count, bitmap_offset, setup_offset, index_offset = _unpack_at(file, 20, "<4I")
        (compression,) = _unpack_at(file, bitmap_offset + 16, "<I")
        if compression:
            # FFmpeg does not undo the non-linear table of the 10-bit packing.
            raise InputError("the pixels are packed; save the recording unpacked")
        (setup_size,) = _unpack_at(file, setup_offset + 142, "<H")
        (bit_depth,) = _unpack_at(file, setup_offset + 896, "<I")
        time = _read_timestamps(file, setup_offset + setup_size, index_offset, frame_count)
    decoder = open_video(request.path, "cine")
    metadata = decoder.metadata
    # The header has the camera's rate, which the timestamps contradict in a recording that was
    # decimated or externally synchronized.
    if time is not None and not _matches_rate(time, metadata.frame_rate):
        metadata = replace(metadata, frame_rate=find_frame_rate(time), time=time)

    def decode_frame(index: int) -> Frame:
        values = decoder.decode_frame(index).values
        # FFmpeg scales single-channel frames of 9 to 15 bits to the range of 16.
        is_scaled = values.ndim == 2 and values.itemsize == 2 and 8 < bit_depth < 16
        return Frame(values >> (16 - bit_depth) if is_scaled else values)

    return replace(decoder, decode_frame=decode_frame, metadata=metadata)


def _unpack_at(file: BinaryIO, offset: int, layout: str) -> tuple[int, ...]:
    file.seek(offset)
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _read_timestamps(file: BinaryIO, start: int, stop: int, frame_count: int) -> FloatArray | None:
    """Return seconds from the first frame, from the tagged blocks between `start` and `stop`."""
    header_size = struct.calcsize(_BLOCK_HEADER)
    while start + header_size <= stop:
        size, block_type, _ = _unpack_at(file, start, _BLOCK_HEADER)
        if block_type == _TIME_BLOCK_TYPE and size == header_size + 8 * frame_count:
            ticks = np.frombuffer(file.read(8 * frame_count), "<u8")  # 32.32 fixed point
            return (ticks - ticks[0]).view(np.int64) / 2**32 if ticks[-1] > ticks[0] else None
        if size < header_size:
            break
        start += size
    return None


def _matches_rate(time: FloatArray, frame_rate: float | None) -> bool:
    """Whether every timestamp is within half a frame interval of the nominal one."""
    return bool(frame_rate and np.max(abs(time * frame_rate - np.arange(len(time)))) < 0.5)


FORMAT = Format(
    "Phantom .cine",
    Reader(
        match_signature(b"CI,\0"), _open_cine, (".cine",), directory_rank=DirectoryRank.RECORDING
    ),
)
