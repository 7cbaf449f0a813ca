"""Sparse operations with autograd: our kernels on the CPU, and torch's own elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedgraph.graph.columns import Column, SparseRows
from fedgraph.kernels import frozen, spmm
from fedgraph.kernels.segments import segment_ids
from fedgraph.models.flops import add_flops


def tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """Without a copy, unless the array is read-only or the device is another."""
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where a sparse matrix has entries, as CSR."""

    indptr: np.ndarray
    indices: np.ndarray
    width: int
    device: torch.device

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @cached_property
    def rows(self) -> Tensor:
        """Each entry's row."""
        return tensor(segment_ids(self.indptr), self.device)

    @cached_property
    def columns(self) -> Tensor:
        return tensor(self.indices.astype(np.int64), self.device)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return frozen(self.indptr, np.int64), frozen(self.indices, np.int32)

    def apply(self, kernel: Callable[..., None], first: Tensor, second: Tensor, *shape: int) -> Tensor:
        out = second.new_zeros(shape)
        kernel(*self._arrays, frozen(first.detach().numpy()), frozen(second.detach().numpy()), out.numpy())
        add_flops(2 * len(self.indices) * second.shape[1])
        return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(values, x if values.requires_grad else None)
        return pattern.apply(spmm.gather_rows, values, x, len(pattern), x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        pattern, (values, x), (_, for_values, for_x) = ctx.pattern, ctx.saved_tensors, ctx.needs_input_grad
        return (
            None,
            pattern.apply(spmm.edge_dots, grad, x, len(values)) if for_values else None,
            pattern.apply(spmm.scatter_rows, values, grad, pattern.width, grad.shape[1]) if for_x else None,
        )


def product_by_torch(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    add_flops(2 * len(values) * x.shape[1] * (1 + values.requires_grad + x.requires_grad))
    messages = x.index_select(0, pattern.columns) * values.unsqueeze(1)
    return x.new_zeros(len(pattern), x.shape[1]).index_add(0, pattern.rows, messages)


def product(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    """[rows, F] from the sparse matrix with `values` at `pattern`, and x of [width, F]."""
    return _Product.apply(pattern, values, x) if x.is_cpu else product_by_torch(pattern, values, x)


def softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    """Normalise [entries, heads] over each row's entries."""
    rows, shape = pattern.rows, (len(pattern), scores.shape[1])
    peaks = scores.new_zeros(shape).scatter_reduce(
        0, rows.unsqueeze(1).expand_as(scores), scores.detach(), "amax", include_self=False
    )
    powers = (scores - peaks.index_select(0, rows)).exp()
    return powers / scores.new_zeros(shape).index_add(0, rows, powers).index_select(0, rows)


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


def project(x: Input, weight: Tensor) -> Tensor:
    """x @ weight.T"""
    return product(x.pattern, x.values, weight.T) if isinstance(x, SparseInput) else x @ weight.T


def aggregate_projected(pattern: Pattern, values: Tensor, x: Input, weight: Tensor) -> Tensor:
    """A @ x @ weight.T, in whichever order takes fewer operations."""
    outputs, inputs = weight.shape
    aggregating_first = (len(values) + len(pattern) * outputs) * inputs
    if isinstance(x, Tensor) and aggregating_first < (len(values) + pattern.width * inputs) * outputs:
        return product(pattern, values, x) @ weight.T
    return product(pattern, values, project(x, weight))
