"""What the tasks on one large graph share: its time window, its seeds' times and its learnable embeddings."""

import logging
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator, Field

from fedgraph.errors import InputError
from fedgraph.exchange.dist_graph import DistGraph
from fedgraph.exchange.services.nodes import horizon
from fedgraph.graph.schema import FEATURES, HELD_OUT, TIME, Schema
from fedgraph.graph.views import View
from fedgraph.models.base import Network
from fedgraph.models.conv.hetero import RelationalNetwork
from fedgraph.models.pyg.network import PygNetwork
from fedgraph.models.spec import ModelSpec
from fedgraph.sampling.base import SamplerOptions, Seeds
from fedgraph.settings import LARGEST_SIZE, Positive, Settings, suggest
from fedgraph.training.batches import EvalOutput, TrainBatch
from fedgraph.training.context import ClientContext
from fedgraph.training.embeddings import Embeddings
from fedgraph.training.inference import BatchInference
from fedgraph.training.interfaces import Task, TaskData, TrainConfig
from fedgraph.training.split_inference import SplitBatchInference

log = logging.getLogger(__name__)

_WIDTH = 32
_EXAMPLES_AT_ONCE = 1024

# Each timed example has a subgraph of its own, so reading all of a hub's earlier edges would cost their square.
TIMED_FANOUT = 100


def evaluated_bounded_history(plan: Mapping[str, Any]) -> bool:
    """Whether the run with the stored settings `plan` was evaluated on a bounded number of a node's earlier edges.

    A run stores what `eval.fanout=auto` came to. Those of version 0.1.0 read all edges by default.
    """
    return bool(plan["eval"]["fanout"] == TIMED_FANOUT)


def _seconds(value: Any) -> Any:
    """A date in ISO format as seconds since 1970, in UTC unless it has a zone. Other values pass through."""
    if not isinstance(value, str):
        return value
    moment = datetime.fromisoformat(value)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


Moment = Annotated[float | None, BeforeValidator(_seconds)]


class EmbeddingConfig(Settings):
    """The `task.embedding` group: learnable rows for nodes, which stay with their owners.

    Attributes:
        width: The numbers in a row. 0 turns embeddings off, and None is 32 if any nodes qualify.
        types: The node types that get rows. None takes those without features.
        lr: The rows' learning rate.
    """

    width: Annotated[int, Field(ge=0, le=LARGEST_SIZE)] | None = 0
    types: tuple[str, ...] | None = None
    lr: Positive = 0.05

    @property
    def size(self) -> int:
        """`width`, with its default filled in."""
        return _WIDTH if self.width is None else self.width


