"""A task says which examples a client has, and what is to be learned from them."""

from typing import Literal

import numpy as np

from fedgraph.data.preparation import labelled
from fedgraph.errors import InputError
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import LABEL, SPLIT, SPLITS, Schema, Target
from fedgraph.registry import Component, Registry
from fedgraph.settings import Positive
from fedgraph.training.objectives import Classification, Objective

tasks: Registry["NodeTask"] = Registry("task", __name__)


def target_of(schema: Schema) -> Target:
    if schema.target is None:
        raise InputError("task=node needs labels, and the graph has none. Set data.label, or data.y on a PyG graph.")
    return schema.target


@tasks.register("node")
class NodeTask(Component):
    class_weight: Literal["balanced"] | tuple[Positive, ...] | None
    metric: str | None

    def labels(self, partition: Partition) -> np.ndarray:
        return np.asarray(partition.nodes[target_of(partition.schema).node_type].columns[LABEL])

    def examples(self, partition: Partition, split: str) -> np.ndarray:
        """Local ids of the own, labelled nodes in `split`."""
        flags = np.asarray(partition.nodes[target_of(partition.schema).node_type].columns[SPLIT])
        return np.flatnonzero((flags & SPLITS[split] > 0) & labelled(self.labels(partition)))

    def label_sums(self, partition: Partition) -> list[float]:
        """What `objective` needs to know of the training labels, summed over all clients: the class counts."""
        target = self._classes(partition.schema)
        labels = self.labels(partition)[self.examples(partition, "train")]
        return np.bincount(labels, minlength=len(target.names)).tolist()

    def objective(self, schema: Schema, label_sums: tuple[float, ...]) -> Objective:
        classes, counts = len(self._classes(schema).names), np.array(label_sums)
        weights = None
        if self.class_weight == "balanced":
            weights = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
        elif self.class_weight is not None:
            weights = np.array(self.class_weight)
            if len(weights) != classes:
                raise InputError(f"task.class_weight has {len(weights)} entries, but there are {classes} classes.")
        return Classification(classes, weights)

    def deciding_metric(self, objective: Objective) -> str:
        if self.metric is not None and self.metric not in objective.metrics:
            raise InputError(
                f"task.metric={self.metric} is not reported here. Choose from {', '.join(objective.metrics)}."
            )
        return self.metric or objective.metrics[0]

    def _classes(self, schema: Schema) -> Target:
        if (target := target_of(schema)).kind != "class":
            raise InputError(f"task=node needs one class a node, and these labels are of the kind {target.kind}.")
        return target
