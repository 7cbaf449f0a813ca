"""The runtime of the kernels: how they are compiled, spread over threads and given memory for their results.

No kernel uses Numba's threading layer, which can abort the process beside torch's OpenMP on macOS, or when two clients
enter it at once. A kernel that takes `(part, parts)` first is spread over threads by `in_parts`. Each part writes rows
of its own and adds to them in the order of the edges, so the result is the same for any number of threads.

An index in a hot loop is cast to `np.uint64`, which spares it Numba's test for a negative one.

Large results reuse memory, because a page that is new to the process costs a fault, which can take longer than the work
done on it.
"""

import ctypes
import math
import os
import platform
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import numba
import numpy as np

from fedgraph.kernels.caching import KernelCache
from fedgraph.workers import DaemonThreadPool

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile a function with Numba, so that it releases the GIL and is cached on disk.

    Args:
        function: A function of arrays and numbers.
    """
    # Sums may be reordered and fused, which vectorises them. NaN and infinity keep their meaning.
    compiled = numba.njit(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")(function)
    compiled._cache = KernelCache(function)  # where `cache=True` puts Numba's own
    return compiled


def inlined(function: F) -> F:
    """Compile a helper whose code becomes part of each kernel that calls it. It cannot allocate arrays.

    Args:
        function: A function of arrays, numbers and vectors.
    """
    return numba.njit(forceinline=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True)(function)


def frozen(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Return a contiguous read-only view, since Numba would compile a kernel again for each mix of writable inputs.

    Args:
        array: An input of a kernel. It is copied only if its layout or type has to change.
        dtype: The type to convert to, if any.
    """
    view = np.ascontiguousarray(array, dtype).view()
    view.setflags(False)  # type: ignore[call-arg]  # `write`, whose keyword would triple the time
    return view


def with_frozen_inputs(function: F) -> F:
    """Wrap a kernel so that every array reaches it through `frozen`.

    Args:
        function: A kernel that writes to none of its arguments. The wrapper takes them by position.
    """

    def call(*arguments: Any) -> Any:
        return function(*[frozen(value) if isinstance(value, np.ndarray) else value for value in arguments])

    return cast(F, wraps(function)(call))


# Multiplications that are worth waking a thread for: about a fifth of a millisecond.
WORK_PER_THREAD = 2**21

_pool = DaemonThreadPool(os.cpu_count() or 1, "kernels")


def in_parts(threads: int, work: int, job: Callable[..., None], *arguments: Any, parts_each: int = 8) -> None:
    """Run a kernel on several threads, and return when all parts are done.

    Each thread takes the next part when it is free, so one that shares its core with a sampler holds nobody up. All
    callers share one pool, and a caller itself runs the parts that the pool has not begun.

    Args:
        threads: The most threads to use, the caller's included.
        work: The number of multiplications in all. Small jobs stay on the calling thread.
        job: The kernel, called as `job(part, parts, *arguments)`.
        *arguments: Its other arguments.
        parts_each: The most parts for each thread. Give 1 if every part reads all of the input.
    """
    most = work // WORK_PER_THREAD
    threads = min(threads, most)
    if threads < 2:
        job(0, 1, *arguments)
        return
    parts = threads * min(parts_each, most // threads)
    waiting = iter(range(parts))
    inputs = list(arguments)

    def take_parts() -> None:
        for part in waiting:
            job(part, parts, *inputs)

    others = [_pool.submit(take_parts) for _ in range(threads - 1)]
    take_parts()
    for future in others:
        if not future.cancel():
            future.result()
    inputs.clear()  # a cancelled job stays in the pool's queue for a while, and must not keep the arrays alive


@kernel
def first_row(indptr: np.ndarray, part: int, parts: int) -> int:
    """Return the row at which a part begins, such that all parts have about as many rows plus edges.

    Args:
        indptr: [rows + 1] CSR offsets.
        part: The part, from 0 to `parts`. The last value gives the end of the rows.
        parts: The number of parts.
    """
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
    """Return the part that writes a source's row.

    Runs of 16 sources are dealt out evenly, since the busiest sources often lie together.

    Args:
        source: The row's number.
        parts: The number of parts.
    """
    return (((source >> 4) * 40503) & 0xFFFF) * parts >> 16


_ALIGNED = 2**17  # bytes from which it pays to begin an array with a cache line
_LARGE = 2**25  # bytes from which glibc maps every block anew
_SPARE = 2**29  # bytes of such blocks that are kept while nothing uses them
# Values for `mallopt`, by the numbers of M_MMAP_THRESHOLD, M_TRIM_THRESHOLD and M_TOP_PAD.
_MALLOC_OPTIONS = {-3: _LARGE, -1: 4 * _LARGE, -2: 2 * _LARGE}
_M_ARENA_MAX = -8

_spare: list[np.ndarray] = []
_returned: deque[np.ndarray] = deque()  # apart, since the collector may add one while the lock is held
_lock = threading.Lock()


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing a batch's arrays back to the system, unless the user has tuned its allocator."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


def use_one_heap() -> None:
    """Have later threads allocate from glibc's main heap, the only one whose end `release_spare_memory` can free."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def release_spare_memory() -> None:
    """Hand unused memory back to the system, before work of another kind that could not reuse its blocks."""
    with _lock:
        _collect_returned()
        _spare.clear()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _collect_returned() -> None:
    """Make the returned blocks spare, and free the oldest beyond the limit. The caller holds the lock."""
    while _returned:
        _spare.append(_returned.popleft())
    while sum(map(len, _spare)) > _SPARE:
        del _spare[0]


def _give_back(block: np.ndarray) -> None:
    _returned.append(block)
    if _lock.acquire(blocking=False):
        _collect_returned()
        _lock.release()


def allocate(shape: tuple[int, ...], dtype: Any, zeroed: bool = False) -> np.ndarray:
    """Allocate an array. A large one lies in a block that is reused once the array and all its views are gone.

    Args:
        shape: The array's shape.
        dtype: Its type.
        zeroed: Whether to fill it with zeros. Otherwise its contents are arbitrary.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _ALIGNED:
        return (np.zeros if zeroed else np.empty)(shape, dtype)
    if not _LARGE // 2 <= size <= _SPARE // 2:
        block = (np.zeros if zeroed else np.empty)(size + 64, np.uint8)
        return np.ndarray(shape, dtype, block, -block.ctypes.data % 64)
    with _lock:
        _collect_returned()
        fitting = [i for i, block in enumerate(_spare) if size + 64 <= len(block) <= 1.5 * size]
        smallest = min(fitting, key=lambda i: len(_spare[i]), default=None)
        block = np.empty(size + size // 8, np.uint8) if smallest is None else _spare.pop(smallest)
    start = -block.ctypes.data % 64
    # Views of an array over a foreign buffer keep that array alive, and not only the block.
    array = np.frombuffer(block.data[start : start + size], dtype)
    weakref.finalize(array, _give_back, block).atexit = False
    if zeroed:
        array.fill(0)
    return array.reshape(shape)
