"""A task's examples at one client, and the ways to run the network on them.

A task says which examples a client has, and what is to be learned from them.

A trainer decides which batches a client trains on in a round.

How an exchange changes training. A module here that is named after one defines `MODE`.

The settings that decide what a client computes.
"""

import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from pydantic import PlainValidator
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.privacy.gate import CONSENT, Policy
from fedgraph.exchange.privacy.preview import CutSurvey, Disclosure, Marks, count_marks, mark_ends
from fedgraph.exchange.rpc.client import Counters, RpcClient
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import SPLITS, Schema, Target
from fedgraph.graph.views import WHOLE, View
from fedgraph.models.base import Model, Network, models
from fedgraph.registry import Component, Registry
from fedgraph.sampling.base import Fanout, MiniBatch, per_hop
from fedgraph.settings import Count, Natural, Positive, Seconds, Settings, suggest
from fedgraph.task_traits import TaskTraits, traits_of
from fedgraph.training.hardware import Hardware
from fedgraph.training.objectives.base import Objective
from fedgraph.training.objectives.classification import Classification, has_rare_class
from fedgraph.training.objectives.label_sums import label_rows
from fedgraph.training.objectives.multilabel import Multilabel, has_rare_label
from fedgraph.training.objectives.regression import Regression, moments
from fedgraph.training.optimizers import Optimizer, optimizers
from fedgraph.training.prediction import LinkQuery, Predictions

HELD_OUT = ("val", "test")

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, labels) -> the number to minimise


class ModelOrigin(NamedTuple):
    """Where clients kept their state in the run that a starting model comes from, and that model's round."""

    folders: tuple[Path, ...]
    round: int


@dataclass(frozen=True)
class ClientContext:
    """What a client offers a run. `folder` is for the run's state, which is synced to disk if `fsync`.

    `unshown` counts the training examples that `label_sums` leave out, by their owners' policy.
    """

    partition: Partition
    owner: RpcServer
    peers: RpcClient | None
    counters: Counters
    hardware: Hardware
    folder: Path
    fsync: bool
    stopping: threading.Event
    label_sums: tuple[float, ...] = ()
    query: LinkQuery = field(default_factory=LinkQuery)
    origin: ModelOrigin | None = None
    unshown: int = 0
    verbose: bool = False


class TrainBatch(NamedTuple):
    """One step's data. `scales` has a factor for each example's gradient."""

    batch: MiniBatch | None
    inputs: Any
    labels: Tensor
    scales: Tensor | None = None


class EvalOutput(NamedTuple):
    """A row for each example, on the CPU."""

    outputs: Tensor
    labels: Tensor


class TaskData:
    """`partition` is the whole of the client's. The asker's is the part that carries messages."""

    def __init__(self, run: "TrainConfig", context: ClientContext, network: Network) -> None:
        self.run, self.context, self.network, self.partition = run, context, network, context.partition
        self.seed, self.hops, self.device = run.seed, run.model.layers, context.hardware.torch_device()
        self.target = run.task.target(context.partition.schema)
        self.labels = run.task.labels(run, context.partition)
        self.examples = {split: run.task.examples(run, context.partition, split) for split in SPLITS}
        visible = run.exchange.visible(context.owner.viewed(run.task.view(run, context.partition.schema)))
        self.dist_graph = DistGraph(visible, context.peers, network.columns, int(context.hardware.cache_mb * 2**20))
        network.module.to(self.device)

    def loader(self) -> "BatchLoader":
        return self.run.trainer.loader(self, self.examples["train"])

    def weight(self, objective: Objective) -> float:
        """The client's share in an average."""
        return objective.weight(torch.from_numpy(self.labels[self.examples["train"]]))

    def share(self, objective: Objective, prepared: TrainBatch) -> float:
        """What one step's summed loss is divided by."""
        return objective.weight(prepared.labels)

    def begin(self, round_number: int, best_round: int) -> None:
        """Called first for each message of the server, which carries the model of `round_number - 1`."""

    def backward(self, prepared: TrainBatch, loss: Loss, step_seed: int) -> Tensor:
        """Add the gradient of one step's loss to the parameters', and return that loss."""
        outputs = self.network.forward(prepared.inputs, step_seed)
        if prepared.scales is not None:
            outputs = outputs.detach() + prepared.scales.unsqueeze(1) * (outputs - outputs.detach())
        value = loss(outputs, prepared.labels)
        value.backward()
        return value.detach()

    def end_training(self) -> None:
        """Called after a round's last step."""

    def evaluate(self) -> dict[str, EvalOutput]:
        """For those of `HELD_OUT` in which the client has examples."""
        raise NotImplementedError

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        """`val` holds the model's validation scores. `mark_incomplete` asks which rows lack a peer's part."""
        raise NotImplementedError


