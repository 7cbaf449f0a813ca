import polars as pl
import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.utils import scatter

import fedgraph

WRITES, CITES = ("author", "writes", "paper"), ("paper", "cites", "paper")


def library():
    """Authors have no features, citations have some, and there is only one venue."""
    torch.manual_seed(0)
    data = HeteroData()
    data["paper"].x, data["paper"].y = torch.randn(40, 4), torch.randint(3, (40,))
    data["author"].x, data["venue"].x = torch.randn(15, 2), torch.ones(1, 1)
    data[WRITES].edge_index = torch.stack([torch.randint(15, (60,)), torch.randint(40, (60,))])
    data[CITES].edge_index, data[CITES].edge_attr = torch.randint(40, (2, 90)), torch.randn(90, 2)
    data["venue", "has", "paper"].edge_index = torch.stack([torch.zeros(9, dtype=torch.long), torch.arange(9)])
    return data


def trained(folder, *overrides):
    fedgraph.simulate(library(), "partition=random", "rounds=2", "model.hidden=8", *overrides, out=folder, quiet=True)
    return fedgraph.load_model(folder / "last.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sage", "gat"])
def test_many_clients_train_and_predict_as_the_pooled_graph_does(tmp_path, model):
    same = (f"model={model}", "strategy=fedsgd", "optimizer=sgd", "trainer=full_batch")
    pooled, split = trained(tmp_path / "one", "clients=1", *same), trained(tmp_path / "many", "clients=4", *same)
    torch.testing.assert_close(split.state_dict(), pooled.state_dict())

    data = library()
    fedgraph.predict(data, "eval.chunk_mb=0.02", run=tmp_path / "many", out=tmp_path / "p.csv", quiet=True)
    whole = fedgraph.load_model(tmp_path / "many")(data.x_dict, data.edge_index_dict, data.edge_attr_dict)["paper"]
    found = pl.read_csv(tmp_path / "p.csv").select("^probability.*$").to_numpy()
    torch.testing.assert_close(torch.tensor(found).float(), whole.softmax(1))


def test_a_relational_layer_is_the_sum_of_its_relations(tmp_path):
    model, data = trained(tmp_path, "model.layers=1", "trainer.fanout={writes:2,default:3}"), library()
    (layer,), edges = model.layers, data.edge_index_dict
    total = layer.roots[0](data["paper"].x)
    for name, messages, summary in zip(layer.edge_types, layer.messages, layer.edges, strict=True):
        stored = name.reverse() if name.is_reverse else name
        sources, targets = edges[stored].flip(0) if name.is_reverse else edges[stored]
        total = total + scatter(messages.lin(data[name.source].x[sources]), targets, 0, 40, "mean")
        parts = [scatter(torch.ones(len(targets), 1), targets, 0, 40, "sum").log1p()]
        if stored == CITES:
            rows = summary.encode(data[CITES].edge_attr).relu()
            mean, largest, added = (scatter(rows, targets, 0, 40, how) for how in ("mean", "max", "sum"))
            parts += [mean, largest, added.log1p()]
        total = total + summary.out(torch.cat(parts, 1))
    assert len(layer.edge_types) == 4  # citations count in both directions
    torch.testing.assert_close(model(data.x_dict, edges, data.edge_attr_dict)["paper"], model.out[0](total.relu()))
