"""The part of a graph that carries messages in a run."""

import numpy as np

from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import SPLIT, SPLITS, TIME, EdgeType
from fedgraph.kernels.hashing import combine, stream
from fedgraph.kernels.segments import segment_ids
from fedgraph.settings import Natural, NonNegative, Settings


class EdgeSplit(Settings):
    """The split of `edge_type` and its reverse: their own column, or else `shares` drawn from the two ends' keys.

    Both directions of an edge, and all its repeats, fall in one part, so its two owners agree without a word.
    """

    edge_type: EdgeType
    shares: tuple[NonNegative, NonNegative, NonNegative]
    seed: Natural

    def types(self, partition: Partition) -> list[EdgeType]:
        return [name for name in (self.edge_type, self.edge_type.reverse()) if name in partition.edges]

    def flags(self, partition: Partition, edge_type: EdgeType) -> np.ndarray:
        """For the edges into own nodes."""
        edges, count = partition.edges[edge_type], partition.own_edges(edge_type)
        if SPLIT in edges.columns:
            return np.asarray(edges.columns[SPLIT])
        sources = partition.nodes[edge_type.source].book.keys[edges.sources[:count]]
        targets = partition.nodes[edge_type.target].book.keys[segment_ids(edges.indptr)[:count]]
        pairs = combine(np.minimum(sources, targets), np.maximum(sources, targets))
        uniform = combine(pairs, stream("edge split", self.seed)).view(np.uint64) / 2.0**64
        return np.array([*SPLITS.values(), 0], np.uint8)[np.searchsorted(np.cumsum(self.shares), uniform, side="right")]


class View(Settings):
    """Edges that `hidden` holds out are left out, and so are timed edges outside `window`, whose ends count.

    Every peer call names its view, so an owner applies it without knowing the run.
    """

    hidden: EdgeSplit | None = None
    window: tuple[float | None, float | None] = (None, None)

    def in_window(self, partition: Partition, edge_type: EdgeType) -> np.ndarray:
        """Marks for the edges into own nodes."""
        if self.window == (None, None) or (times := partition.edges[edge_type].columns.get(TIME)) is None:
            return np.ones(partition.own_edges(edge_type), bool)
        first, last = self.window
        times = np.asarray(times)
        return (times >= (-np.inf if first is None else first)) & (times <= (np.inf if last is None else last))

    def of(self, partition: Partition) -> Partition:
        if self == WHOLE:
            return partition
        marks = {name: self.in_window(partition, name) for name in partition.edges}
        if self.hidden is not None:
            for name in self.hidden.types(partition):
                marks[name] &= self.hidden.flags(partition, name) & (SPLITS["val"] | SPLITS["test"]) == 0
        return partition.keeping(marks)


WHOLE = View()
