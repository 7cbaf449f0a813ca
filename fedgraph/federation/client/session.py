"""A client's part in the rounds of one run: it takes the model, evaluates it, trains, and reports."""

import logging
import math
import time
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict

from fedgraph.errors import InputError
from fedgraph.federation import messages
from fedgraph.federation.client.policy import PolicyEnforcer
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.flower import serde
from fedgraph.federation.messages import RoundRequest, RoundStats
from fedgraph.federation.model_file import state_of
from fedgraph.federation.state_files import OWN_MODEL, STATE, RoundFiles
from fedgraph.federation.strategies.adapter import FlowerMethod
from fedgraph.federation.strategies.base import Method, strategies
from fedgraph.federation.strategies.round_context import ClientInputs
from fedgraph.federation.updates import compressed
from fedgraph.federation.updates.dp import unprotected_buffer
from fedgraph.federation.updates.secure import Masker
from fedgraph.graph.array_files import group
from fedgraph.settings import require_inert
from fedgraph.training.interfaces import ClientContext
from fedgraph.training.loop import FitResult, TrainLoop
from fedgraph.training.weights import Arrays, Weights, flatten, unflatten

log = logging.getLogger(__name__)

Records = dict[str, Any]


def identity_of(order: RoundRequest) -> object:
    return order.run, order.plan, order.label_sums, order.method, order.unshown


def method_of(order: RoundRequest) -> Method:
    if order.method is None:
        return FlowerMethod(name="flower")
    require_inert(order.method)
    method = strategies.parse(order.method)
    if method._client_settings() is None:
        raise InputError(f"strategy={method.name} is a method at the server, and not on this machine.")
    return method


