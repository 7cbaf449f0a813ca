"""The server under `exchange=secure`. It sees totals and scores, and holds a model only if that is released.

It keeps the same checkpoints and journal as any run. Their weights are only the scaling of the inputs.
"""

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedgraph.data.drift.findings import OnDrift
from fedgraph.data.tables.join.narrowing import needs_narrowing
from fedgraph.data.tables.join.resolve import pooled_encoding
from fedgraph.data.tables.schema.model import matches_on_joining, schema_of
from fedgraph.errors import RunError
from fedgraph.federation import messages
from fedgraph.federation.config import ClientRunConfig, RunConfig
from fedgraph.federation.growth import StartingWeights, joint_encoding, starting_weights
from fedgraph.federation.members import check_scoring_members, note_training_members
from fedgraph.federation.messages import Delivery, Introduction, JoinSpec, PartitionStats, Records
from fedgraph.federation.model_file import CLIENTS, ModelFile
from fedgraph.federation.secure.participant import round_shape
from fedgraph.federation.secure.steps import SIZES, SOURCES, TOTALS, StepName
from fedgraph.federation.server import costs, selection, setup
from fedgraph.federation.server.app import Server, is_over
from fedgraph.federation.server.checkpoint import Checkpoint, Progress
from fedgraph.federation.server.client_manager import ClientManager
from fedgraph.federation.server.coordinator import Coordinator, coordinating, with_parties
from fedgraph.federation.server.delivery import predict_only
from fedgraph.graph.array_files import group, grouped
from fedgraph.graph.schema import HELD_OUT, Schema
from fedgraph.models.conv.sign import Sign
from fedgraph.secure.scores import scores_of, sums_of
from fedgraph.settings import pick
from fedgraph.training.modes.secure import SecureExchange
from fedgraph.training.objectives.base import Objective
from fedgraph.training.objectives.label_sums import count_label_sums
from fedgraph.training.weights import Weights
from fedgraph.transport.channel import SERVER_PARTY
from fedgraph.transport.wire import WireError

log = logging.getLogger(__name__)


def server_class(config: RunConfig) -> type[Server]:
    """Return the class that serves a run with this `config`."""
    return SecureServer if config.exchange.on_shares else Server


def predictor(config: ClientRunConfig) -> Callable[..., dict[str, Any]]:
    """Return the function that takes a run with this `config` in which clients only predict. See `predict_only`."""
    return _predict_on_shares if config.exchange.on_shares else predict_only


def _join(coordinator: Coordinator, joint: JoinSpec | None) -> dict[str, PartitionStats]:
    """Have imported tables resolve their cut edges, and return each owner's sizes."""
    if joint is not None and matches_on_joining(joint.encoding):
        coordinator.lay(lambda: coordinator.ask(StepName.MATCH, joint=joint))
    replies = coordinator.lay(lambda: coordinator.ask(StepName.JOIN, joint=joint))
    try:
        return {name: messages.read_note(reply, PartitionStats, SIZES) for name, reply in replies.items()}
    except WireError as error:
        raise RunError(f"A client described itself wrongly: {error}") from None


def _deliver(coordinator: Coordinator, weights: Weights, **fields: Any) -> dict[str, Any]:
    """Open each owner's predictions to it. None writes them until all have checked theirs."""
    records: Records = messages.weight_records(weights)

    def both_steps() -> None:
        coordinator.ask(StepName.PREDICT, records, **fields)
        coordinator.ask(StepName.WRITE, records, **fields)

    coordinator.persist(both_steps)
    return {"bytes": coordinator.take_cost()["bytes"], "missed": {}, "incomplete": {}}


def _predict_on_shares(
    client_manager: ClientManager,
    introduction: Introduction,
    config: ClientRunConfig,
    model: ModelFile,
    absent: set[str],
    on_drift: OnDrift | None,
) -> dict[str, Any]:
    """As `predict_only`. The config's parties hold the model's shares, and no client may be `absent`."""
    weights = model.known_weights(config.network(model.schema).module, config.model.name, model.schema)
    config = with_parties(config.for_schema(model.schema), introduction.clients)
    members = check_scoring_members(model, config, introduction)
    with coordinating(client_manager, config, secrets.token_hex(8), model.states or Path(), None) as coordinator:
        delivery = Delivery(round=model.round, val=model.val, run=model.run)
        coordinator.request = replace(
            coordinator.request, label_sums=model.label_sums, delivery=delivery, on_drift=on_drift, members=members
        )
        joint = None
        if introduction.imported:
            joint = JoinSpec(clients=introduction.clients, encoding=model.schema.encoding)
            coordinator.expect_parties_of(model.clients)
            if needs_narrowing(introduction.schema, model.schema):  # which all must do before any two meet
                coordinator.lay(lambda: coordinator.ask(StepName.ACCEPT, joint=joint))
                if matches_on_joining(introduction.schema.encoding):  # the model's schema may not
                    coordinator.lay(lambda: coordinator.ask(StepName.MATCH, joint=joint))
        _join(coordinator, joint)
        coordinator.prepare(model.schema, weights.buffers)
        return _deliver(coordinator, weights)


