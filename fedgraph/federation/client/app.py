"""A client's Flower `ClientApp`: one handler for each type of message from the server.

Peers' requests do not pass through here. A dispatcher hands them to `Client.owner`.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import InitVar, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fedgraph.attribution.explainer import Explainer, check_explainable
from fedgraph.attribution.results import Explanation
from fedgraph.data.checks.suite import check_partition
from fedgraph.data.checks.telling import tell
from fedgraph.data.drift.findings import DriftFinding, OnDrift
from fedgraph.data.listed import listed_edges
from fedgraph.data.tables.join.narrowing import unseen_values
from fedgraph.data.tables.join.resolve import scaling_sums
from fedgraph.data.tables.schema.model import schema_of
from fedgraph.distributed.leader import Leader
from fedgraph.errors import FedgraphError, InputError, RunError
from fedgraph.exchange.kvstore.embeddings import EmbeddingTables, require_all_owners
from fedgraph.exchange.privacy.gate import SHARES
from fedgraph.exchange.rpc.client import Counters, RpcClient
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.federation import data_warnings, messages
from fedgraph.federation.client.baselines import keep_baselines
from fedgraph.federation.client.drift import DriftMonitor
from fedgraph.federation.client.mandate import Mandate
from fedgraph.federation.client.matching import Matcher
from fedgraph.federation.client.membership import in_schema, recall, resolve
from fedgraph.federation.client.policy import Consent, PolicyEnforcer
from fedgraph.federation.client.results import ResultSink
from fedgraph.federation.client.secure import SecureOwner
from fedgraph.federation.client.session import Session, identity_of, method_of
from fedgraph.federation.client.terms import sharing_terms
from fedgraph.federation.client.workers import LeadingSession, check_exchange
from fedgraph.federation.comparison import LOCAL, keep_own_scores
from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.corruption import Tamper
from fedgraph.federation.flower import serde
from fedgraph.federation.messages import Delivery, ModelSource, PartitionStats, Records, RoundRequest, RoundStats
from fedgraph.federation.model_file import ModelFile, state_of
from fedgraph.federation.secure import steps
from fedgraph.federation.secure.participant import Participant, StepInputs
from fedgraph.federation.state_files import own_model, run_folder
from fedgraph.federation.updates.secure import Masker
from fedgraph.graph.findings import Finding
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import SPLITS
from fedgraph.graph.small import own_counts
from fedgraph.machine import OUT_OF_MEMORY, is_out_of_memory
from fedgraph.models.conv.sign import Sign
from fedgraph.settings import parse, require_inert
from fedgraph.training.context import ClientContext, ModelOrigin
from fedgraph.training.hardware import Hardware
from fedgraph.training.inference import check_embeddings
from fedgraph.training.loop import make_hook
from fedgraph.training.modes.base import CallingExchange
from fedgraph.training.prediction import LinkQuery, Predictions
from fedgraph.training.references.scoring import own_scores, reference_scores, reference_sums, references_for
from fedgraph.training.weights import Arrays
from fedgraph.transport.channel import CallError, Channel, Party
from fedgraph.transport.relay_client import RelayClient
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)


class EarlierStates(NamedTuple):
    """The state folders of the run that made the model from which this run starts.

    Attributes:
        own: This client's folder in that run.
        readable: All the folders that it may read.
    """

    own: Path
    readable: tuple[Path, ...]


@dataclass(eq=False)
class Client:
    """One organisation's part in a federation, the same in a simulation and as a process.

    Give `handle` and `owner.answer` to a `Dispatcher`, which calls them for the server and for peers.

    Args:
        opened: The client's partition.
        consent: What its owner allows.
        hardware: Its device, threads and cache size.
        folder: Its state folder, apart from the partition.
        channel: Carries its requests to peers.
        counters: The totals that it reports with each round.
        restartable: Whether it stores all that it needs after a crash, and syncs that to disk.
        verbose: Whether it logs its rounds and errors.
        results: Takes the finished model and the predictions. With None, it makes no predictions.
        earlier: Where the state behind a starting model is, if not in `folder`.
        on_drift: Whether gross drift stops a restartable client's daily job. None leaves that to the server.
        uplink: Its connection to the server, which knows the other participants' keys. None in a simulation.
        mandate: In a job of a standing server, what the owner approved.
        tamper: Spoils its updates, if it is a simulation's corrupt client.
        workers: Leads its further workers, if it has any.

    Attributes:
        enforcer: Holds each run to the owner's consent.
        gate: The enforcer's gate, which has the current run.
        partition: The partition, with the columns that the owner withholds blank.
        name: The client's name.
        round: The round of the server's latest message.
        undelivered: Why the latest predictions could not be made, if they could not.
        owner: Answers peers.
        failure: The exception that the latest message ended with, if it did. It never leaves the process.
    """

    opened: InitVar[Partition]
    consent: InitVar[Consent]
    hardware: Hardware
    folder: Path
    channel: Channel
    counters: Counters = field(default_factory=Counters)
    restartable: bool = False
    verbose: bool = False
    results: ResultSink | None = None
    earlier: EarlierStates | None = None
    on_drift: OnDrift | None = None
    uplink: RelayClient | None = None
    mandate: Mandate | None = None
    tamper: Tamper | None = None
    workers: Leader | None = None

    def __post_init__(self, opened: Partition, consent: Consent) -> None:
        attach = partial(EmbeddingTables.attach, folder=self.folder, fsync=self.restartable, counters=self.counters)
        self.enforcer = PolicyEnforcer(opened, consent, self.folder, self.restartable, attach, self.mandate)
        self.gate = self.enforcer.gate
        self.partition = self.gate.partition
        self.name = opened.name
        self.round = 0
        self.undelivered: str | None = None
        self.failure: Exception | None = None
        self._matcher = Matcher(self.gate, self.folder if self.restartable else None) if self.gate.matches else None
        recalling = opened.pending and self.restartable
        self._membership = recall(self.partition, self.folder, self._matcher) if recalling else None
        self.owner = RpcServer(self.partition, self.gate)
        self.owner.serve(self._membership.partition if self._membership else self.partition)
        self._parsed: tuple[dict[str, Any], ClientRunConfig] | None = None
        self._findings: list[Finding] = []
        self._imported = self.partition
        self._narrowed_for: str | None = None
        self._drift = DriftMonitor(self.partition, self.folder, self.on_drift, consent.policy.shows_metrics)
        self._stopping = threading.Event()
        self._app = ClientApp()
        self._app.query("scaling")(partial(self._answer, self._scaling))
        self._app.query("narrow")(partial(self._answer, lambda *_: {}))  # `_accept` does it
        self._app.query("inputs")(partial(self._answer, self._input_sums))
        self._app.query("match")(partial(self._answer, self._matching))
        self._app.query("describe")(partial(self._answer, self._describe))
        self._app.query("keys")(partial(self._answer, self._keys))
        self._app.query("secure")(partial(self._answer, self._secure))
        self._app.train()(partial(self._answer, self._work))
        self._app.evaluate()(partial(self._answer, self._work))
        self._app.evaluate("predict")(partial(self._answer, self._predict))
        self._app.evaluate("reference")(partial(self._answer, self._reference))

    def handle(self, payload: bytes) -> bytes:
        """Return the serialised reply to the serialised Flower message `payload`. For one thread at a time."""
        reply = self._app(serde.deserialise(payload), serde.empty_context())
        return self.enforcer.release(serde.serialise(reply))

    def close(self) -> None:
        """Have the work under way stop, and refuse further messages."""
        self._stopping.set()

    def _answer(self, handler: Callable[..., Records], message: Message, context: Context) -> Message:
        """Run `handler`. An error becomes a reply whose code is the exit status that it calls for."""
        self.failure = None
        try:
            if self._stopping.is_set():
                raise RunError(f"{self.name} is shutting down.")
            request = messages.read_note(message.content, RoundRequest)
            config = self._accept(message, request)
            # The other messages have replies that a run on shares must not give.
            if config.exchange.on_shares != (message.metadata.message_type == steps.MESSAGE_TYPE):
                raise InputError(f"{self.name} answers no such message under exchange={config.exchange.name}.")
            return serde.reply(serde.record_dict(handler(message, request, config)), message)
        except (FedgraphError, CallError, WireError) as error:
            self.failure = error
            failure = Error(error.status if isinstance(error, FedgraphError) else InputError.status, str(error))
            level = logging.WARNING if self.verbose and not self._stopping.is_set() else logging.DEBUG
            log.log(level, "Round %d: %s: %s", self.round, self.name, error)
        except Exception as error:
            self.failure = error
            failure = self._unexpected(error)
        if message.metadata.message_type == messages.PREDICT:
            self.undelivered = failure.reason
        return Message(failure, reply_to=message)

    def _unexpected(self, error: Exception) -> Error:
        """Log an error whose text could quote the owner's data, and return what the server is told of it."""
        if is_out_of_memory(error):
            log.log(logging.WARNING if self.verbose else logging.DEBUG, "Round %d: %s", self.round, OUT_OF_MEMORY)
            # A deployment may go on without this client. Simulated ones share their memory.
            return Error(RunError.status if self.restartable else InputError.status, OUT_OF_MEMORY)
        if not self._stopping.is_set():
            log.exception("Round %d: %s raised.", self.round, self.name)
        if not self.restartable:  # a simulation's server and clients have one user
            return Error(RunError.status, f"It raised {error!r:.500}.")
        return Error(RunError.status, f"It raised {type(error).__name__}; its log has the details.")

    def _accept(self, message: Message, request: RoundRequest) -> ClientRunConfig:
        """Parse the run's config, and check it against the owner's consent and the results that the owner wants."""
        self.round = request.round
        if self._parsed is None or self._parsed[0] != request.plan:
            require_inert(request.plan)
            self._parsed = (request.plan, parse(ClientRunConfig, request.plan))
        _, config = self._parsed
        if self.mandate:
            self.mandate.check(message, request, config, self.partition.schema)
        self.enforcer.accept(request, config)
        if self.workers is not None:
            check_exchange(config, self.name)
        self._narrow(request, config)
        if self._matcher is not None and config.exchange.services:
            self._matcher.enter()
        typed = len(self.partition.schema.nodes) > 1 or len(self.partition.schema.edges) > 1
        if self.results and self.results.embeddings and config.task.traits.on_nodes and not typed:
            check_embeddings(config.model)
        if self.results and not config.task.traits.holds_out_edges and self.results.query != LinkQuery():
            raise InputError(f"{self.name} has pairs= or top=, which are for task=link. Leave that out.")
        if self.results and self.results.explain:
            query = self.results.query
            check_explainable(config, self.partition.schema, query, pooled=len(query.together) == 1)
        # Counts of the set-up, or of a message that failed, are not this message's.
        if late := self.counters.take().get("late_pushes"):
            self.counters.add("late_pushes", late)
        return config

    def _narrow(self, request: RoundRequest, config: ClientRunConfig) -> None:
        """Take imported tables into the run's schema, before a peer meets them, and warn of what the model lacks."""
        if request.joint is None or not self.partition.pending or self._narrowed_for == request.run:
            return
        self._imported = in_schema(self.partition, request.joint)
        self.owner.store(self._imported)
        self._narrowed_for = request.run
        if self._imported is not self.partition:
            for sentence in unseen_values(self.partition, schema_of(request.joint.encoding)):
                tell(sentence)
        if request.members and self.verbose:
            for sentence in request.members.notices(config.exchange.keeps_outside_edges(request.joint.encoding)):
                tell(sentence)

    def _scaling(self, message: Message, request: RoundRequest, config: ClientRunConfig) -> Records:
        """The sums from which the server pools the scaling of imported tables."""
        return {messages.SUMS: serde.to_record({messages.SUMS: scaling_sums(self.partition)})}

    def _input_sums(self, message: Message, request: RoundRequest, config: ClientRunConfig) -> Records:
        """The sums from which the server pools the scaling of `model=sign`. A client that trains alone keeps them."""
        if not isinstance(config.model, Sign) or not config.exchange.samples_batches or method_of(request).own_best:
            raise InputError(f"{self.name} sends no sums of its inputs in a run with these settings.")
        context = self._context(request, config)
        schema = context.partition.schema
        visible = config.exchange.visible(context.owner.viewed(config.task.view(config, schema)))
        return {messages.SUMS: serde.to_record({messages.SUMS: config.model.layout(schema).input_sums(visible)})}

    def _matching(self, message: Message, request: RoundRequest, config: ClientRunConfig) -> Records:
        """Find the ids that the peers hold too. The server learns nothing of them."""
        self._match(request, config)
        return {}

    def _describe(self, message: Message, request: RoundRequest, config: ClientRunConfig) -> Records:
        """Check that the run's components are registered here, resolve any cut edges, and report the partition's
        counts.
        """
        for name in config.hooks:
            make_hook(name)
        self.enforcer.check_payload(method_of(request))
        self._join(request, config)
        partition = self._joined(request)
        counts = zip(partition.clients, partition.edges_by_owner().tolist(), strict=True)
        context = self._context(request, config)
        config.task.open(config, context)
        partition = context.partition
        self.gate.run.state[EmbeddingTables].set_up()
        nodes, graphs = own_counts(partition)
        description = PartitionStats(
            nodes=nodes,
            graphs=graphs,
            needs=config.task.needs(config, partition),
            edges_from={name: count for name, count in counts if count},
            examples={split: len(config.task.examples(config, partition, split)) for split in SPLITS},
            label_sums=tuple(config.task.label_sums(config, partition)),
            joined=self._membership.counts if self._membership else {},
            holds=messages.HOLD in message.content or None,
        )
        # Joining has logged these here, which in a simulation is the server's log too.
        of_joining = self._membership.warnings if self._membership and self.restartable else ()
        told = self.enforcer.warnings([Finding(text=text) for text in of_joining])
        if not data_warnings.is_wished(message.content):
            return messages.note(self.enforcer.description(description)) | data_warnings.record(told)
        findings = check_partition(partition, config.task.traits.holds_out_edges)
        if self.restartable and self.partition.pending and not any(description.examples.values()):
            unlabelled = f"{self.name} has no labelled example, so no loss or score covers it. Check its last import."
            findings = [*findings, Finding(text=unlabelled)]  # it may still hold the tables of a daily job
        told += self.enforcer.warnings(findings)
        if self.verbose and findings != self._findings:  # a comparison asks before each of its runs
            self._findings = findings
            for finding in findings:
                tell(finding.text)
        description = replace(description, listed_from=listed_edges(partition), recounts=True)
        return messages.note(self.enforcer.description(description)) | data_warnings.record(told)

    def _join(self, request: RoundRequest, config: ClientRunConfig) -> None:
        """Resolve the cut edges of imported tables, unless that is done for this run."""
        if request.joint is None or (self._membership is not None and self._membership.run == request.run):
            return
        matcher = self._match(request, config)
        peers = self._peers_on_joining(request, config)
        folder = self.folder if self.restartable else None
        outside = config.exchange.keeps_outside_edges(request.joint.encoding)
        self._membership = resolve(
            self._imported, request.run, request.joint, config.seed, peers, folder, outside, matcher
        )
        self.owner.serve(self._membership.partition)

    def _match(self, request: RoundRequest, config: ClientRunConfig) -> Matcher | None:
        """Ask the peers about the own ids, unless that is done for this run. Returns None if the run matches none."""
        if self._matcher is None or (peers := self._peers_on_joining(request, config)) is None:
            return None
        self._matcher.match(peers)
        return self._matcher

    def _peers_on_joining(self, request: RoundRequest, config: ClientRunConfig) -> RpcClient | None:
        if request.joint is None or (peers := self._peers(config, request.joint.clients)) is None:
            return None
        peers.begin_round(request.round, request.absent)
        return peers

    def _secure(self, message: Message, request: RoundRequest, config: ClientRunConfig) -> Records:
        """A step of `exchange=secure`."""
        state = self.gate.run.state
        if SecureOwner not in state:
            uplink = self.uplink
            earlier = self.earlier.own if self.earlier else self.folder
            participant = Participant(self.name, self._send_shares, self.folder, earlier, self._stopping, uplink)
            parts = (self._match, self._join, self._joined, self._disagreements)
            state[SecureOwner] = SecureOwner(participant, self.enforcer, self._drift, self.results, *parts)
        step = messages.read_note(message.content, steps.Step, steps.STEP)
        records = state[SecureOwner].take(StepInputs(message.content, request, config, step))
        if step.name == steps.StepName.ACCEPT:
            self.enforcer.ledger.agree(sharing_terms(self.partition, self.gate.policy, config, step.owners))
        if step.name == steps.StepName.WRITE and request.arm and request.arm.rounds is not None:
            keep_baselines(self.partition, self._joined(request), request, self.hardware, self.folder, self._stopping)
        return records

    def _send_shares(self, to: str, payload: bytes) -> Future[bytes]:
        return self.channel.call(to, self.gate.release(SHARES, Party.at(to), payload))

    def _keys(self, message: Message, request: RoundRequest, config: ClientRunConfig) -> Records:
        """A stage of secure aggregation before or after training."""
        return self.gate.run.get(Masker).keys(message, request)

    def _work(self, message: Message, request: RoundRequest, config: ClientRunConfig) -> Records:
        """A round of training, evaluation or both."""
        session = self._session_for(request, config)
        self._drift.note_training(request.run, self._joined(request), self._disagreements())
        return session.work(message, request, self.gate.run.get(Masker))

    def _predict(self, message: Message, request: RoundRequest, config: ClientRunConfig) -> Records:
        """Score the own examples with a finished model. For a comparison or a recount, only evaluate it."""
        recounting = messages.RECOUNT in message.content
        if (delivery := request.delivery) is None or (self.results is None and not recounting):
            raise RunError("It was not set up to keep predictions.")
        session = self._session_for(request, config)
        if delivery.own:
            weights = session.initial_weights.updated(self._own_model(delivery, request.run))
        else:
            weights = messages.read_weights(message.content)
        state = state_of(session.module, session.check(weights, session.initial_weights))
        session.begin(request)
        if recounting:
            counts = self.enforcer.decisions(session.loop.count_decisions(delivery.val))
            return messages.note(RoundStats(counts=self.counters.take())) | {messages.RECOUNT: serde.to_record(counts)}
        assert self.results is not None
        if request.arm is not None:
            sums = session.loop.evaluate()
            scores = {split: session.objective.scores(found, delivery.val) for split, found in sums.items()}
            if request.arm.name == LOCAL:
                scores = own_scores(session.objective, sums)
            keep_own_scores(self.folder, self.name, request.arm, config.task.deciding_metric(session.objective), scores)
            return messages.note(RoundStats(counts=self.counters.take()))
        graph = self._joined(request)
        folder = run_folder(self.folder, request.run)
        trained_on = (request.plan, request.trained_by(graph.clients), graph.schema, request.label_sums)
        model = ModelFile(*trained_on, delivery.round, delivery.val, state)
        ending = delivery.run == request.run
        if ending:  # the model is kept even if it cannot score, and a daily job that stops replaces nothing
            self._keep_model(folder, model, delivery)
        predictions = self.gate.run.state.pop(Predictions, None) or self._score(session, request, config)
        if messages.HOLD in message.content:
            self.gate.run.state[Predictions] = predictions
            self.undelivered = "The server never told it to write them."
            return messages.note(RoundStats(counts=self.counters.take()))
        if ending:
            self._drift.note_alerts(request.run, session.objective, predictions)
        else:
            self._keep_model(folder, model, delivery)
        self.results.keep_predictions(folder, predictions)
        if self.results.explain:
            self.results.keep_explanations(folder, self.gate.run.state.pop(Explanation))
        self.undelivered = None
        if predictions.incomplete is not None:
            self.counters.add("incomplete", int(predictions.incomplete.sum()))
        return messages.note(RoundStats(counts=self.counters.take()))

    def _reference(self, message: Message, request: RoundRequest, config: ClientRunConfig) -> Records:
        """Score one of a comparison's references on the own examples. The owner's policy decides what is shown."""
        session = self._session_for(request, config)
        # References give logits, whatever the model.
        objective = config.task.objective(session.data.partition.schema, request.label_sums)
        if request.arm is None or request.arm.name not in references_for(self.partition.schema):
            raise RunError("It has no such reference for its data.")
        sums = reference_sums(request.arm.name, session.data, objective)
        if self.restartable:
            scores = reference_scores(request.arm.name, objective, session.data.target.kind, sums)
            keep_own_scores(self.folder, self.name, request.arm, config.task.deciding_metric(objective), scores)
        return {split: serde.to_record(found) for split, found in self.enforcer.evaluation(sums, objective).items()}

    def _score(self, session: Session, request: RoundRequest, config: ClientRunConfig) -> Predictions:
        """The predictions. A deployed client holds new data to the model's, which `predict` does for simulated ones."""
        assert request.delivery is not None and self.results is not None
        checking = self.restartable and request.delivery.run != request.run
        schema = self._joined(request).schema
        if checking:
            self._drift.check_inputs(request, schema, self._disagreements())
        mark_incomplete = isinstance(config.exchange, CallingExchange) and config.exchange.skips
        explainer = Explainer(session.data, session.objective, request.delivery.val) if self.results.explain else None
        with explainer.recording() if explainer else nullcontext():
            predictions = session.loop.predict(request.delivery.val, self.results.embeddings, mark_incomplete)
        if checking:
            self._drift.check_alerts(request, schema, session.objective, predictions)
        if explainer and self.results.explain:  # now, while it still has what its peers sent
            self.gate.run.state[Explanation] = explainer.explain(predictions, self.results.explain)
        return predictions

    def _keep_model(self, folder: Path, model: ModelFile, delivery: Delivery) -> None:
        assert self.results is not None
        if self.restartable:
            self._drift.keep(delivery)
        self.results.keep_model(folder, model)

    def _disagreements(self) -> tuple[DriftFinding, ...]:
        return self._membership.disagreements if self._membership else ()

    def _own_model(self, delivery: Delivery, run: str) -> Arrays:
        """The personal model that this client stored, in the run `run` or in an earlier one."""
        ending = delivery.run == run
        folder = self.earlier.own if self.earlier and not ending else self.folder
        try:
            return own_model(folder, self.name, delivery.run, delivery.round)
        except InputError as error:  # at the end of a run, that must not fail it for the others
            raise (RunError(str(error)) if ending else error) from None

    def _joined(self, request: RoundRequest) -> Partition:
        """The partition with its cut edges, which imported tables have only once they are resolved for this run."""
        if not self.partition.pending:
            return self.partition
        if self._membership is None or self._membership.run != request.run:
            raise RunError(
                f"{self.name} has not resolved its cut edges for this run: its state folder or its tables are new. "
                "Restarting the server with resume=true resolves them again."
            )
        return self._membership.partition

    def _peers(self, config: ClientRunConfig, clients: tuple[str, ...]) -> RpcClient | None:
        if not isinstance(config.exchange, CallingExchange):
            return None
        view = config.task.view(config, self.partition.schema)
        half = config.compression.features == "half"
        return RpcClient(self.channel, self.gate, clients, config.exchange, self.counters, self._stopping, view, half)

    def _context(self, request: RoundRequest, config: ClientRunConfig) -> ClientContext:
        lent = ClientContext(
            self._joined(request),
            self.owner,
            self._peers(config, self._joined(request).clients),
            self.counters,
            self.hardware,
            run_folder(self.folder, request.run),
            self.restartable,
            self._stopping,
            request.label_sums,
            self.results.query if self.results else LinkQuery(),
            self._origin(request.source) if request.source else None,
            request.unshown or 0,
            verbose=self.verbose,
        )
        return config.exchange.context(lent)

    def _origin(self, source: ModelSource) -> ModelOrigin:
        own, readable = self.earlier or (self.folder, (self.folder,))
        states = (own,) if source.own else readable
        number = (source.own or {}).get(self.name, source.round)
        folders = tuple(run_folder(state, source.run) for state in states)
        if self.earlier and not source.own:
            require_all_owners(folders)
        return ModelOrigin(folders, number)

    def _session_for(self, request: RoundRequest, config: ClientRunConfig) -> Session:
        state = self.gate.run.state
        if Session not in state or state[Session].identity != identity_of(request):
            state.pop(Session, None)  # so that two are never in memory together
            context = self._context(request, config)
            if self.workers is None:
                self.hardware.use_threads(len(context.partition.clients))
                state[Session] = Session(request, config, context, self.enforcer, self.tamper)
            else:
                self.workers.act_for(self.gate, self.channel, self.counters)
                state[Session] = LeadingSession(request, config, context, self.enforcer, self.workers)
        ending = bool(request.delivery and request.delivery.run == request.run and request.delivery.round)
        state[EmbeddingTables].begin(self.name, trained=ending or request.last_trained > 0, under_way=request.round > 1)
        return state[Session]
