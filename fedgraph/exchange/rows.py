"""The call for rows of features or of any other tensor, at both ends. All that is unpacked is checked."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fedgraph import exchange
from fedgraph.exchange.cache import RowCache
from fedgraph.exchange.calls import Caller, Keys, NodeRefs, Places, request_for
from fedgraph.exchange.services import Visit, check_size, service
from fedgraph.exchange.shards import TensorSpec
from fedgraph.exchange.shelf import Shelf, labels
from fedgraph.graph.columns import Column, ColumnSpec, Piece, SparseRows, merge, take
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import DEGREE, FEATURES, TIME, UNRESOLVED, Schema
from fedgraph.kernels.segments import offsets
from fedgraph.transport import limits
from fedgraph.transport.wire import Packet, WireError, narrow

T = TypeVar("T")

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


@service(PULL, exchange.FEATURES)
def _serve(visit: Visit, request: Packet) -> Packet:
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


def _serve_tensor(visit: Visit, request: Packet, names: Any) -> Packet:
    name = names[0] if isinstance(names, list) and len(names) == 1 else None
    if (reached := Shelf.of(visit.attached).reach(visit, name, request)) is None:
        raise WireError(f"only the columns {', '.join(SERVED)} and the tensors that it lists are served")
    held, places, node_type, nodes = reached
    check_size(len(places) * _row_bytes(held.spec))
    visit.disclose(node_type, nodes, names)
    return Packet({}, {"rows": held.read(places, request.fields)})


def _row_bytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * np.dtype(spec.dtype).itemsize


def rows_a_call(spec: TensorSpec) -> int:
    return max(1, min(limits.IDS_A_REQUEST, limits.MESSAGE_BYTES // 2 // _row_bytes(spec)))


def ask_about(
    caller: Caller,
    spec: TensorSpec,
    refs: NodeRefs,
    request: Callable[[np.ndarray], Packet],
    unpack: Callable[[Packet, np.ndarray], T],
) -> Iterator[tuple[np.ndarray, T]]:
    """Call the other owners of a tensor's rows. Both functions take the positions in `refs` that a call is about."""
    positions = {spec.name: NodeRefs(np.arange(len(refs.keys)), refs.owners)}
    remote = {spec.name: np.flatnonzero(refs.owners != caller.partition.index)}
    replies = caller.ask(
        positions,
        remote,
        rows_a_call(spec),
        lambda asked: request(asked[spec.name]),
        lambda reply, asked: unpack(reply, asked[spec.name]),
        {},
    )
    return ((asked[spec.name], reply) for asked, reply in replies)


def pull_tensor(
    caller: Caller, spec: TensorSpec, refs: NodeRefs, read_own: Callable[[np.ndarray], np.ndarray], **fields: Any
) -> np.ndarray:
    """A row for each of `refs`. `read_own` takes keys. The rows of an owner that is skipped are zero."""
    label = labels(caller.partition.schema)[spec.of]
    column = ColumnSpec(layout="dense", dtype=spec.dtype, shape=spec.shape)
    replies = ask_about(
        caller,
        spec,
        refs,
        lambda at: Packet({"kind": PULL, "columns": [spec.name], **fields}, {label: refs.keys[at]}),
        lambda reply, at: _unpack_column(reply, "rows", column, len(at)),
    )
    rows = np.zeros((len(refs.keys), *spec.shape), spec.dtype)
    if len(own := np.flatnonzero(refs.owners == caller.partition.index)):
        rows[own] = read_own(refs.keys[own])
    for at, fetched in replies:
        rows[at] = fetched
    return rows


class RowFetcher:
    """For one thread at a time."""

    def __init__(self, caller: Caller, columns: Sequence[str], cache_bytes: int) -> None:
        self.partition = partition = caller.partition
        self._caller, self._columns, self._schema = caller, columns, partition.schema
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
        half = self._caller.peers is not None and self._caller.peers.half
        fields: dict[str, Any] = {"kind": PULL, "columns": list(self._columns)} | ({"half": True} if half else {})
        request = partial(request_for, self._schema, **fields)
        unpack = partial(_unpack, self._schema, columns=self._columns, half=half)
        lost: Places = {}
        fetched = {node_type: np.zeros(len(refs.keys), bool) for node_type, refs in nodes.items()}
        for asked, reply in self._caller.ask(nodes, remote, self._rows_a_call, request, unpack, lost):
            for node_type, columns in reply.items():
                fetched[node_type][places := asked[node_type]] = True
                for name, column in columns.items():
                    pieces[node_type][name].append(Piece(column, np.arange(len(places)), places))
        found: Rows = {}
        for node_type, refs in nodes.items():
            found[node_type] = {name: merge(len(refs.keys), parts) for name, parts in pieces[node_type].items()}
            self._cache.add(node_type, refs.keys, found[node_type], np.flatnonzero(fetched[node_type]))
        return found, lost
