from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from scipy import sparse, stats

import fedgraph
from fedgraph.exchange.privacy.gate import Gate
from fedgraph.exchange.privacy.noise import gaussian_epsilon, keyed_normal
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.graph.columns import SparseRows
from fedgraph.graph.schema import NODE
from fedgraph.training.modes.aggregates import AggregateExchange
from fedgraph.transport.channel import CallError
from fedgraph.transport.wire import Packet, WireError, decode, encode
from tests.graphs import graph_of, partitions_of, random_data
from tests.processes import lines_of

ONE_LAYER = ("exchange=aggregates", "partition=random", "clients=3", "model.layers=1", "rounds=2")


@pytest.mark.parametrize(("model", "trainer", "density"), [("gcn", "full_batch", 0.2), ("sage", "neighbor", 1)])
def test_the_first_layer_is_that_of_the_pooled_graph(tmp_path, model, trainer, density):
    data, settings = random_data(density=density), (f"model={model}", f"trainer={trainer}", "exchange.min_group=1")
    fedgraph.simulate(data, *ONE_LAYER, *settings, out=tmp_path / "run", quiet=True)
    fedgraph.predict(data, run=tmp_path / "run", out=tmp_path / "p.csv", quiet=True)
    found = pl.read_csv(tmp_path / "p.csv").select("^probability.*$").to_numpy()
    expected = fedgraph.load_model(tmp_path / "run")(data.x, data.edge_index).softmax(1)
    torch.testing.assert_close(torch.tensor(found).float(), expected)


def test_small_groups_are_withheld_and_counted(tmp_path):
    data = random_data()
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    data.bank = torch.arange(60) % 3
    settings = (*ONE_LAYER, "partition=column", "partition.column=bank", "exchange.min_group=3")
    summary = fedgraph.simulate(data, *(one for one in settings if one != "partition=random"), out=tmp_path, quiet=True)
    groups = {}
    for source, target in data.edge_index.T.tolist():
        if source % 3 != target % 3:
            groups.setdefault((source % 3, target), []).append(source)
    withheld = sum(len(sources) for sources in groups.values() if len(set(sources)) < 3)
    assert 0 < summary["aggregates"]["withheld_edges"] == withheld < summary["graph"]["cut_edges"]


def test_noise_does_not_follow_the_seed(tmp_path):
    data = random_data()
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    noisy = (*ONE_LAYER, "exchange.clip=1", "exchange.noise=4")
    first, second = (fedgraph.simulate(data, *noisy, out=tmp_path / name, quiet=True) for name in "ab")
    assert first["val"]["loss"] != second["val"]["loss"]
    assert first["aggregates"]["epsilon"] == pytest.approx(1.9931, abs=1e-3)


def test_keyed_noise_is_normal_and_fixed_for_a_key():
    keys = np.arange(400) * 7919
    noise = keyed_normal(bytes(32), keys, 25)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert (keyed_normal(bytes(32), keys[::-1], 25) == noise[::-1]).all()


def test_epsilon_agrees_with_an_accountant():
    from dp_accounting import get_epsilon_gaussian

    assert gaussian_epsilon(2, 1e-5) == pytest.approx(get_epsilon_gaussian(2, 1e-5), rel=1e-5)


def owner_of(x):
    """client-0 has the nodes 0 to 2. Edges both ways join 0 and 1 to 3, and 0 and 2 to 4. 1 and 2 only point to 5."""
    sources, targets = [0, 1, 3, 3, 0, 2, 4, 4, 1, 2], [3, 3, 0, 1, 4, 4, 0, 2, 5, 5]
    graph = graph_of(6, np.array(sources), np.array(targets))
    mine, theirs = partitions_of(graph, np.arange(6) // 3)
    keys = np.concatenate([one.nodes[NODE].book.keys[np.argsort(one.nodes[NODE].rows)] for one in (mine, theirs)])
    rows = sparse.csr_array(np.array(x, np.float32)[mine.nodes[NODE].rows])
    column = SparseRows(rows.indptr.astype(np.int64), rows.indices.astype(np.int32), rows.data, rows.shape[1])
    mine = replace(mine, nodes={NODE: replace(mine.nodes[NODE], columns={"x": column})})
    owner = RpcServer(mine, Gate(mine, ["aggregates"]))
    owner.run.model = "sage"

    def ask(normalised=False):
        terms = {"min_group": 2, "clip": None, "noise": 0, "normalised": normalised}
        arrays = {"targets": keys[3:], "counts": np.full(3, 2), "sources": keys[[0, 1, 0, 2, 1, 2]]}
        return decode(owner.answer("client-1", encode(Packet({"kind": "sums", "terms": terms}, arrays))))

    return ask


def test_a_sum_does_not_come_apart():
    ask = owner_of([[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 0, 0]])
    reply = ask()
    assert reply.arrays["kept"].tolist() == [True, False, False] and reply.fields == {"unconfirmed": 1}
    assert reply.arrays["columns"].tolist() == [0, 1, 2, 3]
    with pytest.raises(CallError, match="model=sage"):
        ask(normalised=True)


def test_one_way_edges_are_warned_of(tmp_path, caplog):
    fedgraph.simulate(random_data(), *ONE_LAYER, out=tmp_path, quiet=True)
    assert "do not all run both ways" in caplog.text


def test_a_skipped_peer_is_counted_in_every_round_and_flagged(tmp_path, monkeypatch):
    answer = RpcServer.answer

    def refusing(owner, peer, payload):
        if owner.gate.name == "client-2":
            raise WireError("not today")
        return answer(owner, peer, payload)

    data = random_data()
    fedgraph.simulate(
        data, *ONE_LAYER, "exchange.min_group=1", "exchange.on_failure=skip", out=tmp_path / "a", quiet=True
    )
    fedgraph.predict(data, run=tmp_path / "a", out=tmp_path / "whole.csv", quiet=True)
    monkeypatch.setattr(RpcServer, "answer", refusing)
    monkeypatch.setattr(AggregateExchange, "skips", True)  # only a deployed prediction takes that setting
    fedgraph.predict(data, run=tmp_path / "a", out=tmp_path / "short.csv", quiet=True)
    whole, short = (pl.read_csv(tmp_path / f"{name}.csv") for name in ("whole", "short"))
    differs = (whole["probability_0"] - short["probability_0"]).abs() > 1e-7
    assert short["incomplete"].to_list() == differs.to_list() and differs.any()

    fedgraph.simulate(data, resume=True, rounds=4, out=tmp_path / "a", quiet=True)
    assert all(line["faults"]["skipped_nodes"]["client-2"] for line in lines_of(tmp_path / "a")[2:])
