"""Hamilton, Ying and Leskovec, Inductive Representation Learning on Large Graphs (2017), with the mean."""

from torch import Tensor, nn

from fedgraph.models.base import models
from fedgraph.models.conv.stack import Block, LayeredModel
from fedgraph.models.ops.linear import Dropout, Input, aggregate_projected, aggregates_first, head, project
from fedgraph.models.ops.spmm import mean_and_head


class SageConv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin_l = nn.Linear(inputs, outputs)
        self.lin_r = nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Input, block: Block, dropout: Dropout) -> Tensor:
        weights = None if block.edges.scales is None else block.mean_weights
        if weights is None and isinstance(x, Tensor) and aggregates_first(block.pattern, x, self.lin_l.weight):
            means, own = mean_and_head(block.pattern, x)
            return project(own, self.lin_r.weight, onto=project(means, self.lin_l.weight)).add_(self.lin_l.bias)
        neighbours = aggregate_projected(block.pattern, weights, x, self.lin_l.weight, weights is None, self.lin_l.bias)
        return project(head(x, block.targets), self.lin_r.weight, onto=neighbours)


@models.register("sage")
class Sage(LayeredModel):
    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        return SageConv(inputs, outputs)

    def pyg_module(self, inputs: int, outputs: int) -> nn.Module:
        from torch_geometric.nn import GraphSAGE

        return GraphSAGE(inputs, self.hidden, self.layers, outputs, self.dropout)
