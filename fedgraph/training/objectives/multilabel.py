"""The objective for examples that each have several yes-or-no labels."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fedgraph.training.objectives import decisions, histograms, ranking
from fedgraph.training.objectives.base import Columns, Objective, Scores, Sums, probability_columns


class Multilabel(Objective):
    """Binary cross-entropy for each label. Labels are float [examples, names]: 1, 0, or NaN where not known.

    Args:
        names: The labels' names.
        positive_weights: The weight of each label's positive entries, or None for 1. Negative entries weigh 1.
        alert_budget: As in `Objective`.
        at_one_half: Whether the threshold is a probability of 0.5, and not that with the best F1.
    """

    def __init__(
        self,
        names: Sequence[str],
        positive_weights: np.ndarray | None,
        *,
        alert_budget: float | None = None,
        at_one_half: bool = False,
    ) -> None:
        self._names = names
        self._at_one_half = at_one_half
        self.alert_budget = alert_budget
        self._weights = torch.tensor(np.ones(len(names)) if positive_weights is None else positive_weights).float()
        self.metrics = ("ap", "auc", "accuracy", "macro_f1", "loss", *ranking.AT_THRESHOLD)
        self.metrics += ranking.AT_BUDGET if alert_budget else ()

    def _entry_weights(self, labels: Tensor) -> Tensor:
        return (labels == 1) * self._weights.to(labels.device) + (labels == 0)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        targets = labels.nan_to_num().to(outputs.dtype)
        weights = self._entry_weights(labels).to(outputs.dtype)
        return binary_cross_entropy_with_logits(outputs, targets, weights, reduction="sum")

    def weight(self, labels: Tensor) -> float:
        return float(self._entry_weights(labels).sum(dtype=torch.float64))

    def sums(self, outputs: Tensor, labels: Tensor) -> Sums:
        logits = outputs.numpy()
        positive, negative = labels.numpy() == 1, labels.numpy() == 0
        with np.errstate(invalid="ignore"):  # the server names a client whose outputs diverged
            losses = np.logaddexp(0, np.where(positive, -logits, logits), dtype=np.float64)
        return {
            "loss": np.array(losses[positive | negative].sum()),
            "examples": np.array(len(labels), np.int64),
            "outcomes": decisions.count(logits > 0, positive, negative),
            **histograms.build(logits, positive, negative),
        }

    def empty_sums(self) -> Sums:
        return self.sums(torch.empty(0, len(self._names)), torch.empty(0, len(self._names)))

    def scores(self, sums: Sums, val_scores: Mapping[str, Any] | None = None) -> Scores:
        outcomes = sums["outcomes"]
        if not (entries := outcomes.sum(dtype=float)) or not sums[histograms.SIZES].any():
            return {}
        rule = ranking.threshold_entries(histograms.rank(sums, as_one=True), {} if self._at_one_half else val_scores)
        threshold = ranking.threshold_of(rule)
        counts = decisions.estimate(sums, threshold) if threshold else outcomes
        return {
            **ranking.ranking_scores(histograms.rank(sums), self.alert_budget),
            **decisions.decision_scores(counts, two_classes=False),
            **rule,
            "loss": float(sums["loss"] / entries),
            "examples": int(sums["examples"]),
        }

    def decisions(self, outputs: Tensor, labels: Tensor, val_scores: Mapping[str, Any]) -> np.ndarray:
        alerted = outputs.numpy() > ranking.threshold_of(val_scores)
        return decisions.count(alerted, labels.numpy() == 1, labels.numpy() == 0)

    def predictions(self, outputs: Tensor, val_scores: Mapping[str, Any]) -> Columns:
        logits = outputs.detach().cpu().double()
        chosen = (logits.numpy() > ranking.threshold_of(val_scores)).tolist()
        names = ["|".join(compress(self._names, row)) for row in chosen]
        return {"prediction": names, **probability_columns(self._names, logits.sigmoid().numpy())}
