"""Message passing in DGL's style, with autograd: generalised SpMM, SDDMM and edge softmax.

A tensor has a row for each source, edge or target of a `CSR`, and rows broadcast against each other. No row is held for
each edge, unless it is the result. Empty neighbourhoods give zeros. Among equal messages, the first gets the
gradient of a maximum or minimum.
"""

import math
import operator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedgraph.kernels import edgewise
from fedgraph.kernels.edgewise import Shape, spread
from fedgraph.kernels.softmax import normalise, score_gradients, subtract_max
from fedgraph.models.ops.by_torch import Place
from fedgraph.models.ops.spmm import CSR, Role, array, contract, fresh, on_kernels, product, run, tensor

Operation = Literal["add", "sub", "mul", "div"]
Reduction = Literal["sum", "mean", "max", "min"]

_OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_CODES = {"add": edgewise.ADD, "sub": edgewise.SUBTRACT, "mul": edgewise.MULTIPLY, "div": edgewise.DIVIDE}


def spmm(
    csr: CSR,
    source: Tensor | None = None,
    edge: Tensor | None = None,
    op: Operation = "mul",
    reduce: Reduction = "sum",
) -> Tensor:
    """Reduce the messages of each target's edges, giving a row for each target.

    Args:
        csr: The edges.
        source: A row for each source.
        edge: A row for each edge.
        op: A message is `source op edge`, or the one of the two that is given.
        reduce: How a target's messages are combined.
    """
    _check_choice("op", op, *_OPERATIONS)
    _check_choice("reduce", reduce, "sum", "mean", "max", "min")
    a_at: Place = "edge" if source is None else "source"
    a, b = (edge, None) if source is None else (source, edge)
    if a is None:
        raise ValueError("give the sources' rows, the edges' rows or both")
    a, b, shape = _aligned(csr, a, a_at, b, "edge")
    if reduce in ("max", "min"):
        return _extreme(csr, a, a_at, op, b, shape, reduce == "max")
    if a_at == "source" and (b is None or (op == "mul" and math.prod(b.shape[1:]) == 1)):
        rows = a.reshape(len(a), math.prod(shape))
        return product(csr, None if b is None else b.flatten(), rows, reduce == "mean").view(len(csr), *shape)
    sums = _combined(csr, Role("target", shape), a, a_at, op, b, "edge")
    return csr.averaged(sums) if reduce == "mean" else sums


def sddmm(
    csr: CSR,
    op: Operation | Literal["dot", "copy"],
    a: Tensor,
    b: Tensor | None = None,
    a_at: Place = "source",
    b_at: Place = "target",
) -> Tensor:
    """Compute `a op b` for each edge, giving a row for each edge.

    Args:
        csr: The edges.
        op: The operation. `dot` sums the product over the last dimension, and `copy` takes no `b`.
        a: The first operand.
        b: The second operand.
        a_at: Whether `a` has a row for each source, edge or target.
        b_at: The same for `b`.
    """
    _check_choice("op", op, *_OPERATIONS, "dot", "copy")
    if (b is None) != (op == "copy"):
        raise ValueError("op=copy takes one operand, and the others take two")
    a, b, shape = _aligned(csr, a, a_at, b, b_at)
    if op == "dot" and shape:
        return contract(csr, Role("edge", (*shape[:-1], 1)), a, a_at, b, b_at).squeeze(-1)
    return _combined(csr, Role("edge", shape), a, a_at, op, b, b_at)


def _check_choice(name: str, given: str, *choices: str) -> None:
    if given not in choices:
        raise ValueError(f"{name}={given} is none of {', '.join(choices)}")


def _aligned(csr: CSR, a: Tensor, a_at: Place, b: Tensor | None, b_at: Place) -> tuple[Tensor, Tensor | None, Shape]:
    """The two with one type and equally many dimensions, and the shape to which their rows broadcast."""
    csr.check_rows(a, a_at)
    if b is None:
        return a, None, tuple(a.shape[1:])
    csr.check_rows(b, b_at)
    shape = np.broadcast_shapes(a.shape[1:], b.shape[1:])
    dtype = torch.promote_types(a.dtype, b.dtype)
    a, b = (x.to(dtype).reshape(len(x), *[1] * (len(shape) + 1 - x.dim()), *x.shape[1:]) for x in (a, b))
    return a, b, shape


def _combined(csr: CSR, result: Role, a: Tensor, a_at: Place, op: str, b: Tensor | None, b_at: Place) -> Tensor:
    """The sums of `a op b` in the role `result`, written as contractions."""
    if b is not None and op in ("add", "sub"):
        return contract(csr, result, a, a_at).add(contract(csr, result, b if op == "add" else -b, b_at))
    if b is not None and op == "div":
        if b_at != "edge":  # a zero that no edge reads must not make its gradient NaN
            reads = np.diff(csr.indptr) if b_at == "target" else np.bincount(csr.indices, minlength=len(b))
            b = b.masked_fill(tensor(reads == 0, b.device).view(-1, *[1] * (b.dim() - 1)), 1)
        b = b.reciprocal()
    return contract(csr, result, a, a_at, b, b_at)


