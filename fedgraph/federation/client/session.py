"""A client's part in the rounds of one run: it reads the model, evaluates it, trains, and encodes its update."""

import logging
import math

from flwr.app import ConfigRecord, Message

from fedgraph.errors import InputError
from fedgraph.federation import messages
from fedgraph.federation.client.policy import PolicyEnforcer
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.corruption import Tamper
from fedgraph.federation.flower import serde
from fedgraph.federation.messages import Records, RoundRequest, RoundStats
from fedgraph.federation.model_file import state_of
from fedgraph.federation.state_files import OWN_MODEL, STATE, RoundFiles
from fedgraph.federation.strategies.adapter import BY_CONFIG, FlowerMethod
from fedgraph.federation.strategies.base import Method, strategies
from fedgraph.federation.strategies.round_context import ClientInputs, LocalUpdate
from fedgraph.federation.updates import make_codec
from fedgraph.federation.updates.codec import Outgoing
from fedgraph.federation.updates.secure import Masker
from fedgraph.graph.array_files import group
from fedgraph.settings import require_inert
from fedgraph.training.context import ClientContext
from fedgraph.training.loop import FitResult, TrainLoop
from fedgraph.training.weights import Arrays, Weights
from fedgraph.workers import end_stage, own_clock

log = logging.getLogger(__name__)


def identity_of(request: RoundRequest) -> object:
    """Return what a `Session` is made from. A request that differs in it needs a new one.

    Args:
        request: The note in a message from the server.
    """
    return request.run, request.plan, request.label_sums, request.method, request.unshown


def method_of(request: RoundRequest) -> Method:
    """Return the method that a client trains by, or raise `InputError` if it is not registered here.

    Args:
        request: The note in a message from the server. It names no method if the strategy is one of Flower's.
    """
    if request.method in (None, BY_CONFIG):
        return FlowerMethod(name="flower")
    require_inert(request.method)
    method = strategies.parse(request.method)
    if isinstance(method, FlowerMethod):
        raise InputError(f"strategy={method.name} is a method at the server, and not on this machine.")
    return method


