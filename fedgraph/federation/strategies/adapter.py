"""The adapter that makes a `Method` of a `flwr.serverapp.strategy.Strategy`.

Flower's strategy runs at the server, and sees only the parameters: buffers are averaged. We choose each round's
clients and send the messages, so the strategy is asked only for its config record and its aggregate. Clients are
not told which strategy it is. They train as that record says.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord
from flwr.serverapp.strategy import Strategy

from fedgraph.federation import messages
from fedgraph.federation.flower.serde import record_dict, to_record, values_of
from fedgraph.federation.strategies.base import Aggregator, Method
from fedgraph.federation.strategies.payloads import pack
from fedgraph.federation.strategies.round_context import ClientInputs, Contribution, LocalUpdate
from fedgraph.graph.array_files import group, grouped
from fedgraph.training.loop import FitOptions, Proximal
from fedgraph.training.optimizers import Optimizer
from fedgraph.training.weights import Arrays, Weights, flatten, mean_of, to_arrays, to_tensors, trained_parameters

# Arguments for a strategy's constructor. It is shown one client, and Flower's default of 2 would wait for ever.
EVERY_NODE: dict[str, Any] = {"min_train_nodes": 1, "min_evaluate_nodes": 1, "min_available_nodes": 1}

# Keys of the config record that a client acts on. Flower's FedProx fixes the first.
PROXIMAL_MU = "proximal-mu"
WANTS_GRADIENT = "gradient"
LR = "lr"
EPOCHS = "local-epochs"
CLIPPING_NORM = "clipping-norm"

# In the payload of a client that clips: 1 if its update was too long. Flower's adaptive clipping reads this metric.
NORM_BIT = "norm_bit"

# What clients are told of a user's own Flower strategy. One that is too old to act on all those keys refuses it.
BY_CONFIG = {"name": "flower"}


class FlowerMethod(Method):
    """A Flower strategy as a `Method`. A subclass gives `build`. Clients use this class itself, whatever the strategy.

    Attributes:
        remembered: The attributes of the Flower strategy that a checkpoint must hold: each None, or arrays by name.
        averages: Whether the strategy reads only the mean of the updates, so that it works under secure aggregation
            and differential privacy.
    """

    remembered: ClassVar[tuple[str, ...]] = ()
    averages: ClassVar[bool] = False

    def build(self, optimizer: Optimizer) -> Strategy:
        """Return the Flower strategy. It is called once a run, at the server.

        Args:
            optimizer: The run's optimiser, for a strategy that steps at the server.
        """
        raise NotImplementedError

    def state(self, strategy: Strategy) -> Arrays:
        """Return what a checkpoint must hold of the strategy.

        Args:
            strategy: What `build` returned, after a round.
        """
        return grouped({attribute: getattr(strategy, attribute) or {} for attribute in self.remembered})

    def restore(self, strategy: Strategy, state: Arrays, parameters: Sequence[str]) -> None:
        """Put a checkpoint's state back into the strategy.

        Args:
            strategy: What `build` has just returned.
            state: What `state` returned, or nothing in a new run.
            parameters: The names of the model's parameters, in order.
        """
        for attribute in self.remembered:
            setattr(strategy, attribute, group(state, attribute) or None)

    def _needs_each_update(self) -> bool:
        return not self.averages

    def _client_settings(self) -> dict[str, Any] | None:
        return None

    def _local_update(self, inputs: ClientInputs, local: frozenset[str]) -> LocalUpdate:
        config = inputs.train_config
        module = inputs.data.network.module
        options = FitOptions(
            hooks=[Proximal(float(config[PROXIMAL_MU]))] if PROXIMAL_MU in config else [],
            epochs=int(config[EPOCHS]) if EPOCHS in config else None,
            lr=float(config[LR]) if LR in config else None,
        )
        is_gradient = bool(config.get(WANTS_GRADIENT))
        slots = to_tensors(group(inputs.state, "optimizer"), inputs.data.device, share=True)
        fit = inputs.loop.fit(inputs.round, None if is_gradient else slots, options)
        trained = trained_parameters(module)
        for parameter in trained.values():
            parameter.grad = None  # a simulation's next client then gets this memory, which is in the cache
        parameters = to_arrays(fit.gradient if is_gradient else trained, share=True)
        reply = {}
        if CLIPPING_NORM in config:
            parameters, reply[NORM_BIT] = _clipped(parameters, inputs.weights.parameters, float(config[CLIPPING_NORM]))
        weights = Weights(parameters, Weights.of(module).buffers if inputs.weights.buffers else {})
        return LocalUpdate(
            weights, is_gradient, pack(reply), [fit], grouped({"optimizer": to_arrays(slots, share=True)})
        )

    def _aggregator_class(self) -> type[Aggregator]:
        return _FlowerAggregator


class ServerOnly(FlowerMethod):
    """A user's Flower strategy in the terms of a job. A site reads them without having the strategy's code.

    Attributes:
        at_server: The strategy's name and settings, for the person who approves the job.
    """

    at_server: dict[str, Any]

    averages = True  # the server has checked the strategy itself

    def _client_settings(self) -> Any:
        return BY_CONFIG


class _FlowerAggregator(Aggregator):
    """Keeps one Flower strategy for the whole run, and hands it the arrays without making tensors of them."""

    method: FlowerMethod

    @cached_property
    def _strategy(self) -> Strategy:
        strategy = self.method.build(self.optimizer)
        self.method.restore(strategy, self.state, list(self.weights.parameters))
        return strategy

    def train_config(self, node_ids: list[int]) -> ConfigRecord:
        grid: Any = SimpleNamespace(get_node_ids=lambda: node_ids[:1])  # all that a strategy asks of it here
        first, *_ = self._strategy.configure_train(self.round, to_record(self.weights.parameters), ConfigRecord(), grid)
        return first.content.config_records[messages.CONFIG]

    def aggregate(self, updates: Mapping[str, Contribution]) -> None:
        given = list(updates.values())
        if self.method.averages:  # Flower's checks of a reply take longer than adding it to the mean
            given = [_mean(given)]
        record, _ = self._strategy.aggregate_train(self.round, [_reply(update) for update in given])
        assert record is not None
        old = self.weights
        self.weights = Weights(
            {name: values_of(record[name]).astype(array.dtype, copy=False) for name, array in old.parameters.items()},
            averaged_buffers(old, updates),
        )
        self.state = self.method.state(self._strategy)
        self.round += 1


def averaged_buffers(old: Weights, updates: Mapping[str, Contribution]) -> Arrays:
    """Return the weighted mean over `updates` of each buffer that the model `old` has."""
    shares = [update.weight for update in updates.values()]
    return {name: mean_of([one.weights.buffers[name] for one in updates.values()], shares) for name in old.buffers}


def _clipped(trained: Arrays, sent: Arrays, norm: float) -> tuple[Arrays, int]:
    """The parameters with their change clipped to `norm`, as by Flower's clipping mods, and 1 if it was longer."""
    changes = {name: array - sent[name] for name, array in trained.items()}
    length = float(np.linalg.norm(flatten(changes, np.float64)))
    if length <= norm:
        return trained, 0
    return {name: np.asarray(sent[name] + change * (norm / length)) for name, change in changes.items()}, 1


def _mean(updates: Sequence[Contribution]) -> Contribution:
    """The weighted mean of the parameters, with the roundings of Flower's own, as one update."""
    total = sum(update.weight for update in updates)
    first, *others = updates
    means = {}
    for name, array in first.weights.parameters.items():
        means[name] = mean = np.asarray(array * (first.weight / total))
        term = np.empty_like(mean)
        for update in others:
            mean += np.multiply(update.weights.parameters[name], update.weight / total, out=term)
    return Contribution(Weights(means, {}), total)


def _reply(update: Contribution) -> Message:
    """An update in the form of a Flower client's reply."""
    arrays = to_record(update.weights.parameters)
    metrics = MetricRecord({"num-examples": update.weight})
    return Message(record_dict({messages.PARAMETERS: arrays, "metrics": metrics}), 1, messages.TRAIN)
