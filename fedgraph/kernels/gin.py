"""The parts of a GIN or GINE layer between its matrix products, and their gradients.

`edges` has a row for each edge for GINE, and none for GIN. Rows that `mask` does not mark enter no statistic.
"""

import numpy as np

from fedgraph.kernels.runtime import kernel


@kernel
def aggregate(indptr: np.ndarray, sources: np.ndarray, x: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """out = x + the sum over incoming edges of x[source], or of relu(x[source] + the edge's row)"""
    zero, width = x.dtype.type(0), x.shape[1]
    for row in range(len(x)):
        for column in range(width):
            out[row, column] = x[row, column]
        for edge in range(indptr[row], indptr[row + 1]):
            source = sources[edge]
            if len(edges):
                for column in range(width):
                    value = x[source, column] + edges[edge, column]
                    out[row, column] += zero if value < zero else value
            else:
                for column in range(width):
                    out[row, column] += x[source, column]


@kernel
def aggregate_gradients(
    indptr: np.ndarray,
    sources: np.ndarray,
    x: np.ndarray,
    edges: np.ndarray,
    grad: np.ndarray,
    for_x: np.ndarray,
    for_edges: np.ndarray,
) -> None:
    """Adds to `for_x` what comes through the edges. `for_edges` starts as zeros."""
    zero, width = x.dtype.type(0), x.shape[1]
    for row in range(len(x)):
        for edge in range(indptr[row], indptr[row + 1]):
            source = sources[edge]
            if len(edges):
                for column in range(width):
                    value = grad[row, column]
                    for_edges[edge, column] = value if x[source, column] + edges[edge, column] > zero else zero
                for column in range(width):
                    for_x[source, column] += for_edges[edge, column]
            else:
                for column in range(width):
                    for_x[source, column] += grad[row, column]


@kernel
def normalise(
    x: np.ndarray, mask: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, out: np.ndarray
) -> np.ndarray:
    """out = relu(batch normalisation of x). Returns [3, width]: mean, 1 / deviation, and the unbiased variance."""
    zero, count, width = x.dtype.type(0), max(mask.sum(), 1), x.shape[1]
    totals, squares = np.zeros(width), np.zeros(width)  # float64, since a batch may have a million rows
    for row in range(len(x)):
        if mask[row]:
            for column in range(width):
                wide = np.float64(x[row, column])
                totals[column] += wide
                squares[column] += wide * wide
    moments, scale = np.empty((3, width), x.dtype), np.empty(width, x.dtype)
    for column in range(width):
        mean = totals[column] / count
        variance = max(squares[column] / count - mean * mean, 0.0)
        moments[0, column], moments[1, column] = mean, (variance + eps) ** -0.5
        moments[2, column], scale[column] = variance * count / max(count - 1, 1), moments[1, column] * weight[column]
    for row in range(len(x)):
        for column in range(width):
            value = (x[row, column] - moments[0, column]) * scale[column] + bias[column]
            out[row, column] = zero if value < zero else value
    return moments


@kernel
def normalise_gradients(
    x: np.ndarray, mask: np.ndarray, weight: np.ndarray, moments: np.ndarray, out: np.ndarray, grad: np.ndarray
) -> np.ndarray:
    """`grad` becomes that of x, in place. Returns [2, width]: those of the weight and the bias."""
    zero, count, width = x.dtype.type(0), max(mask.sum(), 1), x.shape[1]
    found = np.zeros((2, width), x.dtype)
    for row in range(len(x)):
        for column in range(width):
            value = grad[row, column]
            grad[row, column] = value if out[row, column] > zero else zero
        for column in range(width if mask[row] else 0):
            found[0, column] += grad[row, column] * (x[row, column] - moments[0, column])
            found[1, column] += grad[row, column]
    scale, level, slope = np.empty(width, x.dtype), np.empty(width, x.dtype), np.empty(width, x.dtype)
    for column in range(width):
        found[0, column] *= moments[1, column]
        scale[column] = moments[1, column] * weight[column]
        level[column], slope[column] = found[1, column] / count, found[0, column] * moments[1, column] / count
    for row in range(len(x)):
        for column in range(width if mask[row] else 0):
            centred = x[row, column] - moments[0, column]
            grad[row, column] = scale[column] * (grad[row, column] - level[column] - centred * slope[column])
    return found