class SampledTask(Task):
    """A task on one large graph, whose batches are sampled around the examples.

    Attributes:
        window: The first and the last time of the edges to use. Either may be None.
        embedding: The learnable embeddings.
    """

    window: tuple[Moment, Moment] | None = None
    embedding: EmbeddingConfig = EmbeddingConfig()

    def check_with(self, run: TrainConfig) -> None:
        if self.window and None not in self.window and self.window[0] > self.window[1]:  # type: ignore[operator]
            raise InputError("task.window ends before it begins. Give [first,last].")
        if self.embedding.types and not self.embedding.size:
            raise InputError("task.embedding.types needs a task.embedding.width above 0.")
        if self.embedding.size and not run.exchange.samples_batches:
            raise InputError(f"exchange={run.exchange.name} has no learnable embeddings. Set task.embedding.width=0.")

    def view(self, run: TrainConfig, schema: Schema) -> View:
        if self.window is not None and not any(TIME in columns for columns in schema.edge_columns.values()):
            raise InputError("task.window needs edges with times, and these have none. Set data.time.")
        return View(window=self.window or (None, None))

    def has_times(self, schema: Schema) -> bool:
        """Whether each example has a time in a graph with `schema`."""
        raise NotImplementedError

    def usual_timing(self, schema: Schema) -> str | None:
        """What `timing` is for `schema` under `trainer.temporal=auto`."""
        return "uniform" if self.has_times(schema) else None

    def timing(self, run: TrainConfig, schema: Schema) -> str | None:
        """How a seed's earlier edges are chosen: `uniform` or `last`. None if seeds have no times, and see all.

        Args:
            run: The run's config.
            schema: The graph's schema.
        """
        asked = getattr(run.trainer, "temporal", "none")
        if asked == "auto":
            return self.usual_timing(schema) if run.exchange.samples_batches else None
        if asked != "none" and not self.has_times(schema):
            of = "node" if self.traits.on_nodes else "edge"
            raise InputError(
                f"trainer.temporal={asked} needs a time for each {of} that task={self.name} predicts. Name a column "
                f"of the {of} table in data.time, or leave trainer.temporal out."
            )
        return None if asked == "none" else asked

    def eval_fanout(self, run: TrainConfig, schema: Schema) -> int:
        return TIMED_FANOUT if self.timing(run, schema) == "uniform" else -1

    def model_spec(self, run: TrainConfig, schema: Schema, types: tuple[str, ...], outputs: int) -> ModelSpec:
        """What the model reads and gives.

        Args:
            run: The run's config.
            schema: The graph's schema.
            types: The node types that get outputs.
            outputs: How many numbers each of their nodes gets.
        """
        timed = self.timing(run, schema) is not None
        sees_all = not timed and self.view(run, schema).hidden is None and self.window is None
        return ModelSpec(types, outputs, timed, dict.fromkeys(self._embedded(schema), self.embedding.size), sees_all)

    def _embedded(self, schema: Schema) -> list[str]:
        """The node types that have learnable embeddings."""
        featureless = [name for name, of in schema.nodes.items() if FEATURES not in of or name in schema.structural]
        for name in self.embedding.types or ():
            if name not in schema.nodes:
                hint = suggest(name, list(schema.nodes))
                raise InputError(f"task.embedding.types names {name}.{hint} The types are {', '.join(schema.nodes)}.")
        if self.embedding.width and not (self.embedding.types or featureless):
            raise InputError(
                "task.embedding.width is for nodes without features, and all of these have some. To give them "
                f"embeddings too, set task.embedding.types=[{','.join(schema.nodes)}]."
            )
        return list(self.embedding.types or featureless) if self.embedding.size else []

    def embeddings(self, run: TrainConfig, context: ClientContext) -> Embeddings | None:
        """Open the learnable embeddings of the client `context`, if `run` has any."""
        if not (types := self._embedded(context.partition.schema)):
            return None
        return Embeddings(context, run.seed, types, self.embedding.size, self.embedding.lr)

    def open(self, run: TrainConfig, context: ClientContext) -> None:
        """Open the embeddings. A run that starts from an earlier model takes that model's embeddings too."""
        if (embeddings := self.embeddings(run, context)) is None or context.origin is None:
            return
        if not (rows := Embeddings.export(*context.origin)):
            raise InputError(
                f"The model needs the learnable embeddings that its clients kept, and {context.partition.name} finds "
                "none. Give the run's whole folder, or start each client with the out= that it trained with."
            )
        if missing := embeddings.load(rows):
            name = context.partition.name
            log.warning("%s has %d nodes that are new to the model: their embeddings are untrained.", name, missing)


