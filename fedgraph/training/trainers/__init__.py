"""A trainer decides which batches a client trains on in a round."""

from collections.abc import Generator
from typing import Any, Protocol

import numpy as np

from fedgraph.errors import InputError
from fedgraph.graph.schema import Target
from fedgraph.registry import Component, Registry
from fedgraph.settings import Count
from fedgraph.training.workbench import Prepared


class Loader(Protocol):
    def __len__(self) -> int:
        """Batches in an epoch."""

    def batches(self, round_number: int, steps: int) -> Generator[Prepared, None, None]:
        """`steps` batches, running on into further epochs. The same round gives the same batches."""


class Trainer(Component):
    """A round is `steps` batches if that is set, and otherwise `epochs` passes over the examples."""

    epochs: Count
    steps: Count | None

    def check_labels(self, target: Target) -> None:
        """Raise `InputError` if the settings do not fit these labels."""

    def loader(self, bench: Any, examples: np.ndarray) -> Loader:
        """`bench` is the task's `Workbench`. `check_with` refuses the tasks that this trainer does not serve."""
        raise NotImplementedError


trainers: Registry[Trainer] = Registry("trainer", __name__)


def require_one_graph(trainer: Trainer, run: Any) -> None:
    if run.task.name == "graph":
        raise InputError(f"trainer={trainer.name} samples from one large graph. task=graph needs trainer=packed.")
