"""Counting floating-point operations: those of torch's matrix products, and of our sparse ones.

The edges that a sparse operation runs over.

The one operation behind sums over edges: for every edge, out += a * b, each at its source, itself or its target.

Its gradients are the same operation with the three in other roles.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fedgraph.kernels import edgewise, spmm
from fedgraph.kernels.edgewise import Shape
from fedgraph.kernels.runtime import frozen, in_parts, room
from fedgraph.kernels.segments import segment_ids

_counting = threading.local()


def add_flops(count: int) -> None:
    if (counter := getattr(_counting, "counter", None)) is not None:
        counter.total += count


def is_counting() -> bool:
    """Whether this thread is in the pass that only counts, which must leave no trace and call no peer."""
    return getattr(_counting, "counter", None) is not None


class _Counter(TorchDispatchMode):
    """Torch's own `FlopCounterMode` hooks every module in the process, so it would see other clients."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        operation = torch.ops.aten.addmm if func.overloadpacket is torch.ops.aten.addmm_ else func.overloadpacket
        if (formula := flop_registry.get(operation)) is not None:
            self.total += formula(*args, **(kwargs or {}), out_val=out)
        return out


def count_flops(work: Callable[[], object]) -> int:
    _counting.counter = counter = _Counter()
    try:
        with counter:
            work()
    finally:
        _counting.counter = None
    return int(counter.total)


LARGE = 2**20  # numbers in a result, from which its memory matters more than a call into Python

_NUMBERS = {torch.float32: np.float32, torch.float64: np.float64}


def tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """Without a copy, unless the array is read-only or the device is another."""
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)


def array(x: Tensor) -> np.ndarray:
    # Each operation of torch lets go of the GIL, and a simulated client then waits to get it back.
    x = x.detach() if x.requires_grad and torch.is_grad_enabled() else x
    return (x if x.is_contiguous() else x.contiguous()).numpy()


def on_kernels(x: Tensor) -> bool:
    """Whether our kernels take this tensor. Any other is left to torch's own operations."""
    return x.is_cpu and x.dtype in _NUMBERS


def fresh(like: Tensor, *shape: int, zeroed: bool = False) -> np.ndarray:
    return room(shape, _NUMBERS[like.dtype], zeroed)


def run(job: Callable[..., None], work: int, *arguments: Any) -> None:
    """Call a kernel on no more threads than torch may use."""
    in_parts(torch.get_num_threads(), work, job, *arguments)


@dataclass(frozen=True, eq=False)
class CSR:
    """Where a sparse matrix has entries, as CSR of any integer type.

    As a graph it is bipartite: a row is a target, an entry an edge, and one of the `width` columns a source.
    """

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
    def counts(self) -> Tensor:
        """Each row's entries."""
        return tensor(np.diff(self.indptr).astype(np.int64), self.device)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """For kernels, which check no bounds."""
        indptr, indices = self.indptr, self.indices
        if indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
            raise ValueError(f"indptr must rise from 0 to {len(indices)}, the number of entries")
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.width:
            raise ValueError(f"the indices must be at least 0 and below the width, {self.width}")
        return frozen(indptr, np.int64), frozen(indices, np.int32 if self.width < 2**31 else np.int64)


Place = Literal["source", "edge", "target"]
PLACES: tuple[Place, ...] = ("source", "edge", "target")


class Role(NamedTuple):
    """Where a tensor lies, and the shape of one row. The three rows of a contraction have equally many dimensions."""

    place: Place
    shape: Shape


def length(pattern: CSR, place: Place) -> int:
    return pattern.width if place == "source" else len(pattern.indices) if place == "edge" else len(pattern)


def check_rows(pattern: CSR, x: Tensor, place: Place) -> None:
    if place not in PLACES:
        raise ValueError(f"{place!r} is none of {', '.join(PLACES)}")
    if x.shape[0] != length(pattern, place):
        raise ValueError(f"got {x.shape[0]} rows for {length(pattern, place)} {place}s")


