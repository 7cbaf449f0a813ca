"""Code that runs around a client's rounds, epochs and batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from fedgraph.errors import InputError
from fedgraph.sampling.batch import MiniBatch


@dataclass
class TrainingState:
    """What a hook sees. `epoch` and `step` count from 0 in each round. A hook may change `lr`."""

    client: str
    round: int
    model: nn.Module
    lr: float
    epoch: int = 0
    step: int = 0
    batch: MiniBatch | None = None
    loss: float | None = None


class Hook:
    """Override any of these. Each client makes its own instance for a run, with no arguments."""

    def on_round_start(self, state: TrainingState) -> None: ...

    def on_epoch_start(self, state: TrainingState) -> None: ...

    def on_batch_start(self, state: TrainingState) -> None: ...

    def on_gradients(self, state: TrainingState) -> None:
        """After the backward pass, and before the gradients are used."""

    def on_batch_end(self, state: TrainingState) -> None: ...

    def on_epoch_end(self, state: TrainingState) -> None: ...

    def on_round_end(self, state: TrainingState) -> None: ...


H = TypeVar("H", bound=type[Hook])

_registered: dict[str, type[Hook]] = {}


def register_hook(name: str) -> Callable[[H], H]:
    """A class decorator that makes a `Hook` available as `hooks=[<name>]`."""

    def add(kind: H) -> H:
        _registered[name] = kind
        return kind

    return add


def make_hook(name: str) -> Hook:
    if name not in _registered:
        raise InputError(f"The hook {name} is not registered on this machine. Load its file with plugins=[FILE].")
    try:
        return _registered[name]()
    except TypeError as error:
        raise InputError(f"The hook {name} cannot be made without arguments: {error}") from None


class Proximal(Hook):
    """FedProx: the gradient of mu / 2 times the squared distance from the round's first weights."""

    def __init__(self, mu: float) -> None:
        self._mu = mu

    def on_round_start(self, state: TrainingState) -> None:
        self._anchors = [parameter.detach().clone() for parameter in state.model.parameters()]

    def on_gradients(self, state: TrainingState) -> None:
        for parameter, anchor in zip(state.model.parameters(), self._anchors, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - anchor, alpha=self._mu)
