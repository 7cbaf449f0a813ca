"""The training loop of one client, and the hooks that run around its rounds, epochs and batches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.distributed.gradients import summing_gradients
from fedgraph.errors import InputError, RunError
from fedgraph.graph.schema import HELD_OUT
from fedgraph.kernels.hashing import stream
from fedgraph.models.ops.spmm import count_flops
from fedgraph.models.pyg.probing import has_batch_norm
from fedgraph.sampling.base import MiniBatch
from fedgraph.training.batches import TrainBatch
from fedgraph.training.hidden_rows import ModelOutput, forward_with_hidden
from fedgraph.training.interfaces import TaskData
from fedgraph.training.objectives.base import Objective, Sums
from fedgraph.training.optimizers import Tensors
from fedgraph.training.prediction import Predictions
from fedgraph.training.weights import Weights, set_training, trained_parameters
from fedgraph.workers import SlowProgress, end_stage


@dataclass
class TrainingState:
    """What a hook sees of the training loop.

    Attributes:
        client: The client's name.
        round: The round's number.
        model: The module that is being trained.
        lr: The learning rate. A hook may change it for the rest of the round.
        epoch: Counts from 0 in each round.
        step: Counts from 0 in each round, on through its epochs.
        batch: The step's sampled subgraph, if it has one.
        loss: The step's loss. None until its backward pass is over.
    """

    client: str
    round: int
    model: nn.Module
    lr: float
    epoch: int = 0
    step: int = 0
    batch: MiniBatch | None = None
    loss: float | None = None


class Hook:
    """Callbacks in the training loop. Override any of them. Each is given the loop's `state`.

    Each client makes its own instance for a run, with no arguments.
    """

    def on_round_start(self, state: TrainingState) -> None:
        """Called before the first epoch, when the model has the round's first weights.

        Args:
            state: The client's training as the round begins.
        """

    def on_epoch_start(self, state: TrainingState) -> None:
        """Called before an epoch's first step.

        Args:
            state: The client's training as the epoch begins.
        """

    def on_batch_start(self, state: TrainingState) -> None:
        """Called before a step's forward pass.

        Args:
            state: The client's training before this step.
        """

    def on_gradients(self, state: TrainingState) -> None:
        """Called after the backward pass, and before the gradients are used.

        Args:
            state: The client's training, with this step's gradients on the model's parameters.
        """

    def on_batch_end(self, state: TrainingState) -> None:
        """Called after the gradients are used.

        Args:
            state: The client's training after this step.
        """

    def on_epoch_end(self, state: TrainingState) -> None:
        """Called after an epoch's last step, also if the round cuts the epoch short.

        Args:
            state: The client's training as the epoch ends.
        """

    def on_round_end(self, state: TrainingState) -> None:
        """Called after the last epoch.

        Args:
            state: The client's training as the round ends.
        """


H = TypeVar("H", bound=type[Hook])
T = TypeVar("T")

_registered: dict[str, type[Hook]] = {}


def register_hook(name: str) -> Callable[[H], H]:
    """A class decorator that makes a `Hook` available as `hooks=[<name>]`.

    Args:
        name: What the `hooks` setting calls it.
    """

    def add(kind: H) -> H:
        _registered[name] = kind
        return kind

    return add


def make_hook(name: str) -> Hook:
    """A new instance of the hook that is registered as `name`. Raises `InputError` if none can be made."""
    if name not in _registered:
        raise InputError(f"The hook {name} is not registered on this machine. Load its file with plugins=[FILE].")
    try:
        return _registered[name]()
    except TypeError as error:
        raise InputError(f"The hook {name} cannot be made without arguments: {error}") from None


@dataclass
class Proximal(Hook):
    """FedProx's hook. It adds the gradient of mu / 2 times the squared distance from the round's first weights.

    Attributes:
        mu: The weight of that term.
    """

    mu: float

    def on_round_start(self, state: TrainingState) -> None:
        self._anchors = [parameter.detach().clone() for parameter in state.model.parameters()]

    def on_gradients(self, state: TrainingState) -> None:
        for parameter, anchor in zip(state.model.parameters(), self._anchors, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - anchor, alpha=self.mu)


@dataclass(frozen=True)
class FitOptions:
    """Overrides for one call of `TrainLoop.fit`.

    Attributes:
        loss: Maps (task loss, outputs, labels) to the value to minimise. It is called once in each step.
        hooks: Hooks that run before the run's own.
        epochs: The number of epochs, in place of `trainer.epochs` and `trainer.steps`.
        steps: The number of steps, in place of all of those.
        lr: The learning rate, in place of `optimizer.lr`.
        extra: Further tensors to train, in place.
        substitute: Gives tensors that stand in for the parameters of their names. It is called in each step.
        data: Other examples of the same network to train on, in place of the client's.
        repeat: How many fits of the round this one continues. Each has batches and dropout masks of its own.
    """

    loss: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    hooks: Sequence[Hook] = ()
    epochs: int | None = None
    steps: int | None = None
    lr: float | None = None
    extra: Mapping[str, Tensor] = field(default_factory=dict)
    substitute: Callable[[], Mapping[str, Tensor]] | None = None
    data: TaskData | None = None
    repeat: int = 0


class FitResult(NamedTuple):
    """The outcome of one call of `TrainLoop.fit`.

    Attributes:
        loss: The mean training loss.
        steps: The number of steps.
        gradient: The mean gradient over the steps if the optimiser was left out, and otherwise empty.
    """

    loss: float
    steps: int
    gradient: Tensors


class TrainLoop:
    """Trains, evaluates and predicts at one client, with whatever weights the network holds at the time.

    Args:
        data: The client's examples and its network.
        objective: The loss and the metrics.

    Attributes:
        weight: The client's weight in an average of models.
        flops: The floating-point operations of the first step, without a method's own. None until there has been one.
        batch: The batch of the step in progress, if there is one.
        output: That step's forward pass, while `FitOptions.loss` is being called.
    """

    def __init__(self, data: TaskData, objective: Objective) -> None:
        self._data = data
        self._objective = objective
        self._module = data.network.module
        self.weight = data.weight(objective)
        self._loader = data.loader()
        self._hooks = [make_hook(name) for name in data.run.hooks]
        self.flops: int | None = None
        self.batch: TrainBatch | None = None
        self.output: ModelOutput | None = None

    def fit(self, round_number: int, optimizer_state: Tensors | None, options: FitOptions) -> FitResult:
        """Train the network in place.

        Args:
            round_number: Seeds the batches and dropout.
            optimizer_state: It is updated. With None the weights stay, and gradients are averaged.
            options: What differs from the run's config.

        Raises:
            RunError: If the client is shutting down.
        """
        data = options.data or self._data
        loader = self._loader if options.data is None else data.loader()
        per_epoch = len(loader)
        steps = data.run.trainer.steps or data.run.trainer.epochs * per_epoch
        if options.steps is not None or options.epochs is not None:
            steps = options.steps or (options.epochs or 0) * per_epoch
        lr = data.run.optimizer.lr if options.lr is None else options.lr
        state = TrainingState(data.partition.name, round_number, self._module, lr)
        precision = data.context.hardware.training_precision()

        def call_hooks(event: str) -> None:
            for hook in (*options.hooks, *self._hooks):
                getattr(hook, event)(state)

        set_training(self._module, True)
        parameters = trained_parameters(self._module) | {f"extra:{name}": x for name, x in options.extra.items()}
        gradients: Tensors = {}
        total_loss = total_share = 0.0
        progress = SlowProgress(f"Round {round_number}: {data.partition.name} has taken %d of {steps} steps.")
        draw = round_number + options.repeat * 2**32  # no run has so many rounds
        call_hooks("on_round_start")
        end_stage()
        with closing(loader.batches(draw, steps)) as batches, _summing(data, parameters, steps) as add_up:
            for step, batch in enumerate(batches):
                if data.context.stopping.is_set():
                    raise RunError(f"{data.partition.name} is shutting down.")
                progress.at(step)
                end_stage()
                state.step = step
                state.epoch = step // per_epoch
                self.batch = batch
                state.batch = batch.batch
                state.loss = None
                if step % per_epoch == 0:
                    call_hooks("on_epoch_start")
                call_hooks("on_batch_start")

                share = data.share(self._objective, batch)
                step_seed = int(stream("noise", data.seed, draw, step))
                backward = partial(self._backward, data, batch, parameters, share, step_seed)
                if self.flops is None:
                    # A pass of its own, then undone: the round must come out the same in a restarted process.
                    # It calls none of a method's functions, which may change the method's state.
                    before = Weights.of(self._module)
                    self.flops = count_flops(partial(backward, FitOptions()))
                    before.load_into(self._module)
                    if batch.part is not None and batch.part.fraction:
                        self.flops = round(self.flops / batch.part.fraction)
                with precision:
                    loss = float(backward(options))
                state.loss = add_up(loss)
                call_hooks("on_gradients")
                end_stage()

                if optimizer_state is None:
                    _accumulate(gradients, parameters, share)
                else:
                    data.run.optimizer.step(parameters, optimizer_state, state.lr)
                total_loss += state.loss * share
                total_share += share
                call_hooks("on_batch_end")
                if (step + 1) % per_epoch == 0 or step + 1 == steps:
                    call_hooks("on_epoch_end")
        self.batch = None
        call_hooks("on_round_end")
        data.end_fit(steps)
        total_share = total_share or 1
        return FitResult(total_loss / total_share, steps, {name: x / total_share for name, x in gradients.items()})

    @torch.no_grad()
    def evaluate(self) -> dict[str, Sums]:
        """The objective's sums for each split of `HELD_OUT`. They are empty where the client has no examples."""
        set_training(self._module, False)
        outputs = self._data.evaluate()
        end_stage()
        sums = {split: self._objective.sums(*output) for split, output in outputs.items()}
        return {split: sums.get(split) or self._objective.empty_sums() for split in HELD_OUT}

    @torch.no_grad()
    def count_decisions(self, val: dict[str, Any]) -> dict[str, np.ndarray]:
        """The objective's `decisions` at the threshold in `val`, for each split of `HELD_OUT` that has examples."""
        self._module.eval()
        return {split: self._objective.decisions(*output, val) for split, output in self._data.evaluate().items()}

    @torch.no_grad()
    def predict(self, val: dict[str, Any], embed: bool, mark_incomplete: bool) -> Predictions:
        """Predict for all of the client's examples.

        Args:
            val: The model's validation scores.
            embed: Whether to give embeddings too.
            mark_incomplete: Whether to mark the rows whose neighbourhood lacks a peer's part.
        """
        self._module.eval()
        return self._data.predict(self._objective, val, embed, mark_incomplete)

    def _backward(
        self, data: TaskData, batch: TrainBatch, parameters: Tensors, share: float, step_seed: int, options: FitOptions
    ) -> Tensor:
        """One forward and backward pass, whose gradients replace the earlier ones. Returns the loss.

        For one worker's part of a batch, these are its terms of the whole batch's gradient and loss.
        """
        fraction = 1.0 if batch.part is None else batch.part.fraction

        def task_loss(outputs: Tensor, labels: Tensor) -> Tensor:
            return self._objective.loss(outputs, labels) / (share or 1)

        def backward() -> Tensor:
            if options.loss is None:
                return data.backward(batch, task_loss, step_seed)
            self.output = output = forward_with_hidden(data, batch, step_seed)
            try:
                mean = task_loss(output.outputs, batch.labels) / fraction
                value = options.loss(mean, output.outputs, batch.labels)
            finally:
                self.output = None
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                raise InputError(
                    f"A method's loss must return a tensor of one number that has a gradient, not {value!r:.80}. "
                    "Add its terms to the task's loss without item() or detach(), and take their mean."
                )
            value = value * fraction + output.auxiliary
            value.backward()
            return value.detach()

        for parameter in parameters.values():
            parameter.grad = None
        if not fraction:
            return torch.zeros(())
        return backward() if options.substitute is None else call_with(self._module, options.substitute(), backward)


