from flwr.serverapp import strategy as flower

from fedgraph.federation.strategies import EVERY_NODE, Strategy, strategies
from fedgraph.training.optimizers import Optimizer


@strategies.register("median")
class Median(Strategy):
    """The median of each coordinate."""

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedMedian(**EVERY_NODE)
