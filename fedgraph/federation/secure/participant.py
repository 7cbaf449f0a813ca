"""One participant's part in a step on shares. It is an owner, a computing party, or both."""

import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from flwr.app import Error, Message, RecordDict

from fedgraph.errors import FedgraphError, InputError, RunError
from fedgraph.exchange.services.shares import ChannelLink, Inbox, Interrupted
from fedgraph.federation import messages
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.flower import serde
from fedgraph.federation.messages import Records, RoundRequest, RoundStats
from fedgraph.federation.secure.model_shares import SCORED, TRAINED, KeptModel, ModelShares
from fedgraph.federation.secure.steps import SOURCES, STEP, TOTALS, Step, StepName, terms_digest
from fedgraph.graph.array_files import grouped
from fedgraph.graph.schema import HELD_OUT, Schema
from fedgraph.kernels.hashing import stream
from fedgraph.kernels.runtime import keep_freed_memory
from fedgraph.models.conv.sign import Sign
from fedgraph.mpc import totals
from fedgraph.mpc.computation import Computation, take_output
from fedgraph.mpc.shares import Shares
from fedgraph.secure.own_data import OwnData
from fedgraph.secure.perceptron import SharedModel, SharedPerceptron, batches, dropout_factors, mean_weight
from fedgraph.secure.propagation import SharedExamples, share_examples
from fedgraph.secure.scores import open_totals
from fedgraph.secure.sizes import Team, starts_of
from fedgraph.settings import parse, require_inert
from fedgraph.training.modes.secure import SecureExchange
from fedgraph.training.objectives.base import Objective
from fedgraph.training.objectives.margins import Margins
from fedgraph.training.optimizers import Sgd
from fedgraph.transport.channel import CallError, Party
from fedgraph.transport.relay_client import RelayClient
from fedgraph.transport.wire import Packet, WireError, decode, encode
from fedgraph.workers import SlowProgress

log = logging.getLogger(__name__)

SCHEMA = "schema"  # the record with the schema, for the parties that hold no data

_BYTES_A_HIDDEN_VALUE = 256  # of working memory, at the peak of a ReLU


class StepInputs(NamedTuple):
    """A message of the server, parsed.

    Attributes:
        content: Its records.
        request: Its note.
        config: The run's config.
        step: What to do.
    """

    content: RecordDict
    request: RoundRequest
    config: ClientRunConfig
    step: Step

    @property
    def parties(self) -> tuple[str, ...]:
        """The addresses of the computing parties."""
        if not isinstance(self.config.exchange, SecureExchange) or self.config.exchange.parties is None:
            raise WireError("the step names no computing parties")
        return tuple(party.address for party in self.config.exchange.computing(self.step.owners))


class OwnerPart(Protocol):
    """What an owner does in the steps that need its data. Each method gets the step's `inputs`."""

    def addends(self, inputs: StepInputs) -> np.ndarray:
        """Return its part of the totals of `SCALING` or `MOMENTS`, from the step's `inputs`."""

    def prepare(self, inputs: StepInputs) -> OwnData:
        """Return its data for `PREPARE`, from the step's `inputs`."""

    def hold(self, inputs: StepInputs, data: OwnData, outputs: np.ndarray) -> None:
        """Check and keep the `outputs` that `PREDICT`, with these `inputs`, opened for its `data`."""


@dataclass(frozen=True)
class _Prepared:
    """What `PREPARE` leaves in memory. After a restart it is made again, with new masks."""

    attempt: str
    digest: bytes
    objective: Objective
    outputs: int
    own: OwnData | None
    examples: SharedExamples | None


