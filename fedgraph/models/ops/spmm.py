"""Sparse matrix products with autograd: `CSR`, the edges that a layer reads, and the sums over them.

`product` is the common case, a matrix with fixed weights times dense rows. `contract` is the general one, and stands
behind every other sum over edges. The file opens with the helpers that pass tensors to the kernels, and ends with the
count of floating-point operations, to which each product adds.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fedgraph.graph.columns import ScatteredRows
from fedgraph.kernels import edgewise, spmm
from fedgraph.kernels.edgewise import Shape
from fedgraph.kernels.runtime import allocate, frozen, in_parts
from fedgraph.kernels.segments import all_below, pick, rises_to
from fedgraph.models.ops.by_torch import DeviceCSR, Place
from fedgraph.models.ops.transfers import upload

PLACES: tuple[Place, ...] = ("source", "edge", "target")

_NUMBERS = {torch.float32: np.float32, torch.float64: np.float64}


def tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """Return an array as a tensor, without a copy unless the array is read-only or the device is not the CPU.

    Args:
        array: The values.
        device: Where the tensor is to be.
    """
    if device.type == "cuda":
        return upload(array, device)
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)


def array(x: Tensor) -> np.ndarray:
    """Return a tensor as a contiguous array for a kernel, without a copy where possible.

    Args:
        x: A tensor on the CPU.
    """
    # Each operation of torch lets go of the GIL, and a simulated client then waits to get it back.
    x = x.detach() if x.requires_grad and torch.is_grad_enabled() else x
    return (x if x.is_contiguous() else x.contiguous()).numpy()


def on_kernels(x: Tensor) -> bool:
    """Return whether our kernels take a tensor: float32 or float64 on the CPU. Torch's operations take any other.

    Args:
        x: The tensor.
    """
    return x.is_cpu and x.dtype in _NUMBERS


def fresh(like: Tensor, *shape: int, zeroed: bool = False) -> np.ndarray:
    """Allocate the array for a kernel's result, in reused memory if it is large.

    Args:
        like: A tensor of the type wanted.
        *shape: The array's shape.
        zeroed: Whether to fill it with zeros.
    """
    return allocate(shape, _NUMBERS[like.dtype], zeroed)


def run(job: Callable[..., None], work: int, *arguments: Any, **options: int) -> None:
    """Call a kernel on no more threads than torch may use.

    Args:
        job: A kernel that takes `(part, parts)` first.
        work: The number of multiplications in all.
        *arguments: The kernel's other arguments.
        **options: As for `in_parts`.
    """
    in_parts(torch.get_num_threads(), work, job, *arguments, **options)


@dataclass(frozen=True, eq=False)
class CSR:
    """The positions of a sparse matrix's entries, in compressed sparse row form.

    As a graph it is bipartite: a row is a target, an entry is an edge, and a column is a source.

    Attributes:
        indptr: [rows + 1] offsets, of any integer type.
        indices: [entries] columns, of any integer type.
        width: The number of columns.
        device: Where the tensors derived from it are kept.
    """

    indptr: np.ndarray
    indices: np.ndarray
    width: int
    device: torch.device

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @cached_property
    def on_device(self) -> DeviceCSR:
        """The same as tensors on `device`, for torch's operations."""
        kind = np.int32 if max(len(self), len(self.indices), self.width) < 2**31 - 1 else np.int64
        indptr, indices = (tensor(part.astype(kind, copy=False), self.device) for part in self.arrays)
        return DeviceCSR(indptr, indices, self.width)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """`indptr` and `indices` for the kernels, validated here because those check no bounds."""
        indptr = frozen(self.indptr, np.int64)
        indices = frozen(self.indices, np.int32 if self.indices.dtype == np.int32 else np.int64)
        if not rises_to(indptr, len(indices)):
            raise ValueError(f"indptr must rise from 0 to {len(indices)}, the number of entries")
        if not all_below(indices, self.width):
            raise ValueError(f"the indices must be at least 0 and below the width, {self.width}")
        narrow = np.int32 if self.width < 2**31 else np.int64
        return indptr, indices if indices.dtype == narrow else frozen(indices, narrow)

    def head(self, count: int) -> "CSR":
        """Return the first `count` rows. The last result is kept, since evaluation asks for it in each round."""
        if (kept := vars(self).get("_head")) is None or len(kept) != count:
            indptr = self.indptr[: count + 1]
            kept = vars(self)["_head"] = CSR(indptr, self.indices[: indptr[-1]], self.width, self.device)
        return kept

    def count(self, place: Place) -> int:
        """Return the number of sources, edges or targets.

        Args:
            place: Which of the three.
        """
        if place == "source":
            return self.width
        return len(self.indices) if place == "edge" else len(self)

    def check_rows(self, x: Tensor | ScatteredRows, place: Place) -> None:
        """Raise ValueError unless a tensor has one row for each source, edge or target.

        Args:
            x: The tensor.
            place: What its rows stand for.
        """
        if place not in PLACES:
            raise ValueError(f"{place!r} is none of {', '.join(PLACES)}")
        if x.shape[0] != self.count(place):
            raise ValueError(f"got {x.shape[0]} rows for {self.count(place)} {place}s")

    def averaged(self, sums: Tensor) -> Tensor:
        """Turn sums over each target's edges into means. A target without edges keeps its zeros.

        Args:
            sums: [targets, ...] sums.
        """
        return sums / self.on_device.counts.clamp(min=1).view(-1, *[1] * (sums.dim() - 1))


