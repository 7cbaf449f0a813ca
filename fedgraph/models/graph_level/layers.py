"""The layers of GIN, GINE and GPS."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fedgraph.kernels import gin
from fedgraph.models.graph_level.ops import FusedPackedOps, PackedOps
from fedgraph.models.ops.spmm import add_flops, array, on_kernels


class MaskedBatchNorm(nn.Module):
    """`BatchNorm1d` whose statistics are those of the rows in `mask`. It takes a single row too."""

    momentum, eps = 0.1, 1e-5
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def record(self, mean: Tensor, variance: Tensor) -> None:
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance, self.momentum)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        if not self.training:
            return nn.functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        x, weights, count = x.to(self.weight.dtype), mask.unsqueeze(1), mask.sum()
        mean = (x * weights).sum(0) / count
        variance = ((x - mean).square() * weights).sum(0) / count
        self.record(mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
        return (x - mean) * (self.weight * (variance + self.eps).rsqrt()) + self.bias


class _FusedLayer(torch.autograd.Function):
    """A whole `GinLayer` in training. On small batches, torch's time for each operation outweighs the arithmetic."""

    @staticmethod
    def forward(
        ctx: Any, wiring: FusedPackedOps, norm: MaskedBatchNorm, x: Tensor, edges: Tensor | None, *weights: Tensor
    ) -> Tensor:
        inner, weight, bias, outer = weights
        given, scale = array(x), array(weight)
        links = (wiring.indptr, wiring.packs.sources, given, given[:0] if edges is None else array(edges))
        total, active = np.empty_like(given), np.empty_like(given)
        gin.aggregate(*links, total)
        add_flops(4 * int(wiring.indptr[-1]) * x.shape[1])  # with those of the gradient
        rows = (nn.functional.linear(sums := torch.from_numpy(total), inner).numpy(), wiring.packs.node_mask, scale)
        moments = gin.normalise(*rows, array(bias), norm.eps, active)
        norm.record(torch.from_numpy(moments[0]), torch.from_numpy(moments[2]))
        ctx.links, ctx.rows = links, (*rows, moments, active)
        ctx.save_for_backward(sums, inner, outer)
        return torch.addmm(x, torch.from_numpy(active), outer.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums, inner, outer = ctx.saved_tensors
        (indptr, sources, x, edges), (rows, mask, scale, moments, active) = ctx.links, ctx.rows
        for_rows, for_edges = grad @ outer, np.zeros_like(edges)
        for_norm = map(torch.from_numpy, gin.normalise_gradients(rows, mask, scale, moments, active, for_rows.numpy()))
        for_sums = for_rows @ inner
        for_x = for_sums + grad
        gin.aggregate_gradients(indptr, sources, x, edges, for_sums.numpy(), for_x.numpy(), for_edges)
        return (
            *(None, None, for_x, torch.from_numpy(for_edges) if ctx.needs_input_grad[3] else None),
            *(for_rows.T @ sums, *for_norm, grad.T @ torch.from_numpy(active)),
        )


class GinLayer(nn.Module):
    """x + outer(relu(norm(inner(x + the neighbours' rows)))). With `edges`, a row for each edge slot, it is GINE's."""

    def __init__(self, hidden: int, norm: str) -> None:
        super().__init__()
        self.inner = nn.Linear(hidden, hidden, bias=norm != "batch")
        self.norm = {"batch": MaskedBatchNorm, "layer": nn.LayerNorm, "none": nn.Identity}[norm](hidden)
        self.outer = nn.Linear(hidden, hidden, bias=False)

    def forward(self, x: Tensor, edges: Tensor | None, wiring: PackedOps) -> Tensor:
        batched = isinstance(norm := self.norm, MaskedBatchNorm)
        exact = on_kernels(x) and not torch.is_autocast_enabled("cpu")
        if batched and self.training and isinstance(wiring, FusedPackedOps) and exact:
            return _FusedLayer.apply(
                wiring, norm, x, edges, self.inner.weight, norm.weight, norm.bias, self.outer.weight
            )
        if edges is None:
            total = wiring.neighbours(x)
        else:
            total = wiring.received((x.index_select(0, wiring.sources) + edges).relu_())
        rows = self.inner(total + x)
        return x + self.outer((norm(rows, wiring.node_mask) if batched else norm(rows)).relu())


class Attention(nn.Module):
    """Self-attention within each pack, which `biases` confines to each graph."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.inner, self.outer = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)

    def forward(self, x: Tensor, biases: Tensor) -> Tensor:
        packs, heads, size, _ = biases.shape
        queries, keys, values = self.inner(self.norm(x)).view(packs, size, 3, heads, -1).permute(2, 0, 3, 1, 4)
        shares = torch.softmax(queries * queries.shape[-1] ** -0.5 @ keys.mT + biases, dim=-1)
        return self.outer((shares @ values).transpose(1, 2).reshape(x.shape))
