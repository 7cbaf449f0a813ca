"""The decisions that a threshold makes, as counts, and the metrics that follow from those.

Counts are int64 [4, columns]: hits, misses, false alerts, and negatives that were let pass.
"""

from collections.abc import Mapping

import numpy as np

from fedgraph.training.objectives import histograms, ranking
from fedgraph.training.objectives.base import Scores


def count(alerted: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Return the counts of some decisions.

    Args:
        alerted: [examples, columns] marks the entries above the threshold.
        positive: Likewise, the positive entries.
        negative: Likewise, the negative entries. An entry in neither mask is left out.
    """
    outcomes = [positive & alerted, positive & ~alerted, negative & alerted, negative & ~alerted]
    return np.stack(outcomes).sum(axis=1, dtype=np.int64)


def estimate(sums: Mapping[str, np.ndarray], threshold: np.float64) -> np.ndarray:
    """Return the counts at `threshold` by the histograms in `sums`. `histograms.resolves` says if they are exact."""
    sizes = sums[histograms.SIZES].sum(axis=0)
    above = histograms.above(sums, threshold)
    return np.stack([above[:, 0], sizes[:, 0] - above[:, 0], above[:, 1], sizes[:, 1] - above[:, 1]])


def decision_scores(counts: np.ndarray, two_classes: bool) -> Scores:
    """Return every metric that depends on the threshold.

    Args:
        counts: Of at least one decision.
        two_classes: Whether the one column stands for two classes, over which `macro_f1` is then the mean.
    """
    hits, misses, false_alerts, passed = counts.sum(axis=1).tolist()
    alerts = hits + false_alerts
    positives = hits + misses
    by_class = np.hstack([counts, counts[::-1]]) if two_classes else counts
    return {
        "accuracy": (hits + passed) / (alerts + misses + passed),
        "macro_f1": ranking.macro_f1(by_class[:3]),
        "precision": hits / alerts if alerts else None,
        "recall": hits / positives if positives else None,
        "f1": 2 * hits / (alerts + positives) if alerts + positives else None,
        ranking.ALERTS: alerts,
    }
