"""Sending the steps of `exchange=secure`, and taking a step again when a participant has gone away and come back."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from flwr.app import Message, RecordDict

from fedgraph.errors import InputError, RunError
from fedgraph.exchange.services.shares import Interrupted, abort_message
from fedgraph.federation import messages
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.flower import serde
from fedgraph.federation.flower.grid import ChannelGrid, ServerChannel
from fedgraph.federation.messages import Records, RoundRequest, RoundStats
from fedgraph.federation.secure.participant import SCHEMA, DatalessParty, Participant
from fedgraph.federation.secure.steps import MESSAGE_TYPE, STEP, TOTALS, Step, StepName
from fedgraph.federation.server import costs
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.files import folder_in
from fedgraph.graph.schema import Schema
from fedgraph.mpc.totals import totals_of
from fedgraph.training.modes.secure import SecureExchange
from fedgraph.training.weights import Arrays
from fedgraph.transport.channel import SERVER_PARTY, Dispatcher, LocalChannel, Party
from fedgraph.transport.relay import Relay
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)

T = TypeVar("T")

_ATTEMPTS = 10  # at one step
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 3  # for those who are still there to say so, once a step is over its deadline
_OF_PARTIES = (StepName.START, StepName.TRAIN, StepName.SCORE, StepName.RELEASE)
_OF_OWNERS = (StepName.MATCH, StepName.JOIN, StepName.WRITE)


def with_parties(config: T, clients: tuple[str, ...]) -> T:
    """Return a run's `config` with its computing parties filled in, given its `clients`."""
    assert isinstance(config, ClientRunConfig) and isinstance(config.exchange, SecureExchange)
    return replace(config, exchange=config.exchange.for_clients(clients))


@contextmanager
def coordinating(
    client_manager: ClientManager, config: ClientRunConfig, run: str, states: Path, earlier: Path | None
) -> Iterator["Coordinator"]:
    """Run the server's own computing party for the block, and yield the coordinator of all participants.

    Args:
        client_manager: Has the clients, the deadline of a step, and the channel to all who are connected.
        config: The config that participants are sent, with its parties filled in.
        run: The run's id.
        states: The folder under which the server's party keeps its shares.
        earlier: That folder of the run which made a model to start from or to predict with.
    """
    assert isinstance(client_manager.grid, ChannelGrid)
    channel = client_manager.grid.channel
    assert isinstance(channel, Relay | LocalChannel)
    folder = folder_in(states, SERVER_PARTY.name)
    before = folder_in(earlier, SERVER_PARTY.name) if earlier else folder
    stopping = threading.Event()
    participant = Participant(SERVER_PARTY.address, lambda *call: own.call(*call), folder, before, stopping)
    party = DatalessParty(participant)
    dispatcher = Dispatcher(SERVER_PARTY.name, party.answer, party.handle)

    def call_off(address: str, attempt: str) -> None:
        if address == SERVER_PARTY.address:
            party.answer(address, abort_message(attempt))
        else:
            own.call(address, abort_message(attempt))

    try:
        with channel.attach(SERVER_PARTY, dispatcher) as own:
            clients = tuple(client_manager.node_ids)
            yield Coordinator(channel, call_off, config, run, clients, client_manager.config.timeout)
    finally:
        stopping.set()
        dispatcher.close(_GRACE_SECONDS)


