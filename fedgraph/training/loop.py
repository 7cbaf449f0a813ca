"""Code that runs around a client's rounds, epochs and batches.

One client's work in a run: evaluate the model that it is sent, and train from it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedgraph.errors import InputError, RunError
from fedgraph.kernels.hashing import stream
from fedgraph.models.ops.spmm import count_flops
from fedgraph.sampling.base import MiniBatch
from fedgraph.training.interfaces import HELD_OUT, TaskData, TrainBatch
from fedgraph.training.objectives.base import Objective, Sums
from fedgraph.training.optimizers import Tensors
from fedgraph.training.prediction import Predictions
from fedgraph.training.weights import Weights, trained_parameters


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


@dataclass(frozen=True)
class FitOptions:
    """How one spell of training differs from the run's settings. `ClientRound.fit` describes the fields."""

    loss: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    hooks: Sequence[Hook] = ()
    epochs: int | None = None
    steps: int | None = None
    lr: float | None = None
    extra: Mapping[str, Tensor] = field(default_factory=dict)
    substitute: Callable[[], Mapping[str, Tensor]] | None = None


@dataclass(frozen=True)
class FitResult:
    """`gradient` is the mean over the steps, if the optimiser was left out."""

    loss: float
    steps: int
    gradient: Tensors


class _Holder(nn.Module):
    """Lets `functional_call` swap a module's parameters while any function runs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class TrainLoop:
    """Works on the weights that the bench's module holds. `weight` is the client's share in an average."""

    def __init__(self, data: TaskData, objective: Objective) -> None:
        self._data, self._objective, self._settings, self._stopping = data, objective, data.run, data.context.stopping
        self._name, self._module = data.partition.name, data.network.module
        self.weight, self._loader = data.weight(objective), data.loader()
        self._hooks = [make_hook(name) for name in data.run.hooks]
        self.flops: int | None = None

    def evaluate(self) -> dict[str, Sums]:
        self._module.eval()
        with torch.no_grad():
            found, objective = self._data.evaluate(), self._objective
        return {
            split: objective.sums(*found[split]) if split in found else objective.empty_sums() for split in HELD_OUT
        }

    def predict(self, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        self._module.eval()
        with torch.no_grad():
            return self._data.predict(self._objective, val, embed, mark_incomplete)

    def fit(self, round_number: int, slots: Tensors | None, options: FitOptions) -> FitResult:
        """`slots` is the optimiser's state, which is updated. Without it no step is taken."""
        trainer, per_epoch = self._settings.trainer, len(self._loader)
        steps = trainer.steps or trainer.epochs * per_epoch
        if options.steps is not None or options.epochs is not None:
            steps = options.steps or (options.epochs or 0) * per_epoch
        hooks = [*options.hooks, *self._hooks]
        self._module.train()
        parameters = trained_parameters(self._module) | {f"extra:{name}": one for name, one in options.extra.items()}
        gradients: Tensors = {}
        lr = self._settings.optimizer.lr if options.lr is None else options.lr
        state = TrainingState(self._name, round_number, self._module, lr)
        loss = seen = 0.0

        def announce(event: str) -> None:
            for hook in hooks:
                getattr(hook, event)(state)

        announce("on_round_start")
        with closing(self._loader.batches(round_number, steps)) as batches:
            for step, prepared in enumerate(batches):
                if self._stopping.is_set():
                    raise RunError(f"{self._name} is shutting down.")
                state.step, state.epoch, state.batch, state.loss = step, step // per_epoch, prepared.batch, None
                if step % per_epoch == 0:
                    announce("on_epoch_start")
                announce("on_batch_start")
                share = self._data.share(self._objective, prepared)
                step_seed = int(stream("noise", self._data.seed, round_number, step))
                state.loss = self._backward(prepared, parameters, options, share, step_seed)
                announce("on_gradients")
                if slots is None:
                    _accumulate(gradients, parameters, share)
                else:
                    self._settings.optimizer.step(parameters, slots, state.lr)
                loss, seen = loss + state.loss * share, seen + share
                announce("on_batch_end")
                if (step + 1) % per_epoch == 0 or step + 1 == steps:
                    announce("on_epoch_end")
        announce("on_round_end")
        seen = seen or 1
        return FitResult(loss / seen, steps, {name: total / seen for name, total in gradients.items()})

    def _backward(
        self, prepared: TrainBatch, parameters: Tensors, options: FitOptions, share: float, step_seed: int
    ) -> float:
        def loss(outputs: Tensor, labels: Tensor) -> Tensor:
            mean = self._objective.loss(outputs, labels) / (share or 1)
            return mean if options.loss is None else options.loss(mean, outputs, labels)

        def backward() -> Tensor:
            return self._data.backward(prepared, loss, step_seed)

        def step() -> Tensor:
            for parameter in parameters.values():
                parameter.grad = None
            if options.substitute is None:
                return backward()
            swapped = {f"module.{name}": tensor for name, tensor in options.substitute().items()}
            return torch.func.functional_call(_Holder(self._module), swapped, backward)

        if self.flops is None:
            # A pass of its own, then undone: the round must come out the same in a restarted process.
            before = Weights.of(self._module)
            self.flops = count_flops(step)
            before.load_into(self._module)
        with self._data.context.hardware.training_precision():
            return float(step())


def _accumulate(totals: Tensors, parameters: Tensors, share: float) -> None:
    for name, parameter in parameters.items():
        total = totals.setdefault(name, torch.zeros_like(parameter))
        if parameter.grad is not None:
            total.add_(parameter.grad, alpha=share)
