from typing import Literal

from fedgraph.data.base import Source, sources
from fedgraph.data.splits import Shares
from fedgraph.data.tables.config import ByType, Names
from fedgraph.data.tables.schema.model import FeatureType, IdScope, LabelKind
from fedgraph.graph.graph import Graph
from fedgraph.settings import Count


@sources.register("tables")
class TableSource(Source):
    """The settings of `data=tables`, which conf/data/tables.yaml describes."""

    nodes: str | dict[str, str] | None
    edges: str | dict[str, str]
    schema: str | None
    task: str | None = None

    id: ByType
    label: Names | dict[str, Names] | None
    owner: str | None
    time: ByType
    source: ByType
    target: ByType
    source_owner: str | None
    target_owner: str | None
    edge_id: str | None
    weight: str | None = None

    node_type: str | None = None
    edge_type: str | None = None
    source_type: ByType = None
    target_type: ByType = None

    features: Names | None
    edge_features: Names | None = None
    exclude: Names
    types: dict[str, FeatureType] | None
    label_kind: LabelKind | None
    split: Shares | str | None
    directed: bool | None
    reverse: bool | None = None
    ids: IdScope | None
    nulls: Names | None

    repeated_ids: Literal["error", "drop"]
    unknown_nodes: Literal["error", "drop"]

    header: bool | Count | None
    separator: str | None
    edge_header: bool | Count | None
    edge_separator: str | None
    encoding: str | None
    decimal: Literal["point", "comma"] | None
    dates: Literal["dmy", "mdy", "ymd"] | None

    def load(self, seed: int) -> Graph:
        from fedgraph.data.tables.build.graph import read_graph

        return read_graph(self, seed)
