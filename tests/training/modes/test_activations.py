"""exchange=activations against the same model on the pooled graph."""

import threading

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch_geometric import nn as pyg

import fedgraph
from fedgraph.transport.channel import LocalChannel
from fedgraph.transport.wire import decode
from tests.graphs import random_data
from tests.processes import PLUGIN, eventually, summary_of

IN_STEP = ("exchange=activations", "partition=random", "model.hidden=8")
UNIT_STEP = ("optimizer=sgd", "optimizer.lr=1", "optimizer.weight_decay=0", "model.dropout=0")


def one_step(tmp_path, data, *settings):
    """The weights before a step of 1, and their change, which is the aggregated gradient."""
    fedgraph.simulate(data, *IN_STEP, *settings, *UNIT_STEP, rounds=0, out=tmp_path / "a", quiet=True)
    fedgraph.simulate(data, *IN_STEP, *settings, *UNIT_STEP, rounds=1, out=tmp_path / "b", quiet=True)
    before, after = (load_file(tmp_path / name / "last.safetensors") for name in "ab")
    return before, {name: before[name] - after[name] for name in before}


def assert_gradients(found, weights):
    assert found.keys() == weights.keys()
    for name, weight in weights.items():
        # Below the rounding of the weights themselves, a step cannot show a gradient.
        assert (found[name] - weight.grad).norm() <= 1e-4 * weight.grad.norm() + 1e-7 * weight.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "encoder", "clients", "layers", "density"),
    [
        ("gcn", "nonlinear", 7, 3, 0.3),
        ("sage", "linear", 3, 2, 1),
        ("gat", "none", 5, 2, 0.3),
        ("sage", "none", 1, 1, 1),
    ],
)
def test_the_gradient_is_that_of_plain_pyg(tmp_path, model, encoder, clients, layers, density):
    data = random_data(edges=150, width=12, density=density)
    data.train_mask[12:] = False  # so some clients have no label
    settings = (f"model={model}", f"model.layers={layers}", f"exchange.encoder={encoder}", f"clients={clients}")
    before, found = one_step(tmp_path, data, *settings, "task.class_weight=balanced")

    weights, x = {name: tensor.requires_grad_() for name, tensor in before.items()}, data.x
    if encoder != "none":
        x = x @ weights["encoders.0.weight"].T + weights["encoders.0.bias"]
        x = x.relu() if encoder == "nonlinear" else x
    kind, extra = {"gcn": (pyg.GCN, {}), "sage": (pyg.GraphSAGE, {}), "gat": (pyg.GAT, {"heads": 4})}[model]
    inner = {name.removeprefix("model."): weight for name, weight in weights.items() if "convs" in name}
    outputs = torch.func.functional_call(kind(x.shape[1], 8, layers, 3, **extra), inner, (x, data.edge_index))
    labels = data.y[data.train_mask]
    cross_entropy(outputs[data.train_mask], labels, 1 / labels.bincount(minlength=3).clamp(1)).backward()
    assert_gradients(found, weights)

    torch.testing.assert_close(fedgraph.load_model(tmp_path / "a")(data.x, data.edge_index), outputs)


def test_owners_that_show_no_labels_leave_the_gradient_a_mean(tmp_path):
    data = random_data()
    _, found = one_step(tmp_path, data, "policy.show_labels=false", "policy_of=[client-0,client-1]")
    model = fedgraph.load_model(tmp_path / "a")
    cross_entropy(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask]).backward()
    assert_gradients(found, dict(model.named_parameters()))


def test_several_labels_with_gaps_under_secure_aggregation(tmp_path):
    data = random_data()
    data.y = torch.where(data.x[:, :3] > 1, torch.nan, (data.x[:, 2:] > 0.5).float())
    _, found = one_step(tmp_path, data, "task.class_weight=[1,2,3]", "privacy.secure_aggregation=true")
    model, labels = fedgraph.load_model(tmp_path / "a"), data.y[data.train_mask]
    shares = (labels == 1) * torch.tensor([1, 2, 3]) + (labels == 0)
    outputs = model(data.x, data.edge_index)[data.train_mask]
    (binary_cross_entropy_with_logits(outputs, labels.nan_to_num(), shares, reduction="sum") / shares.sum()).backward()
    assert_gradients(found, dict(model.named_parameters()))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sage", "gat"])
def test_edge_labels_with_edge_features_in_a_window(tmp_path, model):
    data, generator = random_data(edges=200), torch.Generator().manual_seed(0)
    part = torch.arange(200) % 4
    data.y = None
    data.train_mask, data.val_mask, data.test_mask = part < 2, part == 2, part == 3
    data.edge_attr, data.edge_time = torch.randn(200, 2, generator=generator), torch.arange(200.0)
    data.edge_label = torch.randint(3, (200,), generator=generator)
    _, found = one_step(
        tmp_path, data, "task=edge", f"model={model}", "model.layers=2", "clients=4", "task.window=[20,170]"
    )

    module, inside = fedgraph.load_model(tmp_path / "a"), slice(20, 171)
    index, features, train = data.edge_index[:, inside], data.edge_attr[inside], data.train_mask[inside]
    outputs = module(data.x, index, index, features, edge_attr=features)
    cross_entropy(outputs[train], data.edge_label[inside][train]).backward()
    assert_gradients(found, dict(module.named_parameters()))

    fedgraph.predict(data, run=tmp_path / "a", out=tmp_path / "p.csv", quiet=True)
    table = pl.read_csv(tmp_path / "p.csv").sort("id")
    assert table["id"].to_list() == list(range(20, 171))
    np.testing.assert_allclose(table.select("^probability_.*$").to_numpy(), outputs.detach().softmax(1), atol=1e-5)