tasks: Registry["Task"] = Registry("task", "fedgraph.training.tasks")


class Task(Component):
    """Examples are numbered from 0 at each client, in whatever way the task chooses."""

    class_weight: Literal["balanced"] | tuple[Positive, ...] | None
    metric: str | None
    positive: str | None = None
    alert_budget: Positive | None = None

    def __post_init__(self) -> None:
        if self.alert_budget and self.alert_budget > 1 and self.alert_budget % 1:
            raise InputError(
                f"task.alert_budget={self.alert_budget} is neither a share under 1 nor a whole number of alerts."
            )

    @property
    def traits(self) -> TaskTraits:
        """What kind of examples the task has."""
        return traits_of(self.name)

    def target(self, schema: Schema) -> Target:
        """What is learned. Raises `InputError` if this graph does not offer it."""
        raise NotImplementedError

    def view(self, run: "TrainConfig", schema: Schema) -> View:
        return WHOLE

    def labels(self, run: "TrainConfig", partition: Partition) -> np.ndarray:
        """A row for each number that an example may have."""
        raise NotImplementedError

    def examples(self, run: "TrainConfig", partition: Partition, split: str) -> np.ndarray:
        """The numbers of this client's examples in `split`, rising."""
        raise NotImplementedError

    def needs(self, run: "TrainConfig", partition: Partition) -> dict[str, int]:
        """The settings that are too low for this client's examples, each with the least value that would do."""
        return {}

    def network(self, run: "TrainConfig", schema: Schema) -> Network:
        raise NotImplementedError

    def standalone(self, run: "TrainConfig", schema: Schema) -> nn.Module:
        """A module with the network's `state_dict`, for a user to call on PyG's tensors."""
        raise NotImplementedError

    def open(self, run: "TrainConfig", context: ClientContext) -> None:
        """Before the first round: make ready whatever peers will ask this client for."""

    def task_data(self, run: "TrainConfig", context: ClientContext, network: Network) -> TaskData:
        raise NotImplementedError

    def label_sums(self, run: "TrainConfig", partition: Partition) -> list[float]:
        """What `objective` needs to know of the training labels, once summed over all clients. See `label_rows`."""
        target = self.target(partition.schema)
        labels = self.labels(run, partition)[self.examples(run, partition, "train")]
        if target.kind == "class":
            return np.bincount(labels, minlength=len(target.names)).tolist()
        rows = moments(labels)
        return (rows if target.kind == "regression" else rows[[1, 0]]).ravel().tolist()

    def objective(self, schema: Schema, label_sums: tuple[float, ...]) -> Objective:
        target = self.target(schema)
        rows = label_rows(target, label_sums)
        if self.positive is not None and (target.kind, len(target.names)) != ("class", 2):
            raise InputError("task.positive applies only where a node has one of two classes. Leave it out.")
        if target.kind == "regression":
            for setting in ("class_weight", "alert_budget"):
                if getattr(self, setting) is not None:
                    raise InputError(f"task.{setting} needs classes, and these labels are numbers. Leave it out.")
            return Regression(target.names, rows)
        if target.kind == "multilabel":
            positives, known = rows
            weights = self._weights(np.maximum(known - positives, 1) / np.maximum(positives, 1))
            rare = has_rare_label(positives, known)
            return Multilabel(target.names, weights, rare=rare, alert_budget=self.alert_budget)
        (counts,) = rows
        return Classification(
            target.names,
            self._weights((counts.sum() or 1) / (np.count_nonzero(counts) or 1) / np.maximum(counts, 1)),
            rare=has_rare_class(counts),
            positive=self._positive(target.names, counts),
            alert_budget=self.alert_budget,
        )

    def deciding_metric(self, objective: Objective) -> str:
        if self.metric is not None and self.metric not in objective.metrics:
            raise InputError(
                f"task.metric={self.metric} is not reported here. Choose from {', '.join(objective.metrics)}."
            )
        return self.metric or objective.metrics[0]

    def _weights(self, balanced: np.ndarray) -> np.ndarray | None:
        if not isinstance(self.class_weight, tuple):
            return balanced if self.class_weight else None
        if len(self.class_weight) != len(balanced):
            raise InputError(
                f"task.class_weight has {len(self.class_weight)} entries, but there are {len(balanced)} classes."
            )
        return np.array(self.class_weight)

    def _positive(self, names: tuple[str, ...], counts: np.ndarray) -> int:
        """Of two classes the second, unless the first is less than half as frequent."""
        if self.positive is None:
            return 0 if 2 * counts[0] < counts[-1] else 1
        if self.positive not in names:
            hint = suggest(self.positive, list(names))
            raise InputError(f"task.positive={self.positive} is not a class.{hint} Choose {' or '.join(names)}.")
        return names.index(self.positive)


