"""The examples of a graph or a partition, in the one form that the checks read."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fedgraph.data.splits import labelled
from fedgraph.graph.columns import Column, concatenate, take
from fedgraph.graph.graph import Graph
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import FEATURES, LABEL, SPLIT, TIME, EdgeType, Schema
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.segments import segment_ids

ENDS = "ends"  # int64: a hash of the keys of an edge's source and target


class Examples(NamedTuple):
    """The rows that a run trains on or scores.

    Attributes:
        holder: Their type of node or edge.
        columns: Those of `FEATURES`, `LABEL`, `SPLIT`, `TIME` and `ENDS` that they have.
    """

    holder: str | EdgeType
    columns: dict[str, Column]


def _read(columns: Mapping[str, Column]) -> dict[str, Column]:
    return {name: columns[name] for name in (FEATURES, LABEL, SPLIT, TIME) if name in columns}


def only_labelled(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Return the rows of `columns` that have a label."""
    rows = np.flatnonzero(labelled(np.asarray(columns[LABEL])))
    if len(rows) == len(columns[LABEL]):
        return dict(columns)
    return {name: take(column, rows) for name, column in columns.items()}


def edge_ends(data: Graph | Partition, name: EdgeType) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys of the sources and of the targets of the edges in `data` that have the type `name`."""
    if isinstance(data, Graph):
        return data.keys[name.source][data.edges[name].sources], data.keys[name.target][data.edges[name].targets]
    own = data.own_edges(name)
    sources = data.edges[name].sources[:own]
    targets = segment_ids(data.edges[name].indptr)[:own]
    return data.nodes[name.source].book.keys[sources], data.nodes[name.target].book.keys[targets]


def _edge_columns(data: Graph | Partition, name: EdgeType) -> dict[str, Column]:
    sources, targets = edge_ends(data, name)
    ends = combine(targets, sources) if name.is_reverse else combine(sources, targets)
    return _read(data.edges[name].columns) | {ENDS: ends}


def examples_of(data: Graph | Partition, schema: Schema, for_links: bool) -> Iterator[Examples]:
    """Yield the labelled nodes or edges, or for link prediction the edges of each relation that the data splits.

    Args:
        data: A whole graph, or a partition with its cut edges.
        schema: Its schema.
        for_links: Whether the run predicts links.
    """
    target = schema.target
    if for_links:
        for name, specs in schema.edge_columns.items():
            if SPLIT in specs and not name.is_reverse:
                yield Examples(name, _edge_columns(data, name))
    elif target is not None and target.edge_type is not None:
        types = [target.edge_type, target.edge_type.reverse()]
        # An edge's label is on just one of its copies.
        parts = [
            only_labelled(_edge_columns(data, name)) for name in types if LABEL in schema.edge_columns.get(name, ())
        ]
        shared = [name for name in parts[0] if all(name in part for part in parts)]
        yield Examples(target.edge_type, {name: concatenate([part[name] for part in parts]) for name in shared})
    elif target is not None:
        columns = _read(data.nodes[target.node_type].columns)
        if target.node_type in schema.structural:
            del columns[FEATURES]
        yield Examples(target.node_type, only_labelled(columns))
