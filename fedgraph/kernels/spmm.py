"""The products behind a linear message-passing layer: a CSR matrix A, or its transpose, times dense rows.

No row is held per edge. `transposed` lays a layer's weights out as such dense rows.
"""

import numpy as np

from fedgraph.kernels.lanes import add_scaled, prefetch
from fedgraph.kernels.runtime import first_row, kernel, part_of

_AHEAD = 12  # edges between asking for a row and using it
_CACHED = 2**18  # a matrix of fewer numbers stays in the cache without being prefetched for
_PREFETCHED = 128  # beyond so many numbers of a row, the processor reads ahead by itself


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
        weights: [entries] values of A. An empty array stands for ones.
        mean: Whether to divide each row of A by its number of entries.
        x: [columns, width] input.
        out: [rows, width] result.
    """
    width = x.shape[1]
    weighted = len(weights) > 0
    prefetch_width = min(width, _PREFETCHED) if x.size > _CACHED else 0
    prefetched = 0
    for row in range(first_row(indptr, part, parts), first_row(indptr, part + 1, parts)):
        edge, end = indptr[row], indptr[row + 1]
        scale = x.dtype.type(1 / max(end - edge, 1) if mean else 1)
        prefetched = max(prefetched, edge)
        for column in range(width):
            out[row, column] = 0
        while edge < end:
            while prefetch_width and prefetched < min(edge + _AHEAD, len(indices)):
                prefetch(x, indices[prefetched] * width, prefetch_width)
                prefetched += 1
            if edge + 4 > end:
                weight = scale * weights[edge] if weighted else scale
                add_scaled(out, row * width, x, indices[edge] * width, weight, width)
                edge += 1
                continue
            a, b, c, d = edge, edge + 1, edge + 2, edge + 3
            starts = (indices[a] * width, indices[b] * width, indices[c] * width, indices[d] * width)
            factors = (scale, scale, scale, scale)
            if weighted:
                factors = (scale * weights[a], scale * weights[b], scale * weights[c], scale * weights[d])
            add_scaled(out, row * width, x, starts, factors, width)
            edge += 4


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
        weights: [entries] values of A. An empty array stands for ones.
        mean: Whether to divide each row of A by its number of entries.
        x: [rows, width] input.
        out: [columns, width] sums to add to.
    """
    width = x.shape[1]
    weighted = len(weights) > 0
    prefetch_width = min(width, _PREFETCHED) if out.size > _CACHED else 0
    for row in range(len(indptr) - 1):
        scale = x.dtype.type(1 / max(indptr[row + 1] - indptr[row], 1) if mean else 1)
        for edge in range(indptr[row], indptr[row + 1]):
            if prefetch_width and edge + _AHEAD < len(indices) and part_of(indices[edge + _AHEAD], parts) == part:
                prefetch(out, indices[edge + _AHEAD] * width, prefetch_width)
            if parts == 1 or part_of(indices[edge], parts) == part:
                weight = scale * weights[edge] if weighted else scale
                add_scaled(out, indices[edge] * width, x, row * width, weight, width)


@kernel
def transposed(x: np.ndarray) -> np.ndarray:
    """Return a contiguous transpose. For a layer's weights it is several times as fast as torch's copy.

    Args:
        x: A matrix. It is read in strips whose rows stay in the cache.
    """
    rows, columns = x.shape
    out = np.empty((columns, rows), x.dtype)
    for start in range(0, rows, 16):
        for column in range(columns):
            for row in range(np.uint64(start), np.uint64(min(start + 16, rows))):
                out[column, row] = x[row, column]
    return out
