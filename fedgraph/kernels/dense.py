"""Dense products with many rows, for processors with AVX-512. Torch's MKL uses only half their width on AMD's."""

from typing import Any

import numpy as np

from fedgraph.kernels.runtime import kernel
from fedgraph.kernels.vectors import fma, in_tiles, load, store

# The operands of so many rows of the result, and so many terms of their sums, stay in the cache.
_ROWS = 192
_DEPTH = 128


@in_tiles
def _tile(
    zero: Any, column: int, rows: range, terms: range, a: tuple, b: np.ndarray, out: np.ndarray, adds: bool
) -> None:
    """One vector of columns of `_multiply`, for six rows at a time, whose sums `s0` to `s5` fill the registers.

    Beyond the end of `rows`, the last row is repeated.
    """
    values, row_step, term_step = a
    width = b.shape[1]
    last = rows.stop - 1
    for r0 in range(rows.start, rows.stop, 6):
        r1 = min(r0 + 1, last)
        r2 = min(r0 + 2, last)
        r3 = min(r0 + 3, last)
        r4 = min(r0 + 4, last)
        r5 = min(r0 + 5, last)
        s0 = s1 = s2 = s3 = s4 = s5 = zero
        if adds:
            s0 = load(out, r0 * width + column, zero)
            s1 = load(out, r1 * width + column, zero)
            s2 = load(out, r2 * width + column, zero)
            s3 = load(out, r3 * width + column, zero)
            s4 = load(out, r4 * width + column, zero)
            s5 = load(out, r5 * width + column, zero)
        for term in terms:
            right = load(b, term * width + column, zero)
            at = term * term_step
            s0 = fma(s0, right, values[np.uint64(r0 * row_step + at)])
            s1 = fma(s1, right, values[np.uint64(r1 * row_step + at)])
            s2 = fma(s2, right, values[np.uint64(r2 * row_step + at)])
            s3 = fma(s3, right, values[np.uint64(r3 * row_step + at)])
            s4 = fma(s4, right, values[np.uint64(r4 * row_step + at)])
            s5 = fma(s5, right, values[np.uint64(r5 * row_step + at)])
        store(out, r0 * width + column, s0)
        store(out, r1 * width + column, s1)
        store(out, r2 * width + column, s2)
        store(out, r3 * width + column, s3)
        store(out, r4 * width + column, s4)
        store(out, r5 * width + column, s5)


@kernel
def _multiply(rows: range, terms: range, a: tuple, b: np.ndarray, out: np.ndarray, adds: bool) -> None:
    """Some rows of `a @ b`, summed over some terms. `a` is a flat array, with its steps along a column and a row."""
    for row in range(rows.start, rows.stop, _ROWS):
        block = range(row, min(row + _ROWS, rows.stop))
        for term in range(terms.start, terms.stop, _DEPTH):
            depth = range(term, min(term + _DEPTH, terms.stop))
            _tile(b, 0, b.shape[1], (block, depth, a, b, out, adds or term > terms.start))


@in_tiles
def _add_to_rows(zero: Any, column: int, rows: range, bias: np.ndarray, out: np.ndarray) -> None:
    term = load(bias, column, zero)
    for row in rows:
        at = row * out.shape[1] + column
        store(out, at, fma(load(out, at, zero), term, 1))


@in_tiles
def _add_up_rows(zero: Any, column: int, rows: range, x: np.ndarray, out: np.ndarray) -> None:
    total = zero
    for row in rows:
        total = fma(total, load(x, row * x.shape[1] + column, zero), 1)
    store(out, column, fma(load(out, column, zero), total, 1))


@kernel
def product(part: int, parts: int, a: np.ndarray, b: np.ndarray, bias: np.ndarray, adds: bool, out: np.ndarray) -> None:
    """Compute `out = a @ b + bias`, or add that to `out`.

    Args:
        part: This thread's part of the rows.
        parts: The number of parts.
        a: [rows, terms], with at least one term.
        b: [terms, width].
        bias: [width], or empty for none. It is added while the rows are in the cache.
        adds: Whether to add to `out`.
        out: [rows, width] result.
    """
    stop = len(a) * (part + 1) // parts
    for start in range(len(a) * part // parts, stop, _ROWS):
        rows = range(start, min(start + _ROWS, stop))
        _multiply(rows, range(len(b)), (a.reshape(-1), a.shape[1], 1), b, out, adds)
        _add_to_rows(b, 0, len(bias), (rows, bias, out))


@kernel
def transposed_product(part: int, parts: int, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Compute `a.T @ b` and the sum of `b`'s rows, which are a linear map's gradients, for slabs of rows.

    The sum of `out` over the slabs is the same for any number of threads.

    Args:
        part: This thread's part of the slabs.
        parts: The number of parts.
        a: [rows, height].
        b: [rows, width].
        out: [slabs, height + 1, width] result, with no more slabs than rows. A slab's last row is the sum.
    """
    slabs = len(out)
    for slab in range(slabs * part // parts, slabs * (part + 1) // parts):
        first, stop = len(a) * slab // slabs, len(a) * (slab + 1) // slabs
        out[slab, -1] = 0
        for start in range(first, stop, _DEPTH):
            terms = range(start, min(start + _DEPTH, stop))
            _multiply(range(a.shape[1]), terms, (a.reshape(-1), 1, a.shape[1]), b, out[slab], start > first)
            _add_up_rows(b, 0, b.shape[1], (terms, b, out[slab, -1]))
