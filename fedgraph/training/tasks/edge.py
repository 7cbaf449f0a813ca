"""Labels of edges that exist, such as transfers."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedgraph.data.relations import unordered_keys
from fedgraph.data.splits import labelled
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text, take
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EDGE_ID, FEATURES, LABEL, SPLIT, SPLITS, EdgeType, Schema, Target
from fedgraph.kernels.hashing import combine
from fedgraph.models.base import Network
from fedgraph.models.conv.hetero_inputs import dense
from fedgraph.models.heads import LabelHead
from fedgraph.training.interfaces import ClientContext, TaskData, TrainConfig, tasks
from fedgraph.training.objectives.base import Objective
from fedgraph.training.prediction import Predictions, owner_names
from fedgraph.training.tasks.pairs import Candidates, PairData, PairScorer, PairScores, PairTask, StoredEdges

log = logging.getLogger(__name__)


def edge_labels(stored: StoredEdges) -> np.ndarray:
    labels = stored.column(LABEL)
    assert labels is not None
    return dense(labels)


@tasks.register("edge")
class EdgeTask(PairTask):
    """A client's examples are the copies that carry its labels. Every edge carries messages, held out or not."""

    def target(self, schema: Schema) -> Target:
        if schema.target is None or schema.target.level != "edge":
            raise InputError(
                "task=edge needs labels on edges, and this data has none. Name a column of the edge table in "
                "data.label, or give data.edge_label. task=link learns from the edges alone."
            )
        return schema.target

    def relation(self, schema: Schema) -> EdgeType:
        relation = self.target(schema).edge_type
        assert relation is not None
        return relation

    def head(self, schema: Schema, width: int) -> LabelHead:
        features = schema.edge_columns[self.relation(schema)].get(FEATURES)
        return LabelHead(width, features.shape[0] if features else 0, len(self.target(schema).names))

    def labels(self, run: TrainConfig, partition: Partition) -> np.ndarray:
        return edge_labels(StoredEdges(partition, self.relation(partition.schema)))

    def examples(self, run: TrainConfig, partition: Partition, split: str) -> np.ndarray:
        stored, view = StoredEdges(partition, self.relation(partition.schema)), self.view(run, partition.schema)
        chosen = np.asarray(stored.column(SPLIT)) & SPLITS[split] > 0
        inside = stored.joined(lambda name: view.in_window(partition, name))
        return np.flatnonzero(chosen & inside & labelled(edge_labels(stored)))

    def task_data(self, run: TrainConfig, context: ClientContext, network: Network) -> TaskData:
        return EdgeData(run, context, network)


class EdgeData(PairData):
    def __init__(self, run: TrainConfig, context: ClientContext, network: Network) -> None:
        super().__init__(run, context, network)
        self.features = self.stored.column(FEATURES)

    def candidates(self, examples: np.ndarray, step: object) -> Candidates:
        features = None if self.features is None else dense(take(self.features, examples)).astype(np.float32)
        return replace(super().candidates(examples, step), features=features)

    def predicted(self) -> np.ndarray:
        """One copy of each edge in the window that has an own end."""
        stored, view = self.stored, self.run.task.view(self.run, self.partition.schema)
        inside = stored.joined(lambda name: view.in_window(self.partition, name))
        if outside := np.count_nonzero(~inside & stored.is_primary()):
            log.warning(
                "%s scores none of its %d edges outside task.window. To score them, give fedgraph predict a window=.",
                *(self.partition.name, outside),
            )
        return np.flatnonzero(inside & (stored.is_primary() | stored.is_cut()))

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        chosen = self.predicted()
        if not len(chosen):
            return self.described(
                chosen, PairScores(torch.empty(0, len(self.target.names)), None, None), objective, val
            )
        return self.described(
            chosen, PairScorer(self, self.candidates(chosen, None)).run(embed, mark_incomplete), objective, val
        )

    def described(
        self, chosen: np.ndarray, scored: PairScores, objective: Objective, val: dict[str, Any]
    ) -> Predictions:
        partition, stored = self.partition, self.stored
        rows = stored.joined(lambda name: partition.edges[name].rows[: partition.own_edges(name)])[chosen]
        ids = take(given, chosen) if isinstance(given := stored.column(EDGE_ID), Text) else rows
        sources, targets = self.sources[chosen], self.targets[chosen]
        near, far = (partition.nodes[name].book for name in (self.relation.source, self.relation.target))
        ends = {"source": take(near.ids, sources), "target": take(far.ids, targets)}
        spare = ~stored.is_primary()[chosen]
        owners = np.array(owner_names(partition, self.relation.source, sources), object)
        return Predictions(
            ids,
            np.where(spare, partition.name, owners).tolist(),
            rows,
            {**objective.predictions(scored.outputs, val), **ends},
            scored.embeddings,
            scored.incomplete,
            combine(unordered_keys(near.keys[sources], far.keys[targets]), node_keys("", ids)),
            spare,
        )
