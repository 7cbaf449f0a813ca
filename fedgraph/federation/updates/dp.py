"""Client-level differential privacy: Flower's fixed clipping, noise from the system's entropy, and the account."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

from fedgraph.errors import InputError
from fedgraph.federation.config import DifferentialPrivacy
from fedgraph.federation.flower.serde import from_record, to_record
from fedgraph.federation.strategies.adapter import Contribution, flower_reply, selection
from fedgraph.federation.strategies.base import EVERY_NODE
from fedgraph.training.weights import Weights, flatten, unflatten

_TINY = 1e-100  # Flower's clipping divides by the norm, so each vector gets one more entry that is not zero


def clipped(vector: np.ndarray, norm: float) -> np.ndarray:
    return vector * (norm / max(norm, float(np.linalg.norm(vector))))


def gaussian(count: int) -> np.ndarray:
    uniform = ((np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)) + 0.5) / 2**52
    return torch.special.ndtri(torch.from_numpy(uniform)).numpy()


class _Clipping(DifferentialPrivacyServerSideFixedClipping):
    def _add_noise_to_aggregated_arrays(self, aggregated_arrays: ArrayRecord) -> ArrayRecord:
        """Flower would draw from NumPy's global generator, which any script or library may have seeded."""
        deviation = self.noise_multiplier * self.clipping_norm / self.num_sampled_clients
        means = from_record(aggregated_arrays)
        return to_record({name: mean + deviation * gaussian(len(mean)) for name, mean in means.items()})


def noisy_mean(
    dp: DifferentialPrivacy, updates: Sequence[Contribution], count: int, sent: Weights, gradient: bool
) -> Contribution:
    """Of `count` clients' updates, or of their mean, in which all count alike. Buffers stay as they were sent."""
    assert dp.noise is not None
    base = np.zeros(1) if gradient else flatten(sent.parameters, np.float64)
    changes = [np.append(flatten(update.weights.parameters, np.float64) - base, _TINY) for update in updates]
    wrapper = _Clipping(FedAvg(**EVERY_NODE), dp.noise, dp.clip, count)
    wrapper.configure_train(1, to_record({"change": np.zeros(len(changes[0]))}), ConfigRecord(), selection([2]))
    record, _ = wrapper.aggregate_train(1, [flower_reply({"change": change}, 1) for change in changes])
    assert record is not None
    mean = (base + from_record(record)["change"][:-1]).astype(np.float32)
    return Contribution(Weights(unflatten(mean, sent.parameters), sent.buffers), count)


def unprotected_buffer(name: str) -> InputError:
    return InputError(
        f"The model's buffer {name} learns from the data, and privacy.dp covers only parameters. "
        "Choose a model without batch normalisation, or keep those layers at the clients with strategy=fedbn."
    )


def spent(dp: DifferentialPrivacy, updates: Mapping[str, int]) -> dict[str, Any]:
    """The guarantee for the client that gave the most `updates`.

    Every party can tell who takes part in which round, so no sampling is credited, and a client pays only for its own
    rounds. Those compose into one Gaussian mechanism, for which the accountant is exact.
    """
    from dp_accounting import get_epsilon_gaussian  # takes a second to import

    assert dp.noise is not None
    rounds = max(updates.values(), default=0)
    removed, replaced = (
        float(get_epsilon_gaussian(dp.noise / math.sqrt(rounds) / reach, dp.delta)) if rounds else 0.0
        for reach in (1, 2)
    )
    return {
        "epsilon": removed,
        "delta": dp.delta,
        "epsilon_replaced": replaced,
        "noise": dp.noise,
        "clip": dp.clip,
        "rounds": rounds,
    }
