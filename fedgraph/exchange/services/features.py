"""The RPC that pulls rows of features, or of any other tensor, and the cache of those already fetched.

`RowFetcher` is the calling end, and `_serve` the owner's. All that is unpacked is checked.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedgraph.exchange.kvstore.registry import TensorRegistry
from fedgraph.exchange.rpc.client import NodeRefs, Places, RpcClient, request_for
from fedgraph.exchange.rpc.server import RequestContext, array_in, check_size, service
from fedgraph.graph.columns import (
    Column,
    ColumnSpec,
    Piece,
    ScatteredRows,
    SparseRows,
    as_stored,
    from_arrays,
    merge_columns,
    spec_of,
    take,
    to_arrays,
)
from fedgraph.graph.edge_statistics import edge_statistics, statistics_spec
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import DEGREE, EDGE_STATISTICS, FEATURES, TIME, UNRESOLVED, Schema
from fedgraph.kernels.hashing import KeyTable
from fedgraph.kernels.segments import copy_segments, filter_offsets, offsets
from fedgraph.transport import limits
from fedgraph.transport.wire import Packet, WireError, narrow

_BYTES_A_KEY = 32  # in the key table, with its spare room
_GROWTH = 8


PULL = "pull"

# All that an owner ever serves of its partition. Labels, splits and the user's other columns are not among them.
SERVED = (FEATURES, DEGREE, TIME, UNRESOLVED, EDGE_STATISTICS)


Rows = dict[str, Mapping[str, Column]]  # node type -> column name -> one row for each key
StoredColumns = Mapping[str, Column | ScatteredRows]


def rows_that_fit(row_bytes: int) -> int:
    """Return how many rows of `row_bytes` bytes each one request may ask for."""
    return max(1, min(limits.IDS_PER_REQUEST, limits.MESSAGE_BYTES // 2 // max(row_bytes, 1)))


def _size(column: Column, rows: np.ndarray) -> int:
    """The bytes in these rows of a column."""
    if isinstance(column, np.ndarray):
        return len(rows) * column[:1].nbytes
    width = column.values.itemsize + (column.indices.itemsize if isinstance(column, SparseRows) else 0)
    return int((column.indptr[rows + 1] - column.indptr[rows]).sum()) * width


def served_specs(schema: Schema, node_type: str, columns: Sequence[str]) -> dict[str, ColumnSpec]:
    """Return the specs of those of `columns` that nodes of `node_type` have in `schema`. All have a degree."""
    known = schema.nodes[node_type] | {DEGREE: ColumnSpec(layout="dense", dtype="int64", shape=())}
    if EDGE_STATISTICS in columns and (statistics := statistics_spec(schema, node_type)):
        known[EDGE_STATISTICS] = statistics
    return {name: known[name] for name in columns if name in known}


def _local_column(partition: Partition, node_type: str, name: str) -> Column:
    if name == EDGE_STATISTICS:
        return edge_statistics(partition, node_type)
    return partition.degrees[node_type] if name == DEGREE else partition.nodes[node_type].columns[name]


def _local_columns(partition: Partition, node_type: str, names: Sequence[str]) -> dict[str, Column]:
    return {
        name: _local_column(partition, node_type, name) for name in served_specs(partition.schema, node_type, names)
    }


def _permit_sources(context: RequestContext, node_type: str, rows: np.ndarray) -> None:
    """The statistics of a node's edges also tell about the own nodes that those edges come from."""
    partition = context.partition
    for name, edges in partition.edges.items():
        if name.target == node_type and not context.gate.policy.admits("node_types", name.source):
            from_own = filter_offsets(edges.indptr, edges.sources < partition.nodes[name.source].own)
            if np.diff(from_own)[rows].any():
                context.gate.permit(name.source)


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


def _unpack(schema: Schema, reply: Packet, asked: Places, columns: Sequence[str], half: bool) -> Rows:
    rows: dict[str, Any] = {node_type: {} for node_type in schema.nodes if node_type in asked}
    for i, node_type in enumerate(schema.nodes):
        for name, spec in served_specs(schema, node_type, columns if node_type in asked else ()).items():
            count = len(asked[node_type])
            if name == DEGREE:
                rows[node_type][name] = reply.integers(f"{i}.{name}", count, below=2**62)
            else:
                rows[node_type][name] = _unpack_column(reply, f"{i}.{name}", spec, count, half and name == FEATURES)
    return rows


def _unpack_column(reply: Packet, name: str, spec: ColumnSpec, count: int, half: bool) -> Column:
    if half and name in reply.arrays and reply.arrays[name].dtype == np.float16:
        reply.arrays[name] = reply.arrays[name].astype(spec.dtype)
    if spec.layout != "sparse":
        return array_in(reply, name, spec.dtype, count, *spec.shape)
    indptr = offsets(reply.integers(f"{name}.counts", count, below=2**31))
    indices = reply.integers(f"{name}.indices", int(indptr[-1]), below=spec.shape[0])
    return SparseRows(indptr, indices.astype(np.int32), array_in(reply, name, spec.dtype, len(indices)), spec.shape[0])


