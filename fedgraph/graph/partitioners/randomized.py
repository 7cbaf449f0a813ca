"""Partitioners that ignore the edges and assign nodes at random: evenly, skewed by label, or grouped by scaffold."""

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.chemistry import deal_groups, scaffolds
from fedgraph.graph.partitioners.base import HomogeneousNodes, Partitioner, partitioners
from fedgraph.graph.schema import LABEL
from fedgraph.kernels.hashing import shuffled, stream
from fedgraph.settings import Positive

_QUANTILES = 10


@partitioners.register("random")
class Random(Partitioner):
    """Gives every client an equal share of the nodes, at random."""

    def owners(self, nodes: HomogeneousNodes, clients: int, seed: int) -> np.ndarray:
        return np.argsort(shuffled(nodes.values(nodes.graph.keys), stream("partition", seed))) % clients


def _strata(labels: np.ndarray, kind: str) -> np.ndarray:
    """A class for any kind of label, or -1: the decile of the first number, or the rarest label that holds."""
    if kind == "class":
        return labels
    if kind == "regression":
        values = labels[:, 0]
        known = ~np.isnan(values)
        return np.where(known, np.sort(values[known]).searchsorted(values) * _QUANTILES // max(known.sum(), 1), -1)
    holds = labels == 1
    return np.where(holds.any(axis=1), np.where(holds, holds.sum(axis=0), np.inf).argmin(axis=1), -1)


@partitioners.register("dirichlet")
class Dirichlet(Partitioner):
    """Skews the clients' labels: each class is divided in proportions drawn from Dirichlet(beta).

    Unlabelled nodes count as one more class.

    Attributes:
        beta: The concentration. A small one gives most of a class to one client, and a large one gives equal shares.
    """

    beta: Positive

    def owners(self, nodes: HomogeneousNodes, clients: int, seed: int) -> np.ndarray:
        graph = nodes.graph
        if (target := graph.target) is None or target.level == "edge":
            raise InputError("partition=dirichlet needs labels of nodes or of graphs. Choose another partition.")
        by_type = {name: np.full(len(of_type), -1) for name, of_type in graph.nodes.items()}
        by_type[target.node_type] = _strata(np.asarray(graph.nodes[target.node_type].columns[LABEL]), target.kind)
        labels = nodes.values(by_type)
        order = shuffled(nodes.values(graph.keys), stream("partition", seed))
        generator = np.random.default_rng(stream("dirichlet", seed))
        owners = np.empty(len(nodes), np.int64)
        for label in np.unique(labels):
            members = order[labels[order] == label]
            ends = np.cumsum(generator.dirichlet(np.full(clients, self.beta)))[:-1] * len(members)
            owners[members] = np.searchsorted(ends, np.arange(len(members)) + 0.5)
        return owners


@partitioners.register("scaffold")
class ByScaffold(Partitioner):
    """Keeps molecules with the same scaffold together. Groups go largest first, each to the client that has least."""

    def owners(self, nodes: HomogeneousNodes, clients: int, seed: int) -> np.ndarray:
        groups = nodes.values({name: scaffolds(of_type, "partition") for name, of_type in nodes.graph.nodes.items()})
        if (count := len(np.unique(groups))) < clients:
            raise InputError(f"clients={clients} is more than the molecules' {count} scaffolds. Lower clients.")
        return deal_groups(groups, np.zeros(clients), stream("partition", seed), in_turn=False)
