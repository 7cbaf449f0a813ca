"""Integrated gradients, by Captum: Sundararajan, Taly and Yan, Axiomatic Attribution for Deep Networks (2017)."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_STEPS = (32, 128, 512)
_TOLERANCE = 0.01


class Attribution(NamedTuple):
    """A score, divided among its inputs.

    Attributes:
        parts: For each input, an array of its shape. Together they add up to about `score - baseline`.
        score: The score of the real inputs.
        baseline: The score of the baselines.
    """

    parts: dict[Any, np.ndarray]
    score: float
    baseline: float


def integrate(
    score: Callable[[dict[Any, Tensor]], Tensor], actual: Mapping[Any, Tensor], baselines: Mapping[Any, Tensor]
) -> Attribution:
    """Integrate a score's gradient on the line from the baselines to the real inputs.

    The steps get finer until the parts add up to the change in the score, within 1% of it or 0.01.

    Args:
        score: Maps values for the inputs to one number.
        actual: The real inputs.
        baselines: A neutral value for each.
    """
    from captum.attr import IntegratedGradients  # takes a second to import

    def unpack(flat: Tensor) -> dict[Any, Tensor]:
        pieces = flat[0].split([values.numel() for values in actual.values()])
        return {key: piece.view(actual[key].shape) for key, piece in zip(actual, pieces, strict=True)}

    def forward(flat: Tensor) -> Tensor:
        return score(unpack(flat)).reshape(1)

    end, start = (torch.cat([given[key].flatten() for key in actual]).unsqueeze(0) for given in (actual, baselines))
    with torch.no_grad():
        last, first = float(forward(end)), float(forward(start))
    for steps in _STEPS:
        parts = IntegratedGradients(forward).attribute(end, start, n_steps=steps, internal_batch_size=1).detach()
        if abs(float(parts.sum()) - (last - first)) <= _TOLERANCE * max(abs(last - first), 1):
            break
    return Attribution({key: part.cpu().double().numpy() for key, part in unpack(parts).items()}, last, first)
