"""A client: it answers its peers from its partition, and the server through a Flower `ClientApp`."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedgraph.errors import FedgraphError, InputError, RunError
from fedgraph.exchange import FeatureExchange
from fedgraph.exchange.asker import Asker
from fedgraph.exchange.gate import ROUND, Gate
from fedgraph.exchange.owner import Owner
from fedgraph.exchange.peers import Peers
from fedgraph.exchange.tally import Tally
from fedgraph.federation import flower, messages
from fedgraph.federation.client_state import ClientState
from fedgraph.federation.messages import Description, Order, Work
from fedgraph.federation.plan import Plan
from fedgraph.files import folder_name
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import SPLITS
from fedgraph.settings import parse, require_inert
from fedgraph.training.hardware import Hardware
from fedgraph.training.hooks import Proximal, make_hook
from fedgraph.training.learner import Learner
from fedgraph.training.weights import Weights
from fedgraph.transport.channel import SERVER, CallError, Channel, Desk
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)

Records = dict[str, Any]


@dataclass(frozen=True)
class _Session:
    """What a client keeps in memory for as long as the run and its plan stay the same."""

    identity: object
    learner: Learner
    peers: Peers | None
    state: ClientState
    blank: Weights


class Client:
    """`durable` waits for the disk when it stores its state, which a simulation need not."""

    def __init__(
        self, partition: Partition, allow: Iterable[str], hardware: Hardware, folder: Path, durable: bool
    ) -> None:
        self.name, self.partition = partition.name, partition
        self.gate, self.tally = Gate(self.name, allow), Tally()
        self.desk = Desk(self.name, self._handle)
        self.channel: Channel | None = None
        self.round = 0
        self._hardware, self._folder, self._durable = hardware, folder, durable
        self._owner = Owner(partition, self.gate)
        self._session: _Session | None = None
        self._stopping = threading.Event()
        self._context = flower.empty_context()
        self.app = ClientApp()
        self.app.query("describe")(self._answering(self._describe))
        self.app.train()(self._answering(self._work))
        self.app.evaluate()(self._answering(self._work))

    def close(self, patience: float = 0) -> None:
        self._stopping.set()
        self.desk.close(patience)

    def _handle(self, sender: str, payload: bytes) -> bytes:
        if sender != SERVER:
            return self._owner.answer(sender, payload)
        reply = self.app(flower.deserialise(payload), self._context)
        return self.gate.release(ROUND, SERVER, flower.serialise(reply))

    def _answering(self, handle: Callable[[Message, Order, Plan], Records]) -> Callable[[Message, Context], Message]:
        """An error becomes a reply whose code is the exit status that it calls for."""

        def answer(message: Message, context: Context) -> Message:
            try:
                order = messages.read_note(message.content, Order)
                self.round = order.round
                require_inert(order.plan)
                plan = parse(Plan, order.plan)
                self.gate.require(plan.exchange.name)
                return Message(RecordDict(handle(message, order, plan)), reply_to=message)
            except (FedgraphError, CallError, WireError) as error:
                status, reason = (
                    error.status if isinstance(error, FedgraphError) else InputError.status,
                    str(error),
                )
                level = logging.WARNING if self._durable and not self._stopping.is_set() else logging.DEBUG
                log.log(level, "Round %d: %s: %s", self.round, self.name, reason)
            except Exception as error:
                log.exception("Round %d: %s raised.", self.round, self.name)
                status, reason = (
                    RunError.status,
                    f"It raised {type(error).__name__}; its log has the details.",
                )
            return Message(Error(status, reason), reply_to=message)

        return answer

    def _describe(self, message: Message, order: Order, plan: Plan) -> Records:
        for name in plan.hooks:
            make_hook(name)
        partition = self.partition
        counts = zip(partition.clients, partition.edges_by_owner().tolist(), strict=True)
        description = Description(
            nodes=sum(nodes.own for nodes in partition.nodes.values()),
            edges_from={name: count for name, count in counts if count},
            examples={split: len(plan.task.examples(partition, split)) for split in SPLITS},
            label_sums=tuple(plan.task.label_sums(partition)),
        )
        return messages.note(description)

    def _work(self, message: Message, order: Order, plan: Plan) -> Records:
        session, weights = self._session_for(order, plan), messages.read_weights(message.content)
        if why := session.blank.mismatch(weights):
            raise InputError(f"The server's model is not the model={plan.model.name} registered here: {why}.")
        self.tally.take()
        if session.peers is not None:
            session.peers.begin_round(order.round, order.absent)
        records: Records = {}
        account: dict[str, Any] = {}
        if order.evaluate:
            began = time.perf_counter()
            records = {split: flower.to_record(sums) for split, sums in session.learner.evaluate(weights).items()}
            self.tally.add("evaluation_seconds", time.perf_counter() - began)
        if message.metadata.message_type == messages.TRAIN:
            began = time.perf_counter()
            trained, account = self._train(session, weights, order, message.content.config_records[messages.CONFIG])
            records |= messages.weight_records(trained)
            self.tally.add("training_seconds", time.perf_counter() - began)
            if self._durable:
                log.info("Round %d: %s trained for %d steps.", order.round, self.name, account["steps"])
        return records | messages.note(Work(**account, counts=self.tally.take()))

    def _train(self, session: _Session, weights: Weights, order: Order, config: Any) -> tuple[Weights, dict[str, Any]]:
        hooks = [Proximal(float(config[messages.PROXIMAL_MU]))] if messages.PROXIMAL_MU in config else []
        if config.get(messages.WANTS_GRADIENT):
            update = session.learner.train(weights, order.round, None, hooks)
        else:
            earlier, state = session.state.before(order.round)
            if earlier < order.last_trained:
                log.warning("Round %d: %s has no state from round %d.", order.round, self.name, order.last_trained)
                self.tally.add("lost_states")
            update = session.learner.train(weights, order.round, state, hooks)
            # One round that overflows must not poison all the later ones.
            session.state.save(order.round, state if update.weights.not_finite() else update.optimizer_state, earlier)
        loss = update.loss if math.isfinite(update.loss) else None
        return update.weights, {
            "weight": update.weight,
            "loss": loss,
            "steps": update.steps,
            "flops": update.flops,
        }

    def _session_for(self, order: Order, plan: Plan) -> _Session:
        identity = (order.run, order.plan, order.label_sums)
        if self._session is None or self._session.identity != identity:
            self._session, schema, hardware = None, self.partition.schema, self._hardware
            hardware.use_threads(len(self.partition.clients))
            network, peers = plan.model.build(schema, plan.seed), None
            if isinstance(plan.exchange, FeatureExchange):
                assert self.channel is not None
                peers = Peers(self.channel, self.gate, plan.exchange, self.tally, self._stopping)
            asker = Asker(plan.exchange.visible(self.partition), peers, network.columns, int(hardware.cache_mb * 2**20))
            objective = plan.task.objective(schema, order.label_sums)
            learner = Learner(plan, network, objective, asker, hardware.torch_device(), self._stopping)
            state = ClientState(self._folder / folder_name(f"run-{order.run:.64}"), self._durable)
            self._session = _Session(identity, learner, peers, state, Weights.of(network.module))
        return self._session
