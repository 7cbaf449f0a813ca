"""The operations that mix a batch's rows. None of them lets padding reach a real row, or a statistic."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.kernels import frozen, normalising
from fedgraph.kernels.segments import offsets
from fedgraph.models.contraction import product
from fedgraph.models.pattern import Pattern, on_kernels, tensor
from fedgraph.sampling.packing import Packs


class Wiring:
    """In torch's own operations, on tensors of a fixed shape."""

    def __init__(self, packs: Packs, device: torch.device) -> None:
        self.pack_size, self.graph_slots = packs.budget.nodes, len(packs.graph_mask)
        self.node_mask, self.edge_mask, self.node_graphs, self.sources, self.targets = (
            tensor(array, device)
            for array in (packs.node_mask, packs.edge_mask, packs.node_graphs, packs.sources, packs.targets)
        )

    def embedded(self, codes: Tensor, weights: Tensor, table: Tensor) -> Tensor:
        """The weighted sum of the table's rows for each row of `codes`."""
        return nn.functional.embedding_bag(codes, table, mode="sum", per_sample_weights=weights)

    def received(self, messages: Tensor) -> Tensor:
        """The sum of the rows of each node's incoming edges."""
        total = messages.new_zeros(len(self.node_mask), messages.shape[1])
        return total.index_add(0, self.targets, messages * self.edge_mask.unsqueeze(1))

    def neighbours(self, x: Tensor) -> Tensor:
        return self.received(x.index_select(0, self.sources))

    def graph_sums(self, x: Tensor) -> Tensor:
        return x.new_zeros(self.graph_slots, x.shape[1]).index_add(0, self.node_graphs, x * self.node_mask.unsqueeze(1))

    def pooled(self, x: Tensor, how: str) -> Tensor:
        """[graph slots, width], with zeros for padding."""
        if how == "max":
            slots = self.node_graphs.where(self.node_mask, self.graph_slots).unsqueeze(1).expand_as(x)
            peaks = x.new_full((self.graph_slots + 1, x.shape[1]), -torch.inf).scatter_reduce(0, slots, x, "amax")[:-1]
            return peaks.masked_fill(peaks.isneginf(), 0)
        total = self.graph_sums(x)
        return total if how == "sum" else total / self.graph_sums(x.new_ones(len(x), 1)).clamp(min=1)

    def normalised(self, x: Tensor, norm: "MaskedBatchNorm") -> Tensor:
        """With the moments of the real nodes, and then ReLU."""
        weights = self.node_mask.to(x.dtype).unsqueeze(1)
        count = weights.sum()
        mean = (x * weights).sum(0) / count
        variance = ((x - mean).square() * weights).sum(0) / count
        norm.record(mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
        return ((x - mean) * (norm.weight * (variance + norm.eps).rsqrt()) + norm.bias).relu() * weights


class MaskedBatchNorm(nn.Module):
    """`BatchNorm1d` over the real nodes, then ReLU. It takes a batch of a single node too."""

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

    def forward(self, x: Tensor, wiring: Wiring) -> Tensor:
        if self.training:
            return wiring.normalised(x, self)
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return torch.addcmul(self.bias - self.running_mean * scale, x, scale).relu_()


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mask: np.ndarray, norm: MaskedBatchNorm) -> Tensor:
        rows, count = frozen(x.detach().numpy()), int(np.count_nonzero(mask))
        mean, variance = np.zeros((2, x.shape[1]), rows.dtype)
        normalising.moments(rows, mask, mean, variance)
        norm.record(torch.from_numpy(mean), torch.from_numpy(variance * (count / max(count - 1, 1))))
        precision, out = (variance + norm.eps) ** -0.5, x.new_empty(x.shape)
        scale = precision * weight.detach().numpy()
        normalising.rectified(rows, mask, scale, bias.detach().numpy() - mean * scale, out.numpy())
        ctx.save_for_backward(x, out, weight)
        ctx.known = mask, mean, precision
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, out, weight, given = (frozen(one.detach().numpy()) for one in (*ctx.saved_tensors, grad))
        mask, mean, precision = ctx.known
        found = grad.new_empty(x.shape), grad.new_zeros(len(mean)), grad.new_zeros(len(mean))
        normalising.gradients(x, mask, out, given, mean, precision, weight, *(one.numpy() for one in found))
        return *found, None, None


class FusedWiring(Wiring):
    """The same through our kernels, for the CPU. They pass over the padding."""

    def __init__(self, packs: Packs, device: torch.device) -> None:
        super().__init__(packs, device)
        self._packs, self._device = packs, device
        self._edges = int(np.count_nonzero(packs.edge_mask))
        self._indptr = offsets(np.bincount(packs.targets[: self._edges], minlength=len(packs.node_mask)))

    @cached_property
    def _of_sources(self) -> Pattern:
        return Pattern(self._indptr, self._packs.sources[: self._edges], len(self.node_mask), self._device)

    @cached_property
    def _of_edges(self) -> Pattern:
        return Pattern(self._indptr, np.arange(self._edges), len(self.edge_mask), self._device)

    @cached_property
    def _of_graphs(self) -> Pattern:
        slots = np.flatnonzero(self._packs.node_mask)
        indptr = offsets(np.bincount(self._packs.node_graphs[slots], minlength=self.graph_slots))
        return Pattern(indptr, slots, len(self.node_mask), self._device)

    def embedded(self, codes: Tensor, weights: Tensor, table: Tensor) -> Tensor:
        pattern = Pattern(np.arange(len(codes) + 1) * codes.shape[1], codes.numpy().ravel(), len(table), self._device)
        return product(pattern, weights.ravel(), table)

    def received(self, messages: Tensor) -> Tensor:
        return product(self._of_edges, None, messages)

    def neighbours(self, x: Tensor) -> Tensor:
        return product(self._of_sources, None, x)

    def graph_sums(self, x: Tensor) -> Tensor:
        return product(self._of_graphs, None, x)

    def normalised(self, x: Tensor, norm: MaskedBatchNorm) -> Tensor:
        if not on_kernels(x):
            return super().normalised(x, norm)
        return _Normalised.apply(x, norm.weight, norm.bias, self._packs.node_mask, norm)


def wiring_of(packs: Packs, device: torch.device) -> Wiring:
    return (FusedWiring if device.type == "cpu" else Wiring)(packs, device)
