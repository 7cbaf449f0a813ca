import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.columns import take
from fedgraph.graph.graph import Edges, Graph, Nodes


def largest_component(graph: Graph) -> Graph:
    """The largest weakly connected part of a graph. Its nodes keep their ids and their order."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if len(graph.nodes) != 1 or (graph.target and graph.target.level == "graph"):
        raise InputError("data.largest_component takes one graph with one type of node. Leave it out.")
    ((node_type, nodes),) = graph.nodes.items()
    ends = np.concatenate([[edges.sources, edges.targets] for edges in graph.edges.values()], axis=1)
    matrix = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(len(nodes), len(nodes)))
    _, labels = connected_components(matrix, directed=False)
    inside = labels == np.bincount(labels).argmax()
    rows, numbers, kept = np.flatnonzero(inside), np.cumsum(inside) - 1, {}
    for edge_type, edges in graph.edges.items():
        within = np.flatnonzero(inside[edges.sources])
        columns = {name: take(column, within) for name, column in edges.columns.items()}
        kept[edge_type] = Edges(numbers[edges.sources[within]], numbers[edges.targets[within]], columns)
    part = Nodes(take(nodes.ids, rows), {name: take(column, rows) for name, column in nodes.columns.items()})
    return Graph({node_type: part}, kept, graph.target, graph.encoding, graph.structural)
