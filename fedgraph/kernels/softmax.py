"""The softmax over each target's edges, optionally fused with graph attention's scores.

In the fused form an edge's score is `leaky_relu(sending[source] + receiving[target])`, and is never stored.
"""

import numpy as np

from fedgraph.kernels.runtime import first_row, kernel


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
    fused = len(sending) > 0
    leak = out.dtype.type(slope)
    for row in range(first_row(indptr, part, parts), first_row(indptr, part + 1, parts)):
        start, end = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        for head in range(out.shape[1]):
            peak = out.dtype.type(-np.inf)
            for edge in range(start, end):
                if fused:
                    score = sending[np.uint64(indices[edge]), head] + receiving[row, head]
                    score = max(score, leak * score)
                else:
                    score = scores[edge, head]
                out[edge, head] = score
                peak = max(peak, score)
            for edge in range(start, end):
                out[edge, head] -= peak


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
    fused = len(sending) > 0
    leak = out.dtype.type(slope)
    one = out.dtype.type(1)
    for row in range(first_row(indptr, part, parts), first_row(indptr, part + 1, parts)):
        start, end = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        for head in range(out.shape[1]):
            mean = out.dtype.type(0)
            for edge in range(start, end):
                mean += coefficients[edge, head] * grad[edge, head]
            for edge in range(start, end):
                leaks = fused and sending[np.uint64(indices[edge]), head] + receiving[row, head] <= 0
                out[edge, head] = coefficients[edge, head] * (grad[edge, head] - mean) * (leak if leaks else one)
