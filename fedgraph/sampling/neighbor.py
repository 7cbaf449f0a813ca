"""Neighbour sampling across owners, like PyG's `NeighborSampler`.

`sample_from` is the entry point. For each hop it asks a `NeighborSource` for the frontier's neighbours, and adds them
to a `SubgraphBuilder`. That source is usually the client's `DistGraph`, which sends one RPC to each other owner.
`fetch_columns` then fills in the nodes' feature rows.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.rpc.client import NodeRefs, Places
from fedgraph.graph.columns import take
from fedgraph.graph.neighbors import PLAIN, DrawContext, DrawOptions, Neighbors
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.hashing import KeyTable, combine, stream
from fedgraph.kernels.segments import offsets, segment_ids, segment_positions
from fedgraph.sampling.base import Hop, MiniBatch, SampledEdges, SampledNodes, SamplerOptions, Seeds, all_edges, concat
from fedgraph.sampling.local import sample_locally


class NeighborSource(Protocol):
    """A graph that can sample the neighbours of any node: a `DistGraph`, or a batch that is `BatchNeighborSource`.

    Attributes:
        partition: This client's partition.
    """

    partition: Partition

    def neighbors(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, DrawOptions], context: DrawContext = PLAIN
    ) -> tuple[dict[EdgeType, Neighbors], Places]:
        """Sample the incoming edges of some nodes.

        Args:
            nodes: The target nodes by type.
            draws: How to draw each edge type.
            context: The targets' random streams and times, and a filter on the sources.

        Returns:
            The edges by type, and by node type the positions in `nodes` of those whose owner was skipped.
        """


class DisjointGroups(NamedTuple):
    """The assignment of seeds to disjoint subgraphs, which are numbered from 0.

    Attributes:
        of_seeds: For each seed type, the number of every seed's subgraph.
        streams: [subgraphs] each one's random stream.
        times: [subgraphs] each one's seed time, or None without temporal sampling.
    """

    of_seeds: dict[str, np.ndarray]
    streams: np.ndarray
    times: np.ndarray | None

    @classmethod
    def of(cls, seeds: Mapping[str, Seeds]) -> Self:
        """Group `seeds`. A stream depends only on its seeds' keys and time, so a subgraph is the same in any batch."""
        keys = concat([of_type.keys for of_type in seeds.values()])
        groups, seed_times = (_concat_field(seeds, field) for field in ("groups", "times"))
        numbers = np.arange(len(keys)) if groups is None else np.unique(groups, return_inverse=True)[1]
        streams = np.zeros(numbers.max(initial=-1) + 1, np.int64)
        np.add.at(streams, numbers, combine(keys, np.uint64(0)))
        times = None
        if seed_times is not None:
            times = np.empty(len(streams))
            seed_times = seed_times.astype(np.float64) + 0.0  # -0.0 must hash as 0.0 does
            times[numbers] = seed_times
            if not np.array_equal(times[numbers], seed_times, equal_nan=True):
                raise InputError("Seeds that share a subgraph must have one time.")
            streams = combine(streams, times.view(np.int64))
        parts = np.split(numbers, np.cumsum([len(of_type.keys) for of_type in seeds.values()])[:-1])
        return cls(dict(zip(seeds, parts, strict=True)), streams, times)


def _concat_field(seeds: Mapping[str, Seeds], field: str) -> np.ndarray | None:
    """Join an optional field of the seeds of all types."""
    arrays = [getattr(of_type, field) for of_type in seeds.values()]
    if all(array is None for array in arrays):
        return None
    if [np.shape(array) for array in arrays] != [of_type.keys.shape for of_type in seeds.values()]:
        raise InputError(f"Give {field} for all seeds or for none.")
    return np.concatenate(arrays)


