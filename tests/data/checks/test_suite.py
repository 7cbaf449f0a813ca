"""Each warning about data reaches the terminal and the summary, by every way in which data comes in."""

import itertools
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from torch_geometric.data import Data

import fedgraph
from tests.processes import summary_of

TABLES = ("data=tables", "data.nodes=nodes.csv", "data.edges=edges.csv")
FOLDERS = ("simulate", "data=partitions", "data.root=parts", "rounds=1")
CHAINS = ["C" * length + end for length in range(1, 11) for end in ("O", "N", "F", "Cl")]


def warned(run, word):
    summary = run if isinstance(run, dict) else summary_of(run)
    return [sentence for sentence in summary["warnings"] if word in sentence]


def write_tables(folder, on_edges=False, suffix=""):
    """The column `closed` is empty but for the frauds."""
    random = np.random.default_rng(0)
    fraud = random.random(300) < 0.2
    columns = {
        "size": random.normal(size=300),
        "closed": pl.Series(np.where(fraud, random.random(300), np.nan), nan_to_null=True),
        "label": fraud * 1,
    }
    nodes = {"id": range(300), "age": random.normal(size=300)}
    edges = {"source": range(300), "target": random.permutation(300)}
    (edges if on_edges else nodes).update(columns)
    pl.DataFrame(nodes).write_csv(folder / f"nodes{suffix}.csv")
    pl.DataFrame(edges).write_csv(folder / f"edges{suffix}.csv")


def graph(**given):
    torch.manual_seed(0)
    defaults = {"x": torch.randn(200, 3), "y": torch.arange(200) % 2, "edge_index": torch.randint(200, (2, 400))}
    return Data(**{name: value for name, value in (defaults | given).items() if value is not None})


@pytest.mark.slow
@pytest.mark.parametrize("task", ["node", "edge"])
def test_a_leak_is_told_once_wherever_tables_are_read(command, tmp_path, task):
    write_tables(tmp_path, on_edges=task == "edge")
    task = f"task={task}"
    assert command("simulate", *TABLES, task, "rounds=1", "out=run").count("leak.") == 1
    (sentence,) = warned("run", "leak")
    assert "closed" in sentence and sentence in Path("run/report.html").read_text()
    assert sentence in command("partition", *TABLES, task)
    command(*FOLDERS, task, "out=folders")
    assert warned("folders", "leak") == [sentence]
    assert sentence in command("import", "name=bank", *TABLES, task, "out=own/bank")
    command("simulate", "data=partitions", "data.root=own", task, "rounds=1", "out=imported")
    assert warned("imported", "leak") == [f"bank: {sentence}"]
    assert "leak." not in command("partition", *TABLES, task, "data.exclude=[closed]", "out=clean")


@pytest.mark.parametrize("policy", ["show_labels=false", "show_metrics=false", "columns=[age,size]"])
def test_an_owners_policy_keeps_a_finding_from_the_server(command, tmp_path, policy):
    write_tables(tmp_path)
    command("partition", *TABLES)
    command(*FOLDERS, f"policy.{policy}", "out=run")
    assert warned("run", "leak") == []


def test_warnings_outlast_a_resume(command, tmp_path):
    write_tables(tmp_path)
    command("partition", *TABLES)
    command(*FOLDERS, "out=run")
    assert "leak." in command("simulate", "resume=true", "rounds=2", "out=run")
    assert len(warned("run", "leak")) == 1


@pytest.mark.slow
def test_a_deployment_tells_what_each_owner_allows(command, processes, tmp_path):
    write_tables(tmp_path)
    command("partition", *TABLES, "clients=2", "partition=random")
    for stored in Path("parts").glob("*/findings.json"):
        stored.unlink()  # as in the folders of the first release, so each client checks its own part
    server = processes.server("clients=2", "insecure=true", "rounds=1", "out=run")
    processes.client("parts/client-0", "insecure=true", "allow=features", "out=a")
    silent = processes.client("parts/client-1", "insecure=true", "allow=features", "policy.show_labels=false", "out=b")
    assert "client-0: The column closed" in server.exits()
    assert "client-1: The column closed" in silent.exits()
    assert [sentence.split(":")[0] for sentence in warned("run", "leak")] == ["client-0"]


@pytest.mark.slow
def test_a_pyg_graph(tmp_path):
    def warnings(data, *settings):
        return fedgraph.simulate(data, *settings, rounds=1, out=tmp_path / "run", overwrite=True)

    data = graph()
    data.x[:, 1] = data.y
    assert "x[:, 1]" in warned(warnings(data), "leak")[0]
    place = torch.arange(200)
    assert warned(warnings(graph(train_mask=place < 120, test_mask=place >= 100)), "20 nodes are shared")
    assert warned(warnings(graph(x=torch.randn(100, 3).repeat(2, 1))), "duplicates")
    assert not warned(warnings(graph(x=torch.eye(4).repeat(50, 1))), "duplicates")
    assert len(warned(warnings(graph(y=None, edge_label=torch.ones(400)), "task=link"), "no negatives")) == 1
    assert not warned(warnings(graph(y=None, edge_label=torch.ones(400)), "task=link", "task.negatives=binary"), "neg")
    complete = torch.tensor(list(itertools.permutations(range(12), 2))).T
    assert warned(warnings(Data(x=torch.randn(12, 3), edge_index=complete), "task=link"), "no negatives")


def test_links_of_one_class_have_no_negatives(command):
    pl.DataFrame({"source": range(60), "target": np.arange(1, 61), "label": 1}).write_csv("edges.csv")
    tables = ("data=tables", "data.edges=edges.csv", "data.label=label", "task=link")
    assert "no negatives" in command("partition", *tables)
    assert "no negatives" in command("import", "name=bank", *tables, "out=own")
    command(*FOLDERS, "task=link", "out=run")
    assert len(warned("run", "no negatives")) == 1


def test_molecules_in_training_and_test_are_counted_however_they_are_spelled(command):
    pytest.importorskip("rdkit")
    repeats = ["OCC", "NCCC", "C(C)F"]
    rows = {"smiles": CHAINS + repeats, "label": np.arange(43) % 2, "split": ["train"] * 35 + ["test"] * 8}
    pl.DataFrame(rows).write_csv("assay.csv")
    molecules = ("data=smiles", "data.file=assay.csv")
    assert "3 of the 8 test molecules" in command("partition", *molecules, "partition=random")
    assert "3 of the 8 test molecules" in command("import", "name=lab", *molecules, "out=own")
    command(*FOLDERS, "task=graph", "out=run")
    assert len(warned("run", "3 of the 8 test molecules")) == 1


@pytest.mark.slow
def test_amlsim_leaks_by_one_column(real_data, command):
    folder = real_data / "tables/amlsim"
    tables = (f"data.nodes={folder}/nodes.csv", f"data.edges={folder}/transactions.csv")
    printed = command("partition", "data=tables", *tables, "partition=random")
    assert "The column fraudStep alone gives away 50% of the rarer class" in printed and printed.count("a leak") == 1


@pytest.mark.slow
@pytest.mark.parametrize("data", ["cora planetoid", "citeseer planetoid", "proteins tu", "bbbp moleculenet"])
def test_public_sets_raise_no_warning(real_data, command, caplog, data):
    name, root = data.split()
    command("partition", f"data={name}", f"data.root={real_data / root}", "partition=random")
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == []
