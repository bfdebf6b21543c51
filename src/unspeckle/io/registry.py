"""The registry of file formats.

Each module of `unspeckle.io.formats` defines one `FORMAT`, and is discovered here. Every such
module is imported at start-up, so it imports its library inside the functions that need it.
"""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from unspeckle.core.arrays import Shape
from unspeckle.io.stack import Decoder, Metadata, Pixels, ReadRequest

if TYPE_CHECKING:
    from xarray import Dataset

HEADER_SIZE = 1024  # bytes

type WriterKind = Literal["exact", "grey", "text", "dataset", "modal"]


class Detection(IntEnum):
    """How a format is recognized. Formats are tried in this order, the most reliable first."""

    SIGNATURE = auto()
    EXTENSION = auto()
    STRUCTURE = auto()
    TEXT = auto()
    WEAK_SIGNATURE = auto()  # two letters, with which a text file may also start


class DirectoryRank(IntEnum):
    """Which files of a mixed directory are its data. The lowest rank that is present is read."""

    LOSSLESS = auto()
    RECORDING = auto()
    TABLE = auto()
    LOSSY = auto()
    VIDEO = auto()
    NO_EXTENSION = auto()
    PLAIN_TEXT = auto()


@dataclass(frozen=True)
class Reader:
    """How a format is recognized and opened.

    Attributes:
        matches: Whether a path, given with its first `HEADER_SIZE` bytes, has this format.
        open_decoder: Parses the header. It raises `InputError` for content that cannot be used;
            the caller adds the path to the message.
        suffixes: The lower-case extensions by which files are listed in a directory.
        detection: When `matches` is tried.
        directory_rank: The precedence of these files in a directory of several formats.
        has_variables: Whether a file can hold several named arrays.
        list_companion_files: All files that hold the data of a path.
    """

    matches: Callable[[Path, bytes], bool]
    open_decoder: Callable[[ReadRequest], Decoder]
    suffixes: tuple[str, ...]
    detection: Detection = Detection.SIGNATURE
    directory_rank: DirectoryRank = DirectoryRank.LOSSLESS
    has_variables: bool = False
    list_companion_files: Callable[[Path], list[Path]] = lambda path: [path]


class ArrayStream(NamedTuple):
    """A map or a stack to write, of which only one frame needs to be in memory.

    Attributes:
        frames: Each frame in order, of shape [rows, columns].
        shape: [rows, columns] or [frames, rows, columns].
        dtype: The type of the values.
        metadata: What to store with the values, as far as the format allows.
    """

    frames: Iterable[Pixels]
    shape: Shape
    dtype: np.dtype[np.generic]
    metadata: Metadata


class Writer[Content](NamedTuple):
    """How a format is written.

    Attributes:
        write: Writes the content to a path. The caller makes that atomic.
        suffixes: The lower-case extensions that select this writer.
        kind: What the format holds. For arrays: any values and stacks ("exact"), one wrapped map
            ("grey") or one map ("text"). For results: every variable ("dataset") or deflection
            shapes ("modal").
    """

    write: Callable[[Path, Content], None]
    suffixes: tuple[str, ...]
    kind: WriterKind


@dataclass(frozen=True)
class Format:
    """One file format: its `name` for messages, and whichever reader and writers it has."""

    name: str
    reader: Reader | None = None
    array_writer: Writer[ArrayStream] | None = None
    result_writer: Writer[Dataset] | None = None


def match_signature(*signatures: bytes) -> Callable[[Path, bytes], bool]:
    """Build a `Reader.matches` for files that start with one of `signatures`."""
    return lambda _, header: header.startswith(signatures)


@cache
def list_formats() -> tuple[Format, ...]:
    """Return the `FORMAT` of each module in `unspeckle.io.formats`."""
    package = import_module("unspeckle.io.formats")
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return tuple(import_module(module.name).FORMAT for module in modules)


@cache
def list_readers() -> tuple[tuple[str, Reader], ...]:
    """Return each reader with its format's name, in the order of detection."""
    readers = [(item.name, item.reader) for item in list_formats() if item.reader]
    return tuple(sorted(readers, key=lambda pair: pair[1].detection))


def get_array_writers() -> dict[str, Writer[ArrayStream]]:
    """Return the writers of maps and stacks, by extension."""
    return _index_by_suffix(item.array_writer for item in list_formats())


def get_result_writers() -> dict[str, Writer[Dataset]]:
    """Return the writers of whole results, by extension."""
    return _index_by_suffix(item.result_writer for item in list_formats())


def list_output_suffixes(kind: WriterKind) -> tuple[str, ...]:
    """Return the extensions of the writers of one `kind`."""
    writers = get_array_writers() | get_result_writers()
    return tuple(suffix for suffix, writer in writers.items() if writer.kind == kind)


def _index_by_suffix[T](writers: Iterable[Writer[T] | None]) -> dict[str, Writer[T]]:
    return {suffix: writer for writer in writers if writer for suffix in writer.suffixes}
