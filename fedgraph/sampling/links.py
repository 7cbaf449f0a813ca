"""Sampling for link prediction: seed edges, and the negatives that stand against them.

Every negative comes from `negatives`, which draws uniformly from all owners' nodes. Two samplers build on it, and
differ in how they avoid true edges:

- `NegativeSampler` serves `task=link`. It draws spares at once, and checks them against links that the client holds.
- `negative_pairs` serves the public link loader, through `around_pairs`. It asks the owners, and draws again.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.graph.columns import dense
from fedgraph.graph.neighbors import DrawContext, DrawOptions
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import LABEL, SPLITS, TIME, EdgeType
from fedgraph.graph.views import EdgeSplit
from fedgraph.kernels.hashing import KeyTable, combine, stream, uniform
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.base import MiniBatch, SamplerOptions, Seeds
from fedgraph.sampling.neighbor import sample_from

_REDRAWS = 5
_SPARES = 2


def negatives(
    dist_graph: DistGraph,
    node_type: str,
    anchors: np.ndarray,
    amount: int,
    times: np.ndarray | None = None,
    *,
    seed: int = 0,
    step: object = 0,
    outside: "OutsideEnds | None" = None,
) -> NodeRefs:
    """Draw nodes uniformly from all owners, a few for each anchor.

    An anchor is any key, such as a hash of an edge's two ends. The draw follows it and its time, not its position,
    so equal anchors get equal nodes. Unless node times apply, it does not depend on who owns which node either.

    Args:
        dist_graph: The graph.
        node_type: The type to draw from.
        anchors: The anchors' keys.
        amount: How many nodes each anchor gets. They lie side by side in the result.
        times: Each anchor's time. If nodes have times, those drawn exist by then.
        seed: The run's seed.
        step: Tells this draw from the run's others.
        outside: The nodes to draw from, in place of those of the graph's owners.
    """
    if not len(anchors) or not amount:
        return NodeRefs(np.empty(0, np.int64), np.empty(0, np.int32))
    if times is not None:
        times = np.asarray(times, np.float64) + 0.0
        anchors = combine(anchors, times.view(np.int64))
    draws = combine(np.repeat(anchors, amount), np.tile(np.arange(amount), len(anchors)))
    shares = uniform(draws, stream("negatives", seed, step, node_type))
    if outside is not None:
        return outside.draw(shares)
    if times is None or TIME not in dist_graph.partition.schema.nodes[node_type]:
        return dist_graph.directory.draw(node_type, shares)
    return dist_graph.directory.draw_until(node_type, shares, np.repeat(times, amount))


class OutsideEnds(NamedTuple):
    """Other owners' nodes of one type, as a client that asks nobody can draw them.

    It knows those with which it has an edge that carries messages. All others are strangers: keys that name no node,
    and so have no row and no edge. Each peer is taken to have as many nodes as the client itself.

    Attributes:
        known: The keys of the outside nodes that it knows, rising.
        count: The number of other owners' nodes, strangers included.
        owner: The client's own index, under which it holds outside nodes.
    """

    known: np.ndarray
    count: int  # type: ignore[assignment]
    owner: int

    @classmethod
    def of(cls, partition: Partition, node_type: str) -> "OutsideEnds":
        """Find the outside nodes of `node_type` that an edge of `partition` starts from."""
        nodes = partition.nodes[node_type]
        linked = np.zeros(len(nodes.book), bool)
        for name, edges in partition.edges.items() if len(nodes.outside) else ():
            if name.source == node_type:
                linked[edges.sources] = True
        outside = slice(nodes.inside, nodes.own)
        count = max(len(nodes.outside), nodes.inside * (len(partition.clients) - 1))
        return cls(np.sort(nodes.book.keys[outside][linked[outside]]), count, partition.index)

    def draw(self, shares: np.ndarray) -> NodeRefs:
        """For each of the `shares` in [0, 1), return the node that far through the known ones and the strangers."""
        ranks = (shares * self.count).astype(np.int64)
        keys = combine(ranks, stream("stranger"))
        known = ranks < len(self.known)
        keys[known] = self.known[ranks[known]]
        return NodeRefs(keys, np.full(len(keys), self.owner, np.int32))

    def as_seen(self, keys: np.ndarray) -> np.ndarray:
        """Return outside nodes' `keys`, with a stranger for each that only a held-out link names."""
        return np.where(np.isin(keys, self.known), keys, combine(keys, stream("stranger")))