def test_dropout_scores_and_predictions_do_not_depend_on_the_owners(tmp_path, command, parts):
    settings = ("exchange=activations", "model=gat", "rounds=3", "optimizer=sgd")
    command("simulate", "data=partitions", f"data.root={parts}", *settings, "out=many")
    command("simulate", "data.nodes=300", "clients=1", *settings, "out=one")
    torch.testing.assert_close(load_file("many/last.safetensors"), load_file("one/last.safetensors"))
    assert summary_of("many")["test"] == pytest.approx(summary_of("one")["test"], abs=1e-5)
    for run in ("many", "one"):
        command("predict", f"run={run}", f"out={run}.csv", "embeddings=true")
    many, one = (pl.read_csv(f"{run}.csv").sort("id").select(pl.col(pl.Float64)) for run in ("many", "one"))
    np.testing.assert_allclose(many.to_numpy(), one.to_numpy(), atol=1e-5)
    assert one.width > 64


@pytest.mark.parametrize(
    "setting", ["trainer=neighbor", "strategy=fedavg", "model=gin", "eval.fanout=5", "exchange.on_failure=skip"]
)
def test_what_cannot_keep_step_is_refused(command, setting):
    printed = command("simulate", "exchange=activations", setting, status=2)
    assert "does not combine with exchange=activations" in printed


def test_least_squares_finds_the_features_behind_a_linear_encoder_only(tmp_path, monkeypatch):
    """Each node of client-0 hears one of client-1. It solves a few rounds' first messages for that node's row."""
    data, call, messages, models = random_data(count=40, width=10), LocalChannel.call, {}, {}
    data.edge_index, data.site = torch.stack([torch.arange(40), torch.arange(40).roll(20)]), torch.arange(40) // 20

    def tapped(channel, to, payload):
        if (channel.sender, to) == ("1", "0") and (message := decode(payload)).fields.get("tag", "---")[
            2
        ] == "evaluate/1":
            messages[message.fields["tag"][1]] = message.arrays["0"]
        return call(channel, to, payload)

    @fedgraph.register_hook("watch")
    class Watch(fedgraph.Hook):
        def on_round_start(self, state):
            models[state.round] = {
                name: weight.double().numpy().copy() for name, weight in state.model.state_dict().items()
            }

    def error(encoder):
        settings = ("exchange=activations", f"exchange.encoder={encoder}", "model.hidden=4", "optimizer.lr=0.1")
        split = ("partition=column", "partition.column=site", "hooks=[watch]")
        fedgraph.simulate(data, *settings, *split, rounds=12, out=tmp_path / encoder, quiet=True)
        rounds = sorted(messages.keys() & models.keys())
        design = [
            one["model.convs.0.lin_l.weight"] @ np.column_stack([one["encoders.0.weight"], one["encoders.0.bias"]])
            for one in map(models.get, rounds)
        ]
        guesses = np.linalg.lstsq(np.vstack(design), np.vstack([messages[r].T for r in rounds]), rcond=None)[0][:-1].T
        truth = data.x[20:].numpy()
        return np.median(np.linalg.norm(guesses[:, None] - truth, axis=2).min(0) / np.linalg.norm(truth, axis=1))

    monkeypatch.setattr(LocalChannel, "call", tapped)
    assert error("linear") < 1e-3 and error("nonlinear") > 0.3


@pytest.mark.slow
def test_a_peer_that_stalls_in_mid_step_is_named(tmp_path):
    release = threading.Event()

    @fedgraph.register_hook("stall")
    class Stall(fedgraph.Hook):
        def on_batch_start(self, state):
            if (state.client, state.round) == ("client-1", 2):
                release.wait(60)

    try:
        with pytest.raises(
            fedgraph.RunError, match=r"Round 2(.|\n)*client-1 did not keep step within exchange.timeout"
        ):
            fedgraph.simulate(random_data(), *IN_STEP, "hooks=[stall]", "exchange.timeout=2", out=tmp_path, quiet=True)
    finally:
        release.set()


@pytest.mark.slow
def test_processes_give_the_simulated_weights_though_one_is_killed_in_mid_step(processes, command, tmp_path):
    command("partition", "data.nodes=100", "clients=2", "partition=random", "out=parts")
    settings = ("exchange=activations", "rounds=3", "trainer.steps=2", "hooks=[pause]", PLUGIN)
    command("simulate", "data=partitions", "data.root=parts", *settings, "out=simulated")

    def start(name):
        return processes.client(f"parts/{name}", "insecure=true", "allow=activations", PLUGIN)

    flag = tmp_path / "pause-client-1-2"
    flag.touch()
    server, clients = (
        processes.server("insecure=true", *settings, "out=deployed"),
        [start("client-0"), start("client-1")],
    )
    eventually((tmp_path / "paused-client-1-2").exists, explain=lambda: server.output)
    clients[1].kill()
    flag.unlink()
    for process in (start("client-1"), clients[0], server):
        process.exits(0)
    expected = load_file("simulated/last.safetensors")
    torch.testing.assert_close(load_file("deployed/last.safetensors"), expected, atol=0, rtol=0)
