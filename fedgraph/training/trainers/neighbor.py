from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.graph.schema import Target
from fedgraph.kernels.hashing import shuffled, stream
from fedgraph.models.ops.spmm import tensor
from fedgraph.sampling.base import SamplerOptions, TypedFanout, per_hop
from fedgraph.settings import Count
from fedgraph.training.interfaces import BatchLoader, TrainBatch, Trainer, require_one_graph, trainers
from fedgraph.training.tasks.sampled import SampledData
from fedgraph.workers import prefetched


@trainers.register("neighbor")
class Neighbor(Trainer):
    """Mini-batches of seed nodes with sampled neighbours.

    With `balance`, an epoch draws equally often from each class that the client has. It draws as many seeds as the
    client has examples, so the client's weight in the average is still the number of seeds that it trained on.
    """

    fanout: TypedFanout
    batch_size: Count
    replace: bool
    prefetch: Annotated[int, Field(ge=0, le=16)]
    balance: bool = False
    temporal: Literal["auto", "none", "uniform", "last"] = "auto"
    disjoint: bool = False
    weight: str | None = None
    subgraph: Literal["directional", "bidirectional", "induced"] = "directional"

    def check_with(self, run: Any) -> None:
        require_one_graph(self, run)
        fanout, strategy = per_hop(self.fanout, run.model.layers, "trainer.fanout"), self.temporal
        SamplerOptions(fanout, strategy="last" if strategy == "last" else "uniform", **self.options())
        if self.balance and run.task.class_weight == "balanced":
            raise InputError("trainer.balance and task.class_weight=balanced would correct twice. Choose one.")

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("replace", "disjoint", "weight", "subgraph")}

    def check_labels(self, target: Target) -> None:
        if self.balance and (target.kind != "class" or len(target.names) < 2):
            these = "links without labels" if target.kind == "class" else f"{target.kind} labels"
            raise InputError(f"trainer.balance needs one of several classes an example, not {these}. Leave it out.")

    def loader(self, data: SampledData, examples: np.ndarray) -> BatchLoader:
        return _Sampled(self, data, examples)


def balanced(classes: np.ndarray, first: int) -> np.ndarray:
    """As many positions in `classes` as it has. The classes take turns, and each cycles through its members."""
    counts = np.unique(classes, return_counts=True)[1]
    laps, places = np.divmod(np.arange(len(classes)), len(counts))
    turns = (places + first % len(counts)) % len(counts)
    return np.argsort(classes, kind="stable")[(counts.cumsum() - counts)[turns] + laps % counts[turns]]


def _distinct(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes in order of first appearance, and how often each was drawn."""
    nodes, firsts, repeats = np.unique(draws, return_index=True, return_counts=True)
    order = firsts.argsort()
    return nodes[order], repeats[order]


@dataclass(frozen=True)
class _Sampled:
    settings: Neighbor
    data: SampledData
    examples: np.ndarray

    def __len__(self) -> int:
        return -(-len(self.examples) // self.settings.batch_size)

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        data, settings = self.data, self.settings
        fanout = per_hop(settings.fanout, data.hops, "trainer.fanout")
        options, keys = data.sampling(fanout, **settings.options()), data.keys(self.examples)
        seeds = []
        for epoch in range(-(-steps // len(self))):
            draw = stream("epoch", data.seed, round_number, epoch)
            order = self.examples[shuffled(keys, draw)]
            if settings.balance:
                order = order[balanced(data.labels[order], int(draw))]
            seeds += np.split(order, range(settings.batch_size, len(order), settings.batch_size))

        def structure(step: int) -> tuple[Any, np.ndarray, np.ndarray | None]:
            examples, repeats = _distinct(seeds[step]) if settings.balance else (seeds[step], None)
            return data.draw(examples, options, (round_number, step)), examples, repeats

        yield from prefetched(range(steps), structure, self._prepare, settings.prefetch)

    def _prepare(self, drawn: tuple[Any, np.ndarray, np.ndarray | None]) -> TrainBatch:
        """An example that was drawn several times is computed once, and its label counts that many times."""
        data, (structure, examples, repeats) = self.data, drawn
        prepared = data.prepare(structure)
        if repeats is None:
            return prepared
        labels = np.zeros((len(repeats), len(data.target.names)), np.float32)
        labels[np.arange(len(repeats)), data.labels[examples]] = repeats
        return prepared._replace(labels=tensor(labels, data.device))
