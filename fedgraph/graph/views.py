"""Views: the subset of a graph's edges that carries messages in a run, without held-out or out-of-window edges."""

import numpy as np

from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import SPLIT, SPLITS, TIME, EdgeType
from fedgraph.kernels.hashing import combine, stream
from fedgraph.kernels.segments import segment_ids
from fedgraph.settings import Natural, NonNegative, Settings


class EdgeSplit(Settings):
    """The division of one edge type and its reverse into training, validation and test edges.

    The edges' own `SPLIT` column decides, if they have one. Otherwise the split is drawn from the keys of an edge's
    two ends. Both directions of an edge, and all its repeats, then fall in one split, so its two owners agree without
    communicating.

    Attributes:
        edge_type: The type to split.
        shares: The shares of training, validation and test edges. Any remainder is in no split.
        seed: The seed of the draw.
    """

    edge_type: EdgeType
    shares: tuple[NonNegative, NonNegative, NonNegative]
    seed: Natural

    def types(self, partition: Partition) -> list[EdgeType]:
        """Return those of `edge_type` and its reverse that `partition` has."""
        return [name for name in (self.edge_type, self.edge_type.reverse()) if name in partition.edges]

    def flags(self, partition: Partition, edge_type: EdgeType) -> np.ndarray:
        """Return the `SPLITS` flags of each edge of `edge_type` into the own nodes of `partition`."""
        edges = partition.edges[edge_type]
        if SPLIT in edges.columns:
            return np.asarray(edges.columns[SPLIT])
        count = partition.own_edges(edge_type)
        sources = partition.nodes[edge_type.source].book.keys[edges.sources[:count]]
        targets = partition.nodes[edge_type.target].book.keys[segment_ids(edges.indptr)[:count]]
        pairs = combine(np.minimum(sources, targets), np.maximum(sources, targets))
        uniform = combine(pairs, stream("edge split", self.seed)).view(np.uint64) / 2.0**64
        return np.array([*SPLITS.values(), 0], np.uint8)[np.searchsorted(np.cumsum(self.shares), uniform, side="right")]


class View(Settings):
    """A filter on the edges that carry messages.

    Every RPC to a peer names its view, so an owner can apply it without knowing the run.

    Attributes:
        hidden: A split whose validation and test edges are left out.
        window: The first and last time, inclusive, with None for no limit. Timed edges outside it are left out.
    """

    hidden: EdgeSplit | None = None
    window: tuple[float | None, float | None] = (None, None)

    def in_window(self, partition: Partition, edge_type: EdgeType) -> np.ndarray:
        """Return a mask over the edges of `edge_type` into the own nodes of `partition`: those within `window`."""
        if self.window == (None, None) or (times := partition.edges[edge_type].columns.get(TIME)) is None:
            return np.ones(partition.own_edges(edge_type), bool)
        first, last = self.window
        times = np.asarray(times)
        return (times >= (-np.inf if first is None else first)) & (times <= (np.inf if last is None else last))

    def of(self, partition: Partition) -> Partition:
        """Return `partition` with only the edges of this view."""
        if self == WHOLE:
            return partition
        marks = {name: self.in_window(partition, name) for name in partition.edges}
        if self.hidden is not None:
            for name in self.hidden.types(partition):
                marks[name] &= self.hidden.flags(partition, name) & (SPLITS["val"] | SPLITS["test"]) == 0
        return partition.keeping(marks)


WHOLE = View()