class Coordinator:
    """Takes all participants through the steps of one run.

    Participants keep only the model's shares on disk. So after any interruption the steps that filled their memory
    are taken again, and then the step that failed. Each attempt draws new keys.

    Args:
        channel: Reaches every participant, for the steps.
        call_off: Tells the participant at an address to stop waiting in an attempt. A step would queue behind that.
        config: The config that participants are sent.
        run: The run's id.
        clients: The owners.
        timeout: The seconds that a step may take.

    Attributes:
        request: What the notes of all steps have in common.
        parties: The addresses of the computing parties.
    """

    def __init__(
        self,
        channel: ServerChannel,
        call_off: Callable[[str, str], None],
        config: ClientRunConfig,
        run: str,
        clients: tuple[str, ...],
        timeout: float,
    ) -> None:
        assert isinstance(config.exchange, SecureExchange)
        self.request = RoundRequest(run=run, plan=config.plain())
        self.parties = tuple(party.address for party in config.exchange.computing(clients))
        self._clients = clients
        self._everyone = tuple(dict.fromkeys((*clients, *self.parties)))
        self._channel = channel
        self._call_off = call_off
        self._grid = ChannelGrid(channel, self._everyone, lost_status=Interrupted.status)
        self._timeout = timeout
        self._patience = min(timeout, config.exchange.timeout)
        self._prepared = ""
        self._left: set[str] = set()
        self._groundwork: list[Callable[[], object]] = [lambda: self.ask(StepName.ACCEPT)]
        self._laid = 0  # how much of the groundwork every participant has
        self._cost: costs.Account = {}
        self._clock = time.perf_counter()

    def expect_parties_of(self, trained_by: Iterable[str]) -> None:
        """Note the clients that an earlier model was `trained_by`. One that has left may still have to compute."""
        self._left = {Party(name, "compute").address for name in trained_by} & set(self.parties)

    def persist(self, work: Callable[[], T]) -> T:
        """Return the result of `work`, which takes steps with `ask`. It is begun again if it is interrupted."""
        for _ in range(_ATTEMPTS):
            try:
                if not self._laid:
                    self._await_everyone()
                while self._laid < len(self._groundwork):
                    self._groundwork[self._laid]()
                    self._laid += 1
                return work()
            except Interrupted as error:
                log.warning("A step was interrupted, and will be taken again with new masks. %s", error)
                self._cost = costs.combine(self._cost, {"faults": {"retries": 1}})
                self._laid = 0
                time.sleep(_POLL_SECONDS)
        raise RunError(
            f"One step was interrupted {_ATTEMPTS} times. Once that is mended, resume=true continues.",
        )

    def lay(self, work: Callable[[], T]) -> T:
        """As `persist`, for `work` whose result stays in the participants' memory, and so is redone after a restart."""
        result = self.persist(work)
        self._groundwork.append(work)
        self._laid += 1
        return result

    def add_up(self, name: StepName, count: int) -> np.ndarray:
        """Return the `count` totals over all owners of the step with this `name`."""
        replies = self.persist(lambda: self.ask(name, count=count))
        try:
            return totals_of([messages.read_arrays(replies[party], TOTALS)[TOTALS] for party in self.parties])
        except OverflowError:
            raise InputError("The owners' numbers are too large to add up. Scale them down.") from None

    def prepare(self, schema: Schema, scaling: Arrays) -> None:
        """Have the owners' rows shared and propagated, for a model with this `schema` and these `scaling` buffers."""
        records = messages.note(schema, SCHEMA) | {messages.BUFFERS: serde.to_record(scaling)}
        self.lay(lambda: self.ask(StepName.PREPARE, records))

    def take_cost(self) -> costs.Account:
        """Return the seconds, bytes and faults since the last call."""
        now = time.perf_counter()
        cost = costs.combine({"seconds": now - self._clock, "bytes": {"model": 0, "exchange": 0}}, self._cost)
        self._clock = now
        self._cost = {}
        return cost

    def ask(
        self, name: StepName, records: Records | None = None, count: int = 0, **fields: Any
    ) -> dict[str, RecordDict]:
        """Make one attempt at a step, and return the replies by address.

        Args:
            name: The step.
            records: Further records of its message.
            count: See `Step`.
            **fields: Those of `request` to replace.

        Raises:
            Interrupted: A participant went away, or lost its state.
            InputError: A participant refuses.
            RunError: It failed in another way, or did not end in time.
        """
        attempt = f"{secrets.randbits(63):016x}"
        seconds = self._timeout + _GRACE_SECONDS
        step = Step(
            name=name, attempt=attempt, owners=self._clients, seconds=seconds, prepared=self._prepared, count=count
        )
        content = RecordDict(
            messages.note(replace(self.request, **fields)) | messages.note(step, STEP) | (records or {})
        )
        addresses = self.parties if name in _OF_PARTIES else self._clients if name in _OF_OWNERS else self._everyone
        replies = self._exchange(step, content, addresses)
        _raise_worst({Party.at(address).name: reply for address, reply in replies.items() if reply.has_error()})
        for address, reply in replies.items():
            try:
                cost = costs.of_clients([messages.read_note(reply.content, RoundStats)])
            except WireError as error:
                raise RunError(f"The reply of {Party.at(address).name} is malformed: {error}") from None
            sent = serde.content_size(Message(content, 0, MESSAGE_TYPE)) + serde.content_size(reply)
            self._cost = costs.combine(costs.combine(self._cost, cost), {"bytes": {"model": sent}})
        if name == StepName.PREPARE:
            self._prepared = attempt
        return {address: replies[address].content for address in addresses}

    def _exchange(self, step: Step, content: RecordDict, addresses: tuple[str, ...]) -> dict[str, Message]:
        """Every reply. At the first error the others are told to stop waiting, so that no two attempts overlap."""
        outgoing = [Message(content, self._grid.node_ids[address], MESSAGE_TYPE) for address in addresses]
        waiting = dict(zip(self._grid.push_messages(outgoing), addresses, strict=True))
        deadline = time.monotonic() + self._timeout
        replies: dict[str, Message] = {}
        called_off = step.name in (StepName.ACCEPT, *_OF_OWNERS)  # in these nobody waits for shares
        while True:
            for reply in self._grid.pull_messages(list(waiting)):
                replies[waiting.pop(reply.metadata.reply_to_message_id)] = reply
            late = time.monotonic() - deadline
            if late > 0 and (not waiting or late > _GRACE_SECONDS):
                raise RunError(
                    f"{_names(waiting.values()) or 'The participants'} did not finish the step {step.name} within "
                    f"round.timeout={self._timeout:g} s. Once that is mended or raised, resume=true continues the run."
                )
            if not waiting:
                return replies
            if not called_off and (late > 0 or any(reply.has_error() for reply in replies.values())):
                called_off = True
                for address in waiting.values():
                    self._call_off(address, step.attempt)
            self._grid.wait(_POLL_SECONDS)

    def _await_everyone(self) -> None:
        deadline = time.monotonic() + self._patience
        if away := set(self._everyone) - self._channel.connected():
            log.info("Waiting for %s.", _names(away))
        while away := set(self._everyone) - self._channel.connected():
            if time.monotonic() > deadline and not self._prepared and (left := away & self._left):
                raise InputError(
                    f"{_names(left)} is a computing party of this model, and is no longer a client. The model's shares "
                    "are of no use without it. Have it run `fedgraph compute` with the out= that it trained with, or "
                    "train without init=. From a released model, init= can also start with other exchange.parties."
                )
            if time.monotonic() > deadline and not self._prepared and away.isdisjoint(self._clients):
                raise RunError(
                    f"{_names(away)} did not come to compute within {self._patience:g} s (exchange.timeout, "
                    f"round.timeout). A name in exchange.parties is that of a client ({_names(self._clients):.500}), "
                    "server, or a process that runs `fedgraph compute`. Start that, or correct the name."
                )
            if time.monotonic() > deadline:
                raise RunError(
                    f"{_names(away)} stayed away for {self._patience:g} s (exchange.timeout, round.timeout), and "
                    "exchange=secure needs every participant. Once all are back, resume=true continues the run."
                )
            time.sleep(_POLL_SECONDS)


def _names(addresses: Iterable[str]) -> str:
    return ", ".join(sorted(Party.at(address).name for address in addresses))


def _raise_worst(failed: dict[str, Message]) -> None:
    """Raise the error of the cause among these replies, by name. The others were interrupted by it."""
    for kind in (InputError, RunError):
        for name, reply in failed.items():
            if reply.error.code == kind.status or (kind is RunError and reply.error.code != Interrupted.status):
                reason = f"{reply.error.reason:.2000}"
                raise kind(reason if reason.startswith(f"{name} ") else f"At {name}: {reason}")
    for name, reply in failed.items():  # in the order of their coming, so the first is the cause
        raise Interrupted(f"{name}: {reply.error.reason:.2000}")
