"""From the rows of two nodes to a prediction about the pair."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedgraph.models.base import Network


class LinkHead(nn.Module):
    """A dot product. Where links have a direction, each end is first mapped for its role."""

    def __init__(self, width: int, directed: bool) -> None:
        super().__init__()
        self.source = nn.Linear(width, width) if directed else nn.Identity()
        self.target = nn.Linear(width, width) if directed else nn.Identity()
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, sources: Tensor, targets: Tensor, features: Tensor | None = None) -> Tensor:
        return self.join(self.source(sources), self.target(targets)).unsqueeze(-1)

    def join(self, sources: Tensor, targets: Tensor) -> Tensor:
        return (sources * targets).sum(-1) + self.bias


class LabelHead(nn.Module):
    """A small perceptron on both rows, their product and the edge's own features."""

    def __init__(self, width: int, features: int, outputs: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(3 * width + features, width), nn.ReLU(), nn.Linear(width, outputs))

    def forward(self, sources: Tensor, targets: Tensor, features: Tensor | None = None) -> Tensor:
        return self.mlp(torch.cat([sources, targets, sources * targets, *([] if features is None else [features])], 1))


class PairModule(nn.Module):
    def __init__(self, encoder: nn.Module, head: nn.Module, ends: tuple[str, str]) -> None:
        super().__init__()
        self.encoder, self.head, self.ends = encoder, head, ends

    def forward(self, x: Any, edge_index: Any, pairs: Tensor, pair_attr: Tensor | None = None, **more: Any) -> Tensor:
        """[pairs, outputs] for `pairs` of the shape [2, pairs]. The other arguments are the encoder's."""
        rows = self.encoder(x, edge_index, **more)
        sources, targets = (rows[end] if isinstance(rows, dict) else rows for end in self.ends)
        return self.head(sources[pairs[0]], targets[pairs[1]], pair_attr)


class Pairs(NamedTuple):
    """Places among the encoder's rows, where -1 stands for a node that is out of reach.

    Each is [examples, 1], or has a column for each negative too.
    """

    sources: Tensor
    targets: Tensor
    features: Tensor | None


class PairInputs(NamedTuple):
    encoder: Any
    pairs: Pairs


class PairNetwork(Network):
    """Its outputs are a label's, or a score for each column of the pairs."""

    def __init__(self, encoder: Network, head: LinkHead | LabelHead, ends: tuple[str, str]) -> None:
        self.encoder, self.head, self.module = encoder, head, PairModule(encoder.module, head, ends)
        self.columns, self.edge_columns = encoder.columns, encoder.edge_columns

    def forward(self, inputs: PairInputs, step_seed: int) -> Tensor:
        return self.scorer(self.encoder.forward(inputs.encoder, step_seed))(inputs.pairs)

    def scorer(self, rows: Tensor) -> Callable[[Pairs], Tensor]:
        head, rows = self.head, torch.cat([rows.new_zeros(1, rows.shape[1]), rows])
        if isinstance(head, LabelHead):
            return lambda pairs: head(_at(rows, pairs.sources)[:, 0], _at(rows, pairs.targets)[:, 0], pairs.features)
        sources, targets = head.source(rows), head.target(rows)
        return lambda pairs: head.join(_at(sources, pairs.sources), _at(targets, pairs.targets))


def _at(rows: Tensor, places: Tensor) -> Tensor:
    """Unlike indexing, this adds up its gradient in a fixed order."""
    return rows.index_select(0, places.flatten() + 1).unflatten(0, places.shape)
