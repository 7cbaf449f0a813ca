"""The softmax over each target's edges, with autograd."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedgraph.kernels import softmax as kernels
from fedgraph.models.ops.messages import sddmm, spmm
from fedgraph.models.ops.spmm import CSR, Role, array, check_rows, contract, fresh, on_kernels, run

_WORK_A_SCORE = 8


class _Softmax(torch.autograd.Function):
    """Either `scores` has no rows, or `sending` and `receiving` have none."""

    @staticmethod
    def forward(ctx: Any, pattern: CSR, scores: Tensor, sending: Tensor, receiving: Tensor, slope: float) -> Tensor:
        out = fresh(scores, len(pattern.indices), scores.shape[1])
        work, shares = _WORK_A_SCORE * out.size, torch.from_numpy(out)
        run(kernels.below_peaks, work, *pattern.arrays, array(scores), array(sending), array(receiving), slope, out)
        shares.exp_()
        run(kernels.normalise, work, pattern.arrays[0], out)
        ctx.pattern, ctx.slope = pattern, slope
        ctx.save_for_backward(shares, sending, receiving)
        return shares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pattern, (shares, sending, receiving), out = ctx.pattern, ctx.saved_tensors, fresh(grad, *grad.shape)
        given = map(array, (shares, grad, sending, receiving))
        run(kernels.score_gradients, _WORK_A_SCORE * out.size, *pattern.arrays, *given, ctx.slope, out)
        scores, heads = torch.from_numpy(out), out.shape[1:]
        if ctx.needs_input_grad[1]:
            return None, scores, None, None, None
        sums = (contract(pattern, Role(place, heads), scores, "edge") for place in ("source", "target"))
        return None, None, *sums, None


def softmax(pattern: CSR, scores: Tensor) -> Tensor:
    """Normalise [edges, ...] over each target's edges."""
    check_rows(pattern, scores, "edge")
    if on_kernels(scores):
        flat = scores.reshape(len(scores), math.prod(scores.shape[1:]))
        none = flat.new_empty(0, flat.shape[1])
        return _Softmax.apply(pattern, flat, none, none, 1.0).view(scores.shape)
    peaks = spmm(pattern, edge=scores.detach(), reduce="max")
    powers = (scores - peaks.index_select(0, pattern.rows)).exp()
    return powers / spmm(pattern, edge=powers).index_select(0, pattern.rows)


def attention(pattern: CSR, sending: Tensor, receiving: Tensor, slope: float = 0.2) -> Tensor:
    """[edges, heads]: the softmax of leaky_relu(sending[source] + receiving[target]). Only the result is stored."""
    if not on_kernels(sending) or sending.shape[1:] != receiving.shape[1:] or slope > 1:
        return softmax(pattern, torch.nn.functional.leaky_relu(sddmm(pattern, "add", sending, receiving), slope))
    check_rows(pattern, sending, "source")
    check_rows(pattern, receiving, "target")
    none = sending.new_empty(0, sending.shape[1])
    return _Softmax.apply(pattern, none, sending, receiving.to(sending.dtype), float(slope))
