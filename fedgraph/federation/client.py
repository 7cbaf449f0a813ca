"""A client: it answers its peers from its partition, and the server through a Flower `ClientApp`."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedgraph.data.tables.joining import scaling_sums
from fedgraph.errors import FedgraphError, InputError, RunError
from fedgraph.exchange import CallingExchange
from fedgraph.exchange.embedding_tables import Tables
from fedgraph.exchange.owner import Owner
from fedgraph.exchange.peers import Peers
from fedgraph.exchange.tally import Tally
from fedgraph.federation import flower, messages
from fedgraph.federation.client_state import ClientState
from fedgraph.federation.membership import recall, resolve
from fedgraph.federation.messages import Description, Order, Work
from fedgraph.federation.model_file import ModelFile, state_of
from fedgraph.federation.plan import Plan
from fedgraph.federation.steward import Steward
from fedgraph.federation.terms import Terms
from fedgraph.files import folder_name
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import SPLITS
from fedgraph.settings import parse, require_inert
from fedgraph.training.hardware import Hardware
from fedgraph.training.hooks import Proximal, make_hook
from fedgraph.training.inference import check_embeddings
from fedgraph.training.learner import Learner
from fedgraph.training.prediction import Predictions
from fedgraph.training.weights import Weights
from fedgraph.training.workbench import Site, Workbench
from fedgraph.transport.channel import SERVER, CallError, Channel, Desk
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)

Records = dict[str, Any]


class Results(Protocol):
    """What becomes of a finished model and its predictions. `folder` is the run's, in the state folder."""

    @property
    def embeddings(self) -> bool: ...

    def keep_model(self, folder: Path, model: ModelFile) -> None: ...

    def keep_predictions(self, folder: Path, predictions: Predictions) -> None: ...


@dataclass(frozen=True)
class _Session:
    """What a client keeps in memory for as long as the run and its plan stay the same."""

    identity: object
    learner: Learner
    peers: Peers | None
    state: ClientState
    bench: Workbench
    blank: Weights


