"""The operations that mix a batch's rows. None of them lets padding reach a real row."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.kernels.segments import offsets
from fedgraph.models.ops.spmm import CSR, product, tensor
from fedgraph.sampling.packing import Packs


class PackedOps:
    """The sums over a batch's edges and graphs, in torch's own operations on tensors of a fixed shape.

    Args:
        packs: The batch's layout.
        device: Where the model runs.
    """

    def __init__(self, packs: Packs, device: torch.device) -> None:
        self.pack_size = packs.budget.nodes
        self.graph_slots = len(packs.graph_mask)
        self.node_mask = tensor(packs.node_mask, device)
        self.edge_mask = tensor(packs.edge_mask, device)
        self.node_graphs = tensor(packs.node_graphs, device)
        self.sources = tensor(packs.sources, device)
        self.targets = tensor(packs.targets, device)

    def embedded(self, codes: Tensor, firsts: Tensor, table: Tensor) -> Tensor:
        """Return, for each row of codes, the sum of their embeddings. A code of -1 adds nothing.

        Args:
            codes: [slots, features] categories.
            firsts: [features] rows of the table at which each feature's categories begin.
            table: [categories, width] embeddings.
        """
        known = (codes >= 0).to(table.dtype)
        return nn.functional.embedding_bag(codes.clamp(min=0) + firsts, table, mode="sum", per_sample_weights=known)

    def sum_edges(self, messages: Tensor) -> Tensor:
        """Return, for each node slot, the sum of its incoming edges' rows.

        Args:
            messages: [edge slots, width] rows.
        """
        total = messages.new_zeros(len(self.node_mask), messages.shape[1])
        return total.index_add(0, self.targets, messages * self.edge_mask.unsqueeze(1))

    def sum_sources(self, x: Tensor) -> Tensor:
        """Return, for each node slot, the sum of its neighbours' rows.

        Args:
            x: [node slots, width] rows.
        """
        return self.sum_edges(x.index_select(0, self.sources))

    def graph_sums(self, x: Tensor) -> Tensor:
        """Return, for each graph slot, the sum of its nodes' rows.

        Args:
            x: [node slots, width] rows.
        """
        return x.new_zeros(self.graph_slots, x.shape[1]).index_add(0, self.node_graphs, x * self.node_mask.unsqueeze(1))

    def pooled(self, x: Tensor, how: str) -> Tensor:
        """Return the read-out of each graph slot, with zeros for padding.

        Args:
            x: [node slots, width] rows.
            how: `sum`, `mean` or `max`.
        """
        if how == "max":
            slots = self.node_graphs.where(self.node_mask, self.graph_slots).unsqueeze(1).expand_as(x)
            peaks = x.new_full((self.graph_slots + 1, x.shape[1]), -torch.inf).scatter_reduce(0, slots, x, "amax")[:-1]
            return peaks.masked_fill(peaks.isneginf(), 0)
        total = self.graph_sums(x)
        return total if how == "sum" else total / self.graph_sums(x.new_ones(len(x), 1)).clamp(min=1)


class FusedPackedOps(PackedOps):
    """`PackedOps` through our kernels, which skip the padding.

    Args:
        packs: The batch's layout.
        device: The CPU.
    """

    def __init__(self, packs: Packs, device: torch.device) -> None:
        super().__init__(packs, device)
        self.packs = packs
        self._device = device
        self._edges = int(np.count_nonzero(packs.edge_mask))
        self.indptr = offsets(np.bincount(packs.targets[: self._edges], minlength=len(packs.node_mask)))

    @cached_property
    def _of_sources(self) -> CSR:
        return CSR(self.indptr, self.packs.sources[: self._edges], len(self.node_mask), self._device)

    @cached_property
    def _of_edges(self) -> CSR:
        return CSR(self.indptr, np.arange(self._edges), len(self.edge_mask), self._device)

    @cached_property
    def _of_graphs(self) -> CSR:
        slots = np.flatnonzero(self.packs.node_mask)
        indptr = offsets(np.bincount(self.packs.node_graphs[slots], minlength=self.graph_slots))
        return CSR(indptr, slots, len(self.node_mask), self._device)

    def embedded(self, codes: Tensor, firsts: Tensor, table: Tensor) -> Tensor:
        if (given := codes.numpy()).min(initial=0) < 0:
            return super().embedded(codes, firsts, table)
        indptr = np.arange(0, given.size + 1, given.shape[1])
        return product(CSR(indptr, (given + firsts.numpy()).ravel(), len(table), self._device), None, table)

    def sum_edges(self, messages: Tensor) -> Tensor:
        return product(self._of_edges, None, messages)

    def sum_sources(self, x: Tensor) -> Tensor:
        return product(self._of_sources, None, x)

    def graph_sums(self, x: Tensor) -> Tensor:
        return product(self._of_graphs, None, x)
