"""The calls for neighbours and rows, as packets. All that is unpacked came from another party, and is checked.

Types go by their place in the schema, which all clients share.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedgraph.exchange.gate import PULL, SAMPLE
from fedgraph.graph.columns import Column, ColumnSpec, SparseRows
from fedgraph.graph.schema import FEATURES, EdgeType, Schema
from fedgraph.kernels.segments import offsets
from fedgraph.transport import limits
from fedgraph.transport.wire import Packet, WireError, narrow

DEGREE = "degree"
UNRESOLVED = "unresolved"  # of imported tables: the node has an edge to an owner that is away

# All that an owner ever serves. Labels, splits and the user's other columns are not among them.
SERVED = (FEATURES, DEGREE, UNRESOLVED)

_DEGREE_SPEC = ColumnSpec(layout="dense", dtype="int64", shape=())

Keys = Mapping[str, np.ndarray]
Rows = dict[str, dict[str, Column]]  # node type -> column name -> one row for each key


class Draw(NamedTuple):
    """How to choose among the incoming edges of one type."""

    fanout: int
    replace: bool
    seed: int


class Neighbours(NamedTuple):
    """For each node asked about, `counts` of the `keys` and `owners`, end to end."""

    counts: np.ndarray
    keys: np.ndarray
    owners: np.ndarray


@dataclass(frozen=True)
class Protocol:
    schema: Schema
    clients: int

    def sample_request(self, keys: Keys, draws: Mapping[EdgeType, Draw]) -> Packet:
        return self._request(keys, kind=SAMPLE, draws=[draws[edges.type] for edges in self.schema.edges])

    def pull_request(self, keys: Keys, columns: Sequence[str]) -> Packet:
        return self._request(keys, kind=PULL, columns=list(columns))

    def _request(self, keys: Keys, **fields: Any) -> Packet:
        return Packet(fields, {str(i): keys[name] for i, name in enumerate(self.schema.nodes) if name in keys})

    def keys_of(self, request: Packet) -> dict[str, np.ndarray]:
        if (count := sum(array.size for array in request.arrays.values())) > limits.IDS_A_REQUEST:
            raise WireError(f"the request names {count} ids, and the limit is {limits.IDS_A_REQUEST}")
        return {name: request.integers(str(i)) for i, name in enumerate(self.schema.nodes) if str(i) in request.arrays}

    def draws_of(self, request: Packet) -> dict[EdgeType, Draw]:
        given = request.fields.get("draws")
        if not isinstance(given, list) or len(given) != len(self.schema.edges):
            raise WireError("the request needs one draw for each edge type")
        draws = {}
        for edges, draw in zip(self.schema.edges, given, strict=True):
            match draw:
                case [int() as fanout, bool() as replace, int() as seed] if 0 <= seed < 2**64:
                    if not -1 <= fanout <= limits.FANOUT:
                        raise WireError(f"the fan-out is {fanout}, and the limit is {limits.FANOUT}")
                    draws[edges.type] = Draw(int(fanout), replace, seed)
                case _:
                    raise WireError("a draw is malformed")
        return draws

    def columns_of(self, request: Packet) -> list[str]:
        columns = request.fields.get("columns")
        if not isinstance(columns, list) or not all(name in SERVED for name in columns):
            raise WireError(f"only the columns {', '.join(SERVED)} are served")
        return list(dict.fromkeys(columns))

    def specs(self, node_type: str, columns: Sequence[str]) -> dict[str, ColumnSpec]:
        """Those of `columns` that the type has."""
        known = self.schema.nodes[node_type] | {DEGREE: _DEGREE_SPEC}
        return {name: known[name] for name in columns if name in known}

    def pack_neighbours(self, found: Mapping[EdgeType, Neighbours]) -> Packet:
        arrays: dict[str, np.ndarray] = {}
        for i, edges in enumerate(self.schema.edges):
            if (of_type := found.get(edges.type)) is not None:
                counts, keys, owners = of_type
                arrays |= {f"{i}.counts": narrow(counts), f"{i}.keys": keys, f"{i}.owners": narrow(owners)}
        return Packet({}, arrays)

    def unpack_neighbours(self, reply: Packet, asked: Keys) -> dict[EdgeType, Neighbours]:
        found = {}
        for i, edges in enumerate(self.schema.edges):
            if edges.type.target in asked:
                counts = reply.integers(f"{i}.counts", len(asked[edges.type.target]), below=2**31)
                keys = reply.integers(f"{i}.keys", int(counts.sum()))
                found[edges.type] = Neighbours(counts, keys, reply.integers(f"{i}.owners", len(keys), self.clients))
        return found

    def pack_rows(self, rows: Rows) -> Packet:
        arrays: dict[str, Any] = {}
        for i, node_type in enumerate(self.schema.nodes):
            for name, column in rows.get(node_type, {}).items():
                if isinstance(column, SparseRows):
                    arrays[f"{i}.{name}.counts"] = narrow(np.diff(column.indptr))
                    arrays[f"{i}.{name}.indices"] = narrow(column.indices)
                    arrays[f"{i}.{name}"] = column.values
                else:
                    arrays[f"{i}.{name}"] = narrow(np.asarray(column)) if name == DEGREE else column
        return Packet({}, arrays)

    def unpack_rows(self, reply: Packet, asked: Keys, columns: Sequence[str]) -> Rows:
        return {
            node_type: {
                name: reply.integers(f"{i}.{name}", len(asked[node_type]), below=2**62)
                if name == DEGREE
                else _unpack_column(reply, f"{i}.{name}", spec, len(asked[node_type]))
                for name, spec in self.specs(node_type, columns).items()
            }
            for i, node_type in enumerate(self.schema.nodes)
            if node_type in asked
        }


def _unpack_column(reply: Packet, name: str, spec: ColumnSpec, count: int) -> Column:
    def values(*shape: int) -> np.ndarray:
        array = reply.arrays.get(name)
        if array is None or array.shape != shape or array.dtype != spec.dtype:
            raise WireError(f"{name} is missing, or is not {spec.dtype} of the shape {shape}")
        return array

    if spec.layout != "sparse":
        return values(count, *spec.shape)
    indptr = offsets(reply.integers(f"{name}.counts", count, below=2**31))
    indices = reply.integers(f"{name}.indices", int(indptr[-1]), below=spec.shape[0])
    return SparseRows(indptr, indices.astype(np.int32), values(len(indices)), spec.shape[0])
