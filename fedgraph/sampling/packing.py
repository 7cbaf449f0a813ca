"""Batches of small graphs that all have one shape.

Graphs are bin-packed into packs that fit a `Budget`. A `Packing` says which graphs go together, and `Packs` lays a
fixed number of packs out as padded arrays.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from fedgraph.graph.small import SmallGraphs
from fedgraph.kernels import packing
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.runtime import frozen
from fedgraph.kernels.segments import offsets, segment_ids, segment_positions

Strategy = Literal["best_fit", "streaming", "pad_to_max"]


class Budget(NamedTuple):
    """The capacity of one pack.

    Attributes:
        nodes: The largest number of nodes.
        edges: The largest number of edges.
        graphs: The largest number of graphs.
    """

    nodes: int
    edges: int
    graphs: int


@dataclass(frozen=True, eq=False)
class Packing:
    """An assignment of small graphs to packs: pack i holds the graphs `members[starts[i]:starts[i + 1]]`.

    Attributes:
        starts: [packs + 1] offsets.
        members: Indices into the set of graphs.
    """

    starts: np.ndarray
    members: np.ndarray

    @classmethod
    def of(cls, sizes: np.ndarray, members: np.ndarray, budget: Budget, strategy: Strategy) -> Self:
        """Pack some of a set's graphs.

        Args:
            sizes: [graphs, 2] the numbers of nodes and edges of all graphs in the set.
            members: The graphs to pack, in the order in which they stream in.
            budget: The capacity of a pack.
            strategy: `best_fit` puts the largest graphs first, each in the pack that it fits best. `streaming` keeps
                the order, and opens a new pack when a graph does not fit. `pad_to_max` gives each graph a pack.
        """
        if strategy == "pad_to_max":
            return cls(np.arange(len(members) + 1), members)
        if strategy == "best_fit":
            members = members[np.lexsort(-sizes[members].T[::-1])]
        fit = packing.best_fit if strategy == "best_fit" else packing.next_fit
        nodes = min(budget.nodes, int(sizes[members, 0].sum()))
        packs = fit(frozen(sizes[members], np.int64), nodes, budget.edges, budget.graphs)
        return cls(offsets(np.bincount(packs)), members[np.argsort(packs, kind="stable")])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def loads(self, sizes: np.ndarray) -> np.ndarray:
        """Return [packs, 3]: the nodes, edges and graphs in each pack. `sizes` is as for `of`."""
        counts = np.column_stack([sizes[self.members], np.ones(len(self.members), np.int64)])
        return np.add.reduceat(counts, self.starts[:-1]) if len(self) else counts

    def take(self, packs: np.ndarray) -> Self:
        """Return the packs with the indices `packs`."""
        starts, positions = segment_positions(self.starts, packs)
        return type(self)(starts, self.members[positions])

    def epoch(self, sizes: np.ndarray, keys: np.ndarray, packs: int, seed: np.uint64) -> list[Self]:
        """Return one epoch's random batches, as many as `batches` gives. Graphs of equal size also swap packs.

        Best fit puts graphs of like size together, and size often goes with the label. So the packs are ranked by
        their number of graphs, and every batch draws one from each part of that ranking.

        Args:
            sizes: As for `of`.
            keys: [graphs] the keys of all graphs in the set.
            packs: The largest number of packs in a batch.
            seed: The epoch's random seed.
        """
        counts = sizes[self.members].T
        members = np.empty_like(self.members)
        members[np.lexsort(counts)] = self.members[np.lexsort((combine(keys[self.members], seed), *counts))]
        generator = np.random.default_rng(seed)
        batches = -(-len(self) // packs)
        ranked = np.lexsort((generator.random(len(self)), np.diff(self.starts)))
        dealt = ranked[np.lexsort((generator.random(len(self)), np.arange(len(self)) // batches))]
        return [type(self)(self.starts, members).take(dealt[i::batches]) for i in generator.permutation(batches)]

    def batches(self, packs: int) -> list[Self]:
        """Split the packs in order into the fewest batches of at most `packs`. The last ones share the shortfall."""
        return [self.take(part) for part in np.array_split(np.arange(len(self)), max(1, -(-len(self) // packs)))]


@dataclass(frozen=True, eq=False)
class Packs:
    """One padded batch of small graphs. Only the budget and the number of packs decide the arrays' lengths.

    A pack's nodes take the first of its own `budget.nodes` slots. Edges and graphs take the first of the whole
    batch's slots. Every index is 0 in a padding slot, so only the masks tell padding apart.

    Attributes:
        budget: The capacity of each pack.
        node_rows: [node slots] indices into the nodes of the set of graphs.
        node_mask: [node slots] which slots hold a node.
        node_graphs: [node slots] the slot of each node's graph.
        edge_rows: [edge slots] indices into the edges of the set.
        edge_mask: [edge slots] which slots hold an edge.
        sources: [edge slots] the slot of each edge's source.
        targets: [edge slots] the slot of each edge's target.
        graph_rows: [graph slots] indices into the graphs of the set.
        graph_mask: [graph slots] which slots hold a graph.
    """

    budget: Budget
    node_rows: np.ndarray
    node_mask: np.ndarray
    node_graphs: np.ndarray
    edge_rows: np.ndarray
    edge_mask: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    graph_rows: np.ndarray
    graph_mask: np.ndarray

    @classmethod
    def of(cls, graphs: SmallGraphs, chosen: Packing, budget: Budget, packs: int) -> Self:
        """Lay out one batch.

        Args:
            graphs: The set of graphs.
            chosen: The batch's packs.
            budget: The capacity of each pack.
            packs: The number of packs to pad to.
        """
        graph_packs = segment_ids(chosen.starts)
        node_starts, node_rows = segment_positions(graphs.node_starts, chosen.members)
        edge_starts, edge_rows = segment_positions(graphs.edge_starts, chosen.members)
        first_slots = graph_packs * budget.nodes + node_starts[:-1] - node_starts[chosen.starts[graph_packs]]
        shifts = first_slots - graphs.node_starts[chosen.members]  # from a node's row in the set to its slot
        node_graphs = segment_ids(node_starts)
        edge_shifts = shifts[segment_ids(edge_starts)]

        def padded(size: int, at: np.ndarray | slice, *columns: np.ndarray) -> list[np.ndarray]:
            """Scatter `columns` to the slots `at`. Return the first, the mask and the others, as the fields go."""
            mask = np.zeros(packs * size, bool)
            mask[at] = True
            out = np.zeros((len(columns), packs * size), np.int64)
            for row, column in zip(out, columns, strict=True):
                row[at] = column
            return [out[0], mask, *out[1:]]

        ends = (graphs.sources[edge_rows] + edge_shifts, graphs.targets[edge_rows] + edge_shifts)
        return cls(
            budget,
            *padded(budget.nodes, node_rows + shifts[node_graphs], node_rows, node_graphs),
            *padded(budget.edges, slice(len(edge_rows)), edge_rows, *ends),
            *padded(budget.graphs, slice(len(chosen.members)), chosen.members),
        )

    @classmethod
    def unpadded(cls, graphs: SmallGraphs) -> Self:
        """Lay out all of `graphs` in one pack that is just large enough."""
        budget = Budget(int(graphs.node_starts[-1]), int(graphs.edge_starts[-1]), len(graphs))
        return cls.of(graphs, Packing(np.array([0, len(graphs)]), np.arange(len(graphs))), budget, 1)

    @property
    def members(self) -> np.ndarray:
        """The batch's graphs, as indices into the set."""
        return self.graph_rows[self.graph_mask]
