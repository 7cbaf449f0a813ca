import numpy as np

from fedgraph.graph.partitioners.base import Partitioner, Untyped, partitioners
from fedgraph.kernels.hashing import shuffled, stream


@partitioners.register("random")
class Random(Partitioner):
    """Equal shares, dealt at random."""

    def owners(self, nodes: Untyped, clients: int, seed: int) -> np.ndarray:
        return np.argsort(shuffled(nodes.values(nodes.graph.keys), stream("partition", seed))) % clients
