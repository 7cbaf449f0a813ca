"""`task=edge`: learning the labels of edges that exist, such as transfers."""

from typing import Any

import numpy as np
from torch import nn

from fedgraph.data.splits import labelled
from fedgraph.errors import InputError
from fedgraph.graph.columns import dense, take
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import FEATURES, LABEL, SPLIT, SPLITS, EdgeType, Schema, Target
from fedgraph.models.base import Network
from fedgraph.models.conv.sign import Sign
from fedgraph.models.heads import LabelHead
from fedgraph.training.context import ClientContext
from fedgraph.training.interfaces import TaskData, TrainConfig, tasks
from fedgraph.training.objectives.base import Objective
from fedgraph.training.prediction import Predictions
from fedgraph.training.tasks.edge_predictions import edge_predictions, edges_to_predict
from fedgraph.training.tasks.pairs import Candidates, PairData, PairScores, PairTask, StoredEdges
from fedgraph.training.tasks.propagated import End, PropagatedData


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
        return LabelHead(width, self.pair_features(schema), len(self.target(schema).names))

    def pair_features(self, schema: Schema) -> int:
        features = schema.edge_columns[self.relation(schema)].get(FEATURES)
        return features.shape[0] if features else 0

    def labels(self, run: TrainConfig, partition: Partition) -> np.ndarray:
        return edge_labels(StoredEdges(partition, self.relation(partition.schema)))

    def examples(self, run: TrainConfig, partition: Partition, split: str) -> np.ndarray:
        stored = StoredEdges(partition, self.relation(partition.schema))
        view = self.view(run, partition.schema)
        chosen = np.asarray(stored.column(SPLIT)) & SPLITS[split] > 0
        inside = stored.joined(lambda name: view.in_window(partition, name))
        return np.flatnonzero(chosen & inside & labelled(edge_labels(stored)))

    def network(self, run: TrainConfig, schema: Schema) -> Network:
        if isinstance(run.model, Sign):
            return run.model.build(schema, run.seed, len(self.target(schema).names))
        return super().network(run, schema)

    def standalone(self, run: TrainConfig, schema: Schema) -> nn.Module:
        return self.network(run, schema).module if isinstance(run.model, Sign) else super().standalone(run, schema)

    def task_data(self, run: TrainConfig, context: ClientContext, network: Network) -> TaskData:
        return (PropagatedEdgeData if isinstance(run.model, Sign) else EdgeData)(run, context, network)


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
        """The edges to predict: see the function of this name."""
        return edges_to_predict(self.partition, self.run.task.view(self.run, self.partition.schema))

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
        columns = objective.predictions(scores.outputs, val)
        return edge_predictions(self.partition, edges, columns, scores.embeddings, scores.incomplete)


class PropagatedEdgeData(PropagatedData, EdgeData):
    """A client's labelled edges under `model=sign`."""

    def ends(self, examples: np.ndarray) -> list[End]:
        return [(self.relation.source, self.sources[examples]), (self.relation.target, self.targets[examples])]

    def own_features(self, examples: np.ndarray) -> np.ndarray | None:
        return None if self.features is None else dense(take(self.features, examples))

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        edges = self.edges_to_predict()
        outputs, hidden, marks = self.infer(edges, embed, mark_incomplete)
        embeddings = None if hidden is None else hidden.numpy()
        return edge_predictions(self.partition, edges, objective.predictions(outputs, val), embeddings, marks)
