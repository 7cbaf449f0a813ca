"""The settings of each arm of a comparison, from those of the federated one."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fedgraph.config.compose import Job, flatten, new_run_folder
from fedgraph.config.help import CONF
from fedgraph.data.partitions import Partitions
from fedgraph.errors import FedgraphError, InputError, error_for
from fedgraph.federation.comparison import CENTRALISED, FEDERATED, LOCAL, NO_GRAPH, NONE, TITLES, Arm
from fedgraph.federation.config import RunConfig
from fedgraph.federation.server.app import Server
from fedgraph.federation.server.host import HostConfig, gathered
from fedgraph.files import write_file, writing
from fedgraph.graph.splitting import Assignment, split
from fedgraph.report.comparison import FILES, Comparison
from fedgraph.report.run_folder import CHECKPOINT
from fedgraph.report.spread import over_seeds, with_spread
from fedgraph.runner.partition import Splitting
from fedgraph.runner.run import Output, Run
from fedgraph.runner.series import INCIDENTAL, Seeds, Summary, claimed, listed_seeds, run_once
from fedgraph.runner.simulate import train
from fedgraph.settings import Natural, Settings, parse, pick
from fedgraph.task_traits import traits_of
from fedgraph.training.interfaces import exchanges

Config = dict[str, Any]


def _option(group: str, name: str) -> Config:
    return {group: yaml.safe_load((CONF / group / f"{name}.yaml").read_text())}


def _unguarded() -> Config:
    """For an arm in which nothing is shared."""
    run, policy = (yaml.safe_load((CONF / "shared" / f"{name}.yaml").read_text()) for name in ("run", "policy"))
    return {key: run[key] for key in ("privacy", "compression")} | policy | {"allow": None, "policy_of": None}


def has_cut_edges(config: Config) -> bool:
    return not traits_of(config["task"]["name"]).on_small_graphs


def arms(job: Job, config: Config, pooled: bool) -> dict[str, Config]:
    """The federated arm is first, since it is the likeliest to be refused. `pooled` says if there is pooled data."""
    exact = _option("exchange", "features") if has_cut_edges(config) else {}
    if not exchanges.option(config["exchange"]["name"]).services and exact:
        if "exchange" in job.given:
            raise InputError("exchange=none is an arm of every comparison. Give the exchange to compare it with.")
        config = config | exact
    apart = config | _option("exchange", "none") | {"compression": config["compression"] | {"features": "none"}}
    found = {FEDERATED: config, NONE: apart, LOCAL: apart | _unguarded() | _option("strategy", "alone")}
    averaging = _option("strategy", "fedavg")
    if pooled:
        found[CENTRALISED] = config | _unguarded() | exact | averaging | _option("partition", "random")
    else:
        mlp = _option("model", "mlp")["model"]
        model = {key: config["model"].get(key, value) for key, value in mlp.items()} | {"name": mlp["name"]}
        found[NO_GRAPH] = apart | averaging | {"model": model, "init": None}
    return found


def scoring(pooled: Config, config: Config, folder: str) -> Config:
    """A run that only evaluates the pooled model at the clients. Splitting a graph does not change the answer."""
    return pooled | {"partition": config["partition"], "rounds": 0, "patience": None, "init": folder}


log = logging.getLogger(__name__)

FORMAT = 1
SETTINGS = "compare.yaml"
_SERVING = ("address", "certs", "insecure", "wait")
_SIMULATING = (
    *("data", "partition", "partition_seed", "split_seed", "split_file"),
    *("allow", "policy", "policy_of", "device", "threads", "cache_mb", "precision"),
)


class _Comparing(Settings):
    seed: Natural
    seeds: Seeds


@contextmanager
def _naming(arm: str) -> Iterator[None]:
    """The other arms have settings that the user did not give."""
    try:
        yield
    except FedgraphError as error:
        if arm == FEDERATED:
            raise
        raise error_for(error.status, f"In the arm {arm} ({TITLES[arm].lower()}): {error}") from None


class _Series:
    """The runs of a comparison, in `out/<arm>/seed-<n>`."""

    def __init__(self, job: Job, config: Config, out: Path) -> None:
        self.job, self.config, self.out = job, config, out
        settings, self._output = pick(_Comparing, job.config), pick(Output, job.config)
        self.seeds = listed_seeds(settings.seeds, settings.seed, job)
        self.summaries: dict[str, dict[int, Summary]] = {name: {} for name in TITLES}
        self._settings = {"format": FORMAT} | {key: config[key] for key in config if key not in (*INCIDENTAL, "seed")}
        self.fingerprint = hashlib.sha256(repr(self._settings).encode()).hexdigest()[:16]
        self._claimed = False
        if any(out.glob(f"*/seed-*/{CHECKPOINT}")):
            self._check_earlier()

    def _check_earlier(self) -> None:
        out, output = self.out, self._output
        if not (out / SETTINGS).is_file() or not (output.resume or output.overwrite):
            raise InputError(
                f"{out} already holds runs. Choose another out=, continue a comparison with resume=true, "
                "or replace it with overwrite=true."
            )
        if output.resume:
            try:
                old, new = flatten(yaml.safe_load((out / SETTINGS).read_bytes())), flatten(self._settings)
            except (yaml.YAMLError, AttributeError):
                raise InputError(f"{out / SETTINGS} is damaged. Start again with overwrite=true.") from None
            if key := next((key for key in old | new if old.get(key) != new.get(key)), None):
                raise InputError(
                    f"The comparison in {out} has {key}={old.get(key)}, not {new.get(key)}. "
                    "To resume it, repeat its command with resume=true."
                )

    def _claim(self) -> None:
        """Put off until a run starts, so that a mistake in the data costs no earlier comparison."""
        with writing(self.out):
            if not self._output.resume and (self.out / SETTINGS).is_file():
                for name in FILES:
                    (self.out / name).unlink(missing_ok=True)
                for folder in [folder for name in TITLES for folder in self.out.glob(f"{name}/seed-*")]:
                    shutil.rmtree(folder)
        write_file(self.out / SETTINGS, yaml.safe_dump(self._settings, sort_keys=False, allow_unicode=True))
        self._claimed = True

    def arms(self, seed: int, pooled: bool) -> dict[str, Config]:
        found = arms(self.job, self.config | {"seed": seed}, pooled)
        for name, config in found.items():
            with _naming(name):
                pick(RunConfig, config)
        return found

    def run(self, name: str, config: Config, train: Callable[[Run], object]) -> Summary:
        seed = config["seed"]
        if not self._claimed:
            self._claim()
        if name == NONE and not has_cut_edges(config):
            summary = self.summaries[FEDERATED][seed]
        else:
            with _naming(name):
                summary = run_once(deepcopy(config), self.out / name / f"seed-{seed}", train)
        score = with_spread(summary["test"].get(summary["metric"]), None)
        log.info(
            "Seed %d, %s: test %s %s in %.1f s.",
            seed,
            TITLES[name].lower(),
            summary["metric"],
            score,
            summary["seconds"],
        )
        self.summaries[name][seed] = summary
        return summary

    def comparison(self) -> Comparison:
        return Comparison({name: over_seeds(runs) for name, runs in self.summaries.items() if runs})


def _simulate(series: _Series, data: Any) -> None:
    for seed in series.seeds:
        splitting = pick(Splitting, series.config | {"seed": seed})
        imported = isinstance(splitting.data, Partitions) and bool(splitting.data.open()[0].pending)
        found = series.arms(seed, pooled=not imported)
        graph = None if imported else splitting.graph(data)
        partitions = splitting.partitions(series.job, graph)
        at_clients = partial(train, partitions=partitions)
        for name, config in found.items():
            if name != CENTRALISED:
                series.run(name, config, at_clients)
                continue
            assert graph is not None
            owners = {node_type: np.zeros(len(nodes), np.int32) for node_type, nodes in graph.nodes.items()}
            pooled = series.run(
                name, config, partial(train, partitions=list(split(graph, Assignment(("pooled",), owners))))
            )
            by_client = deepcopy(scoring(config, series.config, pooled["out"]))
            pooled["clients"] = run_once(by_client, Path(pooled["out"], "by-client"), at_clients)["clients"]
            pooled["bytes"] = dict.fromkeys(pooled["bytes"], 0)


def _serve(series: _Series) -> None:
    hosting = pick(HostConfig, series.job.config | {"health": None})
    by_seed = [series.arms(seed, pooled=False) for seed in series.seeds]
    with gathered(hosting, pick(RunConfig, by_seed[0][FEDERATED]).round) as (introduction, client_manager):

        def at_clients(arm: Arm, opened: Run) -> None:
            Server(opened.settings, introduction, opened.folder, opened.start, delivering=True, arm=arm).run(
                client_manager
            )

        for seed, found in zip(series.seeds, by_seed, strict=True):
            for name, config in found.items():
                arm = parse(Arm, {"comparison": series.fingerprint, "name": name, "seed": seed, "seeds": series.seeds})
                series.run(name, config, partial(at_clients, arm))


def run_comparison(job: Job, data: Any = None) -> dict[str, Any]:
    """`data` is the PyG graph of a Python call."""
    deployed = job.config["address"] is not None
    if unused := next(filter(job.mentions, _SIMULATING if deployed else _SERVING[1:]), None):
        where = "With address=, the clients hold the data" if deployed else "Without address=, no client joins"
        raise InputError(f"{where}, so leave out {unused}.")
    left_out = ("seeds", *_SERVING, *(_SIMULATING if deployed else ()))
    config = {key: value for key, value in job.config.items() if key not in left_out}
    out = Path(str(job.config["out"])).expanduser() if job.config["out"] else new_run_folder()
    with claimed(out):
        series = _Series(job, config, out)
        _serve(series) if deployed else _simulate(series, data)
        comparison = series.comparison()
        comparison.write(out)
    log.info("\n%s\nThe chart and the tables are in %s.", comparison.markdown(), out / FILES[-1])
    return comparison.arms
