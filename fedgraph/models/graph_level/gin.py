"""GIN: Xu, Hu, Leskovec and Jegelka, How Powerful are Graph Neural Networks? (2019).

GINE: Hu et al., Strategies for Pre-training Graph Neural Networks (2020).
"""

from typing import Any, ClassVar

from fedgraph.errors import InputError
from fedgraph.models.base import Network, models
from fedgraph.models.graph_level.base import GraphModel
from fedgraph.models.pyg import PygNetwork
from fedgraph.settings import Count


@models.register("gin")
class Gin(GraphModel):
    """A node adds up its neighbours' rows and its own, and passes the sum through two linear layers.

    On one large graph it is PyG's `GIN`.
    """

    def check_with(self, run: Any) -> None:
        unused = {
            "inputs": self.inputs,
            "noisy_nodes": self.noisy_nodes,
            "mask_groups": self.mask_groups,
            "readout": self.readout != "sum",
        }
        if not run.task.traits.on_small_graphs and (name := next(filter(unused.get, unused), None)):
            raise InputError(f"model.{name} is for task=graph, not task={run.task.name}. Leave it out.")

    def network(self, inputs: int, outputs: int) -> Network:
        from torch_geometric.nn import GIN

        norm = {"batch": "batch_norm", "layer": "layer_norm", "none": None}[self.norm]
        options = {"mode": "node"} if self.norm == "layer" else None
        return PygNetwork(GIN(inputs, self.hidden, self.layers, outputs, self.dropout, norm=norm, norm_kwargs=options))


@models.register("gine")
class Gine(GraphModel):
    """GIN in which a message is relu(the neighbour's row + the edge's)."""

    reads_edges: ClassVar[bool] = True


@models.register("gps")
class Gps(Gine):
    """GINE, with attention among each graph's nodes beside it in every layer. Pairwise inputs bias the attention."""

    heads: Count

    reads_pairs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden % self.heads:
            raise InputError(f"model.hidden={self.hidden} must be a multiple of model.heads={self.heads}.")
