"""A record of what one prediction read, so that its rows can be explained without asking a peer again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.rpc.client import NodeRefs, Places
from fedgraph.exchange.services.features import Rows
from fedgraph.graph.columns import take
from fedgraph.kernels.hashing import KeyTable
from fedgraph.sampling.base import MiniBatch


@dataclass
class Recording:
    """What inference notes while it is a `TaskData`'s `recording`.

    Attributes:
        batches: The subgraphs that were scored, with their columns. None keeps none.
        pairs: The `Candidates` that `PairData.score_pairs` scored, if it was called.
        dist_graph: The graph on which it scored them.
    """

    batches: list[MiniBatch] | None = field(default_factory=list)
    pairs: Any = None
    dist_graph: DistGraph | None = None


class BatchRows:
    """Serves nodes' rows as a `DistGraph` does, from a batch that has fetched them already.

    Args:
        batch: A batch with its columns, which is not disjoint.
    """

    def __init__(self, batch: MiniBatch) -> None:
        self._nodes = batch.nodes
        self._tables = {name: KeyTable(nodes.keys) for name, nodes in batch.nodes.items()}

    def rows(self, nodes: Mapping[str, NodeRefs]) -> tuple[Rows, Places]:
        """Return a row for each of the batch's `nodes`, and the places of those whose owner was skipped."""
        rows: Rows = {}
        lost: Places = {}
        for name, refs in nodes.items():
            places = self._tables[name].find(refs.keys)
            rows[name] = {key: take(column, places) for key, column in self._nodes[name].columns.items()}
            lost[name] = np.flatnonzero(self._nodes[name].lost[places])
        return rows, lost
