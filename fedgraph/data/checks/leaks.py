"""Finding a feature column that alone gives the label away.

The measure is Chatterjee's coefficient ("A New Coefficient of Correlation", 2021). The rows are sorted by the column,
with ties in random order, and the label's changes from one row to the next are compared with those of a random order.
It is 0 for an independent column and 1 if the label is any function of it, so a threshold, a category, a sentinel and
an empty cell are all found by one sort. A sentinel that marks only a part of the rarer class is looked for apart.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedgraph.graph.columns import Column, SparseRows, dense, take
from fedgraph.graph.schema import Target

# With two even classes, 0.9 is a column that alone is right for 97.4% of the rows.
_DECIDES = 0.9
_SUSPECT = 0.3
_SCREENED_ROWS = 600
_MOST_ROWS = 500_000
_FALSE_ALARMS = 1e-3
_FEWEST_MARKED = 20
_LEAST_MARKED_SHARE = 0.25
_MOST_LEAKS = 10


class Leak(NamedTuple):
    """A column that gives a label away.

    Attributes:
        column: Its name.
        share: 1 if it decides the label, and else the share of the rarer class that it sets apart.
    """

    column: str
    share: float


def _changes(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each column of `values`, by how much the label changes along it. Float labels are ranks."""
    steps = np.diff(labels[values.argsort(axis=0, kind="stable")], axis=0)
    return np.abs(steps).sum(axis=0) if labels.dtype.kind == "f" else np.count_nonzero(steps, axis=0)