class Session:
    """What a client keeps in memory for as long as the run and its config stay the same. `work` takes one round.

    Each round starts from the state after the last update that the server took, so a round that is repeated
    gives the same reply, and one that came too late leaves no trace.

    Args:
        request: The note in the first message that the session serves.
        config: The run's config, from that note.
        context: The client's partition, peers, hardware and folder.
        enforcer: Decides what the replies may show.
        tamper: Spoils the updates of a simulation's corrupt client.

    Attributes:
        identity: `identity_of(request)`.
        data: The task's examples and the model.
        objective: The loss and the metrics.
        loop: Trains, evaluates and predicts with `module`.
        module: The model.
        initial_weights: The weights that the seed gives.
    """

    def __init__(
        self,
        request: RoundRequest,
        config: ClientRunConfig,
        context: ClientContext,
        enforcer: PolicyEnforcer,
        tamper: Tamper | None = None,
    ) -> None:
        self._config = config
        self._context = context
        self._enforcer = enforcer
        self._tamper = tamper
        self.identity = identity_of(request)
        self.data = config.task_data(context)
        self.objective = config.objective(context.partition.schema, request.label_sums)
        self.loop = self._make_loop()
        self.module = self.data.network.module
        self.initial_weights = Weights.of(self.module)
        self._method = method_of(request)
        enforcer.check_payload(self._method)
        self._local = self._method._local_names(self.module)
        self._shared = self.initial_weights.without(self._local)
        self._states = RoundFiles(context.folder, STATE, context.fsync)
        personal = self._method._is_personal(self._local)
        self._own_models = RoundFiles(context.folder, OWN_MODEL, context.fsync) if personal else None
        self._held: tuple[int, Arrays] = (-1, {})  # the round of the latest message, and its parameters

    def work(self, message: Message, request: RoundRequest, masker: Masker) -> Records:
        """Take one round, and return the records of the reply.

        Args:
            message: Of the type train or evaluate. One that trains may evaluate first.
            request: The note in that message.
            masker: The client's keys for secure aggregation.
        """
        content = message.content
        counters = self._context.counters
        codec = make_codec(self._config, masker)
        training = message.metadata.message_type == messages.TRAIN
        if training:
            codec.check_request(message, request)
        sent = self.check(codec.read_model(content, request.round, self._held), self._shared)
        if self._config.compression.model != "none":  # the next message may hold only the change to it
            self._held = (request.round, sent.parameters)

        self.begin(request)
        read_state = self._states.take if training else self._states.at
        state_round, state = read_state(request.last_trained) if training or self._own_models else (0, {})
        local = group(state, "local") or messages.read_optional(content, messages.LOCAL)
        weights = (
            self.check(self.initial_weights.updated(local | sent.arrays), self.initial_weights) if self._local else sent
        )
        payload = messages.read_optional(content, messages.PAYLOAD)
        train_config = found if isinstance(found := serde.record_in(content, messages.CONFIG), ConfigRecord) else {}
        inputs = ClientInputs(self.data, self.loop, request.round, weights, state, payload, train_config)

        end_stage()
        records = self._evaluate(inputs, request) if request.evaluate else {}
        if not training:
            return records | messages.note(RoundStats(counts=counters.take()))

        began = own_clock()
        update = self._train(inputs)
        end_stage()
        if self._tamper is not None:
            update = self._tamper(update, sent, request.round)
        weight = self._enforcer.weight(self.loop.weight, self.data)
        records |= codec.encode(Outgoing(update, weight, sent, state, message, request))
        if update.state and state_round < request.last_trained:
            name = self._context.partition.name
            log.warning("Round %d: %s has no state from round %d.", request.round, name, request.last_trained)
            counters.add("lost_states")
        self._states.save(request.round, update.state, request.last_trained)
        counters.add("training_seconds", own_clock() - began)
        return records | messages.note(self._training_stats(update.fits, weight, request.round))

    def begin(self, request: RoundRequest) -> None:
        """Tell the RPC client and the task's data that a round, or the delivery of a model, begins.

        Args:
            request: The note in the server's message.
        """
        if self._context.peers is not None:
            self._context.peers.begin_round(request.round, request.absent)
        self._begin_data(request.delivery.round + 1 if request.delivery else request.round, request.best_round)

    def check(self, weights: Weights, like: Weights) -> Weights:
        """Return the server's weights in the model's order, or raise `InputError` if they do not fit.

        Args:
            weights: From the server.
            like: Weights with the names, shapes and dtypes that they must have.
        """
        if why := like.mismatch(weights):
            raise InputError(f"The server's model is not the model={self._config.model.name} registered here: {why}.")
        return like.updated(weights.arrays)

    def _make_loop(self) -> TrainLoop:
        return TrainLoop(self.data, self.objective)

    def _begin_data(self, round_number: int, best_round: int) -> None:
        self.data.begin(round_number, best_round)

    def _train(self, inputs: ClientInputs) -> LocalUpdate:
        inputs.weights.load_into(self.module)
        update = self._method._local_update(inputs, self._local)
        self.data.end_training()
        return update

    def _personalise(self, inputs: ClientInputs) -> None:
        self._method._at_client(self._method.personalise, inputs)

    def _evaluate(self, inputs: ClientInputs, request: RoundRequest) -> Records:
        """The metric sums of the model that the last round made, by split. A personal model is also stored."""
        began = own_clock()
        inputs.weights.load_into(self.module)
        if self._method._overrides("personalise"):
            self._personalise(inputs)
            self._begin_data(request.round, request.best_round)  # what it gathered in training there is not the round's
        if self._own_models is not None:
            self._own_models.save(request.round - 1, state_of(self.module, Weights.of(self.module)), request.best_round)
        shown = self._enforcer.evaluation(self.loop.evaluate(), self.objective)
        self._context.counters.add("evaluation_seconds", own_clock() - began)
        return {split: serde.to_record(sums) for split, sums in shown.items()}

    def _training_stats(self, fits: list[FitResult], weight: float, round_number: int) -> RoundStats:
        """The loss is that of the method's first fit."""
        steps = sum(fit.steps for fit in fits)
        if self._context.verbose:
            log.info("Round %d: %s trained for %d steps.", round_number, self._context.partition.name, steps)
        loss = self._enforcer.loss(fits[0].loss if fits and math.isfinite(fits[0].loss) else None)
        counts = self._context.counters.take()
        return RoundStats(weight=weight, loss=loss, steps=steps, flops=self.loop.flops or 0, counts=counts)
