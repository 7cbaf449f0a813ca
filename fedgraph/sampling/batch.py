"""The one batch type."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fedgraph.exchange.calls import NodeRefs
from fedgraph.graph.columns import Column
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.segments import filter_offsets


@dataclass(frozen=True, eq=False)
class SampledNodes:
    """Seed nodes come first, then each hop's new nodes in order of first appearance.

    The first `within[h]` nodes are at most h hops from a seed. `lost` marks those whose owner was skipped.
    """

    keys: np.ndarray
    owners: np.ndarray
    within: tuple[int, ...]
    lost: np.ndarray
    columns: dict[str, Column] = field(default_factory=dict)

    def refs(self, rows: np.ndarray | slice = slice(None)) -> NodeRefs:
        return NodeRefs(self.keys[rows], self.owners[rows])


@dataclass(frozen=True, eq=False)
class SampledEdges:
    """CSC over the nodes before the last hop: node v's sources are `sources[indptr[v]:indptr[v + 1]]`."""

    indptr: np.ndarray
    sources: np.ndarray

    def without(self, lost: np.ndarray) -> "SampledEdges":
        keep = ~lost[self.sources]
        return SampledEdges(filter_offsets(self.indptr, keep), self.sources[keep])


@dataclass(frozen=True, eq=False)
class MiniBatch:
    """`seeds` are local ids of own nodes of `seed_type`. `fanout` is what each hop was sampled with."""

    seed_type: str
    seeds: np.ndarray
    fanout: tuple[int, ...]
    nodes: dict[str, SampledNodes]
    edges: dict[EdgeType, SampledEdges]

    @property
    def complete(self) -> bool:
        return not any(nodes.lost.any() for nodes in self.nodes.values())

    def without_lost(self) -> Self:
        """The batch with no message from a lost node."""
        if self.complete:
            return self
        return replace(
            self,
            edges={name: edges.without(self.nodes[name.source].lost) for name, edges in self.edges.items()},
        )
