"""What a client reports of its held-out examples: totals that add up, and histograms that join."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedgraph.training.objectives import histograms

Sums = dict[str, np.ndarray]

# Low enough that no total over the clients overflows.
_LARGEST_REAL = 1e200


def add_sums(parts: list[Sums]) -> Sums:
    return {
        name: np.concatenate([part[name] for part in parts])
        if name in histograms.KEYS
        else np.sum([part[name] for part in parts], axis=0)
        for name in parts[0]
    }


def flaw(sums: Sums, empty: Sums) -> str | None:
    """Why one client's sums cannot be pooled with `empty`, if they cannot. Any others give finite scores."""
    if sums.keys() != empty.keys():
        return "have the wrong shape"
    for name, array in sums.items():
        if array.dtype != empty[name].dtype or (name != histograms.SCORES and array.shape != empty[name].shape):
            return "have the wrong shape"
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            return "hold NaN or infinity"
        largest = _LARGEST_REAL if array.dtype.kind == "f" else histograms.MOST_EXAMPLES
        if name != histograms.SCORES and (array.min() < 0 or array.max() > largest):
            return "hold a negative or impossibly large total"
    if histograms.SCORES in sums and not histograms.is_whole(sums):
        return "hold a histogram that does not fit its counts"
    return None


Scores = dict[str, float | None]
Columns = dict[str, np.ndarray | list[str]]


def is_better(metric: str, score: float, best: float) -> bool:
    return score < best if metric in ("loss", "rmse", "mae") else score > best


def probability_columns(names: Sequence[str], probabilities: np.ndarray) -> Columns:
    return {f"probability_{name}": column for name, column in zip(names, probabilities.T, strict=True)}


class Objective:
    """`metrics` are those that can pick the best round, the default first.

    `positive` names the class that the ranking metrics and the threshold are about, if there is just one.
    """

    metrics: tuple[str, ...]
    positive: str | None = None
    alert_budget: float | None = None

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The sum over the examples."""
        raise NotImplementedError

    def weight(self, labels: Tensor) -> float:
        """What `loss` is divided by to give a mean: the number of known labels, or their class weights' sum."""
        raise NotImplementedError

    def sums(self, outputs: Tensor, labels: Tensor) -> Sums:
        """What a client reports of one split. No entry but a histogram's scores is negative."""
        raise NotImplementedError

    def empty_sums(self) -> Sums:
        """The sums of no example. Those that a client reports must have these names and types."""
        raise NotImplementedError

    def scores(self, sums: Sums, val_scores: Mapping[str, Any] | None = None) -> Scores:
        """Empty if the sums cover no example. A threshold comes from `val_scores`, or else from these sums."""
        raise NotImplementedError

    def predictions(self, outputs: Tensor, val_scores: Mapping[str, Any]) -> Columns:
        """The columns of a table of predictions, in order. `val_scores` are those of the model's round."""
        raise NotImplementedError

    def pool(self, parts: Iterable[Sums], val_scores: Mapping[str, Any] | None = None) -> Scores:
        """The scores of all the parts' examples together."""
        return self.scores(add_sums([self.empty_sums(), *parts]), val_scores)
