"""The one operation behind sums over edges: for every edge, out += a * b, each at its source, itself or its target.

Its gradients are the same operation with the three in other roles.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedgraph.kernels import edgewise, spmm
from fedgraph.kernels.edgewise import Shape
from fedgraph.kernels.memory import room
from fedgraph.models.flops import add_flops
from fedgraph.models.pattern import Pattern, array, fresh, on_kernels, run

Place = Literal["source", "edge", "target"]
PLACES: tuple[Place, ...] = ("source", "edge", "target")


class Role(NamedTuple):
    """Where a tensor lies, and the shape of one row. The three rows of a contraction have equally many dimensions."""

    place: Place
    shape: Shape


def length(pattern: Pattern, place: Place) -> int:
    return pattern.width if place == "source" else len(pattern.indices) if place == "edge" else len(pattern)


def check_rows(pattern: Pattern, x: Tensor, place: Place) -> None:
    if place not in PLACES:
        raise ValueError(f"{place!r} is none of {', '.join(PLACES)}")
    if x.shape[0] != length(pattern, place):
        raise ValueError(f"got {x.shape[0]} rows for {length(pattern, place)} {place}s")


def per_edge(pattern: Pattern, x: Tensor, place: Place) -> Tensor:
    return x if place == "edge" else x.index_select(0, pattern.columns if place == "source" else pattern.rows)


def _by_torch(pattern: Pattern, roles: tuple[Role, ...], a: Tensor, b: Tensor | None, out: Tensor) -> None:
    terms = per_edge(pattern, a, roles[1].place)
    if b is not None:
        terms = terms * per_edge(pattern, b, roles[2].place)
    terms = terms.expand(len(terms), *torch.broadcast_shapes(terms.shape[1:], out.shape[1:]))
    terms = terms.sum_to_size(len(terms), *out.shape[1:])
    if roles[0].place == "edge":
        out += terms
    else:
        out.index_add_(0, pattern.columns if roles[0].place == "source" else pattern.rows, terms)


def _by_kernel(pattern: Pattern, roles: tuple[Role, ...], a: Tensor, b: Tensor | None, out: Tensor, work: int) -> None:
    strides = [tuple(math.prod(role.shape) * (role.place == place) for place in PLACES) for role in roles]
    if b is None:
        b, strides[2] = a.new_ones(1), (0, 0, 0)
    runs = edgewise.runs_of(*(role.shape for role in roles))
    flat = (array(x).reshape(-1) for x in (a, b, out))
    run(edgewise.contract, work, *pattern.arrays, tuple(strides), *runs, *flat)


class _Contraction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pattern: Pattern, roles: tuple[Role, ...], a: Tensor, b: Tensor | None, out: Tensor | None
    ) -> Tensor:
        ctx.pattern, ctx.roles = pattern, roles
        ctx.save_for_backward(a if ctx.needs_input_grad[3] else None, b if ctx.needs_input_grad[2] else None)
        shape = (length(pattern, roles[0].place), *roles[0].shape)
        work = len(pattern.indices) * math.prod(map(max, zip(*(role.shape for role in roles), strict=True)))
        add_flops(2 * work)
        if out is not None:
            ctx.mark_dirty(out)
        else:
            out = torch.from_numpy(fresh(a, *shape, zeroed=True)) if on_kernels(a) else a.new_zeros(shape)
        if on_kernels(a):
            _by_kernel(pattern, roles, a, b, out, work)
        else:
            _by_torch(pattern, roles, a, b, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (at_out, at_a, at_b), (a, b), (*_, for_a, for_b, for_out) = ctx.roles, ctx.saved_tensors, ctx.needs_input_grad
        return (
            None,
            None,
            _Contraction.apply(ctx.pattern, (at_a, at_out, at_b), grad, b, None) if for_a else None,
            _Contraction.apply(ctx.pattern, (at_b, at_out, at_a), grad, a, None) if for_b else None,
            grad if for_out else None,
        )


def contract(
    pattern: Pattern,
    result: Role,
    a: Tensor,
    a_at: Place,
    b: Tensor | None = None,
    b_at: Place = "edge",
    onto: Tensor | None = None,
) -> Tensor:
    """Rows broadcast, and are summed along the dimensions in which `result` has 1.

    Without `b` it is 1. `onto`, an earlier result, is added to in place.
    """
    b_shape = (1,) * len(result.shape) if b is None else tuple(b.shape[1:])
    return _Contraction.apply(pattern, (result, Role(a_at, tuple(a.shape[1:])), Role(b_at, b_shape)), a, b, onto)


def multiply_array(pattern: Pattern, values: Tensor | None, mean: bool, x: np.ndarray, transposed: bool) -> np.ndarray:
    """`product` or its transpose, without autograd or any check of shapes."""
    width = x.shape[1]
    out = room((pattern.width if transposed else len(pattern), width), x.dtype, zeroed=transposed)
    weights, work = np.empty(0, x.dtype) if values is None else array(values), len(pattern.indices) * width
    run(spmm.scatter_rows if transposed else spmm.gather_rows, work, *pattern.arrays, weights, mean, x, out)
    add_flops(2 * work)
    return out


def _multiply(pattern: Pattern, values: Tensor | None, mean: bool, x: Tensor, transposed: bool) -> Tensor:
    return torch.from_numpy(multiply_array(pattern, values, mean, array(x), transposed))


class _Product(torch.autograd.Function):
    """The commonest contraction, with kernels of its own: fixed weights and plain rows."""

    @staticmethod
    def forward(ctx: Any, pattern: Pattern, values: Tensor | None, mean: bool, x: Tensor, transposed: bool) -> Tensor:
        ctx.pattern, ctx.mean, ctx.transposed = pattern, mean, transposed
        ctx.save_for_backward(values)
        return _multiply(pattern, values, mean, x, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        multiply: Any = _Product.apply if torch.is_grad_enabled() else _multiply
        return None, None, None, multiply(ctx.pattern, *ctx.saved_tensors, ctx.mean, grad, not ctx.transposed), None


class _MeanAndHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.pattern = pattern
        return _multiply(pattern, None, True, x, False), x[: len(pattern)]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_mean: Tensor, of_head: Tensor) -> tuple[None, Tensor]:
        grad = _multiply(ctx.pattern, None, True, of_mean, True)
        grad[: len(of_head)] += of_head
        return None, grad


def mean_and_head(pattern: Pattern, x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each target's sources, and the targets' own rows, which are x's first. They share one gradient."""
    if not (on_kernels(x) and x.requires_grad):
        return product(pattern, None, x, True), x[: len(pattern)]
    check_rows(pattern, x, "source")
    return _MeanAndHead.apply(pattern, x)


def averaged(pattern: Pattern, sums: Tensor) -> Tensor:
    return sums / pattern.counts.clamp(min=1).view(-1, *[1] * (sums.dim() - 1))


def product(pattern: Pattern, values: Tensor | None, x: Tensor, mean: bool = False) -> Tensor:
    """[rows, F] from the sparse matrix with `values` (or ones) at `pattern`, and x of [width, F].

    `mean` divides each row by the number of its entries.
    """
    check_rows(pattern, x, "source")
    if values is not None:
        check_rows(pattern, values, "edge")
        values = values if values.dtype == x.dtype else values.to(x.dtype)
    if on_kernels(x) and (values is None or not values.requires_grad):
        multiply: Any = _Product.apply if x.requires_grad and torch.is_grad_enabled() else _multiply
        return multiply(pattern, values, mean, x, False)
    weights = None if values is None else values.unsqueeze(1)
    sums = contract(pattern, Role("target", (x.shape[1],)), x, "source", weights)
    return averaged(pattern, sums) if mean else sums
