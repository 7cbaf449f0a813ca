"""Tables in, predictions out: in one set, and imported by each owner apart."""

import csv
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file

from tests.processes import eventually, summary_of

OWNERS = ["=1+1", "<script>", "north bank"]
FEDSGD = ("strategy=fedsgd", "trainer=full_batch", "model=gcn", "model.hidden=8", "optimizer=sgd", "rounds=4")


def tables(seed, count=90):
    """Ids repeat across owners. Each cut edge is listed by one of its owners, or by both."""
    rng = np.random.default_rng(seed)
    ids, owners = np.array([f"{i // 3:03}" for i in range(count)]), np.array(OWNERS)[np.arange(count) % 3]
    nodes = {
        "id": ids,
        "owner": owners,
        "size": rng.normal(50 + 9 * (np.arange(count) % 3), 9).round(2),
        "kind": np.where(np.arange(count) % 3 == 1, rng.choice(["y", "z"], count), rng.choice(["x", "y"], count)),
        "label": rng.choice(["=1+1", "<script>", "plain"], count),
    }
    a, b = rng.integers(count, size=(2, count))
    edges = {"source": ids[a], "source_owner": owners[a], "target": ids[b], "target_owner": owners[b]}
    return pl.DataFrame(nodes), pl.DataFrame(edges | {"ref": np.arange(count), "listed": rng.integers(3, size=count)})


def write(folder, nodes, edges, owner=None):
    if owner is not None:
        as_source, as_target = pl.col("source_owner") == owner, pl.col("target_owner") == owner
        lists = (as_source & as_target) | (as_source & (pl.col("listed") != 0)) | (as_target & (pl.col("listed") != 1))
        nodes, edges = nodes.filter(pl.col("owner") == owner), edges.filter(lists)
    folder.mkdir(parents=True)
    nodes.write_csv(folder / "n.csv")
    edges.drop("listed").write_csv(folder / "e.csv")
    return f"data.nodes={folder / 'n.csv'}", f"data.edges={folder / 'e.csv'}"


def read(*paths):
    rows = []
    for path in paths:
        with Path(path).open(newline="") as file:
            rows += list(csv.DictReader(file))
    return rows


def probabilities(rows):
    return np.array([[float(value) for key, value in row.items() if key.startswith("probability")] for row in rows])


@pytest.fixture
def imported(command, tmp_path):
    """Each owner drafts, the drafts are merged, and each imports. `joined` is a run on the joined tables."""
    nodes, edges = tables(0)
    files = [write(tmp_path / f"tables-{i}", nodes, edges, owner) for i, owner in enumerate(OWNERS)]
    for i, own in enumerate(files):
        command("schema", *own, "data.edge_id=ref", f"out=draft-{i}.yaml")
    command("schema", "merge=[draft-0.yaml,draft-1.yaml,draft-2.yaml]")
    for i, own in enumerate(files):
        command("import", f"name='{OWNERS[i]}'", *own, "schema=schema.yaml", f"out=parts/{i}")
    whole = ("data=tables", *write(tmp_path / "whole", nodes, edges), "data.edge_id=ref")
    command("simulate", *whole, "partition=column", "partition.column=owner", *FEDSGD, "out=joined")


def assert_as_joined(run):
    found, expected = summary_of(run), summary_of("joined")
    assert found["graph"] == expected["graph"] and found["test"]["loss"] == pytest.approx(
        expected["test"]["loss"], 1e-5
    )
    for name, array in load_file("joined/last.safetensors").items():
        np.testing.assert_allclose(load_file(f"{run}/last.safetensors")[name], array, atol=1e-6)


@pytest.mark.slow
def test_owners_who_import_apart_train_as_on_the_joined_tables(imported, command):
    command("simulate", "data=partitions", "data.root=parts", *FEDSGD, "out=apart")
    assert_as_joined("apart")
    counts = summary_of("apart")["clients"]["north bank"]["joined"]["<script>"]
    assert counts["learned"] > 0 and 0 < counts["shared"] < counts["listed"]

    for run in ("joined", "apart"):
        command("predict", f"run={run}", f"out={run}.csv", "embeddings=true")
    joined, apart = (
        sorted(read(f"{run}.csv"), key=lambda row: (row["id"], row["owner"])) for run in ("joined", "apart")
    )
    np.testing.assert_allclose(probabilities(apart), probabilities(joined), atol=1e-5)
    assert list(joined[0])[:3] == ["id", "prediction", "probability_<script>"] and "embedding_7" in joined[0]
    assert joined[0]["id"] == "000" and {row["owner"] for row in joined} == {"'=1+1", "<script>", "north bank"}
    assert not any(text.startswith("=") for row in joined for text in (*row, *row.values()))


