"""`model=sign` from its rows to its predictions, against dense matrices and plain torch."""

import json
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import precision_score, recall_score
from torch_geometric.data import Data

import fedgraph
from fedgraph.config.compose import expand
from fedgraph.exchange.privacy.gate import OPEN
from fedgraph.exchange.rpc.client import NodeRefs
from fedgraph.exchange.rpc.server import RpcServer
from fedgraph.federation.config import RunConfig
from fedgraph.graph.schema import EDGE_STATISTICS, EdgeType, Target
from fedgraph.models.conv.sign import Sign
from fedgraph.settings import pick
from fedgraph.training.context import ClientContext
from fedgraph.training.hardware import Hardware
from fedgraph.transport.channel import CallError
from tests import banks
from tests.graphs import Network, partitions_of, positions_of, random_data, rich_graph, scattered
from tests.processes import summary_of

BUYS = EdgeType("user", "buys", "item")


def config_of(line):
    (job,) = expand("simulate", line.split())
    return pick(RunConfig, job.config), pick(Hardware, job.config)


def typed_graph(on_edges=False):
    graph = rich_graph(np.random.default_rng(0), typed=True, edge_times=True)
    for part in [graph.edges[BUYS]] if on_edges else [graph.nodes["user"]]:
        part.columns.update(y=np.arange(len(part)) % 2, split=np.ones(len(part), np.uint8))
    graph.target = Target(node_type="user", kind="class", names=("a", "b"))
    if on_edges:
        graph.target = replace(graph.target, level="edge", edge_type=BUYS)
    return graph


def dense_base(graph, until=np.inf):
    """The base rows of all nodes, type after type, each type's first row, and each relation's matrix of means."""
    starts = dict(zip(graph.nodes, np.cumsum([0, *map(len, graph.nodes.values())]), strict=False))
    count = sum(map(len, graph.nodes.values()))
    columns, matrices = [], []
    for name, nodes in graph.nodes.items():
        columns.append(np.zeros((count, 1)))
        columns[-1][starts[name] : starts[name] + len(nodes)] = nodes.columns["x"]
    for name, edges in graph.edges.items():
        statistics, matrix = np.zeros((count, 6)), np.zeros((count, count))
        seen = edges.columns.get("time", np.zeros(len(edges))) <= until
        for target in set(edges.targets[seen]):
            incoming = seen & (edges.targets == target)
            x = edges.columns["x"][incoming].astype(float)
            statistics[starts[name.target] + target] = np.log1p([len(x), x.sum(), x.mean(), x.std(), x.min(), x.max()])
            np.add.at(matrix[starts[name.target] + target], starts[name.source] + edges.sources[incoming], 1 / len(x))
        columns.append(statistics)
        matrices.append(matrix)
    return np.hstack(columns), starts, matrices


def dense_rows(base, matrices, mean, scale, concat):
    """Two hops, with at most two relations into a type."""
    own, factors = (1, (1, 1 / 2)) if concat else (1 / 5, (1, 1 / 2))
    blocks = [previous := own * np.clip((base - mean) * scale, -4, 4)]
    for factor in factors:
        blocks += (hop := [factor * matrix @ previous for matrix in matrices])
        previous = sum(hop)
    return np.hstack(blocks) if concat else sum(blocks)


@pytest.mark.parametrize("on_edges", [False, True])
@pytest.mark.parametrize("combine", ["concat", "mean"])
def test_any_number_of_clients_gives_the_rows_of_dense_matrices(combine, on_edges):
    graph = typed_graph(on_edges)
    task = "edge" if on_edges else "node"
    config, hardware = config_of(f"model=sign model.combine={combine} task={task} eval.chunk_mb=0.003")
    base, starts, matrices = dense_base(graph)
    amounts = graph.edges[BUYS].columns["x"]
    for clients in (1, 3):
        partitions = partitions_of(graph, scattered(np.random.default_rng(1), graph, clients))
        layout = config.model.layout(partitions[0].schema)
        mean, scale = layout.scaling(sum(map(layout.input_sums, partitions)))
        assert mean[: layout.width] == pytest.approx(base.mean(axis=0), rel=1e-5)
        deviations = (base * scale[: layout.width]).std(axis=0)
        assert np.linalg.norm(deviations) == pytest.approx(2 if layout.concat else 4, rel=1e-5)
        rows = dense_rows(base, matrices, mean[: layout.width], scale[: layout.width], layout.concat)
        with Network(partitions) as network:
            for partition, gate, peers, counters in zip(
                partitions, network.gates, network.peers, network.counters, strict=True
            ):
                lent = (RpcServer(partition, gate), peers, counters, hardware, Path("unused"), False, threading.Event())
                data = config.task_data(ClientContext(partition, *lent))
                data.network.module.set_scaling(mean, scale)
                if not len(examples := data.examples["train"]):
                    continue
                expected = [
                    rows[starts[name] + positions_of(graph, name, partition.nodes[name].book.keys[nodes])]
                    for name, nodes in data.ends(examples)
                ]
                if on_edges:
                    expected.append((data.features[examples] - amounts.mean()) / amounts.std())
                assert data.prepare(examples).inputs.rows.numpy() == pytest.approx(np.hstack(expected), abs=1e-5)


