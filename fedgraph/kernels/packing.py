"""Bin packing of small graphs into packs with a fixed number of node, edge and graph slots."""

import numpy as np

from fedgraph.kernels.runtime import kernel


@kernel
def next_fit(sizes: np.ndarray, nodes: int, edges: int, graphs: int) -> np.ndarray:
    """Return each graph's pack, if a pack is closed as soon as the next graph does not fit.

    Args:
        sizes: [graphs, 2] numbers of nodes and edges. Each graph fits an empty pack.
        nodes: The node slots of a pack.
        edges: Its edge slots.
        graphs: Its graph slots.
    """
    packs = np.empty(len(sizes), np.int64)
    pack = used_nodes = used_edges = members = 0
    for graph in range(len(sizes)):
        if used_nodes + sizes[graph, 0] > nodes or used_edges + sizes[graph, 1] > edges or members == graphs:
            pack += 1
            used_nodes = used_edges = members = 0
        used_nodes += sizes[graph, 0]
        used_edges += sizes[graph, 1]
        members += 1
        packs[graph] = pack
    return packs


@kernel
def best_fit(sizes: np.ndarray, nodes: int, edges: int, graphs: int) -> np.ndarray:
    """Return each graph's pack, if each graph in turn goes where it leaves the fewest node slots free.

    Args:
        sizes: [graphs, 2] numbers of nodes and edges. Each graph fits an empty pack.
        nodes: The node slots of a pack.
        edges: Its edge slots.
        graphs: Its graph slots.
    """
    packs = np.empty(len(sizes), np.int64)
    used_edges = np.zeros(len(sizes), np.int64)
    members = np.zeros(len(sizes), np.int64)
    # The open packs with r free node slots form a list, which starts at first[r].
    first, following = np.full(nodes + 1, -1, np.int64), np.full(len(sizes), -1, np.int64)
    opened = 0
    for graph in range(len(sizes)):
        pack = before = -1  # a place in a list, and the one before it
        free = sizes[graph, 0] - 1
        while pack < 0 and free < nodes:
            free += 1
            pack, before = first[free], -1
            while pack >= 0 and used_edges[pack] + sizes[graph, 1] > edges:
                pack, before = following[pack], pack
        if pack < 0:
            pack = opened
            opened += 1
        elif before < 0:
            first[free] = following[pack]
        else:
            following[before] = following[pack]
        packs[graph] = pack
        free -= sizes[graph, 0]
        used_edges[pack] += sizes[graph, 1]
        members[pack] += 1
        if members[pack] < graphs:
            following[pack], first[free] = first[free], pack
    return packs
