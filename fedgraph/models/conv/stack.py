"""Models that are a stack of message-passing layers, each of which computes only the rows that the next one needs.

A `LayeredModel` builds a `LayeredNetwork` of `Conv` layers, and each layer reads one `Block` of a batch. The parameters
have the names and shapes of PyG's `GCN`, `GraphSAGE` and `GAT`, so weights load into those.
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
from fedgraph.models.ops.linear import Dropout, Input, as_input, head, project
from fedgraph.models.ops.spmm import CSR, product, tensor
from fedgraph.sampling.base import MiniBatch, SampledEdges
from fedgraph.settings import Rate, Size


@dataclass(frozen=True, eq=False)
class Block:
    """The edges of one type that one layer reads: a bipartite graph from sources to targets, like DGL's block.

    Where both are of one node type, the targets are the first of the sources. What layers derive from the edges is
    computed on first use and kept.

    Attributes:
        edges: Each target's incoming edges, with the sampler's scales if it gave any.
        keys: [sources] node keys, which dropout follows.
        degrees: The sources' degrees in the whole graph, without self-loops, for a model that asks for them. In the
            distributed forward pass they cover only the client's own nodes, which come first.
        device: Where the layer runs.
        features: [edges, F] edge features, for a model that reads them.
        mask: [edges] factors from 0 to 1 on the edges' messages, like PyG's `edge_mask`. Attribution takes their
            gradient. They leave the normalisation of a mean or of attention as it is.
    """

    edges: SampledEdges
    keys: np.ndarray
    degrees: np.ndarray | None
    device: torch.device
    features: Tensor | None = None
    mask: Tensor | None = None

    @property
    def targets(self) -> int:
        """The number of targets."""
        return len(self.edges.indptr) - 1

    @cached_property
    def csr(self) -> CSR:
        """The edges as a [targets, sources] matrix."""
        return CSR(self.edges.indptr, self.edges.sources, len(self.keys), self.device)

    @cached_property
    def mean_weights(self) -> Tensor:
        """[edges] weights that average each target's messages, times the sampler's scales."""
        counts = np.diff(self.edges.indptr)
        weights = np.repeat(1 / np.maximum(counts, 1).astype(np.float32), counts)
        scaled = tensor(weights if self.edges.scales is None else weights * self.edges.scales, self.device)
        return scaled if self.mask is None else scaled * self.mask

    @cached_property
    def inverse_counts(self) -> Tensor:
        """[targets, 1] factors that turn a sum over each target's edges into a mean."""
        return self._column(1 / np.diff(self.edges.indptr).clip(1))

    @cached_property
    def candidates(self) -> Tensor:
        """[targets, 1] numbers of edges that the sampler could have drawn for each target."""
        return self._column(np.diff(self.edges.indptr) if self.edges.degrees is None else self.edges.degrees)

    @cached_property
    def degree_norm(self) -> Tensor:
        """GCN's factor (degree + 1) ** -0.5, as a column with a row for each of `degrees`."""
        assert self.degrees is not None
        return self._column((self.degrees + 1.0) ** -0.5)

    @cached_property
    def looped(self) -> CSR:
        """The edges with exactly one self-loop for each target, as its last entry. PyG's GCN and GAT do the same."""
        keep = self.edges.sources != segment_ids(self.edges.indptr)
        indptr = filter_offsets(self.edges.indptr, keep)
        sources = np.insert(self.edges.sources[keep], indptr[1:], np.arange(self.targets))
        return CSR(indptr + np.arange(len(indptr)), sources, len(self.keys), self.device)

    @cached_property
    def looped_scales(self) -> np.ndarray | None:
        """The sampler's scales for the entries of `looped`, if it gave any."""
        if self.edges.scales is None:
            return None
        keep = self.edges.sources != segment_ids(self.edges.indptr)
        return np.insert(self.edges.scales[keep], filter_offsets(self.edges.indptr, keep)[1:], 1)

    @cached_property
    def looped_mask(self) -> Tensor | None:
        """`mask` for the entries of `looped`, with 1 for the self-loops."""
        if self.mask is None:
            return None
        keep = self.edges.sources != segment_ids(self.edges.indptr)
        entries = np.insert(np.flatnonzero(keep), filter_offsets(self.edges.indptr, keep)[1:], len(keep))
        return torch.cat([self.mask, self.mask.new_ones(1)])[tensor(entries, self.device)]

    @cached_property
    def looped_keys(self) -> np.ndarray:
        """A key for each entry of `looped`."""
        return combine(self.keys[self.looped.indices], self.keys[segment_ids(self.looped.indptr)])

    @cached_property
    def gcn_weights(self) -> Tensor:
        """GCN's weights for `looped`. Sampled neighbours are scaled up to stand for all, so the sum is unbiased."""
        assert self.degrees is not None
        roots = (self.degrees + 1.0) ** -0.5
        counts = np.diff(self.looped.indptr)
        scales = self.degrees[: self.targets] / np.maximum(counts - 1, 1)
        weights = np.repeat(roots[: self.targets] * scales, counts) * roots[self.looped.indices]
        weights[self.looped.indptr[1:] - 1] = roots[: self.targets] ** 2
        if self.looped_scales is not None:
            weights *= self.looped_scales
        scaled = tensor(weights.astype(np.float32), self.device)
        return scaled if self.looped_mask is None else scaled * self.looped_mask

    def _column(self, values: np.ndarray) -> Tensor:
        return tensor(values.astype(np.float32), self.device).unsqueeze(1)