def dependence(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return Chatterjee's coefficient for each column, scaled so that the best order of these labels gives 1.

    Args:
        values: [rows, columns], with the rows in random order.
        labels: [rows] integer classes, or float ranks.
    """
    count = len(labels)
    ordered = np.sort(labels)
    if labels.dtype.kind == "f":
        least = ordered[-1] - ordered[0]
        expected = 2 * np.dot(2 * np.arange(count) - count + 1, ordered) / count
    else:
        sizes = np.unique(ordered, return_counts=True)[1].astype(float)
        least = len(sizes) - 1
        expected = count - np.square(sizes).sum() / count
    if expected - least < 1:
        return np.zeros(values.shape[1])
    return (expected - _changes(values, labels)) / (expected - least)


def _log_odds_of_luck(values: np.ndarray, labels: np.ndarray) -> float:
    """The logarithm of about how likely a random order is to sort the labels as well as `values` does."""
    if labels.dtype.kind == "f":  # as halves
        labels = (labels > np.median(labels) if labels.max() > np.median(labels) else labels == labels.max()) * 1
    sizes = np.unique(labels, return_counts=True)[1].tolist()
    count = len(labels)
    spare = int(_changes(values[:, None], labels)[0]) - len(sizes) + 1
    orders = math.lgamma(count + 1) - sum(math.lgamma(size + 1) for size in sizes)
    # Each change beyond the fewest is placed somewhere; two of them set one row apart.
    as_good = math.lgamma(len(sizes) + 1) + spare * math.log(count * len(sizes)) / 2
    return as_good - orders


def _marked_share(values: np.ndarray, rare: np.ndarray) -> np.ndarray:
    """For each column, the share of the rows `rare` that a sentinel, such as -1 or an empty cell, sets apart.

    Either all other rows hold the sentinel, or none of them does. A share counts if 99% of what it marks is rare.
    """
    ordered = np.sort(values[rare], axis=0)
    # A value that a quarter of the rows hold is at one of these places.
    sentinels = ordered[(len(ordered) - 1) * np.arange(1, 8, 2) // 8]
    shares = np.zeros(values.shape[1])
    for marked in (values != np.median(values[~rare], axis=0), *(values == row for row in sentinels)):
        hits = marked[rare].sum(axis=0)
        pure = marked[~rare].sum(axis=0) <= hits / 100
        shares = np.maximum(shares, pure * hits / len(ordered))
    return shares


def _questions(labels: np.ndarray, target: Target) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each thing that a column could give away, as the rows that have it and their classes or ranks."""
    if target.kind == "class":
        rows = np.arange(len(labels))
        _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        yield rows, classes
        if len(sizes) > 2 and sizes.max() > len(labels) / 2:  # the usual class, against several kinds of fraud
            yield rows, (classes != sizes.argmax()).astype(np.int64)
        return
    for column in labels.T:
        rows = np.flatnonzero(~np.isnan(column))
        known = column[rows]
        if target.kind == "multilabel":
            yield rows, known.astype(np.int64)
        else:
            yield rows, np.sort(known).searchsorted(known).astype(float)


def _screened(answers: np.ndarray) -> np.ndarray:
    """A few rows, in which two classes are even if they can be. The rows are in random order already."""
    if answers.dtype.kind == "f" or answers.max() > 1:
        return np.arange(min(len(answers), _SCREENED_ROWS))
    chosen = np.concatenate([np.flatnonzero(answers == side)[: _SCREENED_ROWS // 2] for side in (0, 1)])
    return np.random.default_rng(0).permutation(chosen)


def _input(features: Column, place: int) -> np.ndarray:
    if not isinstance(features, SparseRows):
        return np.asarray(features)[:, place]
    entries = np.flatnonzero(features.indices == place)
    values = np.zeros(len(features), features.values.dtype)
    values[features.indptr.searchsorted(entries, side="right") - 1] = features.values[entries]
    return values


def _views(names: Sequence[str]) -> list[list[int]]:
    """The inputs to try together: each alone, and all those of a column that has several, such as a category."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)
    return [[place] for place in range(len(names))] + [group for group in places.values() if len(group) > 1]


def find_leaks(features: Column, names: Sequence[str], labels: np.ndarray, target: Target) -> list[Leak]:
    """Return the columns that alone give a label away, where there are rows enough to rule out luck.

    Args:
        features: [rows, inputs] of the labelled examples.
        names: The column that each of the first inputs comes from. Further inputs are not tried.
        labels: The examples' labels.
        target: What they mean.
    """
    random = np.random.default_rng(0)
    shuffled = random.permutation(len(labels))[:_MOST_ROWS]
    views = _views(names)
    weights = 1 + random.random(len(names))  # which give each category a number of its own
    leaks: dict[str, Leak] = {}
    for known, answers in _questions(labels[shuffled], target):
        if not views or not len(answers) or answers.min() == answers.max():
            continue
        rows = shuffled[known]
        few = _screened(answers)
        sample = dense(take(features, rows[few]))[:, : len(names)]
        groups = [sample[:, view] @ weights[view] for view in views[len(names) :]]
        sample = np.column_stack([sample, *groups])
        scores = dependence(sample, answers[few])
        rare = None
        if answers.dtype.kind != "f" and answers.max() == 1:
            rare = answers == (2 * answers.sum() <= len(answers))
            scores = np.maximum(scores, 2 * _marked_share(sample, rare[few]))
        # A few hundred rows rule out most columns. The likeliest of the rest are tried on all rows.
        for index in np.argsort(-scores, kind="stable")[: 3 * _MOST_LEAKS]:
            name = names[views[index][0]]
            if scores[index] < _SUSPECT or (name in leaks and leaks[name].share == 1):
                continue
            values = np.asarray(sum(_input(features, place) * weights[place] for place in views[index]))[rows]
            decides = dependence(values[:, None], answers)[0] >= _DECIDES
            if decides and _log_odds_of_luck(values, answers) < math.log(_FALSE_ALARMS / len(views)):
                leaks[name] = Leak(name, 1.0)
            elif rare is not None:
                share = float(_marked_share(values[:, None], rare)[0])
                if share >= _LEAST_MARKED_SHARE and share * rare.sum() >= _FEWEST_MARKED:
                    leaks.setdefault(name, Leak(name, share))
    return list(leaks.values())[:_MOST_LEAKS]
