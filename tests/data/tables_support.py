from pathlib import Path

import numpy as np
import yaml

from fedgraph.data import sources
from fedgraph.graph.schema import EDGE, FEATURES, NODE

DEFAULTS = yaml.safe_load((Path(__file__).parents[2] / "conf/data/tables.yaml").read_text()) | {
    "owner": None,
    "task": None,
}


def tables(folder, nodes, edges, **settings):
    """The settings of data=tables for these contents, which are text, bytes or the path of a file."""
    folder.mkdir(exist_ok=True)
    for name, content in {"nodes": nodes, "edges": edges}.items():
        if isinstance(content, str | bytes):
            (folder / f"{name}.csv").write_bytes(content.encode() if isinstance(content, str) else content)
            content = folder / f"{name}.csv"
        settings[name] = content and str(content)
    return sources.parse(DEFAULTS | settings)


def features(holder):
    column = holder.nodes[NODE].columns[FEATURES]
    return column if isinstance(column, np.ndarray) else column.dense()


def pairs(graph):
    ids, edges = graph.nodes[NODE].ids.tolist(), graph.edges[EDGE]
    return sorted((ids[a], ids[b]) for a, b in zip(edges.sources, edges.targets, strict=True))
