from typing import ClassVar

from flwr.serverapp import strategy as flower

from fedgraph.federation.strategies import EVERY_NODE, Averaging, strategies
from fedgraph.settings import Positive, Rate
from fedgraph.training.optimizers import Optimizer


@strategies.register("fedadam", "fedyogi")
class FedOpt(Averaging):
    """An adaptive optimiser at the server, which takes the clients' mean change for a gradient."""

    lr: Positive
    betas: tuple[Rate, Rate]
    tau: Positive

    remembered: ClassVar[tuple[str, ...]] = ("m_t", "v_t")

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        kind = flower.FedAdam if self.name == "fedadam" else flower.FedYogi
        return kind(eta=self.lr, beta_1=self.betas[0], beta_2=self.betas[1], tau=self.tau, **EVERY_NODE)
