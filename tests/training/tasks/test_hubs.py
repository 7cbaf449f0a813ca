"""Timed edges around a hub, and the first scores of a link model."""

import logging

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss

import fedgraph
from benchmarks.hub import write_transfers
from tests.processes import lines_of


def train(folder, rows, *overrides, **settings):
    write_transfers(edges := folder / f"transfers-{rows}.csv", rows)
    data = (f"data.edges={edges}", "data.time=time", "data.label=fraud", "partition=random", "model.hidden=8")
    return fedgraph.simulate("tables", *data, *overrides, task="edge", quiet=True, **settings)


@pytest.mark.slow
def test_the_bytes_around_a_hub_grow_with_the_rows_and_not_with_their_square(tmp_path):
    def sent(rows, fanout):
        summary = train(tmp_path, rows, f"eval.fanout={fanout}", rounds=1, out=tmp_path / f"{rows}-{fanout}")
        return summary["bytes"]["exchange"]

    assert sent(8000, "auto") < 4.5 * sent(2000, "auto")
    assert sent(8000, -1) > 8 * sent(2000, -1)


@pytest.mark.slow
def test_one_owner_predicts_the_scores_that_three_reported_around_a_hub(tmp_path):
    summary = train(tmp_path, 3000, rounds=2, out=tmp_path / "run")
    fedgraph.predict(run=tmp_path / "run", out=tmp_path / "scores.csv", quiet=True)
    scores = pl.read_csv(tmp_path / "scores.csv").select(pl.col("^probability_.*$")).to_numpy()
    tested = slice(-summary["test"]["examples"], None)  # the latest transfers
    labels = pl.read_csv(tmp_path / "transfers-3000.csv")["fraud"].to_numpy()
    assert log_loss(labels[tested], scores[tested]) == pytest.approx(summary["test"]["loss"], abs=1e-5)
    assert not summary["estimate"]


@pytest.mark.slow
def test_scores_around_a_hub_do_not_depend_on_the_chunks(tmp_path):
    """Transfers share days, so the hub is a seed in some chunks and only a neighbour in others."""
    random = np.random.default_rng(0)
    ends = {"source": random.integers(1, 80, 600), "target": random.integers(80, 160, 600) * (random.random(600) < 0.5)}
    columns = {"day": random.integers(0, 8, 600), "amount": random.random(600), "fraud": random.integers(0, 2, 600)}
    pl.DataFrame(ends | columns).write_csv(tmp_path / "edges.csv")
    data = (f"data.edges={tmp_path}/edges.csv", "data.time=day", "data.label=fraud")
    settings = ("model.layers=2", "model.hidden=8", "trainer.steps=1", "trainer.batch_size=8")
    fedgraph.simulate("tables", *data, *settings, task="edge", clients=1, rounds=1, out=tmp_path / "run", quiet=True)
    scores = []
    for size in (256, 0.1):
        fedgraph.predict(run=tmp_path / "run", eval={"chunk_mb": size}, out=tmp_path / f"{size}.csv", quiet=True)
        scores.append(pl.read_csv(tmp_path / f"{size}.csv").select(pl.col("^probability_.*$")).to_numpy())
    np.testing.assert_allclose(*scores, atol=1e-5)


def test_a_long_round_shows_its_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fedgraph.workers.PROGRESS_SECONDS", 0)
    write_transfers(tmp_path / "edges.csv", 500)
    data = (f"data.edges={tmp_path}/edges.csv", "data.time=time", "data.label=fraud", "trainer.steps=3")
    logging.getLogger("fedgraph.workers").addHandler(caplog.handler)
    try:
        fedgraph.simulate("tables", *data, task="edge", clients=1, rounds=1, out=tmp_path / "run")
    finally:
        logging.getLogger("fedgraph.workers").removeHandler(caplog.handler)
    assert "Round 1: client-0 has taken 2 of 3 steps." in caplog.text and "client-0 has scored 0 of" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_links_on_a_ring_are_learned_from_the_start(tmp_path, seed):
    random = np.random.default_rng(seed)
    sources = random.integers(300, size=3000)
    targets = (sources + random.integers(1, 11, 3000)) % 300
    pl.DataFrame({"source": sources, "target": targets}).write_csv(tmp_path / "links.csv")
    settings = {"task": "link", "rounds": 12, "seed": seed, "out": tmp_path / "run", "quiet": True}
    summary = fedgraph.simulate("tables", f"data.edges={tmp_path}/links.csv", **settings)
    assert lines_of(tmp_path / "run")[0]["train"]["loss"] < 0.72 and summary["test"]["auc"] > 0.75
