from flwr.serverapp import strategy as flower

from fedgraph.errors import InputError
from fedgraph.federation.strategies import EVERY_NODE, Strategy, strategies
from fedgraph.settings import Natural
from fedgraph.training.optimizers import Optimizer


@strategies.register("krum")
class Krum(Strategy):
    """The one update that lies closest to the others, if `malicious` of them may be hostile."""

    malicious: Natural

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.Krum(num_malicious_nodes=self.malicious, **EVERY_NODE)

    def check(self, trainers: int) -> None:
        if self.malicious and trainers < (needed := 2 * self.malicious + 3):
            raise InputError(f"strategy.malicious={self.malicious} needs {needed} updates a round, not {trainers}.")
