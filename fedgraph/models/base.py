"""Models, as training sees them."""

from typing import Annotated, Any

import torch
from pydantic import Field

from fedgraph.graph.schema import FEATURES, Schema
from fedgraph.models.ops.torch_modes import seeded
from fedgraph.registry import Component, Registry
from fedgraph.sampling.base import MiniBatch


class Network:
    """A torch module, and the way to run it on a batch. It reads `columns` of nodes and `edge_columns` of edges."""

    module: torch.nn.Module
    columns: tuple[str, ...]
    edge_columns: tuple[str, ...] = ()

    def inputs(self, batch: MiniBatch, device: torch.device) -> Any:
        """The batch in the form that `forward` takes. It does not depend on the weights, so it may be kept."""
        raise NotImplementedError

    def forward(self, inputs: Any, step_seed: int) -> torch.Tensor:
        """[distinct seeds, outputs]. `step_seed` decides every random draw, such as dropout's."""
        raise NotImplementedError


class Model(Component):
    """`layers` is the number of hops that the model looks at."""

    layers: Annotated[int, Field(ge=1, le=64)]

    def network(self, inputs: int, outputs: int) -> Network:
        raise NotImplementedError

    def pyg_module(self, inputs: int, outputs: int) -> torch.nn.Module:
        """A module with the same `state_dict` that needs nothing of fedgraph."""
        return self.network(inputs, outputs).module

    def build(self, schema: Schema, seed: int, outputs: int | None = None) -> Network:
        with seeded(torch.device("cpu"), "weights", seed):
            network = self.network(*self._sizes(schema, outputs))
        network.module.float()  # whatever the caller made torch's default
        return network

    def standalone(self, schema: Schema, outputs: int | None = None) -> torch.nn.Module:
        with seeded(torch.device("cpu"), "weights", 0):
            return self.pyg_module(*self._sizes(schema, outputs))

    def _sizes(self, schema: Schema, outputs: int | None) -> tuple[int, int]:
        """Of a graph with one type of node. By default there is an output for each name of the target."""
        (columns,) = schema.nodes.values()
        if outputs is None:
            assert schema.target is not None
            outputs = len(schema.target.names)
        return columns[FEATURES].shape[0], outputs


models: Registry[Model] = Registry("model", "fedgraph.models.conv", "fedgraph.models.graph_level")