def test_base_rows_count_only_the_edges_of_the_view():
    graph = typed_graph()
    config, _ = config_of("model=sign task.window=[null,4]")
    (whole,) = partitions_of(graph, scattered(np.random.default_rng(1), graph, 1))
    base, starts, _ = dense_base(graph, until=4)
    rows = config.model.layout(whole.schema).base_rows(config.task.view(config, whole.schema).of(whole))
    for name, nodes in whole.nodes.items():
        assert rows[name] == pytest.approx(base[starts[name] + nodes.rows], abs=1e-5)
    assert "user" not in config.model.layout(replace(whole.schema, structural=("user",))).feature_columns


def test_wide_rows_are_averaged_and_no_column_drowns_the_others():
    graph = rich_graph(np.random.default_rng(0))
    features = np.random.default_rng(0).standard_normal((20, 200)).astype(np.float32)
    features[:, 0] *= 1e6
    features[:, 1] = 1234.567
    graph.nodes["node"].columns["x"] = features
    (whole,) = partitions_of(graph, np.zeros(20, int))
    layout = Sign(name="sign", layers=2, hidden=4, dropout=0, combine="auto").layout(whole.schema)
    _, scale = layout.scaling(layout.input_sums(whole))
    deviations = features.std(axis=0) * scale[:200]
    assert not layout.concat and scale[1] == 0
    assert deviations[0] == pytest.approx(4 * np.median(deviations), rel=0.05)


def test_statistics_of_edges_from_a_withheld_type_are_not_served():
    graph = typed_graph()
    partitions = partitions_of(graph, {name: np.arange(len(nodes)) % 2 for name, nodes in graph.nodes.items()})
    book = partitions[1].nodes["item"].book
    with Network(partitions, columns=[EDGE_STATISTICS]) as network:
        network.gates[1].policy = replace(OPEN, node_types="item")
        items = NodeRefs(book.keys[book.owners == 1], book.owners[book.owners == 1])
        with pytest.raises((CallError, fedgraph.InputError, fedgraph.RunError), match="type user"):
            network.dist_graphs[0].rows({"item": items})


@pytest.mark.parametrize("privacy", ["", "privacy.secure_aggregation=true"])
def test_fedsgd_is_centralised_sgd(privacy, tmp_path):
    data = random_data()
    line = f"model=sign model.dropout=0 strategy=fedsgd trainer=full_batch partition=random {privacy}".split()
    fedgraph.simulate(data, *line, rounds=0, out=tmp_path / "first")
    fedgraph.simulate(data, *line, rounds=4, out=tmp_path / "run")
    first = fedgraph.load_model(tmp_path / "first")
    last = fedgraph.load_model(tmp_path / "run" / "last.safetensors")
    assert torch.equal(first.mean, last.mean) and torch.equal(first.scale, last.scale)

    adjacency = torch.zeros(60, 60).index_put_(tuple(data.edge_index.flip(0)), torch.tensor(1.0), accumulate=True)
    degrees = adjacency.sum(1, keepdim=True)
    base = torch.cat([data.x, degrees.log1p()], 1)
    own = ((base - base.mean(0)) / base.std(0, correction=0) * 2 / 6**0.5).clamp(-4, 4)
    means = adjacency / degrees.clamp(min=1)
    rows = torch.cat([own, means @ own, means @ means @ own], 1)
    model = torch.nn.Sequential(first.hidden, torch.nn.ReLU(), first.output)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    signs = 2 * torch.eye(3)[data.y] - 1
    for _ in range(4):
        optimizer.zero_grad()
        (1 - signs * model(rows))[data.train_mask].relu().square().sum(1).mean().backward()
        optimizer.step()
    assert torch.allclose(last(data.x, data.edge_index), model(rows), atol=1e-3 if privacy else 1e-5)


@pytest.mark.parametrize("exchange", ["features", "own", "none"])
def test_edges_with_numbers_for_labels(exchange, tmp_path):
    nodes = random_data()
    amounts = torch.randn(240, 1, generator=torch.Generator().manual_seed(0))
    data = Data(x=nodes.x, edge_index=nodes.edge_index, edge_attr=amounts, edge_label=3 * amounts[:, 0] + 10)
    line = f"model=sign task=edge exchange={exchange} partition=random rounds=8 optimizer.lr=0.03".split()
    assert fedgraph.simulate(data, *line, out=tmp_path)["test"]["rmse"] < 1.5
    fedgraph.predict(data, run=tmp_path, out=tmp_path / "scores.csv")
    predicted = pl.read_csv(tmp_path / "scores.csv").sort("id")["prediction"].to_numpy()
    if exchange == "features":
        model = fedgraph.load_model(tmp_path)
        outputs = model(data.x, data.edge_index, data.edge_index, amounts, edge_attr=amounts).detach()
        assert np.corrcoef(outputs[:, 0], predicted)[0, 1] == pytest.approx(1)


