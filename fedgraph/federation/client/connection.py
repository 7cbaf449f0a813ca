"""A client as a process: it dials the server, and serves it and its peers until the run ends."""

import logging
from contextlib import ExitStack
from pathlib import Path

from fedgraph.errors import InputError, RunError, error_for
from fedgraph.exchange.rpc.client import Counters
from fedgraph.federation.client.app import Client
from fedgraph.federation.messages import Introduction
from fedgraph.graph.partition import Partition
from fedgraph.settings import Seconds, Settings
from fedgraph.transport import direct
from fedgraph.transport.channel import Channel, Dispatcher, Party
from fedgraph.transport.credentials import credentials_for
from fedgraph.transport.diagnosis import diagnose
from fedgraph.transport.health import health_port
from fedgraph.transport.sealing import Keyring, SealedChannel, SealedDispatcher
from fedgraph.transport.sockets import Proxy, split_address
from fedgraph.transport.uplink import Route, Uplink

log = logging.getLogger(__name__)


class DialConfig(Settings):
    address: str
    certs: str | None
    insecure: bool
    proxy: str | None
    wait: Seconds

    def route(self, name: str) -> Route:
        credentials = credentials_for(self.certs, self.insecure, name)
        return Route(self.address, credentials, Proxy.to(self.address, self.proxy))


class ConnectionConfig(DialConfig):
    listen: str | None
    advertise: str | None
    direct: bool
    health: str | None

    def __post_init__(self) -> None:
        if self.advertise and not self.listen:
            raise InputError("advertise needs listen=HOST:PORT too.")
        if self.listen and split_address(self.advertise or self.listen, "listen")[0] in ("0.0.0.0", "::"):
            raise InputError(f"Peers cannot dial {self.advertise or self.listen}. Give advertise=HOST:PORT too.")


def _keyring(name: str, route: Route) -> Keyring:
    return Keyring(name, route.credentials, split_address(route.address)[0])


class Connection:
    """A client's link to the server, and through it to its peers. Nothing is dialled before `serve`.

    Args:
        partition: The client's partition, with which it introduces itself.
        config: Where and how to connect.

    Attributes:
        channel: Carries the client's calls to its peers, encrypted from end to end.
        counters: The client's counters, to which the channel adds its direct calls.
    """

    def __init__(self, partition: Partition, config: ConnectionConfig) -> None:
        name = partition.name
        self.config = config
        self.counters = Counters()
        self._route = route = config.route(name)
        self._keyring = _keyring(name, route)
        self._uplink = Uplink(route, Party(name), Introduction.of(partition).plain(), self._keyring.card)
        channel: Channel = self._uplink
        if config.direct:
            channel = direct.DirectChannel(name, self._uplink, route.credentials, config.proxy, self.counters.add)
        self.channel = SealedChannel(channel, self._keyring, self._uplink.card_of)

    def serve(self, client: Client, dispatcher: Dispatcher, stay: bool = False) -> None:
        """Answer the server and the peers until the run ends, then close `client` and `dispatcher`.

        Args:
            client: The client that was made with this connection's channel.
            dispatcher: Where incoming calls go.
            stay: Whether to drop a run that ends and wait for the next, until the server turns this client away.

        Raises:
            FedgraphError: The server refused this client or stopped the run, or the predictions could not be made.
        """
        config = self.config
        sealed = SealedDispatcher(dispatcher, self._keyring, self._uplink.card_of)
        with ExitStack() as stack:
            stack.callback(client.enforcer.ledger.save)
            stack.callback(dispatcher.close)
            stack.callback(client.close)
            advertised = config.advertise
            if config.listen:
                listener = direct.listen(config.listen, self._route.credentials, self._uplink, sealed)
                stack.callback(listener.stop)
                advertised = advertised or f"{config.listen.rpartition(':')[0]}:{listener.port}"
            if config.health:
                stack.callback(health_port(config.health, lambda: self._uplink.connected).stop)
            on_run_end = (lambda _: dispatcher.schedule(client.end_run)) if stay else None
            ending = self._uplink.serve(sealed, advertised, config.wait, on_run_end)
        if ending.status:
            raise error_for(ending.status, ending.message)
        if client.undelivered:
            raise RunError(f"The run has finished, but {client.name} has no predictions from it. {client.undelivered}")
        log.info("%s: %s", client.name, ending.message)


def check_connection(partition: Partition, folder: Path, dialling: DialConfig) -> None:
    """Take every step of joining but the last."""
    own = sum(nodes.own for nodes in partition.nodes.values())
    log.info("Folder: ok. %s holds the %d nodes of %s.", folder, own, partition.name)
    route = dialling.route(partition.name)
    if route.credentials:
        log.info("Certificate: ok. It names %s.", route.credentials.name)
    ending = Uplink(route, Party(partition.name), Introduction.of(partition).plain()).trial(dialling.wait)
    if ending is None:
        problem = diagnose(route.address, route.credentials, route.proxy, dialling.wait)
        raise error_for(InputError.status if problem.lasting else 1, str(problem))
    if ending.status:
        raise error_for(ending.status, ending.message)
    _keyring(partition.name, route).check_own()
    log.info("Connection: ok. %s", ending.message)
