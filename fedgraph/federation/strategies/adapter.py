"""A strategy, driven for one round at a time. All weights here are the shared ones."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedgraph.errors import FedgraphError, RunError
from fedgraph.federation.flower.serde import to_record
from fedgraph.federation.messages import CONFIG, PARAMETERS, TRAIN
from fedgraph.federation.strategies import payloads
from fedgraph.federation.strategies.base import Method, ServerRound, Strategy, Update
from fedgraph.training.optimizers import Optimizer
from fedgraph.training.weights import Arrays, Weights, mean_of, to_arrays, to_tensors

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Contribution:
    """An update that has been checked."""

    weights: Weights
    weight: float
    payload: payloads.Tree = field(default_factory=dict)


@dataclass(frozen=True)
class _Selection:
    node_ids: list[int]

    def get_node_ids(self) -> Iterable[int]:
        return self.node_ids


def selection(node_ids: Iterable[int]) -> Grid:
    """All that Flower's strategies ask of a grid in order to configure a round."""
    return cast(Grid, _Selection(list(node_ids)))


def flower_reply(parameters: Arrays, weight: float) -> Message:
    content = RecordDict({PARAMETERS: to_record(parameters), "metrics": MetricRecord({"num-examples": weight})})
    return Message(content, 1, TRAIN)


class Aggregator:
    """`weights` are those after the latest round. If `by_client`, clients are sent different models."""

    weights: Weights
    by_client = False

    def state(self) -> Arrays:
        raise NotImplementedError

    def configure(self, round_number: int, node_ids: Iterable[int]) -> ConfigRecord:
        """What the clients that train are told."""
        return ConfigRecord()

    def model_for(self, client: str) -> Weights:
        return self.weights

    def payload_for(self, client: str, training: bool) -> Arrays:
        return {}

    def aggregate(self, round_number: int, updates: Mapping[str, Contribution]) -> None:
        raise NotImplementedError


class FlowerAggregator(Aggregator):
    """Flower's strategies see the parameters only. Buffers are averaged."""

    def __init__(self, settings: Strategy, optimizer: Optimizer, state: Arrays, weights: Weights) -> None:
        self._settings, self._strategy, self.weights = settings, settings.build(optimizer), weights
        settings.restore(self._strategy, state, list(weights.parameters))

    def state(self) -> Arrays:
        return self._settings.state(self._strategy)

    def configure(self, round_number: int, node_ids: Iterable[int]) -> ConfigRecord:
        record = to_record(self.weights.parameters)
        first, *_ = self._strategy.configure_train(round_number, record, ConfigRecord(), selection(list(node_ids)[:1]))
        return first.content.config_records[CONFIG]

    def aggregate(self, round_number: int, updates: Mapping[str, Contribution]) -> None:
        old, models, shares = (
            self.weights,
            [one.weights for one in updates.values()],
            [one.weight for one in updates.values()],
        )
        replies = [flower_reply(model.parameters, share) for model, share in zip(models, shares, strict=True)]
        record, _ = self._strategy.aggregate_train(round_number, replies)
        assert record is not None
        self.weights = Weights(
            {name: record[name].numpy().astype(array.dtype, copy=False) for name, array in old.parameters.items()},
            {name: mean_of([model.buffers[name] for model in models], shares) for name in old.buffers},
        )


class MethodAggregator(Aggregator):
    """The method sees its state as a checkpoint would restore it, so a resumed run goes on alike."""

    def __init__(
        self, method: Method, seed: int, clients: Mapping[str, int], done: int, state: Arrays, weights: Weights
    ) -> None:
        self._method, self._state, self.weights = method, state, weights
        self._seed, self._clients, self.by_client = seed, clients, method._overrides("model_for")
        self._server = self._restored(done + 1)

    def state(self) -> Arrays:
        return self._state

    def model_for(self, client: str) -> Weights:
        if not self.by_client:
            return self.weights
        with self._calling("model_for"):
            return self._checked(self._method.model_for(self._server, client))

    def payload_for(self, client: str, training: bool) -> Arrays:
        if not training and not self._method._overrides("personalise"):
            return {}
        with self._calling("payload_for"):
            return payloads.pack(self._method.payload_for(self._server, client))

    def aggregate(self, round_number: int, updates: Mapping[str, Contribution]) -> None:
        server = self._restored(round_number)
        given = {
            name: Update(
                to_tensors(one.weights.arrays, _CPU),
                to_tensors(self.model_for(name).arrays, _CPU),
                one.weight,
                one.payload,
            )
            for name, one in updates.items()
        }
        with self._calling("aggregate"):
            self._method.aggregate(server, given)
            self.weights, self._state = self._checked(server.weights), payloads.pack(server.state)
        self._server = self._restored(round_number + 1)

    def _restored(self, round_number: int) -> ServerRound:
        names, weights = tuple(self.weights.parameters), to_tensors(self.weights.arrays, _CPU)
        return ServerRound(round_number, self._seed, dict(self._clients), names, weights, payloads.unpack(self._state))

    def _checked(self, tensors: Mapping[str, Any]) -> Weights:
        arrays, like = to_arrays(dict(tensors)), self.weights.arrays
        if why := Weights(like, {}).mismatch(Weights(arrays, {})):
            raise RunError(f"strategy={self._method.name} made weights that do not fit the model: {why}.")
        return self.weights.updated(arrays)

    @contextmanager
    def _calling(self, part: str) -> Iterator[None]:
        try:
            yield
        except FedgraphError:
            raise
        except Exception as error:
            log.exception("strategy=%s raised.", self._method.name)
            raise RunError(
                f"Round {self._server.round}: the {part} of strategy={self._method.name} raised {error!r:.500}."
            ) from None
