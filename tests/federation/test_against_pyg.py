"""The federation against the same model in plain PyG on the whole graph."""

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch_geometric import nn as pyg
from torch_geometric.data import Data

import fedgraph
from tests.graphs import random_data
from tests.processes import lines_of

REFERENCES = {"gcn": pyg.GCN, "sage": pyg.GraphSAGE, "gat": pyg.GAT, "pyg_gcn": pyg.GCN}
FEDSGD = ("strategy=fedsgd", "trainer=full_batch", "model.dropout=0", "model.hidden=8", "partition=random")
UNIT_STEP = ("optimizer=sgd", "optimizer.lr=1", "optimizer.weight_decay=0")

fedgraph.register_model("pyg_gcn", pyg.GCN)


def reference(model, data, path, layers=2):
    extra = {"heads": 4} if model == "gat" else {}
    module = REFERENCES[model](data.num_features, 8, layers, 3, **extra)
    module.load_state_dict(load_file(path))
    return module.eval()


def gradient_errors(tmp_path, data, model, *overrides, rounds, layers=2, weights=None):
    """With a step of 1, the change in one round is the aggregated gradient."""
    settings = (f"model={model}", f"model.layers={layers}", *FEDSGD, *overrides)
    fedgraph.simulate(data, *settings, rounds=rounds, out=tmp_path / "a", overwrite=True, quiet=True)
    before = tmp_path / "a/last.safetensors"
    fedgraph.simulate(
        data, *settings, *UNIT_STEP, rounds=1, init=before, out=tmp_path / "b", overwrite=True, quiet=True
    )
    module, after = reference(model, data, before, layers), load_file(tmp_path / "b/last.safetensors")
    cross_entropy(module(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask], weights).backward()
    return [float((w.detach() - after[name] - w.grad).norm() / w.grad.norm()) for name, w in module.named_parameters()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "clients", "layers", "density"),
    [
        ("gcn", 1, 2, 1),
        ("gcn", 7, 3, 0.3),
        ("sage", 3, 3, 1),
        ("sage", 10, 2, 0.3),
        ("gat", 5, 2, 1),
        ("pyg_gcn", 9, 2, 0.3),
    ],
)
@pytest.mark.parametrize("rounds", [0, 10])
def test_fedsgd_has_the_gradient_of_the_whole_graph(tmp_path, model, clients, layers, density, rounds):
    data = random_data(edges=150, width=12, density=density)
    assert max(gradient_errors(tmp_path, data, model, f"clients={clients}", rounds=rounds, layers=layers)) < 1e-4


def test_the_same_check_fails_without_cut_edges(tmp_path):
    assert max(gradient_errors(tmp_path, random_data(), "gcn", "exchange=none", rounds=0)) > 0.1


def test_class_weights_come_from_the_pooled_labels(tmp_path):
    data = random_data()
    weights = 1 / data.y[data.train_mask].bincount()
    assert max(gradient_errors(tmp_path, data, "sage", "task.class_weight=balanced", rounds=0, weights=weights)) < 1e-4


def test_unsampled_mini_batches_of_one_add_up_to_that_gradient(tmp_path):
    batches = ("trainer=neighbor", "trainer.fanout=-1", "trainer.batch_size=1", "clients=4")
    assert max(gradient_errors(tmp_path, random_data(), "gcn", *batches, rounds=0)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("model", REFERENCES)
def test_evaluation_and_predictions_are_exact_in_chunks_of_any_size(tmp_path, model):
    data, settings = random_data(edges=150), (f"model={model}", "model.hidden=8", "partition=random")
    run, table = tmp_path / "run", tmp_path / "predictions.parquet"
    summary = fedgraph.simulate(data, *settings, "eval.chunk_mb=0.003", rounds=3, out=run, quiet=True)
    outputs = reference(model, data, run / "model.safetensors")(data.x, data.edge_index).detach()
    for split in ("val", "test"):
        mask = data[f"{split}_mask"]
        assert summary[split]["loss"] == pytest.approx(cross_entropy(outputs[mask], data.y[mask]).item(), rel=1e-5)
        assert summary[split]["accuracy"] == pytest.approx((outputs.argmax(1) == data.y)[mask].float().mean().item())
    assert summary["val"]["accuracy"] == max(line["val"]["accuracy"] for line in lines_of(run))

    fedgraph.predict(Data(data.x, data.edge_index), run=run, out=table, quiet=True)
    predictions = pl.read_parquet(table)
    assert predictions["id"].to_list() == list(range(60))
    np.testing.assert_allclose(predictions.select("^probability_.*$").to_numpy(), outputs.softmax(1), atol=1e-5)
    torch.testing.assert_close(fedgraph.load_model(run)(data.x, data.edge_index), outputs)


def test_one_client_keeps_adams_state_between_rounds(tmp_path):
    data, settings = random_data(), ("model=gcn", *FEDSGD[1:], "clients=1", "trainer.epochs=2")
    for rounds in (0, 4):
        fedgraph.simulate(data, *settings, rounds=rounds, out=tmp_path / str(rounds), quiet=True)
    module = reference("gcn", data, tmp_path / "0/last.safetensors")
    adam = torch.optim.Adam(module.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(8):
        adam.zero_grad()
        cross_entropy(module(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask]).backward()
        adam.step()
    torch.testing.assert_close(load_file(tmp_path / "4/last.safetensors"), dict(module.state_dict()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.gpu
@pytest.mark.parametrize("model", REFERENCES)
def test_the_gradient_on_a_gpu(tmp_path, model):
    data = random_data(width=12, density=0.3)
    assert max(gradient_errors(tmp_path, data, model, "device=cuda", rounds=3)) < 1e-3
    summary = fedgraph.simulate(data, "eval.chunk_mb=0.003", model=model, device="auto", rounds=2, out=tmp_path / "c")
    assert summary["rounds"] == 2