class SampledData(TaskData):
    """A client's examples on one large graph. A trainer has it `draw` the structure around some, then `prepare` that.

    Args:
        run: The run's config.
        context: The client.
        network: The whole network.
        encoder: The part of the network that reads the graph.

    Attributes:
        repeatable: Whether the same examples, with all their neighbours, always give the same batch.
        timing: See `SampledTask.timing`.
        embeddings: The learnable embeddings, if the run has any.
    """

    repeatable = True

    def __init__(self, run: TrainConfig, context: ClientContext, network: Network, encoder: Network) -> None:
        super().__init__(run, context, network)
        assert isinstance(run.task, SampledTask)
        self.encoder = encoder
        self.timing = run.task.timing(run, context.partition.schema)
        self.embeddings = run.task.embeddings(run, context)
        self._steps = 0
        self._held_out = np.union1d(*(self.examples[split] for split in HELD_OUT))
        self._splits: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # rows among `_held_out`, and their labels
        self._evaluator: Callable[[], Any] | None = None
        if self.embeddings is not None:
            assert isinstance(encoder, RelationalNetwork | PygNetwork)
            encoder.embeddings = self.embeddings.rows

    def keys(self, examples: np.ndarray) -> np.ndarray:
        """A key for each of `examples` that does not depend on the partitioning. Shuffles follow it."""
        raise NotImplementedError

    def draw(self, examples: np.ndarray, options: SamplerOptions, step: object, rows: slice | None = None) -> Any:
        """Sample the structure around a batch's examples. Many threads may draw at once.

        Args:
            examples: The examples' numbers.
            options: How to sample.
            step: Seeds the draws.
            rows: Limits the result to these of the examples. Each reads the same edges as in the whole batch.
        """
        raise NotImplementedError

    def prepare(self, drawn: Any) -> TrainBatch:
        """Fetch the features for what `draw` has `drawn`, and copy the batch to the device."""
        raise NotImplementedError

    def evaluator(self, examples: np.ndarray) -> Callable[[], Any]:
        """A function that runs the network on `examples` whenever it is called. Its result has their `outputs`."""
        raise NotImplementedError

    def sampling(self, fanout: tuple[int, ...] | Mapping[Any, tuple[int, ...]], **options: Any) -> SamplerOptions:
        """The sampler's options: `fanout` and further `options`, with the timing and the columns that the run needs."""
        strategy: Any = "last" if self.timing == "last" else "uniform"
        return SamplerOptions(fanout, strategy=strategy, edge_columns=self.network.edge_columns, **options)

    def batch_of(self, examples: np.ndarray, fanout: Any) -> TrainBatch:
        """The batch of `examples` with a `fanout` in any form that the settings take. It is the same at every call."""
        options = self.sampling(self.run.model.per_hop(fanout, "trainer.fanout", self.hops))
        return self.prepare(self.draw(examples, options, "fixed"))

    def each_example(self) -> Iterator[TrainBatch]:
        examples = self.examples["train"]
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            yield self.batch_of(examples[start : start + _EXAMPLES_AT_ONCE], getattr(self.run.trainer, "fanout", -1))

    def batch_inference(
        self, node_type: str, seeds: Seeds, dist_graph: DistGraph, capped: bool = False
    ) -> BatchInference:
        """Set up the encoder's inference for some nodes.

        Args:
            node_type: The nodes' type.
            seeds: The nodes. Those of infinite time get the time of the last event.
            dist_graph: The graph to sample from.
            capped: Whether all later seeds get that time too, so that they share a subgraph.
        """
        if seeds.times is not None and (late := ~np.isfinite(seeds.times) | capped).any():
            last = horizon(dist_graph.partition, dist_graph.peers)
            seeds = seeds._replace(times=np.where(late, np.fmin(seeds.times, last), seeds.times))
        fanout = self.run.eval_fanout(self.partition.schema)
        if self.timing == "last" and not self.run.eval.estimate:
            fanout = self.run.trainer.fanout  # type: ignore[attr-defined]  # the latest few are all that it reads
        options = self.sampling(self.run.model.per_hop(fanout, "eval.fanout", self.hops), independent=False)
        kind = BatchInference if self.workers is None else SplitBatchInference
        return kind(self, self.encoder, dist_graph, options, node_type, seeds)

    def begin(self, round_number: int, best_round: int) -> None:
        self._steps = 0
        if self.embeddings is not None:
            self.embeddings.begin(round_number, best_round)
            self.embeddings.share_own_rows()

    def end_fit(self, steps: int) -> None:
        self._steps += steps

    def end_training(self) -> None:
        """Push the embeddings' gradients: the mean over the steps, weighted by the client's number of examples."""
        if self.embeddings is not None:
            self.embeddings.end_training(len(self.examples["train"]) / max(self._steps, 1))

    def evaluate(self) -> dict[str, EvalOutput]:
        if not len(self._held_out):
            return {}
        if self._evaluator is None:
            self._evaluator = self.evaluator(self._held_out)
            for split in HELD_OUT:
                if len(rows := self.examples[split]):
                    self._splits[split] = (np.searchsorted(self._held_out, rows), self.labels[rows])
        outputs = self._evaluator().outputs.numpy(force=True)
        return {
            split: EvalOutput(torch.from_numpy(outputs.take(places, axis=0)), torch.from_numpy(labels))
            for split, (places, labels) in self._splits.items()
        }
