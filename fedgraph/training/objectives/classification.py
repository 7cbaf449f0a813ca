"""The objective for examples that each have one class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedgraph.training.objectives import decisions, histograms, ranking
from fedgraph.training.objectives.base import Columns, Objective, Scores, Sums, probability_columns

_DEFAULT_BUDGET = 0.01


def has_rare_class(counts: np.ndarray) -> bool:
    """Return whether, by the class `counts`, one of many classes has under 5% of an even share.

    Of two classes, one is rare under 10%. That matters only to the models of the first release: see `Classification`.
    """
    if len(counts) == 2:
        return bool(counts.min() < 0.1 * counts.sum())
    present = counts[counts > 0]
    return bool(len(present) and present.min() < 0.05 * present.mean())


def _log_odds(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's log-odds, exact even where probabilities round to 0 or 1, and the log-probabilities."""
    rows = np.arange(len(logits))
    top = logits.argmax(axis=1)
    shifted = logits - logits[rows, top, None]
    shares = np.exp(shifted)
    total = np.add.reduce(shares, axis=1, keepdims=True)
    shares[rows, top] = 0
    odds = shifted - np.log(total - shares)
    if logits.shape[1] > 1:
        # The total less the top class's share would cancel, so the rest are summed around the runner-up.
        rest = shifted.copy()
        rest[rows, top] = -np.inf
        second = np.maximum.reduce(rest, axis=1)
        odds[rows, top] = -second - np.log(np.add.reduce(np.exp(rest - second[:, None]), axis=1))
    return odds, shifted - np.log(total)


