"""The small graphs that `fedgraph predict` scores."""

from typing import Any

from fedgraph.cli.jobs import Job, expand
from fedgraph.cli.splitting import Splitting
from fedgraph.data import Source
from fedgraph.data.graphs import GivenGraphs, GraphSet
from fedgraph.data.graphs.importing import alone
from fedgraph.data.pyg import GivenGraph
from fedgraph.errors import InputError
from fedgraph.graph.partition import Partition
from fedgraph.graph.partitioners.column import ByColumn
from fedgraph.graph.schema import Schema
from fedgraph.graph.small import GRAPH
from fedgraph.graph.splitting import split
from fedgraph.settings import parse, pick

# What a new table inherits from the run's.
_INHERITED = ("smiles", "id", "owner", "header", "separator", "encoding")


def _defaults(option: str) -> dict[str, Any]:
    return next(expand("predict", [f"data={option}"])).config["data"]


def graph_settings(job: Job, earlier: dict[str, Any]) -> dict[str, Any]:
    """The `data` to score, given that of the run. `data.file` alone names a table of SMILES."""
    given = job.config["data"] or {}
    inherited = {key: earlier[key] for key in _INHERITED if key in earlier}
    if "data" in job.given:
        return given | {key: value for key, value in inherited.items() if key in given and given[key] is None}
    if "file" in given:
        return _defaults("smiles") | inherited | given
    if not earlier or given.keys() - earlier.keys():
        raise InputError(
            "This model scores small graphs. Give data.file= for a table of SMILES, or address= to have the clients "
            "score their own."
        )
    return earlier | given


def graph_partitions(
    source: Source, settings: dict[str, Any], stored: dict[str, Any], trained: Schema, data: Any
) -> list[Partition]:
    """The run's own data has its own owners. New graphs have those that they name, or one."""
    if data is None and settings == stored.get("data"):
        splitting = pick(Splitting, stored)
        graph = splitting.graph()
        return list(split(graph, splitting.assign(graph)))
    if isinstance(source, GivenGraph):
        source = parse(GivenGraphs, _defaults("graphs"))
    if not isinstance(source, GraphSet):
        raise InputError("This model scores small graphs. Give data.file= for a table of SMILES.")
    graph = source.graph_of(data, 0, trained) if isinstance(source, GivenGraphs) else source.load(0, trained)
    if names := graph.nodes[GRAPH].owner_names:
        return list(ByColumn(name="column", column=names[0], halo_hops=1).split(graph, None, 0))
    return [alone(graph, "client-0")]
