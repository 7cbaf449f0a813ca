"""A batch while it grows hop by hop.

Bidirectional subgraphs.

Neighbour sampling across owners.
"""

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
from fedgraph.kernels.segments import offsets, pick, segment_ids, segment_positions
from fedgraph.sampling.base import MiniBatch, SampledEdges, SampledNodes, SamplerOptions, Seeds


class NeighborSource(Protocol):
    """Whatever can name the neighbours of nodes."""

    partition: Partition

    def neighbours(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, DrawOptions], context: DrawContext = PLAIN
    ) -> tuple[dict[EdgeType, Neighbors], Places]: ...


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Groups(NamedTuple):
    """Disjoint subgraphs, numbered from 0. Each has a stream of draws, and perhaps a time."""

    of_seeds: dict[str, np.ndarray]
    streams: np.ndarray
    times: np.ndarray | None

    @classmethod
    def of(cls, seeds: Mapping[str, Seeds]) -> Self:
        """A stream follows the keys and the time of its seeds, so a subgraph is the same in any batch."""
        keys = _joined([given.keys for given in seeds.values()])
        groups, times = (_of_all(seeds, field) for field in ("groups", "times"))
        numbers = np.arange(len(keys)) if groups is None else np.unique(groups, return_inverse=True)[1]
        streams = np.zeros(numbers.max(initial=-1) + 1, np.int64)
        np.add.at(streams, numbers, combine(keys, np.uint64(0)))
        if times is not None:
            given, times = times.astype(np.float64) + 0.0, np.empty(len(streams))
            times[numbers] = given
            if not np.array_equal(times[numbers], given, equal_nan=True):
                raise InputError("Seeds that share a subgraph must have one time.")
            streams = combine(streams, times.view(np.int64))
        parts = np.split(numbers, np.cumsum([len(given.keys) for given in seeds.values()])[:-1])
        return cls(dict(zip(seeds, parts, strict=True)), streams, times)


def _of_all(seeds: Mapping[str, Seeds], field: str) -> np.ndarray | None:
    arrays = [getattr(given, field) for given in seeds.values()]
    if all(array is None for array in arrays):
        return None
    if any(
        array is None or np.shape(array) != given.keys.shape
        for array, given in zip(arrays, seeds.values(), strict=True)
    ):
        raise InputError(f"Give {field} for all seeds or for none.")
    return np.concatenate(arrays)


