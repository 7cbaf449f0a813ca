"""Planted leaks are found, and columns that are only useful are not."""

import numpy as np
import pytest

from fedgraph.data.checks.leaks import dependence, find_leaks
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.schema import Target

ROWS = 4000


def leaking(column, labels, kind="class", layout=np.asarray):
    """The leaks among a column, which may have several inputs, and three of noise."""
    inputs = np.column_stack([np.random.default_rng(9).normal(size=(len(labels), 3)), column]).astype(np.float32)
    names = ["a", "b", "c", *["planted"] * (inputs.shape[1] - 3)]
    target = Target(node_type="node", kind=kind, names=())
    return [leak.column for leak in find_leaks(layout(inputs), names, labels, target)]


LEAKS = {
    "a copy": lambda y, noise: y,
    "a threshold": lambda y, noise: y + noise / 20,
    "a band": lambda y, noise: np.where(y, noise / 20, np.sign(noise) * (1 + abs(noise))),
    "a sentinel for the usual class": lambda y, noise: np.where(y, noise, -1),
    "a sentinel for the rare class": lambda y, noise: np.where(y, 0, noise),
    "a value for a third of the rare class": lambda y, noise: np.where(y & (noise > 0.3), noise, -1),
    "a sentinel for half of the rare class": lambda y, noise: np.where(y & (noise > -0.2), -1, noise),
    "a category": lambda y, noise: np.eye(16)[8 * y + np.arange(len(y)) % 8],
}


@pytest.mark.parametrize("share", [0.02, 0.1, 0.4])
@pytest.mark.parametrize("leak", LEAKS)
def test_a_leak_is_found(leak, share):
    random = np.random.default_rng(0)
    labels = (random.random(ROWS) < share).astype(np.int64)
    column = LEAKS[leak](labels, random.normal(size=ROWS))
    assert leaking(column, labels) == leaking(column, labels, layout=SparseRows.from_dense) == ["planted"]


def test_other_kinds_of_label():
    random = np.random.default_rng(0)
    classes = random.choice(4, ROWS, p=[0.85, 0.05, 0.05, 0.05])
    assert leaking(np.where(classes, random.random(ROWS), -1), classes) == ["planted"]
    assert leaking(np.arange(ROWS) % 7, np.arange(ROWS) % 7) == ["planted"]
    values = random.lognormal(size=(ROWS, 2)).astype(np.float32)
    values[::5] = np.nan
    assert leaking(np.nan_to_num(np.log(values[:, 1])), values, "regression") == ["planted"]
    assert leaking(np.nan_to_num(np.log(values[:, 1])) + random.normal(size=ROWS) / 3, values, "regression") == []
    assert leaking(values[:, 1] > 2, np.where(np.isnan(values), np.nan, values > 2), "multilabel") == ["planted"]


@pytest.mark.parametrize("share", [0.002, 0.1, 0.5])
def test_a_strong_column_is_no_leak(share):
    random = np.random.default_rng(0)
    labels = np.sort(random.random(ROWS) < share).astype(np.int64)  # as in a file that is sorted by its label
    for column in (3 * labels + random.normal(size=ROWS), np.zeros(ROWS), labels ^ (random.random(ROWS) < 0.1)):
        assert leaking(column, labels) == []


def test_luck_among_few_rows_and_many_columns_is_no_leak():
    random = np.random.default_rng(0)
    assert leaking(random.normal(size=(10, 2000)), np.arange(10) % 2) == []
    assert leaking(np.arange(20) % 2, np.arange(20) % 2) == ["planted"]


def test_the_coefficient_is_that_of_the_paper():
    random = np.random.default_rng(0)
    values = random.normal(size=ROWS)
    ranks = (values**2 + random.normal(size=ROWS)).argsort().argsort()
    published = 1 - 3 * np.abs(np.diff(ranks[values.argsort()])).sum() / (ROWS**2 - 1)
    assert dependence(values[:, None], ranks.astype(float)) == pytest.approx(published, abs=1e-3)
