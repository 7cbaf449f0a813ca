"""The one batch type."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fedgraph.exchange.calls import NodeRefs
from fedgraph.graph.columns import Column
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.segments import filter_offsets, offsets


@dataclass(frozen=True, eq=False)
class SampledNodes:
    """Seed nodes come first, then each hop's new nodes in order of first appearance. `counts` has those numbers.

    The last h layers read only the first `within[h]` nodes: in a directional subgraph, those at most h hops from a
    seed. `lost` marks those whose owner was skipped. In disjoint subgraphs a node appears once in each that reaches
    it; `batch` numbers them, and `times` are their seeds'.
    """

    keys: np.ndarray
    owners: np.ndarray
    within: tuple[int, ...]
    lost: np.ndarray
    columns: dict[str, Column] = field(default_factory=dict)
    batch: np.ndarray | None = None
    times: np.ndarray | None = None
    counts: tuple[int, ...] = ()

    def refs(self, rows: np.ndarray | slice = slice(None)) -> NodeRefs:
        return NodeRefs(self.keys[rows], self.owners[rows])


@dataclass(frozen=True, eq=False)
class SampledEdges:
    """CSC over the nodes that have edges: node v's sources are `sources[indptr[v]:indptr[v + 1]]`.

    `columns` (dense), `ids` (positions in the input) and `scales` have a row for each edge. A layer multiplies the
    weight that it would give a message by its scale. `degrees` has how many edges each target could have drawn
    from, and `counts` how many edges each hop added, if the subgraph is directional.
    """

    indptr: np.ndarray
    sources: np.ndarray
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    ids: np.ndarray | None = None
    degrees: np.ndarray | None = None
    scales: np.ndarray | None = None
    counts: tuple[int, ...] = ()

    def taking(self, indptr: np.ndarray, edges: np.ndarray | slice, targets: slice = slice(None)) -> "SampledEdges":
        ids, scales = (None if array is None else array[edges] for array in (self.ids, self.scales))
        columns = {name: column[edges] for name, column in self.columns.items()}
        degrees = None if self.degrees is None else self.degrees[targets]
        return SampledEdges(indptr, self.sources[edges], columns, ids, degrees, scales)

    def into(self, start: int, end: int) -> "SampledEdges":
        """The edges into the targets from `start` to before `end`. Sources keep their numbers."""
        indptr = self.indptr[start : end + 1]
        return self.taking(indptr - indptr[0] if start else indptr, slice(indptr[0], indptr[-1]), slice(start, end))

    def without(self, lost: np.ndarray) -> "SampledEdges":
        keep = ~lost[self.sources]
        hops = offsets(np.array(self.counts, np.int64)).clip(max=len(keep))
        counts = tuple(np.diff(filter_offsets(hops, keep)).tolist())
        return replace(self.taking(filter_offsets(self.indptr, keep), keep), counts=counts)


@dataclass(frozen=True, eq=False)
class MiniBatch:
    """`seeds` are the local ids of the first nodes of `seed_type`, or -1 for those that this client does not know.

    `fanout` is the most that any edge type took at each hop. `places` has each given seed's position among the
    nodes of its type. `short` says that edges may be missing because a skipped owner's node times were needed.
    """

    seed_type: str
    seeds: np.ndarray
    fanout: tuple[int, ...]
    nodes: dict[str, SampledNodes]
    edges: dict[EdgeType, SampledEdges]
    places: dict[str, np.ndarray] = field(default_factory=dict)
    short: bool = False

    @property
    def complete(self) -> bool:
        return not self.short and not any(nodes.lost.any() for nodes in self.nodes.values())

    def without_lost(self) -> Self:
        """The batch with no message from a lost node."""
        if self.complete:
            return self
        return replace(
            self,
            edges={name: edges.without(self.nodes[name.source].lost) for name, edges in self.edges.items()},
        )
