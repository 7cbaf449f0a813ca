from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from flwr.serverapp import strategy as flower
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.federation.strategies.base import EVERY_NODE, Averaging, Strategy, strategies
from fedgraph.settings import Natural, NonNegative, Positive, Rate
from fedgraph.training.optimizers import Optimizer
from fedgraph.training.weights import Arrays


@strategies.register("fedavg")
class FedAvg(Averaging):
    """The mean of the clients' models, weighted by their training examples."""

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedAvg(**EVERY_NODE)


@strategies.register("fedavgm")
class FedAvgM(Averaging):
    """FedAvg with momentum at the server. Flower keeps it as a list, in the order of the parameters."""

    lr: Positive
    momentum: Rate

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedAvgM(server_learning_rate=self.lr, server_momentum=self.momentum, **EVERY_NODE)

    def state(self, built: Any) -> Arrays:
        return dict(zip(built.current_arrays, built.momentum_vector, strict=True)) if built.momentum_vector else {}

    def restore(self, built: Any, state: Arrays, parameters: Sequence[str]) -> None:
        built.momentum_vector = [state[name] for name in parameters] if state else None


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


@strategies.register("fedprox")
class FedProx(Averaging):
    """FedAvg, with each client pulled back towards the model that it was sent."""

    mu: NonNegative

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedProx(proximal_mu=self.mu, **EVERY_NODE)


@strategies.register("median")
class Median(Strategy):
    """The median of each coordinate."""

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedMedian(**EVERY_NODE)


@strategies.register("trimmed_mean")
class TrimmedMean(Strategy):
    """The mean of each coordinate, without the share `trim` of the values at either end."""

    trim: Annotated[float, Field(ge=0, lt=0.5)]

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedTrimmedAvg(beta=self.trim, **EVERY_NODE)


@strategies.register("krum")
class Krum(Strategy):
    """The one update that lies closest to the others, if `malicious` of them may be hostile."""

    malicious: Natural

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.Krum(num_malicious_nodes=self.malicious, **EVERY_NODE)

    def check(self, trainers: int) -> None:
        if self.malicious and trainers < (needed := 2 * self.malicious + 3):
            raise InputError(f"strategy.malicious={self.malicious} needs {needed} updates a round, not {trainers}.")
