"""The objective of link prediction: whether an edge exists."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedgraph.training.objectives import histograms, ranking
from fedgraph.training.objectives.base import Columns, Objective, Scores, Sums


class LinkExistence(Objective):
    """Scores true edges against negatives. Outputs are [edges, 1 + negatives], with the edge's own score first.

    AUC and AP set each edge against one negative. MRR and Hits@k rank it among all, with ties broken at random.

    Args:
        triplet: Whether the loss compares an edge's score with each negative's, in place of binary cross-entropy.
        hits: The values of k for Hits@k.
    """

    def __init__(self, triplet: bool, hits: tuple[int, ...]) -> None:
        self._triplet = triplet
        self._hits = hits
        self.metrics = ("auc", "ap", "mrr", *(f"hits_at_{k}" for k in hits), "loss")

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        positive, negatives = outputs[:, :1], outputs[:, 1:]
        if self._triplet:
            return softplus(negatives - positive).mean(1).sum()
        return (softplus(-positive).sum() + softplus(negatives).mean(1).sum()) / 2

    def weight(self, labels: Tensor) -> float:
        return len(labels)

    def sums(self, outputs: Tensor, labels: Tensor) -> Sums:
        scores = outputs.numpy()
        ahead = (scores[:, 1:] > scores[:, :1]).sum(axis=1)
        tied = (scores[:, 1:] == scores[:, :1]).sum(axis=1) + 1
        harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, scores.shape[1] + 1))])
        positive = np.tile([[True], [False]], (len(scores), 1))
        return {
            "examples": np.array(len(scores)),
            "loss": np.array(float(self.loss(outputs.double(), labels))),
            "mrr": np.array(((harmonic[ahead + tied] - harmonic[ahead]) / tied).sum()),
            **{f"hits_at_{k}": np.array(((k - ahead) / tied).clip(0, 1).sum()) for k in self._hits},
            **histograms.build(scores[:, :2].reshape(-1, 1), positive, ~positive),
        }

    def empty_sums(self) -> Sums:
        return self.sums(torch.empty(0, 2), torch.empty(0))

    def scores(self, sums: Sums, val_scores: Mapping[str, Any] | None = None) -> Scores:
        if not (examples := int(sums["examples"])):
            return {}
        means = {name: float(sums[name] / examples) for name in self.metrics[2:]}
        return {**ranking.ranking_scores(histograms.rank(sums), None), **means, "examples": examples}

    def predictions(self, outputs: Tensor, val_scores: Mapping[str, Any]) -> Columns:
        """Return scores and probabilities. A triplet loss fixes only the scores' order, so it gives no probability."""
        scores = outputs[:, 0].double().numpy()
        return {"score": scores} | ({} if self._triplet else {"probability": np.exp(-np.logaddexp(0, -scores))})
