"""`summary.json`."""

from typing import Any

from fedgraph.federation.config import ClientRunConfig
from fedgraph.federation.messages import PartitionStats
from fedgraph.federation.server.checkpoint import Progress
from fedgraph.federation.updates.dp import spent
from fedgraph.training.interfaces import Task

FORMAT = 1


def graph_counts(descriptions: dict[str, PartitionStats]) -> dict[str, int]:
    edges = sum(sum(one.edges_from.values()) for one in descriptions.values())
    inner = sum(one.edges_from.get(name, 0) for name, one in descriptions.items())
    graphs = sum(one.graphs for one in descriptions.values())
    return {
        **({"graphs": graphs} if graphs else {}),
        "nodes": sum(one.nodes for one in descriptions.values()),
        "edges": edges,
        "cut_edges": edges - inner,
    }


def _packing(counts: dict[str, int]) -> dict[str, float]:
    """Of the training batches. An efficiency is the share of their packs' slots that is not padding."""
    shares = {f"{kind}_efficiency": (f"{kind}s", f"{kind}_slots") for kind in ("node", "edge", "graph")}
    shares["graphs_a_batch"] = ("graphs", "batches")
    return {name: counts.get(part, 0) / (counts.get(whole) or 1) for name, (part, whole) in shares.items()}


def describe_labels(progress: Progress, task: Task) -> dict[str, Any]:
    schema = progress.introduction.schema
    target, objective = task.target(schema), task.objective(schema, progress.label_sums)
    return {
        "kind": target.kind,
        "names": list(target.names),
        "positive": objective.positive,
        "alert_budget": objective.alert_budget,
    }


def describe_protection(progress: Progress, plan: ClientRunConfig) -> dict[str, Any]:
    """The sections on the privacy of updates and of summed features, where they apply."""
    sections, privacy = {}, plan.privacy
    if privacy.setting:
        account = spent(privacy.dp, progress.updates) if privacy.dp.on else {}
        sections["privacy"] = {"secure_aggregation": privacy.secure_aggregation, **account}
    return sections | plan.exchange.protection(sum(progress.totals.get("withheld_edges", {}).values()))


def summarise(progress: Progress, estimate: bool, problem: BaseException | None) -> dict[str, Any]:
    best, totals = progress.best, progress.totals
    status = "finished" if problem is None else "failed" if isinstance(problem, Exception) else "stopped"
    faults = {
        kind: {name: sorted(set(rounds)) for name, rounds in found.items()} if kind in ("missed", "dropped") else found
        for kind, found in totals["faults"].items()
    }
    return {
        "format": FORMAT,
        "status": status,
        **({"error": str(problem)} if status == "failed" else {}),
        "rounds": progress.round,
        "best_round": best.round if best else None,
        "metric": progress.metric,
        "estimate": estimate,
        **({"evaluated_without": list(best.without)} if best and best.without else {}),
        "seconds": totals["seconds"],
        "val": best.val if best else {},
        "test": best.test if best else {},
        "graph": graph_counts(progress.descriptions),
        **({"packing": _packing(totals["packed"])} if "packed" in totals else {}),
        "bytes": totals["bytes"],
        "calls": totals.get("calls", {}),
        "client_seconds": totals.get("client_seconds", {}),
        "flops": {
            "step": sum(one["step"] for one in progress.flops.values()),
            "total": sum(one["step"] * one["steps"] for one in progress.flops.values()),
        },
        "faults": faults,
        **({"delivery": progress.delivery} if progress.delivery else {}),
        "clients": {
            name: {**one.plain(), "val": {}, "test": {}, **(best.clients.get(name, {}) if best else {})}
            | ({"best_round": best.round_of(name)} if best and best.rounds else {})
            for name, one in progress.descriptions.items()
        },
    }
