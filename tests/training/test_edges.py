import numpy as np
import polars as pl
import pytest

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
