"""The two stored copies of each edge, and the features that nodes without any get from their edges.

A relation's edges are stored from both ends, and the two copies of an edge agree. A directed or typed relation has its
other copies in `edge_type.reverse()`, and an undirected one in its own type.
"""

import logging
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fedgraph.data.splits import labelled, no_labels
from fedgraph.errors import InputError
from fedgraph.graph.columns import Text, take
from fedgraph.graph.graph import Edges, Graph
from fedgraph.graph.schema import EDGE_ID, FEATURES, LABEL, REVERSED, SPLIT, TIME, EdgeType, Schema
from fedgraph.kernels.hashing import combine

log = logging.getLogger(__name__)

_DEGREE_BANDS = 14


class Mirror(NamedTuple):
    """Where a relation's edges are stored from their other end.

    Attributes:
        edge_type: The type that holds the other copies.
        rows: [edges]. Edge i has its other copy at `rows[i]` of that type.
    """

    edge_type: EdgeType
    rows: np.ndarray


def _signatures(edges: Edges, first: np.ndarray, second: np.ndarray, columns: list[str]) -> np.ndarray:
    """A hash of each edge's ends and of its values in `columns`."""
    found = combine(first.astype(np.int64), second)
    for name in columns:
        for values in np.asarray(edges.columns[name], np.float64).reshape(len(edges), -1).T:
            found = combine(found, (np.nan_to_num(values, nan=np.inf) + 0.0).view(np.int64))
    return found


def mirror_rows(edges: Edges, other: Edges, alike: tuple[str, ...]) -> np.ndarray | None:
    """Find each edge's copy from its other end among other edges.

    Args:
        edges: The edges to look for.
        other: The edges among which to look.
        alike: The columns in which two copies must be equal, if both have them.

    Returns:
        The row of `other` for each edge, or None unless `other` holds just those copies.
    """
    if len(edges) != len(other):
        return None
    columns = [name for name in alike if name in edges.columns and name in other.columns and len(edges)]
    ours = _signatures(edges, edges.sources, edges.targets, columns)
    theirs = _signatures(other, other.targets, other.sources, columns)
    if ours.sum() != theirs.sum():
        return None
    rows = np.empty(len(edges), np.int64)
    rows[np.argsort(ours, kind="stable")] = np.argsort(theirs, kind="stable")
    return rows


def _find_mirror(graph: Graph, edges: Edges, candidates: list[EdgeType], alike: tuple[str, ...]) -> Mirror | None:
    """The first of the `candidates` that holds `edges` from their other end."""
    found = ((name, mirror_rows(edges, graph.edges[name], alike)) for name in candidates)
    return next((Mirror(name, rows) for name, rows in found if rows is not None), None)


def pair_up(graph: Graph, *, add: bool, apart: Collection[EdgeType] = ()) -> dict[EdgeType, Mirror | None]:
    """Find or add the reverse copies of each relation, in place.

    A type that mirrors an earlier one is renamed as its reverse, so that a held-out edge is hidden in both.

    Args:
        graph: The graph, whose `edges` may gain types or have them renamed.
        add: Whether a relation that has no reverse copies gets them.
        apart: The types that get a reverse even if they mirror themselves.

    Returns:
        Each relation, and where its other copies are.
    """
    labelled_type = graph.target and graph.target.edge_type
    mirrors: dict[EdgeType, Mirror | None] = {}
    left = sorted(graph.edges, key=lambda name: (name != labelled_type, name.is_reverse))
    while left:
        name = left.pop(0)
        edges = graph.edges[name]
        reverse = name.reverse()
        swapped = [other for other in left if (other.target, other.source) == (name.source, name.target)]
        itself = [name] if name.source == name.target and name not in apart else []
        if reverse in left:
            mirror = _find_mirror(graph, edges, [reverse], (TIME, LABEL))
        else:
            mirror = _find_mirror(graph, edges, itself + swapped if edges else itself, (TIME, LABEL, FEATURES))
        if reverse in left:
            left.remove(reverse)
            if mirror is None and name == labelled_type:
                raise InputError(f"{tuple(reverse)} does not mirror the labelled edges {tuple(name)}. Leave it out.")
        elif mirror is None and (add or name in apart):
            graph.edges[reverse] = Edges(edges.targets, edges.sources, dict(edges.columns))
            mirror = Mirror(reverse, np.arange(len(edges)))
        elif mirror is not None and mirror.edge_type != name:
            log.info("The edges %s mirror %s, so they are named %s.", *map(tuple, (mirror.edge_type, name, reverse)))
            left.remove(mirror.edge_type)
            graph.edges = {reverse if key == mirror.edge_type else key: kept for key, kept in graph.edges.items()}
            mirror = Mirror(reverse, mirror.rows)
        mirrors[name] = mirror
    return mirrors


