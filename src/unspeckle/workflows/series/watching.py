"""The frames that camera software writes to a directory, and their measurement."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from natsort import natsort_keygen, ns

from unspeckle.core.arrays import NumericArray
from unspeckle.core.exceptions import (
    InputError,
    OutputExistsError,
    PathNotFoundError,
    UnspeckleError,
)
from unspeckle.io.frames import read_frames
from unspeckle.io.numbering import find_missing_files
from unspeckle.io.output import check_output, lock_output, translate_write_errors
from unspeckle.io.registry import list_readers
from unspeckle.io.results import save_result
from unspeckle.workflows import chain
from unspeckle.workflows.series.states import get_frames_per_state
from unspeckle.workflows.series.streams import StreamState, iterate_stream_states
from unspeckle.workflows.settings import Settings

_SETTLING_TIME = 0.5  # seconds without a change, after which a file is read
_MAX_STALL_TIME = 10.0  # seconds without a change, after which an unreadable file is an error
_POLL_MILLISECONDS = 50
_NUMBERING_WINDOW = 8  # the latest files, in whose numbers a gap is sought
_SORT_KEY = natsort_keygen(alg=ns.PATH | ns.IGNORECASE)


def watch_directory(
    directory: str | os.PathLike[str],
    *,
    variable: str | None = None,
    channel: str | None = None,
    exclude: Path | None = None,
    timeout: float | None = None,
    allow_gaps: bool = False,
    stop: threading.Event | None = None,
) -> Generator[NumericArray]:
    """Yield the frames of the files in a directory, and of those that appear, in natural order.

    A file is read once it has not changed for half a second and decodes completely. The first file
    of a readable format sets the extension; files with another one are ignored.

    Args:
        directory: Where the camera software writes.
        variable: As for `read_frames`.
        channel: As for `read_frames`.
        exclude: A file that is not a frame, such as a mask.
        timeout: End after this many seconds without a new file. By default, never.
        allow_gaps: Accept a gap in the files' numbers. It would shift phase-stepped frames.
        stop: Set it, from any thread, to end the iteration.

    Yields:
        Each frame as recorded, of shape [rows, columns].

    Raises:
        InputError: If a file stays unreadable, arrives out of order, or follows a gap.
    """
    import watchfiles

    directory = _resolve_directory(directory)
    stop = stop or threading.Event()
    queue = _FileQueue(exclude.resolve() if exclude else None)
    recent: deque[Path] = deque(maxlen=_NUMBERING_WINDOW)
    events = watchfiles.watch(
        directory,
        watch_filter=None,
        debounce=_POLL_MILLISECONDS,
        step=_POLL_MILLISECONDS // 5,
        rust_timeout=_POLL_MILLISECONDS,
        yield_on_timeout=True,
        recursive=False,
        stop_event=stop,
    )
    with closing(events):
        next(events, None)  # starts the watcher, so that no file is missed after the listing
        queue.add_files(directory.iterdir())
        for changes in events:
            queue.add_files(Path(name) for _, name in changes)
            for path, frames in queue.read_complete_files(variable, channel):
                if stop.is_set():
                    return
                warn = len(recent) == _NUMBERING_WINDOW - 1  # once, not for each file
                recent.append(path)
                if not allow_gaps and (missing := find_missing_files(list(recent), warn=warn)):
                    raise InputError(f"{missing[0].name} is missing before {path}")
                yield from frames
            if not changes and queue.get_idle_time() > (math.inf if timeout is None else timeout):
                return


class DirectoryStream:
    """The measurement of a watched directory. Other threads may set its two events.

    Args:
        directory: Where the camera software writes.
        settings: The measurement's settings.
        output_directory: A new or empty directory, in which every state is saved as
            state_NNNNNN.nc. Without it, states are skipped when the caller is behind.
        mask: A mask file, which may lie among the frames.
        period: As for `process_stream`.
        variable: As for `watch_directory`.
        channel: As for `watch_directory`.
        timeout: As for `watch_directory`.

    Attributes:
        directory: The absolute path of that directory.
        new_reference: As for `process_stream`.
        stop: Ends the iteration.
    """

    def __init__(
        self,
        directory: Path,
        settings: Settings,
        *,
        output_directory: Path | None = None,
        mask: Path | None = None,
        period: float | None = None,
        variable: str | None = None,
        channel: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self.directory = _resolve_directory(directory)
        self.new_reference = threading.Event()
        self.stop = threading.Event()
        chain.check_settings(settings)
        if output_directory:
            if output_directory.resolve() == self.directory:
                raise InputError(f"the output {output_directory} is the watched directory")
            _check_output_directory(output_directory)
        self._output_directory = output_directory
        is_live = not output_directory and settings.series != "increments"
        frames = watch_directory(
            self.directory,
            variable=variable,
            channel=channel,
            exclude=mask,
            timeout=timeout,
            allow_gaps=get_frames_per_state(settings) == 1 and is_live,
            stop=self.stop,
        )
        self._states = iterate_stream_states(
            frames,
            settings,
            mask=mask,
            period=period,
            live=is_live,
            new_reference=self.new_reference,
        )

    def iterate_states(self) -> Generator[StreamState]:
        """Yield each state that is measured, after it is saved. This runs once."""
        output_directory = self._output_directory
        try:
            with _lock_directory(output_directory) if output_directory else nullcontext():
                for state in self._states:
                    if output_directory:
                        name = f"state_{state.result.state_index:06}.nc"
                        save_result(output_directory / name, state.result)
                    yield state
        except InputError:
            if not self.stop.is_set():  # a stop may cut the frames of a state
                raise
        finally:
            self.stop.set()
            self._states.close()


def _resolve_directory(directory: str | os.PathLike[str]) -> Path:
    path = Path(directory).resolve()
    if not path.is_dir():
        raise PathNotFoundError(f"{path} is not a directory")
    return path


def _check_output_directory(path: Path) -> None:
    """Refuse a directory that is not empty, so that two recordings are never mixed."""
    if not path.is_dir():
        check_output(path, overwrite=False)
    elif any(path.iterdir()):
        raise OutputExistsError(f"{path} is not empty; name another directory")


@contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    with lock_output(path):
        _check_output_directory(path)
        with translate_write_errors(path):
            path.mkdir(exist_ok=True)
        yield


class _FileQueue:
    """The files that have appeared and have not been read, with the time of their last change."""

    def __init__(self, exclude: Path | None) -> None:
        self._exclude = exclude
        self._suffixes = {suffix for _, reader in list_readers() for suffix in reader.suffixes}
        self._suffixes -= {"", ".txt", ".dat"}  # the camera software's logs
        self._pending: dict[Path, tuple[tuple[int, int] | None, float]] = {}
        self._last_path: Path | None = None
        self._last_version = (0, 0)  # of the newest file that has been read
        self._last_activity = time.monotonic()

    def add_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            is_frame = path.suffix.lower() in self._suffixes and not path.name.startswith(".")
            if not is_frame or path == self._exclude or not (version := _get_version(path)):
                continue
            if self._last_path and _SORT_KEY(path.name) <= _SORT_KEY(self._last_path.name):
                if version[1] <= self._last_version[1]:
                    continue  # a late event of a file that has been read
                raise InputError(f"{path} was written after {self._last_path.name} had been read")
            if self._pending.get(path, (None,))[0] != version:
                self._pending[path] = version, time.monotonic()

    def read_complete_files(
        self, variable: str | None, channel: str | None
    ) -> Iterator[tuple[Path, NumericArray]]:
        """Yield the files in order, up to the first that may still be being written."""
        for path in sorted(self._pending, key=lambda path: _SORT_KEY(path.name)):
            version, change_time = self._pending[path]
            if path.suffix.lower() not in self._suffixes or not path.exists():
                del self._pending[path]  # another format, or a temporary name
                continue
            stable_time = time.monotonic() - change_time
            if stable_time < _SETTLING_TIME:
                return
            try:
                frames = read_frames(path, variable=variable, channel=channel)
            except UnspeckleError:
                if _get_version(path) == version and stable_time > _MAX_STALL_TIME:
                    raise
                frames = None
            if (current := _get_version(path)) != version:
                self._pending[path] = current, time.monotonic()
                return
            if frames is None or version is None:
                return
            del self._pending[path]
            self._suffixes = {path.suffix.lower()}
            self._last_path = path
            self._last_version = max(version, self._last_version, key=lambda item: item[1])
            yield path, frames
            self._last_activity = time.monotonic()

    def get_idle_time(self) -> float:
        return 0 if self._pending else time.monotonic() - self._last_activity


def _get_version(path: Path) -> tuple[int, int] | None:
    """Return the size and the modification time of `path`, or None if it is not a file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return (status.st_size, status.st_mtime_ns) if path.is_file() else None
