"""The edges that a sparse operation runs over."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedgraph.kernels import frozen
from fedgraph.kernels.memory import room
from fedgraph.kernels.segments import segment_ids
from fedgraph.kernels.threads import in_parts

LARGE = 2**20  # numbers in a result, from which its memory matters more than a call into Python

_NUMBERS = {torch.float32: np.float32, torch.float64: np.float64}


def tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """Without a copy, unless the array is read-only or the device is another."""
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)


def array(x: Tensor) -> np.ndarray:
    # Each operation of torch lets go of the GIL, and a simulated client then waits to get it back.
    x = x.detach() if x.requires_grad and torch.is_grad_enabled() else x
    return (x if x.is_contiguous() else x.contiguous()).numpy()


def on_kernels(x: Tensor) -> bool:
    """Whether our kernels take this tensor. Any other is left to torch's own operations."""
    return x.is_cpu and x.dtype in _NUMBERS


def fresh(like: Tensor, *shape: int, zeroed: bool = False) -> np.ndarray:
    return room(shape, _NUMBERS[like.dtype], zeroed)


def run(job: Callable[..., None], work: int, *arguments: Any) -> None:
    """Call a kernel on no more threads than torch may use."""
    in_parts(torch.get_num_threads(), work, job, *arguments)


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where a sparse matrix has entries, as CSR of any integer type.

    As a graph it is bipartite: a row is a target, an entry an edge, and one of the `width` columns a source.
    """

    indptr: np.ndarray
    indices: np.ndarray
    width: int
    device: torch.device

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @cached_property
    def rows(self) -> Tensor:
        """Each entry's row."""
        return tensor(segment_ids(self.indptr), self.device)

    @cached_property
    def columns(self) -> Tensor:
        return tensor(self.indices.astype(np.int64), self.device)

    @cached_property
    def counts(self) -> Tensor:
        """Each row's entries."""
        return tensor(np.diff(self.indptr).astype(np.int64), self.device)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """For kernels, which check no bounds."""
        indptr, indices = self.indptr, self.indices
        if indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
            raise ValueError(f"indptr must rise from 0 to {len(indices)}, the number of entries")
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.width:
            raise ValueError(f"the indices must be at least 0 and below the width, {self.width}")
        return frozen(indptr, np.int64), frozen(indices, np.int32 if self.width < 2**31 else np.int64)
