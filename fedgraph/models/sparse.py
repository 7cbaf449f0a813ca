"""A layer's input, which may be dense or sparse rows, and its products with weights and with edges."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedgraph.graph.columns import Column, SparseRows
from fedgraph.models.contraction import product
from fedgraph.models.pattern import LARGE, Pattern, fresh, on_kernels, tensor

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


class _Linear(torch.autograd.Function):
    """Torch would give the result and the input's gradient memory that is new to the process, in every step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out=torch.from_numpy(fresh(x, len(x), len(weight))))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (for_x, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return _Linear.apply(grad, weight.T) if for_x else None, grad.T @ x if for_weight else None


def project(x: Input, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """x @ weight.T. It is added in place to `onto`, which must be a result that no gradient needs."""
    if isinstance(x, SparseInput):
        projected = product(x.pattern, x.values, weight.T)
        return projected if onto is None else onto.add_(projected)
    if onto is not None:
        return onto.addmm_(x, weight.T)
    large = x.shape[0] * max(weight.shape) >= LARGE and x.dim() == 2 and on_kernels(x)
    return _Linear.apply(x, weight) if large else x @ weight.T


def aggregates_first(pattern: Pattern, x: Input, weight: Tensor) -> bool:
    """Whether (A @ x) @ weight.T takes fewer operations than A @ (x @ weight.T)."""
    (outputs, inputs), edges = weight.shape, len(pattern.indices)
    before, after = (edges + len(pattern) * outputs) * inputs, (edges + pattern.width * inputs) * outputs
    return isinstance(x, Tensor) and before < after


def aggregate_projected(
    pattern: Pattern, values: Tensor | None, x: Input, weight: Tensor, mean: bool = False
) -> Tensor:
    """`product(pattern, values, x, mean) @ weight.T`, in whichever order takes fewer operations."""
    if isinstance(x, Tensor) and aggregates_first(pattern, x, weight):
        return project(product(pattern, values, x, mean), weight)
    return product(pattern, values, project(x, weight), mean)