class Session:
    """What a client keeps in memory for as long as the run and its plan stay the same.

    Each round starts from the state after the last update that the server took, so a round that is repeated
    gives the same reply, and one that came too late leaves no trace.
    """

    def __init__(
        self, order: RoundRequest, plan: ClientRunConfig, context: ClientContext, enforcer: PolicyEnforcer
    ) -> None:
        self.identity, self.data = identity_of(order), plan.task_data(context)
        self._plan, self._context, self._enforcer, self._name = plan, context, enforcer, context.partition.name
        self.objective = plan.task.objective(context.partition.schema, order.label_sums)
        self.loop, self.module = TrainLoop(self.data, self.objective), self.data.network.module
        self.blank, self._method = Weights.of(self.module), method_of(order)
        self._local = self._method._local_names(self.module)
        self._shared = self.blank.without(self._local)
        self._states = RoundFiles(context.folder, STATE, context.fsync)
        personal = self._method._is_personal(self._local)
        self._own_models = RoundFiles(context.folder, OWN_MODEL, context.fsync) if personal else None
        self._held: tuple[int, Arrays] = (-1, {})  # the parameters of the latest message, and its round

    def begin(self, order: RoundRequest) -> None:
        if self._context.peers is not None:
            self._context.peers.begin_round(order.round, order.absent)
        self.data.begin(order.delivery.round + 1 if order.delivery else order.round, order.best_round)

    def check(self, weights: Weights, like: Weights) -> Weights:
        """`weights`, in the model's order."""
        if why := like.mismatch(weights):
            raise InputError(f"The server's model is not the model={self._plan.model.name} registered here: {why}.")
        return like.updated(weights.arrays)

    def work(self, message: Message, order: RoundRequest, masker: Masker) -> Records:
        training, content, counters = (
            message.metadata.message_type == messages.TRAIN,
            message.content,
            self._context.counters,
        )
        if training and self._plan.privacy.secure_aggregation:
            masker.require(message, order)
        sent = self._receive(content, order)
        self.begin(order)
        earlier, state = self._states.at(order.last_trained) if training or self._own_models else (0, {})
        local = group(state, "local") or messages.read_optional(content, messages.LOCAL)
        weights = self.check(self.blank.updated(local | sent.arrays), self.blank) if self._local else sent
        records: Records = {}
        account: dict[str, Any] = {}
        if order.evaluate:
            began = time.perf_counter()
            records = self._evaluate(weights, state, content, order)
            counters.add("evaluation_seconds", time.perf_counter() - began)
        if training:
            began = time.perf_counter()
            weights.load_into(self.module)
            inputs = self._inputs(weights, state, content, order)
            update, is_gradient, payload, fitted, kept = self._method._local_update(inputs, self._local)
            self.data.end_training()
            weight = self._enforcer.weight(self.loop.weight, self.data)
            base = None if is_gradient else sent
            self._check_protected(update, sent, payload)
            if self._plan.privacy.secure_aggregation:
                records |= masker.mask(message, order, self._plan.privacy.dp, update, sent, base is None, weight)
            elif self._plan.compression.model != "none" and not sent.mismatch(update):
                packed, kept["residual"] = self._compress(update, base, state.get("residual", 0))
                records |= messages.weight_records(Weights({}, update.buffers))
                records[messages.CHANGE] = serde.to_record(packed)
            else:
                records |= messages.weight_records(update)
            records |= messages.optional_record(messages.PAYLOAD, payload)
            if kept and earlier < order.last_trained:
                log.warning("Round %d: %s has no state from round %d.", order.round, self._name, order.last_trained)
                counters.add("lost_states")
            self._states.save(order.round, kept, order.last_trained)
            account = self._account(fitted, weight, order)
            counters.add("training_seconds", time.perf_counter() - began)
        return records | messages.note(RoundStats(**account, counts=counters.take()))

    def _receive(self, content: RecordDict, order: RoundRequest) -> Weights:
        weights, (number, held) = messages.read_weights(content), self._held
        if messages.CHANGE in content:
            if number == order.round - 1:
                vector, change = flatten(held), messages.read_arrays(content, messages.CHANGE)
                held = unflatten(vector + compressed.decode(change, self._plan.compression.model, len(vector)), held)
            elif number != order.round:
                raise messages.StaleModel(
                    "It does not hold the last round's model, and asks for the whole of this one."
                )
            weights = Weights(held, weights.buffers)
        weights = self.check(weights, self._shared)
        self._held = (order.round, weights.parameters)
        return weights

    def _evaluate(self, weights: Weights, state: Arrays, content: RecordDict, order: RoundRequest) -> Records:
        weights.load_into(self.module)
        if self._method._overrides("personalise"):
            self._method._at_client(self._method.personalise, self._inputs(weights, state, content, order))
            self.data.begin(order.round, order.best_round)  # what it gathered in training there is not the round's
        if self._own_models is not None:
            self._own_models.save(order.round - 1, state_of(self.module, Weights.of(self.module)), order.best_round)
        shown = self._enforcer.evaluation(self.loop.evaluate(), self.objective)
        return {split: serde.to_record(sums) for split, sums in shown.items()}

    def _inputs(self, weights: Weights, state: Arrays, content: RecordDict, order: RoundRequest) -> ClientInputs:
        payload = messages.read_optional(content, messages.PAYLOAD)
        config = content.config_records.get(messages.CONFIG, {})
        return ClientInputs(self.data, self.loop, order.round, weights, state, payload, config)

    def _check_protected(self, update: Weights, sent: Weights, payload: Arrays) -> None:
        privacy = self._plan.privacy
        if privacy.setting and payload:
            raise InputError(f"This method's payload would travel outside {privacy.setting}. Choose another strategy.")
        if privacy.dp.on and (
            changed := [name for name, array in sent.buffers.items() if not np.array_equal(array, update.buffers[name])]
        ):
            raise unprotected_buffer(changed[0])

    def _compress(self, update: Weights, base: Weights | None, residual: Any) -> tuple[Arrays, np.ndarray]:
        kind = self._plan.compression.model
        change = flatten(update.parameters) - (flatten(base.parameters) if base else 0) + residual
        packed = compressed.encode(change, kind)
        return packed, change - compressed.decode(packed, kind, len(change))

    def _account(self, fitted: list[FitResult], weight: float, order: RoundRequest) -> dict[str, Any]:
        """The loss is that of the first spell."""
        steps, loss = sum(one.steps for one in fitted), fitted[0].loss if fitted else math.nan
        if self._context.verbose:
            log.info("Round %d: %s trained for %d steps.", order.round, self._name, steps)
        shown = self._enforcer.loss(loss if math.isfinite(loss) else None)
        return {"weight": weight, "loss": shown, "steps": steps, "flops": self.loop.flops or 0}
