"""A fixed number of nodes a layer, after Zou et al., Layer-Dependent Importance Sampling (2019)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedgraph.graph.neighbors import Neighbors
from fedgraph.graph.schema import EdgeType
from fedgraph.kernels.hashing import KeyTable, stream, uniform
from fedgraph.kernels.segments import segment_ids
from fedgraph.sampling.base import MiniBatch, SamplerOptions, Seeds
from fedgraph.sampling.neighbor import NeighborSource, SubgraphBuilder


def sample_layers(
    structure: NeighborSource,
    seeds: Mapping[str, Seeds],
    sizes: Sequence[int],
    edge_columns: Sequence[str] = (),
    *,
    seed: int = 0,
    step: object = 0,
) -> MiniBatch:
    """Hop h adds `sizes[h]` of the frontier's neighbours, or all if there are fewer.

    The frontier keeps every edge from a node in the batch. Scales undo the nodes' unequal chances, and average 1
    over the edges of one type into one node.
    """
    schema, growing = structure.partition.schema, SubgraphBuilder(structure, seeds)
    every_edge = SamplerOptions((-1,) * len(sizes), edge_columns=edge_columns)
    draws = {name: every_edge.draw(schema, name, -1, np.uint64(0)) for name in schema.edge_columns}
    weights: dict[EdgeType, list[np.ndarray]] = {name: [] for name in draws}
    for hop, size in enumerate(sizes):
        found = growing.ask(draws)
        inverses = _inverse_chances(growing, found, size, stream("layer", seed, step, hop))
        growing.extend({name: found[name].keeping(inverse > 0) for name, inverse in inverses.items()})
        for name, inverse in inverses.items():
            weights[name].append(inverse[inverse > 0])
    batch, edges = growing.finish((-1,) * len(sizes)), {}
    for name, of_type in batch.edges.items():
        inverse, targets = np.concatenate(weights[name]), segment_ids(of_type.indptr)
        scales = inverse * np.diff(of_type.indptr)[targets] / np.bincount(targets, inverse)[targets]
        edges[name] = replace(of_type, scales=scales.astype(np.float32))
    return replace(batch, edges=edges)


def _inverse_chances(
    growing: SubgraphBuilder, found: Mapping[EdgeType, Neighbors], size: int, seed: np.uint64
) -> dict[EdgeType, np.ndarray]:
    """For each edge, 1 over the chance of its source, or 0 if that is left out.

    A candidate's importance is the length of its column in the frontier's mean aggregation, which minimises the
    variance. Those of the highest importance / uniform are taken; the next highest ratio then gives each one's
    chance (Duffield, Lund and Thorup's priority sampling).
    """
    candidates, new, numbers, squares = KeyTable(), {}, {}, []
    for name, neighbours in found.items():
        new[name] = growing.nodes[name.source].find(neighbours.keys) < 0
        numbers[name], _ = candidates.add(neighbours.keys[new[name]])  # a key is a hash of the type too
        squares.append(np.repeat(np.maximum(neighbours.counts, 1) ** -2.0, neighbours.counts)[new[name]])
    inverses = np.ones(len(candidates))
    if len(candidates) > size:
        importance = np.sqrt(np.bincount(np.concatenate(list(numbers.values())), np.concatenate(squares)))
        priorities = importance / (1 - uniform(candidates.keys, seed))
        order = np.argpartition(-priorities, size)
        inverses = np.maximum(1, priorities[order[size]] / importance)
        inverses[order[size:]] = 0
    by_edge = {name: np.ones(len(marks)) for name, marks in new.items()}
    for name, marks in new.items():
        by_edge[name][marks] = inverses[numbers[name]]
    return by_edge
