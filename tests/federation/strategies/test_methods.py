import csv

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import fedgraph
from fedgraph.federation.strategies import payloads
from fedgraph.transport.wire import WireError
from tests.graphs import random_data
from tests.processes import PLUGIN, lines_of, summary_of

FULL = ("trainer=full_batch", "model.dropout=0", "model.hidden=4", "clients=3", "partition=random")
SGD = ("optimizer=sgd", "optimizer.lr=0.3", "optimizer.weight_decay=0", "optimizer.momentum=0")


@pytest.fixture
def data():
    return random_data()


@pytest.fixture
def simulate(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda out, *overrides: fedgraph.simulate(data, *FULL, *overrides, out=out, quiet=True)


def owners_of(run):
    """Each client's nodes, from a method that notes the examples in its batches."""
    seen = {}

    @fedgraph.register_hook("owners")
    class Owners(fedgraph.Hook):
        def on_batch_start(self, state):
            seen[state.client] = state.batch.nodes[state.batch.seed_type].keys[: len(state.batch.seeds)]

    run("owners", "hooks=[owners]", "rounds=1")
    return seen


def gradient(model, weights, data, nodes):
    model.load_state_dict(weights)
    model.zero_grad()
    cross_entropy(model(data.x, data.edge_index)[nodes], data.y[nodes]).backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


@pytest.mark.slow
def test_scaffold_follows_the_papers_option_two(simulate, data):
    from fedgraph.data.conversion import from_pyg

    (keys,) = from_pyg(data).keys.values()
    nodes = [np.flatnonzero(np.isin(keys, own)) for _, own in sorted(owners_of(simulate).items())]
    simulate("start", "rounds=0")
    simulate("run", *SGD, "strategy=scaffold", "strategy.lr=0.8", "trainer.epochs=2", "rounds=3")
    model, x = fedgraph.load_model("start"), load_file("start/last.safetensors")
    shares, c = [len(own) / sum(map(len, nodes)) for own in nodes], dict.fromkeys(x, 0)
    variates = [dict(c) for _ in nodes]
    for _ in range(3):
        ends = []
        for own, variate in zip(nodes, variates, strict=True):
            y = x
            for _ in range(2):
                g = gradient(model, y, data, own)
                y = {k: y[k] - 0.3 * (g[k] - variate[k] + c[k]) for k in x}
            variate |= {k: variate[k] - c[k] + (x[k] - y[k]) / (2 * 0.3) for k in x}
            ends.append(y)
        x = {k: x[k] + 0.8 * sum(share * (y[k] - x[k]) for share, y in zip(shares, ends, strict=True)) for k in x}
        c = {k: sum(share * one[k] for share, one in zip(shares, variates, strict=True)) for k in x}
    torch.testing.assert_close(load_file("run/last.safetensors"), x)


def test_alone_shares_nothing_and_each_client_keeps_its_own_best_round(simulate):
    settings = ("rounds=8", "optimizer.lr=0.1", "task.metric=loss", "model.hidden=2048")
    summary = simulate("run", "strategy=alone", *settings)
    size = sum(tensor.nbytes for tensor in load_file("run/last.safetensors").values())
    assert summary["bytes"]["exchange"] == 0 and summary["bytes"]["model"] < 9 * 3 * size / 10
    clients = summary["clients"].values()
    assert len({one["best_round"] for one in clients}) > 1
    assert summary["val"]["loss"] < min(line["val"]["loss"] for line in lines_of("run"))
    assert summary["test"]["loss"] == pytest.approx(
        np.average([one["test"]["loss"] for one in clients], weights=[one["test"]["examples"] for one in clients])
    )


@fedgraph.register_method("everything")
class Everything(fedgraph.Method):
    """A loss, trained masks, local weights, state and payloads at both ends, a model for each, and fine-tuning."""

    pull: float = 0.5

    def local(self, model):
        return ["convs.1.lin_l.bias"]

    def train(self, client):
        weight = client.model.get_parameter(name := "convs.0.lin_l.weight")
        mask = client.state.setdefault("mask", torch.ones_like(weight))
        assert client.received["history"] == client.state.setdefault("sent", [])
        client.fit(
            loss=lambda loss, *_: loss + 0.01 * weight.square().sum(),
            extra={"mask": mask},
            substitute=lambda: {name: weight * mask},
        )
        client.reply["mask"] = float(mask.mean())
        assert client.reply["mask"] not in [1, *client.state["sent"]]
        client.state["sent"].append(client.reply["mask"])

    def personalise(self, client):
        client.fit(epochs=2, optimizer=None)

    def aggregate(self, server, updates):
        server.weights = server.average(updates.values())
        for client, update in updates.items():
            assert "convs.1.lin_l.bias" not in update.weights
            own = {name: torch.lerp(update.weights[name], mean, self.pull) for name, mean in server.weights.items()}
            server.state[client] = {"model": own, "history": [*self.payload_for(server, client)["history"]]}
            server.state[client]["history"].append(update.payload["mask"])

    def model_for(self, server, client):
        return server.state[client]["model"] if client in server.state else server.weights

    def payload_for(self, server, client):
        return {"history": server.state.get(client, {}).get("history", [])}


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["none", "int8"])
def test_a_personalised_run_resumes_alike_and_predicts_with_each_clients_model(simulate, data, tmp_path, compression):
    settings = (PLUGIN, "hooks=[interrupt]", "strategy=everything", "rounds=6", "optimizer.lr=0.2", "task.metric=loss")
    whole = simulate("whole", *settings, f"compression.model={compression}")
    (tmp_path / "broken").touch()
    with pytest.raises(fedgraph.RunError, match="broken on purpose"):
        simulate("run", *settings, f"compression.model={compression}")
    (tmp_path / "broken").unlink()
    resumed = simulate("run", PLUGIN, "resume=true")
    assert [line["val"] for line in lines_of("run")] == [line["val"] for line in lines_of("whole")]
    assert resumed["test"] == whole["test"] and whole["best_round"] < 5

    fedgraph.predict(data, run="run", out="scores.csv", quiet=True)
    with (tmp_path / "scores.csv").open() as file:
        scores = np.array([list(map(float, row[2:])) for row in list(csv.reader(file))[1:]])
    loss = -np.log(scores[np.arange(len(scores)), data.y])[data.test_mask].mean()
    assert loss == pytest.approx(summary_of("run")["test"]["loss"], rel=1e-4)
    models = [fedgraph.load_model("run", client=name) for name in whole["clients"]]
    outputs = [model(data.x, data.edge_index).softmax(1).detach().numpy() for model in models]
    assert (sum(np.abs(one - scores).max(1) < 1e-5 for one in outputs) == 1).all()
    with pytest.raises(fedgraph.InputError, match="client='client-0'"):
        fedgraph.load_model("run")


