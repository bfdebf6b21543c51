"""Overlapping the work on successive items of an iterator that may block, such as a camera."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

_WORKER_COUNT = 2
_JOIN_TIMEOUT = 1.0  # seconds, for a source that is blocked when the pipeline is closed


class _Outcome[Result](NamedTuple):
    """A task's `result`, and the `time.monotonic` at which it has waited as long as it ran."""

    result: Result
    expiry_time: float


class Pipeline[Item]:
    """Reads `items` in a thread, from the start of a `with` block to its end.

    Args:
        items: The source. An exception in it is raised after the results of the earlier items.
        is_live: Read continuously, and keep only the newest item. Otherwise one item is buffered,
            and none is skipped.
    """

    def __init__(self, items: Iterator[Item], *, is_live: bool) -> None:
        self._is_live = is_live
        self._buffer: deque[Item] = deque(maxlen=1)
        self._condition = threading.Condition()
        self._is_finished = False
        self._error: BaseException | None = None
        self._reader = threading.Thread(target=self._read_items, args=(items,), daemon=True)
        self._executor = ThreadPoolExecutor(_WORKER_COUNT)

    def __enter__(self) -> Self:
        self._reader.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        if sys.is_finalizing():  # the reader is suspended, possibly while it holds the lock
            return
        self._mark_finished()
        self._executor.shutdown(wait=False, cancel_futures=True)
        # The caller may release its camera next. Garbage collection can run this in any thread.
        if threading.current_thread() is not self._reader:
            self._reader.join(_JOIN_TIMEOUT)

    def run_tasks[Result](
        self, create_task: Callable[[Item], Callable[[], Result]], first_items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield the result of each item's task in order. None waits for a later item.

        Args:
            create_task: Runs in the caller's thread. The task that it returns runs in a worker.
            first_items: Items that precede those of the source.
        """
        pending: deque[Future[_Outcome[Result]]] = deque()

        def submit_item(item: Item) -> None:
            pending.append(self._executor.submit(_run_task, create_task(item)))
            pending[-1].add_done_callback(self._notify_waiters)

        def can_submit() -> bool:
            return bool(self._buffer) and len(pending) < _WORKER_COUNT

        def has_result() -> bool:
            return bool(pending) and pending[0].done()

        def is_exhausted() -> bool:
            return self._is_finished and not self._buffer and not pending

        for item in first_items:
            submit_item(item)
        while True:
            with self._condition:
                self._condition.wait_for(lambda: has_result() or can_submit() or is_exhausted())
            if is_exhausted():
                break
            outcome = pending.popleft().result() if has_result() else None
            is_superseded = self._is_live and bool(pending or self._buffer)
            is_stale = outcome and is_superseded and time.monotonic() > outcome.expiry_time
            if can_submit():
                submit_item(self._take_item())
            if outcome and not is_stale:
                yield outcome.result
        if self._error:
            raise self._error

    def _take_item(self) -> Item:
        with self._condition:
            self._condition.notify_all()
            return self._buffer.pop()

    def _read_items(self, items: Iterator[Item]) -> None:
        try:
            for item in items:
                with self._condition:
                    self._buffer.append(item)
                    self._condition.notify_all()
                    if not self._is_live:
                        self._condition.wait_for(lambda: self._is_finished or not self._buffer)
                    if self._is_finished:
                        return
        except BaseException as error:  # raised again in the caller's thread
            self._error = error
        finally:
            self._mark_finished()

    def _mark_finished(self) -> None:
        self._is_finished = True
        self._notify_waiters()

    def _notify_waiters(self, _future: object = None) -> None:
        with self._condition:
            self._condition.notify_all()


def _run_task[Result](task: Callable[[], Result]) -> _Outcome[Result]:
    start_time = time.monotonic()
    result = task()
    end_time = time.monotonic()
    return _Outcome(result, end_time + (end_time - start_time))
