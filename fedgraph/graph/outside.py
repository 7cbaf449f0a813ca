"""Outside nodes: the far ends of cut edges whose owner a client does not ask.

A client knows such a node only from its own edges. It therefore stores it as it does an own node, after those, with
the edges that it knows and with no features, label or split. Samplers and models then need no special case.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fedgraph.graph.columns import Column, Piece, Text, concatenate, merge, spec_of, take
from fedgraph.graph.partition import EdgePart, NodePart, Partition, PartitionBook
from fedgraph.graph.schema import LABEL, OWNER, REVERSED, TIME, EdgeType
from fedgraph.kernels.segments import offsets, segment_ids


def _blank_rows(name: str, like: Column, count: int) -> Column:
    """`count` rows that say nothing: no label, a time before all others, and otherwise zeros."""
    if isinstance(like, np.ndarray) and name in (LABEL, TIME):
        blank = -np.inf if name == TIME else np.nan if like.dtype.kind == "f" else -1
        return np.full((count, *like.shape[1:]), blank, like.dtype)
    nothing = np.empty(0, np.int64)
    return merge(count, [Piece(like, nothing, nothing)])


def with_outside_nodes(nodes: NodePart, owners: Text) -> NodePart:
    """Return `nodes` with the first of its halo as outside nodes, one for each name in `owners`."""
    if not (count := len(owners)):
        return nodes
    columns = {
        name: concatenate([column, owners if name == OWNER else _blank_rows(name, column, count)])
        for name, column in nodes.columns.items()
    }
    rows = np.append(nodes.rows, nodes.rows.max(initial=-1) + 1 + np.arange(count))
    hops = (np.arange(len(nodes.book)) >= len(rows)).astype(np.uint8)
    return NodePart(nodes.book, hops, rows, columns, owners)


def mirrors_itself(partition: Partition, edge_type: EdgeType) -> bool:
    """Whether `edge_type` holds each edge both ways, as far as the edges among the own nodes of `partition` show."""
    if edge_type.source != edge_type.target or edge_type.reverse() in partition.edges:
        return False
    edges = partition.edges[edge_type]
    own = partition.nodes[edge_type.target].own
    targets = segment_ids(edges.indptr[: own + 1]).astype(np.int64)
    sources = edges.sources[: len(targets)].astype(np.int64)
    inner = (sources < own) & (sources != targets)
    ahead = np.sort(sources[inner] * own + targets[inner])
    back = np.sort(targets[inner] * own + sources[inner])
    return REVERSED in edges.columns or (len(ahead) > 0 and np.array_equal(ahead, back))


def standing_alone(partition: Partition, undirected: Collection[EdgeType]) -> Partition:
    """Return all that the owner of a partition knows without asking: the far ends of its cut edges are outside nodes.

    A cut edge also runs into its far end, if its relation is stored both ways. Edges between other owners' nodes,
    which a deeper halo holds, are left out.

    Args:
        partition: A partition that has no outside nodes yet.
        undirected: The edge types that hold each of their edges both ways.
    """
    partition = partition.keeping({})
    nodes = {}
    local_ids = {}
    for name, part in partition.nodes.items():
        known = np.arange(len(part.book)) < part.own
        for edge_type, edges in partition.edges.items():
            if edge_type.source == name:
                known[edges.sources] = True
        rows = np.flatnonzero(known)
        local_ids[name] = np.cumsum(known) - 1
        book = part.book
        held = PartitionBook(book.keys[rows], np.full(len(rows), partition.index, np.int32), take(book.ids, rows))
        owners = take(Text.of(partition.clients), book.owners[rows[part.own :]])
        nodes[name] = with_outside_nodes(replace(part, book=held, hops=part.hops[rows]), owners)
    parts = {}
    for edge_type, edges in partition.edges.items():
        targets = segment_ids(edges.indptr)
        sources = local_ids[edge_type.source][edges.sources]
        rows = edges.rows
        columns = edges.columns
        mirror = partition.edges.get(edge_type if edge_type in undirected else edge_type.reverse())
        if mirror is not None:
            cut = np.flatnonzero(mirror.sources >= partition.nodes[edge_type.target].own)
            cut = cut[np.argsort(mirror.sources[cut], kind="stable")]
            targets = np.append(targets, local_ids[edge_type.target][mirror.sources[cut]])
            sources = np.append(sources, segment_ids(mirror.indptr)[cut])
            rows = np.append(rows, mirror.rows[cut])
            columns = {key: concatenate([own, _mirrored(key, own, mirror, cut)]) for key, own in columns.items()}
        indptr = offsets(np.bincount(targets, minlength=nodes[edge_type.target].own))
        parts[edge_type] = EdgePart(indptr, sources.astype(edges.sources.dtype), rows, columns)
    return replace(partition, nodes=nodes, edges=parts)


def _mirrored(name: str, like: Column, mirror: EdgePart, rows: np.ndarray) -> Column:
    """The column `name` for the other copies of some edges of `mirror`. A label stays on the copy that has it."""
    column = mirror.columns.get(name)
    if name == LABEL or column is None or spec_of(column) != spec_of(like):
        return _blank_rows(name, like, len(rows))
    return ~np.asarray(column)[rows] if name == REVERSED else take(column, rows)
