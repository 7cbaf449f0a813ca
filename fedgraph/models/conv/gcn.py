"""Kipf and Welling, Semi-Supervised Classification with Graph Convolutional Networks (2017).

GCN layers that are all `hidden` wide, then a linear classifier: the model of the FED-PUB paper.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.graph.schema import DEGREE, FEATURES
from fedgraph.models.base import models
from fedgraph.models.conv.stack import Block, LayeredModel, glorot_linear
from fedgraph.models.ops.linear import Dropout, Input, aggregate_projected


class GcnConv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin = glorot_linear(inputs, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Input, block: Block, dropout: Dropout) -> Tensor:
        return aggregate_projected(block.looped, block.gcn_weights, x, self.lin.weight, bias=self.bias)


@models.register("gcn")
class Gcn(LayeredModel):
    columns: ClassVar[tuple[str, ...]] = (FEATURES, DEGREE)

    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        return GcnConv(inputs, outputs)

    def pyg_module(self, inputs: int, outputs: int) -> nn.Module:
        from torch_geometric.nn import GCN

        return GCN(inputs, self.hidden, self.layers, outputs, self.dropout)


class ClassifyingConv(GcnConv):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__(inputs, hidden)
        self.head = nn.Linear(hidden, outputs)

    def forward(self, x: Input, block: Block, dropout: Dropout) -> Tensor:
        return self.head(dropout(super().forward(x, block, dropout).relu(), block.keys[: block.targets], "dropout"))


class Classifier(nn.Module):
    """The same in PyG's layers."""

    def __init__(self, inputs: int, outputs: int, model: "GcnWithHead") -> None:
        from torch_geometric.nn import GCNConv

        super().__init__()
        convs = [GCNConv(model.hidden if index else inputs, model.hidden) for index in range(model.layers)]
        convs[-1].head = nn.Linear(model.hidden, outputs)
        self.convs, self.dropout = nn.ModuleList(convs), nn.Dropout(model.dropout)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        conv: Any
        for conv in self.convs:
            x = self.dropout(conv(x, edge_index).relu())
        return conv.head(x)


@models.register("gcn_head")
class GcnWithHead(Gcn):
    def check_with(self, run: Any) -> None:
        super().check_with(run)
        if not (run.task.traits.on_nodes and run.exchange.samples_batches):
            raise InputError("model=gcn_head serves task=node with exchange=none or features. Choose model=gcn.")

    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        return ClassifyingConv(inputs, self.hidden, outputs) if last else GcnConv(inputs, outputs)

    def pyg_module(self, inputs: int, outputs: int) -> nn.Module:
        return Classifier(inputs, outputs, self)