@service(PULL)
def _serve(context: RequestContext, request: Packet) -> Packet:
    """Return rows of the partition's served columns, or else of the one named tensor."""
    partition = context.partition
    names = request.fields.get("columns")
    if not isinstance(names, list) or not all(name in SERVED for name in names):
        return _serve_tensor(context, request, names)
    found: Rows = {}
    size = 0
    for node_type, rows in context.own_rows(request).items():
        columns = _local_columns(partition, node_type, names)
        size += sum(_size(column, rows) for column in columns.values())
        check_size(size)
        if EDGE_STATISTICS in columns:
            _permit_sources(context, node_type, rows)
        context.disclose(node_type, rows, list(columns))
        found[node_type] = {name: take(column, rows) for name, column in columns.items()}
    return _pack(partition.schema, found, request.fields.get("half") is True)


def _serve_tensor(context: RequestContext, request: Packet, names: Any) -> Packet:
    name = names[0] if isinstance(names, list) and len(names) == 1 else None
    if (reached := context.run.get(TensorRegistry).reach(context, name, request)) is None:
        raise WireError(f"only the columns {', '.join(SERVED)} and the tensors that it lists are served")
    tensor, places, node_type, nodes = reached
    check_size(len(places) * tensor.spec.row_bytes)
    context.disclose(node_type, nodes, names)
    return Packet({}, {"rows": tensor.read(places, request.fields)})


