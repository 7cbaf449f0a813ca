"""Nodes drawn uniformly from all owners, to stand against the true ends of edges.

The edges that a link loader starts from, and the seeds and negatives of a batch of them.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.neighbors import DrawContext, DrawOptions, dense
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import LABEL, SPLITS, TIME, EdgeType
from fedgraph.graph.views import EdgeSplit
from fedgraph.kernels.hashing import KeyTable, combine, stream, uniform
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.base import MiniBatch, SamplerOptions, Seeds
from fedgraph.sampling.neighbor import sample_from

_REDRAWS = 5


def negatives(
    dist_graph: DistGraph,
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
    if times is None or TIME not in dist_graph.partition.schema.nodes[node_type]:
        return dist_graph.directory.draw(node_type, shares)
    return dist_graph.directory.draw_until(node_type, shares, np.repeat(times, amount))


def are_edges(dist_graph: DistGraph, edge_type: EdgeType, sources: NodeRefs, targets: NodeRefs) -> np.ndarray:
    """Marks for the pairs that an edge of the asker's view joins, at any time."""
    _, firsts = KeyTable().add(targets.keys)
    distinct = NodeRefs(targets.keys[firsts], targets.owners[firsts])
    among = {
        name: sources.keys if name == edge_type.source else sources.keys[:0] for name in dist_graph.partition.nodes
    }
    found = dist_graph.neighbours(
        {edge_type.target: distinct}, {edge_type: DrawOptions(-1, False, 0)}, DrawContext(among=among)
    )[0]
    real = combine(found[edge_type].keys, np.repeat(distinct.keys, found[edge_type].counts))
    return KeyTable(real).find(combine(sources.keys, targets.keys)) >= 0


