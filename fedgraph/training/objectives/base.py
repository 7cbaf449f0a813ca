"""`Objective`, the loss and metrics of one kind of label, and the sums from which metrics are pooled.

A client never reports its examples' outputs. It reports `Sums`: totals that add up, and histograms that concatenate.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fedgraph.training.objectives import histograms

Sums = dict[str, np.ndarray]

# Low enough that no total over the clients overflows.
_LARGEST_REAL = 1e200


def add_sums(parts: list[Sums]) -> Sums:
    """Pool the sums `parts`: add their totals, and concatenate their histograms."""
    return {
        name: np.concatenate([part[name] for part in parts])
        if name in histograms.KEYS
        else np.sum([part[name] for part in parts], axis=0)
        for name in parts[0]
    }


def why_invalid(sums: Sums, empty: Sums) -> str | None:
    """Return why a client's sums cannot be pooled, or None if they can. Sums that pass give finite scores.

    Args:
        sums: What the client reported.
        empty: The objective's `empty_sums`, which has the expected names, types and shapes.
    """
    if sums.keys() != empty.keys():
        return "have the wrong shape"
    for name, array in sums.items():
        if array.dtype != empty[name].dtype or (name != histograms.SCORES and array.shape != empty[name].shape):
            return "have the wrong shape"
        if not array.size:
            continue
        low, high = array.item(array.argmin()), array.item(array.argmax())  # NaN, if there is one
        if not (math.isfinite(low) and math.isfinite(high)):
            return "hold NaN or infinity"
        largest = _LARGEST_REAL if array.dtype.kind == "f" else histograms.MOST_EXAMPLES
        if name != histograms.SCORES and (low < 0 or high > largest):
            return "hold a negative or impossibly large total"
    if histograms.SCORES in sums and not histograms.is_whole(sums):
        return "hold a histogram that does not fit its counts"
    return None


Scores = dict[str, float | None]
Columns = dict[str, np.ndarray | list[str]]


def is_better(metric: str, score: float, best: float) -> bool:
    """Return whether `score` is strictly better than `best`. `metric` decides whether lower or higher is."""
    return score < best if metric in ("loss", "rmse", "mae") else score > best


def probability_columns(names: Sequence[str], probabilities: np.ndarray) -> Columns:
    """Return a `probability_<name>` column for each of `names`, from [examples, names] `probabilities`."""
    return {f"probability_{name}": column for name, column in zip(names, probabilities.T, strict=True)}


class Objective:
    """The loss, metrics and predictions for one kind of label.

    In every method, `outputs` are the network's and `labels` the true ones, with a row for each example.

    Attributes:
        metrics: The metrics that can pick the best round, the default first.
        positive: The class that the ranking metrics and the threshold are about, if there is just one.
        alert_budget: How many top-scoring examples the metrics at a budget look at. Under 1, it is a share.
    """

    metrics: tuple[str, ...]
    positive: str | None = None
    alert_budget: float | None = None

    @property
    def guessing_loss(self) -> float | None:
        """The loss of outputs that are all 0, unless it is the usual one for this kind of label."""
        return None

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the training loss, summed over the examples.

        Args:
            outputs: The network's outputs, with a row for each example.
            labels: The examples' labels, a row each.
        """
        raise NotImplementedError

    def weight(self, labels: Tensor) -> float:
        """Return what `loss` is divided by for a mean: the number of known labels, or their class weights' sum.

        Args:
            labels: The examples' labels, a row each.
        """
        raise NotImplementedError

    def sums(self, outputs: Tensor, labels: Tensor) -> Sums:
        """Return what a client reports of one split. No entry but a histogram's scores is negative.

        Args:
            outputs: The network's outputs, with a row for each example.
            labels: The examples' labels, a row each.
        """
        raise NotImplementedError

    def empty_sums(self) -> Sums:
        """Return the sums of no example. Those that a client reports must have these names and types."""
        raise NotImplementedError

    def scores(self, sums: Sums, val_scores: Mapping[str, Any] | None = None) -> Scores:
        """Return the metrics by name, or nothing if the sums cover no example.

        Args:
            sums: The sums of one split.
            val_scores: The validation scores, whose decision threshold is applied. Without them, `sums` choose one.
        """
        raise NotImplementedError

    def predictions(self, outputs: Tensor, val_scores: Mapping[str, Any]) -> Columns:
        """Return the columns of a table of predictions, in order.

        Args:
            outputs: The network's outputs.
            val_scores: The validation scores of the model's round, which hold the decision threshold.
        """
        raise NotImplementedError

    def decisions(self, outputs: Tensor, labels: Tensor, val_scores: Mapping[str, Any]) -> np.ndarray:
        """Return the counts of `decisions.py` for the `predictions`, if these follow a threshold.

        Args:
            outputs: The network's outputs, with a row for each example.
            labels: The examples' labels, a row each.
            val_scores: The validation scores that hold the threshold.
        """
        raise NotImplementedError

    @cached_property
    def no_sums(self) -> Sums:
        """`empty_sums`, made once. It must not be changed."""
        return self.empty_sums()

    def pool(self, parts: Iterable[Sums], val_scores: Mapping[str, Any] | None = None) -> Scores:
        """Return the `scores` of all the clients' `parts` together. `val_scores` is passed on to it."""
        return self.scores(add_sums([self.no_sums, *parts]), val_scores)
