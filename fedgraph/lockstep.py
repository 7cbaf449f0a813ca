"""Running several brief jobs stage by stage, in place of one after the other.

A small client's round runs more code than a core's caches hold, and each piece of it only once. It takes about half as
long if another client has just run the same piece. So a job calls `end_stage` between such pieces, and the other jobs
then catch up. Each job has a thread for its stack and for torch's modes, but only one runs at any time.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from fedgraph.workers import DaemonThreadPool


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
    """Runs groups of jobs, which take turns at each `end_stage`. No job may wait for another.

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
