"""A new method in one file: each client learns with those whose predictions are most like its own.

fedgraph simulate plugins=[examples/method/kindred.py] strategy=kindred strategy.group=2 clients=6
"""

import torch

import fedgraph


@fedgraph.register_method("kindred")
class Kindred(fedgraph.Method):
    group: int = 3  # clients in each average
    pull: float = 0.1  # towards the group's mix of predicted classes

    def train(self, client: fedgraph.ClientRound) -> None:
        def loss(task_loss: torch.Tensor, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            mix = outputs.softmax(1).mean(0)
            # The client's state lasts from round to round, and is checkpointed.
            client.state["mix"] = client.state.get("mix", mix).lerp(mix, 0.5).detach()
            return task_loss + self.pull * (mix - client.received.get("mix", mix)).square().sum()

        client.fit(loss=loss)
        client.reply["mix"] = client.state["mix"]  # travels with the update, and is counted with it

    def aggregate(self, server: fedgraph.ServerRound, updates: dict[str, fedgraph.Update]) -> None:
        super().aggregate(server, updates)
        for name, own in updates.items():
            distances = {other: float(one.payload["mix"].dist(own.payload["mix"])) for other, one in updates.items()}
            nearest = [updates[other] for other in sorted(updates, key=distances.get)[: self.group]]
            mix = torch.stack([one.payload["mix"] for one in nearest]).mean(0)
            server.state[name] = {"model": server.average(nearest), "mix": mix}

    def model_for(self, server: fedgraph.ServerRound, name: str) -> dict[str, torch.Tensor]:
        return server.state[name]["model"] if name in server.state else server.weights

    def payload_for(self, server: fedgraph.ServerRound, name: str) -> dict[str, torch.Tensor]:
        return {"mix": server.state[name]["mix"]} if name in server.state else {}
