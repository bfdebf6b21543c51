"""Resumable runs: stages of independent tasks, executed in threads or on a Dask cluster.

A run works in the directory OUTPUT.unfinished, under the output's lock. Each task writes a record
once its results are complete, and a resumed run executes only the tasks that have no record.
"""

import json
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import urlsplit

from unspeckle.core.exceptions import (
    FileError,
    InputError,
    MissingDependencyError,
    OutputExistsError,
    PathNotFoundError,
)
from unspeckle.io.output import lock_output, translate_write_errors
from unspeckle.models.runtime import limit_model_threads
from unspeckle.workflows.series.identity import compute_file_digest

if TYPE_CHECKING:
    from distributed import Client

# Receives the stage's name, its number of completed tasks, and its total number of tasks.
type ProgressCallback = Callable[[str, int, int], None]
type Scheduler = str | Client | None

READ_STAGE = "de-noising"  # the stage that reads the input
_IDENTITY_FILE = "identity.txt"
_RESULTS_DIRECTORY = "results"
_MAX_SUBMITTED_TASKS = 2000  # bounds the size of a Dask graph
_CONNECTION_TIMEOUT = 10  # seconds
_CORES_PER_THREAD = 4


class ClusterError(FileError, ConnectionError):
    """The Dask scheduler cannot be reached, or its workers cannot complete a task."""


class UnresumableRunError(InputError):
    """The completed tasks of a run are of no use, so its work directory is deleted."""


@dataclass(frozen=True)
class RunOptions:
    """The parameters of the same names of `denoise_series`."""

    scheduler: Scheduler = None
    overwrite: bool = False
    report: ProgressCallback | None = None


@dataclass
class TaskRecord:
    """What a completed task reports to the later stages.

    Attributes:
        missing: The reason for each state or file that has no result, by index.
        lost_steps: The states whose increment is unknown, which ends a sum over time.
        frame_range: The start and stop index of the frames that `checksum` covers.
        checksum: The digest of those frames, if they came from an array.
        activities: For each state, how much the phase moves in the step that leads to it.
    """

    missing: dict[int, str] = field(default_factory=dict)
    lost_steps: list[int] = field(default_factory=list)
    frame_range: tuple[int, int] = (0, 0)
    checksum: str = ""
    activities: list[float] = field(default_factory=list)


class Run:
    """The work directory of one output, and the executor of its stages."""

    def __init__(self, directory: Path, client: Client | None, options: RunOptions) -> None:
        self.directory = directory
        self.results_directory = directory / _RESULTS_DIRECTORY
        self.options = options
        self._client = client

    def execute_stage(
        self,
        name: str,
        task: Callable[..., TaskRecord | None],
        task_count: int,
        get_arguments: Callable[[int], tuple[object, ...]] = lambda index: (index,),
    ) -> list[TaskRecord]:
        """Call `task(*get_arguments(index))` for each index that has no record yet.

        Args:
            name: The relative directory of the stage's records. Its last part is displayed.
            task: A picklable function. It must be idempotent, because a cluster may repeat it.
            task_count: The number of tasks.
            get_arguments: Called in this thread, in the order of the indices.

        Returns:
            The records of all tasks, in order.
        """
        (self.directory / name).mkdir(parents=True, exist_ok=True)
        paths = [self.directory / name / f"{index}.json" for index in range(task_count)]
        pending = [index for index, path in enumerate(paths) if not path.exists()]
        calls = ((paths[index], *get_arguments(index)) for index in pending)
        completed_count = task_count - len(pending)
        report = self.options.report or (lambda *_: None)

        def advance_progress() -> None:
            nonlocal completed_count
            completed_count += 1
            report(Path(name).name, completed_count, task_count)

        report(Path(name).name, completed_count, task_count)
        if self._client:
            _execute_on_cluster(self._client, task, calls, len(pending), advance_progress)
        else:
            _execute_in_threads(task, calls, len(pending), advance_progress)
        return [_read_record(path) for path in paths]

    def invalidate_stages(self, name: str, identity: str) -> None:
        """Delete the results and the stages under `name`, unless they were made for `identity`."""
        identity_path = self.directory / f"stage-{_IDENTITY_FILE}"
        if identity_path.exists() and identity_path.read_text() != identity:
            for path in [self.directory / name, *self.results_directory.iterdir()]:
                _delete_path(path)
        _write_text(identity_path, identity)


