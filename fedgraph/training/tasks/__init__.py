"""A task says which examples a client has, and what is to be learned from them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from torch import nn

from fedgraph.errors import InputError, RunError
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import Schema, Target
from fedgraph.graph.views import WHOLE, View
from fedgraph.models import Network
from fedgraph.registry import Component, Registry
from fedgraph.settings import Positive, suggest
from fedgraph.training.objectives import Classification, Multilabel, Objective, Regression
from fedgraph.training.objectives.classification import has_rare_class
from fedgraph.training.objectives.multilabel import has_rare_label
from fedgraph.training.objectives.regression import moments
from fedgraph.training.workbench import Site, Workbench

if TYPE_CHECKING:
    from fedgraph.training.learning import Learning

tasks: Registry["Task"] = Registry("task", __name__)

_SUMS_A_NAME = {"class": 1, "multilabel": 2, "regression": 3}


def label_rows(target: Target, label_sums: Sequence[float]) -> np.ndarray:
    """`label_sums` as [rows, names].

    class: the counts. multilabel: the positive entries, and the known ones. regression: `moments`.
    """
    shape = (_SUMS_A_NAME[target.kind], len(target.names))
    if len(label_sums) != shape[0] * shape[1]:
        raise RunError(f"Got {len(label_sums)} label sums for {shape[1]} labels of the kind {target.kind}.")
    rows = np.array(label_sums, float).reshape(shape)
    counts = rows[::2] if target.kind == "regression" else rows
    if (counts < 0).any() or (target.kind == "multilabel" and (rows[0] > rows[1]).any()):
        raise RunError("The clients' label sums are impossible: a count is negative or exceeds its total.")
    return rows


class Task(Component):
    """Examples are numbered from 0 at each client, in whatever way the task chooses."""

    class_weight: Literal["balanced"] | tuple[Positive, ...] | None
    metric: str | None
    positive: str | None = None
    alert_budget: Positive | None = None

    def __post_init__(self) -> None:
        if self.alert_budget and self.alert_budget > 1 and self.alert_budget % 1:
            raise InputError(
                f"task.alert_budget={self.alert_budget} is neither a share under 1 nor a whole number of alerts."
            )

    def target(self, schema: Schema) -> Target:
        """What is learned. Raises `InputError` if this graph does not offer it."""
        raise NotImplementedError

    def view(self, run: "Learning", schema: Schema) -> View:
        return WHOLE

    def labels(self, run: "Learning", partition: Partition) -> np.ndarray:
        """A row for each number that an example may have."""
        raise NotImplementedError

    def examples(self, run: "Learning", partition: Partition, split: str) -> np.ndarray:
        """The numbers of this client's examples in `split`, rising."""
        raise NotImplementedError

    def needs(self, run: "Learning", partition: Partition) -> dict[str, int]:
        """The settings that are too low for this client's examples, each with the least value that would do."""
        return {}

    def network(self, run: "Learning", schema: Schema) -> Network:
        raise NotImplementedError

    def standalone(self, run: "Learning", schema: Schema) -> nn.Module:
        """A module with the network's `state_dict`, for a user to call on PyG's tensors."""
        raise NotImplementedError

    def open(self, run: "Learning", site: Site) -> None:
        """Before the first round: make ready whatever peers will ask this client for."""

    def workbench(self, run: "Learning", site: Site, network: Network) -> Workbench:
        raise NotImplementedError

    def label_sums(self, run: "Learning", partition: Partition) -> list[float]:
        """What `objective` needs to know of the training labels, once summed over all clients. See `label_rows`."""
        target = self.target(partition.schema)
        labels = self.labels(run, partition)[self.examples(run, partition, "train")]
        if target.kind == "class":
            return np.bincount(labels, minlength=len(target.names)).tolist()
        rows = moments(labels)
        return (rows if target.kind == "regression" else rows[[1, 0]]).ravel().tolist()

    def objective(self, schema: Schema, label_sums: tuple[float, ...]) -> Objective:
        target = self.target(schema)
        rows = label_rows(target, label_sums)
        if self.positive is not None and (target.kind, len(target.names)) != ("class", 2):
            raise InputError("task.positive applies only where a node has one of two classes. Leave it out.")
        if target.kind == "regression":
            for setting in ("class_weight", "alert_budget"):
                if getattr(self, setting) is not None:
                    raise InputError(f"task.{setting} needs classes, and these labels are numbers. Leave it out.")
            return Regression(target.names, rows)
        if target.kind == "multilabel":
            positives, known = rows
            weights = self._weights(np.maximum(known - positives, 1) / np.maximum(positives, 1))
            rare = has_rare_label(positives, known)
            return Multilabel(target.names, weights, rare=rare, alert_budget=self.alert_budget)
        (counts,) = rows
        return Classification(
            target.names,
            self._weights((counts.sum() or 1) / (np.count_nonzero(counts) or 1) / np.maximum(counts, 1)),
            rare=has_rare_class(counts),
            positive=self._positive(target.names, counts),
            alert_budget=self.alert_budget,
        )

    def deciding_metric(self, objective: Objective) -> str:
        if self.metric is not None and self.metric not in objective.metrics:
            raise InputError(
                f"task.metric={self.metric} is not reported here. Choose from {', '.join(objective.metrics)}."
            )
        return self.metric or objective.metrics[0]

    def _weights(self, balanced: np.ndarray) -> np.ndarray | None:
        if not isinstance(self.class_weight, tuple):
            return balanced if self.class_weight else None
        if len(self.class_weight) != len(balanced):
            raise InputError(
                f"task.class_weight has {len(self.class_weight)} entries, but there are {len(balanced)} classes."
            )
        return np.array(self.class_weight)

    def _positive(self, names: tuple[str, ...], counts: np.ndarray) -> int:
        """Of two classes the second, unless the first is less than half as frequent."""
        if self.positive is None:
            return 0 if 2 * counts[0] < counts[-1] else 1
        if self.positive not in names:
            hint = suggest(self.positive, list(names))
            raise InputError(f"task.positive={self.positive} is not a class.{hint} Choose {' or '.join(names)}.")
        return names.index(self.positive)