def share_columns(graph: Graph, name: EdgeType, mirror: Mirror) -> None:
    """Give the other copies what they lack, and leave each label on one copy: that at the source's owner.

    Args:
        graph: The graph, which is changed in place.
        name: The relation.
        mirror: Where its other copies are.
    """
    edges = graph.edges[name]
    other = graph.edges[mirror.edge_type]
    back = np.argsort(mirror.rows)
    rows = np.arange(len(edges))
    firsts = np.minimum(rows, mirror.rows) if other is edges else rows
    if LABEL in edges.columns:
        edges.columns.setdefault(EDGE_ID, Text.of_integers(firsts))
    if other is edges and SPLIT in edges.columns:
        edges.columns[SPLIT] = np.asarray(edges.columns[SPLIT])[firsts]
    for column, values in edges.columns.items():
        if other is not edges and (column == SPLIT or column not in other.columns):
            other.columns[column] = take(values, back)
    if LABEL in edges.columns:
        labels = np.asarray(edges.columns[LABEL])
        moved = no_labels(labels, len(labels))
        known = labelled(labels) & (firsts == rows)
        moved[mirror.rows[known]] = labels[known]
        edges.columns[LABEL] = no_labels(labels, len(labels))
        other.columns[LABEL] = moved
        if other is edges:
            edges.columns[REVERSED] = mirror.rows <= rows


def pair_keys(graph: Graph, name: EdgeType) -> np.ndarray:
    """Return a key for each edge that its reverse and its repeats share.

    Args:
        graph: The graph that holds the edges.
        name: Their type.
    """
    edges = graph.edges[name]
    return unordered_keys(graph.keys[name.source][edges.sources], graph.keys[name.target][edges.targets])


def unordered_keys(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a key for each pair of nodes that does not depend on which of them comes first.

    Args:
        sources: The keys of the first nodes.
        targets: The keys of the second nodes.
    """
    return combine(np.minimum(sources, targets), np.maximum(sources, targets))


def structural_inputs(degrees: np.ndarray, *, timed: bool = False) -> np.ndarray:
    """Return features for nodes that have none: a constant, the log of the in-degree, and its band.

    An owner knows these for its own nodes.

    Args:
        degrees: [nodes] in-degrees.
        timed: Whether examples have times. Then there is only the constant, since a degree counts later edges too.
    """
    if timed:
        return np.ones((len(degrees), 1), np.float32)
    inputs = np.zeros((len(degrees), 2 + _DEGREE_BANDS), np.float32)
    inputs[:, 0] = 1
    inputs[:, 1] = np.log1p(degrees)
    inputs[np.arange(len(degrees)), 2 + np.minimum(np.frexp(degrees)[1], _DEGREE_BANDS - 1)] = 1
    return inputs


def in_degrees(graph: Graph, node_type: str) -> np.ndarray:
    """Count the edges of all types that end at each node.

    Args:
        graph: The graph that holds the nodes.
        node_type: Their type.
    """
    degrees = np.zeros(len(graph.nodes[node_type]), np.int64)
    for name, edges in graph.edges.items():
        if name.target == node_type:
            degrees += np.bincount(edges.targets, minlength=len(degrees))
    return degrees


def has_timed_examples(schema: Schema) -> bool:
    """Whether edges have times, and so has whatever is predicted.

    Args:
        schema: The graph's schema.
    """
    timed = any(TIME in edges.columns for edges in schema.edges)
    target = schema.target
    return timed and (target is None or target.level == "edge" or TIME in schema.nodes[target.node_type])
