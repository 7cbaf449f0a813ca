"""GraphSAGE with the mean: Hamilton, Ying and Leskovec, Inductive Representation Learning on Large Graphs (2017)."""

from torch import Tensor, nn

from fedgraph.graph.columns import ScatteredRows
from fedgraph.models.base import models
from fedgraph.models.conv.stack import Block, Conv, LayeredModel
from fedgraph.models.ops.linear import (
    Dropout,
    Input,
    SparseMatrix,
    aggregate_projected,
    aggregates_first,
    head,
    project,
)
from fedgraph.models.ops.spmm import mean_and_head


class SageConv(Conv):
    """PyG's `SAGEConv`: `lin_l` of the neighbours' mean, plus `lin_r` of the node's own row.

    Args:
        inputs: The input channels.
        outputs: The output channels.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin_l = nn.Linear(inputs, outputs)
        self.lin_r = nn.Linear(inputs, outputs, bias=False)

    def sums_first(self, x: ScatteredRows, block: Block) -> bool:
        return aggregates_first(block.csr, x, self.lin_l.weight)

    def message(self, x: Input, block: Block) -> Tensor:
        return project(x, self.lin_l.weight)

    def update(self, aggregated: Tensor, targets: Input, block: Block) -> Tensor:
        return aggregated * block.inverse_counts + self.lin_l.bias + project(targets, self.lin_r.weight)

    def forward(self, x: Input, block: Block, dropout: Dropout) -> Tensor:
        # Fused, so that the mean comes before the projection where that is cheaper.
        weights = None if block.edges.scales is None and block.mask is None else block.mean_weights
        if weights is None and not isinstance(x, SparseMatrix) and aggregates_first(block.csr, x, self.lin_l.weight):
            means, own = mean_and_head(block.csr, x)
            return project(own, self.lin_r.weight, onto=project(means, self.lin_l.weight), bias=self.lin_l.bias)
        neighbours = aggregate_projected(block.csr, weights, x, self.lin_l.weight, weights is None, self.lin_l.bias)
        return project(head(x, block.targets), self.lin_r.weight, onto=neighbours)


@models.register("sage")
class Sage(LayeredModel):
    """The config of `model=sage`, whose weights load into PyG's `GraphSAGE`."""

    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        return SageConv(inputs, outputs)

    def pyg_conv(self, inputs: int) -> nn.Module:
        from torch_geometric.nn import SAGEConv

        return SAGEConv(inputs, self.hidden)

    def pyg_stack(self, inputs: int, outputs: int, norm: nn.Module | None) -> nn.Module:
        from torch_geometric.nn import GraphSAGE

        return GraphSAGE(inputs, self.hidden, self.layers, outputs, self.dropout, norm=norm)
