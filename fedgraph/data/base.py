"""Data sets and users' tables, as graphs."""

from fedgraph.graph.graph import Graph
from fedgraph.registry import Registry
from fedgraph.settings import Settings


class Source(Settings):
    """One option of the `data` group. Several options, such as `cora` and `photo`, share one reader."""

    reader: str

    def load(self, seed: int) -> Graph:
        raise NotImplementedError


sources: Registry[Source] = Registry(
    "data", "fedgraph.data", "fedgraph.data.tables.source", "fedgraph.data.graphs.sources", key="reader"
)
