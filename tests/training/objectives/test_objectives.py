"""Pooled metrics against scikit-learn, and losses against brute force."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics

from fedgraph.errors import InputError, RunError
from fedgraph.federation.server.selection import score_round
from fedgraph.graph.schema import NODE, Schema, Target
from fedgraph.training.objectives.base import is_better, why_invalid
from fedgraph.training.objectives.regression import moments
from fedgraph.training.tasks.node import NodeTask

NAN = float("nan")


def make(kind, names, label_sums, **settings):
    schema = Schema(nodes={}, edges=(), target=Target(node_type=NODE, kind=kind, names=tuple(names)), encoding={})
    task = NodeTask(**{"name": "node", "class_weight": None, "metric": None, **settings})
    return task.objective(schema, tuple(label_sums))


def floats(values):
    return torch.tensor(np.asarray(values), dtype=torch.float32)


def two_logits(odds):
    return floats(np.stack([np.zeros(len(odds)), odds], axis=1))


def parts(objective, outputs, labels):
    """Clients of very unequal size, one of them empty."""
    cuts = (np.array([0, 0, 0.02, 0.3, 1]) * len(labels)).astype(int)
    return [objective.sums(outputs[a:b], torch.as_tensor(labels)[a:b]) for a, b in pairwise(cuts)]


def pooled(objective, outputs, labels):
    sums = parts(objective, outputs, labels)
    assert not any(why_invalid(one, objective.empty_sums()) for one in sums)
    return json.loads(json.dumps(objective.pool(sums), allow_nan=False))


@pytest.mark.parametrize("separation", [1.5, 4])
@pytest.mark.parametrize("centre, spread", [(-6, 2), (-60, 5), (60, 5), (-14, 1e-3), (14, 1e-3), (0, 1e-6)])
def test_ap_is_within_a_percent_wherever_scores_crowd(centre, spread, separation):
    random = np.random.default_rng(0)
    labels = (random.random(50_000) < 0.002).astype(np.int64)
    outputs = two_logits(centre + spread * (random.normal(size=len(labels)) + separation * labels))
    scores = pooled(make("class", "ab", [998, 2]), outputs, labels)
    assert scores["ap"] == pytest.approx(metrics.average_precision_score(labels, outputs[:, 1]), rel=0.002)
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(labels, outputs[:, 1]), abs=0.001)


@pytest.mark.parametrize("ties", [False, True])
def test_several_classes_match_scikit_learn(ties):
    random = np.random.default_rng(1)
    labels = random.integers(4, size=400)
    logits = random.normal(size=(400, 4)) + np.eye(4)[labels]
    outputs = floats(logits[random.integers(9, size=400)] if ties else logits)
    scores = pooled(make("class", "abcd", [1, 1, 1, 1]), outputs, labels)
    probabilities, predicted = softmax(outputs.double().numpy(), axis=1), outputs.argmax(1)
    assert scores == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
            "auc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
            "ap": metrics.average_precision_score(np.eye(4)[labels], probabilities),
            "loss": metrics.log_loss(labels, probabilities),
            "examples": 400,
        }
    )


def test_many_classes_stay_small_and_close():
    random = np.random.default_rng(2)
    labels = random.integers(200, size=4000)
    outputs = floats(random.normal(size=(4000, 200)) + 2.5 * np.eye(200)[labels])
    objective = make("class", map(str, range(200)), [1] * 200)
    exact = metrics.average_precision_score(np.eye(200)[labels], outputs.double().softmax(1))
    assert pooled(objective, outputs, labels)["ap"] == pytest.approx(exact, rel=0.01)
    assert sum(array.nbytes for array in objective.sums(outputs, torch.tensor(labels)).values()) < 120_000


def test_saturated_probabilities_keep_their_order():
    outputs = floats([[900, 0, 0], [800, 0, 0], [0, 900, 0]])
    assert pooled(make("class", "abc", [1, 1, 1]), outputs, np.array([0, 1, 1]))["ap"] == 1


@pytest.mark.parametrize("budget, alerts", [(None, 5), (0.07, 35), (1, 1), (40, 40), (9000, 500)])
def test_alert_budget(budget, alerts):
    random = np.random.default_rng(3)
    labels = (random.random(500) < 0.1).astype(np.int64)
    odds = random.normal(size=500) + 2 * labels
    scores = pooled(make("class", "ab", [9, 1], alert_budget=budget), two_logits(odds), labels)
    hits = labels[np.argsort(-odds)[:alerts]].sum()
    assert (scores["precision_at_budget"], scores["recall_at_budget"]) == (hits / alerts, hits / labels.sum())


def test_a_tie_across_the_budget_counts_in_proportion():
    objective = make("class", "ab", [1, 1], alert_budget=2)
    assert pooled(objective, two_logits([1, 1, 1, 1]), np.array([1, 0, 0, 0]))["precision_at_budget"] == 0.25


@pytest.mark.parametrize("shift", [-3, 70])
def test_the_validation_threshold_serves_test_clients_and_predictions(shift):
    random, objective = np.random.default_rng(4), make("class", ["fraud", "ok"], [5, 95])
    fraud = {split: random.random(400) < 0.05 for split in ("val", "test")}
    odds = {split: shift + random.normal(size=400) + 2 * is_fraud for split, is_fraud in fraud.items()}
    outputs = {split: two_logits(-odds[split]) for split in odds}
    sums = {split: parts(objective, outputs[split], (~fraud[split]).astype(np.int64)) for split in odds}
    scored = score_round(objective, {str(i): {split: sums[split][i] for split in sums} for i in range(4)})

    precision, recall, _ = metrics.precision_recall_curve(fraud["val"], odds["val"])
    assert scored.val["f1"] == pytest.approx(np.max(2 * precision * recall / (precision + recall + 1e-30)))
    assert scored.test["threshold"] == scored.val["threshold"] == expit(scored.val["threshold_log_odds"])
    alerted = odds["test"] > scored.val["threshold_log_odds"]
    expected = metrics.precision_recall_fscore_support(fraud["test"], alerted, average="binary")[:3]
    assert [scored.test[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
    assert scored.clients()["0"] == {"val": {}, "test": {}}
    assert scored.clients()["3"]["test"]["f1"] == pytest.approx(metrics.f1_score(fraud["test"][120:], alerted[120:]))
    columns = objective.predictions(outputs["test"], scored.val)
    assert list(columns) == ["prediction", "probability_fraud", "probability_ok"]
    assert columns["prediction"] == np.where(alerted, "fraud", "ok").tolist()
    assert columns["probability_fraud"] == pytest.approx(expit(odds["test"]), rel=1e-5)


def test_common_classes_and_models_without_a_threshold_predict_the_likeliest():
    outputs = two_logits([-1, 1, 3])
    assert make("class", "ab", [6, 4]).predictions(outputs, {"threshold_log_odds": 2})["prediction"] == list("abb")
    assert make("class", "ab", [99, 1]).predictions(outputs, {"threshold_log_odds": 2})["prediction"] == list("aab")
    assert make("class", "ab", [99, 1]).predictions(outputs, {})["prediction"] == list("abb")


def test_undefined_scores_are_none():
    scores = pooled(make("class", "ab", [99, 1]), two_logits([-1, -2]), np.array([0, 0]))
    assert [scores[name] for name in ("ap", "auc", "precision", "recall", "f1", "recall_at_budget")] == [None] * 6
    assert scores["threshold"] == 0.5


def test_several_labels_match_scikit_learn_where_known():
    random = np.random.default_rng(5)
    labels = (random.random((300, 3)) < [0.5, 0.1, 0.3]).astype(np.float32)
    outputs = floats(random.normal(size=labels.shape) + 2 * labels - 1)
    labels[random.random(labels.shape) < 0.3] = NAN
    known, objective = ~np.isnan(labels), make("multilabel", "abc", [1, 1, 1, 2, 2, 2])
    scores, logits = pooled(objective, outputs, labels), outputs.double().numpy()
    columns = [(labels[known[:, i], i], logits[known[:, i], i]) for i in range(3)]
    assert scores["auc"] == pytest.approx(np.mean([metrics.roc_auc_score(*column) for column in columns]))
    assert scores["ap"] == pytest.approx(np.mean([metrics.average_precision_score(*column) for column in columns]))
    cut = scores["threshold_log_odds"]
    assert scores["macro_f1"] == pytest.approx(np.mean([metrics.f1_score(y, odds > cut) for y, odds in columns]))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(labels[known], logits[known] > cut))
    assert scores["loss"] == pytest.approx(metrics.log_loss(labels[known], expit(logits[known])))
    best = max(metrics.f1_score(labels[known], logits[known] > cut) for cut in (-0.5, 0, 0.5, 1))
    assert scores["f1"] == pytest.approx(metrics.f1_score(labels[known], expit(logits[known]) > scores["threshold"]))
    assert scores["f1"] >= best
    predicted = objective.predictions(floats([[3, 1, 3], [0, 0, 0]]), {"threshold_log_odds": 2})
    assert predicted["prediction"] == ["a|c", ""]


def test_several_labels_weigh_positives_and_mask_the_missing():
    objective = make("multilabel", "ab", [1, 5, 10, 10], class_weight="balanced")
    outputs, labels = floats([[0.5, -1], [2, 3]]).requires_grad_(), floats([[1, NAN], [0, 1]])
    loss = objective.loss(outputs, labels)
    loss.backward()
    assert loss.item() == pytest.approx(-9 * np.log(expit(0.5)) - np.log(expit(-2)) - np.log(expit(3)))
    assert objective.weight(labels) == 11
    assert (outputs.grad != 0).tolist() == [[True, False], [True, True]]


def test_regression_is_normalised_and_scored_in_the_users_units():
    random = np.random.default_rng(6)
    labels = (random.normal(size=(200, 2)) * [1e4, 0.01] + [3e6, -1]).astype(np.float32)
    labels[:50, 1] = NAN
    objective = make("regression", "ab", (moments(labels[:70]) + moments(labels[70:])).ravel())
    outputs = floats(random.normal(size=(200, 2))).requires_grad_()
    mean, scale = np.nanmean(labels, axis=0, dtype=float), np.nanstd(labels, axis=0, dtype=float)
    values = outputs.detach().numpy() * scale + mean
    columns = [(labels[:, 0], values[:, 0]), (labels[50:, 1], values[50:, 1])]
    scores = pooled(objective, outputs.detach(), labels)
    assert scores["rmse"] == pytest.approx(np.mean([metrics.root_mean_squared_error(*one) for one in columns]))
    assert scores["mae"] == pytest.approx(np.mean([metrics.mean_absolute_error(*one) for one in columns]))
    loss = objective.loss(outputs, floats(labels)) / objective.weight(floats(labels))
    loss.backward()
    expected = np.nanmean(((values - labels) / scale) ** 2)
    assert (loss.item(), scores["loss"]) == pytest.approx((expected, expected), rel=1e-5)
    assert outputs.grad.isfinite().all() and not outputs.grad[:50, 1].any()
    assert objective.predictions(outputs, {})["prediction_b"] == pytest.approx(values[:, 1])
    assert is_better("rmse", 1, 2) and not is_better("mae", 2, 1)


def test_a_constant_regression_label_keeps_its_units():
    objective = make("regression", "a", moments(np.full((7, 1), 0.1, np.float32)).ravel())
    assert objective.predictions(floats([[1]]), {})["prediction"] == pytest.approx([1.1])


@pytest.mark.parametrize(
    "counts, metric, positive",
    [
        ([998, 2], "ap", "1"),
        ([2, 998], "ap", "0"),
        ([901, 99], "ap", "1"),
        ([899, 101], "ap", "1"),
        ([45, 55], "ap", "1"),
        ([500, 495, 5], "ap", None),
        ([500, 495, 0], "accuracy", None),
        ([369, 1686, 703, 915, 882, 823, 1941, 331], "accuracy", None),
    ],
)
def test_defaults_follow_the_pooled_counts(counts, metric, positive):
    objective = make("class", map(str, range(len(counts))), counts)
    assert (objective.metrics[0], objective.positive) == (metric, positive)


def test_the_positive_class_can_be_named():
    objective = make("class", "ab", [9, 1], positive="a")
    assert pooled(objective, two_logits([-1, -2, 1]), np.array([0, 0, 1]))["positives"] == 2


@pytest.mark.parametrize(
    "kind, sums, settings, cause",
    [
        ("regression", [1] * 6, {"class_weight": "balanced"}, "task.class_weight needs classes"),
        ("regression", [1] * 6, {"alert_budget": 5}, "task.alert_budget needs classes"),
        ("multilabel", [1] * 4, {"class_weight": (1, 2, 3)}, "3 entries"),
        ("multilabel", [1] * 4, {"positive": "a"}, "one of two classes"),
        ("class", [1, 1], {"positive": "c"}, "Choose a or b"),
        ("class", [1, 1], {"alert_budget": 2.5}, "whole number"),
    ],
)
def test_settings_that_do_not_fit_are_refused(kind, sums, settings, cause):
    with pytest.raises(InputError, match=cause):
        make(kind, "ab", sums, **settings)


@pytest.mark.parametrize("kind, sums", [("class", [1]), ("class", [1, -1]), ("multilabel", [3, 1, 2, 2])])
def test_impossible_label_sums_are_refused(kind, sums):
    with pytest.raises(RunError, match="label sums"):
        make(kind, "ab", sums)


@pytest.mark.parametrize(
    "name, spoil, cause",
    [
        ("loss", lambda array: array * NAN, "NaN"),
        ("loss", lambda array: array * 1e308, "impossibly large"),
        ("outcomes", lambda array: -array, "negative"),
        ("outcomes", lambda array: array / 2, "shape"),
        ("outcomes", lambda array: array[:2], "shape"),
        ("histogram_sizes", lambda array: array << 50, "impossibly large"),
        ("histogram_sizes", lambda array: array + 1, "does not fit"),
        ("histogram_scores", lambda array: array[None], "does not fit"),
        ("histogram_scores", lambda array: array * np.inf, "infinity"),
    ],
)
def test_malformed_sums_are_named(name, spoil, cause):
    objective = make("class", "ab", [1, 1])
    sums = objective.sums(two_logits([-1, 1]), torch.tensor([0, 1]))
    assert cause in why_invalid(sums | {name: spoil(sums[name])}, objective.empty_sums())


@pytest.mark.parametrize("kind, sums", [("class", [1] * 2), ("multilabel", [1] * 4), ("regression", [1] * 6)])
def test_diverged_outputs_are_named_and_no_example_gives_no_score(kind, sums):
    objective = make(kind, "ab", sums)
    labels = torch.tensor([1]) if kind == "class" else floats([[1, 0]])
    assert "NaN" in why_invalid(objective.sums(floats([[NAN, np.inf]]), labels), objective.empty_sums())
    assert objective.pool([]) == {}


def test_a_budget_applies_to_each_label():
    outputs, labels = floats([[3, 1], [2, 2], [1, 3], [0, 0]]), floats([[1, 1], [1, 0], [0, 1], [0, 1]])
    scores = pooled(make("multilabel", "ab", [1, 1, 2, 2], alert_budget=0.5), outputs, labels)
    assert (scores["precision_at_budget"], scores["recall_at_budget"]) == pytest.approx((3 / 4, 2 / 3))


def test_counts_without_a_histogram_give_no_ranking_score():
    objective = make("class", "ab", [1, 1])
    scores = objective.pool([objective.empty_sums() | {"outcomes": np.ones((3, 2), np.int64)}])
    assert (scores["accuracy"], scores["ap"]) == (0.5, None)


@pytest.mark.parametrize("positives", [10, 99, 100, 101, 500])
def test_two_classes_are_predicted_by_the_threshold_at_any_share(positives):
    objective = make("class", ("no", "yes"), [1000 - positives, positives])
    labels = (torch.arange(1000) < positives).long()
    outputs = torch.stack([torch.zeros(1000), labels - 3.0], 1)  # ranked perfectly, and all under a half
    val = objective.pool([objective.sums(outputs, labels)])
    assert val["alerts"] == objective.predictions(outputs, val)["prediction"].count("yes") == positives
    del val["alerts"]  # as the first release stored them
    assert objective.predictions(outputs, val)["prediction"].count("yes") == (positives if positives < 100 else 0)
