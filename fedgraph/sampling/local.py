"""A shortcut of the neighbour sampler for a client that has nobody to ask, as in a pooled run or `exchange=none`.

It gives the same batch as `SubgraphBuilder` in `neighbor.py`. That one tells nodes apart by a hash table of their keys,
since a peer may name any node. Here every node has a local id, so a plain array does, in half the time.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fedgraph.exchange.services.neighbors import Draws
from fedgraph.graph.columns import dense, take
from fedgraph.graph.neighbors import DrawOptions, EdgeOrder
from fedgraph.graph.partition import EdgePart, Partition, PartitionBook
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.draws import relabel
from fedgraph.kernels.runtime import frozen
from fedgraph.kernels.segments import pick
from fedgraph.sampling.base import Hop, MiniBatch, SampledEdges, SampledNodes, Seeds

# Each batch clears an array with an entry for each node. With more nodes, that would slow small batches down.
_MOST_NODES = 2**22


class _NodeSet:
    """The distinct nodes of one type that a batch has reached, numbered in order of first appearance.

    Attributes:
        ends: 0, then the number of nodes after the seeds and after each hop.
    """

    def __init__(self, book: PartitionBook) -> None:
        self._book = book
        self._numbers = np.full(len(book), -1, np.int32)
        self._ids = np.empty(len(book) + 1, np.int32)
        self._count = 0
        self.ends = [0]

    def add(self, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Add those of the local ids `ids[positions]` that are new, and return the number of each."""
        numbers = np.empty(len(positions), np.int64)
        self._count = relabel(frozen(ids), frozen(positions), self._numbers, self._ids, self._count, numbers)
        return numbers

    def end_hop(self) -> None:
        self.ends.append(self._count)

    def seeds(self) -> np.ndarray:
        """The local ids of the distinct seeds."""
        return self._ids[: self.ends[1]].astype(np.int64)

    def frontier(self) -> tuple[np.ndarray, np.ndarray]:
        """The local ids and the keys of the nodes that the last hop added."""
        ids = self._ids[self.ends[-2] : self.ends[-1]]
        return ids, pick(self._book.keys, ids)

    def finish(self) -> SampledNodes:
        ids = self._ids[: self._count]
        keys = pick(self._book.keys, ids)
        owners = pick(self._book.owners, ids).astype(np.int32, copy=False)
        counts = tuple(np.diff(self.ends).tolist())
        return SampledNodes(keys, owners, tuple(self.ends[1:]), np.zeros(len(ids), bool), counts=counts)


def sample_locally(
    partition: Partition, seeds: Mapping[str, Seeds], hops: Sequence[Draws], fanout: tuple[int, ...]
) -> MiniBatch | None:
    """Sample a directional subgraph that is not disjoint, or return None if this shortcut does not apply.

    Args:
        partition: That of a `DistGraph` that `is_alone`.
        seeds: The seed nodes by type, without times.
        hops: For each hop, how to draw each edge type.
        fanout: The batch's `fanout`.
    """
    if sum(len(part.book) for part in partition.nodes.values()) > _MOST_NODES:
        return None
    if any(draw.last or draw.weight for draws in hops for draw in draws.values()):
        return None
    if not seeds or not seeds.keys() <= partition.nodes.keys():
        return None
    seed_ids = {name: partition.nodes[name].book.find(of_type.keys) for name, of_type in seeds.items()}
    if any((ids < 0).any() for ids in seed_ids.values()):
        return None

    nodes = {name: _NodeSet(part.book) for name, part in partition.nodes.items()}
    places = {name: nodes[name].add(ids.astype(np.int32), np.arange(len(ids))) for name, ids in seed_ids.items()}
    drawn: dict[EdgeType, list[Hop]] = {name: [] for name in partition.edges}
    for draws in hops:
        for of_type in nodes.values():
            of_type.end_hop()
        for name, draw in draws.items():
            drawn[name].append(_take_hop(partition.edges[name], draw, nodes[name.target], nodes[name.source]))
    for of_type in nodes.values():
        of_type.end_hop()
    sampled = {name: of_type.finish() for name, of_type in nodes.items()}
    edges = {name: SampledEdges.of_hops(of_type) for name, of_type in drawn.items()}
    seed_type = next(iter(seeds))
    return MiniBatch(seed_type, nodes[seed_type].seeds(), fanout, sampled, edges, places)


def _take_hop(edges: EdgePart, draw: DrawOptions, targets: _NodeSet, sources: _NodeSet) -> Hop:
    """Draw edges into the frontier of `targets`, and add their sources to `sources`."""
    ids, keys = targets.frontier()
    order = EdgeOrder(edges.indptr)
    choice = order.choice(ids, None, draw)
    chosen = order.draw(choice, keys, draw)
    return Hop(
        counts=choice.counts,
        sources=sources.add(edges.sources, chosen),
        columns={name: dense(take(edges.columns[name], chosen)) for name in draw.columns},
        ids=edges.rows[chosen].astype(np.int64) if draw.ids else None,
        degrees=choice.degrees,
    )
