"""Numba loops over plain arrays.

Kernels release the GIL and are cached on disk. They check no bounds: callers validate what they pass.
None uses Numba's threading layer, which can abort the process beside torch's OpenMP on macOS or when
two clients enter it at once. Those that take `(part, parts)` first are spread over threads by `threads.in_parts`.

Running one kernel on several threads.

Each part writes rows of its own, and adds to them in the order of the edges, so the result is the same for any
number of threads. The pool is shared by all callers, and a caller does whatever the pool has not begun.

Reusing memory. A page that is new to the process costs a fault, which can take longer than the work done on it.
"""

import ctypes
import math
import os
import platform
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numba
import numpy as np

from fedgraph.workers import Workers

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    # Sums may be reordered and fused, which vectorises them. NaN and infinity keep their meaning.
    return numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")(function)


def frozen(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """A contiguous read-only view. Numba would compile a kernel again for each mix of writable inputs."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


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


_LARGE = 2**25  # bytes from which glibc maps every block anew
_SPARE = 2**29  # bytes of such blocks that are kept while nothing uses them
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3

_spare: list[np.ndarray] = []
_returned: deque[np.ndarray] = deque()  # apart, since the collector may add one while the lock is held
_lock = threading.Lock()


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing a batch's arrays back to the system, unless the user has tuned it."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        for option, size in ((_M_MMAP_THRESHOLD, _LARGE), (_M_TRIM_THRESHOLD, 4 * _LARGE), (_M_TOP_PAD, 2 * _LARGE)):
            ctypes.CDLL(None).mallopt(option, size)


def release_spare_memory() -> None:
    """Before work of another kind, which could not use the blocks that the last one left."""
    with _lock:
        _settle()
        _spare.clear()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _settle() -> None:
    while _returned:
        _spare.append(_returned.popleft())
    while sum(map(len, _spare)) > _SPARE:
        del _spare[0]


def _give_back(block: np.ndarray) -> None:
    _returned.append(block)
    if _lock.acquire(blocking=False):
        _settle()
        _lock.release()


def room(shape: tuple[int, ...], dtype: Any, zeroed: bool = False) -> np.ndarray:
    """A new array. A large one lies in a block that is used again once the array and all its views are gone."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not _LARGE // 2 <= size <= _SPARE // 2:
        return (np.zeros if zeroed else np.empty)(shape, dtype)
    with _lock:
        _settle()
        fitting = [i for i, block in enumerate(_spare) if size + 64 <= len(block) <= 1.5 * size]
        block = _spare.pop(fitting[-1]) if fitting else np.empty(size + size // 8, np.uint8)
    start = -block.ctypes.data % 64
    # Views of an array over a foreign buffer keep that array alive, and not only the block.
    array = np.frombuffer(block.data[start : start + size], dtype)
    weakref.finalize(array, _give_back, block).atexit = False
    if zeroed:
        array.fill(0)
    return array.reshape(shape)
