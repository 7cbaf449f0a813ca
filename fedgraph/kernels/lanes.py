"""Loops over one row, written as vector instructions. They are Numba intrinsics, which only kernels can call.

Numba's own vectoriser leaves rows of under 32 numbers, and the last part of longer ones, to a scalar loop, and tests
for overlap before every row. Positions here count elements from the start of a contiguous array.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_LANES = (8, 4, 1)
_FAST = ("reassoc", "contract")
_INT = ir.IntType(32)
_LONG = ir.IntType(64)


class _Emitter:
    """Emits the LLVM instructions of one intrinsic. It takes what Numba passes to a code generator."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.context = context
        self.builder = builder
        self.number = context.get_value_type(signature.args[0].dtype)  # the type of the arrays' elements
        self._given = list(zip(arguments, signature.args, strict=True))

    def values(self, argument: int, kind: Any = types.int64) -> list[Any]:
        """A number or a tuple of numbers, as a list."""
        value, given = self._given[argument]
        pairs = [(value, given)]
        if isinstance(given, types.BaseTuple):
            pairs = list(zip(cgutils.unpack_tuple(self.builder, value), given, strict=True))
        return [self.context.cast(self.builder, number, own_kind, kind) for number, own_kind in pairs]

    def rows(self, argument: int) -> list[Any]:
        """Pointers into an array, at the positions that the argument after it gives."""
        value, given = self._given[argument]
        data = self.context.make_array(given)(self.context, self.builder, value).data
        return [self.builder.gep(data, [at]) for at in self.values(argument + 1)]

    def vector(self, row: Any, at: Any, lanes: int) -> Any:
        """A pointer to `lanes` numbers of a row, from position `at` on."""
        return self.builder.bitcast(self.builder.gep(row, [at]), ir.VectorType(self.number, lanes).as_pointer())

    def load(self, row: Any, at: Any, lanes: int) -> Any:
        return self.builder.load(self.vector(row, at, lanes), align=1)

    def repeated(self, value: Any, lanes: int) -> Any:
        """A vector with `value` in every lane."""
        first = self.builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INT(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_INT, lanes)(None))

    def add_product(self, total: Any, left: Any, right: Any) -> Any:
        return self.builder.fadd(total, self.builder.fmul(left, right, flags=_FAST), flags=_FAST)

    def sweep(self, step: Callable[[Any, int], None]) -> None:
        """Cover as many elements as the last argument says, with the widest vectors first."""
        start = _LONG(0)
        (count,) = self.values(-1)
        for lanes in _LANES:
            stop = self.builder.and_(count, _LONG(-lanes))
            with cgutils.for_range_slice(self.builder, start, stop, _LONG(lanes)) as (at, _):
                step(at, lanes)
            start = stop


@intrinsic
def add_scaled(typing: Any, out: Any, out_at: Any, x: Any, x_at: Any, weight: Any, count: Any) -> Any:
    """Compute `out[out_at:][:count] += weight * x[x_at:][:count]`.

    Args:
        typing: Numba's typing context, which callers leave out.
        out: The array to add to.
        out_at: Where its row begins.
        x: The array to read.
        x_at: Where its row begins, or a tuple of positions to add several rows at once.
        weight: The factor, or a tuple with one for each row.
        count: The length of a row.
    """

    def emit(*given: Any) -> None:
        code = _Emitter(*given)
        (target,) = code.rows(0)
        terms = list(zip(code.rows(2), code.values(4, out.dtype), strict=True))

        def step(at: Any, lanes: int) -> None:
            total = code.load(target, at, lanes)
            for row, factor in terms:
                total = code.add_product(total, code.load(row, at, lanes), code.repeated(factor, lanes))
            code.builder.store(total, code.vector(target, at, lanes), align=1)

        code.sweep(step)

    return types.void(out, out_at, x, x_at, weight, count), emit


@intrinsic
def add_product(typing: Any, out: Any, out_at: Any, a: Any, a_at: Any, b: Any, b_at: Any, count: Any) -> Any:
    """Compute `out[out_at:][:count] += a[a_at:][:count] * b[b_at:][:count]`.

    Args:
        typing: Numba's typing context, which callers leave out.
        out: The array to add to.
        out_at: Where its row begins.
        a: The first factor.
        a_at: Where its row begins.
        b: The second factor.
        b_at: Where its row begins.
        count: The length of a row.
    """

    def emit(*given: Any) -> None:
        code = _Emitter(*given)
        rows = code.rows(0) + code.rows(2) + code.rows(4)

        def step(at: Any, lanes: int) -> None:
            total = code.add_product(*(code.load(row, at, lanes) for row in rows))
            code.builder.store(total, code.vector(rows[0], at, lanes), align=1)

        code.sweep(step)

    return types.void(out, out_at, a, a_at, b, b_at, count), emit


@intrinsic
def dot(typing: Any, a: Any, a_at: Any, b: Any, b_at: Any, count: Any) -> Any:
    """Return `a[a_at:][:count] @ b[b_at:][:count]`.

    Args:
        typing: Numba's typing context, which callers leave out.
        a: The first factor.
        a_at: Where its row begins.
        b: The second factor.
        b_at: Where its row begins.
        count: The length of a row.
    """

    def emit(context: Any, builder: Any, *given: Any) -> Any:
        code = _Emitter(context, builder, *given)
        rows = code.rows(0) + code.rows(2)
        sums = {lanes: cgutils.alloca_once_value(builder, ir.VectorType(code.number, lanes)(None)) for lanes in _LANES}

        def step(at: Any, lanes: int) -> None:
            factors = (code.load(row, at, lanes) for row in rows)
            builder.store(code.add_product(builder.load(sums[lanes]), *factors), sums[lanes])

        code.sweep(step)
        total = code.number(0)
        for lanes, slot in sums.items():
            for lane in range(lanes):
                total = builder.fadd(total, builder.extract_element(builder.load(slot), _INT(lane)), flags=_FAST)
        return total

    return a.dtype(a, a_at, b, b_at, count), emit


@intrinsic
def prefetch(typing: Any, x: Any, x_at: Any, count: Any) -> Any:
    """Ask for `x[x_at:][:count]` to be brought into the processor's cache.

    Args:
        typing: Numba's typing context, which callers leave out.
        x: The array.
        x_at: The first position. No value can make the call fail.
        count: The number of elements.
    """

    def emit(context: Any, builder: Any, *given: Any) -> None:
        code = _Emitter(context, builder, *given)
        (row,) = code.rows(0)
        (length,) = code.values(2)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        line = 64 // context.get_abi_sizeof(code.number)
        with cgutils.for_range_slice(builder, _LONG(0), length, _LONG(line)) as (at, _):
            builder.call(hint, [builder.bitcast(builder.gep(row, [at]), cgutils.voidptr_t), _INT(0), _INT(3), _INT(1)])

    return types.void(x, x_at, count), emit


@intrinsic
def copy(typing: Any, out: Any, out_at: Any, x: Any, x_at: Any, count: Any) -> Any:
    """Compute `out[out_at:][:count] = x[x_at:][:count]`.

    Args:
        typing: Numba's typing context, which callers leave out.
        out: The array to write.
        out_at: Where its row begins.
        x: The array to read, of the same type.
        x_at: Where its row begins.
        count: The length of a row.
    """

    def emit(*given: Any) -> None:
        code = _Emitter(*given)
        size = code.context.get_abi_sizeof(code.number)
        cgutils.raw_memmove(code.builder, *code.rows(0), *code.rows(2), *code.values(4), size)

    return types.void(out, out_at, x, x_at, count), emit
