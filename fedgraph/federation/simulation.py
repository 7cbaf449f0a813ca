"""A federation on one machine: the server, clients and wire format of a deployment, without a network.

The clients are threads of this process, unless `processes.py` forks some processes for them before the first round.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedgraph.errors import FedgraphError, InputError, RunError
from fedgraph.federation.client.app import Client, EarlierStates
from fedgraph.federation.client.policy import SimulatedConsent
from fedgraph.federation.client.results import ResultSink
from fedgraph.federation.comparison import Arm
from fedgraph.federation.config import ClientRunConfig, RoundConfig, RunConfig
from fedgraph.federation.corruption import Tamper
from fedgraph.federation.flower.grid import ChannelGrid
from fedgraph.federation.messages import Introduction
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.processes import ClientProcesses
from fedgraph.federation.secure.participant import DatalessParty, Participant
from fedgraph.federation.server.admission import Admission
from fedgraph.federation.server.app import Journal
from fedgraph.federation.server.checkpoint import Checkpoint
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.secure import predictor, server_class
from fedgraph.federation.state_files import check_intact
from fedgraph.files import folder_in, folders_in
from fedgraph.graph.partition import Partition
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.segments import segment_ids
from fedgraph.machine import cores
from fedgraph.training.hardware import Hardware
from fedgraph.training.modes.secure import SecureExchange
from fedgraph.transport.channel import SERVER, SERVER_PARTY, Dispatcher, LocalChannel, LocalDispatcher, Party

log = logging.getLogger(__name__)

# Work shorter than this is mostly Python, and a second thread would only fight the first for the GIL.
_BRIEF_SECONDS = 0.05
_SHUTDOWN_SECONDS = 2
# Ledgers are saved this often, unless that would take more than this share of the time.
_SAVE_SECONDS = 10
_SAVING_SHARE = 0.02
_SECONDS_A_LEDGER = 0.02  # what saving one is taken to cost, until it has been done once


def simulate(
    partitions: Sequence[Partition],
    config: RunConfig,
    hardware: Hardware,
    journal: Journal,
    start: Checkpoint | ModelFile | None,
    state: Path,
    consent: SimulatedConsent,
    arm: Arm | None = None,
    tampers: Mapping[str, Tamper] | None = None,
    processes: int | None = None,
) -> None:
    """Run a training run with a simulated client for each partition.

    Args:
        partitions: All clients' partitions, in name order.
        config: The run's config.
        hardware: The device, threads and cache size of each client.
        journal: Where the run is kept.
        start: The checkpoint to resume, an earlier model to begin from, or None.
        state: The folder under which each client keeps its state.
        consent: What the clients allow.
        arm: The place in a comparison of a run on shares. Each client then keeps its own scores in its state folder.
        tampers: What spoils each corrupt client's updates, by its name.
        processes: How many processes share the clients. None chooses.
    """
    introduction = _introduce(partitions, start)
    with (
        _running(partitions, config, consent, partial(Client, hardware=hardware), state, start) as (grid, clients),
        closing(ClientProcesses(clients, grid, config, processes)) as forked,
    ):
        for client in clients:
            client.tamper = (tampers or {}).get(client.name)
        client_manager = ClientManager(grid, grid.node_ids, config.round, grid.wait)
        journal = _SimulationJournal(journal, clients, forked, config.rounds)
        server = server_class(config)(config, introduction, journal, start, delivering=arm is not None, arm=arm)
        server.is_undirected = partial(_is_undirected, partitions)
        server.run(client_manager)


def _is_undirected(partitions: Sequence[Partition]) -> bool:
    """Whether each edge within one node type has a reverse of its own type. Unresolved cut edges may not."""
    if any(partition.pending for partition in partitions):
        return False
    for edge_type in (name for name in partitions[0].edges if name.source == name.target):
        ends = []
        for partition in partitions:
            edges = partition.edges[edge_type]
            rows = np.stack([edges.sources, segment_ids(edges.indptr)])[:, : partition.own_edges(edge_type)]
            ends.append(partition.nodes[edge_type.source].book.keys[rows])
        sources, targets = np.concatenate(ends, axis=1)
        if combine(sources, targets).sum() != combine(targets, sources).sum():
            return False
    return True


def simulate_predictions(
    partitions: Sequence[Partition],
    config: ClientRunConfig,
    round_config: RoundConfig,
    hardware: Hardware,
    model: ModelFile,
    results: ResultSink,
    state: Path,
    consent: SimulatedConsent,
) -> None:
    """Have a simulated client for each partition score its own examples with a finished model.

    Args:
        partitions: All clients' partitions, in name order.
        config: The model's config, with any overrides for predicting.
        round_config: How long to wait for the clients.
        hardware: The device, threads and cache size of each client.
        model: The finished model.
        results: Takes every client's predictions.
        state: The folder under which each client keeps its state.
        consent: What the clients allow.
    """
    introduction = _introduce(partitions, model, scoring=True)
    make_client = partial(Client, hardware=hardware, results=results)
    with _running(partitions, config, consent, make_client, state, model) as (grid, _):
        client_manager = ClientManager(grid, grid.node_ids, round_config, grid.wait)
        predictor(config)(client_manager, introduction, config, model, set(), None)


@contextmanager
def simulated_clients(
    partitions: Sequence[Partition], config: RunConfig, hardware: Hardware, state: Path
) -> Iterator[tuple[Introduction, ClientManager]]:
    """Hold a simulated client for each partition, to be asked outside a training run. None has a policy.

    Args:
        partitions: All clients' partitions, in name order.
        config: The config that they will be sent.
        hardware: The device, threads and cache size of each client.
        state: The folder under which each client keeps its state.
    """
    introduction = _introduce(partitions, None)
    with _running(partitions, config, SimulatedConsent(), partial(Client, hardware=hardware), state, None) as (grid, _):
        yield introduction, ClientManager(grid, grid.node_ids, config.round, grid.wait)


class _Turns(threading.Semaphore):
    """Limits how many clients work at once: up to `size`, and only one while their turns are brief."""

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


@dataclass
class _SimulationJournal:
    """A journal that also starts the clients' processes, and names and saves their ledgers, which the report reads."""

    journal: Journal
    clients: Sequence[Client]
    processes: ClientProcesses
    rounds: int
    _save_due: float = 0

    @property
    def path(self) -> Path:
        return self.journal.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self.journal, name)

    def begin(self, checkpoint: Checkpoint) -> None:
        self.processes.start(checkpoint.progress)  # before the progress bar has a thread
        self.journal.begin(checkpoint)
        for client in self.clients:
            client.enforcer.ledger.begin(checkpoint.progress.run)
        if (saved := max(client.enforcer.ledger.last_round() for client in self.clients)) < checkpoint.progress.round:
            log.warning(
                "The ledgers lack rounds %d to %d, which were not saved before the run was stopped. The audit will "
                "understate what the clients sent. For a whole one, start anew with overwrite=true.",
                saved + 1,
                checkpoint.progress.round,
            )
        self._save_due = time.monotonic() + _pause_after(_SECONDS_A_LEDGER * len(self.clients))

    def record(self, checkpoint: Checkpoint, lines: list[dict[str, Any]]) -> None:
        self.journal.record(checkpoint, lines)
        if (began := time.monotonic()) > self._save_due and checkpoint.progress.round < self.rounds:
            self._save_ledgers()
            self._save_due = began + _pause_after(time.monotonic() - began)

    def end(self, checkpoint: Checkpoint, best: ModelFile, last: ModelFile, problem: BaseException | None) -> None:
        try:
            self._save_ledgers()
        except RunError:
            if not problem:  # which it would hide
                raise
        finally:
            self.journal.end(checkpoint, best, last, problem)

    def _save_ledgers(self) -> None:
        self.processes.merge_ledgers()
        for client in self.clients:
            client.enforcer.ledger.save()


