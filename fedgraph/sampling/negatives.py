"""Nodes drawn uniformly from all owners, to stand against the true ends of edges."""

import numpy as np

from fedgraph.exchange.asker import Asker
from fedgraph.exchange.calls import NodeRefs
from fedgraph.exchange.drawing import Context, Draw
from fedgraph.graph.schema import TIME, EdgeType
from fedgraph.kernels.hashing import combine, stream, uniform
from fedgraph.kernels.relabel import KeyTable

_REDRAWS = 5


def negatives(
    asker: Asker,
    node_type: str,
    anchors: np.ndarray,
    amount: int,
    times: np.ndarray | None = None,
    *,
    seed: int = 0,
    step: object = 0,
) -> NodeRefs:
    """`amount` nodes for each anchor, an anchor's side by side. If nodes have times, they exist by the anchor's.

    An anchor is any key, such as a hash of an edge's two ends. The draw follows it and its time, not its position,
    so equal anchors get equal nodes. Unless node times apply, it does not depend on who owns which node either.
    """
    if not len(anchors) or not amount:
        return NodeRefs(np.empty(0, np.int64), np.empty(0, np.int32))
    if times is not None:
        times = np.asarray(times, np.float64) + 0.0
        anchors = combine(anchors, times.view(np.int64))
    draws = combine(np.repeat(anchors, amount), np.tile(np.arange(amount), len(anchors)))
    shares = uniform(draws, stream("negatives", seed, step, node_type))
    if times is None or TIME not in asker.partition.schema.nodes[node_type]:
        return asker.census.draw(node_type, shares)
    return asker.census.draw_until(node_type, shares, np.repeat(times, amount))


def are_edges(asker: Asker, edge_type: EdgeType, sources: NodeRefs, targets: NodeRefs) -> np.ndarray:
    """Marks for the pairs that an edge of the asker's view joins, at any time."""
    _, firsts = KeyTable().add(targets.keys)
    distinct = NodeRefs(targets.keys[firsts], targets.owners[firsts])
    among = {name: sources.keys if name == edge_type.source else sources.keys[:0] for name in asker.partition.nodes}
    found = asker.neighbours({edge_type.target: distinct}, {edge_type: Draw(-1, False, 0)}, Context(among=among))[0]
    real = combine(found[edge_type].keys, np.repeat(distinct.keys, found[edge_type].counts))
    return KeyTable(real).find(combine(sources.keys, targets.keys)) >= 0


def negative_pairs(
    asker: Asker,
    edge_type: EdgeType,
    anchors: np.ndarray,
    sources: NodeRefs | None,
    times: np.ndarray | None = None,
    *,
    seed: int = 0,
    step: object = 0,
) -> tuple[NodeRefs, NodeRefs]:
    """One pair for each anchor: a random target, with the given source or else a random one.

    A pair that is an edge, or a node with itself, is drawn again, up to five times.
    """
    ends = [NodeRefs(np.empty(len(anchors), np.int64), np.empty(len(anchors), np.int32)) for _ in range(2)]
    ends[0], pending = sources or ends[0], np.arange(len(anchors))
    for attempt in range(_REDRAWS + 1):
        for end in (1,) if sources else (0, 1):
            node_type, until = edge_type[2 * end], None if times is None else times[pending]
            drawn = negatives(asker, node_type, anchors[pending], 1, until, seed=seed, step=(step, end, attempt))
            ends[end].keys[pending], ends[end].owners[pending] = drawn
        if attempt < _REDRAWS:
            first, second = (NodeRefs(end.keys[pending], end.owners[pending]) for end in ends)
            pending = pending[are_edges(asker, edge_type, first, second) | (first.keys == second.keys)]
        if not len(pending):
            break
    return ends[0], ends[1]


def all_nodes(asker: Asker, node_type: str) -> NodeRefs:
    """Every owner's nodes of one type, in key order."""
    return asker.census.all_nodes(node_type)
