"""One layer's outputs for a whole neighbourhood, which may be far larger than the client's own partition."""

import tempfile
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from fedgraph.files import make_folder, writing
from fedgraph.graph.columns import Piece, merge
from fedgraph.kernels.segments import copy_segments

_WINDOWS_IN_BUDGET = 4


class LayerRows:
    """`count` rows that arrive in order. If they exceed `budget` bytes, they go to a nameless file in `folder`."""

    def __init__(self, count: int, budget: float, folder: Path) -> None:
        self._count, self._budget, self._folder = count, budget, folder
        self._rows, self._filled = np.empty((0, 0), np.float32), 0
        self._file: IO[bytes] | None = None

    def append(self, rows: Tensor) -> None:
        given = rows.cpu().contiguous().numpy()
        if not self._filled:
            spills = self._count * given[0].nbytes > self._budget
            self._rows = np.empty((0 if spills else self._count, given.shape[1]), given.dtype)
            if spills:
                make_folder(self._folder)
                with writing(self._folder):
                    self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        if self._file is None:
            self._rows[self._filled : self._filled + len(given)] = given
        else:
            with writing(self._folder):
                self._file.write(given.data)
                self._file.flush()
        self._filled += len(given)

    def take(self, rows: np.ndarray) -> Tensor:
        """The file is mapped a window at a time, so that only so much of it is ever resident."""
        if self._file is None:
            return torch.from_numpy(merge(len(rows), [Piece(self._rows, rows, np.arange(len(rows)))]))
        out = np.empty((len(rows), self._rows.shape[1]), self._rows.dtype)
        row_bytes = out.shape[1] * out.itemsize
        size = max(1, int(self._budget / _WINDOWS_IN_BUDGET / row_bytes))
        order = np.argsort(rows)
        windows, firsts = np.unique(rows[order] // size, return_index=True)
        for start, places in zip((windows * size).tolist(), np.split(order, firsts[1:]), strict=False):
            shape = (min(size, self._count - start), out.shape[1])
            window = np.memmap(self._file, out.dtype, "r", start * row_bytes, shape)
            copy_segments(window, rows[places] - start, np.ones_like(places), out, places)
        return torch.from_numpy(out)

    def close(self) -> None:
        self._rows = self._rows[:0].copy()
        if self._file is not None:
            self._file.close()
