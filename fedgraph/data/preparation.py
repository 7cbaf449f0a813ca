"""Steps that any source may apply: a random split, and the normalisation of features."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator

from fedgraph.data import Source
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.graph import Graph
from fedgraph.graph.schema import FEATURES, LABEL, SPLIT, SPLITS
from fedgraph.kernels.hashing import combine, shuffled, stream
from fedgraph.kernels.segments import segment_ids
from fedgraph.settings import NonNegative


def _whole(shares: tuple[float, ...]) -> tuple[float, ...]:
    if len(shares) != 3 or shares[0] == 0 or sum(shares) > 1 + 1e-9:
        raise ValueError("give the shares [train,val,test], with some to train on and a sum of at most 1")
    return shares


Shares = Annotated[tuple[NonNegative, ...], AfterValidator(_whole)]
DEFAULT_SHARES = (0.6, 0.2, 0.2)


def labelled(labels: np.ndarray) -> np.ndarray:
    return labels >= 0 if labels.ndim == 1 else ~np.isnan(labels).all(axis=1)


def random_split(keys: np.ndarray, shares: tuple[float, ...], seed: int) -> np.ndarray:
    """Split flags for `keys`. Each depends on its own key alone, so owners who split apart agree."""
    uniform = combine(keys, stream("split", seed)).view(np.uint64) / 2.0**64
    return _flags(np.searchsorted(np.cumsum(shares), uniform, side="right"))


def exact_split(keys: np.ndarray, shares: tuple[float, ...], seed: int) -> np.ndarray:
    """Split flags in the given shares to the nearest node, for one who holds all the keys."""
    ranks = np.argsort(shuffled(keys, stream("split", seed)))
    return _flags(np.searchsorted(np.cumsum(shares) * len(keys), ranks + 0.5))


def time_split(times: np.ndarray, cuts: tuple[float, ...]) -> np.ndarray:
    """Split flags by time. `cuts` are the last times of the training, validation and test parts."""
    return _flags(np.searchsorted(cuts, times))


def _flags(parts: np.ndarray) -> np.ndarray:
    return np.array([*SPLITS.values(), 0], np.uint8)[parts]


def _unit_rows(features: np.ndarray | SparseRows) -> np.ndarray | SparseRows:
    if isinstance(features, np.ndarray):
        sums = np.abs(features).sum(axis=1, keepdims=True)
        return features / np.where(sums > 0, sums, 1)
    rows = segment_ids(features.indptr)
    sums = np.bincount(rows, np.abs(features.values))[rows]
    return replace(features, values=(features.values / np.where(sums > 0, sums, 1)).astype(np.float32))


class DataSet(Source):
    """A source of a finished graph. `split` replaces its own split; one without gets 60/20/20."""

    split: Shares | None
    normalize: Literal["none", "row"]

    def read(self) -> Graph:
        raise NotImplementedError

    def load(self, seed: int) -> Graph:
        return self.prepare(self.read(), seed)

    def prepare(self, graph: Graph, seed: int) -> Graph:
        if graph.target is not None:
            columns = graph.nodes[graph.target.node_type].columns
            if self.split is not None or SPLIT not in columns:
                known = labelled(np.asarray(columns[LABEL]))
                flags = np.zeros(len(known), np.uint8)
                flags[known] = exact_split(
                    graph.keys[graph.target.node_type][known], self.split or DEFAULT_SHARES, seed
                )
                columns[SPLIT] = flags
        if self.normalize == "row":
            graph.encoding["normalize"] = self.normalize
            for nodes in graph.nodes.values():
                if isinstance(features := nodes.columns.get(FEATURES), np.ndarray | SparseRows):
                    nodes.columns[FEATURES] = _unit_rows(features)
        return graph
