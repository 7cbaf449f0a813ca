"""Nodes drawn uniformly from all owners, to stand against the true ends of edges."""

import numpy as np

from fedgraph.exchange.asker import Asker
from fedgraph.exchange.calls import NodeRefs
from fedgraph.graph.schema import TIME
from fedgraph.kernels.hashing import combine, stream, uniform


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


def all_nodes(asker: Asker, node_type: str) -> NodeRefs:
    """Every owner's nodes of one type, in key order."""
    return asker.census.all_nodes(node_type)
