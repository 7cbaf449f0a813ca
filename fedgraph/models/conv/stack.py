"""Models that are a stack of message-passing layers, each of which computes only the rows that the next one needs.

A `LayeredModel` builds a `LayeredNetwork` of `Conv` layers, and each layer reads one `Block` of a batch. The parameters
have the names and shapes of PyG's `GCN`, `GraphSAGE` and `GAT`, so weights load into those. A residual model has
no such twin, and loads into a module of PyG's layers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.graph.columns import Column, ScatteredRows, as_stored
from fedgraph.graph.schema import DEGREE, FEATURES
from fedgraph.kernels.hashing import combine
from fedgraph.kernels.segments import filter_offsets, segment_ids
from fedgraph.models.base import Model, Network
from fedgraph.models.conv.norms import NodeBatchNorm, Norm, torch_norm
from fedgraph.models.conv.pyg_residual import PygResidualModule
from fedgraph.models.ops.linear import Dropout, Input, as_input, head, project
from fedgraph.models.ops.spmm import CSR, product, tensor
from fedgraph.sampling.base import MiniBatch, SampledEdges
from fedgraph.settings import Rate, Size, later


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

    def upload(self, block: Block) -> object:
        """Derive what `forward` reads of a `block`, on its device. A GPU has this done during prefetching."""
        return (block.looped if self.self_loops else block.csr).on_device

    def sums_first(self, x: ScatteredRows, block: Block) -> bool:
        """Return whether `forward` sums the rows `x` over the edges of `block` before it projects them."""
        return False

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


class Connections(nn.Module):
    """The norms and shortcuts around the layers that compute the rows of one node type.

    Without residual connections, a layer is that of PyG's `BasicGNN`:

        x = dropout(relu(norm(conv(x))))

    With them, the norm comes before the conv, so that the sum itself passes through all layers unchanged:

        x = x + dropout(relu(conv(norm(x))))

    The first layer then reads the features as they are, and its shortcut is a linear map, since the widths differ.
    A network calls `before` and `after` around each conv, whether it runs on a batch or in step with its peers.

    Args:
        inputs: The channels that the first layer reads.
        hidden: The channels of each layer's result.
        layers: The number of layers with such a result.
        residual: Whether each layer adds its result to its input.
        norm: The kind of normalisation.

    Attributes:
        shortcut: The first layer's shortcut, or None without residual connections.
        norms: A norm for the result of each layer.
    """

    def __init__(self, inputs: int, hidden: int, layers: int, residual: bool, norm: Norm) -> None:
        super().__init__()
        self.shortcut = nn.Linear(inputs, hidden) if residual else None
        kind = {"none": nn.Identity, "layer": nn.LayerNorm, "batch": NodeBatchNorm}[norm]
        self.norms = nn.ModuleList(kind(hidden) for _ in range(layers))

    def before(self, index: int, x: Input) -> Input:
        """Return the rows that a layer reads.

        Args:
            index: The layer's number, from 0. A classifier counts as the layer after the last.
            x: The features, or else the result of `after` for the layer before.
        """
        return x if self.shortcut is None or index == 0 else self.norms[index - 1](x)

    def after(self, index: int, out: Tensor, x: Input, keys: np.ndarray, dropout: Dropout) -> Tensor:
        """Return a layer's [targets, hidden] result.

        Args:
            index: The layer's number, from 0.
            out: The result of its conv.
            x: What `before` was given, with the targets first.
            keys: The targets' keys.
            dropout: The layer's dropout.
        """
        if self.shortcut is None:
            return dropout(self.norms[index](out), keys, "dropout", relu=True)
        own = head(x, len(keys))
        if index == 0:
            own = project(own, self.shortcut.weight) + self.shortcut.bias
        assert isinstance(own, Tensor)
        return own + dropout(out, keys, "dropout", relu=True)


class LayeredInputs(NamedTuple):
    """A batch as a `LayeredNetwork` reads it.

    Attributes:
        features: The rows of all its nodes.
        blocks: A block for each layer, from the outermost hop inwards.
    """

    features: Input
    blocks: list[Block]


class LayeredNetwork(Network):
    """A stack of layers. Its outputs are those of the last conv, or of a classifier if it has one.

    Args:
        convs: The layers, each called like `Conv.forward`.
        connections: What lies between them.
        classifier: The linear map after the last layer, if that is a hidden one.
        dropout: The dropout rate in training.
        columns: The node columns that the layers read.
        hidden: The width of the rows between layers.
    """

    def __init__(
        self,
        convs: list[nn.Module],
        connections: Connections,
        classifier: nn.Linear | None,
        dropout: float,
        columns: tuple[str, ...],
        hidden: int,
    ) -> None:
        self.module = nn.ModuleDict({"convs": nn.ModuleList(convs), **dict(connections.named_children())})
        if classifier is not None:
            self.module["head"] = classifier
        self.connections = connections
        self.classifier = classifier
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
        for conv, block in zip(self._convs, blocks, strict=True):
            if device.type != "cpu" and isinstance(conv, Conv):
                conv.upload(block)
        return LayeredInputs(self.features(nodes.columns, blocks[0]), blocks)

    def features(self, columns: Mapping[str, Column], block: Block) -> Input:
        """Return the input of the first layer, which reads `block`, from its sources' `columns`.

        Scattered rows stay so if that layer only sums most of them.
        """
        x = as_stored(columns)[FEATURES]
        conv = self._convs[0]
        may_stay = block.device.type == "cpu" and 2 * block.targets <= len(block.keys)
        if may_stay and isinstance(x, ScatteredRows) and isinstance(conv, Conv) and conv.sums_first(x, block):
            return x
        return as_input(columns[FEATURES], block.device)

    def forward(self, inputs: LayeredInputs, step_seed: int) -> Tensor:
        x = self.layer(0, inputs.features, inputs.blocks[0], step_seed)
        for index, block in enumerate(inputs.blocks[1:], 1):
            x = self.layer(index, x, block, step_seed)
        return x if self.classifier is None else self.classifier(x)

    def layer(self, index: int, x: Input, block: Block, step_seed: int = 0) -> Tensor:
        """Run one layer. The last gives the outputs, or else the rows that the classifier reads.

        Args:
            index: The layer's number, from 0.
            x: The rows of the block's sources.
            block: The layer's edges.
            step_seed: Decides dropout's masks.
        """
        dropout = Dropout(self._dropout if self.module.training else 0, (step_seed, index))
        out = self._convs[index](self.connections.before(index, x), block, dropout)
        return self.after(index, out, x, block.keys[: block.targets], dropout)

    def after(self, index: int, out: Tensor, x: Input, keys: np.ndarray, dropout: Dropout) -> Tensor:
        """Finish a layer. `index`, `out`, `x`, `keys` and `dropout` are as in `Connections.after`."""
        if index < len(self._convs) - 1:
            return self.connections.after(index, out, x, keys, dropout)
        if self.classifier is None:
            return out
        return self.connections.norms[index](self.connections.after(index, out, x, keys, dropout))


class LayeredModel(Model):
    """The config of a model that is a stack of layers. A subclass implements `conv`, `pyg_conv` and `pyg_stack`.

    Attributes:
        hidden: The width of the rows between layers.
        dropout: The dropout rate.
        residual: Whether each layer adds its result to its input. All are then `hidden` wide, and a classifier follows.
        norm: The normalisation of the rows between layers.
        columns: The node columns that the layers read.
    """

    hidden: Size
    dropout: Rate
    residual: bool = later(False)
    norm: Norm = later("none")

    columns: ClassVar[tuple[str, ...]] = (FEATURES,)

    def check_with(self, run: Any) -> None:
        for group, option in (("exchange", run.exchange), ("trainer", run.trainer)):
            if self.norm == "batch" and not option.allows_batch_norm:
                raise InputError(
                    f"model.norm=batch does not combine with {group}={option.name}, under which a client cannot take "
                    "the statistics of the rows that evaluation sees. Set model.norm=layer."
                )

    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        """Build one layer.

        Args:
            inputs: Its input channels.
            outputs: Its output channels.
            last: Whether its result is the model's output.
        """
        raise NotImplementedError

    def pyg_conv(self, inputs: int) -> nn.Module:
        """Build PyG's equal of a hidden layer that reads `inputs` channels."""
        raise NotImplementedError

    def pyg_stack(self, inputs: int, outputs: int, norm: nn.Module | None) -> nn.Module:
        """Build PyG's equal of the model without residual connections.

        Args:
            inputs: The input channels.
            outputs: The output channels.
            norm: The module to copy for each hidden layer, if any.
        """
        raise NotImplementedError

    def network(self, inputs: int, outputs: int) -> Network:
        hidden_layers = self.layers if self.residual else self.layers - 1
        if self.norm != "none" and not hidden_layers:
            raise InputError(
                f"model.norm={self.norm} acts between layers, and model.layers=1 has only one. "
                "Raise model.layers, set model.residual=true, or leave model.norm out."
            )
        widths = [inputs, *[self.hidden] * hidden_layers, outputs]
        convs = [self.conv(widths[i], widths[i + 1], i == hidden_layers) for i in range(self.layers)]
        connections = Connections(inputs, self.hidden, hidden_layers, self.residual, self.norm)
        classifier = nn.Linear(self.hidden, outputs) if self.residual else None
        return LayeredNetwork(convs, connections, classifier, self.dropout, self.columns, self.hidden)

    def pyg_module(self, inputs: int, outputs: int) -> nn.Module:
        if not self.residual:
            return self.pyg_stack(inputs, outputs, torch_norm(self.norm, self.hidden))
        convs = [self.pyg_conv(self.hidden if index else inputs) for index in range(self.layers)]
        return PygResidualModule(convs, inputs, self.hidden, outputs, self.norm, self.dropout)


def glorot_linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear map without bias, initialised as in PyG's GCN and GAT.

    Args:
        inputs: Its input channels.
        outputs: Its output channels.
    """
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.xavier_uniform_(linear.weight)
    return linear
