"""What the trainers that sample around batches of seeds share."""

from dataclasses import dataclass
from itertools import count, islice
from typing import Annotated, ClassVar, Generic, TypeVar

import numpy as np
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.kernels.hashing import shuffled, stream
from fedgraph.machine import require_memory
from fedgraph.models.conv.stack import LayeredModel
from fedgraph.settings import Count
from fedgraph.training.interfaces import TrainConfig, Trainer
from fedgraph.training.tasks.sampled import SampledData

Prefetch = Annotated[int, Field(ge=0, le=16)]

T = TypeVar("T", bound=Trainer)
D = TypeVar("D", bound=SampledData)


@dataclass
class SeedLoader(Generic[T, D]):
    """The base of a `BatchLoader` that shuffles the examples for each epoch, and cuts them into batches of seeds.

    Attributes:
        trainer: The trainer's settings.
        data: The task's data.
        examples: The training examples.
        batch_size: The most examples in a batch.
    """

    trainer: T
    data: D
    examples: np.ndarray
    batch_size: int

    def __len__(self) -> int:
        return -(-len(self.examples) // self.batch_size)

    def seeds(self, round_number: int, steps: int) -> list[np.ndarray]:
        """The examples of each of the first `steps` batches of the round `round_number`, epoch after epoch."""
        size = steps * len(self.examples) // max(1, len(self)) * self.examples.itemsize
        require_memory(size, f"The seeds of a round's {steps:,} batches", "trainer.epochs or trainer.steps")
        keys = self.data.keys(self.examples)
        draws = (stream("epoch", self.data.seed, round_number, epoch) for epoch in count())
        batches = (seeds for draw in draws for seeds in self.split(self.examples[shuffled(keys, draw)], int(draw)))
        return list(islice(batches, steps))

    def split(self, epoch: np.ndarray, draw: int) -> list[np.ndarray]:
        """Cut the shuffled examples of an `epoch` into batches, by default even ones. `draw` is a random number."""
        return np.array_split(epoch, len(self))


class ScaledTrainer(Trainer):
    """A trainer for node labels whose sampler scales each message, to correct for the chance of drawing it.

    Attributes:
        batch_size: The most examples in a batch.
        prefetch: How many batches are prepared ahead.
    """

    batch_size: Count
    prefetch: Prefetch

    allows_batch_norm: ClassVar[bool] = False

    def check_with(self, run: TrainConfig) -> None:
        if not run.task.traits.on_nodes:
            raise InputError(
                f"trainer={self.name} serves task=node, not task={run.task.name}. Choose trainer=neighbor."
            )
        if not run.exchange.samples_batches:
            raise InputError(
                f"trainer={self.name} samples across owners, which exchange={run.exchange.name} does not allow. "
                "Choose exchange=features or none, or another trainer."
            )
        if not isinstance(run.model, LayeredModel):
            raise InputError(
                f"trainer={self.name} weights each message, and model={run.model.name} takes no weights. "
                "Choose sage, gcn or gat, or trainer=neighbor."
            )
