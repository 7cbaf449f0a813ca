"""The settings of each arm of a comparison, from those of the federated one."""

from typing import Any

import yaml

from fedgraph.cli.conf import CONF
from fedgraph.cli.jobs import Job
from fedgraph.errors import InputError
from fedgraph.federation.arms import CENTRALISED, FEDERATED, LOCAL, NO_GRAPH, NONE

Config = dict[str, Any]


def _option(group: str, name: str) -> Config:
    return {group: yaml.safe_load((CONF / group / f"{name}.yaml").read_text())}


def _unguarded() -> Config:
    """For an arm in which nothing is shared."""
    run, policy = (yaml.safe_load((CONF / "shared" / f"{name}.yaml").read_text()) for name in ("run", "policy"))
    return {key: run[key] for key in ("privacy", "compression")} | policy | {"allow": None, "policy_of": None}


def has_cut_edges(config: Config) -> bool:
    return bool(config["task"]["name"] != "graph")


def arms(job: Job, config: Config, pooled: bool) -> dict[str, Config]:
    """The federated arm is first, since it is the likeliest to be refused. `pooled` says if there is pooled data."""
    exact = _option("exchange", "features") if has_cut_edges(config) else {}
    if config["exchange"]["name"] == "none" and exact:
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
