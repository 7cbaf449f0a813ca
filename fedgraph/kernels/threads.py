"""Running one kernel on several threads.

Each part writes rows of its own, and adds to them in the order of the edges, so the result is the same for any
number of threads. The pool is shared by all callers, and a caller does whatever the pool has not begun.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from fedgraph.kernels import kernel
from fedgraph.workers import Workers

# Multiplications that are worth waking a thread for: about a fifth of a millisecond.
WORK_A_THREAD = 2**21

_pool = Workers(os.cpu_count() or 1, "kernels")


def in_parts(threads: int, work: int, job: Callable[..., None], *arguments: Any) -> None:
    """Call `job(part, parts, *arguments)` for each of at most `threads` parts."""
    parts = min(threads, work // WORK_A_THREAD)
    if parts < 2:
        job(0, 1, *arguments)
        return
    others = {part: _pool.submit(job, part, parts, *arguments) for part in range(1, parts)}
    job(0, parts, *arguments)
    for part, future in reversed(others.items()):
        if future.cancel():
            job(part, parts, *arguments)
        else:
            future.result()


@kernel
def first_row(indptr: np.ndarray, part: int, parts: int) -> int:
    """Where a part begins, if rows are shared out so that the parts have about as many rows and edges each."""
    low, high = 0, len(indptr) - 1
    share = (indptr[high] + high) * part // parts
    while low < high:
        middle = (low + high) // 2
        if indptr[middle] + middle < share:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def part_of(source: int, parts: int) -> int:
    """Who writes a source's row. Runs of 16 are dealt out evenly, since the busiest sources often lie together."""
    return (((source >> 4) * 40503) & 0xFFFF) * parts >> 16
