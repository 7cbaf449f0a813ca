"""A thread pool that never holds the process open.

`ThreadPoolExecutor` joins its threads at exit, so one call that never returns would defeat every deadline.

Preparing the next batches while the current one trains.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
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


A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")


def prefetched(jobs: Sequence[A], sample: Callable[[A], B], fill: Callable[[B], C], depth: int) -> Iterator[C]:
    """Yield `fill(sample(job))` in order, with at most `depth` under way beside the one in use.

    `sample` runs concurrently. `fill` runs on one thread, in order, so the cache sees the same requests
    in every run. The waits here end when the peer calls do, each of which has a deadline.
    """
    if depth == 0 or len(jobs) < 2:
        yield from (fill(sample(job)) for job in jobs)
        return
    samplers, filler = Workers(depth, "sampling"), Workers(1, "fetching")
    ahead: deque[tuple[Future[B], Future[C]]] = deque()
    try:
        for job in jobs:
            sampled = samplers.submit(sample, job)
            ahead.append((sampled, filler.submit(lambda sampled: fill(sampled.result()), sampled)))
            if len(ahead) > depth:
                yield ahead.popleft()[1].result()
        while ahead:
            yield ahead.popleft()[1].result()
    finally:
        samplers.close()
        filler.close()
        # After an error, nothing may still be using the cache when the next round begins.
        wait([filled for _, filled in ahead if not filled.cancel()])
