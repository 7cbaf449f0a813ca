"""Reusing memory. A page that is new to the process costs a fault, which can take longer than the work done on it."""

import ctypes
import math
import os
import platform
import threading
import weakref
from collections import deque
from functools import cache
from typing import Any

import numpy as np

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
