"""Peers' rows that a client has already fetched."""

import numpy as np

from fedgraph.graph.columns import Column, SparseRows, from_arrays, spec_of, take, to_arrays
from fedgraph.kernels.relabel import KeyTable

_BYTES_A_KEY = 32  # in the key table, with its spare room


class _Growing:
    """A column that rows are added to. Spare room is untouched memory, which costs nothing until used."""

    def __init__(self, like: Column) -> None:
        self._spec = spec_of(like)
        self._arrays = {name: np.zeros((1, *part.shape[1:]), part.dtype) for name, part in to_arrays(like).items()}
        self._used = {name: int(name == "indptr") for name in self._arrays}

    def append(self, rows: Column) -> None:
        parts = to_arrays(rows)
        if "indptr" in parts:
            parts["indptr"] = parts["indptr"][1:] + self._used["values"]
        for name, part in parts.items():
            used, array = self._used[name], self._arrays[name]
            if used + len(part) > len(array):
                self._arrays[name] = np.empty((2 * (used + len(part)), *array.shape[1:]), array.dtype)
                self._arrays[name][:used] = array[:used]
            self._arrays[name][used : used + len(part)] = part
            self._used[name] += len(part)

    @property
    def column(self) -> Column:
        return from_arrays(self._spec, {name: array[: self._used[name]] for name, array in self._arrays.items()})


def _row_bytes(column: Column) -> np.ndarray | int:
    if isinstance(column, SparseRows):
        return np.diff(column.indptr) * (column.values.itemsize + column.indices.itemsize) + column.indptr.itemsize
    return np.asarray(column)[:1].nbytes


class RowCache:
    """Keeps rows until `limit` bytes are used, and never evicts. For one thread at a time.

    Training sweeps the same nodes again and again, which defeats eviction by recency, and the rows that
    come first are mostly those of hubs. What is cached, and so what is sent, is also the same in every run.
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

    def add(self, node_type: str, keys: np.ndarray, columns: dict[str, Column]) -> None:
        """Keep as many of the rows as fit. The keys are distinct, and none is here yet."""
        sizes = np.cumsum(sum(map(_row_bytes, columns.values()), np.full(len(keys), _BYTES_A_KEY)))
        if not (fitting := int(np.searchsorted(sizes, self._limit - self.bytes, side="right"))):
            return
        if node_type not in self._columns:
            self._columns[node_type] = {name: _Growing(column) for name, column in columns.items()}
        for name, column in columns.items():
            self._columns[node_type][name].append(column if fitting == len(keys) else take(column, np.arange(fitting)))
        self._keys.setdefault(node_type, KeyTable()).add(keys[:fitting])
        self.bytes += int(sizes[fitting - 1])