class Role(NamedTuple):
    """The part that a tensor plays in `contract`.

    Attributes:
        place: Whether it has a row for each source, edge or target.
        shape: The shape of one row. The three rows of a contraction have equally many dimensions.
    """

    place: Place
    shape: Shape


def _scatter(work: int, csr: CSR, weights: np.ndarray, mean: bool, x: np.ndarray, out: np.ndarray) -> None:
    """Run `scatter_rows`. Each thread first picks out its edges, which pays only for wide rows or beyond the cache."""
    pays = out.shape[1] >= 256 or out.size >= 2**21
    run(spmm.scatter_rows, work if pays else 0, *csr.arrays, weights, mean, x, out, parts_each=1)


def _heads(roles: tuple[Role, ...]) -> int:
    """The number of heads if the roles are those of attention, or else 0.

    In attention, source and target have rows of one shape, and an edge has one number for each head of such a row.
    """
    shapes = dict(roles)
    if len(shapes) < len(PLACES) or shapes["source"] != shapes["target"] or not shapes["source"]:
        return 0
    head_shape = shapes["source"][:-1]
    return math.prod(head_shape) if shapes["edge"] == (*head_shape, 1) else 0


def _attention_by_kernel(csr: CSR, roles: tuple[Role, ...], a: Tensor, b: Tensor, out: Tensor, work: int) -> None:
    """Attention's weighted sum, or one of its two gradients."""
    at = {
        role.place: array(x).reshape(len(x), math.prod(role.shape)) for role, x in zip(roles, (out, a, b), strict=True)
    }
    if roles[0].place == "target":
        run(spmm.gather_rows, work, *csr.arrays, at["edge"], False, at["source"], at["target"])
    elif roles[0].place == "source":
        _scatter(work, csr, at["edge"], False, at["target"], at["source"])
    else:
        run(spmm.dot_rows, work, *csr.arrays, at["source"], at["target"], at["edge"])


def _by_kernel(csr: CSR, roles: tuple[Role, ...], a: Tensor, b: Tensor | None, out: Tensor, work: int) -> None:
    """`out += a * b` for every edge, on the CPU's kernels."""
    if b is not None and _heads(roles):
        _attention_by_kernel(csr, roles, a, b, out, work)
        return
    strides = [tuple(math.prod(role.shape) * (role.place == place) for place in PLACES) for role in roles]
    if b is None:
        b = a.new_ones(1)
        strides[2] = (0, 0, 0)
    runs = edgewise.runs_of(*(role.shape for role in roles))
    flat = (array(x).reshape(-1) for x in (a, b, out))
    run(edgewise.contract, work, *csr.arrays, tuple(strides), *runs, *flat, parts_each=1)


def _by_torch(csr: CSR, roles: tuple[Role, ...], a: Tensor, b: Tensor | None, out: Tensor) -> None:
    """The same in torch's operations. Attention's sums at the nodes are a sparse product for each head."""
    if b is not None and (heads := _heads(roles)) and roles[0].place != "edge" and a.is_floating_point():
        values, x = (a, b) if roles[1].place == "edge" else (b, a)
        sums, rows = (part.reshape(len(part), heads, part.shape[-1]) for part in (out, x))
        csr.on_device.multiply_heads(sums, values.reshape(len(values), heads), rows, roles[0].place == "source")
    else:
        csr.on_device.contract(out, a, b, tuple(role.place for role in roles))


