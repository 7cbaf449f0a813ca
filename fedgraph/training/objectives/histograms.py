"""Histograms of scores whose bins hold fixed numbers of examples, so that no spread of scores defeats them.

A client ranks the positive and the negative examples of each column apart, highest score first. The bin that
starts at rank r holds max(1, r // resolution) examples, and is reported by its median score. So the number of
examples above any threshold is known to 1 part in 2 * resolution, at each client and therefore in the pool, and
the number of bins grows with the logarithm of the number of examples.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

# SIZES is int64 [clients, columns, 2]: how many positives and negatives. SCORES has their bins in that order.
SIZES, SCORES = KEYS = ("histogram_sizes", "histogram_scores")
MOST_EXAMPLES = 2**40

_LAST = np.float32(np.inf)


class Ranking(NamedTuple):
    """The pooled scores of each column that has any, as distinct scores in descending order, column after column.

    Attributes:
        scores: The distinct scores.
        hits: For each score, the number of its column's positives that have at least that score.
        alerts: The number of its column's examples that have at least that score.
        new_hits: The number of positives that have exactly that score.
        new_alerts: The number of examples that have exactly that score.
        firsts: For each column, the index of its highest score.
        lasts: For each column, the index of its lowest score.
    """

    scores: np.ndarray
    hits: np.ndarray
    alerts: np.ndarray
    new_hits: np.ndarray
    new_alerts: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray


def resolution(columns: int) -> int:
    """Return the resolution for this number of `columns`. Many get coarser bins, since their errors average out."""
    return min(256, max(16, 2048 // columns))


@cache
def _starts(columns: int) -> np.ndarray:
    """Return the first rank of every bin."""
    starts = [0]
    fineness = resolution(columns)
    while starts[-1] <= MOST_EXAMPLES:
        starts.append(starts[-1] + max(1, starts[-1] // fineness))
    return np.array(starts)


def _bins(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bin: its histogram, as an index into the flattened `sizes`, its first rank and its count."""
    starts = _starts(sizes.shape[1])
    lengths = starts.searchsorted(sizes.ravel())
    histogram = np.arange(sizes.size).repeat(lengths)
    place = np.arange(len(histogram)) - (lengths.cumsum() - lengths)[histogram]
    first = starts[place]
    return histogram, first, np.minimum(starts[place + 1], sizes.ravel()[histogram]) - first


def build(scores: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> dict[str, np.ndarray]:
    """Return one client's histograms, as the entries `SIZES` and `SCORES` of its sums.

    Args:
        scores: [examples, columns] scores.
        positive: [examples, columns] a mask of the positive entries.
        negative: [examples, columns] a mask of the negative entries. An entry in neither mask is left out.
    """
    examples, columns = scores.shape
    member = np.empty((columns, 2, examples), bool)
    member[:, 0] = positive.T
    member[:, 1] = negative.T
    sizes = np.add.reduce(member, axis=2, dtype=np.int64)[None]
    ranked = np.where(member, -scores.T[:, None].astype(np.float32), _LAST)
    ranked.sort(axis=2)
    if examples <= 2 * resolution(columns):  # each bin holds one
        return {SIZES: sizes, SCORES: -ranked[np.arange(examples) < sizes[0, :, :, None]]}
    histogram, first, count = _bins(sizes)
    return {SIZES: sizes, SCORES: -ranked.reshape(sizes.size, examples)[histogram, first + count // 2]}


def is_whole(sums: Mapping[str, np.ndarray]) -> bool:
    """Return whether `sums` holds as many bins as its sizes call for."""
    sizes = sums[SIZES]
    return sums[SCORES].shape == (_starts(sizes.shape[1]).searchsorted(sizes).sum(),)


def above(sums: Mapping[str, np.ndarray], threshold: np.float64) -> np.ndarray:
    """Return [columns, 2]: how many positives and negatives in the pooled `sums` score above `threshold`."""
    sizes = sums[SIZES]
    histogram, _, counts = _bins(sizes)
    totals = np.bincount(histogram, counts * (sums[SCORES] > threshold), minlength=sizes.size)
    return totals.astype(np.int64).reshape(sizes.shape).sum(axis=0)


def resolves(sums: Mapping[str, np.ndarray], threshold: np.float64) -> bool:
    """Return whether `above` is exact for `sums`: whether `threshold` lies above every bin of several examples."""
    _, _, counts = _bins(sums[SIZES])
    # No histogram begins with such a bin, and the bin before it bounds its scores.
    return not ((counts[1:] > 1) & (sums[SCORES][:-1] > threshold)).any()


def rank(sums: Mapping[str, np.ndarray], *, as_one: bool = False) -> Ranking:
    """Merge the clients' histograms into one ranking.

    Args:
        sums: The pooled sums.
        as_one: Whether to rank all columns' entries together, as one column.
    """
    columns = 1 if as_one else sums[SIZES].shape[1]
    histogram, _, counts = _bins(sums[SIZES])
    # A stable sort of short integers takes linear time.
    column = ((histogram >> 1) % columns).astype(np.min_scalar_type(columns))
    order = sums[SCORES].argsort()[::-1]
    order = order[column[order].argsort(kind="stable")]
    scores = sums[SCORES][order]
    opens = _changes(column[order])
    distinct = np.flatnonzero(opens | _changes(scores))
    firsts = np.flatnonzero(opens[distinct])
    ends = np.append(firsts, len(distinct))[1:]
    news = np.add.reduceat(np.stack([counts * (histogram & 1 == 0), counts]).take(order, axis=1), distinct, axis=1)
    totals = news.cumsum(axis=1)
    totals -= (totals[:, firsts] - news[:, firsts]).repeat(ends - firsts, axis=1)
    hits, alerts = totals.astype(float)
    new_hits, new_alerts = news.astype(float)
    return Ranking(scores[distinct], hits, alerts, new_hits, new_alerts, firsts, ends - 1)


def _changes(values: np.ndarray) -> np.ndarray:
    """Mark the first value, and each that differs from the one before."""
    changes = np.ones(len(values), bool)
    changes[1:] = values[1:] != values[:-1]
    return changes