class _GrowingColumn:
    """A column that rows are added to. Spare room is untouched memory, which costs nothing until used."""

    def __init__(self, like: Column, limit: int) -> None:
        self._spec = spec_of(like)
        self._limit = limit
        self._arrays = {name: np.zeros((1, *part.shape[1:]), part.dtype) for name, part in to_arrays(like).items()}
        self._used = {name: int(name == "indptr") for name in self._arrays}

    def append(self, column: Column | ScatteredRows, rows: np.ndarray) -> None:
        if isinstance(column, ScatteredRows):
            column.take(rows, out=self._room("values", len(rows)))
            return
        if isinstance(column, np.ndarray):
            room = self._room("values", len(rows))
            copy_segments(column, rows, np.ones(len(rows), np.int64), room, np.arange(len(rows)))
            return
        parts = to_arrays(take(column, rows))
        parts["indptr"] = parts["indptr"][1:] + self._used["values"]
        for name, part in parts.items():
            self._room(name, len(part))[:] = part

    def _room(self, name: str, count: int) -> np.ndarray:
        used = self._used[name]
        array = self._arrays[name]
        self._used[name] = end = used + count
        if end > len(array):
            size = max(end, min(_GROWTH * end, self._limit // max(array[0].nbytes, 1)))
            self._arrays[name] = np.empty((size, *array.shape[1:]), array.dtype)
            self._arrays[name][:used] = array[:used]
        return self._arrays[name][used:end]

    @property
    def column(self) -> Column:
        return from_arrays(self._spec, {name: array[: self._used[name]] for name, array in self._arrays.items()})


def _cached_bytes(column: Column | ScatteredRows, rows: np.ndarray) -> np.ndarray | int:
    if isinstance(column, ScatteredRows):
        return column.shape[1] * column.origin.itemsize
    if isinstance(column, SparseRows):
        counts = column.indptr[rows + 1] - column.indptr[rows]
        return counts * (column.values.itemsize + column.indices.itemsize) + column.indptr.itemsize
    return np.asarray(column)[:1].nbytes


class RowCache:
    """Keeps peers' rows until it is full, and never evicts. For one thread at a time.

    Training sweeps the same nodes again and again, which defeats eviction by recency, and the rows that come first in a
    batch are mostly those of hubs. What is cached, and so what is sent, is also the same in every run.

    Args:
        limit: The most bytes to use, keys included.

    Attributes:
        bytes: The bytes in use.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._keys: dict[str, KeyTable] = {}
        self._columns: dict[str, dict[str, _GrowingColumn]] = {}
        self.bytes = 0

    def find(self, node_type: str, keys: np.ndarray) -> np.ndarray:
        """Return the row of each of `keys` in the `columns` of `node_type`, or -1."""
        return self._keys.setdefault(node_type, KeyTable()).find(keys)

    def columns(self, node_type: str) -> dict[str, Column]:
        """Return the cached columns of `node_type` by name."""
        return {name: growing.column for name, growing in self._columns.get(node_type, {}).items()}

    def add(self, node_type: str, keys: np.ndarray, columns: StoredColumns, rows: np.ndarray) -> None:
        """Keep as many of some rows as fit, in their order.

        Args:
            node_type: The type of the nodes.
            keys: A key for each row of `columns`.
            columns: The columns by name.
            rows: Which rows to keep. Their keys are distinct, and none is cached yet.
        """
        rows, size = self.fitting(columns, rows)
        if not len(rows):
            return
        if node_type not in self._columns:
            empty = {name: take(column, rows[:0]) for name, column in columns.items()}
            self._columns[node_type] = {name: _GrowingColumn(column, self._limit) for name, column in empty.items()}
        for name, column in columns.items():
            self._columns[node_type][name].append(column, rows)
        self._keys.setdefault(node_type, KeyTable()).add(keys[rows])
        self.bytes += size

    def fitting(self, columns: StoredColumns, rows: np.ndarray) -> tuple[np.ndarray, int]:
        """Return as many of the first `rows` of `columns` as there is room for, and the bytes that they take."""
        rows = rows[: (self._limit - self.bytes) // _BYTES_A_KEY]
        each = sum((_cached_bytes(column, rows) for column in columns.values()), np.full(len(rows), _BYTES_A_KEY))
        sizes = np.cumsum(each)
        count = int(np.searchsorted(sizes, self._limit - self.bytes, side="right"))
        return rows[:count], int(sizes[count - 1]) if count else 0


class RowFetcher:
    """Gets columns of any nodes: from the partition, from the cache or from their owners. For one thread at a time.

    Args:
        partition: This client's partition.
        peers: The way to the owners. None if the partition has no cut edges.
        columns: The names of the columns to get, from `SERVED`.
        cache_bytes: The size of the cache of peers' rows.
    """

    def __init__(self, partition: Partition, peers: RpcClient | None, columns: Sequence[str], cache_bytes: int) -> None:
        self._partition = partition
        self._peers = peers
        self._columns = columns
        self._cache = RowCache(cache_bytes)
        specs = (served_specs(partition.schema, node_type, columns).values() for node_type in partition.nodes)
        self._limit = rows_that_fit(max(sum(8 * math.prod(spec.shape) for spec in of_type) for of_type in specs))

    def rows(self, nodes: Mapping[str, NodeRefs]) -> tuple[Rows, Places]:
        """Return a row for each of the distinct `nodes`, and the places of those that are zero as their owner was
        skipped.
        """
        pieces = {}
        remote = {}
        for node_type, refs in nodes.items():
            pieces[node_type], remote[node_type] = self._at_hand(node_type, refs)
        lost: Places = {}
        fetched = {node_type: np.zeros(len(refs.keys), bool) for node_type, refs in nodes.items()}
        for asked, reply in self._ask(nodes, remote, lost):
            for node_type, columns in reply.items():
                places = asked[node_type]
                fetched[node_type][places] = True
                for name, column in columns.items():
                    pieces[node_type][name].append(Piece(column, np.arange(len(places)), places))
        found: Rows = {}
        for node_type, refs in nodes.items():
            found[node_type] = merge_columns(len(refs.keys), pieces[node_type])
            self._cache.add(node_type, refs.keys, as_stored(found[node_type]), np.flatnonzero(fetched[node_type]))
        return found, lost

    def _at_hand(self, node_type: str, refs: NodeRefs) -> tuple[dict[str, list[Piece]], np.ndarray]:
        """Each column's pieces from the partition and the cache, and the places of the nodes that neither has."""
        is_own = refs.owners == self._partition.index
        own, others = np.flatnonzero(is_own), np.flatnonzero(~is_own)
        part = self._partition.nodes[node_type]
        rows = part.book.find(refs.keys[own])
        # A peer could name as ours a node that is not. Its row stays zero.
        known = (rows >= 0) & (rows < part.own)
        columns = _local_columns(self._partition, node_type, self._columns)
        pieces = {name: [Piece(column, rows[known], own[known])] for name, column in columns.items()}
        cached = self._cache.find(node_type, refs.keys[others])
        hits = np.flatnonzero(cached >= 0)
        for name, column in self._cache.columns(node_type).items():
            pieces[name].append(Piece(column, cached[hits], others[hits]))
        return pieces, others[np.flatnonzero(cached < 0)]  # several times as fast as by the mask

    def _ask(self, nodes: Mapping[str, NodeRefs], remote: Places, lost: Places) -> Iterable[tuple[Places, Rows]]:
        if self._peers is None:
            return ()
        schema = self._partition.schema
        precision: dict[str, Any] = {"half": True} if self._peers.half else {}
        request = partial(request_for, schema, nodes, kind=PULL, columns=list(self._columns), **precision)
        unpack = partial(_unpack, schema, columns=self._columns, half=self._peers.half)
        owners = {node_type: refs.owners for node_type, refs in nodes.items()}
        return self._peers.ask(owners, remote, self._limit, request, unpack, lost)
