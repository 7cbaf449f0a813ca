"""Once this package is installed, every command knows strategy=clipped."""

import torch

import fedgraph


@fedgraph.register_method("clipped")
class Clipped(fedgraph.Method):
    """FedAvg in which no client's update is longer than `limit`."""

    limit: float = 1.0

    def aggregate(self, server: fedgraph.ServerRound, updates: dict[str, fedgraph.Update]) -> None:
        for update in updates.values():
            steps = {name: update.weights[name] - update.start[name] for name in server.parameters}
            length = torch.cat([step.flatten() for step in steps.values()]).norm()
            for name, step in steps.items():
                update.weights[name] = update.start[name] + step * (self.limit / length).clamp(max=1)
        super().aggregate(server, updates)
