from typing import ClassVar

import numpy as np

from fedgraph.graph.partitioners import Partitioner, Untyped, partitioners
from fedgraph.kernels.hashing import stream


@partitioners.register("metis")
class Metis(Partitioner):
    """Equal shares with few cut edges."""

    reads_edges: ClassVar[bool] = True

    def owners(self, nodes: Untyped, clients: int, seed: int) -> np.ndarray:
        import pymetis

        matrix, dtype = nodes.adjacency(), pymetis.zero_copy_dtype()
        adjacency = pymetis.CSRAdjacency(matrix.indptr.astype(dtype), matrix.indices.astype(dtype))
        options = pymetis.Options(seed=int(stream("partition", seed)) % 2**31)
        return np.array(pymetis.part_graph(clients, adjacency, options=options).vertex_part, np.int64)
