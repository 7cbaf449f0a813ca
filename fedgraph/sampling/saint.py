"""Zeng et al., GraphSAINT: Graph Sampling Based Inductive Learning Method (2020), with its random walk sampler."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.hashing import KeyTable, combine
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.base import MiniBatch, SamplerOptions, Seeds
from fedgraph.sampling.neighbor import NeighborSource, SubgraphBuilder
from fedgraph.sampling.walks import WalkOptions, walk


def walked_subgraph(
    structure: NeighborSource,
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
    """All edges among the nodes that walks from `roots` visit. Its seeds are those of `examples` that are in it.

    Both are local ids of own nodes, and `examples` rise.
    """
    partition, schema = structure.partition, structure.partition.schema
    book = partition.nodes[node_type].book
    walks = walk(structure, node_type, Seeds(book.keys[roots], book.owners[roots]), options, seed=seed, step=step)
    visited = walks.nodes(schema)
    rows = np.unique(book.find(visited[node_type].keys))
    rows = rows[examples[np.searchsorted(examples, rows).clip(max=len(examples) - 1)] == rows]
    growing, whole = SubgraphBuilder(structure, {node_type: Seeds(book.keys[rows], book.owners[rows])}), (-1,) * layers
    for hop in range(layers):
        growing.include({} if hop else visited)
    every_edge = SamplerOptions(whole, edge_columns=edge_columns)
    growing.induce({name: every_edge.draw(schema, name, -1, np.uint64(0)) for name in partition.edges})
    batch = growing.finish(whole, layered=False)
    return replace(batch, short=batch.short or walks.short)


class _Counter:
    def __init__(self) -> None:
        self._table, self._counts = KeyTable(), np.zeros(1, np.int32)

    def add(self, keys: np.ndarray) -> None:
        """A key counts once, however often it is here."""
        numbers, _ = self._table.add(keys)
        if len(self._table) >= len(self._counts):
            self._counts = np.pad(self._counts, (0, len(self._table) + 1))
        self._counts[numbers] += 1

    def of(self, keys: np.ndarray) -> np.ndarray:
        return self._counts[self._table.find(keys)]  # the last entry is spare, and 0


class Frequencies:
    """How many of some subgraphs each node and edge was in, which estimates their chances of being in another.

    The subgraph that is being scaled counts as one more, so nothing in it has the chance 0.
    """

    def __init__(self, node_types: Sequence[str], edge_types: Sequence[EdgeType]) -> None:
        self._nodes, self._edges = {name: _Counter() for name in node_types}, {name: _Counter() for name in edge_types}
        self._subgraphs = 0

    def add(self, batch: MiniBatch) -> None:
        self._subgraphs += 1
        for name, nodes in batch.nodes.items():
            self._nodes[name].add(nodes.keys)
        for edge_type in batch.edges:
            self._edges[edge_type].add(_pairs(batch, edge_type))

    def chances(self, node_type: str, keys: np.ndarray) -> np.ndarray:
        return (self._nodes[node_type].of(keys) + 1) / (self._subgraphs + 1)

    def scaled(self, batch: MiniBatch) -> MiniBatch:
        """A message is divided by its chance given its target's, so a layer estimates the whole neighbourhood's."""
        edges = {}
        for name, of_type in batch.edges.items():
            counts = np.diff(of_type.indptr)
            # A layer divides by the edges that are here, and should by all that the target has.
            shares = counts / np.maximum(np.asarray(of_type.degrees), 1)
            targets = (self._nodes[name.target].of(batch.nodes[name.target].keys) + 1) * shares
            scales = np.repeat(targets, counts) / (self._edges[name].of(_pairs(batch, name)) + 1)
            edges[name] = replace(of_type, scales=scales.astype(np.float32))
        return replace(batch, edges=edges)


def _pairs(batch: MiniBatch, edge_type: EdgeType) -> np.ndarray:
    edges, sources, targets = batch.edges[edge_type], batch.nodes[edge_type.source], batch.nodes[edge_type.target]
    return combine(sources.keys[edges.sources], targets.keys[segment_ids(edges.indptr)])