def negative_pairs(
    dist_graph: DistGraph,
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
            drawn = negatives(dist_graph, node_type, anchors[pending], 1, until, seed=seed, step=(step, end, attempt))
            ends[end].keys[pending], ends[end].owners[pending] = drawn
        if attempt < _REDRAWS:
            first, second = (NodeRefs(end.keys[pending], end.owners[pending]) for end in ends)
            pending = pending[are_edges(dist_graph, edge_type, first, second) | (first.keys == second.keys)]
        if not len(pending):
            break
    return ends[0], ends[1]


def all_nodes(dist_graph: DistGraph, node_type: str) -> NodeRefs:
    """Every owner's nodes of one type, in key order."""
    return dist_graph.directory.all_nodes(node_type)


class SeedEdges(NamedTuple):
    """`keys` and `owners` are [2, pairs], sources first. `ids` are what a batch gives as `input_id`.

    `own_times` says that the times are those of the edges themselves, so a batch may see only what is earlier.
    """

    keys: np.ndarray
    owners: np.ndarray
    ids: np.ndarray
    labels: np.ndarray | None
    times: np.ndarray | None
    own_times: bool = False

    def at(self, rows: np.ndarray) -> "SeedEdges":
        labels, times = (None if array is None else array[rows] for array in self[3:5])
        return SeedEdges(self.keys[:, rows], self.owners[:, rows], self.ids[rows], labels, times, self.own_times)


def own_pairs(partition: Partition, edge_type: EdgeType, held: EdgeSplit | None, split: str | None) -> SeedEdges:
    """The edges into own nodes or, if the type has labels, those whose label is here."""
    target, parts = partition.schema.target, []
    labelled = target is not None and target.level == "edge" and target.edge_type == edge_type
    for name in [edge_type, *([edge_type.reverse()] if labelled and edge_type.reverse() in partition.edges else [])]:
        edges, count = partition.edges[name], partition.own_edges(name)
        if labelled and LABEL not in edges.columns:
            continue
        labels, keep = dense(edges.columns[LABEL]) if labelled else None, np.ones(count, bool)
        if labels is not None:
            keep = labels >= 0 if labels.ndim == 1 else ~np.isnan(labels).all(1)
        if held is not None and split is not None:
            keep &= held.flags(partition, name) & SPLITS[split] > 0
        ends = [(name.source, edges.sources[:count]), (name.target, segment_ids(edges.indptr)[:count])]
        books = [(partition.nodes[end].book, rows) for end, rows in (ends if name == edge_type else ends[::-1])]
        keys, owners = np.stack([b.keys[rows] for b, rows in books]), np.stack([b.owners[rows] for b, rows in books])
        times = dense(edges.columns[TIME]) if TIME in edges.columns else None
        parts.append(
            SeedEdges(keys, owners, edges.rows[:count].astype(np.int64), labels, times).at(np.flatnonzero(keep))
        )
    columns: list[Any] = list(zip(*parts, strict=True))
    rest: list[Any] = [None if of[0] is None else np.concatenate(of) for of in columns[2:5]]
    return SeedEdges(np.concatenate(columns[0], 1), np.concatenate(columns[1], 1), *rest)


@dataclass(frozen=True)
class Negatives:
    """`amount` for each seed edge: pairs of two random nodes (`binary`), or random targets for its source."""

    mode: Literal["binary", "triplet"] | None
    amount: int

    def check(self, labels: np.ndarray | None) -> None:
        if self.mode not in (None, "binary", "triplet"):
            raise InputError(f"negatives={self.mode} is unknown. Choose binary or triplet.")
        if not isinstance(self.amount, int) or self.amount < 1 or (self.mode is None and self.amount != 1):
            raise InputError("amount is a whole number of negatives for each edge, from 1. It needs negatives= too.")
        if labels is not None and self.mode == "triplet":
            raise InputError("negatives=triplet has no place for labels. Give labels=False, or negatives=binary.")
        if labels is not None and self.mode == "binary" and labels.dtype.kind == "f":
            raise InputError("negatives=binary have no value for labels that are numbers. Give labels=False.")


def around_pairs(
    dist_graph: DistGraph,
    edge_type: EdgeType,
    pairs: SeedEdges,
    options: SamplerOptions,
    wanted: Negatives,
    seed: int,
    step: object,
) -> tuple[MiniBatch, dict[Any, dict[str, Any]]]:
    """The batch, and PyG's attributes for its seeds. A pair, or a triplet, shares one disjoint subgraph."""
    count, amount, source, target = len(pairs.ids), wanted.amount, edge_type.source, edge_type.target
    ends, groups = [NodeRefs(pairs.keys[i], pairs.owners[i]) for i in (0, 1)], [np.arange(count)] * 2
    times, labels, each = pairs.times, pairs.labels, np.repeat(np.arange(count), amount)
    if wanted.mode is not None:
        anchors = combine(combine(*pairs.keys)[each], np.tile(np.arange(amount), count))
        fixed = NodeRefs(*(array[each] for array in ends[0])) if wanted.mode == "triplet" else None
        drawn = negative_pairs(
            dist_graph, edge_type, anchors, fixed, None if times is None else times[each], seed=seed, step=step
        )
        for end in (1,) if fixed else (0, 1):
            ends[end] = NodeRefs(*map(np.concatenate, zip(ends[end], drawn[end], strict=True)))
            groups[end] = np.concatenate([groups[end], each if fixed else count + np.arange(len(each))])
        if not fixed:
            times = None if times is None else np.concatenate([times, times[each]])
            labels = np.pad(np.ones(count, np.float32) if labels is None else labels + 1, (0, len(each)))
    until = np.nextafter(times, -np.inf) if times is not None and pairs.own_times else times
    given = [Seeds(*end, None if until is None else until[at], at) for end, at in zip(ends, groups, strict=True)]
    seeds = {source: given[0], target: given[1]}
    if source == target:
        joined: list[Any] = [None if of[0] is None else np.concatenate(of) for of in zip(*given, strict=True)]
        seeds[source] = Seeds(*joined)
    batch = sample_from(dist_graph, seeds, options, seed=seed, step=step)
    sources, targets = batch.places[source][: len(groups[0])], batch.places[target][-len(groups[1]) :]

    more: dict[Any, dict[str, Any]] = {source: {}, target: {}, edge_type: {"input_id": pairs.ids}}
    if wanted.mode == "triplet":
        others = targets[count:].reshape(count, amount) if amount > 1 else targets[count:]
        more[source]["src_index"] = sources
        more[target] |= {"dst_pos_index": targets[:count], "dst_neg_index": others, "seed_time": times}
    else:
        more[edge_type] |= {
            "edge_label_index": np.stack([sources, targets]),
            "edge_label": labels,
            "edge_label_time": times,
        }
    return batch, more
