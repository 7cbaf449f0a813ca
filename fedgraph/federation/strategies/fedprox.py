from flwr.serverapp import strategy as flower

from fedgraph.federation.strategies import EVERY_NODE, Averaging, strategies
from fedgraph.settings import NonNegative
from fedgraph.training.optimizers import Optimizer


@strategies.register("fedprox")
class FedProx(Averaging):
    """FedAvg, with each client pulled back towards the model that it was sent."""

    mu: NonNegative

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedProx(proximal_mu=self.mu, **EVERY_NODE)
