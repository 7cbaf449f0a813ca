"""The baseline that uses no edge."""

from torch import Tensor, nn

from fedgraph.models.base import models
from fedgraph.models.conv.stack import Block, LayeredModel
from fedgraph.models.ops.linear import Dropout, Input, head, project


class OwnRow(nn.Linear):
    def forward(self, x: Input, block: Block, dropout: Dropout) -> Tensor:  # type: ignore[override]
        return project(head(x, block.targets), self.weight) + self.bias


class Perceptron(nn.Module):
    """It is called as the graph models are, and ignores the edges."""

    def __init__(self, widths: list[int], dropout: float) -> None:
        super().__init__()
        self.convs, self.dropout = nn.ModuleList(map(nn.Linear, widths, widths[1:])), nn.Dropout(dropout)

    def forward(self, x: Tensor, edge_index: Tensor | None = None) -> Tensor:
        for index, linear in enumerate(self.convs):
            x = linear(self.dropout(x.relu()) if index else x)
        return x


@models.register("mlp")
class Mlp(LayeredModel):
    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        return OwnRow(inputs, outputs)

    def pyg_module(self, inputs: int, outputs: int) -> nn.Module:
        return Perceptron([inputs, *[self.hidden] * (self.layers - 1), outputs], self.dropout)