def test_mistakes_in_a_method_are_named(simulate):
    with pytest.raises(fedgraph.InputError, match="built-in's name"):
        fedgraph.register_method("fedavg")(Everything)
    fedgraph.register_method("typo")(type("Typo", (fedgraph.Method,), {"local": lambda *_: ["convs.0.lin_l.bais"]}))
    with pytest.raises(fedgraph.InputError, match=r"Did you mean convs\.0\.lin_l\.bias"):
        simulate("a", "strategy=typo")
    fedgraph.register_method("empty")(type("Empty", (fedgraph.Method,), {"model_for": lambda *_: {}}))
    with pytest.raises(fedgraph.RunError, match="do not fit the model"):
        simulate("b", "strategy=empty")


def test_a_tree_keeps_its_shape_and_a_bad_one_is_refused():
    tree = {"z": {}, 3: [1, 2.5, "text", None, {"tensor": True}], "a": torch.arange(3)}
    again = payloads.unpack(packed := payloads.pack(tree))
    assert list(again) == list(tree) and again.pop("a").tolist() == [0, 1, 2] and again == {"z": {}, 3: tree[3]}
    for bad in ({"shape": packed["shape"]}, {"0": packed["0"]}, payloads.pack({"a": [float("nan")]})):
        with pytest.raises(WireError):
            payloads.unpack(bad, finite=True)
