"""A client: it answers its peers from its partition, and the server through a Flower `ClientApp`."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedgraph.data.tables.join.resolve import scaling_sums
from fedgraph.errors import FedgraphError, InputError, RunError
from fedgraph.exchange.kvstore.embeddings import EmbeddingTables
from fedgraph.exchange.rpc.client import Counters, RpcClient
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.federation import messages
from fedgraph.federation.client.membership import recall, resolve
from fedgraph.federation.client.policy import Consent, PolicyEnforcer
from fedgraph.federation.client.session import Session, identity_of, method_of
from fedgraph.federation.comparison import keep_own_scores
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.flower import serde
from fedgraph.federation.messages import ModelSource, PartitionStats, Records, RoundRequest, RoundStats
from fedgraph.federation.model_file import ModelFile, state_of
from fedgraph.federation.state_files import own_model, run_folder
from fedgraph.federation.updates.secure import Masker
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import SPLITS
from fedgraph.graph.small import own_counts
from fedgraph.settings import parse, require_inert
from fedgraph.training.hardware import Hardware
from fedgraph.training.inference import check_embeddings
from fedgraph.training.interfaces import CallingExchange, ClientContext, ModelOrigin
from fedgraph.training.loop import make_hook
from fedgraph.training.prediction import LinkQuery, Predictions
from fedgraph.transport.channel import CallError, Channel
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)


class ResultSink(Protocol):
    """What becomes of a finished model and its predictions. `folder` is the run's, in the state folder."""

    @property
    def embeddings(self) -> bool: ...

    @property
    def query(self) -> LinkQuery: ...

    def keep_model(self, folder: Path, model: ModelFile) -> None: ...

    def keep_predictions(self, folder: Path, predictions: Predictions) -> None: ...


class EarlierStates(NamedTuple):
    """The state folders of the run that made a starting model: this client's, and all that it may read."""

    own: Path
    readable: tuple[Path, ...]


