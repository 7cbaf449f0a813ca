"""The operations that mix a batch's rows. None of them lets padding reach a real row."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.kernels.segments import offsets
from fedgraph.models.ops.spmm import CSR, product, tensor
from fedgraph.sampling.packing import Packs


class PackedOps:
    """In torch's own operations, on tensors of a fixed shape."""

    def __init__(self, packs: Packs, device: torch.device) -> None:
        self.pack_size, self.graph_slots = packs.budget.nodes, len(packs.graph_mask)
        self.node_mask, self.edge_mask, self.node_graphs, self.sources, self.targets = (
            tensor(array, device)
            for array in (packs.node_mask, packs.edge_mask, packs.node_graphs, packs.sources, packs.targets)
        )

    def embedded(self, codes: Tensor, firsts: Tensor, table: Tensor) -> Tensor:
        """For each row of `codes`, the sum of the table's rows `firsts + codes`. A code of -1 adds nothing."""
        known = (codes >= 0).to(table.dtype)
        return nn.functional.embedding_bag(codes.clamp(min=0) + firsts, table, mode="sum", per_sample_weights=known)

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


class FusedPackedOps(PackedOps):
    """The same through our kernels, for the CPU. They pass over the padding."""

    def __init__(self, packs: Packs, device: torch.device) -> None:
        super().__init__(packs, device)
        self.packs, self._device = packs, device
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

    def received(self, messages: Tensor) -> Tensor:
        return product(self._of_edges, None, messages)

    def neighbours(self, x: Tensor) -> Tensor:
        return product(self._of_sources, None, x)

    def graph_sums(self, x: Tensor) -> Tensor:
        return product(self._of_graphs, None, x)


def packed_ops(packs: Packs, device: torch.device) -> PackedOps:
    return (FusedPackedOps if device.type == "cpu" else PackedOps)(packs, device)
