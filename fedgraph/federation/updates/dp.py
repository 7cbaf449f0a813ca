"""Client-level differential privacy (`privacy.dp`): clipping, noise from the system's entropy, and the account."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from flwr.app import Message, RecordDict

from fedgraph.errors import InputError
from fedgraph.exchange.privacy.noise import gaussian_epsilon
from fedgraph.federation.config import DifferentialPrivacy
from fedgraph.federation.messages import Records, RoundRequest
from fedgraph.federation.strategies.base import Aggregator
from fedgraph.federation.strategies.round_context import Contribution
from fedgraph.federation.updates.codec import EVERYONE, Downlink, Outgoing, Trainers, UpdateCodec
from fedgraph.training.weights import Arrays, Weights, flatten, unflatten


def clipped(vector: np.ndarray, norm: float) -> np.ndarray:
    """Return the vector, scaled down if it is longer than `norm`.

    Args:
        vector: [entries].
        norm: The largest Euclidean norm.
    """
    return vector * (norm / max(norm, float(np.linalg.norm(vector))))


def _standard_normal(count: int) -> np.ndarray:
    """From the system's entropy: any script or library may have seeded NumPy's global generator."""
    uniform = ((np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)) + 0.5) / 2**52
    return torch.special.ndtri(torch.from_numpy(uniform)).numpy()


@dataclass
class DpCodec(UpdateCodec):
    """Clips each update at the server, averages them with equal shares, and adds Gaussian noise.

    The strategy sees only that noisy mean. It covers the parameters, so buffers must stay as they were sent.

    Attributes:
        inner: How the model and the updates travel.
    """

    inner: UpdateCodec

    def check_request(self, message: Message, request: RoundRequest) -> None:
        self.inner.check_request(message, request)

    def read_model(self, content: RecordDict, round_number: int, held: tuple[int, Arrays]) -> Weights:
        return self.inner.read_model(content, round_number, held)

    def encode(self, outgoing: Outgoing) -> Records:
        self._refuse_payload(outgoing.update)
        for name, buffer in outgoing.sent.buffers.items():
            if not np.array_equal(buffer, outgoing.update.weights.buffers[name]):
                raise _unprotected_buffer(name)
        return self.inner.encode(outgoing)

    def check_run(self, strategy: str, shared: Weights, trainers: int) -> None:
        self.inner.check_run(strategy, shared, trainers)
        self._require_weights(strategy, shared, self.config.privacy.setting)
        if learned := [name for name in shared.buffers if name.endswith("running_mean")]:
            raise _unprotected_buffer(learned[0])

    def downlink(self, aggregator: Aggregator, clients: Sequence[str], held: Arrays) -> Downlink:
        return self.inner.downlink(aggregator, clients, held)

    def decode(self, content: RecordDict, weight: float, sent: Weights, is_gradient: bool) -> Any:
        return self.inner.decode(content, weight, sent, is_gradient)

    def collect(self, trainers: Trainers, shared: Weights, is_gradient: bool) -> Mapping[str, Contribution]:
        dp = self.config.privacy.dp
        assert dp.noise is not None
        if not (updates := self.inner.collect(trainers, shared, is_gradient)):
            return {}
        count = len(trainers.updates)  # under secure aggregation, `updates` is already the mean of so many
        base = 0 if is_gradient else flatten(shared.parameters, np.float64)
        changes = (flatten(update.weights.parameters, np.float64) - base for update in updates.values())
        mean: Any = sum(clipped(change, dp.clip) / len(updates) for change in changes)
        mean += dp.noise * dp.clip / count * _standard_normal(len(mean))
        parameters = unflatten((base + mean).astype(np.float32), shared.parameters)
        return {EVERYONE: Contribution(Weights(parameters, shared.buffers), count)}


def _unprotected_buffer(name: str) -> InputError:
    return InputError(
        f"The model's buffer {name} learns from the data, and privacy.dp covers only parameters. "
        "Choose a model without batch normalisation, or keep those layers at the clients with strategy=fedbn."
    )


def spent(dp: DifferentialPrivacy, updates: Mapping[str, int]) -> dict[str, Any]:
    """Return the guarantee for the client that gave the most updates, as the summary states it.

    Every party can tell who takes part in which round, so no sampling is credited, and a client pays only for its own
    rounds. Those compose into one Gaussian mechanism, for which epsilon is exact. `epsilon` is for a client that is
    added or removed, and `epsilon_replaced` for one whose data is replaced, which doubles the sensitivity.

    Args:
        dp: The run's settings, with noise.
        updates: How many updates the server took from each client.
    """
    assert dp.noise is not None
    rounds = max(updates.values(), default=0)
    multiplier = dp.noise / math.sqrt(rounds or 1)
    return {
        "epsilon": gaussian_epsilon(multiplier, dp.delta) if rounds else 0.0,
        "delta": dp.delta,
        "epsilon_replaced": gaussian_epsilon(multiplier / 2, dp.delta) if rounds else 0.0,
        "noise": dp.noise,
        "clip": dp.clip,
        "rounds": rounds,
    }
