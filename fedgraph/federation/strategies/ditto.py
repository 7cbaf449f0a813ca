"""Ditto, from Li, Hu, Beirami and Smith, Ditto: Fair and Robust Federated Learning Through Personalization (2021)."""

from torch import Tensor

from fedgraph.federation.strategies.base import Method, register_method
from fedgraph.federation.strategies.round_context import ClientRound
from fedgraph.settings import NonNegative


@register_method("ditto")
class Ditto(Method):
    """FedAvg, beside a personal model v at each client that minimises its loss plus mu / 2 |v - shared|^2.

    Attributes:
        mu: How strongly the personal model is held near the shared one.
    """

    mu: NonNegative

    def train(self, client: ClientRound) -> None:
        shared = client.weights()
        parameters = dict(client.model.named_parameters())

        def loss(task_loss: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
            drift = sum((parameter - shared[name]).square().sum() for name, parameter in parameters.items())
            return task_loss + self.mu / 2 * drift

        self.personalise(client)
        client.fit(loss=loss, optimizer="personal")
        client.state["personal"] = client.weights()
        client.load(shared)
        client.fit()

    def personalise(self, client: ClientRound) -> None:
        client.load(client.state.get("personal", {}))
