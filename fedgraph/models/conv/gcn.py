"""GCN: Kipf and Welling, Semi-Supervised Classification with Graph Convolutional Networks (2017)."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.graph.columns import ScatteredRows
from fedgraph.graph.schema import DEGREE, FEATURES
from fedgraph.models.base import models
from fedgraph.models.conv.stack import Block, Conv, LayeredModel, glorot_linear
from fedgraph.models.ops.linear import Dropout, Input, aggregate_projected, aggregates_first, project


class GcnConv(Conv):
    """PyG's `GCNConv`, normalised by the degrees in the whole graph and not those in the batch.

    Args:
        inputs: The input channels.
        outputs: The output channels.
    """

    self_loops = True

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin = glorot_linear(inputs, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def upload(self, block: Block) -> object:
        return super().upload(block), block.gcn_weights

    def sums_first(self, x: ScatteredRows, block: Block) -> bool:
        return aggregates_first(block.looped, x, self.lin.weight)

    def message(self, x: Input, block: Block) -> Tensor:
        return project(x, self.lin.weight) * block.degree_norm

    def update(self, aggregated: Tensor, targets: Input, block: Block) -> Tensor:
        return aggregated * block.degree_norm[: block.targets] + self.bias

    def forward(self, x: Input, block: Block, dropout: Dropout) -> Tensor:
        # Fused: both normalisations are in the edges' weights.
        return aggregate_projected(block.looped, block.gcn_weights, x, self.lin.weight, bias=self.bias)


@models.register("gcn")
class Gcn(LayeredModel):
    """The config of `model=gcn`, whose weights load into PyG's `GCN`."""

    columns: ClassVar[tuple[str, ...]] = (FEATURES, DEGREE)

    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        return GcnConv(inputs, outputs)

    def pyg_conv(self, inputs: int) -> nn.Module:
        from torch_geometric.nn import GCNConv

        return GCNConv(inputs, self.hidden)

    def pyg_stack(self, inputs: int, outputs: int, norm: nn.Module | None) -> nn.Module:
        from torch_geometric.nn import GCN

        return GCN(inputs, self.hidden, self.layers, outputs, self.dropout, norm=norm)


class GcnConvWithHead(GcnConv):
    """The last layer of `gcn_head`: a GCN layer, ReLU, dropout and a linear classifier.

    Only `forward` applies the classifier, so the distributed forward pass cannot run this layer.

    Args:
        inputs: The input channels.
        hidden: The GCN layer's output channels.
        outputs: The classifier's output channels.
    """

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__(inputs, hidden)
        self.head = nn.Linear(hidden, outputs)

    def forward(self, x: Input, block: Block, dropout: Dropout) -> Tensor:
        return self.head(dropout(super().forward(x, block, dropout).relu(), block.keys[: block.targets], "dropout"))


class PygGcnWithHead(nn.Module):
    """`gcn_head` in PyG's layers, with the same `state_dict` keys.

    Args:
        inputs: The input channels.
        outputs: The output channels.
        model: The config.
    """

    def __init__(self, inputs: int, outputs: int, model: "GcnWithHead") -> None:
        from torch_geometric.nn import GCNConv

        super().__init__()
        convs = [GCNConv(model.hidden if index else inputs, model.hidden) for index in range(model.layers)]
        convs[-1].head = nn.Linear(model.hidden, outputs)
        self.convs = nn.ModuleList(convs)
        self.dropout = nn.Dropout(model.dropout)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        """Return [nodes, outputs] for a whole graph.

        Args:
            x: [nodes, inputs] features.
            edge_index: [2, edges] sources and targets.
        """
        conv: Any
        for conv in self.convs:
            x = self.dropout(conv(x, edge_index).relu())
        return conv.head(x)


@models.register("gcn_head")
class GcnWithHead(Gcn):
    """The config of `model=gcn_head`, FED-PUB's model: GCN layers that are all `hidden` wide, then a classifier."""

    def check_with(self, run: Any) -> None:
        if self.residual or self.norm != "none":
            raise InputError("model=gcn_head takes neither model.residual nor model.norm. Choose model=gcn.")
        if not (run.task.traits.on_nodes and run.exchange.samples_batches):
            raise InputError("model=gcn_head serves task=node with exchange=none or features. Choose model=gcn.")

    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        return GcnConvWithHead(inputs, self.hidden, outputs) if last else GcnConv(inputs, outputs)

    def pyg_module(self, inputs: int, outputs: int) -> nn.Module:
        return PygGcnWithHead(inputs, outputs, self)
