import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.chemistry import deal_groups, scaffolds
from fedgraph.graph.partitioners.base import Partitioner, Untyped, partitioners
from fedgraph.kernels.hashing import stream


@partitioners.register("scaffold")
class ByScaffold(Partitioner):
    """Molecules with one scaffold stay together. The largest groups go first, each to the client that has least."""

    def owners(self, nodes: Untyped, clients: int, seed: int) -> np.ndarray:
        groups = nodes.values({name: scaffolds(heads, "partition") for name, heads in nodes.graph.nodes.items()})
        if (count := len(np.unique(groups))) < clients:
            raise InputError(f"clients={clients} is more than the molecules' {count} scaffolds. Lower clients.")
        return deal_groups(groups, np.zeros(clients), stream("partition", seed), in_turn=False)
