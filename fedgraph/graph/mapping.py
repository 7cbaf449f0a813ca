"""Memory maps that keep no file open.

Python's `mmap` holds a descriptor for as long as a map lives, unless it has `trackfd`, which came with 3.13. A
partition has a dozen arrays or more, and macOS allows a process 256 descriptors.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


class _Mapping:
    """A read-only map of a `.npy` file. It is the `base` of its array, and ends with the last view of that."""

    def __init__(self, path: Path) -> None:
        layout = np.load(path, mmap_mode="r", allow_pickle=False)
        size = layout.offset + layout.nbytes
        with path.open("rb") as file:
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if address == _MAP_FAILED:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.__array_interface__ = layout.__array_interface__ | {"data": (address + layout.offset, True)}


def map_array(path: Path) -> np.ndarray:
    """Return the array in the `.npy` file `path`, read-only and read on demand, or raise `OSError`."""
    return np.asarray(_Mapping(path))
