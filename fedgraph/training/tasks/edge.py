"""`task=edge`: learning the labels of edges that exist, such as transfers."""

import logging
from typing import Any

import numpy as np

from fedgraph.data.relations import unordered_keys
from fedgraph.data.splits import labelled
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text, dense, take
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EDGE_ID, FEATURES, LABEL, SPLIT, SPLITS, EdgeType, Schema, Target
from fedgraph.kernels.hashing import combine
from fedgraph.models.base import Network
from fedgraph.models.heads import LabelHead
from fedgraph.training.interfaces import ClientContext, TaskData, TrainConfig, tasks
from fedgraph.training.objectives.base import Objective
from fedgraph.training.prediction import Predictions, owner_names
from fedgraph.training.tasks.pairs import Candidates, PairData, PairScores, PairTask, StoredEdges

log = logging.getLogger(__name__)


def edge_labels(stored: StoredEdges) -> np.ndarray:
    """The label of each of the `stored` edges, which must have labels."""
    labels = stored.column(LABEL)
    assert labels is not None
    return dense(labels)


@tasks.register("edge")
class EdgeTask(PairTask):
    """Edge classification or regression. Every edge carries messages, held out or not.

    A client's examples are those of its `StoredEdges` that carry its labels.
    """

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
        stored = StoredEdges(partition, self.relation(partition.schema))
        view = self.view(run, partition.schema)
        chosen = np.asarray(stored.column(SPLIT)) & SPLITS[split] > 0
        inside = stored.joined(lambda name: view.in_window(partition, name))
        return np.flatnonzero(chosen & inside & labelled(edge_labels(stored)))

    def task_data(self, run: TrainConfig, context: ClientContext, network: Network) -> TaskData:
        return EdgeData(run, context, network)


class EdgeData(PairData):
    """A client's labelled edges.

    Args:
        run: The run's config.
        context: The client.
        network: The `PairNetwork` to run.

    Attributes:
        features: The features of each stored edge, if edges have any.
    """

    def __init__(self, run: TrainConfig, context: ClientContext, network: Network) -> None:
        super().__init__(run, context, network)
        self.features = self.stored.column(FEATURES)

    def candidates(self, examples: np.ndarray, step: object) -> Candidates:
        features = None if self.features is None else dense(take(self.features, examples)).astype(np.float32)
        return self.stored_pairs(examples)._replace(features=features)

    def edges_to_predict(self) -> np.ndarray:
        """The edges to predict: one copy of each edge in the window that has an own end."""
        stored = self.stored
        view = self.run.task.view(self.run, self.partition.schema)
        inside = stored.joined(lambda name: view.in_window(self.partition, name))
        if outside := np.count_nonzero(~inside & stored.is_primary()):
            log.warning(
                "%s scores none of its %d edges outside task.window. To score them, give fedgraph predict a window=.",
                *(self.partition.name, outside),
            )
        return np.flatnonzero(inside & (stored.is_primary() | stored.is_cut()))

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        edges = self.edges_to_predict()
        scores = self.score_pairs(self.candidates(edges, None), self.dist_graph, embed, mark_incomplete)
        return self.prediction_table(edges, scores, objective, val)

    def prediction_table(
        self, edges: np.ndarray, scores: PairScores, objective: Objective, val: dict[str, Any]
    ) -> Predictions:
        """The table of predictions for the stored `edges` with these `scores`.

        `objective` turns the outputs into columns, given the model's validation scores `val`.
        """
        partition = self.partition
        rows = self.stored.joined(lambda name: partition.edges[name].rows[: partition.own_edges(name)])[edges]
        given = self.stored.column(EDGE_ID)
        ids = take(given, edges) if isinstance(given, Text) else rows
        pairs = self.stored_pairs(edges)
        spare = ~self.stored.is_primary()[edges]
        owners = np.array(owner_names(partition, self.relation.source, self.sources[edges]), object)
        return Predictions(
            ids,
            np.where(spare, partition.name, owners).tolist(),
            rows,
            objective.predictions(scores.outputs, val) | self.end_ids(edges),
            scores.embeddings,
            scores.incomplete,
            combine(unordered_keys(pairs.sources.keys[:, 0], pairs.targets.keys[:, 0]), node_keys("", ids)),
            spare,
        )
