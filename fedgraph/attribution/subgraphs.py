"""Finding the subgraph that one node's output was computed from, within batches that hold many."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedgraph.graph.columns import take
from fedgraph.kernels.hashing import KeyTable
from fedgraph.kernels.segments import segment_positions
from fedgraph.sampling.base import MiniBatch, SampledNodes


def subgraph_of(batches: Sequence[MiniBatch], node_type: str, key: int, time: float | None) -> MiniBatch:
    """Return the part of a batch that one seed's output reads, as a batch with that seed alone.

    Args:
        batches: Directional batches with their columns. One of them has the seed.
        node_type: The seed's type.
        key: Its key.
        time: Its time, if seeds have times. An infinite one was replaced by that of the last event.
    """
    found = []
    for batch in batches:
        nodes = batch.nodes[node_type]
        for row in np.flatnonzero(nodes.keys[: nodes.within[0]] == key):
            seen = 0.0 if nodes.times is None else nodes.times[row]
            found.append((seen == time, seen, batch, row))
    *_, batch, row = max(found, key=lambda match: match[:2])
    return _around(batch, node_type, int(row)).without_lost()


def _around(batch: MiniBatch, node_type: str, row: int) -> MiniBatch:
    """Walk the batch's edges back from the seed at `row`, hop by hop."""
    reached = {name: KeyTable() for name in batch.nodes}
    reached[node_type].add(np.array([row], np.int64))
    within = {name: [len(table)] for name, table in reached.items()}
    for _ in batch.fanout:
        for edge_type, edges in batch.edges.items():
            targets = reached[edge_type.target].keys[: within[edge_type.target][-1]]
            _, positions = segment_positions(edges.indptr, targets)
            reached[edge_type.source].add(edges.sources[positions].astype(np.int64))
        for name, table in reached.items():
            within[name].append(len(table))

    kept = {}
    for edge_type, edges in batch.edges.items():
        targets = reached[edge_type.target].keys[: within[edge_type.target][-2]]
        part = edges.taking(*segment_positions(edges.indptr, targets))
        sources = reached[edge_type.source].find(part.sources.astype(np.int64))
        kept[edge_type] = replace(
            part, sources=sources, degrees=None if edges.degrees is None else edges.degrees[targets]
        )
    nodes = {name: _nodes_at(batch.nodes[name], table.keys, tuple(within[name])) for name, table in reached.items()}
    return MiniBatch(node_type, np.array([-1]), batch.fanout, nodes, kept)


def _nodes_at(nodes: SampledNodes, rows: np.ndarray, within: tuple[int, ...]) -> SampledNodes:
    columns = {name: take(column, rows) for name, column in nodes.columns.items()}
    times = None if nodes.times is None else nodes.times[rows]
    return SampledNodes(nodes.keys[rows], nodes.owners[rows], within, nodes.lost[rows], columns, times=times)