class Reached:
    """The nodes of one type that a batch has reached so far. `groups` go with keys if subgraphs are disjoint."""

    def __init__(self, disjoint: bool) -> None:
        self._table, self._disjoint = KeyTable(), disjoint
        self._keys, self._owners, self._groups = np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int64)
        self._lost: list[np.ndarray] = []
        self.ends = [0]

    def __len__(self) -> int:
        return len(self._table)

    def add(self, keys: np.ndarray, owners: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        numbers, firsts = self._table.add(keys if groups is None else combine(keys, groups))
        self._keys = np.concatenate([self._keys, pick(keys, firsts)])
        self._owners = np.concatenate([self._owners, pick(owners, firsts)], dtype=np.int32)
        if groups is not None:
            self._groups = np.concatenate([self._groups, groups.take(firsts)])
        return numbers

    def find(self, keys: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        return self._table.find(keys if groups is None else combine(keys, groups))

    def refs(self, rows: slice) -> NodeRefs:
        return NodeRefs(self._keys[rows], self._owners[rows])

    def groups(self, rows: slice) -> np.ndarray | None:
        return self._groups[rows] if self._disjoint else None

    def lose(self, numbers: np.ndarray) -> None:
        self._lost.append(numbers)

    def finish(self, times: np.ndarray | None, layered: bool) -> SampledNodes:
        lost = np.zeros(len(self), bool)
        for numbers in self._lost:
            lost[numbers] = True
        within = self.ends[1:] if layered else [self.ends[1], *[len(self)] * (len(self.ends) - 2)]
        times, counts = None if times is None else times[self._groups], tuple(np.diff(self.ends).tolist())
        return SampledNodes(self._keys, self._owners, tuple(within), lost, {}, self.groups(slice(None)), times, counts)


class SubgraphBuilder:
    """The frontier is the nodes that the last hop added, at first the seeds."""

    def __init__(self, structure: NeighborSource, seeds: Mapping[str, Seeds], disjoint: bool = False) -> None:
        self.partition = partition = structure.partition
        if not seeds or not seeds.keys() <= partition.nodes.keys():
            raise InputError(f"Give seeds of the graph's types of node: {', '.join(partition.nodes)}.")
        self._structure, self._seed_type, self._short = structure, next(iter(seeds)), False
        self._groups = groups = Groups.of(seeds) if disjoint else None
        self.nodes = {node_type: Reached(disjoint) for node_type in partition.nodes}
        self._places = {
            name: self.nodes[name].add(given.keys, given.owners, groups.of_seeds[name] if groups else None)
            for name, given in seeds.items()
        }
        self._hops: dict[EdgeType, list[tuple[Neighbors, np.ndarray]]] = {name: [] for name in partition.edges}
        self._end_hop()

    def _end_hop(self) -> None:
        for nodes in self.nodes.values():
            nodes.ends.append(len(nodes))
        self._frontier = {name: slice(*nodes.ends[-2:]) for name, nodes in self.nodes.items()}

    def ask(self, draws: Mapping[EdgeType, DrawOptions], whole: bool = False) -> dict[EdgeType, Neighbors]:
        """The neighbours of the frontier. With `whole`, those of all nodes, and only sources that are in the batch."""
        rows = dict.fromkeys(self.nodes, slice(0, None)) if whole else self._frontier
        refs, context = {name: self.nodes[name].refs(at) for name, at in rows.items()}, PLAIN
        if (groups := self._groups) is not None:
            numbers = {name: self.nodes[name].groups(at) for name, at in rows.items()}
            streams, times = (
                None if of is None else {name: of[at] for name, at in numbers.items()} for of in groups[1:]
            )
            context = DrawContext(streams, times)
        if whole:
            context = context._replace(among={name: KeyTable(of.keys).keys for name, of in refs.items()})
        found, lost = self._structure.neighbours(refs, draws, context)
        for name, places in lost.items():
            self.nodes[name].lose(rows[name].start + places)
        self._short |= any(neighbours.short for neighbours in found.values())
        return found

    def _groups_of(self, edge_type: EdgeType, rows: slice, found: Neighbors) -> np.ndarray | None:
        groups = self.nodes[edge_type.target].groups(rows)
        return None if groups is None else np.repeat(groups, found.counts)

    def extend(self, found: Mapping[EdgeType, Neighbors]) -> None:
        """Take a hop, with edges of every type into the frontier."""
        for edge_type, neighbours in found.items():
            groups = self._groups_of(edge_type, self._frontier[edge_type.target], neighbours)
            sources = self.nodes[edge_type.source].add(neighbours.keys, neighbours.owners, groups)
            self._hops[edge_type].append((neighbours, sources))
        self._end_hop()

    def include(self, nodes: Mapping[str, NodeRefs]) -> None:
        """Take a hop that adds these nodes and no edges."""
        for name, refs in nodes.items():
            self.nodes[name].add(*refs, None)
        self._end_hop()

    def induce(self, draws: Mapping[EdgeType, DrawOptions]) -> None:
        """Put all edges among the nodes in place of those that the hops took."""
        for edge_type, neighbours in self.ask(draws, whole=True).items():
            groups = self._groups_of(edge_type, slice(None), neighbours)
            sources = self.nodes[edge_type.source].find(neighbours.keys, groups)
            self._hops[edge_type] = [(neighbours.keeping(sources >= 0), sources[sources >= 0])]

    def finish(self, fanout: tuple[int, ...], layered: bool = True) -> MiniBatch:
        """`layered` says that edges lead only from a hop's nodes to the hop before, or to later ones."""
        times = self._groups.times if self._groups else None
        nodes = {name: reached.finish(times, layered) for name, reached in self.nodes.items()}
        edges = {name: _edges(hops, layered) for name, hops in self._hops.items()}
        first = nodes[self._seed_type]
        seeds = self.partition.nodes[self._seed_type].book.find(first.keys[: first.within[0]])
        return MiniBatch(self._seed_type, seeds, fanout, nodes, edges, self._places, self._short)


def _edges(hops: list[tuple[Neighbors, np.ndarray]], layered: bool) -> SampledEdges:
    found = [neighbours for neighbours, _ in hops]
    if not found:
        return SampledEdges(np.zeros(1, np.int64), np.empty(0, np.int64))
    ids, degrees = (
        None if getattr(found[0], field) is None else _joined([getattr(of, field) for of in found])
        for field in ("ids", "degrees")
    )
    return SampledEdges(
        offsets(_joined([of.counts for of in found])),
        _joined([sources for _, sources in hops]),
        {name: _joined([of.columns[name] for of in found]) for name in found[0].columns},
        ids,
        degrees,
        counts=tuple(len(of.keys) for of in found) if layered else (),
    )


def mirrored(batch: MiniBatch) -> MiniBatch:
    """Add the reverse of every edge whose ends are not yet joined that way. It has the edge's id and columns.

    Reverses go to the reverse type, or else to the edges' own.
    """
    edges = {}
    for name, own in batch.edges.items():
        other = batch.edges.get(name.reverse(), own)
        width, count = len(batch.nodes[name.source].keys), len(batch.nodes[name.target].keys)
        own_targets, new_sources = segment_ids(own.indptr), segment_ids(other.indptr)
        new = ~np.isin(other.sources * width + new_sources, own_targets * width + own.sources)
        targets = np.concatenate([own_targets, other.sources[new]])
        order, counts = np.argsort(targets, kind="stable"), np.bincount(targets, minlength=count)
        columns = {key: np.concatenate([column, other.columns[key][new]])[order] for key, column in own.columns.items()}
        ids = None if own.ids is None or other.ids is None else np.concatenate([own.ids, other.ids[new]])[order]
        degrees = counts.copy()
        if own.degrees is not None:
            degrees[: len(own.degrees)] = np.maximum(own.degrees, counts[: len(own.degrees)])
        sources = np.concatenate([own.sources, new_sources[new]])[order]
        edges[name] = SampledEdges(offsets(counts), sources, columns, ids, degrees)
    return replace(batch, edges=edges)


def sample_from(
    structure: NeighborSource, seeds: Mapping[str, Seeds], options: SamplerOptions, *, seed: int = 0, step: object = 0
) -> MiniBatch:
    """The structure around `seeds`. It does not depend on who owns which node.

    Seeds with times get disjoint subgraphs, which hold no edge, and no other node, that is later than their seed.
    """
    schema = structure.partition.schema
    timed = any(given.times is not None for given in seeds.values())
    options.check(schema, timed)
    fanouts, growing = options.fanouts(schema), SubgraphBuilder(structure, seeds, options.disjoint or timed)
    induced = options.subgraph == "induced"
    finding = replace(options, edge_columns=(), edge_ids=False) if induced else options
    for hop in range(options.hops):
        draws = {
            name: finding.draw(schema, name, fanout[hop], stream("sample", seed, step, hop, name, 0))
            for name, fanout in fanouts.items()
        }
        growing.extend(growing.ask(draws))
    if induced:
        whole = replace(options, strategy="uniform", weight=None)
        growing.induce({name: whole.draw(schema, name, -1, np.uint64(0)) for name in fanouts})
    most = tuple(-1 if -1 in counts else int(max(counts)) for counts in zip(*fanouts.values(), strict=True))
    batch = growing.finish(most, layered=options.subgraph == "directional")
    return mirrored(batch) if options.subgraph == "bidirectional" else batch


def sample(
    structure: NeighborSource,
    seed_type: str,
    seeds: np.ndarray,
    fanout: Sequence[int] | Mapping[EdgeType | str, Sequence[int]],
    *,
    with_replacement: bool = False,
    seed: int = 0,
    step: object = 0,
) -> MiniBatch:
    """The same for distinct local ids."""
    book = structure.partition.nodes[seed_type].book
    given = {seed_type: Seeds(book.keys[seeds], book.owners[seeds])}
    return sample_from(structure, given, SamplerOptions(fanout, with_replacement), seed=seed, step=step)


def fetch_columns(dist_graph: DistGraph, batch: MiniBatch) -> MiniBatch:
    """A node that is in several disjoint subgraphs is asked for once."""
    wanted, copies = {}, {}
    for node_type, nodes in batch.nodes.items():
        wanted[node_type] = nodes.refs()
        if nodes.batch is not None:
            copies[node_type], firsts = KeyTable().add(nodes.keys)
            wanted[node_type] = nodes.refs(firsts)
    rows, lost = dist_graph.rows(wanted)
    filled = {}
    for node_type, nodes in batch.nodes.items():
        columns, marks = rows[node_type], np.zeros(len(wanted[node_type].keys), bool)
        marks[lost.get(node_type, [])] = True
        if (at := copies.get(node_type)) is not None:
            columns, marks = {name: take(column, at) for name, column in columns.items()}, marks[at]
        filled[node_type] = replace(nodes, columns=columns, lost=nodes.lost | marks)
    return replace(batch, nodes=filled)


class Remembered:
    """The structure of a batch, from which the batches of some of its seeds are cut without any call.

    It gives every edge that the batch has, whatever the draw. The batch is directional and not disjoint.
    """

    def __init__(self, partition: Partition, batch: MiniBatch) -> None:
        self.partition, self._batch = partition, batch
        self._tables = {node_type: KeyTable(nodes.keys) for node_type, nodes in batch.nodes.items()}

    def neighbours(
        self, nodes: Mapping[str, NodeRefs], draws: Mapping[EdgeType, DrawOptions], context: DrawContext = PLAIN
    ) -> tuple[dict[EdgeType, Neighbors], Places]:
        rows = {node_type: self._tables[node_type].find(refs.keys) for node_type, refs in nodes.items()}
        found = {}
        for edge_type, edges in self._batch.edges.items():
            indptr, positions = segment_positions(edges.indptr, rows[edge_type.target])
            part = edges.taking(indptr, positions)
            keys, owners = self._batch.nodes[edge_type.source].refs(part.sources)
            degrees = None if edges.degrees is None else edges.degrees[rows[edge_type.target]]
            found[edge_type] = Neighbors(np.diff(indptr), keys, owners, degrees, part.ids, part.columns)
        return found, {name: np.flatnonzero(self._batch.nodes[name].lost[at]) for name, at in rows.items()}
