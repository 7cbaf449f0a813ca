from pathlib import Path

from fedgraph.data.base import Source, sources
from fedgraph.graph.graph import Graph
from fedgraph.graph.partition import Partition
from fedgraph.graph.splitting import assemble
from fedgraph.graph.storage import open_partitions


@sources.register("partitions")
class Partitions(Source):
    """Partition folders. A simulation takes them as they are, and `fedgraph partition` splits them anew."""

    root: str

    def open(self) -> list[Partition]:
        return open_partitions(Path(self.root).expanduser())

    def load(self, seed: int) -> Graph:
        return assemble(self.open())
