"""From the clients' sums to the scores of a round."""

from dataclasses import dataclass

from fedgraph.training.learner import HELD_OUT
from fedgraph.training.objectives import Objective, Scores, Sums, is_better


@dataclass(frozen=True)
class Scored:
    """Pooled scores. The threshold that `val` chose is the one in `test` and at every client."""

    val: Scores
    test: Scores
    _objective: Objective
    _sums: dict[str, dict[str, Sums]]

    def clients(self) -> dict[str, dict[str, Scores]]:
        return {
            name: {split: self._objective.scores(sums[split], self.val) for split in HELD_OUT}
            for name, sums in self._sums.items()
        }


def score_round(objective: Objective, sums_by_client: dict[str, dict[str, Sums]]) -> Scored:
    val = objective.pool(sums["val"] for sums in sums_by_client.values())
    test = objective.pool((sums["test"] for sums in sums_by_client.values()), val)
    return Scored(val, test, objective, sums_by_client)


def improves(objective: Objective, metric: str, score: float, best: float) -> bool:
    return is_better(metric, score, best)
