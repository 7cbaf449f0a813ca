"""A client as a process: it dials the server, and serves it and its peers until the run ends."""

import logging
from contextlib import ExitStack
from pathlib import Path

from fedgraph.errors import InputError, RunError, error_for
from fedgraph.federation.client.app import Client
from fedgraph.federation.messages import Introduction
from fedgraph.graph.partition import Partition
from fedgraph.settings import Seconds, Settings
from fedgraph.transport import direct
from fedgraph.transport.channel import Channel, Party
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


def connect(client: Client, joining: ConnectionConfig, stay: bool = False) -> None:
    route = joining.route(client.name)
    keyring = _keyring(client.name, route)
    uplink = Uplink(route, Party(client.name), Introduction.of(client.partition).plain(), keyring.card)
    channel: Channel = uplink
    if joining.direct:
        channel = direct.DirectChannel(client.name, uplink, route.credentials, joining.proxy, client.counters.add)
    client.channel = SealedChannel(channel, keyring, uplink.card_of)
    dispatcher = SealedDispatcher(client.dispatcher, keyring, uplink.card_of)
    with ExitStack() as stack:
        stack.callback(client.enforcer.ledger.save)
        stack.callback(client.close)
        advertised = joining.advertise
        if joining.listen:
            listener = direct.listen(joining.listen, route.credentials, uplink, dispatcher)
            stack.callback(listener.stop)
            advertised = advertised or f"{joining.listen.rpartition(':')[0]}:{listener.port}"
        if joining.health:
            stack.callback(health_port(joining.health, lambda: uplink.connected).stop)
        on_run_end = (lambda _: client.dispatcher.schedule(client.end_run)) if stay else None
        ending = uplink.serve(dispatcher, advertised, joining.wait, on_run_end)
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
