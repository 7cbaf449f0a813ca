"""A layer's input, which may be dense or sparse rows, and its products with weights and with edges.

Dropout whose draws follow keys: a row is masked alike at every client.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedgraph.graph.columns import Column, SparseRows
from fedgraph.kernels.draws import drop, where_positive
from fedgraph.kernels.hashing import stream
from fedgraph.kernels.runtime import frozen
from fedgraph.kernels.spmm import transposed
from fedgraph.models.ops.spmm import (
    CSR,
    LARGE,
    array,
    check_rows,
    fresh,
    multiply_array,
    on_kernels,
    product,
    run,
    tensor,
)


@dataclass(frozen=True, eq=False)
class SparseInput:
    """Sparse feature rows. They are never made dense: the first layer multiplies them as they are."""

    pattern: CSR
    values: Tensor

    def head(self, count: int) -> Self:
        indptr = self.pattern.indptr[: count + 1]
        pattern = CSR(indptr, self.pattern.indices[: indptr[-1]], self.pattern.width, self.pattern.device)
        return type(self)(pattern, self.values[: indptr[-1]])


Input = Tensor | SparseInput


def as_input(features: Column, device: torch.device) -> Input:
    if isinstance(features, SparseRows):
        pattern = CSR(features.indptr, features.indices, features.width, device)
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


class _Factor(NamedTuple):
    pattern: CSR
    values: Tensor | None
    mean: bool


class _SparseLinear(torch.autograd.Function):
    """Sparse matrices, the last first, times `weight.T`. On a small graph a call costs more than its arithmetic."""

    @staticmethod
    def forward(ctx: Any, factors: tuple[_Factor, ...], weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.factors, rows = factors, transposed(array(weight))
        for pattern, values, mean in reversed(factors):
            rows = multiply_array(pattern, values, mean, rows, False)
        if bias is not None:
            rows += array(bias)
        return torch.from_numpy(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor | None]:
        for_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        rows = array(grad)
        for pattern, values, mean in ctx.factors:
            rows = multiply_array(pattern, values, mean, rows, True)
        return None, torch.from_numpy(transposed(rows)), for_bias


def _sparse_linear(factors: tuple[_Factor, ...], weight: Tensor, bias: Tensor | None = None) -> Tensor:
    given = [factor.values for factor in factors if factor.values is not None]
    fitting = [factor.pattern.width for factor in factors] == [
        *(len(of.pattern) for of in factors[1:]),
        weight.shape[1],
    ]
    if fitting and on_kernels(weight) and all(of.dtype == weight.dtype and not of.requires_grad for of in given):
        for factor in factors:
            if factor.values is not None:
                check_rows(factor.pattern, factor.values, "edge")
        return _SparseLinear.apply(factors, weight, bias)
    rows = weight.T
    for pattern, values, mean in reversed(factors):
        rows = product(pattern, values, rows, mean)
    return rows if bias is None else rows + bias


def project(x: Input, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """x @ weight.T. It is added in place to `onto`, which must be a result that no gradient needs."""
    if isinstance(x, SparseInput):
        projected = _sparse_linear((_Factor(x.pattern, x.values, False),), weight)
        return projected if onto is None else onto.add_(projected)
    if onto is not None:
        return onto.addmm_(x, weight.T)
    large = x.shape[0] * max(weight.shape) >= LARGE and x.dim() == 2 and on_kernels(x)
    return _Linear.apply(x, weight) if large else torch.nn.functional.linear(x, weight)


def aggregates_first(pattern: CSR, x: Input, weight: Tensor) -> bool:
    """Whether (A @ x) @ weight.T takes fewer operations than A @ (x @ weight.T)."""
    (outputs, inputs), edges = weight.shape, len(pattern.indices)
    before, after = (edges + len(pattern) * outputs) * inputs, (edges + pattern.width * inputs) * outputs
    return isinstance(x, Tensor) and before < after


def aggregate_projected(
    pattern: CSR, values: Tensor | None, x: Input, weight: Tensor, mean: bool = False, bias: Tensor | None = None
) -> Tensor:
    """`product(pattern, values, x, mean) @ weight.T + bias`, in whichever order takes fewer operations."""
    if isinstance(x, SparseInput):
        return _sparse_linear((_Factor(pattern, values, mean), _Factor(x.pattern, x.values, False)), weight, bias)
    if aggregates_first(pattern, x, weight):
        out = project(product(pattern, values, x, mean), weight)
    else:
        out = product(pattern, values, project(x, weight), mean)
    return out if bias is None else out.add_(bias)


_WORK_A_DRAW = 4


def _dropped(x: Tensor, keys: np.ndarray, seed: np.uint64, rate: float, relu: bool) -> Tensor:
    out = fresh(x, *x.shape)
    run(drop, _WORK_A_DRAW * out.size, frozen(keys, np.int64), seed, float(rate), relu, array(x), out)
    return torch.from_numpy(out)


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: np.ndarray, seed: np.uint64, rate: float, relu: bool) -> Tensor:
        out = _dropped(x, keys, seed, rate, relu)
        ctx.keys, ctx.seed, ctx.rate = keys, seed, rate
        ctx.save_for_backward(out if relu else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if (result := ctx.saved_tensors[0]) is None:
            return _dropped(grad, ctx.keys, ctx.seed, ctx.rate, False), None, None, None, None
        out = fresh(grad, *grad.shape)
        run(where_positive, out.size, array(result), 1 / (1 - ctx.rate), array(grad), out)
        return torch.from_numpy(out), None, None, None, None


class Dropout(NamedTuple):
    rate: float
    step_seed: object

    def __call__(self, x: Tensor, keys: np.ndarray, purpose: str, relu: bool = False) -> Tensor:
        """`x` is [keys, width]. With `relu`, that comes first, in the same pass."""
        if self.rate == 0 and not (relu and x.numel() >= LARGE):
            return x.relu() if relu else x
        if len(keys) != len(x):
            raise ValueError(f"got {len(x)} rows for {len(keys)} keys")
        seed = stream(purpose, self.step_seed)
        if on_kernels(x):
            return _Drop.apply(x, keys, seed, self.rate, relu)
        mask = _dropped(torch.ones(x.shape, dtype=torch.float32), keys, seed, self.rate, False)
        return (x.relu() if relu else x) * mask.to(x)
