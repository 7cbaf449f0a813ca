"""From groups of inputs to hidden rows and attention biases. A group that is masked adds nothing."""

import math

import torch
from torch import Tensor, nn

from fedgraph.graph.small import Form
from fedgraph.models.graph_level.base import OF_NODES, GraphModel
from fedgraph.models.graph_level.inputs import PackedInputs
from fedgraph.models.graph_level.ops import PackedOps
from fedgraph.models.graph_level.positional import UNREACHABLE

_MOST_HOPS = 20  # longer paths share one bias
_KNOTS, _FARTHEST = 32, 64.0  # the bias of a distance is linear in log(1 + d) between knots


class FeatureEncoder(nn.Module):
    """The atom or bond encoder: the sum of an embedding for each categorical feature, or a linear layer."""

    firsts: Tensor

    def __init__(self, form: Form, hidden: int) -> None:
        super().__init__()
        self.form, terms = form, len(form.sizes) if form.categorical else sum(form.sizes)
        self.weight = nn.Parameter(torch.randn(sum(form.sizes) or 1, hidden) * 0.1 / math.sqrt(terms or 1))
        self.register_buffer("firsts", torch.tensor([0, *form.sizes]).cumsum(0)[:-1].int(), persistent=False)

    def forward(self, rows: Tensor, wiring: PackedOps) -> Tensor:
        if self.form.categorical:
            return wiring.embedded(rows, self.firsts, self.weight)
        return rows.to(self.weight.dtype) @ self.weight if self.form.sizes else self.weight.expand(len(rows), -1)


def _widths(model: GraphModel) -> dict[str, int]:
    widths = {"laplacian": 2 * model.eigenvectors, "random_walk": model.walk_steps, "degree": 2}
    return {name: widths[name] for name in OF_NODES if name in model.inputs}


def _masked(rows: Tensor, inputs: PackedInputs, group: str, graphs: Tensor) -> Tensor:
    return rows * inputs.shown[group][graphs].unsqueeze(1) if group in inputs.shown else rows


def _numbers(width: int, hidden: int) -> FeatureEncoder:
    return FeatureEncoder(Form(kind="numbers", sizes=(width,)), hidden)


class NodeEncoder(nn.ModuleDict):
    def __init__(self, model: GraphModel, form: Form) -> None:
        extras = {name: _numbers(width, model.hidden) for name, width in _widths(model).items()}
        super().__init__({"atoms": FeatureEncoder(form, model.hidden), **extras})

    def forward(self, inputs: PackedInputs) -> Tensor:
        wiring = inputs.wiring
        first, *rest = (
            _masked(encoder(inputs.groups[group], wiring), inputs, group, wiring.node_graphs)
            for group, encoder in self.items()
        )
        return sum(rest, first)


class EdgeEncoder(nn.ModuleDict):
    """It holds an encoder of the differences for each input of nodes. They are masked along with that input too."""

    def __init__(self, model: GraphModel, form: Form) -> None:
        widths = _widths(model) if "differences" in model.inputs else {}
        widths |= {"bond_lengths": 1} if "bond_lengths" in model.inputs else {}
        extras = {name: _numbers(width, model.hidden) for name, width in widths.items()}
        super().__init__({"bonds": FeatureEncoder(form, model.hidden), **extras})

    def forward(self, inputs: PackedInputs) -> Tensor:
        wiring, parts = inputs.wiring, []
        graphs = wiring.node_graphs[wiring.targets]
        for group, encoder in self.items():
            rows = inputs.groups[group]
            if group in OF_NODES:
                rows = _masked(rows[wiring.sources] - rows[wiring.targets], inputs, "differences", graphs)
            parts.append(_masked(encoder(rows, wiring), inputs, group, graphs))
        return sum(parts[1:], parts[0])


class PairEncoder(nn.Module):
    """[packs, heads, nodes, nodes] attention biases, which are minus infinity between two graphs of a pack."""

    def __init__(self, model: GraphModel, heads: int) -> None:
        super().__init__()
        sizes = {"shortest_paths": _MOST_HOPS + 2, "distances": _KNOTS + 1}
        self.heads = heads
        self.tables = nn.ParameterDict(
            {name: nn.Parameter(0.1 * torch.randn(size, heads)) for name, size in sizes.items() if name in model.inputs}
        )

    def forward(self, inputs: PackedInputs, like: Tensor) -> Tensor:
        wiring, size = inputs.wiring, inputs.wiring.pack_size
        # A padding slot attends to itself alone, so that no row of the softmax is empty.
        graphs = wiring.node_graphs.where(wiring.node_mask, -1 - torch.arange(len(like), device=like.device))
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
            total = total + _masked(bias, inputs, group, wiring.node_graphs[firsts])
        biases = like.new_full((*together.shape, self.heads), -torch.inf)
        return biases.index_put((packs, rows, columns), total).permute(0, 3, 1, 2)
