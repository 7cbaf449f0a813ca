import logging
from typing import ClassVar

import numpy as np

from fedgraph.graph.partitioners.base import Partitioner, Untyped, partitioners
from fedgraph.kernels.hashing import stream

log = logging.getLogger(__name__)

_MOST_EDGES = 40_000_000  # METIS takes 120 bytes for each at 240,000 nodes, and more with more nodes


@partitioners.register("metis")
class Metis(Partitioner):
    """Equal shares with few cut edges."""

    reads_edges: ClassVar[bool] = True

    def owners(self, nodes: Untyped, clients: int, seed: int) -> np.ndarray:
        import pymetis

        edges = sum(map(len, nodes.graph.edges.values()))
        if edges > _MOST_EDGES:
            log.warning(
                "METIS reads %s of the %s edges, drawn at random, to fit in memory.", f"{_MOST_EDGES:,}", f"{edges:,}"
            )
        matrix, dtype = nodes.adjacency(_MOST_EDGES / max(edges, 1)), pymetis.zero_copy_dtype()
        adjacency = pymetis.CSRAdjacency(matrix.indptr.astype(dtype), matrix.indices.astype(dtype))
        options = pymetis.Options(seed=int(stream("partition", seed)) % 2**31)
        return np.array(pymetis.part_graph(clients, adjacency, options=options).vertex_part, np.int64)
