"""The layers of GIN, GINE and GPS."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import batch_norm, linear

from fedgraph.kernels import gin
from fedgraph.models.graph_level.ops import FusedPackedOps, PackedOps
from fedgraph.models.ops.spmm import add_flops, array, on_kernels


class MaskedBatchNorm(nn.Module):
    """`BatchNorm1d` whose statistics leave out padding. It takes a single row too.

    Args:
        width: The number of channels.

    Attributes:
        running_mean: The moving average of each channel's mean, which evaluation uses.
        running_var: The same for its variance.
        total: While it reads only a part of each batch, the differentiable sum of a tensor over all parts.
    """

    momentum = 0.1
    eps = 1e-5
    running_mean: Tensor
    running_var: Tensor
    total: Callable[[Tensor], Tensor] | None = None

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def record(self, mean: Tensor, variance: Tensor) -> None:
        """Move the running statistics towards those of a batch.

        Args:
            mean: [width] mean.
            variance: [width] unbiased variance.
        """
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance, self.momentum)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return the normalised rows.

        Args:
            x: [rows, width] input.
            mask: [rows] mask of those that are not padding.
        """
        if not self.training:
            return batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        x = x.to(self.weight.dtype)
        weights = mask.unsqueeze(1)
        count = mask.sum()
        if self.total is None:
            mean = (x * weights).sum(0) / count
            variance = ((x - mean).square() * weights).sum(0) / count
        else:
            rows = (x * weights).double()  # the variance is a difference of large sums
            sums = self.total(torch.stack([count.double().expand(x.shape[1]), rows.sum(0), rows.square().sum(0)]))
            count = sums[0, 0].detach().to(x.dtype)
            mean, squares = sums[1:] / sums[0]
            mean, variance = mean.to(x.dtype), (squares - mean.square()).clamp(min=0).to(x.dtype)
        self.record(mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
        return (x - mean) * (self.weight * (variance + self.eps).rsqrt()) + self.bias


class _FusedLayer(torch.autograd.Function):
    """A whole `GinLayer` in training. On small batches, torch's time for each operation outweighs the arithmetic."""

    @staticmethod
    def forward(
        ctx: Any, ops: FusedPackedOps, norm: MaskedBatchNorm, x: Tensor, edges: Tensor | None, *weights: Tensor
    ) -> Tensor:
        inner, weight, bias, outer = weights
        given = array(x)
        graph = ctx.graph = (ops.indptr, ops.packs.sources, given, given[:0] if edges is None else array(edges))
        total = np.empty_like(given)
        active = np.empty_like(given)
        gin.aggregate(*graph, total)
        add_flops(4 * int(ops.indptr[-1]) * x.shape[1])  # with those of the gradient
        sums = torch.from_numpy(total)
        rows = (linear(sums, inner).numpy(), ops.packs.node_mask, array(weight))
        moments = gin.normalise(*rows, array(bias), norm.eps, active)
        norm.record(torch.from_numpy(moments[0]), torch.from_numpy(moments[2]))
        ctx.norm = (*rows, moments, active)
        ctx.save_for_backward(sums, inner, outer)
        return torch.addmm(x, torch.from_numpy(active), outer.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums, inner, outer = ctx.saved_tensors
        indptr, sources, x, edges = ctx.graph
        rows, mask, scale, moments, active = ctx.norm
        grad_rows = grad @ outer
        grad_norm = gin.normalise_gradients(rows, mask, scale, moments, active, grad_rows.numpy())
        grad_sums = grad_rows @ inner
        grad_x = grad_sums + grad
        grad_edges = np.zeros_like(edges)
        gin.aggregate_gradients(indptr, sources, x, edges, grad_sums.numpy(), grad_x.numpy(), grad_edges)
        grad_weights = (grad_rows.T @ sums, *map(torch.from_numpy, grad_norm), grad.T @ torch.from_numpy(active))
        return None, None, grad_x, torch.from_numpy(grad_edges) if ctx.needs_input_grad[3] else None, *grad_weights


class GinLayer(nn.Module):
    """A residual GIN or GINE layer: `x + outer(relu(norm(inner(x + the sum of the messages))))`.

    Args:
        hidden: The width of the rows.
        norm: `batch`, `layer` or `none`.
    """

    def __init__(self, hidden: int, norm: str) -> None:
        super().__init__()
        self.inner = nn.Linear(hidden, hidden, bias=norm != "batch")
        self.norm = {"batch": MaskedBatchNorm, "layer": nn.LayerNorm, "none": nn.Identity}[norm](hidden)
        self.outer = nn.Linear(hidden, hidden, bias=False)

    def forward(self, x: Tensor, edges: Tensor | None, ops: PackedOps) -> Tensor:
        """Return the nodes' new rows.

        Args:
            x: [node slots, hidden] rows.
            edges: [edge slots, hidden] rows for GINE, or None for GIN.
            ops: The batch's operations.
        """
        norm = self.norm
        batched = isinstance(norm, MaskedBatchNorm)
        exact = on_kernels(x) and not torch.is_autocast_enabled("cpu")
        if batched and norm.total is None and self.training and isinstance(ops, FusedPackedOps) and exact:
            return _FusedLayer.apply(ops, norm, x, edges, self.inner.weight, norm.weight, norm.bias, self.outer.weight)
        total = ops.sum_sources(x) if edges is None else ops.sum_edges((x.index_select(0, ops.sources) + edges).relu_())
        rows = self.inner(total + x)
        return x + self.outer((norm(rows, ops.node_mask) if batched else norm(rows)).relu())


class PackAttention(nn.Module):
    """Multi-head self-attention within each pack, after a layer normalisation.

    Args:
        hidden: The width of the rows.
    """

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.inner = nn.Linear(hidden, 3 * hidden)
        self.outer = nn.Linear(hidden, hidden)

    def forward(self, x: Tensor, biases: Tensor) -> Tensor:
        """Return [node slots, hidden].

        Args:
            x: [node slots, hidden] rows.
            biases: [packs, heads, nodes, nodes] from `PairEncoder`, which confine the attention to each graph.
        """
        packs, heads, size, _ = biases.shape
        # The keys' bias cancels in the softmax. Its gradient would be rounding alone, which Adam turns into full steps.
        of_queries, of_keys, of_values = self.inner.bias.chunk(3)
        bias = torch.cat([of_queries, torch.zeros_like(of_keys), of_values])
        rows = nn.functional.linear(self.norm(x), self.inner.weight, bias)
        queries, keys, values = rows.view(packs, size, 3, heads, -1).permute(2, 0, 3, 1, 4)
        alpha = torch.softmax(queries * queries.shape[-1] ** -0.5 @ keys.mT + biases, dim=-1)
        return self.outer((alpha @ values).transpose(1, 2).reshape(x.shape))
