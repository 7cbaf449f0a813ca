"""Kipf and Welling, Semi-Supervised Classification with Graph Convolutional Networks (2017)."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from fedgraph.graph.schema import DEGREE, FEATURES
from fedgraph.models import models
from fedgraph.models.block import Block
from fedgraph.models.layered import Dropout, LayeredModel, glorot_linear
from fedgraph.models.sparse import Input, aggregate_projected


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