class NodeSetBuilder:
    """The distinct nodes of one type that a batch has reached so far, numbered in order of first appearance.

    Args:
        disjoint: Whether subgraphs are disjoint. A node is then identified by its key and its subgraph's number.

    Attributes:
        ends: 0, then the number of nodes after the seeds and after each hop.
        lost: Arrays with the numbers of nodes whose owner was skipped.
    """

    def __init__(self, disjoint: bool) -> None:
        self._table = KeyTable()
        self._keys = np.empty(0, np.int64)
        self._owners = np.empty(0, np.int32)
        self._groups = np.empty(0, np.int64) if disjoint else None
        self.lost: list[np.ndarray] = []
        self.ends = [0]

    def __len__(self) -> int:
        return len(self._table)

    def add(self, keys: np.ndarray, owners: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """Add the nodes that are new, and return the number of each given node.

        Args:
            keys: The nodes' keys, which may repeat.
            owners: Each node's owner.
            groups: Each node's subgraph, or None if subgraphs are not disjoint.
        """
        numbers, firsts = self._table.add(keys if groups is None else combine(keys, groups))
        self._owners = np.concatenate([self._owners, owners.take(firsts)], dtype=np.int32)
        if groups is None or self._groups is None:
            self._keys = self._table.keys
        else:
            self._keys = np.concatenate([self._keys, keys.take(firsts)])
            self._groups = np.concatenate([self._groups, groups.take(firsts)])
        return numbers

    def find(self, keys: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """Return the number of each node with these `keys` and `groups`, or -1 for one that was not added."""
        return self._table.find(keys if groups is None else combine(keys, groups))

    def refs(self, rows: slice) -> NodeRefs:
        """Return the keys and owners of the nodes numbered `rows`."""
        return NodeRefs(self._keys[rows], self._owners[rows])

    def groups(self, rows: slice) -> np.ndarray | None:
        """Return the subgraphs of the nodes numbered `rows`, or None if subgraphs are not disjoint."""
        return None if self._groups is None else self._groups[rows]

    def finish(self, times: np.ndarray | None, layered: bool) -> SampledNodes:
        """Return the nodes, without columns.

        Args:
            times: Each disjoint subgraph's seed time, if there are any.
            layered: As for `SubgraphBuilder.finish`. Otherwise every layer reads all nodes.
        """
        lost = np.zeros(len(self), bool)
        for numbers in self.lost:
            lost[numbers] = True
        within = self.ends[1:] if layered else [self.ends[1]] + [len(self)] * (len(self.ends) - 2)
        times = None if times is None else times[self._groups]
        counts = tuple(map(operator.sub, self.ends[1:], self.ends))
        return SampledNodes(self._keys, self._owners, tuple(within), lost, {}, self._groups, times, counts)


class SubgraphBuilder:
    """A batch while it grows hop by hop. Its frontier is the nodes that the last hop added, at first the seeds.

    Args:
        graph: Where neighbours come from.
        seeds: The seed nodes by type. The first type becomes the batch's `seed_type`.
        disjoint: Whether each seed, or group of seeds, gets a subgraph of its own.
        independent: See `SamplerOptions`.

    Attributes:
        nodes: The nodes so far, by type.
    """

    def __init__(
        self, graph: NeighborSource, seeds: Mapping[str, Seeds], disjoint: bool = False, independent: bool = True
    ) -> None:
        partition = graph.partition
        if not seeds or not seeds.keys() <= partition.nodes.keys():
            raise InputError(f"Give seeds of the graph's types of node: {', '.join(partition.nodes)}.")
        self._graph = graph
        self._short = False
        self._independent = independent
        self._groups = groups = DisjointGroups.of(seeds) if disjoint else None
        self.nodes = {node_type: NodeSetBuilder(disjoint) for node_type in partition.nodes}
        self._places = {
            name: self.nodes[name].add(of_type.keys, of_type.owners, groups.of_seeds[name] if groups else None)
            for name, of_type in seeds.items()
        }
        self._hops: dict[EdgeType, list[Hop]] = {name: [] for name in partition.edges}
        self._end_hop()

    def _end_hop(self) -> None:
        for nodes in self.nodes.values():
            nodes.ends.append(len(nodes))
        self._frontier = {name: slice(*nodes.ends[-2:]) for name, nodes in self.nodes.items()}

    def sample_neighbors(self, draws: Mapping[EdgeType, DrawOptions], whole: bool = False) -> dict[EdgeType, Neighbors]:
        """Sample the frontier's incoming edges from their owners, without adding them to the batch.

        Args:
            draws: How to draw each edge type.
            whole: Whether to sample for all nodes in place of the frontier, and only from sources in the batch.
        """
        rows = dict.fromkeys(self.nodes, slice(0, None)) if whole else self._frontier
        targets = {name: self.nodes[name].refs(at) for name, at in rows.items()}
        streams = times = None
        if self._groups is not None:
            groups = {name: self.nodes[name].groups(at) for name, at in rows.items()}
            if self._independent:
                streams = {name: self._groups.streams[at] for name, at in groups.items()}
            if self._groups.times is not None:
                times = {name: self._groups.times[at] for name, at in groups.items()}
        among = {name: KeyTable(refs.keys).keys for name, refs in targets.items()} if whole else None
        found, lost = self._graph.neighbors(targets, draws, DrawContext(streams, times, among))
        for name, places in lost.items():
            self.nodes[name].lost.append(rows[name].start + places)
        self._short |= any(neighbors.short for neighbors in found.values())
        return found

    def _groups_of(self, edge_type: EdgeType, rows: slice, found: Neighbors) -> np.ndarray | None:
        """Return the subgraph of each edge in `found`, whose targets are the nodes numbered `rows`."""
        groups = self.nodes[edge_type.target].groups(rows)
        return None if groups is None else np.repeat(groups, found.counts)

    def extend(self, found: Mapping[EdgeType, Neighbors]) -> None:
        """Take a hop: add `found`, which has edges of every type into the frontier, and their sources."""
        for edge_type, neighbors in found.items():
            groups = self._groups_of(edge_type, self._frontier[edge_type.target], neighbors)
            sources = self.nodes[edge_type.source].add(neighbors.keys, neighbors.owners, groups)
            self._hops[edge_type].append(_hop(neighbors, sources))
        self._end_hop()

    def include(self, nodes: Mapping[str, NodeRefs]) -> None:
        """Take a hop that adds `nodes`, given by type, and no edges."""
        for name, refs in nodes.items():
            self.nodes[name].add(*refs, None)
        self._end_hop()

    def induce(self, draws: Mapping[EdgeType, DrawOptions]) -> None:
        """Replace the edges that the hops took by all edges among the nodes. `draws` come from `all_edges`."""
        for edge_type, neighbors in self.sample_neighbors(draws, whole=True).items():
            groups = self._groups_of(edge_type, slice(None), neighbors)
            sources = self.nodes[edge_type.source].find(neighbors.keys, groups)
            self._hops[edge_type] = [_hop(neighbors.keeping(sources >= 0), sources[sources >= 0])]

    def finish(self, fanout: tuple[int, ...], layered: bool = True) -> MiniBatch:
        """Return the batch, without node columns.

        Args:
            fanout: The batch's `fanout`.
            layered: Whether edges lead only from a hop's nodes to the hop before, or to later ones.
        """
        times = self._groups.times if self._groups else None
        nodes = {name: builder.finish(times, layered) for name, builder in self.nodes.items()}
        edges = {name: SampledEdges.of_hops(hops, layered) for name, hops in self._hops.items()}
        seed_type = next(iter(self._places))
        seeds = self._graph.partition.nodes[seed_type].book.find(nodes[seed_type].keys[: nodes[seed_type].within[0]])
        return MiniBatch(seed_type, seeds, fanout, nodes, edges, self._places, self._short)


def _hop(found: Neighbors, sources: np.ndarray) -> Hop:
    """The edges in `found`, whose sources have the numbers `sources` in the batch."""
    return Hop(found.counts, sources, found.columns, found.ids, found.degrees)


def _to_bidirectional(batch: MiniBatch) -> MiniBatch:
    """Add the reverse of every edge whose ends are not yet joined that way. It has the edge's id and columns.

    Reverses go to the reverse type, or else to the edges' own.
    """
    edges = {}
    for name, own in batch.edges.items():
        other = batch.edges.get(name.reverse(), own)
        width = len(batch.nodes[name.source].keys)
        own_targets, other_targets = segment_ids(own.indptr), segment_ids(other.indptr)
        new = ~np.isin(other.sources * width + other_targets, own_targets * width + own.sources)
        targets = np.concatenate([own_targets, other.sources[new]])
        order = np.argsort(targets, kind="stable")
        counts = np.bincount(targets, minlength=len(batch.nodes[name.target].keys))
        columns = {key: np.concatenate([column, other.columns[key][new]])[order] for key, column in own.columns.items()}
        ids = None if own.ids is None or other.ids is None else np.concatenate([own.ids, other.ids[new]])[order]
        degrees = counts.copy()
        if own.degrees is not None:
            degrees[: len(own.degrees)] = np.maximum(own.degrees, counts[: len(own.degrees)])
        sources = np.concatenate([own.sources, other_targets[new]])[order]
        edges[name] = SampledEdges(offsets(counts), sources, columns, ids, degrees)
    return replace(batch, edges=edges)


def sample_from(
    graph: NeighborSource, seeds: Mapping[str, Seeds], options: SamplerOptions, *, seed: int = 0, step: object = 0
) -> MiniBatch:
    """Sample the subgraph around `seeds`, without node columns. It does not depend on who owns which node.

    Args:
        graph: Where neighbours come from.
        seeds: The seed nodes by type. Seeds with times get disjoint subgraphs, which hold no edge, and no other node,
            that is later than their seed.
        options: How to sample.
        seed: The run's random seed.
        step: What tells this batch's draws from those of others, such as `(epoch, step)`.
    """
    schema = graph.partition.schema
    timed = any(of_type.times is not None for of_type in seeds.values())
    options.check(schema, timed)
    fanouts = options.fanouts(schema)
    disjoint = options.disjoint or timed
    # An induced subgraph discards the hops' edges, so their columns and ids are not fetched.
    hop_options = replace(options, edge_columns=(), edge_ids=False) if options.subgraph == "induced" else options
    # The hop that first reaches a node depends on the other seeds, so shared draws use one stream at every hop.
    streams = range(options.hops) if options.independent else [0] * options.hops
    hops = [
        {
            name: hop_options.draw(schema, name, fanout[hop], stream("sample", seed, step, streams[hop], name, 0))
            for name, fanout in fanouts.items()
        }
        for hop in range(options.hops)
    ]
    largest = tuple(-1 if -1 in counts else int(max(counts)) for counts in zip(*fanouts.values(), strict=True))
    has_shortcut = isinstance(graph, DistGraph) and graph.is_alone and options.subgraph == "directional"
    if has_shortcut and not disjoint and (batch := sample_locally(graph.partition, seeds, hops, largest)):
        return batch
    builder = SubgraphBuilder(graph, seeds, disjoint, options.independent)
    for draws in hops:
        builder.extend(builder.sample_neighbors(draws))
    if options.subgraph == "induced":
        builder.induce(all_edges(schema, options.edge_columns, options.edge_ids))
    batch = builder.finish(largest, layered=options.subgraph == "directional")
    return _to_bidirectional(batch) if options.subgraph == "bidirectional" else batch


def sample(
    graph: NeighborSource,
    seed_type: str,
    seeds: np.ndarray,
    fanout: Sequence[int] | Mapping[EdgeType | str, Sequence[int]],
    *,
    with_replacement: bool = False,
    seed: int = 0,
    step: object = 0,
) -> MiniBatch:
    """Sample a directional subgraph around nodes given by local id. This is a shorthand for `sample_from`.

    Args:
        graph: Where neighbours come from.
        seed_type: The seeds' node type.
        seeds: Distinct local ids.
        fanout: As in `SamplerOptions`.
        with_replacement: Whether to draw with replacement.
        seed: The run's random seed.
        step: What tells this batch's draws from those of others.
    """
    book = graph.partition.nodes[seed_type].book
    by_type = {seed_type: Seeds(book.keys[seeds], book.owners[seeds])}
    return sample_from(graph, by_type, SamplerOptions(fanout, with_replacement), seed=seed, step=step)


def fetch_columns(dist_graph: DistGraph, batch: MiniBatch) -> MiniBatch:
    """Return the batch with its nodes' rows, and with the nodes of skipped owners marked as lost.

    Args:
        dist_graph: Reads the rows from the partition, the cache or their owners, and decides which columns.
        batch: A sampled batch. A node that is in several of its disjoint subgraphs is fetched once.
    """
    wanted = {node_type: nodes.refs() for node_type, nodes in batch.nodes.items()}
    copies = {}
    for node_type, nodes in batch.nodes.items():
        if nodes.batch is not None:
            copies[node_type], firsts = KeyTable().add(nodes.keys)
            wanted[node_type] = nodes.refs(firsts)
    rows, skipped = dist_graph.rows(wanted)
    filled = {}
    for node_type, nodes in batch.nodes.items():
        lost = np.zeros(len(wanted[node_type].keys), bool)
        lost[skipped.get(node_type, [])] = True
        columns = rows[node_type]
        if node_type in copies:
            columns = {name: take(column, copies[node_type]) for name, column in columns.items()}
            lost = lost[copies[node_type]]
        filled[node_type] = replace(nodes, columns=columns, lost=nodes.lost | lost)
    return replace(batch, nodes=filled)


class BatchNeighborSource:
    """A `NeighborSource` that reads a sampled batch, so that batches for some of its seeds need no RPC.

    It returns every edge that the batch has, whatever the draw.

    Args:
        partition: This client's partition.
        batch: A directional batch that is not disjoint.
    """

    def __init__(self, partition: Partition, batch: MiniBatch) -> None:
        self.partition = partition
        self._batch = batch
        self._tables = {node_type: KeyTable(nodes.keys) for node_type, nodes in batch.nodes.items()}

    def neighbors(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, DrawOptions], context: DrawContext = PLAIN
    ) -> tuple[dict[EdgeType, Neighbors], Places]:
        """Return the batch's edges into `nodes`, and the places of the nodes whose edges were lost.

        The edges are drawn already, so `draws` and `context` make no difference.
        """
        rows = {node_type: self._tables[node_type].find(refs.keys) for node_type, refs in nodes.items()}
        found = {}
        for edge_type, edges in self._batch.edges.items():
            indptr, positions = segment_positions(edges.indptr, rows[edge_type.target])
            part = edges.taking(indptr, positions)
            keys, owners = self._batch.nodes[edge_type.source].refs(part.sources)
            degrees = None if edges.degrees is None else edges.degrees[rows[edge_type.target]]
            found[edge_type] = Neighbors(np.diff(indptr), keys, owners, degrees, part.ids, part.columns)
        return found, {name: np.flatnonzero(self._batch.nodes[name].lost[at]) for name, at in rows.items()}