def per_edge(pattern: CSR, x: Tensor, place: Place) -> Tensor:
    return x if place == "edge" else x.index_select(0, pattern.columns if place == "source" else pattern.rows)


def _by_torch(pattern: CSR, roles: tuple[Role, ...], a: Tensor, b: Tensor | None, out: Tensor) -> None:
    terms = per_edge(pattern, a, roles[1].place)
    if b is not None:
        terms = terms * per_edge(pattern, b, roles[2].place)
    terms = terms.expand(len(terms), *torch.broadcast_shapes(terms.shape[1:], out.shape[1:]))
    terms = terms.sum_to_size(len(terms), *out.shape[1:])
    if roles[0].place == "edge":
        out += terms
    else:
        out.index_add_(0, pattern.columns if roles[0].place == "source" else pattern.rows, terms)


def _by_kernel(pattern: CSR, roles: tuple[Role, ...], a: Tensor, b: Tensor | None, out: Tensor, work: int) -> None:
    strides = [tuple(math.prod(role.shape) * (role.place == place) for place in PLACES) for role in roles]
    if b is None:
        b, strides[2] = a.new_ones(1), (0, 0, 0)
    runs = edgewise.runs_of(*(role.shape for role in roles))
    flat = (array(x).reshape(-1) for x in (a, b, out))
    run(edgewise.contract, work, *pattern.arrays, tuple(strides), *runs, *flat)


class _Contraction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pattern: CSR, roles: tuple[Role, ...], a: Tensor, b: Tensor | None, out: Tensor | None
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
    pattern: CSR,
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


def multiply_array(pattern: CSR, values: Tensor | None, mean: bool, x: np.ndarray, transposed: bool) -> np.ndarray:
    """`product` or its transpose, without autograd or any check of shapes."""
    width = x.shape[1]
    out = room((pattern.width if transposed else len(pattern), width), x.dtype, zeroed=transposed)
    weights, work = np.empty(0, x.dtype) if values is None else array(values), len(pattern.indices) * width
    run(spmm.scatter_rows if transposed else spmm.gather_rows, work, *pattern.arrays, weights, mean, x, out)
    add_flops(2 * work)
    return out


def _multiply(pattern: CSR, values: Tensor | None, mean: bool, x: Tensor, transposed: bool) -> Tensor:
    return torch.from_numpy(multiply_array(pattern, values, mean, array(x), transposed))


class _Product(torch.autograd.Function):
    """The commonest contraction, with kernels of its own: fixed weights and plain rows."""

    @staticmethod
    def forward(ctx: Any, pattern: CSR, values: Tensor | None, mean: bool, x: Tensor, transposed: bool) -> Tensor:
        ctx.pattern, ctx.mean, ctx.transposed = pattern, mean, transposed
        ctx.save_for_backward(values)
        return _multiply(pattern, values, mean, x, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        multiply: Any = _Product.apply if torch.is_grad_enabled() else _multiply
        return None, None, None, multiply(ctx.pattern, *ctx.saved_tensors, ctx.mean, grad, not ctx.transposed), None


class _MeanAndHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: CSR, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.pattern = pattern
        return _multiply(pattern, None, True, x, False), x[: len(pattern)]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_mean: Tensor, of_head: Tensor) -> tuple[None, Tensor]:
        grad = _multiply(ctx.pattern, None, True, of_mean, True)
        grad[: len(of_head)] += of_head
        return None, grad


def mean_and_head(pattern: CSR, x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each target's sources, and the targets' own rows, which are x's first. They share one gradient."""
    if not (on_kernels(x) and x.requires_grad):
        return product(pattern, None, x, True), x[: len(pattern)]
    check_rows(pattern, x, "source")
    return _MeanAndHead.apply(pattern, x)


def averaged(pattern: CSR, sums: Tensor) -> Tensor:
    return sums / pattern.counts.clamp(min=1).view(-1, *[1] * (sums.dim() - 1))


def product(pattern: CSR, values: Tensor | None, x: Tensor, mean: bool = False) -> Tensor:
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
