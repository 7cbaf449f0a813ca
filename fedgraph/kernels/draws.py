"""Neighbour sampling on a CSC structure.

Neighbour sampling in proportion to positive weights.

Dropout whose draws are a function of a row's key, with the ReLU before it. No mask is stored.
"""

import numpy as np

from fedgraph.kernels.hashing import below, mix, unit
from fedgraph.kernels.runtime import frozen, kernel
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
def _sample_weighted(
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
    _sample_weighted(*arrays, replace, seed, marks, edges)
    return edges


@kernel
def drop(
    part: int, parts: int, keys: np.ndarray, seed: np.uint64, rate: float, relu: bool, x: np.ndarray, out: np.ndarray
) -> None:
    """Zero with probability `rate`, else x / (1 - rate). The hash has 32 bits, so that eight are drawn at once."""
    threshold, kept, zero = np.uint32(rate * 2.0**32), x.dtype.type(1 / (1 - rate)), x.dtype.type(0)
    for row in range(len(x) * part // parts, len(x) * (part + 1) // parts):
        base = mix(np.uint64(keys[row]) ^ seed)
        low, high = np.uint32(base), np.uint32(base >> np.uint64(32))
        for column in range(x.shape[1]):
            bits = np.uint32(low + np.uint32(column) * np.uint32(0x9E3779B9))
            bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
            bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13)) ^ high) * np.uint32(0xC2B2AE35))
            bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
            value = x[row, column]
            out[row, column] = (zero if relu and value < zero else value) * (kept if bits >= threshold else zero)


@kernel
def where_positive(part: int, parts: int, result: np.ndarray, scale: float, grad: np.ndarray, out: np.ndarray) -> None:
    """The gradient of ReLU and dropout together, which their result tells."""
    kept, zero = grad.dtype.type(scale), grad.dtype.type(0)
    for row in range(len(grad) * part // parts, len(grad) * (part + 1) // parts):
        for column in range(grad.shape[1]):
            value = grad[row, column] * kept
            out[row, column] = value if result[row, column] > zero else zero
