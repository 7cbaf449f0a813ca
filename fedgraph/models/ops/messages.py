"""Generalised SpMM, SDDMM and segment reduction, with autograd.

A tensor has a row for each source, edge or target of a `CSR`, and rows broadcast against each other. On the CPU
no row is held per edge, unless it is the result. Empty neighbourhoods and segments give zeros. Among equal
messages, the first gets the gradient of a maximum or minimum.
"""

import math
import operator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedgraph.kernels import edgewise
from fedgraph.kernels.edgewise import Shape, spread
from fedgraph.models.ops.spmm import (
    CSR,
    Place,
    Role,
    array,
    averaged,
    check_rows,
    contract,
    on_kernels,
    per_edge,
    product,
    run,
)

Operation = Literal["add", "sub", "mul", "div"]
Reduction = Literal["sum", "mean", "max", "min"]

_OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_CODES = {"add": edgewise.ADD, "sub": edgewise.SUBTRACT, "mul": edgewise.MULTIPLY, "div": edgewise.DIVIDE}


def spmm(
    pattern: CSR,
    source: Tensor | None = None,
    edge: Tensor | None = None,
    op: Operation = "mul",
    reduce: Reduction = "sum",
) -> Tensor:
    """A row for each target: its edges' messages, reduced. A message is `source op edge`, or the one that is given."""
    _check_choice("op", op, *_OPERATIONS)
    _check_choice("reduce", reduce, "sum", "mean", "max", "min")
    a_at: Place = "edge" if source is None else "source"
    a, b = (edge, None) if source is None else (source, edge)
    if a is None:
        raise ValueError("give the sources' rows, the edges' rows or both")
    a, b, shape = _aligned(pattern, a, a_at, b, "edge")
    if reduce in ("max", "min"):
        return _extreme(pattern, a, a_at, op, b, shape, reduce == "max")
    if a_at == "source" and (b is None or (op == "mul" and math.prod(b.shape[1:]) == 1)):
        rows = a.reshape(len(a), math.prod(shape))
        return product(pattern, None if b is None else b.flatten(), rows, reduce == "mean").view(len(pattern), *shape)
    sums = _combined(pattern, Role("target", shape), a, a_at, op, b, "edge")
    return averaged(pattern, sums) if reduce == "mean" else sums


def sddmm(
    pattern: CSR,
    op: Operation | Literal["dot", "copy"],
    a: Tensor,
    b: Tensor | None = None,
    a_at: Place = "source",
    b_at: Place = "target",
) -> Tensor:
    """A row for each edge: `a op b`. `dot` sums the product over the last dimension, and `copy` takes no `b`."""
    _check_choice("op", op, *_OPERATIONS, "dot", "copy")
    if (b is None) != (op == "copy"):
        raise ValueError("op=copy takes one operand, and the others take two")
    a, b, shape = _aligned(pattern, a, a_at, b, b_at)
    if op == "dot" and shape:
        return contract(pattern, Role("edge", (*shape[:-1], 1)), a, a_at, b, b_at).squeeze(-1)
    return _combined(pattern, Role("edge", shape), a, a_at, op, b, b_at)


def segment_reduce(indptr: np.ndarray, x: Tensor, reduce: Reduction = "sum") -> Tensor:
    """Row i reduces `x[indptr[i]:indptr[i + 1]]`."""
    return spmm(CSR(indptr, np.arange(len(x)), len(x), x.device), x, reduce=reduce)


def _check_choice(name: str, given: str, *choices: str) -> None:
    if given not in choices:
        raise ValueError(f"{name}={given} is none of {', '.join(choices)}")


def _aligned(
    pattern: CSR, a: Tensor, a_at: Place, b: Tensor | None, b_at: Place
) -> tuple[Tensor, Tensor | None, Shape]:
    """The two with one type and equally many dimensions, and the shape to which their rows broadcast."""
    check_rows(pattern, a, a_at)
    if b is None:
        return a, None, tuple(a.shape[1:])
    check_rows(pattern, b, b_at)
    shape, dtype = np.broadcast_shapes(a.shape[1:], b.shape[1:]), torch.promote_types(a.dtype, b.dtype)
    a, b = (x.to(dtype).reshape(len(x), *[1] * (len(shape) + 1 - x.dim()), *x.shape[1:]) for x in (a, b))
    return a, b, shape


def _combined(pattern: CSR, result: Role, a: Tensor, a_at: Place, op: str, b: Tensor | None, b_at: Place) -> Tensor:
    if b is not None and op in ("add", "sub"):
        return contract(pattern, result, b if op == "add" else -b, b_at, onto=contract(pattern, result, a, a_at))
    if b is not None and op == "div":
        if b_at != "edge":  # a zero that no edge reads must not make its gradient NaN
            reads = pattern.counts if b_at == "target" else torch.bincount(pattern.columns, minlength=len(b))
            b = b.masked_fill((reads == 0).view(-1, *[1] * (b.dim() - 1)), 1)
        b = b.reciprocal()
    return contract(pattern, result, a, a_at, b, b_at)


def _extreme(pattern: CSR, a: Tensor, a_at: Place, op: str, b: Tensor | None, shape: Shape, largest: bool) -> Tensor:
    """Find the winning edges, and compute their messages again with autograd."""
    filled = pattern.counts.nonzero().flatten()
    with torch.no_grad():
        best = (_best_by_kernel if on_kernels(a) else _best_by_torch)(pattern, a, a_at, op, b, shape, largest)[filled]

    def picked(x: Tensor, rows: Tensor) -> Tensor:
        columns = torch.from_numpy(spread(x.shape[1:], shape)).to(x.device)
        return x.flatten().gather(0, (rows * math.prod(x.shape[1:]) + columns).flatten())

    messages = picked(a, pattern.columns[best] if a_at == "source" else best)
    if b is not None:
        messages = _OPERATIONS[op](messages, picked(b, best))
    return a.new_zeros(len(pattern), *shape).index_copy(0, filled, messages.view(len(filled), *shape))


def _best_by_kernel(
    pattern: CSR, a: Tensor, a_at: Place, op: str, b: Tensor | None, shape: Shape, largest: bool
) -> Tensor:
    def operand(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return array(x).reshape(len(x), math.prod(x.shape[1:])), spread(x.shape[1:], shape)

    best = np.zeros((len(pattern), math.prod(shape)), np.int64)
    second = (edgewise.COPY, *operand(a)) if b is None else (_CODES[op], *operand(b))
    work = len(pattern.indices) * best.shape[1]
    run(edgewise.best_edges, work, *pattern.arrays, a_at == "source", *operand(a), *second, largest, best)
    return torch.from_numpy(best)


def _best_by_torch(
    pattern: CSR, a: Tensor, a_at: Place, op: str, b: Tensor | None, shape: Shape, largest: bool
) -> Tensor:
    edges, width, messages = len(pattern.indices), math.prod(shape), per_edge(pattern, a, a_at)
    messages = (messages if b is None else _OPERATIONS[op](messages, b)).reshape(edges, width)
    rows = pattern.rows.unsqueeze(1).expand(edges, width)
    peaks = messages.new_zeros(len(pattern), width)
    peaks.scatter_reduce_(0, rows, messages, "amax" if largest else "amin", include_self=False)
    winning = (messages == peaks.gather(0, rows)) | messages.isnan()
    numbers = torch.arange(edges, device=a.device).unsqueeze(1).where(winning, edges)
    return numbers.new_zeros(peaks.shape).scatter_reduce_(0, rows, numbers, "amin", include_self=False)
