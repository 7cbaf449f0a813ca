"""The small graphs that `fedgraph predict` scores."""

import logging
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fedgraph.config.compose import Job, expand, flatten
from fedgraph.config.help import CONF
from fedgraph.data.base import Source, sources
from fedgraph.data.graphs.base import GraphSet
from fedgraph.data.graphs.importing import alone
from fedgraph.data.graphs.sources import GivenGraphs
from fedgraph.data.pairs import read_pairs
from fedgraph.data.partitions import Partitions
from fedgraph.data.pyg import GivenGraph
from fedgraph.data.tables.source import TableSource
from fedgraph.errors import InputError
from fedgraph.federation.client.policy import SimulatedConsent
from fedgraph.federation.config import ClientRunConfig, RoundConfig
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.host import HostConfig, serve_predictions
from fedgraph.federation.simulation import simulate_predictions
from fedgraph.graph.graph import Graph
from fedgraph.graph.partition import Partition
from fedgraph.graph.partitioners.column import ByColumn
from fedgraph.graph.schema import LABEL, SPLIT, Schema, Target
from fedgraph.graph.small import GRAPH, holds_small_graphs
from fedgraph.graph.splitting import Assignment, split
from fedgraph.report.predictions import check_suffix, write_predictions
from fedgraph.report.run_folder import stored_config
from fedgraph.runner.partition import Splitting
from fedgraph.settings import Count, parse, pick
from fedgraph.training.hardware import Hardware
from fedgraph.training.interfaces import exchanges
from fedgraph.training.prediction import LinkQuery, Predictions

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


log = logging.getLogger(__name__)

_HERE = ("data", "out", "embeddings", "pairs", "top", "device", "threads", "cache_mb")
_SERVING = ("certs", "insecure", "wait", "exchange")

# What new tables inherit from a run's settings. The meaning of their columns is in the model's schema.
_FILE_SETTINGS = (
    "nodes",
    "edges",
    "repeated_ids",
    "unknown_nodes",
    "header",
    "separator",
    "edge_header",
    "edge_separator",
    "encoding",
    "decimal",
    "dates",
)


@dataclass
class _Collected:
    embeddings: bool
    query: LinkQuery
    parts: dict[Path, Predictions] = field(default_factory=dict)

    def keep_model(self, folder: Path, model: ModelFile) -> None:
        """The caller has it already."""

    def keep_predictions(self, folder: Path, predictions: Predictions) -> None:
        self.parts[folder] = predictions


def _plan(job: Job, model: ModelFile) -> ClientRunConfig:
    """The model's own, but exact, and with this command's patience for peers."""
    plan: dict[str, Any] = model.plan | {"eval": {"every": 1, **job.config["eval"]}, "hooks": []}
    if job.config["window"] is not None:
        if plan["task"].get("window") is None:
            raise InputError("window= replaces a run's task.window, and this run had none. Leave it out.")
        plan["task"] = plan["task"] | {"window": job.config["window"]}
    if exchanges.option(plan["exchange"]["name"]).services:
        plan["exchange"] = plan["exchange"] | job.config["exchange"]
    elif job.mentions("exchange"):
        raise InputError("This model was trained with exchange=none, so it calls no peer. Leave out exchange.*.")
    return parse(ClientRunConfig, plan)


def _data_settings(job: Job, stored: dict[str, Any], model: ModelFile) -> dict[str, Any]:
    given, earlier = job.config["data"] or {}, stored.get("data", {})
    if holds_small_graphs(model.schema):
        return graph_settings(job, earlier)
    if "data" in job.given:
        return given
    if not earlier and not given:
        raise InputError(
            "This run's data is with its clients. Give address= to have them score their own nodes, "
            "or data.nodes= and data.edges= to score tables here."
        )
    if earlier.get("reader") != "tables" and given.keys() <= earlier.keys():
        return earlier | given
    blank: dict[str, Any] = yaml.safe_load((CONF / "data" / "tables.yaml").read_text()) | {"owner": None, "edges": None}
    inherited = {key: earlier[key] for key in _FILE_SETTINGS if key in earlier}
    if not (settings := blank | inherited | given)["edges"]:
        raise InputError("This run stores no edge table to go with these nodes. Set data.edges.")
    return settings


