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


class Ranking(NamedTuple):
    """Distinct scores of one column, falling, with how many positives and examples score at least that."""

    scores: np.ndarray
    hits: np.ndarray
    alerts: np.ndarray


def resolution(columns: int) -> int:
    """Many columns get coarser bins. Their metrics are averaged, and so are their errors."""
    return min(256, max(16, 2048 // columns))


@cache
def _starts(columns: int) -> np.ndarray:
    starts, fineness = [0], resolution(columns)
    while starts[-1] <= MOST_EXAMPLES:
        starts.append(starts[-1] + max(1, starts[-1] // fineness))
    return np.array(starts)


def _bins(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bin: its histogram, as an index into the flattened `sizes`, its first rank and its count."""
    starts, flat = _starts(sizes.shape[1]), sizes.ravel()
    lengths = starts.searchsorted(flat)
    histogram = np.arange(len(flat)).repeat(lengths)
    place = np.arange(len(histogram)) - (lengths.cumsum() - lengths)[histogram]
    first = starts[place]
    return histogram, first, np.minimum(starts[place + 1], flat[histogram]) - first


def build(scores: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> dict[str, np.ndarray]:
    """All three are [examples, columns]. An entry that is neither positive nor negative is left out."""
    member = np.stack([positive.T, negative.T], axis=1)
    sizes = member.sum(axis=2, dtype=np.int64)[None]
    ranked = np.where(member, -scores.T[:, None].astype(np.float32), np.float32(np.inf))
    ranked.sort(axis=2)
    histogram, first, count = _bins(sizes)
    return {SIZES: sizes, SCORES: -ranked.reshape(sizes.size, len(scores))[histogram, first + count // 2]}


def is_whole(sums: Mapping[str, np.ndarray]) -> bool:
    sizes = sums[SIZES]
    return sums[SCORES].shape == (_starts(sizes.shape[1]).searchsorted(sizes).sum(),)


def rankings(sums: Mapping[str, np.ndarray], *, as_one: bool = False) -> list[Ranking]:
    """A ranking for each column with an example, or `as_one` for all the columns' entries together."""
    columns = sums[SIZES].shape[1]
    histogram, _, counts = _bins(sums[SIZES])
    hits = counts * (histogram & 1 == 0)
    if as_one or columns == 1:
        groups = [np.arange(len(counts))]
    else:
        column = (histogram >> 1) % columns
        # NumPy sorts short integers in linear time.
        order = column.astype(np.min_scalar_type(columns)).argsort(kind="stable")
        groups = np.split(order, np.bincount(column).cumsum()[:-1])
    return [_rank(sums[SCORES][group], hits[group], counts[group]) for group in groups if len(group)]


def _rank(scores: np.ndarray, hits: np.ndarray, counts: np.ndarray) -> Ranking:
    order = scores.argsort()[::-1]
    scores = scores[order]
    last = np.append(scores[1:] != scores[:-1], True)
    return Ranking(scores[last], hits[order].cumsum(dtype=float)[last], counts[order].cumsum(dtype=float)[last])
