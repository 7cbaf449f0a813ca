"""A layer's input, which may be dense or sparse rows, and its products with weights and with edges."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedgraph.graph.columns import Column, SparseRows
from fedgraph.models.contraction import product
from fedgraph.models.pattern import Pattern, tensor

__all__ = [
    *("Input", "Pattern", "SparseInput", "aggregate_projected", "as_input"),
    *("head", "product", "project", "softmax", "tensor"),
]


@dataclass(frozen=True, eq=False)
class SparseInput:
    """Sparse feature rows. They are never made dense: the first layer multiplies them as they are."""

    pattern: Pattern
    values: Tensor

    def head(self, count: int) -> Self:
        indptr = self.pattern.indptr[: count + 1]
        pattern = Pattern(indptr, self.pattern.indices[: indptr[-1]], self.pattern.width, self.pattern.device)
        return type(self)(pattern, self.values[: indptr[-1]])


Input = Tensor | SparseInput


def as_input(features: Column, device: torch.device) -> Input:
    if isinstance(features, SparseRows):
        pattern = Pattern(features.indptr, features.indices, features.width, device)
        return SparseInput(pattern, tensor(features.values, device).float())
    return tensor(np.asarray(features), device).float()


def head(x: Input, count: int) -> Input:
    return x.head(count) if isinstance(x, SparseInput) else x[:count]


def project(x: Input, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """x @ weight.T. It is added in place to `onto`, which must be a result that no gradient needs."""
    if isinstance(x, Tensor):
        return x @ weight.T if onto is None else onto.addmm_(x, weight.T)
    projected = product(x.pattern, x.values, weight.T)
    return projected if onto is None else onto.add_(projected)


def aggregate_projected(
    pattern: Pattern, values: Tensor | None, x: Input, weight: Tensor, mean: bool = False
) -> Tensor:
    """`product(pattern, values, x, mean) @ weight.T`, in whichever order takes fewer operations."""
    (outputs, inputs), edges = weight.shape, len(pattern.indices)
    aggregating_first = (edges + len(pattern) * outputs) * inputs
    if isinstance(x, Tensor) and aggregating_first < (edges + pattern.width * inputs) * outputs:
        return product(pattern, values, x, mean) @ weight.T
    return product(pattern, values, project(x, weight), mean)
