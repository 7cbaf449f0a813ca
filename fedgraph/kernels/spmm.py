"""The products behind a message-passing layer: a CSR matrix A, or its transpose, times dense rows.

No row is held per edge. With attention heads, an entry of A has a value for each head, which weighs that head's share
of a row's columns.
"""

from typing import Any

import numpy as np

from fedgraph.kernels.runtime import first_row, inlined, kernel, part_of
from fedgraph.kernels.vectors import fma, in_tiles, lane_sum, load, prefetch, size, store

_AHEAD = 24  # edges between asking for a row and using it
_CACHED = 2**18  # a matrix of fewer numbers stays in the cache without being prefetched for
_ROWS_AT_ONCE = 2048  # whose entries a thread picks out, into arrays that stay in the cache


@inlined
def _ask_ahead(x: np.ndarray, indices: np.ndarray, edge: int, column: int, lanes: int) -> None:
    """Prefetch the part of a row of `x` that a later edge will need."""
    if x.size > _CACHED:
        at = indices[np.uint64(min(edge + _AHEAD, len(indices) - 1))] * x.shape[1] + column
        prefetch(x, at, lanes)
        prefetch(x, at + lanes - 1, 1)  # a row need not begin with a cache line


@inlined
def _weight(weights: np.ndarray, edge: int, head: int) -> Any:
    """An entry's value for one head. Without `weights` it is 1."""
    return weights[np.uint64(edge), np.uint64(head)] if len(weights) else weights.dtype.type(1)


@in_tiles
def _gather(
    zero: Any, column: int, row: int, head: int, matrix: tuple, scale: float, x: np.ndarray, out: np.ndarray
) -> None:
    indptr, indices, weights = matrix
    total = zero
    for edge in range(indptr[row], indptr[row + 1]):
        _ask_ahead(x, indices, edge, column, size(zero))
        source = load(x, indices[np.uint64(edge)] * x.shape[1] + column, zero)
        total = fma(total, source, _weight(weights, edge, head))
    store(out, row * out.shape[1] + column, fma(zero, total, scale))


@kernel
def gather_rows(
    part: int,
    parts: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    mean: bool,
    x: np.ndarray,
    out: np.ndarray,
) -> None:
    """Compute `out = A @ x`.

    Args:
        part: This thread's part of the rows.
        parts: The number of parts.
        indptr: [rows + 1] offsets of A.
        indices: [entries] columns of A.
        weights: [entries, heads] values of A. An array without rows stands for ones.
        mean: Whether to divide each row of A by its number of entries.
        x: [columns, width] input. Or it has one column, and each of `indices` is where a row of the input begins.
        out: [rows, width] result.
    """
    span = out.shape[1] // weights.shape[1]
    for row in range(first_row(indptr, part, parts), first_row(indptr, part + 1, parts)):
        scale = 1 / max(indptr[row + 1] - indptr[row], 1) if mean else 1.0
        for head in range(weights.shape[1]):
            _gather(x, head * span, (head + 1) * span, (row, head, (indptr, indices, weights), scale, x, out))


@in_tiles
def _scatter(
    zero: Any, column: int, row: int, head: int, matrix: tuple, scale: float, x: np.ndarray, out: np.ndarray
) -> None:
    indptr, indices, weights = matrix
    term = fma(zero, load(x, row * x.shape[1] + column, zero), scale)
    for edge in range(indptr[row], indptr[row + 1]):
        _ask_ahead(out, indices, edge, column, size(zero))
        at = indices[np.uint64(edge)] * x.shape[1] + column
        store(out, at, fma(load(out, at, zero), term, _weight(weights, edge, head)))


@kernel
def _entries_of_part(part: int, parts: int, indptr: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> tuple:
    """The rows at `indptr`, with only the entries whose column is in one part.

    Each entry is copied before it is tested, to save a branch.
    """
    own_indptr = np.zeros_like(indptr)
    own_indices = np.empty_like(indices[indptr[0] : indptr[-1]])
    own_weights = np.empty_like(weights[indptr[0] : indptr[-1]])
    heads = weights.shape[1] if len(weights) else 0
    count = 0
    for row in range(len(indptr) - 1):
        for edge in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            own_indices[np.uint64(count)] = indices[edge]
            for head in range(heads):
                own_weights[np.uint64(count), head] = weights[edge, head]
            count += part_of(indices[edge], parts) == part
        own_indptr[row + 1] = count
    return own_indptr, own_indices[:count], own_weights[:count]


@kernel
def scatter_rows(
    part: int,
    parts: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    mean: bool,
    x: np.ndarray,
    out: np.ndarray,
) -> None:
    """Compute `out += A.T @ x`.

    Args:
        part: This thread's part of the rows of `out`.
        parts: The number of parts.
        indptr: [rows + 1] offsets of A.
        indices: [entries] columns of A.
        weights: [entries, heads] values of A. An array without rows stands for ones.
        mean: Whether to divide each row of A by its number of entries.
        x: [rows, width] input.
        out: [columns, width] sums to add to.
    """
    span = x.shape[1] // weights.shape[1]
    for first in range(0, len(indptr) - 1, _ROWS_AT_ONCE):
        offsets = indptr[first : first + _ROWS_AT_ONCE + 1]
        starts, columns, values = offsets, indices, weights
        if parts > 1:
            starts, columns, values = _entries_of_part(part, parts, offsets, indices, weights)
        rows = x[first:]
        for row in range(len(offsets) - 1):
            scale = 1 / max(offsets[row + 1] - offsets[row], 1) if mean else 1.0
            for head in range(weights.shape[1]):
                _scatter(x, head * span, (head + 1) * span, (row, head, (starts, columns, values), scale, rows, out))


@in_tiles
def _dot(zero: Any, column: int, row: int, head: int, result: tuple, sources: np.ndarray, targets: np.ndarray) -> None:
    indptr, indices, out = result
    target = load(targets, row * targets.shape[1] + column, zero)
    for edge in range(indptr[row], indptr[row + 1]):
        _ask_ahead(sources, indices, edge, column, size(zero))
        source = load(sources, indices[np.uint64(edge)] * sources.shape[1] + column, zero)
        out[np.uint64(edge), np.uint64(head)] += lane_sum(fma(zero, source, target))


@kernel
def dot_rows(
    part: int,
    parts: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add, for each entry of A and each head, the dot product of the two rows that it joins: the gradient of A.

    Args:
        part: This thread's part of the rows.
        parts: The number of parts.
        indptr: [rows + 1] offsets of A.
        indices: [entries] columns of A.
        sources: [columns, width] rows.
        targets: [rows, width] rows.
        out: [entries, heads] sums to add to.
    """
    span = sources.shape[1] // out.shape[1]
    for row in range(first_row(indptr, part, parts), first_row(indptr, part + 1, parts)):
        for head in range(out.shape[1]):
            _dot(sources, head * span, (head + 1) * span, (row, head, (indptr, indices, out), sources, targets))
