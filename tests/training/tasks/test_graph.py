import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from torch_geometric.data import Batch

import fedgraph
from tests.data.graphs.test_sources import FAMILIES
from tests.processes import summary_of
from tests.small_graphs import some_graphs

SMALL = ("model.hidden=16", "model.layers=2")
SAMPLE = Path(__file__).parents[2] / "samples/graphs-1"


def test_a_list_of_graphs_is_learned_and_predicted(tmp_path):
    graphs, run = some_graphs(150), tmp_path / "run"
    summary = fedgraph.simulate(graphs, *SMALL, "trainer.batch_size=8", "optimizer.lr=0.02", rounds=8, out=run)
    assert summary["labels"]["names"] == ["-1", "1"] and summary["test"]["auc"] > 0.95
    counts = [150, sum(data.num_nodes for data in graphs), sum(data.num_edges for data in graphs), 0]
    assert [summary["graph"][name] for name in ("graphs", "nodes", "edges", "cut_edges")] == counts
    assert summary["packing"]["node_efficiency"] > 0.8 and 6 < summary["packing"]["graphs_a_batch"] < 12

    new = some_graphs(5, seed=1)
    for data in new:
        del data.y, data.pos
    fedgraph.predict(new, run=run, out=tmp_path / "new.csv", embeddings=True)
    table, model, batch = pl.read_csv(tmp_path / "new.csv"), fedgraph.load_model(run), Batch.from_data_list(new)
    assert table["id"].to_list() == list(range(5)) and "embedding_15" in table.columns
    with torch.no_grad():
        np.testing.assert_allclose(table["probability_1"], model(batch).softmax(dim=1)[:, 1], atol=1e-5)
        torch.testing.assert_close(model(batch.x, batch.edge_index, batch.batch, batch.edge_attr), model(new))


def test_the_error_for_a_large_graph_gives_the_budget_that_all_clients_need(tmp_path):
    graphs = some_graphs()
    needed = [
        f"trainer.{name}={max(data.size(0) if name == 'nodes' else data.num_edges for data in graphs)}"
        for name in ("edges", "nodes")
    ]
    with pytest.raises(fedgraph.InputError, match=" ".join(needed)):
        fedgraph.simulate(graphs, "trainer.nodes=3", "trainer.edges=2", clients=6, out=tmp_path / "a")
    assert fedgraph.simulate(graphs, *SMALL, *needed, clients=6, rounds=1, out=tmp_path / "b")["rounds"] == 1


def test_clients_with_one_node_no_edges_or_without_a_task_train(tmp_path):
    graphs = some_graphs(12)
    for index, data in enumerate(graphs):
        data.lab = ["one node", "no edges"][index] if index < 2 else f"lab {index % 2}"
        data.split = "train" if index < 10 else "val"
        data.y = torch.tensor([[index // 2 % 2, np.nan if index % 2 else 0.0]])
    settings = ("model=gine", "model.noisy_edges=0.1", *SMALL, "partition=column", "partition.column=lab")
    summary = fedgraph.simulate(graphs, *settings, rounds=2, out=tmp_path / "run")
    assert summary["faults"] == {} and np.isfinite(summary["val"]["loss"])
    assert summary["packing"]["graphs_a_batch"] == 10 / 4


def test_a_table_of_molecules_in_the_users_units(command):
    masses = np.array([5000.5 + 100 * len(smiles) for smiles in FAMILIES])
    rows = [f"m{i},{smiles},{masses[i]},{'val' if i >= 30 else 'train'}" for i, smiles in enumerate(FAMILIES)]
    rows[3:3] = ["broken,C1CC,1,train", "blank,,1,val"]
    Path("a.csv").write_text("\n".join(["name,smiles,mass,split", *rows]))
    settings = ("rounds=2", "clients=2")
    printed = command("simulate", "data=smiles", "data.file=a.csv", *SMALL, *settings, "out=run")
    assert "line 5: 'C1CC' is not valid SMILES" in printed and "line 6: the SMILES is missing" in printed

    command("predict", "run=run", "out=own.csv")
    own = pl.read_csv("own.csv")
    assert own["id"].to_list() == [row.split(",")[0] for row in rows]
    assert own["prediction"].is_null().arg_true().to_list() == [3, 4]
    errors = own["prediction"].to_numpy()[-10:] - masses[-10:]
    assert summary_of("run")["val"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert abs(own["prediction"].mean() - masses[:30].mean()) < masses.std()
    Path("new.smi").write_text(f"{FAMILIES[7]}\nC(C\n{'C' * 80}\n")
    command("predict", "run=run", "data.file=new.smi", "out=new.csv")
    first, broken, large = pl.read_csv("new.csv")["prediction"]
    assert first == pytest.approx(own["prediction"][9]) and broken is None and np.isfinite(large)


@pytest.mark.slow
def test_labs_import_their_own_molecules_and_train_over_sockets(command, processes):
    for lab, column, labels in (("a", "Toxic", "01"), ("b", "toxic", "00")):
        rows = [f"{smiles},{labels[i % 2]}" for i, smiles in enumerate(FAMILIES)]
        Path(f"{lab}.csv").write_text("\n".join([f"smiles,{column}", *rows]))
        command("import", "data=smiles", f"data.file={lab}.csv", f"name={lab}")
    settings = ("task=graph", *SMALL, "rounds=2")
    clients = [processes.client(f"parts/{lab}", "insecure=true", f"out=state-{lab}") for lab in "ab"]
    command("server", *settings, "clients=2", "insecure=true", f"address={processes.address}", "out=deployed")
    command("simulate", *settings, "data=partitions", "data.root=parts", "out=simulated")
    assert summary_of("deployed")["test"] == pytest.approx(summary_of("simulated")["test"], rel=1e-4)
    for client in clients:
        client.exits(0)
    assert pl.read_csv("state-b/predictions.csv")["smiles"].to_list() == FAMILIES


def test_gin_also_labels_nodes(command):
    command("simulate", "model=gin", "data.nodes=100", "clients=2", "rounds=1", "out=run")
    assert type(fedgraph.load_model("run")).__name__ == "GIN"
    assert "for task=graph" in command("simulate", "model=gin", "model.readout=max", "out=other", status=2)


def test_a_stored_partition_of_format_1_still_trains(command):
    shutil.copytree(SAMPLE, "parts")
    command("simulate", "task=graph", "data=partitions", "data.root=parts", *SMALL, "rounds=1", "out=run")
    assert summary_of("run")["graph"] == {"graphs": 3, "nodes": 7, "edges": 8, "cut_edges": 0}
