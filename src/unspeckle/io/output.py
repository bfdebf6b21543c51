"""Safe outputs: no input or foreign data is replaced, and no partial file is left behind."""

import io
import json
import os
import zlib
from collections.abc import Buffer, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import override

from unspeckle.core.exceptions import (
    FileError,
    OutputExistsError,
    PathNotFoundError,
    UnspeckleError,
)
from unspeckle.io.formats import split_variable

# The attribute in which a store lists the arrays that unspeckle wrote, and its value if absent.
ARRAY_LIST_ATTRIBUTE = "unspeckle_arrays"
_DEFAULT_ARRAY_LIST = (
    "time y x missing phase unwrapped sigma slope slope_sigma displacement displacement_sigma "
    "velocity"
)
_METADATA_FILES = frozenset({"zarr.json", ".DS_Store", "Thumbs.db"})
_LOCK_TIMEOUT = 0.2  # seconds; covers a retry on a lock file that its holder is deleting
_MAX_NAME_LENGTH = 48  # characters of the output's name in the names of its temporary files


class OutputLockedError(OutputExistsError):
    """Another run is writing the same output."""


class OutputWriteError(FileError):
    """The operating system rejected a write, for example because the disk is full."""


def check_output(path: Path, *, overwrite: bool, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse one output path, as `check_outputs` does. Call it before any long computation."""
    check_outputs([path], overwrite=overwrite, inputs=inputs)


def check_outputs(
    paths: Iterable[Path], *, overwrite: bool, inputs: Iterable[Path | None] = ()
) -> None:
    """Refuse output paths that cannot or must not be written, in time linear in the path count.

    Args:
        paths: The output files or Zarr stores.
        overwrite: Allow an existing single file, or a store that holds only what unspeckle wrote.
        inputs: Every file or store that the run reads. None is ignored.

    Raises:
        PathNotFoundError: If the directory of an output does not exist.
        OutputExistsError: If an output exists and may not be replaced.
    """
    existing_paths = []
    for path in paths:
        if not path.parent.is_dir():
            raise PathNotFoundError(f"the directory {path.parent} does not exist; create it first")
        if path.exists():
            existing_paths.append(path)
    input_identifiers = _identify_inputs(inputs) if existing_paths else set()
    for path in existing_paths:
        if path.is_dir() and path.suffix.lower() != ".zarr":
            raise OutputExistsError(f"{path} is a directory; name an output file")
        if _identify_file(path) in input_identifiers:
            relation = "is or contains" if path.is_dir() else "is"
            raise OutputExistsError(
                f"{path} {relation} an input, which is never replaced; name another output"
            )
        if path.is_dir():
            _check_store_ownership(path)
        if not overwrite:
            raise OutputExistsError(
                f"{path} exists; name another output, or pass --overwrite (overwrite=True)"
            )


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Hold the exclusive lock on an output. It is re-entrant within one thread.

    The operating system releases the lock of a process that dies. The partial file that such a
    process left is deleted here.

    Args:
        path: The output file or directory. Its parent directory must exist.

    Raises:
        OutputLockedError: If another process or thread holds the lock.
    """
    from filelock import FileLock, Timeout

    if not path.parent.is_dir():
        raise PathNotFoundError(f"the directory {path.parent} does not exist; create it first")
    lock_path = _get_temporary_path(path.parent.resolve() / path.name, ".lock")
    lock = FileLock(lock_path, timeout=_LOCK_TIMEOUT, is_singleton=True)
    if lock.is_locked:
        yield
        return
    with translate_write_errors(path):
        try:
            lock.acquire()
        except Timeout:
            raise OutputLockedError(
                f"another run is writing {path}; wait for it to end, or name another output"
            ) from None
    try:
        _get_partial_path(path).unlink(missing_ok=True)
        yield
    finally:
        # Deleted while held, so no other run can lock a stale inode. Windows deletes on release.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


@contextmanager
def write_atomically(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a partial path with the same extension, which is renamed to `path` on success.

    Args:
        path: The output file. It is locked during the write.
        overwrite: Replace an existing file. If False, a file that appears meanwhile is kept too.

    Raises:
        OutputWriteError: In place of the `OSError` of a failed write.
    """
    check_output(path, overwrite=overwrite)
    partial_path = _get_partial_path(path)
    with lock_output(path), translate_write_errors(path):
        try:
            yield partial_path
            check_output(path, overwrite=overwrite)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Raise an `OSError` of the block as an `OutputWriteError` that names the output `path`."""
    try:
        yield
    except UnspeckleError:
        raise
    except OSError as error:
        # NumPy reports a short write without an errno.
        reason = error.strerror or f"{error}; the disk may be full"
        raise OutputWriteError(f"cannot write {path}: {reason}") from error


@contextmanager
def open_hdf5_output(path: Path) -> Iterator[io.FileIO]:
    """Create a file for h5py or h5netcdf, and raise its first write error once they have closed it.

    HDF5 cannot close a file after a failed write, and then crashes the interpreter at exit.

    Args:
        path: The file to create, normally the partial path of `write_atomically`.
    """
    with _ErrorDeferringFile(path, "w+") as file:
        try:
            yield file
        finally:
            if file.error:
                raise file.error


class _ErrorDeferringFile(io.FileIO):
    """A file that records its first write error, and discards the data from then on."""

    error: OSError | None = None

    @override
    def write(self, data: Buffer, /) -> int:
        content = memoryview(data).cast("B")
        offset = 0
        try:
            while offset < len(content) and not self.error:
                offset += super().write(content[offset:])
        except OSError as error:
            self.error = error
        return len(content)

    @override
    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


def _get_partial_path(path: Path) -> Path:
    return _get_temporary_path(path, f".partial{path.suffix.lower()}")


def _get_temporary_path(path: Path, suffix: str) -> Path:
    """A hidden sibling that is the same in every run, and fits the limit on a name's length."""
    checksum = zlib.crc32(os.fsencode(path.name.casefold()))
    return path.with_name(f".{path.name[:_MAX_NAME_LENGTH]}.{checksum:08x}{suffix}")


def _identify_file(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _identify_inputs(inputs: Iterable[Path | None]) -> set[tuple[int, int]]:
    """The identifiers of the existing inputs, and of every directory that contains one."""
    files = {split_variable(path)[0].resolve() for path in inputs if path}
    directories = {ancestor for file in files for ancestor in file.parents}
    return {_identify_file(path) for path in files | directories if path.exists()}


def _check_store_ownership(store: Path) -> None:
    """Refuse a directory that holds anything that unspeckle did not write."""
    try:
        attributes = json.loads((store / "zarr.json").read_bytes())["attributes"]
    except OSError, ValueError, KeyError:
        attributes = {}
    if "unspeckle_format" not in attributes:
        raise OutputExistsError(
            f"{store} is a directory that unspeckle did not write, so it is never replaced; "
            "name another output"
        )
    array_names = attributes.get(ARRAY_LIST_ATTRIBUTE, _DEFAULT_ARRAY_LIST).split()
    foreign_paths = []
    for entry in store.iterdir():
        if entry.name in array_names and entry.is_dir():
            foreign_paths += [child for child in entry.iterdir() if child.name != "c"]
        else:
            foreign_paths.append(entry)
    for path in foreign_paths:
        if path.name not in _METADATA_FILES:
            raise OutputExistsError(
                f"{store} contains {path.relative_to(store)}, which unspeckle did not write; "
                "move that out of the store, or name another output"
            )
