"""`trainer=rows`: mini-batches of the rows that `model=sign` has propagated before training."""

from collections.abc import Generator
from typing import ClassVar

import numpy as np

from fedgraph.errors import InputError
from fedgraph.models.conv.sign import Sign
from fedgraph.settings import Count
from fedgraph.training.batches import BatchLoader, TrainBatch
from fedgraph.training.interfaces import TaskData, TrainConfig, Trainer, trainers
from fedgraph.training.tasks.sampled import SampledData
from fedgraph.training.trainers.base import SeedLoader


@trainers.register("rows")
class Rows(Trainer):
    """Trains on shuffled mini-batches of precomputed rows, and samples nothing.

    Attributes:
        batch_size: The most examples in a batch.
    """

    batch_size: Count

    allows_batch_norm: ClassVar[bool] = False

    def check_with(self, run: TrainConfig) -> None:
        if not isinstance(run.model, Sign):
            raise InputError(
                f"trainer=rows needs rows that were propagated before training, and model={run.model.name} has none. "
                "Choose model=sign, or trainer=neighbor."
            )
        if self.steps and self.epochs > 1:
            raise InputError(
                f"trainer.steps={self.steps} would replace trainer.epochs={self.epochs}. Set trainer.steps=null, or "
                "leave out trainer.epochs."
            )

    def objection_to_workers(self) -> None:
        return None

    def loader(self, data: TaskData, examples: np.ndarray) -> BatchLoader:
        assert isinstance(data, SampledData)
        return _RowLoader(self, data, examples, self.batch_size)


class _RowLoader(SeedLoader[Rows, SampledData]):
    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        for examples in self.seeds(round_number, steps):
            part = self.data.part_of(examples)
            yield self.data.prepare(examples if part is None else examples[part.rows])._replace(part=part)
