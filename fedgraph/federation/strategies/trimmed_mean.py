from typing import Annotated

from flwr.serverapp import strategy as flower
from pydantic import Field

from fedgraph.federation.strategies import EVERY_NODE, Strategy, strategies
from fedgraph.training.optimizers import Optimizer


@strategies.register("trimmed_mean")
class TrimmedMean(Strategy):
    """The mean of each coordinate, without the share `trim` of the values at either end."""

    trim: Annotated[float, Field(ge=0, lt=0.5)]

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedTrimmedAvg(beta=self.trim, **EVERY_NODE)
