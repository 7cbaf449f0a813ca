"""Random draws that follow node keys: which neighbours to sample, and which activations to drop.

A row's draw depends only on its key, its own edges and the seed, so it is the same at whichever client holds the row.
Neighbours are drawn from a CSC structure, uniformly (`choose`) or by weight (`choose_weighted`). Dropout (`drop`)
stores no mask.
"""

import numpy as np

from fedgraph.kernels.hashing import below, mix, unit
from fedgraph.kernels.runtime import kernel, with_frozen_inputs
from fedgraph.kernels.segments import pick
from fedgraph.kernels.vectors import prefetch

# Floyd's method costs fan-out squared, and a scan costs the degree.
_FLOYD_UP_TO = 64
_AHEAD = 48  # edges between asking for memory and reading it
_BLOCK = 64  # rows that draw side by side, in vector instructions


def spans(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each of some rows starts, and its length.

    Args:
        indptr: The offsets of all rows.
        rows: The rows wanted.
    """
    starts = pick(indptr, rows).astype(np.int64, copy=False)
    return starts, pick(indptr[1:], rows) - starts


@with_frozen_inputs
@kernel
def count_until(times: np.ndarray, starts: np.ndarray, degrees: np.ndarray, until: np.ndarray) -> np.ndarray:
    """Count each row's edges that are no later than a given time.

    Args:
        times: Each edge's time, rising within a row.
        starts: [rows] positions of the rows' first edges.
        degrees: [rows] numbers of edges.
        until: [rows] latest times, inclusive.
    """
    counts = np.empty(len(starts), np.int64)
    for i in range(len(starts)):
        low, high = 0, degrees[i]
        while low < high:
            middle = (low + high) >> 1
            if times[starts[i] + middle] <= np.float64(until[i]):
                low = middle + 1
            else:
                high = middle
        counts[i] = low
    return counts


def sample_counts(degrees: np.ndarray, fanout: int, replace: bool) -> np.ndarray:
    """Return how many edges each row is to draw.

    Args:
        degrees: [rows] numbers of edges to draw from.
        fanout: The number wanted, or -1 for all.
        replace: Whether an edge may be drawn twice, so that any row with an edge gets the full fan-out.
    """
    if fanout < 0:
        return degrees
    return np.where(degrees > 0, fanout, 0) if replace else np.minimum(degrees, fanout)


@kernel
def _floyd(bases: np.ndarray, degrees: np.ndarray, counts: np.ndarray, drawn: np.ndarray) -> None:
    """Draw distinct edges for a block of rows by Floyd's method. Draw j of row i goes to `drawn[j, i]`.

    All rows make as many draws as the one that needs most, so that no loop branches. The surplus is never read.
    """
    rows = len(degrees)
    most = 0
    for i in range(rows):
        most = max(most, counts[i] if counts[i] < min(degrees[i], _FLOYD_UP_TO + 1) else 0)
    for j in range(most):
        for i in range(rows):
            drawn[j, i] = below(bases[i], j, degrees[i] - counts[i] + j + 1)
        for earlier in range(j):
            for i in range(rows):  # no earlier draw can have reached this last edge
                last = degrees[i] - counts[i] + j
                drawn[j, i] = last if drawn[j, i] == drawn[earlier, i] else drawn[j, i]


@with_frozen_inputs
@kernel
def choose(
    starts: np.ndarray, degrees: np.ndarray, counts: np.ndarray, keys: np.ndarray, replace: bool, seed: np.uint64
) -> np.ndarray:
    """Draw edges of each row uniformly.

    Args:
        starts: [rows] positions of the rows' first edges.
        degrees: [rows] numbers of edges to draw from.
        counts: [rows] numbers to draw, from `sample_counts`.
        keys: [rows] keys, which decide the draws together with `seed`.
        replace: Whether an edge may be drawn twice.
        seed: A seed from `stream`.

    Returns:
        The positions of the drawn edges, row after row.
    """
    edges = np.empty(counts.sum(), np.int64)
    bases = np.empty(_BLOCK, np.uint64)
    drawn = np.empty((_FLOYD_UP_TO, _BLOCK), np.int64)
    at = 0
    for i in range(len(keys)):
        place = i % _BLOCK
        if place == 0:
            for other in range(min(_BLOCK, len(keys) - i)):
                bases[other] = mix(np.uint64(keys[np.uint64(i + other)]) ^ seed)
            if not replace:
                _floyd(bases, degrees[i : i + _BLOCK], counts[i : i + _BLOCK], drawn)
        start, degree = starts[i], degrees[i]
        count = counts[i]
        base = bases[place]
        if replace:
            for j in range(count):
                edges[at + j] = start + below(base, j, degree)
        elif count == degree:
            for j in range(count):
                edges[at + j] = start + j
        elif count <= _FLOYD_UP_TO:
            for j in range(count):
                edges[np.uint64(at + j)] = start + drawn[j, np.uint64(place)]
        else:
            taken = 0
            for j in range(degree):
                if below(base, j, degree - j) < count - taken:
                    edges[at + taken] = start + j
                    taken += 1
        at += count
    return edges


@with_frozen_inputs
@kernel
def sources_of(
    edges: np.ndarray, sources: np.ndarray, keys: np.ndarray, owners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the key and the owner of each drawn edge's source, in one pass over memory.

    Args:
        edges: The positions of the drawn edges.
        sources: Every stored edge's source, as a local id.
        keys: Each local id's key.
        owners: Each local id's owner.
    """
    found_keys = np.empty(len(edges), keys.dtype)
    found_owners = np.empty(len(edges), owners.dtype)
    for i in range(len(edges) + _AHEAD):
        if i + _AHEAD < len(edges):
            prefetch(sources, edges[np.uint64(i + _AHEAD)], 1)
        if i < len(edges):
            if np.uint64(edges[i]) >= np.uint64(len(sources)):
                raise IndexError("a drawn edge is not among the stored ones")
            source = found_keys[i] = sources[np.uint64(edges[i])]
            prefetch(keys, source, 1)
            prefetch(owners, source, 1)
        if i >= _AHEAD:
            place = np.uint64(i - _AHEAD)
            row = np.uint64(found_keys[place])
            if row >= np.uint64(min(len(keys), len(owners))):
                raise IndexError("an edge's source is not among the known nodes")
            found_keys[place] = keys[row]
            found_owners[place] = owners[row]
    return found_keys, found_owners


@kernel
def relabel(
    sources: np.ndarray, edges: np.ndarray, numbers: np.ndarray, ids: np.ndarray, count: int, out: np.ndarray
) -> int:
    """Number the sources of drawn edges in order of first appearance, and return how many nodes then have a number.

    Every source is first written down as the next new one, so that no branch depends on whether it is.

    Args:
        sources: Every stored edge's source, as a local id.
        edges: The positions of the drawn edges.
        numbers: Each local id's number, or -1. It is updated.
        ids: [local ids + 1] each number's local id. It is updated.
        count: How many nodes have a number so far.
        out: Receives the number of each drawn edge's source.
    """
    for i in range(len(edges) + _AHEAD):
        if i + 2 * _AHEAD < len(edges):
            prefetch(sources, edges[np.uint64(i + 2 * _AHEAD)], 1)
        if i < len(edges):
            if np.uint64(edges[i]) >= np.uint64(len(sources)):
                raise IndexError("a drawn edge is not among the stored ones")
            out[i] = sources[np.uint64(edges[i])]
            prefetch(numbers, out[i], 1)
        if i >= _AHEAD:
            place = np.uint64(i - _AHEAD)
            source = np.uint64(out[place])
            if source >= np.uint64(len(numbers)):
                raise IndexError("an edge's source is not among the known nodes")
            found = numbers[source]
            ids[np.uint64(count)] = source
            out[place] = numbers[source] = count if found < 0 else found
            count += found < 0
    return count


# Without replacement, repeats are drawn again this many times in a row before the rest is settled by a scan.
_TRIES = 8


@with_frozen_inputs
@kernel
def running_sums(indptr: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the cumulative weights within each row, as float64.

    Each row's sums start afresh, so their rounding does not depend on the rows beside it.

    Args:
        indptr: [rows + 1] offsets.
        weights: [edges] positive weights.
    """
    sums = weights.astype(np.float64)
    for row in range(len(indptr) - 1):
        for at in range(indptr[row] + 1, indptr[row + 1]):
            sums[at] += sums[at - 1]
    return sums


@kernel
def _draw_one(sums: np.ndarray, start: int, degree: int, share: float) -> int:
    """The edge of a row at which the running sum passes `share` of the row's total."""
    point = share * sums[start + degree - 1]
    low, high = 0, degree - 1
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
    """Fill `out` with distinct edges until `_TRIES` draws in a row are repeats. Returns how many it found."""
    taken = misses = counter = 0
    while taken < len(out) and misses < _TRIES:
        edge = _draw_one(sums, start, degree, unit(base, degree + counter))
        counter += 1
        if marks[edge]:
            misses += 1
        else:
            marks[edge] = True
            out[taken] = edge
            misses = 0
            taken += 1
    return taken


@kernel
def _by_race(weights: np.ndarray, base: np.uint64, marks: np.ndarray, out: np.ndarray) -> None:
    """The first to arrive, after exponential waits at the rates `weights`, are a draw without replacement."""
    waits = np.empty(len(out))
    held = 0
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


@with_frozen_inputs
@kernel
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
    """Draw edges of each row in proportion to their weights.

    Args:
        weights: [edges] positive weights.
        sums: Their `running_sums`.
        starts: [rows] positions of the rows' first edges.
        degrees: [rows] numbers of edges to draw from.
        counts: [rows] numbers to draw, from `sample_counts`.
        keys: [rows] keys, which decide the draws together with `seed`.
        replace: Whether an edge may be drawn twice. If not, each draw is in proportion among the edges that are left.
        seed: A seed from `stream`.

    Returns:
        The positions of the drawn edges, row after row.
    """
    edges = np.empty(counts.sum(), np.int64)
    marks = np.zeros(degrees.max() if len(degrees) else 0, np.bool_)  # the edges that the current row has taken
    at = 0
    for i in range(len(keys)):
        start, degree = starts[i], degrees[i]
        out = edges[at : at + counts[i]]
        base = mix(np.uint64(keys[i]) ^ seed)
        if replace or len(out) == degree:
            for j in range(len(out)):
                out[j] = _draw_one(sums, start, degree, unit(base, j)) if replace else j
        else:
            taken = _by_rejection(sums, start, degree, base, marks, out)
            if taken < len(out):
                _by_race(weights[start : start + degree], base, marks, out[taken:])
        for j in range(len(out)):
            marks[out[j]] = False
            out[j] += start
        at += len(out)
    return edges


@kernel
def drop(
    part: int, parts: int, keys: np.ndarray, seed: np.uint64, rate: float, relu: bool, x: np.ndarray, out: np.ndarray
) -> None:
    """Apply dropout: zero with probability `rate`, else x / (1 - rate).

    The hash has 32 bits, so that eight are drawn at once.

    Args:
        part: This thread's part of the rows.
        parts: The number of parts.
        keys: [rows] keys, which decide the mask together with `seed`.
        seed: A seed from `stream`.
        rate: The probability of a zero.
        relu: Whether to apply a ReLU first.
        x: [rows, width] input.
        out: [rows, width] result.
    """
    threshold = np.uint32(rate * 2.0**32)
    kept = x.dtype.type(1 / (1 - rate))
    zero = x.dtype.type(0)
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
    """Compute the gradient of `drop` with a ReLU, whose result tells which entries passed.

    Args:
        part: This thread's part of the rows.
        parts: The number of parts.
        result: [rows, width] output of `drop`.
        scale: 1 / (1 - rate).
        grad: The gradient of `result`.
        out: Receives the gradient of the input.
    """
    kept = grad.dtype.type(scale)
    zero = grad.dtype.type(0)
    for row in range(len(grad) * part // parts, len(grad) * (part + 1) // parts):
        for column in range(grad.shape[1]):
            value = grad[row, column] * kept
            out[row, column] = value if result[row, column] > zero else zero
