"""Ways to give each node of a pooled graph an owner."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.graph.graph import Graph
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import NODE
from fedgraph.graph.small import GRAPH, graph_of_each_node, holds_small_graphs
from fedgraph.graph.splitting import Assignment, split
from fedgraph.kernels.hashing import combine
from fedgraph.registry import Component, Registry

if TYPE_CHECKING:
    from scipy.sparse import csr_array

DEFAULT_CLIENTS = 3
_EDGES_AT_ONCE = 2**20


def _drawn(sources: np.ndarray, targets: np.ndarray, share: float) -> np.ndarray:
    ends = np.stack([sources, targets])
    return ends if share >= 1 else ends[:, combine(ends.min(0), ends.max(0)).view(np.uint64) < share * 2.0**64]


@dataclass(frozen=True)
class Untyped:
    """A graph's nodes of all types in one numbering: type by type, each in key order.

    Partitioners work on this, so that the order of the input cannot change their answer.
    """

    graph: Graph

    def __len__(self) -> int:
        return sum(map(len, self.graph.nodes.values()))

    def values(self, by_type: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([by_type[name][order] for name, order in self.graph.key_orders.items()])

    def numbers(self) -> dict[str, np.ndarray]:
        """Each node's number, by type and position in the input."""
        numbers, start = {}, 0
        for name, order in self.graph.key_orders.items():
            numbers[name] = start + np.argsort(order)
            start += len(order)
        return numbers

    def adjacency(self, share: float = 1) -> "csr_array":
        """Symmetric, without self-loops or repeats. A `share` of the pairs is drawn by their ends' numbers."""
        from scipy.sparse import csr_array

        numbers = self.numbers()
        matrix = csr_array((len(self), len(self)), dtype=bool)
        for edge_type, edges in self.graph.edges.items():
            ends = (
                np.empty((2, 0), np.int64),
                *(
                    _drawn(
                        numbers[edge_type.source][edges.sources[run]],
                        numbers[edge_type.target][edges.targets[run]],
                        share,
                    )
                    for run in (slice(start, start + _EDGES_AT_ONCE) for start in range(0, len(edges), _EDGES_AT_ONCE))
                ),
            )
            sources, targets = np.concatenate(ends, axis=1)
            matrix += csr_array((sources != targets, (sources, targets)), shape=matrix.shape)
        matrix += matrix.T
        matrix.eliminate_zeros()
        matrix.sort_indices()
        return matrix


class Partitioner(Component):
    halo_hops: Annotated[int, Field(ge=1, le=16)]

    reads_edges: ClassVar[bool] = False

    def owners(self, nodes: Untyped, clients: int, seed: int) -> np.ndarray:
        """A client's number for each node."""
        raise NotImplementedError

    def assign(self, graph: Graph, clients: int | None, seed: int) -> Assignment:
        """Small graphs stay whole: the nodes that stand for them are shared out, and the others follow."""
        if not holds_small_graphs(graph):
            return self.assign_nodes(graph, clients, seed)
        if self.reads_edges:
            raise InputError(
                f"partition={self.name} cuts one graph apart, and small graphs stay whole. "
                "Choose random, dirichlet, scaffold or column."
            )
        if self.halo_hops > 1:
            raise InputError("Small graphs stay whole, so there is no halo. Leave out partition.halo_hops.")
        heads = self.assign_nodes(Graph({GRAPH: graph.nodes[GRAPH]}, {}, graph.target), clients, seed)
        return Assignment(heads.clients, heads.owners | {NODE: heads.owners[GRAPH][graph_of_each_node(graph)]})

    def assign_nodes(self, graph: Graph, clients: int | None, seed: int) -> Assignment:
        nodes, clients = Untyped(graph), clients or DEFAULT_CLIENTS
        if clients > len(nodes) and holds_small_graphs(graph):
            raise InputError(f"clients={clients} is more than the {len(nodes)} graphs. Lower clients.")
        if clients > len(nodes):
            raise InputError(
                f"clients={clients} is more than the graph's {len(nodes)} nodes. Every client needs a node: "
                "lower clients."
            )
        owners = self.owners(nodes, clients, seed) if clients > 1 else np.zeros(len(nodes), np.int64)
        sizes = np.bincount(owners, minlength=clients)
        for empty in np.flatnonzero(sizes == 0):
            largest = sizes.argmax()
            owners[np.argmax(owners == largest)] = empty
            sizes[largest] -= 1
        names = tuple(f"client-{i}" for i in range(clients))
        return Assignment(names, {name: owners[numbers] for name, numbers in nodes.numbers().items()})

    def split(self, graph: Graph, clients: int | None, seed: int) -> Iterator[Partition]:
        return split(graph, self.assign(graph, clients, seed), self.halo_hops)


partitioners: Registry[Partitioner] = Registry("partition", "fedgraph.graph.partitioners")
