"""An owner's part in the steps of `exchange=secure`: what it checks, what it adds to totals, and what it keeps."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedgraph.data.checks.suite import check_partition
from fedgraph.data.checks.telling import tell
from fedgraph.data.drift.findings import DriftFinding
from fedgraph.data.tables.join.resolve import scaling_sums
from fedgraph.errors import FedgraphError, InputError, error_for
from fedgraph.exchange.services.shares import Inbox, Interrupted
from fedgraph.federation import messages
from fedgraph.federation.client.drift import DriftMonitor
from fedgraph.federation.client.policy import PolicyEnforcer
from fedgraph.federation.client.results import ResultSink
from fedgraph.federation.comparison import keep_own_scores
from fedgraph.federation.messages import PartitionStats, Records, RoundRequest, RoundStats
from fedgraph.federation.model_file import ModelFile
from fedgraph.federation.secure.participant import Participant, StepInputs
from fedgraph.federation.secure.steps import SIZES, StepName
from fedgraph.federation.state_files import run_folder
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import HELD_OUT, SPLITS
from fedgraph.graph.small import own_counts
from fedgraph.models.conv.sign import Sign
from fedgraph.secure.own_data import OwnData
from fedgraph.secure.scores import require_bounded
from fedgraph.training.objectives.base import Sums
from fedgraph.training.prediction import Predictions
from fedgraph.transport.channel import SERVER_PARTY, Party

log = logging.getLogger(__name__)


@dataclass(eq=False)
class SecureOwner:
    """A client in one run on shares.

    Attributes:
        participant: Takes the steps in which shares are sent.
        enforcer: The owner's consent, gate and partition.
        drift: Checks new data against the model's.
        results: Takes the predictions, if the client makes any.
        match: Matches the ids of imported tables with the peers', for a request and its config.
        join: Resolves the cut edges of imported tables for a request and its config.
        joined: Returns the partition in the graph of a request's run.
        disagreements: Returns what joining found on shared edges.
    """

    participant: Participant
    enforcer: PolicyEnforcer
    drift: DriftMonitor
    results: ResultSink | None
    match: Callable[..., object]
    join: Callable[..., None]
    joined: Callable[[RoundRequest], Partition]
    disagreements: Callable[[], Sequence[DriftFinding]]
    _held: tuple[Predictions, dict[str, Sums]] | None = None

    def take(self, inputs: StepInputs) -> Records:
        """Take the step in `inputs`, and return the records of the reply."""
        run = self.enforcer.gate.run
        run.parties = frozenset({SERVER_PARTY, *map(Party.at, inputs.parties)})
        match inputs.step.name:
            case StepName.ACCEPT:
                self._accept(inputs)
            case StepName.MATCH:
                with self._private_errors():
                    self.match(inputs.request, inputs.config)
            case StepName.JOIN:
                with self._private_errors():
                    self.join(inputs.request, inputs.config)
                    return messages.note(self._sizes(inputs), SIZES) | messages.note(RoundStats(counts={}))
            case StepName.WRITE:
                with self._private_errors():
                    self._write(inputs)
            case _:
                with self._private_errors():
                    return self.participant.take(inputs, run.get(Inbox), self)
        return messages.note(RoundStats(counts={}))

    def addends(self, inputs: StepInputs) -> np.ndarray:
        """Return this owner's part of the totals that the step in `inputs` adds up."""
        if inputs.step.name == StepName.SCALING:
            numbers = scaling_sums(self.enforcer.partition).ravel()
        else:
            config = inputs.config
            assert isinstance(config.model, Sign)
            partition = self.joined(inputs.request)
            labels = np.multiply(config.task.label_sums(config, partition), self.enforcer.gate.policy.show_labels)
            viewed = config.task.view(config, partition.schema).of(partition)
            numbers = np.concatenate([config.model.layout(partition.schema).input_sums(viewed).ravel(), labels])
        if not np.isfinite(numbers).all():
            raise InputError(f"A number at {self._name} is NaN, infinite or too large to square. Correct it.")
        return numbers

    def prepare(self, inputs: StepInputs) -> OwnData:
        """Return the data to share in the run of `inputs`. A daily job first holds it to the model's training data."""
        request = inputs.request
        partition = self.joined(request)
        self._held = None
        if request.delivery is None:
            self.drift.note_training(request.run, partition, self.disagreements())
            return OwnData(inputs.config, partition, self._shown_splits())
        if self._is_deployed:
            self.drift.check_inputs(request, partition.schema, self.disagreements())
        return OwnData(inputs.config, partition, ())

    def hold(self, inputs: StepInputs, data: OwnData, outputs: np.ndarray) -> None:
        """Check the `outputs` that the step in `inputs` opened for `data`, and keep them until all may write theirs."""
        request = inputs.request
        assert request.delivery is not None
        schema = self.joined(request).schema
        objective = inputs.config.objective(schema, request.label_sums)
        require_bounded(outputs, objective)
        predictions = data.predictions(outputs, objective, request.delivery.val)
        if self._is_deployed and request.delivery.run != request.run:
            self.drift.check_alerts(request, schema, objective, predictions)
        self._held = (predictions, data.own_sums(outputs, objective) if request.arm else {})

    @property
    def _name(self) -> str:
        return self.enforcer.gate.name

    @property
    def _is_deployed(self) -> bool:
        """In a simulation one user is every party, and the command itself checks the data."""
        return self.participant.uplink is not None

    @property
    def _folder(self) -> Path:
        return self.participant.folder

    def _shown_splits(self) -> tuple[str, ...]:
        return tuple(SPLITS) if self.enforcer.gate.policy.shows_metrics else ("train",)

    @contextmanager
    def _private_errors(self) -> Iterator[None]:
        """An error about the owner's data goes to its own log, and the server hears only that there was one."""
        try:
            yield
        except FedgraphError as error:
            if isinstance(error, Interrupted) or not self._is_deployed:
                raise
            log.error("%s", error)
            raise error_for(
                error.status, f"{self._name} cannot go on, for a reason that only its own log gives."
            ) from None

    def _accept(self, inputs: StepInputs) -> None:
        """The certificates are compared here, as the server need not be trusted to."""
        if self.results and self.results.embeddings:
            raise InputError(
                "Under exchange=secure an owner gets only rounded predictions, since embeddings would show its "
                "neighbours' rows. Leave out embeddings."
            )
        if (uplink := self.participant.uplink) is None:
            return
        holders: dict[bytes, str] = {}
        for address in inputs.parties:
            name = Party.at(address).name
            if (signed := uplink.signed_key_of(address)) is None:
                raise Interrupted(f"{name} is not connected.")
            if (other := holders.setdefault(signed.certified_key(), name)) != name:
                raise InputError(
                    f"{self._name} refuses this run: the computing parties {other} and {name} have certificates for "
                    "one key, and whoever is two parties can read everything. Give each a key of its own."
                )
        log.info("%s gives its shares to %s.", self._name, ", ".join(holders.values()))

    def _sizes(self, inputs: StepInputs) -> PartitionStats:
        """What the server could tell from the lengths of the messages that it relays. Warnings stay with the owner."""
        config = inputs.config
        partition = self.joined(inputs.request)
        if self._is_deployed and inputs.request.delivery is None:
            for finding in check_partition(partition, config.task.traits.holds_out_edges):
                tell(finding.text)
        viewed = config.task.view(config, partition.schema).of(partition)
        stats = PartitionStats(
            nodes=own_counts(partition)[0],
            edges=sum(map(viewed.own_edges, viewed.edges)),
            edges_from={},
            examples={split: len(config.task.examples(config, partition, split)) for split in SPLITS},
            label_sums=(),
            joined={},
        )
        return self.enforcer.description(stats)

    def _write(self, inputs: StepInputs) -> None:
        request = inputs.request
        if self._held is None or (delivery := request.delivery) is None:
            raise Interrupted("It was restarted, and no longer holds its predictions.")
        predictions, sums = self._held
        graph = self.joined(request)
        objective = inputs.config.objective(graph.schema, request.label_sums)
        if request.arm is not None:
            scores = {split: objective.scores(sums[split], delivery.val) for split in HELD_OUT}
            metric = inputs.config.task.deciding_metric(objective)
            keep_own_scores(self._folder, self._name, request.arm, metric, scores)
            return
        assert self.results is not None
        folder = run_folder(self._folder, request.run)
        trained_on = (request.plan, request.trained_by(graph.clients), graph.schema, request.label_sums)
        model = ModelFile(*trained_on, delivery.round, delivery.val, messages.read_weights(inputs.content).arrays)
        if self._is_deployed:
            self.drift.keep(delivery)
        self.results.keep_model(folder, model)
        if delivery.run == request.run:
            self.drift.note_alerts(request.run, objective, predictions)
        self.results.keep_predictions(folder, predictions)
        if self._is_deployed and model.is_shared:
            log.info("The model's file holds only the inputs' scaling. The weights stay in the parties' shares.")
