"""SIMD vectors as values that a kernel can hold in registers. The functions are Numba intrinsics, for kernels only.

Numba's own vectoriser cannot keep a row's sums in registers while a loop goes over edges, and leaves rows of under 32
numbers to a scalar loop. LLVM splits a vector that is wider than the processor's into several registers. Positions here
count elements from the start of a contiguous array.

Start with `in_tiles`, which runs a function once for each vector of a row. That function is given `zero`, a vector of
zeros, which tells `load` the length to read. All arithmetic is written with `fma`: `fma(zero, a, b)` is `a * b`,
`fma(a, b, 1)` is `a + b`, and `fma(a, b, -1)` is `a - b`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from fedgraph.kernels.runtime import inlined

_INT = ir.IntType(32)
_LINE = 64  # bytes in a cache line


class Vector(types.Type):
    """Numba's type for `lanes` numbers of one `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, first: int = 0) -> Any:
    """The address of `x[at]`, where those two are an intrinsic's arguments from number `first` on."""
    data = context.make_array(signature.args[first])(context, builder, arguments[first]).data
    return builder.gep(data, [context.cast(builder, arguments[first + 1], signature.args[first + 1], types.int64)])


@intrinsic(prefer_literal=True)
def zeros(typing: Any, x: Any, lanes: Any) -> Any:
    """Return a vector of zeros.

    Args:
        typing: Numba's typing context, which callers leave out.
        x: An array of the type wanted.
        lanes: The vector's length, as a constant.
    """
    kind = Vector(x.dtype, lanes.literal_value)
    return kind(x, lanes), lambda context, *_: context.get_value_type(kind)(None)


@intrinsic
def size(typing: Any, vector: Any) -> Any:
    """Return the length of `vector`. Callers leave out `typing`."""
    return types.int64(vector), lambda context, *_: context.get_constant(types.int64, vector.lanes)


@intrinsic
def load(typing: Any, x: Any, at: Any, like: Any) -> Any:
    """Return a vector as long as `like`, read from position `at` of `x`. Callers leave out `typing`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, arguments[2].type.as_pointer()), align=1)

    return like(x, at, like), emit


@intrinsic
def store(typing: Any, x: Any, at: Any, vector: Any) -> Any:
    """Write `vector` to `x`, from position `at` on. Callers leave out `typing`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=1)

    return types.void(x, at, vector), emit


@intrinsic
def fma(typing: Any, total: Any, vector: Any, factor: Any) -> Any:
    """Return `total` plus `vector` times `factor`, which is a vector or a number. Callers leave out `typing`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, left, right = arguments
        if not isinstance(factor, Vector):
            first = builder.insert_element(left.type(None), context.cast(builder, right, factor, total.dtype), _INT(0))
            right = builder.shuffle_vector(first, first, ir.VectorType(_INT, total.lanes)(None))
        return builder.fadd(sums, builder.fmul(left, right, flags=("contract",)), flags=("contract",))

    return total(total, vector, factor), emit


@intrinsic
def where_greater(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where `a` exceeds `b`, and `otherwise` in the rest. Callers leave out `typing`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return a(a, b, then, otherwise), emit


@intrinsic
def lane_sum(typing: Any, vector: Any) -> Any:
    """Return the sum of the numbers in `vector`, whose length is a power of two. Callers leave out `typing`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (sums,) = arguments
        while (half := sums.type.count // 2) > 0:
            low, high = (ir.VectorType(_INT, half)([*range(start, start + half)]) for start in (0, half))
            sums = builder.fadd(builder.shuffle_vector(sums, sums, low), builder.shuffle_vector(sums, sums, high))
        return builder.extract_element(sums, _INT(0))

    return vector.dtype(vector), emit


@intrinsic
def prefetch(typing: Any, x: Any, at: Any, count: Any) -> Any:
    """Ask for `count` numbers of `x` to be cached, from any position `at` on. Callers leave out `typing`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first = _address(context, builder, signature, arguments)
        length = context.cast(builder, arguments[2], count, types.int64)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        line = _LINE // context.get_abi_sizeof(first.type.pointee)
        with cgutils.for_range_slice(builder, length.type(0), length, length.type(line)) as (step, _):
            address = builder.bitcast(builder.gep(first, [step]), cgutils.voidptr_t)
            builder.call(hint, [address, _INT(0), _INT(3), _INT(1)])

    return types.void(x, at, count), emit


@intrinsic
def copy(typing: Any, out: Any, out_at: Any, x: Any, x_at: Any, count: Any) -> Any:
    """Copy `count` numbers from position `x_at` of `x` to `out_at` of `out`. Callers leave out `typing`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (_address(context, builder, signature, arguments, first) for first in (0, 2))
        length = context.cast(builder, arguments[4], count, types.int64)
        cgutils.raw_memmove(builder, target, source, length, context.get_abi_sizeof(source.type.pointee))

    return types.void(out, out_at, x, x_at, count), emit


def in_tiles(step: Callable[..., None]) -> Callable[..., None]:
    """Make a function that covers a range of columns with vectors, the widest first.

    Args:
        step: Does the work of one vector, as `step(zero, column, *arguments)`. `zero` is a vector of zeros of the
            length to use.

    Returns:
        A function for kernels to call as `(x, start, stop, arguments)`, where `x` is an array of the vectors' type.
    """
    one = inlined(step)

    @inlined
    def with_length(zero: Any, column: int, stop: int, arguments: tuple) -> int:
        while column + size(zero) <= stop:
            one(zero, column, *arguments)
            column += size(zero)
        return column

    @inlined
    def cover(x: np.ndarray, column: int, stop: int, arguments: tuple) -> None:
        column = with_length(zeros(x, 64), column, stop, arguments)
        column = with_length(zeros(x, 16), column, stop, arguments)
        column = with_length(zeros(x, 8), column, stop, arguments)
        column = with_length(zeros(x, 4), column, stop, arguments)
        with_length(zeros(x, 1), column, stop, arguments)

    return cover
