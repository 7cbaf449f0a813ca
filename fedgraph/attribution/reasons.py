"""From a model's inputs to a user's reasons: the inputs' baselines, and the sums of their attributions by name."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedgraph.attribution.masked import InputKey, MaskedSubgraph
from fedgraph.attribution.names import ColumnNames, GraphNames
from fedgraph.attribution.results import Reason
from fedgraph.data.relations import structural_inputs
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.base import MiniBatch

EMBEDDING = "(learned embedding)"


def _edges_into_seed(batch: MiniBatch) -> dict[EdgeType, int]:
    """The number of the seed's edges of each type. They are the first of that type."""
    return {name: int(edges.indptr[1]) for name, edges in batch.edges.items() if name.target == batch.seed_type}


def baselines_of(subgraph: MaskedSubgraph, columns: ColumnNames, partition: Partition) -> dict[InputKey, Tensor]:
    """Return the inputs against which a score is explained: neutral columns, and no edges.

    Some nodes keep their features, which then count with the edge that leads to them: neighbours whose features are
    made from their degrees, and outside nodes, which have none.

    Args:
        subgraph: Has the real inputs.
        columns: Knows the neutral values.
        partition: The client's partition.
    """
    batch = subgraph.batch
    baselines = {}
    for key, actual in subgraph.actual.items():
        if key.role in ("mask", "embedding"):
            baselines[key] = torch.zeros_like(actual)
        elif key.role == "x" and key.type in partition.schema.structural:
            baselines[key] = actual.clone()
            if key.type == batch.seed_type and any(_edges_into_seed(batch).values()):
                isolated = structural_inputs(np.zeros(1, np.int64), timed=actual.shape[1] == 1)
                baselines[key][0] = actual.new_tensor(isolated[0])
        else:
            baselines[key] = actual.new_tensor(columns.of(key.type, actual.shape[1]).neutral).repeat(len(actual), 1)
            if key.role == "x":
                nodes = partition.nodes[key.type]
                rows = nodes.book.find(batch.nodes[key.type].keys)
                baselines[key][torch.from_numpy((rows >= nodes.inside) & (rows < nodes.own))] = 0
    return baselines


class ReasonSums:
    """Adds up one score's attributions by column, by edge and by peer.

    All that belongs to a peer goes into one sum: its nodes' columns, and the edges that have no own end.

    Args:
        partition: The client's partition.
        columns: Names the inputs.
        graph: Names the edges.
    """

    def __init__(self, partition: Partition, columns: ColumnNames, graph: GraphNames) -> None:
        self._partition = partition
        self._columns = columns
        self._graph = graph
        self._reasons: dict[tuple[object, ...], Reason] = {}

    def reasons(self) -> list[Reason]:
        """Return the reasons that made a difference, the strongest for the prediction first."""
        found = (reason for reason in self._reasons.values() if reason.contribution)
        return sorted(found, key=lambda reason: (-reason.contribution, reason.kind, reason.name))

    def add_columns(self, names: list[str], parts: np.ndarray, place: str) -> None:
        """Add [rows, inputs] `parts` under the columns `names`. `place` says whose values they are."""
        for name, part in zip(names, parts.sum(axis=0).tolist(), strict=True):
            if part:
                reason = self._reasons.setdefault(("column", name), Reason("column", name))
                reason.contribution += part
                reason.places[place] = reason.places.get(place, 0) + part

    def add_subgraph(self, batch: MiniBatch, parts: Mapping[InputKey, np.ndarray], place: str) -> None:
        """Add the `parts` of the inputs of `batch`, which has one seed. `place` is what to call that seed."""
        masks = {key.type: part.copy() for key, part in parts.items() if key.role == "mask"}
        for key, part in parts.items():
            if key.role == "x" and key.type in self._partition.schema.structural:
                counts = _edges_into_seed(batch)  # the seed's degree is the work of its edges
                for edge_type, count in counts.items():
                    masks[edge_type][:count] += part.sum() / max(sum(counts.values()), 1)
            elif key.role in ("x", "embedding"):
                self._add_nodes(batch, key, part, place)
        for edge_type, mask in masks.items():
            self._add_edges(batch, edge_type, mask, parts.get(InputKey("edge_attr", edge_type)))

    def _add_nodes(self, batch: MiniBatch, key: InputKey, parts: np.ndarray, place: str) -> None:
        width = parts.shape[1]
        names = self._columns.of(key.type, width).names if key.role == "x" else [EMBEDDING] * width
        owners = batch.nodes[key.type].owners
        is_own = owners == self._partition.index
        is_seed = np.arange(len(owners)) < batch.nodes[key.type].within[0]
        self.add_columns(names, parts[is_own & is_seed], place)
        self.add_columns(names, parts[is_own & ~is_seed], "neighbours")
        self._add_owners(owners[~is_own], parts[~is_own].sum(axis=1))

    def _add_edges(self, batch: MiniBatch, edge_type: EdgeType, mask: np.ndarray, features: np.ndarray | None) -> None:
        listed = self._graph.edges(batch, edge_type)
        for edges, part in zip(listed, mask.tolist(), strict=True):
            for edge in edges:
                identity = ("edge", edge.name, edge.source.key, edge.target.key)
                reason = self._reasons.setdefault(identity, Reason("edge", edge.name, edge=edge))
                reason.contribution += part / len(edges)
        is_own = np.array([bool(edges) for edges in listed], bool)
        if features is not None:
            self.add_columns(self._columns.of(edge_type, features.shape[1]).names, features[is_own], "edges")
            mask = mask + features.sum(axis=1)
        holders = batch.nodes[edge_type.target].owners[segment_ids(batch.edges[edge_type].indptr)]
        self._add_owners(holders[~is_own], mask[~is_own])

    def _add_owners(self, owners: np.ndarray, parts: np.ndarray) -> None:
        for owner in np.unique(owners).tolist():
            name = self._partition.clients[owner]
            reason = self._reasons.setdefault(("owner", name), Reason("owner", name))
            reason.contribution += float(parts[owners == owner].sum())
