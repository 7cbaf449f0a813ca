"""Compile the kernels into the installed package, by training on tiny graphs in each way that has kernels of its own.

docker/Dockerfile runs this, so that a container does not begin by compiling them.
"""

import tempfile

import torch
from torch_geometric.data import Data

import fedgraph

_DEMO_RUNS = (
    "model=sage",
    "model=gat",
    "model=gcn trainer=full_batch exchange=activations",
    "model=gcn trainer=saint",
    "task=link",
)


def _small_graphs() -> list[Data]:
    ring = torch.tensor([[0, 1, 1, 2, 2, 0], [1, 0, 2, 1, 0, 2]])
    return [Data(torch.rand(3, 2), ring, torch.rand(6, 2), torch.tensor([number % 2])) for number in range(60)]


def main() -> None:
    """Run one round of each."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"rounds": 1, "clients": 2, "out": folder, "overwrite": True, "quiet": True}
        for overrides in _DEMO_RUNS:
            fedgraph.simulate("demo", "data.nodes=300", *overrides.split(), **settings)
        for model in ("gin", "gine"):
            fedgraph.simulate(_small_graphs(), model=model, **settings)


if __name__ == "__main__":
    main()
