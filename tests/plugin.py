"""A third party's model and hooks, loaded with plugins=[...] as a user's file is."""

import os
import time
from pathlib import Path

import torch
from torch import nn

import fedgraph


@fedgraph.register_model("third_party")
class ThirdParty(nn.Module):
    """PyG's layers, with dropout in three forms and batch normalisation."""

    def __init__(self, in_channels, out_channels, hidden=8, dropout=0.5):
        from torch_geometric.nn import GATConv, GCNConv

        super().__init__()
        self.first, self.second = GCNConv(-1, hidden), GATConv(hidden, out_channels, dropout=dropout)
        self.norm, self.dropout = nn.BatchNorm1d(hidden), nn.Dropout(dropout)

    def forward(self, x, edge_index):
        x = x + 0.1 * torch.randn_like(x) * self.training
        return self.second(self.dropout(self.norm(self.first(x, edge_index)).relu()), edge_index)


@fedgraph.register_hook("pause")
class Pause(fedgraph.Hook):
    """In mid-round, hold still for as long as the file pause-<client>-<round> exists."""

    def on_batch_end(self, state):
        flag = Path(f"pause-{state.client}-{state.round}")
        if flag.exists():
            Path(f"paused-{state.client}-{state.round}").write_text(str(os.getpid()))
            deadline = time.monotonic() + 300
            while flag.exists() and time.monotonic() < deadline:
                time.sleep(0.01)


@fedgraph.register_hook("poison")
class Poison(fedgraph.Hook):
    """Spoil two updates: client-1's with NaN in round 2, and client-2's with a wrong shape in round 3."""

    def on_round_end(self, state):
        weight = next(state.model.parameters())
        if (state.client, state.round) == ("client-1", 2):
            weight.data.fill_(float("nan"))
        if (state.client, state.round) == ("client-2", 3):
            weight.data = weight.data[:1].clone()


@fedgraph.register_hook("interrupt")
class Interrupt(fedgraph.Hook):
    """Fail round 4 while the file `broken` exists."""

    def on_round_end(self, state):
        if (state.client, state.round) == ("client-1", 4) and Path("broken").exists():
            raise fedgraph.RunError("broken on purpose")
