"""A federation in one process: the same server, clients and wire format, with threads for a transport."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from fedgraph.errors import InputError
from fedgraph.federation.checkpoint import Checkpoint
from fedgraph.federation.client import Client
from fedgraph.federation.fleet import Fleet
from fedgraph.federation.grid import ChannelGrid
from fedgraph.federation.messages import Introduction
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.plan import RunSettings
from fedgraph.federation.roster import check_fit
from fedgraph.federation.server import Journal, Server
from fedgraph.files import folder_name
from fedgraph.graph.partition import Partition
from fedgraph.training.hardware import Hardware
from fedgraph.transport.channel import SERVER, Desk
from fedgraph.transport.local import LocalChannel

_SHUTDOWN_SECONDS = 2


def introduce(partitions: Sequence[Partition], start: Checkpoint | ModelFile | None) -> Introduction:
    """Make the checks that a server makes when clients join."""
    resumed = start.progress.introduction if isinstance(start, Checkpoint) else None
    introduction = resumed or Introduction.of(partitions[0])
    for partition in partitions:
        check_fit(
            partition.name,
            Introduction.of(partition),
            introduction,
            "this run" if resumed else partitions[0].name,
        )
    if missing := sorted(set(introduction.clients) - {partition.name for partition in partitions}):
        raise InputError(f"The partition of {', '.join(missing)} is missing. A simulation needs them all.")
    return introduction


@contextmanager
def local_clients(
    partitions: Sequence[Partition], allow: str, hardware: Hardware, state: Path
) -> Iterator[LocalChannel]:
    """Run a client for each partition, and yield the server's channel to them."""
    threads = torch.get_num_threads()
    clients = [Client(part, [allow], hardware, state / folder_name(part.name), durable=False) for part in partitions]
    desks: dict[str, Desk] = {client.name: client.desk for client in clients}
    for client in clients:
        client.channel = LocalChannel(client.name, desks)
    try:
        yield LocalChannel(SERVER, desks)
    finally:
        for patience in (0, _SHUTDOWN_SECONDS / len(clients)):
            for client in clients:
                client.close(patience)
        torch.set_num_threads(threads)


def simulate(
    partitions: Sequence[Partition],
    settings: RunSettings,
    hardware: Hardware,
    journal: Journal,
    start: Checkpoint | ModelFile | None,
    state: Path,
) -> None:
    """Every simulated client consents to the run's exchange. Their state goes under `state`."""
    introduction = introduce(partitions, start)
    with local_clients(partitions, settings.exchange.name, hardware, state) as channel:
        grid = ChannelGrid(channel, introduction.clients)
        fleet = Fleet(grid, grid.node_ids, settings.round, grid.wait)
        Server(settings, introduction, journal, start).run(fleet)
