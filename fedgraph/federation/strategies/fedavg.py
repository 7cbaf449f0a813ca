from flwr.serverapp import strategy as flower

from fedgraph.federation.strategies import EVERY_NODE, Averaging, strategies
from fedgraph.training.optimizers import Optimizer


@strategies.register("fedavg")
class FedAvg(Averaging):
    """The mean of the clients' models, weighted by their training examples."""

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedAvg(**EVERY_NODE)
