"""How the server turns clients' updates into the next model. An option wraps one of Flower's, or is a `Method`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedgraph.registry import Component, Registry
from fedgraph.settings import Share
from fedgraph.training.optimizers import Optimizer
from fedgraph.training.weights import Arrays

# We choose each round's clients and show the strategy only those. Flower's default of 2 would wait for ever.
EVERY_NODE: dict[str, Any] = {"min_train_nodes": 1, "min_evaluate_nodes": 1, "min_available_nodes": 1}


class Strategy(Component):
    """`fraction` of the clients that have training labels train in a round."""

    fraction: Share

    # Attributes of the Flower strategy that a checkpoint must hold: each None, or arrays by name.
    remembered: ClassVar[tuple[str, ...]] = ()

    # Whether clients send a gradient in place of a model.
    gradients: ClassVar[bool] = False

    def _needs_each_update(self) -> bool:
        """False if the updates' mean is all that it reads."""
        return True

    def build(self, optimizer: Optimizer) -> FlowerStrategy:
        raise NotImplementedError

    def check(self, trainers: int) -> None:
        """Raise `InputError` if the strategy cannot work with this many updates a round."""

    def state(self, built: FlowerStrategy) -> Arrays:
        held = {attribute: getattr(built, attribute) or {} for attribute in self.remembered}
        return {f"{attribute}/{name}": array for attribute, arrays in held.items() for name, array in arrays.items()}

    def restore(self, built: FlowerStrategy, state: Arrays, parameters: Sequence[str]) -> None:
        for attribute in self.remembered:
            prefix = f"{attribute}/"
            arrays = {name.removeprefix(prefix): array for name, array in state.items() if name.startswith(prefix)}
            setattr(built, attribute, arrays or None)


class Averaging(Strategy):
    """Reads only the mean of the updates, so it works under secure aggregation and differential privacy."""

    def _needs_each_update(self) -> bool:
        return False


strategies: Registry[Strategy] = Registry("strategy", __name__)
