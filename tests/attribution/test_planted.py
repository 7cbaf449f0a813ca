"""Explanations of a model that has learned planted causes. `predict` on edited tables is the oracle."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedgraph.cli import main
from tests.attribution.support import TABLES, log_odds, plant, read, totals

pytestmark = pytest.mark.slow

EDITED = ("data.nodes=n.csv", "data.edges=e.csv", "on_drift=warn")


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        accounts, transfers, causes = plant(1000)
        tables = [one.replace("=accounts", f"={folder}/accounts").replace("=tra", f"={folder}/tra") for one in TABLES]
        training = ("clients=1", "threads=1", "rounds=40", "eval.every=20", "model.layers=1", "out=run")
        assert main.run(["simulate", *tables, "data.exclude=[bank]", *training]) == 0
        assert main.run(["predict", "run=run"]) == 0
        flagged = set(read("predictions.csv").filter(prediction=1)["id"])
        alerts = [name for name in causes if name in flagged][::6]  # of each cause in turn
        assert main.run(["explain", "run=run", f"ids=[{','.join(alerts)}]", "threads=1"]) == 0
    return folder, accounts, transfers, causes


def test_the_first_reason_of_a_true_alert_is_planted(planted):
    folder, _, _, causes = planted
    reasons = read(folder / "explanations.csv")
    assert reasons.columns == ["id", "kind", "name", "contribution"]
    assert not reasons.select("id", "kind", "name").is_duplicated().any()
    firsts = reasons.group_by("id").first().filter(pl.col("id").is_in(list(causes)))
    hits = [(kind, name) in causes[alert] for alert, kind, name, _ in firsts.iter_rows()]
    edges = reasons.filter(kind="edge").group_by("id").first()
    by_edge = [
        ("edge", name) in causes[alert] for alert, _, name, _ in edges.iter_rows() if len(causes.get(alert, ())) > 1
    ]
    print(f"first reason planted: {sum(hits)} of {len(hits)}; first edge planted: {sum(by_edge)} of {len(by_edge)}")
    assert len(hits) >= 15 and np.mean(hits) >= 0.9
    assert len(by_edge) >= 5 and np.mean(by_edge) >= 0.75


def test_without_ids_the_highest_alerts_are_explained(planted, command):
    command("explain", f"run={planted[0]}/run", "alerts=3")
    scores = log_odds(planted[0] / "predictions.csv")
    assert list(totals(read("explanations.csv"))) == sorted(scores, key=scores.get, reverse=True)[:3]


def without(accounts, transfers, reasons):
    """Write the tables without the reasons' edges, and with a usual value in the alerts' own columns."""
    usual = {"risk": 0, "balance": 500, "country": "DE", "segment": "retail", "listed": False, "amount": 55, "fee": 1}
    for (name,), rows in reasons.filter(kind="column").group_by("name"):
        of_nodes = name in accounts.columns
        chosen = pl.col("id" if of_nodes else "target").is_in(rows["id"].to_list())
        column = pl.when(chosen).then(pl.lit(usual[name])).otherwise(name).alias(name)
        accounts, transfers = (
            (accounts.with_columns(column), transfers) if of_nodes else (accounts, transfers.with_columns(column))
        )
    accounts.write_csv("n.csv")
    transfers.filter(~pl.col("ref").is_in(reasons.filter(kind="edge")["name"].to_list())).write_csv("e.csv")


def test_removing_the_top_reasons_lowers_the_score_more_than_removing_random_ones(planted, command):
    folder, accounts, transfers, _ = planted
    reasons = read(folder / "explanations.csv")
    ends = transfers.select("source", "target", name="ref")
    near = (pl.col("kind") == "column") | (pl.col("source") == pl.col("id")) | (pl.col("target") == pl.col("id"))
    shuffled = (
        reasons.join(ends, on="name", how="left", maintain_order="left")
        .filter(near)
        .sample(fraction=1, shuffle=True, seed=0)
    )
    before = log_odds(folder / "predictions.csv")
    drops = []
    for ranking in (reasons, shuffled):
        without(accounts, transfers, ranking.group_by("id").head(2))
        command("predict", f"run={folder}/run", *EDITED)
        after = log_odds()
        drops.append(np.mean([before[alert] - after[alert] for alert in totals(reasons)]))
    print(f"mean drop in log-odds: top {drops[0]:.2f}, random {drops[1]:.2f}")
    assert drops[0] > 2 * drops[1] and drops[0] > 2


def test_contributions_add_up_to_the_lead_over_a_neutral_account_without_edges(planted, command):
    """With numbers alone, a neutral account is one whose cells are the means."""
    _, accounts, transfers, _ = planted
    accounts = accounts.select("id", "risk", "balance", "fraud").with_columns(pl.col("risk").clip(-2, 2))
    accounts.write_csv("accounts.csv")
    transfers.write_csv("transfers.csv")
    command("simulate", *TABLES, "model=gat", "partition=random", "clients=2", "rounds=5", "out=run")
    neutral = accounts.select(id=pl.lit("<b>new"), risk=pl.mean("risk"), balance=pl.mean("balance"), fraud=0)
    pl.concat([accounts, neutral], how="vertical_relaxed").write_csv("n.csv")
    command("predict", "run=run", "data.nodes=n.csv", "on_drift=warn")
    command("explain", "run=run", "data.nodes=n.csv", "on_drift=warn", "ids=[A9,A7,'<b>new']", "out=why.csv")
    scores = log_odds()
    flagged = dict(read("predictions.csv").select("id", "prediction").iter_rows())
    found = totals(read("why.csv"))
    assert list(found)[:2] == ["A9", "A7"]
    for name in ("A9", "A7"):
        lead = scores[name] - scores["<b>new"]
        assert found[name] == pytest.approx(lead if flagged[name] else -lead, abs=0.011, rel=0.011)
    page = Path("why.html").read_text()
    assert "&lt;b&gt;new" in page and "<b>new" not in page and "<svg" in page
    assert "<script" not in page and "http:" not in page and "https:" not in page


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("ids=[A1,nobody]", "Nothing with the id 'nobody' was scored"),
        ("ids=[A1] alerts=3", "leave out alerts"),
        ("alerts=0", "alerts=0"),
        ("out=why.txt", "must end in .csv"),
        ("pairs=pairs.csv", "task=link"),
    ],
)
def test_mistakes_are_refused(planted, command, tmp_path, settings, reason):
    assert reason in command("explain", f"run={planted[0]}/run", *settings.split(), status=2)
    assert not list(tmp_path.iterdir())
