"""Neighbour sampling on a CSC structure."""

import numpy as np

from fedgraph.kernels import frozen, kernel
from fedgraph.kernels.hashing import below, mix
from fedgraph.kernels.segments import pick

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
                edge, repeated = start + below(base, j, last + 1), False
                for earlier in range(np.uint64(at), np.uint64(at + j)):
                    repeated |= edges[earlier] == edge
                edges[np.uint64(at + j)] = start + last if repeated else edge
        else:
            taken = 0
            for j in range(degree):
                if below(base, j, degree - j) < count - taken:
                    edges[at + taken] = start + j
                    taken += 1
        at += count


@kernel
def _count_until(times: np.ndarray, starts: np.ndarray, degrees: np.ndarray, until: np.ndarray) -> np.ndarray:
    counts = np.empty(len(starts), np.int64)
    for i in range(len(starts)):
        low, high = 0, degrees[i]
        while low < high:
            middle = (low + high) >> 1
            if times[starts[i] + middle] <= until[i]:
                low = middle + 1
            else:
                high = middle
        counts[i] = low
    return counts


def count_until(times: np.ndarray, starts: np.ndarray, degrees: np.ndarray, until: np.ndarray) -> np.ndarray:
    """How many of each row's rising `times` are at or before its entry in `until`."""
    return _count_until(frozen(times), frozen(starts), frozen(degrees), frozen(until, np.float64))


def sample_counts(degrees: np.ndarray, fanout: int, replace: bool) -> np.ndarray:
    if fanout < 0:
        return degrees
    return np.where(degrees > 0, fanout, 0) if replace else np.minimum(degrees, fanout)


def spans(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each row starts, and its length."""
    starts = pick(indptr, rows).astype(np.int64, copy=False)
    return starts, pick(indptr[1:], rows) - starts


def choose(
    starts: np.ndarray, degrees: np.ndarray, counts: np.ndarray, keys: np.ndarray, replace: bool, seed: np.uint64
) -> np.ndarray:
    """`counts[i]` of the `degrees[i]` positions from `starts[i]` on, uniformly, for every i."""
    edges = np.empty(counts.sum(), np.int64)
    _sample(frozen(starts), frozen(degrees), frozen(counts), frozen(keys), replace, seed, edges)
    return edges


def sample_edges(
    indptr: np.ndarray, rows: np.ndarray, keys: np.ndarray, fanout: int, replace: bool, seed: np.uint64
) -> tuple[np.ndarray, np.ndarray]:
    """Choose incoming edges of `rows` uniformly; a fan-out of -1 takes them all.

    Returns how many each row got, and their positions in the CSC. A row's choice depends only on its
    key, its degree and `seed`.
    """
    starts, degrees = spans(indptr, rows)
    counts = sample_counts(degrees, fanout, replace)
    return counts, choose(starts, degrees, counts, keys, replace and fanout >= 0, seed)
