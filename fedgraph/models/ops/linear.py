"""What a layer does to its input rows: project them, aggregate them over edges, and drop some of their entries.

The input of a first layer may be sparse. It is never made dense, but multiplied as it is. Or its rows may be
scattered, and are then summed where they lie.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedgraph.graph.columns import Column, ScatteredRows, SparseRows
from fedgraph.kernels import dense
from fedgraph.kernels.draws import drop, where_positive
from fedgraph.kernels.hashing import stream
from fedgraph.kernels.runtime import frozen
from fedgraph.kernels.transposing import transposed
from fedgraph.models.ops.by_torch import dropout_mask
from fedgraph.models.ops.spmm import (
    CSR,
    add_flops,
    array,
    first_rows,
    fresh,
    multiply_array,
    on_kernels,
    product,
    run,
    tensor,
)

LARGE = 2**20  # numbers in a result, from which its memory matters more than a call into Python
# With NUMBA_CPU_NAME set, the kernels are compiled for that processor, which may lack AVX-512.
_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512" and not numba.config.CPU_NAME
_SLAB = 1024  # the fewest rows whose part of a weight's gradient is summed apart
_MOST_SLABS = 32


class SparseMatrix(NamedTuple):
    """A sparse matrix with its values: feature rows, or a layer's weighted edges.

    Attributes:
        csr: Where its entries are.
        values: [entries] values, or None for ones.
        mean: Whether each row is divided by its number of entries.
    """

    csr: CSR
    values: Tensor | None
    mean: bool = False


Input = Tensor | SparseMatrix | ScatteredRows


def as_input(features: Column, device: torch.device) -> Input:
    """Convert a column of features to a layer's float32 input, which is sparse if the column is.

    Args:
        features: [nodes, F] features.
        device: Where the layer runs.
    """
    if isinstance(features, SparseRows):
        csr = CSR(features.indptr, features.indices, features.width, device)
        return SparseMatrix(csr, tensor(features.values, device).float())
    return tensor(np.asarray(features), device).float()


def head(x: Input, count: int) -> Input:
    """Return the first rows of an input. In a block, those are the targets.

    Args:
        x: Dense or sparse rows.
        count: How many to take.
    """
    if isinstance(x, Tensor):
        return x[:count]
    if isinstance(x, ScatteredRows):
        return first_rows(x, count)
    csr = x.csr.head(count)
    return SparseMatrix(csr, None if x.values is None else x.values[: len(csr.indices)], x.mean)


def _on_dense_kernels(x: Tensor, width: int) -> bool:
    """Whether `kernels.dense` beats torch at multiplying `x` into `width` columns."""
    return _WIDE_VECTORS and x.dtype == torch.float32 and min(x.shape[1], width) >= 16


class _Linear(torch.autograd.Function):
    """`project` for many rows, onto a tensor or else in reused memory. Torch would take new pages every step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, onto: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        out = torch.from_numpy(fresh(x, len(x), len(weight))) if onto is None else onto
        if onto is not None:
            ctx.mark_dirty(onto)
        if _on_dense_kernels(x, len(weight)):
            work = len(x) * weight.numel()
            offset = np.empty(0, np.float32) if bias is None else array(bias)
            run(dense.product, work, array(x), transposed(array(weight)), offset, onto is not None, array(out))
            add_flops(2 * work)
            return out
        out = torch.mm(x, weight.T, out=out) if onto is None else out.addmm_(x, weight.T)
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_onto, needs_bias = ctx.needs_input_grad
        grad_x = _Linear.apply(grad, weight.T, None, None) if needs_x else None
        grad_weight, grad_bias = _weight_gradient(x, grad) if needs_weight else (None, None)
        if needs_bias and grad_bias is None:
            grad_bias = grad.sum(0)
        return grad_x, grad_weight, grad if needs_onto else None, grad_bias if needs_bias else None


