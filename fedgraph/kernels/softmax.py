"""The softmax over each row's edges, and graph attention's scores inside it. Scores are [edges, heads].

If `sending` [sources, heads] has rows, an edge's score is the leaky ReLU of its source's entry there plus its target's
in `receiving`, and is never stored.
"""

import numpy as np

from fedgraph.kernels.runtime import first_row, kernel


@kernel
def below_peaks(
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
    """Each score less the largest of its row. The caller takes the powers, for which torch has vector code."""
    fused, leak = len(sending) > 0, out.dtype.type(slope)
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
                out[edge, head], peak = score, max(peak, score)
            for edge in range(start, end):
                out[edge, head] -= peak


@kernel
def normalise(part: int, parts: int, indptr: np.ndarray, powers: np.ndarray) -> None:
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
    shares: np.ndarray,
    grad: np.ndarray,
    sending: np.ndarray,
    receiving: np.ndarray,
    slope: float,
    out: np.ndarray,
) -> None:
    """From the softmax and its gradient, that of the scores, or of the sums inside the leaky ReLU."""
    fused, leak, one = len(sending) > 0, out.dtype.type(slope), out.dtype.type(1)
    for row in range(first_row(indptr, part, parts), first_row(indptr, part + 1, parts)):
        start, end = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        for head in range(out.shape[1]):
            mean = out.dtype.type(0)
            for edge in range(start, end):
                mean += shares[edge, head] * grad[edge, head]
            for edge in range(start, end):
                leaks = fused and sending[np.uint64(indices[edge]), head] + receiving[row, head] <= 0
                out[edge, head] = shares[edge, head] * (grad[edge, head] - mean) * (leak if leaks else one)
