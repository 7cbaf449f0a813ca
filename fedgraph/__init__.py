"""Federated graph learning that keeps the edges between clients. The public API is in docs/api.md."""

import importlib
import os
from typing import Any

# Flower reads these when it is imported, and its commands inherit them.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

# Resolved on first use, so that `fedgraph --help` does not wait for torch.
_PUBLIC = {
    "simulate": "fedgraph.cli.api",
    "compare": "fedgraph.cli.api",
    "predict": "fedgraph.cli.api",
    "samplers": "fedgraph.cli.own_loop",
    "join": "fedgraph.cli.own_loop",
    "relay": "fedgraph.cli.own_loop",
    "load_model": "fedgraph.federation.model_file",
    "register_model": "fedgraph.models.pyg",
    "register_hook": "fedgraph.training.hooks",
    "Hook": "fedgraph.training.hooks",
    "register_method": "fedgraph.federation.method",
    "Method": "fedgraph.federation.method",
    "ClientRound": "fedgraph.federation.method",
    "ServerRound": "fedgraph.federation.method",
    "Update": "fedgraph.federation.method",
    "InputError": "fedgraph.errors",
    "RunError": "fedgraph.errors",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'fedgraph' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
