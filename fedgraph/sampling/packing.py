"""Small graphs in packs with fixed budgets, and packs in batches of one shape."""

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
    """What one pack has room for."""

    nodes: int
    edges: int
    graphs: int


@dataclass(frozen=True, eq=False)
class Packing:
    """Pack i holds the graphs `members[starts[i]:starts[i + 1]]`."""

    starts: np.ndarray
    members: np.ndarray

    @classmethod
    def of(cls, sizes: np.ndarray, members: np.ndarray, budget: Budget, strategy: Strategy) -> Self:
        """`sizes` is that of all graphs. `members` are those to pack, in the order in which they stream in."""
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
        """[packs, 3]: the nodes, edges and graphs in each."""
        counts = np.column_stack([sizes[self.members], np.ones(len(self.members), np.int64)])
        return np.add.reduceat(counts, self.starts[:-1]) if len(self) else counts

    def take(self, packs: np.ndarray) -> Self:
        starts, positions = segment_positions(self.starts, packs)
        return type(self)(starts, self.members[positions])

    def epoch(self, sizes: np.ndarray, keys: np.ndarray, packs: int, seed: np.uint64) -> list[Self]:
        """As many batches as `batches` gives, drawn at random. Graphs of equal size also trade places.

        Best fit puts graphs of like size together, and size often goes with the label. So the packs are ranked by
        their number of graphs, and every batch draws one from each part of that ranking.
        """
        counts, members = sizes[self.members].T, np.empty_like(self.members)
        members[np.lexsort(counts)] = self.members[np.lexsort((combine(keys[self.members], seed), *counts))]
        generator, batches = np.random.default_rng(seed), -(-len(self) // packs)
        ranked = np.lexsort((generator.random(len(self)), np.diff(self.starts)))
        dealt = ranked[np.lexsort((generator.random(len(self)), np.arange(len(self)) // batches))]
        traded = type(self)(self.starts, members)
        return [traded.take(dealt[batch::batches]) for batch in generator.permutation(batches)]

    def batches(self, packs: int) -> list[Self]:
        """As few as hold all packs with at most `packs` in each. The empty packs are spread over the last ones."""
        return [self.take(part) for part in np.array_split(np.arange(len(self)), max(1, -(-len(self) // packs)))]


@dataclass(frozen=True, eq=False)
class Packs:
    """One batch, whose arrays have a length that only the budget and the number of packs decide.

    A pack's nodes take the first of its own `budget.nodes` slots. Edges and graphs take the first of the whole
    batch's slots. `node_rows`, `edge_rows` and `graph_rows` index the set of graphs, and are 0 for padding, as are
    `sources`, `targets` and `node_graphs`, which index slots. Only the masks tell padding apart.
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
        members, packed = chosen.members, segment_ids(chosen.starts)
        node_starts, node_rows = segment_positions(graphs.node_starts, members)
        edge_starts, edge_rows = segment_positions(graphs.edge_starts, members)
        firsts = packed * budget.nodes + node_starts[:-1] - node_starts[chosen.starts[packed]]
        shifts, node_graphs = firsts - graphs.node_starts[members], segment_ids(node_starts)
        slots, edge_shifts = node_rows + shifts[node_graphs], shifts[segment_ids(edge_starts)]

        def padded(size: int, at: np.ndarray | slice, *columns: np.ndarray) -> list[np.ndarray]:
            mask, out = np.zeros(packs * size, bool), np.zeros((len(columns), packs * size), np.int64)
            mask[at] = True
            for row, column in zip(out, columns, strict=True):
                row[at] = column
            return [out[0], mask, *out[1:]]

        ends = (graphs.sources[edge_rows] + edge_shifts, graphs.targets[edge_rows] + edge_shifts)
        return cls(
            budget,
            *padded(budget.nodes, slots, node_rows, node_graphs),
            *padded(budget.edges, slice(len(edge_rows)), edge_rows, *ends),
            *padded(budget.graphs, slice(len(members)), members),
        )

    @classmethod
    def unpadded(cls, graphs: SmallGraphs) -> Self:
        """All the graphs in one pack that is just large enough."""
        budget = Budget(int(graphs.node_starts[-1]), int(graphs.edge_starts[-1]), len(graphs))
        return cls.of(graphs, Packing(np.array([0, len(graphs)]), np.arange(len(graphs))), budget, 1)

    @property
    def members(self) -> np.ndarray:
        return self.graph_rows[self.graph_mask]
