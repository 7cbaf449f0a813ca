"""A network behind an encoder that reads each node's own features and nothing else."""

from typing import Any

from torch import Tensor, nn

from fedgraph.models.base import Network


class EncodedModule(nn.Module):
    """A module behind a linear encoder for each node type.

    Args:
        model: The module that reads the encoded rows.
        inputs: The feature width of each node type to encode.
        width: The width of the encoded rows.
        nonlinear: Whether ReLU and dropout follow the encoder.
        dropout: That dropout's rate.
    """

    def __init__(self, model: nn.Module, inputs: dict[str, int], width: int, nonlinear: bool, dropout: float) -> None:
        super().__init__()
        self.types = list(inputs)
        self.nonlinear = nonlinear
        self.dropout = dropout
        self.encoders = nn.ModuleList(nn.Linear(size, width) for size in inputs.values())
        self.model = model

    def forward(self, x: Any, *arguments: Any, **named: Any) -> Any:
        """Encode the features, and return what `model` gives for them.

        Args:
            x: The features as they are in the data: a tensor, or a dictionary by node type.
            *arguments: Passed on to `model`.
            **named: Passed on to `model`.
        """
        if isinstance(x, Tensor):
            return self.model(self.encode(self.types[0], x), *arguments, **named)
        encoded = {name: self.encode(name, rows) if name in self.types else rows for name, rows in x.items()}
        return self.model(encoded, *arguments, **named)

    def encode(self, node_type: str, x: Tensor) -> Tensor:
        """Return the encoded rows for the features `x` of `node_type`."""
        rows = self.encoders[self.types.index(node_type)](x.float())
        return nn.functional.dropout(rows.relu(), self.dropout, self.training) if self.nonlinear else rows


class EncodedNetwork(Network):
    """The network of an `EncodedModule`. Only the distributed forward pass runs it: it takes no sampled batch.

    Args:
        module: The encoder and the model.
        inner: The network of the model alone.
    """

    module: EncodedModule

    def __init__(self, module: EncodedModule, inner: Network) -> None:
        self.module = module
        self.inner = inner
        self.columns = inner.columns
        self.edge_columns = inner.edge_columns
