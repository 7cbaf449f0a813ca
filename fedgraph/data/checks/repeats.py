"""Fingerprints of examples, by which one that is in both the training and the test split is found."""

import numpy as np

from fedgraph.data.checks.examples import ENDS, Examples
from fedgraph.graph.columns import dense
from fedgraph.graph.graph import Graph
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE, SPLITS, TIME
from fedgraph.graph.small import CODES, GRAPH, PLACE, POSITION, SMILES
from fedgraph.kernels.hashing import KeyTable, combine
from fedgraph.kernels.segments import segment_ids

_REFINEMENTS = 8
_MOST_CELLS = 50_000_000


def _hash_rows(prints: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Take each row of `values` into its fingerprint."""
    for column in values.reshape(len(values), -1).T if len(values) else ():
        prints = combine(prints, (column.astype(np.float64) + 0.0).view(np.int64))
    return prints


def repeated(prints: np.ndarray, flags: np.ndarray) -> int:
    """Return how many test examples have the fingerprint of a training example.

    Args:
        prints: [examples] fingerprints.
        flags: [examples] the split.
    """
    training = KeyTable()
    training.add(prints[flags & SPLITS["train"] > 0])
    return int(np.count_nonzero(training.find(prints[flags & SPLITS["test"] > 0]) >= 0))


def graph_prints(data: Graph | Partition) -> np.ndarray:
    """Return a fingerprint for each small graph in `data`.

    A molecule's is a Weisfeiler-Lehman hash, which is the same however its SMILES is spelled. Other graphs may have
    too few features for that to tell them apart, so they must list the same nodes in the same order.
    """
    nodes = data.nodes[NODE].columns
    edges = data.edges[EDGE]
    if isinstance(data, Graph):
        keys = data.keys[GRAPH]
        targets = data.edges[EDGE].targets
    else:
        keys = data.nodes[GRAPH].book.keys
        targets = segment_ids(data.edges[EDGE].indptr)
    molecules = SMILES in data.nodes[GRAPH].columns
    colours = np.zeros(len(nodes[GRAPH]), np.int64)
    for name in (CODES, FEATURES) if molecules else (CODES, FEATURES, PLACE, POSITION):
        if name in nodes:
            colours = _hash_rows(colours, dense(nodes[name]))
    bonds = np.zeros(len(targets), np.int64)
    for name in (CODES, FEATURES):
        if name in edges.columns:
            bonds = _hash_rows(bonds, dense(edges.columns[name]))
    for _ in range(_REFINEMENTS if molecules else 1):
        around = np.zeros_like(colours)
        np.add.at(around, targets, combine(colours[edges.sources], bonds))
        colours = combine(colours, around)
    prints = np.zeros(len(keys), np.int64)
    np.add.at(prints, KeyTable(keys).find(np.asarray(nodes[GRAPH])), colours)
    return np.where(prints == 0, keys, prints)  # rows that could not be read have no nodes, and are not alike


def row_prints(examples: Examples, flags: np.ndarray) -> np.ndarray | None:
    """Return a fingerprint for each node or edge, or None if rows would be equal without being the same example.

    An edge is known by its ends. A node is known by its features only if these are varied enough: with their most
    varied input shuffled, hardly any test row may equal a training row.

    Args:
        examples: The nodes or edges.
        flags: Their split.
    """
    columns = examples.columns
    features = columns.get(FEATURES)
    if not isinstance(features, np.ndarray) or features.size > _MOST_CELLS:
        features = np.empty((len(flags), 0))
    prints = np.asarray(columns.get(ENDS, np.zeros(len(flags), np.int64)))
    for name in (LABEL, TIME):
        if name in columns:
            prints = _hash_rows(prints, np.asarray(columns[name]))
    if ENDS in columns:
        return _hash_rows(prints, features)
    if features.shape[1] < 2:
        return None
    sample = np.sort(features[:: len(features) // 1000 + 1], axis=0)
    variety = 1 + np.count_nonzero(np.diff(sample, axis=0), axis=0)
    place = variety.argmax()
    if variety[place] < len(sample) / 5:
        return None
    prints = _hash_rows(_hash_rows(prints, features[:, :place]), features[:, place + 1 :])
    shuffled = np.random.default_rng(0).permutation(features[:, place])
    if repeated(_hash_rows(prints, shuffled), flags) > np.count_nonzero(flags & SPLITS["test"]) / 100:
        return None
    return _hash_rows(prints, features[:, place])
