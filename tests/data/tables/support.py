from pathlib import Path

import numpy as np
import yaml

from fedgraph.data.base import sources
from fedgraph.data.tables.join.protocol import answer_offer, make_offer
from fedgraph.data.tables.join.resolve import join, pooled_encoding, scaling_sums
from fedgraph.errors import InputError
from fedgraph.graph.partition import in_name_order
from fedgraph.graph.schema import EDGE, FEATURES, NODE

DEFAULTS = yaml.safe_load((Path(__file__).parents[3] / "conf/data/tables.yaml").read_text()) | {
    "owner": None,
    "task": None,
}


def _saved(path, content):
    if isinstance(content, dict):
        return {name: _saved(path.with_stem(name), one) for name, one in content.items()}
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)
    return content and str(content)


def tables(folder, nodes, edges, **settings):
    """The settings of data=tables for these contents: text, bytes, the path of a file, or such by type."""
    folder.mkdir(exist_ok=True)
    files = {"nodes": _saved(folder / "nodes.csv", nodes), "edges": _saved(folder / "edges.csv", edges)}
    return sources.parse(DEFAULTS | settings | files)


def join_all(imported, seed, encoding=None):
    """The whole join, for one process that holds every partition. The result is in name order."""
    by_name = {partition.name: partition for partition in imported}
    names = in_name_order(by_name)
    first = by_name[names[0]]
    for partition in imported:
        if difference := first.schema.difference(partition.schema):
            raise InputError(f"{partition.name} and {first.name} were imported with different schemas: {difference}.")
    encoding = encoding or pooled_encoding(first.schema.encoding, (scaling_sums(by_name[name]) for name in names))
    joined = []
    for name in names:
        peers = [peer for peer in names if peer != name]
        offers = {peer: make_offer(by_name[peer], name) for peer in peers}
        answers = {peer: answer_offer(by_name[peer], name, make_offer(by_name[name], peer)) for peer in peers}
        joined.append(join(by_name[name], names, offers, answers, encoding, seed))
    return joined


def edge_rows(graph, edge_type, *columns):
    """Each edge's two ids and its values in `columns`, sorted."""
    edges = graph.edges[edge_type]
    sources, targets = (np.array(graph.nodes[name].ids.tolist()) for name in edge_type[::2])
    ends = sources[edges.sources].tolist(), targets[edges.targets].tolist()
    return sorted(zip(*ends, *(edges.columns[name].tolist() for name in columns), strict=True))


def features(holder):
    column = holder.nodes[NODE].columns[FEATURES]
    return column if isinstance(column, np.ndarray) else column.dense()


def pairs(graph):
    return edge_rows(graph, EDGE)
