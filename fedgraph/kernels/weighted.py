"""Neighbour sampling in proportion to positive weights."""

import numpy as np

from fedgraph.kernels import frozen, kernel
from fedgraph.kernels.hashing import mix, unit

# Without replacement, repeats are drawn again this many times in a row before the rest is settled by a scan.
_TRIES = 8


@kernel
def _running_sums(indptr: np.ndarray, weights: np.ndarray) -> np.ndarray:
    sums = weights.copy()
    for row in range(len(indptr) - 1):
        for at in range(indptr[row] + 1, indptr[row + 1]):
            sums[at] += sums[at - 1]
    return sums


def running_sums(indptr: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's sums start afresh, so their rounding does not depend on the rows beside it."""
    return _running_sums(frozen(indptr, np.int64), frozen(weights, np.float64))


@kernel
def _one(sums: np.ndarray, start: int, degree: int, share: float) -> int:
    point, low, high = share * sums[start + degree - 1], 0, degree - 1
    while low < high:
        middle = (low + high) >> 1
        if sums[start + middle] <= point:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _by_rejection(
    sums: np.ndarray, start: int, degree: int, base: np.uint64, marks: np.ndarray, out: np.ndarray
) -> int:
    taken = misses = counter = 0
    while taken < len(out) and misses < _TRIES:
        edge = _one(sums, start, degree, unit(base, degree + counter))
        counter += 1
        if marks[edge]:
            misses += 1
        else:
            marks[edge], out[taken], misses = True, edge, 0
            taken += 1
    return taken


@kernel
def _by_race(weights: np.ndarray, base: np.uint64, marks: np.ndarray, out: np.ndarray) -> None:
    """The first to arrive, after exponential waits at the rates `weights`, are a draw without replacement."""
    waits, held = np.empty(len(out)), 0
    for edge in range(len(weights)):
        if marks[edge]:
            continue
        wait = -np.log1p(-unit(base, edge)) / weights[edge]
        if held < len(out):
            held += 1
        elif wait >= waits[held - 1]:
            continue
        at = held - 1
        while at > 0 and waits[at - 1] > wait:
            waits[at], out[at] = waits[at - 1], out[at - 1]
            at -= 1
        waits[at], out[at] = wait, edge


@kernel
def _sample(
    weights: np.ndarray,
    sums: np.ndarray,
    starts: np.ndarray,
    degrees: np.ndarray,
    counts: np.ndarray,
    keys: np.ndarray,
    replace: bool,
    seed: np.uint64,
    marks: np.ndarray,
    edges: np.ndarray,
) -> None:
    at = 0
    for i in range(len(keys)):
        start, degree, out = starts[i], degrees[i], edges[at : at + counts[i]]
        base = mix(np.uint64(keys[i]) ^ seed)
        if replace or len(out) == degree:
            for j in range(len(out)):
                out[j] = _one(sums, start, degree, unit(base, j)) if replace else j
        else:
            taken = _by_rejection(sums, start, degree, base, marks, out)
            if taken < len(out):
                _by_race(weights[start : start + degree], base, marks, out[taken:])
        for j in range(len(out)):
            marks[out[j]] = False
            out[j] += start
        at += len(out)


def choose_weighted(
    weights: np.ndarray,
    sums: np.ndarray,
    starts: np.ndarray,
    degrees: np.ndarray,
    counts: np.ndarray,
    keys: np.ndarray,
    replace: bool,
    seed: np.uint64,
) -> np.ndarray:
    """Like `sample.choose`. Without replacement, each draw is in proportion among those that are left."""
    edges, marks = np.empty(counts.sum(), np.int64), np.zeros(degrees.max(initial=0), bool)
    arrays = frozen(weights, np.float64), frozen(sums), frozen(starts), frozen(degrees), frozen(counts), frozen(keys)
    _sample(*arrays, replace, seed, marks, edges)
    return edges
