"""A large batch's rows are summed where they are stored. The oracle is the same batch with its rows merged."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedgraph.graph import columns
from fedgraph.graph.columns import ScatteredRows
from fedgraph.graph.schema import NODE
from fedgraph.sampling.neighbor import fetch_columns, sample
from tests.graphs import Network, partitions_of, random_graph, task_data_for

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def every_batch_is_large(monkeypatch):
    monkeypatch.setattr(columns, "_SCATTERED_FROM", 0)


def outputs_and_gradients(network, inputs):
    network.module.zero_grad()
    outputs = network.forward(inputs, 0)
    outputs.square().sum().backward()
    return [outputs, *(parameter.grad for parameter in network.module.parameters())]


@pytest.mark.parametrize("cache", [0, 1500, 2**20])
@pytest.mark.parametrize("model", ["sage", "sage model.residual=true", "gcn", "gat", "mlp"])
def test_scattered_rows_give_the_bits_of_merged_ones(model, cache):
    rng = np.random.default_rng(0)
    graph = random_graph(rng, 400, 4000)
    parts = partitions_of(graph, np.arange(400) % 3)
    network = task_data_for(parts[0], *f"model={model}".split(), "model.layers=2").network
    with Network(parts, cache=cache) as clients:
        for step in range(3):  # from replies, and later from the cache too
            batch = fetch_columns(
                clients.dist_graphs[0], sample(clients.dist_graphs[0], NODE, np.arange(5), [4, 4], step=step)
            )
            inputs = network.inputs(batch, CPU)
            assert isinstance(inputs.features, ScatteredRows) == (model not in ("gat", "mlp"))
            found = outputs_and_gradients(network, inputs)

            nodes = batch.nodes[NODE]
            ids = np.argsort(graph.keys[NODE])[np.searchsorted(np.sort(graph.keys[NODE]), nodes.keys)]
            x = graph.nodes[NODE].columns["x"][ids]
            merged = replace(batch, nodes={NODE: replace(nodes, columns={"x": x, "degree": nodes.columns["degree"]})})
            assert all(map(torch.equal, found, outputs_and_gradients(network, network.inputs(merged, CPU))))
            assert np.array_equal(nodes.columns["x"], x)


def test_a_hook_that_changes_a_batchs_rows_is_heeded():
    (partition,) = partitions_of(random_graph(np.random.default_rng(0), 400, 4000), np.zeros(400, int))
    data = task_data_for(partition, "model=sage", "model.layers=2", "model.dropout=0")
    batch = fetch_columns(data.dist_graph, sample(data.dist_graph, NODE, np.arange(5), [4, 4]))
    inputs = data.network.inputs(batch, CPU)
    assert isinstance(inputs.features, ScatteredRows)
    batch.nodes[NODE].columns["x"][:] = 0
    zeros = inputs._replace(features=torch.zeros(inputs.features.shape))
    assert torch.equal(data.network.forward(inputs, 0), data.network.forward(zeros, 0))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_copy_of_a_batch_has_its_rows_and_can_be_changed(duplicate):
    graph = random_graph(np.random.default_rng(0), 400, 4000)
    with Network(partitions_of(graph, np.arange(400) % 3)) as clients:
        batch = fetch_columns(clients.dist_graphs[0], sample(clients.dist_graphs[0], NODE, np.arange(5), [4, 4]))
    nodes = duplicate(batch).nodes[NODE]
    x = graph.nodes[NODE].columns["x"][[graph.keys[NODE].tolist().index(key) for key in nodes.keys]]
    assert np.array_equal(nodes.columns["x"], x)
    nodes.columns["x"] = 2 * x
    assert np.array_equal(nodes.columns["x"], 2 * x)
    assert np.array_equal(batch.nodes[NODE].columns["x"], x)
