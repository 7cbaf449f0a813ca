"""`trainer=packed`: whole small graphs, packed into batches of one shape."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from fedgraph.errors import InputError
from fedgraph.kernels.hashing import stream
from fedgraph.sampling.packing import Budget, Packing
from fedgraph.settings import Count
from fedgraph.training.batches import BatchLoader, TrainBatch
from fedgraph.training.interfaces import TaskData, TrainConfig, trainers
from fedgraph.training.tasks.graph import GraphData, PackingTrainer


@trainers.register("packed")
class Packed(PackingTrainer):
    """Trains on the packs of small graphs, in a new order in each epoch.

    Attributes:
        accumulate: The batches in one optimiser step.
    """

    accumulate: Count

    def check_with(self, run: TrainConfig) -> None:
        if not run.task.traits.on_small_graphs:
            raise InputError(
                f"trainer=packed batches whole small graphs, so it is for task=graph, not task={run.task.name}. "
                "Choose trainer=neighbor."
            )

    def objection_to_workers(self) -> None:
        return None

    def loader(self, data: TaskData, examples: np.ndarray) -> BatchLoader:
        assert isinstance(data, GraphData)
        return _PackedLoader(data, self.accumulate)


@dataclass(frozen=True)
class _PackedLoader:
    data: GraphData
    accumulate: int

    def __len__(self) -> int:
        return -(-len(self.data.packings["train"]) // (self.data.packs * self.accumulate))

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        data = self.data
        for step in range(steps):
            epoch, index = divmod(step, len(self))
            if index == 0:
                draw = stream("epoch", data.seed, round_number, epoch)
                batches = data.packings["train"].epoch(data.sizes, data.collator.keys, data.packs, draw)
            chosen = batches[index * self.accumulate : (index + 1) * self.accumulate]
            if data.workers is None or data.workers.rank == 0:
                for batch in chosen:
                    self._count(batch)
            yield data.prepare(chosen) if data.workers is None else data.prepare_part(chosen)

    def _count(self, batch: Packing) -> None:
        """Count the slots that `batch` has and those that it fills, for the report of packing efficiency."""
        data = self.data
        used = [*data.sizes[batch.members].sum(axis=0).tolist(), len(batch.members)]
        for name, count, room in zip(Budget._fields, used, data.budget, strict=True):
            data.context.counters.add(f"packed_{name}", count)
            data.context.counters.add(f"packed_{name[:-1]}_slots", room * len(batch))
        data.context.counters.add("packed_batches")
