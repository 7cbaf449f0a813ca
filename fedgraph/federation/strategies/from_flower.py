"""The strategies that Flower ships, each as an option of `strategy`. The arithmetic is Flower's own."""

from collections.abc import Sequence
from typing import Annotated, Any

from flwr.serverapp import strategy as flower
from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.federation.strategies.adapter import EVERY_NODE, FlowerMethod
from fedgraph.federation.strategies.base import strategies
from fedgraph.settings import Natural, NonNegative, Positive, Rate
from fedgraph.training.optimizers import Optimizer
from fedgraph.training.weights import Arrays


@strategies.register("fedavg")
class FedAvg(FlowerMethod):
    """Federated Averaging: the mean of the clients' models, weighted by their training examples.

    McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized Data (2017).
    """

    averages = True

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedAvg(**EVERY_NODE)


@strategies.register("fedavgm")
class FedAvgM(FlowerMethod):
    """FedAvg with momentum at the server.

    Hsu, Qi and Brown, Measuring the Effects of Non-Identical Data Distribution for Federated Visual
    Classification (2019).

    Attributes:
        lr: The server's learning rate.
        momentum: The server's momentum.
    """

    lr: Positive
    momentum: Rate

    averages = True

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedAvgM(server_learning_rate=self.lr, server_momentum=self.momentum, **EVERY_NODE)

    def state(self, strategy: Any) -> Arrays:
        momentum = strategy.momentum_vector  # a list, in the order of the parameters
        return dict(zip(strategy.current_arrays, momentum, strict=True)) if momentum else {}

    def restore(self, strategy: Any, state: Arrays, parameters: Sequence[str]) -> None:
        strategy.momentum_vector = [state[name] for name in parameters] if state else None


@strategies.register("fedadam", "fedyogi")
class FedOpt(FlowerMethod):
    """FedAdam and FedYogi: an adaptive optimiser at the server, which takes the clients' mean change for a gradient.

    Reddi et al., Adaptive Federated Optimization (2020).

    Attributes:
        lr: The server's learning rate.
        betas: The decay rates of the first and the second moment.
        tau: Added to the root of the second moment. A larger value adapts less.
    """

    lr: Positive
    betas: tuple[Rate, Rate]
    tau: Positive

    averages = True
    remembered = ("m_t", "v_t")

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        kind = flower.FedAdam if self.name == "fedadam" else flower.FedYogi
        return kind(eta=self.lr, beta_1=self.betas[0], beta_2=self.betas[1], tau=self.tau, **EVERY_NODE)


@strategies.register("fedprox")
class FedProx(FlowerMethod):
    """FedAvg, with each client pulled back towards the model that it was sent.

    Li et al., Federated Optimization in Heterogeneous Networks (2018).

    Attributes:
        mu: A client's loss gains mu / 2 times its squared distance from that model.
    """

    mu: NonNegative

    averages = True

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedProx(proximal_mu=self.mu, **EVERY_NODE)


@strategies.register("median")
class Median(FlowerMethod):
    """The median of each coordinate.

    Yin et al., Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates (2018).
    """

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedMedian(**EVERY_NODE)


@strategies.register("trimmed_mean")
class TrimmedMean(FlowerMethod):
    """The mean of each coordinate, without the extreme values.

    Yin et al., Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates (2018).

    Attributes:
        trim: The share of the values that is left out at either end.
    """

    trim: Annotated[float, Field(ge=0, lt=0.5)]

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.FedTrimmedAvg(beta=self.trim, **EVERY_NODE)


@strategies.register("krum")
class Krum(FlowerMethod):
    """Krum: the one update that lies closest to the others.

    Blanchard et al., Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent (2017).

    Attributes:
        malicious: How many of a round's updates may be hostile. The round needs twice as many, and three more.
    """

    malicious: Natural

    def build(self, optimizer: Optimizer) -> flower.Strategy:
        return flower.Krum(num_malicious_nodes=self.malicious, **EVERY_NODE)

    def check(self, trainers: int) -> None:
        if self.malicious and trainers < (needed := 2 * self.malicious + 3):
            raise InputError(f"strategy.malicious={self.malicious} needs {needed} updates a round, not {trainers}.")