class Client:
    """`durable` is for a process of its own: it waits for the disk when it stores its state, and logs its rounds."""

    def __init__(
        self,
        partition: Partition,
        terms: Terms,
        hardware: Hardware,
        folder: Path,
        durable: bool,
        results: Results | None = None,
    ) -> None:
        self.steward = Steward(partition, terms, folder, durable)
        partition = self.steward.partition
        self.name, self.partition = partition.name, partition
        self.gate, self.tally = self.steward.gate, Tally()
        self.desk = Desk(self.name, self.handle)
        self.channel: Channel | None = None
        self.round = 0
        self.undelivered: str | None = None  # why the latest predictions could not be made
        self._hardware, self._folder, self._durable, self._results = hardware, folder, durable, results
        self._membership = recall(partition, folder) if partition.pending and durable else None
        self._owner = Owner(partition, self.gate)
        self._owner.serve(self._membership.partition if self._membership else partition)
        Tables.attach(self._owner.attached, folder, durable, self.tally)
        self._session: _Session | None = None
        self._plan: tuple[dict[str, Any], Plan] | None = None
        self._stopping = threading.Event()
        self._context = flower.empty_context()
        self.app = ClientApp()
        self.app.query("scaling")(self._answering(self._scaling))
        self.app.query("describe")(self._answering(self._describe))
        self.app.train()(self._answering(self._work))
        self.app.evaluate()(self._answering(self._work))
        self.app.evaluate("predict")(self._answering(self._predict))

    def close(self, patience: float = 0) -> None:
        self._stopping.set()
        self.desk.close(patience)

    def handle(self, sender: str, payload: bytes) -> bytes:
        if sender != SERVER:
            return self._owner.answer(sender, payload)
        reply = self.app(flower.deserialise(payload), self._context)
        return self.steward.release(flower.serialise(reply))

    def _answering(self, handle: Callable[[Message, Order, Plan], Records]) -> Callable[[Message, Context], Message]:
        """An error becomes a reply whose code is the exit status that it calls for."""

        def answer(message: Message, context: Context) -> Message:
            try:
                if self._stopping.is_set():
                    raise RunError(f"{self.name} is shutting down.")
                order = messages.read_note(message.content, Order)
                self.round = order.round
                plan = self._plan_of(order)
                self.steward.accept(order, plan)
                if self._results is not None and self._results.embeddings:
                    check_embeddings(plan.model)
                return Message(RecordDict(handle(message, order, plan)), reply_to=message)
            except (FedgraphError, CallError, WireError) as error:
                status, reason = (
                    error.status if isinstance(error, FedgraphError) else InputError.status,
                    str(error),
                )
                level = logging.WARNING if self._durable and not self._stopping.is_set() else logging.DEBUG
                log.log(level, "Round %d: %s: %s", self.round, self.name, reason)
            except Exception as error:
                if not self._stopping.is_set():
                    log.exception("Round %d: %s raised.", self.round, self.name)
                status, reason = (
                    RunError.status,
                    f"It raised {type(error).__name__}; its log has the details.",
                )
            if message.metadata.message_type == messages.PREDICT:
                self.undelivered = reason
            return Message(Error(status, reason), reply_to=message)

        return answer

    def _plan_of(self, order: Order) -> Plan:
        if self._plan is None or self._plan[0] != order.plan:
            require_inert(order.plan)
            self._plan = (order.plan, parse(Plan, order.plan))
        return self._plan[1]

    def _scaling(self, message: Message, order: Order, plan: Plan) -> Records:
        return {messages.SUMS: flower.to_record({messages.SUMS: scaling_sums(self.partition)})}

    def _describe(self, message: Message, order: Order, plan: Plan) -> Records:
        for name in plan.hooks:
            make_hook(name)
        if order.joint is not None and (self._membership is None or self._membership.run != order.run):
            if (peers := self._peers(plan)) is not None:
                peers.begin_round(order.round, order.absent)
            self._membership = resolve(
                self.partition, order.run, order.joint, plan.seed, peers, self._folder if self._durable else None
            )
            self._owner.serve(self._membership.partition)
        partition = self._graph(order)
        counts = zip(partition.clients, partition.edges_by_owner().tolist(), strict=True)
        description = Description(
            nodes=sum(nodes.own for nodes in partition.nodes.values()),
            edges_from={name: count for name, count in counts if count},
            examples={split: len(plan.task.examples(plan, partition, split)) for split in SPLITS},
            label_sums=tuple(plan.task.label_sums(plan, partition)),
            joined=self._membership.counts if self._membership else {},
        )
        return messages.note(self.steward.description(description))

    def _begin(self, message: Message, order: Order, plan: Plan) -> tuple[_Session, Weights]:
        session, weights = self._session_for(order, plan), messages.read_weights(message.content)
        if why := session.blank.mismatch(weights):
            raise InputError(f"The server's model is not the model={plan.model.name} registered here: {why}.")
        self.tally.take()
        if session.peers is not None:
            session.peers.begin_round(order.round, order.absent)
        session.bench.begin(order.delivery.round + 1 if order.delivery else order.round, order.best_round)
        return session, weights

    def _predict(self, message: Message, order: Order, plan: Plan) -> Records:
        if order.delivery is None or self._results is None:
            raise RunError("It was not set up to keep predictions.")
        (session, weights), partition, folder = (
            self._begin(message, order, plan),
            self._graph(order),
            self._run_folder(order),
        )
        number, val, state = order.delivery.round, order.delivery.val, state_of(session.bench.network.module, weights)
        model = ModelFile(order.plan, partition.clients, partition.schema, order.label_sums, number, val, state)
        self._results.keep_model(folder, model)
        flag = session.peers is not None and plan.exchange.skips
        predictions = session.learner.predict(weights, val, self._results.embeddings, flag)
        self._results.keep_predictions(folder, predictions)
        self.undelivered = None
        if predictions.incomplete is not None:
            self.tally.add("incomplete", int(predictions.incomplete.sum()))
        return messages.note(Work(counts=self.tally.take()))

    def _work(self, message: Message, order: Order, plan: Plan) -> Records:
        session, weights = self._begin(message, order, plan)
        records: Records = {}
        account: dict[str, Any] = {}
        if order.evaluate:
            began = time.perf_counter()
            shown = self.steward.evaluation(session.learner.evaluate(weights), session.learner._objective)
            records = {split: flower.to_record(sums) for split, sums in shown.items()}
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
            "weight": self.steward.weight(update.weight, session.bench),
            "loss": self.steward.loss(loss),
            "steps": update.steps,
            "flops": update.flops,
        }

    def _graph(self, order: Order) -> Partition:
        if not self.partition.pending:
            return self.partition
        if self._membership is None or self._membership.run != order.run:
            raise RunError(
                f"{self.name} has not resolved its cut edges for this run: its state folder or its tables are new. "
                "Restarting the server with resume=true resolves them again."
            )
        return self._membership.partition

    def _run_folder(self, order: Order) -> Path:
        return self._folder / folder_name(f"run-{order.run:.64}")

    def _peers(self, plan: Plan) -> Peers | None:
        if not isinstance(plan.exchange, CallingExchange):
            return None
        assert self.channel is not None
        view = plan.task.view(plan, self.partition.schema)
        return Peers(self.channel, self.gate, plan.exchange, self.tally, self._stopping, view)

    def _session_for(self, order: Order, plan: Plan) -> _Session:
        identity = (order.run, order.plan, order.label_sums)
        if self._session is None or self._session.identity != identity:
            self._session, partition, hardware = None, self._graph(order), self._hardware
            hardware.use_threads(len(partition.clients))
            peers, folder = self._peers(plan), self._run_folder(order)
            site = Site(partition, self._owner, peers, self.tally, hardware, folder, self._durable, self._stopping)
            bench = plan.workbench(site)
            learner = Learner(bench, plan.task.objective(partition.schema, order.label_sums))
            state = ClientState(folder, self._durable)
            self._session = _Session(identity, learner, peers, state, bench, Weights.of(bench.network.module))
        return self._session