def _as_trained(graph: Graph, stored: dict[str, Any], model: ModelFile, seed: int) -> Assignment | None:
    """The owners for a model whose answers depend on them: one that never saw a cut edge, or is personalised."""
    reader, nodes = stored.get("data", {}).get("reader"), next(iter(graph.nodes.values()))
    splitting = pick(Splitting, stored) if "partition" in stored else None
    if splitting and not (reader == "tables" and isinstance(splitting.partition, ByColumn)):
        return splitting.assign(graph)
    if nodes.owner_names:
        return ByColumn(name="column", column=nodes.owner_names[0], halo_hops=1).assign(graph, None, seed)
    if len(model.clients) > 1 and model.own:
        raise InputError("Each client of this run has a model of its own, and this data does not say who owns a node.")
    if len(model.clients) > 1:
        log.warning("The model was trained with exchange=none. This data names no owners, so all its edges are used.")
    return None


def _leave_unlabelled(graph: Graph, target: Target) -> None:
    graph.target, nodes = target, graph.nodes[target.node_type]
    blank = np.full(len(nodes), -1) if target.kind == "class" else np.full((len(nodes), len(target.names)), np.nan)
    nodes.columns |= {LABEL: blank, SPLIT: np.zeros(len(nodes), np.uint8)}


def _partitions(
    job: Job, stored: dict[str, Any], model: ModelFile, plan: ClientRunConfig, data: Any
) -> list[Partition]:
    source = sources.parse(settings := _data_settings(job, stored, model))
    if isinstance(source, Partitions):
        return source.open()
    if holds_small_graphs(model.schema):
        return graph_partitions(source, settings, stored, model.schema, data)
    if isinstance(source, TableSource):
        from fedgraph.data.tables.build.graph import encode_tables

        graph = encode_tables(source, model.schema.encoding, plan.held_out_seed)
    elif isinstance(source, GivenGraph):
        graph = (
            source.graph_of(data, plan.held_out_seed, model.schema)
            if data is not None
            else source.load(plan.held_out_seed)
        )
    else:
        graph = source.load(plan.held_out_seed)
    if (
        graph.target is None
        and (target := model.schema.target)
        and target.level != "edge"
        and target.node_type in graph.nodes
    ):
        _leave_unlabelled(graph, target)
    if (model.own or not plan.exchange.exact) and (assignment := _as_trained(graph, stored, model, plan.held_out_seed)):
        return list(split(graph, assignment))
    # With cut edges, one owner gets the answers that any number would.
    owners = {name: np.zeros(len(nodes), np.int32) for name, nodes in graph.nodes.items()}
    return list(split(graph, Assignment(("client-0",), owners)))


def _query(job: Job, plan: ClientRunConfig, stored: dict[str, Any]) -> LinkQuery:
    pairs, top = parse(str | None, job.config["pairs"], "pairs"), parse(Count | None, job.config["top"], "top")  # type: ignore[arg-type]
    if pairs and top:
        raise InputError("Give pairs= to score those, or top= to list the likeliest links, not both.")
    if (pairs or top) and not plan.task.traits.holds_out_edges:
        raise InputError(f"pairs= and top= are for task=link, and this model is for task={plan.task.name}.")
    return LinkQuery(read_pairs(pairs, stored.get("data", {})) if pairs else None, top)


def run_prediction(job: Job, data: Any = None) -> None:
    config, path = job.config, Path(str(job.config["run"])).expanduser()
    model = ModelFile.load(path)
    plan, rules = _plan(job, model), parse(RoundConfig, config["round"] | {"quorum": 1}, "round")
    if unused := [key for key in (_HERE if config["address"] else _SERVING) if job.mentions(key)]:
        where = (
            "With address=, the clients score their own nodes"
            if config["address"]
            else "Without address=, no client joins"
        )
        raise InputError(f"{where}, so leave out {unused[0]}.")
    if config["address"]:
        serve_predictions(pick(HostConfig, config | {"clients": None, "health": None}), plan, rules, model)
        return
    out, hardware = Path(str(config["out"])).expanduser(), pick(Hardware, config)
    check_suffix(out, "out")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give a file's name in out=.")
    stored = (stored_config(path) if path.is_dir() else None) or {}
    inputs = (*flatten(_data_settings(job, stored, model)).values(), config["pairs"])
    if out.resolve() in {Path(str(value)).resolve() for value in inputs}:
        raise InputError(f"out={out} is one of the input tables. Choose another out=.")
    embed, query = parse(bool, config["embeddings"], "embeddings"), _query(job, plan, stored)
    partitions = _partitions(job, stored, model, plan, data)
    results = _Collected(embed, replace(query, together=tuple(partitions)))
    with tempfile.TemporaryDirectory() as state:
        terms = pick(SimulatedConsent, stored).blanking_only()
        simulate_predictions(partitions, plan, rules, hardware, model, results, Path(state), terms)
    count = write_predictions(out, [results.parts[folder] for folder in sorted(results.parts)])
    log.info("Wrote %d predictions to %s.", count, out)
