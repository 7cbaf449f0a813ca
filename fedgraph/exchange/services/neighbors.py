"""The call for sampled neighbours, at both ends. All that is unpacked came from another party, and is checked."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.rpc.client import Keys, NodeRefs, Places, RpcClient, request_for
from fedgraph.exchange.rpc.server import RequestContext, check_size, service
from fedgraph.graph.neighbors import (
    PLAIN,
    SERVED,
    DrawContext,
    DrawOptions,
    Neighbors,
    by_time,
    local_neighbours,
    stored_order,
)
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import TIME, EdgeSchema, EdgeType, Schema
from fedgraph.kernels.segments import copy_segments, offsets
from fedgraph.transport import limits
from fedgraph.transport.wire import Packet, WireError, narrow

__all__ = ["DrawOptions", "Neighbors", "ask_neighbours", "in_order"]

SAMPLE = "sample"

_BYTES_A_NEIGHBOUR = 10

Draws = Mapping[EdgeType, DrawOptions]


def _draw_of(edges: EdgeSchema, given: Any) -> DrawOptions:
    if isinstance(given, list) and len(given) == 3:
        given = [*given, False, None, [], False]
    match given:
        case [
            int() as fanout,
            bool() as replace,
            int() as seed,
            bool() as last,
            weight,
            list() as names,
            bool() as ids,
        ]:
            draw = DrawOptions(int(fanout), replace, seed, last, weight, tuple(names), ids)
        case _:
            raise WireError("a draw is malformed")
    if not 0 <= seed < 2**64 or (last and (replace or weight is not None)):
        raise WireError("a draw is malformed")
    if not -1 <= fanout <= limits.FANOUT:
        raise WireError(f"the fan-out is {fanout}, and the limit is {limits.FANOUT}")
    if len(names) > len(SERVED) or not all(
        name in SERVED and name in edges.columns for name in names + ([] if weight is None else [weight])
    ):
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


def _context_of(schema: Schema, request: Packet, rows: Keys) -> DrawContext:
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


def array_in(packet: Packet, name: str, dtype: str, *shape: int) -> np.ndarray:
    array = packet.arrays.get(name)
    if array is None or array.shape != shape or array.dtype != dtype:
        raise WireError(f"{name} is missing, or is not {dtype} of the shape {shape}")
    return array


def _pack(schema: Schema, found: Mapping[EdgeType, Neighbors]) -> Packet:
    arrays: dict[str, np.ndarray] = {}
    for i, edges in enumerate(schema.edges):
        if (of_type := found.get(edges.type)) is not None:
            numbers = {name: getattr(of_type, name) for name in ("counts", "owners", "degrees", "ids")}
            arrays |= {f"{i}.{name}": narrow(array) for name, array in numbers.items() if array is not None}
            arrays |= {f"{i}.keys": of_type.keys} | {f"{i}.{name}": array for name, array in of_type.columns.items()}
    return Packet({}, arrays)


def _unpack(partition: Partition, draws: Draws, reply: Packet, asked: Keys) -> dict[EdgeType, Neighbors]:
    found, clients = {}, len(partition.clients)
    for i, edges in enumerate(partition.schema.edges):
        if edges.type.target in asked and (draw := draws.get(edges.type)):
            counts = reply.integers(f"{i}.counts", len(asked[edges.type.target]), below=2**31)
            keys = reply.integers(f"{i}.keys", int(counts.sum()))
            specs = {name: edges.columns[name] for name in draw.columns}
            found[edges.type] = Neighbors(
                counts,
                keys,
                reply.integers(f"{i}.owners", len(keys), clients),
                reply.integers(f"{i}.degrees", len(counts), below=2**62),
                reply.integers(f"{i}.ids", len(keys), below=2**62) if draw.ids else None,
                {name: array_in(reply, f"{i}.{name}", of.dtype, len(keys), *of.shape) for name, of in specs.items()},
            )
    return found


@service(SAMPLE)
def _serve(visit: RequestContext, request: Packet) -> Packet:
    partition, rows, found, size = visit.partition, visit.own_rows(request), {}, 0
    draws, context = _draws_of(partition.schema, request), _context_of(partition.schema, request, rows)
    for node_type, asked_rows in rows.items():
        visit.disclose(node_type, asked_rows)
    for edge_type, draw in draws.items():
        if (asked := rows.get(edge_type.target)) is None:
            continue
        timed = [TIME] if by_time(partition, edge_type, draw, context) else []
        drawn_on = [*draw.columns, *filter(None, [draw.weight]), *timed]
        if drawn_on:
            visit.disclose(edge_type.target, asked, [name if name != "x" else "edge x" for name in drawn_on])
        try:
            order = stored_order(partition, edge_type, draw, context)
        except InputError:
            raise WireError("a weight of its edges is negative, infinite or missing") from None
        choice = order.choice(asked, context.times[edge_type.target] if context.times else None, draw)
        specs = partition.schema.edge_columns[edge_type]
        width = _BYTES_A_NEIGHBOUR + 8 * draw.ids + sum(8 * math.prod(specs[name].shape) for name in draw.columns)
        check_size(size := size + width * int(choice.counts.sum()))
        found[edge_type] = local_neighbours(partition, edge_type, asked, draw, context, order, choice)
        if visit.gate.policy.node_types is not None and (found[edge_type].owners == partition.index).any():
            visit.gate.permit(edge_type.source)
    return _pack(partition.schema, found)


def ask_neighbours(
    partition: Partition,
    peers: RpcClient | None,
    nodes: Mapping[str, NodeRefs],
    draws: Draws,
    context: DrawContext = PLAIN,
) -> tuple[dict[EdgeType, Neighbors], Places]:
    """Sample the incoming edges of `nodes`, in their order. Only the edges' own times count here.

    Stored halo structure saves the call, unless a draw needs a column, which only the owner has.
    """
    schema = partition.schema
    local, rows, remote = {}, {}, {}
    for node_type in dict.fromkeys(edge_type.target for edge_type in draws):
        part = partition.nodes[node_type]
        found_rows = part.book.find(nodes[node_type].keys)
        stored = found_rows >= 0
        if partition.halo_hops == 1 or any(
            draw.columns or draw.weight or by_time(partition, edge_type, draw, context)
            for edge_type, draw in draws.items()
            if edge_type.target == node_type
        ):
            stored &= found_rows < part.own
        else:
            stored[stored] = part.hops[found_rows[stored]] < partition.halo_hops
        local[node_type], remote[node_type] = np.flatnonzero(stored), np.flatnonzero(~stored)
        rows[node_type] = found_rows[local[node_type]]

    # A plain draw goes as its first three fields.
    sent = [draw and (draw if any(draw[3:]) else draw[:3]) for draw in (draws.get(e.type) for e in schema.edges)]

    def request(keys: Keys, beside: Mapping[str, Keys] | None = None) -> Packet:
        packet = request_for(schema, keys, kind=SAMPLE, draws=sent)
        for name, arrays in {**(beside or {}), "among": context.among or {}}.items():
            packet.arrays |= {f"{i}.{name}": arrays[kind] for i, kind in enumerate(schema.nodes) if kind in arrays}
        return packet

    beside = {name: arrays for name, arrays in (("streams", context.streams), ("times", context.times)) if arrays}
    lost: Places = {}
    unpack = partial(_unpack, partition, draws)
    replies = peers.ask(nodes, remote, limits.IDS_A_REQUEST, request, unpack, lost, beside) if peers else ()

    here = context.at(local)
    found = {name: local_neighbours(partition, name, rows[name.target], draw, here) for name, draw in draws.items()}
    answered = list(replies)
    for edge_type, own in found.items():
        pieces = [(asked[edge_type.target], reply[edge_type]) for asked, reply in answered if edge_type in reply]
        found[edge_type] = in_order(len(nodes[edge_type.target].keys), [(local[edge_type.target], own), *pieces])
    return found, lost


def in_order(count: int, pieces: list[tuple[np.ndarray, Neighbors]]) -> Neighbors:
    """Merge the neighbours of rising places among `count` nodes. A node that no piece names has none."""
    first = pieces[0][1]
    if len(pieces[0][0]) == count:
        return first
    counts, degrees = np.zeros((2, count), np.int64)
    for places, part in pieces:
        counts[places], degrees[places] = part.counts, np.asarray(part.degrees)
    indptr = offsets(counts)
    moves = [(offsets(part.counts)[:-1], part.counts, indptr[places]) for places, part in pieces]

    def merged(arrays: list[Any]) -> np.ndarray:
        out = np.empty((indptr[-1], *arrays[0].shape[1:]), arrays[0].dtype)
        for array, (starts, lengths, places) in zip(arrays, moves, strict=True):
            copy_segments(array, starts, lengths, out, places)
        return out

    parts = [part for _, part in pieces]
    return Neighbors(
        counts,
        merged([part.keys for part in parts]),
        merged([part.owners for part in parts]),
        degrees,
        None if first.ids is None else merged([part.ids for part in parts]),
        {name: merged([part.columns[name] for part in parts]) for name in first.columns},
        any(part.short for part in parts),
    )
