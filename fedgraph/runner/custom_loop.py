"""Clients that run a training loop of their own. There are no rounds, and a server only relays their calls.

The sampler as Python calls, for a user's own training loop. Each takes the settings of one command that apply.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache
from typing import Any

from fedgraph.config import compose
from fedgraph.config.compose import as_overrides
from fedgraph.errors import InputError, RunError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.exchange.rpc.client import Counters, RpcClient
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.exchange.tensor_store import TensorStore
from fedgraph.federation.client.app import Client
from fedgraph.federation.client.connection import Connection, ConnectionConfig
from fedgraph.federation.client.policy import Consent
from fedgraph.federation.server.admission import Admission
from fedgraph.federation.server.host import HostConfig, gather, hosted
from fedgraph.graph import schema
from fedgraph.graph.partition import Partition
from fedgraph.graph.views import WHOLE, View
from fedgraph.runner.client import open_folders
from fedgraph.runner.partition import Splitting
from fedgraph.sampling.loader import Sampler
from fedgraph.settings import Natural, Seconds, parse, pick
from fedgraph.training.hardware import Hardware
from fedgraph.training.interfaces import CallingExchange
from fedgraph.training.modes.features import FeatureExchange
from fedgraph.transport.channel import CallError, Channel, Dispatcher, Fault, LocalChannel, LocalDispatcher
from fedgraph.transport.frames import End
from fedgraph.transport.wire import WireError
from fedgraph.workers import Workers

# The server's one call to each client. The reply says that its loop is over.
_BEGIN = b"own loop 1"


def _sampler(owner: RpcServer, channel: Channel, exchange: CallingExchange, cache_mb: float, seed: int) -> Sampler:
    def peers(view: View) -> RpcClient:
        return RpcClient(
            channel, owner.gate, owner.viewed(WHOLE).clients, exchange, Counters(), threading.Event(), view
        )

    @cache
    def dist_graph(view: View) -> DistGraph:
        return DistGraph(owner.viewed(view), peers(view), (schema.FEATURES, schema.TIME), int(cache_mb * 2**20))

    return Sampler(dist_graph, cache(lambda: TensorStore(owner, peers(WHOLE))), seed)


def _require_whole(partition: Partition) -> None:
    if partition.pending:
        raise InputError(
            "A loop of your own needs the folders of `fedgraph partition`. Imported tables resolve their cut edges "
            "only in a run."
        )


def local_samplers(
    partitions: Sequence[Partition], exchange: CallingExchange, cache_mb: float, seed: int
) -> list[Sampler]:
    """A call is answered on the caller's thread, so nothing needs closing."""
    dispatchers: dict[str, Dispatcher] = {}
    samplers = []
    for partition in partitions:
        _require_whole(partition)
        owner = RpcServer(partition, Gate(partition, [exchange.name]))
        dispatchers[partition.name] = LocalDispatcher(partition.name, owner.answer)
        samplers.append(_sampler(owner, LocalChannel(partition.name, dispatchers), exchange, cache_mb, seed))
    return samplers


@contextmanager
def joined_sampler(
    client: Client, connection: Connection, exchange: CallingExchange, cache_mb: float, seed: int, timeout: float
) -> Iterator[Sampler]:
    """Enters when all clients have joined. Leaving waits up to `timeout` seconds for theirs, and serves them."""
    _require_whole(client.partition)
    gate = client.gate
    if exchange.name not in gate.allowed:
        raise InputError("A loop of your own asks for neighbours and rows, and serves them. Give allow=features.")
    if gate.policy.demands or not gate.policy.confirm_ids:
        raise InputError("A loop of your own cannot keep to policy.require or policy.confirm_ids=false. Drop them.")
    client.enforcer.begin_custom_run(exchange)
    begun: Future[None] = Future()
    over: Future[bool] = Future()

    def handle(payload: bytes) -> bytes:
        if payload != _BEGIN or begun.done():
            raise WireError("it runs a loop of its own, once, for which the server must be fedgraph.relay()")
        begun.set_result(None)
        if not over.result():  # set when the caller's block ends; the server's wait has the deadline
            raise CallError(Fault.FAILED, "its loop raised an error")
        return b""

    dispatcher, worker = Dispatcher(client.name, client.owner.answer, handle), Workers(1, f"{client.name} connection")
    serving, well = worker.submit(connection.serve, client, dispatcher), False
    try:
        wait([begun, serving], 2 * connection.config.wait, return_when="FIRST_COMPLETED")
        if not begun.done():
            if serving.done():
                serving.result()
            raise RunError(f"The other clients did not join within wait={connection.config.wait:g} s.")
        yield _sampler(client.owner, connection.channel, exchange, cache_mb, seed)
        well = True
    finally:
        over.set_result(well)
        wait([serving], timeout if well else 5)
        worker.close()
    if not serving.done():
        raise RunError(f"The other clients' loops did not end within {timeout:g} s of this one.")
    serving.result()


def serve_relay(hosting: HostConfig, timeout: float) -> None:
    """Relay the clients' calls until all their loops are over, or `timeout` seconds have passed."""
    admission = Admission(hosting.clients, None)
    with hosted(hosting, admission) as relay:
        names = gather(relay, admission, hosting.wait, lambda missing, present: False).clients
        loops = {relay.call(name, _BEGIN): name for name in names}
        done, running = wait(loops, timeout, return_when="FIRST_EXCEPTION")
        for loop, name in loops.items():
            if loop in done and loop.exception():
                raise RunError(f"{name} did not finish: {loop.exception()}.")
        if running:
            late = ", ".join(name for loop, name in loops.items() if loop in running)
            raise RunError(f"{late} did not finish within timeout={timeout:g} s. Raise it.")
        relay.dismiss(End(status=0, message="All loops have finished."), 0, 0)


_DAY = 86400


def _job(command: str, overrides: list[str], *known: str) -> compose.Job:
    (job,) = compose.expand(command, overrides)
    if strays := sorted(key for key in job.given if key not in known and key.partition(".")[0] not in known):
        raise InputError(f"{strays[0]} has no part in a loop of your own. The settings are {', '.join(known)}.")
    job.require_complete()
    return job


def _exchange(*overrides: str) -> FeatureExchange:
    return parse(FeatureExchange, _job("server", ["exchange=features", *overrides], "exchange").config["exchange"])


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
    known = *ConnectionConfig.__dataclass_fields__, *Consent.__dataclass_fields__, "folder", "out", "cache_mb"
    job = _job("client", [text for text in given if text not in calling], *known)
    joining, hardware, terms = pick(ConnectionConfig, job.config), pick(Hardware, job.config), pick(Consent, job.config)
    seed, timeout = parse(Natural, seed, "seed"), parse(Seconds, timeout, "timeout")
    partition, state = open_folders(job)
    connection = Connection(partition, joining)
    client = Client(
        partition, terms, hardware, state, connection.channel, connection.counters, restartable=True, verbose=True
    )
    with joined_sampler(client, connection, _exchange(*calling), hardware.cache_mb, seed, timeout) as sampler:
        yield sampler


def relay(*overrides: str, timeout: float = _DAY, **settings: Any) -> None:
    """Stand where `fedgraph server` does, for clients that `join`. Returns when all their blocks have ended."""
    job = _job("server", [*overrides, *as_overrides(settings)], *HostConfig.__dataclass_fields__)
    serve_relay(pick(HostConfig, job.config), parse(Seconds, timeout, "timeout"))