@contextmanager
def open_run(
    output: Path,
    identity: str,
    options: RunOptions,
    verify_records: Callable[[Iterable[TaskRecord]], bool] = lambda records: True,
) -> Iterator[Run]:
    """Start or resume the run of `output`. Its work directory is deleted once the block succeeds.

    Args:
        output: The output, which stays locked within the block.
        identity: A digest of the inputs and settings. A run with another one is not resumed.
        options: The scheduler, the progress callback, and whether to discard such a run.
        verify_records: Whether the records of `READ_STAGE` still describe the input.
    """
    directory = get_work_directory(output)
    with lock_output(output), translate_write_errors(output), ExitStack() as stack:
        client = options.scheduler
        if isinstance(client, str):
            client = stack.enter_context(_connect_client(client))
        run = Run(directory, client, options)
        _prepare_work_directory(run, identity, verify_records)
        if client:
            with _translate_cluster_errors():
                is_shared = all(client.run(os.path.isdir, str(directory)).values())
            if not is_shared:
                raise PathNotFoundError(
                    f"the cluster's workers cannot access {directory}; use a shared file system"
                )
        try:
            yield run
        except UnresumableRunError:
            _delete_work_directory(run)
            raise
        _delete_work_directory(run)


def get_work_directory(output: Path) -> Path:
    """Return the absolute path of the work directory of `output`."""
    output = output.absolute()
    return output.with_name(f"{output.name}.unfinished")


def collect_missing(records: Iterable[TaskRecord]) -> dict[int, str]:
    """Merge the `missing` entries of `records`."""
    return {index: reason for record in records for index, reason in record.missing.items()}


@contextmanager
def guard_files(*paths: Path | None) -> Iterator[None]:
    """Raise `UnresumableRunError` if one of `paths`, which tasks read, changes within the block."""
    digests = {path: compute_file_digest(path) for path in paths if path}
    yield
    for path, digest in digests.items():
        if compute_file_digest(path) != digest:
            raise UnresumableRunError(
                f"{path} changed during the run, so the results are inconsistent; repeat the "
                "command, with --overwrite if it wrote any"
            )


@contextmanager
def open_work_file(path: Path) -> Iterator[BinaryIO]:
    """Create `path` atomically and without a lock, since two workers may run the same task."""
    partial_path = path.with_name(f".{secrets.token_hex(6)}.partial")
    with partial_path.open("wb") as file:
        yield file
    partial_path.replace(path)


def _write_text(path: Path, text: str) -> None:
    with open_work_file(path) as file:
        file.write(text.encode())


def _prepare_work_directory(
    run: Run, identity: str, verify_records: Callable[[Iterable[TaskRecord]], bool]
) -> None:
    identity_path = run.directory / _IDENTITY_FILE
    # The results directory is the first thing that a run moves away when it ends.
    if identity_path.exists() and run.results_directory.exists():
        records = map(_read_record, (run.directory / READ_STAGE).glob("[0-9]*.json"))
        if identity_path.read_text() == identity and verify_records(records):
            for path in list(run.results_directory.rglob("*.partial")):
                path.unlink()
            return
        if not run.options.overwrite:
            raise OutputExistsError(
                f"{run.directory} is a run with other inputs or settings; repeat its command to "
                "finish it, or pass --overwrite (overwrite=True) to discard it"
            )
    if identity_path.exists():
        _delete_work_directory(run)
    elif run.directory.exists() and any(x.suffix != ".partial" for x in run.directory.iterdir()):
        raise OutputExistsError(
            f"{run.directory} was not written by unspeckle; move it, or name another output"
        )
    run.directory.mkdir(exist_ok=True)
    _write_text(identity_path, identity)
    run.results_directory.mkdir()