def _weight_gradient(x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    """`grad.T @ x`, and `grad.sum(0)` where the same pass gives it.

    For many rows, threads each sum some slabs of them, and the slabs' sums are added in order.
    """
    slabs = min(len(x) // max(_SLAB, 8 * x.shape[1]), _MOST_SLABS)
    if slabs < 2 or torch.is_grad_enabled() or not _on_dense_kernels(x, grad.shape[1]):
        return grad.T @ x, None
    sums = fresh(x, slabs, x.shape[1] + 1, grad.shape[1])
    work = x.numel() * grad.shape[1]
    run(dense.transposed_product, work, array(x), array(grad), sums)
    add_flops(2 * work)
    total = sums.sum(0)
    return torch.from_numpy(transposed(total[:-1])), torch.from_numpy(total[-1].copy())


def _times_factors(factors: tuple[SparseMatrix, ...], weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = transposed(array(weight))
    for csr, values, mean in reversed(factors):
        rows = multiply_array(csr, values, mean, rows, False)
    if bias is not None:
        rows += array(bias)
    return torch.from_numpy(rows)


class _SparseLinear(torch.autograd.Function):
    """Sparse matrices, the last first, times `weight.T`. On a small graph a call costs more than its arithmetic."""

    @staticmethod
    def forward(ctx: Any, factors: tuple[SparseMatrix, ...], weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.factors = factors
        return _times_factors(factors, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor | None]:
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        rows = array(grad)
        for csr, values, mean in ctx.factors:
            rows = multiply_array(csr, values, mean, rows, True)
        return None, torch.from_numpy(transposed(rows)), grad_bias


def _suit_kernels(factors: tuple[SparseMatrix, ...], weight: Tensor) -> bool:
    """Whether the operands of `_sparse_linear` fit together, are of one type, and only `weight` needs a gradient."""
    height = weight.shape[1]
    for csr, values, _ in reversed(factors):
        if csr.width != height or (values is not None and (values.dtype != weight.dtype or values.requires_grad)):
            return False
        if values is not None:
            csr.check_rows(values, "edge")
        height = len(csr)
    return on_kernels(weight)


def _sparse_linear(factors: tuple[SparseMatrix, ...], weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The product of `factors` and `weight.T`, plus `bias`: in one autograd call where the kernels take them."""
    if _suit_kernels(factors, weight):
        return (_SparseLinear.apply if torch.is_grad_enabled() else _times_factors)(factors, weight, bias)
    rows = weight.T
    for csr, values, mean in reversed(factors):
        rows = product(csr, values, rows, mean)
    return rows if bias is None else rows + bias


def _fit_together(x: Tensor, weight: Tensor, onto: Tensor | None, bias: Tensor | None) -> bool:
    """Whether the operands of `project` are as a kernel, which checks nothing, assumes."""
    if x.dim() != 2 or not on_kernels(x) or weight.dtype != x.dtype or weight.shape[1] != x.shape[1]:
        return False
    if bias is not None and (bias.dtype != x.dtype or bias.shape != (len(weight),)):
        return False
    return onto is None or (onto.dtype == x.dtype and onto.shape == (len(x), len(weight)) and onto.is_contiguous())


def project(x: Input, weight: Tensor, onto: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`.

    Args:
        x: [rows, inputs], dense or sparse.
        weight: [outputs, inputs].
        onto: A tensor to add the result to, in place. It must be a result that no gradient needs.
        bias: [outputs], if any.
    """
    if isinstance(x, ScatteredRows):
        x = first_rows(x, x.shape[0])
    if isinstance(x, SparseMatrix):
        out = _sparse_linear((x,), weight)
        out = out if onto is None else onto.add_(out)
    elif x.shape[0] * max(weight.shape) >= LARGE and _fit_together(x, weight, onto, bias):
        return _Linear.apply(x, weight, onto, bias)
    else:
        out = torch.nn.functional.linear(x, weight) if onto is None else onto.addmm_(x, weight.T)
    return out if bias is None else out.add_(bias)


def aggregates_first(csr: CSR, x: Input, weight: Tensor) -> bool:
    """Return whether `(A @ x) @ weight.T` takes fewer operations than `A @ (x @ weight.T)`.

    Args:
        csr: The entries of A.
        x: [sources, inputs]. Sparse rows are always projected first.
        weight: [outputs, inputs].
    """
    outputs, inputs = weight.shape
    before = (len(csr.indices) + len(csr) * outputs) * inputs
    after = (len(csr.indices) + csr.width * inputs) * outputs
    return not isinstance(x, SparseMatrix) and before < after


def aggregate_projected(
    csr: CSR, values: Tensor | None, x: Input, weight: Tensor, mean: bool = False, bias: Tensor | None = None
) -> Tensor:
    """Return `A @ x @ weight.T + bias`, multiplied in whichever order takes fewer operations.

    Args:
        csr: The entries of A.
        values: [edges] values of A, or None for ones.
        x: [sources, inputs], dense or sparse.
        weight: [outputs, inputs].
        mean: Whether to divide each row of A by its number of entries.
        bias: [outputs], if any.
    """
    if isinstance(x, SparseMatrix):
        return _sparse_linear((SparseMatrix(csr, values, mean), x), weight, bias)
    if aggregates_first(csr, x, weight):
        return project(product(csr, values, x, mean), weight, bias=bias)
    out = product(csr, values, project(x, weight), mean)
    return out if bias is None else out.add_(bias)


_WORK_PER_DRAW = 4


def _dropped(x: Tensor, keys: np.ndarray, seed: np.uint64, rate: float, relu: bool) -> Tensor:
    out = fresh(x, *x.shape)
    run(drop, _WORK_PER_DRAW * out.size, frozen(keys, np.int64), seed, float(rate), relu, array(x), out)
    return torch.from_numpy(out)


class _Drop(torch.autograd.Function):
    """Dropout that stores no mask. The backward pass draws it again, or reads it off the ReLU's result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: np.ndarray, seed: np.uint64, rate: float, relu: bool) -> Tensor:
        out = _dropped(x, keys, seed, rate, relu)
        ctx.draw = (keys, seed, rate)
        ctx.save_for_backward(out if relu else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        keys, seed, rate = ctx.draw
        if (result := ctx.saved_tensors[0]) is None:
            return _dropped(grad, keys, seed, rate, False), None, None, None, None
        out = fresh(grad, *grad.shape)
        run(where_positive, out.size, array(result), 1 / (1 - rate), array(grad), out)
        return torch.from_numpy(out), None, None, None, None


class Dropout(NamedTuple):
    """Dropout whose mask follows the rows' keys, so that a row is masked alike at every client.

    Attributes:
        rate: The probability of a zero. It is 0 in evaluation.
        step_seed: What the mask depends on besides the keys: the step, and usually the layer.
    """

    rate: float
    step_seed: object

    def __call__(self, x: Tensor, keys: np.ndarray, purpose: str, relu: bool = False) -> Tensor:
        """Return the rows with dropout applied.

        Args:
            x: [rows, width] input.
            keys: [rows] keys.
            purpose: A label that keeps the masks of one layer apart.
            relu: Whether to apply a ReLU first, in the same pass.
        """
        if self.rate == 0 and not (relu and x.numel() >= LARGE):
            return x.relu() if relu else x
        if len(keys) != len(x):
            raise ValueError(f"got {len(x)} rows for {len(keys)} keys")
        seed = stream(purpose, self.step_seed)
        if on_kernels(x):
            return _Drop.apply(x, keys, seed, self.rate, relu)
        x = x.relu() if relu else x
        if self.rate == 0:
            return x
        mask = dropout_mask(tensor(keys.astype(np.int64, copy=False), x.device), int(seed), self.rate, x.shape[1])
        return (x * mask).mul_(1 / (1 - self.rate))
