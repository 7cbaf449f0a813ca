"""`fedgraph predict`: score a graph with a trained model.

With `address=`, this process is a server, and real clients score their own nodes. Otherwise the data is read here,
by default with the settings of the model's run, and simulated clients score it.
"""

import logging
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedgraph.attribution.explainer import check_explainable
from fedgraph.attribution.results import ExplainQuery, Explanation
from fedgraph.config.compose import Job, expand, flatten, read_config
from fedgraph.data.base import Source, sources
from fedgraph.data.clients import GivenClients, is_collection
from fedgraph.data.drift.findings import OnDrift
from fedgraph.data.graphs.base import GraphSet
from fedgraph.data.graphs.importing import partition_of_graphs
from fedgraph.data.graphs.sources import GivenGraphs
from fedgraph.data.pairs import read_pairs
from fedgraph.data.partitions import Partitions
from fedgraph.data.pyg import GivenGraph
from fedgraph.data.tables.io.location import covers
from fedgraph.data.tables.source import TableSource
from fedgraph.errors import InputError
from fedgraph.federation import drift
from fedgraph.federation.client.policy import SimulatedConsent
from fedgraph.federation.config import ClientRunConfig, RoundConfig
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.host import HostConfig, serve_predictions
from fedgraph.federation.simulation import simulate_predictions
from fedgraph.graph.graph import Graph
from fedgraph.graph.partition import Partition, in_name_order
from fedgraph.graph.partitioners.column import ByColumn
from fedgraph.graph.schema import LABEL, SPLIT, Schema, Target
from fedgraph.graph.small import GRAPH, holds_small_graphs
from fedgraph.graph.splitting import Assignment, split
from fedgraph.report.predictions import check_suffix, write_predictions
from fedgraph.report.run_folder import stored_config
from fedgraph.runner.partition import SplitConfig, single_partition
from fedgraph.settings import Count, parse, pick
from fedgraph.training.hardware import Hardware
from fedgraph.training.interfaces import exchanges
from fedgraph.training.prediction import LinkQuery, Predictions
from fedgraph.training.tasks.sampled import evaluated_bounded_history

log = logging.getLogger(__name__)

# The settings that apply only without address=, and only with it.
_SIMULATING = ("data", "out", "embeddings", "pairs", "top", "device", "threads", "cache_mb")
_SERVING = ("clients", "certs", "insecure", "wait", "exchange")

# What new tables inherit from a run's settings. The meaning of their columns is in the model's schema.
_TABLE_SETTINGS = (
    *("nodes", "edges", "repeated_ids", "unknown_nodes"),
    *("header", "separator", "edge_header", "edge_separator", "encoding", "decimal", "dates"),
)
# The same for a new table of small graphs.
_SMALL_GRAPH_SETTINGS = ("smiles", "id", "owner", "header", "separator", "encoding")

Config = dict[str, Any]


def run_prediction(job: Job, data: Any = None) -> None:
    """Score data with the model in `run`, and write the predictions to `out`, or have each client write its own.

    Args:
        job: The settings of `fedgraph predict`.
        data: The PyG graph, or the small graphs, of a Python call. None reads what the settings name.
    """
    if job.config["address"]:
        _, model, config, round_config, on_drift = open_model(job)
        job.refuse(_SIMULATING, "With address=, the clients score their own nodes, so leave out {}.")
        members: Config = {"health": None}
        if isinstance(names := job.config["clients"], list):
            members |= {"clients": len(set(names)), "names": in_name_order(set(map(str, names)))}
        hosting = pick(HostConfig, job.config | members)
        serve_predictions(hosting, config, round_config, model, on_drift)
        return
    out, results = score_here(job, data)
    count = write_predictions(out, results.sorted_parts())
    log.info("Wrote %d predictions to %s.", count, out)


def open_model(job: Job) -> tuple[Path, ModelFile, ClientRunConfig, RoundConfig, OnDrift]:
    """Return the path in the `run` of `job`, its model, and the settings with which that scores."""
    path = Path(str(job.config["run"])).expanduser()
    model = ModelFile.load(path)
    config = _scoring_config(job, model)
    round_config = parse(RoundConfig, job.config["round"] | {"quorum": 1}, "round")
    on_drift: OnDrift = parse(OnDrift, job.config["on_drift"], "on_drift")  # type: ignore[arg-type]
    if holds_small_graphs(model.schema):
        job.refuse(("on_drift",), "Small graphs are not checked for drift, so leave out {}.")
    return path, model, config, round_config, on_drift


