"""Losses, metrics and predictions for each kind of label (docs/metrics.md)."""

from fedgraph.training.objectives.base import Columns, Objective, Scores, Sums, add_sums, flaw, is_better
from fedgraph.training.objectives.classification import Classification
from fedgraph.training.objectives.multilabel import Multilabel
from fedgraph.training.objectives.regression import Regression

__all__ = [
    "Classification",
    "Columns",
    "Multilabel",
    "Objective",
    "Regression",
    "Scores",
    "Sums",
    "add_sums",
    "flaw",
    "is_better",
]
