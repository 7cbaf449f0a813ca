"""Pooling the clients' metric sums into the scores of a round, and choosing the best round."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedgraph.federation.server.checkpoint import Best, Progress
from fedgraph.graph.array_files import grouped
from fedgraph.graph.schema import HELD_OUT
from fedgraph.training.objectives.base import Objective, Scores, Sums, add_sums, is_better
from fedgraph.training.objectives.ranking import ALERTS
from fedgraph.training.weights import Arrays


@dataclass(frozen=True)
class RoundScores:
    """The scores of a round, pooled over the clients that answered.

    Attributes:
        val: On the validation split. A threshold that it chose is the one in `test` and at every client.
        test: On the test split.
        objective: Makes scores of sums.
        sums: By client, then by split.
    """

    val: Scores
    test: Scores
    objective: Objective
    sums: dict[str, dict[str, Sums]]

    def clients(self) -> dict[str, dict[str, Scores]]:
        """Return each client's own scores, by split."""
        return {
            name: {split: self.objective.scores(sums[split], self.val) for split in HELD_OUT}
            for name, sums in self.sums.items()
        }

    def pooled(self) -> Arrays:
        """Return the sums of all clients together, for `Checkpoint.pooled_sums`."""
        empty = self.objective.empty_sums()
        return grouped({split: add_sums([empty, *(sums[split] for sums in self.sums.values())]) for split in HELD_OUT})


def score_round(objective: Objective, by_client: dict[str, dict[str, Sums]]) -> RoundScores:
    """Return the pooled scores.

    Args:
        objective: The run's.
        by_client: Each client's metric sums, by split.
    """
    val = objective.pool(sums["val"] for sums in by_client.values())
    test = objective.pool((sums["test"] for sums in by_client.values()), val)
    return RoundScores(val, test, objective, by_client)


def beats(metric: str, new: Mapping[str, Any], old: Mapping[str, Any]) -> bool:
    """Return whether the validation scores `new` are better than `old`. Both have the `metric`.

    On few positives, average precision reaches 1 long before the model is good, so the loss breaks its ties. Scores
    of the first release, which count no alerts, keep their round.
    """
    if metric == "ap" and ALERTS in old and math.isclose(new[metric], old[metric], rel_tol=1e-12):
        metric = "loss"
    return is_better(metric, new[metric], old[metric])


def leads(scored: RoundScores, best: Best | None, metric: str) -> bool:
    """Return whether a round beats the best so far. If other clients answered, only those in both are compared.

    Args:
        scored: The round's scores.
        best: The best so far, if any round has been evaluated.
        metric: The deciding metric.
    """
    score = scored.val.get(metric)
    if best is None or best.score is None:
        return True
    if score is None:
        return False
    if best.clients.keys() == scored.sums.keys():
        return beats(metric, scored.val, best.val)
    pairs: list[tuple[Any, Any]] = [
        (scores["val"], best.clients[name]["val"]) for name, scores in scored.clients().items() if name in best.clients
    ]
    pairs = [(new, old) for new, old in pairs if new.get(metric) is not None and old.get(metric) is not None]
    if not pairs:
        return is_better(metric, score, best.score)
    new_total = sum(new[metric] * new["examples"] for new, _ in pairs)
    return is_better(metric, new_total, sum(old[metric] * old["examples"] for _, old in pairs))


def best_of(
    scored: RoundScores, number: int, metric: str, expected: list[str], rounds: dict[str, int] | None = None
) -> Best:
    """Return a round as the checkpoint's `Best`.

    Args:
        scored: The round's scores.
        number: The round.
        metric: The deciding metric.
        expected: The clients that have validation or test examples.
        rounds: Each client's own best round, if they have such.
    """
    return Best(
        round=number,
        score=scored.val.get(metric),
        val=scored.val,
        test=scored.test,
        clients=scored.clients(),
        without=tuple(name for name in expected if name not in scored.sums),
        rounds=rounds,
    )


def sums_by_client(kept: Arrays) -> dict[str, dict[str, Sums]]:
    """Return the sums in `kept`, which is `Checkpoint.best_sums`, by client and then by split."""
    sums: dict[str, dict[str, Sums]] = {}
    for key, array in kept.items():
        client, split, name = json.loads(key)
        sums.setdefault(client, {}).setdefault(split, {})[name] = array
    return sums


def own_bests(
    latest: RoundScores, progress: Progress, kept: Arrays, expected: list[str]
) -> tuple[Best, Arrays, Arrays]:
    """Pool each client's own best round, for a method with `own_best`.

    Args:
        latest: The scores of round `progress.round`.
        progress: How far the run is.
        kept: `Checkpoint.best_sums`: each client's sums in its best round so far, by JSON [client, split, name].
        expected: The clients that have validation or test examples.

    Returns:
        The pooled best, its `RoundScores.pooled` sums, and `kept` with this round taken in.
    """
    objective = latest.objective
    metric = progress.metric
    sums = sums_by_client(kept)
    rounds = dict(progress.best.rounds or {}) if progress.best else {}
    for client, found in latest.sums.items():
        old = objective.scores(sums[client]["val"]) if client in sums else {}
        new = objective.scores(found["val"])
        if old.get(metric) is None or (new.get(metric) is not None and beats(metric, new, old)):
            sums[client] = found
            rounds[client] = progress.round
    scored = score_round(objective, {name: sums[name] for name in progress.descriptions if name in sums})
    judged = [rounds[name] for name, scores in scored.clients().items() if scores["val"].get(metric) is not None]
    kept = {
        json.dumps([client, split, name]): array
        for client, splits in sums.items()
        for split, arrays in splits.items()
        for name, array in arrays.items()
    }
    return best_of(scored, max(judged, default=progress.round), metric, expected, rounds), scored.pooled(), kept
