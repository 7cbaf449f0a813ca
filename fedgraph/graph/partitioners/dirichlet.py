import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.partitioners.base import Partitioner, Untyped, partitioners
from fedgraph.graph.schema import LABEL
from fedgraph.kernels.hashing import shuffled, stream
from fedgraph.settings import Positive

_QUANTILES = 10


def strata(labels: np.ndarray, kind: str) -> np.ndarray:
    """A class for any kind of label, or -1: the decile of the first number, or the rarest label that holds."""
    if kind == "class":
        return labels
    if kind == "regression":
        known = ~np.isnan(values := labels[:, 0])
        return np.where(known, np.sort(values[known]).searchsorted(values) * _QUANTILES // max(known.sum(), 1), -1)
    holds = labels == 1
    return np.where(holds.any(axis=1), np.where(holds, holds.sum(axis=0), np.inf).argmin(axis=1), -1)


@partitioners.register("dirichlet")
class Dirichlet(Partitioner):
    """Each class is shared out in Dirichlet(beta) proportions. Unlabelled nodes count as one more class."""

    beta: Positive

    def owners(self, nodes: Untyped, clients: int, seed: int) -> np.ndarray:
        graph = nodes.graph
        if (target := graph.target) is None or target.level == "edge":
            raise InputError("partition=dirichlet needs labels of nodes or of graphs. Choose another partition.")
        by_type = {name: np.full(len(of_type), -1) for name, of_type in graph.nodes.items()}
        by_type[target.node_type] = strata(np.asarray(graph.nodes[target.node_type].columns[LABEL]), target.kind)
        labels = nodes.values(by_type)
        order = shuffled(nodes.values(graph.keys), stream("partition", seed))
        generator = np.random.default_rng(stream("dirichlet", seed))
        owners = np.empty(len(nodes), np.int64)
        for label in np.unique(labels):
            members = order[labels[order] == label]
            ends = np.cumsum(generator.dirichlet(np.full(clients, self.beta)))[:-1] * len(members)
            owners[members] = np.searchsorted(ends, np.arange(len(members)) + 0.5)
        return owners