@pytest.mark.slow
def test_new_tables_are_scored_with_the_frozen_scaling(imported, command, tmp_path):
    nodes, edges = tables(0)
    newcomer = pl.DataFrame({"id": ["new"], "owner": ["north bank"], "size": [1e6], "kind": ["unseen"]})
    command("predict", "run=joined", "out=before.csv")
    printed = command(
        "predict", "run=joined", *write(tmp_path / "new", pl.concat([nodes.drop("label"), newcomer]), edges)
    )
    after = read("predictions.csv")
    assert "unseen" in printed and after[-1]["id"] == "new"
    np.testing.assert_allclose(probabilities(after[:-1]), probabilities(read("before.csv")), atol=1e-6)


@pytest.mark.slow
def test_a_deployment_and_its_daily_job(imported, command, processes, tmp_path):
    def client(i, folder):
        return processes.client(f"{folder}/{i}", "insecure=true", "allow=features", f"out=state-{i}")

    server = processes.server("insecure=true", "clients=3", *FEDSGD, "out=deployed")
    for process in [*(client(i, "parts") for i in range(3)), server]:
        process.exits(0)
    assert_as_joined("deployed")

    nodes, edges = tables(1, 120)
    nodes, edges = nodes.drop("label"), edges.with_columns(listed=2)
    for i, owner in enumerate(OWNERS[:2]):
        own = write(tmp_path / f"fresh-{i}", nodes, edges, owner)
        command("import", f"name='{owner}'", *own, f"run=state-{i}", f"out=today/{i}")
    clients = [client(i, "today") for i in range(2)]
    eventually(lambda: all("waiting for the server" in process.output for process in clients))
    job = ("predict", "run=deployed", f"address={processes.address}", "insecure=true", "wait=6")
    assert "2 of 3 clients scored" in command(*job, "exchange.on_failure=skip")
    for process in clients:
        process.exits(0)

    # The oracle has the absent owner's tables too. Only flagged rows differ from it. Not all do, since the edges
    # with the absent owner stay, and so the degrees are right.
    command("predict", "run=deployed", *write(tmp_path / "fresh", nodes, edges))
    whole, found = read("predictions.csv"), read("state-0/predictions.csv", "state-1/predictions.csv")
    differs = np.abs(probabilities(found) - probabilities(whole[0::3] + whole[1::3])).max(axis=1) > 1e-6
    flagged = np.array([row["incomplete"] == "true" for row in found])
    assert flagged[differs].all() and 0 < differs.sum() <= flagged.sum() < len(found)
    assert len(list(tmp_path.glob("state-0/run-*/predictions.csv"))) == 2


@pytest.mark.slow
def test_cora_as_tables(real_data, command):
    files = [
        f"data.{key}={real_data}/tables/cora-linqs/cora.{end}"
        for key, end in (("nodes", "content"), ("edges", "cites"))
    ]
    command("simulate", "data=tables", *files, "clients=5", "rounds=40", "out=run")
    assert summary_of("run")["test"]["accuracy"] >= 0.84


@pytest.mark.slow
def test_airports_with_countries_as_owners(real_data, command):
    folder = real_data / "tables/openflights"
    files = (f"data.nodes={folder}/airports.dat", f"data.edges={folder}/routes.dat", "data.label=10")
    run = ("simulate", "data=tables", *files, "partition=column", "partition.column=3", "out=run")
    assert "data.unknown_nodes=drop" in command(*run, status=2)
    command(
        *run,
        "data.unknown_nodes=drop",
        "trainer=full_batch",
        "trainer.epochs=3",
        "rounds=3",
        "optimizer.lr=0.05",
        "eval.every=3",
        "model.layers=1",
    )
    labels = pl.read_csv(folder / "airports.dat", has_header=False, null_values="\\N", infer_schema=False)[
        :, 10
    ].drop_nulls()
    summary = summary_of("run")
    assert len(summary["clients"]) == 237
    assert summary["test"]["accuracy"] > labels.value_counts()["count"].max() / len(labels) + 0.1
