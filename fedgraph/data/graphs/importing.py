"""One owner's partition, from that owner's graphs alone. No edge joins two owners, so there is little to agree on."""

from dataclasses import replace

import numpy as np

from fedgraph.data.graphs.base import GraphSet
from fedgraph.errors import InputError
from fedgraph.graph.graph import Graph
from fedgraph.graph.partition import Partition, PartitionBook
from fedgraph.graph.schema import Schema
from fedgraph.graph.splitting import Assignment, split


def partition_of_graphs(graph: Graph, name: str) -> Partition:
    """Return the whole graph as the partition of a single client.

    Args:
        graph: Any graph.
        name: The client's name.
    """
    owners = {node_type: np.zeros(len(nodes), np.int32) for node_type, nodes in graph.nodes.items()}
    return next(split(graph, Assignment((name,), owners)))


def import_graphs(name: str, source: GraphSet, trained: Schema | None) -> Partition:
    """Return the partition of one owner's graphs, which is to be `joined` before use.

    Args:
        name: The owner's name.
        source: The source of its graphs.
        trained: The schema of the model that is to score the graphs, if there is one.
    """
    if not name or name != name.strip():
        raise InputError(f"name={name!r} is empty or has spaces around it. Give the name on this owner's certificate.")
    partition = partition_of_graphs(source.load(0, trained, name), name)
    return replace(partition, partitioning="imported", pending={"graphs": np.ones(1, bool)})


def join_graphs(imported: Partition, clients: tuple[str, ...]) -> Partition:
    """Return an imported partition as one of the partitions of a run.

    Args:
        imported: What `import_graphs` returned.
        clients: The run's clients, which include this owner.
    """
    index = clients.index(imported.name)
    nodes = {
        name: replace(part, book=PartitionBook(part.book.keys, np.full_like(part.book.owners, index), part.book.ids))
        for name, part in imported.nodes.items()
    }
    return replace(imported, clients=clients, nodes=nodes, pending={})
