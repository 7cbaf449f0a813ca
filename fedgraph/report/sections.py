"""What each part of `report.html` shows, worked out from `summary.json` and the lines of `metrics.jsonl`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedgraph.report.charts import LineChart, Points, line_chart

Json = dict[str, Any]

_COLOURED = 9  # classes with a colour of their own
_QUANTITIES = 4  # regression labels with columns of their own


@dataclass(frozen=True)
class LabelMix:
    """The first of `rows` is that of all clients together, and has no name.

    A row holds a count for each of `names`, or for regression a pair of mean and standard deviation.
    `others` labels are summed in the last entry, or for regression left out.
    """

    names: list[str]
    rows: list[tuple[str | None, list[Any]]]
    others: int


def learning_curves(summary: Json, lines: list[Json]) -> list[LineChart]:
    def series(metric: str, *splits: str) -> dict[str, Points]:
        return {
            split: [(line["round"], score) for line in lines if (score := line.get(split, {}).get(metric)) is not None]
            for split in splits
        }

    metric, best = summary["metric"], summary["best_round"]
    charts = [
        line_chart(metric, series(metric, "val", "test"), best) if metric != "loss" else None,
        line_chart("loss", series("loss", "train", "val", "test"), best),
    ]
    return [chart for chart in charts if chart]


def cost_curves(lines: list[Json]) -> list[LineChart]:
    seconds = {"seconds": [(line["round"], line["seconds"]) for line in lines if "seconds" in line]}
    sent = {
        kind: [(line["round"], line["bytes"].get(kind, 0) / 1e6) for line in lines if "bytes" in line]
        for kind in ("model", "exchange")
    }
    charts = [line_chart("Seconds a round", seconds, from_zero=True), line_chart("MB a round", sent, from_zero=True)]
    return [chart for chart in charts if chart]


def client_metrics(summary: Json) -> list[str]:
    """The few test metrics beside the deciding one that the clients' table has room for."""
    two_classes = summary["labels"]["positive"] is not None
    usual = (
        ("ap", "auc", "precision", "recall") if two_classes else ("accuracy", "macro_f1", "auc", "ap", "rmse", "mae")
    )
    return [name for name in usual if name in summary["test"] and name != summary["metric"]]


def withholding(summary: Json, what: str) -> list[str]:
    """The clients that do not show their `labels` or `metrics`."""
    return [name for name, one in summary["clients"].items() if what in one.get("withheld", ())]


def label_mix(summary: Json) -> LabelMix:
    names, clients = summary["labels"]["names"], summary["clients"]
    sums = np.array([one["label_sums"] for one in clients.values()], float).reshape(len(clients), -1, len(names))
    sums = np.concatenate([sums.sum(axis=0, keepdims=True), sums])
    owners = [None, *clients]
    if summary["labels"]["kind"] == "regression":
        rows = [[_spread(*column) for column in one.T[:_QUANTITIES].tolist()] for one in sums]
        return LabelMix(names[:_QUANTITIES], list(zip(owners, rows, strict=True)), len(names[_QUANTITIES:]))
    counts, others = sums[:, 0].astype(np.int64), 0
    if len(names) > _COLOURED + 1:
        shown, rest = np.split(np.argsort(-counts[0], kind="stable"), [_COLOURED])
        counts, others = np.column_stack([counts[:, shown], counts[:, rest].sum(axis=1)]), len(rest)
        names = [*(names[index] for index in shown), f"{others} others"]
    return LabelMix(names, list(zip(owners, counts.tolist(), strict=True)), others)


def _spread(count: float, total: float, squares: float) -> tuple[float | None, float | None]:
    return (total / count, max(squares / count - (total / count) ** 2, 0) ** 0.5) if count else (None, None)


def edge_matrix(summary: Json) -> np.ndarray:
    """[the target's owner, the source's owner]."""
    clients = summary["clients"]
    return np.array([[one["edges_from"].get(source, 0) for source in clients] for one in clients.values()])


def fault_rows(summary: Json) -> list[tuple[str, str, int, str]]:
    """The kind, the client if one is known, how many, and in which rounds."""
    rows = []
    for kind, found in summary["faults"].items():
        for client, entry in found.items() if isinstance(found, dict) else [("", found)]:
            count, rounds = (len(entry), spans(entry)) if isinstance(entry, list) else (entry, "")
            if count:
                rows.append((kind, client, count, rounds))
    return rows


def spans(rounds: list[int]) -> str:
    runs = np.split(rounds, np.flatnonzero(np.diff(rounds) > 1) + 1) if rounds else []
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)
