"""Preparing the next batches while the current one trains."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

from fedgraph.workers import Workers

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
