"""Transposing a matrix, which lays a layer's weights out as the dense rows that a sparse product reads."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fedgraph.kernels.runtime import allocate, kernel

_SIDE = 8  # of a tile
_STRIP = 64  # rows that are read side by side. Their cache lines stay until all of each is used.


@intrinsic
def _transpose_tile(typing: Any, x: Any, row: Any, column: Any, out: Any) -> Any:
    """Write the transpose of the tile of `x` that begins at `row` and `column` to its place in `out`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(context.get_data_type(x.dtype), _SIDE)

        def rows_of(argument: int, first: Any, offset: Any) -> list[Any]:
            matrix = context.make_array(signature.args[argument])(context, builder, arguments[argument])
            width = builder.extract_value(matrix.shape, 1)
            starts = [builder.add(builder.mul(builder.add(first, first.type(i)), width), offset) for i in range(_SIDE)]
            return [builder.bitcast(builder.gep(matrix.data, [start]), vector.as_pointer()) for start in starts]

        # Interleaving row i with row i + 4, three times over, transposes eight rows.
        half = _SIDE // 2
        lanes = [lane + side for lane in range(_SIDE) for side in (0, _SIDE)]
        masks = [ir.VectorType(ir.IntType(32), _SIDE)(part) for part in (lanes[:_SIDE], lanes[_SIDE:])]
        rows = [builder.load(address, align=1) for address in rows_of(0, arguments[1], arguments[2])]
        for _ in range(half.bit_length()):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], mask) for i in range(half) for mask in masks]
        for values, address in zip(rows, rows_of(3, arguments[2], arguments[1]), strict=True):
            builder.store(values, address, align=1)

    return types.void(x, types.int64, types.int64, out), emit


@kernel
def _transpose(x: np.ndarray, out: np.ndarray) -> None:
    """The last tile of a row or column overlaps the one before it."""
    rows, columns = x.shape
    for start in range(0, rows, _STRIP):
        for column in range(0, columns, _SIDE):
            for row in range(start, min(start + _STRIP, rows), _SIDE):
                _transpose_tile(x, min(row, rows - _SIDE), min(column, columns - _SIDE), out)


def transposed(x: np.ndarray) -> np.ndarray:
    """Return a contiguous transpose. For a layer's weights it is several times as fast as torch's copy.

    Args:
        x: A matrix of floats.
    """
    if min(x.shape) < _SIDE:
        return x.T.copy()
    out = allocate(x.shape[::-1], x.dtype)
    _transpose(np.ascontiguousarray(x), out)
    return out
