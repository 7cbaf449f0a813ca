"""scikit-learn's gradient-boosted trees at one client, tuned on its validation examples."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from fedgraph.graph.schema import HELD_OUT
from fedgraph.training.interfaces import TaskData
from fedgraph.training.objectives.base import Objective, Scores, is_better
from fedgraph.training.objectives.links import LinkExistence

_TREES = 200
_STAGE = 10  # the number of trees is chosen in steps of this many
_MOST_COLUMNS = 512
_NEVER = -30.0  # the logit of a class that no training example has


class _Recipe(NamedTuple):
    """One setting of the trees. `balanced` weighs each class by its rarity."""

    leaves: int
    leaf_size: int
    balanced: bool


_RECIPES = (_Recipe(8, 5, False), _Recipe(31, 20, False), _Recipe(16, 10, True))


def _stages(recipe: _Recipe, train: np.ndarray, labels: np.ndarray, rows: np.ndarray, classes: int, seed: int) -> Any:
    """Fit trees to one column of labels, and yield their outputs for `rows` after each stage.

    An output is [rows, classes] logits, or [rows, 1] numbers if `classes` is 0.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    present, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    outputs = np.full((len(rows), classes), _NEVER) if classes else np.zeros((len(rows), 1))
    if len(present) < 2:
        outputs[:, present.astype(int) if classes else 0] = 0 if classes else present.sum()
        yield from [outputs] * (_TREES // _STAGE)
        return
    trees = (HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor)(
        max_iter=_TREES,
        max_leaf_nodes=recipe.leaves,
        min_samples_leaf=min(recipe.leaf_size, max(1, len(labels) // 10)),
        l2_regularization=1.0,
        early_stopping=False,
        random_state=seed % 2**32,
    )
    weights = counts.mean() / counts if classes and recipe.balanced else np.ones(len(counts))
    trees.fit(train, labels, sample_weight=weights[codes] if classes and recipe.balanced else None)
    staged = trees.staged_decision_function(rows) if classes else trees.staged_predict(rows)
    for found in islice(staged, _STAGE - 1, None, _STAGE):
        found = found.reshape(len(rows), -1)
        if not classes:
            yield found
            continue
        # Taking the weights out again keeps the scores of all clients' trees on one scale.
        logits = np.pad(found, ((0, 0), (len(present) - found.shape[1], 0))) - np.log(weights)
        outputs = outputs.copy()
        outputs[:, present.astype(int)] = logits
        yield outputs


def _standardised(objective: Objective, labels: np.ndarray) -> np.ndarray:
    """Regression labels in the units of a network's outputs."""
    probes = torch.tensor([[0.0], [1.0]]).expand(2, labels.shape[1])
    at_zero, at_one = np.column_stack(list(objective.predictions(probes, {}).values()))
    return (labels - at_zero) / (at_one - at_zero)


def _outputs(
    data: TaskData, objective: Objective, recipe: _Recipe, train: np.ndarray, rows: np.ndarray
) -> Iterator[np.ndarray]:
    """The trees' outputs for `rows` after each stage, in the form of a network's."""
    labels = data.labels[data.examples["train"]]
    if isinstance(objective, LinkExistence):
        labels = (np.arange(len(train)) % (len(train) // len(labels)) == 0).astype(float)[:, None]
    elif data.target.kind == "class":
        yield from _stages(recipe, train, labels, rows, len(data.target.names), data.seed)
        return
    classes = 0 if data.target.kind == "regression" else 2
    columns = (labels if classes else _standardised(objective, labels)).T
    fits = [_stages(recipe, train[~np.isnan(y)], y[~np.isnan(y)], rows, classes, data.seed) for y in columns]
    for stage in zip(*fits, strict=True):
        yield np.column_stack([part[:, 1] - part[:, 0] if classes else part for part in stage])


def _useful_columns(train: np.ndarray) -> np.ndarray:
    """The columns that vary in `train`. Of very many, such as words, those that most often differ from their least."""
    known = ~np.isnan(train)
    above = np.count_nonzero(train > np.fmin.reduce(train, axis=0), axis=0)
    variety = np.where(above > 0, above, np.minimum(known.sum(axis=0), (~known).sum(axis=0)))
    chosen = np.argsort(-variety, kind="stable")[: max(1, min(_MOST_COLUMNS, np.count_nonzero(variety)))]
    return np.sort(chosen)


def best_trees(
    data: TaskData, objective: Objective, inputs: dict[str, np.ndarray], judge: Callable[[np.ndarray], Scores]
) -> dict[str, np.ndarray]:
    """Fit trees in each setting, and return the outputs of the setting and the number of trees that validate best.

    Args:
        data: The client's examples.
        objective: The run's.
        inputs: `example_inputs` for training, and for the held-out splits in which the client has examples.
        judge: Gives the scores of outputs for the validation examples.

    Returns:
        The outputs for each of those held-out splits. Where validation gives no score, all trees of the first setting
        count.
    """
    import sklearn.ensemble  # noqa: F401  # loads the OpenMP library that is limited below
    from threadpoolctl import threadpool_limits

    metric = data.run.task.deciding_metric(objective)
    splits = [split for split in HELD_OUT if split in inputs]
    columns = _useful_columns(inputs["train"])
    train = inputs["train"][:, columns]
    rows = np.concatenate([inputs[split][:, columns] for split in splits])
    ends = np.cumsum([len(inputs[split]) for split in splits])[:-1]
    best: dict[str, np.ndarray] = {}
    record: tuple[float, float] | None = None
    with threadpool_limits(1, "openmp"):  # clients may share a process, and its cores
        for recipe in _RECIPES:
            for outputs in _outputs(data, objective, recipe, train, rows):
                parts = zip(splits, np.split(outputs, ends), strict=True)
                found = {split: part.reshape(len(data.examples[split]), -1) for split, part in parts}
                scores = judge(found["val"]) if "val" in found else {}
                score = scores.get(metric)
                loss = scores.get("loss") or 0
                if score is None:
                    best = found
                elif record is None or is_better(metric, score, record[0]) or (score == record[0] and loss < record[1]):
                    best = found
                    record = score, loss
            if record is None:
                break
    return best
