"""What passes between a loader, the network and the training loop: batches, and the outputs for them."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from fedgraph.sampling.base import MiniBatch

Loss = Callable[[Tensor, Tensor], Tensor]  # (outputs, labels) -> the number to minimise


class BatchPart(NamedTuple):
    """The part of a step's batch that one of a client's workers computes.

    Attributes:
        examples: The examples of the whole batch.
        labels: Their labels, on the device.
        rows: Which of them the part has.
        fraction: Its share of their number. It is 0 at a spare worker, whose part repeats another's.
    """

    examples: np.ndarray
    labels: Tensor
    rows: slice
    fraction: float


class TrainBatch(NamedTuple):
    """The data of one training step, on the device.

    Attributes:
        batch: The sampled subgraph, if there is one.
        inputs: What the network reads.
        labels: A row for each example.
        scales: A factor for each example's gradient.
        part: Where the client has several workers, which part of the step's batch this is.
    """

    batch: MiniBatch | None
    inputs: Any
    labels: Tensor
    scales: Tensor | None = None
    part: BatchPart | None = None


class ForwardPass(NamedTuple):
    """The network's result for a batch, or for the part of one that runs at once.

    Attributes:
        outputs: A row for each example.
        labels: The labels, in the same order.
        auxiliary: A loss that the model adds to the task's.
        slots: The number of rows that the last layer gave, padding included, where that is known.
    """

    outputs: Tensor
    labels: Tensor
    auxiliary: Tensor | float = 0.0
    slots: int | None = None


class EvalOutput(NamedTuple):
    """The result of evaluating one split, on the CPU.

    Attributes:
        outputs: The network's row for each example.
        labels: The labels, in the same order.
    """

    outputs: Tensor
    labels: Tensor


class BatchLoader(Protocol):
    """The source of one client's training batches. It lasts for the whole run."""

    def __len__(self) -> int:
        """The number of batches in an epoch."""

    def batches(self, round_number: int, steps: int) -> Generator[TrainBatch, None, None]:
        """Yield `steps` batches, running on into further epochs. The same `round_number` gives the same batches."""
