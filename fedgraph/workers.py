"""Scheduling work: a pool of daemon threads, a prefetching pipeline and a lockstep on it, and a log of slow progress.

`ThreadPoolExecutor` joins its threads at exit, so one call that never returns would defeat every deadline. This
pool never holds the process open.
"""

import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import islice
from typing import Any, TypeVar

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 10.0

T = TypeVar("T")
A = TypeVar("A")
B = TypeVar("B")


class DaemonThreadPool:
    """A thread pool that starts jobs in the order given, on daemon threads that are created when they are needed.

    Args:
        size: The largest number of threads.
        name: The name of each thread.
    """

    def __init__(self, size: int, name: str) -> None:
        self._size = size
        self._name = name
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0
        self._closed = False

    def submit(self, job: Callable[..., T], *args: Any) -> Future[T]:
        """Queue a call of `job` with `args`. After `close`, the future fails with a `RuntimeError`."""
        future: Future[T] = Future()
        if self._process != os.getpid():  # a fork copies no threads
            self._reset()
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
            del item  # an idle thread must not keep the last arguments and result alive
            with self._lock:
                self._unfinished -= 1

    @staticmethod
    def _run(future: Future[Any], job: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job(*args))
            except BaseException as error:
                future.set_exception(error)


def prefetched(jobs: Sequence[A], sample: Callable[[A], B], fill: Callable[[B], T], depth: int) -> Iterator[T]:
    """Yield `fill(sample(job))` for each job in order, preparing the next ones while the current one is in use.

    The waits here end when the RPCs to peers do, each of which has a deadline.

    Args:
        jobs: What each batch is made from, such as its seed nodes.
        sample: The first stage, which runs for several jobs at once.
        fill: The second stage, which fetches features. It runs on one thread, in order, so the cache sees the same
            requests in every run. Its results are the large ones, so it is only ever one job ahead.
        depth: The most jobs under way beside the one in use. With 0, all runs on the caller's thread.
    """
    if depth == 0 or len(jobs) < 2:
        yield from (fill(sample(job)) for job in jobs)
        return
    samplers = DaemonThreadPool(depth, "sampling")
    filler = DaemonThreadPool(1, "fetching")
    sampled: deque[Future[B]] = deque()
    ahead: deque[Future[T]] = deque()
    waiting = iter(jobs)
    try:
        for _ in jobs:
            room = depth + 1 - len(ahead) - len(sampled)
            sampled.extend(samplers.submit(sample, job) for job in islice(waiting, room))
            while sampled and len(ahead) < 2:
                ahead.append(filler.submit(lambda drawn: fill(drawn.result()), sampled.popleft()))
            yield ahead.popleft().result()
    finally:
        samplers.close()
        filler.close()
        # After an error, nothing may still be using the cache when the next round begins.
        wait([filled for filled in ahead if not filled.cancel()])


class _Job(threading.local):
    """The state of the job on this thread.

    Attributes:
        ring: A lock for each unfinished job of its group, which that job waits for. The running job's is the first.
        paused: The seconds that this thread has spent in `end_stage`.
    """

    def __init__(self) -> None:
        self.ring: deque[threading.Lock] = deque()
        self.paused = 0.0


_job = _Job()


def end_stage() -> None:
    """Let each other job of this thread's group run one stage. Outside `Lockstep.run` it does nothing.

    The caller must hold no lock that those jobs could want.
    """
    if len(ring := _job.ring) > 1:
        began = time.perf_counter()
        own = ring[0]
        ring.rotate(-1)
        ring[0].release()
        own.acquire()
        _job.paused += time.perf_counter() - began


def own_clock() -> float:
    """Return `time.perf_counter`, less the time for which this thread has let other jobs run."""
    return time.perf_counter() - _job.paused


class Lockstep:
    """Runs groups of brief jobs stage by stage: they take turns at each `end_stage`. No job may wait for another.

    A small client's round runs more code than a core's caches hold, and each piece of it only once. A piece takes about
    half as long if another client has just run it. Each job has a thread for its stack and for torch's modes, but only
    one runs at any time.

    Args:
        size: The most jobs in a group.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._pool = DaemonThreadPool(size, "lockstep")

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Run `jobs` to their end, and then raise what the first of them raised, if any did."""
        if len(jobs) > self._size:
            raise ValueError(f"got {len(jobs)} jobs for {self._size} threads")
        turns = [threading.Lock() for _ in jobs]
        ring = deque(turns)
        for turn in turns[1:]:
            turn.acquire()
        futures = [self._pool.submit(_in_turn, job, turn, ring) for job, turn in zip(jobs, turns, strict=True)]
        for future in reversed(futures):  # the last is likely to end last, so this thread wakes only once
            future.exception()
        for future in futures:
            future.result()


def _in_turn(job: Callable[[], None], turn: threading.Lock, ring: deque[threading.Lock]) -> None:
    turn.acquire()
    _job.ring = ring
    try:
        job()
    finally:
        _job.ring = deque()
        ring.popleft()
        if ring:
            ring[0].release()


class SlowProgress:
    """Logs how far some work is, every `PROGRESS_SECONDS`. Work that ends sooner stays silent.

    Args:
        sentence: What to log, with its last `%d` standing for the count.
    """

    def __init__(self, sentence: str) -> None:
        self._before, _, self._after = sentence.rpartition("%d")
        self._shown = time.monotonic()

    def at(self, count: int) -> None:
        """Note that `count` items are done."""
        if (now := time.monotonic()) - self._shown >= PROGRESS_SECONDS:
            self._shown = now
            log.info("%s%d%s", self._before, count, self._after)
