"""The call for sampled neighbours, at both ends. All that is unpacked came from another party, and is checked."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from fedgraph.exchange import FEATURES
from fedgraph.exchange.calls import Caller, Keys, NodeRefs, Places, request_for
from fedgraph.exchange.services import Visit, check_size, service
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType, Schema
from fedgraph.kernels.sample import sample_counts, sample_edges
from fedgraph.kernels.segments import copy_segments, offsets
from fedgraph.transport import limits
from fedgraph.transport.wire import Packet, WireError, narrow

SAMPLE = "sample"

_BYTES_A_NEIGHBOUR = 10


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


def local_neighbours(partition: Partition, edge_type: EdgeType, rows: np.ndarray, draw: Draw) -> Neighbours:
    edges, book = partition.edges[edge_type], partition.nodes[edge_type.source].book
    keys = partition.nodes[edge_type.target].book.keys[rows]
    counts, chosen = sample_edges(edges.indptr, rows, keys, draw.fanout, draw.replace, np.uint64(draw.seed))
    sources = edges.sources[chosen]
    return Neighbours(counts, book.keys[sources], book.owners[sources])


def _draws_of(schema: Schema, request: Packet) -> dict[EdgeType, Draw]:
    given = request.fields.get("draws")
    if not isinstance(given, list) or len(given) != len(schema.edges):
        raise WireError("the request needs one draw for each edge type")
    draws = {}
    for edges, draw in zip(schema.edges, given, strict=True):
        match draw:
            case [int() as fanout, bool() as replace, int() as seed] if 0 <= seed < 2**64:
                if not -1 <= fanout <= limits.FANOUT:
                    raise WireError(f"the fan-out is {fanout}, and the limit is {limits.FANOUT}")
                draws[edges.type] = Draw(int(fanout), replace, seed)
            case _:
                raise WireError("a draw is malformed")
    return draws


def _pack(schema: Schema, found: Mapping[EdgeType, Neighbours]) -> Packet:
    arrays: dict[str, np.ndarray] = {}
    for i, edges in enumerate(schema.edges):
        if (of_type := found.get(edges.type)) is not None:
            counts, keys, owners = of_type
            arrays |= {f"{i}.counts": narrow(counts), f"{i}.keys": keys, f"{i}.owners": narrow(owners)}
    return Packet({}, arrays)


def _unpack(partition: Partition, reply: Packet, asked: Keys) -> dict[EdgeType, Neighbours]:
    found, clients = {}, len(partition.clients)
    for i, edges in enumerate(partition.schema.edges):
        if edges.type.target in asked:
            counts = reply.integers(f"{i}.counts", len(asked[edges.type.target]), below=2**31)
            keys = reply.integers(f"{i}.keys", int(counts.sum()))
            found[edges.type] = Neighbours(counts, keys, reply.integers(f"{i}.owners", len(keys), clients))
    return found


@service(SAMPLE, FEATURES)
def _serve(visit: Visit, request: Packet) -> Packet:
    partition, rows, found, size = visit.partition, visit.own_rows(request), {}, 0
    for node_type, asked_rows in rows.items():
        visit.disclose(node_type, asked_rows)
    for edge_type, draw in _draws_of(partition.schema, request).items():
        if (asked := rows.get(edge_type.target)) is not None:
            indptr = partition.edges[edge_type].indptr
            counts = sample_counts(indptr[asked + 1] - indptr[asked], draw.fanout, draw.replace)
            check_size(size := size + _BYTES_A_NEIGHBOUR * int(counts.sum()))
            found[edge_type] = local_neighbours(partition, edge_type, asked, draw)
    return _pack(partition.schema, found)


def ask_neighbours(
    caller: Caller, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, Draw]
) -> tuple[dict[EdgeType, Neighbours], Places]:
    """Sample the incoming edges of `nodes`, in their order. Stored halo structure saves the call."""
    partition, local, remote = caller.partition, {}, {}
    for node_type, refs in nodes.items():
        part = partition.nodes[node_type]
        rows = part.book.find(refs.keys)
        stored = rows >= 0
        stored[stored] = part.hops[rows[stored]] < partition.halo_hops
        local[node_type], remote[node_type] = (
            (np.flatnonzero(stored), rows[stored]),
            np.flatnonzero(~stored),
        )
    request = partial(request_for, partition.schema, kind=SAMPLE, draws=[draws[name] for name in partition.edges])
    lost: Places = {}
    replies = caller.ask(nodes, remote, limits.IDS_A_REQUEST, request, partial(_unpack, partition), lost)

    local_found = {
        edge_type: local_neighbours(partition, edge_type, local[edge_type.target][1], draw)
        for edge_type, draw in draws.items()
    }
    answered, found = list(replies), {}
    for edge_type, here in local_found.items():
        pieces = [(asked[edge_type.target], reply[edge_type]) for asked, reply in answered if edge_type in reply]
        found[edge_type] = _in_order(len(nodes[edge_type.target].keys), [(local[edge_type.target][0], here), *pieces])
    return found, lost


def _in_order(count: int, pieces: list[tuple[np.ndarray, Neighbours]]) -> Neighbours:
    if len(pieces[0][0]) == count:
        return pieces[0][1]
    places = np.concatenate([at for at, _ in pieces])
    found = Neighbours(*(np.concatenate(arrays) for arrays in zip(*(part for _, part in pieces), strict=True)))
    counts = np.zeros(count, np.int64)
    counts[places] = found.counts
    indptr, starts = offsets(counts), offsets(found.counts)[:-1]
    merged = Neighbours(counts, np.empty(indptr[-1], np.int64), np.empty(indptr[-1], np.int32))
    copy_segments(found.keys, starts, found.counts, merged.keys, indptr[places])
    copy_segments(found.owners, starts, found.counts, merged.owners, indptr[places])
    return merged