@pytest.mark.slow
def test_imported_tables_train_resume_predict_and_compare(command, tmp_path):
    nodes, edges = banks.bank_tables()
    command("schema", *banks.write_tables(tmp_path / "all", nodes, edges), "data.label=fraud", *banks.COLUMNS)
    banks.import_banks(command, tmp_path / "parts", nodes, edges, "schema=schema.yaml")
    line = ("model=sign", "data=partitions", "data.root=parts")
    command("simulate", *line, "rounds=4", "out=whole")
    command("simulate", *line, "rounds=2", "out=run")
    command("simulate", *line, "rounds=4", "out=run", "resume=true")
    test = summary_of(tmp_path / "run")["test"]
    assert test == summary_of(tmp_path / "whole")["test"] and test["ap"] > 0.9

    command("predict", "run=run", "embeddings=true")
    table = pl.read_csv("predictions.csv")
    assert "embedding_31" in table.columns
    assert ((table["probability_1"] > test["threshold"]) == (table["prediction"] == 1)).all()
    assert "amount" in command("audit", "run=run")
    assert "model=sign averages" in command("explain", "run=run", status=2)

    command("compare", *line, "rounds=2", "seeds=1", "out=compared")
    assert {"federated", "none", "local", "no_graph", "trees"} <= json.loads(
        Path("compared/compare.json").read_text()
    ).keys()


def test_the_predictions_give_the_summarys_precision_and_recall(tmp_path):
    data = random_data(count=4000, edges=8000)
    data.y = (data.x[:, 0] + torch.randn(4000, generator=torch.Generator().manual_seed(0)) > 0).long()
    test = fedgraph.simulate(data, "model=sign", "clients=1", rounds=2, out=tmp_path)["test"]
    fedgraph.predict(data, run=tmp_path, out=tmp_path / "scores.csv")
    alerts = pl.read_csv(tmp_path / "scores.csv").sort("id")["prediction"].to_numpy()[data.test_mask]
    assert test["precision"] == pytest.approx(precision_score(data.y[data.test_mask], alerts))
    assert test["recall"] == pytest.approx(recall_score(data.y[data.test_mask], alerts))


def test_a_client_alone_scales_by_its_own_rows(tmp_path):
    data = random_data()
    data.owner = torch.arange(60) % 2
    line = ["model=sign", "strategy=alone", "exchange=none", "partition=column", "partition.column=owner"]
    fedgraph.simulate(data, *line, rounds=1, out=tmp_path)
    assert fedgraph.load_model(tmp_path, "1").mean[:5].numpy() == pytest.approx(data.x[1::2].mean(0), abs=1e-6)


def test_the_preset_yields_to_the_user_and_outlasts_the_tasks():
    config, _ = config_of("model=sign task=edge trainer.epochs=3")
    assert (config.model.layers, config.optimizer.momentum, config.optimizer.weight_decay) == (2, 0.9, 5e-4)
    assert (config.trainer.name, config.trainer.epochs, config.trainer.steps, config.rounds) == ("rows", 3, None, 40)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("model=sign task=link", "serves task=node and task=edge"),
        ("model=sign trainer=neighbor", "Choose trainer=rows"),
        ("model=sign task.embedding.width=4", "task.embedding.width=0"),
        ("model=sign eval.fanout=3", "Leave out eval.fanout"),
        ("model=sign exchange=aggregates", "model=gcn or sage"),
        ("model=sign privacy.dp.noise=1", "Leave out privacy.dp.noise"),
        ("model=sign trainer.epochs=2 trainer.steps=2", "trainer.steps=null"),
        ("trainer=rows", "Choose model=sign"),
    ],
)
def test_what_cannot_work_is_refused(line, remedy):
    with pytest.raises(fedgraph.InputError, match=remedy):
        config_of(line)


def test_rows_that_lack_a_skipped_peer_are_marked_and_made_again_in_the_next_round():
    graph = typed_graph()
    partitions = partitions_of(graph, {name: np.arange(len(nodes)) % 2 for name, nodes in graph.nodes.items()})
    config, hardware = config_of("model=sign")
    with Network(partitions, on_failure="skip") as network:
        peers = network.peers[0]
        owner = RpcServer(partitions[0], network.gates[0])
        lent = (owner, peers, network.counters[0], hardware, Path("unused"), False, threading.Event())
        data = config.task_data(ClientContext(partitions[0], *lent))
        examples = data.examples["train"]
        rows, marks = [], []
        for number, absent in ((1, ("client-1",)), (2, ())):
            peers.begin_round(number, absent)
            data.begin(number, 0)
            rows.append(data.prepare(examples).inputs.rows)
        for number, absent in ((3, ("client-1",)), (4, ())):
            peers.begin_round(number, absent)
            marks.append(data.infer(examples, embed=False, mark_incomplete=True).incomplete)
    differs = (rows[0] != rows[1]).any(dim=1).numpy()
    assert differs.any() and marks[0][differs].all() and not marks[1].any()
