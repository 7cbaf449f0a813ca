import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.partitioners import Partitioner, Untyped, partitioners
from fedgraph.graph.schema import LABEL
from fedgraph.kernels.hashing import shuffled, stream
from fedgraph.settings import Positive


@partitioners.register("dirichlet")
class Dirichlet(Partitioner):
    """Each class is shared out in Dirichlet(beta) proportions. Unlabelled nodes count as one more class."""

    beta: Positive

    def owners(self, nodes: Untyped, clients: int, seed: int) -> np.ndarray:
        graph = nodes.graph
        if graph.target is None or graph.target.kind != "class":
            raise InputError("partition=dirichlet needs one class label a node. Choose another partition.")
        by_type = {name: np.full(len(of_type), -1) for name, of_type in graph.nodes.items()}
        by_type[graph.target.node_type] = np.asarray(graph.nodes[graph.target.node_type].columns[LABEL])
        labels = nodes.values(by_type)
        order = shuffled(nodes.values(graph.keys), stream("partition", seed))
        generator = np.random.default_rng(stream("dirichlet", seed))
        owners = np.empty(len(nodes), np.int64)
        for label in np.unique(labels):
            members = order[labels[order] == label]
            ends = np.cumsum(generator.dirichlet(np.full(clients, self.beta)))[:-1] * len(members)
            owners[members] = np.searchsorted(ends, np.arange(len(members)) + 0.5)
        return owners
