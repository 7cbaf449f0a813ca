"""From the clients' sums to the scores of a round."""

import json
from dataclasses import dataclass
from typing import Any

from fedgraph.federation.server.checkpoint import Best, Progress
from fedgraph.training.interfaces import HELD_OUT
from fedgraph.training.objectives.base import Objective, Scores, Sums, is_better
from fedgraph.training.weights import Arrays


@dataclass(frozen=True)
class RoundScores:
    """Pooled scores. The threshold that `val` chose is the one in `test` and at every client."""

    val: Scores
    test: Scores
    _objective: Objective
    _sums: dict[str, dict[str, Sums]]

    @property
    def answered(self) -> set[str]:
        return set(self._sums)

    def clients(self) -> dict[str, dict[str, Scores]]:
        return {
            name: {split: self._objective.scores(sums[split], self.val) for split in HELD_OUT}
            for name, sums in self._sums.items()
        }


def score_round(objective: Objective, sums_by_client: dict[str, dict[str, Sums]]) -> RoundScores:
    val = objective.pool(sums["val"] for sums in sums_by_client.values())
    test = objective.pool((sums["test"] for sums in sums_by_client.values()), val)
    return RoundScores(val, test, objective, sums_by_client)


def best_of(
    scored: RoundScores, number: int, metric: str, expected: list[str], rounds: dict[str, int] | None = None
) -> Best:
    return Best(
        round=number,
        score=scored.val.get(metric),
        val=scored.val,
        test=scored.test,
        clients=scored.clients(),
        without=tuple(name for name in expected if name not in scored.answered),
        rounds=rounds,
    )


def own_bests(
    objective: Objective, progress: Progress, kept: Arrays, new: dict[str, dict[str, Sums]], expected: list[str]
) -> tuple[Best, Arrays]:
    """Pools each client's own best round. `kept` holds the sums of those so far, and is returned with this round's."""
    sums: dict[str, dict[str, Sums]] = {}
    for key, array in kept.items():
        client, split, name = json.loads(key)
        sums.setdefault(client, {}).setdefault(split, {})[name] = array
    rounds, metric = dict(progress.best.rounds or {}) if progress.best else {}, progress.metric
    for client, found in new.items():
        old = objective.scores(sums[client]["val"]).get(metric) if client in sums else None
        score = objective.scores(found["val"]).get(metric)
        if old is None or (score is not None and is_better(metric, score, old)):
            sums[client], rounds[client] = found, progress.round
    scored = score_round(objective, {name: sums[name] for name in progress.descriptions if name in sums})
    judged = [rounds[name] for name, scores in scored.clients().items() if scores["val"].get(metric) is not None]
    return best_of(scored, max(judged, default=progress.round), metric, expected, rounds), {
        json.dumps([client, split, name]): array
        for client, splits in sums.items()
        for split, arrays in splits.items()
        for name, array in arrays.items()
    }


def leads(scored: RoundScores, best: Best | None, metric: str) -> bool:
    """Whether a round beats the best so far. If other clients answered, only those in both are compared."""
    score = scored.val.get(metric)
    if best is None or best.score is None:
        return True
    if score is None:
        return False
    if best.clients.keys() == scored.answered:
        return is_better(metric, score, best.score)
    pairs: list[tuple[Any, Any]] = [
        (scores["val"], best.clients[name]["val"]) for name, scores in scored.clients().items() if name in best.clients
    ]
    pairs = [(new, old) for new, old in pairs if new.get(metric) is not None and old.get(metric) is not None]
    if not pairs:
        return is_better(metric, score, best.score)
    new_total, old_total = (sum(pair[i][metric] * pair[i]["examples"] for pair in pairs) for i in (0, 1))
    return is_better(metric, new_total, old_total)
