"""Peers' rows that a client has already fetched."""

import numpy as np

from fedgraph.graph.columns import Column, SparseRows, from_arrays, spec_of, take, to_arrays
from fedgraph.kernels.relabel import KeyTable
from fedgraph.kernels.segments import copy_segments

_BYTES_A_KEY = 32  # in the key table, with its spare room
_GROWTH = 8


class _Growing:
    """A column that rows are added to. Spare room is untouched memory, which costs nothing until used."""

    def __init__(self, like: Column, limit: int) -> None:
        self._spec, self._limit = spec_of(like), limit
        self._arrays = {name: np.zeros((1, *part.shape[1:]), part.dtype) for name, part in to_arrays(like).items()}
        self._used = {name: int(name == "indptr") for name in self._arrays}

    def append(self, column: Column, rows: np.ndarray) -> None:
        if isinstance(column, np.ndarray):
            copy_segments(
                column, rows, np.ones(len(rows), np.int64), self._room("values", len(rows)), np.arange(len(rows))
            )
            return
        parts = to_arrays(take(column, rows))
        parts["indptr"] = parts["indptr"][1:] + self._used["values"]
        for name, part in parts.items():
            self._room(name, len(part))[:] = part

    def _room(self, name: str, count: int) -> np.ndarray:
        used, array = self._used[name], self._arrays[name]
        self._used[name] = end = used + count
        if end > len(array):
            size = max(end, min(_GROWTH * end, self._limit // max(array[0].nbytes, 1)))
            self._arrays[name] = np.empty((size, *array.shape[1:]), array.dtype)
            self._arrays[name][:used] = array[:used]
        return self._arrays[name][used:end]

    @property
    def column(self) -> Column:
        return from_arrays(self._spec, {name: array[: self._used[name]] for name, array in self._arrays.items()})


def _row_bytes(column: Column, rows: np.ndarray) -> np.ndarray | int:
    if isinstance(column, SparseRows):
        counts = column.indptr[rows + 1] - column.indptr[rows]
        return counts * (column.values.itemsize + column.indices.itemsize) + column.indptr.itemsize
    return np.asarray(column)[:1].nbytes


class RowCache:
    """Keeps rows until `limit` bytes are used, and never evicts. For one thread at a time.

    Training sweeps the same nodes again and again, which defeats eviction by recency, and the rows that
    come first in a batch are mostly those of hubs. What is cached, and so what is sent, is also the same in every run.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._keys: dict[str, KeyTable] = {}
        self._columns: dict[str, dict[str, _Growing]] = {}
        self.bytes = 0

    def find(self, node_type: str, keys: np.ndarray) -> np.ndarray:
        """Each key's row in `columns(node_type)`, or -1."""
        return self._keys.setdefault(node_type, KeyTable()).find(keys)

    def columns(self, node_type: str) -> dict[str, Column]:
        return {name: growing.column for name, growing in self._columns.get(node_type, {}).items()}

    def add(self, node_type: str, keys: np.ndarray, columns: dict[str, Column], rows: np.ndarray) -> None:
        """Keep as many of `rows` as fit, in their order. Their keys are distinct, and none is here yet."""
        rows = rows[: (self._limit - self.bytes) // _BYTES_A_KEY]
        each = sum((_row_bytes(column, rows) for column in columns.values()), np.full(len(rows), _BYTES_A_KEY))
        sizes = np.cumsum(each)
        if not (fitting := int(np.searchsorted(sizes, self._limit - self.bytes, side="right"))):
            return
        if node_type not in self._columns:
            self._columns[node_type] = {name: _Growing(column, self._limit) for name, column in columns.items()}
        for name, column in columns.items():
            self._columns[node_type][name].append(column, rows[:fitting])
        self._keys.setdefault(node_type, KeyTable()).add(keys[rows[:fitting]])
        self.bytes += int(sizes[fitting - 1])
