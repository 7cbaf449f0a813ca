"""`summary.json`."""

from typing import Any

from fedgraph.federation.checkpoint import Progress
from fedgraph.federation.messages import Description
from fedgraph.training.tasks import Task

FORMAT = 1


def graph_counts(descriptions: dict[str, Description]) -> dict[str, int]:
    edges = sum(sum(one.edges_from.values()) for one in descriptions.values())
    inner = sum(one.edges_from.get(name, 0) for name, one in descriptions.items())
    return {
        "nodes": sum(one.nodes for one in descriptions.values()),
        "edges": edges,
        "cut_edges": edges - inner,
    }


def describe_labels(progress: Progress, task: Task) -> dict[str, Any]:
    schema = progress.introduction.schema
    target, objective = task.target(schema), task.objective(schema, progress.label_sums)
    return {
        "kind": target.kind,
        "names": list(target.names),
        "positive": objective.positive,
        "alert_budget": objective.alert_budget,
    }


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
            for name, one in progress.descriptions.items()
        },
    }
