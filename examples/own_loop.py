"""A training loop of your own on fedgraph's sampler: plain PyG, on batches that cross owners.

    python examples/own_loop.py

Three clients share the demo graph in this process, and add up their gradients for one model.
"""

import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import fedgraph

torch.manual_seed(0)
samplers = fedgraph.samplers("demo", clients=3, partition="random")
training = [sampler.nodes([10, 10], "train", batch_size=64, shuffle=True) for sampler in samplers]
testing = [sampler.nodes([-1, -1], "test") for sampler in samplers]

example = next(iter(testing[0]))
model = GraphSAGE(example.num_features, 64, num_layers=2, out_channels=int(example.y.max()) + 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def outputs_and_labels(batch: Data) -> tuple[torch.Tensor, torch.Tensor]:
    """The seeds come first."""
    return model(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]


for epoch in range(3):
    for batches in zip(*training, strict=False):
        optimizer.zero_grad()
        for batch in batches:
            torch.nn.functional.cross_entropy(*outputs_and_labels(batch)).backward()
        optimizer.step()
    with torch.no_grad():
        pairs = [outputs_and_labels(batch) for loader in testing for batch in loader]
    accuracy = torch.cat([outputs.argmax(1) == labels for outputs, labels in pairs]).float().mean()
    print(f"epoch {epoch + 1}: test accuracy {accuracy:.3f}")