@dataclass
class SecureServer(Server):
    """The server of one run on shares. It takes the arguments of `Server`."""

    def __post_init__(self) -> None:
        self.config = with_parties(self.config, self.introduction.clients)

    @cached_property
    def _sent_config(self) -> ClientRunConfig:
        return pick(ClientRunConfig, self._client_config)

    def _main(self, client_manager: ClientManager) -> None:
        self._name_parties_without_data()
        start = self.start
        run = start.progress.run if isinstance(start, Checkpoint) else secrets.token_hex(8)
        earlier = start.states if isinstance(start, ModelFile) else None
        with coordinating(client_manager, self._sent_config, run, self.journal.path / CLIENTS, earlier) as coordinator:
            checkpoint = start if isinstance(start, Checkpoint) else self._first_checkpoint(coordinator, start)
            self._checkpoint = checkpoint
            self.journal.begin(checkpoint)
            try:
                self._take_rounds(coordinator, resumed=checkpoint is start)
            except BaseException as problem:
                self.journal.end(self._checkpoint, *self._model_files(), problem)
                raise
            self.journal.end(self._checkpoint, *self._model_files(), None)

    def _name_parties_without_data(self) -> None:
        """Any name can be such a party's, so this line is what shows that a client's was misspelt."""
        assert isinstance(self.config.exchange, SecureExchange)
        for party in self.config.exchange.computing(self.introduction.clients):
            if party.role == "compute" and party != SERVER_PARTY:
                log.info("%s is in exchange.parties and is no client, so it computes without data.", party.name)

    def _first_checkpoint(self, coordinator: Coordinator, earlier: ModelFile | None) -> Checkpoint:
        """Settle the graph and the totals, and have the parties store the first weights."""
        config = self.config
        assert isinstance(config.model, Sign)
        config.network(self.introduction.schema)  # refuses what the schema cannot serve, before anything is sent
        joint = None
        if self.introduction.imported:
            if earlier:
                coordinator.expect_parties_of(earlier.clients)
                note_training_members(earlier, config, self.introduction)
            encoding = joint_encoding(self.introduction.schema, earlier, partial(self._pooled_encoding, coordinator))
            joint = JoinSpec(clients=self.introduction.clients, encoding=encoding)
        schema = self._schema(joint)
        descriptions = _join(coordinator, joint)

        layout = config.model.layout(schema)
        moments = 3 * (layout.width + layout.edge_width)
        target = config.task.target(schema)
        totals = coordinator.add_up(StepName.MOMENTS, moments + count_label_sums(target))
        label_sums = tuple(totals[moments:].tolist())
        if earlier and target.kind == "regression":
            label_sums = earlier.label_sums
        with_totals = {name: replace(stats, label_sums=label_sums) for name, stats in descriptions.items()}
        setup.check_clients(with_totals, config, schema)
        metric = config.task.deciding_metric(config.objective(schema, label_sums))

        def seeded() -> Weights:
            mean, scale = layout.scaling(totals[:moments].reshape(3, -1))
            return Weights.of(config.network(schema).module).updated({"mean": mean, "scale": scale})

        weights, sources = starting_weights(earlier, config, schema, seeded) if earlier else StartingWeights(seeded())
        records = messages.weight_records(weights)
        records |= messages.optional_record(SOURCES, {} if sources is None else {SOURCES: sources})
        source = earlier.source() if earlier else None
        coordinator.persist(lambda: coordinator.ask(StepName.START, records, source=source))
        progress = Progress.first(coordinator.request.run, self.introduction, joint, descriptions, label_sums, metric)
        scaling = Weights({}, weights.buffers)
        return Checkpoint(progress, scaling, scaling, {})

    def _pooled_encoding(self, coordinator: Coordinator, encoding: dict[str, Any]) -> dict[str, Any]:
        totals = coordinator.add_up(StepName.SCALING, 3 * len(schema_of(encoding).numeric))
        return pooled_encoding(encoding, [totals.reshape(3, -1)])

    def _take_rounds(self, coordinator: Coordinator, resumed: bool) -> None:
        """Train, release and deliver, as far as each is still to do."""
        config = self.config
        progress = self._checkpoint.progress
        releasing = getattr(config.exchange, "release_model", False)
        if is_over(progress, config, self.delivering) and (self._checkpoint.weights.parameters or not releasing):
            return
        schema = self._schema(progress.joint)
        objective = config.objective(schema, progress.label_sums, progress.metric)
        coordinator.request = replace(coordinator.request, label_sums=progress.label_sums)
        if resumed:
            _join(coordinator, progress.joint)
        log.info("The owners' rows are being shared and propagated.")
        coordinator.prepare(schema, self._checkpoint.weights.buffers)
        while not is_over(self._checkpoint.progress, config, delivering=False):
            self._record(*self._round(coordinator, objective))
        if releasing and not self._checkpoint.weights.parameters:
            self._record(self._released(coordinator))
        progress = self._checkpoint.progress
        if self.delivering and progress.delivery is None:
            assert progress.best is not None
            delivery = Delivery(round=progress.best.round, val=progress.best.val, run=progress.run)
            fields = {"round": progress.round, "delivery": delivery, "arm": self.arm}
            delivered = _deliver(coordinator, self._checkpoint.best_weights, **fields)
            self._record(self._checkpoint.with_progress(delivery=delivered))

    def _record(self, checkpoint: Checkpoint, lines: list[dict[str, Any]] | None = None) -> None:
        self.journal.record(checkpoint, lines or [])
        self._checkpoint = checkpoint

    def _round(self, coordinator: Coordinator, objective: Objective) -> tuple[Checkpoint, list[dict[str, Any]]]:
        """Train one round unless the last is done, and score it if that is due. The training loss is not opened."""
        config = self.config
        checkpoint = self._checkpoint
        number = min(checkpoint.progress.round + 1, config.rounds)
        line: dict[str, Any] = {"round": number}
        if training := number > checkpoint.progress.round:
            coordinator.persist(lambda: coordinator.ask(StepName.TRAIN, round=number))
            examples = [stats.examples["train"] for stats in checkpoint.progress.descriptions.values()]
            _, steps = round_shape(config, sum(examples))
            line["train"] = {"loss": None, "clients": int(np.count_nonzero(examples)), "steps": steps}
            scaling = Weights({}, checkpoint.weights.buffers)
            checkpoint = replace(checkpoint, weights=scaling, best_weights=scaling)
            checkpoint = checkpoint.with_progress(round=number, delivery=None)
        if number % config.eval.every == 0 or number == config.rounds:
            checkpoint, scored = self._scored(coordinator, checkpoint, objective)
            line |= {"val": scored.val, "test": scored.test}
        cost = coordinator.take_cost()
        totals = costs.combine(checkpoint.progress.totals, cost)
        return checkpoint.with_progress(line=line | cost, totals=totals), [line | cost] if training else []

    def _scored(
        self, coordinator: Coordinator, checkpoint: Checkpoint, objective: Objective
    ) -> tuple[Checkpoint, selection.RoundScores]:
        progress = checkpoint.progress
        fields: dict[str, Any] = {"round": progress.round, "best_round": progress.best.round if progress.best else 0}
        replies = coordinator.persist(lambda: coordinator.ask(StepName.SCORE, **fields))
        totals = messages.read_arrays(replies[coordinator.parties[0]], TOTALS)
        val = scores_of(totals["val"], objective, None)
        scored = selection.RoundScores(val, scores_of(totals["test"], objective, val), objective, {})
        if selection.leads(scored, progress.best, progress.metric):
            pooled = grouped({split: sums_of(totals[split], objective) for split in HELD_OUT})
            best = selection.best_of(scored, progress.round, progress.metric, [])
            checkpoint = replace(checkpoint, pooled_sums=pooled).with_progress(best=best)
        return checkpoint.with_progress(evaluated=progress.round), scored

    def _released(self, coordinator: Coordinator) -> Checkpoint:
        checkpoint = self._checkpoint
        progress = checkpoint.progress
        assert progress.best is not None
        fields: dict[str, Any] = {"round": progress.round, "best_round": progress.best.round}
        replies = coordinator.persist(lambda: coordinator.ask(StepName.RELEASE, **fields))
        opened = messages.read_arrays(replies[coordinator.parties[0]], messages.PARAMETERS)
        last, best = (Weights(group(opened, name), checkpoint.weights.buffers) for name in ("last", "best"))
        totals = costs.combine(progress.totals, coordinator.take_cost())
        return replace(checkpoint, weights=last, best_weights=best).with_progress(totals=totals)

    def _model_files(self) -> tuple[ModelFile, ModelFile]:
        """The best model and the last."""
        checkpoint = self._checkpoint
        progress = checkpoint.progress
        schema: Schema = self._schema(progress.joint)
        header = (self._client_config, progress.introduction.clients, schema, progress.label_sums)
        last = ModelFile(*header, progress.round, {}, checkpoint.weights.arrays, progress.run)
        if (best := progress.best) is None:
            return last, last
        return replace(last, round=best.round, val=best.val, arrays=checkpoint.best_weights.arrays), last