class BatchLoader(Protocol):
    def __len__(self) -> int:
        """Batches in an epoch."""

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        """`steps` batches, running on into further epochs. The same round gives the same batches."""


class Trainer(Component):
    """A round is `steps` batches if that is set, and otherwise `epochs` passes over the examples."""

    epochs: Count
    steps: Count | None

    allows_batch_norm: ClassVar[bool] = True
    reaches_any_node: ClassVar[bool] = False  # whether a batch may hold nodes beyond `model.layers` hops

    def check_labels(self, target: Target) -> None:
        """Raise `InputError` if the settings do not fit these labels."""

    def loader(self, data: Any, examples: np.ndarray) -> BatchLoader:
        """`data` is the task's `TaskData`. `check_with` refuses the tasks that this trainer does not serve."""
        raise NotImplementedError


trainers: Registry[Trainer] = Registry("trainer", "fedgraph.training.trainers")


def require_one_graph(trainer: Trainer, run: Any) -> None:
    if run.task.traits.on_small_graphs:
        raise InputError(f"trainer={trainer.name} samples from one large graph. task=graph needs trainer=packed.")


class ExchangeMode(Component):
    """One option of the `exchange` group: what crosses cut edges, and how that changes training.

    Other code reads the attributes below, and never compares the name. By default, training is left to the task.

    Attributes:
        services: The kinds of RPC that an owner consents to with `allow=<name>`. Empty if clients never call peers.
        serves_by_run: Whether those replies depend on the run's settings, so that peers must wait until they are known.
        in_step: Whether clients compute each layer together, so that all of them take part in every round.
        samples_batches: Whether a client samples its batches and computes every layer on them by itself.
        sends_rows: Whether feature rows, times and weights are sent as they are.
        exact: Whether the model's outputs are those of the pooled graph, however it is partitioned.
        allows_batch_norm: Whether the model may have batch normalisation.
    """

    services: ClassVar[tuple[str, ...]] = ()
    serves_by_run: ClassVar[bool] = False
    in_step: ClassVar[bool] = False
    samples_batches: ClassVar[bool] = False
    sends_rows: ClassVar[bool] = False
    exact: ClassVar[bool] = False
    allows_batch_norm: ClassVar[bool] = True

    @property
    def skips(self) -> bool:
        """Whether a client goes on when a peer is away."""
        return True

    def visible(self, partition: Partition) -> Partition:
        """The part of `partition` that the sampler reads."""
        return partition

    def objections(self, policy: Policy) -> Iterator[str]:
        """The reasons for which an owner with this `policy` refuses the exchange."""
        return iter(())

    def preview(self, run: "TrainConfig", survey: CutSurvey, peer: str) -> tuple[list[Disclosure], Marks]:
        """What a run would send to one peer, and the own nodes that it would tell about. By default, all of them.

        Args:
            run: The run's config.
            survey: The owner's partition, with its cut edges.
            peer: The recipient.
        """
        marks = mark_ends(survey.partition, [], everything=True)
        return [Disclosure(peer, f"whatever exchange={self.name} sends", "each round", count_marks(marks))], marks

    def protection(self, withheld_edges: int) -> dict[str, Any]:
        """Further sections of `summary.json`. `withheld_edges` counts the cut edges that owners kept back."""
        return {}

    def network(self, run: "TrainConfig", schema: Schema) -> Network:
        """The network that `run` trains on graphs of this `schema`."""
        return run.task.network(run, schema)

    def standalone(self, run: "TrainConfig", schema: Schema) -> nn.Module:
        """A module with the `state_dict` of `network`, for a user to call on PyG's tensors."""
        return run.task.standalone(run, schema)

    def task_data(self, run: "TrainConfig", context: ClientContext, network: Network) -> TaskData:
        """The examples of the client `context`, ready to be run through `network`."""
        return run.task.task_data(run, context, network)


