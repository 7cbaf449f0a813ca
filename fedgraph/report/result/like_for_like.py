"""Overall scores that can be compared between one shared model and a separate model at each client.

Separate models put their scores on scales of their own. Ranking these together gives a figure that no client has, and
so a gain that none would see. Every arm of a comparison therefore ranks within each client, and takes the mean.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fedgraph.graph.schema import HELD_OUT
from fedgraph.training.objectives.ranking import AT_BUDGET

Json = dict[str, Any]

RANKING_METRICS = ("ap", "auc", *AT_BUDGET)


def _means(runs: Sequence[Json], split: str, metric: str) -> list[float | None]:
    """Each run's mean over the clients that have the metric in all runs, with the same weights for all."""
    scores = {name: [run["clients"].get(name, {}).get(split) or {} for run in runs] for name in runs[0]["clients"]}
    shared = [by_run for by_run in scores.values() if all(one.get(metric) is not None for one in by_run)]
    if not shared:
        return [None] * len(runs)
    weights = [by_run[0]["examples"] for by_run in shared]
    return [statistics.fmean([by_run[index][metric] for by_run in shared], weights) for index in range(len(runs))]


def has_client_scores(summary: Json) -> bool:
    """Return whether a run's `summary` can be ranked by client. The server of a run on shares has only totals."""
    return "secure" not in summary or any(client["test"] for client in summary["clients"].values())


def ranked_by_client(summaries: Mapping[str, Json]) -> dict[str, Json]:
    """Return copies of `summaries` in which each of the overall `RANKING_METRICS` is a mean over the clients.

    A mean is None if no client has the metric, as when each has examples of one class only.

    Args:
        summaries: The arms' runs with one seed. The clients' numbers of examples in the first are the weights.
    """
    copies = {arm: run | {split: dict(run[split]) for split in HELD_OUT} for arm, run in summaries.items()}
    for split in HELD_OUT:
        for metric in RANKING_METRICS:
            runs = [run for run in copies.values() if metric in run[split]]
            for run, mean in zip(runs, _means(runs, split, metric) if runs else (), strict=True):
                run[split][metric] = mean
    return copies
