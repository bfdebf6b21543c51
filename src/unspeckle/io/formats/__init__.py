"""Opening a file by its content. Each module of this package implements one format."""

from pathlib import Path

from unspeckle.core.exceptions import FileError, InputError, PathNotFoundError, UnspeckleError
from unspeckle.io.images import CHANNELS
from unspeckle.io.registry import HEADER_SIZE, Detection, Reader, list_readers
from unspeckle.io.stack import Frame, ReadRequest, Role, Stack, translate_decoding_errors


def is_zarr(path: Path) -> bool:
    """Whether `path` is the directory of a Zarr array or group."""
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def split_variable(path: Path) -> tuple[Path, str | None]:
    """Split a `path` of the form FILE:VARIABLE, unless a file has that exact name."""
    file, colon, variable = str(path).rpartition(":")
    if colon and len(file) > 1 and not path.exists() and Path(file).exists():
        return Path(file), variable.replace("\\", "/")
    return path, None


def open_stack(
    path: Path, variable: str | None = None, role: Role = "phase", channel: str | None = None
) -> Stack:
    """Open a file of one or more frames, and parse its header.

    Args:
        path: A file, a Zarr store, or FILE:VARIABLE.
        variable: The array to read from a file that holds several.
        role: What the data is for. Of several arrays, one with this name is the default. Only
            "frames" may be in colour.
        channel: "red", "green" or "blue", for colour frames. Default: the lit channel.

    Returns:
        The open stack, which the caller closes.
    """
    if channel is not None and channel.lower() not in CHANNELS:
        raise InputError(f"channel must be one of {', '.join(CHANNELS)}, got {channel!r}")
    path, variable_in_path = split_variable(path)
    request = ReadRequest(path, variable_in_path or variable, role, channel and channel.lower())
    name, reader = detect_format(path)
    if request.variable is not None and not reader.has_variables:
        raise InputError(f"{path} holds no named arrays; omit variable={request.variable!r}")
    with translate_decoding_errors(str(path), name):
        return Stack(request, name, reader.open_decoder(request))


def read_single_frame(path: Path, variable: str | None = None, role: Role = "phase") -> Frame:
    """Read a file that must hold exactly one frame. The arguments are those of `open_stack`."""
    with open_stack(path, variable, role) as stack:
        if stack.frame_count != 1:
            raise InputError(f"{path} holds {stack.frame_count} frames, but one map is required")
        return stack.read_frame(0)


def detect_format(path: Path) -> tuple[str, Reader]:
    """Return the name and the reader of the format of the file or Zarr store at `path`."""
    header = b"" if is_zarr(path) else _read_header(path)
    for name, reader in list_readers():
        if reader.matches(path, header):
            return name, reader
    if not header:
        raise InputError(f"{path} is empty")
    names = ", ".join(name for name, _ in list_readers())
    raise InputError(f"{path} has an unsupported format; save it as one of: {names}")


def can_read(path: Path) -> bool:
    """Whether the start of the file at `path` shows a readable format. No pixels are decoded."""
    from unspeckle.io.formats.text_table import count_numeric_columns

    try:
        path = split_variable(path)[0]
        _, reader = detect_format(path)
        reader.list_companion_files(path)
        return reader.detection is not Detection.TEXT or count_numeric_columns(path) > 1
    except UnspeckleError, OSError:
        return False


def list_companion_files(path: Path) -> list[Path]:
    """Return all files that hold the data of `path`, such as the chunks of a Zarr store.

    A path that is missing or unreadable is its own only file.
    """
    path = split_variable(path)[0]
    try:
        return detect_format(path)[1].list_companion_files(path)
    except UnspeckleError:
        return [path]


def _read_header(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(HEADER_SIZE)
    except OSError as error:
        error_type = PathNotFoundError if isinstance(error, FileNotFoundError) else FileError
        raise error_type(f"{path}: {error.strerror}") from error
