"""The RPC that samples the neighbours of a peer's nodes. `sample_neighbors` calls, and `_serve` answers.

All that is unpacked came from another party, and is checked.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.privacy.column_names import SAMPLED_FEATURES
from fedgraph.exchange.rpc.client import NodeRefs, Places, RpcClient, request_for
from fedgraph.exchange.rpc.server import RequestContext, array_in, check_size, service
from fedgraph.graph import neighbors
from fedgraph.graph.neighbors import PLAIN, SERVED, DrawContext, DrawOptions, Neighbors, by_time, sample_local_neighbors
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import FEATURES, TIME, EdgeSchema, EdgeType, Schema
from fedgraph.kernels.segments import copy_segments, offsets
from fedgraph.transport import limits
from fedgraph.transport.wire import Packet, WireError, narrow

SAMPLE = "sample"

_BYTES_A_NEIGHBOUR = 10
_SORTED_UP_TO = 1024  # so few edges are sorted by target in less time than a copy for each owner takes

Draws = Mapping[EdgeType, DrawOptions]


def _draw_of(edges: EdgeSchema, given: Any) -> DrawOptions:
    """Check the draw that a request gives for one edge type."""
    if isinstance(given, list) and len(given) == 3:
        given = [*given, False, None, [], False]
    match given:
        case [int(fanout), bool(replace), int(seed), bool(last), weight, list(names), bool(ids)]:
            draw = DrawOptions(int(fanout), replace, seed, last, weight, tuple(names), ids)
        case _:
            raise WireError("a draw is malformed")
    if not 0 <= seed < 2**64 or (last and (replace or weight is not None)):
        raise WireError("a draw is malformed")
    if not -1 <= fanout <= limits.FANOUT:
        raise WireError(f"the fan-out is {fanout}, and the limit is {limits.FANOUT}")
    columns = names if weight is None else [*names, weight]
    if columns and (len(names) > len(SERVED) or not all(name in SERVED and name in edges.columns for name in columns)):
        raise WireError(f"only the edge columns {', '.join(SERVED)} are served, where the edges have them")
    if weight is not None and math.prod(edges.columns[weight].shape) != 1:
        raise WireError("a weight must be one number an edge")
    return draw


def _draws_of(schema: Schema, request: Packet) -> dict[EdgeType, DrawOptions]:
    given = request.fields.get("draws")
    if not isinstance(given, list) or len(given) != len(schema.edges):
        raise WireError("the request needs one draw for each edge type")
    pairs = zip(schema.edges, given, strict=True)
    return {edges.type: _draw_of(edges, draw) for edges, draw in pairs if draw is not None}


def _context_of(schema: Schema, request: Packet, rows: Mapping[str, np.ndarray]) -> DrawContext:
    if len(request.arrays) == len(rows):  # it has only the nodes' keys
        return PLAIN

    def has(name: str) -> bool:
        return any(key.endswith(f".{name}") for key in request.arrays)

    places = {name: i for i, name in enumerate(schema.nodes)}
    streams = times = among = None
    if has("streams"):
        streams = {name: request.integers(f"{places[name]}.streams", len(at)) for name, at in rows.items()}
    if has("times"):
        times = {name: array_in(request, f"{places[name]}.times", "float64", len(at)) for name, at in rows.items()}
    if has("among"):
        among = {name: request.integers(f"{i}.among") for name, i in places.items()}
    return DrawContext(streams, times, among)


def _pack(schema: Schema, found: Mapping[EdgeType, Neighbors]) -> Packet:
    arrays: dict[str, np.ndarray] = {}
    for i, edges in enumerate(schema.edges):
        if (of_type := found.get(edges.type)) is not None:
            arrays[f"{i}.counts"] = narrow(of_type.counts)
            arrays[f"{i}.owners"] = narrow(of_type.owners)
            if of_type.degrees is not None:
                arrays[f"{i}.degrees"] = narrow(of_type.degrees)
            if of_type.ids is not None:
                arrays[f"{i}.ids"] = narrow(of_type.ids)
            arrays[f"{i}.keys"] = of_type.keys
            for name, column in of_type.columns.items():
                arrays[f"{i}.{name}"] = column
    return Packet({}, arrays)


def _unpack(partition: Partition, draws: Draws, reply: Packet, asked: Places) -> dict[EdgeType, Neighbors]:
    found = {}
    for i, edges in enumerate(partition.schema.edges):
        if edges.type.target in asked and (draw := draws.get(edges.type)):
            counts = reply.integers(f"{i}.counts", len(asked[edges.type.target]), below=2**31)
            keys = reply.integers(f"{i}.keys", int(np.add.reduce(counts)))
            columns = {}
            for name in draw.columns:
                spec = edges.columns[name]
                columns[name] = array_in(reply, f"{i}.{name}", spec.dtype, len(keys), *spec.shape)
            found[edges.type] = Neighbors(
                counts,
                keys,
                reply.integers(f"{i}.owners", len(keys), len(partition.clients)),
                reply.integers(f"{i}.degrees", len(counts), below=2**62),
                reply.integers(f"{i}.ids", len(keys), below=2**62) if draw.ids else None,
                columns,
            )
    return found


@service(SAMPLE)
def _serve(context: RequestContext, request: Packet) -> Packet:
    """Sample the incoming edges of the own nodes that a request names."""
    partition = context.partition
    rows = context.own_rows(request)
    draws = _draws_of(partition.schema, request)
    draw_context = _context_of(partition.schema, request, rows)
    for node_type, asked_rows in rows.items():
        context.disclose(node_type, asked_rows)
    found = {}
    size = 0
    for edge_type, draw in draws.items():
        if (asked := rows.get(edge_type.target)) is None:
            continue
        timed = [TIME] if by_time(partition, edge_type, draw, draw_context) else []
        drawn_on = [*draw.columns, *filter(None, [draw.weight]), *timed]
        if drawn_on:
            context.disclose(
                edge_type.target, asked, [name if name != FEATURES else SAMPLED_FEATURES for name in drawn_on]
            )
        try:
            order = neighbors.stored_order(partition, edge_type, draw, draw_context)
        except InputError:
            raise WireError("a weight of its edges is negative, infinite or missing") from None
        choice = order.choice(asked, draw_context.times[edge_type.target] if draw_context.times else None, draw)
        specs = partition.schema.edge_columns[edge_type]
        width = _BYTES_A_NEIGHBOUR + 8 * draw.ids
        for name in draw.columns:
            width += 8 * math.prod(specs[name].shape)
        size += width * int(np.add.reduce(choice.counts))
        check_size(size)
        show = partial(context.show_edges, edge_type)
        found[edge_type] = sample_local_neighbors(partition, edge_type, asked, draw, draw_context, order, choice, show)
        if context.gate.policy.node_types is not None and (found[edge_type].owners == partition.index).any():
            context.gate.permit(edge_type.source)
    return _pack(partition.schema, found)


def _listed(schema: Schema, draws: Draws) -> list[Any]:
    """The draws as a request gives them. A plain one goes as its first three fields."""
    listed = [draws.get(edges.type) for edges in schema.edges]
    return [draw[:3] if draw and not any(draw[3:]) else draw for draw in listed]


def _request(
    schema: Schema, nodes: Mapping[str, NodeRefs], draws: list[Any], context: DrawContext, places: Places
) -> Packet:
    packet = request_for(schema, nodes, places, kind=SAMPLE, draws=draws)
    for field, arrays in zip(DrawContext._fields, context.at(places), strict=True):
        if arrays:
            packet.arrays |= {f"{i}.{field}": arrays[name] for i, name in enumerate(schema.nodes) if name in arrays}
    return packet


def _stored_rows(
    partition: Partition, node_type: str, keys: np.ndarray, draws: Draws, context: DrawContext
) -> np.ndarray:
    """The local id of each node whose edges can be drawn here, and -1 for one whose owner must be asked."""
    part = partition.nodes[node_type]
    rows = part.book.find(keys)
    if partition.halo_hops == 1 or any(
        draw.columns or draw.weight or by_time(partition, edge_type, draw, context)
        for edge_type, draw in draws.items()
        if edge_type.target == node_type
    ):
        rows[rows >= part.own] = -1
        return rows
    stored = np.flatnonzero(rows >= 0)
    rows[stored[part.hops[rows[stored]] >= partition.halo_hops]] = -1
    return rows


def sample_neighbors(
    partition: Partition,
    peers: RpcClient | None,
    nodes: Mapping[str, NodeRefs],
    draws: Draws,
    context: DrawContext = PLAIN,
) -> tuple[dict[EdgeType, Neighbors], Places]:
    """Sample the incoming edges of `nodes`, here where they are stored, and otherwise at their owners.

    The halo's stored edges save the RPC, unless a draw needs a column, which only the owner has. Only the edges' own
    times count here. `DistGraph.neighbors` adds those of their sources.

    Args:
        partition: This client's partition.
        peers: The way to the owners. None if the partition has no cut edges.
        nodes: The target nodes, by type.
        draws: How to sample each edge type.
        context: The nodes' streams and times, if any.

    Returns:
        The neighbours by edge type, in the order of `nodes`, and the places of the nodes whose owner was skipped.
    """
    rows: Places = {}
    local: Places = {}
    remote: Places = {}
    for edge_type in draws:
        if (name := edge_type.target) not in rows:
            stored = _stored_rows(partition, name, nodes[name].keys, draws, context)
            local[name] = (stored >= 0).nonzero()[0]
            rows[name] = stored
            if len(local[name]) < len(stored):
                rows[name] = stored[local[name]]
                remote[name] = (stored < 0).nonzero()[0]
    lost: Places = {}
    replies: Iterable[tuple[Places, dict[EdgeType, Neighbors]]] = ()
    if peers and remote:
        owners = {node_type: refs.owners for node_type, refs in nodes.items()}
        request = partial(_request, partition.schema, nodes, _listed(partition.schema, draws), context)
        replies = peers.ask(owners, remote, limits.IDS_PER_REQUEST, request, partial(_unpack, partition, draws), lost)

    # The owners draw their part meanwhile.
    here = context.at(local)
    found = {
        name: sample_local_neighbors(partition, name, rows[name.target], draw, here) for name, draw in draws.items()
    }
    answered = list(replies)
    for edge_type, own in found.items():
        if (name := edge_type.target) in remote:
            pieces = [(asked[name], reply[edge_type]) for asked, reply in answered if edge_type in reply]
            found[edge_type] = in_order(len(nodes[name].keys), [(local[name], own), *pieces])
    return found, lost


def in_order(count: int, pieces: list[tuple[np.ndarray, Neighbors]]) -> Neighbors:
    """Merge the neighbours that several owners drew into those of `count` target nodes.

    Args:
        count: The number of target nodes. One that no piece names has no neighbours.
        pieces: Rising places among those nodes, each with their neighbours.
    """
    first = pieces[0][1]
    if len(pieces[0][0]) == count:
        return first
    counts, degrees = np.zeros((2, count), np.int64)
    for places, part in pieces:
        counts[places] = part.counts
        degrees[places] = np.asarray(part.degrees)
    parts = [part for _, part in pieces]
    merged = _merging(counts, pieces)
    return Neighbors(
        counts,
        merged([part.keys for part in parts]),
        merged([part.owners for part in parts]),
        degrees,
        None if first.ids is None else merged([part.ids for part in parts]),
        {name: merged([part.columns[name] for part in parts]) for name in first.columns},
        any(part.short for part in parts),
    )


def _merging(counts: np.ndarray, pieces: list[tuple[np.ndarray, Neighbors]]) -> Callable[[list[Any]], np.ndarray]:
    """A function that merges an array over each piece's edges into one over the edges of targets with `counts`."""
    indptr = offsets(counts)
    if indptr[-1] <= _SORTED_UP_TO:
        targets = np.concatenate([places for places, _ in pieces])
        order = targets.repeat(counts[targets]).argsort(kind="stable")
        return lambda arrays: np.concatenate(arrays, dtype=arrays[0].dtype, casting="unsafe").take(order, axis=0)
    moves = [(offsets(part.counts)[:-1], part.counts, indptr[places]) for places, part in pieces]

    def merged(arrays: list[Any]) -> np.ndarray:
        out = np.empty((indptr[-1], *arrays[0].shape[1:]), arrays[0].dtype)
        for array, (starts, lengths, places) in zip(arrays, moves, strict=True):
            copy_segments(array, starts, lengths, out, places)
        return out

    return merged