@dataclass(eq=False)
class Participant:
    """Takes the steps in which participants send each other shares.

    Attributes:
        address: This participant's.
        call: Sends a request to another, as `Channel.call` does.
        folder: Its state folder.
        earlier: Its state folder in the run that made a model which it is to start from or to predict with.
        stopping: Set when it shuts down.
        uplink: Its connection to the server, whose loss ends a step. None in the server's own process.
    """

    address: str
    call: Callable[[str, bytes], Future[bytes]]
    folder: Path
    earlier: Path
    stopping: threading.Event
    uplink: RelayClient | None = None
    _prepared: _Prepared | None = None

    def take(self, inputs: StepInputs, inbox: Inbox, owner: OwnerPart | None) -> Records:
        """Take one step, and return the records of the reply.

        Args:
            inputs: The server's message.
            inbox: Where this participant's messages arrive.
            owner: Its part as an owner, if it is one.
        """
        step = inputs.step
        keep_freed_memory()
        before = self.uplink and self.uplink.disconnections

        def is_off() -> bool:
            return self.stopping.is_set() or (self.uplink and self.uplink.disconnections) != before

        link = ChannelLink(self.address, step.attempt, inbox, self.call, step.seconds, is_off)
        team = Team(link, inputs.parties, step.owners)
        records: Records = {}
        match step.name:
            case StepName.SCALING | StepName.MOMENTS:
                records = self._add_up(inputs, team, owner)
            case StepName.PREPARE:
                self._prepare(inputs, team, owner)
            case StepName.PREDICT:
                self._predict(inputs, team, owner)
            case StepName.START:
                self._start(inputs, Computation(link, team.parties))
            case StepName.TRAIN:
                self._train(inputs, Computation(link, team.parties))
            case StepName.SCORE:
                records = self._score(inputs, Computation(link, team.parties))
            case StepName.RELEASE:
                records = self._release(inputs, Computation(link, team.parties))
        link.flush()
        return records | messages.note(RoundStats(counts={"exchange_bytes": link.bytes, "calls": link.calls}))

    def _add_up(self, inputs: StepInputs, team: Team, owner: OwnerPart | None) -> Records:
        if owner:
            totals.give_addends(team.link, team.parties, owner.addends(inputs))
        if self.address not in team.parties:
            return {}
        return {TOTALS: serde.to_record({TOTALS: totals.add_addends(team.link, team.owners, inputs.step.count)})}

    def _prepare(self, inputs: StepInputs, team: Team, owner: OwnerPart | None) -> None:
        """The parties first make sure that each owner has consented to the very terms that they were told."""
        self._prepared = None
        config = inputs.config
        assert isinstance(config.model, Sign)
        digest = terms_digest(inputs.request, inputs.step)
        own = owner.prepare(inputs) if owner else None
        for address in team.parties if own else ():
            team.link.send(address, digest)
        party = None
        if self.address in team.parties:
            for name in team.owners:
                if not np.array_equal(team.link.receive(name, digest.shape), digest):
                    raise RunError(f"The server told {name} other settings than {Party.at(self.address).name}.")
            party = Computation(team.link, team.parties)
        schema = messages.read_note(inputs.content, Schema, SCHEMA)
        objective = config.objective(schema, inputs.request.label_sums)
        buffers = messages.read_arrays(inputs.content, messages.BUFFERS)
        scaling = (buffers["mean"], buffers["scale"])
        outputs = len(config.task.target(schema).names)
        examples = share_examples(team, own, party, config.model.layout(schema), scaling, objective, outputs)
        outputs = len(objective.ranked) if isinstance(objective, Margins) else outputs
        self._prepared = _Prepared(inputs.step.attempt, digest.tobytes(), objective, outputs, own, examples)

    def _prepared_for(self, inputs: StepInputs) -> _Prepared:
        prepared = self._prepared
        wanted = (inputs.step.prepared, terms_digest(inputs.request, inputs.step).tobytes())
        if prepared is None or (prepared.attempt, prepared.digest) != wanted:
            raise Interrupted("It was restarted, and no longer holds the examples' shares.")
        return prepared

    def _examples(self, inputs: StepInputs) -> tuple[SharedExamples, Objective]:
        prepared = self._prepared_for(inputs)
        assert prepared.examples is not None
        return prepared.examples, prepared.objective

    def _files(self, inputs: StepInputs, kind: str) -> ModelShares:
        return ModelShares(self.folder, inputs.request.run, kind)

    def _given_model(self, inputs: StepInputs, party: Computation, run: str, round_number: int) -> KeptModel:
        """The weights in the message if it has any, and otherwise those that a run scored in a round."""
        if parameters := messages.read_optional(inputs.content, messages.PARAMETERS):
            return KeptModel(SharedModel.public(party, parameters), inputs.step.attempt, ())
        state = self.folder if run == inputs.request.run else self.earlier
        return ModelShares(state, run, SCORED).load(party, round_number)

    def _start(self, inputs: StepInputs, party: Computation) -> None:
        source = inputs.request.source
        given = self._given_model(inputs, party, source.run if source else "", source.round if source else 0)
        owners = tuple(sorted({*given.owners, *inputs.step.owners}))
        model = SharedModel.at_rest(given.model.weights)
        if (sources := messages.read_optional(inputs.content, SOURCES).get(SOURCES)) is not None:
            before = len(model.weights[0]) - 1
            if sources.dtype != np.int64 or sources.ndim != 1 or ((sources < -1) | (sources >= before)).any():
                raise WireError("the step names inputs that the model does not have")
            model = model.with_inputs(sources)
        first = KeptModel(model, inputs.step.attempt, owners)
        self._files(inputs, TRAINED).save(party, 0, first, 0)

    def _train(self, inputs: StepInputs, party: Computation) -> None:
        config = inputs.config
        number = inputs.request.round
        assert isinstance(config.model, Sign) and isinstance(config.optimizer, Sgd)
        examples, objective = self._examples(inputs)
        files = self._files(inputs, TRAINED)
        model, _, owners = files.load(party, number - 1)
        perceptron = SharedPerceptron(party, objective)
        weight = mean_weight(objective, inputs.request.label_sums)
        places = examples.places["train"]
        batch_size, steps = round_shape(config, len(places))
        progress = SlowProgress(f"Round {number}: %d of {steps} steps are taken.")
        for index, batch in enumerate(batches(len(places), batch_size, config.seed, number, steps)):
            seed = stream("noise", config.seed, number, index)
            dropout = dropout_factors((len(batch), config.model.hidden), config.model.dropout, seed)
            rows = examples.rows[places[batch]]
            model = perceptron.step(model, rows, examples.labels["train"][batch], dropout, config.optimizer, weight)
            if party.index == 2:
                progress.at(index + 1)
        files.save(party, number, KeptModel(model, inputs.step.attempt, owners), number - 1)

    def _outputs(self, inputs: StepInputs, party: Computation, model: SharedModel, places: np.ndarray) -> Shares:
        """The coarse outputs for the rows at `places`, in chunks of `eval.chunk_mb`."""
        examples, objective = self._examples(inputs)
        width, hidden = model.weights[0].shape
        row_bytes = 16 * width + _BYTES_A_HIDDEN_VALUE * hidden
        chunks = min(len(places), math.ceil(len(places) * row_bytes / (inputs.config.eval.chunk_mb * 2**20)))
        perceptron = SharedPerceptron(party, objective)
        parts = [perceptron.coarse_outputs(model, examples.rows[at]) for at in np.array_split(places, max(chunks, 1))]
        return Shares.concatenate(parts)

    def _score(self, inputs: StepInputs, party: Computation) -> Records:
        request = inputs.request
        examples, objective = self._examples(inputs)
        kept = self._files(inputs, TRAINED).load(party, request.round)
        self._files(inputs, SCORED).save(party, request.round, kept, request.best_round)
        opened = {}
        for split in HELD_OUT:
            outputs = self._outputs(inputs, party, kept.model, examples.places[split])
            opened[split] = open_totals(party, objective, outputs, examples.labels[split])
        return {TOTALS: serde.to_record(opened)} if party.index == 0 else {}

    def _release(self, inputs: StepInputs, party: Computation) -> Records:
        request = inputs.request
        self._prepared_for(inputs)  # so every owner has consented to these settings
        if not getattr(inputs.config.exchange, "release_model", False):
            raise InputError("The owners have not consented to releasing the model.")
        models = {
            "best": self._files(inputs, SCORED).load(party, request.best_round),
            "last": self._files(inputs, TRAINED).load(party, request.round),
        }
        if absent := sorted(set(models["last"].owners) - set(inputs.step.owners)):
            raise InputError(
                f"The model was also trained on the data of {', '.join(absent)}, who must consent to its release. "
                "Leave out exchange.release_model, or have them take part."
            )
        opened = grouped({name: kept.model.release(party) for name, kept in models.items()})
        return {messages.PARAMETERS: serde.to_record(opened)} if party.index == 0 else {}

    def _predict(self, inputs: StepInputs, team: Team, owner: OwnerPart | None) -> None:
        prepared = self._prepared_for(inputs)
        if (delivery := inputs.request.delivery) is None:
            raise WireError("the step names no model")
        if (examples := prepared.examples) is not None:
            party = Computation(team.link, team.parties)
            kept = self._given_model(inputs, party, delivery.run, delivery.round)
            outputs = self._outputs(inputs, party, kept.model, np.arange(len(examples.rows)))
            for start, (name, count) in zip(starts_of(examples.counts.values()), examples.counts.items(), strict=True):
                party.open_to(name, outputs[start : start + count])
        if owner and prepared.own:
            opened = take_output(team.link, team.parties, (len(prepared.own.examples), prepared.outputs))
            owner.hold(inputs, prepared.own, opened.view(np.int64))