def _extreme(csr: CSR, a: Tensor, a_at: Place, op: str, b: Tensor | None, shape: Shape, largest: bool) -> Tensor:
    """Find the winning edges, and compute their messages again with autograd."""
    filled = tensor(np.flatnonzero(np.diff(csr.indptr)), a.device)
    with torch.no_grad():
        best = (_best_by_kernel if on_kernels(a) else _best_by_torch)(csr, a, a_at, op, b, shape, largest)[filled]

    def picked(x: Tensor, rows: Tensor) -> Tensor:
        columns = tensor(spread(x.shape[1:], shape), x.device)
        return x.flatten().gather(0, (rows * math.prod(x.shape[1:]) + columns).flatten())

    messages = picked(a, csr.on_device.columns[best] if a_at == "source" else best)
    if b is not None:
        messages = _OPERATIONS[op](messages, picked(b, best))
    return a.new_zeros(len(csr), *shape).index_copy(0, filled, messages.view(len(filled), *shape))


def _best_by_kernel(csr: CSR, a: Tensor, a_at: Place, op: str, b: Tensor | None, shape: Shape, largest: bool) -> Tensor:
    def operand(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return array(x).reshape(len(x), math.prod(x.shape[1:])), spread(x.shape[1:], shape)

    best = np.zeros((len(csr), math.prod(shape)), np.int64)
    second = (edgewise.COPY, *operand(a)) if b is None else (_CODES[op], *operand(b))
    work = len(csr.indices) * best.shape[1]
    run(edgewise.best_edges, work, *csr.arrays, a_at == "source", *operand(a), *second, largest, best)
    return torch.from_numpy(best)


def _best_by_torch(csr: CSR, a: Tensor, a_at: Place, op: str, b: Tensor | None, shape: Shape, largest: bool) -> Tensor:
    def messages(edges: slice) -> Tensor:
        rows = csr.on_device.per_edge(a, a_at, edges)
        return (rows if b is None else _OPERATIONS[op](rows, b[edges])).reshape(len(rows), math.prod(shape))

    return csr.on_device.best_edges(messages, math.prod(shape), largest)


_WORK_PER_SCORE = 8


class _Softmax(torch.autograd.Function):
    """Edge softmax on the kernels, of `scores` or of GAT's `sending` and `receiving`. The unused ones have no rows."""

    @staticmethod
    def forward(ctx: Any, csr: CSR, scores: Tensor, sending: Tensor, receiving: Tensor, slope: float) -> Tensor:
        out = fresh(scores, len(csr.indices), scores.shape[1])
        work = _WORK_PER_SCORE * out.size
        alpha = torch.from_numpy(out)
        run(subtract_max, work, *csr.arrays, array(scores), array(sending), array(receiving), slope, out)
        alpha.exp_()
        run(normalise, work, csr.arrays[0], out)
        ctx.csr = csr
        ctx.slope = slope
        ctx.save_for_backward(alpha, sending, receiving)
        return alpha

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out = fresh(grad, *grad.shape)
        alpha, sending, receiving = map(array, ctx.saved_tensors)
        arrays = (*ctx.csr.arrays, alpha, array(grad), sending, receiving)
        run(score_gradients, _WORK_PER_SCORE * out.size, *arrays, ctx.slope, out)
        scores = torch.from_numpy(out)
        if ctx.needs_input_grad[1]:
            return None, scores, None, None, None
        sums = (contract(ctx.csr, Role(place, out.shape[1:]), scores, "edge") for place in ("source", "target"))
        return None, None, *sums, None


class _SoftmaxByTorch(torch.autograd.Function):
    """Edge softmax of [edges, heads] scores, which keeps only its result for the backward pass."""

    @staticmethod
    def forward(ctx: Any, csr: CSR, scores: Tensor) -> Tensor:
        alpha = csr.on_device.softmax(scores)
        ctx.csr = csr
        ctx.save_for_backward(alpha)
        return alpha

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        (alpha,) = ctx.saved_tensors
        means = contract(ctx.csr, Role("target", tuple(alpha.shape[1:])), alpha, "edge", grad)
        return None, alpha * (grad - ctx.csr.on_device.per_edge(means, "target"))


def softmax(csr: CSR, scores: Tensor) -> Tensor:
    """Normalise scores over each target's edges.

    Args:
        csr: The edges.
        scores: [edges, ...] scores.
    """
    csr.check_rows(scores, "edge")
    flat = scores.reshape(len(scores), math.prod(scores.shape[1:]))
    if not on_kernels(scores):
        return _SoftmaxByTorch.apply(csr, flat).view(scores.shape)
    none = flat.new_empty(0, flat.shape[1])
    return _Softmax.apply(csr, flat, none, none, 1.0).view(scores.shape)


def attention(csr: CSR, sending: Tensor, receiving: Tensor, slope: float = 0.2) -> Tensor:
    """Return GAT's [edges, heads] coefficients: the softmax of `leaky_relu(sending[source] + receiving[target])`.

    Only the result is stored for each edge.

    Args:
        csr: The edges.
        sending: [sources, heads] terms.
        receiving: [targets, heads] terms.
        slope: The leaky ReLU's negative slope.
    """
    if not on_kernels(sending) or sending.shape[1:] != receiving.shape[1:] or slope > 1:
        return softmax(csr, torch.nn.functional.leaky_relu(sddmm(csr, "add", sending, receiving), slope))
    csr.check_rows(sending, "source")
    csr.check_rows(receiving, "target")
    none = sending.new_empty(0, sending.shape[1])
    return _Softmax.apply(csr, none, sending, receiving.to(sending.dtype), float(slope))
