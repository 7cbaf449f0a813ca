"""The schema that all partitions of a graph share: its types, its columns and what is to be predicted."""

from functools import cached_property
from typing import Any, Literal, NamedTuple

from fedgraph.graph.columns import ColumnSpec
from fedgraph.settings import Settings

_REVERSE = "rev_"


class EdgeType(NamedTuple):
    """The type of an edge, as in PyG.

    Attributes:
        source: The node type that messages come from.
        relation: The name of the relation.
        target: The node type that messages go to.
    """

    source: str
    relation: str
    target: str

    @property
    def is_reverse(self) -> bool:
        """Whether this type holds the reversed copies of another type's edges."""
        return self.relation.startswith(_REVERSE)

    def reverse(self) -> "EdgeType":
        """Return the type that holds the same edges from their other end, named as PyG's `ToUndirected` names it."""
        relation = self.relation.removeprefix(_REVERSE) if self.is_reverse else _REVERSE + self.relation
        return EdgeType(self.target, relation, self.source)


# A graph with one type of node and edge uses these.
NODE = "node"
EDGE = EdgeType(NODE, "to", NODE)

# Columns of nodes or edges with a meaning. Others are carried along.
FEATURES = "x"  # float32 [rows, width], dense or sparse
LABEL = "y"  # see Target
SPLIT = "split"  # uint8, a sum of SPLITS' flags
OWNER = "owner"  # text: the owner that the source names for each node
TIME = "time"  # float64: seconds since 1970 UTC for dates, else the user's own numbers
WEIGHT = "weight"  # float32, not negative: an edge's weight in weighted sampling
RELATION = "edge type"  # int64, not negative: PyG's `edge_type`, an edge's relation among edges of one `EdgeType`
EDGE_ID = "id"  # text: the user's id of an edge
EDGE_NAME = "listed as"  # text: what looks like the id of an edge that has none. Only explanations show it.
REVERSED = "reversed"  # bool, of labelled undirected edges: the copy that runs against the listed one, or a self-loop
DEGREE = "degree"  # int64, not stored: a node's incoming edges, without self-loops
EDGE_STATISTICS = "edge statistics"  # float32, not stored: see edge_statistics.py
UNRESOLVED = "unresolved"  # bool, of imported tables: the node has an edge to an owner that is away
SPLITS = {"train": 1, "val": 2, "test": 4}
HELD_OUT = ("val", "test")

# A key of `Schema.encoding`. Where it is true, imported tables keep their edges with owners who are not in the run.
# It is fixed with the run's scaling, so a run that lacks it goes on dropping them.
KEEPS_OUTSIDE = "keeps_outside_edges"


class Target(Settings):
    """What is to be predicted: where the `LABEL` column is, and what it holds.

    Attributes:
        node_type: The node type that has the labels. At the level `graph`, each of its nodes stands for a small graph.
        kind: The form of the column.
            `class` is int64 [rows]: an index into `names`, or -1 for no label.
            `multilabel` is float32 [rows, names] of 0 and 1, or NaN for no label.
            `regression` is float32 [rows, names] in the user's units, or NaN for no label.
        names: The names of the classes, labels or quantities.
        level: Whether nodes, edges or small graphs are labelled.
        edge_type: At the level `edge`, the type that has the labels, together with its reverse.
    """

    node_type: str
    kind: Literal["class", "multilabel", "regression"]
    names: tuple[str, ...]
    level: Literal["node", "edge", "graph"] = "node"
    edge_type: EdgeType | None = None


class SplitChoice(Settings):
    """Which of several splits a graph's `SPLIT` columns hold.

    Attributes:
        kind: Whether the splits came with the data, or are the folds of a cross-validation.
        index: The one in use, from 0.
        count: How many there are.
    """

    kind: Literal["published", "fold"]
    index: int
    count: int


class EdgeSchema(Settings):
    """The columns of one edge type.

    Attributes:
        type: The edge type.
        columns: The type of each column, by name.
    """

    type: EdgeType
    columns: dict[str, ColumnSpec]


class Schema(Settings):
    """A graph's types, columns and prediction target, without its data.

    Attributes:
        nodes: The type of each column, by node type and column name.
        edges: The edge types with their columns.
        target: What is to be predicted, if there are labels.
        encoding: How the source's values became features. It is plain data that the source's reader owns.
        structural: The node types that came without features, and were given some that are computed from all edges.
    """

    nodes: dict[str, dict[str, ColumnSpec]]
    edges: tuple[EdgeSchema, ...]
    target: Target | None
    encoding: dict[str, Any]
    structural: tuple[str, ...] = ()

    @cached_property
    def edge_columns(self) -> dict[EdgeType, dict[str, ColumnSpec]]:
        """The type of each column, by edge type and column name."""
        return {edges.type: edges.columns for edges in self.edges}

    def difference(self, other: "Schema") -> str | None:
        """Describe the first difference from `other` that matters to a model, or return None if there is none."""
        return _difference(self._for_models(), other._for_models(), "schema")

    def _for_models(self) -> dict[str, Any]:
        return {
            "features": {node_type: _feature_shape(columns) for node_type, columns in self.nodes.items()},
            "edge types": [list(edges.type) for edges in self.edges],
            "edge features": [_feature_shape(edges.columns) for edges in self.edges],
            "target": self.target and self.target.plain(),
            "encoding": {key: value for key, value in self.encoding.items() if key != KEEPS_OUTSIDE},
        }


def _feature_shape(columns: dict[str, ColumnSpec]) -> list[int] | None:
    return list(columns[FEATURES].shape) if FEATURES in columns else None


def _difference(ours: Any, theirs: Any, where: str) -> str | None:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        found = (_difference(ours.get(key), theirs.get(key), f"{where}.{key}") for key in ours | theirs)
        return next(filter(None, found), None)
    return None if ours == theirs else f"{where} is {theirs!r:.120}, not {ours!r:.120}"
