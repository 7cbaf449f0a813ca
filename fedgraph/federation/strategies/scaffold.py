"""SCAFFOLD, from Karimireddy et al., SCAFFOLD: Stochastic Controlled Averaging for Federated Learning (2020)."""

from collections.abc import Mapping

import torch

from fedgraph.federation.strategies.base import Method, register_method
from fedgraph.federation.strategies.payloads import Tree
from fedgraph.federation.strategies.round_context import ClientRound, ServerRound, Update
from fedgraph.settings import Positive
from fedgraph.training.loop import Hook, TrainingState
from fedgraph.training.optimizers import Tensors


class _Correction(Hook):
    """Adds `shift` to each gradient, and sums the gradients as they were."""

    def __init__(self, shift: Tensors) -> None:
        self._shift = shift
        self.sums = {name: torch.zeros_like(tensor) for name, tensor in shift.items()}

    def on_gradients(self, state: TrainingState) -> None:
        for name, parameter in state.model.named_parameters():
            if parameter.grad is not None:
                self.sums[name] += parameter.grad
                parameter.grad += self._shift[name]


@register_method("scaffold")
class Scaffold(Method):
    """Each step is corrected by the server's control variate less the client's own.

    A client's variate is its mean gradient of its last round. Under plain SGD that is the paper's option II.

    Attributes:
        lr: The server's learning rate: how far the model moves towards the clients' mean.
    """

    lr: Positive

    def train(self, client: ClientRound) -> None:
        zeros = {name: torch.zeros_like(parameter) for name, parameter in client.model.named_parameters()}
        own = zeros | client.state
        shared = zeros | client.received
        correction = _Correction({name: shared[name] - own[name] for name in zeros})
        steps = client.fit(hooks=[correction])
        client.state = {name: total / steps for name, total in correction.sums.items()}
        client.reply = {name: client.state[name] - own[name] for name in zeros}

    def aggregate(self, server: ServerRound, updates: Mapping[str, Update]) -> None:
        total = sum(server.clients.values())
        for client, update in updates.items():
            for name, change in update.payload.items():
                server.state[name] = server.state.get(name, 0) + change * (server.clients[client] / total)
        mean = server.average(updates.values(), [server.clients[client] for client in updates])
        server.weights = {
            name: torch.lerp(old, mean[name], self.lr) if name in server.parameters else mean[name]
            for name, old in server.weights.items()
        }

    def payload_for(self, server: ServerRound, client: str) -> Tree:
        return server.state