def score_here(job: Job, data: Any, explain: ExplainQuery | None = None) -> tuple[Path, "InMemoryResults"]:
    """Have simulated clients score the data, and return the checked path in `out` with their results.

    Args:
        job: The settings of `fedgraph predict`.
        data: The PyG graph, or the small graphs, of a Python call. None reads what the settings name.
        explain: Which predictions to explain too.
    """
    path, model, config, round_config, on_drift = open_model(job)
    job.refuse(_SERVING, "Without address=, no client joins, so leave out {}.")
    hardware = pick(Hardware, job.config)
    out = Path(str(job.config["out"])).expanduser()
    check_suffix(out, "out")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give a file's name in out=.")
    stored = stored_config(path) or {}  # a bare model file has none
    data_settings = _data_settings(job, stored.get("data", {}), model)
    inputs = (*flatten(data_settings).values(), job.config["pairs"])
    if any(covers(value, out) for value in inputs):
        raise InputError(f"out={out} is one of the input tables. Choose another out=.")
    embeddings = parse(bool, job.config["embeddings"], "embeddings")
    query = _link_query(job, config, stored)
    if explain is not None:
        check_explainable(config, model.schema, query, pooled=True)
    partitions = _partitions(data_settings, stored, model, config, data)
    profile = drift.profile_of(model, path)
    drift.check_inputs(partitions, model, profile, on_drift)
    results = InMemoryResults(embeddings, replace(query, together=tuple(partitions)), explain)
    with tempfile.TemporaryDirectory() as state:
        consent = pick(SimulatedConsent, stored).blanking_only()
        simulate_predictions(partitions, config, round_config, hardware, model, results, Path(state), consent)
    if config.task.traits.needs_edge_labels and not any(len(part.rows) for part in results.parts.values()):
        raise InputError("There is no edge to score. Check data.edges, and window= if the run has a task.window.")
    drift.check_predictions(partitions, results.sorted_parts(), model, config, profile, on_drift)
    return out, results


@dataclass
class InMemoryResults:
    """A `ResultSink` that collects the predictions of all simulated clients.

    Attributes:
        embeddings: Whether the predictions include the rows that the last layer reads.
        query: The links to score or list.
        explain: Which predictions to explain, if any.
        parts: Each client's predictions, by its state folder.
        explanations: Each client's explanations, likewise.
    """

    embeddings: bool
    query: LinkQuery
    explain: ExplainQuery | None = None
    parts: dict[Path, Predictions] = field(default_factory=dict)
    explanations: dict[Path, list[Explanation]] = field(default_factory=dict)

    def sorted_parts(self) -> list[Predictions]:
        """The `parts` in the order of their folders, which does not depend on which client finished first."""
        return [self.parts[folder] for folder in sorted(self.parts)]

    def keep_model(self, folder: Path, model: ModelFile) -> None:
        """Keep nothing in `folder`, since the caller has the `model` already."""

    def keep_predictions(self, folder: Path, predictions: Predictions) -> None:
        """Keep the `predictions` of the client whose state is in `folder`."""
        self.parts[folder] = predictions

    def keep_explanations(self, folder: Path, explanations: list[Explanation]) -> None:
        """Keep the `explanations` of the client whose state is in `folder`."""
        self.explanations[folder] = explanations


def _scoring_config(job: Job, model: ModelFile) -> ClientRunConfig:
    """The settings of the model's run, with this command's `eval` (exact by default), window and waits for peers."""
    config: Config = model.plan | {"eval": {"every": 1, **job.config["eval"]}, "hooks": []}
    if config["eval"]["fanout"] == "auto" and not evaluated_bounded_history(model.plan):
        config["eval"]["fanout"] = -1
    if job.config["window"] is not None:
        if config["task"].get("window") is None:
            raise InputError("window= replaces a run's task.window, and this run had none. Leave it out.")
        config["task"] = config["task"] | {"window": job.config["window"]}
    if exchanges.option(config["exchange"]["name"]).services:
        config["exchange"] = config["exchange"] | job.config["exchange"]
    elif job.mentions("exchange"):
        raise InputError("This model was trained with exchange=none, so it calls no peer. Leave out exchange.*.")
    return parse(ClientRunConfig, config)


def _link_query(job: Job, config: ClientRunConfig, stored: Config) -> LinkQuery:
    pairs = parse(str | None, job.config["pairs"], "pairs")  # type: ignore[arg-type]
    top = parse(Count | None, job.config["top"], "top")  # type: ignore[arg-type]
    if pairs and top:
        raise InputError("Give pairs= to score those, or top= to list the likeliest links, not both.")
    if (pairs or top) and not config.task.traits.holds_out_edges:
        raise InputError(f"pairs= and top= are for task=link, and this model is for task={config.task.name}.")
    return LinkQuery(read_pairs(pairs, stored.get("data", {})) if pairs else None, top)


def _data_defaults(option: str) -> Config:
    return next(expand("predict", [f"data={option}"])).config["data"]


def _data_settings(job: Job, earlier: Config, model: ModelFile) -> Config:
    """The `data` to score: what the user gave, completed from `earlier`, which is the `data` of the model's run."""
    if holds_small_graphs(model.schema):
        return _small_graph_settings(job, earlier)
    given = job.config["data"] or {}
    if "data" in job.given:
        # The same published split hides the same held-out links.
        alike = all(given.get(key) == earlier.get(key) for key in ("kind", "name"))
        inherits = alike and earlier.get("split_index") and not earlier["folds"] and given.get("split_index", 0) is None
        return given | {"split_index": earlier["split_index"]} if inherits else given
    if not earlier and not given:
        raise InputError(
            "This run's data is with its clients. Give address= to have them score their own nodes, "
            "or data.nodes= and data.edges= to score tables here."
        )
    if earlier.get("reader") != "tables" and given.keys() <= earlier.keys():
        return earlier | given
    inherited = {key: earlier[key] for key in _TABLE_SETTINGS if key in earlier}
    settings = read_config("data/tables") | {"owner": None, "edges": None} | inherited | given
    if not settings["edges"]:
        raise InputError("This run stores no edge table to go with these nodes. Set data.edges.")
    return settings


