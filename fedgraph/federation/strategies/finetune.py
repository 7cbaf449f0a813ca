"""Local fine-tuning, as in Wang et al., Federated Evaluation of On-device Personalization (2019)."""

from fedgraph.federation.strategies.base import Method, register_method
from fedgraph.federation.strategies.round_context import ClientRound
from fedgraph.settings import Count, Positive


@register_method("finetune")
class FineTune(Method):
    """FedAvg. A client evaluates and predicts with a copy of the shared model that it has trained further.

    Attributes:
        epochs: How long it trains that copy, with a fresh optimiser.
        lr: The learning rate for that. None stands for the run's.
    """

    epochs: Count
    lr: Positive | None

    def personalise(self, client: ClientRound) -> None:
        client.fit(epochs=self.epochs, lr=self.lr, optimizer=None)
