"""GIN: Xu, Hu, Leskovec and Jegelka, How Powerful are Graph Neural Networks? (2019).

GINE: Hu et al., Strategies for Pre-training Graph Neural Networks (2020).
"""

from typing import ClassVar

from fedgraph.errors import InputError
from fedgraph.models import models
from fedgraph.models.graphs import GraphModel
from fedgraph.settings import Count


@models.register("gin")
class Gin(GraphModel):
    """A node adds up its neighbours' rows and its own, and passes the sum through two linear layers."""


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
