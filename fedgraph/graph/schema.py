"""What all partitions of a graph agree on: its types, its columns and what is to be predicted."""

from functools import cached_property
from typing import Any, Literal, NamedTuple

from fedgraph.graph.columns import ColumnSpec
from fedgraph.settings import Settings

_REVERSE = "rev_"


class EdgeType(NamedTuple):
    source: str
    relation: str
    target: str

    @property
    def is_reverse(self) -> bool:
        return self.relation.startswith(_REVERSE)

    def reverse(self) -> "EdgeType":
        """The type that holds the same edges from their other end, named as PyG's `ToUndirected` names it."""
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
EDGE_ID = "id"  # text: the user's id of an edge
REVERSED = (
    "reversed"  # bool, of undirected edges with labels: the copy that runs against the listed one, or a self-loop
)
DEGREE = "degree"  # int64, not stored: a node's incoming edges, without self-loops
UNRESOLVED = "unresolved"  # bool, of imported tables: the node has an edge to an owner that is away
SPLITS = {"train": 1, "val": 2, "test": 4}


class Target(Settings):
    """What the label column holds: that of `node_type`, or at the level `edge` that of `edge_type` and its reverse.

    At the level `graph`, each node of `node_type` stands for one small graph.

    class: int64 [nodes], an index into `names`, or -1 for no label.
    multilabel: float32 [nodes, names] of 0 and 1, or NaN for no label.
    regression: float32 [nodes, names] in the user's units, or NaN for no label.
    """

    node_type: str
    kind: Literal["class", "multilabel", "regression"]
    names: tuple[str, ...]
    level: Literal["node", "edge", "graph"] = "node"
    edge_type: EdgeType | None = None


class EdgeSchema(Settings):
    type: EdgeType
    columns: dict[str, ColumnSpec]


class Schema(Settings):
    """`encoding` says how the source's values became features; it is plain data that its reader owns.

    The node types in `structural` came without features, and were given some that are computed from all edges.
    """

    nodes: dict[str, dict[str, ColumnSpec]]
    edges: tuple[EdgeSchema, ...]
    target: Target | None
    encoding: dict[str, Any]
    structural: tuple[str, ...] = ()

    @cached_property
    def edge_columns(self) -> dict[EdgeType, dict[str, ColumnSpec]]:
        return {edges.type: edges.columns for edges in self.edges}

    def difference(self, other: "Schema") -> str | None:
        """The first thing that a model relies on in which `other` differs, in words."""
        return _difference(self._for_models(), other._for_models(), "schema")

    def _for_models(self) -> dict[str, Any]:
        return {
            "features": {
                node_type: list(columns[FEATURES].shape) if FEATURES in columns else None
                for node_type, columns in self.nodes.items()
            },
            "edge types": [list(edges.type) for edges in self.edges],
            "edge features": [
                list(edges.columns[FEATURES].shape) if FEATURES in edges.columns else None for edges in self.edges
            ],
            "target": self.target and self.target.plain(),
            "encoding": self.encoding,
        }


def _difference(ours: Any, theirs: Any, where: str) -> str | None:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        found = (_difference(ours.get(key), theirs.get(key), f"{where}.{key}") for key in ours | theirs)
        return next(filter(None, found), None)
    return None if ours == theirs else f"{where} is {theirs!r:.120}, not {ours!r:.120}"
