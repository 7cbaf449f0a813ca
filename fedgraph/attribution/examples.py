"""Choosing the rows of a table of predictions to explain, and the number that is explained for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedgraph.attribution.results import ExplainQuery
from fedgraph.graph.schema import Target
from fedgraph.training.objectives.base import Objective
from fedgraph.training.prediction import Predictions


class ExplainedScore(NamedTuple):
    """The number that an explanation divides up. It rises as the model gets surer of its prediction.

    Attributes:
        prediction: The prediction, in words.
        quantity: What the number is, in words.
        of: Computes it from the network's row of outputs.
    """

    prediction: str
    quantity: str
    of: Callable[[Tensor], Tensor]


class PredictedRows:
    """Reads one client's predictions: their ids, which are the highest alerts, and what to explain about each.

    Args:
        predictions: The table.
        target: What the model predicts.
        objective: What made the table's columns.

    Attributes:
        ids: Each row's id. A link, and an edge without an id, is named by its ends.
        priorities: How high an alert each row is, or NaN if it has no score.
    """

    def __init__(self, predictions: Predictions, target: Target, objective: Objective) -> None:
        self._columns: dict[str, Any] = predictions.columns
        self._target = target
        self._objective = objective
        count = len(predictions.rows)
        self.ids = [""] * count if predictions.ids is None else list(map(str, predictions.ids.tolist()))
        if "source" in self._columns:
            ends = zip(self.ids, self._columns["source"].tolist(), self._columns["target"].tolist(), strict=True)
            self.ids = [given or f"{source} -> {target}" for given, source, target in ends]
        self._flagged = np.ones(count, bool)
        if "score" in self._columns or target.kind == "regression":
            self.priorities: np.ndarray = self._columns["score" if "score" in self._columns else "prediction"]
        elif target.kind == "class" and objective.positive is not None:
            (negative,) = set(target.names) - {objective.positive}
            self.priorities = -self._columns[f"probability_{negative}"]  # the other one rounds to 1
            self._flagged = np.array(self._columns["prediction"], object) == objective.positive
        else:
            self.priorities = self._probabilities(slice(None)).max(axis=0)

    def _probabilities(self, rows: int | slice) -> np.ndarray:
        return np.stack([self._columns[f"probability_{name}"][rows] for name in self._target.names])

    def choose(self, query: ExplainQuery, eligible: np.ndarray) -> np.ndarray:
        """Return the rows that `query` asks for, among those that the mask `eligible` marks."""
        eligible = eligible & ~np.isnan(self.priorities)
        if query.ids is not None:
            wanted = set(query.ids)
            return np.flatnonzero(eligible & np.array([name in wanted for name in self.ids], bool))
        rows = np.flatnonzero(eligible & self._flagged)
        return rows[np.argsort(-self.priorities[rows], kind="stable")[: query.alerts]]

    def score(self, row: int) -> ExplainedScore:
        """Return the number to explain for `row`."""
        names = self._target.names
        if "score" in self._columns:
            return ExplainedScore(f"a link with the score {self._columns['score'][row]:.4g}", "score", lambda y: y[0])
        predicted = self._columns["prediction"][row]
        if self._target.kind == "regression":
            zero, one = self._objective.predictions(torch.tensor([[0.0], [1.0]]), {})["prediction"]
            mean, scale = float(zero), float(one) - float(zero)
            return ExplainedScore(f"{predicted:.6g}", names[0], lambda y: y[0].double() * scale + mean)
        probabilities = self._probabilities(row)
        if self._target.kind == "multilabel":
            top = int(probabilities.argmax())
            if not predicted:
                return ExplainedScore("no label", f"log-odds against {names[top]}", lambda y: -y[top])
            return ExplainedScore(predicted, f"log-odds of {names[top]}", lambda y: y[top])
        index = names.index(predicted)
        others = [other for other in range(len(names)) if other != index]
        words = f"{predicted}, with probability {probabilities[index]:.3f}"
        return ExplainedScore(words, f"log-odds of {predicted}", lambda y: y[index] - y[others].logsumexp(0))

    def agrees(self, row: int, outputs: Tensor, val: dict[str, Any]) -> bool:
        """Whether the [1, outputs] `outputs` give the numbers in `row`, under the validation scores `val`."""
        again = self._objective.predictions(outputs.cpu(), val)
        numbers = {name: values for name, values in again.items() if isinstance(values, np.ndarray)}
        return all(np.isclose(values[0], self._columns[name][row], 1e-3, 1e-3) for name, values in numbers.items())
