"""Positional encodings, computed from a small graph's edges or coordinates.

Edges count as undirected and unweighted.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedgraph.graph.small import SmallGraphs
from fedgraph.kernels.segments import offsets, segment_ids, segment_positions
from fedgraph.sampling.packing import Packs

UNREACHABLE = 255  # and 254 hops stands for that many or more

_ENTRIES_AT_ONCE = 2**21


def _adjacencies(graphs: SmallGraphs) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Graphs of one size together: their numbers, and [graphs, n, n] matrices without self-loops."""
    sizes = graphs.sizes[:, 0]
    places = graphs.places
    for size in np.unique(sizes[sizes > 0]).tolist():
        alike = np.flatnonzero(sizes == size)
        step = max(1, _ENTRIES_AT_ONCE // size**2)
        for rows in np.split(alike, range(step, len(alike), step)):
            starts, edges = segment_positions(graphs.edge_starts, rows)
            graph_of = segment_ids(starts)
            sources, targets = places[graphs.sources[edges]], places[graphs.targets[edges]]
            matrices = np.zeros((len(rows), size, size))
            matrices[graph_of, sources, targets] = matrices[graph_of, targets, sources] = sources != targets
            yield rows, matrices


def laplacian(adjacency: np.ndarray, count: int) -> np.ndarray:
    """Return [graphs, n, 2 * count]: eigenvectors of I - D^-1/2 A D^-1/2, then their eigenvalues, lowest first.

    The very lowest is left out, and a graph with too few gets zeros. A vector's largest entry is positive.

    Args:
        adjacency: [graphs, n, n] symmetric matrices.
        count: The number of eigenvectors.
    """
    size = adjacency.shape[1]
    roots = np.maximum(adjacency.sum(axis=2), 1) ** -0.5
    values, vectors = np.linalg.eigh(np.eye(size) - roots[:, :, None] * adjacency * roots[:, None, :])
    values, vectors = values[:, None, 1 : count + 1], vectors[:, :, 1 : count + 1]
    peaks = np.take_along_axis(vectors, np.abs(vectors).round(6).argmax(axis=1, keepdims=True), axis=1)
    out = np.zeros((len(adjacency), size, 2 * count))
    found = vectors.shape[2]
    out[:, :, :found] = vectors * np.sign(peaks)
    out[:, :, count : count + found] = values
    return out


def random_walk(adjacency: np.ndarray, steps: int) -> np.ndarray:
    """Return [graphs, n, steps]: the probability that a walk of 1, 2, ... steps lands where it began.

    Args:
        adjacency: [graphs, n, n] symmetric matrices.
        steps: The longest walk.
    """
    roots = np.maximum(adjacency.sum(axis=2), 1) ** -0.5
    values, vectors = np.linalg.eigh(roots[:, :, None] * adjacency * roots[:, None, :])
    return vectors**2 @ values[:, :, None] ** np.arange(1, steps + 1)


def degree(adjacency: np.ndarray) -> np.ndarray:
    """Return [graphs, n, 2]: the share of the other nodes that are neighbours, and log(1 + neighbours).

    Args:
        adjacency: [graphs, n, n] symmetric matrices.
    """
    degrees = adjacency.sum(axis=2)
    return np.stack([degrees / max(adjacency.shape[1] - 1, 1), np.log1p(degrees)], axis=2)


def shortest_paths(adjacency: np.ndarray) -> np.ndarray:
    """Return [graphs, n, n] uint8 numbers of hops, with `UNREACHABLE` where there is no path.

    Args:
        adjacency: [graphs, n, n] symmetric matrices.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import shortest_path

    hops = np.stack([shortest_path(csr_array(matrix), method="D", unweighted=True) for matrix in adjacency])
    return np.where(np.isinf(hops), UNREACHABLE, hops.clip(max=UNREACHABLE - 1)).astype(np.uint8)


def bond_lengths(graphs: SmallGraphs) -> np.ndarray:
    """Return [edges, 1]: each edge's length over the mean in its graph, so neither units nor other graphs matter.

    Args:
        graphs: Graphs with coordinates.
    """
    assert graphs.positions is not None
    lengths = np.nan_to_num(np.linalg.norm(graphs.positions[graphs.sources] - graphs.positions[graphs.targets], axis=1))
    graph_of = segment_ids(graphs.edge_starts)
    means = (np.bincount(graph_of, lengths, len(graphs)) / np.maximum(graphs.sizes[:, 1], 1))[graph_of]
    return (lengths / np.where(means > 0, means, 1)).astype(np.float32)[:, None]


@dataclass(frozen=True, eq=False)
class PositionalInputs:
    """The positional encodings of a set of graphs.

    Attributes:
        nodes: A float32 row for each node, by the encoding's name.
        edges: The same for each edge.
        hops: The shortest paths, as n * n entries for each graph, if they are wanted.
        pair_starts: [graphs + 1] offsets into `hops`.
    """

    nodes: dict[str, np.ndarray]
    edges: dict[str, np.ndarray]
    hops: np.ndarray | None
    pair_starts: np.ndarray

    @classmethod
    def of(cls, graphs: SmallGraphs, names: Collection[str], eigenvectors: int, walk_steps: int) -> Self:
        """Compute the encodings.

        Args:
            graphs: The graphs.
            names: The encodings wanted, as in `model.inputs`.
            eigenvectors: The number of eigenvectors in `laplacian`.
            walk_steps: The number of steps in `random_walk`.
        """
        makers = {
            "laplacian": (2 * eigenvectors, lambda adjacency: laplacian(adjacency, eigenvectors)),
            "random_walk": (walk_steps, lambda adjacency: random_walk(adjacency, walk_steps)),
            "degree": (2, degree),
        }
        total = graphs.node_starts[-1]
        pair_starts = offsets(graphs.sizes[:, 0] ** 2)
        nodes = {name: np.zeros((total, width), np.float32) for name, (width, _) in makers.items() if name in names}
        hops = np.zeros(pair_starts[-1], np.uint8) if "shortest_paths" in names else None
        for rows, adjacency in _adjacencies(graphs) if nodes or hops is not None else ():
            places = segment_positions(graphs.node_starts, rows)[1]
            for name, out in nodes.items():
                out[places] = makers[name][1](adjacency).reshape(-1, out.shape[1])
            if hops is not None:
                hops[segment_positions(pair_starts, rows)[1]] = shortest_paths(adjacency).ravel()
        return cls(nodes, {"bond_lengths": bond_lengths(graphs)} if "bond_lengths" in names else {}, hops, pair_starts)

    def packed_hops(self, graphs: SmallGraphs, packs: Packs) -> np.ndarray:
        """Return a batch's [packs, nodes, nodes] shortest paths. Between graphs and for padding they are `UNREACHABLE`.

        Args:
            graphs: The graphs that the encodings were computed for.
            packs: The batch's layout.
        """
        assert self.hops is not None
        size = packs.budget.nodes
        members = packs.members
        out = np.full((len(packs.node_mask) // size, size, size), UNREACHABLE, np.uint8)
        slots = np.flatnonzero(packs.node_mask)
        first = 0
        for graph, count in zip(members.tolist(), np.diff(graphs.node_starts)[members].tolist(), strict=True):
            pack, at = divmod(slots[first], size)
            start = self.pair_starts[graph]
            out[pack, at : at + count, at : at + count] = self.hops[start : start + count**2].reshape(count, count)
            first += count
        return out
