"""Video in AVI, MP4, QuickTime and Matroska containers, decoded by FFmpeg through PyAV."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unspeckle.core.exceptions import InputError
from unspeckle.io.registry import HEADER_SIZE, DirectoryRank, Format, Reader
from unspeckle.io.stack import Decoder, Frame, Metadata, Pixels, ReadRequest

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

_ORIENTATIONS = {0: 1, 90: 8, 180: 3, 270: 6}  # by the anticlockwise rotation in degrees


class _PacketIndex(NamedTuple):
    """The sorted timestamps of all frames and of the key frames, and whether seeking finds them."""

    timestamps: list[int]
    key_timestamps: list[int]
    can_seek: bool


def _index_packets(container: InputContainer) -> _PacketIndex:
    """Read every packet of the first video stream, without decoding it."""
    if not container.streams.video:
        raise InputError("the file has no video stream")
    stream = container.streams.video[0]
    # AVI has no presentation times, so frames that its codec reorders can only be counted.
    reorders_frames = container.format.name == "avi" and stream.codec_context.has_b_frames
    timestamps = []
    key_timestamps = []
    packet_count = 0
    for packet in container.demux(stream):
        packet_count += packet.size > 0
        if packet.size and not packet.is_discard:
            timestamp = packet.dts if reorders_frames or packet.pts is None else packet.pts
            timestamps.append(timestamp or 0)
            if packet.is_keyframe:
                key_timestamps.append(timestamps[-1])
    timestamps.sort()
    if not timestamps or _is_truncated(container, timestamps, packet_count):
        raise EOFError(f"the file is truncated after {len(timestamps)} frames")
    can_seek = not reorders_frames and len(set(timestamps)) == len(timestamps)
    return _PacketIndex(timestamps, sorted(key_timestamps), can_seek)


def _is_truncated(container: InputContainer, timestamps: list[int], packet_count: int) -> bool:
    """Whether the header states more frames, or a longer duration, than the packets have."""
    stream = container.streams.video[0]
    if container.format.name == "avi":  # its header also counts dropped frames
        packet_count = timestamps[-1] - timestamps[0] + 1
    if stream.frames or len(container.streams) > 1:
        return packet_count < stream.frames
    seconds = np.array(timestamps) * float(stream.time_base or 0)
    interval = np.diff(seconds).max(initial=1 / float(stream.guessed_rate or 1))
    end = float(seconds[-1] + 1.5 * interval) + 0.002
    return (container.duration or 0) / 1e6 > end


class _VideoCursor:
    """Random access to the frames of a video. Reading them in order decodes each once."""

    def __init__(self, container: InputContainer, index: _PacketIndex) -> None:
        self._container = container
        self.stream = container.streams.video[0]
        self.timestamps, self._key_timestamps, self._can_seek = index
        self._frames: Iterator[VideoFrame] = container.decode(self.stream)
        self._next_index: int | None = 0

    def decode_frame(self, index: int) -> VideoFrame:
        if self._next_index is None or not self._is_ahead(index, self._next_index):
            self._container.seek(self._find_key_timestamp(index), stream=self.stream)
            self._frames = self._container.decode(self.stream)
            self._next_index = 0
        position = self._next_index
        self._next_index = None  # after a failure, the next call seeks
        for frame in self._frames:
            if self._can_seek:
                position = bisect_right(self.timestamps, frame.pts or 0) - 1
            if position == index and not frame.is_corrupt:
                self._next_index = index + 1
                return frame
            if position >= index:
                break
            position += 1
        raise ValueError("the frame is corrupt")

    def _find_key_timestamp(self, index: int) -> int:
        """Return the timestamp from which decoding must start for the frame at `index`."""
        key_count = bisect_right(self._key_timestamps, self.timestamps[index])
        if self._can_seek and key_count:
            return self._key_timestamps[key_count - 1]
        return self.timestamps[0]

    def _is_ahead(self, index: int, next_index: int) -> bool:
        """Whether decoding on from `next_index` reaches `index` without passing a key frame."""
        return (
            index >= next_index and self._find_key_timestamp(index) <= self.timestamps[next_index]
        )


def open_video(path: Path, demuxer: str) -> Decoder:
    """Open the video at `path` with the FFmpeg `demuxer`, so that no playlist is ever followed."""
    import av

    # A demuxer delivers a palette only once, so the index is built from a container of its own.
    with av.open(str(path.absolute()), format=demuxer) as container:
        packet_index = _index_packets(container)
    with ExitStack() as cleanup:
        container = av.open(str(path.absolute()), format=demuxer)
        cleanup.enter_context(container)
        cursor = _VideoCursor(container, packet_index)
        decoder = Decoder(
            len(cursor.timestamps),
            (cursor.stream.codec_context.height, cursor.stream.codec_context.width),
            lambda index: Frame(_convert_to_array(cursor.decode_frame(index))),
            _read_metadata(cursor),
        )
        orientation = _ORIENTATIONS.get(round(cursor.decode_frame(0).rotation) % 360, 1)
        return replace(decoder, orientation=orientation, close=cleanup.pop_all().close)


def _convert_to_array(frame: VideoFrame) -> Pixels:
    """Return grey and Bayer frames as they are stored, and all others as RGB."""
    pixel_format = frame.format
    if pixel_format.is_bayer or pixel_format.name.startswith("gray"):
        return np.array(frame.to_ndarray())
    bit_depth = max(component.bits for component in pixel_format.components)
    return np.array(frame.to_ndarray(format="rgb48le" if bit_depth > 8 else "rgb24"))


def _read_metadata(cursor: _VideoCursor) -> Metadata:
    stream = cursor.stream
    tick = float(stream.time_base or 0)
    time = (np.array(cursor.timestamps, np.float64) - cursor.timestamps[0]) * tick
    codec = stream.codec_context.codec
    pixel_format = stream.codec_context.format
    metadata = Metadata(
        lossy_compression=codec.canonical_name if codec.lossy else None,
        channel="mosaic" if pixel_format and pixel_format.is_bayer else None,
    )
    # Timestamps are rounded to ticks, which are whole milliseconds in Matroska.
    for rate in filter(None, (stream.average_rate, stream.guessed_rate)):
        if np.max(abs(time - np.arange(len(time)) / float(rate))) <= 0.75 * tick:
            return replace(metadata, frame_rate=float(rate))
    return replace(metadata, time=time)


def _detect_demuxer(header: bytes) -> str | None:
    if header.startswith(b"RIFF") and header[8:12] == b"AVI ":
        return "avi"
    if header.startswith(b"\x1a\x45\xdf\xa3"):
        return "matroska"
    is_quicktime = header.startswith(b"\0") and header[4:8] in (b"ftyp", b"moov", b"mdat", b"wide")
    return "mov" if is_quicktime else None


def _open_container(request: ReadRequest) -> Decoder:
    with request.path.open("rb") as file:
        demuxer = _detect_demuxer(file.read(HEADER_SIZE))
    return open_video(request.path, str(demuxer))


FORMAT = Format(
    "video",
    Reader(
        lambda _, header: _detect_demuxer(header) is not None,
        _open_container,
        (".avi", ".mp4", ".mov", ".mkv"),
        directory_rank=DirectoryRank.VIDEO,
    ),
)
