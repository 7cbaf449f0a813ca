"""Scoring the references on one client's held-out examples, in the sums that a model's evaluation gives."""

import numpy as np
import torch

from fedgraph.data.tables.schema.model import ENCODING_KEY
from fedgraph.graph.schema import HELD_OUT, Schema, Target
from fedgraph.training.interfaces import TaskData
from fedgraph.training.objectives.base import Objective, Scores, Sums
from fedgraph.training.objectives.chance import chance_scores
from fedgraph.training.objectives.label_sums import label_rows
from fedgraph.training.objectives.links import LinkExistence
from fedgraph.training.references.inputs import example_inputs
from fedgraph.training.references.trees import best_trees
from fedgraph.training.tasks.pairs import PairData

CHANCE = "chance"
TREES = "trees"


def references_for(schema: Schema) -> tuple[str, ...]:
    """The names of the references for data with this `schema`. Only tables have trees."""
    return (CHANCE, TREES) if ENCODING_KEY in schema.encoding else (CHANCE,)


def _prior(target: Target, label_sums: tuple[float, ...]) -> np.ndarray:
    """The output that knows only how frequent each label is in training, or the labels' mean."""
    rows = label_rows(target, label_sums)
    if target.kind == "regression":
        return np.zeros(len(target.names))
    return np.log(rows[0] + 0.5) - (0 if target.kind == "class" else np.log(rows[1] - rows[0] + 0.5))


def _guesses(data: TaskData, objective: Objective, split: str) -> np.ndarray:
    """The same output for every example in `split`. A link ties with all its negatives."""
    examples = data.examples[split]
    if not isinstance(objective, LinkExistence):
        return np.tile(_prior(data.target, data.context.label_sums), (len(examples), 1))
    assert isinstance(data, PairData)
    first = data.candidates(examples[:1], None)
    return np.zeros((len(examples), max(first.sources.keys.shape[1], first.targets.keys.shape[1])))


def reference_sums(name: str, data: TaskData, objective: Objective) -> dict[str, Sums]:
    """Return the metric sums of a reference, for each split of `HELD_OUT`.

    Args:
        name: `CHANCE` or `TREES`. A client without training examples has no trees, and guesses.
        data: The client's examples, in a run whose clients call no peer.
        objective: The run's.
    """
    splits = [split for split in HELD_OUT if len(data.examples[split])]

    def sums(split: str, outputs: np.ndarray) -> Sums:
        labels = torch.from_numpy(data.labels[data.examples[split]])
        return objective.sums(torch.from_numpy(outputs.astype(np.float32)), labels)

    if name == TREES and splits and len(data.examples["train"]):
        inputs = example_inputs(data, ["train", *splits])
        outputs = best_trees(data, objective, inputs, lambda found: objective.scores(sums("val", found)))
    else:
        outputs = {split: _guesses(data, objective, split) for split in splits}
    return {split: sums(split, outputs[split]) if split in splits else objective.empty_sums() for split in HELD_OUT}


def own_scores(objective: Objective, sums: dict[str, Sums]) -> dict[str, Scores]:
    """Return the scores by split of a party that stands alone, whose own validation examples choose the threshold.

    Args:
        objective: The run's.
        sums: Its metric sums, by split.
    """
    val = objective.scores(sums["val"])
    return {"val": val, "test": objective.scores(sums["test"], val)}


def reference_scores(name: str, objective: Objective, kind: str, sums: dict[str, Sums]) -> dict[str, Scores]:
    """Return the scores of a reference by split. Those of `CHANCE` are the levels that a run's report shows.

    A metric without such a level, as `rmse` and `mrr`, is that of the guesses.

    Args:
        name: `CHANCE` or `TREES`.
        objective: The run's.
        kind: The kind of label, as in `Target`.
        sums: What `reference_sums` gave.
    """
    scores = own_scores(objective, sums)
    if name != CHANCE:
        return scores
    return {split: found and found | chance_scores(sums[split], kind) for split, found in scores.items()}
