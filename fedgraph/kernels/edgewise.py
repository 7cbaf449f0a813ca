"""Loops over the edges of a CSR matrix whose operands lie at any of source, edge and target, and may broadcast."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fedgraph.kernels.runtime import first_row, inlined, kernel, part_of
from fedgraph.kernels.vectors import fma, in_tiles, lane_sum, load, store

Shape = tuple[int, ...]

# Which of out, a and b advance along a run: all three, or all but b, a or out, which is then a single number.
_PRODUCT, _A_SCALED, _B_SCALED, _DOT = range(4)
_MODES = {(True, True, True): _PRODUCT, (True, True, False): _A_SCALED, (True, False, True): _B_SCALED}
_MODES[False, True, True] = _DOT


class Runs(NamedTuple):
    """The work of `contract` for one edge, as runs of consecutive numbers.

    Attributes:
        mode: Which of out, a and b advance along a run.
        length: The numbers in a run.
        starts: [runs, 3] positions at which each run begins in a row of out, a and b.
    """

    mode: int
    length: int
    starts: np.ndarray


def spread(shape: Shape, full: Shape) -> np.ndarray:
    """Return, for each element of a broadcast row, the position of the element that it comes from.

    Args:
        shape: The row's own shape.
        full: The shape to which it broadcasts.
    """
    return np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), full).flatten()


@lru_cache(maxsize=256)
def runs_of(out: Shape, a: Shape, b: Shape) -> Runs:
    """Find the longest runs for rows of three shapes, which have equally many dimensions.

    Args:
        out: The shape of a row of the result.
        a: That of the first factor.
        b: That of the second.
    """
    full = np.broadcast_shapes(out, a, b)
    mode = None
    length = 1
    for axis in reversed([axis for axis, size in enumerate(full) if size != 1]):
        found = _MODES.get((out[axis] != 1, a[axis] != 1, b[axis] != 1))
        if found is None or mode not in (None, found):
            break
        mode = found
        length = length * full[axis]
    starts = np.stack([spread(shape, full)[:: max(length, 1)] for shape in (out, a, b)], axis=1)
    return Runs(mode or _PRODUCT, length, starts)


@inlined
def _position(operand: tuple, source: int, edge: int, target: int) -> int:
    """Where an edge's run begins in an operand: an array, its strides, and the run's start within a row."""
    _, (by_source, by_edge, by_target), start = operand
    return source * by_source + edge * by_edge + target * by_target + start


@in_tiles
def _add_terms(zero: Any, column: int, mode: int, row: int, edges: tuple, out: tuple, a: tuple, b: tuple) -> None:
    """Add `a * b` to `out` along one run, for those edges into one target whose source is in one part."""
    indptr, indices, part, parts = edges
    for edge in range(indptr[row], indptr[row + 1]):
        source = indices[np.uint64(edge)]
        if parts > 1 and part_of(source, parts) != part:
            continue
        at = _position(out, source, edge, row)
        left = _position(a, source, edge, row)
        right = _position(b, source, edge, row)
        if mode == _DOT:
            products = fma(zero, load(a[0], left + column, zero), load(b[0], right + column, zero))
            out[0][np.uint64(at)] += lane_sum(products)
            continue
        total = load(out[0], at + column, zero)
        if mode == _A_SCALED:
            total = fma(total, load(a[0], left + column, zero), b[0][np.uint64(right)])
        elif mode == _B_SCALED:
            total = fma(total, load(b[0], right + column, zero), a[0][np.uint64(left)])
        else:
            total = fma(total, load(a[0], left + column, zero), load(b[0], right + column, zero))
        store(out[0], at + column, total)


@kernel
def contract(
    part: int,
    parts: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    strides: tuple[tuple[int, int, int], ...],
    mode: int,
    length: int,
    starts: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
) -> None:
    """Compute `out += a * b` for every edge.

    Args:
        part: This thread's part of the rows of `out`.
        parts: The number of parts.
        indptr: [targets + 1] offsets.
        indices: [edges] sources.
        strides: For out, a and b, the factors that turn (source, edge, target) into the position of a row.
        mode: `Runs.mode`.
        length: `Runs.length`.
        starts: `Runs.starts`.
        a: The first factor, flattened.
        b: The second factor, flattened.
        out: The sums to add to, flattened.
    """
    out_strides, a_strides, b_strides = strides
    # Sums at the sources are shared out by source, so every part goes through all targets.
    shared = out_strides[0] > 0
    edges = (indptr, indices, part, parts if shared else 1)
    first, last = first_row(indptr, part, parts), first_row(indptr, part + 1, parts)
    for row in range(0 if shared else first, len(indptr) - 1 if shared else last):
        for run in range(len(starts)):
            sums = (out, out_strides, starts[run, 0])
            left = (a, a_strides, starts[run, 1])
            right = (b, b_strides, starts[run, 2])
            _add_terms(out, 0, length, (mode, row, edges, sums, left, right))


COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE = range(5)


@kernel
def best_edges(
    part: int,
    parts: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    at_source: bool,
    a: np.ndarray,
    a_columns: np.ndarray,
    operation: int,
    b: np.ndarray,
    b_columns: np.ndarray,
    largest: bool,
    out: np.ndarray,
) -> None:
    """Find, for each target and column, the first edge with the largest or smallest message, or with NaN.

    Args:
        part: This thread's part of the targets.
        parts: The number of parts.
        indptr: [targets + 1] offsets.
        indices: [edges] sources.
        at_source: Whether `a` has a row for each source, and not for each edge.
        a: The first operand, as a matrix.
        a_columns: For each column of `out`, the column of `a` that broadcasts to it.
        operation: How a message is made of a and b: `COPY` (a alone), `ADD`, `SUBTRACT`, `MULTIPLY` or `DIVIDE`.
        b: The second operand, with a row for each edge.
        b_columns: Like `a_columns`, for `b`.
        largest: Whether the largest message wins, and not the smallest.
        out: [targets, width] numbers of the winning edges. The row of a target without edges stays as it is.
    """
    width = out.shape[1]
    sign = a.dtype.type(1 if largest else -1)
    best = np.empty(width, a.dtype)
    message = np.empty(width, a.dtype)
    for row in range(first_row(indptr, part, parts), first_row(indptr, part + 1, parts)):
        for edge in range(indptr[row], indptr[row + 1]):
            origin = indices[edge] if at_source else edge
            first = edge == indptr[row]
            for column in range(width):
                message[column] = a[origin, column if a.shape[1] == width else a_columns[column]]
            for column in range(0 if operation == COPY else width):
                left, right = message[column], b[edge, column if b.shape[1] == width else b_columns[column]]
                if operation <= SUBTRACT:
                    message[column] = left + right if operation == ADD else left - right
                else:
                    message[column] = left * right if operation == MULTIPLY else left / right
            for column in range(width):
                value = sign * message[column]
                better = first | (value > best[column]) | ((value != value) & (best[column] == best[column]))
                best[column] = value if better else best[column]
                out[row, column] = edge if better else out[row, column]
