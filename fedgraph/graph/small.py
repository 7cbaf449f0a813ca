"""A set of small graphs, such as molecules, and its form as one typed graph.

There a node of the type `graph` stands for each small graph, and holds its id, label, split and owner. The small
graphs' own nodes and edges have the usual types, and each of those nodes names its graph by key.
"""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from fedgraph.errors import InputError
from fedgraph.files import check_format
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.keys import node_keys
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import EDGE, FEATURES, NODE, Schema, Target
from fedgraph.kernels.hashing import KeyTable, combine
from fedgraph.kernels.segments import offsets, segment_ids, segment_positions
from fedgraph.settings import Count, Settings, parse

FORMAT = 1
ENCODING_KEY = "graphs"

GRAPH = "graph"  # the node type, and the column of a small graph's nodes that holds its key
PLACE = "place"  # int32: a node's position in its small graph
CODES = "codes"  # int32 [rows, features]: categories, in place of FEATURES; -1 is one that the model never saw
POSITION = "pos"  # float32 [nodes, 3], or NaN throughout a graph that has no coordinates
SMILES = "smiles"  # text, of the nodes that stand for graphs


class Form(Settings):
    """How the source gives the features of nodes, or of edges.

    `sizes` counts the categories of each feature. For numbers it holds the width alone.
    """

    kind: Literal["none", "numbers", "codes", "one_hot"]
    sizes: tuple[Count, ...] = ()

    @property
    def categorical(self) -> bool:
        return self.kind in ("codes", "one_hot")


class Forms(Settings):
    nodes: Form
    edges: Form
    coordinates: bool

    @classmethod
    def of(cls, schema: Schema) -> Self:
        stored = schema.encoding.get(ENCODING_KEY)
        if not isinstance(stored, dict):
            raise InputError("The model was trained on one large graph, and this is a set of small ones.")
        check_format(stored.get("format"), FORMAT, "The stored encoding")
        return parse(cls, {key: value for key, value in stored.items() if key != "format"})

    def encoding(self) -> dict[str, Any]:
        return {ENCODING_KEY: {"format": FORMAT, **self.plain()}}


@dataclass(frozen=True, eq=False)
class SmallGraphs:
    """Graph i has the nodes from `node_starts[i]` to `node_starts[i + 1]`, and likewise its edges.

    `sources` and `targets` count all graphs' nodes, and `targets` rises. Features are [rows, width]: int32 codes or
    float32 numbers. A graph without nodes keeps the place of an input that could not be read.
    """

    node_starts: np.ndarray
    edge_starts: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    node_features: np.ndarray
    edge_features: np.ndarray
    positions: np.ndarray | None

    @classmethod
    def of(
        cls,
        sizes: np.ndarray,
        ends: np.ndarray,
        node_features: np.ndarray,
        edge_features: np.ndarray,
        positions: np.ndarray | None,
    ) -> Self:
        """`sizes` counts each graph's nodes, and `ends` is [2, edges] in any order."""
        starts, order = offsets(sizes), np.lexsort(ends)
        sources, targets = ends[:, order].astype(np.int64)
        return cls(
            starts, targets.searchsorted(starts), sources, targets, node_features, edge_features[order], positions
        )

    def __len__(self) -> int:
        return len(self.node_starts) - 1

    @property
    def sizes(self) -> np.ndarray:
        """[graphs, 2]: nodes and edges."""
        return np.stack([np.diff(self.node_starts), np.diff(self.edge_starts)], axis=1)

    @property
    def places(self) -> np.ndarray:
        return np.arange(self.node_starts[-1]) - self.node_starts[segment_ids(self.node_starts)]

    def take(self, rows: np.ndarray) -> Self:
        node_starts, nodes = segment_positions(self.node_starts, rows)
        edge_starts, edges = segment_positions(self.edge_starts, rows)
        shifts = np.repeat(node_starts[:-1] - self.node_starts[rows], np.diff(edge_starts))
        return type(self)(
            node_starts,
            edge_starts,
            self.sources[edges] + shifts,
            self.targets[edges] + shifts,
            self.node_features[nodes],
            self.edge_features[edges],
            None if self.positions is None else self.positions[nodes],
        )


def holds_small_graphs(schema: Schema | Graph) -> bool:
    return schema.target is not None and schema.target.level == GRAPH


def _feature_column(features: np.ndarray) -> dict[str, Any]:
    return {FEATURES if features.dtype.kind == "f" else CODES: features} if features.shape[1] else {}


def _features(columns: dict[str, Any], count: int) -> np.ndarray:
    return np.asarray(columns.get(CODES, columns.get(FEATURES, np.empty((count, 0), np.int32))))


def as_graph(heads: Nodes, graphs: SmallGraphs, target: Target, forms: Forms) -> Graph:
    """`heads` has a node for each of `graphs`."""
    keys, places = node_keys(GRAPH, heads.ids, heads.scopes)[segment_ids(graphs.node_starts)], graphs.places
    columns = {GRAPH: keys, PLACE: places.astype(np.int32), **_feature_column(graphs.node_features)}
    columns |= {} if graphs.positions is None else {POSITION: graphs.positions}
    nodes = Nodes(combine(keys, places), columns)
    edges = Edges(graphs.sources, graphs.targets, _feature_column(graphs.edge_features))
    return Graph({GRAPH: heads, NODE: nodes}, {EDGE: edges}, target, forms.encoding())


def graph_of_each_node(graph: Graph) -> np.ndarray:
    """Positions among the nodes that stand for graphs."""
    return KeyTable(graph.keys[GRAPH]).find(np.asarray(graph.nodes[NODE].columns[GRAPH]))


def small_graphs(partition: Partition) -> SmallGraphs:
    """A client's graphs, numbered by the local ids of the nodes that stand for them."""
    heads, nodes, edges = partition.nodes[GRAPH], partition.nodes[NODE], partition.edges[EDGE]
    members = heads.book.find(np.asarray(nodes.columns[GRAPH]))
    if len(nodes.book) > nodes.own or (members < 0).any():
        raise InputError(f"The partition of {partition.name} holds only a part of some graphs. Partition them anew.")
    order = np.lexsort((np.asarray(nodes.columns[PLACE]), members))
    return SmallGraphs.of(
        np.bincount(members, minlength=heads.own),
        np.argsort(order)[np.stack([edges.sources, segment_ids(edges.indptr)])],
        _features(nodes.columns, nodes.own)[order],
        _features(edges.columns, len(edges.sources)),
        np.asarray(nodes.columns[POSITION])[order] if POSITION in nodes.columns else None,
    )


def own_counts(partition: Partition) -> tuple[int, int]:
    """A client's nodes, without those that stand for small graphs, and how many of those there are."""
    graphs = partition.nodes[GRAPH].own if holds_small_graphs(partition.schema) else 0
    return sum(nodes.own for nodes in partition.nodes.values()) - graphs, graphs
