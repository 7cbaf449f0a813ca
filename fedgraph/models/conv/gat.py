"""Velickovic et al., Graph Attention Networks (2018)."""

import math

import torch
from torch import Tensor, nn

from fedgraph.errors import InputError
from fedgraph.models.base import models
from fedgraph.models.conv.stack import Block, LayeredModel, glorot_linear
from fedgraph.models.ops.linear import Dropout, Input, project
from fedgraph.models.ops.messages import spmm
from fedgraph.models.ops.softmax import attention
from fedgraph.models.ops.spmm import tensor
from fedgraph.settings import Count


class GatConv(nn.Module):
    def __init__(self, inputs: int, width: int, heads: int, concatenate: bool) -> None:
        super().__init__()
        self.concatenate = concatenate
        self.lin = glorot_linear(inputs, heads * width)
        bound = math.sqrt(6 / (heads + width))
        self.att_src = nn.Parameter(torch.empty(1, heads, width).uniform_(-bound, bound))
        self.att_dst = nn.Parameter(torch.empty(1, heads, width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(heads * width if concatenate else width))

    def forward(self, x: Input, block: Block, dropout: Dropout) -> Tensor:
        return self.attend(project(x, self.lin.weight), block, dropout)

    def attend(self, projected: Tensor, block: Block, dropout: Dropout) -> Tensor:
        """The rest of the layer, for rows that have been through `lin`."""
        edges, projected = block.looped, projected.unflatten(1, self.att_src.shape[1:])  # [sources, heads, width]
        sending, receiving = (projected * self.att_src).sum(-1), (projected[: block.targets] * self.att_dst).sum(-1)
        shares = attention(edges, sending, receiving)  # [edges, heads]
        if block.looped_scales is not None:
            shares = shares * tensor(block.looped_scales, shares.device).unsqueeze(1)
            totals = shares.new_zeros(block.targets, shares.shape[1]).index_add(0, edges.rows, shares)
            shares = shares / totals.index_select(0, edges.rows)
        if dropout.rate:
            shares = dropout(shares, block.looped_keys, "attention")
        heads = spmm(edges, projected, shares.unsqueeze(2))
        return (heads.flatten(1) if self.concatenate else heads.mean(1)) + self.bias


@models.register("gat")
class Gat(LayeredModel):
    """Hidden layers share `hidden` out among the heads. The last layer averages them."""

    heads: Count

    def __post_init__(self) -> None:
        if self.hidden % self.heads:
            raise InputError(f"model.hidden={self.hidden} must be a multiple of model.heads={self.heads}.")

    def conv(self, inputs: int, outputs: int, last: bool) -> nn.Module:
        return GatConv(inputs, outputs if last else outputs // self.heads, self.heads, not last)

    def pyg_module(self, inputs: int, outputs: int) -> nn.Module:
        from torch_geometric.nn import GAT

        return GAT(inputs, self.hidden, self.layers, outputs, self.dropout, heads=self.heads)