def _pause_after(saving_seconds: float) -> float:
    return max(_SAVE_SECONDS, saving_seconds / _SAVING_SHARE)


def _introduce(
    partitions: Sequence[Partition], start: Checkpoint | ModelFile | None, scoring: bool = False
) -> Introduction:
    """Make the checks that a server makes when clients join."""
    admission = Admission(len(partitions) if partitions[0].pending else None, start, scoring=scoring)
    names: list[str] = []
    for partition in partitions:
        admission.admit(Party(partition.name), Introduction.of(partition), names)
        names.append(partition.name)
    count, who = admission.missing(names)
    if count:
        raise InputError(f"The partition of {who} is missing. A simulation needs them all.")
    return admission.settle(names)


@contextmanager
def _running(
    partitions: Sequence[Partition],
    config: ClientRunConfig,
    consent: SimulatedConsent,
    make_client: Callable[..., Client],
    state: Path,
    start: Checkpoint | ModelFile | None,
) -> Iterator[tuple[ChannelGrid, list[Client]]]:
    """A client for each partition, and the grid that reaches them. Each keeps its state under `state`."""
    threads = torch.get_num_threads()
    consents = consent.for_clients([partition.name for partition in partitions], config)
    turns = threading.Semaphore(len(partitions)) if config.exchange.in_step else _Turns(max(2, cores()))
    states = start.states if isinstance(start, ModelFile) else None
    readable = tuple(sorted(states.glob("*"))) if states else ()
    names = [partition.name for partition in partitions]
    folders = folders_in(state, names)
    earlier_folders = folders_in(states, names) if states else {}
    if isinstance(config.exchange, SecureExchange):
        config = replace(config, exchange=config.exchange.for_clients(names))
    if isinstance(start, Checkpoint):
        for folder in folders.values():
            check_intact(folder, start.progress.run)
    clients = []
    dispatchers: dict[str, Dispatcher] = {}
    for partition, own_consent in zip(partitions, consents, strict=True):
        folder = folders[partition.name]
        earlier = EarlierStates(earlier_folders[partition.name], readable) if states else None
        channel = LocalChannel(partition.name, dispatchers)
        client = make_client(partition, own_consent, folder=folder, channel=channel, earlier=earlier)
        clients.append(client)
        dispatchers[client.name] = LocalDispatcher(client.name, client.owner.answer, client.handle, turns)
    for client in clients:
        client.enforcer.open_gate(client.gate.run, config)  # a peer may call before the client has had its turn
    stopping = threading.Event()
    for party in config.exchange.computing(names) if isinstance(config.exchange, SecureExchange) else ():
        if party.role == "compute" and party != SERVER_PARTY:
            own, before = (folder_in(parent, party.name) for parent in (state, states or state))
            call = LocalChannel(party.address, dispatchers).call
            dataless = DatalessParty(Participant(party.address, call, own, before, stopping))
            dispatchers[party.address] = LocalDispatcher(party.name, dataless.answer, dataless.handle)
    try:
        yield ChannelGrid(LocalChannel(SERVER, dispatchers), names), clients
    except FedgraphError as error:
        # A reply carries only a sentence. Here the caller can have the exception itself, with its traceback.
        failures = [client.failure for client in clients if client.failure and client.name in str(error)]
        if error.__cause__ or not failures:
            raise
        raise error from next((one for one in failures if not isinstance(one, FedgraphError)), failures[0])
    finally:
        stopping.set()
        for client in clients:
            client.close()
        for patience in (0, _SHUTDOWN_SECONDS / len(clients)):
            for dispatcher in dispatchers.values():
                dispatcher.close(patience)
        torch.set_num_threads(threads)
