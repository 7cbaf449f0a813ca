"""Which of a simulation's clients may work at once.

The ledgers of simulated clients, which the run's report reads.

A federation in one process: the same server, clients and wire format, with threads for a transport.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedgraph.errors import InputError, RunError
from fedgraph.exchange.rpc.client import Counters
from fedgraph.federation.client.app import Client, EarlierStates, ResultSink
from fedgraph.federation.client.policy import CONSENTING, SimulatedConsent
from fedgraph.federation.config import ClientRunConfig, RoundConfig, RunConfig
from fedgraph.federation.flower.grid import ChannelGrid
from fedgraph.federation.messages import Introduction
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.server.admission import Admission
from fedgraph.federation.server.app import Journal, Server
from fedgraph.federation.server.checkpoint import Checkpoint
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.delivery import predict_only
from fedgraph.files import folder_name
from fedgraph.graph.partition import Partition
from fedgraph.training.hardware import Hardware, cores
from fedgraph.transport.channel import SERVER, Dispatcher, LocalChannel, LocalDispatcher, Party

# Work shorter than this is mostly Python, and a second thread would only fight the first for the GIL.
_BRIEF_SECONDS = 0.05


class Turns(threading.Semaphore):
    """Up to `size` holders. While turns are brief, there is one."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._lead = threading.Lock()
        self._held = threading.local()
        self._brief = False

    def __enter__(self) -> bool:  # type: ignore[override]
        self.acquire()
        self._held.leads = self._lead.acquire(timeout=10 * _BRIEF_SECONDS if self._brief else 0)
        self._held.since = time.thread_time()
        return True

    def __exit__(self, *_: object) -> None:
        self._brief = time.thread_time() - self._held.since < _BRIEF_SECONDS
        if self._held.leads:
            self._lead.release()
        self.release()


@dataclass(frozen=True)
class WithLedgers:
    """A journal that has the ledgers written before it ends."""

    journal: Journal
    clients: Sequence[Client]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.journal, name)

    def begin(self, checkpoint: Checkpoint) -> None:
        self.journal.begin(checkpoint)
        for client in self.clients:
            client.enforcer.ledger.begin(checkpoint.progress.run)

    def end(self, checkpoint: Checkpoint, best: ModelFile, last: ModelFile, problem: BaseException | None) -> None:
        try:
            with suppress(*([RunError] if problem else [])):
                for client in self.clients:
                    client.enforcer.ledger.save()
        finally:
            self.journal.end(checkpoint, best, last, problem)


_SHUTDOWN_SECONDS = 2


def _introduce(partitions: Sequence[Partition], start: Checkpoint | ModelFile | None) -> Introduction:
    """Make the checks that a server makes when clients join."""
    admission = Admission(len(partitions) if partitions[0].pending else None, start)
    names: list[str] = []
    for partition in partitions:
        admission.admit(Party(partition.name), Introduction.of(partition), names)
        names.append(partition.name)
    count, who = admission.missing(names)
    if count:
        raise InputError(f"The partition of {who} is missing. A simulation needs them all.")
    return admission.settle(names)


@contextmanager
def _client_manager(
    partitions: Sequence[Partition],
    plan: ClientRunConfig,
    rules: RoundConfig,
    hardware: Hardware,
    state: Path,
    results: ResultSink | None,
    start: Checkpoint | ModelFile | None,
    terms: SimulatedConsent = CONSENTING,
) -> Iterator[tuple[ClientManager, list[Client]]]:
    """A client for each partition. Each keeps its state under `state`."""
    threads = torch.get_num_threads()
    consents = terms.for_clients([part.name for part in partitions], plan)
    turns = threading.Semaphore(len(partitions)) if plan.exchange.in_step else Turns(max(2, cores()))
    earlier = start.states if isinstance(start, ModelFile) else None
    readable = tuple(sorted(earlier.glob("*"))) if earlier else ()
    clients = []
    dispatchers: dict[str, Dispatcher] = {}
    for partition, consent in zip(partitions, consents, strict=True):
        folder = folder_name(partition.name)
        client = Client(
            partition,
            consent,
            hardware,
            state / folder,
            LocalChannel(partition.name, dispatchers),
            Counters(),
            restartable=False,
            verbose=False,
            results=results,
            earlier=EarlierStates(earlier / folder, readable) if earlier else None,
        )
        clients.append(client)
        dispatchers[client.name] = LocalDispatcher(client.name, client.owner.answer, client.handle, turns)
    for client in clients:
        client.enforcer.consent(plan)  # a peer may call before the client has had its turn
    grid = ChannelGrid(LocalChannel(SERVER, dispatchers), list(dispatchers))
    try:
        yield ClientManager(grid, grid.node_ids, rules, grid.wait), clients
    finally:
        for client in clients:
            client.close()
        for patience in (0, _SHUTDOWN_SECONDS / len(clients)):
            for dispatcher in dispatchers.values():
                dispatcher.close(patience)
        torch.set_num_threads(threads)


def simulate(
    partitions: Sequence[Partition],
    settings: RunConfig,
    hardware: Hardware,
    journal: Journal,
    start: Checkpoint | ModelFile | None,
    state: Path,
    terms: SimulatedConsent = CONSENTING,
) -> None:
    """`partitions` are in name order."""
    introduction = _introduce(partitions, start)
    with _client_manager(partitions, settings, settings.round, hardware, state, None, start, terms) as (
        client_manager,
        clients,
    ):
        Server(settings, introduction, WithLedgers(journal, clients), start).run(client_manager)


def simulate_predictions(
    partitions: Sequence[Partition],
    plan: ClientRunConfig,
    rules: RoundConfig,
    hardware: Hardware,
    model: ModelFile,
    results: ResultSink,
    state: Path,
    terms: SimulatedConsent = CONSENTING,
) -> None:
    introduction = _introduce(partitions, model)
    with _client_manager(partitions, plan, rules, hardware, state, results, model, terms=terms) as (client_manager, _):
        predict_only(client_manager, introduction, plan, model, set())
