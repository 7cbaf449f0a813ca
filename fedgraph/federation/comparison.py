"""The arms of a comparison, and what a client keeps of one: its own scores, which the server need not see."""

import json
import logging
import statistics
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from fedgraph.errors import InputError
from fedgraph.files import make_folder, write_json
from fedgraph.graph.schema import HELD_OUT
from fedgraph.settings import Natural, Settings, parse
from fedgraph.training.objectives.base import Scores, is_better
from fedgraph.training.references.scoring import CHANCE, TREES

log = logging.getLogger(__name__)

FORMAT = 1
OWN_SCORES = "compare.json"

LOCAL = "local"
NO_GRAPH = "no_graph"
NONE = "none"
FEDERATED = "federated"
CENTRALISED = "centralised"
REFERENCES = (CHANCE, TREES)
TITLES = {
    CHANCE: "Chance",
    TREES: "Trees at each client",
    LOCAL: "Each client alone",
    NO_GRAPH: "Federated, no graph",
    NONE: "Federated, no exchange",
    FEDERATED: "Federated",
    CENTRALISED: "Pooled",
}


class Arm(Settings):
    """A run's place in a comparison.

    Attributes:
        comparison: The comparison's id.
        name: Which of the compared set-ups the run has.
        seed: The run's seed.
        seeds: All the seeds of the comparison.
        rounds: For how many rounds a client trains alone, if it is to compute its baselines by itself.
    """

    comparison: Annotated[str, Field(max_length=64)]
    name: Literal["chance", "trees", "local", "no_graph", "none", "federated"]
    seed: Natural
    seeds: tuple[Natural, ...]
    rounds: Natural | None = None

    def plain(self) -> dict[str, Any]:
        """Return the fields that are set."""
        return {name: value for name, value in super().plain().items() if value is not None}

    def renamed(self, name: str) -> "Arm":
        """Return the place of the arm `name` with the same seed."""
        return parse(Arm, self.plain() | {"name": name})


def gain_of(metric: str, score: float, baseline: float) -> float:
    """Return the distance between two scores, which is positive if `score` is the better.

    Args:
        metric: Their metric, which says whether higher is better.
        score: The one to judge.
        baseline: The one to judge it against.
    """
    return abs(score - baseline) * (-1 if is_better(metric, baseline, score) else 1)


def within_spread(gain: float | None, *deviations: float | None) -> bool | None:
    """Return whether a mean gain is too small to tell from the luck of the seeds, or None if one seed cannot say.

    Args:
        gain: The mean gain over the seeds.
        *deviations: The standard deviations of the gain, and of the two scores that it is between.
    """
    known = [value for value in deviations if value is not None]
    return abs(gain) <= max(known) if known and gain is not None else None


def _earlier_runs(path: Path, arm: Arm) -> list[dict[str, Any]]:
    """The stored runs of the same comparison, but for an earlier try of this one."""
    try:
        stored = json.loads(path.read_bytes())
        runs = stored["runs"] if (stored["format"], stored["comparison"]) == (FORMAT, arm.comparison) else []
        return [run for run in runs if run["seed"] in arm.seeds and (run["arm"], run["seed"]) != (arm.name, arm.seed)]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def last_own_scores(state: Path) -> dict[str, Scores]:
    """Return the scores by split that `keep_own_scores` last stored in the state folder `state`."""
    try:
        run = json.loads((state / OWN_SCORES).read_bytes())["runs"][-1]
        return {split: run[split] for split in HELD_OUT}
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{state / OWN_SCORES} is missing or damaged. Start again with overwrite=true.") from None


def _spread(values: list[float]) -> dict[str, float | None]:
    return {"mean": statistics.fmean(values), "deviation": statistics.stdev(values) if values[1:] else None}


def keep_own_scores(state: Path, client: str, arm: Arm, metric: str, scores: dict[str, Scores]) -> None:
    """Add one run to the comparison in a client's state folder, and log the gain that it makes known.

    Args:
        state: The client's state folder.
        client: The client's name, for the log.
        arm: The run's place in the comparison.
        metric: The deciding metric.
        scores: The client's own scores, by split.
    """
    runs = [*_earlier_runs(state / OWN_SCORES, arm), {"arm": arm.name, "seed": arm.seed, **scores}]
    tested: dict[str, dict[int, float]] = {}
    for run in runs:
        if (score := run["test"].get(metric)) is not None:
            tested.setdefault(run["arm"], {})[run["seed"]] = score
    federated = tested.get(FEDERATED, {})
    gains = {
        name: [gain_of(metric, federated[seed], score) for seed, score in by_seed.items() if seed in federated]
        for name, by_seed in tested.items()
        if name != FEDERATED
    }
    test = {name: _spread(list(by_seed.values())) for name, by_seed in tested.items()}
    gain = {name: _spread(found) for name, found in gains.items() if found}
    make_folder(state)
    heading = {"format": FORMAT, "comparison": arm.comparison, "metric": metric}
    write_json(state / OWN_SCORES, heading | {"test": test, "gain": gain, "runs": runs})
    if arm.name not in test:
        log.info("%s has no test %s of its own to compare.", client, metric)
        return
    count = len(tested[arm.name])
    gained = f" Federated, it gains {gain[arm.name]['mean']:+.3f} over that." if arm.name in gain else ""
    if gained and within_spread(*gain[arm.name].values(), test[arm.name]["deviation"], test[FEDERATED]["deviation"]):
        gained += " This gain is within the spread."
    log.info(
        "%s, %s: its own test %s is %.3f over %d of %d seeds.%s",
        *(client, TITLES[arm.name].lower(), metric, test[arm.name]["mean"], count, len(arm.seeds), gained),
    )
