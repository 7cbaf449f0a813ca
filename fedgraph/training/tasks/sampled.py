"""What the tasks on one large graph share: its time window, its seeds' times and its learnable embeddings."""

import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator
from torch import Tensor

from fedgraph.errors import InputError
from fedgraph.graph.schema import FEATURES, TIME, Schema
from fedgraph.graph.views import View
from fedgraph.models.base import Network
from fedgraph.models.conv.hetero import RelationalNetwork
from fedgraph.models.ops.spmm import is_counting
from fedgraph.models.spec import ModelSpec
from fedgraph.sampling.base import SamplerOptions
from fedgraph.settings import Natural, Positive, Settings, suggest
from fedgraph.training.embeddings import Embeddings
from fedgraph.training.interfaces import ClientContext, Loss, Task, TaskData, TrainBatch, TrainConfig

log = logging.getLogger(__name__)

_WIDTH = 32


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    moment = datetime.fromisoformat(value)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


Moment = Annotated[float | None, BeforeValidator(_seconds)]


class EmbeddingConfig(Settings):
    """Rows of `width` numbers for the nodes of `types`, or by default for those without features."""

    width: Natural | None = 0
    types: tuple[str, ...] | None = None
    lr: Positive = 0.05

    @property
    def size(self) -> int:
        return _WIDTH if self.width is None else self.width


class SampledTask(Task):
    window: tuple[Moment, Moment] | None = None
    embedding: EmbeddingConfig = EmbeddingConfig()

    def check_with(self, run: Any) -> None:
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
        """Whether each example has a time."""
        raise NotImplementedError

    def usual_timing(self, schema: Schema) -> str | None:
        return "uniform" if self.has_times(schema) else None

    def timing(self, run: TrainConfig, schema: Schema) -> str | None:
        """How a seed's earlier edges are chosen. None if seeds have no times, and see all edges."""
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

    def reading(self, run: TrainConfig, schema: Schema, types: tuple[str, ...], outputs: int) -> ModelSpec:
        timed = self.timing(run, schema) is not None
        view = self.view(run, schema)
        sees_all = not timed and view.hidden is None and self.window is None
        return ModelSpec(types, outputs, timed, dict.fromkeys(self._embedded(schema), self.embedding.size), sees_all)

    def _embedded(self, schema: Schema) -> list[str]:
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
        if not (types := self._embedded(context.partition.schema)):
            return None
        return Embeddings(context, run.seed, types, self.embedding.size, self.embedding.lr)

    def open(self, run: TrainConfig, context: ClientContext) -> None:
        """A run that starts from an earlier model takes that model's embeddings too."""
        if (embeddings := self.embeddings(run, context)) is None or context.origin is None:
            return
        if not (rows := Embeddings.export(*context.origin)):
            raise InputError(
                f"The model needs the learnable embeddings that its clients kept, and {context.partition.name} finds "
                "none. Give the run's whole folder, or start each client with the out= that it trained with."
            )
        if missing := embeddings.load(rows):
            log.warning(
                "%s has %d nodes that are new to the model: their embeddings are untrained.",
                context.partition.name,
                missing,
            )


class SampledData(TaskData):
    """A trainer has it `draw` the structure around some examples, and then `prepare` that.

    `encoder` is the part of the network that reads the graph. `repeatable` says that the same examples, with all
    their neighbours, always give the same batch.
    """

    repeatable = True

    def __init__(self, run: TrainConfig, context: ClientContext, network: Network, encoder: Network) -> None:
        super().__init__(run, context, network)
        assert isinstance(run.task, SampledTask)
        self.encoder, self.timing = encoder, run.task.timing(run, context.partition.schema)
        self.embeddings, self._steps = run.task.embeddings(run, context), 0
        if self.embeddings is not None:
            assert isinstance(encoder, RelationalNetwork)
            encoder.embeddings = self.embeddings.rows

    def keys(self, examples: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def draw(self, examples: np.ndarray, options: SamplerOptions, step: object) -> Any:
        """Many threads may draw at once."""
        raise NotImplementedError

    def prepare(self, drawn: Any) -> TrainBatch:
        raise NotImplementedError

    def sampling(self, fanout: tuple[int, ...] | Mapping[Any, tuple[int, ...]], **options: Any) -> SamplerOptions:
        return SamplerOptions(
            fanout,
            strategy="last" if self.timing == "last" else "uniform",
            edge_columns=self.network.edge_columns,
            **options,
        )

    def begin(self, round_number: int, best_round: int) -> None:
        self._steps = 0
        if self.embeddings is not None:
            self.embeddings.begin(round_number, best_round)

    def backward(self, prepared: TrainBatch, loss: Loss, step_seed: int) -> Tensor:
        self._steps += not is_counting()
        return super().backward(prepared, loss, step_seed)

    def end_training(self) -> None:
        if self.embeddings is not None:
            self.embeddings.end_training(len(self.examples["train"]) / max(self._steps, 1))