def round_shape(config: ClientRunConfig, examples: int) -> tuple[int, int]:
    """Return the batch size and the number of steps of a round under `config`, with so many training `examples`."""
    batch_size = getattr(config.trainer, "batch_size", examples)
    return batch_size, config.trainer.steps or config.trainer.epochs * math.ceil(examples / batch_size)


@dataclass(eq=False)
class DatalessParty:
    """A computing party that is no client: the server's, or a process of its own. Give its methods to a `Dispatcher`.

    Attributes:
        participant: Takes its steps.
        inbox: Where its messages arrive.
    """

    participant: Participant
    inbox: Inbox = field(default_factory=Inbox)

    def answer(self, sender: str, payload: bytes) -> bytes:
        """Take the `payload` of shares from the participant at the address `sender`."""
        self.inbox.file(sender, decode(payload))
        return encode(Packet())

    def handle(self, payload: bytes) -> bytes:
        """Return the serialised reply to the serialised Flower message `payload`."""
        message = serde.deserialise(payload)
        try:
            request = messages.read_note(message.content, RoundRequest)
            require_inert(request.plan)
            step = messages.read_note(message.content, Step, STEP)
            inputs = StepInputs(message.content, request, parse(ClientRunConfig, request.plan), step)
            reply = RecordDict(self.participant.take(inputs, self.inbox, None))
        except (FedgraphError, CallError, WireError) as error:
            status = error.status if isinstance(error, FedgraphError) else InputError.status
            return serde.serialise(Message(Error(status, str(error)), reply_to=message))
        return serde.serialise(Message(reply, reply_to=message))
