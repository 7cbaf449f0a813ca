"""Client-level differential privacy: clipping, noise from the system's entropy, and the account."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fedgraph.errors import InputError
from fedgraph.federation.config import DifferentialPrivacy
from fedgraph.federation.strategies.round_context import Contribution
from fedgraph.training.weights import Weights, flatten, unflatten


def clipped(vector: np.ndarray, norm: float) -> np.ndarray:
    return vector * (norm / max(norm, float(np.linalg.norm(vector))))


def gaussian(count: int) -> np.ndarray:
    uniform = ((np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)) + 0.5) / 2**52
    return torch.special.ndtri(torch.from_numpy(uniform)).numpy()


def noisy_mean(
    dp: DifferentialPrivacy, updates: Sequence[Contribution], count: int, sent: Weights, gradient: bool
) -> Contribution:
    """Of `count` clients' updates, or of their mean, in which all count alike. Buffers stay as they were sent."""
    assert dp.noise is not None
    base = 0 if gradient else flatten(sent.parameters, np.float64)
    changes = (flatten(update.weights.parameters, np.float64) - base for update in updates)
    mean: Any = sum(clipped(change, dp.clip) / len(updates) for change in changes)
    mean += dp.noise * dp.clip / count * gaussian(len(mean))
    return Contribution(Weights(unflatten((base + mean).astype(np.float32), sent.parameters), sent.buffers), count)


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
