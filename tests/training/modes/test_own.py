"""`exchange=own`, and edges with owners who are not in the run, against the graph that an owner would make by hand."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

import fedgraph
from tests.processes import summary_of

QUICK = ("trainer=full_batch", "rounds=2", "model.hidden=8", "threads=1")
BY_OWNER = ("partition=column", "partition.column=owner")
ALONE = ("strategy=alone", "exchange=own", *QUICK)
OWNERS = np.array(["a", "b", "c"])


def tables(count=90):
    rng = np.random.default_rng(0)
    ids = np.array([f"n{i}" for i in range(count)])
    owners = OWNERS[np.arange(count) % 3]
    nodes = {"id": ids, "owner": owners, "size": rng.normal(size=count), "label": rng.choice(["no", "yes"], count)}
    a, b = rng.integers(count, size=(2, 6 * count))
    edges = {"source": ids[a], "source_owner": owners[a], "target": ids[b], "target_owner": owners[b]}
    edges |= {"ref": np.arange(len(a)), "amount": rng.normal(size=len(a)), "bad": rng.choice(["no", "yes"], len(a))}
    return pl.DataFrame(nodes), pl.DataFrame(edges)


def write(name, nodes, edges):
    nodes.write_csv(f"{name}-nodes.csv")
    edges.write_csv(f"{name}-edges.csv")
    return f"data.nodes={name}-nodes.csv", f"data.edges={name}-edges.csv"


def touching(edges, *owners):
    return edges.filter(pl.col("source_owner").is_in(owners) | pl.col("target_owner").is_in(owners))


def import_owners(command, nodes, edges, owners, *settings):
    command("schema", *write("all", nodes, edges), "data.edge_id=ref", "data.edge_features=[amount]", *settings)
    for owner in owners:
        own = write(owner, nodes.filter(pl.col("owner") == owner), touching(edges, owner))
        command("import", f"name={owner}", *own, "schema=schema.yaml", f"out=parts/{owner}")
    return "data=partitions", "data.root=parts"


def scores(path):
    return pl.read_csv(path).sort("id")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["node", "link"])
def test_a_client_alone_reads_its_cut_edges_and_nothing_of_the_others(task, tmp_path):
    generator = torch.Generator().manual_seed(0)
    owner = torch.arange(60) % 2
    x = torch.randn(60, 4, generator=generator)
    y = torch.randint(3, (60,), generator=generator)
    ends = torch.randint(60, (2, 300), generator=generator)
    ours = owner[ends].sum(0) < 2
    masks = {f"{split}_mask": torch.arange(60) // 20 == i for i, split in enumerate(("train", "val", "test"))}

    def weights(name, x, y, ends):
        data = Data(x=x, y=y, edge_index=to_undirected(ends), owner=owner, **masks)
        settings = (*BY_OWNER, "partition.halo_hops=2", *ALONE, f"task={task}")
        summary = fedgraph.simulate(data, *settings, out=tmp_path / name, quiet=True)
        model = fedgraph.load_model(tmp_path / name, min(summary["clients"]))
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    first = weights("first", x, y, ends)
    other_x = torch.where(owner[:, None] == 1, torch.randn(60, 4, generator=generator), x)
    other_ends = torch.cat([ends[:, ours], 2 * torch.randint(30, (2, 99), generator=generator) + 1], 1)
    assert torch.equal(first, weights("others", other_x, torch.where(owner == 1, (y + 1) % 3, y), other_ends))
    assert not torch.equal(first, weights("uncut", x, y, ends[:, owner[ends].sum(0) != 1]))


@pytest.mark.slow
def test_the_outputs_are_those_of_the_own_edges_with_blank_far_ends(command):
    generator = torch.Generator().manual_seed(0)
    owner = torch.arange(60) % 3
    ends = to_undirected(torch.randint(60, (2, 200), generator=generator))
    data = Data(x=torch.randn(60, 4, generator=generator), y=torch.arange(60) % 4, edge_index=ends, owner=owner)
    fedgraph.simulate(data, *BY_OWNER, "exchange=own", "model=gcn", *QUICK, out="run", quiet=True)
    fedgraph.predict(data, run="run", out="found.csv")
    found = scores("found.csv").select("^probability.*$").to_numpy()
    for k in range(3):
        held = owner == k
        expected = fedgraph.load_model("run").eval()(data.x * held[:, None], ends[:, held[ends].any(0)]).softmax(1)
        np.testing.assert_allclose(found[held], expected[held].detach(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["node", "edge", "link"])
def test_imported_tables_and_a_split_graph_train_alike(task, command):
    nodes, edges = tables()
    if task == "edge":  # as in a split graph, a label is with the source's owner
        nodes = nodes.drop("label")
    else:
        edges = edges.drop("bad")
    settings = (f"task={task}", "data.label=bad") if task == "edge" else ("data.directed=true", "data.reverse=true")
    command("schema", *write("all", nodes, edges), "data.edge_id=ref", "data.edge_features=[amount]", *settings)
    for owner in OWNERS:
        listed = touching(edges, owner)
        if task == "edge":
            listed = listed.with_columns(bad=pl.when(pl.col("source_owner") == owner).then("bad"))
        own = write(owner, nodes.filter(pl.col("owner") == owner), listed)
        command("import", f"name={owner}", *own, "schema=schema.yaml", f"out=parts/{owner}")
    run = ("exchange=own", f"task={task}", *QUICK)
    command("simulate", "data=partitions", "data.root=parts", *run, "out=imported")
    whole = ("data=tables", *write("all", nodes, edges), "data.schema=schema.yaml", *BY_OWNER)
    command("simulate", *whole, *run, "out=split")
    command("simulate", *whole, f"task={task}", *QUICK, "rounds=0", "out=federated")
    imported, split, federated = map(summary_of, ("imported", "split", "federated"))
    assert imported["test"]["loss"] == pytest.approx(split["test"]["loss"], rel=1e-4)
    for owner in OWNERS:
        assert imported["clients"][owner]["examples"] == federated["clients"][owner]["examples"]
        assert imported["clients"][owner]["nodes"] == split["clients"][owner]["nodes"] == 30
    command("predict", "run=imported", "out=found.csv")
    assert len(pl.read_csv("found.csv")) == {"node": len(nodes), "edge": len(edges), "link": 10 * len(nodes)}[task]


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["features", "activations"])
def test_edges_with_a_party_that_is_no_member_stay(exchange, command):
    """By hand, each member has a blank node of its own for each of the third party's nodes that it deals with."""
    nodes, edges = tables()
    parts = import_owners(command, nodes, edges.drop("bad"), "ab")
    command("simulate", *parts, f"exchange={exchange}", *QUICK, "out=run")
    assert not any("left out" in warning.lower() for warning in summary_of("run")["warnings"])
    command("predict", "run=run", "out=found.csv")

    listed = touching(edges, "a", "b").drop("bad")
    for far, near in (("source", "target"), ("target", "source")):
        outside = pl.col(f"{far}_owner") == "c"
        listed = listed.with_columns(
            pl.when(outside).then(pl.col(far) + pl.col(f"{near}_owner")).otherwise(far).alias(far),
            pl.when(outside).then(f"{near}_owner").otherwise(f"{far}_owner").alias(f"{far}_owner"),
        )
    members = nodes.filter(pl.col("owner") != "c")
    copies = [
        nodes.filter(pl.col("owner") == "c").with_columns(
            id=pl.col("id") + name, owner=pl.lit(name), size=pl.lit(members["size"].mean())
        )
        for name in "ab"
    ]
    command("predict", "run=run", *write("hand", pl.concat([members, *copies]), listed), "out=hand.csv")
    found = scores("found.csv")
    assert found["id"].equals(members["id"].sort())
    expected = scores("hand.csv").filter(pl.col("id").is_in(found["id"].implode()))
    np.testing.assert_allclose(found["probability_yes"], expected["probability_yes"], atol=1e-5)


@pytest.mark.slow
def test_plain_none_and_a_model_from_before_still_drop_such_edges(command):
    from safetensors import safe_open

    nodes, edges = tables()
    parts = import_owners(command, nodes, edges.drop("bad"), "a")
    command("simulate", *parts, "strategy=alone", *QUICK, "out=none")
    assert summary_of("none")["clients"]["a"]["joined"]["b"]["unresolved"] > 0
    command("simulate", *parts, *QUICK, "out=run")
    assert summary_of("run")["clients"]["a"]["joined"]["b"]["unresolved"] == 0
    assert "left out" not in command("predict", "run=run", "out=kept.csv")

    model = Path("run/model.safetensors")
    with safe_open(model, "numpy") as file:
        header = {key: json.loads(text) for key, text in file.metadata().items()}
    (stored,) = header.values()
    del stored["schema"]["encoding"]["keeps_outside_edges"]
    save_file(load_file(model), model, {key: json.dumps(value) for key, value in header.items()})
    assert "left out" in command("predict", "run=run", "out=dropped.csv")
