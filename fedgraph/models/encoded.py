"""A network behind an encoder that reads each node's own features and nothing else."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fedgraph.models.base import Network


class EncodedModule(nn.Module):
    """`encoders` has a linear map for each of `types`. If `nonlinear`, ReLU and dropout follow it."""

    def __init__(
        self, model: nn.Module, inputs: Mapping[str, int], width: int, nonlinear: bool, dropout: float
    ) -> None:
        super().__init__()
        self.types, self.nonlinear, self.dropout = list(inputs), nonlinear, dropout
        self.encoders = nn.ModuleList(nn.Linear(size, width) for size in inputs.values())
        self.model = model

    def forward(self, x: Any, *arguments: Any, **named: Any) -> Any:
        """Takes what `model` takes, with the features as they are in the data."""
        if isinstance(x, Tensor):
            return self.model(self._encode(self.types[0], x), *arguments, **named)
        encoded = {name: self._encode(name, rows) if name in self.types else rows for name, rows in x.items()}
        return self.model(encoded, *arguments, **named)

    def _encode(self, node_type: str, x: Tensor) -> Tensor:
        rows = self.encoders[self.types.index(node_type)](x.float())
        return nn.functional.dropout(rows.relu(), self.dropout, self.training) if self.nonlinear else rows


class EncodedNetwork(Network):
    """It runs in step only, and not on sampled batches."""

    module: EncodedModule

    def __init__(self, module: EncodedModule, inner: Network) -> None:
        self.module, self.inner = module, inner
        self.columns, self.edge_columns = inner.columns, inner.edge_columns