def _summing(data: TaskData, parameters: Tensors, steps: int) -> AbstractContextManager[Callable[[float], float]]:
    """Gives what turns a worker's gradients and loss into the whole batch's. A lone worker's are those already."""
    if data.workers is None:
        return nullcontext(float)
    why = data.run.trainer.objection_to_workers()
    if why is None and has_batch_norm(data.network.module) and not data.pools_statistics:
        why = "this model's batch normalisation needs the whole batch. Set model.norm=layer"
    if why is not None:
        raise InputError(f"{data.partition.name} has several workers, and {why}, or start that client with one.")
    return summing_gradients(data.workers, parameters, steps, data.pools_statistics)


def call_with(module: nn.Module, tensors: Mapping[str, Tensor], function: Callable[[], T]) -> T:
    """Call `function` while `tensors` stand in for the parameters and buffers of their names in `module`."""
    swapped = {f"module.{name}": tensor for name, tensor in tensors.items()}
    return torch.func.functional_call(_Holder(module), swapped, function)


class _Holder(nn.Module):
    """Lets `functional_call` swap a module's parameters while any function runs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], T]) -> T:
        return function()


def _accumulate(totals: Tensors, parameters: Tensors, share: float) -> None:
    """Add `share` times each parameter's gradient to its total."""
    for name, parameter in parameters.items():
        total = totals.setdefault(name, torch.zeros_like(parameter))
        if parameter.grad is not None:
            total.add_(parameter.grad, alpha=share)