def _small_graph_settings(job: Job, earlier: Config) -> Config:
    """The same for a model of small graphs. `data.file` alone names a table of SMILES."""
    given = job.config["data"] or {}
    inherited = {key: earlier[key] for key in _SMALL_GRAPH_SETTINGS if key in earlier}
    if "data" in job.given:
        return given | {key: value for key, value in inherited.items() if key in given and given[key] is None}
    if "file" in given:
        return _data_defaults("smiles") | inherited | given
    if not earlier or given.keys() - earlier.keys():
        raise InputError(
            "This model scores small graphs. Give data.file= for a table of SMILES, or address= to have the clients "
            "score their own."
        )
    return earlier | given


def _partitions(
    settings: Config, stored: Config, model: ModelFile, config: ClientRunConfig, data: Any
) -> list[Partition]:
    """Read the data to score, encoded as in training, and divide it among simulated clients.

    Args:
        settings: The `data` to score.
        stored: All settings of the model's run, or nothing for a bare model file.
        model: The model.
        config: The settings with which it scores.
        data: The graph or graphs of a Python call, or None.
    """
    source = sources.parse(settings)
    if isinstance(source, Partitions):
        return source.open()
    if holds_small_graphs(model.schema):
        if data is not None or settings != stored.get("data"):
            return _new_small_graphs(source, model.schema, data)
        splitting = pick(SplitConfig, stored)  # the run's own data keeps its owners
        graph = splitting.graph()
        return list(split(graph, splitting.assign(graph)))
    seed = config.held_out_seed
    if is_collection(data):
        given = settings if isinstance(source, GivenGraph) else {}
        clients = parse(GivenClients, _data_defaults("object") | given)
        graph = clients.graph_of(data, seed, model.schema)
        return list(split(graph, clients.assign(graph)))
    if isinstance(source, TableSource):
        from fedgraph.data.tables.build.graph import encode_tables

        graph = encode_tables(source, model.schema.encoding, seed)
    elif isinstance(source, GivenGraph) and data is not None:
        graph = source.graph_of(data, seed, model.schema)
    else:
        graph = source.load(seed)
    target = model.schema.target
    if graph.target is None and target and target.level != "edge" and target.node_type in graph.nodes:
        _leave_unlabelled(graph, target)
    if (model.own or not config.exchange.exact) and (assignment := _owners_as_trained(graph, stored, model, seed)):
        return list(split(graph, assignment))
    # With cut edges, one owner gets the answers that any number would.
    return single_partition(graph, "client-0")


def _new_small_graphs(source: Source, trained: Schema, data: Any) -> list[Partition]:
    """The partitions of small graphs that are not the run's own. They have the owners that they name, or one."""
    if isinstance(source, GivenGraph):
        source = parse(GivenGraphs, _data_defaults("graphs"))
    if not isinstance(source, GraphSet):
        raise InputError("This model scores small graphs. Give data.file= for a table of SMILES.")
    graph = source.graph_of(data, 0, trained) if isinstance(source, GivenGraphs) else source.load(0, trained)
    if names := graph.nodes[GRAPH].owner_names:
        return list(ByColumn(name="column", column=names[0], halo_hops=1).split(graph, None, 0))
    return [partition_of_graphs(graph, "client-0")]


def _leave_unlabelled(graph: Graph, target: Target) -> None:
    """Give a graph without labels the model's target, with every label missing and no node in any split."""
    graph.target = target
    nodes = graph.nodes[target.node_type]
    blank = np.full(len(nodes), -1) if target.kind == "class" else np.full((len(nodes), len(target.names)), np.nan)
    nodes.columns |= {LABEL: blank, SPLIT: np.zeros(len(nodes), np.uint8)}


def _owners_as_trained(graph: Graph, stored: Config, model: ModelFile, seed: int) -> Assignment | None:
    """The owners for a model whose answers depend on them: one that never saw a cut edge, or is personalised.

    Returns:
        None if neither the run nor the data tells who owns a node.
    """
    from_tables = stored.get("data", {}).get("reader") == "tables"
    splitting = pick(SplitConfig, stored) if "partition" in stored else None
    if splitting and not (from_tables and isinstance(splitting.partition, ByColumn)):
        return splitting.assign(graph)
    if names := next(iter(graph.nodes.values())).owner_names:
        return ByColumn(name="column", column=names[0], halo_hops=1).assign(graph, None, seed)
    if len(model.clients) > 1 and model.own:
        raise InputError("Each client of this run has a model of its own, and this data does not say who owns a node.")
    if len(model.clients) > 1:
        log.warning("The model was trained with exchange=none. This data names no owners, so all its edges are used.")
    return None
