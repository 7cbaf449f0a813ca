"""Users' own node and edge tables. Only the modules that read files import polars."""

from typing import Literal

from fedgraph.data import Source, sources
from fedgraph.data.preparation import Shares
from fedgraph.data.tables.schema import FeatureType, IdScope, LabelKind
from fedgraph.graph.graph import Graph
from fedgraph.settings import Count


@sources.register("tables")
class Tables(Source):
    """The settings of `data=tables`, which conf/data/tables.yaml describes."""

    nodes: str | None
    edges: str
    schema: str | None

    id: str | None
    label: str | tuple[str, ...] | None
    owner: str | None
    time: str | None
    source: str | None
    target: str | None
    source_owner: str | None
    target_owner: str | None
    edge_id: str | None

    features: str | tuple[str, ...] | None
    exclude: str | tuple[str, ...]
    types: dict[str, FeatureType] | None
    label_kind: LabelKind | None
    split: Shares | str | None
    directed: bool | None
    ids: IdScope | None
    nulls: str | tuple[str, ...] | None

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
        from fedgraph.data.tables.building import read_graph

        return read_graph(self, seed)


def listed(setting: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """A setting that takes one value or a list, as a list."""
    return (setting,) if isinstance(setting, str) else setting or ()
