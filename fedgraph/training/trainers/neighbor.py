"""`trainer=neighbor`: neighbour sampling, as in GraphSAGE and PyG's `NeighborLoader`."""

from collections.abc import Generator
from typing import Any, Literal, NamedTuple

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.schema import Target
from fedgraph.models.ops.spmm import tensor
from fedgraph.sampling.base import SamplerOptions, TypedFanout
from fedgraph.settings import Count
from fedgraph.training.batches import BatchLoader, BatchPart, TrainBatch
from fedgraph.training.interfaces import TaskData, TrainConfig, Trainer, trainers
from fedgraph.training.tasks.sampled import SampledData
from fedgraph.training.trainers.base import Prefetch, SeedLoader
from fedgraph.workers import end_stage, prefetched


@trainers.register("neighbor")
class Neighbor(Trainer):
    """Trains on mini-batches of seeds with sampled neighbours.

    Attributes:
        fanout: The neighbours per hop: one number, one for each layer, or either by relation. -1 takes all.
        batch_size: The most examples in a batch.
        replace: Whether neighbours are sampled with replacement.
        prefetch: How many batches are prepared ahead.
        balance: Whether an epoch draws equally often from each class that the client has. It draws as many seeds as
            the client has examples, so the client's weight in the average is still the number of seeds it trained on.
        temporal: How a seed's earlier edges are chosen. `none` ignores times, and `auto` leaves it to the task.
        disjoint: Whether each seed has a subgraph of its own.
        weight: An edge column to sample in proportion to.
        subgraph: Which edges among the sampled nodes a batch holds, as PyG's `subgraph_type`.
    """

    fanout: TypedFanout
    batch_size: Count
    replace: bool
    prefetch: Prefetch
    balance: bool = False
    temporal: Literal["auto", "none", "uniform", "last"] = "auto"
    disjoint: bool = False
    weight: str | None = None
    subgraph: Literal["directional", "bidirectional", "induced"] = "directional"

    def check_with(self, run: TrainConfig) -> None:
        fanout = run.model.per_hop(self.fanout, "trainer.fanout")
        SamplerOptions(fanout, strategy="last" if self.temporal == "last" else "uniform", **self.options())
        if self.balance and run.task.class_weight == "balanced":
            raise InputError("trainer.balance and task.class_weight=balanced would correct twice. Choose one.")

    def options(self) -> dict[str, Any]:
        """The settings that `SamplerOptions` takes as they are."""
        return {name: getattr(self, name) for name in ("replace", "disjoint", "weight", "subgraph")}

    def check_labels(self, target: Target) -> None:
        if self.balance and (target.kind != "class" or len(target.names) < 2):
            these = "links without labels" if target.kind == "class" else f"{target.kind} labels"
            raise InputError(f"trainer.balance needs one of several classes an example, not {these}. Leave it out.")

    def objection_to_workers(self) -> str | None:
        if self.subgraph == "directional" or self.disjoint:
            return None
        return (
            f"trainer.subgraph={self.subgraph} gives a seed edges that the other seeds of its batch drew. "
            "Leave it out, or set trainer.disjoint=true"
        )

    def loader(self, data: TaskData, examples: np.ndarray) -> BatchLoader:
        assert isinstance(data, SampledData)
        return _NeighborLoader(self, data, examples, self.batch_size)


class _Drawn(NamedTuple):
    """A batch before its features are fetched. Under `balance`, `repeats` tells how often each example was drawn."""

    structure: Any
    examples: np.ndarray
    repeats: np.ndarray | None
    part: BatchPart | None


class _NeighborLoader(SeedLoader[Neighbor, SampledData]):
    def split(self, epoch: np.ndarray, draw: int) -> list[np.ndarray]:
        if self.trainer.balance:
            epoch = epoch[balanced(self.data.labels[epoch], draw)]
        return [epoch[start : start + self.batch_size] for start in range(0, len(epoch) or 1, self.batch_size)]

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        fanout = self.data.run.model.per_hop(self.trainer.fanout, "trainer.fanout", self.data.hops)
        options = self.data.sampling(fanout, **self.trainer.options())
        seeds = self.seeds(round_number, steps)

        def sample(step: int) -> _Drawn:
            examples, repeats = _distinct(seeds[step]) if self.trainer.balance else (seeds[step], None)
            part = self.data.part_of(examples)
            structure = self.data.draw(examples, options, (round_number, step), part and part.rows)
            return _Drawn(structure, examples, repeats, part)

        yield from prefetched(range(steps), sample, self._prepare, self.trainer.prefetch)

    def _prepare(self, drawn: _Drawn) -> TrainBatch:
        """An example that was drawn several times is computed once, and its label counts that many times."""
        structure, examples, repeats, part = drawn
        end_stage()
        batch = self.data.prepare(structure)._replace(part=part)
        if repeats is None:
            return batch
        labels = np.zeros((len(repeats), len(self.data.target.names)), np.float32)
        labels[np.arange(len(repeats)), self.data.labels[examples]] = repeats
        counts = tensor(labels, self.data.device)
        if part is None:
            return batch._replace(labels=counts)
        return batch._replace(labels=counts[part.rows], part=part._replace(labels=counts))


def balanced(classes: np.ndarray, first: int) -> np.ndarray:
    """Draw as many positions in `classes` as it has. The classes take turns, and each cycles through its members.

    Args:
        classes: The class of each example.
        first: Any number. It picks the class that has the first turn.
    """
    counts = np.unique(classes, return_counts=True)[1]
    laps, places = np.divmod(np.arange(len(classes)), len(counts))
    turns = (places + first % len(counts)) % len(counts)
    return np.argsort(classes, kind="stable")[(counts.cumsum() - counts)[turns] + laps % counts[turns]]


def _distinct(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The examples in order of first appearance, and how often each was drawn."""
    examples, firsts, repeats = np.unique(draws, return_index=True, return_counts=True)
    order = firsts.argsort()
    return examples[order], repeats[order]
