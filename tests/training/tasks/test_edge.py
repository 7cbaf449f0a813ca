import numpy as np
import polars as pl
import pytest
import torch
from torch_geometric.data import Data

import fedgraph


@pytest.fixture
def transfers(tmp_path):
    """A transfer is odd if its sender takes in more than it pays out. Its own amount says next to nothing."""
    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(300, size=(2, 3000))
    amounts = rng.gamma(2, 50, 3000).round(2)
    odd = np.bincount(receivers, amounts, 300) > np.bincount(senders, amounts, 300)
    columns = {"from": senders, "to": receivers, "amount": amounts, "odd": np.where(odd[senders], "yes", "no")}
    pl.DataFrame({"tx": [f"t{i}" for i in range(3000)], **columns}).write_csv(tmp_path / "transfers.csv")
    named = ("data.label=odd", "data.edge_id=tx", "data.directed=true", "task=edge", "partition=random")
    return (f"data.edges={tmp_path / 'transfers.csv'}", *named)


@pytest.mark.slow
def test_the_amounts_and_directions_of_cut_edges_are_learned(tmp_path, transfers):
    settings = (*transfers, "clients=4", "rounds=20", "eval.every=10", "trainer=full_batch", "trainer.epochs=2")
    summary = fedgraph.simulate("tables", *settings, out=tmp_path / "run", quiet=True)
    assert summary["graph"]["cut_edges"] > 0.7 * summary["graph"]["edges"]
    assert summary["test"]["auc"] > 0.93
    assert (
        fedgraph.simulate("tables", *settings, "exchange=none", out=tmp_path / "none", quiet=True)["test"]["auc"] < 0.8
    )

    fedgraph.predict(run=tmp_path / "run", out=tmp_path / "p.csv", quiet=True)
    both = pl.read_csv(tmp_path / "transfers.csv").join(pl.read_csv(tmp_path / "p.csv"), left_on="tx", right_on="id")
    assert len(both) == 3000 and (both["from"] == both["source"]).all()
    assert (both["odd"] == both["prediction"]).mean() > 0.85


def test_each_edge_of_the_window_is_predicted_once_and_in_order(tmp_path):
    torch.manual_seed(0)
    data = Data(
        edge_index=torch.randint(20, (2, 90)), edge_label=torch.arange(90) % 2, time=torch.arange(90), num_nodes=20
    )
    settings = ("task=edge", "partition=random", "exchange=none", "task.window=[10,null]", "rounds=1")
    fedgraph.simulate(data, *settings, out=tmp_path / "run", quiet=True)
    for window, first in ((None, 10), ([None, None], 0)):
        fedgraph.predict(data, run=tmp_path / "run", window=window, out=tmp_path / "p.csv", quiet=True)
        assert pl.read_csv(tmp_path / "p.csv")["id"].to_list() == list(range(first, 90))


def test_the_loaded_model_scores_edges_between_nodes_without_features(tmp_path):
    torch.manual_seed(0)
    index, amounts = torch.randint(20, (2, 90)), torch.randn(90, 2)
    data = Data(edge_index=index, edge_attr=amounts, edge_label=torch.arange(90) % 2, num_nodes=20)
    fedgraph.simulate(data, "task=edge", "partition=random", "rounds=1", out=tmp_path / "run", quiet=True)
    fedgraph.predict(data, run=tmp_path / "run", out=tmp_path / "p.csv", quiet=True)
    outputs = fedgraph.load_model(tmp_path / "run")(torch.empty(20, 0), index, index, amounts, edge_attr=amounts)
    assert pl.read_csv(tmp_path / "p.csv")["probability_1"].to_list() == pytest.approx(
        outputs.softmax(1)[:, 1].tolist(), abs=1e-5
    )
