"""Models that are a stack of layers. Each layer computes only the rows that the next one needs.

Their parameters have the names and shapes of PyG's `GCN`, `GraphSAGE` and `GAT`, so weights load into those.
"""

from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedgraph.graph.schema import DEGREE, FEATURES
from fedgraph.models import Model, Network
from fedgraph.models.block import Block
from fedgraph.models.dropout import Dropout
from fedgraph.models.sparse import Input, as_input
from fedgraph.sampling.batch import MiniBatch
from fedgraph.settings import Count, Rate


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

    def forward(self, inputs: LayeredInputs, noise: int) -> Tensor:
        x = self.layer(0, inputs.features, inputs.blocks[0], noise)
        for index, block in enumerate(inputs.blocks[1:], 1):
            x = self.layer(index, x, block, noise)
        return x

    def layer(self, index: int, x: Input, block: Block, noise: int = 0) -> Tensor:
        dropout = Dropout(self._dropout if self.module.training else 0, (noise, index))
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
