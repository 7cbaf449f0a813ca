"""The encoders that turn groups of inputs into hidden rows and attention biases. A masked group adds nothing."""

import math

import torch
from torch import Tensor, nn

from fedgraph.graph.small import FeatureFormat
from fedgraph.models.graph_level.base import OF_NODES, GraphModel
from fedgraph.models.graph_level.inputs import PackedInputs
from fedgraph.models.graph_level.ops import PackedOps
from fedgraph.models.graph_level.positional import UNREACHABLE

_MOST_HOPS = 20  # longer paths share one bias
_KNOTS = 32
_FARTHEST = 64.0  # the bias of a distance is linear in log(1 + d) between knots


class FeatureEncoder(nn.Module):
    """The atom or bond encoder: the sum of an embedding for each categorical feature, or a linear layer.

    Args:
        form: The kind and sizes of the features. Without any, every row gets one learned vector.
        hidden: The output channels.

    Attributes:
        firsts: The row of `weight` at which each categorical feature's embeddings begin.
    """

    firsts: Tensor

    def __init__(self, form: FeatureFormat, hidden: int) -> None:
        super().__init__()
        self.form = form
        terms = len(form.sizes) if form.categorical else sum(form.sizes)
        self.weight = nn.Parameter(torch.randn(sum(form.sizes) or 1, hidden) * 0.1 / math.sqrt(terms or 1))
        self.register_buffer("firsts", torch.tensor([0, *form.sizes]).cumsum(0)[:-1].int(), persistent=False)

    def forward(self, rows: Tensor, ops: PackedOps) -> Tensor:
        """Return [slots, hidden].

        Args:
            rows: The codes or numbers of each node or edge slot.
            ops: The batch's operations.
        """
        if self.form.categorical:
            return ops.embedded(rows, self.firsts, self.weight)
        return rows.to(self.weight.dtype) @ self.weight if self.form.sizes else self.weight.expand(len(rows), -1)


def _widths(model: GraphModel) -> dict[str, int]:
    """The width of each positional encoding of nodes that the model reads."""
    widths = {"laplacian": 2 * model.eigenvectors, "random_walk": model.walk_steps, "degree": 2}
    return {name: widths[name] for name in OF_NODES if name in model.inputs}


def _masked(rows: Tensor, inputs: PackedInputs, group: str, graphs: Tensor) -> Tensor:
    """Zero the rows of the graphs that go without `group`. `graphs` has each row's graph slot."""
    return rows * inputs.shown[group][graphs].unsqueeze(1) if group in inputs.shown else rows


def _numbers(width: int, hidden: int) -> FeatureEncoder:
    return FeatureEncoder(FeatureFormat(kind="numbers", sizes=(width,)), hidden)


class NodeEncoder(nn.ModuleDict):
    """The sum of an encoder for the nodes' features and one for each of their positional encodings.

    Args:
        model: The config.
        form: The kind and sizes of the nodes' features.
    """

    def __init__(self, model: GraphModel, form: FeatureFormat) -> None:
        extras = {name: _numbers(width, model.hidden) for name, width in _widths(model).items()}
        super().__init__({"atoms": FeatureEncoder(form, model.hidden), **extras})

    def forward(self, inputs: PackedInputs) -> Tensor:
        """Return [node slots, hidden].

        Args:
            inputs: The batch.
        """
        ops = inputs.ops
        parts = [_masked(self[group](inputs.groups[group], ops), inputs, group, ops.node_graphs) for group in self]
        return sum(parts[1:], parts[0])


class EdgeEncoder(nn.ModuleDict):
    """The sum of encoders for the edges' features, their lengths and the differences between their ends.

    There is a difference for each positional encoding of nodes, and it is masked along with that encoding too.

    Args:
        model: The config.
        form: The kind and sizes of the edges' features.
    """

    def __init__(self, model: GraphModel, form: FeatureFormat) -> None:
        widths = _widths(model) if "differences" in model.inputs else {}
        widths |= {"bond_lengths": 1} if "bond_lengths" in model.inputs else {}
        extras = {name: _numbers(width, model.hidden) for name, width in widths.items()}
        super().__init__({"bonds": FeatureEncoder(form, model.hidden), **extras})

    def forward(self, inputs: PackedInputs) -> Tensor:
        """Return [edge slots, hidden].

        Args:
            inputs: The batch.
        """
        ops = inputs.ops
        parts = []
        graphs = ops.node_graphs[ops.targets]
        for group, encoder in self.items():
            rows = inputs.groups[group]
            if group in OF_NODES:
                rows = _masked(rows[ops.sources] - rows[ops.targets], inputs, "differences", graphs)
            parts.append(_masked(encoder(rows, ops), inputs, group, graphs))
        return sum(parts[1:], parts[0])


class PairEncoder(nn.Module):
    """Learned attention biases from the shortest paths and distances between nodes.

    Args:
        model: The config.
        heads: The number of attention heads.
    """

    def __init__(self, model: GraphModel, heads: int) -> None:
        super().__init__()
        sizes = {"shortest_paths": _MOST_HOPS + 2, "distances": _KNOTS + 1}
        self.heads = heads
        self.tables = nn.ParameterDict(
            {name: nn.Parameter(0.1 * torch.randn(size, heads)) for name, size in sizes.items() if name in model.inputs}
        )

    def forward(self, inputs: PackedInputs, like: Tensor) -> Tensor:
        """Return [packs, heads, nodes, nodes] biases, which are minus infinity between two graphs of a pack.

        Args:
            inputs: The batch.
            like: The nodes' rows, whose type and device the result takes.
        """
        ops = inputs.ops
        size = ops.pack_size
        # A padding slot attends to itself alone, so that no row of the softmax is empty.
        graphs = ops.node_graphs.where(ops.node_mask, -1 - torch.arange(len(like), device=like.device))
        together = graphs.view(-1, size, 1) == graphs.view(-1, 1, size)
        packs, rows, columns = together.nonzero(as_tuple=True)
        firsts, seconds = packs * size + rows, packs * size + columns
        total = like.new_zeros(len(packs), self.heads)
        for group, table in self.tables.items():
            given = inputs.groups[group]
            if group == "shortest_paths":
                hops = given[packs, rows, columns].long()
                bias = table.index_select(0, hops.clamp(max=_MOST_HOPS) + (hops == UNREACHABLE))
            else:
                distances = (given[firsts] - given[seconds]).to(table.dtype).norm(dim=1)
                at = (distances.log1p() / math.log1p(_FARTHEST)).clamp(max=1) * (_KNOTS - 1)
                low = at.long()
                bias = table.index_select(0, low).lerp(table.index_select(0, low + 1), (at - low).unsqueeze(1))
            total = total + _masked(bias, inputs, group, ops.node_graphs[firsts])
        biases = like.new_full((*together.shape, self.heads), -torch.inf)
        return biases.index_put((packs, rows, columns), total).permute(0, 3, 1, 2)
