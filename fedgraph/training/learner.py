"""One client's work in a run: evaluate the model that it is sent, and train from it."""

import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import PlainValidator

from fedgraph.errors import InputError, RunError
from fedgraph.exchange.asker import Asker
from fedgraph.kernels.hashing import stream
from fedgraph.models import Model, Network, models
from fedgraph.models.flops import count_flops
from fedgraph.sampling.neighbor import per_hop
from fedgraph.settings import Natural, Settings
from fedgraph.training.hooks import Hook, TrainingState, make_hook
from fedgraph.training.inference import Evaluation, Inference
from fedgraph.training.objectives import Objective, Sums
from fedgraph.training.optimizers import Optimizer, Tensors, optimizers
from fedgraph.training.prediction import Predictions, predict
from fedgraph.training.tasks import NodeTask, target_of, tasks
from fedgraph.training.trainers import Trainer, trainers
from fedgraph.training.weights import Arrays, Weights, to_arrays, to_tensors, trained_parameters
from fedgraph.training.workbench import Prepared, Workbench

HELD_OUT = ("val", "test")


class Learning(Settings):
    seed: Natural
    task: Annotated[NodeTask, PlainValidator(tasks.parse)]
    model: Annotated[Model, PlainValidator(models.parse)]
    trainer: Annotated[Trainer, PlainValidator(trainers.parse)]
    optimizer: Annotated[Optimizer, PlainValidator(optimizers.parse)]
    eval: Evaluation
    hooks: tuple[str, ...]

    def __post_init__(self) -> None:
        self.trainer.check(self.model.layers)
        if getattr(self.trainer, "balance", False) and self.task.class_weight == "balanced":
            raise InputError("trainer.balance and task.class_weight=balanced would correct twice. Choose one.")
        per_hop(self.eval.fanout, self.model.layers, "eval.fanout")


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
    def __init__(
        self,
        settings: Learning,
        network: Network,
        objective: Objective,
        asker: Asker,
        device: torch.device,
        stopping: threading.Event,
    ) -> None:
        partition, task = asker.partition, settings.task
        self._settings, self._objective, self._stopping = settings, objective, stopping
        self._name, self._module = partition.name, network.module.to(device)
        self._bench = bench = Workbench(
            asker,
            network,
            target_of(partition.schema).node_type,
            task.labels(partition),
            settings.model.layers,
            settings.seed,
            device,
        )
        examples = task.examples(partition, "train")
        self._weight = objective.weight(torch.from_numpy(bench.labels[examples]))
        self._loader = settings.trainer.loader(bench, examples)
        self._held_out = {split: task.examples(partition, split) for split in HELD_OUT}
        self._evaluated = np.union1d(*self._held_out.values())
        self._inference = Inference(bench, self._evaluated, settings.eval)
        self._hooks = [make_hook(name) for name in settings.hooks]
        self._flops: int | None = None

    def evaluate(self, weights: Weights) -> dict[str, Sums]:
        if not len(self._evaluated):
            return {split: self._objective.empty_sums() for split in HELD_OUT}
        weights.load_into(self._module)
        outputs, labels = self._inference.run().outputs, self._bench.labels
        return {
            split: self._objective.sums(outputs[np.searchsorted(self._evaluated, rows)], torch.from_numpy(labels[rows]))
            for split, rows in self._held_out.items()
        }

    def predict(self, weights: Weights, val: dict[str, Any], embed: bool, flag: bool) -> Predictions:
        weights.load_into(self._module)
        return predict(self._bench, self._objective, self._settings.eval, val, embed, flag)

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
        announce("on_round_end")

        result = Weights.of(self._module)
        if optimizer_state is None:
            result = Weights(to_arrays({name: total / seen for name, total in gradients.items()}), result.buffers)
        return Update(result, self._weight, loss / seen, steps, self._flops or 0, to_arrays(slots))

    def _backward(self, prepared: Prepared, share: float, noise: int) -> float:
        def mean_loss() -> torch.Tensor:
            self._module.zero_grad()
            loss = self._objective.loss(self._bench.network.forward(prepared.inputs, noise), prepared.labels) / share
            loss.backward()
            return loss.detach()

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
