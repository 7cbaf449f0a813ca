"""Models, as training sees them."""

from typing import Annotated, Any

import torch
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.graph.schema import FEATURES, Schema
from fedgraph.models.randomness import seeded
from fedgraph.registry import Component, Registry
from fedgraph.sampling.batch import MiniBatch


class Network:
    """A torch module, and the way to run it on a batch. `columns` are those that it reads."""

    module: torch.nn.Module
    columns: tuple[str, ...]

    def inputs(self, batch: MiniBatch, device: torch.device) -> Any:
        """The batch in the form that `forward` takes. It does not depend on the weights, so it may be kept."""
        raise NotImplementedError

    def forward(self, inputs: Any, noise: int) -> torch.Tensor:
        """[seeds, outputs]. `noise` decides every random draw, such as dropout's."""
        raise NotImplementedError


class Model(Component):
    """`layers` is the number of hops that the model looks at."""

    layers: Annotated[int, Field(ge=1, le=64)]

    def network(self, inputs: int, outputs: int) -> Network:
        raise NotImplementedError

    def pyg_module(self, inputs: int, outputs: int) -> torch.nn.Module:
        """A module with the same `state_dict` that needs nothing of fedgraph."""
        return self.network(inputs, outputs).module

    def build(self, schema: Schema, seed: int) -> Network:
        with seeded(torch.device("cpu"), "weights", seed):
            network = self.network(*self._sizes(schema))
        network.module.float()  # whatever the caller made torch's default
        return network

    def standalone(self, schema: Schema) -> torch.nn.Module:
        with seeded(torch.device("cpu"), "weights", 0):
            return self.pyg_module(*self._sizes(schema))

    def _sizes(self, schema: Schema) -> tuple[int, int]:
        assert schema.target is not None
        if len(schema.nodes) != 1 or len(schema.edges) != 1:
            raise InputError(f"model={self.name} takes one type of node and one of edge, and this graph has more.")
        features = schema.nodes[schema.target.node_type].get(FEATURES)
        if features is None:
            raise InputError(f"model={self.name} needs node features, and this graph has none.")
        return features.shape[0], len(schema.target.names)


models: Registry[Model] = Registry("model", __name__)
