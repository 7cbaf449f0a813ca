"""Counting a partition's edges as the user listed them, although most are stored from both their ends."""

import numpy as np

from fedgraph.data.checks.examples import edge_ends
from fedgraph.data.tables.schema.model import ENCODING_KEY, schema_of
from fedgraph.graph.partition import Partition


def listed_edges(partition: Partition) -> dict[str, int] | None:
    """Count the edges into own nodes by their source's owner, so that all partitions together count each edge once.

    Args:
        partition: A partition with its cut edges.

    Returns:
        The counts that are not 0, or None if no type of edge is known to be stored twice.
    """
    encoding = partition.schema.encoding
    tables = schema_of(encoding) if ENCODING_KEY in encoding else None
    counts = np.zeros(len(partition.clients), np.int64)
    twice = False
    for name, edges in partition.edges.items():
        if name.is_reverse and name.reverse() in partition.edges:
            twice = True
            continue
        nodes = partition.nodes[name.source]
        sources = edges.sources[: edges.indptr[partition.nodes[name.target].inside]]
        counted = (sources < nodes.inside) | (sources >= nodes.own)  # as in `Partition.edges_by_owner`
        if tables is not None and tables.symmetric(name):
            twice = True
            counted &= np.less_equal(*edge_ends(partition, name))[: len(sources)]
        counts += np.bincount(nodes.book.owners[sources[counted]], minlength=len(counts))
    named = zip(partition.clients, counts.tolist(), strict=True)
    return {client: count for client, count in named if count} if twice else None