class Conv(nn.Module):
    """A message-passing layer in PyG's three steps: `message`, `aggregate` and `update`.

    The distributed forward pass runs the steps apart, on whole neighbourhoods: `message` at a source's owner, and
    `update` at the target's. On one client `forward` runs them together. A layer that sums its messages overrides it or
    `propagate` with a fused form, which also applies the sampler's corrections.

    Attributes:
        attends: Whether `aggregate` needs each source's message at the target. If not, it must be the plain sum, which
            each owner can take over its own sources.
        self_loops: Whether each target has exactly one self-loop, whatever the graph holds.
        lin: The linear map, without bias, of the default `message`.
    """

    attends: ClassVar[bool] = False
    self_loops: ClassVar[bool] = False
    lin: nn.Linear

    def message(self, x: Input, block: Block) -> Tensor:
        """Return the row that each source sends along all its edges. By default it is the source's row through `lin`.

        Args:
            x: [sources, inputs] rows.
            block: The layer's edges.
        """
        return project(x, self.lin.weight)

    def aggregate(self, messages: Tensor, targets: Input, block: Block, dropout: Dropout) -> Tensor:
        """Combine the messages that reach each target. By default they are summed.

        Args:
            messages: The result of `message`, for every source.
            targets: The targets' input rows.
            block: The layer's edges.
            dropout: For attention coefficients.
        """
        return product(block.looped if self.self_loops else block.csr, None, messages)

    def update(self, aggregated: Tensor, targets: Input, block: Block) -> Tensor:
        """Return the layer's [targets, outputs] result. By default it is the aggregate.

        Args:
            aggregated: The result of `aggregate`.
            targets: The targets' input rows.
            block: The layer's edges.
        """
        return aggregated

    def propagate(self, x: Input, targets: Input, block: Block, dropout: Dropout) -> Tensor:
        """Run the three steps, for targets that may be of another node type than the sources.

        Args:
            x: The sources' input rows.
            targets: The targets' input rows.
            block: The layer's edges.
            dropout: For attention coefficients.
        """
        return self.update(self.aggregate(self.message(x, block), targets, block, dropout), targets, block)

    def forward(self, x: Input, block: Block, dropout: Dropout) -> Tensor:
        """Return the layer's [targets, outputs] result.

        Args:
            x: [sources, inputs] rows, with the targets first.
            block: The layer's edges.
            dropout: For use inside the layer.
        """
        return self.propagate(x, head(x, block.targets), block, dropout)


class LayeredInputs(NamedTuple):
    """A batch as a `LayeredNetwork` reads it.

    Attributes:
        features: The rows of all its nodes.
        blocks: A block for each layer, from the outermost hop inwards.
    """

    features: Input
    blocks: list[Block]


class LayeredNetwork(Network):
    """A stack of layers with ReLU and dropout between them.

    Args:
        convs: The layers, each called like `Conv.forward`.
        dropout: The dropout rate in training.
        columns: The node columns that the layers read.
        hidden: The width of the rows between layers.
    """

    def __init__(self, convs: list[nn.Module], dropout: float, columns: tuple[str, ...], hidden: int) -> None:
        self.module = nn.ModuleDict({"convs": nn.ModuleList(convs)})
        self.columns = columns
        self.hidden = hidden
        self._convs = convs
        self._dropout = dropout

    def inputs(self, batch: MiniBatch, device: torch.device) -> LayeredInputs:
        nodes = batch.nodes[batch.seed_type]
        (edges,) = batch.without_lost().edges.values()
        degrees = np.asarray(nodes.columns[DEGREE]) if DEGREE in nodes.columns else None
        blocks = []
        for hop in reversed(range(len(self._convs))):
            trimmed = edges.into(0, nodes.within[hop])
            sources = slice(nodes.within[hop + 1])
            blocks.append(Block(trimmed, nodes.keys[sources], None if degrees is None else degrees[sources], device))
        return LayeredInputs(as_input(nodes.columns[FEATURES], device), blocks)

    def forward(self, inputs: LayeredInputs, step_seed: int) -> Tensor:
        x = self.layer(0, inputs.features, inputs.blocks[0], step_seed)
        for index, block in enumerate(inputs.blocks[1:], 1):
            x = self.layer(index, x, block, step_seed)
        return x

    def layer(self, index: int, x: Input, block: Block, step_seed: int = 0) -> Tensor:
        """Run one layer, and the ReLU and dropout after it unless it is the last.

        Args:
            index: The layer's number, from 0.
            x: The rows of the block's sources.
            block: The layer's edges.
            step_seed: Decides dropout's masks.
        """
        dropout = Dropout(self._dropout if self.module.training else 0, (step_seed, index))
        out = self._convs[index](x, block, dropout)
        return out if index == len(self._convs) - 1 else dropout(out, block.keys[: block.targets], "dropout", relu=True)


class LayeredModel(Model):
    """The config of a model that is a stack of layers. A subclass implements `conv`.

    Attributes:
        hidden: The width of the rows between layers.
        dropout: The dropout rate.
        columns: The node columns that the layers read.
    """

    hidden: Size
    dropout: Rate

    columns: ClassVar[tuple[str, ...]] = (FEATURES,)

    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        """Build one layer.

        Args:
            inputs: Its input channels.
            outputs: Its output channels.
            last: Whether it is the model's last layer.
        """
        raise NotImplementedError

    def network(self, inputs: int, outputs: int) -> Network:
        widths = [inputs, *[self.hidden] * (self.layers - 1), outputs]
        convs = [self.conv(widths[i], widths[i + 1], i == self.layers - 1) for i in range(self.layers)]
        return LayeredNetwork(convs, self.dropout, self.columns, self.hidden)


def glorot_linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear map without bias, initialised as in PyG's GCN and GAT.

    Args:
        inputs: Its input channels.
        outputs: Its output channels.
    """
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.xavier_uniform_(linear.weight)
    return linear
