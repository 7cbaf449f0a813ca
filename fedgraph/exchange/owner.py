"""The owner's end. Calls leave no state, so it answers between rounds, and straight after a restart."""

import numpy as np

from fedgraph.exchange.gate import CONSENT, MEET, PULL, SAMPLE, Gate
from fedgraph.exchange.meeting import answer_meeting
from fedgraph.exchange.protocol import DEGREE, Draw, Neighbours, Protocol
from fedgraph.graph.columns import Column, SparseRows, take
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.sample import sample_counts, sample_edges
from fedgraph.transport import limits
from fedgraph.transport.channel import CallError, Fault, oversized
from fedgraph.transport.wire import Packet, WireError, decode, encode

_BYTES_A_NEIGHBOUR = 10


def local_neighbours(partition: Partition, edge_type: EdgeType, rows: np.ndarray, draw: Draw) -> Neighbours:
    edges, book = partition.edges[edge_type], partition.nodes[edge_type.source].book
    keys = partition.nodes[edge_type.target].book.keys[rows]
    counts, chosen = sample_edges(edges.indptr, rows, keys, draw.fanout, draw.replace, np.uint64(draw.seed))
    sources = edges.sources[chosen]
    return Neighbours(counts, book.keys[sources], book.owners[sources])


def local_column(partition: Partition, node_type: str, name: str) -> Column:
    return partition.degrees[node_type] if name == DEGREE else partition.nodes[node_type].columns[name]


class Owner:
    def __init__(self, partition: Partition, gate: Gate) -> None:
        self._stored, self._gate = partition, gate
        self.serve(partition)

    def serve(self, partition: Partition) -> None:
        """An imported partition is replaced by the joined one once its cut edges are resolved."""
        self._protocol, self._partition = Protocol(partition.schema, len(partition.clients)), partition

    def answer(self, peer: str, payload: bytes) -> bytes:
        request = decode(payload)
        kind = request.fields.get("kind")
        if kind not in (SAMPLE, PULL, MEET):
            raise WireError(f"there is no call of the kind {kind!r:.50}")
        # Before the ids are looked up: that one exists is already something to consent to.
        self._gate.require(CONSENT[kind])
        if kind == MEET:
            reply = answer_meeting(self._stored, peer, request)
        elif self._partition.pending:
            raise CallError(Fault.BUSY, "it has not resolved its cut edges yet")
        else:
            reply = self._sample(request) if kind == SAMPLE else self._pull(request)
        return self._gate.release(kind, peer, encode(reply))

    def _own_rows(self, request: Packet) -> dict[str, np.ndarray]:
        rows = {}
        for node_type, keys in self._protocol.keys_of(request).items():
            nodes = self._partition.nodes[node_type]
            rows[node_type] = found = nodes.book.find(keys)
            if strays := np.count_nonzero((found < 0) | (found >= nodes.own)):
                raise WireError(f"{strays} of the ids are not among the nodes of {self._partition.name}")
        return rows

    def _sample(self, request: Packet) -> Packet:
        rows, found, size = self._own_rows(request), {}, 0
        for edge_type, draw in self._protocol.draws_of(request).items():
            if (asked := rows.get(edge_type.target)) is not None:
                indptr = self._partition.edges[edge_type].indptr
                counts = sample_counts(indptr[asked + 1] - indptr[asked], draw.fanout, draw.replace)
                _check_size(size := size + _BYTES_A_NEIGHBOUR * int(counts.sum()))
                found[edge_type] = local_neighbours(self._partition, edge_type, asked, draw)
        return self._protocol.pack_neighbours(found)

    def _pull(self, request: Packet) -> Packet:
        names, found, size = self._protocol.columns_of(request), {}, 0
        for node_type, rows in self._own_rows(request).items():
            columns = {
                name: local_column(self._partition, node_type, name) for name in self._protocol.specs(node_type, names)
            }
            _check_size(size := size + sum(_size(column, rows) for column in columns.values()))
            found[node_type] = {name: take(column, rows) for name, column in columns.items()}
        return self._protocol.pack_rows(found)


def _size(column: Column, rows: np.ndarray) -> int:
    if isinstance(column, np.ndarray):
        return len(rows) * column[:1].nbytes
    width = column.values.itemsize + (column.indices.itemsize if isinstance(column, SparseRows) else 0)
    return int((column.indptr[rows + 1] - column.indptr[rows]).sum()) * width


def _check_size(size: int) -> None:
    """Refuse a reply before it is built."""
    if size > limits.MESSAGE_BYTES:
        raise oversized(size, "the reply")
