"""FedSGD, from McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized Data (2017)."""

from collections.abc import Iterable

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from fedgraph.federation.flower.serde import to_record
from fedgraph.federation.strategies.adapter import EVERY_NODE, WANTS_GRADIENT, FlowerMethod
from fedgraph.federation.strategies.base import strategies
from fedgraph.federation.strategies.payloads import CPU
from fedgraph.training.optimizers import Optimizer
from fedgraph.training.weights import Arrays, to_arrays, to_tensors


def _tensors(record: ArrayRecord) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array.numpy()) for name, array in record.items()}


class _ServerStep(flower.FedAvg):
    """A Flower strategy that asks for gradients, and steps with their mean. `slots` is the optimiser's state."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(**EVERY_NODE)
        self._optimizer = optimizer
        self.slots: Arrays | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._parameters = _tensors(arrays)
        config[WANTS_GRADIENT] = True
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        gradients, metrics = super().aggregate_train(server_round, replies)
        assert gradients is not None
        for name, gradient in _tensors(gradients).items():
            self._parameters[name].grad = gradient
        slots = to_tensors(self.slots or {}, CPU)
        self._optimizer.step(self._parameters, slots, self._optimizer.lr)
        self.slots = to_arrays(slots)
        return to_record(to_arrays(self._parameters)), metrics


@strategies.register("fedsgd")
class FedSgd(FlowerMethod):
    """Clients send one gradient a round, and the server takes the optimiser's step with their mean.

    It has no settings of its own: those of `optimizer` apply, at the server.
    """

    averages = True
    remembered = ("slots",)
    gradients = True

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return _ServerStep(optimizer)
