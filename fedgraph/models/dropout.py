"""Dropout whose draws follow keys: a row is masked alike at every client."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedgraph.kernels import frozen
from fedgraph.kernels.dropout import drop, where_positive
from fedgraph.kernels.hashing import stream
from fedgraph.models.pattern import LARGE, array, fresh, on_kernels, run

_WORK_A_DRAW = 4


def _dropped(x: Tensor, keys: np.ndarray, seed: np.uint64, rate: float, relu: bool) -> Tensor:
    out = fresh(x, *x.shape)
    run(drop, _WORK_A_DRAW * out.size, frozen(keys, np.int64), seed, float(rate), relu, array(x), out)
    return torch.from_numpy(out)


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: np.ndarray, seed: np.uint64, rate: float, relu: bool) -> Tensor:
        out = _dropped(x, keys, seed, rate, relu)
        ctx.keys, ctx.seed, ctx.rate = keys, seed, rate
        ctx.save_for_backward(out if relu else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if (result := ctx.saved_tensors[0]) is None:
            return _dropped(grad, ctx.keys, ctx.seed, ctx.rate, False), None, None, None, None
        out = fresh(grad, *grad.shape)
        run(where_positive, out.size, array(result), 1 / (1 - ctx.rate), array(grad), out)
        return torch.from_numpy(out), None, None, None, None


class Dropout(NamedTuple):
    rate: float
    noise: object

    def __call__(self, x: Tensor, keys: np.ndarray, purpose: str, relu: bool = False) -> Tensor:
        """`x` is [keys, width]. With `relu`, that comes first, in the same pass."""
        if self.rate == 0 and not (relu and x.numel() >= LARGE):
            return x.relu() if relu else x
        if len(keys) != len(x):
            raise ValueError(f"got {len(x)} rows for {len(keys)} keys")
        seed = stream(purpose, self.noise)
        if on_kernels(x):
            return _Drop.apply(x, keys, seed, self.rate, relu)
        mask = _dropped(torch.ones(x.shape, dtype=torch.float32), keys, seed, self.rate, False)
        return (x.relu() if relu else x) * mask.to(x)
