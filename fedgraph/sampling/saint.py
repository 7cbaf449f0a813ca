"""GraphSAINT's random walk sampler, and the counts that normalise its batches.

Zeng et al., GraphSAINT: Graph Sampling Based Inductive Learning Method (2020).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.hashing import KeyTable, combine
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.base import MiniBatch, Seeds, all_edges
from fedgraph.sampling.neighbor import NeighborSource, SubgraphBuilder
from fedgraph.sampling.walks import WalkOptions, walk


def sample_walk_subgraph(
    graph: NeighborSource,
    node_type: str,
    roots: np.ndarray,
    examples: np.ndarray,
    options: WalkOptions,
    layers: int,
    edge_columns: Sequence[str] = (),
    *,
    seed: int = 0,
    step: object = 0,
) -> MiniBatch:
    """Sample the subgraph that is induced by random walks, without node columns.

    Args:
        graph: Where neighbours come from.
        node_type: The type of `roots` and `examples`.
        roots: The local ids of the own nodes that the walks start from.
        examples: The local ids of own nodes, ascending. Those that a walk visits become the batch's seeds.
        options: How to walk.
        layers: The number of the model's layers.
        edge_columns: The edge columns to fetch.
        seed: The run's random seed.
        step: What tells this batch's draws from those of others.
    """
    book = graph.partition.nodes[node_type].book
    walks = walk(graph, node_type, Seeds(book.keys[roots], book.owners[roots]), options, seed=seed, step=step)
    visited = walks.nodes(graph.partition.schema)
    rows = np.unique(book.find(visited[node_type].keys))
    rows = rows[examples[np.searchsorted(examples, rows).clip(max=len(examples) - 1)] == rows]
    builder = SubgraphBuilder(graph, {node_type: Seeds(book.keys[rows], book.owners[rows])})
    for hop in range(layers):
        builder.include({} if hop else visited)
    builder.induce(all_edges(graph.partition.schema, edge_columns))
    batch = builder.finish((-1,) * layers, layered=False)
    return replace(batch, short=batch.short or walks.short)


class _KeyCounter:
    def __init__(self) -> None:
        self._table = KeyTable()
        self._counts = np.zeros(1, np.int32)

    def add(self, keys: np.ndarray) -> None:
        """Count each of `keys` once, however often it is repeated."""
        numbers, _ = self._table.add(keys)
        if len(self._table) >= len(self._counts):
            self._counts = np.pad(self._counts, (0, len(self._table) + 1))
        self._counts[numbers] += 1

    def of(self, keys: np.ndarray) -> np.ndarray:
        """Return the count of each of `keys`."""
        return self._counts[self._table.find(keys)]  # the last entry is spare, and 0


class SubgraphCounts:
    """Counts of the sampled subgraphs that each node and edge was in, which estimate their sampling probabilities.

    The subgraph that is being scaled counts as one more, so nothing in it has the probability 0.

    Args:
        node_types: The graph's node types.
        edge_types: The graph's edge types.
    """

    def __init__(self, node_types: Sequence[str], edge_types: Sequence[EdgeType]) -> None:
        self._nodes = {name: _KeyCounter() for name in node_types}
        self._edges = {name: _KeyCounter() for name in edge_types}
        self._subgraphs = 0

    def add(self, batch: MiniBatch) -> None:
        """Count the nodes and edges of the subgraph `batch`."""
        self._subgraphs += 1
        for name, nodes in batch.nodes.items():
            self._nodes[name].add(nodes.keys)
        for edge_type in batch.edges:
            self._edges[edge_type].add(_edge_keys(batch, edge_type))

    def chances(self, node_type: str, keys: np.ndarray) -> np.ndarray:
        """Estimate the probability of being in a subgraph for the nodes of `node_type` that have these `keys`."""
        return (self._nodes[node_type].of(keys) + 1) / (self._subgraphs + 1)

    def scaled(self, batch: MiniBatch) -> MiniBatch:
        """Return `batch` with edge `scales`, with which a layer estimates the whole neighbourhood's aggregate.

        Each message is divided by its probability given that its target was sampled.
        """
        edges = {}
        for name, of_type in batch.edges.items():
            counts = np.diff(of_type.indptr)
            # A layer divides by the edges that are here, and should by all that the target has.
            shares = counts / np.maximum(np.asarray(of_type.degrees), 1)
            targets = (self._nodes[name.target].of(batch.nodes[name.target].keys) + 1) * shares
            scales = np.repeat(targets, counts) / (self._edges[name].of(_edge_keys(batch, name)) + 1)
            edges[name] = replace(of_type, scales=scales.astype(np.float32))
        return replace(batch, edges=edges)


def _edge_keys(batch: MiniBatch, edge_type: EdgeType) -> np.ndarray:
    """Hash the keys of each edge's two ends."""
    edges = batch.edges[edge_type]
    sources = batch.nodes[edge_type.source].keys[edges.sources]
    return combine(sources, batch.nodes[edge_type.target].keys[segment_ids(edges.indptr)])
