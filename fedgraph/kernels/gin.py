"""The parts of a GIN or GINE layer between its matrix products, and their gradients."""

import numpy as np

from fedgraph.kernels.runtime import kernel


@kernel
def aggregate(indptr: np.ndarray, sources: np.ndarray, x: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """Add to each node's row the sum of its messages: `x[source]` for GIN, `relu(x[source] + edge)` for GINE.

    Args:
        indptr: [nodes + 1] offsets of the incoming edges.
        sources: Each edge's source.
        x: [nodes, width] input.
        edges: [edges, width] for GINE. For GIN it has no rows.
        out: [nodes, width] result.
    """
    zero = x.dtype.type(0)
    width = x.shape[1]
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
    grad_x: np.ndarray,
    grad_edges: np.ndarray,
) -> None:
    """Compute the gradients that flow through the edges of `aggregate`.

    Args:
        indptr: As in `aggregate`.
        sources: As in `aggregate`.
        x: As in `aggregate`.
        edges: As in `aggregate`.
        grad: The gradient of its result.
        grad_x: The gradient of `x`, which is added to.
        grad_edges: Receives the gradient of `edges`. It starts as zeros.
    """
    zero = x.dtype.type(0)
    width = x.shape[1]
    for row in range(len(x)):
        for edge in range(indptr[row], indptr[row + 1]):
            source = sources[edge]
            if len(edges):
                for column in range(width):
                    value = grad[row, column]
                    grad_edges[edge, column] = value if x[source, column] + edges[edge, column] > zero else zero
                for column in range(width):
                    grad_x[source, column] += grad_edges[edge, column]
            else:
                for column in range(width):
                    grad_x[source, column] += grad[row, column]


@kernel
def normalise(
    x: np.ndarray, mask: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, out: np.ndarray
) -> np.ndarray:
    """Apply batch normalisation and a ReLU.

    Args:
        x: [rows, width] input.
        mask: [rows] mask of the rows that enter the statistics.
        weight: [width] scale.
        bias: [width] shift.
        eps: Added to the variance.
        out: [rows, width] result.

    Returns:
        [3, width]: the mean, 1 / deviation and the unbiased variance.
    """
    zero = x.dtype.type(0)
    count = max(mask.sum(), 1)
    width = x.shape[1]
    totals, squares = np.zeros(width), np.zeros(width)  # float64, since a batch may have a million rows
    for row in range(len(x)):
        if mask[row]:
            for column in range(width):
                wide = np.float64(x[row, column])
                totals[column] += wide
                squares[column] += wide * wide
    moments = np.empty((3, width), x.dtype)
    scale = np.empty(width, x.dtype)
    for column in range(width):
        mean = totals[column] / count
        variance = max(squares[column] / count - mean * mean, 0.0)
        moments[0, column] = mean
        moments[1, column] = (variance + eps) ** -0.5
        moments[2, column] = variance * count / max(count - 1, 1)
        scale[column] = moments[1, column] * weight[column]
    for row in range(len(x)):
        for column in range(width):
            value = (x[row, column] - moments[0, column]) * scale[column] + bias[column]
            out[row, column] = zero if value < zero else value
    return moments


@kernel
def normalise_gradients(
    x: np.ndarray, mask: np.ndarray, weight: np.ndarray, moments: np.ndarray, out: np.ndarray, grad: np.ndarray
) -> np.ndarray:
    """Compute the gradients of `normalise`.

    Args:
        x: As in `normalise`.
        mask: As in `normalise`.
        weight: As in `normalise`.
        moments: What it returned.
        out: Its result.
        grad: The gradient of `out`, which becomes that of `x` in place.

    Returns:
        [2, width]: the gradients of the weight and the bias.
    """
    zero = x.dtype.type(0)
    count = max(mask.sum(), 1)
    width = x.shape[1]
    sums = np.zeros((2, width), x.dtype)
    for row in range(len(x)):
        for column in range(width):
            value = grad[row, column]
            grad[row, column] = value if out[row, column] > zero else zero
        for column in range(width if mask[row] else 0):
            sums[0, column] += grad[row, column] * (x[row, column] - moments[0, column])
            sums[1, column] += grad[row, column]
    scale = np.empty(width, x.dtype)
    level, slope = np.empty(width, x.dtype), np.empty(width, x.dtype)
    for column in range(width):
        sums[0, column] *= moments[1, column]
        scale[column] = moments[1, column] * weight[column]
        level[column], slope[column] = sums[1, column] / count, sums[0, column] * moments[1, column] / count
    for row in range(len(x)):
        for column in range(width if mask[row] else 0):
            centred = x[row, column] - moments[0, column]
            grad[row, column] = scale[column] * (grad[row, column] - level[column] - centred * slope[column])
    return sums
