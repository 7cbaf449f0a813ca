"""`trainer=full_batch`: every step takes all of a client's examples."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from fedgraph.training.batches import BatchLoader, TrainBatch
from fedgraph.training.interfaces import TaskData, Trainer, trainers
from fedgraph.training.tasks.sampled import SampledData


@trainers.register("full_batch")
class FullBatch(Trainer):
    """Trains on all examples with their whole neighbourhood, which is fetched once unless negatives change it."""

    def objection_to_workers(self) -> None:
        return None

    def loader(self, data: TaskData, examples: np.ndarray) -> BatchLoader:
        assert isinstance(data, SampledData)
        return _FullBatchLoader(data, examples)


@dataclass
class _FullBatchLoader:
    data: SampledData
    examples: np.ndarray
    kept: TrainBatch | None = None  # for later rounds, unless it lacks a peer's part

    def __len__(self) -> int:
        return 1

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        data = self.data
        batch = self.kept
        for step in range(steps):
            if batch is None or not data.repeatable:
                part = data.part_of(self.examples)
                options = data.sampling((-1,) * data.hops)
                drawn = data.draw(self.examples, options, (round_number, step), part and part.rows)
                batch = data.prepare(drawn)._replace(part=part)
                self.kept = batch if data.repeatable and batch.batch and batch.batch.complete else None
            yield batch