class Client:
    """A `restartable` client stores all that it needs after a crash, and syncs it. A `verbose` one logs its rounds."""

    def __init__(
        self,
        partition: Partition,
        terms: Consent,
        hardware: Hardware,
        folder: Path,
        channel: Channel,
        counters: Counters,
        *,
        restartable: bool,
        verbose: bool,
        results: ResultSink | None = None,
        earlier: EarlierStates | None = None,
    ) -> None:
        self.counters = counters
        offer_embeddings = partial(EmbeddingTables.attach, folder=folder, fsync=restartable, counters=self.counters)
        self.enforcer = PolicyEnforcer(partition, terms, folder, restartable, offer_embeddings)
        partition = self.enforcer.partition
        self.name, self.partition = partition.name, partition
        self.gate = self.enforcer.gate
        self._channel = channel
        self._verbose = verbose
        self.round = 0
        self.undelivered: str | None = None  # why the latest predictions could not be made
        self._hardware, self._folder, self._restartable, self._results = hardware, folder, restartable, results
        self._membership = recall(partition, folder) if partition.pending and restartable else None
        self.owner = RpcServer(partition, self.gate)
        self.owner.serve(self._membership.partition if self._membership else partition)
        self._earlier = earlier or EarlierStates(folder, (folder,))
        self._plan: tuple[dict[str, Any], ClientRunConfig] | None = None
        self._stopping = threading.Event()
        self._flower_context = serde.empty_context()
        self.app = ClientApp()
        self.app.query("scaling")(self._answering(self._scaling))
        self.app.query("describe")(self._answering(self._describe))
        self.app.query("keys")(self._answering(self._keys))
        self.app.train()(self._answering(self._work))
        self.app.evaluate()(self._answering(self._work))
        self.app.evaluate("predict")(self._answering(self._predict))

    def end_run(self) -> None:
        """Drop all that the current run left in memory, and be ready for another. Call it between messages."""
        self.enforcer.end_run()
        self._membership = None
        self.owner.serve(self.partition)
        self.undelivered = None
        self.counters.take()

    def close(self) -> None:
        self._stopping.set()

    def handle(self, payload: bytes) -> bytes:
        reply = self.app(serde.deserialise(payload), self._flower_context)
        return self.enforcer.release(serde.serialise(reply))

    def _answering(
        self, handle: Callable[[Message, RoundRequest, ClientRunConfig], Records]
    ) -> Callable[[Message, Context], Message]:
        """An error becomes a reply whose code is the exit status that it calls for."""

        def answer(message: Message, context: Context) -> Message:
            try:
                if self._stopping.is_set():
                    raise RunError(f"{self.name} is shutting down.")
                order = messages.read_note(message.content, RoundRequest)
                self.round = order.round
                plan = self._plan_of(order)
                self.enforcer.accept(order, plan)
                typed = len(self.partition.schema.nodes) > 1 or len(self.partition.schema.edges) > 1
                if self._results is not None and self._results.embeddings and plan.task.traits.on_nodes and not typed:
                    check_embeddings(plan.model)
                if self._results and not plan.task.traits.holds_out_edges and self._results.query != LinkQuery():
                    raise InputError(f"{self.name} has pairs= or top=, which are for task=link. Leave that out.")
                left = self.counters.take()  # of the set-up, or of a message that failed
                if late := left.get("late_pushes"):
                    self.counters.add("late_pushes", late)
                return Message(RecordDict(handle(message, order, plan)), reply_to=message)
            except (FedgraphError, CallError, WireError) as error:
                status, reason = (error.status if isinstance(error, FedgraphError) else InputError.status, str(error))
                level = logging.WARNING if self._verbose and not self._stopping.is_set() else logging.DEBUG
                log.log(level, "Round %d: %s: %s", self.round, self.name, reason)
            except Exception as error:
                if not self._stopping.is_set():
                    log.exception("Round %d: %s raised.", self.round, self.name)
                status, reason = (RunError.status, f"It raised {type(error).__name__}; its log has the details.")
            if message.metadata.message_type == messages.PREDICT:
                self.undelivered = reason
            return Message(Error(status, reason), reply_to=message)

        return answer

    def _plan_of(self, order: RoundRequest) -> ClientRunConfig:
        if self._plan is None or self._plan[0] != order.plan:
            require_inert(order.plan)
            self._plan = (order.plan, parse(ClientRunConfig, order.plan))
        return self._plan[1]

    def _scaling(self, message: Message, order: RoundRequest, plan: ClientRunConfig) -> Records:
        return {messages.SUMS: serde.to_record({messages.SUMS: scaling_sums(self.partition)})}

    def _describe(self, message: Message, order: RoundRequest, plan: ClientRunConfig) -> Records:
        for name in plan.hooks:
            make_hook(name)
        method_of(order)
        if order.joint is not None and (self._membership is None or self._membership.run != order.run):
            if (peers := self._peers(plan, order.joint.clients)) is not None:
                peers.begin_round(order.round, order.absent)
            self._membership = resolve(
                self.partition, order.run, order.joint, plan.seed, peers, self._folder if self._restartable else None
            )
            self.owner.serve(self._membership.partition)
        partition = self._graph(order)
        counts = zip(partition.clients, partition.edges_by_owner().tolist(), strict=True)
        plan.task.open(plan, self._context(order, plan))
        nodes, graphs = own_counts(partition)
        description = PartitionStats(
            nodes=nodes,
            graphs=graphs,
            needs=plan.task.needs(plan, partition),
            edges_from={name: count for name, count in counts if count},
            examples={split: len(plan.task.examples(plan, partition, split)) for split in SPLITS},
            label_sums=tuple(plan.task.label_sums(plan, partition)),
            joined=self._membership.counts if self._membership else {},
        )
        return messages.note(self.enforcer.description(description))

    def _keys(self, message: Message, order: RoundRequest, plan: ClientRunConfig) -> Records:
        return self.gate.run.get(Masker).keys(message, order)

    def _work(self, message: Message, order: RoundRequest, plan: ClientRunConfig) -> Records:
        return self._session_for(order, plan).work(message, order, self.gate.run.get(Masker))

    def _predict(self, message: Message, order: RoundRequest, plan: ClientRunConfig) -> Records:
        if (delivery := order.delivery) is None or self._results is None:
            raise RunError("It was not set up to keep predictions.")
        session, partition, folder = self._session_for(order, plan), self._graph(order), self._run_folder(order)
        if not delivery.own:
            weights = messages.read_weights(message.content)
        else:
            ending = delivery.run == order.run
            try:
                own = own_model(self._folder if ending else self._earlier.own, self.name, delivery.run, delivery.round)
            except InputError as error:  # at the end of a run, that must not fail it for the others
                raise (RunError(str(error)) if ending else error) from None
            weights = session.blank.updated(own)
        state = state_of(session.module, session.check(weights, session.blank))
        session.begin(order)
        if order.arm is not None:
            objective, sums = session.objective, session.loop.evaluate()
            scores = {split: objective.scores(found, delivery.val) for split, found in sums.items()}
            keep_own_scores(self._folder, self.name, order.arm, plan.task.deciding_metric(objective), scores)
            return messages.note(RoundStats(counts=self.counters.take()))
        terms = (order.plan, partition.clients, partition.schema, order.label_sums)
        self._results.keep_model(folder, ModelFile(*terms, delivery.round, delivery.val, state))
        mark_incomplete = isinstance(plan.exchange, CallingExchange) and plan.exchange.skips
        predictions = session.loop.predict(delivery.val, self._results.embeddings, mark_incomplete)
        self._results.keep_predictions(folder, predictions)
        self.undelivered = None
        if predictions.incomplete is not None:
            self.counters.add("incomplete", int(predictions.incomplete.sum()))
        return messages.note(RoundStats(counts=self.counters.take()))

    def _graph(self, order: RoundRequest) -> Partition:
        if not self.partition.pending:
            return self.partition
        if self._membership is None or self._membership.run != order.run:
            raise RunError(
                f"{self.name} has not resolved its cut edges for this run: its state folder or its tables are new. "
                "Restarting the server with resume=true resolves them again."
            )
        return self._membership.partition

    def _run_folder(self, order: RoundRequest) -> Path:
        return run_folder(self._folder, order.run)

    def _peers(self, plan: ClientRunConfig, clients: tuple[str, ...]) -> RpcClient | None:
        if not isinstance(plan.exchange, CallingExchange):
            return None
        view, half = plan.task.view(plan, self.partition.schema), plan.compression.features == "half"
        return RpcClient(self._channel, self.gate, clients, plan.exchange, self.counters, self._stopping, view, half)

    def _context(self, order: RoundRequest, plan: ClientRunConfig) -> ClientContext:
        return ClientContext(
            self._graph(order),
            self.owner,
            self._peers(plan, self._graph(order).clients),
            self.counters,
            self._hardware,
            self._run_folder(order),
            self._restartable,
            self._stopping,
            order.label_sums,
            self._results.query if self._results else LinkQuery(),
            self._origin(order.source) if order.source else None,
            order.unshown or 0,
            verbose=self._verbose,
        )

    def _origin(self, source: ModelSource) -> ModelOrigin:
        states = (self._earlier.own,) if source.own else self._earlier.readable
        number = (source.own or {}).get(self.name, source.round)
        return ModelOrigin(tuple(run_folder(state, source.run) for state in states), number)

    def _session_for(self, order: RoundRequest, plan: ClientRunConfig) -> Session:
        state = self.gate.run.state
        if Session not in state or state[Session].identity != identity_of(order):
            state.pop(Session, None)  # so that two are never in memory together
            context = self._context(order, plan)
            self._hardware.use_threads(len(context.partition.clients))
            state[Session] = Session(order, plan, context, self.enforcer)
        return state[Session]
