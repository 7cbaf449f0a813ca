"""The base class of data sources, and their registry."""

from fedgraph.graph.graph import Graph
from fedgraph.registry import Registry
from fedgraph.settings import Settings


class Source(Settings):
    """One option of the `data` group: its settings, and the code that loads its graph.

    Attributes:
        reader: The name under which the class is registered. Several options, such as `cora` and `photo`, share one.
    """

    reader: str

    def load(self, seed: int) -> Graph:
        """Return the whole graph, with its labels and its split.

        Args:
            seed: The seed of a random split.
        """
        raise NotImplementedError


sources: Registry[Source] = Registry(
    "data", "fedgraph.data", "fedgraph.data.tables.source", "fedgraph.data.graphs.sources", key="reader"
)
