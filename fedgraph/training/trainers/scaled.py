"""What the trainers whose samplers scale their messages share."""

from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.kernels.hashing import shuffled, stream
from fedgraph.models.conv.stack import LayeredModel
from fedgraph.settings import Count
from fedgraph.training.interfaces import Trainer
from fedgraph.training.tasks.node import NodeData


class ScaledTrainer(Trainer):
    batch_size: Count
    prefetch: Annotated[int, Field(ge=0, le=16)]

    allows_batch_norm: ClassVar[bool] = False

    def check_with(self, run: Any) -> None:
        if not run.task.traits.on_nodes:
            other = "packed" if run.task.traits.on_small_graphs else "neighbor"
            raise InputError(f"trainer={self.name} serves task=node, not task={run.task.name}. Choose trainer={other}.")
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

    def per_epoch(self, examples: np.ndarray) -> int:
        return -(-len(examples) // self.batch_size)

    def seeds(self, data: NodeData, examples: np.ndarray, round_number: int) -> Iterator[np.ndarray]:
        """Batches of examples, epoch after epoch."""
        keys = data.keys(examples)
        for epoch in count():
            order = examples[shuffled(keys, stream("epoch", data.seed, round_number, epoch))]
            yield from np.array_split(order, self.per_epoch(examples))
