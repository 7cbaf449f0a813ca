"""One client's work in a run: evaluate the model that it is sent, and train from it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from fedgraph.errors import RunError
from fedgraph.kernels.hashing import stream
from fedgraph.models.flops import count_flops
from fedgraph.training.hooks import Hook, TrainingState, make_hook
from fedgraph.training.objectives import Objective, Sums
from fedgraph.training.optimizers import Tensors
from fedgraph.training.prediction import Predictions
from fedgraph.training.weights import Arrays, Weights, to_arrays, to_tensors, trained_parameters
from fedgraph.training.workbench import HELD_OUT, Prepared, Workbench


@dataclass(frozen=True)
class Update:
    """`weight` is the client's share in an average: its training examples, by class weight."""

    weights: Weights
    weight: float
    loss: float
    steps: int
    flops: int
    optimizer_state: Arrays


class Learner:
    def __init__(self, bench: Workbench, objective: Objective) -> None:
        self._bench, self._objective, self._settings, self._stopping = bench, objective, bench.run, bench.site.stopping
        self._name, self._module = bench.partition.name, bench.network.module
        self._weight, self._loader = bench.weight(objective), bench.loader()
        self._hooks = [make_hook(name) for name in bench.run.hooks]
        self._flops: int | None = None

    def evaluate(self, weights: Weights) -> dict[str, Sums]:
        weights.load_into(self._module)
        self._module.eval()
        with torch.no_grad():
            found, objective = self._bench.evaluate(), self._objective
        return {
            split: objective.sums(*found[split]) if split in found else objective.empty_sums() for split in HELD_OUT
        }

    def predict(self, weights: Weights, val: dict[str, Any], embed: bool, flag: bool) -> Predictions:
        weights.load_into(self._module)
        self._module.eval()
        with torch.no_grad():
            return self._bench.predict(self._objective, val, embed, flag)

    def train(
        self,
        weights: Weights,
        round_number: int,
        optimizer_state: Arrays | None,
        extra_hooks: Sequence[Hook] = (),
    ) -> Update:
        """Without an optimiser's state no step is taken, and the update holds the mean gradient instead."""
        trainer, per_epoch = self._settings.trainer, len(self._loader)
        steps, hooks = trainer.steps or trainer.epochs * per_epoch, [*extra_hooks, *self._hooks]
        weights.load_into(self._module)
        self._module.train()
        parameters = trained_parameters(self._module)
        slots = to_tensors(optimizer_state or {}, self._bench.device)
        gradients: Tensors = {}
        state = TrainingState(self._name, round_number, self._module, self._settings.optimizer.lr)
        loss = seen = 0.0

        def announce(event: str) -> None:
            for hook in hooks:
                getattr(hook, event)(state)

        announce("on_round_start")
        with closing(self._loader.batches(round_number, steps)) as batches:
            for step, prepared in enumerate(batches):
                if self._stopping.is_set():
                    raise RunError(f"{self._name} is shutting down.")
                state.step, state.epoch, state.batch, state.loss = (
                    step,
                    step // per_epoch,
                    prepared.batch,
                    None,
                )
                if step % per_epoch == 0:
                    announce("on_epoch_start")
                announce("on_batch_start")
                share = self._objective.weight(prepared.labels)
                state.loss = self._backward(prepared, share, int(stream("noise", self._bench.seed, round_number, step)))
                announce("on_gradients")
                if optimizer_state is None:
                    _accumulate(gradients, parameters, share)
                else:
                    self._settings.optimizer.step(parameters, slots, state.lr)
                loss, seen = loss + state.loss * share, seen + share
                announce("on_batch_end")
                if (step + 1) % per_epoch == 0 or step + 1 == steps:
                    announce("on_epoch_end")
        self._bench.end_training()
        announce("on_round_end")

        result = Weights.of(self._module)
        if optimizer_state is None:
            result = Weights(to_arrays({name: total / seen for name, total in gradients.items()}), result.buffers)
        return Update(result, self._weight, loss / seen, steps, self._flops or 0, to_arrays(slots))

    def _backward(self, prepared: Prepared, share: float, noise: int) -> float:
        def mean_loss() -> torch.Tensor:
            self._module.zero_grad()
            return self._bench.backward(prepared, lambda *pair: self._objective.loss(*pair) / share, noise)

        if self._flops is None:
            # A pass of its own, then undone: the round must come out the same in a restarted process.
            before = Weights.of(self._module)
            self._flops = count_flops(mean_loss)
            before.load_into(self._module)
        return float(mean_loss())


def _accumulate(totals: Tensors, parameters: Tensors, share: float) -> None:
    for name, parameter in parameters.items():
        total = totals.setdefault(name, torch.zeros_like(parameter))
        if parameter.grad is not None:
            total.add_(parameter.grad, alpha=share)