class NegativeSampler(NamedTuple):
    """Draws nodes to replace one end of each link, and avoids known links without asking any peer about them.

    Attributes:
        dist_graph: The graph.
        edge_type: The links' type.
        replaces_targets: Whether the negatives stand for the targets, or for the sources.
        amount: The negatives for each link.
        known: The links to avoid, each as `combine(source key, target key)`.
        seed: Seeds the draws.
    """

    dist_graph: DistGraph
    edge_type: EdgeType
    replaces_targets: bool
    amount: int
    known: KeyTable
    seed: int

    def draw(
        self,
        sources: NodeRefs,
        targets: NodeRefs,
        anchors: np.ndarray,
        times: np.ndarray | None,
        step: object,
        outside: OutsideEnds | None = None,
    ) -> NodeRefs:
        """Draw [links, amount] nodes. One that is an end of its link gives way to a spare, while those last.

        Without times, so does one that makes a known link. With times, an earlier partner is a fair negative.

        Args:
            sources: The links' sources, as [links, 1].
            targets: Their targets, likewise.
            anchors: A key for each link, which its draw follows.
            times: Each link's time.
            step: The training step, or None in an evaluation, which draws fewer spares.
            outside: The nodes to draw from, in place of those of the graph's owners.
        """
        node_type = self.edge_type.target if self.replaces_targets else self.edge_type.source
        count = self.amount * (1 if step is None else 1 + _SPARES) + _SPARES
        drawn = negatives(self.dist_graph, node_type, anchors, count, times, seed=self.seed, step=step, outside=outside)
        keys, owners = (part.reshape(len(anchors), -1) for part in drawn)
        wrong = (keys == sources.keys) | (keys == targets.keys)
        if times is None:
            kept = np.repeat(sources.keys if self.replaces_targets else targets.keys, count)
            links = combine(kept, drawn.keys) if self.replaces_targets else combine(drawn.keys, kept)
            wrong |= self.known.find(links).reshape(keys.shape) >= 0
        first = np.argsort(wrong, axis=1, kind="stable")[:, : self.amount]
        return NodeRefs(np.take_along_axis(keys, first, 1), np.take_along_axis(owners, first, 1))


def _are_edges(dist_graph: DistGraph, edge_type: EdgeType, sources: NodeRefs, targets: NodeRefs) -> np.ndarray:
    """Marks for the pairs that an edge in the view of `dist_graph` joins, at any time."""
    _, firsts = KeyTable().add(targets.keys)
    distinct = NodeRefs(targets.keys[firsts], targets.owners[firsts])
    among = dict.fromkeys(dist_graph.partition.nodes, sources.keys[:0]) | {edge_type.source: sources.keys}
    options = {edge_type: DrawOptions(-1, False, 0)}
    found = dist_graph.neighbors({edge_type.target: distinct}, options, DrawContext(among=among))[0]
    real = combine(found[edge_type].keys, np.repeat(distinct.keys, found[edge_type].counts))
    return KeyTable(real).find(combine(sources.keys, targets.keys)) >= 0


def negative_pairs(
    dist_graph: DistGraph,
    edge_type: EdgeType,
    anchors: np.ndarray,
    sources: NodeRefs | None,
    times: np.ndarray | None,
    seed: int,
    step: object,
) -> tuple[NodeRefs, NodeRefs]:
    """Draw one pair for each anchor. A pair that is an edge, or a node with itself, is drawn again, up to five times.

    Args:
        dist_graph: The graph.
        edge_type: The type of the edges to avoid.
        anchors: A key for each pair, which its draw follows.
        sources: The pairs' sources. With None they are random, as the targets are.
        times: Each pair's time.
        seed: The run's seed.
        step: Tells this draw from the run's others.

    Returns:
        The sources and the targets.
    """
    ends = [NodeRefs(np.empty(len(anchors), np.int64), np.empty(len(anchors), np.int32)) for _ in range(2)]
    ends[0] = sources or ends[0]
    pending = np.arange(len(anchors))
    for attempt in range(_REDRAWS + 1):
        until = None if times is None else times[pending]
        for end in (1,) if sources else (0, 1):
            node_type = edge_type[2 * end]
            drawn = negatives(dist_graph, node_type, anchors[pending], 1, until, seed=seed, step=(step, end, attempt))
            ends[end].keys[pending], ends[end].owners[pending] = drawn
        if attempt < _REDRAWS:
            first, second = (NodeRefs(end.keys[pending], end.owners[pending]) for end in ends)
            pending = pending[_are_edges(dist_graph, edge_type, first, second) | (first.keys == second.keys)]
        if not len(pending):
            break
    return ends[0], ends[1]


def join_seeds(parts: list[Seeds]) -> Seeds:
    """The seeds of all `parts`, which are of one type, end to end."""
    return Seeds._make(None if column[0] is None else np.concatenate(column) for column in zip(*parts, strict=True))


class SeedEdges(NamedTuple):
    """The edges that a link loader starts from.

    Attributes:
        keys: [2, pairs], the keys of the sources and of the targets.
        owners: [2, pairs], their owners.
        ids: What a batch gives as `input_id`.
        labels: A row for each edge, if they have labels.
        times: The time as of which each is sampled.
        own_times: Whether the times are those of the edges themselves, so that a batch may see only what is earlier.
    """

    keys: np.ndarray
    owners: np.ndarray
    ids: np.ndarray
    labels: np.ndarray | None
    times: np.ndarray | None
    own_times: bool = False

    def at(self, rows: np.ndarray) -> "SeedEdges":
        """The edges at these `rows`."""
        labels, times = (None if array is None else array[rows] for array in (self.labels, self.times))
        return SeedEdges(self.keys[:, rows], self.owners[:, rows], self.ids[rows], labels, times, self.own_times)


