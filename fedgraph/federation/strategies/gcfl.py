"""GCFL+, from Xie, Ma, Xiong and Yang, Federated Graph Classification over Non-IID Graphs (2021)."""

import logging
import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from fedgraph.errors import InputError
from fedgraph.federation.strategies.base import Method, register_method
from fedgraph.federation.strategies.round_context import ServerRound, Update
from fedgraph.settings import Count, Natural, NonNegative, Positive

log = logging.getLogger(__name__)


def warped_distance(first: list[float], second: list[float]) -> float:
    """Return the Euclidean distance of two sequences under their best alignment in time (dynamic time warping).

    Args:
        first: One sequence.
        second: The other, of any length.
    """
    costs = [0.0] + [math.inf] * len(second)
    for one in first:
        above = costs
        costs = [math.inf]
        for place, other in enumerate(second):
            costs.append((one - other) ** 2 + min(above[place], above[place + 1], costs[place]))
    return math.sqrt(costs[-1])


def halves(norms: dict[str, list[float]]) -> list[list[str]]:
    """Return the two sides of the minimum cut of the clients, where those with like sequences are joined most strongly.

    Args:
        norms: The norms of each client's latest updates.
    """
    import networkx

    distances = {pair: warped_distance(norms[pair[0]], norms[pair[1]]) for pair in combinations(norms, 2)}
    graph = networkx.Graph()
    largest = max(distances.values())
    graph.add_weighted_edges_from((*pair, largest - distance) for pair, distance in distances.items())
    return sorted([name for name in norms if name in side] for side in networkx.stoer_wagner(graph)[1])


@register_method("gcfl")
class Gcfl(Method):
    """FedAvg within clusters. One is halved when its mean update has become small while a member's is still large.

    Attributes:
        eps1: The norm that the cluster's mean update must be under.
        eps2: The norm that some member's update must be over.
        length: How many of each member's latest norms are compared. All members must have so many.
        warmup: The number of rounds in which no cluster is halved.
    """

    eps1: Positive
    eps2: NonNegative
    length: Count
    warmup: Natural

    def check_with(self, run: Any) -> None:
        super().check_with(run)
        if not run.task.traits.on_small_graphs:
            raise InputError(f"strategy=gcfl serves task=graph, not task={run.task.name}. Try strategy=ditto.")

    def aggregate(self, server: ServerRound, updates: Mapping[str, Update]) -> None:
        first = [{"members": list(server.clients), "weights": server.weights}]
        super().aggregate(server, updates)
        steps = {
            name: torch.cat([(one.weights[key] - one.start[key]).flatten() for key in server.parameters])
            for name, one in updates.items()
        }
        norms = server.state.setdefault("norms", {})
        clusters = []
        for name, step in steps.items():
            norms[name] = [*norms.get(name, []), float(step.norm())][-self.length :]
        for cluster in server.state.get("clusters", first):
            parts = [cluster["members"]]
            if self._should_split(server, cluster["members"], steps):
                parts = halves({name: norms.pop(name) for name in cluster["members"]})
                log.info("Round %d: a cluster splits into %s and %s.", server.round, *parts)
            for part in parts:
                heard = [updates[name] for name in part if name in updates]
                clusters.append({"members": part, "weights": server.average(heard) if heard else cluster["weights"]})
        server.state["clusters"] = clusters

    def _should_split(self, server: ServerRound, members: list[str], steps: dict[str, Tensor]) -> bool:
        heard = [name for name in members if name in steps]
        norms = server.state["norms"]
        if server.round <= self.warmup or len(members) < 3 or not heard:
            return False
        if any(len(norms.get(name, ())) < self.length for name in members):
            return False
        shares = torch.tensor([float(server.clients[name]) for name in heard])
        mean = shares / shares.sum() @ torch.stack([steps[name] for name in heard])
        return bool(mean.norm() < self.eps1) and max(norms[name][-1] for name in heard) > self.eps2

    def model_for(self, server: ServerRound, client: str) -> Mapping[str, Tensor]:
        clusters = server.state.get("clusters", ())
        return next((cluster["weights"] for cluster in clusters if client in cluster["members"]), server.weights)