class CallingExchange(ExchangeMode):
    """An exchange in which clients call their peers.

    Attributes:
        timeout: The seconds for which a call is retried.
        on_failure: Whether a silent peer fails the round, or is skipped and counted.
    """

    timeout: Seconds
    on_failure: Literal["fail", "skip"]

    @property
    def skips(self) -> bool:
        return self.on_failure == "skip"


_MODES = "fedgraph.training.modes"
# Messages list the exchanges in the order of loading, so the plainest come first.
exchanges: Registry[ExchangeMode] = Registry("exchange", f"{_MODES}.none", f"{_MODES}.features", _MODES)

E = TypeVar("E", bound=type[ExchangeMode])


def register_exchange(name: str) -> Callable[[E], E]:
    """A class decorator that offers an `ExchangeMode` as `exchange=<name>`, and its services under `allow=<name>`."""

    def add(mode: E) -> E:
        for kind in mode.services:
            CONSENT.setdefault(kind, []).append(name)
        return exchanges.register(name)(mode)

    return add


class EvalConfig(Settings):
    every: Count
    fanout: Fanout
    chunk_mb: Positive

    @property
    def estimate(self) -> bool:
        return self.fanout != -1 if isinstance(self.fanout, int) else set(self.fanout) != {-1}


class TrainConfig(Settings):
    seed: Natural
    split_seed: Natural | None = None
    task: Annotated[Task, PlainValidator(tasks.parse)]
    model: Annotated[Model, PlainValidator(models.parse)]
    trainer: Annotated[Trainer, PlainValidator(trainers.parse)]
    optimizer: Annotated[Optimizer, PlainValidator(optimizers.parse)]
    exchange: Annotated[ExchangeMode, PlainValidator(exchanges.parse)]
    eval: EvalConfig
    hooks: tuple[str, ...]

    def __post_init__(self) -> None:
        for setting in list(vars(self).values()):
            if isinstance(setting, Component):
                setting.check_with(self)
        per_hop(self.eval.fanout, self.model.layers, "eval.fanout")

    @property
    def held_out_seed(self) -> int:
        """For the split of edges, and the negatives that they are scored against."""
        return self.seed if self.split_seed is None else self.split_seed

    def network(self, schema: Schema) -> Network:
        """With the run's first weights."""
        return self.exchange.network(self, schema)

    def standalone(self, schema: Schema) -> nn.Module:
        return self.exchange.standalone(self, schema)

    def task_data(self, context: ClientContext) -> TaskData:
        return self.exchange.task_data(self, context, self.network(context.partition.schema))
