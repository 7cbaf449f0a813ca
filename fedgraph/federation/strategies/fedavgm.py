from collections.abc import Sequence
from typing import Any

from flwr.serverapp import strategy as flower

from fedgraph.federation.strategies import EVERY_NODE, Averaging, strategies
from fedgraph.settings import Positive, Rate
from fedgraph.training.optimizers import Optimizer
from fedgraph.training.weights import Arrays


@strategies.register("fedavgm")
class FedAvgM(Averaging):
    """FedAvg with momentum at the server. Flower keeps it as a list, in the order of the parameters."""

    lr: Positive
    momentum: Rate

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedAvgM(server_learning_rate=self.lr, server_momentum=self.momentum, **EVERY_NODE)

    def state(self, built: Any) -> Arrays:
        return dict(zip(built.current_arrays, built.momentum_vector, strict=True)) if built.momentum_vector else {}

    def restore(self, built: Any, state: Arrays, parameters: Sequence[str]) -> None:
        built.momentum_vector = [state[name] for name in parameters] if state else None
