"""Peers' rows that a client has already fetched.

The call for rows of features or of any other tensor, at both ends. All that is unpacked is checked.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedgraph.exchange.kvstore.registry import TensorRegistry
from fedgraph.exchange.rpc.client import Keys, NodeRefs, Places, RpcClient, request_for
from fedgraph.exchange.rpc.server import RequestContext, check_size, service
from fedgraph.graph.columns import Column, ColumnSpec, Piece, SparseRows, from_arrays, merge, spec_of, take, to_arrays
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import DEGREE, FEATURES, TIME, UNRESOLVED, Schema
from fedgraph.kernels.hashing import KeyTable
from fedgraph.kernels.segments import copy_segments, offsets
from fedgraph.transport import limits
from fedgraph.transport.wire import Packet, WireError, narrow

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


def _cached_bytes(column: Column, rows: np.ndarray) -> np.ndarray | int:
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
        each = sum((_cached_bytes(column, rows) for column in columns.values()), np.full(len(rows), _BYTES_A_KEY))
        sizes = np.cumsum(each)
        if not (fitting := int(np.searchsorted(sizes, self._limit - self.bytes, side="right"))):
            return
        if node_type not in self._columns:
            self._columns[node_type] = {name: _Growing(column, self._limit) for name, column in columns.items()}
        for name, column in columns.items():
            self._columns[node_type][name].append(column, rows[:fitting])
        self._keys.setdefault(node_type, KeyTable()).add(keys[rows[:fitting]])
        self.bytes += int(sizes[fitting - 1])


PULL = "pull"

# All that an owner ever serves of its partition. Labels, splits and the user's other columns are not among them.
SERVED = (FEATURES, DEGREE, TIME, UNRESOLVED)

_DEGREE_SPEC = ColumnSpec(layout="dense", dtype="int64", shape=())

Rows = dict[str, dict[str, Column]]  # node type -> column name -> one row for each key


def local_column(partition: Partition, node_type: str, name: str) -> Column:
    return partition.degrees[node_type] if name == DEGREE else partition.nodes[node_type].columns[name]


def _size(column: Column, rows: np.ndarray) -> int:
    if isinstance(column, np.ndarray):
        return len(rows) * column[:1].nbytes
    width = column.values.itemsize + (column.indices.itemsize if isinstance(column, SparseRows) else 0)
    return int((column.indptr[rows + 1] - column.indptr[rows]).sum()) * width


def served_specs(schema: Schema, node_type: str, columns: Sequence[str]) -> dict[str, ColumnSpec]:
    """Those of `columns` that the type has."""
    known = schema.nodes[node_type] | {DEGREE: _DEGREE_SPEC}
    return {name: known[name] for name in columns if name in known}


def _halved(values: np.ndarray) -> np.ndarray:
    """In half precision, unless a value is too large for it."""
    fits = values.dtype == np.float32 and max(values.max(initial=0), -values.min(initial=0)) <= np.finfo(np.float16).max
    return values.astype(np.float16) if fits else values


def _pack(schema: Schema, rows: Rows, half: bool) -> Packet:
    arrays: dict[str, Any] = {}
    for i, node_type in enumerate(schema.nodes):
        for name, column in rows.get(node_type, {}).items():
            if isinstance(column, SparseRows):
                arrays[f"{i}.{name}.counts"] = narrow(np.diff(column.indptr))
                arrays[f"{i}.{name}.indices"] = narrow(column.indices)
                arrays[f"{i}.{name}"] = column.values
            else:
                arrays[f"{i}.{name}"] = narrow(np.asarray(column)) if name == DEGREE else column
            if half and name == FEATURES:
                arrays[f"{i}.{name}"] = _halved(arrays[f"{i}.{name}"])
    return Packet({}, arrays)


def _unpack(schema: Schema, reply: Packet, asked: Keys, columns: Sequence[str], half: bool) -> Rows:
    return {
        node_type: {
            name: reply.integers(f"{i}.{name}", len(asked[node_type]), below=2**62)
            if name == DEGREE
            else _unpack_column(reply, f"{i}.{name}", spec, len(asked[node_type]), half and name == FEATURES)
            for name, spec in served_specs(schema, node_type, columns).items()
        }
        for i, node_type in enumerate(schema.nodes)
        if node_type in asked
    }


def _unpack_column(reply: Packet, name: str, spec: ColumnSpec, count: int, half: bool = False) -> Column:
    def values(*shape: int) -> np.ndarray:
        array = reply.arrays.get(name)
        if half and array is not None and array.dtype == np.float16:
            array = array.astype(spec.dtype)
        if array is None or array.shape != shape or array.dtype != spec.dtype:
            raise WireError(f"{name} is missing, or is not {spec.dtype} of the shape {shape}")
        return array

    if spec.layout != "sparse":
        return values(count, *spec.shape)
    indptr = offsets(reply.integers(f"{name}.counts", count, below=2**31))
    indices = reply.integers(f"{name}.indices", int(indptr[-1]), below=spec.shape[0])
    return SparseRows(indptr, indices.astype(np.int32), values(len(indices)), spec.shape[0])


@service(PULL)
def _serve(visit: RequestContext, request: Packet) -> Packet:
    partition, names, found, size = visit.partition, request.fields.get("columns"), {}, 0
    if not isinstance(names, list) or not all(name in SERVED for name in names):
        return _serve_tensor(visit, request, names)
    for node_type, rows in visit.own_rows(request).items():
        columns = {
            name: local_column(partition, node_type, name) for name in served_specs(partition.schema, node_type, names)
        }
        check_size(size := size + sum(_size(column, rows) for column in columns.values()))
        visit.disclose(node_type, rows, list(columns))
        found[node_type] = {name: take(column, rows) for name, column in columns.items()}
    return _pack(partition.schema, found, request.fields.get("half") is True)


def _serve_tensor(visit: RequestContext, request: Packet, names: Any) -> Packet:
    name = names[0] if isinstance(names, list) and len(names) == 1 else None
    if (reached := visit.run.get(TensorRegistry).reach(visit, name, request)) is None:
        raise WireError(f"only the columns {', '.join(SERVED)} and the tensors that it lists are served")
    held, places, node_type, nodes = reached
    check_size(len(places) * held.spec.row_bytes)
    visit.disclose(node_type, nodes, names)
    return Packet({}, {"rows": held.read(places, request.fields)})


class RowFetcher:
    """For one thread at a time."""

    def __init__(self, partition: Partition, peers: RpcClient | None, columns: Sequence[str], cache_bytes: int) -> None:
        self.partition = partition
        self._peers, self._columns, self._schema = peers, columns, partition.schema
        self._cache = RowCache(cache_bytes)
        widest = max(
            sum(8 * math.prod(spec.shape) for spec in served_specs(self._schema, node_type, columns).values())
            for node_type in partition.nodes
        )
        self._rows_a_call = max(1, min(limits.IDS_A_REQUEST, limits.MESSAGE_BYTES // 2 // max(widest, 1)))

    def rows(self, nodes: Mapping[str, NodeRefs]) -> tuple[Rows, Places]:
        """The columns of `nodes`: from the partition, the cache or their owners."""
        pieces: dict[str, dict[str, list[Piece]]] = {}
        remote = {}
        for node_type, refs in nodes.items():
            is_own = refs.owners == self.partition.index
            own, others = np.flatnonzero(is_own), np.flatnonzero(~is_own)
            part = self.partition.nodes[node_type]
            rows = part.book.find(refs.keys[own])
            # A peer could name as ours a node that is not. Its row stays zero.
            known = (rows >= 0) & (rows < part.own)
            pieces[node_type] = {
                name: [Piece(local_column(self.partition, node_type, name), rows[known], own[known])]
                for name in served_specs(self._schema, node_type, self._columns)
            }
            cached = self._cache.find(node_type, refs.keys[others])
            hits = np.flatnonzero(cached >= 0)
            for name, column in self._cache.columns(node_type).items():
                pieces[node_type][name].append(Piece(column, cached[hits], others[hits]))
            remote[node_type] = others[np.flatnonzero(cached < 0)]  # several times as fast as by the mask
        half = self._peers is not None and self._peers.half
        fields: dict[str, Any] = {"kind": PULL, "columns": list(self._columns)} | ({"half": True} if half else {})
        request = partial(request_for, self._schema, **fields)
        unpack = partial(_unpack, self._schema, columns=self._columns, half=half)
        lost: Places = {}
        fetched = {node_type: np.zeros(len(refs.keys), bool) for node_type, refs in nodes.items()}
        replies = self._peers.ask(nodes, remote, self._rows_a_call, request, unpack, lost) if self._peers else ()
        for asked, reply in replies:
            for node_type, columns in reply.items():
                fetched[node_type][places := asked[node_type]] = True
                for name, column in columns.items():
                    pieces[node_type][name].append(Piece(column, np.arange(len(places)), places))
        found: Rows = {}
        for node_type, refs in nodes.items():
            found[node_type] = {name: merge(len(refs.keys), parts) for name, parts in pieces[node_type].items()}
            self._cache.add(node_type, refs.keys, found[node_type], np.flatnonzero(fetched[node_type]))
        return found, lost
