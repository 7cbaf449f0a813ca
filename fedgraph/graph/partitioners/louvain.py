from typing import ClassVar

import numpy as np

from fedgraph.graph.partitioners.base import Partitioner, Untyped, partitioners
from fedgraph.kernels.hashing import stream
from fedgraph.settings import Positive


@partitioners.register("louvain")
class Louvain(Partitioner):
    """Communities, largest first, each to the client with fewest nodes. One larger than a share is cut up."""

    resolution: Positive

    reads_edges: ClassVar[bool] = True

    def owners(self, nodes: Untyped, clients: int, seed: int) -> np.ndarray:
        import networkx

        communities = networkx.community.louvain_communities(
            networkx.from_scipy_sparse_array(nodes.adjacency()),
            weight=None,
            resolution=self.resolution,
            seed=int(stream("partition", seed)),
        )
        share = -(-len(nodes) // clients)
        groups = [
            group
            for members in communities
            for group in np.split(np.sort(list(members)), range(share, len(members), share))
        ]
        owners, sizes = np.empty(len(nodes), np.int64), np.zeros(clients, np.int64)
        for group in sorted(groups, key=lambda group: (-len(group), group[0])):
            owners[group] = smallest = sizes.argmin()
            sizes[smallest] += len(group)
        return owners
