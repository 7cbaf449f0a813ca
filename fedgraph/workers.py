"""A thread pool that never holds the process open.

`ThreadPoolExecutor` joins its threads at exit, so one call that never returns would defeat every deadline.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    """Runs jobs in the order given, on up to `size` daemon threads that start when they are needed."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0
        self._closed = False

    def submit(self, job: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                future.set_exception(RuntimeError(f"{self._name} has stopped"))
                return future
            self._unfinished += 1
            if self._threads < min(self._size, self._unfinished):
                self._threads += 1
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._jobs.put((future, job, args))
        return future

    def close(self) -> None:
        """Let the threads end once the jobs already given are done."""
        with self._lock:
            self._closed = True
            for _ in range(self._threads):
                self._jobs.put(None)

    def _work(self) -> None:
        while (item := self._jobs.get()) is not None:
            self._run(*item)
            del item
            with self._lock:
                self._unfinished -= 1

    @staticmethod
    def _run(future: Future[Any], job: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job(*args))
            except BaseException as error:
                future.set_exception(error)
