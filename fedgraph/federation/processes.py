"""Spreading a simulation's clients over forked processes, so that they do not share one GIL.

Each process is a copy of the simulation as the set-up left it, and shares the partitions' memory with it. It takes the
server's messages for its own clients, and answers their RPCs from its copies of the other owners. So it never waits for
another process. That is exact as long as no owner's answer depends on earlier calls, and `_obstacles` lists the runs in
which one does. What the copies record in their ledgers is added up in the first process, which keeps the server.
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from fedgraph.data.checks import telling
from fedgraph.errors import InputError
from fedgraph.federation.client.app import Client
from fedgraph.federation.config import RunConfig
from fedgraph.federation.flower.grid import ChannelGrid
from fedgraph.federation.server.checkpoint import Progress
from fedgraph.federation.strategies.adapter import FlowerMethod
from fedgraph.kernels.runtime import keep_freed_memory
from fedgraph.machine import cores
from fedgraph.models.pyg.model import PygModel
from fedgraph.registry import Component
from fedgraph.training.tasks.sampled import SampledTask
from fedgraph.transport.channel import SERVER, CallError, Dispatcher
from fedgraph.transport.forked import ForkedProcess

log = logging.getLogger(__name__)

# A process pays for its start once it has this many of the server's messages to answer, however small the graph.
_MESSAGES_A_PROCESS = 50
_PATIENCE_SECONDS = 60


def _obstacles(config: RunConfig, clients: Sequence[Client]) -> Iterator[str]:
    """The reasons for which the clients must stay in one process."""
    schema = clients[0].partition.schema
    if sys.platform != "linux":
        yield "only on Linux is it safe to fork a process that has loaded torch"
    if clients[0].hardware.torch_device().type != "cpu":
        yield "a forked process cannot use the GPU"
    if config.exchange.serves_by_run:
        yield f"under exchange={config.exchange.name} an owner's answers depend on what it has computed"
    if isinstance(config.task, SampledTask) and config.task.model_spec(config, schema, (), 0).embedded:
        yield "peers write to an owner's learnable embeddings"
    if any(client.gate.policy.max_rows is not None for client in clients):
        yield "policy.max_rows counts what all peers were told"
    if config.round.quorum < 1:
        yield "under round.quorum a late client must hold up no other"


def _runs_users_code(config: RunConfig) -> bool:
    """Whether clients run code that may expect to share its variables with the program that started the run."""
    parts = [part for part in vars(config).values() if isinstance(part, Component)]
    foreign = [part for part in parts if not type(part).__module__.startswith("fedgraph.")]
    at_clients = any(not isinstance(part, FlowerMethod) for part in foreign)
    return at_clients or bool(config.hooks) or isinstance(config.model, PygModel)


@dataclass
class _Copy:
    """The simulation in a forked process. It implements `ForkedService`, with a client's position as its number."""

    clients: Sequence[Client]
    interleaves: bool

    def start(self) -> None:
        for client in self.clients:
            client.enforcer.ledger.detach()
        self._dispatchers = [Dispatcher(client.name, client.owner.answer, client.handle) for client in self.clients]
        # On a machine with a GPU, torch refuses this in the fork of a process that has computed gradients.
        torch.ones((), requires_grad=True).mul(2).backward()

    def answer(self, recipient: int, payload: bytes) -> bytes:
        torch.get_num_threads()  # only this gives a new thread the number that was set
        return self._dispatchers[recipient].answer(SERVER, payload)

    def report(self) -> list[bytes]:
        return [client.enforcer.ledger.take() for client in self.clients]

    def stop(self) -> None:
        for client in self.clients:
            client.close()


def _log_here(record: logging.LogRecord) -> None:
    if record.name == telling.log.name:
        telling.tell(record.getMessage())
    else:
        logging.getLogger(record.name).handle(record)


class ClientProcesses:
    """The processes that run a simulation's clients from the first round on.

    Args:
        clients: All clients, in name order.
        grid: The server's grid. `start` points it at the processes, if it makes any.
        config: The run's config.
        wanted: The setting `processes`. None chooses.
    """

    def __init__(self, clients: Sequence[Client], grid: ChannelGrid, config: RunConfig, wanted: int | None) -> None:
        self._clients = clients
        self._grid = grid
        self._config = config
        self._wanted = wanted
        self._processes: list[ForkedProcess] = []
        self._places: dict[str, tuple[ForkedProcess, int]] = {}

    def start(self, progress: Progress) -> None:
        """Fork the processes, unless the clients are to stay in this one.

        Args:
            progress: How far the run is. No message may be under way.

        Raises:
            InputError: The user asked for several processes, and the run cannot have them.
        """
        if (count := self._count(self._config.rounds - progress.round)) < 2:
            return
        # A user's code might hold a lock while it trains. And after a brief exchange of keys any client would pass for
        # small, so that a group of large ones would need all their memory at once.
        interleaves = not (_runs_users_code(self._config) or self._config.privacy.secure_aggregation)
        try:
            for _ in range(count):
                self._processes.append(ForkedProcess(_Copy(self._clients, interleaves), _log_here))
            for process in self._processes:
                process.started.result(_PATIENCE_SECONDS)
        except (CallError, OSError) as error:
            self.close()
            if self._wanted:
                why = str(error) or "it is silent"
                raise InputError(f"A process for the clients cannot start: {why}. Set processes=1.") from None
            log.debug("The clients stay in one process.", exc_info=True)
            return
        keep_freed_memory()  # as a client would, for the buffers of the messages
        log.debug("The clients run in %d processes.", count)
        # Dealt out from the largest, to and fro, so that each process has about as much to do.
        stats = [progress.descriptions[client.name] for client in self._clients]
        by_size = sorted(range(len(stats)), key=lambda i: (-stats[i].examples.get("train", 0), -stats[i].nodes))
        order = [*self._processes, *reversed(self._processes)]
        self._places = {self._clients[i].name: (order[turn % len(order)], i) for turn, i in enumerate(by_size)}
        self._grid.call = self._call

    def merge_ledgers(self) -> None:
        """Add to each client's ledger what the processes have recorded since the last call."""
        for process in self._processes:
            process.ask_for_report()
        for process in self._processes:
            for client, records in zip(self._clients, process.report(_PATIENCE_SECONDS), strict=False):
                client.enforcer.ledger.merge(records)

    def close(self) -> None:
        """End the processes."""
        for process in self._processes:
            process.stop()
        while self._processes:
            self._processes.pop().close()

    def _call(self, to: str, parts: list[bytes]) -> Future[bytes]:
        process, number = self._places[to]
        return process.call(number, parts)

    def _count(self, rounds: int) -> int:
        """The number of processes for so many further rounds."""
        clients = len(self._clients)
        obstacle = next(_obstacles(self._config, self._clients), None)
        if self._wanted is not None:
            if self._wanted > 1 and obstacle:
                raise InputError(f"processes={self._wanted} does not work here: {obstacle}. Leave it out.")
            return min(self._wanted, clients)
        if obstacle or _runs_users_code(self._config):
            return 1
        side_by_side = cores() // (self._clients[0].hardware.threads or 1)
        return min(side_by_side, clients, rounds * clients // _MESSAGES_A_PROCESS)
