"""Numba loops over plain arrays.

Kernels release the GIL and are cached on disk. They check no bounds: callers validate what they pass.
None uses Numba's threading layer, which can abort the process beside torch's OpenMP on macOS or when
two clients enter it at once. Those that take `(part, parts)` first are spread over threads by `threads.in_parts`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    # Sums may be reordered and fused, which vectorises them. NaN and infinity keep their meaning.
    return numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")(function)


def frozen(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """A contiguous read-only view. Numba would compile a kernel again for each mix of writable inputs."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view
