"""Losses and metrics. Metrics come from sums that add up over clients, so pooling them is exact."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

Sums = dict[str, np.ndarray]
Scores = dict[str, float | None]


def add_sums(parts: list[Sums]) -> Sums:
    return {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}


class Objective:
    """`metrics` are those that can pick the best round, the default first."""

    metrics: ClassVar[tuple[str, ...]]

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The sum over the examples."""
        raise NotImplementedError

    def weight(self, labels: Tensor) -> float:
        """What `loss` is divided by to give a mean: the number of examples, or their class weights' sum."""
        return len(labels)

    def sums(self, outputs: Tensor, labels: Tensor) -> Sums:
        raise NotImplementedError

    def empty_sums(self) -> Sums:
        """The sums of no example. Those that a client reports must have these names and shapes."""
        raise NotImplementedError

    def scores(self, sums: Sums) -> Scores:
        """Empty if the sums cover no example."""
        raise NotImplementedError


def is_better(metric: str, score: float, best: float) -> bool:
    return score < best if metric in ("loss", "rmse", "mae") else score > best


class Classification(Objective):
    metrics = ("accuracy", "macro_f1", "loss")

    def __init__(self, classes: int, class_weights: np.ndarray | None) -> None:
        self._classes = classes
        self._weights = None if class_weights is None else torch.tensor(class_weights, dtype=torch.float32)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        weights = None if self._weights is None else self._weights.to(outputs.device)
        return torch.nn.functional.cross_entropy(outputs, labels, weights, reduction="sum")

    def weight(self, labels: Tensor) -> float:
        return len(labels) if self._weights is None else float(self._weights[labels.cpu()].sum())

    def sums(self, outputs: Tensor, labels: Tensor) -> Sums:
        actual, predicted = labels.numpy(), outputs.argmax(1).numpy()
        counted = {"actual": actual, "predicted": predicted, "correct": actual[actual == predicted]}
        loss = torch.nn.functional.cross_entropy(outputs.double(), labels, reduction="sum")
        return {"loss": loss.numpy()} | {name: np.bincount(of, minlength=self._classes) for name, of in counted.items()}

    def empty_sums(self) -> Sums:
        return self.sums(torch.empty(0, self._classes), torch.empty(0, dtype=torch.int64))

    def scores(self, sums: Sums) -> Scores:
        if not (examples := int(sums["actual"].sum())):
            return {}
        mentions = sums["actual"] + sums["predicted"]
        return {
            "accuracy": float(sums["correct"].sum() / examples),
            "macro_f1": float(np.mean(2 * sums["correct"][mentions > 0] / mentions[mentions > 0])),
            "loss": float(sums["loss"] / examples),
            "examples": examples,
        }
