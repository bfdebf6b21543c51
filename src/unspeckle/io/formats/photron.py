"""Photron recordings: a .cih or .cihx header beside the frames in a .mraw file."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from unspeckle.core.exceptions import InputError
from unspeckle.io.registry import Detection, DirectoryRank, Format, Reader
from unspeckle.io.stack import Decoder, Frame, Metadata, ReadRequest

_HEADER_SUFFIXES = (".cihx", ".cih")
_MAX_HEADER_SIZE = 2**28  # bytes
# The key of each field in a .cih, and the path of its element in a .cihx.
_FIELDS = {
    "Total Frame": "frameInfo/totalFrame",
    "Save Step": "frameInfo/skipFrame",
    "Image Height": "imageDataInfo/resolution/height",
    "Image Width": "imageDataInfo/resolution/width",
    "Color Bit": "imageDataInfo/colorInfo/bit",
    "Record Rate(fps)": "recordInfo/recordRate",
}


def _find_header_and_data(path: Path) -> list[Path]:
    """Return the header file and the .mraw file, from the `path` of either."""
    siblings = {x.suffix.lower(): x for x in path.parent.iterdir() if x.stem == path.stem}
    header = siblings.get(".cihx", siblings.get(".cih")) if path.suffix.lower() == ".mraw" else path
    if header is None or ".mraw" not in siblings:
        raise InputError(
            "a recording requires both a .cih or .cihx and a .mraw of the same name; "
            "if the frames were saved as images, name their directory"
        )
    return [header, siblings[".mraw"]]


def _read_header(path: Path) -> dict[str, float]:
    with path.open("rb") as file:
        text = file.read(min(path.stat().st_size, _MAX_HEADER_SIZE)).decode("latin-1")
    if "<cih>" in text:
        root = ElementTree.fromstring(text[text.index("<cih>") : text.rindex("</cih>") + 6])
        entries = {key: root.findtext(element, "") for key, element in _FIELDS.items()}
    else:
        lines = (line.partition(":") for line in text.splitlines())
        entries = {key: value for key, _, value in lines}
    values = {_normalize_key(key): value.strip() for key, value in entries.items()}
    header = {"Save Step": 1.0}
    for key in _FIELDS:
        if value := values.get(_normalize_key(key)):
            header[key] = float(value)
        elif key not in header:
            raise InputError(f"the header has no field {key!r}")
    return header


def _normalize_key(key: str) -> str:
    return "".join(key.split()).lower()


def _open_photron(request: ReadRequest) -> Decoder:
    header_path, data_path = _find_header_and_data(request.path)
    header = _read_header(header_path)
    bit_depth = int(header["Color Bit"])
    if bit_depth not in (8, 12, 16):
        raise InputError(f"the frames are in colour, with {bit_depth} bits; save them as mono")
    shape = (int(header["Image Height"]), int(header["Image Width"]))
    frame_size = shape[0] * shape[1] * bit_depth // 8

    def decode_frame(index: int) -> Frame:
        with data_path.open("rb") as file:
            file.seek(index * frame_size)
            content = file.read(frame_size)
        if len(content) < frame_size:
            raise EOFError(f"{data_path.name} is truncated")
        if bit_depth == 12:
            import imagecodecs

            return Frame(imagecodecs.packints_decode(content, np.uint16, 12).reshape(shape))
        return Frame(np.frombuffer(content, f"<u{bit_depth // 8}").reshape(shape))

    # A save step of n keeps every nth recorded frame.
    frame_rate = header["Record Rate(fps)"] / max(header["Save Step"], 1)
    metadata = Metadata(frame_rate=frame_rate or None)
    return Decoder(int(header["Total Frame"]), shape, decode_frame, metadata)


FORMAT = Format(
    "Photron",
    Reader(
        lambda path, _: path.suffix.lower() in (*_HEADER_SUFFIXES, ".mraw"),
        _open_photron,
        _HEADER_SUFFIXES,
        Detection.EXTENSION,
        DirectoryRank.RECORDING,
        list_companion_files=_find_header_and_data,
    ),
)
