"""Metrics of rankings. Ties count as they do in scikit-learn."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from fedgraph.training.objectives.base import Scores
from fedgraph.training.objectives.histograms import Ranking

# A probability cannot tell large log-odds apart, so the threshold is applied in this form.
LOG_ODDS = "threshold_log_odds"
AT_BUDGET = ("precision_at_budget", "recall_at_budget")
AT_THRESHOLD = ("f1",)


def ranking_scores(rankings: Sequence[Ranking], budget: float | None) -> Scores:
    """Means over the rankings that have both positives and negatives. None if there is no such ranking."""
    names = ("auc", "ap", *(AT_BUDGET if budget else ()))
    rows = [
        (*_areas(ranking), *(_at_budget(ranking, budget) if budget else ()))
        for ranking in rankings
        if 0 < ranking.hits[-1] < ranking.alerts[-1]
    ]
    return dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True)) if rows else dict.fromkeys(names)


def _gains(totals: np.ndarray) -> np.ndarray:
    gains = totals.copy()
    gains[1:] -= totals[:-1]
    return gains


def _areas(ranking: Ranking) -> tuple[float, float]:
    _, hits, alerts = ranking
    gained, false_alerts = _gains(hits), alerts - hits
    auc = (_gains(false_alerts) * (hits - gained / 2)).sum() / (hits[-1] * false_alerts[-1])
    return auc, (gained * hits / alerts).sum() / hits[-1]


def _at_budget(ranking: Ranking, budget: float) -> tuple[float, float]:
    """A budget under 1 is a share of the examples. A tie across the budget's edge counts in proportion."""
    examples = ranking.alerts[-1]
    alerts = min(examples, budget if budget >= 1 else max(1, math.ceil(round(budget * examples, 9))))
    hits = float(np.interp(alerts, np.append(0, ranking.alerts), np.append(0, ranking.hits)))
    return hits / alerts, hits / ranking.hits[-1]


def _best_threshold(ranking: Ranking) -> float | None:
    """The log-odds with the best F1, halfway to the next lower score so that rounding moves no example."""
    if not 0 < ranking.hits[-1] < ranking.alerts[-1]:
        return None
    best = int((ranking.hits / (ranking.alerts + ranking.hits[-1])).argmax())
    lowest = float(ranking.scores[best])
    return (lowest + float(ranking.scores[best + 1])) / 2 if best + 1 < len(ranking.scores) else lowest - 1


def threshold_of(val_scores: Mapping[str, Any]) -> np.float64:
    """In log-odds. Where validation data chose none, it is a probability of one half."""
    return np.float64(val_scores.get(LOG_ODDS) or 0)


def threshold_scores(ranking: Ranking, val_scores: Mapping[str, Any] | None) -> Scores:
    threshold = threshold_of({LOG_ODDS: _best_threshold(ranking)} if val_scores is None else val_scores)
    above = np.count_nonzero(ranking.scores > threshold)
    hits, alerts = (float(ranking.hits[above - 1]), float(ranking.alerts[above - 1])) if above else (0.0, 0.0)
    positives = float(ranking.hits[-1])
    return {
        "precision": hits / alerts if alerts else None,
        "recall": hits / positives if positives else None,
        "f1": 2 * hits / (alerts + positives) if alerts + positives else None,
        "threshold": float(expit(threshold)),
        LOG_ODDS: float(threshold),
    }


def macro_f1(outcomes: np.ndarray) -> float | None:
    """`outcomes` is [3, classes]: hits, misses and false alerts. A class with none of them is left out."""
    mentions = outcomes[0] + outcomes.sum(axis=0)
    return float(np.mean(2 * outcomes[0, mentions > 0] / mentions[mentions > 0])) if mentions.any() else None
