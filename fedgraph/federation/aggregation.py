"""A Flower strategy, driven for one round at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedgraph.federation.flower import to_record
from fedgraph.federation.messages import BUFFERS, PARAMETERS
from fedgraph.federation.strategies import Strategy
from fedgraph.training.optimizers import Optimizer
from fedgraph.training.weights import Arrays, Weights


@dataclass(frozen=True)
class Contribution:
    """An update that has been checked, and the message that asked for it."""

    request: Message
    weights: Weights
    weight: float


@dataclass(frozen=True)
class _Selection:
    """All that Flower's strategies ask of a grid in order to configure a round."""

    node_ids: list[int]

    def get_node_ids(self) -> Iterable[int]:
        return self.node_ids


class Aggregator:
    def __init__(self, settings: Strategy, optimizer: Optimizer, state: Arrays, weights: Weights) -> None:
        self._settings, self._strategy = settings, settings.build(optimizer)
        settings.restore(self._strategy, state, list(weights.parameters))

    def state(self) -> Arrays:
        return self._settings.state(self._strategy)

    def configure(self, round_number: int, weights: Weights, node_ids: Mapping[str, int]) -> dict[str, RecordDict]:
        """What each chosen client is sent. Strategies see the parameters only."""
        grid = cast(Grid, _Selection(list(node_ids.values())))
        messages = self._strategy.configure_train(round_number, to_record(weights.parameters), ConfigRecord(), grid)
        contents = {message.metadata.dst_node_id: message.content for message in messages}
        buffers = to_record(weights.buffers)
        return {name: RecordDict({**contents[node], BUFFERS: buffers}) for name, node in node_ids.items()}

    def aggregate(self, round_number: int, weights: Weights, updates: list[Contribution]) -> Weights:
        replies = []
        for update in updates:
            ordered = to_record({name: update.weights.parameters[name] for name in weights.parameters})
            content = RecordDict({PARAMETERS: ordered, "metrics": MetricRecord({"num-examples": update.weight})})
            replies.append(Message(content, reply_to=update.request))
        record, _ = self._strategy.aggregate_train(round_number, replies)
        assert record is not None
        shares = [update.weight for update in updates]
        return Weights(
            {name: record[name].numpy().astype(old.dtype, copy=False) for name, old in weights.parameters.items()},
            {name: _mean([update.weights.buffers[name] for update in updates], shares) for name in weights.buffers},
        )


def _mean(arrays: list[np.ndarray], shares: list[float]) -> np.ndarray:
    """In the arrays' own dtype. A buffer that nobody changed stays exactly as it was."""
    if all(np.array_equal(array, arrays[0]) for array in arrays):
        return arrays[0]
    mean = np.average(np.stack(arrays).astype(np.float64), axis=0, weights=shares)
    return np.asarray(mean if arrays[0].dtype.kind == "f" else np.rint(mean)).astype(arrays[0].dtype)