def own_pairs(partition: Partition, edge_type: EdgeType, held: EdgeSplit | None, split: str | None) -> SeedEdges:
    """A client's seed edges: those into its own nodes or, if the type has labels, those whose label is here.

    Args:
        partition: The client's whole partition.
        edge_type: The edges' type.
        held: How the edges are split, if they are.
        split: The part of `held` to take. None takes all.
    """
    target = partition.schema.target
    labelled = target is not None and target.level == "edge" and target.edge_type == edge_type
    both_ways = labelled and edge_type.reverse() in partition.edges
    parts = []
    for name in [edge_type, edge_type.reverse()] if both_ways else [edge_type]:
        edges = partition.edges[name]
        count = partition.own_edges(name)
        if labelled and LABEL not in edges.columns:
            continue
        labels = dense(edges.columns[LABEL]) if labelled else None
        keep = np.ones(count, bool)
        if labels is not None:
            keep = labels >= 0 if labels.ndim == 1 else ~np.isnan(labels).all(1)
        if held is not None and split is not None:
            keep &= held.flags(partition, name) & SPLITS[split] > 0
        ends = [(name.source, edges.sources[:count]), (name.target, segment_ids(edges.indptr)[:count])]
        books = [(partition.nodes[end].book, rows) for end, rows in (ends if name == edge_type else ends[::-1])]
        keys, owners = np.stack([b.keys[rows] for b, rows in books]), np.stack([b.owners[rows] for b, rows in books])
        times = dense(edges.columns[TIME]) if TIME in edges.columns else None
        ids = edges.rows[:count].astype(np.int64)
        parts.append(SeedEdges(keys, owners, ids, labels, times).at(np.flatnonzero(keep)))
    columns: list[Any] = list(zip(*parts, strict=True))
    rest: list[Any] = [None if of[0] is None else np.concatenate(of) for of in columns[2:5]]
    return SeedEdges(np.concatenate(columns[0], 1), np.concatenate(columns[1], 1), *rest)


class Negatives(NamedTuple):
    """The negatives that a link loader adds, as PyG's `NegativeSampling`.

    Attributes:
        mode: `binary` adds pairs of two random nodes, and `triplet` random targets for a seed edge's source.
        amount: How many each seed edge gets.
    """

    mode: Literal["binary", "triplet"] | None
    amount: int

    def check(self, labels: np.ndarray | None) -> None:
        """Raise `InputError` if the values are invalid, or do not go with the seed edges' `labels`."""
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
    """Sample a link loader's batch. A pair, or a triplet, shares one disjoint subgraph.

    Args:
        dist_graph: The graph.
        edge_type: The seed edges' type.
        pairs: The batch's seed edges.
        options: How to sample neighbours.
        wanted: The negatives to add.
        seed: The loader's seed.
        step: Tells this batch from the loader's others.

    Returns:
        The batch, and PyG's attributes for its seeds, by node or edge type.
    """
    source, _, target = edge_type
    count = len(pairs.ids)
    ends = [NodeRefs(pairs.keys[i], pairs.owners[i]) for i in (0, 1)]
    groups = [np.arange(count)] * 2
    times, labels = pairs.times, pairs.labels
    if wanted.mode is not None:
        each = np.repeat(np.arange(count), wanted.amount)
        anchors = combine(combine(*pairs.keys)[each], np.tile(np.arange(wanted.amount), count))
        fixed = NodeRefs(*(array[each] for array in ends[0])) if wanted.mode == "triplet" else None
        anchor_times = None if times is None else times[each]
        drawn = negative_pairs(dist_graph, edge_type, anchors, fixed, anchor_times, seed, step)
        for end in (1,) if fixed else (0, 1):
            ends[end] = NodeRefs(*map(np.concatenate, zip(ends[end], drawn[end], strict=True)))
            groups[end] = np.concatenate([groups[end], each if fixed else count + np.arange(len(each))])
        if not fixed:
            times = None if times is None else np.concatenate([times, times[each]])
            labels = np.pad(np.ones(count, np.float32) if labels is None else labels + 1, (0, len(each)))
    until = np.nextafter(times, -np.inf) if times is not None and pairs.own_times else times
    given = [Seeds(*end, None if until is None else until[at], at) for end, at in zip(ends, groups, strict=True)]
    seeds = {source: join_seeds(given)} if source == target else {source: given[0], target: given[1]}
    batch = sample_from(dist_graph, seeds, options, seed=seed, step=step)
    sources, targets = batch.places[source][: len(groups[0])], batch.places[target][-len(groups[1]) :]

    attributes: dict[Any, dict[str, Any]] = {source: {}, target: {}, edge_type: {"input_id": pairs.ids}}
    if wanted.mode == "triplet":
        others = targets[count:].reshape(count, wanted.amount) if wanted.amount > 1 else targets[count:]
        attributes[source]["src_index"] = sources
        attributes[target] |= {"dst_pos_index": targets[:count], "dst_neg_index": others, "seed_time": times}
    else:
        index = np.stack([sources, targets])
        attributes[edge_type] |= {"edge_label_index": index, "edge_label": labels, "edge_label_time": times}
    return batch, attributes