class _Contraction(torch.autograd.Function):
    """`contract` with autograd. `roles` are those of the result, a and b; a gradient permutes them."""

    @staticmethod
    def forward(ctx: Any, csr: CSR, roles: tuple[Role, ...], a: Tensor, b: Tensor | None) -> Tensor:
        ctx.csr = csr
        ctx.roles = roles
        ctx.save_for_backward(a if ctx.needs_input_grad[3] else None, b if ctx.needs_input_grad[2] else None)
        shape = (csr.count(roles[0].place), *roles[0].shape)
        work = len(csr.indices) * math.prod(map(max, zip(*(role.shape for role in roles), strict=True)))
        add_flops(2 * work)
        if on_kernels(a):
            out = torch.from_numpy(fresh(a, *shape, zeroed=True))
            _by_kernel(csr, roles, a, b, out, work)
        else:
            out = a.new_zeros(shape)
            _by_torch(csr, roles, a, b, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        at_out, at_a, at_b = ctx.roles
        a, b = ctx.saved_tensors
        grad_a = _Contraction.apply(ctx.csr, (at_a, at_out, at_b), grad, b) if ctx.needs_input_grad[2] else None
        grad_b = _Contraction.apply(ctx.csr, (at_b, at_out, at_a), grad, a) if ctx.needs_input_grad[3] else None
        return None, None, grad_a, grad_b


def contract(csr: CSR, result: Role, a: Tensor, a_at: Place, b: Tensor | None = None, b_at: Place = "edge") -> Tensor:
    """Compute `out += a * b` for every edge, where each of the three lies at its source, itself or its target.

    Args:
        csr: The edges.
        result: The place and row shape of `out`. Rows broadcast, and are summed along the dimensions where it has 1.
        a: The first factor.
        a_at: Its place.
        b: The second factor, or None for 1.
        b_at: Its place.
    """
    b_shape = (1,) * len(result.shape) if b is None else tuple(b.shape[1:])
    return _Contraction.apply(csr, (result, Role(a_at, tuple(a.shape[1:])), Role(b_at, b_shape)), a, b)


def multiply_array(csr: CSR, values: Tensor | None, mean: bool, x: np.ndarray, transposed: bool) -> np.ndarray:
    """Compute `product`, or that of the transposed matrix, without autograd or any check of shapes.

    Args:
        csr: The matrix's entries.
        values: Their values, or None for ones.
        mean: Whether to divide each row of the matrix by its number of entries.
        x: The dense rows.
        transposed: Whether to multiply by the transpose.
    """
    width = x.shape[1]
    out = allocate((csr.width if transposed else len(csr), width), x.dtype, zeroed=transposed)
    weights = np.empty((0, 1), x.dtype) if values is None else array(values).reshape(-1, 1)
    work = len(csr.indices) * width
    if transposed:
        _scatter(work, csr, weights, mean, x, out)
    else:
        run(spmm.gather_rows, work, *csr.arrays, weights, mean, x, out)
    add_flops(2 * work)
    return out


def _multiply(csr: CSR, values: Tensor | None, mean: bool, x: Tensor, transposed: bool) -> Tensor:
    if on_kernels(x):
        return torch.from_numpy(multiply_array(csr, values, mean, array(x), transposed))
    add_flops(2 * len(csr.indices) * x.shape[1])
    return csr.on_device.multiply(values, mean, x, transposed)


class _Product(torch.autograd.Function):
    """The commonest contraction, with kernels of its own: fixed weights and plain rows."""

    @staticmethod
    def forward(ctx: Any, csr: CSR, values: Tensor | None, mean: bool, x: Tensor, transposed: bool) -> Tensor:
        ctx.csr = csr
        ctx.mean = mean
        ctx.transposed = transposed
        ctx.save_for_backward(values)
        return _multiply(csr, values, mean, x, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        multiply: Any = _Product.apply if torch.is_grad_enabled() else _multiply
        return None, None, None, multiply(ctx.csr, *ctx.saved_tensors, ctx.mean, grad, not ctx.transposed), None


class _MeanAndHead(torch.autograd.Function):
    """`mean_and_head` with autograd. The head of `x` is its first rows, and has nothing to do with attention."""

    @staticmethod
    def forward(ctx: Any, csr: CSR, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.csr = csr
        return _multiply(csr, None, True, x, False), x[: len(csr)]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_mean: Tensor, grad_head: Tensor) -> tuple[None, Tensor]:
        grad = _multiply(ctx.csr, None, True, grad_mean, True)
        grad[: len(grad_head)] += grad_head
        return None, grad


def mean_and_head(csr: CSR, x: Tensor | ScatteredRows) -> tuple[Tensor, Tensor]:
    """Return the mean of each target's sources, and the targets' own rows. The two share one gradient array.

    Args:
        csr: The edges, whose targets are the first of their sources.
        x: [sources, F] rows.
    """
    if isinstance(x, ScatteredRows):
        return product(csr, None, x, True), first_rows(x, len(csr))
    if not x.requires_grad:
        return product(csr, None, x, True), x[: len(csr)]
    csr.check_rows(x, "source")
    return _MeanAndHead.apply(csr, x)


def _sum_scattered(
    indptr: np.ndarray, starts: np.ndarray, values: Tensor | None, mean: bool, x: ScatteredRows
) -> Tensor:
    """`product`, where each entry of the matrix is given by the start of its row of `x`."""
    out = allocate((len(indptr) - 1, x.shape[1]), np.float32)
    weights = np.empty((0, 1), np.float32) if values is None else array(values.float()).reshape(-1, 1)
    memory = frozen(x.origin).reshape(-1, 1)
    run(spmm.gather_rows, len(starts) * x.shape[1], frozen(indptr), frozen(starts), weights, mean, memory, out)
    return torch.from_numpy(out)


def first_rows(x: ScatteredRows, count: int) -> Tensor:
    """Return a copy of the first `count` rows of `x`, made on all threads."""
    starts = x.starts[:count]
    return _sum_scattered(np.arange(len(starts) + 1), starts, None, False, x)


def product(csr: CSR, values: Tensor | None, x: Tensor | ScatteredRows, mean: bool = False) -> Tensor:
    """Multiply a sparse matrix by dense rows, giving [targets, F].

    Args:
        csr: The matrix's entries.
        values: [edges] values, or None for ones.
        x: [sources, F] rows.
        mean: Whether to divide each row of the result by its number of entries.
    """
    csr.check_rows(x, "source")
    if values is not None:
        csr.check_rows(values, "edge")
    if isinstance(x, ScatteredRows):
        if values is None or not values.requires_grad:
            indptr, indices = csr.arrays
            add_flops(2 * len(indices) * x.shape[1])
            return _sum_scattered(indptr, pick(x.starts, indices), values, mean, x)
        x = first_rows(x, x.shape[0])
    if values is not None and values.dtype != x.dtype:
        values = values.to(x.dtype)
    if x.is_floating_point() and (values is None or not values.requires_grad):
        multiply: Any = _Product.apply if x.requires_grad and torch.is_grad_enabled() else _multiply
        return multiply(csr, values, mean, x, False)
    weights = None if values is None else values.unsqueeze(1)
    sums = contract(csr, Role("target", (x.shape[1],)), x, "source", weights)
    return csr.averaged(sums) if mean else sums


_counting = threading.local()


def add_flops(count: int) -> None:
    """Add to the total of `count_flops`, if this thread is inside it.

    Args:
        count: Floating-point operations that a kernel did, which torch cannot see.
    """
    if (counter := getattr(_counting, "counter", None)) is not None:
        counter.total += count


def is_counting() -> bool:
    """Return whether this thread is inside `count_flops`, whose pass must leave no trace and call no peer."""
    return getattr(_counting, "counter", None) is not None


class _Counter(TorchDispatchMode):
    """Counts torch's products. Its own `FlopCounterMode` hooks every module, so it would see other clients."""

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
    """Return the floating-point operations of the dense and sparse matrix products that a function runs.

    Args:
        work: The function. It is called once, on this thread.
    """
    _counting.counter = counter = _Counter()
    try:
        # A GPU's backward pass would run on a thread of torch's, where `add_flops` finds no counter.
        with counter, torch.autograd.set_multithreading_enabled(False):
            work()
    finally:
        _counting.counter = None
    return int(counter.total)
