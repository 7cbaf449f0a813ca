"""How the server turns clients' updates into the next model. An option wraps one of Flower's, or is a `Method`.

The public interface of a federated method (docs/extending.md).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.federation.strategies.payloads import Tree
from fedgraph.registry import Component, Registry
from fedgraph.settings import Share, suggest
from fedgraph.training.interfaces import TaskData
from fedgraph.training.loop import FitOptions, FitResult, Hook, TrainLoop
from fedgraph.training.optimizers import Optimizer, Tensors
from fedgraph.training.weights import Arrays, mean_of, named_tensors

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


strategies: Registry[Strategy] = Registry("strategy", "fedgraph.federation.strategies")


class ClientRound:
    """A client in one round. `state` is kept from round to round. `received` and `reply` are the payloads."""

    def __init__(self, data: TaskData, loop: TrainLoop, number: int, state: Tree, received: Tree) -> None:
        self.name, self.round, self.seed = data.partition.name, number, data.seed
        self.schema, self.lr, self.model = data.partition.schema, data.run.optimizer.lr, data.network.module
        self.state, self.received = state, received
        self.reply: Tree = {}
        self._data, self._loop = data, loop
        self._optimizers: dict[str, Tensors] = {}
        self._fitted: list[FitResult] = []

    def weights(self) -> Tensors:
        """A copy of the model's parameters and buffers."""
        return {name: tensor.detach().clone() for name, tensor in named_tensors(self.model).items()}

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Copy some or all of the weights into the model."""
        tensors = named_tensors(self.model)
        for name, tensor in weights.items():
            if name not in tensors:
                raise InputError(f"The model has no tensor {name}.{suggest(name, list(tensors))}")
            tensors[name].copy_(tensor)

    def standalone(self) -> nn.Module:
        """A copy of the model as `load_model` would give it, to call on any graph."""
        module = self._data.run.standalone(self.schema)
        module.load_state_dict(self.model.state_dict())
        return module.eval()

    def fit(
        self,
        *,
        loss: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        hooks: Sequence[Hook] = (),
        epochs: int | None = None,
        steps: int | None = None,
        lr: float | None = None,
        optimizer: str | None = "main",
        extra: Mapping[str, Tensor] | None = None,
        substitute: Callable[[], Mapping[str, Tensor]] | None = None,
    ) -> int:
        """Train the model on the client's examples, and return the number of steps.

        `loss(task_loss, outputs, labels)` gives what to minimise. `optimizer` names a state that is kept between
        rounds, and None starts afresh. The tensors in `extra` are trained too, in place. Those that `substitute()`
        gives stand in for the parameters of their names in each step.
        """
        if not self._loop.weight:
            return 0
        slots = {} if optimizer is None else self._optimizers.setdefault(optimizer, {})
        extra = {name: tensor.requires_grad_() for name, tensor in (extra or {}).items()}
        self._fitted.append(
            self._loop.fit(self.round, slots, FitOptions(loss, hooks, epochs, steps, lr, extra, substitute))
        )
        for tensor in extra.values():
            tensor.requires_grad_(False).grad = None
        return self._fitted[-1].steps


@dataclass(frozen=True)
class Update:
    """What a client sent: its shared `weights` after training from `start` on so many `examples`."""

    weights: Tensors
    start: Tensors
    examples: float
    payload: Tree


@dataclass
class ServerRound:
    """`clients` are those that can train, with their numbers of examples. `weights` and `state` are kept.

    `parameters` names those of the weights that are not buffers.
    """

    round: int
    seed: int
    clients: Mapping[str, int]
    parameters: tuple[str, ...]
    weights: Tensors
    state: Tree

    def average(self, updates: Iterable[Update], shares: Iterable[float] | None = None) -> Tensors:
        """The mean of the updates' weights, by their examples unless `shares` are given."""
        updates = list(updates)
        factors = [one.examples for one in updates] if shares is None else [float(share) for share in shares]
        return {
            name: torch.from_numpy(mean_of([one.weights[name].detach().numpy() for one in updates], factors)).clone()
            for name in updates[0].weights
        }


class Method(Strategy):
    """Override any of these. As it stands, this is FedAvg. Annotated attributes are settings of `strategy`."""

    fraction: Share = 1.0

    # Whether each client keeps the round that is best on its own validation data.
    own_best: ClassVar[bool] = False

    def local(self, model: nn.Module) -> Iterable[str]:
        """The names of the parameters and buffers that never leave a client."""
        return ()

    def train(self, client: ClientRound) -> None:
        """What `client.model` holds afterwards is the client's update."""
        client.fit()

    def personalise(self, client: ClientRound) -> None:
        """What `client.model` holds afterwards is evaluated, and predicts. Other changes are discarded."""

    def aggregate(self, server: ServerRound, updates: Mapping[str, Update]) -> None:
        """Set `server.weights` and `server.state`. `updates` are by client, in name order."""
        server.weights = server.average(updates.values())

    def model_for(self, server: ServerRound, client: str) -> Mapping[str, Tensor]:
        """The shared weights that a client is sent."""
        return server.weights

    def payload_for(self, server: ServerRound, client: str) -> Tree:
        """What a client finds in `received`."""
        return {}

    def _overrides(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Method, name) for name in names)

    def _needs_each_update(self) -> bool:
        return self._overrides("aggregate", "model_for", "payload_for")


M = TypeVar("M", bound=type[Method])


def register_method(name: str) -> Callable[[M], M]:
    """A class decorator that makes a `Method` available as `strategy=<name>`."""

    def add(kind: M) -> M:
        if not (isinstance(kind, type) and issubclass(kind, Method)):
            raise InputError(f"The method {name} must be a subclass of fedgraph.Method.")
        taken = None if kind.__module__.startswith("fedgraph.") else strategies.load().get(name)
        if not name.isidentifier() or (taken is not None and taken.__module__.startswith("fedgraph.")):
            raise InputError(f"{name!r} cannot name a method: it must be an identifier, and not a built-in's name.")
        return strategies.register(name)(kind)

    return add


def local_names(strategy: Strategy | None, module: nn.Module) -> frozenset[str]:
    if not isinstance(strategy, Method):
        return frozenset()
    names, known = frozenset(strategy.local(module)), list(module.state_dict())
    for name in sorted(names.difference(known)):
        raise InputError(f"strategy={strategy.name} keeps {name} local, which the model lacks.{suggest(name, known)}")
    return names


def is_personal(strategy: Strategy | None, local: frozenset[str]) -> bool:
    """Whether clients end with models of their own."""
    return isinstance(strategy, Method) and (
        bool(local) or strategy.own_best or strategy._overrides("personalise", "model_for")
    )