class Classification(Objective):
    """Cross-entropy over classes. Of two classes one is ranked, and of more, each is ranked against the rest.

    Two classes are judged by average precision and predicted by the validation threshold, whatever their shares. A
    model of the first release, whose validation scores count no alerts, keeps its rule: the likelier class, unless one
    is rare.

    Labels are class indices. In training they may also be float [examples, classes]: how many times each example
    counts for each class.

    Args:
        classes: The classes' names, or their number.
        class_weights: Each class's weight in the training loss, or None for equal ones.
        rare: Whether a class is rare, which among more than two makes average precision the default metric.
        positive: With two classes, the index of the one that is ranked.
        alert_budget: As in `Objective`. With two classes it defaults to 1%.
        at_one_half: Whether the threshold between two classes is a probability of 0.5, and not that with the best F1.

    Attributes:
        class_weights: As given.
        ranked: The indices of the ranked classes: the positive one of two, or all.
    """

    def __init__(
        self,
        classes: int | Sequence[str],
        class_weights: np.ndarray | None,
        *,
        rare: bool = False,
        positive: int = 1,
        alert_budget: float | None = None,
        at_one_half: bool = False,
    ) -> None:
        self._names = [str(name) for name in (range(classes) if isinstance(classes, int) else classes)]
        self.class_weights = class_weights
        self._weights = None if class_weights is None else torch.tensor(class_weights, dtype=torch.float32)
        self._binary = len(self._names) == 2
        self._rare = rare
        self._at_one_half = at_one_half
        self.ranked = np.array([positive]) if self._binary else np.arange(len(self._names))
        self.alert_budget = alert_budget or (_DEFAULT_BUDGET if self._binary else None)
        self.positive = self._names[positive] if self._binary else None
        self.metrics = ("ap", "accuracy") if rare or self._binary else ("accuracy", "ap")
        self.metrics += ("auc", "macro_f1", "loss")
        self.metrics += ranking.AT_THRESHOLD if self._binary else ()
        self.metrics += ranking.AT_BUDGET if self.alert_budget else ()

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        weights = None if self._weights is None else self._weights.to(outputs.device)
        return torch.nn.functional.cross_entropy(outputs, labels, weights, reduction="sum")

    def weight(self, labels: Tensor) -> float:
        if labels.dim() == 2:
            return float((labels.cpu() * (1 if self._weights is None else self._weights)).sum())
        return len(labels) if self._weights is None else float(self._weights[labels.cpu()].sum())

    def sums(self, outputs: Tensor, labels: Tensor) -> Sums:
        logits = outputs.numpy().astype(np.float64)
        actual = labels.numpy()
        classes = len(self._names)
        predicted = logits.argmax(axis=1)
        wrong = actual != predicted
        # Indices into [3, classes]: hits, misses and false alerts.
        outcomes = np.concatenate([actual + classes * wrong, predicted[wrong] + 2 * classes])
        positive = actual[:, None] == self.ranked
        with np.errstate(invalid="ignore", over="ignore"):  # the server names a client whose outputs diverged
            odds, log_probabilities = _log_odds(logits)
            return {
                "loss": np.array(abs(log_probabilities[np.arange(len(actual)), actual].sum())),
                "outcomes": np.bincount(outcomes, minlength=3 * classes).reshape(3, classes),
                **histograms.build(odds[:, self.ranked], positive, ~positive),
            }

    def empty_sums(self) -> Sums:
        return self.sums(torch.empty(0, len(self._names)), torch.empty(0, dtype=torch.int64))

    def scores(self, sums: Sums, val_scores: Mapping[str, Any] | None = None) -> Scores:
        outcomes = sums["outcomes"]
        if not (examples := int(outcomes[:2].sum())):
            return {}
        ranked = histograms.rank(sums)
        return {
            "accuracy": float(outcomes[0].sum() / examples),
            "macro_f1": ranking.macro_f1(outcomes),
            **ranking.ranking_scores(ranked, self.alert_budget),
            **(self._decision_scores(sums, ranked, val_scores) if len(ranked.scores) else {}),
            "loss": float(sums["loss"] / examples),
            "examples": examples,
            **({"positives": int(outcomes[:2, self.ranked].sum())} if self._binary else {}),
        }

    def _decision_scores(self, sums: Sums, ranked: histograms.Ranking, val_scores: Mapping[str, Any] | None) -> Scores:
        """The rule by which outputs become decisions, and the metrics that depend on it."""
        if not self._binary:
            return {}
        entries = ranking.threshold_entries(ranked, {} if self._at_one_half else val_scores)
        return self._scores_at(sums, ranking.threshold_of(entries)) | entries

    def _scores_at(self, sums: Sums, threshold: np.float64) -> Scores:
        if threshold:
            counts = decisions.estimate(sums, threshold)
        else:  # the clients counted these themselves
            counts = np.vstack([sums["outcomes"][:, self.ranked], sums["outcomes"][0, 1 - self.ranked]])
        return decisions.decision_scores(counts, two_classes=True)

    def _alerted(self, odds: np.ndarray, val_scores: Mapping[str, Any]) -> np.ndarray:
        """[examples, 1]. The scores are rounded as in the histograms, from which the threshold was chosen."""
        return odds[:, self.ranked].astype(np.float32) > ranking.threshold_of(val_scores)

    def decisions(self, outputs: Tensor, labels: Tensor, val_scores: Mapping[str, Any]) -> np.ndarray:
        odds, _ = _log_odds(outputs.double().numpy())
        positive = labels.numpy()[:, None] == self.ranked
        return decisions.count(self._alerted(odds, val_scores), positive, ~positive)

    def predictions(self, outputs: Tensor, val_scores: Mapping[str, Any]) -> Columns:
        logits = outputs.detach().cpu().double().numpy()
        odds, log_probabilities = _log_odds(logits)
        chosen = logits.argmax(axis=1)
        if self._binary and (self._rare or ranking.ALERTS in val_scores):
            (positive,) = self.ranked
            chosen = np.where(self._alerted(odds, val_scores)[:, 0], positive, 1 - positive)
        names = [self._names[index] for index in chosen.tolist()]
        return {"prediction": names, **probability_columns(self._names, np.exp(log_probabilities))}
