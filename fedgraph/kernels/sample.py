"""Neighbour sampling on a CSC structure."""

import numpy as np

from fedgraph.kernels import frozen, kernel
from fedgraph.kernels.hashing import below, mix

# Floyd's method costs fan-out squared, and a scan costs the degree.
_FLOYD_UP_TO = 64


@kernel
def _sample(
    starts: np.ndarray,
    degrees: np.ndarray,
    counts: np.ndarray,
    keys: np.ndarray,
    replace: bool,
    seed: np.uint64,
    edges: np.ndarray,
) -> None:
    at = 0
    for i in range(len(keys)):
        start, degree, count = starts[i], degrees[i], counts[i]
        base = mix(np.uint64(keys[i]) ^ seed)
        if replace:
            for j in range(count):
                edges[at + j] = start + below(base, j, degree)
        elif count == degree:
            for j in range(count):
                edges[at + j] = start + j
        elif count <= _FLOYD_UP_TO:
            for j in range(count):
                last = degree - count + j
                edge = start + below(base, j, last + 1)
                for earlier in range(j):
                    if edges[at + earlier] == edge:
                        edge = start + last
                edges[at + j] = edge
        else:
            taken = 0
            for j in range(degree):
                if below(base, j, degree - j) < count - taken:
                    edges[at + taken] = start + j
                    taken += 1
        at += count


def sample_counts(degrees: np.ndarray, fanout: int, replace: bool) -> np.ndarray:
    if fanout < 0:
        return degrees
    return np.where(degrees > 0, fanout, 0) if replace else np.minimum(degrees, fanout)


def sample_edges(
    indptr: np.ndarray, rows: np.ndarray, keys: np.ndarray, fanout: int, replace: bool, seed: np.uint64
) -> tuple[np.ndarray, np.ndarray]:
    """Choose incoming edges of `rows` uniformly; a fan-out of -1 takes them all.

    Returns how many each row got, and their positions in the CSC. A row's choice depends only on its
    key, its degree and `seed`.
    """
    starts = indptr[rows].astype(np.int64, copy=False)
    degrees = indptr[rows + 1] - starts
    counts = sample_counts(degrees, fanout, replace)
    edges = np.empty(counts.sum(), np.int64)
    _sample(starts, degrees, counts, frozen(keys), replace and fanout >= 0, seed, edges)
    return counts, edges
