"""Putting graphs into packs. `sizes` is [graphs, 2], nodes and edges, and each graph fits an empty pack."""

import numpy as np

from fedgraph.kernels.runtime import kernel


@kernel
def next_fit(sizes: np.ndarray, nodes: int, edges: int, graphs: int) -> np.ndarray:
    """Each graph's pack, if a pack is closed as soon as the next graph does not fit."""
    packs = np.empty(len(sizes), np.int64)
    pack, used_nodes, used_edges, members = 0, 0, 0, 0
    for graph in range(len(sizes)):
        if used_nodes + sizes[graph, 0] > nodes or used_edges + sizes[graph, 1] > edges or members == graphs:
            pack, used_nodes, used_edges, members = pack + 1, 0, 0, 0
        used_nodes, used_edges, members = used_nodes + sizes[graph, 0], used_edges + sizes[graph, 1], members + 1
        packs[graph] = pack
    return packs


@kernel
def best_fit(sizes: np.ndarray, nodes: int, edges: int, graphs: int) -> np.ndarray:
    """Each graph's pack, if each in turn goes where it leaves the fewest node slots free."""
    packs = np.empty(len(sizes), np.int64)
    used_edges, members = np.zeros(len(sizes), np.int64), np.zeros(len(sizes), np.int64)
    # The open packs with r free node slots form a list, which starts at first[r].
    first, following = np.full(nodes + 1, -1, np.int64), np.full(len(sizes), -1, np.int64)
    opened = 0
    for graph in range(len(sizes)):
        pack, before, free = -1, -1, sizes[graph, 0] - 1
        while pack < 0 and free < nodes:
            free += 1
            pack, before = first[free], -1
            while pack >= 0 and used_edges[pack] + sizes[graph, 1] > edges:
                pack, before = following[pack], pack
        if pack < 0:
            pack, opened = opened, opened + 1
        elif before < 0:
            first[free] = following[pack]
        else:
            following[before] = following[pack]
        packs[graph], free = pack, free - sizes[graph, 0]
        used_edges[pack] += sizes[graph, 1]
        members[pack] += 1
        if members[pack] < graphs:
            following[pack], first[free] = first[free], pack
    return packs
