"""GraphML, through NetworkX."""

import io
import re
import warnings
from typing import Any

from fedgraph.data.tables.io.dialect import fold
from fedgraph.data.tables.io.formats.base import TableRequest, record_columns
from fedgraph.data.tables.io.table import Table
from fedgraph.errors import InputError


def read_graphml(request: TableRequest) -> Table:
    """Read the nodes or the edges of the GraphML file of `request`, with a column for each attribute."""
    import networkx as nx

    if len(re.findall(rb"<(?:\w+:)?graph[\s>]", request.data)) > 1:
        raise InputError(f"{request.path} holds several graphs, or nested ones. Save one flat graph in each file.")
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = nx.read_graphml(io.BytesIO(request.data), force_multigraph=True)
    except (nx.NetworkXError, SyntaxError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read {request.path} as GraphML: {error}. Correct it, or write it again.") from None
    if request.choose(["nodes", "edges"], "table") == "nodes":
        rows = [_row({"id": node}, graph.graph["node_default"] | given) for node, given in graph.nodes(data=True)]
        return request.table(record_columns(rows))
    default = graph.graph["edge_default"]
    rows = [_row({"source": u, "target": v}, default | given) for u, v, given in graph.edges(data=True)]
    return request.table(record_columns(rows), undirected=not graph.is_directed())


def _row(ids: dict[str, str], attributes: dict[str, Any]) -> dict[str, Any]:
    """An attribute that is called like one of the ids gets another name."""
    return ids | {f"{name}_attribute" if fold(name) in ids else name: value for name, value in attributes.items()}
