"""From the clients' sums to the scores of a round."""

from dataclasses import dataclass
from typing import Any

from fedgraph.federation.checkpoint import Best
from fedgraph.training.objectives import Objective, Scores, Sums, is_better
from fedgraph.training.workbench import HELD_OUT


@dataclass(frozen=True)
class Scored:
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


def score_round(objective: Objective, sums_by_client: dict[str, dict[str, Sums]]) -> Scored:
    val = objective.pool(sums["val"] for sums in sums_by_client.values())
    test = objective.pool((sums["test"] for sums in sums_by_client.values()), val)
    return Scored(val, test, objective, sums_by_client)


def leads(scored: Scored, best: Best | None, metric: str) -> bool:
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
