"""A simulation for each kind of label, on a graph whose labels follow from the nodes' features."""

from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

import fedgraph
from tests.processes import lines_of

X = torch.randn(900, 4, generator=torch.Generator().manual_seed(0))
RING = torch.stack([torch.arange(900), torch.arange(900).roll(1)])


def simulate(labels, out, *overrides):
    settings = ("rounds=4", "partition=random", "model.dropout=0", "optimizer.lr=0.02", "trainer.batch_size=64")
    data = Data(x=X, edge_index=RING, y=labels)
    summary = fedgraph.simulate(data, *settings, *overrides, out=out, quiet=True)
    assert (Path(out) / "report.html").is_file() and not summary["faults"]
    return summary


def test_a_rare_class(tmp_path):
    summary = simulate((X[:, 0] > 1.6).long(), tmp_path, "trainer.balance=true", "task.alert_budget=3")
    assert summary["labels"] == {"kind": "class", "names": ["0", "1"], "positive": "1", "alert_budget": 3}
    assert summary["metric"] == "ap"
    assert summary["val"]["ap"] == max(line["val"]["ap"] for line in lines_of(tmp_path))
    assert summary["test"]["ap"] > 0.7
    assert {one["test"]["threshold"] for one in summary["clients"].values()} == {summary["val"]["threshold"]}


def test_several_labels_with_missing_entries(tmp_path):
    labels = (X[:, :3] > 0.5).float()
    labels[::3, 0] = labels[::7] = torch.nan
    summary = simulate(labels, tmp_path, "task.class_weight=balanced")
    assert summary["metric"] == "ap" and summary["test"]["auc"] > 0.95


def test_regression_far_from_unit_scale(tmp_path):
    summary = simulate(2e5 + 1e4 * X[:, 0], tmp_path)
    assert summary["metric"] == "rmse"
    assert summary["val"]["rmse"] == min(line["val"]["rmse"] for line in lines_of(tmp_path))
    assert 10 < summary["test"]["mae"] < summary["test"]["rmse"] < 3e3


@pytest.mark.parametrize("setting", ["trainer.balance=true", "task.metric=auc"])
def test_regression_refuses_settings_for_classes(tmp_path, setting):
    with pytest.raises(fedgraph.InputError, match=setting.partition("=")[0]):
        simulate(X[:, 0], tmp_path, setting)
