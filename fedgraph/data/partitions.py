"""`data=partitions`: partitions that were written earlier."""

from pathlib import Path

from fedgraph.data.base import Source, sources
from fedgraph.graph.graph import Graph
from fedgraph.graph.partition import Partition
from fedgraph.graph.splitting import assemble
from fedgraph.graph.storage import open_partitions


@sources.register("partitions")
class Partitions(Source):
    """Partition folders. A simulation takes them as they are, and `fedgraph partition` splits them anew.

    Attributes:
        root: The folder that holds the partitions.
    """

    root: str

    def open(self) -> list[Partition]:
        """Open the partitions, without putting them together."""
        return open_partitions(Path(self.root).expanduser())

    def load(self, seed: int) -> Graph:
        return assemble(self.open())