def _delete_work_directory(run: Run) -> None:
    """Delete in an order that leaves neither a resumable nor a foreign directory after a kill."""
    if run.results_directory.exists():
        run.results_directory.rename(run.directory / "discarded")
    for path in sorted(run.directory.iterdir(), key=lambda path: path.name == _IDENTITY_FILE):
        _delete_path(path)
    run.directory.rmdir()


def _delete_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _read_record(path: Path) -> TaskRecord:
    record = TaskRecord(**json.loads(path.read_bytes()))
    record.missing = {int(index): reason for index, reason in record.missing.items()}
    return record


def _execute_task(
    task: Callable[..., TaskRecord | None], thread_count: int, record_path: Path, *arguments: object
) -> None:
    with limit_model_threads(thread_count):
        record = task(*arguments) or TaskRecord()
    _write_text(record_path, json.dumps(asdict(record)))


def _execute_in_threads(
    task: Callable[..., TaskRecord | None],
    calls: Iterable[tuple[object, ...]],
    call_count: int,
    advance_progress: Callable[[], None],
) -> None:
    """Start the calls in order, so that a compressed stack is decoded once, from start to end."""
    # Whole frames parallelise far better than the network's small layers do.
    max_thread_count = max((os.process_cpu_count() or 1) // _CORES_PER_THREAD, 2)
    thread_count = max(min(call_count, max_thread_count), 1)
    execute: Callable[..., None] = partial(_execute_task, task, thread_count)
    executor = ThreadPoolExecutor(thread_count)
    try:
        for _ in executor.map(lambda call: execute(*call), calls, buffersize=2 * thread_count):
            advance_progress()
    finally:
        executor.shutdown(cancel_futures=True)  # no task may write after the lock is released


def _execute_on_cluster(
    client: Client,
    task: Callable[..., TaskRecord | None],
    calls: Iterable[tuple[object, ...]],
    call_count: int,
    advance_progress: Callable[[], None],
) -> None:
    from dask.delayed import delayed
    from distributed import as_completed

    shared_task = delayed(task, traverse=False)  # serialised once, not once for each call
    for batch in batched(calls, _MAX_SUBMITTED_TASKS, strict=False):
        with _translate_cluster_errors():
            thread_count = min(_count_host_threads(client), call_count)
            graph = [delayed(_execute_task)(shared_task, thread_count, *call) for call in batch]
            futures = client.compute(graph)
            try:
                for future in as_completed(futures, loop=client.loop):
                    future.result()
                    advance_progress()
            finally:
                for future in futures:
                    future.release()


def _count_host_threads(client: Client) -> int:
    """Return the most worker threads on one host, between which a network's cores are divided."""
    thread_counts: Counter[str | None] = Counter()
    for address, thread_count in client.nthreads().items():
        thread_counts[urlsplit(address).hostname] += thread_count
    return max(thread_counts.values(), default=1)


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError

    try:
        yield
    except KilledWorker as error:
        raise ClusterError(
            "every worker that ran one chunk died, most likely from too little memory; give the "
            "workers more memory or fewer threads, and repeat the command to resume"
        ) from error
    except (CancelledError, ClosedClientError, CommClosedError) as error:
        raise ClusterError(
            "the connection to the Dask scheduler was lost; repeat the command to resume"
        ) from error


def _connect_client(address: str) -> Client:
    try:
        from distributed import Client
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            "scheduler needs the extra [cluster]: pip install distributed"
        ) from error
    try:
        return Client(address, timeout=_CONNECTION_TIMEOUT, set_as_default=False)
    except OSError as error:
        raise ClusterError(f"no Dask scheduler answers at {address}") from error
    except ValueError as error:
        raise InputError(
            f"scheduler must be an address such as tcp://HOST:8786, got {address!r}"
        ) from error
