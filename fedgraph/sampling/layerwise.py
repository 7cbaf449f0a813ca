"""Layer-wise sampling (LADIES), which adds a fixed number of nodes at each hop.

Zou et al., Layer-Dependent Importance Sampling (2019).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedgraph.graph.neighbors import Neighbors
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.hashing import KeyTable, stream, uniform
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.base import MiniBatch, Seeds, all_edges
from fedgraph.sampling.neighbor import NeighborSource, SubgraphBuilder


def sample_layers(
    graph: NeighborSource,
    seeds: Mapping[str, Seeds],
    sizes: Sequence[int],
    edge_columns: Sequence[str] = (),
    *,
    seed: int = 0,
    step: object = 0,
) -> MiniBatch:
    """Sample a subgraph around `seeds` with a fixed number of new nodes for each hop, without node columns.

    The frontier keeps every edge from a node in the batch. The edges' `scales` undo the nodes' unequal probabilities,
    and average 1 over the edges of one type into one node.

    Args:
        graph: Where neighbours come from.
        seeds: The seed nodes by type.
        sizes: Hop h adds `sizes[h]` of the frontier's neighbours, or all if there are fewer.
        edge_columns: The edge columns to fetch.
        seed: The run's random seed.
        step: What tells this batch's draws from those of others.
    """
    builder = SubgraphBuilder(graph, seeds)
    draws = all_edges(graph.partition.schema, edge_columns)
    weights: dict[EdgeType, list[np.ndarray]] = {name: [] for name in draws}
    for hop, size in enumerate(sizes):
        found = builder.sample_neighbors(draws)
        inverses = _inverse_probabilities(builder, found, size, stream("layer", seed, step, hop))
        builder.extend({name: found[name].keeping(inverse > 0) for name, inverse in inverses.items()})
        for name, inverse in inverses.items():
            weights[name].append(inverse[inverse > 0])
    batch = builder.finish((-1,) * len(sizes))
    for name, edges in batch.edges.items():
        inverse = np.concatenate(weights[name])
        targets = segment_ids(edges.indptr)
        scales = inverse * np.diff(edges.indptr)[targets] / np.bincount(targets, inverse)[targets]
        batch.edges[name] = replace(edges, scales=scales.astype(np.float32))
    return batch


def _inverse_probabilities(
    builder: SubgraphBuilder, found: Mapping[EdgeType, Neighbors], size: int, seed: np.uint64
) -> dict[EdgeType, np.ndarray]:
    """Choose `size` new sources. Return for each edge 1 over its source's probability, or 0 if that is left out.

    A candidate's importance is the length of its column in the frontier's mean aggregation, which minimises the
    variance. Those of the highest importance / uniform are taken; the next highest ratio then gives each one's
    probability (Duffield, Lund and Thorup's priority sampling).
    """
    candidates = KeyTable()  # one for all types, since a key is a hash of the type too
    new = {name: builder.nodes[name.source].find(edges.keys) < 0 for name, edges in found.items()}
    numbers = {name: candidates.add(edges.keys[new[name]])[0] for name, edges in found.items()}
    squares = [np.repeat(np.maximum(edges.counts, 1) ** -2.0, edges.counts)[new[name]] for name, edges in found.items()]
    inverses = np.ones(len(candidates))
    if len(candidates) > size:
        importance = np.sqrt(np.bincount(np.concatenate(list(numbers.values())), np.concatenate(squares)))
        priorities = importance / (1 - uniform(candidates.keys, seed))
        order = np.argpartition(-priorities, size)
        inverses = np.maximum(1, priorities[order[size]] / importance)
        inverses[order[size:]] = 0
    by_edge = {name: np.ones(len(is_new)) for name, is_new in new.items()}
    for name, is_new in new.items():
        by_edge[name][is_new] = inverses[numbers[name]]
    return by_edge
