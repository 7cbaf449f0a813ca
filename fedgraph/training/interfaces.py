"""The interfaces that the training loop is written against, and the config that selects their implementations.

A `Task` says what is learned, and makes each client's `TaskData`: its examples, and the ways to run the network on
them. A `Trainer` decides which batches a round trains on. An `ExchangeMode` says what crosses cut edges. `TrainConfig`
holds one of each and is passed to each, so the five refer to one another and share this file.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import PlainValidator
from torch import Tensor, nn

from fedgraph.data.splits import labelled
from fedgraph.distributed.group import WorkerGroup
from fedgraph.distributed.row_cache import SharedRowFetcher
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.privacy.gate import Policy
from fedgraph.exchange.privacy.preview import CutSurvey, Disclosure, Marks, count_marks, mark_ends
from fedgraph.exchange.rpc.client import RpcClient
from fedgraph.graph.partition import Partition
from fedgraph.graph.schema import KEEPS_OUTSIDE, LABEL, SPLIT, SPLITS, Schema, Target
from fedgraph.graph.views import WHOLE, View
from fedgraph.models.base import Model, Network, models
from fedgraph.models.ops.spmm import tensor
from fedgraph.models.pyg.model import PygModel
from fedgraph.registry import Component, Registry
from fedgraph.sampling.base import Fanout
from fedgraph.settings import Count, Natural, Positive, Settings, Size
from fedgraph.task_traits import TaskTraits, traits_of
from fedgraph.training.batches import BatchLoader, BatchPart, EvalOutput, ForwardPass, Loss, TrainBatch
from fedgraph.training.context import ClientContext
from fedgraph.training.footprint import check_hidden_rows, check_weights
from fedgraph.training.objectives.base import Objective
from fedgraph.training.objectives.classification import Classification
from fedgraph.training.objectives.label_sums import ObjectiveConfig, sum_labels
from fedgraph.training.objectives.margins import Margins
from fedgraph.training.optimizers import Optimizer, optimizers
from fedgraph.training.prediction import Predictions
from fedgraph.training.recording import Recording
from fedgraph.workers import end_stage


class TaskData:
    """A task's examples at one client, and the ways to run the network on them.

    Args:
        run: The run's config.
        context: The client.
        network: The network to run. It is moved to the client's device.

    Attributes:
        partition: The client's whole partition.
        dist_graph: What is sampled from. Its partition is only the part that carries messages.
        labels: See `Task.labels`.
        examples: `Task.examples` for each split.
        recording: If it is set, inference notes there what it reads.
        pools_statistics: Whether workers give the network's batch normalisation the statistics of the whole batch.
    """

    recording: Recording | None = None
    pools_statistics = False

    def __init__(self, run: "TrainConfig", context: ClientContext, network: Network) -> None:
        self.run = run
        self.context = context
        self.network = network
        self.partition = context.partition
        self.seed = run.seed
        self.hops = network.hops or run.model.layers
        self.device = context.hardware.torch_device()
        self.target = run.task.target(context.partition.schema)
        self.labels = run.task.labels(run, context.partition)
        self.examples = {split: run.task.examples(run, context.partition, split) for split in SPLITS}
        visible = run.exchange.visible(context.owner.viewed(run.task.view(run, context.partition.schema)))
        self.dist_graph = self.cached_graph(visible, context.peers)
        network.module.to(self.device)

    @property
    def workers(self) -> WorkerGroup | None:
        """The workers that split the current work. None if this one does it alone, as it does a `recording`."""
        workers = self.context.workers
        return workers if workers is not None and workers.together and self.recording is None else None

    def cached_graph(self, partition: Partition, peers: RpcClient | None) -> DistGraph:
        """The graph of `partition` and `peers`, with a cache of the network's columns that the workers share."""
        size = int(self.context.hardware.cache_mb * 2**20)
        if self.workers is None or peers is None or not size:
            return DistGraph(partition, peers, self.network.columns, size)
        return DistGraph(partition, peers, self.network.columns, size, partial(SharedRowFetcher, self.workers))

    def part_of(self, examples: np.ndarray) -> BatchPart | None:
        """This worker's part of the batch of these `examples`. None if it works alone."""
        if (workers := self.workers) is None:
            return None
        rows = workers.part(len(examples))
        fraction = (rows.stop - rows.start) / len(examples) if workers.rank < len(examples) else 0.0
        return BatchPart(examples, tensor(self.labels[examples], self.device), rows, fraction)

    def loader(self) -> BatchLoader:
        """The loader of the training examples."""
        return self.run.trainer.loader(self, self.examples["train"])

    def weight(self, objective: Objective) -> float:
        """The client's weight in an average of models: that of its training labels under `objective`."""
        return objective.weight(torch.from_numpy(self.labels[self.examples["train"]]))

    def share(self, objective: Objective, batch: TrainBatch) -> float:
        """What the summed loss of `objective` on `batch` is divided by. A part has that of the whole batch."""
        return objective.weight(batch.labels if batch.part is None else batch.part.labels)

    def begin(self, round_number: int, best_round: int) -> None:
        """Called first for each message of the server.

        Args:
            round_number: The message carries the model of the round before this one.
            best_round: The round with the best validation score so far, whose state must be kept.
        """

    def each_example(self) -> Iterator[TrainBatch]:
        """Yield batches that hold each training example once, and are the same at every call."""
        raise NotImplementedError

    def passes(self, batch: TrainBatch, step_seed: int) -> Iterator[ForwardPass]:
        """Run the network on `batch`, by default in one pass. `step_seed` seeds dropout."""
        outputs = self.network.forward(batch.inputs, step_seed)
        if batch.scales is not None:
            outputs = outputs.detach() + batch.scales.unsqueeze(1) * (outputs - outputs.detach())
        yield ForwardPass(outputs, batch.labels)

    def backward(self, batch: TrainBatch, loss: Loss, step_seed: int) -> Tensor:
        """Add the gradient of `loss` on `batch` to the parameters', and return the loss. `step_seed` seeds dropout."""
        values = []
        for outputs, labels, auxiliary, _ in self.passes(batch, step_seed):
            value = loss(outputs, labels) + auxiliary if isinstance(auxiliary, Tensor) else loss(outputs, labels)
            end_stage()
            value.backward()
            values.append(value.detach())
        return sum(values[1:], values[0])

    def end_fit(self, steps: int) -> None:
        """Called after each `TrainLoop.fit`, with the number of `steps` that it took. A round may have several."""

    def end_training(self) -> None:
        """Called after a round's last step."""

    def evaluate(self) -> dict[str, EvalOutput]:
        """Run the network on those splits of `HELD_OUT` in which the client has examples."""
        raise NotImplementedError

    def predict(self, objective: Objective, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        """Predict for all of the client's examples, with labels or without.

        Args:
            objective: Turns outputs into columns.
            val: The model's validation scores.
            embed: Whether to give embeddings too.
            mark_incomplete: Whether to mark the rows whose neighbourhood lacks a peer's part.
        """
        raise NotImplementedError


class Task(ObjectiveConfig):
    """One option of the `task` group: what a client's examples are, and what is learned from them.

    Examples are numbered from 0 at each client, by default as the local ids of the target's nodes.
    """

    @property
    def traits(self) -> TaskTraits:
        """What kind of examples the task has."""
        return traits_of(self.name)

    def target(self, schema: Schema) -> Target:
        """What is learned. Raises `InputError` if this graph does not offer it.

        Args:
            schema: The graph's schema.
        """
        raise NotImplementedError

    def view(self, run: "TrainConfig", schema: Schema) -> View:
        """Which edges carry messages.

        Args:
            run: The run's config.
            schema: The graph's schema.
        """
        return WHOLE

    def labels(self, run: "TrainConfig", partition: Partition) -> np.ndarray:
        """The labels, with a row for each number that an example may have.

        Args:
            run: The run's config.
            partition: The client's whole partition.
        """
        return np.asarray(partition.nodes[self.target(partition.schema).node_type].columns[LABEL])

    def examples(self, run: "TrainConfig", partition: Partition, split: str) -> np.ndarray:
        """The numbers of this client's examples in `split`, rising.

        Args:
            run: The run's config.
            partition: The client's whole partition.
            split: "train", "val" or "test".
        """
        flags = np.asarray(partition.nodes[self.target(partition.schema).node_type].columns[SPLIT])
        return np.flatnonzero((flags & SPLITS[split] > 0) & labelled(self.labels(run, partition)))

    def eval_fanout(self, run: "TrainConfig", schema: Schema) -> int:
        """What `eval.fanout=auto` stands for in `run`, on graphs of this `schema`."""
        return -1

    def needs(self, run: "TrainConfig", partition: Partition) -> dict[str, int]:
        """The settings that are too low for this client's examples, each with the least value that would do.

        Args:
            run: The run's config.
            partition: The client's whole partition.
        """
        return {}

    def network(self, run: "TrainConfig", schema: Schema) -> Network:
        """The network to train, with the run's first weights.

        Args:
            run: The run's config.
            schema: The graph's schema.
        """
        raise NotImplementedError

    def standalone(self, run: "TrainConfig", schema: Schema) -> nn.Module:
        """A module with the network's `state_dict`, for a user to call on PyG's tensors.

        Args:
            run: The run's config.
            schema: The graph's schema.
        """
        raise NotImplementedError

    def open(self, run: "TrainConfig", context: ClientContext) -> None:
        """Before the first round, make ready whatever peers will ask this client for.

        Args:
            run: The run's config.
            context: The client.
        """

    def task_data(self, run: "TrainConfig", context: ClientContext, network: Network) -> TaskData:
        """The client's examples, ready to be run through `network`.

        Args:
            run: The run's config.
            context: The client.
            network: What `network` built for this run.
        """
        raise NotImplementedError

    def label_sums(self, run: "TrainConfig", partition: Partition) -> list[float]:
        """What `objective` needs to know of this client's training labels. See `objectives.label_sums`.

        Args:
            run: The run's config.
            partition: The client's whole partition.
        """
        labels = self.labels(run, partition)[self.examples(run, partition, "train")]
        return sum_labels(self.target(partition.schema), labels)

    def objective(self, schema: Schema, label_sums: tuple[float, ...]) -> Objective:
        """The loss and the metrics for outputs that are logits or numbers. A run takes `TrainConfig.objective`.

        Args:
            schema: The graph's schema.
            label_sums: The `label_sums` of all clients together.
        """
        return self.build_objective(self.target(schema), label_sums)


tasks: Registry[Task] = Registry("task", "fedgraph.training.tasks")


class Trainer(Component):
    """One option of the `trainer` group: which batches a client trains on in a round.

    Attributes:
        epochs: The passes over the examples in a round.
        steps: The batches in a round. If it is set, it replaces `epochs`.
        allows_batch_norm: Whether the model may have batch normalisation.
        reaches_any_node: Whether a batch may hold nodes beyond `model.layers` hops.
    """

    epochs: Size
    steps: Size | None

    allows_batch_norm: ClassVar[bool] = True
    reaches_any_node: ClassVar[bool] = False

    def check_labels(self, target: Target) -> None:
        """Raise `InputError` if the settings do not fit the labels of `target`."""

    def objection_to_workers(self) -> str | None:
        """Why several workers cannot split its batches, with a remedy. None if its loader yields `TaskData.part_of`."""
        return f"trainer={self.name} draws a batch's subgraph as a whole. Choose trainer=neighbor"

    def loader(self, data: TaskData, examples: np.ndarray) -> BatchLoader:
        """A loader of these `examples` of `data`. `check_with` has refused the tasks that it cannot serve."""
        raise NotImplementedError


trainers: Registry[Trainer] = Registry("trainer", "fedgraph.training.trainers")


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
        on_shares: Whether computing parties train on secret shares, in place of the clients' rounds.
        allows_batch_norm: Whether the model may have batch normalisation.
    """

    services: ClassVar[tuple[str, ...]] = ()
    serves_by_run: ClassVar[bool] = False
    in_step: ClassVar[bool] = False
    samples_batches: ClassVar[bool] = False
    sends_rows: ClassVar[bool] = False
    exact: ClassVar[bool] = False
    on_shares: ClassVar[bool] = False
    allows_batch_norm: ClassVar[bool] = True

    @property
    def skips(self) -> bool:
        """Whether a client goes on when a peer is away."""
        return True

    def keeps_outside_edges(self, encoding: dict[str, Any]) -> bool:
        """Whether imported tables keep their edges with owners whom they do not meet, in a run with this `encoding`."""
        return bool(self.services and encoding.get(KEEPS_OUTSIDE))

    def context(self, lent: ClientContext) -> ClientContext:
        """What a run works on, given what the client has `lent` it."""
        return lent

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
        """A module with the `state_dict` of `network`, for a user to call on PyG's tensors.

        Args:
            run: The run's config.
            schema: The graph's schema.
        """
        return run.task.standalone(run, schema)

    def task_data(self, run: "TrainConfig", context: ClientContext, network: Network) -> TaskData:
        """The client's examples, ready to be run through `network`.

        Args:
            run: The run's config.
            context: The client.
            network: What `network` built for this run.
        """
        return run.task.task_data(run, context, network)


_MODES = "fedgraph.training.modes"
# Messages list the exchanges in the order of loading, so the plainest come first.
exchanges: Registry[ExchangeMode] = Registry("exchange", f"{_MODES}.none", f"{_MODES}.features", _MODES)


class EvalConfig(Settings):
    """The `eval` group.

    Attributes:
        every: The rounds between evaluations.
        fanout: The neighbours per hop, as one number or one for each layer. -1 takes all, and so does `auto` unless
            examples have times; see `TrainConfig.eval_fanout`.
        chunk_mb: The working memory for one chunk of an evaluation.
    """

    every: Count
    fanout: Fanout | Literal["auto"]
    chunk_mb: Positive

    @property
    def estimate(self) -> bool:
        """Whether the user asked for sampled neighbours, which makes the scores estimates of the predictions'."""
        if self.fanout == "auto":
            return False
        return self.fanout != -1 if isinstance(self.fanout, int) else set(self.fanout) != {-1}


class TrainConfig(Settings):
    """The settings that decide what a client computes. Making one checks that its components combine.

    Attributes:
        seed: Seeds the first weights, the sampling and dropout.
        split_seed: Seeds what is held out. None takes `seed`.
        task: What is learned.
        model: The architecture.
        trainer: Which batches a round trains on.
        optimizer: The client's optimiser.
        exchange: What crosses cut edges.
        eval: When and how to evaluate.
        hooks: The names of the registered hooks to run.
    """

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
        if self.eval.fanout != "auto":
            self.model.per_hop(self.eval.fanout, "eval.fanout")

    @property
    def held_out_seed(self) -> int:
        """The seed for the split of edges, and for the negatives that they are scored against."""
        return self.seed if self.split_seed is None else self.split_seed

    def hops(self, schema: Schema) -> int:
        """How many hops a batch spans on graphs of this `schema`. A user's module is probed for it."""
        is_probed = isinstance(self.model, PygModel)
        return (self.network(schema).hops if is_probed else None) or self.model.layers

    def eval_fanout(self, schema: Schema) -> Fanout:
        """The fan-out of evaluation and prediction on graphs of this `schema`, with `auto` filled in."""
        return self.task.eval_fanout(self, schema) if self.eval.fanout == "auto" else self.eval.fanout

    def for_schema(self, schema: Schema) -> Self:
        """This config with what depends on `schema` filled in, as clients are sent it and a model file keeps it."""
        return replace(self, eval=replace(self.eval, fanout=self.eval_fanout(schema)))

    def objective(self, schema: Schema, label_sums: tuple[float, ...], metric: str | None = None) -> Objective:
        """The loss and the metrics of the run's model.

        Args:
            schema: The graph's schema.
            label_sums: The task's `label_sums` of all clients together.
            metric: The deciding metric, in place of `task.metric`. It sets the decision rule.
        """
        task = self.task if metric is None else replace(self.task, metric=metric)
        objective = task.objective(schema, label_sums)
        if self.model.learns_margins and isinstance(objective, Classification):
            return Margins.like(objective)
        return objective

    def network(self, schema: Schema) -> Network:
        """The network for graphs of this `schema`, with the run's first weights."""
        check_weights(self.model, lambda: self.exchange.network(self, schema))
        return self.exchange.network(self, schema)

    def standalone(self, schema: Schema) -> nn.Module:
        """A module with the `state_dict` of the `network` for `schema`, for a user to call on PyG's tensors."""
        return self.exchange.standalone(self, schema)

    def task_data(self, context: ClientContext) -> TaskData:
        """The examples of the client `context`, with a new network."""
        check_hidden_rows(self.model, lambda: self._least_batch(context.partition))
        return self.exchange.task_data(self, context, self.network(context.partition.schema))

    def _least_batch(self, partition: Partition) -> int:
        """A number of nodes that the largest training batch has at least, as near as is known before sampling."""
        examples = len(self.task.examples(self, partition, "train"))
        nodes = sum(part.own for part in partition.nodes.values())
        return min(examples, nodes, getattr(self.trainer, "batch_size", examples))
