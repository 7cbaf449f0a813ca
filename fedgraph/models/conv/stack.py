"""The edges that one layer reads.

Models that are a stack of layers. Each layer computes only the rows that the next one needs.

Their parameters have the names and shapes of PyG's `GCN`, `GraphSAGE` and `GAT`, so weights load into those.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.graph.schema import DEGREE, FEATURES
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.segments import filter_offsets, segment_ids
from fedgraph.models.base import Model, Network
from fedgraph.models.ops.linear import Dropout, Input, as_input
from fedgraph.models.ops.spmm import CSR, tensor
from fedgraph.sampling.base import MiniBatch, SampledEdges
from fedgraph.settings import Count, Rate


@dataclass(frozen=True, eq=False)
class Block:
    """A bipartite graph whose targets are the first of its sources.

    `keys` and `degrees` have a row for each source; `degrees` are those in the whole graph, without
    self-loops, and are there only for a model that asks for them.
    """

    edges: SampledEdges
    keys: np.ndarray
    degrees: np.ndarray | None
    device: torch.device

    @property
    def targets(self) -> int:
        return len(self.edges.indptr) - 1

    @cached_property
    def pattern(self) -> CSR:
        return CSR(self.edges.indptr, self.edges.sources, len(self.keys), self.device)

    @cached_property
    def mean_weights(self) -> Tensor:
        counts = np.diff(self.edges.indptr)
        weights = np.repeat(1 / np.maximum(counts, 1).astype(np.float32), counts)
        return tensor(weights if self.edges.scales is None else weights * self.edges.scales, self.device)

    @cached_property
    def looped(self) -> CSR:
        """The edges with exactly one self-loop a target, as its last entry. PyG's GCN and GAT do the same."""
        keep = self.edges.sources != segment_ids(self.edges.indptr)
        indptr, targets = filter_offsets(self.edges.indptr, keep), np.arange(self.targets)
        sources = np.insert(self.edges.sources[keep], indptr[1:], targets)
        return CSR(indptr + np.arange(len(indptr)), sources, len(self.keys), self.device)

    @cached_property
    def looped_scales(self) -> np.ndarray | None:
        """The sampler's factors for `looped`, if it gave any."""
        if self.edges.scales is None:
            return None
        keep = self.edges.sources != segment_ids(self.edges.indptr)
        return np.insert(self.edges.scales[keep], filter_offsets(self.edges.indptr, keep)[1:], 1)

    @cached_property
    def looped_keys(self) -> np.ndarray:
        """A key for each entry of `looped`."""
        return combine(self.keys[self.looped.indices], self.keys[segment_ids(self.looped.indptr)])

    @cached_property
    def gcn_weights(self) -> Tensor:
        """For `looped`. Sampled neighbours are scaled up to stand for all, so the sum is unbiased."""
        assert self.degrees is not None
        indptr, roots = self.looped.indptr, (self.degrees + 1.0) ** -0.5
        counts = np.diff(indptr)
        scales = self.degrees[: self.targets] / np.maximum(counts - 1, 1)
        weights = np.repeat(roots[: self.targets] * scales, counts) * roots[self.looped.indices]
        weights[indptr[1:] - 1] = roots[: self.targets] ** 2
        if self.looped_scales is not None:
            weights *= self.looped_scales
        return tensor(weights.astype(np.float32), self.device)


class LayeredInputs(NamedTuple):
    features: Input
    blocks: list[Block]


class LayeredNetwork(Network):
    """Each of `convs` maps (source rows, block, dropout) to target rows. ReLU and dropout lie between."""

    def __init__(self, convs: list[nn.Module], dropout: float, columns: tuple[str, ...], hidden: int) -> None:
        self.module = nn.ModuleDict({"convs": nn.ModuleList(convs)})
        self.columns, self.hidden = columns, hidden
        self._convs, self._dropout = convs, dropout

    def inputs(self, batch: MiniBatch, device: torch.device) -> LayeredInputs:
        nodes, (edges,) = batch.nodes[batch.seed_type], batch.without_lost().edges.values()
        degrees = np.asarray(nodes.columns[DEGREE]) if DEGREE in nodes.columns else None
        blocks = []
        for hop in reversed(range(len(self._convs))):
            trimmed, sources = edges.into(0, nodes.within[hop]), slice(nodes.within[hop + 1])
            blocks.append(Block(trimmed, nodes.keys[sources], None if degrees is None else degrees[sources], device))
        return LayeredInputs(as_input(nodes.columns[FEATURES], device), blocks)

    def forward(self, inputs: LayeredInputs, step_seed: int) -> Tensor:
        x = self.layer(0, inputs.features, inputs.blocks[0], step_seed)
        for index, block in enumerate(inputs.blocks[1:], 1):
            x = self.layer(index, x, block, step_seed)
        return x

    def layer(self, index: int, x: Input, block: Block, step_seed: int = 0) -> Tensor:
        dropout = Dropout(self._dropout if self.module.training else 0, (step_seed, index))
        out = self._convs[index](x, block, dropout)
        return out if index == len(self._convs) - 1 else dropout(out, block.keys[: block.targets], "dropout", relu=True)


class LayeredModel(Model):
    hidden: Count
    dropout: Rate

    columns: ClassVar[tuple[str, ...]] = (FEATURES,)

    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        raise NotImplementedError

    def network(self, inputs: int, outputs: int) -> Network:
        widths = [inputs, *[self.hidden] * (self.layers - 1), outputs]
        convs = [self.conv(widths[i], widths[i + 1], i == self.layers - 1) for i in range(self.layers)]
        return LayeredNetwork(convs, self.dropout, self.columns, self.hidden)


def glorot_linear(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.xavier_uniform_(linear.weight)
    return linear
