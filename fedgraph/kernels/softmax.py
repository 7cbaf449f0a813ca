"""The softmax over each target's edges, optionally fused with graph attention's scores.

In the fused form an edge's score is `leaky_relu(sending[source] + receiving[target])`, and is never stored. The
helpers take that form's inputs as `fused`, which is (indices, sending, receiving, slope).
"""

from typing import Any

import numpy as np

from fedgraph.kernels.runtime import first_row, inlined, kernel
from fedgraph.kernels.vectors import fma, in_tiles, load, store, where_greater


@inlined
def _fused_sum(zero: Any, head: int, row: int, edge: int, fused: tuple) -> Any:
    """`sending[source] + receiving[target]`, for a vector of heads."""
    indices, sending, receiving, _ = fused
    heads = sending.shape[1]
    return fma(
        load(receiving, row * heads + head, zero), load(sending, indices[np.uint64(edge)] * heads + head, zero), 1
    )


@inlined
def _leaky(zero: Any, sums: Any, values: Any, fused: tuple) -> Any:
    """`values` times the leaky ReLU's slope at `sums`."""
    return where_greater(sums, zero, values, fma(zero, values, fused[3]))


@in_tiles
def _subtract_max(
    zero: Any, head: int, row: int, edges: range, scores: np.ndarray, fused: tuple, out: np.ndarray
) -> None:
    heads = out.shape[1]
    peak = zero
    for edge in edges:
        if len(fused[1]):
            sums = _fused_sum(zero, head, row, edge, fused)
            score = _leaky(zero, sums, sums, fused)
        else:
            score = load(scores, edge * heads + head, zero)
        store(out, edge * heads + head, score)
        peak = score if edge == edges.start else where_greater(score, peak, score, peak)
    for edge in edges:
        store(out, edge * heads + head, fma(load(out, edge * heads + head, zero), peak, -1))


@kernel
def subtract_max(
    part: int,
    parts: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    scores: np.ndarray,
    sending: np.ndarray,
    receiving: np.ndarray,
    slope: float,
    out: np.ndarray,
) -> None:
    """Write each score less the largest of its target. The caller exponentiates, for which torch has vector code.

    Args:
        part: This thread's part of the targets.
        parts: The number of parts.
        indptr: [targets + 1] offsets.
        indices: [edges] sources.
        scores: [edges, heads] scores. The fused form does not read them.
        sending: [sources, heads] terms of the fused form, which is used if this has rows.
        receiving: [targets, heads] terms of the fused form.
        slope: The leaky ReLU's negative slope, at most 1.
        out: [edges, heads] result.
    """
    for row in range(first_row(indptr, part, parts), first_row(indptr, part + 1, parts)):
        edges = range(indptr[row], indptr[row + 1])
        _subtract_max(out, 0, out.shape[1], (row, edges, scores, (indices, sending, receiving, slope), out))


@kernel
def normalise(part: int, parts: int, indptr: np.ndarray, powers: np.ndarray) -> None:
    """Divide each edge's value by the sum over its target's edges, in place.

    Args:
        part: This thread's part of the targets.
        parts: The number of parts.
        indptr: [targets + 1] offsets.
        powers: [edges, heads] exponentials of the scores.
    """
    for row in range(first_row(indptr, part, parts), first_row(indptr, part + 1, parts)):
        start, end = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        for head in range(powers.shape[1]):
            total = 0.0
            for edge in range(start, end):
                total += powers[edge, head]
            scale = powers.dtype.type(1 / total)
            for edge in range(start, end):
                powers[edge, head] *= scale


@in_tiles
def _score_gradients(
    zero: Any,
    head: int,
    row: int,
    edges: range,
    coefficients: np.ndarray,
    grad: np.ndarray,
    fused: tuple,
    out: np.ndarray,
) -> None:
    heads = out.shape[1]
    mean = zero
    for edge in edges:
        mean = fma(mean, load(coefficients, edge * heads + head, zero), load(grad, edge * heads + head, zero))
    for edge in edges:
        at = edge * heads + head
        result = fma(zero, load(coefficients, at, zero), fma(load(grad, at, zero), mean, -1))
        if len(fused[1]):
            result = _leaky(zero, _fused_sum(zero, head, row, edge, fused), result, fused)
        store(out, at, result)


@kernel
def score_gradients(
    part: int,
    parts: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    coefficients: np.ndarray,
    grad: np.ndarray,
    sending: np.ndarray,
    receiving: np.ndarray,
    slope: float,
    out: np.ndarray,
) -> None:
    """Compute the gradient of the scores or, in the fused form, of the sums inside the leaky ReLU.

    Args:
        part: This thread's part of the targets.
        parts: The number of parts.
        indptr: [targets + 1] offsets.
        indices: [edges] sources.
        coefficients: [edges, heads] result of the softmax.
        grad: Its gradient.
        sending: As in `subtract_max`.
        receiving: As in `subtract_max`.
        slope: As in `subtract_max`.
        out: [edges, heads] result.
    """
    for row in range(first_row(indptr, part, parts), first_row(indptr, part + 1, parts)):
        edges = range(indptr[row], indptr[row + 1])
        fused = (indices, sending, receiving, slope)
        _score_gradients(out, 0, out.shape[1], (row, edges, coefficients, grad, fused, out))
