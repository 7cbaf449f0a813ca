"""The sampler as Python calls, for a user's own training loop. Each takes the settings of one command that apply."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedgraph.cli import jobs
from fedgraph.cli.api import as_overrides
from fedgraph.cli.commands.client import open_folders
from fedgraph.cli.splitting import Splitting
from fedgraph.errors import InputError
from fedgraph.exchange import FEATURES, FeatureExchange
from fedgraph.federation.client import Client
from fedgraph.federation.joining import Joining
from fedgraph.federation.own_loop import joined_sampler, local_samplers, serve_relay
from fedgraph.federation.serving import Hosting
from fedgraph.federation.terms import Terms
from fedgraph.sampling.loader import Sampler
from fedgraph.settings import Natural, Seconds, parse, pick
from fedgraph.training.hardware import Hardware

_DAY = 86400


def _job(command: str, overrides: list[str], *known: str) -> jobs.Job:
    (job,) = jobs.expand(command, overrides)
    if strays := sorted(key for key in job.given if key not in known and key.partition(".")[0] not in known):
        raise InputError(f"{strays[0]} has no part in a loop of your own. The settings are {', '.join(known)}.")
    job.require_complete()
    return job


def _exchange(*overrides: str) -> FeatureExchange:
    return parse(FeatureExchange, _job("server", [f"exchange={FEATURES}", *overrides], "exchange").config["exchange"])


def samplers(data: Any = None, *overrides: str, **settings: Any) -> list[Sampler]:
    """Split a graph as `fedgraph simulate` does, and return each client's sampler. They call each other in process.

    `data` is a PyG graph, or the name of an option of the `data` group.
    """
    named = [] if data is None else [f"data={data if isinstance(data, str) else 'object'}"]
    known = *Splitting.__dataclass_fields__, "cache_mb", "plugins"
    job = _job("simulate", [*named, *overrides, *as_overrides(settings)], *known)
    splitting = pick(Splitting, job.config)
    partitions = splitting.partitions(job, None if data is None or isinstance(data, str) else splitting.graph(data))
    return local_samplers(partitions, _exchange(), pick(Hardware, job.config).cache_mb, splitting.seed)


@contextmanager
def join(*overrides: str, seed: int = 0, timeout: float = _DAY, **settings: Any) -> Iterator[Sampler]:
    """Join a `relay` as `fedgraph client` joins a server, and give this client's sampler.

    The block begins when all clients have joined. At its end this one serves the others for up to `timeout` seconds.
    """
    given = [*overrides, *as_overrides(settings)]
    calling = [text for text in given if text.startswith("exchange.timeout=")]
    known = *Joining.__dataclass_fields__, *Terms.__dataclass_fields__, "folder", "out", "cache_mb"
    job = _job("client", [text for text in given if text not in calling], *known)
    joining, hardware, terms = pick(Joining, job.config), pick(Hardware, job.config), pick(Terms, job.config)
    seed, timeout = parse(Natural, seed, "seed"), parse(Seconds, timeout, "timeout")
    partition, state = open_folders(job)
    client = Client(partition, terms, hardware, state, durable=True)
    with joined_sampler(client, joining, _exchange(*calling), hardware.cache_mb, seed, timeout) as sampler:
        yield sampler


def relay(*overrides: str, timeout: float = _DAY, **settings: Any) -> None:
    """Stand where `fedgraph server` does, for clients that `join`. Returns when all their blocks have ended."""
    job = _job("server", [*overrides, *as_overrides(settings)], *Hosting.__dataclass_fields__)
    serve_relay(pick(Hosting, job.config), parse(Seconds, timeout, "timeout"))
